"""A run's metrics and samples. Rank 0 writes them, and readers leave out what is torn or foreign meanwhile."""

import hashlib
import json
import math
import re
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from zlaunch.advice import advice
from zlaunch.errors import ZlaunchError
from zlaunch.files import atomic_write, write_json
from zlaunch.registry import CUSTOM_TASK, TASKS
from zlaunch.run import video
from zlaunch.run.completions import Scored, is_recorded
from zlaunch.run.events import EventLog, append_line
from zlaunch.run.folder import RunFolder

if TYPE_CHECKING:
    from PIL.Image import Image

    from zlaunch.api import Answer, Sample
    from zlaunch.tensors.reader import TensorStream


Numbers = dict[str, float]

UNITS = tuple(dict.fromkeys(row.unit for row in (*TASKS.values(), CUSTOM_TASK)))
OF_A_REWARD = "rewards/"  # how the key of each of GRPO's rewards begins
LOGGED = "logged/"  # and that of what a reward function logs
CUT_TEXTS = "cut_texts/"  # and that of the share of texts that a reward model could not read whole
LARGEST = 1e38  # as in fp32, which is what trackers keep
# These are keys in the `info` of a sampled image or video.
NEGATIVE_PROMPT = "negative_prompt"
INPUTS = "input_pictures"  # the PIL images that it was drawn from
INPUTS_FOLDER = "inputs"  # in samples/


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
    """A prompt's answer, or the file of its image or video."""

    prompt: str
    result: str | Path
    negative: str = ""
    inputs: tuple[Path, ...] = ()

    @property
    def is_video(self) -> bool:
        return isinstance(self.result, Path) and self.result.suffix == video.SUFFIX


def sampled_steps(run: RunFolder) -> list[int]:
    names = (re.fullmatch(r"step-(0|[1-9][0-9]*)\.jsonl", path.name) for path in run.samples.glob("step-*.jsonl"))
    return sorted(int(name[1]) for name in names if name)


def samples_at(run: RunFolder, step: int) -> Iterator[SavedSample]:
    with suppress(FileNotFoundError, IsADirectoryError, NotADirectoryError), run.sample(step).open("rb") as file:
        for text in file:
            match _parsed(text):
                case {"prompt": str(prompt), "answer": str(answer)}:
                    yield SavedSample(prompt, answer)
                case {"prompt": str(prompt), "picture": str(name), **others}:
                    listed = others.get("inputs")
                    names = [Path(str(one)).name for one in listed] if isinstance(listed, list) else []
                    inputs = tuple(run.samples / INPUTS_FOLDER / one for one in names)
                    negative = str(others.get("negative", ""))
                    yield SavedSample(prompt, run.sample_folder(step) / Path(name).name, negative, inputs)


def processed(metrics: Numbers, unit: str) -> float:
    """What a step's speed counts: all tokens that went through the model, not only those that were trained.

    Under GRPO it counts the generated ones, since a step's passes leave out the completions that teach nothing.
    """
    if "reward" in metrics and is_rewarded(metrics):
        return metrics[unit]
    return metrics.get(f"processed_{unit}", metrics[unit])


def eval_measures(values: Mapping[str, Any]) -> dict[str, str]:
    """The keys of a task's measures on the validation rows, each with its name in words."""
    keys = (key for key in values if key.startswith("eval_") and key != "eval_loss" and not key.endswith("_before"))
    return {key: key.removeprefix("eval_").replace("_", " ") for key in keys}


def is_rewarded(values: Mapping[str, Any]) -> bool:
    """Whether a line or summary is of a run that maximizes a reward. Its validation loss is only minus that reward."""
    return any(key.removeprefix("eval_").startswith(OF_A_REWARD) for key in values)


def validation_figures(values: Mapping[str, Any]) -> dict[str, str]:
    """The keys that are shown of an evaluation, each with its name in words."""
    return ({} if is_rewarded(values) else {"eval_loss": "loss"}) | eval_measures(values)


def saved_step(summary: Mapping[str, Any]) -> str:
    """Says which step the result is, and why the run ended. It is empty where there is nothing to tell."""
    sentences = []
    name, improved = ("reward", "rose") if is_rewarded(summary) else ("loss", "fell")
    if summary.get("stopped_early"):
        why = f"the validation {name} no longer {improved}"
        sentences.append(f"Stopped early, after step {summary['steps']:,}, since {why}.")
    step = summary.get("exported_step")
    best = summary.get("best_step")
    if step and step == best:
        sentences.append(f"The result is step {step:,}, the best by validation {name}.")
    elif step and best and sentences:
        sentences.append(f"The result is that step, and the best was step {best:,}.")
    return " ".join(sentences)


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


