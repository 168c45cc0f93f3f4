"""The launcher's part of `zlaunch run`: write the configs, start the ranks, and inspect what the script saved."""

import json
import os
from pathlib import Path
from typing import Any
from unittest.mock import patch

import yaml

from zlaunch.cache import digest_of
from zlaunch.errors import Stopped, UsageError, ZlaunchError, some_of
from zlaunch.files import write_json
from zlaunch.job.context import follow_attempts
from zlaunch.job.resume import StoredRun
from zlaunch.job.rewind import drop_drafts, drop_reports, rewind
from zlaunch.launch.multinode import Follower
from zlaunch.launch.nodes import Nodes
from zlaunch.launch.ranks import Launch, Supervisor, run_ranks
from zlaunch.plan.configs import write_script_configs
from zlaunch.plan.hardware import Machine
from zlaunch.rescue.examine import format_report, report_on, saves_in
from zlaunch.rescue.third_party import holds_a_save
from zlaunch.run.events import Summary
from zlaunch.run.folder import RunFolder
from zlaunch.spec import Spec, SpecFile
from zlaunch.spec.schema import TrainSpec, epochs_in
from zlaunch.training.worker import RANK_MODULE, SCRIPT_VARIABLE
from zlaunch.ui.screen import Screen
from zlaunch.ui.text import plural

# Only a `Session` reads these.
SESSION_KEYS = [
    "lora", "checkpoint", "eval", "export", "zero.resident", "report_to",
    *(f"train.{name}" for name in TrainSpec.model_fields if name not in ("precision", "max_grad_norm")),
]  # fmt: skip


def run_script(
    spec_file: SpecFile,
    command: list[str],
    run: RunFolder,
    screen: Screen,
    summary: Summary,
    launch: Launch | None = None,
    nodes: Nodes | None = None,
    accept_changes: bool = False,
) -> None:
    """Runs the script on node 0. `command` is its path and its arguments."""
    _refuse_what_needs_the_data(spec_file.spec)
    for option in sorted({"--restart", "--accept-changes"} & set(command)):
        screen.note(f"After the script's name, {option} is the script's. For zlaunch's, put it before the spec.")
    supervisor = Supervisor(run, spec_file.spec.launch.restarts, summary, screen, screen.show, launch, nodes)
    spec = _prepare(spec_file, command, run, screen, summary, accept_changes=accept_changes)
    if not spec:
        return
    try:
        while True:
            screen.stage(f"Running {command[0]} on {plural(spec.launch.ranks, 'rank')}")
            with patch.dict(os.environ, _script_variable(command, spec_file.spec, run)):
                if supervisor.attempt(spec.launch):
                    break
            _prepare(spec_file, command, run, screen, summary, is_restart=True)
    except (ZlaunchError, Stopped) as error:
        saved = run.saved_steps() if run.is_recorded else []
        if saved:
            error.args = (f"{error}\nStep {saved[-1]:,} is saved. The same command continues from there.",)
            if not isinstance(error, Stopped):
                error.args = (f"{error} If you change what trains, put --accept-changes or --restart before the spec.",)
        raise
    if "results" in summary.values:
        screen.results(summary.values["results"])
        return
    ignored = [key for key in SESSION_KEYS if spec_file.sets(key)]
    if ignored and not run.is_recorded:
        screen.note(f"The script has no zlaunch.Session, so {some_of(ignored)} had no effect.")
    _inspect_saves(run, screen)


def _refuse_what_needs_the_data(spec: Spec) -> None:
    """A script brings each step's examples itself, and does its own evaluation."""
    for key, every in (("checkpoint.every", spec.checkpoint.every), ("eval.every", spec.eval.every)):
        if epochs_in(every):
            raise UsageError("zlaunch does not know a script's epochs. Give a number of steps.", key)
    for key, is_set in (("export.select", spec.export.select == "best"), ("eval.patience", spec.eval.patience)):
        if is_set:
            raise UsageError(
                "it goes by the validation loss, which zlaunch does not take for a script. Remove it.", key
            )


