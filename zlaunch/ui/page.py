"""Renders report.html from a run folder: its headline figures, its charts and a gallery of its samples."""

import base64
import io
import itertools
import json
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from functools import lru_cache
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import yaml
from markupsafe import Markup
from PIL import Image
from rich.filesize import decimal

from zlaunch.run import video
from zlaunch.run.completions import Scored, recorded_completions
from zlaunch.run.folder import RunFolder
from zlaunch.run.metrics import is_rewarded, sampled_steps, samples_at, saved_step
from zlaunch.ui import charts
from zlaunch.ui.measures import REWARD, headlines
from zlaunch.ui.text import format_duration, format_number, plural, printable, truncated

MOST_PROMPTS = 16
MOST_STEPS = 12
MOST_INPUTS = 4
MOST_COMPLETED_STEPS = 6
THUMBNAIL_PIXELS = 256
PREVIEW_BYTES = 60_000  # of a video
RELOAD_SECONDS = 15
MOST_SPEC_CHARACTERS = 50_000


class Page:
    """A run's report. It keeps its slow parts, so that a change of status can be written at once."""

    def __init__(self, run: RunFolder) -> None:
        self._run = run
        self._history = charts.History(run.metrics)
        self._parts: dict[str, Any] = {}
        self._template = template("page.html.jinja")

    def read(self, summary: dict[str, Any]) -> None:
        """Does the slow work: it reads the new steps, and makes the charts and the thumbnails."""
        history = self._history
        history.catch_up()
        job = _values_in(self._run.job)
        self._parts = self._parts | {
            "step": history.step,
            "skips": history.skips,
            "first_skips": history.first_skips,
            "latest": {name: series.last for name, series in history.series.items()},
            "stretch": max((series.width for series in history.series.values()), default=1),
            "times": _times(history),
            "gallery": _gallery(self._run),
            "example": job.get("example"),
            "completions": _completions(self._run),
            "held_out": _held_out(self._run),
        }
        # The rest is stored first, so that the page has it even if drawing is slow or fails.
        self._parts["charts"] = list(charts.charts(history, summary, job.get("unit_name", "")))

    def text(self, summary: dict[str, Any]) -> str:
        parts = self._parts  # `read` may replace them meanwhile.
        record = _values_in(self._run.record)
        spec = yaml.safe_dump(record["spec"], sort_keys=False, allow_unicode=True) if "spec" in record else ""
        is_running = summary.get("status") == "running"
        return self._template.render(
            parts,
            name=self._run.path.resolve().name,
            summary=summary,
            record=record,
            is_rewarded=is_rewarded(summary),
            saved_step=saved_step(summary),
            spec=truncated(spec, MOST_SPEC_CHARACTERS),
            figures=list(_figures(parts, summary, record.get("steps") if is_running else None)),
            reload_seconds=RELOAD_SECONDS if is_running else None,
            now=datetime.now().astimezone().strftime("%Y-%m-%d %H:%M:%S %Z"),
        )


def template(name: str) -> jinja2.Template:
    files = resources.files("zlaunch.ui")
    environment = jinja2.Environment(
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_escaped,
        undefined=jinja2.ChainableUndefined,
    )
    environment.filters |= {"truncated": truncated, "ending": _ending, "plural": plural, "size": decimal}
    environment.filters["number"] = format_number
    constants = {"style": Markup((files / "page.css").read_text("utf-8")), "most_prompts": MOST_PROMPTS}
    return environment.from_string((files / name).read_text("utf-8"), constants)


def _escaped(value: Any) -> Any:
    """Escapes control characters as the screen does, since a browser would hide or obey them."""
    return printable(value.replace("\r\n", "\n")) if type(value) is str else value


def _ending(text: str, most: int) -> str:
    """A prompt's question comes after its instructions and earlier turns."""
    return text if len(text) <= most else f"...{text[-most:]}"


def _values_in(path: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads(path.read_bytes()))
    return {}


def _held_out(run: RunFolder) -> list[dict[str, Any]]:
    """The validation rows that were answered, each with its `answers` by step. The rows may have changed between."""
    rows: dict[tuple[str, ...], dict[str, Any]] = {}
    for values in (_values_in(run.answers("after")), _values_in(run.answers("before"))):
        is_first = not rows
        for row in values.get("rows", ()):
            key = row["prompt"], row["expected"]
            if is_first or key in rows:
                rows.setdefault(key, row | {"answers": {}})["answers"][values["step"]] = row
    # The lines with which all prompts begin, such as a system message, would only push the charts down the page.
    shared = os.path.commonprefix([prompt.strip() for prompt, _ in rows]).rfind("\n") + 1 if len(rows) > 1 else 0
    return [row | {"prompt": f"...{row['prompt'].strip()[shared:]}"} if shared else row for row in rows.values()]


def _completions(run: RunFolder) -> list[tuple[int, list[Scored], list[Scored]]]:
    """A few steps, the latest first, each with its best completions and its worst."""
    recorded = recorded_completions(run.completions)
    shown = []
    for step in reversed(_spread(sorted(recorded), MOST_COMPLETED_STEPS)):
        scored = recorded[step]
        half = (len(scored) + 1) // 2
        shown.append((step, scored[:half], scored[half:][::-1]))
    return shown


