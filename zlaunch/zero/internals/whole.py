"""What an unchanged script needs of ZeRO-3: whole values of parameters, hooks, and resharding of its checkpoints."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.zero.parameter_offload import DeepSpeedZeRoOffload
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus
from deepspeed.utils import safe_get_local_fp32_param, safe_set_local_fp32_param
from torch import nn

from zlaunch.compat import wrap
from zlaunch.compat.pytorch import all_gather_flat, storage_users
from zlaunch.errors import ZlaunchError, some_of
from zlaunch.tensors.reader import UnreadableWeights
from zlaunch.tensors.training_state import LazyTensor, ZeroShards, read_structure
from zlaunch.zero.internals import SAVED_COUNTERS, step_device

_FIRST_MODEL_FILE = "zero_pp_rank_0_mp_rank_00_model_states.pt"
_MODULE_STATE = ("_original_parameters", "_external_params", "all_parameters", "pre_bwd_fn", "post_bwd_fn", "to_empty")


def device() -> torch.device:
    return torch.device(get_accelerator().current_device_name())


def is_gathered(parameter: Any) -> bool:
    return parameter.ds_status == ZeroParamStatus.AVAILABLE


def is_persistent_and_idle(parameter: Any) -> bool:
    return getattr(parameter, "ds_persist", False) and not parameter.ds_active_sub_modules


def gather(parameter: Any, in_fp32: bool) -> torch.Tensor:
    """All-gathers a copy, unseen by DeepSpeed. With `in_fp32`, a parameter that trains gives its master weights."""
    local = safe_get_local_fp32_param(parameter) if in_fp32 and _has_master(parameter) else parameter.ds_tensor
    return all_gather_flat(local.detach().to(device()))[: parameter.ds_numel].view(parameter.ds_shape)


def gather_in_place(parameter: Any) -> None:
    """All-gathers the parameter. DeepSpeed frees it again after its module's next pass, or at the update."""
    if parameter.ds_status == ZeroParamStatus.NOT_AVAILABLE:
        parameter.all_gather()


def write(parameter: Any, whole: torch.Tensor) -> None:
    """Takes this rank's slice of a value that all ranks have."""
    size = len(parameter.ds_tensor)
    rank = dist.get_rank()
    local = whole.detach().flatten()[rank * size : (rank + 1) * size]
    local = nn.functional.pad(local, (0, size - len(local)))
    parameter.ds_tensor.copy_(local)
    if _has_master(parameter):
        master = safe_get_local_fp32_param(parameter).detach()
        # A 16-bit copy of the master weights must not round them.
        safe_set_local_fp32_param(parameter, torch.where(master.to(local.dtype) == local, master, local))
    if is_gathered(parameter):
        parameter.data.copy_(whole)
    get_accelerator().synchronize()  # The stream that gathers does not wait for the one that wrote.


def checksum(values: torch.Tensor) -> int:
    """A sum that shows changes in place. torch counts no change that is made through `.data`."""
    integers = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[values.element_size()]
    return int(values.flatten().view(integers).sum())


class Held:
    """A parameter that is whole on this rank, whatever it is on the others.

    `values` is its data, or else its master weights, which a script under mixed precision takes it to be.
    """

    def __init__(self, parameter: Any, whole: torch.Tensor, is_master: bool) -> None:
        self.parameter = parameter
        self.is_master = is_master
        # A copy, since a collective may keep its output, which would pass for a view of the script's.
        self.values = whole.to(parameter.device, torch.float32 if is_master else parameter.dtype, copy=True)
        self._first_checksum = self._last_checksum = checksum(self.values)
        self._data = parameter.data
        self._status = parameter.ds_status
        parameter.data = self.values.to(parameter.dtype)
        parameter.ds_status = ZeroParamStatus.AVAILABLE

    def reconcile(self) -> None:
        """Carries a change of `values` over to the parameter's data, or the other way."""
        data = self.parameter.data
        if not is_gathered(self.parameter):
            return
        if not self.is_master:
            self.values = data
            return
        if checksum(self.values) != self._last_checksum:
            data.copy_(self.values)
        else:
            self.values.copy_(torch.where(self.values.to(data.dtype) == data, self.values, data))
        self._last_checksum = checksum(self.values)

    def has_changed(self) -> bool:
        self.reconcile()
        return checksum(self.values) != self._first_checksum

    def is_unused(self) -> bool:
        """Whether the script has neither changed it nor kept a view of it."""
        return not self.has_changed() and storage_users(self.values) == (1 if self.is_master else 2)

    def release(self) -> torch.Tensor | None:
        """Returns the value if the script has changed it."""
        if not is_gathered(self.parameter):
            return None
        changed = self.values if self.has_changed() else None
        self.parameter.data = self._data
        self.parameter.ds_status = self._status
        return changed


