"""`zlaunch compare`: several runs in one table and plot, with the spec keys in which they differ."""

import json
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from rich.filesize import decimal

from zlaunch.errors import UsageError, some_of
from zlaunch.files import atomic_write
from zlaunch.noise_levels import LOW_NOISE, NOISE_LEVELS
from zlaunch.run.events import stored_summary, with_null_for_nan
from zlaunch.run.folder import RunFolder
from zlaunch.spec import paths
from zlaunch.spec.explain import takes
from zlaunch.spec.load import flat, stored_spec
from zlaunch.ui import charts
from zlaunch.ui.page import template
from zlaunch.ui.report import is_foreign
from zlaunch.ui.text import format_duration, format_number, printable, truncated

MOST_RUNS = 500
MOST_PLOTTED = 10  # five colours, solid and dashed
# A loss is a mean over tokens, and these keys decide which.
_TOKEN_KEYS = (
    "task", "data.", "model.path", "model.revision", "model.chat_template", "model.template_options",
    "model.add_tokens", "model.eos_token", "lora.init",
)  # fmt: skip
# These change what a loss or a reward is, on the same tokens.
_LOSS_KEYS = (
    "train.beta", "train.loss", "train.margin", "train.label_smoothing", "train.sft_weight",
    "train.sft_prompts", "train.reference", "train.center_rewards", "train.desirable_weight",
    "train.undesirable_weight",
)  # fmt: skip
_REWARD_KEYS = (
    "grpo.rewards", "grpo.generations", "grpo.max_new_tokens", "grpo.temperature", "grpo.top_p", "grpo.top_k",
    "grpo.min_p", "grpo.conversational",
)  # fmt: skip
# A diffusion model's loss depends on how much noise it is given, and on what is weighted most.
_NOISE_KEYS = (
    "train.timestep_sampling", "train.timestep_shift", "train.logit_std", "train.loss_weighting", "train.snr_gamma",
    "train.noise_offset", "train.first_frame",
)  # fmt: skip


@dataclass(frozen=True)
class Row:
    """A run's line of the table, as `--json` prints it."""

    run: str
    status: str
    steps: int
    loss: float | None
    eval_loss: float | None
    best_eval_loss: float | None
    best_step: int | None
    seconds: float  # in steps, over all the commands that the run took
    peak_memory_bytes: int | None
    settings: dict[str, Any]  # its values of the keys in which the runs differ


