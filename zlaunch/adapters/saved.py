"""Reads a saved peft adapter or diffusers LoRA onto an unloaded model: to merge it, or to train it further."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from peft import LoraConfig, get_peft_model, inject_adapter_in_model, set_peft_model_state_dict
from peft.tuners.lora import ParamWrapper
from peft.tuners.tuners_utils import check_target_module_exists
from safetensors.torch import save_file
from torch import nn

from zlaunch.adapters.dora import magnitudes_as_placeholders
from zlaunch.adapters.inject import adapted_component
from zlaunch.adapters.lora_files import LOADER_ERRORS, add_lora_file, lora_files_in
from zlaunch.adapters.methods import (
    ADAPTER,
    adapted_layers,
    adapter_layers,
    is_adapter_tensor,
    saved_method,
    saved_method_name,
)
from zlaunch.adapters.selection import ends_in, renamer
from zlaunch.adapters.token_rows import SavedRows
from zlaunch.cache import cache_folder, digest_of
from zlaunch.errors import UsageError, in_one_line, some_of
from zlaunch.files import atomic_write
from zlaunch.models.component import Component, trainable
from zlaunch.models.naming import TransformersNaming
from zlaunch.models.pretrained import Pretrained
from zlaunch.models.stored import StoredModel
from zlaunch.noise_levels import HIGH_NOISE, LOW_NOISE
from zlaunch.spec.schema import DENOISERS
from zlaunch.tensors.reader import WeightFiles, checksum, is_finite, streamed

if TYPE_CHECKING:
    from zlaunch.models.pipeline import PipelineFolder  # It imports diffusers.

ADAPTER_FILE = "adapter_model.safetensors"
ADAPTER_CONFIG = "adapter_config.json"
PEFT_PREFIX = "base_model.model."
_ROWS_KEY = ".token_adapter.trainable_tokens_delta"
_ROWS = "trainable_token_indices"  # `SavedAdapter.token_rows` reads it, so it is not passed on to peft.

# The keys that the config of every method has.
_SELECTING = (
    "target_modules", "target_parameters", "exclude_modules", "layers_to_transform", "layers_pattern",
    "modules_to_save",
)  # fmt: skip
_FOLLOWED = {"task_type", *_SELECTING}
_IGNORED = {"peft_type", "peft_version", "auto_mapping", "base_model_name_or_path", "revision", "inference_mode"}
_STARTS_THAT_SPARE_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")

Replacements = Mapping[str, Callable[[], torch.Tensor]]


class DoesNotFit(UsageError):
    """The adapter was made for another model, or for another class of this one."""


class SavedAdapter:
    def __init__(self, folder: Path) -> None:
        self.settings = json.loads((folder / ADAPTER_CONFIG).read_bytes())
        self._source = WeightFiles(folder, (ADAPTER_FILE,))
        self._saved_settings = self.settings
        self._saved_keys = {key: key for key in self._source.layout}  # by their names after `rename`
        self.layout = self._source.layout

    def identity(self) -> str:
        """A digest of what the adapter computes. Checkpoints store it, so it must never change."""
        scaling = [self._saved_settings.get(name) or None for name in ("lora_alpha", "alpha_pattern", "use_rslora")]
        return digest_of([scaling, sorted((key, checksum(value.float())) for key, value in streamed(self._source))])

    @property
    def variant(self) -> dict[str, Any]:
        """The keys of the spec's `lora` section that say what kind of adapter it is."""
        return {"method": saved_method_name(self.settings), "rslora": bool(self.settings.get("use_rslora"))}

    def names_layers_of(self, base: Pretrained) -> bool:
        """Whether any of its layers has a name that this class of the model knows."""
        modules = {name.rpartition(".")[0] for name in base.shapes}
        return any(layer in modules for layer in self._layers() if "." in layer)  # Every class has an lm_head.

    def rename(self, renaming: "Renaming") -> None:
        self.settings = renaming.settings(self.settings)
        self._saved_keys = {renaming.key(key): key for key in self._source.layout}
        self.layout = {key: self._source.layout[saved] for key, saved in self._saved_keys.items()}

    def token_rows(self, base: Pretrained) -> dict[str, SavedRows]:
        """The single rows that it has trained, by the name of the embedding or head."""
        indices: Any = self.settings.get(_ROWS) or {}
        found = {}
        for key in (key for key in self.layout if key.endswith(_ROWS_KEY)):
            layer = name_in_base(key.removesuffix(_ROWS_KEY))
            ids = indices
            if isinstance(indices, dict):
                ids = next((listed for name, listed in indices.items() if ends_in(layer, name)), [])
            rows, *width = base.shapes.get(f"{layer}.weight") or (0,)
            if self.layout[key].shape != (len(ids), *width) or not all(0 <= token < rows for token in ids):
                raise DoesNotFit(f"this model has no place for the adapter's rows of {layer}.")
            found[layer] = SavedRows(ids, partial(self._read, key))
        if indices and not found:
            raise DoesNotFit(f"the adapter has no values for the rows that its {_ROWS} names.")
        return found

    def vocabulary(self, base: Pretrained) -> int:
        """The rows of the embedding that it brings, which may be more than the base has. 0 if it brings none."""
        names = base.aliases_of(base.name_of(base.module.get_input_embeddings().weight))
        return next((info.shape[0] for key, info in self.layout.items() if name_in_base(key) in names), 0)

    def merged_into(self, base: Pretrained) -> "Merge":
        """Puts the adapter on an fp32 `base`, whose head is untied if it comes to differ from the embedding."""
        # peft would copy the modules that train whole. Here they pass from file to file.
        config = peft_config(self.settings | {"task_type": None, "modules_to_save": None, "ensure_weight_tying": False})
        if self.settings.get("ensure_weight_tying") and not config.target_parameters:
            config.target_modules = set(self._layers())  # peft then adapts the head too, and does not list it.
        replaced = self._with_token_rows(base, self._replacements(base))
        changed = [*(f"{layer}.weight" for layer in self._layers()), *_parted(replaced, base.aliases_of)]
        if any(map(base.is_tied, changed)):
            base.untie()
        _refuse_parted(base, replaced)
        replaced = {name: read for name, read in replaced.items() if base.aliases_of(name)[0] == name}
        adapted = _wrapped(base.module, config)
        layers = {name: layer for name, layer in adapter_layers(adapted).items() if not self._trains_whole(name)}
        named = adapted.named_parameters()
        expected = {name: value for name, value in named if is_adapter_tensor(name) and not self._trains_whole(name)}
        self._load(adapted, expected, list(filter(is_adapter_tensor, self.layout)))
        return Merge(base, layers.values(), replaced)

    def load_into(self, base: Pretrained, component: Component) -> None:
        """Gives what trains its saved values, but for `token_rows`. `add_saved_adapter` must have made it."""
        stored = {name_in_base(key): key for key in self.layout}
        whole = {name: partial(self._read, key) for name, key in stored.items() if self._trains_whole(name)}
        _refuse_parted(base, whole)
        trained = trainable(component.module)
        named = component.module.named_parameters(remove_duplicate=False)
        frozen = {name: tensor for name, tensor in named if not tensor.requires_grad}
        # peft also saves an embedding that has a LoRA on it.
        for key in sorted(frozen.keys() & self.layout.keys()):
            value = self._read(key)
            if not torch.equal(value, base.read(base.name_of(frozen[key])).to(value.dtype)):
                raise DoesNotFit(f"the adapter brings its own {name_in_base(key)}. Merge it, and train on that model.")
        for parameter in trained.values():
            component.origins.pop(parameter, None)
        for name, buffer in component.module.named_buffers():
            if name.replace(f".modules_to_save.{ADAPTER}.", ".") in self.layout:
                component.origins.pop(buffer, None)  # Or the base's value would replace the adapter's.
        self._load(component.module, trained, [key for key in self._keys() if key not in frozen])

    def _load(self, adapted: nn.Module, expected: dict[str, nn.Parameter], keys: list[str]) -> None:
        for parameter in expected.values():
            parameter.data = torch.full(parameter.shape, torch.nan)  # peft does not say what it has left out.
        try:
            strays = set_peft_model_state_dict(adapted, {key: self._read(key) for key in keys}).unexpected_keys
        except (RuntimeError, KeyError, ValueError) as error:
            raise DoesNotFit(f"the adapter does not fit this model: {' '.join(str(error).split())[:400]}") from error
        if strays:
            raise DoesNotFit(f"this model has no place for the adapter's {some_of(strays, 2)}.")
        if unfilled := [name for name, parameter in expected.items() if not is_finite(parameter.data)]:
            raise DoesNotFit(f"the adapter has no values for this model's {some_of(unfilled, 2)}.")

    def _replacements(self, base: Pretrained) -> Replacements:
        """The whole tensors that the adapter holds, by every name of the base that they stand in for."""
        keys = {name_in_base(key): key for key in self._keys() if not is_adapter_tensor(key)}
        naming = TransformersNaming(base.module, {name: self.layout[key] for name, key in keys.items()})
        if strays := naming.unused + [name for name, group in naming.groups.items() if group.converter]:
            raise DoesNotFit(f"this model has no place for the adapter's {some_of(strays, 3)}.")
        tensors = base.module.state_dict()
        replaced: dict[str, Callable[[], torch.Tensor]] = {}
        for name, group in naming.groups.items():
            if (shape := group.loads[name].shape) != tensors[name].shape:
                raise DoesNotFit(
                    f"{name} is {shape} in the adapter and {tuple(tensors[name].shape)} in the base. If tokens were "
                    "added, list them in model.add_tokens, or give a base that was resized alike."
                )
            read = partial(self._read, keys[next(iter(group.patterns))])
            replaced |= dict.fromkeys([name] if self._trains_whole(name) else base.aliases_of(name), read)
        if lacking := [name for name in base.resized if not replaced.keys() & base.aliases_of(name)]:
            raise DoesNotFit(
                f"tokens were added, and the adapter has no {lacking[0]}. Give a base that was resized alike."
            )
        whole = [name for name, _ in base.module.named_parameters() if self._trains_whole(name)]
        if lacking := [name for name in whole if not replaced.keys() & base.aliases_of(name)]:
            raise DoesNotFit(f"the adapter has no values for {some_of(lacking, 2)}, which its modules_to_save names.")
        return replaced

    def _with_token_rows(self, base: Pretrained, replaced: Replacements) -> Replacements:
        def table(name: str, rows: SavedRows) -> torch.Tensor:
            whole = replaced[name]() if name in replaced else base.read(name)
            return whole.float().index_copy(0, torch.tensor(rows.ids), rows.read().float())

        saved = {f"{layer}.weight": rows for layer, rows in self.token_rows(base).items()}
        names = base.aliases_of(base.name_of(base.module.get_input_embeddings().weight)) if saved else []
        # peft stores the rows of a tied pair once, under the embedding.
        shared = dict.fromkeys(names, saved[names[0]]) if names and names[0] in saved else {}
        return {**replaced, **{name: partial(table, name, rows) for name, rows in (shared | saved).items()}}

    def _read(self, key: str) -> torch.Tensor:
        return self._source.read(self._saved_keys[key])

    def _keys(self) -> list[str]:
        return [key for key in self.layout if not key.endswith(_ROWS_KEY)]

    def _layers(self) -> list[str]:
        return list(map(name_in_base, adapted_layers(self.layout)))

    def _trains_whole(self, name: str) -> bool:
        return any(f".{module}." in f".{name}." for module in self.settings.get("modules_to_save") or ())


