"""zlaunch's checkpoint on disk. docs/checkpoints.md has the format, and every later release must read it.

Each rank stores its slice of every flattened parameter that trains, by name. So any number of ranks can read it.
"""

import json
import math
import re
from collections.abc import Iterator, Mapping
from functools import cache
from operator import attrgetter
from pathlib import Path
from typing import Annotated, Any

import safetensors.torch
import torch
from pydantic import AfterValidator, BaseModel, NonNegativeInt, PositiveInt, ValidationError
from safetensors import safe_open

from zlaunch.cache import digest_of, file_digest
from zlaunch.errors import UsageError, ZlaunchError, unreadable
from zlaunch.files import fsync
from zlaunch.spec import Spec
from zlaunch.spec.load import stored_spec
from zlaunch.spec.paths import hub_commit
from zlaunch.tensors.reader import TensorInfo, TensorStream
from zlaunch.tensors.writer import write_tensors

FORMAT = "zlaunch-checkpoint"
FORMAT_VERSION = 1
MANIFEST = "manifest.json"
BUFFERS = "buffers"  # It is not among a manifest's kinds, since releases that know no buffers would call that garbled.

# With another value of these, the same weights have another validation loss.
_loss_settings = attrgetter(
    "model.overrides", "model.quantize", "model.quantize_experts", "model.quantize_encoders", "model.clip_skip",
    "data.resolution", "data.buckets", "data.trigger", "data.unmasked_weight", "train.beta", "train.reference",
    "train.loss", "train.margin", "train.label_smoothing", "train.sft_weight", "train.sft_prompts",
    "train.snr_gamma", "train.noise_offset", "train.timestep_sampling", "train.logit_std", "train.loss_weighting",
    "train.timestep_shift", "train.guidance", "train.first_frame", "data.frames", "data.fps", "options",
    "train.center_rewards", "train.desirable_weight", "train.undesirable_weight",
)  # fmt: skip
# A pipeline's digest of its data has neither the noise nor where captions are cut.
_pipeline_loss_settings = attrgetter("train.seed", "data.max_length")
_LOSS_CONTENTS = ("data", "model.training_adapter", "distill.teacher", "grpo.rewards")


def _distill_settings(spec: Spec) -> dict[str, Any] | None:
    """The teacher counts by its content, wherever it is."""
    return spec.distill.model_dump(exclude={"teacher", "revision", "trust_remote_code"}) if spec.distill else None


def _grpo_settings(spec: Spec) -> tuple[dict[str, Any], int] | None:
    """All that decides which completions the validation gets. The identity has their rewards."""
    of_training = {"loss", "beta", "scale_rewards", "mask_truncated", "reward_timeout"}
    return (spec.grpo.model_dump(exclude={*of_training, "rewards"}), spec.train.seed) if spec.grpo else None


class Damaged(ZlaunchError):
    """A checkpoint's files are missing, cut short or altered."""


def is_valid_kind(name: str) -> bool:
    """A kind is `weights`, `ema` or a key of the optimizer's state. It becomes part of a file's name."""
    return name != BUFFERS and bool(re.fullmatch(r"\w{1,64}", name, re.ASCII))


def _checked_kind(name: str) -> str:
    if not is_valid_kind(name):
        raise ValueError(f"{name!r} is no kind of tensor")
    return name


class AcceptedChange(BaseModel):
    """A change of the spec or data that --accept-changes has let into a run."""

    after_step: NonNegativeInt
    key: str
    change: str


