"""DeepSpeed's update, without the waits for the GPU that it does not need.

At stage 3 the host would wait at the end of each backward pass, and again to read the gradient norm. Here one stream
waits for another instead, and fused AdamW learns of an overflow on the device. With offload the host reads the
gradients itself, so those waits stay, as do those of stages 1 and 2.
"""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.zero import partition_parameters, stage3

from zlaunch.compat import patch, patched, wrap
from zlaunch.zero.internals.gathering import gather_stream

_NORM_ROW = 1024  # values whose squares are summed in fp32


class Update(NamedTuple):
    """Either may be a tensor that the device has yet to compute."""

    norm: float | torch.Tensor  # of the gradients, before clipping
    was_applied: bool | torch.Tensor


class Updater:
    """Make it once DeepSpeed's engine has started."""

    def __init__(self, engine: Any) -> None:
        self._engine = engine
        zero = engine.optimizer
        is_stage_3 = engine.zero_optimization_stage() == 3
        is_on_device = is_stage_3 and not zero.offload_optimizer
        # A subclass may update some weights by itself, and fp16's loss scale is adjusted on the host.
        is_fused_adamw = type(zero.optimizer) is torch.optim.AdamW and bool(zero.optimizer.defaults["fused"])
        self._skips_on_device = is_on_device and is_fused_adamw and not engine.fp16_enabled()
        if is_on_device:
            patch(zero, "_get_norm_groups", self._norm)
        self._streams: list[Any] = []
        if is_stage_3 and not get_accelerator().is_synchronized_device():
            reducing = zero.reduce_and_partition_stream
            self._streams = [reducing, gather_stream(engine)]
            if is_on_device:
                patch(reducing, "synchronize", lambda: torch.cuda.current_stream().wait_stream(reducing))
                for handle in (partition_parameters.NoGatherHandle, partition_parameters.NoGatherCoalescedHandle):
                    wrap(handle, "wait", _without_sync)

    def order_streams(self) -> None:
        """Call it before each forward pass. DeepSpeed's own streams would not wait for the last update.

        It also keeps the gathers from running a whole pass ahead of the computation, and filling the memory.
        """
        for stream in self._streams:
            stream.wait_stream(torch.cuda.current_stream())

    def update(self) -> Update:
        """Clips the gradients and steps the optimizer, unless they have overflowed."""
        engine = self._engine
        with patched(stage3, "is_invalid_grad_norm", self._tell_adamw) if self._skips_on_device else nullcontext():
            engine.step()
        if not engine.was_step_applied():
            return Update(0.0, False)
        norm = engine.get_global_grad_norm()
        return Update(norm, norm.isfinite() if self._skips_on_device else True)

    def _norm(self) -> list[torch.Tensor]:
        """DeepSpeed's norm copies each gradient to fp64, and takes a collective and an upload for each group."""
        total = torch.cat([*map(squares, self._engine.optimizer.grad_partitions_flat_buffers.values())]).sum()
        if dist.get_world_size() > 1:
            dist.all_reduce(total)
        return [total.sqrt()]

    def _tell_adamw(self, norm: torch.Tensor) -> bool:
        """With `found_inf` set, as a GradScaler sets it, the fused kernel changes no weight, moment or count."""
        self._engine.optimizer.optimizer.found_inf = (~norm.isfinite()).float()
        return False


def squares(values: torch.Tensor) -> torch.Tensor:
    """Partial sums of squares, in fp64. One long sum in fp32 would lose digits on a CPU."""
    rows, rest = values.tensor_split([len(values) - len(values) % _NORM_ROW])
    norms = torch.linalg.vector_norm(rows.view(-1, _NORM_ROW), dim=1, dtype=torch.float32)
    return torch.cat([norms, rest.float()]).double().square()


def _without_sync(stock: Callable[..., None], handle: Any, **options: Any) -> None:
    """One rank gathers nothing, and with no offload it copies nothing either."""
    with patched(get_accelerator(), "resolves_data_dependency", lambda: True):
        stock(handle, **options)
