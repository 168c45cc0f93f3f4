"""Shows a plan: the lines that `train` prints before step 1, and the text or JSON of `zlaunch plan`."""

import math
import re
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from rich.console import Console
from rich.filesize import decimal
from rich.text import Text

from zlaunch.errors import some_of
from zlaunch.models.component import trains
from zlaunch.plan.forecast import Forecast, Remedy
from zlaunch.plan.hardware import Machine
from zlaunch.plan.long_rows import LongRows
from zlaunch.plan.memory import FILL, Memory, weight_bytes
from zlaunch.plan.plan import Plan
from zlaunch.plan.workload import ModelSizes
from zlaunch.spec import Spec, SpecFile
from zlaunch.tasks.base import DataPreview, Task
from zlaunch.training.schedule import warmup_steps
from zlaunch.ui.text import format_count, format_override, labelled, plural, printable

OPENS, CLOSES = "[[", "]]"  # around trained tokens
PIECE_CHARACTERS = 400
MOST_PIECES = 12
TIGHT = (1 + FILL) / 2  # the share of the memory above which a job has little to spare
TAKEN_SHARE = 0.05  # The driver and a display hold less of a GPU than this.
MEMORY_ROWS = {
    "weights": "weights",
    "buffers": "buffers",
    "gradients": "gradients",
    "optimizer": "optimizer",
    "gathered": "gathered blocks",
    "activations": "activations",
    "logits": "logits",
    "pixels": "pixels read ahead",
    "optimizer_step": "extra for the optimizer step",
    "encoding": "extra to fill the cache",
    "warm_up": "extra before step 1",
    "generation": "extra for the KV cache",
    "rollout": "extra for a rollout",
    "evaluation": "extra for validation",
    "sampling": "extra for sampling",
    "export": "extra for the export",
    "runtime": "runtime",
}
_REPEATED_TOKEN = re.compile(r"(<[^<>]{1,40}>)\1{3,}")  # such as an image's placeholders


def derived_lines(spec_file: SpecFile, plan: Plan, task: Task, machine: Machine) -> dict[str, str]:
    """What zlaunch derived from the spec, as lines by their labels."""
    spec = plan.spec
    sizes = plan.sizes
    where = f"{machine.gpu_name} (NCCL)" if spec.launch.device == "cuda" else "the CPU (gloo)"
    if plan.ranks > int(spec.launch.processes):
        where += f" of {spec.launch.nodes} machines"
    validation = f", and {len(task.validation):,} for validation" if task.validation else ""
    targets = int(task.examples.targets.sum())
    is_news = targets != len(task.examples) and not plan.generation  # Completions are not known yet.
    trained = f" with {targets:,} trained {task.unit}" if is_news else ""
    offload = {"none": "", "optimizer": ", optimizer offloaded", "all": ", optimizer and parameters offloaded"}
    times = 1 + plan.timetable.times_due(spec.eval.every, 0)
    evaluations = f", with {times:,} evaluations" if task.validation else ""
    about = "about " if spec.train.batch_tokens else ""
    kind = {"dora": "DoRA", "lokr": "LoKr"}.get(spec.lora.method if spec.lora else "", "LoRA")
    whole = "a ControlNet" if spec.trains_controlnet else "in full"
    parameters = sizes.parameters
    if spec.is_language_model:  # A teacher, a reference or a reward model is no part of the model.
        parameters = ModelSizes.of(one for one in task.components.values() if trains(one.module)).parameters
    teacher = f", beside its teacher's {format_count(sizes.parameters - parameters)}" if spec.distill else ""
    return {
        "Model": f"{spec.model.path or spec.task}, {format_count(parameters)} parameters{teacher}",
        "Trains": f"{f'a {kind} of rank {spec.lora.rank}' if spec.lora else whole}: "
        f"{sizes.trainable:,} parameters ({sizes.trainable / parameters:.2%})",
        "Data": f"{plural(len(task.examples), task.example_name)}{trained}{validation}",
        **task.described,
        "Ranks": f"{plan.ranks} on {where}, ZeRO-{spec.zero.stage}, {spec.train.precision}{offload[spec.zero.offload]}",
        **_inherited_fp32(spec_file, plan, machine),
        "Weights": _weights(plan),
        "Batch": f"{_batch(plan, task)} a step: {_batch_split(plan, task)}",
        **_sampling(plan),
        **({"Long rows": words} if (words := long_rows_in_words(spec)) else {}),
        **({"Memory": _memory_needed(plan)} if plan.memory else {}),
        "Steps": f"{plan.steps:,} ({about}{plan.steps_per_epoch:,} an epoch){evaluations}",
        "Defaults": " ".join(_defaults(spec_file, plan)),
    }


