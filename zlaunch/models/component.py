"""The models of a job as a task hands them to the engine: built, but with placeholders for their stored weights."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from zlaunch.compat.pytorch import set_parameter

_LARGEST_BUFFER = 1 << 27  # elements
_SNAPSHOT_SUFFIX = "_at_start"


@dataclass
class Component:
    """One model of a job. What requires grad trains.

    `origins` maps each parameter or buffer that is still to be loaded to the name that `read` knows it by. Other
    tensors, such as a new adapter's, hold their real values.
    """

    module: nn.Module
    origins: dict[torch.Tensor, str]
    read: Callable[[str], torch.Tensor]
    is_kept: bool = True  # False for a frozen model that only fills a cache, in `Task.encode`
    is_whole: bool = False  # True for a frozen model whose calls differ between ranks, so that each needs all of it
    in_eval_mode: Collection[nn.Module] = ()  # modules that stay so, though the model trains
    quantized: dict[str, int] = field(default_factory=dict)  # how many weights each scheme holds, the most first
    packed_elements: int = 0  # the codes and scales that stand for those weights
    quantizing_bytes: int = 0  # the most memory that it takes to quantize one of them, on loading
    rate_scales: dict[torch.Tensor, float] = field(default_factory=dict)  # multiples of Adam's learning rate

    @property
    def quantized_parameters(self) -> int:
        return sum(self.quantized.values())

    def blocks(self, root: nn.Module | None = None) -> list[nn.Module]:
        """The repeated layers, each of which is gathered as a whole.

        One that shares a parameter with anything else in `root` is left out, as its gradient would be reduced twice.
        """
        uses = parameter_uses(root or self.module)

        def shares_nothing(block: nn.Module) -> bool:
            inside = parameter_uses(block)
            return bool(inside) and all(uses[parameter] == count for parameter, count in inside.items())

        return [block for block in _repeated(self.module) if shares_nothing(block)]


class Root(nn.ModuleDict):
    """The one module that the engine sees, which holds every model by name.

    Partitioned weights can be used only inside its forward, so that runs any work.
    """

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


def trains(module: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())


def trainable(module: nn.Module, remove_duplicate: bool = True) -> dict[str, nn.Parameter]:
    named = module.named_parameters(remove_duplicate=remove_duplicate)
    return {name: parameter for name, parameter in named if parameter.requires_grad}


def parameter_uses(module: nn.Module) -> Counter[torch.Tensor]:
    return Counter(parameter for _, parameter in module.named_parameters(remove_duplicate=False))


def _repeated(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        # A level of a UNet can be half of the model, and holds blocks of its own.
        is_level = hasattr(child, "resnets") or hasattr(child, "transformer_blocks")
        if isinstance(module, nn.ModuleList) and not isinstance(child, nn.ModuleList | nn.ModuleDict) and not is_level:
            yield child
        else:
            yield from _repeated(child)


class _LargeOnMeta(TorchFunctionMode):
    """Makes very large tensors on the meta device.

    A parameter is allocated before it is registered, and a layer's fused experts can be larger than the machine.
    """

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in (torch.empty, torch.zeros, torch.ones, torch.randn):
            shape = args[0] if args and isinstance(args[0], tuple | list) else args
            if len(shape) > 2 and math.prod(shape) > _LARGEST_BUFFER:
                kwargs = kwargs | {"device": "meta"}
        return function(*args, **kwargs)


@contextmanager
def parameters_on_meta() -> Iterator[None]:
    """Modules built inside get real buffers and meta parameters. Unlike `init_empty_weights`, this keeps ties."""

    def to_meta(_module: nn.Module, _name: str, parameter: nn.Parameter) -> Any:
        return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with nn.modules.module.register_module_parameter_registration_hook(to_meta), _LargeOnMeta():
        yield


def make_placeholder(parameter: nn.Parameter, dtype: torch.dtype) -> None:
    """Turns `parameter` into a `placeholder`, in place."""
    torch.utils.swap_tensors(parameter, placeholder(parameter.shape, dtype, parameter.requires_grad))


def placeholder(shape: Sequence[int], dtype: torch.dtype, requires_grad: bool = False) -> nn.Parameter:
    """One NaN, seen in the full shape.

    It costs no memory and can't be used unnoticed. Unlike a meta tensor it is on the CPU, so that peft gives the
    adapters beside it real values.
    """
    value = torch.full((), torch.nan if dtype.is_floating_point else 0, dtype=dtype)
    return nn.Parameter(value.expand(shape), requires_grad)


def is_placeholder(parameter: nn.Parameter) -> bool:
    """Whether this parameter is a weightless placeholder, or a copy of one."""
    return parameter.numel() > 0 and bool(parameter[(0,) * parameter.ndim].isnan())


class Snapshot:
    """A frozen copy of what trains in a model, which can run in its place. The frozen base is not copied.

    Each copy is a parameter of the same module as its original, so it is planned, partitioned and gathered with it.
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
            module.register_parameter(name + _SNAPSHOT_SUFFIX, self._copies[parameter])

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        """Each copy trades names with its original, so ZeRO-3 finds the same parameters in each module either way."""
        for module, name, parameter in self._places:
            set_parameter(module, name, self._copies[parameter])
            set_parameter(module, name + _SNAPSHOT_SUFFIX, parameter)
        try:
            yield
        finally:
            for module, name, parameter in self._places:
                set_parameter(module, name, parameter)
                set_parameter(module, name + _SNAPSHOT_SUFFIX, self._copies[parameter])


def _frozen_copy(component: Component, parameter: nn.Parameter, dtype: torch.dtype) -> nn.Parameter:
    if parameter not in component.origins:
        return nn.Parameter(parameter.detach().to(dtype, copy=True), requires_grad=False)
    copy = placeholder(parameter.shape, parameter.dtype)
    component.origins[copy] = component.origins[parameter]
    return copy
