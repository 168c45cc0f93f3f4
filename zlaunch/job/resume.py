"""Resuming: the run that `output` holds, how a job differs from it, and rewinding its folder to a checkpoint."""

import json
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from zlaunch.cache import digest_of, remembered_digest
from zlaunch.errors import UsageError, some_of
from zlaunch.files import DRAFT_SUFFIX, atomic_write, draft_of
from zlaunch.models.component import Component, Root
from zlaunch.progress import Progress
from zlaunch.rescue.base import record_of
from zlaunch.run.events import stored_summary
from zlaunch.run.folder import RunFolder, first_free
from zlaunch.spec import Spec, SpecFile, paths
from zlaunch.spec.load import flat, with_stored_values
from zlaunch.tensors.checkpoint import AcceptedChange, Checkpoint, Damaged, Manifest, RunRecord
from zlaunch.training.schedule import learning_rate
from zlaunch.training.trackers import TRACKERS

# These leave the trained weights alone, up to rounding. Any key that is not listed counts, a new one too.
FREE_KEYS = (
    "output", "launch", "zero", "checkpoint", "eval", "export", "data.cache", "model.attention",
    "model.trust_remote_code", "train.micro_batch_size", "train.gradient_checkpointing", "train.packing",
    "train.liger", "train.steps", "train.epochs", "report_to", "hub",
)  # fmt: skip
# These count only through the content that they lead to: the entry of the identity that they stand under.
CONTENT_KEYS = {
    "model": ("model.path", "model.revision", "model.config"),
    "data": (
        "data.path", "data.split", "data.subset", "data.columns", "data.eval", "data.prior.path", "model.chat_template",
        "model.template_options", "data.overflow", "data.train_on", "data.system", "data.template", "data.reasoning",
        "data.limit", "eval.inference_steps", "eval.guidance",  # Class images are generated with the last two.
    ),
    "lora.init": ("lora.init",),
}  # fmt: skip
OTHER_TENSORS = "it holds other trained tensors"
# Why a checkpoint can't resume with another value of these keys.
OBSTACLES = {
    "task": "it is of another task",
    **dict.fromkeys(CONTENT_KEYS["model"], "it was trained on another base model"),
    "model.add_tokens": "it was trained with other added tokens",
    "lora.init": "it began from another adapter",
    "lora.rank": "its tensors have the shapes of another rank, or of a run with or without a LoRA",
    "lora.alpha": "another alpha would rescale all that its LoRA has learnt",
    "lora.rslora": "another scaling would rescale all that its LoRA has learnt",
    "lora.method": "it holds another kind of adapter",
    **dict.fromkeys(("lora.targets", "lora.also_train", "lora.train_tokens"), OTHER_TENSORS),
    **dict.fromkeys(("train.components", "train.freeze"), OTHER_TENSORS),
    "train.optimizer": "it holds the state of another optimizer",
}
LENGTH_KEYS = ("train.steps", "train.epochs")
RESTART_ADVICE = "add --restart to move that run aside and start again"
RATE_KEYS = (
    "train.learning_rate", "train.schedule", "train.warmup_steps", "train.warmup_ratio", "train.min_lr_ratio",
    *LENGTH_KEYS,
)  # fmt: skip
ORDER_KEYS = (*CONTENT_KEYS["data"], "data.shuffle", "train.batch_size", "train.batch_tokens", "train.seed")
VALIDATION = "data.eval"  # This entry of the identity does not keep a run from resuming, but resets its best loss.


