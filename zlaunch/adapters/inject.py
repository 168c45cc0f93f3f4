"""Adds a new adapter to a model that is not loaded yet.

A peft adapter wraps a transformers model in a `PeftModel`. A diffusers LoRA goes into a pipeline's parts in place.
"""

import difflib
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import torch
from peft import LoraConfig, get_peft_model, inject_adapter_in_model
from peft.utils import ModulesToSaveWrapper
from peft.utils.transformers_weight_conversion import convert_peft_config_for_transformers
from torch import nn

from zlaunch.adapters.methods import ADAPTER, method_of
from zlaunch.errors import UsageError, some_of
from zlaunch.models.component import Component, make_placeholder
from zlaunch.models.pretrained import Pretrained
from zlaunch.registry import EVERY_LINEAR_LAYER
from zlaunch.spec.schema import LoraSpec
from zlaunch.tensors.reader import known_shapes

_TARGETS = "lora.targets"


def add_peft_adapter(base: Pretrained, lora: LoraSpec, task_type: str | None, left_alone: list[str]) -> Component:
    """Adapts a transformers model, apart from the modules named in `left_alone`."""
    modules = dict(base.module.named_modules())
    whole = _matching(lora.also_train, modules, "lora.also_train")
    head = next((name for name, module in modules.items() if module is base.module.get_output_embeddings()), "")
    trained = [f"{module}.{name}" for module in whole for name, _ in modules[module].named_parameters()]
    trains_tie = any(map(base.is_tied, trained))
    # peft keeps a tie only if it is told the head's name, and copies a shared tensor only where it is named.
    sharers = [other for name in trained for other in base.inseparable_from(name)]
    holders = [other.rpartition(".")[0] for other in sharers if other not in trained]
    holders += [head] if trains_tie and head not in whole else []
    every_linear = lora.targets == [EVERY_LINEAR_LAYER]
    routers = routers_in(modules) if every_linear and not lora.routers else []
    left_alone = list(dict.fromkeys([*left_alone, *(unadaptable(modules) if every_linear else ()), *routers]))
    config = method_of(lora).config(
        lora,
        task_type=task_type,
        target_modules=EVERY_LINEAR_LAYER if every_linear else lora.targets,
        exclude_modules=rf"({'|'.join(map(re.escape, left_alone))})(\..*)?" if left_alone else None,
        modules_to_save=list(dict.fromkeys([*lora.also_train, *holders])) or None,
        **({"ensure_weight_tying": True} if trains_tie else {}),  # Not every method has the key.
    )
    try:
        if routers:
            _drop_router_parameters(config, base.module)
        # A model of shapes only needs no values, but peft would lose a tie without them.
        adapted = get_peft_model(base.module, config, low_cpu_mem_usage=bool(known_shapes()) and not trains_tie)
    except (ValueError, TypeError) as error:
        _matching([] if every_linear else lora.targets, modules, _TARGETS)
        is_dropout = method_of(lora).dropout_key in str(error)
        fix = "Fused experts take no dropout: set lora.dropout to 0, or name" if is_dropout else "Name"
        raise UsageError(f"peft can't add this LoRA ({str(error)[:400]}). {fix} other lora.targets.", "lora") from error
    # peft passes over a name that matches nothing. It has by now taken out those that it maps to fused experts.
    _matching([name for name in lora.targets if name in config.target_modules], modules, _TARGETS)

    _fill_meta_with_zeros(adapted)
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


def add_diffusers_lora(models: Mapping[str, nn.Module], lora: LoraSpec, seed: int) -> None:
    """Adapts those layers of a pipeline's parts that require grad. Afterwards, only the adapter requires grad."""
    by_part = {part: _adaptable(model) for part, model in models.items()}
    for target in lora.targets:
        if target != EVERY_LINEAR_LAYER and not any(has_layer(model, target) for model in models.values()):
            known = _short_names(name for layers in by_part.values() for name in layers)
            refusal = f"no layer that trains is named {target}. {_guess(target, known)}There are {some_of(known, 40)}."
            raise UsageError(refusal, _TARGETS)
    for part, layers in by_part.items():
        if lora.targets == [EVERY_LINEAR_LAYER]:
            chosen = [name for name, layer in layers.items() if isinstance(layer, nn.Linear)]
        else:
            chosen = [name for name in layers if any(ends_in(name, target) for target in lora.targets)]
        if not chosen:
            choices = some_of(_short_names(layers), 40)
            raise UsageError(f"none of them is a layer of the {part}. Add some of {choices}.", _TARGETS)
        adapt_layers(models[part], chosen, lora, seed, has_values=not known_shapes())


def adapt_layers(model: nn.Module, layers: list[str], lora: LoraSpec, seed: int, has_values: bool = True) -> None:
    """Adapts exactly these layers of a pipeline's part."""
    torch.manual_seed(seed)
    config = method_of(lora).config(lora, target_modules=layers)
    inject_adapter_in_model(config, model, low_cpu_mem_usage=not has_values)
    _fill_meta_with_zeros(model)


def _fill_meta_with_zeros(model: nn.Module) -> None:
    """Gives values to an adapter of shapes only. Expanded zeros take no time or memory, and can be saved as a trial."""
    for parameter in model.parameters():
        if parameter.is_meta:
            zeros = torch.zeros(()).expand(parameter.shape)
            torch.utils.swap_tensors(parameter, nn.Parameter(zeros, parameter.requires_grad))