class RunRecord(BaseModel):
    """What a run is, for resuming it and for exporting its checkpoints."""

    spec: dict[str, Any]  # resolved
    steps: PositiveInt
    identity: dict[str, str]  # digests of content, by the section or key that names it
    export: dict[str, Any]  # the task's notes, with the base's folder as `model`
    versions: dict[str, str]  # of the libraries
    changes: list[AcceptedChange] = []  # oldest first
    # `zlaunch train RUN_FOLDER` needs these two beside the spec.
    directory: str | None = None  # where relative paths start
    auto_keys: list[str] = []  # settled for the machine, not by the user

    @property
    def parsed_spec(self) -> Spec:
        return stored_spec(self.spec)

    @property
    def hub_commit(self) -> str | None:
        """The commit that was trained on, if the base model came from the hub."""
        place = self.spec.get("model", {}).get("path")  # A script's spec may name no model.
        return hub_commit(place, Path(self.export["model"])) if place else None

    def has_validation_of(self, other: "RunRecord") -> bool:
        """Whether the validation losses of the two can be compared: they are of the same rows, and by one formula."""
        ours, theirs = (record.parsed_spec for record in (self, other))
        # Older records, and a `data.eval` that is no local file, have no digest.
        digests = {record.identity.get("data.eval") for record in (self, other)}
        are_files = None not in digests and isinstance(ours.data.eval, str) and isinstance(theirs.data.eval, str)
        return (
            (are_files or ours.data.eval == theirs.data.eval)
            and len(digests - {None}) < 2
            and all(self.identity.get(key) == other.identity.get(key) for key in _LOSS_CONTENTS)
            and _distill_settings(ours) == _distill_settings(theirs)
            and _grpo_settings(ours) == _grpo_settings(theirs)
            and _loss_settings(ours) == _loss_settings(theirs)
            and (not ours.is_pipeline or _pipeline_loss_settings(ours) == _pipeline_loss_settings(theirs))
        )


class Best(BaseModel):
    """The evaluation with the lowest validation loss so far, not counting the one before step 1."""

    step: PositiveInt
    eval_loss: float
    is_extra: bool  # its checkpoint was not due, and is kept only while it is the best
    measures: dict[str, Any] = {}  # of the task on the validation rows, as `eval_NAME`


class Position(BaseModel):
    """Where the loop stands. The data's order and all randomness follow from the step."""

    step: NonNegativeInt = 0
    metrics: dict[str, Any] = {}  # of that step, before any evaluation
    eval_loss_before: float | None = None
    eval_measures_before: dict[str, Any] = {}
    best: Best | None = None
    misses: NonNegativeInt = 0  # the evaluations since the best one
    counted_step: NonNegativeInt = 0  # A checkpoint may be from before or after its step's evaluation was counted.

    def misses_with(self, eval_loss: float) -> int:
        """What `misses` is once this step's evaluation is counted."""
        if self.counted_step == self.step:
            return self.misses
        is_lowest = eval_loss < (self.best.eval_loss if self.best else math.inf)
        return 0 if is_lowest else self.misses + 1


class Counters(BaseModel):
    updates: NonNegativeInt  # the steps that were not skipped: the place in the schedule, and the optimizer's step
    idle: dict[str, NonNegativeInt] = {}  # the updates that have passed over each model, where models take turns
    overflows: NonNegativeInt  # in a row
    loss_scale: dict[str, int | float]
    optimizer: dict[str, float] = {}  # its state that is the same for all weights, such as Prodigy's `d`


class File(BaseModel):
    bytes: int
    xxh3_128: str


class Manifest(BaseModel):
    """A checkpoint's manifest.json, which is written last."""

    position: Position
    counters: Counters
    ranks: PositiveInt
    kinds: list[Annotated[str, AfterValidator(_checked_kind)]]
    shapes: dict[str, list[NonNegativeInt]]
    files: dict[str, File]
    run: RunRecord


def span(size: int, rank: int, ranks: int) -> range:
    """The elements of a flattened parameter that a rank holds. The last ranks may have few or none."""
    share = math.ceil(size / ranks)
    return range(min(size, rank * share), min(size, (rank + 1) * share))


def write_slices(
    folder: Path, rank: int, ranks: int, kind: str, shapes: Mapping[str, torch.Size], slices: TensorStream
) -> dict[str, Any]:
    """Writes a rank's `span` of each of the parameters that have these whole shapes."""
    path = folder / _file_name(kind, rank)
    sizes = {name: len(span(shape.numel(), rank, ranks)) for name, shape in shapes.items()}
    layout = {name: TensorInfo((size,), torch.float32) for name, size in sizes.items() if size}
    write_tensors(path, layout, ((name, values) for name, values in slices if sizes[name]), math.inf)
    return _synced(path)


def write_buffers(folder: Path, rank: int, buffers: dict[str, torch.Tensor]) -> dict[str, Any]:
    path = folder / _file_name(BUFFERS, rank)
    path.write_bytes(safetensors.torch.save(buffers))
    return _synced(path)


def _synced(path: Path) -> dict[str, Any]:
    """Flushes a file. Returns its entry of `Manifest.files` as plain values, which ranks can exchange."""
    fsync(path)
    return {path.name: {"bytes": path.stat().st_size, "xxh3_128": file_digest(path)}}


