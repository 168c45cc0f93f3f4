"""An engine's gradients between the backward passes and the update, for scripts that decide when that comes."""

import math
from collections.abc import Callable
from typing import Any

import deepspeed
import torch
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.utils import combine_grad_norm_groups, is_invalid_grad_norm
from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3
from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer

from zlaunch.compat import patch, wrap


def has_zero_optimizer(engine: Any) -> bool:
    """Whether the engine has a ZeRO optimizer, which the rest of this module needs."""
    return isinstance(engine.optimizer, DeepSpeedZeroOptimizer | DeepSpeedZeroOptimizer_Stage3)


def on_plain_backward(callback: Callable[[Any], None]) -> None:
    """Calls back with each engine that a `loss.backward()` reaches."""

    def begin(stock: Any, engine: Any) -> None:
        if not engine._running_engine_backward:
            callback(engine)
        stock(engine)

    wrap(deepspeed.DeepSpeedEngine, "_backward_prologue", begin)


def finish_accumulating(engine: Any) -> None:
    """Does what the last backward pass would have, had it been known as the last. Below stage 3, none may follow."""
    engine.set_gradient_accumulation_boundary(True)
    stage = engine.zero_optimization_stage()
    if stage == 1:
        engine.allreduce_gradients()
    else:
        engine.optimizer.finalize_gradient_accumulation_boundary()
    if stage == 3:
        engine.optimizer._fill_missing_grad_partitions()


def norm(engine: Any) -> float:
    """The global gradient norm. The call is collective, and must follow `finish_accumulating`."""
    optimizer = engine.optimizer
    if engine.zero_optimization_stage() == 3:
        scaled = combine_grad_norm_groups(optimizer._get_norm_groups())
    else:
        optimizer._wait_for_offload_copies()
        scaled = optimizer.scaled_global_norm()
    return math.inf if is_invalid_grad_norm(scaled) else float(scaled) / optimizer.loss_scale


def scale(engine: Any, factor: float) -> None:
    """Multiplies the accumulated gradients, at stage 3 only."""
    for buffer in engine.optimizer.grad_partitions_flat_buffers.values():
        buffer.mul_(factor)


def apply(engine: Any, limit: float) -> None:
    """Clips and updates, after `finish_accumulating`. A clipping limit in the engine's config overrides `limit`."""
    if not engine.gradient_clipping():
        patch(engine.optimizer, "clip_grad", 0.0 if limit == math.inf else limit)
    engine.step()
    get_accelerator().synchronize()  # The stream that gathers does not wait for the one that wrote.


def discard(engine: Any, has_overflowed: bool) -> None:
    """Clears the gradients by DeepSpeed's only way, as after an overflow. Only a real one lowers the loss scale."""
    optimizer = engine.optimizer
    if has_overflowed:
        optimizer.loss_scaler.update_scale(True)
    if engine.zero_optimization_stage() == 3:
        optimizer._overflow_clean_up(optimizer.loss_scale)
        return
    checks = optimizer.check_grad_overflow
    patch(optimizer, "check_grad_overflow", True)
    patch(optimizer, "check_overflow", lambda **_: patch(optimizer, "overflow", True))
    patch(optimizer, "_update_scale", lambda _overflow: None)
    with torch.no_grad():
        optimizer.step()
    del optimizer.check_overflow, optimizer._update_scale
    optimizer.check_grad_overflow = checks
    optimizer.overflow = False
