"""Settles every `auto` that is left once the task is built."""

import bisect
import math
from collections.abc import Callable
from dataclasses import dataclass

from zlaunch.errors import UsageError
from zlaunch.plan.hardware import Machine
from zlaunch.plan.memory import Memory, estimated, resident_share, state_copies
from zlaunch.plan.needs import Needs, Sizes, steps_of
from zlaunch.spec import Spec
from zlaunch.tasks.base import Task

# MERGED plan.fit: Spends a rank's memory: first on a micro-batch worth running, then on whole weights, then on larger
# micro-batches.

FILL = 0.85  # the rest is for what the estimate misses
ROUNDING = 100  # bytes
ENOUGH_TOKENS = 4096  # for a micro-batch's arithmetic to outweigh what each one costs beside it


def fitted(spec: Spec, needs: Needs, machine: Machine) -> tuple[Spec, int | None]:
    """The spec with no "auto", and the most tokens in a micro-batch where rows are joined."""
    train, longest, rows = spec.train, needs.longest, needs.rows_per_step(spec)
    share, packs = math.ceil(rows / spec.launch.ranks), train.packing is True
    most_rows = share if train.micro_batch_size == "auto" else min(share, train.micro_batch_size)
    wanted = needs.load(spec, most_rows)
    wanted = min(wanted, max(longest, ENOUGH_TOKENS)) if packs else wanted

    margin = spec.modality.gpu_activation_margin if spec.launch.device == "cuda" else 1

    def settled(checkpointing: bool, resident: bool | float) -> Spec:
        return spec.but(train=train.but(gradient_checkpointing=checkpointing), zero=spec.zero.but(resident=resident))

    def has_room(checkpointing: bool, resident: bool | float, load: int) -> bool:
        memory = estimated(settled(checkpointing, resident), needs, machine, math.ceil(load * margin))
        return memory.in_a_pass <= FILL * memory.room and memory.peak <= max(FILL * memory.room, unavoidable)

    least, most = (resident_share(spec, needs.kept, spare) for spare in (0, math.inf))
    can_checkpoint, checkpointing = needs.activations.checkpointed is not None, train.gradient_checkpointing
    # Where another moment is the fullest, such as the one before step 1, slower passes would gain nothing.
    unavoidable = estimated(settled(can_checkpoint, least), needs, machine, longest).peak + ROUNDING
    if checkpointing == "auto":
        checkpointing = can_checkpoint and not spec.is_custom and not has_room(False, least, wanted)
    if checkpointing and not can_checkpoint:
        raise UsageError("this model does not support it. Set it to false.", "train.gradient_checkpointing")

    resident = most
    if least != most and not has_room(checkpointing, most, wanted):
        resident = _largest(0, 99, lambda percent: has_room(checkpointing, percent / 100, wanted)) / 100 or False
    padded_to = max(longest, needs.longest_validation)  # evaluation takes as many rows at once
    fitting = rows * padded_to
    if not spec.is_custom:
        fitting = _largest(longest, fitting, lambda load: has_room(checkpointing, resident, load))
    if train.micro_batch_size != "auto":
        most_rows = train.micro_batch_size if packs else most_rows
    elif packs:
        most_rows = rows
    else:
        most_rows = math.ceil(share / math.ceil(share / max(1, fitting // padded_to)))
    spec = settled(checkpointing, resident)
    return spec.but(train=spec.train.but(micro_batch_size=most_rows)), fitting if packs else None


def least_memory(spec: Spec, needs: Needs, machine: Machine) -> Memory:
    """What the job needs with every "auto" at its tightest. Settings that the spec gives stay as they are."""
    train = spec.train
    if train.gradient_checkpointing == "auto":
        train = train.but(gradient_checkpointing=needs.activations.checkpointed is not None and not spec.is_custom)
    # Packed rows are also held to a number of tokens, which is always ours to choose.
    rows = 1 if train.micro_batch_size == "auto" or train.packing is True else train.micro_batch_size
    zero = spec.zero.but(resident=resident_share(spec, needs.kept, spare=0))
    tightest = spec.but(train=train.but(micro_batch_size=rows), zero=zero)
    return estimated(tightest, needs, machine, needs.load(tightest, rows), needs.validation_micro_batch(tightest, None))


def _largest(least: int, most: int, holds: Callable[[int], bool]) -> int:
    """`least` if it holds for none."""
    return least + bisect.bisect(range(least + 1, most + 1), False, key=lambda value: not holds(value))


@dataclass(frozen=True)
class Plan:
    spec: Spec  # with no "auto"
    sizes: Sizes
    steps: int
    steps_per_epoch: int
    rows_per_step: int
    most_tokens: int | None = None  # in a micro-batch, where its rows are joined
    memory: Memory | None = None  # None for a script
    least_memory: Memory | None = None  # with every "auto" at its tightest

    @property
    def ranks(self) -> int:
        return self.spec.launch.ranks

    @property
    def micro_batch_size(self) -> int:
        """Of an even split. Joined rows are dealt by their tokens, so a rank may get more."""
        return min(int(self.spec.train.micro_batch_size), math.ceil(self.rows_per_step / self.ranks))

    @property
    def accumulation(self) -> int:
        """The micro-batches that a rank runs in a full step, unless `most_tokens` makes it more."""
        return math.ceil(self.rows_per_step / self.ranks / self.micro_batch_size)

    @property
    def checkpoint_bytes(self) -> int:
        return self.sizes.trainable * 4 * state_copies(self.spec)

    def samplings_after(self, step: int) -> int:
        return 1 + math.ceil((self.steps - step) / self.spec.eval.every) if self.spec.eval.prompts else 0


def make_plan(task: Task, machine: Machine) -> Plan:
    return plan_for(task.spec, Needs.of(task), machine)


def plan_for(spec: Spec, needs: Needs, machine: Machine) -> Plan:
    """`spec` may differ from that of the task in whatever does not change its models or its data."""
    train = spec.train
    steps_per_epoch = math.ceil(needs.examples / train.batch_size)
    steps = steps_of(train, needs.examples)
    if steps == 1 and train.warmup_steps:
        raise UsageError("the run's only step would have a learning rate of 0. Remove it.", "train.warmup_steps")

    least = least_memory(spec, needs, machine)
    spec, most_tokens = fitted(spec, needs, machine)
    loads = needs.micro_batch(spec, most_tokens), needs.validation_micro_batch(spec, most_tokens)
    memory = estimated(spec, needs, machine, *loads)
    least = min(least, memory, key=lambda estimate: estimate.peak)
    return Plan(spec, needs.sizes, steps, steps_per_epoch, needs.rows_per_step(spec), most_tokens, memory, least)
