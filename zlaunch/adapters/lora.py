"""Adds a LoRA to a model that is not loaded yet."""

import difflib
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from peft.tuners.lora import LoraLayer, ParamWrapper
from peft.utils import ModulesToSaveWrapper
from peft.utils.transformers_weight_conversion import convert_peft_config_for_transformers
from torch import nn

from zlaunch.errors import UsageError, some_of
from zlaunch.models.component import Component, make_placeholder
from zlaunch.models.pretrained import Pretrained
from zlaunch.models.stored import Stored
from zlaunch.registry import EVERY_LINEAR_LAYER
from zlaunch.spec.schema import LoraSpec
from zlaunch.tensors.stream import known_shapes

ADAPTER = "default"


def add_lora(base: Pretrained, lora: LoraSpec, task_type: str | None, left_alone: list[str]) -> Component:
    """The modules named in `left_alone` get no adapters."""
    modules = dict(base.module.named_modules())
    whole = _matching(lora.also_train, modules, "lora.also_train")
    head = next((name for name, module in modules.items() if module is base.module.get_output_embeddings()), "")
    trained = [f"{module}.{name}" for module in whole for name, _ in modules[module].named_parameters()]
    trains_tie = any(map(base.is_tied, trained))
    # peft keeps a tie only if it is told the head's name, and copies a shared tensor only where it is named.
    holders = [
        other.rpartition(".")[0] for name in trained for other in base.inseparable_from(name) if other not in trained
    ]
    holders += [head] if trains_tie and head not in whole else []
    every_linear = lora.targets == [EVERY_LINEAR_LAYER]
    routers = routers_in(modules) if every_linear and not lora.routers else []
    left_alone = [*left_alone, *(unadaptable(modules) if every_linear else ()), *routers]
    left_alone = list(dict.fromkeys(left_alone))
    config = LoraConfig(
        task_type=task_type,
        r=lora.rank,
        lora_alpha=lora.alpha,
        lora_dropout=lora.dropout,
        target_modules=EVERY_LINEAR_LAYER if every_linear else lora.targets,
        exclude_modules=rf"({'|'.join(map(re.escape, left_alone))})(\..*)?" if left_alone else None,
        modules_to_save=list(dict.fromkeys([*lora.also_train, *holders])) or None,
        ensure_weight_tying=trains_tie,
    )
    try:
        if routers:
            _drop_router_parameters(config, base.module)
        # An outline needs no values. peft would lose a tie without them.
        adapted = get_peft_model(base.module, config, low_cpu_mem_usage=bool(known_shapes()) and not trains_tie)
    except (ValueError, TypeError) as error:
        _matching([] if every_linear else lora.targets, modules, "lora.targets")
        fix = (
            "Fused experts take no dropout: set lora.dropout to 0, or name" if "lora_dropout" in str(error) else "Name"
        )
        raise UsageError(f"peft can't add this LoRA ({str(error)[:400]}). {fix} other lora.targets.", "lora") from error
    # peft passes over a name that matches nothing. It has by now taken out those that it maps to fused experts.
    _matching([name for name in lora.targets if name in config.target_modules], modules, "lora.targets")

    for parameter in adapted.parameters():
        if parameter.is_meta:
            make_placeholder(parameter, torch.float32)
    component = adapted_component(base, adapted)
    copies: dict[torch.Tensor, torch.Tensor] = {}
    for original, copy in _trained_copies(adapted):
        if copy is None or copies.setdefault(original, copy) is not copy:
            raise UsageError(
                f"peft can't train {base.name_of(original)} whole and keep this model's head tied to its embedding. "
                "Take it out of lora.also_train, or fine-tune in full.",
                "lora.also_train",
            )
    return component


def adapted_component(base: Pretrained, adapted: nn.Module) -> Component:
    """The modules that train whole start from the base's values."""
    _share_copies(base)
    origins = base.component().origins
    for original, copy in _trained_copies(adapted):
        if original in origins and copy is not None:
            origins[copy] = origins[original]
            if isinstance(copy, nn.Parameter):
                make_placeholder(copy, original.dtype)
    return Component(adapted, origins, base.read)


def lora_layers(model: nn.Module) -> dict[str, LoraLayer]:
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, LoraLayer)}


def ends_in(name: str, ending: str) -> bool:
    return f".{name}".endswith(f".{ending}")


def is_mixer(module: nn.Module) -> bool:
    """A state-space layer, whose kernels read its weights directly."""
    return bool(re.search("Mamba|Mixer", type(module).__name__))


def routers_in(modules: dict[str, nn.Module]) -> list[str]:
    """The modules that choose each token's experts."""

    def is_router(name: str) -> bool:
        parent, _, last = name.rpartition(".")
        if last == "gate":  # many other things have a gate
            return f"{parent}.experts" in modules
        return last in ("router", "router_gate")

    return list(filter(is_router, modules))


def _drop_router_parameters(config: LoraConfig, model: nn.Module) -> None:
    """Where experts are fused, peft makes the router's weight a target too, and `exclude_modules` does not stop it."""
    convert_peft_config_for_transformers(config, model, None)
    if config.target_parameters:
        config.target_parameters -= {"gate.weight"}


def unadaptable(modules: dict[str, nn.Module]) -> list[str]:
    """Linear layers in name only: routers that return more than a product, and what Mamba's kernels read directly."""
    subclasses = {type(m): m for m in modules.values() if isinstance(m, nn.Linear) and type(m) is not nn.Linear}
    unusual = {kind for kind, layer in subclasses.items() if not _acts_linear(layer)}
    mixers = [name for name, module in modules.items() if is_mixer(module)]
    routers = [name for name, module in modules.items() if type(module) in unusual]
    return routers + [f"{name}.out_proj" for name in mixers if f"{name}.out_proj" in modules]


