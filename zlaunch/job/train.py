"""The launcher's part of `zlaunch train`: prepare and plan, then start the ranks and follow them."""

import gc
import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from zlaunch.errors import Activity, Stopped, UsageError, ZlaunchError
from zlaunch.files import write_json
from zlaunch.job.changes import CONTENT_KEYS, OBSTACLES, is_under, validation_identity
from zlaunch.job.context import follow_attempts
from zlaunch.job.resume import StoredRun
from zlaunch.job.rewind import drop_drafts, rewind
from zlaunch.launch.diagnosis import NoAnswers, OutOfMemory
from zlaunch.launch.multinode import Follower
from zlaunch.launch.nodes import Nodes
from zlaunch.launch.preload import ForkServer
from zlaunch.launch.ranks import Launch, Supervisor, run_ranks
from zlaunch.plan.budget import Budget
from zlaunch.plan.configs import write_configs
from zlaunch.plan.forecast import Change, changes_for, check_disk, check_longest_row_fits, result_bytes
from zlaunch.plan.hardware import Machine
from zlaunch.plan.long_rows import LongRows
from zlaunch.plan.plan import Plan
from zlaunch.plan.workload import Workload
from zlaunch.progress import Progress
from zlaunch.rescue.export import with_plain_adapter
from zlaunch.run.events import Summary
from zlaunch.run.folder import RunFolder, export_command
from zlaunch.spec import Spec, SpecFile
from zlaunch.spec.load import flat
from zlaunch.tasks import task_class
from zlaunch.tasks.compilation import check_can_compile
from zlaunch.tensors.checkpoint import RunRecord
from zlaunch.training.worker import RANK_MODULE
from zlaunch.ui.plan import abridged, derived_lines, example_values, long_rows_in_words, plan_notes
from zlaunch.ui.screen import Screen
from zlaunch.ui.text import plural, printable

# Where a spec leaves these at `auto`, each command settles them afresh: it may have another machine, or export more.
AUTO_KEYS = (
    "launch.processes", "launch.device", "launch.nodes", "zero.resident", "data.cache", "train.micro_batch_size",
    "train.gradient_checkpointing", "train.packing", "train.liger", "train.precision", "export.dtype",
    "zero.sequence_parallel", "zero.offload_activations", "train.tiled_mlp", "train.compile",
    "zero.gather_for_generation", "train.cache_tokens",
)  # fmt: skip
NEGLIGIBLE_SHARE = 0.03  # of a GPU's memory

_SHAPE_KEYS = {"data.resolution", "data.frames"}  # The cache and the samples go by these too.
_BACKWARD_KEYS = {"train.gradient_checkpointing", "zero.offload_activations"}
_MICRO_BATCH_KEYS = {
    "train.micro_batch_size", "data.max_length", "train.tiled_mlp", "zero.sequence_parallel",
    *_BACKWARD_KEYS, *_SHAPE_KEYS,
}  # fmt: skip
_TRAINING_KEYS = _MICRO_BATCH_KEYS | {"zero.resident", "train.optimizer"}
# Changing these frees no memory in that activity.
_USELESS_KEYS = {
    Activity.LOADING: _TRAINING_KEYS - {"zero.resident"},
    Activity.PRECOMPUTE: _TRAINING_KEYS - _SHAPE_KEYS,
    Activity.GENERATION: _MICRO_BATCH_KEYS - {"data.max_length"},
    Activity.ROLLOUT: _BACKWARD_KEYS,
    Activity.TRAINING: set(),
    Activity.EVALUATION: _BACKWARD_KEYS,
    Activity.SAMPLING: _MICRO_BATCH_KEYS - _SHAPE_KEYS,
    Activity.UPDATE: _MICRO_BATCH_KEYS,
    Activity.EXPORT: _MICRO_BATCH_KEYS,
}


