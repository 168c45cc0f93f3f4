"""What `Engine` needs of DeepSpeed's optimizers, which lay their state out differently at each ZeRO stage.

The hooks at the end find the moment in a backward pass at which all of a block's gradients exist.
"""

import inspect
from abc import ABC, abstractmethod
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakSet

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.bf16_optimizer import BF16_Optimizer
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus
from deepspeed.runtime.zero.partitioned_param_coordinator import ZeRoTraceMode
from deepspeed.utils import set_z3_leaf_module
from torch import nn
from torch.utils.hooks import RemovableHandle

from zlaunch.compat import patch
from zlaunch.compat.pytorch import all_gather_flat, is_in_backward_pass
from zlaunch.models.component import trains
from zlaunch.tensors.checkpoint import span
from zlaunch.zero.internals import SAVED_COUNTERS, is_partitioned

_SCALER_STATE = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")
_COORDINATOR = "_PartitionedParameterCoordinator"  # before its private names
_TRACE = ("__trace_mode", "__submodule_order", "__param_order", "__step_id_module_fetched_for")


class Piece(NamedTuple):
    """The part of a flattened parameter that this rank optimizes. It may be empty."""

    master: int  # its number among `masters`
    start: int  # in that
    elements: range  # of the parameter

    def view(self, flat: torch.Tensor) -> torch.Tensor:
        """Its values in its master, or in anything laid out like that."""
        return flat.data[self.start : self.start + len(self.elements)]


class Stage(ABC):
    """One ZeRO stage. It is made before the models are loaded, and every method may be collective."""

    engine: Any  # DeepSpeed's

    @abstractmethod
    def add_block(self, block: nn.Module) -> None:
        """Has a block's gradients reduced together, so that ranks may take different paths in it, as experts do."""

    @abstractmethod
    def place(self, parameter: nn.Parameter) -> None:
        """Gives every rank its part of rank 0's values."""

    def start(self, root: nn.Module, make_engine: Callable[[], Any]) -> None:
        self.engine = make_engine()
        if self._scaler:
            # Otherwise it raises a bare Exception in the middle of a step.
            patch(self._scaler, "raise_error_at_min_scale", False)

    def forward_context(self) -> AbstractContextManager[None]:
        return nullcontext()

    def use_trace(self, key: Hashable) -> None:  # noqa: B027 (only stage 3 prefetches)
        """Says which order of modules the next passes have. Passes of one key should all have the same."""

    @abstractmethod
    def optimized_parameters(self) -> set[nn.Parameter]: ...

    @abstractmethod
    def is_unreduced(self, parameter: nn.Parameter) -> bool:
        """Whether the last backward pass left this parameter's gradient unreduced."""

    @abstractmethod
    def masters(self) -> list[torch.Tensor]:
        """This rank's fp32 copy of what trains, in a few flat tensors."""

    @abstractmethod
    def piece(self, parameter: nn.Parameter) -> Piece:
        """Finds a parameter in `masters`. The ranks' pieces of it follow each other."""

    @abstractmethod
    def stored_slice(self, parameter: nn.Parameter, values: torch.Tensor) -> torch.Tensor:
        """From the values of this rank's piece, those that it writes to a checkpoint, the same at every stage."""

    @abstractmethod
    def compute_with_masters(self) -> None:
        """Passes a change of `masters` on to the weights that the models use."""

    @abstractmethod
    def keep_gathered(self, parameters: Iterable[nn.Parameter]) -> None: ...

    @abstractmethod
    def release(self) -> None:
        """Frees the weights that were gathered or prefetched."""

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        """torch's optimizer inside DeepSpeed's. It need not be the one that was given: DeepSpeed rebuilds Adagrad."""
        return self.engine.optimizer.optimizer

    def optimizer_states(self) -> list[tuple[dict[str, Any], torch.Tensor]]:
        """Each of `masters`, after the optimizer's dictionary for it. Most optimizers fill that at the first update."""
        return [(self.optimizer.state[master], master) for master in self.masters()]

    @contextmanager
    def without_updating(self) -> Iterator[None]:
        """Inside, DeepSpeed makes its whole step, which is what clears the gradients, but torch's optimizer idles."""
        counters = {name: getattr(self.engine, name) for name in (*SAVED_COUNTERS, "micro_steps")}
        loss_scale = self.loss_scale_state()
        vars(self.optimizer)["step"] = lambda: None
        yield
        del self.optimizer.step
        vars(self.engine).update(counters)
        self.set_loss_scale_state(loss_scale)

    @contextmanager
    def without_updating_those_of(self, components: Collection[str]) -> Iterator[None]:
        """Inside, torch's optimizer passes over these models, as it would over weights that have no gradient.

        DeepSpeed gives it zeros for them, on which momentum and weight decay would still move them.
        """
        optimizer = self.optimizer
        stock = optimizer.step

        def step() -> None:
            hidden = [(group, group["params"]) for group in optimizer.param_groups if group["component"] in components]
            for group, _ in hidden:
                group["params"] = []
            stock()
            for group, masters in hidden:
                group["params"] = masters

        vars(optimizer)["step"] = step
        try:
            yield
        finally:
            del optimizer.step

    def is_at_min_loss_scale(self) -> bool:
        return bool(self._scaler and self._scaler.cur_scale <= self._scaler.min_scale)

    def loss_scale_state(self) -> dict[str, int | float]:
        return {name: getattr(self._scaler, name) for name in _SCALER_STATE} if self._scaler else {}

    def set_loss_scale_state(self, state: dict[str, int | float]) -> None:
        for name in self.loss_scale_state():
            patch(self._scaler, name, state[name])

    @property
    def _scaler(self) -> Any:
        return self.engine.optimizer.loss_scaler if self.engine.fp16_enabled() else None


