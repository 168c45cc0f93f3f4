"""Settles every `auto` that is left once the task is built."""

import math
from dataclasses import dataclass

from zlaunch.errors import UsageError
from zlaunch.plan.fit import fitted, least_memory
from zlaunch.plan.hardware import Machine
from zlaunch.plan.memory import Memory, estimated, state_copies
from zlaunch.plan.needs import Needs, steps_of
from zlaunch.plan.sizes import Sizes
from zlaunch.spec import Spec
from zlaunch.tasks.task import Task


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