def run_job(
    spec_file: SpecFile,
    run: RunFolder,
    screen: Screen,
    summary: Summary,
    launch: Launch | None = None,
    nodes: Nodes | None = None,
    machine: Machine | None = None,
    accept_changes: bool = False,
    server: ForkServer | None = None,
) -> Plan | None:
    """Runs the job on node 0. Each restart prepares it anew, with all the checks that the same command would make.

    Returns the last plan, or None if the run was finished already. `machine` stands in for the detected one.
    """
    budget = Budget(run, spec_file.spec)
    supervisor = Supervisor(run, spec_file.spec.launch.restarts, summary, screen, screen.show, launch, nodes, server)
    plan = prepare_job(spec_file, run, screen, summary, budget, machine=machine, accept_changes=accept_changes)
    if not plan:
        return None
    try:
        while True:
            gc.collect()  # The launcher's copy of the task holds a whole adapter.
            screen.stage(f"Starting {plural(plan.ranks, 'rank')}")
            replan = partial(_replan, budget, spec_file, plan, machine, run)
            if supervisor.attempt(plan.spec.launch, replan):
                break
            plan = prepare_job(spec_file, run, screen, summary, budget, is_restart=True, machine=machine) or plan
    except (ZlaunchError, Stopped) as error:
        saved = run.saved_steps()
        if saved and (isinstance(error, Stopped) or not error.has_resume_advice):
            error.args = (f"{error}\n{_resume_advice(run, saved[-1], plan, error)}",)
        raise
    screen.finish(summary.values)
    return plan


def prepare_job(
    spec_file: SpecFile,
    run: RunFolder,
    screen: Screen,
    summary: Summary,
    budget: Budget | None = None,
    is_restart: bool = False,
    machine: Machine | None = None,
    accept_changes: bool = False,
) -> Plan | None:
    """Leaves in the run folder all that the ranks need. Returns None if the run is finished already."""
    budget = budget or Budget(run, spec_file.spec)
    machine = machine or Machine.detect()
    run.check_is_ours()
    stored = StoredRun.find(run, screen)
    spec = machine.resolve(stored.pinned_spec(spec_file) if stored else spec_file.spec)
    inputs = task_class(spec).prepare(with_plain_adapter(spec, screen), screen)
    screen.stage("Checking the model")
    task = task_class(spec)(spec, inputs, screen)
    workload = Workload.of(task)
    plan = budget.plan(task, workload, machine)
    if spec.is_language_model and not (spec.data.max_length or is_restart) and plan.memory and not plan.memory.fits:
        check_longest_row_fits(task.spec, workload, machine)
    screen.stage("Fingerprinting the model and the data")
    record = RunRecord(
        spec=plan.spec.as_written(),
        steps=plan.steps,
        identity=task.identity() | validation_identity(spec),
        export=task.export_notes,
        versions=summary.values["versions"],
        directory=str(Path.cwd()),
        auto_keys=_auto_keys(spec_file),
    )
    if stored:
        note = None if accept_changes else stored.note_if_finished_before_a_correction(record)
        if note:
            screen.note(note)
            screen.already_finished(run.model, stored.record.steps, stored.stopped_at)
            return None
        record = stored.resumed_as(record, accept_changes, task.components)
        if stored.is_finished(record):
            screen.already_finished(run.model, plan.steps, stored.stopped_at)
            return None
        stored.check_can_resume()
        stored.check_best_is_kept(record)
    start = stored.step if stored else 0
    task.check()
    if plan.spec.train.compile:
        check_can_compile(task.components.values(), plan.spec.launch.device)
    run.check_is_ours()  # Preparing may have taken hours.
    drop_drafts(run, has_checkpoint=start > 0)
    check_disk(run, plan, result_bytes(task, plan, start), start, screen)

    summary.update(
        ranks=plan.ranks,
        device=spec.launch.device,
        parameters=plan.sizes.parameters,
        trainable_parameters=plan.sizes.trainable,
        examples=task.counts,
        **{"resumed_from": start} if start else {},
        **record.model_dump(include={"changes"}, exclude_defaults=True),
    )
    recorded = rewind(run, stored, screen, is_restart)
    write_json(run.record, record.model_dump())
    run.spec.write_text(yaml.safe_dump(record.spec, sort_keys=False))
    write_configs(plan, run)
    run.validation.unlink(missing_ok=True)
    if places := task.validation_places:
        run.validation.write_text("".join(f"{printable(place)}\n" for place in places), "utf-8", "backslashreplace")
    job = {"inputs": inputs, "start": start, "recorded": recorded, "most_tokens": plan.most_tokens}
    job["saves_best"] = plan.saves_best
    job["unit_name"] = task.unit_name
    job["answers"] = all(restart["cause"] != NoAnswers.cause for restart in summary.values.get("restarts", ()))
    if preview := task.data_preview(Progress()):  # for the report
        job["example"] = example_values(preview.where, abridged(preview.pieces))
    write_json(run.job, job)

    resumed = {"Resuming": f"from step {start:,}, in {run.checkpoint(start)}"} if start else {}
    screen.begin(derived_lines(spec_file, plan, task, machine) | resumed, plan.steps, task.unit, task.unit_name)
    for note in (*budget.notes(), *plan_notes(plan, task), *(stored.notes_on(record) if stored else ())):
        screen.note(note)
    return plan


