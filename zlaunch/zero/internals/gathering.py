"""How the weights are gathered at stage 3: for each use of a module, or for good.

DeepSpeed walks all the modules and parameters that it is given, several times a step. So it gets `EngineRoot`, in which
a block is one module with a few flats, and which lacks the resident weights.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, NoReturn, Self

import torch
import torch.distributed as dist
from deepspeed.runtime.zero.parameter_offload import ZeROOrderedDict
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus
from torch import nn
from torch.utils.hooks import RemovableHandle

from zlaunch.compat import patch
from zlaunch.compat.pytorch import all_gather_flat, is_in_backward_pass
from zlaunch.errors import ZlaunchError
from zlaunch.plan.workload import LEAST_BUCKET
from zlaunch.zero.internals import COORDINATOR, coordinator_of, is_partitioned
from zlaunch.zero.internals.flats import Flat, give_watchable_inputs

FlatOf = Mapping[torch.Tensor, Flat]  # by member


def gather_stream(engine: Any) -> Any:
    """The stream on which DeepSpeed gathers and prefetches. It is None on CPU ranks."""
    return getattr(coordinator_of(engine), f"{COORDINATOR}__allgather_stream")


class EngineRoot(nn.Module):
    """The module that DeepSpeed sees in place of `root`. Partitioned weights can be used only inside its forward."""

    root: nn.Module

    def __init__(self, root: nn.Module) -> None:
        super().__init__()
        vars(self)["root"] = root  # not as a child
        self.gathered = nn.ModuleList()  # DeepSpeed gathers the parameters of each for its calls.
        self.whole = nn.ParameterList()  # It finds these as it starts, and never gathers them.
        self.is_running = False

    def forward(self, work: Callable[[], Any]) -> Any:
        self.is_running = True
        try:
            return self.root(work)
        finally:
            self.is_running = False

    def train(self, mode: bool = True) -> Self:
        self.training = mode
        self.root.train(mode)
        return self

    def add_block(self, block: nn.Module, flats: Sequence[Flat]) -> None:
        self.gathered.append(_Block(block, flats))

    def add_all_but(self, blocks: Collection[nn.Module], module: nn.Module) -> None:
        """Adds what `module` has outside these blocks. The weights of a module around them last for the whole pass."""
        if module in blocks or module in self.gathered:
            return
        if any(inner in blocks for inner in module.modules()):
            for parameter in module.parameters(recurse=False):
                self.register_parameter(str(len(self._parameters)), parameter)
            for child in module.children():
                self.add_all_but(blocks, child)
        elif any(True for _ in module.parameters()):
            self.gathered.append(module)

    def gather_on_access(self, modules: Iterable[nn.Module], flat_of: FlatOf, stream: Any) -> None:
        """Makes it safe to read these modules' weights outside their calls. DeepSpeed must have started."""
        for module in modules:
            if module._parameters:
                patch(module, "_parameters", _GatheringOnAccess(module, flat_of, self, stream))


class _Block(nn.Module):
    """Stands for a block, and passes on to it the hooks that DeepSpeed registers here."""

    def __init__(self, block: nn.Module, flats: Sequence[Flat]) -> None:
        super().__init__()
        self._on_block = block.register_forward_pre_hook, block.register_forward_hook
        for number, flat in enumerate(flats):
            self.register_parameter(str(number), flat)
        give_watchable_inputs(block, any(flat.requires_grad for flat in flats))

    def register_forward_pre_hook(self, hook: Any) -> RemovableHandle:  # type: ignore[override]
        return self._on_block[0](lambda _block, inputs: hook(self, inputs))

    def register_forward_hook(self, hook: Any) -> RemovableHandle:  # type: ignore[override]
        return self._on_block[1](lambda _block, inputs, output: hook(self, inputs, output))


class _GatheringOnAccess(ZeROOrderedDict):
    """A module's parameters. DeepSpeed gathers one that is read, but knows no members, and awaits no prefetch."""

    def __init__(self, module: nn.Module, flat_of: FlatOf, root: EngineRoot, stream: Any) -> None:
        super().__init__(module, module._parameters.items())
        self._flat_of = flat_of
        self._root = root
        self._stream = stream

    def __reduce__(self) -> NoReturn:
        name = type(self._parent_module).__name__
        raise ZlaunchError(f"A {name} is partitioned, so a copy would hold no weights. Make the copy before `prepare`.")

    def __getitem__(self, name: str) -> Any:
        parameter: Any = dict.__getitem__(self, name)
        if parameter is None or torch.compiler.is_compiling():
            return parameter
        if not (self._root.is_running or is_in_backward_pass()):
            return parameter
        holder: Any = self._flat_of.get(parameter, parameter)
        status = getattr(holder, "ds_status", ZeroParamStatus.AVAILABLE)
        if status == ZeroParamStatus.INFLIGHT:
            vars(self._root)["ds_inflight_param_registry"].pop(holder).wait()
            if self._stream is not None:  # A single rank has no collective to wait for, only an upload on that stream.
                torch.cuda.current_stream().wait_stream(self._stream)
        if holder is parameter:
            return super().__getitem__(name)
        if status == ZeroParamStatus.NOT_AVAILABLE:
            holder.all_gather()  # It stays until its block has run, or else to the end of the step.
        if self._root.is_running and holder.requires_grad and torch.is_grad_enabled():
            holder.anchor()  # The block's gradients then wait for a use that comes before its call.
        return parameter


