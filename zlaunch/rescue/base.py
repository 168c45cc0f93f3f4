"""Finds the base model that training began from. That of a zlaunch run is found by its content, even if it moved."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from zlaunch.errors import UsageError, ZlaunchError, some_of
from zlaunch.models.download import fetch_side_files, fetch_weights
from zlaunch.models.stored import identity_of, model_files
from zlaunch.progress import Progress
from zlaunch.rescue import ExportOptions
from zlaunch.rescue.contents import FoundTensors
from zlaunch.run.folder import RunFolder
from zlaunch.spec import Spec, paths
from zlaunch.spec.schema import DENOISERS, ModelSpec
from zlaunch.tensors.checkpoint import RunRecord
from zlaunch.tensors.reader import DIFFUSERS_FILES, MODEL_FILES


@dataclass(frozen=True)
class KnownBase:
    """A local base model that a run has recorded, with the digest of its content."""

    folder: Path  # where it was in training
    identity: str
    identify: Callable[[Path], str]
    name: str | None = None  # as the spec gives it
    subfolder: str = ""  # where the model lies within it
    is_assembled: bool = False  # whether `folder` is only in the cache
    parts: tuple[str, ...] = ()  # those of `model.parts`

    def is_at(self, place: Path) -> bool:
        try:
            return self.identify(place / self.subfolder) == self.identity
        except (OSError, ValueError, KeyError, ZlaunchError):
            return False

    def find(self, near: Path) -> Path:
        """Where the model is now. `near` is the checkpoint or result, which may have moved together with it."""
        known = [self.folder, Path(self.name)] if self.name else [self.folder]
        places = [place for place in dict.fromkeys(_likely_places(known, near.resolve())) if paths.exists(str(place))]
        if found := next(filter(self.is_at, places), None):
            return found
        original = known[-1] if self.is_assembled else self.folder
        if original in places:
            parts = f" Or its model.parts have changed or gone: put back {some_of(self.parts)}." if self.parts else ""
            raise UsageError(
                f"{original} is not the model that this checkpoint was trained on: its files have changed. "
                f"Give that model with --base.{parts}"
            )
        raise UsageError(
            f"This needs the base model, and there is no {original}. Give its folder or hub id with --base."
        )


def bases_of_run(record: RunRecord) -> dict[str, KnownBase]:
    """A run's local bases, by the name of a custom task's model or as `model`. A hub model has its commit instead."""
    spec = record.parsed_spec
    if spec.is_custom:
        loaded = {name: notes for name, notes in record.export["models"].items() if "origin" in notes}
        return {name: _loaded_base(one) for name, one in loaded.items() if Path(one["origin"]["path"]).is_absolute()}
    if record.hub_commit:
        return {}
    identify = partial(_pipeline_identity, record) if spec.is_pipeline else _model_identity
    model = spec.model
    base = KnownBase(Path(record.export["model"]), record.identity["model"], identify, model.path)
    return {"model": replace(base, is_assembled=_is_assembled(model), parts=tuple(model.parts.values()))}


def base_of_result(folder: Path) -> KnownBase | None:
    """The local base of an adapter or LoRA in a run folder."""
    folder = folder.resolve()
    for _, record in runs_with_result(folder):
        bases = bases_of_run(record)
        if not record.parsed_spec.is_custom:
            return bases.get("model") if record.parsed_spec.lora else None
        models = record.export["models"]
        model = folder.name if len(models) > 1 else next(iter(models))
        return bases.get(model) if models.get(model, {}).get("lora") else None
    return None


def runs_with_result(folder: Path) -> Iterator[tuple[RunFolder, RunRecord]]:
    """Yields the run whose result is this resolved folder, or has it as a part, if there is such a run."""
    for run in map(RunFolder, folder.parents[:2]):
        if run.model in (folder, folder.parent) and (record := usable_record_of(run)):
            yield run, record


def record_of(run: RunFolder) -> RunRecord | None:
    """The run's config/run.json, or None if that is missing, garbled or another program's."""
    try:
        return RunRecord.model_validate(run.stored_record())
    except ValidationError:
        return None


def usable_record_of(run: RunFolder) -> RunRecord | None:
    """The run's record if it can be read and its spec parses. A result is of use without one."""
    try:
        record = record_of(run)
        return record if record and record.parsed_spec else None
    except (ValueError, ZlaunchError):
        return None