def _times(history: charts.History) -> tuple[float, float] | None:
    """The seconds of all steps, and of a recent one."""
    curve = history.series["seconds"].curve() if "seconds" in history.series else None
    if curve is None or not len(curve.steps):
        return None
    recent = sorted(curve.mean[-21:])
    return float(curve.mean @ curve.count), float(recent[(len(recent) - 1) // 2])


def _figures(parts: dict[str, Any], summary: dict[str, Any], goal: int | None) -> Iterator[tuple[str, str, str]]:
    """A label, a value and a remark for each of the page's headline figures."""
    latest = parts.get("latest", {})
    if (lead := REWARD if is_rewarded(latest) else "loss") in latest:
        yield lead.capitalize(), format_number(latest[lead]), f"at step {parts['step']:,}"
    before_training = {key.removesuffix("_before"): summary[key] for key in summary if key.endswith("_before")}
    for key, name in headlines(before_training | latest).items():
        before = summary.get(f"{key}_before")
        if key in latest:
            of_result = summary.get(key)  # It may be of an earlier step than the last.
            remark = "" if before is None else f"from {format_number(before)}"
            if of_result is not None and (step := summary.get("exported_step", parts["step"])) < parts["step"]:
                remark = f"at step {step:,}{remark and ', '}{remark}"
            yield f"Validation {name}", format_number(latest[key] if of_result is None else of_result), remark
        elif before is not None:
            yield f"Validation {name}", format_number(before), "before training"
    if parts.get("times"):
        total, recent = parts["times"]
        left = f"about {format_duration(recent * (goal - parts['step']))} left" if goal and goal > parts["step"] else ""
        yield "Time in steps", format_duration(total), left or f"{format_number(recent, 3)} s a step"
    peak = summary.get("peak_memory_bytes") or latest.get("peak_memory_bytes", 0)
    if peak > 0:
        yield "Peak memory", decimal(int(peak)), "of the worst rank"


@dataclass(frozen=True)
class Thumbnail:
    """A small copy of a sampled image or video, which the page embeds."""

    address: str  # of the full file, from the run folder
    data: str  # a JPEG in base64: the image, or the first frame
    size: tuple[int, int]
    full_size: tuple[int, ...]  # A video's has its frames too.
    video: str = ""  # an mp4 in base64


class Asked(NamedTuple):
    """What a row of the gallery was drawn from, or answers."""

    prompt: str
    negative: str
    inputs: tuple[Path, ...]
    number: int  # for one that is asked twice


@dataclass
class Gallery:
    """A bounded choice of the samples, by prompt and then by step."""

    # None stands for a file that is gone.
    rows: dict[Asked, dict[int, str | Thumbnail | None]] = field(default_factory=dict)
    inputs: dict[Asked, list[Thumbnail | None]] = field(default_factory=dict)
    steps: int = 0
    shown_steps: int = 0
    has_more_prompts: bool = False


def _gallery(run: RunFolder) -> Gallery:
    steps = sampled_steps(run)
    shown = _spread(steps)
    found = Gallery(steps=len(steps), shown_steps=len(shown))
    for step in reversed(shown):  # Where the prompts have changed, the newest come first.
        asked: Counter[str] = Counter()
        for sample in itertools.islice(samples_at(run, step), MOST_PROMPTS + 1):
            asked[sample.prompt] += 1
            key = Asked(sample.prompt, sample.negative, sample.inputs, asked[sample.prompt])
            result = sample.result
            if key in found.rows or len(found.rows) < MOST_PROMPTS:
                found.rows.setdefault(key, {})[step] = result if isinstance(result, str) else _thumbnail(run, result)
            else:
                found.has_more_prompts = True
    found.inputs = {key: [_thumbnail(run, path) for path in key.inputs[:MOST_INPUTS]] for key in found.rows}
    return found


def _spread(steps: list[int], most: int = MOST_STEPS) -> list[int]:
    """Picks the first step, the last, and every 2nd, 4th or 8th. That seldom changes, so thumbnails are made once."""
    stride = 1
    while len(steps[:-1:stride]) >= most:
        stride *= 2
    return steps[:-1:stride] + steps[-1:]


def _thumbnail(run: RunFolder, path: Path) -> Thumbnail | None:
    try:
        return _small_copy(path, path.relative_to(run.path).as_posix(), path.stat().st_mtime_ns)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        return None


@lru_cache(2 * MOST_PROMPTS * (MOST_STEPS + MOST_INPUTS))
def _small_copy(path: Path, address: str, _changed_at: int) -> Thumbnail:
    if path.suffix == video.SUFFIX:
        preview = video.Preview.of(path, THUMBNAIL_PIXELS)
        first = preview.frames[0]
        mp4 = base64.b64encode(preview.mp4(PREVIEW_BYTES)).decode()
        return Thumbnail(address, _jpeg(first), first.size, (*preview.full_size, len(preview.frames)), mp4)
    with Image.open(path) as image:
        small = image.convert("RGB")
    small.thumbnail((THUMBNAIL_PIXELS, THUMBNAIL_PIXELS))
    return Thumbnail(address, _jpeg(small), small.size, image.size)


def _jpeg(image: Image.Image) -> str:
    data = io.BytesIO()
    image.save(data, "JPEG", quality=85, subsampling=0)
    return base64.b64encode(data.getvalue()).decode()
