"""The command line: its arguments, help and exit statuses. Each command imports its code late, so --help is quick."""

import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Literal

import typer

from zlaunch import __version__
from zlaunch.errors import Stopped, ZlaunchError
from zlaunch.registry import TASKS
from zlaunch.ui.text import printable

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

# These are the tasks that have a starter spec. Importing their table from zlaunch.init would slow --help down.
STARTERS = [task for task in TASKS if (Path(__file__).parent / f"init/files/{task}.yaml").exists()]

SavedPath = Annotated[
    Path, typer.Argument(metavar="PATH", help="A model, pipeline, adapter, run folder or checkpoint.")
]
SpecPath = Annotated[Path, typer.Argument(metavar="SPEC", help="The YAML spec.")]
SpecOrRun = Annotated[Path, typer.Argument(metavar="SPEC", help="The YAML spec, or the folder of a run to continue.")]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY.PATH=VALUE]...", help="Values that replace the spec's.")
]
Base = Annotated[str | None, typer.Option(metavar="MODEL", help="The base model's folder or hub id.")]
TrustRemoteCode = Annotated[bool, typer.Option("--trust-remote-code", help="Run the model's remote code.")]
RestartFlag = Annotated[bool, typer.Option("--restart", help="Move the stored run in `output` aside.")]
AcceptChanges = Annotated[
    bool, typer.Option("--accept-changes", help="Continue from the checkpoint although the spec or data has changed.")
]
Debug = Annotated[bool, typer.Option("--debug", help="Show the traceback of an error.")]

TAKES_OVERRIDES = {"ignore_unknown_options": True}  # so that --lora_r=8 gets its "did you mean"


def _print_version(asked: bool) -> None:
    if asked:
        print(f"zlaunch {__version__}")
        raise typer.Exit


@app.callback()
def main(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Fine-tune under DeepSpeed ZeRO-3 from one YAML spec, and end with a model that loads."""
    _open_closed_streams()


@app.command()
def init(
    path: Annotated[Path, typer.Argument(metavar="[SPEC]", help="The file to write.")] = Path("spec.yaml"),
    task: Annotated[Literal[*STARTERS], typer.Option(help="What the spec trains.")] = "sft",  # type: ignore[valid-type]
    source: Annotated[
        Path | None, typer.Option("--from", metavar="FILE", help="An accelerate config or DeepSpeed JSON to convert.")
    ] = None,
    debug: Debug = False,
) -> None:
    """Write a commented spec that runs, with sample data."""
    from zlaunch import commands

    with _reporting_errors(debug):
        commands.init(path, task, source)


@app.command(context_settings=TAKES_OVERRIDES)
def data(
    spec: SpecPath,
    overrides: Overrides = None,
    rows: Annotated[str | None, typer.Option(metavar="3,17,20-29", help="Only these rows. They count from 1.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print a line of JSON for each sequence.")] = False,
    debug: Debug = False,
) -> None:
    """Show every sequence as it will be trained, without loading or downloading weights."""
    from zlaunch import commands

    with _reporting_errors(debug):
        commands.data(spec, overrides or (), rows=rows, as_json=as_json)


@app.command(context_settings=TAKES_OVERRIDES)
def plan(
    spec: SpecOrRun,
    overrides: Overrides = None,
    gpus: Annotated[str | None, typer.Option(metavar="4x24GB", help="Plan for a machine with these GPUs.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the plan as JSON.")] = False,
    emit: Annotated[Path | None, typer.Option(metavar="DIR", help="Write the two generated configs here.")] = None,
    debug: Debug = False,
) -> None:
    """Say what the job would do and whether it fits, without loading or downloading weights."""
    from zlaunch import commands

    with _reporting_errors(debug):
        commands.plan(spec, overrides or (), gpus=gpus, as_json=as_json, emit=emit)


@app.command(context_settings=TAKES_OVERRIDES)
def rehearse(spec: SpecPath, overrides: Overrides = None, debug: Debug = False) -> None:
    """Run the whole job in miniature on CPU ranks, with random weights. It leaves `output` alone."""
    from zlaunch import commands

    with _reporting_errors(debug):
        commands.rehearse(spec, overrides or ())


@app.command(context_settings=TAKES_OVERRIDES)
def train(
    spec: SpecOrRun,
    overrides: Overrides = None,
    restart: RestartFlag = False,
    accept_changes: AcceptChanges = False,
    debug: Debug = False,
) -> None:
    """Train, or continue the run in `output`. Then save and verify the result."""
    from zlaunch import commands

    with _reporting_errors(debug):
        commands.train(spec, overrides or (), restart, accept_changes)


@app.command(context_settings={"allow_interspersed_args": False})  # What follows the script is the script's.
def run(
    spec: Annotated[Path, typer.Argument(metavar="SPEC", help="The YAML spec. It needs only `output`.")],
    script: Annotated[Path, typer.Argument(metavar="SCRIPT", help="A zlaunch.Session, Trainer or accelerate script.")],
    arguments: Annotated[list[str] | None, typer.Argument(metavar="[ARGS]...", help="For the script.")] = None,
    restart: RestartFlag = False,
    accept_changes: AcceptChanges = False,
    debug: Debug = False,
) -> None:
    """Run your own script on every rank, under the spec's ZeRO-3 settings. Then check what it saved."""
    from zlaunch import commands

    with _reporting_errors(debug):
        commands.run(spec, script, arguments or (), restart, accept_changes)


@app.command()
def sample(
    path: Annotated[Path, typer.Argument(metavar="PATH", help="A model, pipeline, adapter or run folder.")],
    prompt: Annotated[str, typer.Argument(metavar="PROMPT", help="What to answer, or to draw.")],
    image: Annotated[Path | None, typer.Option(metavar="FILE", help="An image for the model to look at.")] = None,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="Where the image or the answer goes.")] = None,
    base: Base = None,
    seed: Annotated[int, typer.Option(min=0, max=2**32 - 1, help="For an image's noise.")] = 0,
    steps: Annotated[int | None, typer.Option(min=1, max=999, help="An image's denoising steps.")] = None,
    guidance: Annotated[float | None, typer.Option(min=0, max=100, help="An image's guidance scale.")] = None,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The longest answer.")] = 256,
    trust_remote_code: TrustRemoteCode = False,
    debug: Debug = False,
) -> None:
    """Try a result through the stock loader."""
    from zlaunch import commands

    with _reporting_errors(debug):
        commands.sample(
            path,
            prompt,
            image=image,
            out=out,
            base=base,
            seed=seed,
            steps=steps,
            guidance=guidance,
            max_new_tokens=max_new_tokens,
            trust_remote_code=trust_remote_code,
        )