class Replicated(Stage):
    """Stages 1 and 2: every rank has the whole weights, and optimizes one stretch of them, laid end to end."""

    def __init__(self) -> None:
        self._in_blocks: set[nn.Parameter] = set()
        self._unreduced: set[nn.Parameter] = set()

    def add_block(self, block: nn.Module) -> None:
        set_z3_leaf_module(block, True)  # only a mark at these stages, for `Lockstep`
        if trains(block):
            parameters = [parameter for parameter in block.parameters() if parameter.requires_grad]
            self._in_blocks.update(parameters)
            _give_watchable_inputs(block)
            after_last_use(block, partial(self._reduce_in_order, parameters))

    def place(self, parameter: nn.Parameter) -> None:
        """DeepSpeed broadcasts the parameters when it starts."""

    def start(self, root: nn.Module, make_engine: Callable[[], Any]) -> None:
        # The engine would cast every parameter to the training type, a VAE's and QLoRA's scales too.
        frozen = {parameter: parameter.data for parameter in root.parameters() if not parameter.requires_grad}
        for parameter, values in frozen.items():
            dist.broadcast(values.view(-1).view(torch.uint8), src=0)
            parameter.data = values.new_empty(1)
        super().start(root, make_engine)
        for parameter, values in frozen.items():
            parameter.data = values
        optimizer = self.engine.optimizer
        self._is_bf16 = isinstance(optimizer, BF16_Optimizer)  # stage 1 has another class for it, with other names
        groups = optimizer.bf16_groups if self._is_bf16 else optimizer.bit16_groups
        self._group_of = {parameter: index for index, group in enumerate(groups) for parameter in group}
        if not self._is_bf16:
            self._process = optimizer.process_gradients
            patch(optimizer, "process_gradients", self._process_unless_in_a_block)

    def optimized_parameters(self) -> set[nn.Parameter]:
        return set(self._group_of)

    def is_unreduced(self, parameter: nn.Parameter) -> bool:
        return parameter in self._unreduced

    def masters(self) -> list[torch.Tensor]:
        optimizer = self.engine.optimizer
        return optimizer.fp32_groups_flat_partition if self._is_bf16 else optimizer.single_partition_of_fp32_groups

    def piece(self, parameter: Any) -> Piece:
        mapping = parameter._hp_mapping
        if not mapping:
            return Piece(self._group_of[parameter], 0, range(0))
        in_parameter = mapping.lp_fragment_address
        elements = range(in_parameter.start, in_parameter.start + in_parameter.numel)
        return Piece(self._group_of[parameter], mapping.hp_fragment_address.start, elements)

    def stored_slice(self, parameter: nn.Parameter, values: torch.Tensor) -> torch.Tensor:
        whole = torch.zeros(parameter.numel(), dtype=torch.float32, device=parameter.device)
        elements = self.piece(parameter).elements
        whole[elements.start : elements.stop] = values
        dist.all_reduce(whole)
        stored = span(len(whole), dist.get_rank(), dist.get_world_size())
        return whole[stored.start : stored.stop].to("cpu", copy=True)

    def compute_with_masters(self) -> None:
        self.engine.optimizer.update_lp_params()

    def keep_gathered(self, parameters: Iterable[nn.Parameter]) -> None:
        """The parameters are whole already."""

    def release(self) -> None:
        """Nothing is gathered."""

    def _process_unless_in_a_block(self, parameter: nn.Parameter, group: int) -> None:
        if parameter in self._in_blocks:
            self._unreduced.add(parameter)
        else:
            self._process(parameter, group)

    def _reduce_in_order(self, parameters: list[nn.Parameter]) -> None:
        """DeepSpeed reduces gradients in the order in which they come, and would add up those of different experts."""
        for parameter in parameters:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            if not self._is_bf16:
                self._process(parameter, self._group_of[parameter])
        self._unreduced.difference_update(parameters)


