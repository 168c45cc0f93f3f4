"""Which charts a run gets, and what each says in words."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
from markupsafe import Markup

from zlaunch.report.drawing import SMALL, SMOOTH_FROM, WIDE, draw
from zlaunch.report.history import Curve, History
from zlaunch.report.words import number
from zlaunch.training.written import UNITS

MEMORY = "peak_memory_bytes"
_KNOWN = {
    "loss", "eval_loss", "learning_rate", "grad_norm", "seconds", "skipped", "rows", "processed_tokens", MEMORY, *UNITS
}  # fmt: skip


@dataclass(frozen=True)
class Chart:
    name: str
    title: str
    latest: str
    legend: list[str]
    is_log: bool
    is_smoothed: bool
    image: Markup
    wide_image: Markup | None


def charts(history: History, eval_loss_before: float | None, device: str) -> Iterator[Chart]:
    series = history.series
    curves = {name: curve for name, one in series.items() if len((curve := one.curve()).steps)}
    if eval_loss_before is not None:
        curves["eval_loss"] = _from_step_0(eval_loss_before, curves.get("eval_loss"))

    def chart(
        name: str,
        title: str,
        lines: dict[str, Curve] | None = None,
        say: Callable[[float], str] = number,
        is_noisy: bool = True,
    ) -> Chart:
        shown = list((lines or {name: curves[name]}).values())
        marks = curves["skipped"].steps.tolist() if name in ("loss", "grad_norm") and "skipped" in curves else []
        image, is_log = draw(shown, history.step, SMALL, is_noisy, marks)
        wide = draw(shown, history.step, WIDE, is_noisy, marks)[0] if name == "loss" else None
        legend = list(lines) if lines and len(lines) > 1 else []
        is_smoothed = is_noisy and len(shown[0].steps) >= SMOOTH_FROM
        return Chart(name, title, say(series[name].last), legend, is_log, is_smoothed, image, wide)

    if "loss" in curves:
        named = {"training": "loss", "validation": "eval_loss"}
        yield chart("loss", "Loss", {label: curves[name] for label, name in named.items() if name in curves})
    rates = {name.partition("/")[2]: curve for name, curve in curves.items() if name.startswith("learning_rate/")}
    if "learning_rate" in curves:
        yield chart("learning_rate", "Learning rate", rates, is_noisy=False)
    if "grad_norm" in curves:
        yield chart("grad_norm", "Gradient norm")
    speeds = {f"{unit}_per_second": unit for unit in UNITS}
    for name in speeds.keys() & curves.keys():
        yield chart(name, f"{speeds[name].capitalize()} a second")
    if memory := curves.get(MEMORY):
        in_gb = replace(memory, low=memory.low / 1e9, mean=memory.mean / 1e9, high=memory.high / 1e9)
        title = f"Peak {'GPU memory' if device == 'cuda' else 'RAM'}, GB"
        yield chart(MEMORY, title, {MEMORY: in_gb}, lambda last: number(last / 1e9, 3), is_noisy=False)
    further = [name for name in curves if name not in _KNOWN | speeds.keys() and not name.startswith("learning_rate/")]
    for name in further:
        yield chart(name, name.replace("_", " ").capitalize())


def _from_step_0(loss: float, later: Curve | None) -> Curve:
    first = {"steps": 0, "low": loss, "mean": loss, "high": loss, "count": 1}
    return Curve(**{part: np.append(value, getattr(later, part, [])) for part, value in first.items()})