def add_saved_adapter(
    base: Pretrained, settings: dict[str, Any], dropout: float | None = None, **changes: Any
) -> Component:
    """Adapts `base` as a saved config says, to train it. The values are new until `SavedAdapter.load_into`."""
    if method := saved_method(settings):
        changes[method.dropout_key] = settings[method.dropout_key] if dropout is None else dropout
    return adapted_component(base, _wrapped(base.module, peft_config(settings, **changes)))


def peft_config(settings: dict[str, Any], for_pipeline: bool = False, **changes: Any) -> Any:
    """The config that the values of an adapter_config.json describe, without dropout."""
    method = saved_method(settings)
    if (names := unsupported(settings, for_pipeline)) or not method:
        raise UsageError(f"this adapter uses {some_of(names)}, which zlaunch can't merge or train. Use peft for that.")
    followed = {name: value for name, value in settings.items() if name in _FOLLOWED or name in method.followed}
    return method.config_class(**followed | changes)


def unsupported(settings: dict[str, Any], for_pipeline: bool = False) -> list[str]:
    """The settings that make this more than a known method on the stored base. One that is not known here counts."""
    if not (method := saved_method(settings)) or (method.is_for_pipelines and not for_pipeline):
        return [f"peft_type {settings.get('peft_type')}"]
    known = {*_FOLLOWED, *_IGNORED, _ROWS, *method.followed, *method.ignored, method.dropout_key}
    found = [name for name, value in settings.items() if value and name not in known]
    start = settings.get("init_lora_weights", True)
    return found if start in _STARTS_THAT_SPARE_THE_BASE else [*found, f"init_lora_weights {start}"]


