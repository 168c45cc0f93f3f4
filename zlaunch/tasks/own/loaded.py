"""A stored model that the user's code has asked for, and what that code may do to it before training."""

from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import AutoConfig

from zlaunch.errors import UsageError
from zlaunch.progress import Progress
from zlaunch.spec.schema import ModelSpec
from zlaunch.tasks.remote_code import explained
from zlaunch.weights.component import is_placeholder
from zlaunch.weights.diffusers_model import DiffusersModel
from zlaunch.weights.download import SETTINGS, fetch_settings, fetch_weights
from zlaunch.weights.pretrained import Pretrained
from zlaunch.weights.stored import Stored


def as_config_arguments(settings: dict[str, Any]) -> dict[str, Any]:
    """JSON turns the keys of `id2label` into text, and transformers turns them back only in a config file."""
    if not (labels := settings.get("id2label")):
        return settings
    return settings | {"id2label": {int(number): label for number, label in labels.items()}}


@dataclass(frozen=True)
class Origin:
    """Checkpoints keep it, so that an export needs none of the user's code."""

    library: str
    model_class: str
    path: str
    subfolder: str
    revision: str | None
    settings: dict[str, Any]  # that replace those of config.json

    def open(self, dtype: torch.dtype, trust_remote_code: bool, progress: Progress) -> Stored:
        model = ModelSpec(path=self.path, revision=self.revision, trust_remote_code=trust_remote_code)
        kind = DiffusersModel if self.library == "diffusers" else Pretrained
        root = fetch_settings(model, tuple(str(Path(self.subfolder, name)) for name in (*SETTINGS, "*.index.json")))
        if not ((folder := root / self.subfolder) / "config.json").exists():
            raise UsageError(f"{folder} has no config.json. Give one model's folder, or its `subfolder`.")
        fetch_weights(model, root, progress, {self.subfolder or ".": kind.FILES})
        model_class = getattr(
            import_module("diffusers" if kind is DiffusersModel else "transformers"), self.model_class
        )
        if kind is DiffusersModel:
            if self.settings:
                raise UsageError(f"a model of diffusers takes no {min(self.settings)}. Change its config.json.")
            return DiffusersModel(folder, model_class, dtype)
        trust, settings = {"trust_remote_code": trust_remote_code}, as_config_arguments(self.settings)
        with explained(model, "model"):
            config, unused = AutoConfig.from_pretrained(folder, return_unused_kwargs=True, **trust, **settings)
            if strays := unused.keys() & self.settings.keys():
                raise UsageError(f"the config of {folder} has no {min(strays)}. Remove it from `load`.")
            options: dict[str, Any] = trust if self.model_class.startswith("Auto") else {}
            return Pretrained(folder, model_class, config, dtype, **options)


class Loaded:
    def __init__(self, origin: Origin, stored: Stored) -> None:
        self.origin, self.stored = origin, stored
        self.name = f"the {type(stored.module).__name__} of {Path(origin.path, origin.subfolder)}"
        self._parameters = dict(stored.module.named_parameters())
        self._config = self._current_config()

    def check_values_are_untouched(self) -> None:
        for name, parameter in self._parameters.items():
            if name not in self.stored.fresh and parameter.is_floating_point() and not is_placeholder(parameter):
                raise UsageError(
                    f"{name} was set in {self.name}, and its stored value would replace that. "
                    "Change the model beforehand, save it, and load that."
                )

    def check_can_be_saved(self) -> None:
        module: nn.Module = self.stored.module
        now = dict(module.named_parameters(remove_duplicate=False))
        names = {name.replace(".base_layer", "").replace(".original_module", "") for name in now}
        gone = [name for name in self._parameters if name not in names]
        strays = [name for name, own in now.items() if not own.requires_grad and not self.stored.is_own(own)]
        if changed := gone + strays:
            raise UsageError(
                f"{changed[0]} of {self.name} is no longer as its files have it, so the result would be another model. "
                "Change the model beforehand, save it, and load that."
            )
        for name in self.stored.fresh:
            if not any(own.requires_grad for own in module.get_submodule(name.rpartition(".")[0]).parameters()):
                raise UsageError(f"{self.name} has no stored {name}, so that must train. Add it to modules_to_save.")

    def config_changes(self) -> dict[str, Any]:
        """What a whole result's config.json must say otherwise than the source's. `use_cache` is for training."""
        now = self._current_config()
        asked = {*self.origin.settings, *(("id2label", "label2id") if "num_labels" in self.origin.settings else ())}
        changes = {key: value for key, value in now.items() if key in asked or value != self._config.get(key)}
        changes.pop("use_cache", None)
        return changes | ({"architectures": [type(self.stored.module).__name__]} if self.stored.fresh else {})

    def _current_config(self) -> dict[str, Any]:
        return self.stored.module.config.to_dict() if isinstance(self.stored, Pretrained) else {}
