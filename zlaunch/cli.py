"""The command line: its arguments, help and exit statuses.

Each command imports its code late, so --help is quick. It checks its arguments and the spec before it imports torch.
"""

import json
import os
import re
import sys
import traceback
from collections.abc import Callable
from dataclasses import asdict
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, TextIO

import typer

from zlaunch import __version__
from zlaunch.errors import Stopped, UsageError, ZlaunchError
from zlaunch.registry import TASKS
from zlaunch.signals import stop_at_once
from zlaunch.ui.text import printable

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

if TYPE_CHECKING:
    TaskName = str
else:
    TaskName = Literal[*TASKS]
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
STDERR = 2


def _command(**context_settings: bool) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Registers a command. Its errors become a message and an exit status, with the traceback if its `debug` is set."""

    def register(command: Callable[..., None]) -> Callable[..., None]:
        @app.command(context_settings=context_settings)
        @wraps(command)
        def reporting_errors(**arguments: Any) -> None:
            try:
                command(**arguments)
            except (ZlaunchError, Stopped) as error:
                if arguments["debug"]:
                    print(printable(traceback.format_exc()), file=sys.stderr)
                print(printable(str(error) if isinstance(error, Stopped) else f"Error: {error}"), file=sys.stderr)
                raise typer.Exit(error.exit_status) from None

        return command

    return register


def _print_version(asked: bool) -> None:
    if asked:
        print(f"zlaunch {__version__}")
        raise typer.Exit


@app.callback()
def main(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Fine-tune under DeepSpeed ZeRO-3 from one YAML spec, and end with a model that loads."""
    # After `>&-`, the next file to be opened would get the descriptor, and with it all that is printed.
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            stream = Path(os.devnull).open(mode)  # noqa: SIM115
            os.set_inheritable(stream.fileno(), True)
            setattr(sys, name, stream)


@_command()
def init(
    path: Annotated[Path, typer.Argument(metavar="[SPEC]", help="The file to write.")] = Path("spec.yaml"),
    task: Annotated[
        TaskName | None, typer.Option(help="What the spec trains. Default: by the recipe or data, else sft.")
    ] = None,
    source: Annotated[
        Path | None,
        typer.Option(
            "--from", metavar="FILE", help="Another trainer's recipe, an accelerate config or DeepSpeed JSON."
        ),
    ] = None,
    data: Annotated[str | None, typer.Option(metavar="FILE", help="Your own data, in place of the samples.")] = None,
    gpus: Annotated[
        int | None, typer.Option(min=1, max=2**20, metavar="N", help="The GPUs that a recipe ran on.")
    ] = None,
    debug: Debug = False,
) -> None:
    """Write a spec that runs: with sample data, for your own data, or from another trainer's recipe."""
    from zlaunch.init.project import initialize

    print(printable("\n".join(initialize(path, task, source, data, gpus))))


@_command(**TAKES_OVERRIDES)
def data(
    spec: SpecPath,
    overrides: Overrides = None,
    rows: Annotated[str | None, typer.Option(metavar="3,17,20-29", help="Only these rows. They count from 1.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print a line of JSON for each example.")] = False,
    sheet: Annotated[
        Path | None, typer.Option("--out", help="For images: where the contact sheet goes. Default: SPEC.data.html.")
    ] = None,
    debug: Debug = False,
) -> None:
    """Show every sequence or image as it will be trained, without loading or downloading weights."""
    from zlaunch.compat.versions import check_versions
    from zlaunch.host import freezing_gc
    from zlaunch.job.context import locating_keys, quietly
    from zlaunch.spec import SpecFile

    spec_file = SpecFile(spec, overrides or ())
    if spec_file.spec.is_custom:
        raise UsageError(f"`zlaunch data` shows the examples of the built-in tasks. For {spec}, use `zlaunch plan`.")
    if sheet and not spec_file.spec.is_pipeline:
        raise UsageError("--out is for a contact sheet of images. Remove it.")
    ranges = None if rows is None else [_row_range(part, rows) for part in rows.split(",")]
    check_versions()
    with _standard_error() as notes, quietly() as out, freezing_gc(), locating_keys(spec_file):
        if spec_file.spec.is_pipeline:
            from zlaunch.job.images import show_images

            show_images(spec_file, ranges, as_json, sheet or spec.with_suffix(".data.html"), out, notes)
        else:
            from zlaunch.job.data import show_data

            show_data(spec_file, ranges, as_json, out, notes)


