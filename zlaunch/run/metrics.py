"""Reads back a run's metrics and samples, while it may still be writing them. What is torn or foreign is left out."""

import itertools
import json
import math
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from zlaunch.registry import CUSTOM_TASK, TASKS
from zlaunch.run.folder import RunFolder

Numbers = dict[str, float]

UNITS = tuple(dict.fromkeys(row.unit for row in (*TASKS.values(), CUSTOM_TASK)))
LARGEST = 1e38  # as in fp32, which is what trackers keep


class Metrics:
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

    def news(self) -> Iterator[tuple[int, Numbers]]:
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


# MERGED report.history: All of a run's metrics, in memory that does not grow with its steps.

MOST_POINTS = 600
MOST_MEASURES = 40
LISTED_SKIPS = 12
LINES_AT_ONCE = 5000


@dataclass(frozen=True)
class Curve:
    """Each point sums up a stretch of steps. Its least and greatest values are kept, so no spike is lost."""

    steps: np.ndarray
    low: np.ndarray
    mean: np.ndarray
    high: np.ndarray
    count: np.ndarray


class Series:
    """One measure, in MOST_POINTS stretches of steps. They double in width whenever the run outgrows them."""

    def __init__(self) -> None:
        self.width, self.last = 1, math.nan
        self._sums = np.zeros((MOST_POINTS, 3))  # of steps, of values and of ones
        self._low, self._high = np.full(MOST_POINTS, np.inf), np.full(MOST_POINTS, -np.inf)

    def add(self, points: np.ndarray) -> None:
        """Rows of a step and its value."""
        self.last = float(points[-1, 1])
        points = points[np.isfinite(points[:, 1])]
        steps, values = points.T
        while steps.max(initial=0) > self.width * MOST_POINTS:
            self._fold()
        stretches = np.maximum(steps - 1, 0).astype(int) // self.width
        np.add.at(self._sums, stretches, np.column_stack([points, np.ones(len(points))]))
        np.minimum.at(self._low, stretches, values)
        np.maximum.at(self._high, stretches, values)

    def curve(self) -> Curve:
        used = self._sums[:, 2] > 0
        steps, values, count = self._sums[used].T
        return Curve(steps / count, self._low[used], values / count, self._high[used], count)

    def _fold(self) -> None:
        half = MOST_POINTS // 2
        self.width *= 2
        self._sums = np.concatenate([self._sums[::2] + self._sums[1::2], np.zeros((half, 3))])
        self._low = np.concatenate([np.minimum(self._low[::2], self._low[1::2]), np.full(half, np.inf)])
        self._high = np.concatenate([np.maximum(self._high[::2], self._high[1::2]), np.full(half, -np.inf)])


class History:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._forget()

    def catch_up(self) -> None:
        if self._metrics.was_rewritten():  # a resumed run drops the steps past its checkpoint
            self._forget()
        news = self._metrics.news()
        while lines := list(itertools.islice(news, LINES_AT_ONCE)):
            self._add(lines)

    def _forget(self) -> None:
        self._metrics = Metrics(self._path)
        self.series: dict[str, Series] = {}
        self.step, self.skips = 0, 0
        self.first_skips: list[int] = []

    def _add(self, lines: list[tuple[int, Numbers]]) -> None:
        columns: dict[str, list[tuple[int, float]]] = defaultdict(list)
        for step, numbers in lines:
            for name, value in numbers.items():
                columns[name].append((step, value))
        skipped = [step for step, value in columns.get("skipped", ()) if value]
        self.step, self.skips = lines[-1][0], self.skips + len(skipped)
        self.first_skips = (self.first_skips + skipped)[:LISTED_SKIPS]
        for name, points in columns.items():
            if name not in self.series and len(self.series) < MOST_MEASURES:
                self.series[name] = Series()
            if name in self.series:
                self.series[name].add(np.array(points, float))