class Partitioned(Stage):
    """Stage 3: each rank holds a slice of every parameter."""

    def __init__(self, config: dict[str, Any]) -> None:
        # DeepSpeed's F.linear keeps the input of every frozen layer, and is slow. `_saving_no_weights` does its job.
        self._config = config | {"zero_optimization": config["zero_optimization"] | {"memory_efficient_linear": False}}
        self._gathers = dist.get_world_size() > 1 or "offload_param" in config["zero_optimization"]
        self._first: Any = None
        self._traces: dict[Hashable, dict[str, Any]] = {}
        self._trace_key: Hashable = None

    def add_block(self, block: nn.Module) -> None:
        """The block becomes a ZeRO-3 leaf, so it is also gathered in one collective."""
        set_z3_leaf_module(block, True)
        _give_watchable_inputs(block)
        if trains(block):
            patch(
                block, "register_full_backward_hook", lambda hook: after_last_use(block, partial(hook, block, (), ()))
            )

    def place(self, parameter: nn.Parameter) -> None:
        """All parameters go through a single `zero.Init`."""
        if self._first is None:
            deepspeed.zero.Init(module=nn.ParameterList([parameter]), config_dict_or_path=self._config)
            self._first = parameter
        else:
            self._first.convert_to_zero_parameters([parameter])

    def use_trace(self, key: Hashable) -> None:
        """DeepSpeed prefetches by one recorded order, and after any other needs two passes to record it anew."""
        coordinator = self.engine.optimizer.parameter_offload.get_param_coordinator()
        if self._trace_key is not None:
            self._traces[self._trace_key] = {name: getattr(coordinator, _COORDINATOR + name) for name in _TRACE}
            unrecorded: list[Any] = [ZeRoTraceMode.INVALID, [], [], defaultdict(deque)]
            blank = dict(zip(_TRACE, unrecorded, strict=True))
            for name, value in self._traces.get(key, blank).items():
                patch(coordinator, _COORDINATOR + name, value)
        self._trace_key = key

    def forward_context(self) -> AbstractContextManager[None]:
        return _saving_no_weights() if self._gathers else nullcontext()

    def optimized_parameters(self) -> set[nn.Parameter]:
        return {parameter for group in self.engine.optimizer.fp16_groups for parameter in group}

    def is_unreduced(self, parameter: nn.Parameter) -> bool:
        return parameter.grad is not None  # DeepSpeed takes each gradient away as it reduces it

    def masters(self) -> list[torch.Tensor]:
        return self.engine.optimizer.fp32_partitioned_groups_flat

    def piece(self, parameter: Any) -> Piece:
        index, start, _ = self.engine.optimizer.grad_position[self.engine.optimizer.get_param_id(parameter)]
        return Piece(index, start, span(parameter.ds_numel, dist.get_rank(), dist.get_world_size()))

    def stored_slice(self, parameter: nn.Parameter, values: torch.Tensor) -> torch.Tensor:
        return values

    def compute_with_masters(self) -> None:
        self.release()
        for index in range(len(self.masters())):
            self.engine.optimizer._reassign_or_swap_out_partitioned_parameters(index)
        get_accelerator().synchronize()  # The stream that gathers does not wait for the one that wrote.

    def keep_gathered(self, parameters: Iterable[Any]) -> None:
        """Frozen parameters stay for good. Those that train stay from their first use until they change.

        No setting of DeepSpeed does this: it lets go of all weights at each update, the persistent ones too.
        """
        self.release()
        offload = self.engine.optimizer.parameter_offload
        kept = list(parameters)
        self._gathers &= len(kept) < len(list(self.engine.module.parameters()))
        partitions = {parameter: parameter.partition for parameter in kept}
        trained = [parameter for parameter in kept if parameter.requires_grad]
        for parameter in kept:
            patch(parameter, "partition", _stay)
            if not parameter.requires_grad:
                _gather_around_its_slice(parameter)
        _leave_out_of_the_live_count(offload.get_param_coordinator(), set(kept))
        others: Any = nn.ParameterList(
            p for p in self.engine.module.parameters() if p.requires_grad or p not in partitions
        )
        others.ds_external_parameters = tuple

        def release_the_others() -> None:
            for parameter in trained:
                patch(parameter, "partition", partitions[parameter])
            offload.get_param_coordinator().release_and_reset_all(others)
            for parameter in trained:
                patch(parameter, "partition", _stay)

        patch(offload, "partition_all_parameters", release_the_others)

    def release(self) -> None:
        self.engine.optimizer.empty_partition_cache()  # The engine's also collects garbage, which takes far longer.


def _stay(*_: Any, **__: Any) -> None:
    pass


