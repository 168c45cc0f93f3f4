"""The run that `output` already holds, and whether a spec may continue it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from zlaunch.errors import UsageError
from zlaunch.progress import Progress
from zlaunch.run_folder import RunFolder
from zlaunch.spec import Spec, SpecFile
from zlaunch.spec.stored import with_stored_values
from zlaunch.training.changes import (
    LENGTH,
    OTHER_PARTS,
    PLACES,
    Change,
    changes_between,
    is_same_job_in_another_release,
    is_under,
)
from zlaunch.training.schedule import learning_rate
from zlaunch.training.summary import stored_summary
from zlaunch.weights.checkpoint import AcceptedChange, Checkpoint, Damaged, Manifest, RunRecord
from zlaunch.weights.component import Component
from zlaunch.zero.root import Root

RESTART = "add --restart to move that run aside and start again"
RATE_KEYS = ("train.learning_rate", "train.schedule", "train.warmup_steps", *LENGTH)
ORDER_KEYS = (*PLACES["data"], "data.shuffle", "train.batch_size", "train.seed")


@dataclass(frozen=True)
class Earlier:
    run: RunFolder
    record: RunRecord
    manifest: Manifest | None = None  # of its newest whole checkpoint

    @classmethod
    def find(cls, run: RunFolder, progress: Progress, sizes_only: bool = False) -> "Earlier | None":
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
        if had_work and (record := _last_record(run)):
            return cls(run, record)
        if run.holds_result:
            raise UsageError(f"{run.path} holds a result, and no checkpoint. Choose another, or {RESTART}.", "output")
        return None

    @property
    def step(self) -> int:
        """Where the run goes on from; 0 if it has no whole checkpoint."""
        return self.manifest.position.step if self.manifest else 0

    def with_its_choices(self, spec_file: SpecFile) -> Spec:
        """What the spec leaves open stays as it was: another GPU has another precision, and a hub model moves on."""
        was = self.record.parsed_spec
        spec = with_stored_values(spec_file, was)
        model, train = spec.model, spec.train
        if model.path == was.model.path:
            model = model.but(revision=model.revision or self.record.hub_commit)
        if train.precision == "auto":
            train = train.but(precision=was.train.precision)
        return spec.but(model=model, train=train)

    def continued_as(
        self, wanted: RunRecord, accept_changes: bool, components: Mapping[str, Component] | None = None
    ) -> RunRecord:
        """`wanted`, with every change that the run has accepted. Raises if the run can't or may not go on so."""
        if changes := list(changes_between(self.record, wanted)):
            advice = self._obstacle(changes, wanted, components)
            if not advice and not accept_changes and not self._has_accepted(wanted):
                advice = f"Add --accept-changes to go on from step {self.step:,} all the same. Otherwise undo that"
            if advice:
                listed = "".join(f"\n  {change.text}" for change in changes)
                raise UsageError(
                    f"{self.run.path} holds a run that this spec can't continue, since the result would change:"
                    f"{listed}\n{advice}, choose another `output`, or {RESTART}."
                )
        if not self.manifest:
            return wanted
        accepted = [AcceptedChange(after_step=self.step, key=key, change=text) for key, text in changes]
        return wanted.model_copy(update={"changes": self.record.changes + accepted})

    def notes_on(self, record: RunRecord) -> Iterator[str]:
        """What the user should know when the run goes on as `record`."""
        if not self.manifest:
            yield "The earlier run has no whole checkpoint, so it starts again."
            return
        changes = record.changes[len(self.record.changes) :]
        if changes:
            listed = "".join(f"\n  {change.change}" for change in changes)
            yield f"Going on from step {self.step:,} with these changes, which summary.json records:{listed}"
        if self.step == record.steps:
            return
        spec = record.parsed_spec
        if any(is_under(change.key, ORDER_KEYS) for change in changes):
            validation = " Rows that are held out now may have been trained on." if spec.data.eval else ""
            yield (
                "The remaining steps take the rows that they would in a run that began with these changes. So in "
                f"this epoch some rows may come twice, and some not at all.{validation}"
            )
        first, last = (
            _shown(learning_rate(spec.train, record.steps, updates))
            for updates in (self.manifest.counters.updates, record.steps - 1)
        )
        rates = f"goes on at {first} and ends at {last}"
        if any(is_under(change.key, RATE_KEYS) for change in changes):
            yield f"The learning rate {rates}."
        elif record.steps > self.record.steps and spec.train.schedule != "constant":
            yield (
                f"The run grows from {self.record.steps:,} steps, and follows the longer schedule from here. The "
                f"learning rate {rates}, where its peak is {_shown(spec.train.learning_rate)}. For another rate, "
                "add --accept-changes train.schedule=constant train.learning_rate=RATE."
            )

    def is_finished(self, wanted: RunRecord) -> bool:
        """Whether the folder has every result that `wanted` would end with."""
        summary, last = stored_summary(self.run), _last_record(self.run)
        results = summary.get("results", ())
        return (
            summary.get("status") == "finished"
            and all(_weight_bytes(self._place_of(Path(result["path"]))) >= result["bytes"] for result in results)
            and last is not None
            and (last.steps, last.parsed_spec.export) == (wanted.steps, wanted.parsed_spec.export)
        )

    def note_if_finished_before_a_correction(self, wanted: RunRecord) -> str | None:
        """Its command has nothing left to do, although this release would make other examples, or more steps."""
        as_long = wanted.model_copy(update={"steps": self.record.steps})
        changes = list(changes_between(self.record, as_long))
        if not (changes and is_same_job_in_another_release(self.record, wanted) and self.is_finished(as_long)):
            return None
        return f"{changes[0].text}. The result is as it was trained then. To train it afresh, add --restart."

    def check_can_go_on(self) -> None:
        if not self.step and self.run.holds_result:
            raise UsageError(
                f"{self.run.path} holds a result, and no whole checkpoint to go on from. Set lora.init or model.path "
                f"to {self.run.model} with another output, or {RESTART}.",
                "output",
            )

    def _obstacle(
        self, changes: list[Change], wanted: RunRecord, components: Mapping[str, Component] | None
    ) -> str | None:
        """Why even --accept-changes would not do, and the beginning of the advice."""
        if not self.manifest:
            return "It has no whole checkpoint to go on from. Undo that"
        causes = [change.obstacle for change in changes if change.obstacle]
        if not causes and components and _trained_shapes(components) != self.manifest.shapes:
            causes.append(OTHER_PARTS)
        if causes:
            return f"Its checkpoint can't take that: {causes[0]}. Undo that"
        # A run that another release has trained to its end must still be able to save its result.
        is_other_release = self.record.versions.get("zlaunch") != wanted.versions.get("zlaunch")
        harmless = (*LENGTH, "data.path") if is_other_release else LENGTH
        ends_here = wanted.steps == self.step and all(change.key in harmless for change in changes)
        if wanted.steps <= self.step and not ends_here:
            return (
                f"It is at step {self.step:,}, so no step is left to train, and `zlaunch export` saves "
                f"{self.run.checkpoint(self.step)} as it is. To train on, raise train.steps or train.epochs, and add "
                "--accept-changes. Otherwise undo that"
            )
        return None

    def _has_accepted(self, wanted: RunRecord) -> bool:
        """Whether a command has accepted these very changes, and ended before its first checkpoint."""
        last = _last_record(self.run)
        return bool(last and len(last.changes) > len(self.record.changes) and not list(changes_between(last, wanted)))

    def _place_of(self, result: Path) -> Path:
        """The run may have moved since it wrote that path."""
        is_one_of_several = self.record.parsed_spec.is_own_code and len(self.record.export["models"]) > 1
        return (self.run.model if is_one_of_several else self.run.path) / result.name


def _last_record(run: RunFolder) -> RunRecord | None:
    try:
        return RunRecord.model_validate(run.stored_record())
    except ValidationError:
        return None


def _trained_shapes(components: Mapping[str, Component]) -> dict[str, list[int]]:
    return {name: list(tensor.shape) for name, tensor in Root(components).named_parameters() if tensor.requires_grad}


def _weight_bytes(path: Path) -> int:
    return sum(file.stat().st_size for file in (path, *path.rglob("*.safetensors")) if file.is_file())


def _shown(rate: float | dict[str, float] | None) -> str:
    if isinstance(rate, dict):
        return " and ".join(f"{own:.3g} for {name}" for name, own in rate.items())
    return f"{rate:.3g}"
