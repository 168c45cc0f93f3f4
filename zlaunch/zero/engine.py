"""One rank's handle on the job's DeepSpeed engine. Every method is collective: all ranks call it, in one order."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from transformers.integrations.deepspeed import set_hf_deepspeed_config, unset_hf_deepspeed_config

from zlaunch.adapters.methods import plus_ratios
from zlaunch.data.prefetch import prefetch
from zlaunch.errors import Activity, Stopped, ZlaunchError, during, in_one_line
from zlaunch.models.component import Component, Root
from zlaunch.models.roles import ROLES
from zlaunch.plan.hardware import peak_memory
from zlaunch.progress import Progress
from zlaunch.spec.schema import LaunchSpec, TrainSpec
from zlaunch.tensors.reader import PRECISIONS
from zlaunch.zero import audit, group
from zlaunch.zero.collectives import Collectives
from zlaunch.zero.internals.stage import Partitioned, Replicated
from zlaunch.zero.internals.updates import Update, Updater
from zlaunch.zero.loading import load_models, load_whole, unround_masters
from zlaunch.zero.optimizers import clip_values, make_optimizer, parameter_groups
from zlaunch.zero.outcome import Number, Outcome
from zlaunch.zero.sharded import Sharded
from zlaunch.zero.state import Buffers, State, restoring_buffers

Value = TypeVar("Value")
Losses = Sequence[Callable[[], torch.Tensor]]
Rate = float | Mapping[str, float]  # one learning rate for all, or one for each component that trains
Report = Callable[[Outcome, Rate], None]
Run = Callable[[Callable[[], Any]], Any]  # calls a function where it can use the models

MOST_OVERFLOWS_IN_A_ROW = 10
OUTSIDE_STEPS = "run"  # the key of their trace, which would otherwise cost the next steps their prefetching


class _InFlight(NamedTuple):
    """A step that is queued on the device, and not yet counted."""

    outcome: Outcome
    rate: Rate
    skipped: frozenset[str]  # the components that its update passes over
    had_min_loss_scale: bool
    report: Report | None


class Engine(Collectives):
    """Trains and runs all the models of a job, under one root in one DeepSpeed engine."""

    gathers_for_generation = False  # whether `run_gathered` has room to gather a model that is not resident

    def __init__(self, accelerate_config: Path, launch: LaunchSpec, train: TrainSpec) -> None:
        super().__init__(accelerate_config, launch)
        self._train = train
        self._timeout = launch.timeout
        self._in_flight: _InFlight | None = None
        self._is_in_a_call = False
        self._failure = ""  # the error that left the engine in the middle of a call
        unset_hf_deepspeed_config()
        if train.precision == "fp32":
            torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False

    def prepare(
        self,
        components: Mapping[str, Component],
        checks_calls: bool = False,
        plus_ratio: float | None = None,
        resident: float = 0.0,
    ) -> None:
        """Loads all the models into partitions, under one root in one engine, and audits the outcome.

        The `resident` share of their bytes also stays whole. Models that must be whole are loaded beside the engine.
        """
        self._earlier_peak = peak_memory(self.device)  # Stages 1 and 2 reset torch's count as they start.
        self.check_ranks_agree(Root(components))
        whole = {name: component for name, component in components.items() if component.is_whole}
        components = {name: component for name, component in components.items() if name not in whole}
        self._root = Root(components)
        audit.check_is_unpartitioned(self._root)
        for name, component in whole.items():
            audit.check_can_be_whole(name, component.module, self._root)
            load_whole(component, self.device)
        self._trained = {name: tensor for name, tensor in self._root.named_parameters() if tensor.requires_grad}
        if not self._trained:
            raise ZlaunchError("No parameter trains. Unfreeze some, or add an adapter.")
        shapes = {name: parameter.shape for name, parameter in self._trained.items()}
        scales = {tensor: scale for component in components.values() for tensor, scale in component.rate_scales.items()}
        row = self._train.optimizer_row
        if not row.is_adaptive or row.finds_its_rate:  # They are multiples of Adam's rate, and suit no other kind.
            scales = {}
        taken = {tensor for model in self._root.values() for tensor in ROLES[row.takes](model)} if row.takes else ()
        ratios = plus_ratios(self._root.values(), plus_ratio)
        groups = parameter_groups(self._trained, self._train.weight_decay, scales, ratios, taken)
        config = self._accelerator.deepspeed_plugin.deepspeed_config
        blocks = [block for component in components.values() for block in component.blocks(self._root)]
        is_stage_3 = config["zero_optimization"]["stage"] == 3
        stage = Partitioned(config, self._root, blocks, resident) if is_stage_3 else Replicated(self._root, blocks)
        self._stage = stage
        group_of = {parameter: number for number, one in enumerate(groups) for parameter in one["params"]}
        dtype = PRECISIONS[self._train.precision]
        rounded = load_models(stage, components.values(), config, self.device, dtype, group_of)
        optimizer = make_optimizer([one | {"params": stage.holders(one["params"])} for one in groups], self._train)
        stage.start(lambda module: self._accelerator.prepare(module, optimizer)[0])
        self._deepspeed = stage.engine
        self._updater = Updater(stage.engine)
        audit.check_engine(stage)
        unround_masters(stage, rounded, self.device)
        if limit := self._train.max_grad_value:
            stage.optimizer.register_step_pre_hook(partial(clip_values, limit))
        if isinstance(optimizer, Sharded):
            optimizer.attach(stage, {parameter: shapes[name] for name, parameter in self._trained.items()}, self.device)
        from_files = {tensor for component in components.values() for tensor in component.origins}
        buffers = Buffers(self._root, from_files, self.device)
        self.state = State(stage, self._train, self._trained, shapes, buffers, self._hosts)
        self._deepspeed.train()
        self._lockstep = audit.Lockstep(self._root, stage.flats, self._timeout) if checks_calls else None
        if checks_calls:
            audit.refuse_state_dicts(self._root)
        self._has_stepped = False
        self._has_updated = False

    @property
    def peak_memory(self) -> int:
        """The most bytes that this rank has held. Reading it is no collective."""
        return max(self._earlier_peak, peak_memory(self.device))

    def check_ranks_agree(self, root: Root) -> None:
        audit.check_ranks_agree(root, self._hosts)

    def step(
        self,
        losses: Losses,
        rate: Rate | Callable[[int], Rate],
        idle: frozenset[str] = frozenset(),
        measures: Callable[[], Mapping[str, Number]] = dict,
        report: Report | None = None,
    ) -> Outcome:
        """Makes one update, on the sum of all ranks' `losses`. Every rank must give equally many.

        `rate` may be a function of the number of updates made. No loss may use the `idle` components, whose weights
        and optimizer state stay as they are. `measures` is called after the losses, and summed over ranks likewise.

        With no `report`, the step is settled at once. With one, it stays in flight until `settle`, at the latest until
        the next step has queued its first micro-batch. So the device has work while the host waits for the outcome.
        """
        had_min_loss_scale = self._stage.is_at_min_loss_scale()
        # Prodigy's rate is a ratio of two sums, of which one would lose the idle weights. So it takes their zeros.
        skipped = frozenset() if self._train.optimizer_row.finds_its_rate else idle
        with self._breaking_on_error():
            with self.state.buffers.kept_only_if(lambda: update.was_applied):
                loss = self._passes(losses, idle)
                rate = rate(self.state.updates) if callable(rate) else rate
                for parameters in self._stage.optimizer.param_groups:
                    base_rate = rate[parameters["component"]] if isinstance(rate, Mapping) else rate
                    parameters["lr"] = base_rate * parameters["rate_scale"]
                with self._stage.without_updating_those_of(skipped) if skipped else nullcontext():
                    update = self._update()
            outcome = Outcome(loss, update.norm, update.was_applied, measures(), self.peak_memory)
        self._has_stepped = True
        self._in_flight = _InFlight(outcome, rate, skipped, had_min_loss_scale, report)
        if not (report and self._has_updated):  # The first update is checked before any work builds on it.
            self.settle()
        return outcome

    def settle(self) -> None:
        """Waits for the step in flight, if there is one, and counts and reports it. `state` is up to date only then.

        The weights are still those of that step, so the EMA follows them here, where an overflow is known.
        """
        if not (step := self._in_flight):
            return
        self._in_flight = None
        step.outcome.wait()
        if step.outcome.grad_norm is None:
            self.state.overflows += 1
            in_fp16 = self._train.precision == "fp16"
            if step.had_min_loss_scale if in_fp16 else self.state.overflows >= MOST_OVERFLOWS_IN_A_ROW:
                raise self.overflow_error()
        else:
            self._count_update(step.skipped)
        if step.report:
            step.report(step.outcome, step.rate)

    @contextmanager
    def settling_on_error(self) -> Iterator[None]:
        """An error inside does not cost the last whole step its report."""
        try:
            yield
        except Exception:
            with suppress(Exception):  # The first error is the one to show.
                self.settle()
            raise

    def dry_step(self, losses: Losses, idle: frozenset[str] = frozenset()) -> None:
        """Takes the memory that `step` would, and changes nothing."""
        with self._breaking_on_error(), self._stage.without_updating(), self.leaving_no_trace():
            self._passes(losses, idle)
            self._update()

    def forking_rng(self) -> AbstractContextManager[None]:
        return torch.random.fork_rng([self.device] if self.device.type == "cuda" else [])

    @contextmanager
    def leaving_no_trace(self) -> Iterator[None]:
        """Afterwards, the models' buffers and torch's generators are as they were."""
        with self.forking_rng(), restoring_buffers(self._root):
            yield

    def overflow_error(self) -> ZlaunchError:
        wider = "Set train.precision to bf16 or fp32, or lower" if self._train.precision == "fp16" else "Lower"
        return ZlaunchError(
            f"The gradients overflowed (NaN or infinity) in the last {self.state.overflows} steps, so nothing is being "
            f"learnt. {wider} train.learning_rate; keep train.max_grad_norm above 0, and add train.warmup_steps."
        )

    def run(self, work: Callable[[], Value]) -> Value:
        """Runs anything that uses the models, such as `generate`, in eval mode and without gradients."""
        return self._run(work, nullcontext())

    def run_gathered(self, model: torch.nn.Module, work: Callable[[bool], Value]) -> Value:
        """`run`. `work` is told whether the model is whole, so that each rank may call it as often as it likes."""

        def on_whole() -> Value:
            self._is_in_a_call = False  # No gather is left open, so the ranks can still save after an error.
            return work(True)

        if self._stage.is_whole(model):
            return self.run(on_whole)
        if self.gathers_for_generation:
            return self._run(on_whole, self._stage.with_whole(model))
        return self.run(partial(work, False))

    def map(
        self,
        work: Callable[[Any], Value],
        items: Sequence[Any],
        load: Callable[[Any], Any] = lambda item: item,
        progress: Progress = Progress(),  # noqa: B008 (it has no state)
        run: Run | None = None,
    ) -> list[Value]:
        """Shares rank 0's `items` out, runs `work(load(item))` for each, and returns all results to all ranks.

        `run` is that of another engine, for models that are not in this one.
        """
        self.stop_if_asked()
        items = group.broadcast_object(items, self._hosts)
        results = []
        # A rank that is short repeats the last item, to stay in step.
        share = [items[min(start + self.rank, len(items) - 1)] for start in range(0, len(items), self.ranks)]
        for done, loaded in enumerate(prefetch(load, share), 1):
            results.append((run or self.run)(partial(work, loaded)))
            progress.advance(done, len(share))
        by_rank = self.gather(results)
        return [by_rank[index % self.ranks][index // self.ranks] for index in range(len(items))]

    @contextmanager
    def with_ema_weights(self) -> Iterator[None]:
        """Inside, the models and `trained_weights` have the EMA, if the run keeps one."""
        self.settle()
        ema = self.state.ema
        with self._breaking_on_error(), ema.in_place_of_the_weights() if ema else nullcontext():
            yield

    def trained_weights(self) -> Iterator[tuple[str, torch.Tensor]]:
        """This rank's changed buffers, then the fp32 value of each parameter that trains, gathered as it is asked for.

        All ranks must exhaust it.
        """
        yield from self.state.buffers.to_export().items()
        for name, whole in zip(self._trained, self.state.whole_weights(), strict=True):
            yield name, whole
            group.catch_up(self.device)

    def announce(self, call: str) -> None:
        """Raises unless every rank is about to make this same call."""
        self._check_is_unbroken()
        if self._lockstep:
            self._lockstep.announce(call)

    def share_failure(self) -> bool:
        if self._is_in_a_call and self.device.type == "cuda" and self.ranks > 1:
            return False  # The GPU may hold gathers that never end, and a save would queue behind them.
        return super().share_failure()

    @contextmanager
    def _breaking_on_error(self) -> Iterator[None]:
        """An error may leave half a step's gradients, the EMA in place of the weights, or the ranks out of step.

        Undoing that takes collectives which the other ranks may never join, so every later call is refused instead.
        """
        self._check_is_unbroken()
        try:
            yield
        except Stopped:
            raise
        except BaseException as error:
            self._failure = self._failure or f"{type(error).__name__}: {in_one_line(error)}"
            raise
        self._check_is_unbroken()  # A call inside may have failed, and been caught.

    def _check_is_unbroken(self) -> None:
        if self._failure:
            raise ZlaunchError(
                f"The session can't continue, since an earlier call failed halfway and its error was caught "
                f"({self._failure}). Fix that error, or let it end the job."
            )

    def _run(self, work: Callable[[], Value], weights: AbstractContextManager[None]) -> Value:
        results: list[Value] = []
        with self._breaking_on_error():
            self.stop_if_asked()
            self._is_in_a_call = True
            self._stage.use_trace(OUTSIDE_STEPS)
            self._deepspeed.eval()
            with torch.no_grad(), self._as_zero3(), weights:
                self._forward(lambda: results.append(work()))  # DeepSpeed's hooks accept only tensors back.
            # Weights were prefetched for a backward pass that never came.
            self._stage.release()
            self._deepspeed.train()
            self._is_in_a_call = False
        return results[0]

    def _passes(self, losses: Losses, idle: frozenset[str]) -> torch.Tensor:
        """Runs a step's forward and backward passes, and settles the last step after the first. Returns the loss."""
        self._stage.use_trace(idle)
        total = torch.zeros((), device=self.device)
        for number, compute in enumerate(losses, 1):
            self.stop_if_asked()
            self._deepspeed.set_gradient_accumulation_boundary(number == len(losses))
            with self._as_zero3(), during(Activity.TRAINING):
                loss = self._forward(compute)
                if self._lockstep and not self._has_stepped:
                    audit.check_loss(loss, self._stage)
                self._deepspeed.backward(loss * self.ranks, scale_wrt_gas=False)  # DeepSpeed averages over ranks.
            audit.check_gradients_were_reduced(self._stage, self._trained)
            total += loss.detach()
            self.settle()
        return total

    def _update(self) -> Update:
        update = self._updater.update()
        self._stage.after_update()
        return update

    def _count_update(self, skipped: frozenset[str]) -> None:
        state = self.state
        if not state.updates:
            state.optimizer.start_at_zero(skipped)
        if not self._has_updated:
            with self._breaking_on_error():
                state.optimizer.check_is_savable()
            self._has_updated = True
        state.updates += 1
        state.idle.update(sorted(skipped))
        state.overflows = 0
        if state.ema:
            state.ema.update(state.updates)

    def _forward(self, work: Callable[[], Any]) -> Any:
        self._updater.order_streams()
        with self._stage.forward_context():
            return self._deepspeed(partial(self._lockstep.run, work) if self._lockstep else work)

    @contextmanager
    def _as_zero3(self) -> Iterator[None]:
        """Models and peft ask transformers whether they are partitioned. It says yes only while the engine runs,
        since it would also partition whatever `from_pretrained` loads, with no engine to gather it."""
        set_hf_deepspeed_config(self._accelerator.deepspeed_plugin.dschf)
        try:
            yield
        finally:
            unset_hf_deepspeed_config()
