"""Shows a run's progress, and keeps what libraries print off the screen."""

import itertools
import math
import os
import statistics
import sys
import textwrap
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self, TextIO

from rich.console import Console
from rich.filesize import decimal
from rich.progress import BarColumn, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.progress import Progress as Bars
from rich.text import Text

from zlaunch.progress import Progress
from zlaunch.run.metrics import is_rewarded, processed, saved_step
from zlaunch.ui.measures import REWARD, headlines
from zlaunch.ui.text import format_count, format_duration, labelled, plural, printable

PLAIN_LINE_SECONDS = 30  # When piped, a long run prints a step this often. metrics.jsonl has them all.
PLAIN_STAGE_SECONDS = 10
PLAIN_LINES = 100


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Goes quiet where rich would exit, since `zlaunch train | head` must not end the run."""
        self.quiet = True


class Screen(Progress):
    """A live bar on a terminal, and plain lines anywhere else."""

    def __init__(self, out: TextIO, report: Path | None = None) -> None:
        self._report = {"Report": str(report)} if report else {}
        self._live = out.isatty()
        self._console = _Console(file=out, force_terminal=self._live, soft_wrap=True, highlight=False)
        self._bars = Bars(
            SpinnerColumn(),
            TextColumn("{task.description}", markup=False),
            BarColumn(bar_width=20),
            TextColumn("{task.fields[detail]}", markup=False),
            TimeElapsedColumn(),
            console=self._console,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
            disable=not self._live,
        )
        self._bar = self._bars.add_task("", total=None, detail="")
        self._recent: deque[dict[str, Any]] = deque(maxlen=20)
        self._steps_shown = itertools.count()
        self._last_line = 0.0
        self._first_advance: tuple[float, float] | None = None  # of this stage: when, and how much was done

    def __enter__(self) -> Self:
        if self._live:
            self._bars.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            with suppress(OSError):  # The terminal may be gone.
                self._bars.stop()

    def stage(self, text: str) -> None:
        self._first_advance = None
        self._bars.remove_task(self._bar)
        self._bar = self._bars.add_task(printable(text), total=None, detail="")
        if not self._live:
            self.say(f"{text} ...")

    def advance(self, done: float, total: float, unit: str = "") -> None:
        now = time.monotonic()
        self._first_advance = self._first_advance or (now, done)
        began, done_before = self._first_advance
        detail = f"{done / max(total, 1):.0%}"
        if unit == "bytes":
            detail += f"  {decimal(int(done))} of {decimal(int(total))}"
        elif unit:
            detail += f"  {done:,.0f} of {total:,.0f} {unit}"
        if done > done_before:
            detail += f"  {format_duration((now - began) * max(0, total - done) / (done - done_before))} left"
        self._bars.update(self._bar, completed=done, total=total, detail=detail)
        if not self._live and now - self._last_line > PLAIN_STAGE_SECONDS:
            self.say(detail)

    def note(self, text: str) -> None:
        self.say(f"Note: {text}", "yellow")

    def say(self, text: str, style: str = "") -> None:
        self._last_line = time.monotonic()
        with suppress(OSError):  # A screen that is gone or full must not end the run.
            self._console.print(Text(printable(text), style))

    def begin(self, derived: dict[str, str], steps: int, unit: str, unit_name: str = "") -> None:
        self._steps = steps
        self._unit = unit
        self._unit_name = unit_name or unit
        self.say("")
        for label, text in (derived | self._report).items():
            self.say(labelled(label, text, max(50, self._console.width)), "dim" if label == "Defaults" else "")
        self.say("")

    def show(self, event: dict[str, Any]) -> None:
        match event:
            case {"event": "stage", "text": text}:
                self.stage(text)
            case {"event": "advance", "done": done, "total": total}:
                self.advance(done, total, event.get("unit", ""))
            case {"event": "note", "text": text}:
                self.note(text)
            case {"event": "begin", "derived": derived, "steps": steps, "unit": unit}:
                self.begin(derived, steps, unit)
            case {"event": "print", "text": text}:
                self.say(text)
            case {"event": "pause", "text": text}:
                self._bars.update(self._bar, description=text)
            case {"event": "step"}:
                self._step(event)
            case {"event": "checkpoint", "step": step, "path": path}:
                self.say(f"step {step}  saved in {path}", "dim")
            case {"event": "evaluation", "step": step, "eval_loss": _}:
                measures = (f"{name} {_format_loss(event[key])}" for key, name in headlines(event).items())
                self.say(f"step {step}  validation {'  '.join(measures)}", "cyan")
            case {"event": "sample", "step": step, "prompt": prompt, "answer": answer}:
                self.say(f"step {step}  > {prompt}", "cyan")
                self.say(textwrap.indent(answer.strip() or "(no answer)", "    "))

    def finish(self, summary: dict[str, Any]) -> None:
        self.say("")
        if summary["skipped_steps"]:
            self.note(f"{summary['skipped_steps']} of {summary['steps']} steps overflowed and were skipped.")
        if outcome := saved_step(summary):
            self.say(outcome)
        for key, name in headlines(summary).items():
            if key in summary and (before := summary.get(f"{key}_before")) is not None:
                self.say(f"Validation {name}: {_format_loss(before)} -> {_format_loss(summary[key])}")
        self.results(summary["results"])
        if "warning" in summary:
            self.say(f"Warning: {summary['warning']}", "bold yellow")

    def already_finished(self, result: Path, steps: int, stopped_at: int | None = None) -> None:
        after = plural(stopped_at or steps, "step")
        self.say(f"This run is finished, after {after}. Its result is in {result}.", "bold green")
        keys = "eval.patience" if stopped_at else "train.steps or train.epochs"
        self.say(f"To train further, raise {keys}. To start again, add --restart.")

    def results(self, results: list[dict[str, Any]]) -> None:
        for result in results:
            size = f"{result['tensors']} tensors, {decimal(result['bytes'])}"
            self.say(f"Saved the {result['kind']} to {result['path']} ({size})", "bold green")
            serving = result["serving"] if result is results[-1] else ""  # A merged model is last, and serves for both.
            uses = {"To serve it": serving, "To load it": result["python"]}
            blocks = [f"{title}:\n\n{textwrap.indent(lines, '    ')}" for title, lines in uses.items() if lines]
            self.say(f"Verified: {', '.join(result['verified'])}. " + "\n\n".join(blocks) + "\n")

    def _step(self, metrics: dict[str, Any]) -> None:
        step = metrics["step"]
        shown = next(self._steps_shown)
        if shown == 1:
            self._recent.clear()  # The first step is slow, and says little about the rest.
        self._recent.append(metrics)
        seconds = statistics.fmean(recent["seconds"] for recent in self._recent)
        speed = statistics.fmean(processed(recent, self._unit) for recent in self._recent) / seconds
        detail = (
            f"{'overflow, skipped' if metrics.get('skipped') else _outcome(metrics)}  "
            f"{seconds:.2f} s/step  {format_count(speed) if speed >= 10 else f'{speed:.2f}'} {self._unit_name}/s  "
            f"{format_duration(seconds * (self._steps - step))} left"
        )
        description = f"step {step}/{self._steps}"
        self._bars.update(self._bar, description=description, completed=step, total=self._steps, detail=detail)
        stride = math.ceil(self._steps / PLAIN_LINES)
        due = step % stride == 0 or time.monotonic() - self._last_line > PLAIN_LINE_SECONDS
        if step == self._steps or (not self._live and (due or not shown)):
            self.say(f"{description}  {detail}")


def _outcome(metrics: dict[str, Any]) -> str:
    """How a step went. Where there are rewards, they say more than the loss."""
    if is_rewarded(metrics):
        return f"reward {_format_loss(metrics[REWARD])}  length {metrics['completion_length']:.0f}"
    return f"loss {_format_loss(metrics['loss'])}"


def _format_loss(value: float | None) -> str:
    return "NaN" if value is None else f"{value:.4f}"


@contextmanager
def noise_to(log: Path) -> Iterator[TextIO]:
    """Sends this process's output to `log`, that of C++ code too, and yields the real standard output."""
    streams = (sys.stdout, sys.stderr)
    originals = [os.dup(stream.fileno()) for stream in streams]

    def point_at(descriptors: list[int]) -> None:
        for stream, descriptor in zip(streams, descriptors, strict=True):
            stream.flush()
            os.dup2(descriptor, stream.fileno())

    with log.open("a") as file:
        point_at([file.fileno()] * len(streams))
    try:
        yield open(originals[0], "w", encoding=sys.stdout.encoding, errors="backslashreplace", closefd=False)  # noqa: SIM115
    finally:
        point_at(originals)
        for descriptor in originals:
            os.close(descriptor)