def _row_range(part: str, rows: str) -> range:
    found = re.fullmatch(r"\s*([1-9][0-9]{0,11})(?:\s*-\s*([1-9][0-9]{0,11}))?\s*", part)
    numbers = range(int(found[1]), int(found[2] or found[1]) + 1) if found else None
    if not numbers:
        raise UsageError(f"--rows {rows[:100]}: give row numbers from 1, as in 3,17 or 20-29.")
    return numbers


@_command(**TAKES_OVERRIDES)
def plan(
    spec: SpecOrRun,
    overrides: Overrides = None,
    gpus: Annotated[str | None, typer.Option(metavar="4x24GB", help="Plan for a machine with these GPUs.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the plan as JSON.")] = False,
    emit: Annotated[Path | None, typer.Option(metavar="DIR", help="Write the two generated configs here.")] = None,
    debug: Debug = False,
) -> None:
    """Say what the job would do and whether it fits, without loading or downloading weights."""
    from zlaunch.compat.versions import check_versions
    from zlaunch.host import freezing_gc
    from zlaunch.job.context import locate_spec, locating_keys, quietly
    from zlaunch.spec import SpecFile, paths
    from zlaunch.spec.document import Document
    from zlaunch.spec.schema import SCRIPT

    if emit and paths.exists(f"{spec}/"):
        emit = emit.absolute()  # A run folder may change the working directory.
    spec, overrides = locate_spec(spec, overrides or ())
    if Document.read(spec).values.get("task") == SCRIPT:
        raise UsageError(
            f"{spec} is for a script, whose models and data are not known until it runs, so there is nothing to "
            "plan. Start it with `zlaunch run SPEC SCRIPT`, or plan a spec with a built-in task and the same model."
        )
    spec_file = SpecFile(spec, overrides)
    check_versions()
    with quietly(gpus=True) as out, freezing_gc():
        from zlaunch.job.plan import Planner
        from zlaunch.plan.configs import emit_configs
        from zlaunch.ui.plan import as_values, show

        with locating_keys(spec_file):
            forecast = Planner(spec, overrides, gpus).forecast()
        try:
            written = emit_configs(forecast.plan, emit) if emit else []
        except OSError as error:
            raise UsageError(f"--emit {emit}: it can't be written to ({error.strerror}). Give a folder.") from error
        if as_json:
            print(json.dumps(as_values(forecast), indent=2), file=out, flush=True)
        else:
            show(forecast, written, out)


@_command(**TAKES_OVERRIDES)
def rehearse(spec: SpecPath, overrides: Overrides = None, debug: Debug = False) -> None:
    """Run the whole job in miniature on CPU ranks, with random weights. It leaves `output` alone."""
    from zlaunch.compat.versions import check_versions
    from zlaunch.host import freezing_gc
    from zlaunch.rehearse import scratch_folder
    from zlaunch.spec import SpecFile
    from zlaunch.ui.screen import Screen, noise_to

    spec_file = SpecFile(spec, overrides or ())
    if spec_file.spec.is_custom:
        raise UsageError(
            f"{spec_file.origin('task')}: `task`: your own code builds this job's models, so zlaunch can't shrink "
            "them. Give it small ones, and train with launch.device=cpu train.steps=3 and another output."
        )
    check_versions()
    stop_at_once()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # A job may be training on them.
    with scratch_folder() as scratch, noise_to(scratch.log) as out, Screen(out) as screen:
        screen.stage("Starting")
        with freezing_gc():
            from zlaunch.rehearse.job import rehearse_job

        rehearse_job(spec_file, scratch, screen)


