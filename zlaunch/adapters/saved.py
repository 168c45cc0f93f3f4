"""A peft LoRA in a folder, put on an unloaded model: to merge it, or to train it further."""

import json
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model, set_peft_model_state_dict
from peft.tuners.tuners_utils import check_target_module_exists
from torch import nn

from zlaunch.adapters.lora import ADAPTER, Merge, Replacements, ends_in, lora_layers
from zlaunch.adapters.token_rows import SavedRows
from zlaunch.cache import digest_of
from zlaunch.errors import UsageError, some_of
from zlaunch.models.component import Component
from zlaunch.models.naming import TransformersNaming
from zlaunch.models.pretrained import Pretrained
from zlaunch.tensors.stream import Source, Weights, checksum, is_finite, streamed

# MERGED weights.renaming: Carries an adapter between the two classes of a vision-language model: the whole one, and
# that for text alone.  The same layer is `model.language_model.layers.0` in one and `model.layers.0` in the other.
# Servers build the whole one, and some pass over an adapter's layers that they can't find.

_SELECTING = (
    "target_modules", "target_parameters", "exclude_modules", "layers_to_transform", "layers_pattern",
    "modules_to_save",
)  # fmt: skip


class Renaming:
    """From the names in `source` to those in `target`, which are built from the same files."""

    def __init__(self, source: Pretrained, target: Pretrained) -> None:
        self._prefixes = dict(zip(_decoder_and_head(source), _decoder_and_head(target), strict=True))
        self._tensors = source.names
        paths = (name.split(".") for name in source.names)
        self._modules = sorted({".".join(path[:end]) for path in paths for end in range(1, len(path))})

    def __call__(self, name: str) -> str:
        for old, new in self._prefixes.items():
            if f"{name}.".startswith(f"{old}."):
                return new + name.removeprefix(old)
        return name

    def settings(self, settings: dict[str, Any]) -> dict[str, Any]:
        """An adapter's config. It gets full names, since a short one may match a tower's layer too."""
        config = LoraConfig(**{key: settings.get(key) for key in _SELECTING})
        targets = [name for name in self._modules if check_target_module_exists(config, name)]
        changes: dict[str, Any] = dict.fromkeys(_SELECTING) | {"target_modules": list(map(self, targets))}
        for key, names in (("target_parameters", self._tensors), ("modules_to_save", self._modules)):
            endings = settings.get(key) or ()
            changes[key] = [self(name) for name in names if any(ends_in(name, ending) for ending in endings)] or None
        for key in ("rank_pattern", "alpha_pattern"):
            changes[key] = {
                re.escape(self(name)): value
                for pattern, value in reversed((settings.get(key) or {}).items())  # the first that matches counts
                for name in (*targets, *self._tensors)
                if re.fullmatch(rf"(.*\.)?({pattern})", name)
            }
        if isinstance(rows := settings.get("trainable_token_indices"), dict):
            changes["trainable_token_indices"] = {self(name): ids for name, ids in rows.items()}
        return settings | changes


def _decoder_and_head(base: Pretrained) -> tuple[str, str]:
    model = base.module
    names = {module: name for name, module in model.named_modules()}
    return names[model.get_input_embeddings()].rpartition(".")[0], names[model.get_output_embeddings()]


ADAPTER_FILE = "adapter_model.safetensors"
ADAPTER_CONFIG = "adapter_config.json"
PEFT_PREFIX = "base_model.model."
LORA_KEY = re.compile(r"\.lora_(A|B|embedding_A|embedding_B|magnitude_vector)(\.|$)")
_ROWS_KEY = ".token_adapter.trainable_tokens_delta"
_ROWS = "trainable_token_indices"  # no part of `lora_config`: see `SavedAdapter.token_rows`

_FOLLOWED = {
    "task_type", "r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora", "bias", "lora_bias",
    "fan_in_fan_out", "target_modules", "target_parameters", "exclude_modules", "layers_to_transform", "layers_pattern",
    "modules_to_save", "ensure_weight_tying",
}  # fmt: skip
_WITHOUT_EFFECT = {
    "peft_type", "peft_version", "auto_mapping", "base_model_name_or_path", "revision", "inference_mode",
    "lora_dropout", "megatron_core", "qalora_group_size", "eva_config", "runtime_config", "init_lora_weights",
}  # fmt: skip
_STARTS_THAT_SPARE_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")


