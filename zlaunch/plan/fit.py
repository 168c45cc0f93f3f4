"""Spends a rank's memory: first on a micro-batch worth running, then on whole weights, then on larger micro-batches."""

import bisect
import math
from collections.abc import Callable

from zlaunch.errors import UsageError
from zlaunch.plan.hardware import Machine
from zlaunch.plan.memory import Memory, estimated, resident_share
from zlaunch.plan.needs import Needs
from zlaunch.spec import Spec

FILL = 0.85  # the rest is for what the estimate misses
DIFFUSION_MARGIN = 1.5  # on its activations: cuDNN's workspaces are not traced, and no GPU figure bounds them
ROUNDING = 100  # bytes
ENOUGH_TOKENS = 4096  # for a micro-batch's arithmetic to outweigh what each one costs beside it


def fitted(spec: Spec, needs: Needs, machine: Machine) -> tuple[Spec, int | None]:
    """The spec with no "auto", and the most tokens in a micro-batch where rows are joined."""
    train, longest, rows = spec.train, needs.longest, needs.rows_per_step(spec)
    share, packs = math.ceil(rows / spec.launch.ranks), train.packing is True
    most_rows = share if train.micro_batch_size == "auto" else min(share, train.micro_batch_size)
    wanted = needs.load(spec, most_rows)
    wanted = min(wanted, max(longest, ENOUGH_TOKENS)) if packs else wanted

    margin = DIFFUSION_MARGIN if spec.task == "diffusion" and spec.launch.device == "cuda" else 1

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
        checkpointing = can_checkpoint and not spec.is_own_code and not has_room(False, least, wanted)
    if checkpointing and not can_checkpoint:
        raise UsageError("this model does not support it. Set it to false.", "train.gradient_checkpointing")

    resident = most
    if least != most and not has_room(checkpointing, most, wanted):
        resident = _largest(0, 99, lambda percent: has_room(checkpointing, percent / 100, wanted)) / 100 or False
    padded_to = max(longest, needs.longest_validation)  # evaluation takes as many rows at once
    fitting = rows * padded_to
    if not spec.is_own_code:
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
        train = train.but(gradient_checkpointing=needs.activations.checkpointed is not None and not spec.is_own_code)
    # Packed rows are also held to a number of tokens, which is always ours to choose.
    rows = 1 if train.micro_batch_size == "auto" or train.packing is True else train.micro_batch_size
    zero = spec.zero.but(resident=resident_share(spec, needs.kept, spare=0))
    tightest = spec.but(train=train.but(micro_batch_size=rows), zero=zero)
    return estimated(tightest, needs, machine, needs.load(tightest, rows), needs.validation_micro_batch(tightest, None))


def _largest(least: int, most: int, holds: Callable[[int], bool]) -> int:
    """`least` if it holds for none."""
    return least + bisect.bisect(range(least + 1, most + 1), False, key=lambda value: not holds(value))