def _loaded_base(notes: dict[str, Any]) -> KnownBase:
    origin = notes["origin"]
    identify = partial(_model_identity, names=DIFFUSERS_FILES if origin["library"] == "diffusers" else MODEL_FILES)
    return KnownBase(Path(origin["path"]), notes["identity"], identify, subfolder=origin["subfolder"])


def _model_identity(folder: Path, names: tuple[str, ...] = MODEL_FILES) -> str:
    return identity_of(model_files(folder, names))


def _pipeline_identity(record: RunRecord, place: Path) -> str:
    return _identity_of_pipeline(record.parsed_spec.but(model=_model_at(record, place)))


def _identity_of_pipeline(spec: Spec) -> str:
    # These import diffusers, which most rescues have no use for.
    from zlaunch.models.bases import fetch_parts, fetch_pipeline
    from zlaunch.models.pipeline import PipelineFolder
    from zlaunch.tasks.diffusion.families import family_of
    from zlaunch.tasks.diffusion.models import pipeline_identity

    family = family_of(PipelineFolder(fetch_pipeline(spec.model, Progress())), spec)
    base = family.base
    fetch_parts(spec.model, base, Progress(), family.parts)
    names = base.weight_names()
    return pipeline_identity(family, (model_files(base.folder / part, names[part]) for part in family.parts))


def _model_at(record: RunRecord, place: Path) -> ModelSpec:
    """The run's `model`, if its base is now at `place`."""
    model = record.parsed_spec.model
    if _is_assembled(model) and place == Path(record.export["model"]):  # It has all the parts.
        return model.but(path=str(place), config=None, variant=None, parts={})
    model = _with_parts_found(record, place)
    return model.but(path=str(place), config=model.config if place.is_file() else None)


def _is_assembled(model: ModelSpec) -> bool:
    """Whether the folder that was trained on is only in the cache."""
    return bool(model.parts or model.variant or model.config) or model.path.lower().endswith(paths.CHECKPOINT_SUFFIXES)


def _with_parts_found(record: RunRecord, near: Path) -> ModelSpec:
    """The run's `model`, with its parts and its config where they were in training, or where they may have moved."""
    model = record.parsed_spec.model
    if not (model.parts or model.config):
        return model
    from zlaunch.models.bases import Assembly

    assembly = Assembly.of(Path(record.export["model"]))

    def found(given: str) -> str:
        known = [Path(record.directory or "", given), Path(given)]
        return next(filter(paths.exists, map(str, _likely_places(known, near.resolve()))), given)

    on_the_hub = {name: one.pinned for name, one in assembly.places.items() if one.repository} if assembly else {}
    parts = {name: on_the_hub.get(name) or found(given) for name, given in model.parts.items()}
    if model.config and not (assembly and assembly.settings.repository):
        model = model.but(config=found(model.config))
    return model.but(parts=parts)


def _likely_places(known: list[Path], near: Path) -> Iterator[Path]:
    yield from known
    endings = [Path(*path.parts[start:]) for path in known for start in range(len(path.parts))]
    yield from (parent / ending for parent in near.parents for ending in endings)


def base_of_run(record: RunRecord, near: Path, options: ExportOptions) -> ModelSpec:
    """The base of the run whose checkpoint or result is `near`. Remote code runs only if this command asks for it.

    --base stands for `model.path` alone, so the run's `model.parts` still replace those of that pipeline.
    """
    if options.base:
        model = _with_base(record, near, paths.expand_home(options.base))
    elif commit := record.hub_commit:
        model = _with_parts_found(record, near).but(revision=commit)
        if model.parts and _identity_of_pipeline(record.parsed_spec.but(model=model)) != record.identity["model"]:
            raise UsageError(f"The run's model.parts have changed since it trained: {some_of(model.parts.values())}.")
    else:
        model = _model_at(record, bases_of_run(record)["model"].find(near))
    return model.but(trust_remote_code=options.trust_remote_code)


