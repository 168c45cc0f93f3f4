"""Settles every `auto` that is left once the task is built."""

import math
from dataclasses import dataclass
from fractions import Fraction

from zlaunch.errors import UsageError
from zlaunch.plan.hardware import Machine
from zlaunch.plan.sizes import Sizes
from zlaunch.spec import Spec
from zlaunch.tasks.task import Task
from zlaunch.weights.tensors import PRECISIONS

PACKED_BYTES = 4.5 / 8
USABLE_MEMORY = 0.8  # the rest goes to the CUDA context, NCCL's buffers and fragmentation


@dataclass(frozen=True)
class Plan:
    spec: Spec  # with no "auto"
    sizes: Sizes
    steps: int
    steps_per_epoch: int
    rows_per_step: int

    @property
    def ranks(self) -> int:
        return int(self.spec.launch.processes)

    @property
    def micro_batch_size(self) -> int:
        return int(self.spec.train.micro_batch_size)

    @property
    def accumulation(self) -> int:
        """The micro-batches that a rank runs in a full step."""
        return math.ceil(self.rows_per_step / self.ranks / self.micro_batch_size)

    @property
    def checkpoint_bytes(self) -> int:
        return self.sizes.trainable * 4 * _state_copies(self.spec)

    def samplings_after(self, step: int) -> int:
        return 1 + math.ceil((self.steps - step) / self.spec.eval.every) if self.spec.eval.prompts else 0


def make_plan(task: Task, machine: Machine) -> Plan:
    spec, train = task.spec, task.spec.train
    sizes = Sizes.of(task.components.values())
    steps_per_epoch = math.ceil(len(task.examples) / train.batch_size)
    steps = train.steps or math.ceil(Fraction(str(train.epochs)) * steps_per_epoch)
    if steps == 1 and train.warmup_steps:
        raise UsageError("the run's only step would have a learning rate of 0. Remove it.", "train.warmup_steps")

    rows = train.batch_size * (2 if task.examples.companions else 1)
    share = math.ceil(rows / int(spec.launch.processes))
    most_rows = share if train.micro_batch_size == "auto" else min(share, train.micro_batch_size)
    longest = max(int(examples.sizes.max()) for examples in (task.examples, task.held_out) if examples)
    kept_models = [component for component in task.components.values() if component.is_kept]
    room = USABLE_MEMORY * machine.memory_per_rank(spec) - _resident_bytes(spec, Sizes.of(kept_models))
    kept, checkpointed = task.activations.kept, task.activations.checkpointed

    checkpointing = train.gradient_checkpointing
    if checkpointing == "auto":
        checkpointing = checkpointed is not None and most_rows * longest * kept > room
    if checkpointing and checkpointed is None:
        raise UsageError("this model does not support it. Set it to false.", "train.gradient_checkpointing")
    if train.micro_batch_size == "auto":
        fitting = max(1, int(room // (longest * (checkpointed if checkpointing and checkpointed else kept))))
        most_rows = math.ceil(share / math.ceil(share / fitting))
    train = train.but(micro_batch_size=most_rows, gradient_checkpointing=checkpointing)
    return Plan(spec.but(train=train), sizes, steps, steps_per_epoch, rows)


def _state_copies(spec: Spec) -> int:
    """Of what trains, in fp32: the master weights, Adam's two moments and the moving average."""
    return 1 + 2 * (spec.train.optimizer == "adamw") + bool(spec.train.ema)


def _resident_bytes(spec: Spec, sizes: Sizes) -> float:
    """What a rank's device holds whatever the batch."""
    itemsize, ranks = PRECISIONS[spec.train.precision].itemsize, int(spec.launch.processes)
    offload = spec.zero.offload if spec.launch.device == "cuda" else "none"
    weights = 0 if offload == "all" else (sizes.parameters - sizes.packed) * itemsize + sizes.packed * PACKED_BYTES
    copies = _state_copies(spec) + 1  # the gradients
    optimizer = 0 if offload != "none" else sizes.trainable * 4 * copies
    in_flight = sizes.gathered + min(sizes.gathered, sizes.trainable) * 2
    return (weights + optimizer) / ranks + in_flight * itemsize