def follow_job(spec_file: SpecFile, run: RunFolder, screen: Screen, node: Follower, server: ForkServer | None) -> None:
    """Runs the job on any node but node 0. It prepares second, so that a cache which they share is filled only once."""

    def attempt() -> None:
        launch = _prepare_follower(spec_file, run, screen).parsed_spec.launch
        gc.collect()
        run_ranks(RANK_MODULE, run, launch.device, int(launch.processes), screen, node, server)

    follow_attempts(node, run, screen, attempt, f"Its result is in {run.model}.")


def _prepare_follower(spec_file: SpecFile, run: RunFolder, screen: Screen) -> RunRecord:
    """Writes this node's job.json. That of node 0 names files in its caches, which this machine may lack."""
    record = RunRecord.model_validate_json(run.record.read_bytes())
    spec = Machine.detect().resolve(StoredRun(run, record).pinned_spec(spec_file))
    inputs = task_class(spec).prepare(with_plain_adapter(spec, screen), screen)
    screen.stage("Fingerprinting the model and the data")
    identity = task_class(spec)(spec, inputs, Progress()).identity()
    for name, keys in CONTENT_KEYS.items():
        if identity.get(name) != record.identity.get(name):
            raise UsageError("its content here is not the same as on node 0. Give every node the same files.", keys[0])
    write_json(run.job, json.loads(RunFolder(run.path).job.read_bytes()) | {"inputs": inputs})
    return record


def train_unattended(spec: Path, run: RunFolder, log: Path, launch: Launch, machine: Machine | None = None) -> Plan:
    """Trains as `zlaunch train` does, for a command that checks something with it. The screen goes to `log`.

    The ranks' first failure is raised as it is, with no restart and no advice on resuming.
    """
    failures: list[str] = []

    def launch_once(*arguments: Any) -> None:
        try:
            launch(*arguments)
        except NoAnswers:  # That fails no run.
            raise
        except Stopped as stop:
            failures.append(str(stop))
            raise
        except ZlaunchError as error:
            failures.append(str(error))
            final = ZlaunchError(str(error))  # The supervisor restarts after no error of this type.
            final.exit_status = error.exit_status
            raise final from error

    try:
        with run.claimed(), Summary(run) as summary, log.open("a") as file:
            plan = run_job(SpecFile(spec), run, Screen(file), summary, launch_once, machine=machine)
    except (ZlaunchError, Stopped) as error:
        error.args = tuple(failures) or error.args
        raise
    assert plan, "the run was finished already"
    return plan


def _auto_keys(spec_file: SpecFile) -> list[str]:
    """The keys of `AUTO_KEYS` that the user has left to zlaunch."""
    values = dict(flat(spec_file.spec.as_written()))
    return [key for key in AUTO_KEYS if key in values and (values[key] == "auto" or not spec_file.sets(key))]


def _resume_advice(run: RunFolder, step: int, plan: Plan, error: BaseException) -> str:
    checkpoint = run.checkpoint(step)
    if step < plan.steps:
        saved = f"Step {step:,} of {plan.steps:,} is saved in {checkpoint}. The same command continues from there."
        if isinstance(error, Stopped):
            return saved
        return f"{saved} If you change what trains, add --accept-changes to continue, or --restart to start again."
    return (
        f"The trained weights are safe in {checkpoint}. The same command tries again from there. "
        f"This exports them, with no GPU, to a folder of your choice:\n    {export_command(run, step, plan.spec)}"
    )


def _replan(
    budget: Budget, spec_file: SpecFile, plan: Plan, machine: Machine | None, run: RunFolder, failure: OutOfMemory
) -> str:
    """Tightens the budget, and returns the note on what changes. If nothing can, it raises with the keys to set."""
    machine = machine or Machine.detect()  # as it is now, with no rank left
    if tighter := budget.tighten(failure.activity, machine.memory_per_rank(plan.spec)):
        return _retry_note(failure, plan, *tighter)

    mildest: dict[str, Change] = {}
    for change in _useful_changes(failure.activity, spec_file.spec, plan, budget.workload, machine):
        if spec_file.allows(change.override):
            mildest.setdefault(change.key if change.changes_result else change.override, change)
    changes = sorted(mildest.values(), key=lambda change: (change.changes_result, change.cost))
    width = max((len(change.override) for change in changes), default=0)
    lines = [f"  {change.override.ljust(width)}  {change.effect}{_caution(change, run)}" for change in changes]
    ways = "Then take more or larger GPUs, or add one of these to the command:" if lines else "Then take larger GPUs."
    advice = [
        f"{failure.what} No `auto` setting can free more there.",
        f"See that no other program holds the GPU (nvidia-smi). {ways}",
        *lines,
        f"`zlaunch plan` shows what takes the memory. CUDA's own error is in {run.rank_log(failure.rank)}.",
    ]
    failure.args = ("\n".join(advice),)
    raise failure