def _with_base(record: RunRecord, near: Path, path: str) -> ModelSpec:
    model = _with_parts_found(record, near)
    if paths.exists(path) and Path(path).is_file() and not model.path.lower().endswith(paths.CHECKPOINT_SUFFIXES):
        # A single file is given for its denoiser, and needs the configs of the run's pipeline.
        parts = {name: place for name, place in model.parts.items() if name not in DENOISERS}
        is_there = paths.exists(model.path) or record.hub_commit
        model = model.but(config=model.config or (model.path if is_there else None), parts=parts)
    if paths.exists(path) and not any(Path(path).glob(f"*/*.{model.variant}[.-]*")):
        model = model.but(variant=None)
    return model.but(path=path, revision=None)


def base_of(tensors: FoundTensors, options: ExportOptions) -> ModelSpec | None:
    """The base of these tensors, by --base, their run or their adapter config.

    It raises if zlaunch saved them, and their local base is gone or has changed.
    """
    if tensors.kind == "LoRA" and (kept := kept_lora(tensors.origin)):
        return base_of_run(kept[0], tensors.origin, options)
    for _, record in runs_with_result(tensors.folders[0].resolve()):
        if record.parsed_spec.lora and _is_assembled(record.parsed_spec.model):
            return base_of_run(record, tensors.folders[0], options)
    if not options.base and (known := known_base(tensors)):
        # An adapter goes on one model, and a LoRA on the pipeline around it.
        folder = known.find(tensors.folders[0]) / (known.subfolder if tensors.kind == "adapter" else "")
        return ModelSpec(path=str(folder), trust_remote_code=options.trust_remote_code)
    settings = {} if options.base else tensors.settings or {}
    name = options.base or settings.get("base_model_name_or_path")
    if not isinstance(name, str) or not name:
        return None
    # A relative path in a config began where the training did, which is most often a folder above the checkpoint.
    starts = [] if options.base else [tensors.folders[0].resolve(), *tensors.folders[0].resolve().parents]
    places = [str(start / name) for start in (Path(), *starts)]
    path = next((place for place in places if paths.exists(f"{place}/config.json")), name)
    revision = settings.get("revision") if paths.is_hub_id(path) else None
    return ModelSpec(path=path, revision=revision, trust_remote_code=options.trust_remote_code)


def kept_lora(file: Path) -> tuple[RunRecord, int | None] | None:
    """The record of the run that wrote this LoRA for ComfyUI or beside its samples, and the step in its name."""
    file = file.resolve()
    for run in map(RunFolder, file.parents[:3]):
        step = run.kept_loras().get(file)
        is_its_own = step or file == run.comfyui or file.is_relative_to(run.samples)
        if is_its_own and (record := usable_record_of(run)) and record.parsed_spec.is_pipeline:
            return record, step
    return None


def known_base(tensors: FoundTensors) -> KnownBase | None:
    """The base that their run recorded, unless their config names a hub model or was edited to name another folder."""
    name = (tensors.settings or {}).get("base_model_name_or_path")
    if tensors.kind == "model" or not isinstance(name, str | None) or (name and paths.is_hub_id(name)):
        return None
    known = base_of_result(tensors.folders[0])
    if known and name and Path(name).is_absolute() and Path(name) != known.folder / known.subfolder:
        return None
    return known


def require_base(base: ModelSpec | None, purpose: str) -> ModelSpec:
    if not base or not (paths.exists(base.path) or paths.is_hub_id(base.path)):
        cause = f"there is no {base.path}" if base else "nothing here names it"
        raise UsageError(f"{purpose} needs the base model, and {cause}. Give its folder or hub id with --base.")
    return base


def fetch_base(base: ModelSpec, progress: Progress) -> Path:
    """Downloads a transformers base model if need be, and returns its folder."""
    folder = fetch_side_files(base)
    if not (folder / "config.json").exists():
        raise UsageError(f"{base.path} has no config.json. Give --base one model, such as the `unet` of a pipeline.")
    fetch_weights(base, folder, progress)
    return folder