class DoesNotFit(UsageError):
    pass


def unfoldable(settings: dict[str, Any]) -> list[str]:
    """What makes this more than a LoRA on the stored base. A setting that is not known here counts."""
    if settings.get("peft_type") != "LORA":
        return [f"peft_type {settings.get('peft_type')}"]
    found = [name for name, value in settings.items() if value and name not in {*_FOLLOWED, *_WITHOUT_EFFECT, _ROWS}]
    start = settings.get("init_lora_weights", True)
    return found + [f"init_lora_weights {start}"] * (start not in _STARTS_THAT_SPARE_THE_BASE)


def lora_config(settings: dict[str, Any], **changes: Any) -> LoraConfig:
    if names := unfoldable(settings):
        raise UsageError(f"this adapter uses {some_of(names)}, which zlaunch can't merge or train. Use peft for that.")
    return LoraConfig(**{name: value for name, value in settings.items() if name in _FOLLOWED} | changes)


def adapt(model: nn.Module, config: LoraConfig) -> nn.Module:
    try:
        return get_peft_model(model, config)
    except (ValueError, TypeError, AttributeError) as error:
        raise DoesNotFit(f"the adapter does not fit this model: {str(error)[:300]}") from error


class _Renamed:
    def __init__(self, source: Weights, renaming: Renaming) -> None:
        self._source = source
        self._keys = {PEFT_PREFIX + renaming(key.removeprefix(PEFT_PREFIX)): key for key in source.layout}
        self.layout = {new: source.layout[old] for new, old in self._keys.items()}

    def read(self, key: str) -> torch.Tensor:
        return self._source.read(self._keys[key])