@app.command()
def inspect(
    path: SavedPath,
    as_json: Annotated[bool, typer.Option("--json", help="Print the findings as JSON.")] = False,
    debug: Debug = False,
) -> None:
    """Say what a model, adapter or checkpoint is, what is wrong with it, and the command that fixes it."""
    from zlaunch import commands

    with _reporting_errors(debug):
        raise typer.Exit(0 if commands.inspect(path, as_json) else 1)


@app.command()
def export(
    path: SavedPath,
    out: Annotated[Path, typer.Argument(metavar="OUT", help="A new or empty folder.")],
    merge: Annotated[bool, typer.Option("--merge", help="Fold the LoRA into its base model.")] = False,
    base: Base = None,
    dtype: Annotated[Literal["auto", "fp32", "bf16", "fp16"], typer.Option(help="The type to store.")] = "auto",
    alpha: Annotated[
        float | None, typer.Option(min=1e-6, max=1e6, help="The LoRA's alpha, if its config is lost.")
    ] = None,
    no_ema: Annotated[bool, typer.Option("--no-ema", help="A checkpoint's raw weights, not their EMA.")] = False,
    trust_remote_code: TrustRemoteCode = False,
    debug: Debug = False,
) -> None:
    """Make a loadable adapter or model from a checkpoint, zlaunch's or another tool's. It needs no GPU."""
    from zlaunch import commands

    with _reporting_errors(debug):
        commands.export(
            path,
            out,
            merge=merge,
            base=base,
            dtype=dtype,
            alpha=alpha,
            no_ema=no_ema,
            trust_remote_code=trust_remote_code,
        )


@app.command()
def schema() -> None:
    """Print the spec's JSON Schema, which gives editors completion."""
    from zlaunch.spec.reference import schema_text

    print(schema_text(), end="")


@app.command()
def doctor(
    full: Annotated[
        bool, typer.Option("--full", help="Also prove kernels, parity, resume, memory and speed, in a few minutes.")
    ] = False,
    report: Annotated[Path | None, typer.Option(metavar="FILE", help="Where --full writes its report.")] = None,
    debug: Debug = False,
) -> None:
    """Check this machine: versions, GPUs, compiler, shared memory and a real all-reduce."""
    from zlaunch.doctor.command import doctor as check

    with _reporting_errors(debug):
        raise typer.Exit(0 if check(full, report) else 1)


def _open_closed_streams() -> None:
    """After `>&-`, the next file to be opened would get the descriptor, and with it all that is printed."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            stream = Path(os.devnull).open(mode)  # noqa: SIM115
            os.set_inheritable(stream.fileno(), True)
            setattr(sys, name, stream)


@contextmanager
def _reporting_errors(debug: bool) -> Iterator[None]:
    try:
        yield
    except (ZlaunchError, Stopped) as error:
        if debug:
            print(printable(traceback.format_exc()), file=sys.stderr)
        print(printable(str(error) if isinstance(error, Stopped) else f"Error: {error}"), file=sys.stderr)
        raise typer.Exit(error.exit_status) from None
