"""The launcher's part of `zlaunch run`: write the configs, start the ranks, and inspect what the script saved."""

import gc
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from zlaunch.cache import digest_of
from zlaunch.errors import Stopped, UsageError, ZlaunchError, some_of
from zlaunch.files import write_json
from zlaunch.job.context import follow_restarts
from zlaunch.job.resume import StoredRun, drop_drafts, drop_reports, forget_stored_run, rewind
from zlaunch.launch.diagnosis import Died
from zlaunch.launch.layout import look_afresh
from zlaunch.launch.multinode import Follower
from zlaunch.launch.nodes import Nodes
from zlaunch.launch.ranks import Restarts, replaced_environment, run_ranks
from zlaunch.plan.configs import write_script_configs
from zlaunch.plan.hardware import Machine
from zlaunch.rescue.examine import as_text, report_on, saves_in
from zlaunch.rescue.finding import holds_a_save
from zlaunch.run.events import Event, Summary, following
from zlaunch.run.folder import RunFolder
from zlaunch.spec import Spec, SpecFile
from zlaunch.spec.schema import TrainSpec
from zlaunch.training.worker import SCRIPT_VARIABLE
from zlaunch.ui.screen import Screen
from zlaunch.ui.text import plural

RANK = "zlaunch.training.script_rank"
FOR_A_SESSION_ALONE = [
    "lora", "checkpoint", "eval", "export", "zero.resident", "report_to",
    *(f"train.{name}" for name in TrainSpec.model_fields if name not in ("precision", "max_grad_norm")),
]  # fmt: skip


def run_script(
    spec_file: SpecFile,
    command: list[str],
    run: RunFolder,
    screen: Screen,
    summary: Summary,
    launch: Callable[..., None] = run_ranks,
    nodes: Nodes | None = None,
    accept_changes: bool = False,
) -> None:
    for option in sorted({"--restart", "--accept-changes"} & set(command)):
        screen.note(f"After the script's name, {option} is the script's. For zlaunch's, put it before the spec.")
    restarts = Restarts(run, spec_file.spec.launch.restarts, summary, screen, nodes)
    if not (
        spec := _prepare(spec_file, command, run, screen, summary, is_restart=False, accept_changes=accept_changes)
    ):
        return

    def handle(event: Event) -> None:
        summary.absorb(event)
        screen.show(event)

    try:
        while True:
            screen.stage(f"Running {command[0]} on {plural(spec.launch.ranks, 'rank')}")
            try:
                with following(run.events, handle), replaced_environment(_variables(command, spec_file.spec, run)):
                    launch(RANK, run, spec.launch.device, spec.launch.processes, screen)
                break
            except Died as death:
                restarts.after_death(death)
            gc.collect()  # the failure's traceback holds the last launch's store, which still listens
            _prepare(spec_file, command, run, screen, summary, is_restart=True)
    except (ZlaunchError, Stopped) as error:
        if run.is_recorded and (saved := run.saved_steps()):
            error.args = (f"{error}\nStep {saved[-1]:,} is saved. The same command continues from there.",)
            if not isinstance(error, Stopped):
                error.args = (f"{error} If you change what trains, put --accept-changes or --restart before the spec.",)
        raise
    if "results" in summary.values:
        screen.results(summary.values["results"])
    else:
        if not run.is_recorded and (ignored := [key for key in FOR_A_SESSION_ALONE if spec_file.sets(key)]):
            screen.note(f"The script has no zlaunch.Session, so {some_of(ignored)} had no effect.")
        _inspect_what_it_saved(run, screen)


