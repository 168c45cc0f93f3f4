"""The one module that the engine sees."""

from collections.abc import Callable, Mapping
from typing import Any, Self

from torch import nn

from zlaunch.weights.component import Component, trains


class Root(nn.ModuleDict):
    """Holds every model by name. Partitioned weights can be used only inside its forward, so that runs any work."""

    def __init__(self, components: Mapping[str, Component]) -> None:
        super().__init__({name: component.module for name, component in components.items()})
        self._in_eval_mode = [module for component in components.values() for module in component.in_eval_mode]

    def forward(self, work: Callable[[], Any]) -> Any:
        return work()

    def train(self, mode: bool = True) -> Self:
        """Frozen models stay in eval mode, with their dropout off."""
        self.training = mode
        for model in self.values():
            model.train(mode and trains(model))
        for module in self._in_eval_mode:
            module.training = False
        return self
