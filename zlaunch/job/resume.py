"""The run that `output` already holds, and whether a job may resume it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from zlaunch.errors import UsageError
from zlaunch.job.changes import (
    LENGTH_KEYS,
    OBSTACLES,
    ORDER_KEYS,
    OTHER_TENSORS,
    RATE_KEYS,
    REWARDS,
    SpecChange,
    changes_between,
    is_same_job_in_another_release,
    is_under,
)
from zlaunch.models.component import Component, Root
from zlaunch.progress import Progress
from zlaunch.rescue.base import record_of
from zlaunch.run.events import stored_summary
from zlaunch.run.folder import RunFolder
from zlaunch.spec import Spec, SpecFile
from zlaunch.spec.load import with_stored_values
from zlaunch.spec.paths import hub_commit
from zlaunch.spec.rewards import MENDING
from zlaunch.spec.schema import GrpoSpec
from zlaunch.tensors.checkpoint import AcceptedChange, Checkpoint, Damaged, Manifest, RunRecord
from zlaunch.training.schedule import learning_rate

RESTART_ADVICE = "add --restart to move that run aside and start again"


@dataclass(frozen=True)
class StoredRun:
    """The run that `output` already holds."""

    run: RunFolder
    record: RunRecord
    manifest: Manifest | None = None  # of its newest whole checkpoint

    @classmethod
    def find(cls, run: RunFolder, progress: Progress, sizes_only: bool = False) -> "StoredRun | None":
        for step in reversed(run.saved_steps()):
            progress.stage(f"Checking {run.checkpoint(step)}")
            try:
                checkpoint = Checkpoint(run.checkpoint(step))
                checkpoint.check(sizes_only=sizes_only)
                if checkpoint.step != step:
                    raise Damaged(f"it holds step {checkpoint.step}")
                return cls(run, checkpoint.run, checkpoint.manifest)
            except Damaged as error:
                progress.note(f"Skipping {run.checkpoint(step)}, which is damaged: {error}.")
        had_work = run.holds_work or stored_summary(run).get("status") == "finished"
        record = record_of(run) if had_work else None
        if record:
            return cls(run, record)
        if run.holds_result:
            raise UsageError(
                f"{run.path} holds a result, and no checkpoint. Choose another, or {RESTART_ADVICE}.", "output"
            )
        return None

    @property
    def step(self) -> int:
        """The step that the run resumes from, or 0 if it has no whole checkpoint."""
        return self.manifest.position.step if self.manifest else 0

    @property
    def stopped_at(self) -> int | None:
        """The step after which `eval.patience` ended the run, if it did."""
        summary = stored_summary(self.run)
        return summary.get("steps") if summary.get("stopped_early") else None

    def pinned_spec(self, spec_file: SpecFile) -> Spec:
        """The spec, with the stored values where it is open: a GPU decides the precision, and a hub model moves on."""
        was = self.record.parsed_spec
        spec = with_stored_values(spec_file, was)
        model = spec.model
        train = spec.train
        if model.path == was.model.path:
            model = model.but(revision=model.revision or self.record.hub_commit)
        if spec.distill and was.distill and spec.distill.teacher == was.distill.teacher:
            commit = hub_commit(was.distill.teacher, Path(self.record.export["teacher"]))
            spec = spec.but(distill=spec.distill.but(revision=spec.distill.revision or commit))
        if spec.grpo:
            spec = spec.but(grpo=_with_commits(spec.grpo, self.record.export.get("reward_models", {})))
        if train.precision == "auto":
            train = train.but(precision=was.train.precision)
        return spec.but(model=model, train=train)

    def resumed_as(
        self, wanted: RunRecord, accept_changes: bool, components: Mapping[str, Component] | None = None
    ) -> RunRecord:
        """`wanted`, with every change that the run has accepted. Raises if the run can't or may not resume so."""
        if changes := list(changes_between(self.record, wanted)):
            advice = self._obstacle(changes, wanted, components)
            is_accepted = accept_changes or self._has_accepted(wanted) or self._mends_a_reward(changes)
            if not advice and not is_accepted:
                advice = f"Add --accept-changes to resume from step {self.step:,} all the same. Otherwise undo that"
            if advice:
                listed = "".join(f"\n  {change.text}" for change in changes)
                raise UsageError(
                    f"{self.run.path} holds a run that this spec can't continue, since the result would change:"
                    f"{listed}\n{advice}, choose another `output`, or {RESTART_ADVICE}."
                )
        if not self.manifest:
            return wanted
        accepted = [AcceptedChange(after_step=self.step, key=key, change=text) for key, text in changes]
        return wanted.model_copy(update={"changes": self.record.changes + accepted})

    def notes_on(self, record: RunRecord) -> Iterator[str]:
        """What the user should know when the run resumes as `record`."""
        if not self.manifest:
            yield "The stored run has no whole checkpoint, so it starts again."
            return
        changes = record.changes[len(self.record.changes) :]
        if changes:
            listed = "".join(f"\n  {change.change}" for change in changes)
            yield f"Resuming from step {self.step:,} with these changes, which summary.json records:{listed}"
        if self.step == record.steps:
            return
        spec = record.parsed_spec
        if any(is_under(change.key, ORDER_KEYS) for change in changes):
            validation = " Rows that are in the validation set now may have been trained on." if spec.data.eval else ""
            yield (
                "The remaining steps take the rows that they would in a run that began with these changes. So in "
                f"this epoch some rows may come twice, and some not at all.{validation}"
            )
        first, last = (
            _format_rate(learning_rate(spec.train, record.steps, updates))
            for updates in (self.manifest.counters.updates, record.steps - 1)
        )
        rates = f"resumes at {first} and ends at {last}"
        if any(is_under(change.key, RATE_KEYS) for change in changes):
            yield f"The learning rate {rates}."
        elif record.steps > self.record.steps and (spec.train.schedule != "constant" or spec.train.warmup_ratio):
            yield (
                f"The run grows from {self.record.steps:,} steps, and follows the longer schedule from here. The "
                f"learning rate {rates}, where its peak is {_format_rate(spec.train.learning_rate)}. For another rate, "
                "add --accept-changes train.schedule=constant train.learning_rate=RATE."
            )

    def is_finished(self, wanted: RunRecord) -> bool:
        """Whether the folder has every result that `wanted` would end with."""
        summary = stored_summary(self.run)
        last = record_of(self.run)
        results = summary.get("results", ())
        if summary.get("status") != "finished" or not last or last.parsed_spec.export != wanted.parsed_spec.export:
            return False
        ends_alike = last.steps == wanted.steps
        if self.stopped_at:  # A longer run would stop at the same step, unless its evaluations are counted afresh.
            is_as_patient = last.parsed_spec.eval.patience == wanted.parsed_spec.eval.patience
            ends_alike = is_as_patient and (ends_alike or wanted.has_validation_of(last))
        return ends_alike and all(
            _weight_bytes(self._current_path(Path(result["path"]))) >= result["bytes"] for result in results
        )

    def note_if_finished_before_a_correction(self, wanted: RunRecord) -> str | None:
        """A note if the run is finished, although this release would make other examples of its data, or more steps."""
        as_long = wanted.model_copy(update={"steps": self.record.steps})
        changes = list(changes_between(self.record, as_long))
        if not (changes and is_same_job_in_another_release(self.record, wanted) and self.is_finished(as_long)):
            return None
        return f"{changes[0].text}. The result is as it was trained then. To train it afresh, add --restart."

    def check_can_resume(self) -> None:
        if not self.step and self.run.holds_result:
            raise UsageError(
                f"{self.run.path} holds a result, and no whole checkpoint to resume from. Set lora.init or model.path "
                f"to {self.run.model} with another output, or {RESTART_ADVICE}.",
                "output",
            )

    def check_best_is_kept(self, wanted: RunRecord) -> None:
        """A finished run must not give up its result for a step that it has no checkpoint of."""
        summary = stored_summary(self.run)
        best = summary.get("best_step")
        only_exports = "results" in summary and wanted.steps == self.record.steps
        is_gone = best and best < self.step and best not in self.run.saved_steps()
        if only_exports and is_gone and wanted.parsed_spec.export.select == "best":
            raise UsageError(
                f"step {best:,} had the lowest validation loss, and has no checkpoint. Set it to last, or "
                f"{RESTART_ADVICE}.",
                "export.select",
            )

    def _obstacle(
        self, changes: list[SpecChange], wanted: RunRecord, components: Mapping[str, Component] | None
    ) -> str | None:
        """Why even --accept-changes would not do, and the beginning of the advice."""
        if not self.manifest:
            return "It has no whole checkpoint to resume from. Undo that"
        causes = [cause for key, cause in OBSTACLES.items() if any(change.key == key for change in changes)]
        if self.record.export.get("labels") != wanted.export.get("labels"):
            causes.append("its head's outputs stand for other labels")
        if not causes and components and _trained_shapes(components) != self.manifest.shapes:
            causes.append(OTHER_TENSORS)
        if causes:
            return f"Its checkpoint can't take that: {causes[0]}. Undo that"
        # A run that another release has trained to its end must still be able to save its result.
        is_other_release = self.record.versions.get("zlaunch") != wanted.versions.get("zlaunch")
        harmless: tuple[str, ...] = (*LENGTH_KEYS, "data.path") if is_other_release else LENGTH_KEYS
        harmless += (REWARDS,) if self._mends_a_reward(changes) else ()  # It may have failed in the last validation.
        ends_here = wanted.steps == self.step and all(change.key in harmless for change in changes)
        if wanted.steps <= self.step and not ends_here:
            return (
                f"It is at step {self.step:,}, so no step is left to train, and `zlaunch export` saves "
                f"{self.run.checkpoint(self.step)} as it is. To train further, raise train.steps or train.epochs, "
                "and add --accept-changes. Otherwise undo that"
            )
        return None

    def _mends_a_reward(self, changes: list[SpecChange]) -> bool:
        """Whether a reward's failure ended the run, and only the rewards have changed since."""
        has_failed = MENDING in str(stored_summary(self.run).get("error"))
        return has_failed and all(change.key == REWARDS for change in changes)

    def _has_accepted(self, wanted: RunRecord) -> bool:
        """Whether a command has accepted these very changes, and ended before its first checkpoint."""
        last = record_of(self.run)
        return bool(last and len(last.changes) > len(self.record.changes) and not list(changes_between(last, wanted)))

    def _current_path(self, result: Path) -> Path:
        """Where a result is now. The run may have moved since it wrote that path."""
        is_one_of_several = self.record.parsed_spec.is_custom and len(self.record.export["models"]) > 1
        return (self.run.model if is_one_of_several else self.run.path) / result.name


def _with_commits(grpo: GrpoSpec, folders: Mapping[str, str]) -> GrpoSpec:
    """Pins each reward model from the hub to the commit that the run has used. `folders` has their snapshots."""
    rewards = [
        entry.but(revision=entry.revision or hub_commit(entry.model, Path(folders[entry.model])))
        if not isinstance(entry, str) and entry.model and entry.model in folders
        else entry
        for entry in grpo.rewards
    ]
    return grpo.but(rewards=rewards)


def _trained_shapes(components: Mapping[str, Component]) -> dict[str, list[int]]:
    return {name: list(tensor.shape) for name, tensor in Root(components).named_parameters() if tensor.requires_grad}


def _weight_bytes(path: Path) -> int:
    return sum(file.stat().st_size for file in (path, *path.rglob("*.safetensors")) if file.is_file())


def _format_rate(rate: float | dict[str, float] | None) -> str:
    if isinstance(rate, dict):
        return " and ".join(f"{value:.3g} for {name}" for name, value in rate.items())
    return f"{rate:.3g}"