def long_rows_in_words(spec: Spec) -> str:
    """Those of the settings for long rows that are on."""
    settings = {
        f"each row split over {spec.zero.sequence_parallel} ranks": spec.zero.ranks_per_row > 1,
        "MLPs in tiles": spec.train.tiled_mlp,
        "activations offloaded": spec.zero.offload_activations,
    }
    return ", ".join(words for words, is_on in settings.items() if is_on)


def plan_notes(plan: Plan, task: Task) -> Iterator[str]:
    """The warnings that `train` prints before step 1."""
    if plan.memory and not plan.memory.fits:
        yield (
            f"This job will probably run out of memory: it needs {_memory_needed(plan)}. "
            "`zlaunch plan`, with the same arguments, lists the changes that make it fit."
        )
    yield from _cautions(plan, task)


def show(forecast: Forecast, written: list[Path], out: TextIO) -> None:
    """Prints the text of `zlaunch plan`. `written` has the files of `--emit`."""
    console = Console(file=out, soft_wrap=True, highlight=False)
    width = max(60, min(console.width, 120))

    def say(text: str = "", style: str = "") -> None:
        console.print(Text(printable(text), style))

    for label, text in derived_lines(forecast.spec_file, forecast.plan, forecast.task, forecast.machine).items():
        if label not in ("Memory", "Parts"):  # These two get tables.
            say(labelled(label, text, width), "dim" if label == "Defaults" else "")
        if label == "Data" and forecast.preview:
            say(labelled("Lengths", forecast.preview.lengths, width))
    say(f"\n{_component_table(forecast)}\n")
    if forecast.preview:
        console.print(_example(forecast.preview), end="\n\n")
    say(f"{_memory_table(forecast)}\n")
    say(labelled("Disk", _disk(forecast), width))
    for number, line in enumerate(forecast.next_action.text.splitlines()):
        say(labelled("" if number else "Run", line, width), "yellow" if forecast.next_action.action == "refuse" else "")
    for note in _notes(forecast):
        say(labelled("Note", note, width), "yellow")
    if written:
        say(labelled("Wrote", " and ".join(map(str, written)), width))
    memory = forecast.memory
    say(f"\n{_verdict(memory)}: it needs {_memory_needed(forecast.plan)}.", "bold green" if memory.fits else "bold red")
    if not memory.fits:
        say("\n".join(_remedy_lines(forecast)))


