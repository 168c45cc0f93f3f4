"""A frozen copy of what trains in a model, which can run in its place. The frozen base is not copied."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from zlaunch.compat.pytorch import set_parameter
from zlaunch.weights.component import Component, make_placeholder

SUFFIX = "_at_start"


class Snapshot:
    """Each copy is a parameter of the same module as its original, so it is planned, partitioned and gathered with it.

    Make it before the model is loaded. `dtype` is the type in which the model trains.
    """

    def __init__(self, component: Component, dtype: torch.dtype) -> None:
        self._places = [
            (module, name, parameter)
            for module in component.module.modules()
            for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False)
            if parameter.requires_grad
        ]
        self._copies = {parameter: _frozen_copy(component, parameter, dtype) for _, _, parameter in self._places}
        for module, name, parameter in self._places:
            module.register_parameter(name + SUFFIX, self._copies[parameter])

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        """The two trade names, so ZeRO-3 finds the same parameters in each module either way."""
        for module, name, parameter in self._places:
            set_parameter(module, name, self._copies[parameter])
            set_parameter(module, name + SUFFIX, parameter)
        try:
            yield
        finally:
            for module, name, parameter in self._places:
                set_parameter(module, name, parameter)
                set_parameter(module, name + SUFFIX, self._copies[parameter])


def _frozen_copy(component: Component, parameter: nn.Parameter, dtype: torch.dtype) -> nn.Parameter:
    if parameter not in component.origins:
        return nn.Parameter(parameter.detach().to(dtype, copy=True), requires_grad=False)
    copy = nn.Parameter(torch.empty(parameter.shape, device="meta"), requires_grad=False)
    make_placeholder(copy, parameter.dtype)
    component.origins[copy] = component.origins[parameter]
    return copy
