"""Which charts a run gets, and what each says in words."""

import io
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from uuid import uuid4

import matplotlib as mpl
import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, FuncFormatter, LogLocator, MaxNLocator, NullLocator

from zlaunch.run.metrics import UNITS, Curve, History
from zlaunch.ui.text import format_number

# MERGED report.drawing: Curves as SVG. It holds numbers alone: names are in the page around it, and colours in the
# style sheet.

SMALL, WIDE = (250, 170), (1060, 280)  # in CSS pixels, about as they are shown
MARGINS = (46, 22, 14, 14)  # left, bottom, right and top
DOTS_UP_TO = 30
SMOOTH_FROM = 60
LOG_FROM = 30  # times the median


def draw_svg(
    curves: Sequence[Curve], last_step: int, size: tuple[int, int], is_noisy: bool, marks: Sequence[float] = ()
) -> tuple[Markup, bool]:
    """Returns the image, and whether its scale is logarithmic. Only the first curve can be noisy."""
    # The user's matplotlibrc may ask for LaTeX. The salt keeps apart the ids of the images in one page.
    ours = {"svg.fonttype": "none", "svg.hashsalt": uuid4().hex, "font.size": 11, "path.simplify": False}
    with mpl.rc_context():
        mpl.rcdefaults()
        mpl.rcParams.update(ours)  # type: ignore[arg-type]
        (width, height), (left, bottom, right, top) = size, MARGINS
        figure = Figure((width / 72, height / 72))
        axes = figure.add_axes((left / width, bottom / height, 1 - (left + right) / width, 1 - (bottom + top) / height))
        is_log = is_noisy and _has_towering_spikes(curves)
        for index, curve in enumerate(curves):
            _plot(axes, curve, f"c{index % 5}", is_noisy and not index, is_log)
        if len(marks):
            along_the_top = axes.get_xaxis_transform()
            axes.plot(marks, [1] * len(marks), "v", ms=7, mew=0, transform=along_the_top, clip_on=False, gid="mark")
        _scale(axes, curves, last_step, is_log, is_noisy, ticks=width // 130 + 3)
        text = io.StringIO()
        figure.savefig(text, format="svg", transparent=True)
    return _inline(text.getvalue(), size), is_log


def _plot(axes: Axes, curve: Curve, colour: str, is_noisy: bool, is_log: bool) -> None:
    steps, line = curve.steps, curve.mean
    is_smoothed = is_noisy and len(steps) >= SMOOTH_FROM
    if (curve.count > 1).any():
        axes.plot(steps.repeat(2), np.column_stack([curve.low, curve.high]).ravel(), lw=1, gid=f"range {colour}")
    elif is_smoothed:
        axes.plot(steps, line, lw=1, gid=f"range {colour}")
    if is_smoothed:  # on the chart's own scale, or a towering spike would lift all the steps around it
        line = np.exp(_smoothed(np.log(line))) if is_log else _smoothed(line)
    marker = "o" if len(steps) <= DOTS_UP_TO else ""
    axes.plot(steps, line, lw=1.8, marker=marker, ms=4.5, mew=0, clip_on=False, gid=f"line {colour}")


def _smoothed(values: np.ndarray) -> np.ndarray:
    weights = np.hanning(2 * (len(values) // 30) + 9)
    return np.convolve(values, weights, "same") / np.convolve(np.ones(len(values)), weights, "same")


def _has_towering_spikes(curves: Sequence[Curve]) -> bool:
    low, mean, high = (np.concatenate([getattr(curve, part) for curve in curves]) for part in ("low", "mean", "high"))
    return bool(len(low) and low.min() > 0 and high.max() > LOG_FROM * np.median(mean))


def _scale(axes: Axes, curves: Sequence[Curve], last_step: int, is_log: bool, is_noisy: bool, ticks: int) -> None:
    axes.set_xlim(0, max(last_step, 1))
    axes.xaxis.set_major_locator(MaxNLocator(ticks, integer=True, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    if is_log:
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(LogLocator(numticks=5))
        axes.yaxis.set_minor_locator(NullLocator())
    else:
        low, high = axes.get_ylim()
        least = min(curve.low.min(initial=np.inf) for curve in curves)
        if not is_noisy and least >= 0:
            axes.set_ylim(0, high * 1.05)
        elif high - low < (room := abs(high) / 100):  # or else all ticks would read the same
            axes.set_ylim(low - room, high + room)
        axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: _tick(value)))
    axes.grid(axis="y", lw=1)
    axes.set_axisbelow(True)
    axes.tick_params(length=0, pad=7)
    axes.set_frame_on(False)


def _tick(value: float) -> str:
    if 1e3 <= abs(value) < 1e6:
        return f"{value / 1e3:.4g}k"
    text = f"{value:.4g}" if not value or 1e-2 <= abs(value) < 1e3 else f"{value:.3e}"
    return re.sub(r"\.?0*e\+?(-?)0?", r"e\1", text)


def _inline(document: str, size: tuple[int, int]) -> Markup:
    """Without the head of a file, and with classes for ids, which would repeat from image to image."""
    body = document[document.index('<g id="figure_1">') :].replace("<g id=", "<g class=")
    body = re.sub(r"(?<=\d\.\d\d)\d+(?=[ \"])", "", re.sub(r"\s+", " ", body))
    return Markup(f'<svg viewBox="0 0 {size[0]} {size[1]}" aria-hidden="true">{body}')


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
        say: Callable[[float], str] = format_number,
        is_noisy: bool = True,
    ) -> Chart:
        shown = list((lines or {name: curves[name]}).values())
        marks = curves["skipped"].steps.tolist() if name in ("loss", "grad_norm") and "skipped" in curves else []
        image, is_log = draw_svg(shown, history.step, SMALL, is_noisy, marks)
        wide = draw_svg(shown, history.step, WIDE, is_noisy, marks)[0] if name == "loss" else None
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
        yield chart(MEMORY, title, {MEMORY: in_gb}, lambda last: format_number(last / 1e9, 3), is_noisy=False)
    further = [name for name in curves if name not in _KNOWN | speeds.keys() and not name.startswith("learning_rate/")]
    for name in further:
        yield chart(name, name.replace("_", " ").capitalize())


def _from_step_0(loss: float, later: Curve | None) -> Curve:
    first = {"steps": 0, "low": loss, "mean": loss, "high": loss, "count": 1}
    return Curve(**{part: np.append(value, getattr(later, part, [])) for part, value in first.items()})