@_command(**TAKES_OVERRIDES)
def train(
    spec: SpecOrRun,
    overrides: Overrides = None,
    restart: RestartFlag = False,
    accept_changes: AcceptChanges = False,
    debug: Debug = False,
) -> None:
    """Train, or continue the run in `output`. Then save and verify the result."""
    from zlaunch.host import freezing_gc
    from zlaunch.job.context import as_follower, as_leader, locate_spec, rendezvous, upload_result
    from zlaunch.launch.multinode import Follower
    from zlaunch.launch.preload import preloading
    from zlaunch.spec import SpecFile

    spec_file = SpecFile(*locate_spec(spec, overrides or ()))
    with rendezvous(spec_file, {"--restart": restart}) as nodes:
        if isinstance(nodes, Follower):
            with as_follower(nodes, spec_file) as (folder, screen), preloading(spec_file.spec, nodes) as server:
                with freezing_gc():
                    from zlaunch.job.train import follow_job

                follow_job(spec_file, folder, screen, nodes, server)
        else:
            with (
                as_leader(nodes, spec_file, restart) as (folder, screen, summary),
                preloading(spec_file.spec, nodes) as server,
            ):
                with freezing_gc():
                    from zlaunch.job.train import run_job

                run_job(spec_file, folder, screen, summary, nodes=nodes, accept_changes=accept_changes, server=server)
    upload_result(nodes, spec_file.spec)


@_command(allow_interspersed_args=False)  # What follows the script is the script's.
def run(
    spec: Annotated[Path, typer.Argument(metavar="SPEC", help="The YAML spec. It needs only `output`.")],
    script: Annotated[Path, typer.Argument(metavar="SCRIPT", help="A zlaunch.Session, Trainer or accelerate script.")],
    arguments: Annotated[list[str] | None, typer.Argument(metavar="[ARGS]...", help="For the script.")] = None,
    restart: RestartFlag = False,
    accept_changes: AcceptChanges = False,
    debug: Debug = False,
) -> None:
    """Run your own script on every rank, under the spec's ZeRO-3 settings. Then check what it saved."""
    from zlaunch.cache import digest_of, file_digest
    from zlaunch.job.context import as_follower, as_leader, rendezvous, upload_result
    from zlaunch.launch.multinode import Follower
    from zlaunch.spec import SpecFile, paths

    spec_file = SpecFile(spec, for_script=True)
    if not paths.exists(str(script)) or not script.is_file():
        raise UsageError(
            f"There is no script {script}. Write zlaunch's options first, then the spec, then a Python file."
        )
    command = [str(script), *(arguments or ())]
    facts = {
        "--restart": restart,
        "the script's digest": file_digest(script),
        "the digest of its arguments": digest_of(command[1:]),  # They may hold a token.
    }
    with rendezvous(spec_file, facts) as nodes:
        if isinstance(nodes, Follower):
            with as_follower(nodes, spec_file) as (folder, screen):
                from zlaunch.job.script import follow_script

                follow_script(spec_file, command, folder, screen, nodes)
        else:
            with as_leader(nodes, spec_file, restart) as (folder, screen, summary):
                from zlaunch.job.script import run_script

                run_script(spec_file, command, folder, screen, summary, nodes=nodes, accept_changes=accept_changes)
    upload_result(nodes, spec_file.spec)


