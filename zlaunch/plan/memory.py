"""Spends a rank's memory: first on a micro-batch worth running, then on whole weights, then on larger micro-batches."""

import math
from dataclasses import dataclass

from zlaunch.errors import UsageError
from zlaunch.plan.sizes import Sizes
from zlaunch.spec import Spec
from zlaunch.tasks.task import Task
from zlaunch.weights.tensors import PRECISIONS

PACKED_BYTES = 4.5 / 8
USABLE_MEMORY = 0.8  # the rest goes to the CUDA context, NCCL's buffers and fragmentation
PADDED_MARGIN = 2  # the estimate is rougher for pictures, and for the architectures that are padded
ENOUGH_TOKENS = 4096  # for a micro-batch's arithmetic to outweigh what each one costs beside it


@dataclass(frozen=True)
class Fit:
    checkpointing: bool
    resident: bool | float
    most_rows: int
    most_tokens: int | None


def fitted(task: Task, rows: int, memory: int) -> Fit:
    """`rows` are those of a step. Sizes count tokens, or pixels."""
    spec, train, activations = task.spec, task.spec.train, task.activations
    sizes = Sizes.of(component for component in task.components.values() if component.is_kept)
    room = USABLE_MEMORY * memory - _held_bytes(spec, sizes) - activations.fixed
    share, packs = math.ceil(rows / spec.launch.ranks), train.packing is True
    most_rows = share if train.micro_batch_size == "auto" else min(share, train.micro_batch_size)
    longest = max(int(examples.sizes.max()) for examples in (task.examples, task.held_out) if examples)
    wanted = min(most_rows * longest, max(longest, ENOUGH_TOKENS)) if packs else most_rows * longest

    checkpointing = train.gradient_checkpointing
    if checkpointing == "auto":
        checkpointing = activations.checkpointed is not None and wanted * activations.kept > room
    if checkpointing and activations.checkpointed is None:
        raise UsageError("this model does not support it. Set it to false.", "train.gradient_checkpointing")
    each = activations.checkpointed if checkpointing and activations.checkpointed else activations.kept

    resident = resident_share(spec, sizes, room - wanted * each * (1 if packs else PADDED_MARGIN))
    fitting = max(longest, int((room - resident * _gathered_bytes(spec, sizes)) // each))
    if packs:
        return Fit(
            checkpointing, resident, rows if train.micro_batch_size == "auto" else train.micro_batch_size, fitting
        )
    if train.micro_batch_size == "auto":
        most_rows = math.ceil(share / math.ceil(share / (fitting // longest)))
    return Fit(checkpointing, resident, most_rows, None)


def resident_share(spec: Spec, sizes: Sizes, spare: float) -> bool | float:
    """Of the weights' bytes."""
    if spec.zero.stage < 3:
        return True
    if spec.zero.resident != "auto":
        return spec.zero.resident
    if spec.zero.offload == "all" or spec.is_own_code:  # whose activations are not known
        return False
    share = math.floor(100 * spare / max(1, _gathered_bytes(spec, sizes))) / 100
    return share if 0 < share < 1 else share >= 1


def weight_bytes(spec: Spec, sizes: Sizes) -> float:
    return (sizes.parameters - sizes.packed) * PRECISIONS[spec.train.precision].itemsize + sizes.packed * PACKED_BYTES


def state_copies(spec: Spec) -> int:
    """Of what trains, in fp32: the master weights, Adam's two moments and the moving average."""
    return 1 + 2 * (spec.train.optimizer == "adamw") + bool(spec.train.ema)


def _gathered_bytes(spec: Spec, sizes: Sizes) -> float:
    """What it adds to keep all weights whole. A frozen one then needs no slice beside it."""
    whole, trained = weight_bytes(spec, sizes), sizes.trainable * PRECISIONS[spec.train.precision].itemsize
    return whole - (whole - trained) / spec.launch.ranks


def _held_bytes(spec: Spec, sizes: Sizes) -> float:
    """What a rank's device holds whatever the batch, with no weights resident."""
    itemsize, ranks = PRECISIONS[spec.train.precision].itemsize, spec.launch.ranks
    offload = spec.zero.offload if spec.launch.device == "cuda" else "none"
    weights = 0 if offload == "all" else weight_bytes(spec, sizes)
    copies = state_copies(spec) + 1  # the gradients
    optimizer = 0 if offload != "none" else sizes.trainable * 4 * copies
    whole_gradients = sizes.trainable * (4 + itemsize) * (spec.zero.stage == 1)
    in_flight = sizes.gathered + min(sizes.gathered, sizes.trainable) * 2
    return (weights + optimizer) / ranks + whole_gradients + in_flight * itemsize
