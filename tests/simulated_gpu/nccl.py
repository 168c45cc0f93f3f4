"""NCCL as gloo that takes device tensors alone, and orders its work on streams as ProcessGroupNCCL does."""

import functools
import inspect
import os
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
from torch.utils._pytree import tree_leaves

from tests.simulated_gpu import observer, streams
from tests.simulated_gpu.kernels import on_host

IN_PLACE = ("all_reduce", "broadcast", "reduce")
WITH_AN_OUTPUT = (
    "all_gather", "all_gather_single", "all_gather_into_tensor", "all_to_all_single",
    "reduce_scatter", "reduce_scatter_single", "reduce_scatter_tensor",
)  # fmt: skip

_nccl_groups = set()
_streams = {}  # of each group, for its asynchronous work


def _is_nccl(group):
    return (group or dist.group.WORLD) in _nccl_groups


def _init_process_group(backend=None, *arguments, device_id=None, **options):
    c10d.init_process_group("gloo", *arguments, **options)
    if backend != "gloo":
        _nccl_groups.add(dist.group.WORLD)


def _new_group(ranks=None, timeout=None, backend=None, **options):
    group = c10d.new_group(ranks, timeout, "gloo", **options)
    if backend == "nccl" or (backend is None and _is_nccl(None)):
        _nccl_groups.add(group)
    return group


def _get_backend(group=None):
    return "nccl" if _is_nccl(group) else c10d.get_backend(group)


def _barrier(group=None, **_):
    if _is_nccl(group):
        streams.current_stream().synchronize()
    c10d.all_reduce(torch.zeros(1), group=group)


def _check_for_nccl(tensors):
    if not all(tensor.is_cuda for tensor in tensors):
        raise RuntimeError("No backend type associated with device type cpu")
    if {tensor.device.index for tensor in tensors} != {int(os.environ["LOCAL_RANK"])}:
        raise RuntimeError("Duplicate GPU detected: a tensor is on another rank's GPU")
    if not all(tensor.is_contiguous() for tensor in tensors):
        raise ValueError("Tensors must be contiguous")


def _collective(stock):
    """Each collective writes to its first argument alone. gloo takes device tensors too."""
    signature = inspect.signature(stock)
    written = next(iter(signature.parameters))

    @functools.wraps(stock)
    def call(*arguments, **options):
        given = signature.bind(*arguments, **options).arguments
        group = given.get("group") or dist.group.WORLD
        tensors = list(filter(torch.is_tensor, tree_leaves(list(given.values()))))
        observer.tallies["collective" if _is_nccl(group) else "host collective"] += 1
        if _is_nccl(group):
            _check_for_nccl(tensors)
        elif not any(tensor.is_cuda for tensor in tensors):
            return stock(*arguments, **options)
        stream = streams.current_stream()
        if is_async := given.pop("async_op", False):
            stream = _streams.get(group) or _streams.setdefault(group, streams.Stream())
            stream.wait_stream(streams.current_stream())
        with streams.stream(stream):
            stock(**{name: on_host(value, writes=name == written) for name, value in given.items()})
        done = stream.record_event()
        return SimpleNamespace(wait=lambda *_, **__: done.wait(), is_completed=done.query) if is_async else None

    return call


def install():
    vars(dist).update(
        {name: _collective(getattr(c10d, name)) for name in IN_PLACE + WITH_AN_OUTPUT if hasattr(c10d, name)},
        init_process_group=_init_process_group,
        new_group=_new_group,
        get_backend=_get_backend,
        barrier=_barrier,
        is_nccl_available=lambda: True,
    )
    torch.cuda.nccl.version = lambda: (2, 0, 0)  # torch logs it with the error of any collective
