"""Adds a LoRA to a model that is not loaded yet."""

import difflib
import re
from collections.abc import Iterator
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from peft.tuners.lora import LoraLayer
from peft.utils import ModulesToSaveWrapper
from peft.utils.transformers_weight_conversion import convert_peft_config_for_transformers
from torch import nn

from zlaunch.errors import UsageError, some_of
from zlaunch.spec.schema import EVERY_LINEAR_LAYER, LoraSpec
from zlaunch.weights.component import Component, make_placeholder
from zlaunch.weights.outline import outlines
from zlaunch.weights.pretrained import Pretrained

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
        adapted = get_peft_model(base.module, config, low_cpu_mem_usage=bool(outlines()) and not trains_tie)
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