def as_values(forecast: Forecast) -> dict[str, Any]:
    """The JSON values of `zlaunch plan --json`."""
    plan = forecast.plan
    memory = forecast.memory
    sizes = forecast.task.examples.sizes
    return {
        "parameters": plan.sizes.parameters,
        "trainable_parameters": plan.sizes.trainable,
        "steps": plan.steps,
        "peak_memory_bytes": memory.peak,
        "least_memory_bytes": forecast.least_memory.peak,
        "fits": memory.fits,
        "ranks": plan.ranks,
        "device": plan.spec.launch.device,
        "long_rows": LongRows.of(plan.spec)._asdict(),
        "steps_per_epoch": plan.steps_per_epoch,
        "components": [facts._asdict() for facts in forecast.components],
        "data": {
            "rows": forecast.task.counts,
            "sizes": {"least": int(sizes.min()), "mean": float(sizes.mean()), "most": int(sizes.max())},
            "example": forecast.preview and example_values(forecast.preview.where, forecast.preview.pieces),
        },
        "memory": {
            "rank_bytes": memory.rank,
            "rank_limit_bytes": memory.room,
            "host_bytes": memory.host,
            "host_peak_bytes": memory.host_peak,
            "host_limit_bytes": memory.host_room,
            "counts_activations": memory.knows_activations,
            "micro_batch_load": memory.micro_batch_tokens,
        },
        "disk": {f"{name}_bytes": size for name, size in forecast.disk._asdict().items()},
        "remedies": [_remedy_values(remedy) for remedy in forecast.remedies],
        "run": forecast.next_action._asdict(),
        "notes": list(_notes(forecast)),
        "spec": plan.spec.as_written(),
    }


def example_values(where: str, pieces: list[tuple[str, bool]]) -> dict[str, Any]:
    return {"where": where, "pieces": [{"text": text, "trained": is_trained} for text, is_trained in pieces]}


def marked(pieces: list[tuple[str, bool]], indent: str = "") -> Text:
    """An example's text, with its trained pieces in brackets."""
    text = Text(indent)
    for piece, is_trained in pieces:
        shown = printable(piece).replace("\n", f"\n{indent}")
        text.append(f"{OPENS}{shown}{CLOSES}" if is_trained else shown, "bold green" if is_trained else None)
    return text


def _inherited_fp32(spec_file: SpecFile, plan: Plan, machine: Machine) -> dict[str, str]:
    """On GPUs, `auto` gives fp32 only to a stored run, such as one that began on the CPU before they were repaired."""
    is_fp32_on_gpus = plan.spec.launch.device == "cuda" and plan.spec.train.precision == "fp32"
    if not is_fp32_on_gpus or spec_file.spec.train.precision != "auto":
        return {}
    faster = "bf16" if machine.gpus_have_bf16 else "fp16"
    return {"Precision": f"fp32, as the run began; for speed, add --accept-changes train.precision={faster}"}


def _weights(plan: Plan) -> str:
    zero = plan.spec.zero
    if plan.ranks == 1 and zero.offload != "all":
        return "whole on the one rank"
    if not zero.resident:
        return "partitioned, and gathered a block at a time"
    size = decimal(round(float(zero.resident) * weight_bytes(plan.spec, plan.kept_sizes)))
    if zero.stage < 3:
        return f"whole on each rank ({size})"
    share = "all" if zero.resident == 1 else f"{zero.resident:.0%}"
    return f"{share} stay gathered on each rank ({size}), for speed; zero.resident=false saves that memory"


def _sampling(plan: Plan) -> dict[str, str]:
    if not (generation := plan.generation):
        return {}
    spec = plan.spec
    tokens = max(generation.least_tokens, min(int(spec.train.cache_tokens), generation.tokens))
    words = f"a KV cache of up to {plural(tokens, 'token')} on each rank ({decimal(tokens * generation.per_token)})"
    if spec.zero.resident != 1 and (plan.ranks > 1 or spec.zero.offload == "all"):
        often = "once for each rollout" if spec.zero.gather_for_generation else "for each token, which is slow"
        words += f"; the model is gathered {often}"
    return {"Sampling": words}


def _batch(plan: Plan, task: Task) -> str:
    if (copies := task.examples.copies) > 1:
        return f"{plural(plan.rows_per_step // copies, 'prompt')} x {copies:,} completions"
    tokens = plan.spec.train.batch_tokens
    return f"up to {plural(tokens, 'token')}" if tokens else plural(plan.rows_per_step, "row")


