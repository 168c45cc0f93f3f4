"""Folds a LoRA into its base, one tensor at a time and in fp32. peft does the arithmetic."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping

import torch
from peft.tuners.lora import LoraLayer, ParamWrapper
from torch import nn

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


def _changed_by(layer: LoraLayer) -> list[nn.Parameter]:
    if isinstance(layer, ParamWrapper):
        return [layer.get_param()]
    inner = layer.get_base_layer()
    return [inner.weight, inner.bias] if layer.lora_bias.get(ADAPTER) else [inner.weight]
