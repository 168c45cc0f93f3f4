"""Finds the model that training began from."""

from pathlib import Path

from zlaunch.errors import UsageError
from zlaunch.progress import Progress
from zlaunch.rescue.finding import Options, Tensors
from zlaunch.rescue.known_base import KnownBase, base_of_result
from zlaunch.spec import paths
from zlaunch.spec.schema import ModelSpec
from zlaunch.weights.download import fetch_settings, fetch_weights


def base_of(tensors: Tensors, options: Options) -> ModelSpec | None:
    """Raises if zlaunch saved these tensors, and their local base is gone or has changed."""
    if not options.base and (known := known_base(tensors)):
        # An adapter goes on one model, and a LoRA on the pipeline around it.
        folder = known.find(tensors.homes[0]) / (known.subfolder if tensors.kind == "adapter" else "")
        return ModelSpec(path=str(folder), trust_remote_code=options.trust_remote_code)
    settings = {} if options.base else tensors.settings or {}
    if not isinstance(name := options.base or settings.get("base_model_name_or_path"), str) or not name:
        return None
    # A relative path in a config began where the training did, which is most often a folder above the checkpoint.
    starts = [] if options.base else [tensors.homes[0].resolve(), *tensors.homes[0].resolve().parents]
    places = [str(start / name) for start in (Path(), *starts)]
    path = next((place for place in places if paths.exists(f"{place}/config.json")), name)
    revision = settings.get("revision") if paths.is_hub_id(path) else None
    return ModelSpec(path=path, revision=revision, trust_remote_code=options.trust_remote_code)


def known_base(tensors: Tensors) -> KnownBase | None:
    """A config that names a hub model, or was edited to name another folder, is taken at its word."""
    name = (tensors.settings or {}).get("base_model_name_or_path")
    if tensors.kind == "model" or not isinstance(name, str | None) or (name and paths.is_hub_id(name)):
        return None
    known = base_of_result(tensors.homes[0])
    if known and name and Path(name).is_absolute() and Path(name) != known.folder / known.subfolder:
        return None
    return known


def required(base: ModelSpec | None, purpose: str) -> ModelSpec:
    if not base or not (paths.exists(base.path) or paths.is_hub_id(base.path)):
        cause = f"there is no {base.path}" if base else "nothing here names it"
        raise UsageError(f"{purpose} needs the base model, and {cause}. Give its folder or hub id with --base.")
    return base


def fetched(base: ModelSpec, progress: Progress) -> Path:
    folder = fetch_settings(base)
    if not (folder / "config.json").exists():
        raise UsageError(f"{base.path} has no config.json. Give --base one model, such as the `unet` of a pipeline.")
    fetch_weights(base, folder, progress)
    return folder
