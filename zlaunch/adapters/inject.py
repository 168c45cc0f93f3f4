"""Adds a new adapter to a model that is not loaded yet.

A peft adapter wraps a transformers model in a `PeftModel`. A diffusers LoRA goes into a pipeline's parts in place.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import filterfalse
from typing import Any

import torch
from peft import LoraConfig, get_peft_model, inject_adapter_in_model
from peft.tuners.tuners_utils import check_target_module_exists
from peft.utils import ModulesToSaveWrapper
from peft.utils.transformers_weight_conversion import convert_peft_config_for_transformers
from torch import nn
from transformers.pytorch_utils import Conv1D

from zlaunch.adapters.dora import magnitudes_as_placeholders, with_magnitudes
from zlaunch.adapters.lokr import make_trainable
from zlaunch.adapters.methods import ADAPTER, adapter_layers, is_adapter_tensor, layers_pattern, method_of
from zlaunch.adapters.selection import ends_in, guess, matched_by_patterns, names_layer, no_match, short_names
from zlaunch.errors import UsageError, some_of
from zlaunch.models.component import Component, make_placeholder
from zlaunch.models.pretrained import Pretrained
from zlaunch.registry import EVERY_LINEAR_LAYER
from zlaunch.spec.patterns import is_pattern
from zlaunch.spec.schema import LoraSpec
from zlaunch.tensors.reader import known_shapes

_TARGETS = "lora.targets"
_ALSO_TRAIN = "lora.also_train"
_CONVOLUTION_BLOCKS = ("ResnetBlock2D", "Downsample2D", "Upsample2D")


def add_peft_adapter(base: Pretrained, lora: LoraSpec, task_type: str | None, left_alone: list[str]) -> Component:
    """Adapts a transformers model, apart from the modules and fused experts named in `left_alone`."""
    modules = dict(base.module.named_modules())
    with_weights = [name for name, module in modules.items() if list(module.parameters(recurse=False))]
    also_train = _plain(lora.also_train) + matched_by_patterns(lora.also_train, base, with_weights, _ALSO_TRAIN)
    whole = _matching(also_train, modules, _ALSO_TRAIN)
    head = next((name for name, module in modules.items() if module is base.module.get_output_embeddings()), "")
    trained = [f"{module}.{name}" for module in whole for name, _ in modules[module].named_parameters()]
    trains_tie = any(map(base.is_tied, trained))
    # peft keeps a tie only if it is told the head's name, and copies a shared tensor only where it is named.
    sharers = [other for name in trained for other in base.inseparable_from(name)]
    holders = [other.rpartition(".")[0] for other in sharers if other not in trained]
    holders += [head] if trains_tie and head not in whole else []
    every_linear = lora.targets == [EVERY_LINEAR_LAYER]
    routers = routers_in(modules) if every_linear and not lora.routers else []
    spared = [] if lora.frozen_experts else left_alone
    left_alone = list(dict.fromkeys([*left_alone, *(unadaptable(modules) if every_linear else ()), *routers]))
    named = [] if every_linear else _plain(lora.targets)
    candidates = _candidates(modules) if any(map(is_pattern, lora.targets)) else []
    matched = matched_by_patterns(lora.targets, base, candidates, _TARGETS)
    config = method_of(lora).config(
        lora,
        task_type=task_type,
        target_modules=EVERY_LINEAR_LAYER if every_linear else named + [name for name in matched if name in modules],
        target_parameters=[name for name in matched if name not in modules] or None,
        exclude_modules=_within(left_alone) or None,
        modules_to_save=list(dict.fromkeys([*also_train, *holders])) or None,
        **({"ensure_weight_tying": True} if trains_tie else {}),  # Not every method has the key.
    )
    experts = _fused_experts(modules)
    bare_weights = [*experts, *set(routers_in(modules)).difference(routers)]
    chooses_experts = experts and (matched or any(map(re.compile(_within(spared)).fullmatch, bare_weights)))
    try:
        if routers:
            _drop_router_parameters(config, base.module)
        if chooses_experts:
            convert_peft_config_for_transformers(config, base.module, None)
            _matching([name for name in named if name in config.target_modules], modules, _TARGETS)
            _spare_experts(config, base.module, modules, spared)
        full_names = config.target_modules
        with magnitudes_as_placeholders():
            # A model of shapes only needs no values, but peft would lose a tie without them.
            adapted = get_peft_model(base.module, config, low_cpu_mem_usage=bool(known_shapes()) and not trains_tie)
    except (ValueError, TypeError) as error:
        _matching(named, modules, _TARGETS)
        raise UsageError(f"peft can't add this LoRA ({str(error)[:400]}). {_advice(error, lora)}", "lora") from error
    if chooses_experts and not isinstance(full_names, str):
        config.target_modules = full_names  # peft has shortened them, and would then load them for every expert.
    # peft passes over a name that matches nothing. It has by now taken out those that it maps to fused experts.
    _matching([name for name in named if name in config.target_modules], modules, _TARGETS)

    _fill_meta_with_zeros(adapted)
    component = adapted_component(base, adapted)
    copies: dict[torch.Tensor, torch.Tensor] = {}
    for original, copy in _trained_copies(adapted):
        if copy is None or copies.setdefault(original, copy) is not copy:
            raise UsageError(
                f"peft can't train {base.name_of(original)} whole and keep this model's head tied to its embedding. "
                "Take it out of lora.also_train, or fine-tune in full.",
                _ALSO_TRAIN,
            )
    return component


def add_diffusers_lora(models: Mapping[str, nn.Module], lora: LoraSpec, seed: int) -> None:
    """Adapts those layers of a pipeline's parts that require grad. Afterwards, only the adapter requires grad."""
    by_part = {part: _adaptable(model) for part, model in models.items()}
    every = [name for layers in by_part.values() for name in layers]
    for target in lora.targets:
        if target != EVERY_LINEAR_LAYER and not any(has_layer(model, target) for model in models.values()):
            if is_pattern(target):
                raise no_match(target, "layer that trains", every, _TARGETS)
            known = short_names(every)
            refusal = f"no layer that trains is named {target}. {guess(target, known)}There are {some_of(known, 40)}."
            raise UsageError(refusal, _TARGETS)
    if lora.conv_rank and not any(set(convolution_layers(models[part])) & set(by_part[part]) for part in models):
        raise UsageError("nothing that trains has blocks of convolutions, as a UNet does. Remove it.", "lora.conv_rank")
    for part, layers in by_part.items():
        if lora.targets == [EVERY_LINEAR_LAYER]:
            chosen = [name for name, layer in layers.items() if isinstance(layer, nn.Linear)]
        else:
            chosen = [name for name in layers if any(names_layer(target, name) for target in lora.targets)]
        if lora.conv_rank:
            wanted = {*chosen, *convolution_layers(models[part])}
            chosen = [name for name in layers if name in wanted]
        if not chosen:
            choices = some_of(short_names(layers), 40)
            raise UsageError(f"none of them is a layer of the {part}. Add some of {choices}.", _TARGETS)
        adapt_layers(models[part], chosen, lora, seed, has_values=not known_shapes())


