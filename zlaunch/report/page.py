"""The page's text. Its slow parts are kept, so that a change of status can be written at once."""

import json
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from importlib import resources
from typing import Any

import jinja2
import yaml
from markupsafe import Markup

from zlaunch.report.gallery import MOST_PROMPTS, gallery
from zlaunch.report.history import History
from zlaunch.report.words import number, shortened
from zlaunch.run_folder import RunFolder
from zlaunch.screen.text import duration, plural, printable, rounded

RELOAD_SECONDS = 15
MOST_SPEC_CHARACTERS = 50_000


class Page:
    def __init__(self, run: RunFolder) -> None:
        self._run, self._history = run, History(run.metrics)
        self._parts: dict[str, Any] = {}
        files = resources.files("zlaunch.report")
        environment = jinja2.Environment(
            autoescape=True,
            trim_blocks=True,
            lstrip_blocks=True,
            finalize=_as_text,
            undefined=jinja2.ChainableUndefined,
        )
        environment.filters |= {"number": number, "shortened": shortened, "plural": plural, "rounded": rounded}
        constants = {"style": Markup((files / "page.css").read_text("utf-8")), "most_prompts": MOST_PROMPTS}
        self._template = environment.from_string((files / "page.html.jinja").read_text("utf-8"), constants)

    def read(self, summary: dict[str, Any]) -> None:
        """The slow part: the new steps, the charts and the thumbnails."""
        history = self._history
        history.catch_up()
        self._parts = self._parts | {
            "step": history.step,
            "skips": history.skips,
            "first_skips": history.first_skips,
            "latest": {name: series.last for name, series in history.series.items()},
            "stretch": max((series.width for series in history.series.values()), default=1),
            "times": _times(history),
            "gallery": gallery(self._run),
        }
        from zlaunch.report.charts import charts  # matplotlib is slow to import, and a page is of use without it

        self._parts["charts"] = list(charts(history, summary.get("eval_loss_before"), summary.get("device", "")))

    def text(self, summary: dict[str, Any]) -> str:
        parts, record = self._parts, {}
        with suppress(OSError, ValueError, TypeError):
            record = dict(json.loads(self._run.record.read_bytes()))
        spec = yaml.safe_dump(record["spec"], sort_keys=False, allow_unicode=True) if "spec" in record else ""
        is_running = summary.get("status") == "running"
        return self._template.render(
            parts,
            name=self._run.path.resolve().name,
            summary=summary,
            record=record,
            spec=shortened(spec, MOST_SPEC_CHARACTERS),
            figures=list(_figures(parts, summary, record.get("steps") if is_running else None)),
            reload_seconds=RELOAD_SECONDS if is_running else None,
            now=datetime.now().astimezone().strftime("%Y-%m-%d %H:%M:%S %Z"),
        )


def _as_text(value: Any) -> Any:
    """Control characters are spelt out as on the screen, since a browser would hide or obey them."""
    return printable(value.replace("\r\n", "\n")) if type(value) is str else value


def _times(history: History) -> tuple[float, float] | None:
    """The seconds of all steps, and of a recent one."""
    if "seconds" not in history.series or not len((curve := history.series["seconds"].curve()).steps):
        return None
    recent = sorted(curve.mean[-21:])
    return float(curve.mean @ curve.count), float(recent[(len(recent) - 1) // 2])


def _figures(parts: dict[str, Any], summary: dict[str, Any], goal: int | None) -> Iterator[tuple[str, str, str]]:
    """A label, a value and a remark for each of the page's headline figures."""
    latest = parts.get("latest", {})
    if "loss" in latest:
        yield "Loss", number(latest["loss"]), f"at step {parts['step']:,}"
    before = summary.get("eval_loss_before")
    if "eval_loss" in latest:
        yield "Validation loss", number(latest["eval_loss"]), "" if before is None else f"from {number(before)}"
    elif before is not None:
        yield "Validation loss", number(before), "before training"
    if parts.get("times"):
        total, recent = parts["times"]
        left = f"about {duration(recent * (goal - parts['step']))} left" if goal and goal > parts["step"] else ""
        yield "Time in steps", duration(total), left or f"{number(recent, 3)} s a step"
    if (peak := summary.get("peak_memory_bytes") or latest.get("peak_memory_bytes", 0)) > 0:
        yield "Peak memory", rounded(peak, "B"), "of the worst rank"
