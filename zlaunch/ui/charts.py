"""Sums up a run's metrics in memory that does not grow with its steps, and draws them as SVG charts.

An SVG holds only numbers. Names are in the page around it, and colours in the style sheet.
"""

import io
import itertools
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any
from uuid import uuid4

import numpy as np
from markupsafe import Markup

from zlaunch.run.metrics import UNITS, MetricsReader, Numbers, is_rewarded
from zlaunch.ui.measures import REWARD, in_order, measure_of
from zlaunch.ui.text import format_number

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MOST_POINTS = 600
MOST_MEASURES = 100
LISTED_SKIPS = 12
LINES_AT_ONCE = 5000

SMALL = (250, 170)  # in CSS pixels, about as it is shown
WIDE = (1060, 280)
MARGINS = (46, 22, 14, 14)  # left, bottom, right and top
COLOURS = 5
DOTS_UP_TO = 30
SMOOTH_FROM = 60
LOG_FROM = 30  # times the median
MEMORY = "peak_memory_bytes"
_KNOWN = {
    "loss", "eval_loss", "learning_rate", "grad_norm", "seconds", "skipped", "rows", "processed_tokens", MEMORY, *UNITS
}  # fmt: skip


@dataclass(frozen=True)
class Curve:
    """A metric's points. Each sums up a stretch of steps with its least and greatest values, so no spike is lost."""

    steps: np.ndarray
    low: np.ndarray
    mean: np.ndarray
    high: np.ndarray
    count: np.ndarray