@_command(**TAKES_OVERRIDES)
def eval(
    spec: Annotated[Path, typer.Argument(metavar="SPEC", help="The YAML spec, or the folder of a run.")],
    arguments: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[PATH]... [KEY.PATH=VALUE]...",
            help="Results, checkpoints, runs or the word base, and values that replace the spec's.",
        ),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the measures as JSON.")] = False,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="Where each row's answers go.")] = None,
    debug: Debug = False,
) -> None:
    """Measure the base and the result on the held-out rows, side by side, and write down their answers."""
    from zlaunch.compat.versions import check_versions
    from zlaunch.evaluate import check_can_evaluate, split_arguments
    from zlaunch.host import freezing_gc
    from zlaunch.job.context import locate_spec, locating_keys, quietly
    from zlaunch.spec import SpecFile
    from zlaunch.ui.screen import Screen

    _check_is_a_files_name(out)
    here = Path.cwd()  # A run folder may change the working directory.
    names, overrides = split_arguments(arguments or [])
    spec_file = SpecFile(*locate_spec(spec, overrides))
    with locating_keys(spec_file):
        check_can_evaluate(spec_file.spec, out and here / out)
    check_versions()
    with _standard_error() as notes, quietly(gpus=True), Screen(notes) as screen, locating_keys(spec_file):
        screen.stage("Starting")
        with freezing_gc():
            from zlaunch.evaluate.command import run_evaluation

        report = run_evaluation(spec_file, names, here, out, screen)
    print(json.dumps(report.as_values(), indent=2) if as_json else printable(report.as_text()))


def _check_is_a_files_name(out: Path | None) -> None:
    from zlaunch.spec import paths

    if out and (not paths.exists(f"{out.parent}/") or paths.exists(f"{out}/")):
        raise UsageError(f"--out takes the name of a file in a folder that exists, and {out} is none.")


def _standard_error() -> TextIO:
    """A stream to standard error that `quietly` leaves alone."""
    return os.fdopen(os.dup(STDERR), "w", errors="backslashreplace")


@_command()
def sample(
    path: Annotated[Path, typer.Argument(metavar="PATH", help="A model, pipeline, adapter or run folder.")],
    prompt: Annotated[
        str | None, typer.Argument(metavar="[PROMPT]", help="What to answer, or to draw. Without one, a chat opens.")
    ] = None,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="The system message.")] = None,
    answer: Annotated[
        list[str] | None,
        typer.Option(metavar="TEXT", help="An answer for a reward model to score. It may be repeated."),
    ] = None,
    prompts: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A prompt on each line, or a table with a `prompt` column.")
    ] = None,
    image: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="A picture to look at, edit, follow or animate. Repeat it for several."),
    ] = None,
    mask: Annotated[Path | None, typer.Option(metavar="FILE", help="White where --image is to be redrawn.")] = None,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="Where the image, video or answer goes.")] = None,
    base: Base = None,
    seed: Annotated[int, typer.Option(min=0, max=2**32 - 1, help="For an image's noise.")] = 0,
    steps: Annotated[int | None, typer.Option(min=1, max=999, help="An image's denoising steps.")] = None,
    guidance: Annotated[float | None, typer.Option(min=0, max=100, help="An image's guidance scale.")] = None,
    negative: Annotated[str | None, typer.Option(metavar="TEXT", help="An image's negative prompt.")] = None,
    size: Annotated[str | None, typer.Option(metavar="WxH", help="An image's size, such as 832x1216.")] = None,
    frames: Annotated[int | None, typer.Option(min=1, max=1025, help="A video's length.")] = None,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The longest answer.")] = 256,
    trust_remote_code: TrustRemoteCode = False,
    debug: Debug = False,
) -> None:
    """Try a result through the stock loader."""
    from zlaunch.host import freezing_gc
    from zlaunch.job.context import quietly

    _check_is_a_files_name(out)
    if prompts and prompt is not None:
        raise UsageError("Give a PROMPT or --prompts, not both.")
    with _standard_error() as notes, quietly(gpus=True) as stream:
        with freezing_gc():
            from zlaunch.generate.command import Request, run_sample
            from zlaunch.rescue import ExportOptions

        request = Request(
            prompt, prompts, system, image, out, seed, steps, guidance, max_new_tokens, negative, size, mask, frames,
            answer,
        )  # fmt: skip
        run_sample(path, request, ExportOptions(base=base, trust_remote_code=trust_remote_code), stream, notes)