def unpartition(parameter: nn.Parameter, whole: torch.Tensor) -> None:
    """Makes a plain parameter of one that no engine has."""
    parameter.data = whole.to(parameter.device, parameter.dtype)
    for name, value in list(vars(parameter).items()):
        if name.startswith("ds_") or callable(value):
            delattr(parameter, name)


@contextmanager
def gathering_on_access(model: nn.Module) -> Iterator[None]:
    """Inside, a weight that is read outside its own module is gathered, as it is within the root's forward pass."""
    tables: list[Any] = [module._parameters for module in model.modules() if hasattr(module._parameters, "_in_forward")]
    for table in tables:
        table._in_forward = True
    try:
        yield
    finally:
        for table in tables:
            table._in_forward = False


def plain_module_state(state: dict[str, Any]) -> dict[str, Any]:
    """A module's attributes without the hooks of DeepSpeed and zlaunch, to be pickled or copied."""
    state = {name: value for name, value in state.items() if not name.startswith("ds_") and name not in _MODULE_STATE}
    state["_parameters"] = dict(state["_parameters"].items())
    for kind in ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks"):
        hooks = state[kind].items()
        state[kind] = type(state[kind])((key, hook) for key, hook in hooks if not _is_ours(hook))
    return state


def on_partitioned_module(callback: Callable[[nn.Module], None]) -> None:
    """Calls back for each module that is built under `zero.Init`."""

    def build(stock: Any, init: Any, module: nn.Module) -> None:
        stock(init, module)
        callback(module)

    wrap(deepspeed.zero.Init, "_post_init_method", build)


def before_gathering_for_a_module(callback: Callable[[], None]) -> None:
    def gather_for(stock: Any, offload: Any, module: nn.Module) -> Any:
        callback()
        return stock(offload, module)

    wrap(DeepSpeedZeRoOffload, "pre_sub_module_forward_function", gather_for)


def wrap_consolidation(wrapper: Callable[..., Any]) -> Any:
    """Wraps the gathering behind `Accelerator.get_state_dict` and the Trainer's saves. Returns the stock method."""
    stock = deepspeed.DeepSpeedEngine._zero3_consolidated_16bit_state_dict
    wrap(deepspeed.DeepSpeedEngine, "_zero3_consolidated_16bit_state_dict", wrapper)
    return stock


def _has_master(parameter: Any) -> bool:
    return parameter.requires_grad and hasattr(parameter, "_z3_optimizer")


def _is_ours(hook: Any) -> bool:
    return (getattr(hook, "__module__", None) or "").startswith(("deepspeed.", "zlaunch."))


def ranks_that_wrote(folder: Path) -> int | None:
    """The world size of a DeepSpeed checkpoint. It is None unless that is of stage 3, and can be read safely."""
    try:
        return read_structure(folder / _FIRST_MODEL_FILE)["dp_world_size"]
    except UnreadableWeights:
        return None