class SavedAdapter:
    def __init__(self, folder: Path) -> None:
        self.settings = json.loads((folder / ADAPTER_CONFIG).read_bytes())
        self._source: Weights = Source(folder, (ADAPTER_FILE,))
        self._as_saved = self.settings, self._source

    def identity(self) -> str:
        """Checkpoints store it, so it must never change."""
        settings, source = self._as_saved
        scaling = [settings.get(name) or None for name in ("lora_alpha", "alpha_pattern", "use_rslora")]
        return digest_of([scaling, sorted((key, checksum(value.float())) for key, value in streamed(source))])

    def names_layers_of(self, base: Pretrained) -> bool:
        """Whether any of its LoRA layers has a name that this class of the model knows."""
        modules = {name.rpartition(".")[0] for name in base.names}
        return any(layer in modules for layer in self._layers() if "." in layer)  # all classes have an lm_head

    def rename(self, renaming: Renaming) -> None:
        self.settings = renaming.settings(self.settings)
        self._source = _Renamed(self._source, renaming)

    def token_rows(self, base: Pretrained) -> dict[str, SavedRows]:
        """The single rows that it has trained, by the name of the embedding or head."""
        indices, found = self.settings.get(_ROWS) or {}, {}
        for key in (key for key in self._source.layout if key.endswith(_ROWS_KEY)):
            layer = name_in_base(key.removesuffix(_ROWS_KEY))
            ids: list[int] = (
                next((own for name, own in indices.items() if ends_in(layer, name)), [])
                if isinstance(indices, dict)
                else indices
            )
            rows, *width = base.shape_of(f"{layer}.weight") or (0,)
            if self._source.layout[key].shape != (len(ids), *width) or not all(0 <= token < rows for token in ids):
                raise DoesNotFit(f"this model has no place for the adapter's rows of {layer}.")
            found[layer] = SavedRows(ids, partial(self._source.read, key))
        if indices and not found:
            raise DoesNotFit(f"the adapter has no values for the rows that its {_ROWS} names.")
        return found

    def vocabulary(self, base: Pretrained) -> int:
        """The rows of the embedding that it brings, which may be more than the base has. 0 if it brings none."""
        names = base.aliases_of(base.name_of(base.module.get_input_embeddings().weight))
        return next((info.shape[0] for key, info in self._source.layout.items() if name_in_base(key) in names), 0)

    def merged_into(self, base: Pretrained) -> Merge:
        """`base` must be in fp32. Its head is untied if the adapter makes it differ from the embedding."""
        # peft would copy the modules that train whole. Here they pass from file to file.
        config = lora_config(self.settings, task_type=None, modules_to_save=None, ensure_weight_tying=False)
        if self.settings.get("ensure_weight_tying") and not config.target_parameters:
            config.target_modules = set(self._layers())  # peft then adapts the head too, and does not list it
        replaced = self._with_token_rows(base, self._replacements(base))
        changed = [*(f"{layer}.weight" for layer in self._layers()), *_parted(replaced, base.aliases_of)]
        if any(map(base.is_tied, changed)):
            base.untie()
        _refuse_parted(base, replaced)
        replaced = {name: read for name, read in replaced.items() if base.aliases_of(name)[0] == name}
        adapted = adapt(base.module, config)
        layers = {name: layer for name, layer in lora_layers(adapted).items() if not self._trains_whole(name)}
        own = {n: p for n, p in adapted.named_parameters() if LORA_KEY.search(n) and not self._trains_whole(n)}
        self._load(adapted, own, [key for key in self._source.layout if LORA_KEY.search(key)])
        return Merge(base, layers.values(), replaced)

    def load_into(self, base: Pretrained, component: Component) -> None:
        """Gives what trains its saved values, but for `token_rows`. These settings must have adapted it."""
        stored = {name_in_base(key): key for key in self._source.layout}
        whole = {name: partial(self._source.read, key) for name, key in stored.items() if self._trains_whole(name)}
        _refuse_parted(base, whole)
        trained = {name: tensor for name, tensor in component.module.named_parameters() if tensor.requires_grad}
        frozen = {name: tensor for name, tensor in component.module.named_parameters(remove_duplicate=False)
                  if not tensor.requires_grad}  # fmt: skip
        # peft also saves an embedding that has a LoRA on it.
        for key in sorted(frozen.keys() & self._source.layout.keys()):
            value = self._source.read(key)
            if not _rounds_alike(value, base.read(base.name_of(frozen[key]))):
                raise DoesNotFit(f"the adapter brings its own {name_in_base(key)}. Merge it, and train on that model.")
        for parameter in trained.values():
            component.origins.pop(parameter, None)
        for name, buffer in component.module.named_buffers():
            if name.replace(f".modules_to_save.{ADAPTER}.", ".") in self._source.layout:
                component.origins.pop(buffer, None)  # or the base's value would replace the adapter's
        self._load(component.module, trained, [key for key in self._keys() if key not in frozen])

    def _load(self, adapted: nn.Module, expected: dict[str, nn.Parameter], keys: list[str]) -> None:
        for parameter in expected.values():
            parameter.data = torch.full(parameter.shape, torch.nan)  # peft does not say what it has left out
        try:
            strays = set_peft_model_state_dict(adapted, {key: self._source.read(key) for key in keys}).unexpected_keys
        except (RuntimeError, KeyError, ValueError) as error:
            raise DoesNotFit(f"the adapter does not fit this model: {' '.join(str(error).split())[:400]}") from error
        if strays:
            raise DoesNotFit(f"this model has no place for the adapter's {some_of(strays, 2)}.")
        if unfilled := [name for name, parameter in expected.items() if not is_finite(parameter.data)]:
            raise DoesNotFit(f"the adapter has no values for this model's {some_of(unfilled, 2)}.")

    def _replacements(self, base: Pretrained) -> Replacements:
        """The whole tensors that the adapter holds, by every name of the base that they stand in for."""
        keys = {name_in_base(key): key for key in self._keys() if not LORA_KEY.search(key)}
        naming = TransformersNaming(base.module, {name: self._source.layout[key] for name, key in keys.items()})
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
            read = partial(self._source.read, keys[next(iter(group.patterns))])
            replaced |= dict.fromkeys([name] if self._trains_whole(name) else base.aliases_of(name), read)
        if lacking := [name for name in base.grown if not replaced.keys() & base.aliases_of(name)]:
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

    def _keys(self) -> list[str]:
        return [key for key in self._source.layout if not key.endswith(_ROWS_KEY)]

    def _layers(self) -> list[str]:
        return [name_in_base(key[: found.start()]) for key in self._source.layout if (found := LORA_KEY.search(key))]

    def _trains_whole(self, name: str) -> bool:
        return any(f".{module}." in f".{name}." for module in self.settings.get("modules_to_save") or ())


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


def name_in_base(key: str) -> str:
    return key.removeprefix(PEFT_PREFIX).replace(".token_adapter.base_layer.", ".").replace(".base_layer.", ".")


def _rounds_alike(one: torch.Tensor, other: torch.Tensor) -> bool:
    return torch.equal(one, other.to(one.dtype))
