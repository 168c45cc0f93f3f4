"""The run that `output` already holds, and whether a spec may continue it."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from zlaunch.errors import UsageError
from zlaunch.progress import Progress
from zlaunch.run_folder import RunFolder
from zlaunch.spec import Spec, SpecFile
from zlaunch.spec.flat import flat
from zlaunch.spec.stored import with_stored_values
from zlaunch.training.summary import stored_summary
from zlaunch.weights.checkpoint import Checkpoint, Damaged, RunRecord

# These leave the trained weights alone, up to rounding. Any key that is not listed counts, a new one too.
FREE = (
    "output", "launch", "zero", "checkpoint", "eval", "export", "data.cache", "model.attention",
    "model.trust_remote_code", "train.micro_batch_size", "train.gradient_checkpointing", "train.packing",
    "train.liger", "train.steps", "train.epochs", "report_to",
)  # fmt: skip
# These count only through the content that they lead to: the entry of the identity that they stand under.
PLACES = {
    "model": ("model.path", "model.revision", "model.config"),
    "data": (
        "data.path", "data.split", "data.subset", "data.columns", "data.eval", "data.prior.path", "model.chat_template",
        "model.template_options", "data.overflow", "data.train_on", "data.system", "data.template", "data.reasoning",
        "eval.inference_steps", "eval.guidance",  # class pictures are drawn with these
    ),
    "lora.init": ("lora.init",),
}  # fmt: skip
RESTART = "add --restart to move that run aside and start again"


@dataclass(frozen=True)
class Earlier:
    run: RunFolder
    record: RunRecord
    step: int  # of its newest whole checkpoint; 0 if it has none

    @classmethod
    def find(cls, run: RunFolder, progress: Progress, verify: bool = True) -> "Earlier | None":
        """Without `verify`, a checkpoint is taken on its manifest's word, and its tensors are not read."""
        for step in reversed(run.saved_steps()):
            progress.stage(f"Checking {run.checkpoint(step)}")
            try:
                checkpoint = Checkpoint(run.checkpoint(step))
                if verify:
                    checkpoint.check()
                if checkpoint.step != step:
                    raise Damaged(f"it holds step {checkpoint.step}")
                return cls(run, checkpoint.run, step)
            except Damaged as error:
                progress.note(f"Skipping {run.checkpoint(step)}, which is damaged: {error}.")
        had_work = run.holds_work or stored_summary(run).get("status") == "finished"
        if had_work and (record := _last_record(run)):
            return cls(run, record, 0)
        if run.model.exists():
            raise UsageError(f"{run.path} holds a result, and no checkpoint. Choose another, or {RESTART}.", "output")
        return None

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

    def check_is_same_job(self, wanted: RunRecord) -> None:
        if changes := list(_changes(self.record, wanted)):
            listed = "".join(f"\n  {change}" for change in changes)
            raise UsageError(
                f"{self.run.path} holds a run that this spec can't continue, since the result would change:{listed}\n"
                f"Undo that, choose another `output`, or {RESTART}."
            )

    def is_finished(self, wanted: RunRecord) -> bool:
        """Whether the folder has every result that `wanted` would end with."""
        summary, last = stored_summary(self.run), _last_record(self.run)
        results = [self._place_of(Path(result["path"])) for result in summary.get("results", ())]
        return (
            summary.get("status") == "finished"
            and all(result.exists() for result in results)
            and last is not None
            and (last.steps, last.spec["export"]) == (wanted.steps, wanted.spec["export"])
        )

    def _place_of(self, result: Path) -> Path:
        """The run may have moved since it wrote that path."""
        is_one_of_several = self.record.parsed_spec.is_own_code and len(self.record.export["models"]) > 1
        return (self.run.model if is_one_of_several else self.run.path) / result.name

    def check_can_go_on(self) -> None:
        if not self.step and self.run.model.exists():
            raise UsageError(
                f"{self.run.path} holds a result, and no whole checkpoint to go on from. Set lora.init or model.path "
                f"to {self.run.model} with another output, or {RESTART}.",
                "output",
            )


def _last_record(run: RunFolder) -> RunRecord | None:
    try:
        return RunRecord.model_validate_json(run.record.read_bytes())
    except (OSError, ValueError):
        return None


def _changes(earlier: RunRecord, wanted: RunRecord) -> Iterator[str]:
    old, new = (_settings(record.parsed_spec) for record in (earlier, wanted))

    def described(key: str) -> str:
        was, now = (json.dumps(values[key], ensure_ascii=False) if key in values else "unset" for values in (old, new))
        return f"`{key}` was {was[:200]}, and is now {now[:200]}"

    differing = [key for key in old | new if old.get(key) != new.get(key)]
    exempt = FREE + sum(PLACES.values(), ())
    settings = [key for key in differing if not _is_under(key, exempt)]
    yield from map(described, settings)
    for name, keys in PLACES.items():
        if earlier.identity.get(name) != wanted.identity.get(name):
            moved = [key for key in differing if _is_under(key, keys)]
            yield from (f"{described(key)}, with other content" for key in moved)
            if not moved and not settings:  # a setting such as data.max_length changes the rows too
                yield f"`{keys[0]}`: the content of {json.dumps(new.get(keys[0]), ensure_ascii=False)} has changed"
    if wanted.steps < earlier.steps and not settings:
        key = "train.steps" if "train.steps" in new else "train.epochs"
        yield f"`{key}` makes {wanted.steps:,} steps, and the run has {earlier.steps:,}: it can only grow"


def _settings(spec: Spec) -> dict[str, Any]:
    """The order of a LoRA's lists means nothing."""
    return {
        key: sorted(value) if key.rpartition(".")[0] == "lora" and isinstance(value, list) else value
        for key, value in flat(spec.model_dump(exclude_none=True))
    }


def _is_under(key: str, keys: tuple[str, ...]) -> bool:
    return any(f"{key}.".startswith(f"{other}.") for other in keys)