def _prepare(
    spec_file: SpecFile,
    command: list[str],
    run: RunFolder,
    screen: Screen,
    summary: Summary,
    is_restart: bool = False,
    accept_changes: bool = False,
) -> Spec | None:
    """Leaves in the run folder all that the ranks need. Returns None if the run is finished already."""
    given = spec_file.spec
    invocation = digest_of([Path(command[0]).name, *command[1:]])  # The arguments may hold a token, so none is stored.
    # Only a `Session` leaves a record. Whatever another script has saved is for that script to resume from.
    stored = StoredRun.find(run, screen) if run.is_recorded else None
    spec = Machine.detect().resolve(stored.pinned_spec(spec_file) if stored else given)
    start = stored.step if stored else 0
    changes: dict[str, Any] = {}
    if stored:
        if stored.record.identity.get("command") != invocation:
            raise UsageError(
                f"{run.path} holds the run of another script, or of other arguments. Give those, choose another "
                "`output`, or start again with `zlaunch run --restart SPEC SCRIPT`."
            )
        wanted = stored.record.model_copy(update={"spec": spec.as_written(), "steps": spec.train.steps or 1})
        wanted = stored.resumed_as(wanted, accept_changes)
        if stored.is_finished(wanted) and run.model.exists():
            screen.already_finished(run.model, wanted.steps)
            return None
        stored.check_can_resume()
        changes = wanted.model_dump(include={"changes"}, exclude_defaults=True)
        summary.update(**changes)
        for note in stored.notes_on(wanted):
            screen.note(note)
    if run.is_recorded:
        drop_drafts(run, has_checkpoint=start > 0)
        rewind(run, stored, screen, is_restart)
    drop_reports(run)
    summary.update(ranks=spec.launch.ranks, device=spec.launch.device, **{"resumed_from": start} if start else {})
    run.spec.write_text(yaml.safe_dump(spec.as_written(), sort_keys=False))
    write_script_configs(given.but(launch=spec.launch), run)
    job = {"command": invocation, "spec": spec.as_written(), "start": start, "versions": summary.values["versions"]}
    write_json(run.job, job | changes)
    return spec


def follow_script(spec_file: SpecFile, command: list[str], run: RunFolder, screen: Screen, node: Follower) -> None:
    """Runs the script on any node but node 0."""

    def attempt() -> None:
        job = json.loads(RunFolder(run.path).job.read_bytes())
        write_json(run.job, job)
        launch = job["spec"]["launch"]
        with patch.dict(os.environ, _script_variable(command, spec_file.spec, run)):
            run_ranks(RANK_MODULE, run, launch["device"], launch["processes"], screen, node)

    follow_attempts(node, run, screen, attempt, f"What it saved is in {run.path}.")


def _script_variable(command: list[str], spec: Spec, run: RunFolder) -> dict[str, str]:
    """The environment variable that holds the command, and what `accelerate launch` would set for it."""
    precision = {"auto": None, "fp32": "no"}.get(spec.train.precision, spec.train.precision)
    variables = {
        "ACCELERATE_USE_DEEPSPEED": "true",
        "ACCELERATE_DEEPSPEED_CONFIG_FILE": str(run.deepspeed_config.resolve()),
        "ACCELERATE_DEEPSPEED_ZERO3_INIT": str(spec.zero.stage == 3).lower(),
        "ZLAUNCH_OUTPUT": str(run.path.resolve()),
    }
    if precision:
        variables["ACCELERATE_MIXED_PRECISION"] = precision
    return {SCRIPT_VARIABLE: json.dumps([command, variables])}


def _inspect_saves(run: RunFolder, screen: Screen) -> None:
    screen.stage(f"Inspecting {run.path}")
    saves = [run.path] if holds_a_save(run.path) or run.is_recorded else saves_in(run)
    reports = [report_on(path) for path in saves]
    if not reports:
        screen.note(f"The script saved no weights under {run.path}, so nothing was checked.")
    # One that loads may lack only what its library never reads, such as a multi-token head.
    broken = [report for report in reports if report["problems"] and not (report["loads"] and report["command"])]
    for report in reports:
        if report not in broken:
            screen.say(format_report(report))
    if broken:
        details = "\n\n".join(map(format_report, broken))
        raise ZlaunchError(f"The script has ended, and what it saved is broken. {details}")