class Series:
    """One metric, in MOST_POINTS stretches of steps. They double in width whenever the run outgrows them."""

    def __init__(self) -> None:
        self.width = 1
        self.last = math.nan
        self.least: tuple[float, int] | None = None  # the value and its step
        self._sums = np.zeros((MOST_POINTS, 3))  # of steps, of values and of ones
        self._low = np.full(MOST_POINTS, np.inf)
        self._high = np.full(MOST_POINTS, -np.inf)

    def add(self, points: np.ndarray) -> None:
        """Adds points, each of which is a step and its value."""
        self.last = float(points[-1, 1])
        points = points[np.isfinite(points[:, 1])]
        steps, values = points.T
        if len(values) and not (self.least and self.least[0] <= values.min()):
            self.least = (float(values.min()), int(steps[values.argmin()]))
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
    """Every metric of metrics.jsonl as a `Series`, and the steps that were skipped."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._forget()

    def catch_up(self) -> None:
        if self._metrics.was_rewritten():  # A resumed run drops the steps past its checkpoint.
            self._forget()
        new_lines = self._metrics.new_lines()
        while lines := list(itertools.islice(new_lines, LINES_AT_ONCE)):
            self._add(lines)

    def curves(self, eval_loss_before: float | None) -> dict[str, Curve]:
        curves = {name: values.curve() for name, values in self.series.items()}
        curves = {name: curve for name, curve in curves.items() if len(curve.steps)}
        if eval_loss_before is not None:
            curves["eval_loss"] = _from_step_0(eval_loss_before, curves.get("eval_loss"))
        return curves

    def _forget(self) -> None:
        self._metrics = MetricsReader(self._path)
        self.series: dict[str, Series] = {}
        self.step = 0
        self.skips = 0
        self.first_skips: list[int] = []

    def _add(self, lines: list[tuple[int, Numbers]]) -> None:
        columns: dict[str, list[tuple[int, float]]] = defaultdict(list)
        for step, numbers in lines:
            for name, value in numbers.items():
                columns[name].append((step, value))
        skipped = [step for step, value in columns.get("skipped", ()) if value]
        self.step = lines[-1][0]
        self.skips += len(skipped)
        self.first_skips = (self.first_skips + skipped)[:LISTED_SKIPS]
        for name, points in columns.items():
            if name not in self.series and len(self.series) < MOST_MEASURES:
                self.series[name] = Series()
            if name in self.series:
                self.series[name].add(np.array(points, float))


@dataclass(frozen=True)
class Chart:
    name: str
    title: str
    about: str
    latest: str
    legend: list[str]
    is_log: bool
    is_smoothed: bool
    image: Markup
    wide_image: Markup | None


def charts(history: History, summary: Mapping[str, Any], unit_name: str = "") -> Iterator[Chart]:
    """`unit_name` is what the task calls its unit, if that differs from its key."""
    series = history.series
    curves = history.curves(summary.get("eval_loss_before"))
    of_validation = [f"eval_{name}" for name in curves if name != "loss"]
    for name in of_validation:
        if (before := summary.get(f"{name}_before")) is not None:
            curves[name] = _from_step_0(before, curves.get(name))
    # The loss of a policy gradient says little, and its validation loss is minus the reward.
    has_rewards = is_rewarded(curves)
    lead = REWARD if has_rewards else "loss"

    def with_validation(name: str) -> dict[str, Curve]:
        named = {"training": name, "validation": f"eval_{name}"}
        return {label: curves[key] for label, key in named.items() if key in curves}

    def chart(
        name: str,
        title: str,
        lines: dict[str, Curve] | None = None,
        format_latest: Callable[[float], str] = format_number,
        is_noisy: bool = True,
        about: str = "",
    ) -> Chart:
        shown = list((lines or {name: curves[name]}).values())
        marks = curves["skipped"].steps.tolist() if name in ("loss", "grad_norm") and "skipped" in curves else []
        image, is_log = _draw_svg(shown, history.step, SMALL, is_noisy, marks)
        wide = _draw_svg(shown, history.step, WIDE, is_noisy, marks)[0] if name == lead else None
        legend = list(lines) if lines and len(lines) > 1 else []
        is_smoothed = is_noisy and len(shown[0].steps) >= SMOOTH_FROM
        return Chart(name, title, about, format_latest(series[name].last), legend, is_log, is_smoothed, image, wide)

    def of_measure(name: str) -> Chart:
        title, about, is_share, _ = measure_of(name)
        lines = with_validation(name)
        if not (is_share and all(curve.high.max() <= 1 + 1e-6 for curve in lines.values())):
            return chart(name, title, lines, about=about)
        in_percent = {label: _times(curve, 100) for label, curve in lines.items()}
        return chart(name, f"{title}, %", in_percent, lambda last: format_number(last * 100, 3), about=about)

    speeds = {f"{unit}_per_second": unit_name or unit for unit in UNITS}
    drawn = {*_KNOWN, *speeds, *of_validation}
    further = in_order([name for name in curves if name not in drawn and not name.startswith("learning_rate/")])
    if "loss" in curves and not has_rewards:
        yield chart("loss", "Loss", with_validation("loss"))
    yield from map(of_measure, further)
    if "loss" in curves and has_rewards:
        yield chart("loss", "Loss", about="It need not fall as the reward rises.")
    rates = {name.partition("/")[2]: curve for name, curve in curves.items() if name.startswith("learning_rate/")}
    if "learning_rate" in curves:
        yield chart("learning_rate", "Learning rate", rates, is_noisy=False)
    if "grad_norm" in curves:
        yield chart("grad_norm", "Gradient norm")
    for name in speeds.keys() & curves.keys():
        yield chart(name, f"{speeds[name].capitalize()} per second")
    if memory := curves.get(MEMORY):
        in_gb = _times(memory, 1e-9)
        title = f"Peak {'GPU memory' if summary.get('device') == 'cuda' else 'RAM'}, GB"
        yield chart(MEMORY, title, {MEMORY: in_gb}, lambda last: format_number(last / 1e9, 3), is_noisy=False)


def overlaid(curves: Sequence[Curve | None], is_noisy: bool) -> Markup:
    """One metric of several runs, each as a single line in the `line_style` of its place."""
    lines = []
    for curve in curves:
        steps, mean = (curve.steps, curve.mean) if curve else (np.zeros(0), np.zeros(0))
        line = _smoothed(mean) if is_noisy and len(steps) >= SMOOTH_FROM else mean
        lines.append(Curve(steps, line, line, line, np.ones(len(steps))))
    last_step = math.ceil(max(line.steps.max(initial=0) for line in lines))
    return _draw_svg(lines, last_step, WIDE, is_noisy=False, from_zero=False)[0]


def line_style(index: int) -> str:
    """The classes of a chart's line in the style sheet."""
    return f"c{index}" if index < COLOURS else f"c{index % COLOURS} dashed"


def _times(curve: Curve, factor: float) -> Curve:
    return replace(curve, low=curve.low * factor, mean=curve.mean * factor, high=curve.high * factor)


def _from_step_0(loss: float, later: Curve | None) -> Curve:
    first = {"steps": 0, "low": loss, "mean": loss, "high": loss, "count": 1}
    return Curve(**{part: np.append(value, getattr(later, part, [])) for part, value in first.items()})


