"""What was derived from the spec, said before training starts."""

import math
from collections.abc import Iterator
from typing import Any

from zlaunch.plan.hardware import Machine
from zlaunch.plan.memory import Memory, weight_bytes
from zlaunch.plan.plan import Plan
from zlaunch.plan.sizes import Sizes
from zlaunch.screen.text import plural, rounded
from zlaunch.spec import SpecFile
from zlaunch.tasks.task import Task

TAKEN_SHARE = 0.05  # the driver and a display hold less


def derived_lines(spec_file: SpecFile, plan: Plan, task: Task, machine: Machine) -> dict[str, str]:
    spec, sizes = plan.spec, plan.sizes
    where = f"{machine.gpu_name} (NCCL)" if spec.launch.device == "cuda" else "the CPU (gloo)"
    where += f" of {spec.launch.nodes} machines" * (plan.ranks > int(spec.launch.processes))
    validation = f", {len(task.validation):,} held out" if task.validation else ""
    offload = {"none": "", "optimizer": ", optimizer offloaded", "all": ", optimizer and parameters offloaded"}
    return {
        "Model": f"{spec.model.path or spec.task}, {rounded(sizes.parameters)} parameters",
        "Trains": f"{f'a LoRA of rank {spec.lora.rank}' if spec.lora else 'in full'}: "
        f"{sizes.trainable:,} parameters ({sizes.trainable / sizes.parameters:.2%})",
        "Data": f"{plural(len(task.examples), task.example_name)} "
        f"with {int(task.examples.targets.sum()):,} trained {task.unit}{validation}",
        **task.described,
        "Ranks": f"{plan.ranks} on {where}, ZeRO-{spec.zero.stage}, {spec.train.precision}{offload[spec.zero.offload]}",
        **_inherited_fp32(spec_file, plan, machine),
        "Weights": _weights(plan, task),
        "Batch": f"{plural(plan.rows_per_step, 'row')} a step: {_split(plan, task)}",
        **({"Memory": needed(plan)} if plan.memory else {}),
        "Steps": f"{plan.steps:,} ({plan.steps_per_epoch:,} an epoch)",
        "Defaults": " ".join(_defaults(spec_file, plan)),
    }


def _inherited_fp32(spec_file: SpecFile, plan: Plan, machine: Machine) -> dict[str, str]:
    """On GPUs, `auto` gives fp32 only to a stored run, such as one that began on the CPU before they were repaired."""
    if plan.spec.launch.device != "cuda" or plan.spec.train.precision != "fp32":
        return {}
    if spec_file.spec.train.precision != "auto":
        return {}
    faster = "bf16" if machine.gpus_have_bf16 else "fp16"
    return {"Precision": f"fp32, as the run began; for speed, add --accept-changes train.precision={faster}"}


def _weights(plan: Plan, task: Task) -> str:
    if plan.ranks == 1 and plan.spec.zero.offload != "all":
        return "whole on the one rank"
    if not (zero := plan.spec.zero).resident:
        return "partitioned, and gathered a block at a time"
    components = [component for component in task.components.values() if component.is_kept]
    kept = plan.sizes if len(components) == len(task.components) else Sizes.of(components)
    size = rounded(float(zero.resident) * weight_bytes(plan.spec, kept), "B")
    if zero.stage < 3:
        return f"whole on each rank ({size})"
    share = "all" if zero.resident == 1 else f"{zero.resident:.0%}"
    return f"{share} stay gathered on each rank ({size}), for speed; zero.resident=false saves that memory"


def _split(plan: Plan, task: Task) -> str:
    ranks, parts = plural(plan.ranks, "rank"), plural(plan.accumulation, "micro-batch", "es")
    most_rows, shapes = int(plan.spec.train.micro_batch_size), task.examples.shapes
    if not plan.most_tokens:
        more = ", or more where shapes differ" if shapes is not None and shapes.min() < shapes.max() else ""
        return f"{ranks} x {parts} of up to {plural(most_rows, 'row')}{more}"
    limits = [plural(most_rows, "row")] if most_rows < plan.rows_per_step else []
    if plan.most_tokens < most_rows * int(task.examples.sizes.max()):
        parts, limits = "micro-batches", [*limits, f"{plan.most_tokens:,} tokens"]
    return f"{ranks} x {parts}{' of up to ' if limits else ''}{' and '.join(limits)}, dealt by their tokens"


def verdict(memory: Memory) -> str:
    def of(needed: int, room: int | None) -> str:
        return rounded(needed, "B") + (f" of {rounded(room, 'B')}" if room else "")

    least = "about" if memory.knows_activations else "activations, and"
    if not memory.on_gpus:
        return f"{least} {rounded(memory.peak, 'B')} a rank; {of(memory.host_peak, memory.host_room)} of RAM in all"
    return f"{least} {of(memory.peak, memory.room)} on each GPU; {of(memory.host_peak, memory.host_room)} of RAM"


def needed(plan: Plan) -> str:
    """The least that the job needs, apart from what its "auto" settings spend on speed."""
    memory, least = plan.memory, plan.least_memory
    assert memory and least
    if rounded(least.peak, "B") == rounded(memory.peak, "B") or not memory.knows_activations:
        return verdict(memory)
    return f"at least {rounded(least.peak, 'B')}, and for speed takes {verdict(memory)}"


def plan_notes(plan: Plan, task: Task) -> Iterator[str]:
    if plan.memory and not plan.memory.fits:
        yield (
            f"This job will probably run out of memory: it needs {needed(plan)}. "
            "`zlaunch plan`, with the same arguments, lists the changes that make it fit."
        )
    yield from cautions(plan, task)


def cautions(plan: Plan, task: Task) -> Iterator[str]:
    train = plan.spec.train
    if plan.memory and plan.memory.taken > TAKEN_SHARE * plan.memory.room:
        yield (
            f"Other programs hold {rounded(plan.memory.taken, 'B')} of a GPU, so the plan goes by the "
            f"{rounded(plan.memory.room, 'B')} that are free. nvidia-smi lists them."
        )
    if min(plan.rows_per_step, len(task.examples.sizes)) < plan.ranks:
        yield f"A step has fewer rows than the {plan.ranks} ranks, so some idle. Raise train.batch_size."
    if train.warmup_steps >= plan.steps:
        yield f"The run ends before its {train.warmup_steps} warm-up steps do, below the full learning rate."
    if train.ema and not train.ema_warmup and (start := train.ema**plan.steps) > 0.1:
        yield (
            f"With train.ema at {train.ema}, the untrained weights will be {start:.0%} of the result. "
            f"For {plural(plan.steps, 'step')}, {math.exp(-5 / plan.steps):.4f} or less lets them fade."
        )


def _defaults(spec_file: SpecFile, plan: Plan) -> Iterator[str]:
    """Each value that zlaunch chose, as the override that would set it."""
    given = spec_file.spec.model_dump()
    train = plan.spec.train
    # These mean nothing to most jobs.
    applies = {"path": False, "routers": False, "ema_warmup": train.ema, "router_aux_loss": train.router_aux_loss}
    for section, values in plan.spec.as_written().items():
        for name, value in values.items() if isinstance(values, dict) else ():
            chosen = not spec_file.sets(f"{section}.{name}") or given[section][name] == "auto"
            if chosen and applies.get(name, True) and value != [] and not isinstance(value, dict):
                yield f"{section}.{name}={_as_typed(value)}"


def _as_typed(value: Any) -> str:
    return ",".join(value) if isinstance(value, list) else str(value).lower()