class RunRecords(EventLog):
    """Writes the run's records. Every rank may call it; rank 0 alone writes."""

    def __init__(self, run: RunFolder, rank: int) -> None:
        super().__init__(run.events)
        self._run = run
        self.writes = rank == 0
        self.eval_loss_before: float | None = None
        self.failure: ZlaunchError | None = None
        self._defers_failure = False
        self._subscribers: list[threading.Event] = []

    @contextmanager
    def deferring_failure(self) -> Iterator[None]:
        """Inside, a write that fails only sets `failure`, so that rank 0 stays in step and the ranks can save."""
        self._defers_failure = True
        try:
            yield
        finally:
            self._defers_failure = False

    def subscribe(self) -> threading.Event:
        """Returns an event that is set now, and after each line of metrics."""
        has_news = threading.Event()
        self._subscribers.append(has_news)
        has_news.set()
        return has_news

    def emit(self, event: str, **values: Any) -> None:
        if self.writes:
            with self._writing():
                super().emit(event, **values)

    def metrics(self, values: dict[str, Any]) -> None:
        if self.writes:
            with self._writing():
                append_line(self._run.metrics, values)
            for has_news in self._subscribers:
                has_news.set()

    def baseline(self, eval_loss: float | None, measures: Mapping[str, Any] | None = None) -> None:
        """Records the validation loss and measures at step 0, which has no line."""
        if eval_loss is not None:
            self.eval_loss_before = eval_loss
            of_measures = {f"{key}_before": value for key, value in (measures or {}).items()}
            self.emit("summary", eval_loss_before=eval_loss, **of_measures)

    def sample(self, step: int, number: int, prompt: str, sample: "Sample | video.Video") -> None:
        if not self.writes:
            return
        with self._writing():
            self._run.samples.mkdir(exist_ok=True)
            if isinstance(sample, str):
                shown = sample
                written: dict[str, Any] = {"answer": sample}
            else:
                path = self._run.sample_folder(step) / f"{number}{video.suffix_of(sample)}"
                path.parent.mkdir(exist_ok=True)
                sample.save(path)
                shown = str(path)
                written = {"picture": str(path.relative_to(self._run.samples))}
                if negative := sample.info.get(NEGATIVE_PROMPT):
                    written["negative"] = negative
                if inputs := sample.info.get(INPUTS):
                    written["inputs"] = [self._kept_input(picture) for picture in inputs]
            append_line(self._run.sample(step), {"step": step, "prompt": prompt} | written)
            self.emit("sample", step=step, prompt=prompt, answer=shown)

    def completions(self, step: int, steps: int, scored: Sequence[Scored]) -> None:
        """Records a step's best and worst completions, if it is among those of the run's `steps` that are kept."""
        if self.writes and scored and is_recorded(step, steps):
            with self._writing():
                append_line(self._run.completions, {"step": step, "completions": [one._asdict() for one in scored]})

    def answers(self, when: Literal["before", "after"], step: int, answers: "Sequence[Answer]") -> None:
        if self.writes and answers:
            rows = [asdict(answer) | {"is_exact": answer.is_exact} for answer in answers]
            with self._writing():
                write_json(self._run.answers(when), {"step": step, "rows": rows})

    def snapshot(
        self, step: int, weights: "TensorStream", save: Callable[["TensorStream", RunFolder, int], None]
    ) -> None:
        if self.writes:
            with self._writing():
                save(weights, self._run, step)
        deque(weights, maxlen=0)  # Gathering takes every rank.

    def _kept_input(self, picture: "Image") -> str:
        """Saves a sample's input under a digest of its pixels, so that all steps share one file."""
        digest = hashlib.sha256(str(picture.size).encode() + picture.tobytes()).hexdigest()
        path = self._run.samples / INPUTS_FOLDER / f"{digest[:16]}.png"
        if not path.exists():
            with atomic_write(path) as draft:
                picture.save(draft, "PNG")
        return str(path.relative_to(self._run.samples))

    @contextmanager
    def _writing(self) -> Iterator[None]:
        self._run.check_is_ours()
        try:
            yield
        except OSError as error:
            if not self._defers_failure:
                raise
            what = f"{error.filename or self._run.path} can't be written to ({error.strerror}). {advice(str(error))}"
            self.failure = self.failure or ZlaunchError(what.strip())
