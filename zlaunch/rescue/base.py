"""Finds the model that training began from."""

from pathlib import Path

from zlaunch.errors import UsageError
from zlaunch.progress import Progress
from zlaunch.rescue.finding import Options, Tensors
from zlaunch.spec import paths
from zlaunch.spec.schema import ModelSpec
from zlaunch.weights.download import fetch_settings, fetch_weights


def base_of(tensors: Tensors, options: Options) -> ModelSpec | None:
    """A relative path in a config began where the training did, which is most often a folder above the checkpoint."""
    settings = {} if options.base else tensors.settings or {}
    if not isinstance(name := options.base or settings.get("base_model_name_or_path"), str) or not name:
        return None
    starts = [] if options.base else [tensors.homes[0].resolve(), *tensors.homes[0].resolve().parents]
    places = [str(start / name) for start in (Path(), *starts)]
    path = next((place for place in places if paths.exists(f"{place}/config.json")), name)
    revision = settings.get("revision") if paths.is_hub_id(path) else None
    return ModelSpec(path=path, revision=revision, trust_remote_code=options.trust_remote_code)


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
