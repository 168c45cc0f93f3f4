"""Folds a LoRA into its base, one tensor at a time and in fp32. peft does the arithmetic."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping

import torch
from peft.tuners.lora import LoraLayer, ParamWrapper
from torch import nn

from zlaunch.errors import UsageError
from zlaunch.weights.lora import ADAPTER
from zlaunch.weights.stored import Stored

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