def _retry_note(failure: OutOfMemory, failed: Plan, new: Plan, is_crowded: bool) -> str:
    cause = " Another program has taken some of it since the job was planned." if is_crowded else ""
    text = f"{failure.what}{cause} Starting the ranks again, with {' and '.join(_differences(failed, new))}."
    if _micro_batches(new) != _micro_batches(failed) or new.spec.data_ranks != failed.spec.data_ranks:
        text += " Any dropout draws other masks in the new micro-batches."
    if new.spec.checkpoint.every == "never":
        text += " With checkpoint.every: never, the run begins again at step 1."
    return text


def _caution(change: Change, run: RunFolder) -> str:
    if not change.changes_result:
        return ""
    if not run.saved_steps():
        return " (changes the result)"
    needs_restart = any(is_under(key, (change.key,)) for key in OBSTACLES)
    return f" (changes the result, so add --restart{'' if needs_restart else ' or --accept-changes'})"


def _useful_changes(
    activity: Activity, given: Spec, plan: Plan, workload: Workload, machine: Machine
) -> Iterator[Change]:
    spec = plan.spec
    useless = {"launch.processes=auto"} if spec.launch.processes == machine.gpus else set()
    useless.add("zero.offload_activations=false")  # It saves only RAM.
    if plan.ranks == 1:
        useless.add("zero.resident=auto")
    if plan.checkpoint_bytes / plan.ranks < NEGLIGIBLE_SHARE * machine.gpu_memory:  # as with most LoRAs
        useless.add("zero.offload=optimizer")
    changes = list(changes_for(given, spec, workload))
    if activity is not Activity.SAMPLING:
        changes = [change for change in changes if not change.key.startswith("eval.")]
    if spec.is_custom:  # There, `auto` is the most, and a loss that couples examples depends on the split.
        changes = [change for change in changes if change.key not in _MICRO_BATCH_KEYS]
        if plan.micro_batch_size > 1:
            changes.append(Change(f"train.micro_batch_size={plan.micro_batch_size // 2}", 0, "more micro-batches"))
        if not spec.train.gradient_checkpointing:
            changes.append(Change("train.gradient_checkpointing=true", 3, "each block of a loaded model runs twice"))
    if activity is Activity.SAMPLING:
        if spec.is_language_model and spec.eval.max_new_tokens > 1:
            changes.append(Change(f"eval.max_new_tokens={spec.eval.max_new_tokens // 2}", 0, "shorter samples"))
        changes.append(Change("eval.prompts=null", 0, "no samples"))
    return (
        change for change in changes if change.key not in _USELESS_KEYS[activity] and change.override not in useless
    )


def _differences(failed: Plan, new: Plan) -> Iterator[str]:
    if new.spec.train.gradient_checkpointing != failed.spec.train.gradient_checkpointing:
        yield "gradient checkpointing"
    if new.spec.train.cache_tokens != failed.spec.train.cache_tokens:
        yield f"a KV cache of {plural(int(new.spec.train.cache_tokens), 'token')}"
    if failed.spec.zero.gather_for_generation and not new.spec.zero.gather_for_generation:
        yield "weights that are gathered for each sampled token"
    if LongRows.of(new.spec) != LongRows.of(failed.spec):
        yield long_rows_in_words(new.spec)
    if new.spec.zero.resident != failed.spec.zero.resident and new.ranks > 1:
        now, before = (float(plan.spec.zero.resident) for plan in (new, failed))
        yield f"{now:.0%} of the weights resident (was {before:.0%})"
    if _micro_batches(new) != _micro_batches(failed):
        yield f"micro-batches of up to {_micro_batches(new)} (was {_micro_batches(failed)})"


def _micro_batches(plan: Plan) -> str:
    return plural(plan.most_tokens, "token") if plan.most_tokens else plural(plan.micro_batch_size, "row")
