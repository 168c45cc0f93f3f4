"""What `zlaunch plan` prints: for a person, or as JSON values."""

import re
import shlex
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from rich.console import Console
from rich.text import Text

from zlaunch.errors import some_of
from zlaunch.plan.fit import FILL
from zlaunch.plan.forecast import Forecast
from zlaunch.plan.memory import Memory
from zlaunch.plan.remedies import Remedy
from zlaunch.screen.derived import cautions, derived_lines, needed
from zlaunch.screen.text import printable, rounded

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
    unit = "pixels" if spec.task == "diffusion" else "tokens"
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
    return rounded(count, "B") if count else "-"


def _table(rows: list[list[str]]) -> str:
    """The first column and the last are text, and those between are aligned right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = (
        "   ".join([first.ljust(widths[0]), *map(str.rjust, middle, widths[1:]), last]).rstrip()
        for first, *middle, last in rows
    )
    return "\n".join(lines)
