"""Every use of a name that DeepSpeed does not promise to keep, and a few of torch's. `compat/versions.py` lists all."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from importlib import import_module
from typing import Any

import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator

from zlaunch.compat import patch, patched

SAVED_COUNTERS = ("global_steps", "global_samples", "skipped_steps")  # An engine's checkpoint holds these.
COORDINATOR = "_PartitionedParameterCoordinator"  # before its private names
_COORDINATION = ("reset_step", "trace_prologue", "record_module", "fetch_sub_module", "release_sub_module")


def allow_cpu_ranks() -> None:
    # Otherwise start-up probes every op, and then compiles shm_comm for about a minute.
    patch(import_module("deepspeed.comm.torch"), "build_shm_op", lambda: None)
    # DeepSpeed asks for fp16 instructions that few CPUs have. torch runs fp16 without them.
    patch(get_accelerator(), "is_fp16_supported", lambda: True)
    # Each reduction of gradients asks for this, and DeepSpeed would run numactl each time.
    patch(get_accelerator(), "device_count", cache(get_accelerator().device_count))


def import_muon_uncompiled() -> None:
    """Every engine imports DeepSpeed's Muon, whose decorators take a second to load torch's compiler. None uses it."""
    with patched(import_module("deepspeed.runtime.compiler"), "compile", lambda: lambda function: function):
        import_module("deepspeed.runtime.zero.muon.muon_optimizer")


def limit_waits_in_new_groups(timeout: timedelta) -> None:
    """DeepSpeed reduces gradients in a clone of the world group, which would get torch's default timeout."""
    backend = import_module("deepspeed.comm.torch").TorchBackend
    patch(backend, "new_group", lambda _backend, ranks: dist.new_group(ranks, timeout))


def allow_gloo_on_gpus() -> None:
    """For gloo, DeepSpeed copies a collective's CUDA tensors to the host, and then all of them back.

    The output of its reduce-scatter is a view of the input, whose old values would then replace the sums.
    """
    backend = import_module("deepspeed.comm.torch").TorchBackend
    stock = backend.reduce_scatter_tensor

    def reduce_scatter(self: Any, output_tensor: torch.Tensor, input_tensor: torch.Tensor, **options: Any) -> Any:
        return stock(self, output_tensor, input_tensor.clone(), **options)

    patch(backend, "reduce_scatter_tensor", reduce_scatter)


def coordinator_of(engine: Any) -> Any:
    """What gathers, prefetches and releases the weights at stage 3."""
    # An engine that does not train has the offload object in its optimizer's place.
    return getattr(engine.optimizer, "parameter_offload", engine.optimizer).get_param_coordinator()


@contextmanager
def without_gathering(engine: Any) -> Iterator[None]:
    """Inside, the engine's hooks do nothing, so its record of the modules' order stays that of the other ranks."""
    coordinator = coordinator_of(engine)
    for name in _COORDINATION:
        patch(coordinator, name, lambda *_, **__: None)
    try:
        yield
    finally:
        for name in _COORDINATION:
            delattr(coordinator, name)


def is_partitioned(parameter: torch.Tensor) -> bool:
    return hasattr(parameter, "ds_id")


def step_device(optimizer: torch.optim.Optimizer, parameter: torch.Tensor) -> torch.device:
    """The device on which torch's optimizers keep a parameter's `step`."""
    is_fused = any(optimizer.defaults.get(option) for option in ("fused", "capturable"))
    return parameter.device if is_fused else torch.device("cpu")