def name_in_base(key: str) -> str:
    return key.removeprefix(PEFT_PREFIX).replace(".token_adapter.base_layer.", ".").replace(".base_layer.", ".")


def read_diffusers_lora(base: "PipelineFolder", path: Path) -> dict[str, StoredModel]:
    """The unloaded parts that a LoRA adapts, with it on them.

    `path` is a LoRA file, or a folder with one, with a peft adapter of the denoiser, or with a subfolder for each part.
    """
    names = [name for name in base.parts if name in base.noise_levels or name.startswith("text_encoder")]
    models = {name: base.model(name, torch.float32) for name in names}
    modules = {name: model.module for name, model in models.items()}
    mains = lora_files_in(path) if path.is_dir() else [path]
    if len(mains) > len(base.noise_levels):
        raise DoesNotFit("the LoRA is for the two denoisers of Wan 2.2, and this pipeline has one.")
    apart = {name: path / ("" if name in DENOISERS else name) / ADAPTER_FILE for name in names}
    files = [file for file in (*mains, *apart.values()) if file.exists()]
    if LOW_NOISE in names and apart[HIGH_NOISE] in files:
        raise DoesNotFit("this model has two denoisers, and a peft adapter does not say which of them it is for.")
    try:
        for main in filter(Path.exists, mains):
            if add_lora_file(base.assemble(modules | {"scheduler": base.load("scheduler")}), main):
                files.remove(main)  # Its size proves nothing: stacked layers are stored with zeros between them.
        for name, file in apart.items():
            if file in files:
                _add_peft_folder(modules[name], file.parent)
    except LOADER_ERRORS as error:
        raise DoesNotFit(f"the LoRA does not fit this pipeline: {in_one_line(error)}") from error

    loaded = [value for name, value in nn.ModuleDict(modules).named_parameters() if is_adapter_tensor(name)]
    stored = [item for file in files for item in WeightFiles(file.parent, (file.name,)).layout.items()]
    size = sum(math.prod(info.shape) for key, info in stored if not key.endswith("alpha"))
    if not loaded or any(value.is_meta for value in loaded) or sum(value.numel() for value in loaded) < size:
        raise DoesNotFit("the LoRA does not fit this pipeline: the stock loader leaves some of it out.")
    return {name: model for name, model in models.items() if adapter_layers(model.module)}


