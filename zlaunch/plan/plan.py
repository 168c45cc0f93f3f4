"""`Plan`, and the search that settles every "auto" that is left once the task is built.

A rank's memory is spent first on a micro-batch worth running, then on resident weights, then on larger micro-batches.
"""

import bisect
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from zlaunch.data.timetable import Timetable
from zlaunch.errors import UsageError
from zlaunch.plan.hardware import Machine
from zlaunch.plan.long_rows import LongRows, cheapest_within, check_long_rows, options_for
from zlaunch.plan.memory import FILL, Memory, estimate_memory, resident_share, state_copies
from zlaunch.plan.workload import ModelSizes, Workload
from zlaunch.spec import Spec
from zlaunch.spec.optimizer import check_muon_has_work
from zlaunch.spec.schema import epochs_in
from zlaunch.tasks.base import FP32, GenerationSizes

# For a curve alone, a run of few steps does not write a large checkpoint at each evaluation.
FEW_STEPS = 1000
LARGE_CHECKPOINT = 2_000_000_000
ROUNDING = 100  # bytes
ENOUGH_TOKENS = 4096  # for a micro-batch's arithmetic to outweigh its fixed costs


@dataclass(frozen=True)
class Plan:
    """How a job will run."""

    spec: Spec  # with no "auto"
    sizes: ModelSizes
    kept_sizes: ModelSizes  # of the models in the engine that trains
    timetable: Timetable
    rows_per_step: int  # With `train.batch_tokens`, most steps have fewer.
    most_tokens: int | None = None  # in a micro-batch, where its sequences are packed
    generation: GenerationSizes | None = None  # where a rollout samples
    memory: Memory | None = None  # None for a script
    least_memory: Memory | None = None  # with every "auto" at its tightest

    @property
    def steps(self) -> int:
        return self.timetable.steps

    @property
    def steps_per_epoch(self) -> int:
        return self.timetable.steps_per_epoch

    @property
    def ranks(self) -> int:
        return self.spec.launch.ranks

    @property
    def micro_batch_size(self) -> int:
        """The rows of a micro-batch in an even split. Packed rows are balanced by tokens, so a rank may get more."""
        return min(int(self.spec.train.micro_batch_size), math.ceil(self.rows_per_step / self.spec.data_ranks))

    @property
    def accumulation(self) -> int:
        """The micro-batches that a rank runs in a full step, unless `most_tokens` makes it more."""
        return math.ceil(self.rows_per_step / self.spec.data_ranks / self.micro_batch_size)

    @property
    def checkpoint_bytes(self) -> int:
        return self.sizes.trainable * FP32 * state_copies(self.spec)

    @property
    def saves_best(self) -> bool:
        """Whether each new best step gets a checkpoint, also where none is due."""
        is_costly = self.steps < FEW_STEPS and self.checkpoint_bytes > LARGE_CHECKPOINT
        return not (is_costly and self.timetable.only_draws_a_curve)

    def samplings_after(self, step: int) -> int:
        return 1 + self.timetable.times_due(self.timetable.sampling_every, step) if self.spec.eval.prompts else 0


def plan_for(spec: Spec, workload: Workload, machine: Machine, long_rows: LongRows | None = None) -> Plan:
    """Plans a job. `spec` may differ from that of the task in whatever changes neither its models nor its steps.

    `long_rows` takes the place of the values that the machine's memory would call for.
    """
    _check_can_be_followed(spec, workload)
    options = options_for(spec, workload, machine)
    least = options[cheapest_within(options, room=0)]
    long_rows = long_rows or cheapest_within(options, least.room)
    spec, most_tokens = _settle_auto(with_autos_off(long_rows.applied_to(spec)), workload, machine)
    tokens = workload.micro_batch_tokens(spec, most_tokens)
    spec = _settle_generation(spec, workload, machine, tokens)
    memory = estimate_memory(spec, workload, machine, tokens, workload.validation_tokens(spec, most_tokens))
    return Plan(
        spec,
        workload.sizes,
        workload.kept_sizes,
        workload.timetable,
        rows_per_step=workload.rows_per_step,
        most_tokens=most_tokens,
        generation=workload.activations.generation,
        memory=memory,
        least_memory=min(least, memory, key=lambda estimate: estimate.peak),
    )


def with_autos_off(spec: Spec) -> Spec:
    """Turns off what is still `auto` of compiling, and of the settings for long rows."""
    return LongRows.of(spec).applied_to(spec.but(train=spec.train.but(compile=spec.train.compile is True)))


def _check_can_be_followed(spec: Spec, workload: Workload) -> None:
    """Refuses the settings that only the data or the models show to be wrong."""
    check_long_rows(spec, workload)
    if spec.train.optimizer_row.takes == "hidden_matrices":
        check_muon_has_work(workload.sizes.hidden_matrices)
    timetable = workload.timetable
    if timetable.steps == 1 and (spec.train.warmup_steps or spec.train.warmup_ratio):
        key = "train.warmup_ratio" if spec.train.warmup_ratio else "train.warmup_steps"
        raise UsageError("the run's only step would have a learning rate of 0. Remove it.", key)
    for every in filter(epochs_in, (spec.eval.every, spec.checkpoint.every)):
        timetable.times_due(every, 0)  # It refuses more epochs than it can count.
    if not workload.validation_rows and (spec.export.select == "best" or spec.eval.patience):
        raise UsageError(
            "it goes by the validation loss, and this job has no validation rows. Add data.eval, such as 0.05.",
            "export.select" if spec.export.select == "best" else "eval.patience",
        )