def adapt_layers(model: nn.Module, layers: list[str], lora: LoraSpec, seed: int, has_values: bool = True) -> None:
    """Adapts exactly these layers of a pipeline's part."""
    if lora.method == "dora":
        raise UsageError(
            f"a diffusion model takes a plain LoRA or a LoKr: zlaunch can't write {lora.method} so that ComfyUI is "
            "sure to compute what was trained. Remove it.",
            "lora.method",
        )
    torch.manual_seed(seed)
    config = method_of(lora).config(lora, target_modules=layers)
    if lora.conv_rank and (convolutions := [name for name in layers if is_convolution(model.get_submodule(name))]):
        config.rank_pattern = {layers_pattern(convolutions): lora.conv_rank}
        config.alpha_pattern = {layers_pattern(convolutions): lora.conv_alpha or lora.conv_rank}
    inject_adapter_in_model(config, model, low_cpu_mem_usage=not has_values)
    _fill_meta_with_zeros(model)
    if lora.method == "lokr":
        for layer in adapter_layers(model).values():
            make_trainable(layer)


def convolution_layers(model: nn.Module) -> list[str]:
    """The layers that `lora.conv_rank` adds. As in kohya, all those of a UNet's residual and scaling blocks."""
    blocks = {name: block for name, block in model.named_modules() if type(block).__name__ in _CONVOLUTION_BLOCKS}
    inside = (item for name, block in blocks.items() for item in block.named_modules(prefix=name))
    layers = (name for name, layer in inside if isinstance(layer, nn.Linear | nn.Conv2d))
    return [name.removesuffix(".base_layer") for name in layers if not is_adapter_tensor(name)]


def is_convolution(layer: nn.Module) -> bool:
    """Whether `lora.conv_rank` is this layer's rank. A convolution of 1 x 1 is a linear layer."""
    return isinstance(layer, nn.Conv2d) and layer.kernel_size != (1, 1)


def _fill_meta_with_zeros(model: nn.Module) -> None:
    """Gives values to an adapter of shapes only. Expanded zeros take no time or memory, and can be saved as a trial."""
    for parameter in model.parameters():
        if parameter.is_meta:
            zeros = torch.zeros(()).expand(parameter.shape)
            torch.utils.swap_tensors(parameter, nn.Parameter(zeros, parameter.requires_grad))


