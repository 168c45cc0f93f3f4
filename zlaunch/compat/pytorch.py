"""torch's private names, and the calls that differ between its versions."""

import inspect
import os
import signal
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.elastic.agent.server.api import RunResult, WorkerGroup, WorkerSpec, WorkerState
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs
from torch.distributed.elastic.multiprocessing.subprocess_handler import SubprocessHandler
from torch.nn.attention.varlen import varlen_attn
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from zlaunch.compat import patch, patched

__all__ = ["BatchNorm", "TorchDispatchMode", "tree_leaves", "tree_map_only"]

GROUPED_MM = torch.ops.aten._grouped_mm.default
UNSAFE_VIEW = torch.ops.aten._unsafe_view.default
SIGNALS_VARIABLE = "TORCHELASTIC_SIGNALS_TO_HANDLE"  # the signals on which the elastic agent ends the ranks at once

# The kernel takes shared key heads in every version. Since 2.12, a check in front of it must be told of them.
_GQA: dict[str, Any] = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}


def varlen_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    bounds: torch.Tensor,
    longest: int,
    scale: float | None,
    window: int | None = None,
) -> torch.Tensor:
    """Causal flash attention within each packed sequence, on tensors of shape (tokens, heads, width).

    `key` and `value` may have fewer heads. `bounds` holds 0 and each sequence's end, as int32 on the device.
    With a `window`, a token sees that many tokens, itself included, as with transformers' `sliding_window`.
    """
    left = -1 if window is None else window - 1
    attended: Any = varlen_attn(
        query, key, value, bounds, bounds, longest, longest, scale=scale, window_size=(left, 0), **_GQA
    )
    return attended


def set_torch_function(tensor_class: Any, handler: Callable[..., Any] | None) -> None:
    """Sets a tensor subclass's `__torch_function__`. With no handler, torch treats it as a plain tensor."""
    tensor_class.__torch_function__ = staticmethod(handler) if handler else torch._C._disabled_torch_function_impl


def without_torch_function() -> AbstractContextManager[None]:
    return torch._C.DisableTorchFunctionSubclass()


def storage_users(tensor: torch.Tensor) -> int:
    """The number of tensors that share this tensor's memory, itself included."""
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) - 1


def all_gather_flat(part: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
    """Every rank's flat `part`, end to end. torch 2.13 renamed this collective."""
    gather = dist.all_gather_single if hasattr(dist, "all_gather_single") else dist.all_gather_into_tensor
    whole = part.new_empty(dist.get_world_size() * len(part)) if out is None else out
    gather(whole, part)
    return whole


def is_in_backward_pass() -> bool:
    return torch._C._current_graph_task_id() != -1


def tensor_version(tensor: torch.Tensor) -> int:
    """A number that grows whenever this tensor, or a view of it, is changed in place."""
    return tensor._version


def autograd_nodes(tensor: torch.Tensor) -> set[Any]:
    """The nodes of the graph that computed this tensor."""
    seen: set[Any] = set()
    waiting: list[Any] = [tensor.grad_fn]
    while waiting:
        node = waiting.pop()
        if node and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return seen


def set_parameter(module: torch.nn.Module, name: str, parameter: torch.nn.Parameter) -> None:
    """Replaces a module's parameter. `setattr` would first read the old one, which makes ZeRO-3 gather it."""
    module._parameters[name] = parameter


def persistent_buffers(root: torch.nn.Module) -> dict[str, torch.Tensor]:
    """The buffers that `state_dict` would hold, under each of their names. It reads no parameter."""
    return {
        f"{path}.{name}".removeprefix("."): buffer
        for path, module in root.named_modules(remove_duplicate=False)
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False)
        if name not in module._non_persistent_buffers_set
    }


def operator_schema(operator: Any) -> torch.FunctionSchema:
    return operator._schema


def checkpoint_offset(tensor: torch.Tensor) -> int:
    """Where a tensor's storage begins in the file from which `torch.load` put it on the meta device."""
    return int(vars(tensor.untyped_storage())["_checkpoint_offset"])


def starting_ranks_with(start: Callable[[dict[str, str]], Any]) -> AbstractContextManager[None]:
    """Has the elastic agent give each rank's environment to `start`, and start the rank itself if that returns None."""
    stock = SubprocessHandler._popen
    return patched(SubprocessHandler, "_popen", lambda handler, args, env: start(env) or stock(handler, args, env))


def watched_agent(
    spec: WorkerSpec, watch: Callable[[dict[int, int]], None], shutdown_seconds: int
) -> LocalElasticAgent:
    """torch's elastic agent: it makes the rendezvous, starts the ranks, and ends any left when `watch` is over.

    `watch` gets the process id of each rank, and must also wait for the other nodes. The agent's own monitor would
    end a hung rank before that could be asked where it stands.
    """
    agent = LocalElasticAgent(spec, DefaultLogsSpecs(log_dir=os.devnull))
    stock_shutdown = agent._shutdown

    def monitor(group: WorkerGroup) -> RunResult:
        pids: dict[int, Any] = {worker.global_rank: worker.id for worker in group.workers}
        watch(pids)
        return RunResult(WorkerState.SUCCEEDED, return_values=dict.fromkeys(pids))

    def shutdown(death_sig: signal.Signals = signal.SIGTERM, **options: Any) -> None:
        """torch 2.11 has no `shutdown_timeout`, and would wait 30 seconds before it kills a rank."""
        if agent._pcontext:
            agent._pcontext.close(death_sig, shutdown_seconds)
        stock_shutdown(death_sig, **options)

    patch(agent, "_monitor_workers", monitor)
    patch(agent, "_exit_barrier", lambda: None)
    patch(agent, "_shutdown", shutdown)
    return agent