def _prepare(
    spec_file: SpecFile,
    command: list[str],
    run: RunFolder,
    screen: Screen,
    summary: Summary,
    is_restart: bool,
    accept_changes: bool = False,
) -> Spec | None:
    """Leaves in the run folder all that the ranks need. Returns nothing if the run is finished already."""
    given = spec_file.spec
    invocation = digest_of([Path(command[0]).name, *command[1:]])  # never the arguments, which may hold a token
    # Only a `Session` leaves a record. Whatever another script has saved is that script's to go on from.
    earlier = StoredRun.find(run, screen) if run.is_recorded else None
    spec = Machine.detect().resolve(earlier.with_its_choices(spec_file) if earlier else given)
    start = earlier.step if earlier else 0
    changes: dict[str, Any] = {}
    if earlier:
        if earlier.record.identity.get("command") != invocation:
            raise UsageError(
                f"{run.path} holds the run of another script, or of other arguments. Give those, choose another "
                "`output`, or start again with `zlaunch run --restart SPEC SCRIPT`."
            )
        wanted = earlier.record.model_copy(update={"spec": spec.as_written(), "steps": spec.train.steps or 1})
        wanted = earlier.continued_as(wanted, accept_changes)
        if earlier.is_finished(wanted) and run.model.exists():
            screen.already_finished(run.model, wanted.steps)
            return None
        earlier.check_can_go_on()
        changes = wanted.model_dump(include={"changes"}, exclude_defaults=True)
        summary.update(**changes)
        for note in earlier.notes_on(wanted):
            screen.note(note)
    if run.is_recorded:
        drop_drafts(run, has_checkpoint=start > 0)
        rewind(run, start, screen, keep_metrics=bool(earlier and not start))
        if not start and not is_restart:
            forget_stored_run(run)
    drop_reports(run)
    summary.update(ranks=spec.launch.ranks, device=spec.launch.device, **{"resumed_from": start} if start else {})
    run.spec.write_text(yaml.safe_dump(spec.as_written(), sort_keys=False))
    write_script_configs(given.but(launch=spec.launch), run)
    job = {"command": invocation, "spec": spec.as_written(), "start": start, "versions": summary.values["versions"]}
    write_json(run.job, job | changes)
    return spec


def follow_script(spec_file: SpecFile, command: list[str], run: RunFolder, screen: Screen, node: Follower) -> None:
    """On any node but node 0."""

    def attempt() -> None:
        for folder in (run.config, run.logs):
            look_afresh(folder)
        write_json(run.job, job := json.loads(RunFolder(run.path).job.read_bytes()))
        launch = job["spec"]["launch"]
        with replaced_environment(_variables(command, spec_file.spec, run)):
            run_ranks(RANK, run, launch["device"], launch["processes"], screen, node)

    if follow_restarts(node, screen, attempt):
        screen.say(f"The job is finished. What it saved is in {run.path}.")
    else:
        screen.say(f"This run is finished. Its result is in {run.model}.")


def _variables(command: list[str], spec: Spec, run: RunFolder) -> dict[str, str]:
    return os.environ | {SCRIPT_VARIABLE: json.dumps([command, _as_accelerate_launches(spec, run)])}


def _as_accelerate_launches(spec: Spec, run: RunFolder) -> dict[str, str]:
    precision = {"auto": None, "fp32": "no"}.get(spec.train.precision, spec.train.precision)
    return {
        "ACCELERATE_USE_DEEPSPEED": "true",
        "ACCELERATE_DEEPSPEED_CONFIG_FILE": str(run.deepspeed_config.resolve()),
        "ACCELERATE_DEEPSPEED_ZERO3_INIT": str(spec.zero.stage == 3).lower(),
        "ZLAUNCH_OUTPUT": str(run.path.resolve()),
    } | ({"ACCELERATE_MIXED_PRECISION": precision} if precision else {})


def _inspect_what_it_saved(run: RunFolder, screen: Screen) -> None:
    screen.stage(f"Inspecting {run.path}")
    saves = [run.path] if holds_a_save(run.path) or run.is_recorded else saves_in(run)
    reports = [report_on(path) for path in saves]
    if not reports:
        screen.note(f"The script saved no weights under {run.path}, so nothing was checked.")
    # One that loads may lack only what its library never reads, such as a multi-token head.
    broken = [report for report in reports if report["problems"] and not (report["loads"] and report["command"])]
    for report in reports:
        if report not in broken:
            screen.say(as_text(report))
    if broken:
        raise ZlaunchError("The script has ended, and what it saved is not sound. " + "\n\n".join(map(as_text, broken)))