def _acts_linear(layer: nn.Linear) -> bool:
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):  # a router's noise must not shift the LoRA's start
            return layer(layer.weight.new_zeros(1, 3, layer.in_features)).shape == (1, 3, layer.out_features)
    except (AttributeError, RuntimeError, TypeError, ValueError):
        return False


def _share_copies(base: Pretrained) -> None:
    """peft makes a copy for each name. Those of one tensor must stay one."""
    first: dict[str, nn.Parameter] = {}
    for place, wrapper in base.module.named_modules():
        if isinstance(wrapper, ModulesToSaveWrapper):
            copy = wrapper.modules_to_save[ADAPTER]
            for name, parameter in list(copy.named_parameters()):
                if len(shared := base.inseparable_from(f"{place}.{name}")) > 1:
                    owner, _, attribute = name.rpartition(".")
                    setattr(copy.get_submodule(owner), attribute, first.setdefault(shared[0], parameter))


def _trained_copies(adapted: nn.Module) -> Iterator[tuple[torch.Tensor, Any]]:
    """Each tensor of the modules that train whole, with the copy of it that peft trains."""
    for wrapper in adapted.modules():
        if isinstance(wrapper, ModulesToSaveWrapper):
            copies = wrapper.modules_to_save[ADAPTER].state_dict(keep_vars=True)
            for name, original in wrapper.original_module.state_dict(keep_vars=True).items():
                yield original, copies.get(name)


def _matching(wanted: list[str], modules: dict[str, nn.Module], key: str) -> list[str]:
    """The full names of the modules whose names end in one of `wanted`, each of which must match."""
    matched = []
    for ending in wanted:
        if not (found := [name for name in modules if ends_in(name, ending)]):
            known = sorted(
                {name.rpartition(".")[2] for name, m in modules.items() if list(m.parameters(recurse=False))}
            )
            close = difflib.get_close_matches(ending, known, 1)
            guess = f"Did you mean {close[0]}? " if close else ""
            raise UsageError(f"the model has no module named {ending}. {guess}It has {some_of(known, 30)}.", key)
        matched += found
    return matched


# MERGED weights.lora_init: With `lora.init`, the adapter decides the LoRA's shape. A spec may repeat that, and must
# not contradict it.


def inherit_lora_settings(
    lora: LoraSpec,
    rank: int,
    alpha: float,
    adapted: Collection[str],
    left_out: Collection[str],
    whole: Iterable[str] = (),
) -> LoraSpec:
    """`adapted` names the layers that have a LoRA, and `left_out` those that all-linear would add to them."""
    endings = sorted({".".join(name.split(".")[-2 if name[-1].isdigit() else -1 :]) for name in adapted})
    if lora.targets == [EVERY_LINEAR_LAYER]:
        same_layers = not left_out
    else:
        matches = [(name, target) for name in adapted for target in lora.targets if ends_in(name, target)]
        same_layers = {name for name, _ in matches} == set(adapted) and {t for _, t in matches} == set(lora.targets)
    whole = sorted(whole)
    for key, agrees, its_own in (
        ("rank", "rank" not in lora.model_fields_set or lora.rank == rank, rank),
        ("alpha", lora.alpha in (None, alpha), alpha),
        ("targets", not lora.targets or same_layers, some_of(endings, 12)),
        (
            "also_train",
            all(any(ends_in(name, own) for name in whole) for own in lora.also_train),
            some_of(whole) or "none",
        ),
    ):
        if not agrees:
            raise UsageError(f"the adapter of lora.init decides this, and has {its_own}. Remove it.", f"lora.{key}")
    return lora.but(rank=rank, alpha=alpha, targets=endings, also_train=whole)


# MERGED weights.merge: Folds a LoRA into its base, one tensor at a time and in fp32. peft does the arithmetic.

Replacements = Mapping[str, Callable[[], torch.Tensor]]


class Merge:
    """The base's tensors that change, by name, and their values. `replaced` ones come whole from the adapter."""

    def __init__(self, base: Stored, layers: Iterable[LoraLayer], replaced: Replacements | None = None) -> None:
        self._base, self._replaced = base, replaced or {}
        self._layers: dict[tuple[str, ...], list[LoraLayer]] = defaultdict(list)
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
        """A merge would change every use of a shared weight, so every use must pass through its LoRA."""
        places = defaultdict(list)
        for place, module in self._base.module.named_modules(remove_duplicate=False):
            places[module].append(place)
        for (name, *_), layers in self._layers.items():
            for layer in layers:
                own = [alias for alias in self._base.aliases_of(name) if alias.rpartition(".")[0] in places[layer]]
                if own and (others := [other for other in self._base.inseparable_from(own[0]) if other not in own]):
                    raise UsageError(
                        f"a LoRA on {own[0]} can't be merged: {others[0]} is the same tensor, and is used without it. "
                        "Leave that layer out of the LoRA, or keep the adapter unmerged."
                    )


def _changed_by(layer: LoraLayer) -> list[nn.Parameter]:
    if isinstance(layer, ParamWrapper):
        return [layer.get_param()]
    inner = layer.get_base_layer()
    return [inner.weight, inner.bias] if layer.lora_bias.get(ADAPTER) else [inner.weight]
