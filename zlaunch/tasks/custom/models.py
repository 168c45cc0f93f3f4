"""Turns the modules that custom code names into the components of one engine, and checks what it did to them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from peft import PeftModel
from torch import nn
from transformers import AutoConfig, set_seed

from zlaunch.adapters.inject import adapted_component, add_diffusers_lora, add_peft_adapter
from zlaunch.adapters.methods import adapter_layers
from zlaunch.adapters.selection import Frozen
from zlaunch.cache import digest_of
from zlaunch.compat.huggingface import supports_gradient_checkpointing
from zlaunch.compat.pytorch import BatchNorm
from zlaunch.errors import UsageError, about, some_of
from zlaunch.models.component import Component, is_placeholder, trains
from zlaunch.models.download import MODEL_SIDE_FILES, fetch_side_files, fetch_weights
from zlaunch.models.pipeline import DiffusersModel
from zlaunch.models.pretrained import Pretrained, explain_load_errors
from zlaunch.models.stored import StoredModel
from zlaunch.progress import Progress
from zlaunch.spec import Spec
from zlaunch.spec.paths import expand_home
from zlaunch.spec.schema import ModelSpec, Precision
from zlaunch.tensors.reader import PRECISIONS, checksum

_BUILT_IN_CONTROLNET = (
    " For SD, SDXL or FLUX.1, `task: diffusion` with `data.control` starts a ControlNet from the denoiser, and trains "
    "it."
)


@dataclass(frozen=True)
class Origin:
    """The arguments of a call of `load`. Checkpoints store these fields, so an export needs no custom code."""

    library: str
    model_class: str
    path: str
    subfolder: str
    revision: str | None
    settings: dict[str, Any]  # that replace those of config.json

    def open(self, dtype: torch.dtype, trust_remote_code: bool, progress: Progress) -> StoredModel:
        model = ModelSpec(path=self.path, revision=self.revision, trust_remote_code=trust_remote_code)
        kind = DiffusersModel if self.library == "diffusers" else Pretrained
        patterns = tuple(str(Path(self.subfolder, name)) for name in (*MODEL_SIDE_FILES, "*.index.json"))
        root = fetch_side_files(model, patterns)
        folder = root / self.subfolder
        if not (folder / "config.json").exists():
            raise UsageError(f"{folder} has no config.json. Give one model's folder, or its `subfolder`.")
        fetch_weights(model, root, progress, {self.subfolder or ".": kind.FILES})
        model_class = getattr(diffusers if kind is DiffusersModel else transformers, self.model_class)
        if kind is DiffusersModel:
            if self.settings:
                raise UsageError(f"a diffusers model takes no {min(self.settings)}. Change its config.json.")
            return DiffusersModel(folder, model_class, dtype)
        trust = {"trust_remote_code": trust_remote_code}
        settings = as_config_arguments(self.settings)
        with explain_load_errors(model, "model"):
            config, unused = AutoConfig.from_pretrained(folder, return_unused_kwargs=True, **trust, **settings)
            if strays := unused.keys() & self.settings.keys():
                raise UsageError(f"the config of {folder} has no {min(strays)}. Remove it from `load`.")
            options: dict[str, Any] = trust if self.model_class.startswith("Auto") else {}
            return Pretrained(folder, model_class, config, dtype, **options)


class LoadedModel:
    """A stored model that custom code has asked for, with the checks on what that code may do to it."""

    def __init__(self, origin: Origin, stored: StoredModel) -> None:
        self.origin = origin
        self.stored = stored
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
        frozen = {name: weight for name, weight in now.items() if not weight.requires_grad}
        strays = [name for name, weight in frozen.items() if not self.stored.has_tensor(weight)]
        if changed := gone + strays:
            raise UsageError(
                f"{changed[0]} of {self.name} is no longer as its files have it, so the result would be another model. "
                "Change the model beforehand, save it, and load that."
            )
        for name in self.stored.fresh:
            if not trains(module.get_submodule(name.rpartition(".")[0])):
                raise UsageError(f"{self.name} has no stored {name}, so that must train. Add it to modules_to_save.")

    def config_changes(self) -> dict[str, Any]:
        """The keys in which a whole result's config.json must differ from the source's."""
        now = self._current_config()
        asked = {*self.origin.settings, *(("id2label", "label2id") if "num_labels" in self.origin.settings else ())}
        changes = {key: value for key, value in now.items() if key in asked or value != self._config.get(key)}
        changes.pop("use_cache", None)  # A change to it is only for training.
        return changes | ({"architectures": [type(self.stored.module).__name__]} if self.stored.fresh else {})

    def _current_config(self) -> dict[str, Any]:
        return self.stored.module.config.to_dict() if isinstance(self.stored, Pretrained) else {}


class CustomModels:
    """All the models of a custom task or a script, whether they were loaded or built by hand."""

    def __init__(self, spec: Spec, progress: Progress) -> None:
        self._spec = spec
        self._progress = progress
        self.dtype = PRECISIONS[spec.train.precision]
        self.loaded: dict[nn.Module, LoadedModel] = {}
        self.readers: dict[torch.Tensor, Callable[[], torch.Tensor]] = {}  # of what is still on disk
        self.modules: dict[str, nn.Module] = {}
        set_seed(spec.train.seed)

    def load(
        self, model_class: type, path: str | Path, subfolder: str, precision: Precision | None, settings: dict[str, Any]
    ) -> Any:
        spec = self._spec
        library = model_class.__module__.partition(".")[0]
        if library not in ("transformers", "diffusers"):
            raise UsageError(
                f"`load` takes classes of transformers and diffusers. Build a {model_class.__name__} yourself."
            )
        place = expand_home(str(path))
        if not place:
            raise UsageError("`load` was given no path. Add one to the spec.", "model")
        if strays := settings.keys() & {"dtype", "torch_dtype", "trust_remote_code", "revision"}:
            raise UsageError(f"`load` takes no {min(strays)}. See its `precision`, and the spec's `model` section.")
        revision = spec.model.revision if place == spec.model.path else None
        place = str(Path(place).resolve()) if Path(place).exists() else place
        origin = Origin(library, model_class.__name__, place, subfolder, revision, settings)
        torch.manual_seed(spec.train.seed)
        dtype = PRECISIONS[precision] if precision else self.dtype
        stored = origin.open(dtype, spec.model.trust_remote_code, self._progress)
        self.loaded[stored.module] = LoadedModel(origin, stored)
        torch.manual_seed(spec.train.seed)  # so that new layers start alike whatever was loaded before them
        return stored.module

    def components(self, named: Mapping[str, nn.Module]) -> dict[str, Component]:
        """The components, with the spec's LoRA on each loaded model that trains. A tensor may belong to several."""
        self.modules = {name: _unwrapped(name, module) for name, module in named.items()}
        self._check_loaded_ones()
        frozen = Frozen(self._spec.train.freeze, filter(trains, self.modules.values()))
        frozen.check()
        with about("lora"):
            self._add_loras(frozen)
        frozen.check()
        for module, loaded in self.loaded.items():
            stored = loaded.stored
            component = adapted_component(stored, module) if isinstance(stored, Pretrained) else stored.component()
            self.readers |= {tensor: partial(component.read, name) for tensor, name in component.origins.items()}
        self._check_all_have_values()
        self._check_rates()
        self._check_one_type_trains()
        origins = {tensor: str(at) for at, tensor in enumerate(self.readers)}
        readers = list(self.readers.values())
        return {
            name: Component(module, origins, lambda at: readers[int(at)](), in_eval_mode=self._in_eval_mode(name))
            for name, module in self.modules.items()
        }

    def identity(self) -> str:
        """A digest of all that stays frozen or is loaded. Checkpoints store it, so it must never change."""
        built = [checksum(weight.detach().cpu()) for weight in self._built_by_hand() if not weight.requires_grad]
        return digest_of([[loaded.stored.identity() for loaded in self.loaded.values()], built])

    def cast(self) -> None:
        """Casts what was built by hand to the training type. Call it after the exporter has the frozen values."""
        norms = [inner for model in self.modules.values() for inner in model.modules() if isinstance(inner, BatchNorm)]
        statistics = [buffer for norm in norms if norm.weight not in self.readers for buffer in norm.buffers()]
        for tensor in (*self._built_by_hand(), *statistics):
            if tensor.is_floating_point():
                tensor.data = tensor.data.to(self.dtype)

    def checkpointable(self) -> list[nn.Module]:
        return [module for module in self.loaded if trains(module) and supports_gradient_checkpointing(module)]

    def enable_checkpointing(self) -> None:
        module: Any
        for module in self.checkpointable():
            if hasattr(module, "activation_checkpointing_enable"):  # transformers
                module.activation_checkpointing_enable()
            else:
                module.enable_gradient_checkpointing()

    def _built_by_hand(self) -> list[nn.Parameter]:
        return [weight for weight in nn.ModuleDict(self.modules).parameters() if weight not in self.readers]

    def _in_eval_mode(self, name: str) -> list[nn.Module]:
        """The modules that the user left in eval mode, and each loaded BatchNorm, whose stored statistics are saved."""
        model = self.modules[name]
        stored = {inner for module in self.loaded for inner in module.modules() if isinstance(inner, BatchNorm)}
        kept = {inner for inner in model.modules() if not inner.training or inner in stored}
        if trains(model) and any(isinstance(inner, BatchNorm) and inner not in kept for inner in model.modules()):
            self._progress.note(f"BatchNorm's statistics in {name} are kept by each rank, and rank 0's are saved.")
        return list(kept)

    def _check_loaded_ones(self) -> None:
        named = {inner for module in self.modules.values() for inner in module.modules()}
        for module, loaded in self.loaded.items():
            if module not in named:
                raise UsageError(
                    f"{loaded.name} was loaded and left out, so it would have no weights. "
                    "Name it together with the other models."
                )
            loaded.check_values_are_untouched()

    def _check_all_have_values(self) -> None:
        for name, parameter in nn.ModuleDict(self.modules).named_parameters():
            if parameter.is_meta or (is_placeholder(parameter) and parameter not in self.readers):
                raise UsageError(
                    f"{name} has no values: it was made from a loaded model's weights, which are still on disk. "
                    "Make the new or resized model beforehand, save it, and open that with `load`. "
                    "For a plain copy, load the model twice. PiSSA can't be used, nor DoRA on a diffusers model."
                    + (_BUILT_IN_CONTROLNET if "ControlNet" in type(self.modules[name.split(".")[0]]).__name__ else "")
                )

    def _add_loras(self, frozen: Frozen) -> None:
        lora = self._spec.lora
        if not lora:
            return
        bare = {name: m for name, m in self.modules.items() if m in self.loaded and trains(m) and not adapter_layers(m)}
        if not bare:
            raise UsageError(
                "no model can take it. It goes on one from `load` that trains, has no LoRA yet, and is named itself, "
                "not within another module."
            )
        for name, module in bare.items():
            torch.manual_seed(self._spec.train.seed)
            stored = self.loaded[module].stored
            if isinstance(stored, Pretrained):
                idle = [n for n, m in module.named_modules() if not trains(m) and list(m.parameters(recurse=False))]
                whole = [*lora.also_train, *dict.fromkeys(fresh.rpartition(".")[0] for fresh in stored.fresh)]
                task_type = "CAUSAL_LM" if stored.model_class.__name__.endswith("CausalLM") else None
                add_peft_adapter(stored, lora.but(also_train=whole), task_type, idle + frozen.layers_of(module))
            elif lora.also_train:
                raise UsageError(
                    f"{name} is a diffusers model, whose LoRA files hold no whole modules.", "lora.also_train"
                )
            else:
                add_diffusers_lora({name: module}, lora, self._spec.train.seed)

    def _check_one_type_trains(self) -> None:
        for module in self.loaded if self._spec.zero.stage < 3 else ():
            types = {weight.dtype for weight in module.parameters() if weight.requires_grad and weight in self.readers}
            if types and self.dtype not in types:
                raise UsageError(
                    f"at this stage all that trains has train.precision, and a {type(module).__name__} is loaded in "
                    "another. Remove its `precision`, or use stage 3.",
                    "zero.stage",
                )

    def _check_rates(self) -> None:
        training = [name for name, module in self.modules.items() if trains(module)]
        if not training:
            raise UsageError("no model has a parameter that requires grad, so nothing would train.")
        rates = self._spec.train.learning_rate
        if isinstance(rates, dict) and rates.keys() != set(training):
            raise UsageError(f"give one rate, or one for each of {some_of(training)}.", "train.learning_rate")


def as_config_arguments(settings: dict[str, Any]) -> dict[str, Any]:
    """Makes the keys of `id2label` numbers again after JSON. transformers does that only for a config file."""
    labels = settings.get("id2label")
    if not labels:
        return settings
    return settings | {"id2label": {int(number): label for number, label in labels.items()}}


def _unwrapped(name: str, module: Any) -> nn.Module:
    """The model inside any PeftModel. peft puts its layers into that model, so the user's wrapper still works."""
    if not name.isidentifier() or hasattr(nn.ModuleDict(), name):
        raise UsageError(f"a model can't be named {name!r}. Choose a word such as student or text_encoder.")
    if not isinstance(module, nn.Module):
        raise UsageError(f"{name} is a {type(module).__name__}, and no torch module. Give a pipeline's parts singly.")
    if isinstance(module, PeftModel) and module.active_peft_config.is_prompt_learning:
        raise UsageError(f"{name} has a prompt-learning adapter, and of peft's methods only LoRA can train here.")
    return module.get_base_model() if isinstance(module, PeftModel) else module