def _data_ranks(spec: Spec) -> str:
    size = spec.zero.ranks_per_row
    return plural(spec.data_ranks, "rank") if size == 1 else f"{plural(spec.data_ranks, 'group')} of {size} ranks"


def _batch_split(plan: Plan, task: Task) -> str:
    ranks = _data_ranks(plan.spec)
    micro_batches = plural(plan.accumulation, "micro-batch", "es")
    if plan.spec.train.batch_tokens:
        micro_batches = "micro-batches"
    most_rows = int(plan.spec.train.micro_batch_size)
    if not plan.most_tokens:
        shapes = task.examples.shapes
        more = ", or more where shapes differ" if shapes is not None and shapes.min() < shapes.max() else ""
        return f"{ranks} x {micro_batches} of up to {plural(most_rows, 'row')}{more}"
    limits = [plural(most_rows, "row")] if most_rows < plan.rows_per_step else []
    if plan.most_tokens < most_rows * int(task.examples.sizes.max()):
        micro_batches = "micro-batches"  # Their number varies from step to step.
        limits.append(f"{plan.most_tokens:,} tokens")
    return f"{ranks} x {micro_batches}{' of up to ' if limits else ''}{' and '.join(limits)}, balanced by token count"


def _defaults(spec_file: SpecFile, plan: Plan) -> Iterator[str]:
    """Yields each value that zlaunch chose, as the override that would set it."""
    given = spec_file.spec.model_dump()
    train = plan.spec.train
    # These mean nothing to most jobs.
    applies = {
        **dict.fromkeys(("path", "routers", "frozen_experts", "min_lr_ratio"), False),
        **dict.fromkeys(("cache_tokens", "gather_for_generation"), False),  # They have a line of their own.
        "ema_warmup": train.ema,
        "router_aux_loss": train.router_aux_loss,
        "tiled_mlp": train.tiled_mlp,
        "sequence_parallel": plan.spec.zero.ranks_per_row > 1,
        "offload_activations": plan.spec.zero.offload_activations,
        **dict.fromkeys(("select", "report_rows"), plan.spec.data.eval),
    }
    for section, values in plan.spec.as_written().items():
        for name, value in values.items() if isinstance(values, dict) else ():
            chosen = not spec_file.sets(f"{section}.{name}") or given[section][name] == "auto"
            if chosen and applies.get(name, True) and value != [] and not isinstance(value, dict):
                yield format_override(f"{section}.{name}", value)


def _memory_needed(plan: Plan) -> str:
    """The memory that the job takes, and the least that it needs if its "auto" settings spend more on speed."""
    memory = plan.memory
    assert memory and plan.least_memory

    def share(needed: int, room: int | None) -> str:
        return f"{decimal(needed)} of {decimal(room)}" if room else decimal(needed)

    ram = share(memory.host_peak, memory.host_room)
    if memory.on_gpus:
        total = f"{share(memory.peak, memory.room)} on each GPU; {ram} of RAM"
    else:
        total = f"{decimal(memory.peak)} a rank; {ram} of RAM in all"
    if not memory.knows_activations:
        return f"about {total}, not counting activations"
    least = decimal(plan.least_memory.peak)
    return f"about {total}" if least == decimal(memory.peak) else f"at least {least}, and for speed takes about {total}"


def _verdict(memory: Memory) -> str:
    if not memory.fits:
        return "The job does not fit"
    if not memory.knows_activations:
        return "The job fits, if its activations do"
    return "The job fits, with little to spare" if memory.peak > TIGHT * memory.room else "The job fits"


def _example(preview: DataPreview) -> Text:
    pieces = preview.pieces
    legend = f", with the trained tokens in {OPENS} {CLOSES}" if any(is_trained for _, is_trained in pieces) else ""
    text = Text(f"Example ({printable(preview.where)}){legend}:\n")
    text.append(marked(abridged(pieces), indent="    "))
    text.rstrip()
    return text