def _add_peft_folder(model: nn.Module, folder: Path) -> None:
    inject_adapter_in_model(peft_config(SavedAdapter(folder).settings, for_pipeline=True), model)
    set_peft_model_state_dict(model, dict(streamed(WeightFiles(folder, (ADAPTER_FILE,)))))


def cached_values(values: Mapping[str, torch.Tensor]) -> dict[str, str]:
    """Writes an adapter's tensors to the cache, for the ranks. Returns the file and the digest of its content."""
    values = {name: value.contiguous() for name, value in values.items()}
    digest = digest_of(sorted((name, checksum(value)) for name, value in values.items()))
    path = cache_folder() / "adapters" / f"{digest}.safetensors"
    with atomic_write(path) as draft:
        save_file(values, draft)
    return {"values": str(path), "digest": digest}


class Merge:
    """Folds adapted layers into their base, one tensor at a time and in fp32. peft does the arithmetic.

    `changed` names the base's tensors that get new `values`. The `replaced` ones come whole from the adapter.
    """

    def __init__(self, base: StoredModel, layers: Iterable[Any], replaced: Replacements | None = None) -> None:
        self._base = base
        self._replaced = replaced or {}
        self._layers: dict[tuple[str, ...], list[Any]] = defaultdict(list)
        for layer in layers:
            self._layers[tuple(map(base.name_of, _changed_by(layer)))].append(layer)
        self._adapted = dict.fromkeys(name for names in self._layers for name in names)
        self.changed = list(self._adapted | dict.fromkeys(self._replaced))
        self._refuse_partial_sharing()

    @torch.no_grad()
    def values(self) -> Iterator[tuple[str, torch.Tensor]]:
        for names, layers in self._layers.items():
            parameters = dict(zip(names, _changed_by(layers[0]), strict=True))
            placeholders = {name: parameter.data for name, parameter in parameters.items()}
            for name, parameter in parameters.items():
                parameter.data = (self._replaced[name]() if name in self._replaced else self._base.read(name)).float()
            for layer in layers:
                layer.merge(adapter_names=[ADAPTER])
            for name, parameter in parameters.items():
                yield name, parameter.data
                parameter.data = placeholders[name]
        yield from ((name, read()) for name, read in self._replaced.items() if name not in self._adapted)

    def _refuse_partial_sharing(self) -> None:
        """A merge would change every use of a shared weight, so every use must pass through its adapter."""
        places = defaultdict(list)
        for place, module in self._base.module.named_modules(remove_duplicate=False):
            places[module].append(place)
        for (name, *_), layers in self._layers.items():
            for layer in layers:
                uses = [alias for alias in self._base.aliases_of(name) if alias.rpartition(".")[0] in places[layer]]
                if uses and (others := [other for other in self._base.inseparable_from(uses[0]) if other not in uses]):
                    raise UsageError(
                        f"a LoRA on {uses[0]} can't be merged: {others[0]} is the same tensor, and is used without it. "
                        "Leave that layer out of the LoRA, or keep the adapter unmerged."
                    )


