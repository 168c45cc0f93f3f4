"""Each command's entry point. It checks the arguments and the spec first, and only then imports torch and the job."""

import json
import os
import re
import shlex
import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from zlaunch.compat.versions import check_versions
from zlaunch.errors import UsageError
from zlaunch.host import freezing_gc
from zlaunch.job.context import locate_spec, locating_keys, quietly
from zlaunch.progress import Progress
from zlaunch.signals import stop_at_once
from zlaunch.spec import SpecFile, paths
from zlaunch.spec.document import Document
from zlaunch.spec.schema import SCRIPT
from zlaunch.ui.screen import Screen, noise_to
from zlaunch.ui.text import printable

STDERR = 2


def init(path: Path, task: str = "sft", source: Path | None = None) -> None:
    from zlaunch.init.convert import convert
    from zlaunch.init.project import start_project

    converted = convert(source) if source else None
    project = start_project(path, task, converted)
    lines = [*converted.account(), ""] if converted else []
    lines += [f"Wrote {written}" for written in project.written]
    lines += ["", "Put in your own model and data, or try the samples. Then:" if converted else "Next:"]
    lines += [f"  {shlex.join(command)}" for command in project.commands]
    print(printable("\n".join(lines)))


def data(spec_path: Path, overrides: Sequence[str] = (), rows: str | None = None, as_json: bool = False) -> None:
    spec_file = SpecFile(spec_path, overrides)
    if not spec_file.spec.is_language_model:
        raise UsageError(f"`zlaunch data` shows a language model's sequences. For {spec_path}, use `zlaunch plan`.")
    ranges = None if rows is None else [_row_range(part, rows) for part in rows.split(",")]
    check_versions()
    with os.fdopen(os.dup(STDERR), "w", errors="backslashreplace") as notes, quietly() as out, freezing_gc():
        from zlaunch.job.data import show_data

        with locating_keys(spec_file):
            show_data(spec_file, ranges, as_json, out, notes)


def _row_range(part: str, rows: str) -> range:
    found = re.fullmatch(r"\s*([1-9][0-9]{0,11})(?:\s*-\s*([1-9][0-9]{0,11}))?\s*", part)
    numbers = range(int(found[1]), int(found[2] or found[1]) + 1) if found else None
    if not numbers:
        raise UsageError(f"--rows {rows[:100]}: give row numbers from 1, as in 3,17 or 20-29.")
    return numbers


def plan(
    spec_path: Path,
    overrides: Sequence[str] = (),
    gpus: str | None = None,
    as_json: bool = False,
    emit: Path | None = None,
) -> None:
    if emit and paths.exists(f"{spec_path}/"):
        emit = emit.absolute()  # A run folder may change the working directory.
    spec_path, overrides = locate_spec(spec_path, overrides)
    if Document.read(spec_path).values.get("task") == SCRIPT:
        raise UsageError(
            f"{spec_path} is for a script, whose models and data are not known until it runs, so there is nothing to "
            "plan. Start it with `zlaunch run SPEC SCRIPT`, or plan a spec with a built-in task and the same model."
        )
    spec_file = SpecFile(spec_path, overrides)
    check_versions()
    with quietly(gpus=True) as out, freezing_gc():
        from zlaunch.job.plan import Planner
        from zlaunch.plan.configs import emit_configs
        from zlaunch.ui.plan import as_values, show

        with locating_keys(spec_file):
            forecast = Planner(spec_path, overrides, gpus).forecast()
        try:
            written = emit_configs(forecast.plan, emit) if emit else []
        except OSError as error:
            raise UsageError(f"--emit {emit}: it can't be written to ({error.strerror}). Give a folder.") from error
        if as_json:
            print(json.dumps(as_values(forecast), indent=2), file=out, flush=True)
        else:
            show(forecast, written, out)


def rehearse(spec_path: Path, overrides: Sequence[str] = ()) -> None:
    from zlaunch.rehearse import scratch_folder

    spec_file = SpecFile(spec_path, overrides)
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


def train(spec_path: Path, overrides: Sequence[str] = (), restart: bool = False, accept_changes: bool = False) -> None:
    from zlaunch.job.rendezvous import as_follower, as_leader, rendezvous
    from zlaunch.launch.multinode import Follower

    spec_file = SpecFile(*locate_spec(spec_path, overrides))
    with rendezvous(spec_file, {"--restart": restart}) as nodes:
        if isinstance(nodes, Follower):
            with as_follower(nodes, spec_file) as (run, screen):
                with freezing_gc():
                    from zlaunch.job.train import follow_job

                follow_job(spec_file, run, screen, nodes)
        else:
            with as_leader(nodes, spec_file, restart) as (run, screen, summary):
                with freezing_gc():
                    from zlaunch.job.train import run_job

                run_job(spec_file, run, screen, summary, nodes=nodes, accept_changes=accept_changes)


def run(
    spec_path: Path, script: Path, arguments: Sequence[str] = (), restart: bool = False, accept_changes: bool = False
) -> None:
    from zlaunch.cache import digest_of, file_digest
    from zlaunch.job.rendezvous import as_follower, as_leader, rendezvous
    from zlaunch.launch.multinode import Follower

    spec_file = SpecFile(spec_path, for_script=True)
    if not paths.exists(str(script)) or not script.is_file():
        raise UsageError(
            f"There is no script {script}. Write zlaunch's options first, then the spec, then a Python file."
        )
    command = [str(script), *arguments]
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


def inspect(path: Path, as_json: bool = False) -> bool:
    """Returns whether no problem was found."""
    with quietly() as out:
        with freezing_gc():
            from zlaunch.rescue.examine import format_report, report_on

        report = report_on(path)
        print(json.dumps(report, indent=2) if as_json else printable(format_report(report)), file=out, flush=True)
    return not report["problems"]


def export(path: Path, out: Path, **options: Any) -> None:
    with quietly() as stream, Screen(stream) as screen:
        screen.stage("Starting")
        with freezing_gc():
            from zlaunch.rescue import ExportOptions
            from zlaunch.rescue.export import export as write

        screen.results([asdict(result) for result in write(path, out, ExportOptions(**options), screen)])


def sample(
    path: Path,
    prompt: str,
    image: Path | None = None,
    out: Path | None = None,
    base: str | None = None,
    seed: int = 0,
    steps: int | None = None,
    guidance: float | None = None,
    max_new_tokens: int = 256,
    trust_remote_code: bool = False,
) -> None:
    """Prints the answer, or the image's path, and nothing else, so that it can be piped."""
    if out and (not paths.exists(f"{out.parent}/") or paths.exists(f"{out}/")):
        raise UsageError(f"--out takes the name of a file in a folder that exists, and {out} is none.")
    with quietly(gpus=True) as stream, Screen(stream) as screen:
        progress = screen if stream.isatty() else Progress()
        progress.stage(f"Checking {path}")
        with freezing_gc():
            from zlaunch.generate import generate_sample
            from zlaunch.rescue import ExportOptions

        options = ExportOptions(base=base, trust_remote_code=trust_remote_code)
        text, notes = generate_sample(
            path,
            prompt,
            options,
            progress,
            image=image,
            out=out,
            seed=seed,
            steps=steps,
            guidance=guidance,
            max_new_tokens=max_new_tokens,
        )
        screen.say(text)
    for note in notes:
        print(note, file=sys.stderr)