def abridged(pieces: list[tuple[str, bool]]) -> list[tuple[str, bool]]:
    """An example's pieces, short enough for a screen or a page."""
    half = MOST_PIECES // 2
    if len(pieces) > MOST_PIECES:
        pieces = [*pieces[:half], ("\n... (more turns) ...\n", False), *pieces[-half:]]
    return [(_abridged(piece), is_trained) for piece, is_trained in pieces]


def _abridged(text: str) -> str:
    """Folds each run of one special token, and leaves out the middle of a long text."""
    text = _REPEATED_TOKEN.sub(lambda run: f"{run[1]}(x{len(run[0]) // len(run[1])})", text)
    half = PIECE_CHARACTERS // 2
    left_out = len(text) - PIECE_CHARACTERS
    return f"{text[:half]} ... ({left_out:,} characters) ... {text[-half:]}" if left_out > half else text


def _component_table(forecast: Forecast) -> str:
    rows = [["Component", "Parameters", "Trained", "Type", ""]]
    for name, parameters, trained, dtype, is_freed, is_whole in forecast.components:
        state = "frozen" if not trained else "all" if trained == parameters else f"{trained:,}"
        remark = "freed before step 1" if is_freed else "whole on each rank" if is_whole else ""
        rows.append([name, f"{parameters:,}", state, dtype, remark])
    return _table(rows)


def _memory_table(forecast: Forecast) -> str:
    memory = forecast.memory
    spec = forecast.plan.spec
    load = f"for {forecast.task.load_in_words(memory.micro_batch_tokens)}"
    if spec.train.gradient_checkpointing:
        load += ", checkpointed"
    if spec.zero.ranks_per_row > 1:
        load += f", over {spec.zero.sequence_parallel} ranks"
    remarks = {
        "activations": load if memory.knows_activations else "not known",
        "runtime": "CUDA, NCCL, fragmentation; Python" if memory.on_gpus else "Python and its libraries",
    }
    rows = [["Memory", "Each GPU" if memory.on_gpus else "Each rank", "Host", ""]]
    for part, name in MEMORY_ROWS.items():
        if part in (memory.rank | memory.host) and not (part == "logits" and spec.is_pipeline):
            rows.append([name, _size(memory.rank.get(part)), _size(memory.host.get(part)), remarks.get(part, "")])
    rows.append(["total", _size(memory.peak), _size(memory.host_peak), ""])
    rows.append(["available", _size(memory.room), _size(memory.host_room) if memory.host_room else "not given", ""])
    return _table(rows)


