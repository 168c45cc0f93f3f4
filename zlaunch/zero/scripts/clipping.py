"""Clips as the script does.

accelerate has DeepSpeed update the weights within `backward`, before the script can say how it clips. Here the update
waits for the script's `clip_grad_norm_` or `optimizer.step()`, or else for the next use of the weights.
"""

import math
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import DeepSpeedEngineWrapper, DeepSpeedOptimizerWrapper

from zlaunch.compat import wrap
from zlaunch.errors import ZlaunchError
from zlaunch.progress import Progress
from zlaunch.zero.internals import whole
from zlaunch.zero.scripts.meetings import Call, Meetings


class Clipping:
    def __init__(self, meetings: Meetings, progress: Progress) -> None:
        self._meetings = meetings
        self._progress = progress
        self._follows_script = False  # false if the spec, a DeepSpeed config or the Trainer's arguments set the limit
        self._waiting: Any = None  # the engine whose update is due
        self._limit = 0.0
        self._updates_since_step = 0
        self._has_noted = False
        meetings.before_using_weights = self._update

    def wrap_torch(self) -> None:
        """Call it before the script imports the function by name."""
        for module in (torch.nn.utils, torch.nn.utils.clip_grad):
            wrap(module, "clip_grad_norm_", self._clip)

    def install(self) -> None:
        wrap(Accelerator, "prepare", self._prepare)
        wrap(Accelerator, "clip_grad_norm_", self._clip_through_accelerator)
        wrap(DeepSpeedEngineWrapper, "backward", self._backward)
        wrap(DeepSpeedOptimizerWrapper, "step", self._step)

    def _prepare(self, stock: Any, accelerator: Any, *objects: Any, **options: Any) -> Any:
        plugin = accelerator.state.deepspeed_plugin
        if plugin and plugin.is_auto("gradient_clipping") and any(isinstance(one, torch.nn.Module) for one in objects):
            plugin.deepspeed_config["gradient_clipping"] = 0.0
            self._follows_script = True
        return stock(accelerator, *objects, **options)

    def _backward(self, stock: Any, wrapper: Any, loss: Any, sync_gradients: bool = True, **options: Any) -> None:
        if not self._follows_script or not sync_gradients:
            stock(wrapper, loss, sync_gradients, **options)
            return
        self._update()  # before the boundary is set for the next one
        wrapper.engine.set_gradient_accumulation_boundary(True)
        wrapper.engine.backward(loss, **options)
        self._waiting = wrapper.engine

    def _clip_through_accelerator(self, stock: Any, accelerator: Any, *args: Any, **options: Any) -> Any:
        return self._clip(lambda *given, **named: stock(accelerator, *given, **named), *args, **options)

    def _clip(self, stock: Any, parameters: Any, max_norm: float, norm_type: float = 2, *args: Any, **kw: Any) -> Any:
        if (engine := self._waiting) is None:
            return stock(parameters, max_norm, norm_type, *args, **kw)
        if float(norm_type) != 2:
            raise ZlaunchError(f"The script clips with norm_type={norm_type}. DeepSpeed clips by the 2-norm alone.")
        if max_norm != math.inf:
            self._limit = float(max_norm)
        self._meetings.meet(Call.TRAINING, "update")
        return torch.as_tensor(engine.get_global_grad_norm() if engine.was_step_applied() else math.inf)

    def _step(self, _stock: Any, _optimizer: Any) -> None:
        if self._waiting is not None:
            self._meetings.meet(Call.TRAINING, "update")
        if self._updates_since_step > 1 and not self._has_noted:
            self._has_noted = True
            self._progress.note(
                f"The script calls backward {self._updates_since_step} times for one optimizer.step(), and DeepSpeed "
                "updates the weights after each. To accumulate, use `with accelerator.accumulate(model)`."
            )
        self._updates_since_step = 0

    def _update(self) -> None:
        if (engine := self._waiting) is not None:
            self._waiting = None
            whole.set_clipping(engine, self._limit)
            engine.step()
            self._limit = 0.0
            self._updates_since_step += 1