class Resident:
    """Partitioned parameters that train, and stay whole at one address. Make it once DeepSpeed has started.

    No setting of DeepSpeed does this: it lets go of all weights at each update, the persistent ones too.
    """

    def __init__(self, parameters: Iterable[Any]) -> None:
        self._wholes: dict[Any, torch.Tensor] = {}  # each with a row for each rank
        ranks = dist.get_world_size()
        for parameter in parameters:
            whole = parameter.ds_tensor
            if ranks > 1 or whole.device != parameter.device:
                whole = self._wholes[parameter] = parameter.new_empty(ranks, len(whole))
            parameter.data = whole.view(-1)[: parameter.ds_numel].view(parameter.ds_shape)
            patch(parameter, "ds_status", ZeroParamStatus.AVAILABLE)
        self._buckets = list(_buckets(self._wholes))
        self.gather()

    def gather(self) -> None:
        """Follows the partitions. Small parameters share a collective, since its latency outweighs a copy."""
        for bucket in self._buckets:
            parts = [parameter.ds_tensor.to(parameter.device, non_blocking=True) for parameter in bucket]
            wholes = [self._wholes[parameter] for parameter in bucket]
            if len(bucket) == 1:
                all_gather_flat(parts[0], wholes[0].view(-1))
            else:
                by_rank = all_gather_flat(torch.cat(parts)).view(len(wholes[0]), -1)
                torch.split_with_sizes_copy(by_rank, [len(part) for part in parts], dim=1, out=wholes)


def _buckets(parameters: Iterable[Any]) -> Iterator[list[Any]]:
    """Lists of one type, each with at most `LEAST_BUCKET` elements or a single parameter."""
    filling: dict[torch.dtype, list[Any]] = {}
    for parameter in parameters:
        bucket = filling.setdefault(parameter.dtype, [])
        if bucket and sum(one.ds_numel for one in (*bucket, parameter)) > LEAST_BUCKET:
            yield bucket
            bucket = filling[parameter.dtype] = []
        bucket.append(parameter)
    yield from filling.values()


class _ViewOfWeight(NamedTuple):
    parameter: Any  # DeepSpeed's
    shape: torch.Size
    stride: tuple[int, ...]
    offset: int


def saving_no_weights(flat_of: FlatOf) -> torch.autograd.graph.saved_tensors_hooks:
    """Keeps autograd from holding on to gathered weights.

    An operation may save a view of a weight for the backward pass, as a linear layer does its transpose. That view
    would keep the gathered storage alive after DeepSpeed has released it, and by the end of the pass the whole model's.
    Inside, such a view is saved as its place in the parameter, and is made again from the next gathered copy.
    """
    return torch.autograd.graph.saved_tensors_hooks(partial(_pack, flat_of), _unpack)


def _pack(flat_of: FlatOf, tensor: torch.Tensor) -> Any:
    base = tensor if tensor._base is None else tensor._base
    weight = flat_of.get(base, base)
    # A view that was taken of an earlier gathered copy is kept as it is.
    if is_partitioned(weight) and weight.dtype == tensor.dtype and weight.untyped_storage() is tensor.untyped_storage():
        offset = int(tensor.storage_offset() - weight.storage_offset())
        return _ViewOfWeight(weight, tensor.shape, tensor.stride(), offset)
    return tensor.detach(), tensor._version


def _unpack(saved: Any) -> torch.Tensor:
    if isinstance(saved, _ViewOfWeight):
        whole = _whole(saved.parameter)
        return whole.as_strided(saved.shape, saved.stride, whole.storage_offset() + saved.offset)
    tensor, version = saved
    if tensor._version != version:  # torch leaves this check to the hooks
        raise RuntimeError(
            f"A tensor of shape {list(tensor.shape)} that the backward pass needs has been modified by an inplace "
            "operation. Change a copy of it instead."
        )
    return tensor


def _whole(parameter: Any) -> torch.Tensor:
    if parameter.ds_status == ZeroParamStatus.AVAILABLE:
        return parameter.data
    # The gradient has come around the module's output, where DeepSpeed would have gathered its weights.
    return all_gather_flat(parameter.ds_tensor.to(parameter.device))