def _table(rows: list[list[str]]) -> str:
    """Aligns rows whose first and last cells are text, and whose other cells are numbers."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "   ".join([first.ljust(widths[0]), *map(str.rjust, middle, widths[1:]), last]).rstrip()
        for first, *middle, last in rows
    )


def _size(count: int | None) -> str:
    return decimal(count) if count else "-"


def _disk(forecast: Forecast) -> str:
    disk = forecast.disk
    checkpoint = f"{_size(disk.checkpoint)} a checkpoint" if disk.checkpoint else "no checkpoints"
    most = _size(disk.most) if disk.least == disk.most else f"{_size(disk.least)} to {_size(disk.most)}"
    free = "" if disk.free is None else f", where {_size(disk.free)} is free"
    download = f" The model is a download of {_size(disk.download)}." if disk.download else ""
    output = forecast.plan.spec.output
    return f"{checkpoint}, and {_size(disk.export)} for the export: {most} in {output}{free}.{download}"


def _notes(forecast: Forecast) -> Iterator[str]:
    """The notes that `zlaunch plan` prints."""
    launch = forecast.plan.spec.launch
    gpus = forecast.machine.gpus
    disk = forecast.disk
    yield from dict.fromkeys(forecast.notes)
    if forecast.assumed:
        names = some_of(folder.name for folder in forecast.assumed) if len(forecast.assumed) > 1 else "the model"
        yield f"No safetensors headers could be read for {names}, so the shapes come from the configs alone."
    if forecast.task.activations.guessed:
        yield "This model could not be traced without its weights, so its activations are a guess from its widths."
    if not forecast.memory.knows_activations:
        yield "A custom task is not traced, so its activations are not counted. See train.micro_batch_size."
    if launch.device == "cuda" and int(launch.processes) < gpus:
        yield f"launch.processes leaves {gpus - int(launch.processes)} of {gpus} GPUs idle."
    if disk.free is not None and disk.free < disk.most:
        outcome = "`train` will refuse to start" if disk.free < disk.least else "a long run may fill it"
        yield f"The disk of `output` has too little room, so {outcome}. See checkpoint.keep and checkpoint.every."
    yield from _cautions(forecast.plan, forecast.task)


def _cautions(plan: Plan, task: Task) -> Iterator[str]:
    """The notes that `train` and `plan` both print."""
    train = plan.spec.train
    if plan.memory and plan.memory.taken > TAKEN_SHARE * plan.memory.room:
        yield (
            f"Other programs hold {decimal(plan.memory.taken)} of a GPU, so the plan goes by the "
            f"{decimal(plan.memory.room)} that are free. nvidia-smi lists them."
        )
    if min(plan.rows_per_step, len(task.examples.sizes)) < plan.spec.data_ranks:
        key = "train.batch_tokens" if train.batch_tokens else "train.batch_size"
        yield f"A step has fewer rows than the {_data_ranks(plan.spec)}, so some ranks are idle. Raise {key}."
    if plan.spec.zero.offload_activations and plan.spec.launch.device == "cpu":
        yield "zero.offload_activations saves nothing on CPU ranks, whose activations are in RAM already."
    if train.batch_tokens and (longer := int((task.examples.sizes > train.batch_tokens).sum())):
        yield (
            f"train.batch_tokens is {train.batch_tokens:,}, which is too few for {plural(longer, task.example_name)}. "
            "Each of those is trained whole, in a step of its own."
        )
    if (warmup := warmup_steps(train, plan.steps)) >= plan.steps:
        yield f"The run ends within its {warmup} warm-up steps, so it never gets the full learning rate."
    if task.validation and not plan.saves_best and plan.spec.checkpoint.every != "never":
        yield (
            f"A checkpoint takes {decimal(plan.checkpoint_bytes)}, so none is written only because its step has the "
            "lowest validation loss. To keep that step, set eval.every or export.select=best."
        )
    if train.ema and not train.ema_warmup and (start := train.ema**plan.steps) > 0.1:
        yield (
            f"With train.ema at {train.ema}, the untrained weights will be {start:.0%} of the result. "
            f"For {plural(plan.steps, 'step')}, {math.exp(-5 / plan.steps):.4f} or less lets them fade."
        )


def _remedy_lines(forecast: Forecast) -> Iterator[str]:
    if not forecast.remedies:
        yield "No change to the spec that was tried makes it fit. It needs more memory, or a smaller model."
    for changes_result, cost in ((False, "with the same result but slower"), (True, "but changes the result")):
        remedies = [remedy for remedy in forecast.remedies if remedy.changes_result == changes_result]
        if remedies:
            yield f"\nEach of these makes it fit, {cost}:"
        for remedy in remedies:
            yield f"    {shlex.join(remedy.overrides)}"
            yield f"        {'; '.join(change.effect for change in remedy.changes)}"
            yield f"        {_memory_needed(remedy.plan)}"


def _remedy_values(remedy: Remedy) -> dict[str, Any]:
    assert remedy.plan.memory
    return {
        "overrides": remedy.overrides,
        "changes_result": remedy.changes_result,
        "peak_memory_bytes": remedy.plan.memory.peak,
        "least_memory_bytes": remedy.plan.least_memory and remedy.plan.least_memory.peak,
        "host_peak_bytes": remedy.plan.memory.host_peak,
    }