def _leave_out_of_the_live_count(coordinator: Any, resident: set[Any]) -> None:
    """DeepSpeed prefetches while its count of gathered elements is under a limit. It would subtract a resident weight
    after each use, and so come to prefetch all the others at once."""
    count, gather, release = (
        _COORDINATOR + name for name in ("__n_available_params", "__all_gather_params", "__release_param")
    )
    stock_gather = getattr(coordinator, gather)
    stock_release = getattr(coordinator, release)

    def gather_uncounted(parameters: Any, *arguments: Any) -> None:
        arriving = (one for one in parameters if one in resident and one.ds_status == ZeroParamStatus.NOT_AVAILABLE)
        patch(coordinator, count, getattr(coordinator, count) - sum(one.ds_numel for one in arriving))
        stock_gather(parameters, *arguments)

    def release_uncounted(parameter: Any, *arguments: Any) -> None:
        if parameter not in resident:
            stock_release(parameter, *arguments)
        elif parameter.partition is not _stay:
            parameter.partition()

    patch(coordinator, gather, gather_uncounted)
    patch(coordinator, release, release_uncounted)


def _gather_around_its_slice(parameter: Any) -> None:
    """The slice becomes a view of the whole, and so takes no memory of its own."""
    local = parameter.ds_tensor
    whole = all_gather_flat(local)
    local.data = whole.view(dist.get_world_size(), len(local))[dist.get_rank()]
    parameter.data = whole[: parameter.ds_numel].view(parameter.ds_shape)
    patch(parameter, "ds_status", ZeroParamStatus.AVAILABLE)


class _ViewOfWeight(NamedTuple):
    parameter: Any
    shape: torch.Size
    stride: tuple[int, ...]
    offset: int


def _saving_no_weights() -> torch.autograd.graph.saved_tensors_hooks:
    """Keeps autograd from holding on to gathered weights.

    An operation may save a view of a weight for the backward pass, as a linear layer does its transpose. That view
    would keep the gathered storage alive after DeepSpeed has released it, and by the end of the pass the whole model's.
    Inside, such a view is saved as its place in the parameter, and is made again from the next gathered copy.
    """
    return torch.autograd.graph.saved_tensors_hooks(_pack, _unpack)


def _pack(tensor: torch.Tensor) -> Any:
    weight = tensor if tensor._base is None else tensor._base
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


def _give_watchable_inputs(block: nn.Module) -> None:
    block.register_forward_pre_hook(_with_positional_inputs, with_kwargs=True)
    if trains(block):
        block.register_forward_pre_hook(_with_differentiable_input)


def after_last_use(block: nn.Module, reduce: Callable[[], None]) -> RemovableHandle:
    """Calls `reduce` in each backward pass, once all of the block's gradients exist.

    torch's backward hook needs the gradient to come through what the block returned, and a hidden state that
    transformers has recorded goes around that. It also fires for each use of a looped block.
    """
    uses: WeakSet[Any] = WeakSet()  # autograd's node for each, which lives as long as its graph

    def reduce_if_last(use: Any) -> None:
        """The backward pass never reaches a use whose output was detached or dropped."""
        use.done_in = torch._C._current_graph_task_id()
        if not any(other.done_in != use.done_in and torch._C._will_engine_execute_node(other) for other in uses):
            reduce()

    def watch(_block: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        places = [at for at, value in enumerate(args) if torch.is_tensor(value) and value.requires_grad]
        if not places or not torch.is_grad_enabled():
            return args
        watched = dict(zip(places, _OnGradients.apply(reduce_if_last, *(args[at] for at in places)), strict=True))
        if not is_in_backward_pass():  # not when a checkpoint is recomputed
            uses.add(watched[places[0]].grad_fn)
        return tuple(watched.get(at, value) for at, value in enumerate(args))

    return block.register_forward_pre_hook(watch)


class _OnGradients(torch.autograd.Function):
    """Passes tensors through, and calls back once their gradients exist."""

    @staticmethod
    def forward(context: Any, callback: Callable[[Any], None], *tensors: torch.Tensor) -> Any:
        context.callback = callback
        context.done_in = None
        context.set_materialize_grads(False)
        return tensors

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> Any:
        context.callback(context)
        return None, *gradients


def _with_positional_inputs(block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """DeepSpeed sees the end of a block's backward pass only by its positional inputs. Without one, a frozen block
    would stay gathered until the step ends."""
    if args or not torch.is_grad_enabled():
        return None
    bound = inspect.signature(block.forward).bind(**kwargs)
    return bound.args, bound.kwargs


def _with_differentiable_input(_block: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """A block's gradients are reduced once those of its inputs exist, so it needs an input that has one."""
    floats = [at for at, value in enumerate(args) if torch.is_tensor(value) and value.is_floating_point()]
    if torch.is_grad_enabled() and floats and not args[floats[0]].requires_grad:
        first = floats[0]
        return (*args[:first], args[first].detach().requires_grad_(), *args[first + 1 :])
    return args
