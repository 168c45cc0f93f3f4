"""What `zlaunch train` says when a GPU's memory has run out: how it goes on, or which key to set."""

from collections.abc import Iterator

from zlaunch.errors import Activity
from zlaunch.launch.deaths import OutOfMemory
from zlaunch.plan.hardware import Machine
from zlaunch.plan.plan import Plan
from zlaunch.plan.remedies import Change, changes_for
from zlaunch.run_folder import RunFolder
from zlaunch.screen.text import plural
from zlaunch.spec import Spec, SpecFile
from zlaunch.training.changes import OBSTACLES, is_under

NEGLIGIBLE = 0.03  # of a GPU's memory

_OF_A_PASS = {"train.micro_batch_size", "train.gradient_checkpointing", "data.max_length", "data.resolution"}
_BEFORE_STEP_1 = _OF_A_PASS | {"zero.resident", "data.cache"}
_NO_HELP = {
    Activity.LOADING: _BEFORE_STEP_1,
    Activity.WARM_UP: _BEFORE_STEP_1 - {"data.resolution"},
    Activity.TRAINING: set(),
    Activity.EVALUATION: {"train.gradient_checkpointing"},
    Activity.SAMPLING: _OF_A_PASS - {"data.resolution"},
    Activity.UPDATE: _OF_A_PASS,
    Activity.EXPORT: _OF_A_PASS,
}


def going_on(failure: OutOfMemory, failed: Plan, new: Plan, is_crowded: bool) -> str:
    cause = " Another program has taken some of it since the job was planned." if is_crowded else ""
    text = f"{failure.what}{cause} Starting the ranks again, with {' and '.join(_differences(failed, new))}."
    if _micro_batches(new) != _micro_batches(failed):
        text += " Any dropout draws other masks in the new micro-batches."
    if new.spec.checkpoint.every == "never":
        text += " With checkpoint.every: never, the run begins again at step 1."
    return text


def giving_up(
    failure: OutOfMemory, spec_file: SpecFile, plan: Plan, longest: int, machine: Machine, run: RunFolder
) -> str:
    """`machine` is as it is now, with no rank left."""
    mildest: dict[str, Change] = {}
    for change in _changes(failure.activity, spec_file.spec, plan, longest, machine):
        if spec_file.allows(change.override):
            mildest.setdefault(change.key if change.changes_result else change.override, change)
    changes = sorted(mildest.values(), key=lambda change: (change.changes_result, change.cost))
    width = max((len(change.override) for change in changes), default=0)
    lines = [f"  {change.override.ljust(width)}  {change.effect}{_caution(change, run)}" for change in changes]
    ways = "Then take more or larger GPUs, or add one of these to the command:" if lines else "Then take larger GPUs."
    return "\n".join(
        [
            f"{failure.what} No `auto` setting can free more there.",
            f"See that no other program holds the GPU (nvidia-smi). {ways}",
            *lines,
            f"`zlaunch plan` shows what takes the memory. CUDA's own error is in {run.rank_log(failure.rank)}.",
        ]
    )


def _caution(change: Change, run: RunFolder) -> str:
    if not change.changes_result:
        return ""
    if not run.saved_steps():
        return " (changes the result)"
    needs_restart = any(is_under(key, (change.key,)) for key in OBSTACLES)
    return f" (changes the result, so add --restart{'' if needs_restart else ' or --accept-changes'})"


def _changes(activity: Activity, given: Spec, plan: Plan, longest: int, machine: Machine) -> Iterator[Change]:
    spec = plan.spec
    useless = {"launch.processes=auto"} if spec.launch.processes == machine.gpus else set()
    if plan.ranks == 1:
        useless.add("zero.resident=auto")
    if plan.checkpoint_bytes / plan.ranks < NEGLIGIBLE * machine.gpu_memory:  # as with most LoRAs
        useless.add("zero.offload=optimizer")
    changes = list(changes_for(given, spec, longest))
    if spec.is_own_code:  # there, `auto` is the most, and a loss that couples examples depends on the split
        changes = [change for change in changes if change.key not in _OF_A_PASS]
        if plan.micro_batch_size > 1:
            changes.append(Change(f"train.micro_batch_size={plan.micro_batch_size // 2}", 0, "more micro-batches"))
        if not spec.train.gradient_checkpointing:
            changes.append(Change("train.gradient_checkpointing=true", 3, "each block of a loaded model runs twice"))
    if activity is Activity.SAMPLING:
        if spec.task in ("sft", "dpo") and spec.eval.max_new_tokens > 1:
            changes.append(Change(f"eval.max_new_tokens={spec.eval.max_new_tokens // 2}", 0, "shorter samples"))
        changes.append(Change("eval.prompts=null", 0, "no samples"))
    return (change for change in changes if change.key not in _NO_HELP[activity] and change.override not in useless)


def _differences(failed: Plan, new: Plan) -> Iterator[str]:
    if new.spec.train.gradient_checkpointing != failed.spec.train.gradient_checkpointing:
        yield "gradient checkpointing"
    if new.spec.zero.resident != failed.spec.zero.resident and new.ranks > 1:
        now, before = (float(plan.spec.zero.resident) for plan in (new, failed))
        yield f"{now:.0%} of the weights resident (was {before:.0%})"
    if _micro_batches(new) != _micro_batches(failed):
        yield f"micro-batches of up to {_micro_batches(new)} (was {_micro_batches(failed)})"


def _micro_batches(plan: Plan) -> str:
    return plural(plan.most_tokens, "token") if plan.most_tokens else plural(plan.micro_batch_size, "row")
