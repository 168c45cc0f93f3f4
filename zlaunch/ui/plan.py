"""What `zlaunch plan` prints: for a person, or as JSON values."""

import math
import re
import shlex
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from rich.console import Console
from rich.text import Text

from zlaunch.errors import some_of
from zlaunch.plan.forecast import Forecast
from zlaunch.plan.hardware import Machine
from zlaunch.plan.memory import Memory, weight_bytes
from zlaunch.plan.needs import Sizes
from zlaunch.plan.plan import FILL, Plan
from zlaunch.plan.remedies import Remedy
from zlaunch.spec import SpecFile
from zlaunch.tasks.base import Task
from zlaunch.ui.text import format_quantity, plural, printable

# MERGED screen.derived: What was derived from the spec, said before training starts.

TAKEN_SHARE = 0.05  # the driver and a display hold less


def derived_lines(spec_file: SpecFile, plan: Plan, task: Task, machine: Machine) -> dict[str, str]:
    spec, sizes = plan.spec, plan.sizes
    where = f"{machine.gpu_name} (NCCL)" if spec.launch.device == "cuda" else "the CPU (gloo)"
    where += f" of {spec.launch.nodes} machines" * (plan.ranks > int(spec.launch.processes))
    validation = f", {len(task.validation):,} held out" if task.validation else ""
    offload = {"none": "", "optimizer": ", optimizer offloaded", "all": ", optimizer and parameters offloaded"}
    return {
        "Model": f"{spec.model.path or spec.task}, {format_quantity(sizes.parameters)} parameters",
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
    size = format_quantity(float(zero.resident) * weight_bytes(plan.spec, kept), "B")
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
        return format_quantity(needed, "B") + (f" of {format_quantity(room, 'B')}" if room else "")

    least = "about" if memory.knows_activations else "activations, and"
    if not memory.on_gpus:
        peak = format_quantity(memory.peak, "B")
        return f"{least} {peak} a rank; {of(memory.host_peak, memory.host_room)} of RAM in all"
    return f"{least} {of(memory.peak, memory.room)} on each GPU; {of(memory.host_peak, memory.host_room)} of RAM"


def needed(plan: Plan) -> str:
    """The least that the job needs, apart from what its "auto" settings spend on speed."""
    memory, least = plan.memory, plan.least_memory
    assert memory and least
    if format_quantity(least.peak, "B") == format_quantity(memory.peak, "B") or not memory.knows_activations:
        return verdict(memory)
    return f"at least {format_quantity(least.peak, 'B')}, and for speed takes {verdict(memory)}"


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
            f"Other programs hold {format_quantity(plan.memory.taken, 'B')} of a GPU, so the plan goes by the "
            f"{format_quantity(plan.memory.room, 'B')} that are free. nvidia-smi lists them."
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


LABEL_WIDTH = 10
OPENS, CLOSES = "[[", "]]"
PIECE_CHARACTERS = 400
MOST_PIECES = 12
TIGHT = (1 + FILL) / 2
_REPEATED_TOKEN = re.compile(r"(<[^<>]{1,40}>)\1{3,}")
PARTS = {
    "weights": "weights",
    "buffers": "buffers",
    "gradients": "gradients",
    "optimizer": "optimizer",
    "gathered": "gathered blocks",
    "activations": "activations",
    "logits": "logits",
    "optimizer_step": "more, while it updates",
    "warm_up": "more, before step 1",
    "evaluation": "more, while it evaluates",
    "sampling": "more, while it samples",
    "export": "more, while it exports",
    "runtime": "runtime",
}


def as_values(forecast: Forecast) -> dict[str, Any]:
    plan, task, memory, preview = forecast.plan, forecast.task, forecast.memory, forecast.preview
    sizes = task.examples.sizes
    return {
        "parameters": plan.sizes.parameters,
        "trainable_parameters": plan.sizes.trainable,
        "steps": plan.steps,
        "peak_memory_bytes": memory.peak,
        "least_memory_bytes": forecast.least_memory.peak,
        "fits": memory.fits,
        "ranks": plan.ranks,
        "device": plan.spec.launch.device,
        "steps_per_epoch": plan.steps_per_epoch,
        "components": [facts._asdict() for facts in forecast.components],
        "data": {
            "rows": task.counts,
            "sizes": {"least": int(sizes.min()), "mean": float(sizes.mean()), "most": int(sizes.max())},
            "example": preview and example_values(preview.where, preview.pieces),
        },
        "memory": {
            "rank_bytes": memory.rank,
            "rank_limit_bytes": memory.room,
            "host_bytes": memory.host,
            "host_peak_bytes": memory.host_peak,
            "host_limit_bytes": memory.host_room,
            "counts_activations": memory.knows_activations,
            "micro_batch_load": memory.load,
        },
        "disk": {f"{name}_bytes": size for name, size in forecast.disk._asdict().items()},
        "remedies": [
            {
                "overrides": remedy.overrides,
                "changes_result": remedy.changes_result,
                "peak_memory_bytes": _memory_of(remedy).peak,
                "least_memory_bytes": remedy.plan.least_memory and remedy.plan.least_memory.peak,
                "host_peak_bytes": _memory_of(remedy).host_peak,
            }
            for remedy in forecast.remedies
        ],
        "run": forecast.outlook._asdict(),
        "notes": list(_notes(forecast)),
        "spec": plan.spec.as_written(),
    }


def show(forecast: Forecast, written: list[Path], out: TextIO) -> None:
    console = Console(file=out, soft_wrap=True, highlight=False)
    width = max(60, min(console.width, 120))

    def say(text: str = "", style: str = "") -> None:
        console.print(Text(printable(text), style))

    def labelled(label: str, text: str, style: str = "") -> None:
        lines = textwrap.wrap(text, width - LABEL_WIDTH, break_long_words=False, break_on_hyphens=False)
        say(label.ljust(LABEL_WIDTH) + f"\n{' ' * LABEL_WIDTH}".join(lines), style)

    lines = derived_lines(forecast.spec_file, forecast.plan, forecast.task, forecast.machine)
    for label, text in lines.items():
        if label not in ("Memory", "Parts"):
            labelled(label, text, "dim" * (label == "Defaults"))
        if label == "Data" and forecast.preview:
            labelled("Lengths", forecast.preview.lengths)
    say()
    say(_components(forecast))
    if forecast.preview:
        say()
        console.print(_example(forecast))
    say()
    say(_memory_table(forecast))
    say()
    labelled("Disk", _disk(forecast))
    for number, line in enumerate(forecast.outlook.text.splitlines()):
        labelled("" if number else "Run", line, "yellow" if forecast.outlook.action == "refuse" else "")
    for note in _notes(forecast):
        labelled("Note", note, "yellow")
    if written:
        labelled("Wrote", " and ".join(map(str, written)))
    say()
    memory = forecast.memory
    say(f"{_judgement(memory)}: it needs {needed(forecast.plan)}.", "bold green" if memory.fits else "bold red")
    if not memory.fits:
        say("\n".join(_ways_out(forecast)))


def _judgement(memory: Memory) -> str:
    if not memory.fits:
        return "The job does not fit"
    if not memory.knows_activations:
        return "What is known of the job fits"
    return "The job fits, with little to spare" if memory.peak > TIGHT * memory.room else "The job fits"


def _components(forecast: Forecast) -> str:
    rows = [["Component", "Parameters", "Trained", "Type", ""]]
    for name, parameters, trained, dtype, is_freed in forecast.components:
        state = "frozen" if not trained else "all" if trained == parameters else f"{trained:,}"
        rows.append([name, f"{parameters:,}", state, dtype, "freed before step 1" * is_freed])
    return _table(rows)


def example_values(where: str, pieces: list[tuple[str, bool]]) -> dict[str, Any]:
    return {"where": where, "pieces": [{"text": text, "trained": is_trained} for text, is_trained in pieces]}


def marked(pieces: list[tuple[str, bool]], indent: str = "") -> Text:
    text = Text(indent)
    for piece, is_trained in pieces:
        shown = printable(piece).replace("\n", f"\n{indent}")
        text.append(f"{OPENS}{shown}{CLOSES}" if is_trained else shown, "bold green" if is_trained else None)
    return text


def _example(forecast: Forecast) -> Text:
    assert forecast.preview
    _, where, pieces = forecast.preview
    key = f", with the trained tokens in {OPENS} {CLOSES}" * any(is_trained for _, is_trained in pieces)
    half = MOST_PIECES // 2
    if len(pieces) > MOST_PIECES:
        pieces = [*pieces[:half], ("\n... (more turns) ...\n", False), *pieces[-half:]]
    text = Text(f"Example ({printable(where)}){key}:\n")
    text.append(marked([(_shortened(piece), is_trained) for piece, is_trained in pieces], indent="    "))
    text.rstrip()
    return text


def _shortened(text: str) -> str:
    text = _REPEATED_TOKEN.sub(lambda run: f"{run[1]}(x{len(run[0]) // len(run[1])})", text)  # as an image's are
    half, left_out = PIECE_CHARACTERS // 2, len(text) - PIECE_CHARACTERS
    return f"{text[:half]} ... ({left_out:,} characters) ... {text[-half:]}" if left_out > half else text


def _memory_table(forecast: Forecast) -> str:
    memory, spec = forecast.memory, forecast.plan.spec
    unit = spec.modality.size_unit
    checkpointed = ", checkpointed" * bool(spec.train.gradient_checkpointing)
    remarks = {
        "activations": f"for {memory.load:,} {unit}{checkpointed}" if memory.knows_activations else "not known",
        "runtime": "CUDA, NCCL, fragmentation; Python" if memory.on_gpus else "Python and its libraries",
    }
    rows = [["Memory", "Each GPU" if memory.on_gpus else "Each rank", "Host", ""]]
    for part, name in PARTS.items():
        if part in (memory.rank | memory.host) and not (part == "logits" and unit == "pixels"):
            rows.append([name, _size(memory.rank.get(part)), _size(memory.host.get(part)), remarks.get(part, "")])
    rows.append(["total", _size(memory.peak), _size(memory.host_peak), ""])
    rows.append(["available", _size(memory.room), _size(memory.host_room) if memory.host_room else "not given", ""])
    return _table(rows)


def _disk(forecast: Forecast) -> str:
    disk = forecast.disk
    parts = [f"{_size(disk.checkpoint)} a checkpoint" if disk.checkpoint else "no checkpoints"]
    parts.append(f"{_size(disk.export)} for the export")
    most = _size(disk.most) if disk.least == disk.most else f"{_size(disk.least)} to {_size(disk.most)}"
    free = "" if disk.free is None else f", where {_size(disk.free)} is free"
    download = f" The model is a download of {_size(disk.download)}." if disk.download else ""
    return f"{', and '.join(parts)}: {most} in {forecast.plan.spec.output}{free}.{download}"


def _notes(forecast: Forecast) -> Iterator[str]:
    plan, disk, machine = forecast.plan, forecast.disk, forecast.machine
    yield from dict.fromkeys(forecast.notes)
    if forecast.assumed:
        names = some_of(folder.name for folder in forecast.assumed) if len(forecast.assumed) > 1 else "the model"
        yield f"No weight headers were at hand for {names}, so the shapes come from the configs alone."
    if forecast.task.activations.guessed:
        yield "This model could not be run without its weights, so its activations are a guess from its widths."
    if not forecast.memory.knows_activations:
        yield "A task of your own is not run here, so its activations come on top. See train.micro_batch_size."
    if plan.spec.launch.device == "cuda" and int(plan.spec.launch.processes) < machine.gpus:
        yield f"launch.processes leaves {machine.gpus - int(plan.spec.launch.processes)} of {machine.gpus} GPUs idle."
    if disk.free is not None and disk.free < disk.most:
        outcome = "`train` will refuse to start" if disk.free < disk.least else "a long run may fill it"
        yield f"The disk of `output` has too little room, so {outcome}. See checkpoint.keep and checkpoint.every."
    yield from cautions(plan, forecast.task)


def _ways_out(forecast: Forecast) -> Iterator[str]:
    if not forecast.remedies:
        yield "No change to the spec that was tried makes it fit. It needs more memory, or a smaller model."
    for changes_result, title in ((False, "With the same result, but slower"), (True, "With another result")):
        if listed := [remedy for remedy in forecast.remedies if remedy.changes_result == changes_result]:
            yield f"\n{title}, it fits with:"
        for remedy in listed:
            yield f"    {shlex.join(remedy.overrides)}"
            yield f"        {'; '.join(change.effect for change in remedy.changes)}"
            yield f"        {needed(remedy.plan)}"


def _memory_of(remedy: Remedy) -> Memory:
    assert remedy.plan.memory
    return remedy.plan.memory


def _size(count: int | None) -> str:
    return format_quantity(count, "B") if count else "-"


def _table(rows: list[list[str]]) -> str:
    """The first column and the last are text, and those between are aligned right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = (
        "   ".join([first.ljust(widths[0]), *map(str.rjust, middle, widths[1:]), last]).rstrip()
        for first, *middle, last in rows
    )
    return "\n".join(lines)