def adapted_component(base: Pretrained, adapted: nn.Module) -> Component:
    """The component of an adapted model, in which the modules that train whole start from the base's values."""
    _share_copies(base)
    origins = base.component().origins
    for original, copy in _trained_copies(adapted):
        if original in origins and copy is not None:
            origins[copy] = origins[original]
            if isinstance(copy, nn.Parameter):
                make_placeholder(copy, original.dtype)
    return Component(adapted, origins, base.read)


def inherit_lora_settings(
    lora: LoraSpec,
    rank: int,
    alpha: float,
    adapted: Collection[str],
    left_out: Collection[str],
    whole: Iterable[str] = (),
) -> LoraSpec:
    """The spec's section with the shape of the adapter of `lora.init`, which it may repeat and must not contradict.

    `adapted` names the layers that have an adapter, and `left_out` those that all-linear would add to them.
    """
    targets = _short_names(adapted)
    if lora.targets == [EVERY_LINEAR_LAYER]:
        same_layers = not left_out
    else:
        matches = [(name, target) for name in adapted for target in lora.targets if ends_in(name, target)]
        same_layers = {name for name, _ in matches} == set(adapted) and {t for _, t in matches} == set(lora.targets)
    whole = sorted(whole)
    trains_the_same = all(any(ends_in(name, ending) for name in whole) for ending in lora.also_train)
    for key, agrees, decided in (
        ("rank", "rank" not in lora.model_fields_set or lora.rank == rank, rank),
        ("alpha", lora.alpha in (None, alpha), alpha),
        ("targets", not lora.targets or same_layers, some_of(targets, 12)),
        ("also_train", trains_the_same, some_of(whole) or "none"),
    ):
        if not agrees:
            raise UsageError(f"the adapter of lora.init decides this, and has {decided}. Remove it.", f"lora.{key}")
    return lora.but(rank=rank, alpha=alpha, targets=targets, also_train=whole)


def ends_in(name: str, ending: str) -> bool:
    return f".{name}".endswith(f".{ending}")


def has_layer(model: nn.Module, target: str) -> bool:
    """Whether `target` names a layer of this part that a diffusers LoRA can adapt."""
    return any(ends_in(name, target) for name in _adaptable(model))


def is_mixer(module: nn.Module) -> bool:
    """Whether this is a state-space layer, whose kernels read its weights directly."""
    return bool(re.search("Mamba|Mixer", type(module).__name__))


def routers_in(modules: dict[str, nn.Module]) -> list[str]:
    """The modules that choose each token's experts."""

    def is_router(name: str) -> bool:
        parent, _, last = name.rpartition(".")
        if last == "gate":  # Many other things have a gate.
            return f"{parent}.experts" in modules
        return last in ("router", "router_gate")

    return list(filter(is_router, modules))


def unadaptable(modules: dict[str, nn.Module]) -> list[str]:
    """The linear layers that take no adapter: routers that return more than a product, and Mamba's `out_proj`."""
    subclasses = {type(m): m for m in modules.values() if isinstance(m, nn.Linear) and type(m) is not nn.Linear}
    unusual = {kind for kind, layer in subclasses.items() if not _acts_linear(layer)}
    mixers = [name for name, module in modules.items() if is_mixer(module)]
    routers = [name for name, module in modules.items() if type(module) in unusual]
    return routers + [f"{name}.out_proj" for name in mixers if f"{name}.out_proj" in modules]


def _drop_router_parameters(config: LoraConfig, model: nn.Module) -> None:
    """Where experts are fused, peft makes the router's weight a target too, and `exclude_modules` does not stop it."""
    convert_peft_config_for_transformers(config, model, None)
    if config.target_parameters:
        config.target_parameters -= {"gate.weight"}


def _acts_linear(layer: nn.Linear) -> bool:
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):  # A router's noise must not shift the seed.
            return layer(layer.weight.new_zeros(1, 3, layer.in_features)).shape == (1, 3, layer.out_features)
    except (AttributeError, RuntimeError, TypeError, ValueError):
        return False


def _share_copies(base: Pretrained) -> None:
    """Makes one parameter again of the copies that peft has made for each name of a shared tensor."""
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
            with_weights = (name for name, module in modules.items() if list(module.parameters(recurse=False)))
            known = sorted({name.rpartition(".")[2] for name in with_weights})
            refusal = f"the model has no module named {ending}. {_guess(ending, known)}It has {some_of(known, 30)}."
            raise UsageError(refusal, key)
        matched += found
    return matched


def _adaptable(model: nn.Module) -> dict[str, nn.Module]:
    layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, nn.Linear | nn.Conv2d)}
    return {name: layer for name, layer in layers.items() if layer.weight.requires_grad}


def _short_names(layers: Iterable[str]) -> list[str]:
    """The layers as `lora.targets` would name them: `q_proj`, `fc1`, or `to_out.0` for a member of a list."""
    paths = (layer.split(".") for layer in layers)
    return sorted({".".join(path[-2:]) if path[-1].isdigit() else path[-1] for path in paths})


def _guess(target: str, known: list[str]) -> str:
    return "".join(f"Did you mean {close}? " for close in difflib.get_close_matches(target, known, 1))