class _SpecChange(NamedTuple):
    key: str
    text: str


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
        if train.precision == "auto":
            train = train.but(precision=was.train.precision)
        return spec.but(model=model, train=train)

    def resumed_as(
        self, wanted: RunRecord, accept_changes: bool, components: Mapping[str, Component] | None = None
    ) -> RunRecord:
        """`wanted`, with every change that the run has accepted. Raises if the run can't or may not resume so."""
        if changes := list(_changes_between(self.record, wanted)):
            advice = self._obstacle(changes, wanted, components)
            if not advice and not accept_changes and not self._has_accepted(wanted):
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
        return (
            summary.get("status") == "finished"
            and all(_weight_bytes(self._current_path(Path(result["path"]))) >= result["bytes"] for result in results)
            and last is not None
            and (last.steps, last.parsed_spec.export) == (wanted.steps, wanted.parsed_spec.export)
            and not (self.stopped_at and last.parsed_spec.eval.patience != wanted.parsed_spec.eval.patience)
        )

    def note_if_finished_before_a_correction(self, wanted: RunRecord) -> str | None:
        """A note if the run is finished, although this release would make other examples of its data, or more steps."""
        as_long = wanted.model_copy(update={"steps": self.record.steps})
        changes = list(_changes_between(self.record, as_long))
        if not (changes and _is_same_job_in_another_release(self.record, wanted) and self.is_finished(as_long)):
            return None
        return f"{changes[0].text}. The result is as it was trained then. To train it afresh, add --restart."

    def check_can_resume(self) -> None:
        if not self.step and self.run.holds_result:
            raise UsageError(
                f"{self.run.path} holds a result, and no whole checkpoint to resume from. Set lora.init or model.path "
                f"to {self.run.model} with another output, or {RESTART_ADVICE}.",
                "output",
            )

    def _obstacle(
        self, changes: list[_SpecChange], wanted: RunRecord, components: Mapping[str, Component] | None
    ) -> str | None:
        """Why even --accept-changes would not do, and the beginning of the advice."""
        if not self.manifest:
            return "It has no whole checkpoint to resume from. Undo that"
        causes = [cause for key, cause in OBSTACLES.items() if any(change.key == key for change in changes)]
        if not causes and components and _trained_shapes(components) != self.manifest.shapes:
            causes.append(OTHER_TENSORS)
        if causes:
            return f"Its checkpoint can't take that: {causes[0]}. Undo that"
        # A run that another release has trained to its end must still be able to save its result.
        is_other_release = self.record.versions.get("zlaunch") != wanted.versions.get("zlaunch")
        harmless = (*LENGTH_KEYS, "data.path") if is_other_release else LENGTH_KEYS
        ends_here = wanted.steps == self.step and all(change.key in harmless for change in changes)
        if wanted.steps <= self.step and not ends_here:
            return (
                f"It is at step {self.step:,}, so no step is left to train, and `zlaunch export` saves "
                f"{self.run.checkpoint(self.step)} as it is. To train further, raise train.steps or train.epochs, "
                "and add --accept-changes. Otherwise undo that"
            )
        return None

    def _has_accepted(self, wanted: RunRecord) -> bool:
        """Whether a command has accepted these very changes, and ended before its first checkpoint."""
        last = record_of(self.run)
        return bool(last and len(last.changes) > len(self.record.changes) and not list(_changes_between(last, wanted)))

    def _current_path(self, result: Path) -> Path:
        """Where a result is now. The run may have moved since it wrote that path."""
        is_one_of_several = self.record.parsed_spec.is_custom and len(self.record.export["models"]) > 1
        return (self.run.model if is_one_of_several else self.run.path) / result.name


def validation_identity(spec: Spec) -> dict[str, str]:
    """The entry of a record's identity for the files that `data.eval` names, if it names any."""
    places = [spec.data.eval] if isinstance(spec.data.eval, str) else [one.path for one in spec.data.eval_datasets]
    digests = [remembered_digest(path) for place in places for path in paths.matches(place) if path.is_file()]
    return {VALIDATION: digest_of(digests)} if digests else {}


def _changes_between(stored: RunRecord, wanted: RunRecord) -> Iterator[_SpecChange]:
    """How a job differs from a stored run, in the ways that alter the result."""
    old, new = (_settings(record.parsed_spec) for record in (stored, wanted))

    def shown(values: dict[str, Any], key: str) -> str:
        return json.dumps(values[key], ensure_ascii=False)[:200] if key in values else "unset"

    def described(key: str) -> str:
        return f"`{key}` was {shown(old, key)}, and is now {shown(new, key)}"

    differing = _differing(old, new)
    settings = [key for key in differing if not is_under(key, FREE_KEYS + sum(CONTENT_KEYS.values(), ()))]
    yield from (_SpecChange(key, described(key)) for key in settings)
    for name, keys in CONTENT_KEYS.items():
        if _is_same_content(stored.identity.get(name), wanted.identity.get(name)):
            continue
        if moved := [key for key in differing if is_under(key, keys)]:
            yield from (_SpecChange(key, f"{described(key)}, with other content") for key in moved)
        elif name == "data":
            yield _SpecChange(keys[0], _describe_data_change(stored, wanted, shown(new, keys[0]), settings))
        else:
            yield _SpecChange(keys[0], f"`{keys[0]}`: the content of {shown(new, keys[0])} has changed")
    if wanted.steps < stored.steps:
        key = next(key for key in LENGTH_KEYS if key in new)
        yield _SpecChange(key, f"`{key}` makes {wanted.steps:,} steps, and the run has {stored.steps:,}")


def _is_same_job_in_another_release(stored: RunRecord, wanted: RunRecord) -> bool:
    """Whether the spec and the models are the same. The data may differ, since a release may read it otherwise."""
    differing = _differing(_settings(stored.parsed_spec), _settings(wanted.parsed_spec))
    ignored = {"data": "", VALIDATION: ""}
    return (
        stored.versions.get("zlaunch") != wanted.versions.get("zlaunch")
        and all(is_under(key, FREE_KEYS + CONTENT_KEYS["model"]) and key not in LENGTH_KEYS for key in differing)
        and stored.identity | ignored == wanted.identity | ignored
    )


def is_under(key: str, keys: tuple[str, ...]) -> bool:
    return any(f"{key}.".startswith(f"{other}.") for other in keys)


