"""Finds the layers and parameters that a spec names, by name or by a pattern after `re:`, and freezes them."""

import difflib
import re
from collections.abc import Callable, Collection, Iterable, Mapping

import torch
from peft.tuners.lora import ParamWrapper
from peft.utils import ModulesToSaveWrapper
from torch import nn
from transformers import AutoModelForCausalLM, PreTrainedModel

from zlaunch.adapters.methods import adapter_layers
from zlaunch.errors import UsageError, some_of
from zlaunch.models.component import trains
from zlaunch.models.pretrained import Pretrained
from zlaunch.progress import Progress
from zlaunch.spec.patterns import PATTERN, is_pattern
from zlaunch.spec.schema import LoraSpec, Spec

FREEZE = "train.freeze"
_LAYER_NUMBER = re.compile(r"\b\d|\\d(?![+*])")  # The digit of `fc1` is none, and `\d+` fits any.


def ends_in(name: str, ending: str) -> bool:
    return f".{name}".endswith(f".{ending}")


def names_layer(entry: str, name: str) -> bool:
    """Whether an entry of `lora.targets` or `lora.also_train` selects the module of this full name."""
    return bool(re.search(entry.removeprefix(PATTERN), name)) if is_pattern(entry) else ends_in(name, entry)


def short_names(layers: Iterable[str]) -> list[str]:
    """The layers as `lora.targets` would name them: `q_proj`, `fc1`, or `to_out.0` for a member of a list."""
    paths = (layer.split(".") for layer in layers)
    return sorted({".".join(path[-2:]) if path[-1].isdigit() else path[-1] for path in paths})


def guess(name: str, known: list[str]) -> str:
    return "".join(f"Did you mean {close}? " for close in difflib.get_close_matches(name, known, 1))


def no_match(entry: str, kind: str, names: Iterable[str], key: str) -> UsageError:
    """The refusal of an entry that selects nothing. It shows one full name of each sort."""
    sorts = {re.sub(r"\d+", "", name): name for name in reversed(list(names))}
    parts = sorted({part for name in sorts.values() for part in name.split(".")})
    advice = f"{'' if is_pattern(entry) else guess(entry, parts)}They are named like"
    return UsageError(f"{entry} matches no {kind}. {advice} {some_of(reversed(sorts.values()), 14)}.", key)


def renamer(source: Pretrained, target: Pretrained) -> Callable[[str], str]:
    """What a name in one class of a vision-language model is in the other."""

    def decoder_and_head(model: PreTrainedModel) -> tuple[str, str]:
        names = {module: name for name, module in model.named_modules()}
        return names[model.get_input_embeddings()].rpartition(".")[0], names[model.get_output_embeddings()]

    prefixes = dict(zip(decoder_and_head(source.module), decoder_and_head(target.module), strict=True))

    def renamed(name: str) -> str:
        old = next((old for old in prefixes if f"{name}.".startswith(f"{old}.")), None)
        return name if old is None else prefixes[old] + name.removeprefix(old)

    return renamed


def full_class(base: Pretrained) -> Pretrained | None:
    """The whole vision-language model, if `base` is its class for text alone. Results and patterns use its names."""
    is_for_text = base.model_class is AutoModelForCausalLM and not base.is_declared_class
    with torch.random.fork_rng(devices=[]):  # Building it must not shift the adapter's seed.
        return base.in_other_class() if is_for_text else None


def published_names(base: Pretrained) -> Callable[[str], str]:
    """What a name in `base` is in the class that its config names."""
    full = full_class(base)
    return renamer(base, full) if full else str


def matched_by_patterns(entries: list[str], base: Pretrained, names: Collection[str], key: str) -> list[str]:
    """Those `names` that the patterns among `entries` select. Each pattern must select some."""
    if not (patterns := list(filter(is_pattern, entries))):
        return []
    published = dict(zip(map(published_names(base), names), names, strict=True))
    for pattern in patterns:
        if not any(names_layer(pattern, name) for name in published):
            raise no_match(pattern, "layer that can take it", published, key)
    return [name for known, name in published.items() if any(names_layer(pattern, known) for pattern in patterns)]