def _settle_auto(spec: Spec, workload: Workload, machine: Machine) -> tuple[Spec, int | None]:
    """The spec with no "auto", and the most tokens in a micro-batch where sequences are packed."""
    train = spec.train
    packs = train.packing is True
    rows = workload.rows_per_step
    share = math.ceil(rows / spec.data_ranks)
    most_rows = share if train.micro_batch_size == "auto" else min(share, train.micro_batch_size)
    wanted = workload.expected_tokens(spec, most_rows)
    if packs:
        wanted = min(wanted, max(workload.longest, ENOUGH_TOKENS))
    margin = spec.modality.gpu_activation_margin if spec.launch.device == "cuda" else 1

    def settled(checkpointing: bool, resident: bool | float) -> Spec:
        return spec.but(train=train.but(gradient_checkpointing=checkpointing), zero=spec.zero.but(resident=resident))

    def has_room(checkpointing: bool, resident: bool | float, tokens: int) -> bool:
        memory = estimate_memory(settled(checkpointing, resident), workload, machine, math.ceil(tokens * margin))
        return memory.in_a_pass <= FILL * memory.room and memory.peak <= max(FILL * memory.room, unavoidable)

    least, most = (resident_share(spec, workload.kept_sizes, spare) for spare in (0, math.inf))
    can_checkpoint = workload.activations.checkpointed is not None
    # Where another phase is the fullest, such as the one before step 1, slower passes would gain nothing.
    unavoidable = estimate_memory(settled(can_checkpoint, least), workload, machine, workload.longest).peak + ROUNDING

    checkpointing = train.gradient_checkpointing
    if checkpointing == "auto":
        checkpointing = can_checkpoint and not spec.is_custom and not has_room(False, least, wanted)
    if checkpointing and not can_checkpoint:
        raise UsageError("this model does not support it. Set it to false.", "train.gradient_checkpointing")

    resident = most
    if least != most and not has_room(checkpointing, most, wanted):
        resident = _largest(0, 99, lambda percent: has_room(checkpointing, percent / 100, wanted)) / 100 or False

    padded_to = max(workload.longest, workload.longest_validation)  # Evaluation takes as many rows at once.
    most_tokens = rows * padded_to
    if not spec.is_custom:
        most_tokens = _largest(workload.longest, most_tokens, lambda tokens: has_room(checkpointing, resident, tokens))
    if spec.zero.offload_activations and spec.launch.device == "cuda":
        with_tokens = partial(estimate_memory, settled(checkpointing, resident), workload, machine)
        most_tokens = _largest(workload.longest, most_tokens, lambda tokens: with_tokens(tokens).has_ram_to_spare)
    if packs:
        most_rows = rows if train.micro_batch_size == "auto" else train.micro_batch_size
    elif train.micro_batch_size == "auto":
        most_rows = math.ceil(share / math.ceil(share / max(1, most_tokens // padded_to)))
    spec = settled(checkpointing, resident)
    return spec.but(train=spec.train.but(micro_batch_size=most_rows)), most_tokens if packs else None


def _settle_generation(spec: Spec, workload: Workload, machine: Machine, tokens: int) -> Spec:
    """Sampling has a pass's memory, and what is spare. Gathering the model once is worth more than a large cache."""
    if not (generation := workload.activations.generation):
        return spec
    room = max(FILL * machine.memory_per_rank(spec), estimate_memory(spec, workload, machine, tokens).peak + ROUNDING)

    def has_room(changed: Spec) -> bool:
        return estimate_memory(changed, workload, machine, tokens).peak <= room

    def gathering(gathers: bool) -> Spec:
        return spec.but(zero=spec.zero.but(gather_for_generation=gathers))

    def caching(most: int) -> Spec:
        return spec.but(train=spec.train.but(cache_tokens=most))

    if spec.zero.gather_for_generation == "auto":
        spec = gathering(has_room(gathering(True)))
    if spec.train.cache_tokens == "auto":
        # Prompts do not divide evenly, so a rank may get one more than its share.
        share = math.ceil(workload.timetable.examples_per_step / spec.launch.ranks)
        wanted = max(generation.least_tokens, generation.tokens * share // workload.timetable.examples_per_step)
        spec = caching(_largest(generation.least_tokens, wanted, lambda most: has_room(caching(most))))
    return spec


def _largest(least: int, most: int, holds: Callable[[int], bool]) -> int:
    """The largest value up to `most` for which `holds` is true, or `least` if there is none."""
    return least + bisect.bisect(range(least + 1, most + 1), False, key=lambda value: not holds(value))
