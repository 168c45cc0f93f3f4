"""One rank's part of `zlaunch train`: load, train, export."""

import json
from collections import deque
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import torch

from zlaunch.errors import Activity, during
from zlaunch.launch.heartbeat import exporting
from zlaunch.progress import Progress
from zlaunch.run_folder import RunFolder
from zlaunch.tasks import task_class
from zlaunch.tasks.task import Task
from zlaunch.training.base_guard import BaseGuard
from zlaunch.training.checkpoints import Checkpoints
from zlaunch.training.loop import Loop
from zlaunch.training.records import Records
from zlaunch.training.tracking import Tracking
from zlaunch.weights.card import card_facts
from zlaunch.weights.checkpoint import RunRecord
from zlaunch.zero.memory import peak_memory
from zlaunch.zero.session import Session


def train_rank(run: RunFolder) -> None:
    record = RunRecord.model_validate_json(run.record.read_bytes())
    spec, job = record.parsed_spec, json.loads(run.job.read_bytes())
    task = task_class(spec.task)(spec, job["inputs"], Progress())  # the launcher has shown its notes
    if spec.train.gradient_checkpointing:
        task.enable_checkpointing()

    with during(Activity.LOADING):
        session = Session(run.accelerate_config, spec.launch, spec.train)
        records = Records(run, session.rank)
        guard = BaseGuard(task.exporter, record, run) if session.rank == 0 else None
        records.stage("Loading the weights into partitions")
        session.prepare(task.components, task.checks_calls)
    checkpoints = Checkpoints(session, run, record, records)
    loop = Loop(session, task, records, checkpoints, job["most_tokens"])
    with Tracking(session, run, spec, job["start"], records):
        figures = loop.train(record.steps, job["start"], job["recorded"])
        records.emit("summary", **figures)
        if session.agree(bool(guard and guard.change())):
            checkpoints.save_last_step()
        _export(session, task, run, records, figures, guard)


@during(Activity.EXPORT)
def _export(
    session: Session, task: Task, run: RunFolder, records: Records, figures: dict[str, Any], guard: BaseGuard | None
) -> None:
    peaks: list[int] = []

    def trained_weights() -> Iterator[tuple[str, torch.Tensor]]:
        with session.averaged():
            yield from session.trained_weights()
        # The other ranks are free from here on, so verifying and merging may take longer than any timeout.
        peaks.append(int(session.max(peak_memory(session.device))))
        session.close()

    if guard:
        with guard.exporting(figures["steps"]), exporting(run):
            results = task.exporter.save(trained_weights(), run.results, card_facts(task.spec, figures), records)
        peak = max(*peaks, peak_memory(session.device))
        records.emit("summary", results=[asdict(result) for result in results], peak_memory_bytes=peak)
    else:
        deque(trained_weights(), maxlen=0)
