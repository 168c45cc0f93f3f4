"""Reads back a run's metrics and samples, while it may still be writing them. What is torn or foreign is left out."""

import json
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from zlaunch.registry import CUSTOM_TASK, TASKS
from zlaunch.run.folder import RunFolder

Numbers = dict[str, float]

UNITS = tuple(dict.fromkeys(row.unit for row in (*TASKS.values(), CUSTOM_TASK)))
LARGEST = 1e38  # as in fp32, which is what trackers keep


class MetricsReader:
    """Follows metrics.jsonl, and reads each line once."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._offset = 0
        self._last = b""

    def was_rewritten(self) -> bool:
        try:
            with self._path.open("rb") as file:
                file.seek(self._offset - len(self._last))
                return file.read(len(self._last)) != self._last
        except FileNotFoundError:
            return bool(self._offset)

    def new_lines(self) -> Iterator[tuple[int, Numbers]]:
        """The step and the numbers of each whole line that has not been read yet."""
        with suppress(FileNotFoundError), self._path.open("rb") as file:
            file.seek(self._offset)
            for text in file:
                if not text.endswith(b"\n"):
                    return
                self._offset += len(text)
                self._last = text
                line = _parsed(text)
                step = line.pop("step", None)
                if type(step) is int and 0 <= step < 2**53:
                    yield step, _numbers(line)


@dataclass(frozen=True)
class SavedSample:
    """A prompt's answer, or the file of its image."""

    prompt: str
    result: str | Path


def sampled_steps(run: RunFolder) -> list[int]:
    names = (re.fullmatch(r"step-(0|[1-9][0-9]*)\.jsonl", path.name) for path in run.samples.glob("step-*.jsonl"))
    return sorted(int(name[1]) for name in names if name)


def samples_at(run: RunFolder, step: int) -> Iterator[SavedSample]:
    with suppress(FileNotFoundError, IsADirectoryError, NotADirectoryError), run.sample(step).open("rb") as file:
        for text in file:
            match _parsed(text):
                case {"prompt": str(prompt), "answer": str(answer)}:
                    yield SavedSample(prompt, answer)
                case {"prompt": str(prompt), "picture": str(name)}:
                    yield SavedSample(prompt, run.sample_folder(step) / Path(name).name)


def processed(metrics: Numbers, unit: str) -> float:
    """What a step's speed counts: all tokens that went through the model, not only those that were trained."""
    return metrics.get(f"processed_{unit}", metrics[unit])


def _parsed(text: bytes) -> dict[str, Any]:
    try:
        line = json.loads(text)
    except ValueError:
        return {}
    return line if isinstance(line, dict) else {}


def _numbers(line: dict[str, Any]) -> Numbers:
    """A line's numbers in one flat dict, with the speed worked out, and with NaN for what was not finite."""
    rates = line.get("learning_rates")
    if isinstance(rates, dict):
        line |= {f"learning_rate/{component}": rate for component, rate in rates.items()}
    numbers = {
        name: value if value is not None and abs(value) < LARGEST else math.nan
        for name, value in line.items()
        if value is None or isinstance(value, int | float)
    }
    for unit in UNITS:
        if unit in numbers and numbers.get("seconds", 0) > 0:
            numbers[f"{unit}_per_second"] = processed(numbers, unit) / numbers["seconds"]
    return numbers
