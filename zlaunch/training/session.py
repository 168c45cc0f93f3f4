"""`zlaunch.Session`, for a script that keeps its own loop. `zlaunch run SPEC SCRIPT` starts it on every rank."""

import json
import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from PIL.Image import Image
from torch import nn

from zlaunch.data.batches import Examples, split_over_ranks
from zlaunch.data.timetable import AUTO_SAMPLING_STEPS, Timetable
from zlaunch.errors import Stopped, UsageError
from zlaunch.files import write_json
from zlaunch.plan.configs import write_configs
from zlaunch.plan.forecast import check_disk
from zlaunch.plan.memory import resident_share
from zlaunch.plan.plan import Plan, with_autos_off
from zlaunch.plan.workload import ModelSizes
from zlaunch.run.folder import RunFolder
from zlaunch.run.metrics import RunRecords, samples_at
from zlaunch.signals import STOP
from zlaunch.spec import Spec
from zlaunch.spec.schema import Precision
from zlaunch.tasks.custom.export import CustomExport
from zlaunch.tasks.custom.models import CustomModels
from zlaunch.tensors.checkpoint import Checkpoint, RunRecord
from zlaunch.training.base import Training, take_step
from zlaunch.training.trackers import Tracking
from zlaunch.training.worker import RUN_VARIABLE
from zlaunch.zero.outcome import Moment
from zlaunch.zero.scripts import ScriptSupport

Value = TypeVar("Value")
Example = TypeVar("Example")