class Renaming:
    """Carries an adapter between the two classes of a vision-language model: the full one, and that for text alone.

    The same layer is `model.language_model.layers.0` in one and `model.layers.0` in the other. Servers build the full
    one, and some pass over an adapter's layers that they can't find.
    """

    def __init__(self, source: Pretrained, target: Pretrained) -> None:
        self._renamed = renamer(source, target)
        self._tensors = list(source.shapes)
        paths = (name.split(".") for name in source.shapes)
        self._modules = sorted({".".join(path[:end]) for path in paths for end in range(1, len(path))})

    def __call__(self, name: str) -> str:
        return self._renamed(name)

    def key(self, key: str) -> str:
        return PEFT_PREFIX + self(key.removeprefix(PEFT_PREFIX))

    def settings(self, settings: dict[str, Any]) -> dict[str, Any]:
        """The renamed config of an adapter. It gets full names, since a short one may match a tower's layer too."""
        config = LoraConfig(**{key: settings.get(key) for key in _SELECTING})
        targets = [name for name in self._modules if check_target_module_exists(config, name)]
        changes: dict[str, Any] = dict.fromkeys(_SELECTING) | {"target_modules": list(map(self, targets))}
        for key, names in (("target_parameters", self._tensors), ("modules_to_save", self._modules)):
            endings = settings.get(key) or ()
            changes[key] = [self(name) for name in names if any(ends_in(name, ending) for ending in endings)] or None
        for key in ("rank_pattern", "alpha_pattern"):
            changes[key] = {
                re.escape(self(name)): value
                for pattern, value in reversed((settings.get(key) or {}).items())  # The first that matches counts.
                for name in (*targets, *self._tensors)
                if re.fullmatch(rf"(.*\.)?({pattern})", name)
            }
        if isinstance(rows := settings.get("trainable_token_indices"), dict):
            changes["trainable_token_indices"] = {self(name): ids for name, ids in rows.items()}
        return settings | changes


def _changed_by(layer: Any) -> list[nn.Parameter]:
    if isinstance(layer, ParamWrapper):
        return [layer.get_param()]
    inner = layer.get_base_layer()
    return [inner.weight, inner.bias] if getattr(layer, "lora_bias", {}).get(ADAPTER) else [inner.weight]


def _wrapped(model: nn.Module, config: Any) -> nn.Module:
    try:
        with magnitudes_as_placeholders():
            return get_peft_model(model, config)
    except (ValueError, TypeError, AttributeError) as error:
        raise DoesNotFit(f"the adapter does not fit this model: {str(error)[:300]}") from error


def _parted(replaced: Replacements, sharers: Callable[[str], list[str]]) -> dict[str, str]:
    """The replaced names that would differ from another name of their tensor, each with that other."""
    return {
        name: other
        for name, read in replaced.items()
        for other in sharers(name)
        if other != name and (other not in replaced or not torch.equal(read(), replaced[other]()))
    }


def _refuse_parted(base: Pretrained, replaced: Replacements) -> None:
    for name, other in _parted(replaced, base.inseparable_from).items():
        raise UsageError(
            f"the adapter makes {name} differ from {other}, and they are one tensor in the model's code. "
            "It can only be used as it is, with peft."
        )