def _draw_svg(
    curves: Sequence[Curve],
    last_step: int,
    size: tuple[int, int],
    is_noisy: bool,
    marks: Sequence[float] = (),
    from_zero: bool = True,
) -> tuple[Markup, bool]:
    """Returns the image, and whether its scale is logarithmic. Only the first curve can be noisy."""
    import matplotlib as mpl  # It is slow to import, and a page is of use without it.
    from matplotlib.figure import Figure

    # The user's matplotlibrc may ask for LaTeX. The salt keeps apart the ids of the images in one page.
    ours = {"svg.fonttype": "none", "svg.hashsalt": uuid4().hex, "font.size": 11, "path.simplify": False}
    with mpl.rc_context():
        mpl.rcdefaults()
        mpl.rcParams.update(ours)  # type: ignore[arg-type]
        width, height = size
        left, bottom, right, top = MARGINS
        figure = Figure((width / 72, height / 72))
        axes = figure.add_axes((left / width, bottom / height, 1 - (left + right) / width, 1 - (bottom + top) / height))
        is_log = is_noisy and _has_large_spikes(curves)
        for index, curve in enumerate(curves):
            _plot(axes, curve, line_style(index), is_noisy and not index, is_log)
        if len(marks):
            along_the_top = axes.get_xaxis_transform()
            axes.plot(marks, [1] * len(marks), "v", ms=7, mew=0, transform=along_the_top, clip_on=False, gid="mark")
        _scale(axes, curves, last_step, is_log, from_zero and not is_noisy, ticks=width // 130 + 3)
        text = io.StringIO()
        figure.savefig(text, format="svg", transparent=True)
    return _inline(text.getvalue(), size), is_log


def _plot(axes: "Axes", curve: Curve, colour: str, is_noisy: bool, is_log: bool) -> None:
    steps = curve.steps
    line = curve.mean
    is_smoothed = is_noisy and len(steps) >= SMOOTH_FROM
    if (curve.count > 1).any():
        axes.plot(steps.repeat(2), np.column_stack([curve.low, curve.high]).ravel(), lw=1, gid=f"range {colour}")
    elif is_smoothed:
        axes.plot(steps, line, lw=1, gid=f"range {colour}")
    if is_smoothed:  # On a linear scale, a large spike would lift all the steps around it.
        line = np.exp(_smoothed(np.log(line))) if is_log else _smoothed(line)
    marker = "o" if len(steps) <= DOTS_UP_TO else ""
    axes.plot(steps, line, lw=1.8, marker=marker, ms=4.5, mew=0, clip_on=False, gid=f"line {colour}")


def _smoothed(values: np.ndarray) -> np.ndarray:
    weights = np.hanning(2 * (len(values) // 30) + 9)
    return np.convolve(values, weights, "same") / np.convolve(np.ones(len(values)), weights, "same")


def _has_large_spikes(curves: Sequence[Curve]) -> bool:
    low, mean, high = (np.concatenate([getattr(curve, part) for curve in curves]) for part in ("low", "mean", "high"))
    return bool(len(low) and low.min() > 0 and high.max() > LOG_FROM * np.median(mean))


def _scale(axes: "Axes", curves: Sequence[Curve], last_step: int, is_log: bool, from_zero: bool, ticks: int) -> None:
    from matplotlib.ticker import EngFormatter, FuncFormatter, LogLocator, MaxNLocator, NullLocator

    axes.set_xlim(0, max(last_step, 1))
    axes.xaxis.set_major_locator(MaxNLocator(ticks, integer=True, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    if is_log:
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(LogLocator(numticks=5))
        axes.yaxis.set_minor_locator(NullLocator())
    else:
        low, high = axes.get_ylim()
        margin = abs(high) / 100
        least = min(curve.low.min(initial=np.inf) for curve in curves)
        if from_zero and least >= 0:
            axes.set_ylim(0, high * 1.05)
        elif high - low < margin:  # Otherwise all ticks would read the same.
            axes.set_ylim(low - margin, high + margin)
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
    """Fits an SVG file into the page: it loses its header, and its ids, which would repeat, become classes."""
    body = document[document.index('<g id="figure_1">') :].replace("<g id=", "<g class=")
    body = re.sub(r"(?<=\d\.\d\d)\d+(?=[ \"])", "", re.sub(r"\s+", " ", body))
    return Markup(f'<svg viewBox="0 0 {size[0]} {size[1]}" aria-hidden="true">{body}')