def write_manifest(folder: Path, manifest: Manifest) -> None:
    values = {"format": FORMAT, "format_version": FORMAT_VERSION} | manifest.model_dump()
    (folder / MANIFEST).write_text(json.dumps(values | {"checksum": digest_of(values)}) + "\n")
    fsync(folder / MANIFEST)


class Checkpoint:
    """A checkpoint to read. Opening it checks its manifest alone, and `check` reads the files."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.manifest = _read_manifest(folder)
        self.step = self.manifest.position.step
        self.run = self.manifest.run
        self.result_kind = "ema" if "ema" in self.manifest.kinds else "weights"
        self.has_buffers = _file_name(BUFFERS, 0) in self.manifest.files
        self._open = cache(lambda kind, rank: safe_open(folder / _file_name(kind, rank), "pt", backend="pread"))

    def check(self, *kinds: str, sizes_only: bool = False) -> None:
        """Raises `Damaged` unless the files of these kinds, or of all, and the buffers match the manifest."""
        checked = list(kinds or self.manifest.kinds)
        if self.has_buffers:
            checked.append(BUFFERS)
        for kind in checked:
            for name in (_file_name(kind, rank) for rank in range(self.manifest.ranks)):
                try:
                    _check_file(self.folder / name, self.manifest.files.get(name), sizes_only)
                except OSError as error:
                    raise unreadable(self.folder / name, error) from error

    def check_shapes(self, shapes: Mapping[str, torch.Size]) -> None:
        stored, live = ({(n, *shape) for n, shape in each.items()} for each in (self.manifest.shapes, shapes))
        if differing := stored ^ live:
            versions = ", ".join(f"{name} {version}" for name, version in self.run.versions.items())
            raise ZlaunchError(
                f"{self.folder} and the model differ in {min(differing)[0]}. It was made with {versions}."
            )

    def read(self, kind: str, name: str, wanted: range) -> torch.Tensor:
        """Reads some elements of a flattened parameter, whichever ranks stored them."""
        size = math.prod(self.manifest.shapes[name])
        ranks = self.manifest.ranks
        values = torch.empty(len(wanted))
        for rank in range(ranks):
            stored = span(size, rank, ranks)
            start, stop = max(stored.start, wanted.start), min(stored.stop, wanted.stop)
            if start < stop:
                piece = self._open(kind, rank).get_tensor(name)[start - stored.start : stop - stored.start]
                values[start - wanted.start : stop - wanted.start] = piece
        return values

    def buffers(self, rank: int) -> dict[str, torch.Tensor]:
        return self._open(BUFFERS, rank).get_tensors() if self.has_buffers else {}

    def result(self, kind: str | None = None) -> Iterator[tuple[str, torch.Tensor]]:
        """What the run would have saved, had it ended here. The buffers come first."""
        trained = {name.partition(".")[0] for name in self.manifest.shapes} | set(self.run.export.get("models", ()))
        yield from ((name, value) for name, value in self.buffers(0).items() if name.partition(".")[0] in trained)
        for name, shape in self.manifest.shapes.items():
            yield name, self.read(kind or self.result_kind, name, range(math.prod(shape))).view(shape)


def _file_name(kind: str, rank: int) -> str:
    return f"{kind}-{rank}.safetensors"


def _check_file(path: Path, listed: File | None, size_only: bool) -> None:
    if not listed or not path.is_file():
        raise Damaged(f"{path.name} is missing")
    if (size := path.stat().st_size) != listed.bytes:
        raise Damaged(f"{path.name} has {size:,} bytes, not {listed.bytes:,}")
    if not size_only and file_digest(path) != listed.xxh3_128:
        raise Damaged(f"{path.name} does not match its checksum")


def _read_manifest(folder: Path) -> Manifest:
    try:
        values = json.loads((folder / MANIFEST).read_bytes())
        if values["format_version"] > FORMAT_VERSION:
            raise UsageError(f"A newer zlaunch wrote {folder}. Upgrade zlaunch to read it.")
        if values.pop("checksum") != digest_of(values):
            raise Damaged(f"{MANIFEST} does not match its checksum")
        return Manifest.model_validate(values)
    except (FileNotFoundError, IsADirectoryError):
        raise Damaged(f"{MANIFEST} is missing") from None
    except OSError as error:
        raise unreadable(folder / MANIFEST, error) from error
    except (ValidationError, ValueError, KeyError, TypeError, RecursionError):
        raise Damaged(f"{MANIFEST} is cut short or garbled") from None