def adapted_component(base: Pretrained, adapted: nn.Module) -> Component:
    """The component of an adapted model, whose magnitudes and whole modules start from the base's values."""
    _share_copies(base)
    origins = base.component().origins
    for original, copy in _trained_copies(adapted):
        if original in origins and copy is not None:
            origins[copy] = origins[original]
            if isinstance(copy, nn.Parameter):
                make_placeholder(copy, original.dtype)
    return with_magnitudes(Component(adapted, origins, base.read))


def inherit_lora_settings(
    lora: LoraSpec,
    rank: int,
    alpha: float,
    adapted: Collection[str],
    left_out: Collection[str],
    whole: Iterable[str] = (),
    **variant: Any,
) -> LoraSpec:
    """The spec's section with the shape of the adapter of `lora.init`, which it may repeat and must not contradict.

    `adapted` names the layers that have an adapter, and `left_out` those that all-linear would add to them.
    `variant` has the further keys that the adapter decides.
    """
    targets = short_names(adapted)
    if lora.targets == [EVERY_LINEAR_LAYER]:
        same_layers = not left_out
    else:
        matches = [(name, target) for name in adapted for target in lora.targets if names_layer(target, name)]
        same_layers = {name for name, _ in matches} == set(adapted) and {t for _, t in matches} == set(lora.targets)
    whole = sorted(whole)
    trains_the_same = all(any(names_layer(entry, name) for name in whole) for entry in lora.also_train)
    shape = {"rank": rank, **variant}
    for key, agrees, decided in (
        *((key, key not in lora.model_fields_set or getattr(lora, key) == its, its) for key, its in shape.items()),
        ("alpha", lora.alpha in (None, alpha), alpha),
        ("targets", not lora.targets or same_layers, some_of(targets, 12)),
        ("also_train", trains_the_same, some_of(whole) or "none"),
    ):
        if not agrees:
            shown = "none" if decided is None else decided
            raise UsageError(f"the adapter of lora.init decides this, and has {shown}. Remove it.", f"lora.{key}")
    return lora.but(**shape, alpha=alpha, targets=targets, also_train=whole)


def has_layer(model: nn.Module, target: str) -> bool:
    """Whether `target` names a layer of this part that a diffusers LoRA can adapt."""
    return any(names_layer(target, name) for name in _adaptable(model))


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


def _fused_experts(modules: dict[str, nn.Module]) -> list[str]:
    """The parameters that hold a layer's weights for all experts at once."""
    holders = {name: module for name, module in modules.items() if name.endswith("experts")}
    named = (item for name, module in holders.items() for item in module.named_parameters(name, recurse=False))
    return [name for name, parameter in named if parameter.ndim == 3]


def _candidates(modules: dict[str, nn.Module]) -> list[str]:
    """What a pattern among the targets chooses from. Convolutions are left out, as kernels read their weights."""
    unfit = set(unadaptable(modules))
    layers = [name for name, module in modules.items() if isinstance(module, nn.Linear | Conv1D | nn.Embedding)]
    return [name for name in layers if name not in unfit] + _fused_experts(modules)


def _spare_experts(config: LoraConfig, model: nn.Module, modules: dict[str, nn.Module], spared: list[str]) -> None:
    """`exclude_modules` does not reach fused experts, and a short name stands for them too. So all get full names."""
    targeted = config.target_parameters or ()
    parameters = [name for name, _ in model.named_parameters() if any(ends_in(name, end) for end in targeted)]
    config.target_parameters = set(filterfalse(re.compile(_within(spared)).fullmatch, parameters))
    if not isinstance(config.target_modules, str):
        config.target_modules = {name for name in modules if check_target_module_exists(config, name)}


def _within(names: list[str]) -> str:
    """A pattern for these names, and for all that is inside them."""
    return rf"({'|'.join(map(re.escape, names))})(\..*)?" if names else ""


def _advice(error: Exception, lora: LoraSpec) -> str:
    if method_of(lora).dropout_key in str(error):
        return "Fused experts take no dropout: set lora.dropout to 0, or name other lora.targets."
    if "ParamWrapper" in str(error) and lora.method != "lora":
        return f"Fused experts take no {lora.method}: add experts to train.freeze, or name other lora.targets."
    if "exclude" in str(error):
        return "Name lora.targets that train.freeze and train.components leave to train."
    return "Name other lora.targets."


def _plain(entries: list[str]) -> list[str]:
    return [entry for entry in entries if not is_pattern(entry)]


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
            refusal = f"the model has no module named {ending}. {guess(ending, known)}It has {some_of(known, 30)}."
            raise UsageError(refusal, key)
        matched += found
    return matched


def _adaptable(model: nn.Module) -> dict[str, nn.Module]:
    """peft can't merge a LoRA of a grouped convolution, such as Sana has."""
    layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, nn.Linear | nn.Conv2d)}
    return {name: one for name, one in layers.items() if one.weight.requires_grad and getattr(one, "groups", 1) == 1}