class Comparison:
    """Reads the runs as they stand, so some may still be training."""

    def __init__(self, folders: Sequence[Path]) -> None:
        if len(folders) > MOST_RUNS:
            raise UsageError(f"At most {MOST_RUNS} runs are compared at once, and these are {len(folders):,}.")
        runs = [RunFolder(folder) for folder in dict.fromkeys(folders)]
        records = {run: record for run in runs if paths.exists(f"{run.path}/") and (record := run.stored_record())}
        others = some_of(str(run.path) for run in runs if run not in records)
        if not records:
            raise UsageError(f"No run is recorded in {others}. Give the `output` of each run.")
        # A pattern such as runs/* also matches files, and runs that were refused.
        self.notes = [f"Left out, since no run is recorded there: {others}."] if others else []
        settings = {run: dict(flat(stored_spec(record["spec"]).as_written())) for run, record in records.items()}
        keys = _differing(list(settings.values()))
        if "task" in keys:  # Each task has many keys of its own, which would bury the rest.
            keys = [key for key in keys if all(takes(values["task"], key) for values in settings.values())]
        self.rows: list[Row] = []
        self._latest: list[dict[str, float]] = []
        self._curves: list[dict[str, charts.Curve]] = []
        for run, values in settings.items():
            self._read(run, {key: values.get(key) for key in keys})
        contents = _differing([record["identity"] for record in records.values()])
        causes = [key for key in keys if key.startswith(_TOKEN_KEYS) and key != "data.shuffle"]
        if "train.seed" in keys and "data" in contents:  # It picks the rows of a validation share and of a sample.
            causes.append("train.seed")
        if causes:
            self.notes.append(f"The runs differ in {some_of(causes)}, so their losses may not be of the same tokens.")
        elif contents:
            self.notes.append(f"The runs name the same {some_of(contents)}, but its files changed between them.")
        self._are_rewarded = all(record["spec"].get("grpo") for record in records.values())
        figures, deciding = ("rewards", _REWARD_KEYS) if self._are_rewarded else ("losses", _LOSS_KEYS)
        of_figures = [key for key in keys if key in deciding or key.startswith("distill.")]
        if of_figures and "task" not in keys:
            self.notes.append(f"The runs differ in {some_of(of_figures)}, so their {figures} are not measured alike.")
        of_noise = [key for key in keys if key in _NOISE_KEYS]
        trained = [values.get("train.components") or () for values in settings.values()]
        if len({frozenset(NOISE_LEVELS.keys() & parts) for parts in trained}) > 1 and LOW_NOISE in chain(*trained):
            of_noise.append("train.components")  # Each of Wan 2.2's denoisers has its own timesteps.
        if of_noise:
            self.notes.append(f"The runs differ in {some_of(of_noise)}, so their losses are not of the same noise.")

    def as_values(self) -> list[dict[str, Any]]:
        return [with_null_for_nan(asdict(row)) for row in self.rows]

    def table(self) -> list[list[str]]:
        """The header and each run's cells. A column that no run has is left out."""
        # Where all runs are GRPO's, the table has their rewards. Their validation loss is minus that.
        name, sign = ("reward", -1) if self._are_rewarded else ("loss", 1)

        def held_out(loss: float | None) -> str:
            return _number(loss and sign * loss)

        columns = {
            "run": [row.run for row in self.rows],
            "status": [row.status for row in self.rows],
            "steps": [f"{row.steps:,}" for row in self.rows],
            name: [_number(latest.get(name)) for latest in self._latest],
            "validation": [held_out(row.eval_loss) for row in self.rows],
            "best": [
                f"{held_out(row.best_eval_loss)} at {row.best_step}" if row.best_step else "" for row in self.rows
            ],
            "time": [format_duration(row.seconds) for row in self.rows],
            "memory": [decimal(row.peak_memory_bytes) if row.peak_memory_bytes else "" for row in self.rows],
            "differs in": [_overrides(row.settings) for row in self.rows],
        }
        shown = ([title, *cells] for title, cells in columns.items() if any(cells))
        return [list(line) for line in zip(*shown, strict=True)]

    def text(self) -> str:
        table = [[printable(cell).replace("\n", r"\n") for cell in line] for line in self.table()]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in table)

    def write_page(self, path: Path) -> None:
        """Of many runs, those with the lowest validation losses are plotted."""
        if not paths.exists(f"{path.parent}/") or paths.exists(f"{path}/") or is_foreign(path):
            raise UsageError(f"{path} is another program's file, or has no folder. Name another with --out.")
        plotted = sorted(sorted(range(len(self.rows)), key=lambda index: _rank(self.rows[index]))[:MOST_PLOTTED])
        figure = "reward" if self._are_rewarded else "loss"
        lines = {name: [self._curves[index].get(name) for index in plotted] for name in (f"eval_{figure}", figure)}
        page = template("compare.html.jinja").render(
            table=self.table(),
            styles={index: charts.line_style(place) for place, index in enumerate(plotted)},
            plots={name: charts.overlaid(curves, name == figure) for name, curves in lines.items() if any(curves)},
            notes=self.notes,
            figure=figure,
        )
        try:
            with atomic_write(path) as draft:
                draft.write_text(page, "utf-8")
        except OSError as error:
            raise UsageError(f"{path} can't be written to ({error.strerror}). Name another with --out.") from error

    def _read(self, run: RunFolder, settings: dict[str, Any]) -> None:
        summary = stored_summary(run)
        history = charts.History(run.metrics)
        history.catch_up()
        curves = history.curves(summary.get("eval_loss_before"))
        latest = {name: series.last for name, series in history.series.items()}
        validation = history.series.get("eval_loss")
        best_loss, best_step = (validation and validation.least) or (None, None)
        seconds = curves.get("seconds")
        memory = curves.get(charts.MEMORY)
        row = Row(
            run=str(run.path),
            status=summary.get("status", "unknown"),
            steps=history.step,
            loss=latest.get("loss"),
            eval_loss=latest.get("eval_loss"),
            best_eval_loss=best_loss,
            best_step=best_step,
            seconds=float(seconds.mean @ seconds.count) if seconds else 0.0,
            peak_memory_bytes=int(memory.high.max()) if memory else None,
            settings=settings,
        )
        self.rows.append(row)
        self._latest.append(latest)
        self._curves.append(curves)


def _differing(values: list[dict[str, Any]]) -> list[str]:
    keys = dict.fromkeys(key for one in values for key in one if key != "output")
    return [key for key in keys if any(one.get(key) != values[0].get(key) for one in values)]


def _rank(row: Row) -> float:
    return math.inf if row.best_eval_loss is None else row.best_eval_loss


def _number(value: float | None) -> str:
    return "" if value is None else format_number(value)


def _overrides(settings: dict[str, Any]) -> str:
    def typed(value: Any) -> str:
        return truncated(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False), 80)

    return " ".join(f"{key}={typed(value)}" for key, value in settings.items() if value is not None)
