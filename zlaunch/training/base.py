"""What a task's loop and a script's session share on each rank: a step, the checkpoints and the export."""

from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np
import torch

from zlaunch.errors import Activity, during
from zlaunch.export.result import Exporter, card_facts
from zlaunch.models.component import Component
from zlaunch.progress import Progress
from zlaunch.run.events import with_null_for_nan
from zlaunch.run.folder import RunFolder
from zlaunch.run.heartbeat import exporting
from zlaunch.run.metrics import RunRecords
from zlaunch.spec import Spec
from zlaunch.spec.schema import TrainSpec
from zlaunch.tasks.base import Stager
from zlaunch.tensors.checkpoint import Position, RunRecord
from zlaunch.tensors.reader import TensorStream
from zlaunch.training.checkpoints import BaseGuard, Checkpoints
from zlaunch.training.schedule import learning_rate
from zlaunch.zero.engine import Engine, Losses, Rate
from zlaunch.zero.inference import Inference
from zlaunch.zero.outcome import Moment, Number, Outcome


def take_step(
    engine: Engine,
    train: TrainSpec,
    steps: int,
    step: int,
    losses: Losses,
    started: Moment,
    report: Callable[[dict[str, Any]], None],
    idle: frozenset[str] = frozenset(),
    measures: Callable[[], Mapping[str, Number]] = dict,
) -> Outcome:
    """Queues one update with the step's seed and learning rate. `report` gets its line of metrics once it settles."""

    def report_metrics(outcome: Outcome, rate: Rate) -> None:
        metrics: dict[str, Any] = {"step": step, "loss": outcome.loss, "learning_rate": rate}
        if isinstance(rate, dict):
            metrics |= {"learning_rate": next(iter(rate.values())), "learning_rates": rate}
        metrics |= {
            "grad_norm": outcome.grad_norm,
            "seconds": outcome.ended.seconds_since(started),
            "peak_memory_bytes": outcome.peak_memory_bytes,
        }
        if estimate := engine.state.optimizer.scalars.get("d"):  # Prodigy's
            metrics["estimated_rate"] = estimate
        if outcome.grad_norm is None:
            metrics["skipped"] = True
        report(metrics | outcome.measures)

    _seed_dropout(int(np.random.SeedSequence([train.seed, step, engine.rank]).generate_state(1)[0]), engine.device)
    return engine.step(losses, partial(learning_rate, train, steps), idle, measures, report_metrics)


def _seed_dropout(seed: int, device: torch.device) -> None:
    """`torch.manual_seed` would also format a traceback for each kind of device that is not in use."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)


class Training:
    """One rank's engine, position, checkpoints and export. `Loop` drives it for a task, and `Session` for a script."""

    def __init__(
        self,
        spec: Spec,
        run: RunFolder,
        record: RunRecord,
        records: RunRecords,
        components: Mapping[str, Component],
        exporter: Exporter,
        checks_calls: bool,
        encode: Callable[[Stager, Progress], None] | None = None,
    ) -> None:
        self._spec = spec
        self._run = run
        self._records = records
        self._exporter = exporter
        self.engine = Engine(run.accelerate_config, spec.launch, spec.train)
        self._base_guard = BaseGuard(exporter, record, run) if self.engine.rank == 0 else None
        if encode:
            with during(Activity.PRECOMPUTE):
                encode(Inference(self.engine, spec), records)
        records.stage("Loading the weights into partitions")
        kept = {name: component for name, component in components.items() if component.is_kept}
        self.engine.prepare(kept, checks_calls, spec.lora.plus_ratio if spec.lora else None, float(spec.zero.resident))
        self.engine.gathers_for_generation = spec.zero.gather_for_generation is True
        self.checkpoints = Checkpoints(self.engine, run, record, records, exporter)
        self.position = Position()

    def advance(self, metrics: dict[str, Any]) -> None:
        """Moves the position to the step that has settled, and tells the launcher."""
        self.position.step = metrics["step"]
        self.position.metrics = with_null_for_nan(metrics)
        self._records.emit("step", **metrics)

    def check_some_step_was_applied(self) -> None:
        if self.position.step and not self.engine.state.updates:
            raise self.engine.overflow_error()

    def save_if_base_changed(self) -> None:
        """Nothing can be exported from a changed base, so this saves a checkpoint even under `every: never`."""
        if self.engine.agree(bool(self._base_guard and self._base_guard.change())):
            self.checkpoints.save(self.position, even_if_never=True)

    def export(self, weights: TensorStream, outcome: dict[str, Any]) -> list[dict[str, Any]]:
        """Rank 0 writes, verifies and returns the results. The other ranks only take part in gathering `weights`."""
        if not self._base_guard:
            deque(weights, maxlen=0)
            return []
        with self._base_guard.exporting(self.position.step), exporting(self._run):
            results = self._exporter.save(weights, self._run.results, card_facts(self._spec, outcome), self._records)
        return [asdict(result) for result in results]
