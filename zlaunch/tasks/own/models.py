"""From the modules that the user's code names to components of one engine."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from torch import nn
from transformers import AutoConfig

from zlaunch.cache import digest_of
from zlaunch.errors import UsageError, about, some_of
from zlaunch.progress import Progress
from zlaunch.spec import Spec
from zlaunch.spec.paths import expand_home
from zlaunch.spec.schema import ModelSpec, Precision
from zlaunch.tasks.reader import explained
from zlaunch.weights.component import Component, is_placeholder
from zlaunch.weights.diffusers_model import DiffusersModel
from zlaunch.weights.download import SETTINGS, fetch_settings, fetch_weights
from zlaunch.weights.identity import identity_of
from zlaunch.weights.lora import adapted_component, add_lora, lora_layers
from zlaunch.weights.pipeline_lora import add_loras
from zlaunch.weights.pretrained import Pretrained
from zlaunch.weights.stored import Stored
from zlaunch.weights.tensors import PRECISIONS, checksum


@dataclass(frozen=True)
class Origin:
    """Where a stored model comes from. Checkpoints keep it, so that an export needs none of the user's code."""

    library: str
    model_class: str
    path: str
    subfolder: str
    revision: str | None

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
            return DiffusersModel(folder, model_class, dtype)
        trust = {"trust_remote_code": trust_remote_code}
        with explained(model, "model"):
            config = AutoConfig.from_pretrained(folder, **trust)
            options: dict[str, Any] = trust if self.model_class.startswith("Auto") else {}
            return Pretrained(folder, model_class, config, dtype, **options)


class OwnModels:
    def __init__(self, spec: Spec, progress: Progress) -> None:
        self._spec, self._progress = spec, progress
        self.loaded: dict[nn.Module, tuple[Origin, Stored]] = {}
        self.readers: dict[torch.Tensor, Callable[[], torch.Tensor]] = {}  # of what is still on disk
        self.modules: dict[str, nn.Module] = {}
        torch.manual_seed(spec.train.seed)

    def load(self, model_class: type, path: str | Path, subfolder: str = "", precision: Precision | None = None) -> Any:
        library, spec = model_class.__module__.partition(".")[0], self._spec
        if library not in ("transformers", "diffusers"):
            raise UsageError(
                f"`load` takes the classes of transformers and diffusers. Build a {model_class.__name__} yourself."
            )
        if not (place := expand_home(str(path))):
            raise UsageError("`load` was given no path. Add one to the spec.", "model")
        revision = spec.model.revision if place == spec.model.path else None
        place = str(Path(place).resolve()) if Path(place).exists() else place
        origin = Origin(library, model_class.__name__, place, subfolder, revision)
        stored = origin.open(
            PRECISIONS[precision or spec.train.precision], spec.model.trust_remote_code, self._progress
        )
        self.loaded[stored.module] = origin, stored
        torch.manual_seed(spec.train.seed)  # so that new layers start alike whatever was loaded before them
        return stored.module

    def components(self, named: Mapping[str, nn.Module]) -> dict[str, Component]:
        """With the spec's LoRA on each loaded model that trains. A tensor may belong to several."""
        self.modules = {name: _unwrapped(name, module) for name, module in named.items()}
        self._check_all_are_named()
        with about("lora"):
            self._add_loras()
        for module, (_, stored) in self.loaded.items():
            own = adapted_component(stored, module) if isinstance(stored, Pretrained) else stored.component()
            self.readers |= {tensor: partial(own.read, name) for tensor, name in own.origins.items()}
        for name, module in self.modules.items():
            for key, parameter in module.named_parameters():
                if parameter.is_meta or (is_placeholder(parameter) and parameter not in self.readers):
                    raise UsageError(f"{name}.{key} has no values: a loaded model can't be copied. Load it twice.")
            if _trains(module) and any(
                isinstance(inner, nn.modules.batchnorm._BatchNorm) for inner in module.modules()
            ):
                self._progress.note(f"BatchNorm's statistics in {name} are rank 0's, and start afresh on resuming.")
        self._check_rates()
        origins, readers = {tensor: str(at) for at, tensor in enumerate(self.readers)}, list(self.readers.values())
        return {
            name: Component(module, origins, lambda at: readers[int(at)]()) for name, module in self.modules.items()
        }

    def identity(self) -> str:
        """Of all that stays frozen or is loaded. Checkpoints store it, so it must never change."""
        parameters = (parameter for module in self.modules.values() for parameter in module.parameters())
        built = [
            checksum(own.detach().cpu()) for own in parameters if not own.requires_grad and own not in self.readers
        ]
        return digest_of([[identity_of(stored.files) for _, stored in self.loaded.values()], built])

    def checkpointable(self) -> list[nn.Module]:
        able = ("supports_gradient_checkpointing", "_supports_gradient_checkpointing")
        return [module for module in self.loaded if _trains(module) and any(getattr(module, n, False) for n in able)]

    def enable_checkpointing(self) -> None:
        module: Any
        for module in self.checkpointable():
            is_of_transformers = hasattr(module, "activation_checkpointing_enable")
            (module.activation_checkpointing_enable if is_of_transformers else module.enable_gradient_checkpointing)()

    def _check_all_are_named(self) -> None:
        named = {inner for module in self.modules.values() for inner in module.modules()}
        for module, (origin, _) in self.loaded.items():
            if module not in named:
                raise UsageError(
                    f"the {type(module).__name__} of {Path(origin.path, origin.subfolder)} was loaded and left out, "
                    "so it would have no weights. Name it together with the other models."
                )

    def _add_loras(self) -> None:
        if not (lora := self._spec.lora):
            return
        bare = {name: m for name, m in self.modules.items() if m in self.loaded and _trains(m) and not lora_layers(m)}
        if not bare:
            raise UsageError("no model can take it: each is frozen, has a LoRA, or is not from `load`. Remove it.")
        for name, module in bare.items():
            torch.manual_seed(self._spec.train.seed)
            if isinstance(stored := self.loaded[module][1], Pretrained):
                add_lora(stored, lora, "CAUSAL_LM" if stored.model_class.__name__.endswith("CausalLM") else None, [])
            elif lora.also_train:
                raise UsageError(f"{name} is of diffusers, whose LoRA files hold no whole modules.", "lora.also_train")
            else:
                add_loras({name: module}, lora, self._spec.train.seed)

    def _check_rates(self) -> None:
        if not (training := [name for name, module in self.modules.items() if _trains(module)]):
            raise UsageError("no model has a parameter that requires grad, so nothing would train.")
        if isinstance(rates := self._spec.train.learning_rate, dict) and rates.keys() != set(training):
            raise UsageError(f"give one rate, or one for each of {some_of(training)}.", "train.learning_rate")


def _trains(module: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())


def _unwrapped(name: str, module: Any) -> nn.Module:
    """peft puts its layers into the model itself, so the user's wrapper goes on working."""
    if not name.isidentifier() or hasattr(nn.ModuleDict(), name):
        raise UsageError(f"a model can't be named {name!r}. Choose a word such as student or text_encoder.")
    if not isinstance(module, nn.Module):
        raise UsageError(f"{name} is a {type(module).__name__}, and no torch module. Give a pipeline's parts singly.")
    return module.get_base_model() if isinstance(module, PeftModel) else module