class Session:
    """Partitions, steps, checkpoints and exports a script's models.

    Every rank must call the same methods, in the same order and with the same examples.
    """

    def __init__(self) -> None:
        if RUN_VARIABLE not in os.environ:
            raise UsageError("A zlaunch.Session needs its ranks. Start this script with `zlaunch run SPEC SCRIPT`.")
        ScriptSupport.is_wanted = False
        self._run = RunFolder(Path(os.environ[RUN_VARIABLE]))
        self._run.hold()
        self._job = json.loads(self._run.job.read_bytes())
        self.spec: Spec = Spec.model_validate(self._job["spec"])
        if not self.spec.train.steps:
            raise UsageError("A zlaunch.Session needs train.steps, for its schedule. Add that to the spec.")
        self._steps = self.spec.train.steps
        if self.spec.eval.every == "auto":  # A script may count its own steps by it.
            self.spec = self.spec.but(eval=self.spec.eval.but(every=AUTO_SAMPLING_STEPS))
        self.output: Path = self._run.path
        self.rank: int = int(os.environ["RANK"])
        on_cpu = self.spec.launch.device == "cpu"
        self.device: torch.device = torch.device("cpu" if on_cpu else f"cuda:{os.environ['LOCAL_RANK']}")
        self._records = RunRecords(self._run, self.rank)
        self._models = CustomModels(self.spec, self._records)
        self.dtype: torch.dtype = self._models.dtype
        self._has_begun_loading = False
        self._prepared: Training | None = None

    def load(
        self,
        model_class: type,
        path: str | Path,
        *,
        subfolder: str = "",
        precision: Precision | None = None,
        **config: Any,
    ) -> Any:
        """A model of transformers or diffusers, whose weights `prepare` will stream from its files into partitions."""
        if self._has_begun_loading:
            raise UsageError(f"This {model_class.__name__} would be outside the engine. Load it before `prepare`.")
        return self._models.load(model_class, path, subfolder, precision, config)

    def prepare(self, **models: nn.Module) -> None:
        """Partitions all the models, trained or frozen, in one engine. Then resumes from the newest checkpoint."""
        if self._has_begun_loading:
            raise UsageError("`prepare` was called twice. Give it all the models at once.")
        components = self._models.components(models)
        start = self._job["start"]
        plan = self._plan(ModelSizes.of(components.values()))
        self.spec = plan.spec
        exporter = CustomExport.of(plan.spec, self._models)
        record = RunRecord(
            spec=plan.spec.as_written(),
            steps=self._steps,
            identity={"model": exporter.base_identity(), "command": self._job["command"]},
            export=exporter.notes,
            versions=self._job["versions"],
            changes=self._job.get("changes", []),
        )
        if start and Checkpoint(self._run.checkpoint(start)).run.identity != record.identity:
            raise UsageError(f"The run in {self.output} began from other models. Give those, or add --restart.")
        self._models.cast()
        write_configs(plan, self._run)  # on every rank, since none can wait for another before it has them
        if self.rank == 0:
            check_disk(self._run, plan, exporter.bytes, start, self._records)
            write_json(self._run.record, record.model_dump())
        derived = {
            "Models": ", ".join(models),
            "Trains": f"{plan.sizes.trainable:,} of {plan.sizes.parameters:,} parameters",
        }
        self._records.emit("summary", parameters=plan.sizes.parameters, trainable_parameters=plan.sizes.trainable)
        self._records.emit("begin", derived=derived, steps=self._steps, unit="examples")
        self._has_begun_loading = True
        training = Training(plan.spec, self._run, record, self._records, components, exporter, checks_calls=True)
        training.engine.stop_request = lambda: STOP.number
        if start:
            training.position = training.checkpoints.restore(start)
        self._prepared = training
        self._tracking = Tracking(training.engine, self._run, plan.spec, start, self._records)
        self._tracking.close_after_the_main_thread()
        self._records.stage("Training")
        self._started = Moment(self.device)

    @property
    def steps(self) -> range:
        """The numbers of the steps that are still to do. The first of a run is 1."""
        done = self._prepared.position.step if self._prepared else self._job["start"]
        return range(done + 1, self._steps + 1)

    def step(
        self, loss: Callable[[list[Example]], torch.Tensor], examples: Sequence[Example], targets: int | None = None
    ) -> float:
        """Makes one update on `examples`, which are those of all ranks. Returns the mean loss.

        `loss` is given some of them at a time, and returns the sum of their terms. That is divided by `targets`, or
        else by the number of examples. The step is logged, and saved if a checkpoint is due.
        """
        training = self._training
        engine = training.engine
        step = self.steps.start
        if not len(examples) or not self.steps:
            raise UsageError(f"Step {step} has no examples, or lies past train.steps.")
        divisor = targets or len(examples)
        engine.announce(f"`step` with {len(examples)} examples and {divisor} targets")

        def weighted_loss(rows: list[int], counts: bool) -> torch.Tensor:
            return loss([examples[row] for row in rows]) * (1 / divisor if counts else 0.0)

        def report(metrics: dict[str, Any]) -> None:
            metrics["examples"] = len(examples)
            STOP.can_wait = training.checkpoints.is_enabled
            training.advance(metrics)
            self._records.metrics(metrics)

        sizes = np.ones(len(examples), int)
        by_rank = split_over_ranks(np.arange(len(examples)), sizes, engine.ranks, int(self.spec.train.micro_batch_size))
        losses = [partial(weighted_loss, rows, counts) for rows, counts in by_rank[self.rank]]
        # The step seeds dropout by rank. The script's own draws must stay the same on all.
        with self._saving_when_stopped(), engine.forking_rng():
            outcome = take_step(engine, self.spec.train, self._steps, step, losses, self._started, report)
        engine.settle()  # The script gets this step's own loss.
        training.checkpoints.save_if_due(training.position)
        STOP.can_wait &= bool(self.steps)
        self._started = Moment(self.device)
        return outcome.loss

    def run(self, work: Callable[[], Value]) -> Value:
        """Runs `generate`, a pipeline or anything else that uses the models, in eval mode and without gradients."""
        engine = self._training.engine
        engine.announce("`run`")
        with self._saving_when_stopped(), engine.with_ema_weights():
            return engine.run(work)

    def show(self, prompt: str, sample: str | Image) -> None:
        """Files a text or an image under the last step, for the report and the trackers. Only rank 0's is kept."""
        if self.rank == 0:
            if not isinstance(prompt, str) or not isinstance(sample, str | Image):
                given = f"{type(prompt).__name__} and {type(sample).__name__}"
                raise UsageError(f"`show` takes a prompt, and then a text or a PIL image. It was given {given}.")
            step = self.steps.start - 1
            self._records.sample(step, len(list(samples_at(self._run, step))), prompt, sample)

    def checkpoint(self) -> None:
        """Saves the last step now, beside those that `checkpoint.every` asks for."""
        self._training.engine.announce("`checkpoint`")
        self._training.checkpoints.save(self._training.position)

    def export(self) -> Path:
        """Gathers, saves and verifies each model that trains. Returns the folder, which is `model` in `output`."""
        training = self._training
        engine = training.engine
        engine.announce("`export`")
        training.check_some_step_was_applied()
        if any(engine.gather(self._run.model.exists())):
            raise UsageError(f"{self._run.model} exists. Export once; `zlaunch export` saves any checkpoint's step.")
        training.save_if_base_changed()
        outcome = {"steps": training.position.step, "loss": training.position.metrics.get("loss")}
        with engine.waiting_for_all(), engine.with_ema_weights():  # The result must be there for every rank.
            results = training.export(engine.trained_weights(), outcome)
            self._records.emit("summary", steps=training.position.step, results=results)
        return self._run.model

    @property
    def _training(self) -> Training:
        if not self._prepared:
            raise UsageError("The models are not prepared yet. Call `prepare` first.")
        return self._prepared

    def _plan(self, sizes: ModelSizes) -> Plan:
        """Settles each `auto`. Activations are unknown, so a rank takes its whole share, with no checkpointing."""
        train = self.spec.train
        share = math.ceil(train.batch_size / self.spec.launch.ranks)
        rows = share if train.micro_batch_size == "auto" else train.micro_batch_size
        checkpointing = train.gradient_checkpointing is True
        if checkpointing:
            self._models.enable_checkpointing()
        train = train.but(micro_batch_size=rows, gradient_checkpointing=checkpointing)
        zero = self.spec.zero.but(resident=resident_share(self.spec, sizes, spare=0))
        spec = with_autos_off(self.spec.but(train=train, zero=zero))
        return Plan(spec, sizes, sizes, Timetable(spec, Examples.unknown()), train.batch_size)

    @contextmanager
    def _saving_when_stopped(self) -> Iterator[None]:
        try:
            yield
        except Stopped as stop:
            self._training.checkpoints.save(self._training.position)
            self._tracking.close(stop)
            raise