def for_fewer_layers(spec: Spec, models: list[nn.Module]) -> tuple[LoraSpec | None, list[str]]:
    """`lora` and `train.freeze` for a rehearsal's miniature of `models`, without what may count their layers."""

    def counts(entry: str) -> bool:
        return bool(_LAYER_NUMBER.search(entry.replace("[0-9]", r"\d")))

    def kept(entries: list[str]) -> list[str]:
        return [entry for entry in entries if not (is_pattern(entry) and counts(entry))]

    freeze = [entry for entry in spec.train.freeze if not counts(entry)]
    if not (lora := spec.lora):
        return None, freeze
    if (targets := kept(lora.targets)) != lora.targets:
        layers = [_target_name(*item) for model in models for item in adapter_layers(model).items()]
        targets += sorted({_in_every_block(name) for name in layers if not any(names_layer(t, name) for t in targets)})
    return lora.but(targets=targets, also_train=kept(lora.also_train)), freeze


def _target_name(name: str, layer: nn.Module) -> str:
    is_fused = isinstance(layer, ParamWrapper) and layer.parameter_name != "weight"
    return f"{name.replace('.base_layer', '')}.{layer.parameter_name}" if is_fused else name


def _in_every_block(name: str) -> str:
    """A pattern for the layers of this kind. A short name would also stand for fused experts."""
    inner = re.split(r"\.\d+\.", name)[1:] or short_names([name])
    return rf"{PATTERN}\b{re.escape(inner[-1])}$"


class Frozen:
    """The parameters that `train.freeze` selects, which no longer require grad. Make it before adding an adapter.

    A shared tensor is frozen if any of its names is selected. `elsewhere` names parameters that are not loaded.
    """

    def __init__(
        self,
        entries: list[str],
        models: Iterable[nn.Module],
        published: Callable[[str], str] = str,
        elsewhere: Iterable[str] = (),
    ) -> None:
        self._models = list(models)
        named = [item for model in self._models for item in model.named_parameters(remove_duplicate=False)]
        known = dict.fromkeys([*(published(name) for name, _ in named), *elsewhere])
        selected: set[str] = set()
        for entry in entries:
            if not (found := {name for name in known if _names_parameter(entry, name)}):
                raise no_match(entry, "parameter", known, FREEZE)
            selected |= found
        self.tensors: Mapping[torch.Tensor, str] = {value: name for name, value in named if published(name) in selected}
        self.through_ties = [name for name, value in named if value in self.tensors and published(name) not in selected]
        for tensor in self.tensors:
            tensor.requires_grad_(False)

    @classmethod
    def of(cls, base: Pretrained, entries: list[str], progress: Progress) -> "Frozen":
        full = full_class(base) if entries else None
        frozen = cls(entries, [base.module], renamer(base, full), full.shapes) if full else cls(entries, [base.module])
        if random := [name for name in frozen.tensors.values() if name in base.fresh]:
            raise UsageError(f"{random[0]} starts from random values, so it must train. Leave it out.", FREEZE)
        if frozen.through_ties:
            progress.note(f"train.freeze also holds {some_of(frozen.through_ties)}, which is tied to what it names.")
        return frozen

    def layers_of(self, model: nn.Module) -> list[str]:
        """The layers that a new LoRA must leave alone. Fused experts go by their parameter's name."""
        named = model.named_parameters(remove_duplicate=False)
        return [name.removesuffix(".weight") for name, value in named if value in self.tensors and value.ndim > 1]

    def check(self) -> None:
        """Refuses the models, once they have their adapters, if nothing trains or something frozen would."""
        if not self.tensors:
            return
        if not any(map(trains, self._models)):
            raise UsageError("it freezes every weight, so nothing would train. Leave some out.", FREEZE)
        for model in self._models:
            for name, layer in adapter_layers(model).items():
                weight = layer.get_param() if isinstance(layer, ParamWrapper) else layer.get_base_layer().weight
                if weight in self.tensors:
                    raise UsageError(f"{name} already has an adapter, all of which trains. Leave it out.", FREEZE)
            for name, module in model.named_modules():
                if isinstance(module, ModulesToSaveWrapper) and self.tensors.keys() & set(module.parameters()):
                    raise UsageError(
                        f"{name} is to train whole, for lora.also_train, lora.init or new tokens. Leave it out.", FREEZE
                    )


def _names_parameter(entry: str, name: str) -> bool:
    """A pattern is not tried on the names of modules, where one that says "all but" would always match."""
    return names_layer(entry, name) if is_pattern(entry) else f".{entry}." in f".{name}."