def load_resharded(engine: Any, folder: Path, with_optimizer: bool) -> dict[str, Any]:
    """Loads a stage 3 checkpoint of another number of ranks. Returns rank 0's state, with what the script added."""
    shards = ZeroShards(folder)
    state = read_structure(folder / _FIRST_MODEL_FILE)
    optimizer = engine.optimizer
    trained = {engine.param_names[parameter]: parameter for group in optimizer.fp16_groups for parameter in group}
    shapes = {name: tuple(shape) for group in state["param_shapes"] for name, shape in group.items()}
    if differing := shapes.items() ^ {name: tuple(parameter.ds_shape) for name, parameter in trained.items()}.items():
        raise ZlaunchError(f"{folder} trained other weights than this script does: {some_of(sorted(dict(differing)))}.")

    optimizer.checkpoint_event_prologue()
    files = [next(folder.glob(f"*zero_pp_rank_{rank}_mp_rank_00_optim_states.pt")) for rank in range(shards.ranks)]
    saved = {file: read_structure(file)["optimizer_state_dict"] for file in files}
    for name, group, start in _places(shapes, saved[files[0]]["fp32_flat_groups"], shards.ranks):
        parameter = trained[name]
        index, offset, size = optimizer.grad_position[optimizer.get_param_id(parameter)]
        master = optimizer.fp32_partitioned_groups_flat[index]
        weights = [LazyTensor(file, shard["fp32_flat_groups"][group]) for file, shard in saved.items()]
        master.data[offset : offset + size] = _local_slice(weights, start, parameter.ds_numel)
        states = [shard["optimizer_state_dict"]["state"].get(group, {}) for shard in saved.values()]
        target = optimizer.optimizer.state[master]
        for key, value in states[0].items() if with_optimizer else ():
            if not torch.is_tensor(value):
                target[key] = value
            elif not value.ndim:
                target[key] = LazyTensor(files[0], value).read().to(step_device(optimizer.optimizer, master))
            elif value.shape == weights[0].meta.shape and value.is_floating_point():
                if key not in target:
                    target[key] = torch.zeros_like(master)
                moments = [LazyTensor(file, stored[key]) for file, stored in zip(files, states, strict=True)]
                target[key][offset : offset + size] = _local_slice(moments, start, parameter.ds_numel)
            else:
                raise ZlaunchError(
                    f"The optimizer's `{key}` in {folder} is tied to the {shards.ranks} ranks that wrote it. Resume on "
                    "as many, or start a new run from the weights, which `zlaunch export` gives."
                )
    for index in range(len(optimizer.fp32_partitioned_groups_flat)):
        optimizer._reassign_or_swap_out_partitioned_parameters(index)
    for name, parameter in engine.module.named_parameters():
        if name in shards.layout and name not in trained:
            write(parameter, shards.read(name))
    for name, buffer in engine.module.named_buffers():
        if name in shards.layout:
            buffer.copy_(shards.read(name))
    get_accelerator().synchronize()  # The stream that gathers does not wait for the one that wrote.
    optimizer.checkpoint_event_epilogue()

    if with_optimizer:
        stored_groups = saved[files[0]]["optimizer_state_dict"]["param_groups"]
        for settings, stored in zip(optimizer.optimizer.param_groups, stored_groups, strict=True):
            settings.update({key: value for key, value in stored.items() if key in ("lr", "initial_lr")})
        if engine.lr_scheduler:
            engine.lr_scheduler.load_state_dict(state["lr_scheduler"])
    for counter in SAVED_COUNTERS:
        setattr(engine, counter, state[counter])
    return state


def _places(shapes: dict[str, Any], flats: list[torch.Tensor], ranks: int) -> Iterator[tuple[str, int, int]]:
    """Yields each parameter's name, its flat tensor in a rank's file, and its start there."""
    group = start = 0
    for name, shape in shapes.items():
        while start == len(flats[group]):
            group += 1
            start = 0
        yield name, group, start
        start += math.ceil(math.prod(shape) / ranks)


def _local_slice(flats: list[LazyTensor], start: int, elements: int) -> torch.Tensor:
    """This rank's slice of a parameter, read from `flats`, which has a tensor for each rank that wrote."""
    size = math.ceil(elements / dist.get_world_size())
    stored_size = math.ceil(elements / len(flats))
    values = torch.zeros(size)
    first = dist.get_rank() * size
    for rank, flat in enumerate(flats):
        low, high = max(first, rank * stored_size), min(first + size, (rank + 1) * stored_size, elements)
        if low < high:
            flat.read_into(values[low - first : high - first], start + low - rank * stored_size)
    return values