@_command()
def compare(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="The run folders.")],
    out: Annotated[Path, typer.Option(metavar="FILE", help="The page with the plots.")] = Path("compare.html"),
    as_json: Annotated[bool, typer.Option("--json", help="Print the table as JSON.")] = False,
    debug: Debug = False,
) -> None:
    """Put several runs in one table and plot, with the keys in which they differ."""
    from zlaunch.job.context import quietly
    from zlaunch.ui.compare import Comparison

    with quietly() as stream:
        comparison = Comparison(runs)
        comparison.write_page(out)
        print(json.dumps(comparison.as_values(), indent=2) if as_json else comparison.text(), file=stream, flush=True)
    lines = [*(f"Note: {note}" for note in comparison.notes), f"The plots are in {out}."]
    print(printable("\n".join(lines)), file=sys.stderr)


@_command()
def inspect(
    path: SavedPath,
    as_json: Annotated[bool, typer.Option("--json", help="Print the findings as JSON.")] = False,
    debug: Debug = False,
) -> None:
    """Say what a model, adapter or checkpoint is, what is wrong with it, and the command that fixes it."""
    from zlaunch.host import freezing_gc
    from zlaunch.job.context import quietly

    with quietly() as out:
        with freezing_gc():
            from zlaunch.rescue.examine import format_report, report_on

        report = report_on(path)
        print(json.dumps(report, indent=2) if as_json else printable(format_report(report)), file=out, flush=True)
    raise typer.Exit(1 if report["problems"] else 0)


@_command()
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
    comfyui: Annotated[bool, typer.Option("--comfyui", help="Also write a diffusion model as one file.")] = False,
    trust_remote_code: TrustRemoteCode = False,
    debug: Debug = False,
) -> None:
    """Make a loadable adapter or model from a checkpoint, zlaunch's or another tool's. It needs no GPU."""
    from zlaunch.host import freezing_gc
    from zlaunch.job.context import quietly
    from zlaunch.ui.screen import Screen

    with quietly() as stream, Screen(stream) as screen:
        screen.stage("Starting")
        with freezing_gc():
            from zlaunch.rescue import ExportOptions
            from zlaunch.rescue.export import export as write

        options = ExportOptions(
            merge=merge,
            base=base,
            dtype=dtype,
            alpha=alpha,
            no_ema=no_ema,
            comfyui=comfyui,
            trust_remote_code=trust_remote_code,
        )
        screen.results([asdict(result) for result in write(path, out, options, screen)])


@_command()
def push(
    path: Annotated[Path, typer.Argument(metavar="PATH", help="A run folder, or a model, adapter or pipeline.")],
    repo: Annotated[str, typer.Argument(metavar="REPO", help="The repository, such as me/mine.")],
    public: Annotated[bool, typer.Option("--public", help="Create a public repository, or allow one.")] = False,
    debug: Debug = False,
) -> None:
    """Verify a result, and upload it with its card to a private repository of the Hugging Face Hub."""
    from zlaunch.job.context import quietly
    from zlaunch.job.push import push as upload
    from zlaunch.spec.schema import HubSpec
    from zlaunch.ui.screen import Screen

    with quietly() as stream, Screen(stream) as screen:
        address = upload(path, HubSpec.model_construct(repo=repo, private=not public), screen)
        screen.say(f"Uploaded {path} to {address}", "bold green")


@app.command()
def schema() -> None:
    """Print the spec's JSON Schema, which gives editors completion."""
    from zlaunch.spec.reference import schema_text

    print(schema_text(), end="")


@_command()
def doctor(
    full: Annotated[
        bool, typer.Option("--full", help="Also prove kernels, parity, resume, memory and speed, in about 20 jobs.")
    ] = False,
    report: Annotated[Path | None, typer.Option(metavar="FILE", help="Where --full writes its report.")] = None,
    debug: Debug = False,
) -> None:
    """Check this machine: versions, GPUs, compiler, shared memory and a real all-reduce."""
    from zlaunch.doctor.command import doctor as check

    raise typer.Exit(0 if check(full, report) else 1)