def _differing(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    # An adapter decides these, and its content is compared. Releases differ in how they store them.
    decided = ("lora.targets", "lora.method", "lora.rslora") if "lora.init" in old and "lora.init" in new else ()
    return [key for key in old | new if old.get(key) != new.get(key) and key not in decided]


def _is_same_content(stored: str | None, wanted: str | None) -> bool:
    """A digest may have gained a part after a colon since the run was stored."""
    return stored in (wanted, wanted and wanted.partition(":")[0])


def _describe_data_change(stored: RunRecord, wanted: RunRecord, place: str, settings: list[str]) -> str:
    """A record has a digest of what trains, and that depends on more than the files."""
    spec = wanted.parsed_spec
    what = "tokens" if spec.is_language_model else "examples"
    if any(is_under(key, ("data", "model", "options", "train.seed")) for key in settings):
        return f"`data.path`: {place} now gives other {what}"
    before, now = (record.versions.get("zlaunch") for record in (stored, wanted))
    if before != now:
        return (
            f"zlaunch {before} stored this run, and this release, {now}, makes other {what} of {place}. Unless you "
            "have edited the data, that is a correction in how rows are read; CHANGELOG.md lists them"
        )
    or_else = ", or the tokenizer or its chat template has" if spec.is_language_model else ""
    return f"`data.path`: the content of {place} has changed{or_else}"


def _settings(spec: Spec) -> dict[str, Any]:
    """The spec's values by key. Lists of modules or tokens are sorted, since their order means nothing."""
    return {
        key: sorted(value) if is_under(key, ("lora", "train.freeze")) and isinstance(value, list) else value
        for key, value in flat(spec.model_dump(exclude_none=True))
    }


def _trained_shapes(components: Mapping[str, Component]) -> dict[str, list[int]]:
    return {name: list(tensor.shape) for name, tensor in Root(components).named_parameters() if tensor.requires_grad}


def _weight_bytes(path: Path) -> int:
    return sum(file.stat().st_size for file in (path, *path.rglob("*.safetensors")) if file.is_file())


def _format_rate(rate: float | dict[str, float] | None) -> str:
    if isinstance(rate, dict):
        return " and ".join(f"{value:.3g} for {name}" for name, value in rate.items())
    return f"{rate:.3g}"


def drop_drafts(run: RunFolder, has_checkpoint: bool) -> None:
    """Deletes what a kill left half written. With no checkpoint, the draft of a result may be all that there is."""
    drafts = [*run.checkpoints.glob(f"step-*{DRAFT_SUFFIX}"), *run.samples.glob(f"step-*{DRAFT_SUFFIX}")]
    if has_checkpoint:
        drafts += map(draft_of, run.results)
    for draft in drafts:
        _delete(draft)


def rewind(run: RunFolder, stored: StoredRun | None, progress: Progress, is_restart: bool) -> dict[str, Any] | None:
    """Takes the folder back to the step that the run resumes from. Whatever may hold weights is moved, not deleted.

    Returns that step's line in metrics.jsonl. Without one, its evaluation is still to do.
    """
    step = stored.step if stored else 0
    keeps_metrics = bool(stored and not step)
    line = None if keeps_metrics else _cut_metrics(run.metrics, step)
    samples = dict(_samples_from(run, step + 1 if line else step))
    adapters = [path for path, sampled_at in samples.items() if sampled_at and any(path.rglob("*.safetensors"))]
    damaged = [run.checkpoint(later) for later in run.saved_steps() if later > step]
    for result in run.results:
        with suppress(OSError):
            result.rmdir()  # An empty one is not worth keeping.
    results = [path for result in run.results for path in (result, draft_of(result)) if path.exists()]
    if keeps_metrics and run.metrics.exists():
        results.append(run.metrics)
    if kept := [path.relative_to(run.path) for path in (*results, *damaged, *adapters)]:
        aside = first_free(lambda number: run.earlier / str(number))
        for path in kept:
            (aside / path).parent.mkdir(parents=True, exist_ok=True)
            (run.path / path).rename(aside / path)
        progress.note(f"Moved the earlier {some_of(map(str, kept))} to {aside}.")
    for path in samples:
        _delete(path)
    for path in (run.answers("after"), *(() if step else [run.answers("before")])):
        _delete(path)
    drop_reports(run)
    if not step and not is_restart:
        # A command that starts at step 1 begins its logs anew, and its run in each tracker.
        for path in run.logs.glob("rank-*.log"):
            _delete(path)
        for name in TRACKERS:
            with suppress(OSError):
                run.bookmark(name).unlink()
    return line


def drop_reports(run: RunFolder) -> None:
    """Deletes what the ranks of the last launch told the launcher."""
    for path in (*run.logs.glob("rank-*.json"), run.events):
        _delete(path)


def _cut_metrics(path: Path, step: int) -> dict[str, Any] | None:
    if not path.exists():
        return None
    last = None
    with path.open("rb") as file, atomic_write(path) as draft, draft.open("wb") as kept:
        for text in file:
            with suppress(ValueError, KeyError, TypeError):  # A kill or a full disk may have torn a line.
                line = json.loads(text)
                if line["step"] <= step:
                    kept.write(text.rstrip() + b"\n")
                    last = line
    return last if last and last["step"] == step else None


def _samples_from(run: RunFolder, step: int) -> Iterator[tuple[Path, int]]:
    for path in run.samples.glob("step-*"):
        name = re.fullmatch(r"step-([0-9]+)(\.jsonl)?", path.name)
        if name and int(name[1]) >= step:
            yield path, int(name[1])


def _delete(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
