"""Accumulates, clips, discards and applies gradients where the script does.

accelerate has DeepSpeed update the weights within `backward`, and ignores the script's clipping, `optimizer.step()` and
`zero_grad()`. Here a backward pass only accumulates, and those calls do what they do in plain PyTorch.
"""

import math
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import deepspeed
import torch
from accelerate import Accelerator
from accelerate.state import GradientState
from accelerate.utils import DeepSpeedEngineWrapper, DeepSpeedOptimizerWrapper
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import register_optimizer_step_pre_hook

from zlaunch.compat import wrap
from zlaunch.errors import ZlaunchError
from zlaunch.progress import Progress
from zlaunch.zero.internals import gradients
from zlaunch.zero.scripts.models import Models, models_in
from zlaunch.zero.scripts.sync_points import Call, SyncPoints
from zlaunch.zero.scripts.weights import WholeWeights

MANY_PASSES = 300  # more than scripts accumulate

_ONE_OPTIMIZER = (
    "DeepSpeed trains with one optimizer. Give it a parameter group for each part, and pass it to one "
    "`accelerator.prepare` with all the models that it trains."
)


@dataclass
class _Accumulated:
    """What is known of an engine's gradients since its last backward pass."""

    norm: float | None = None  # once the script has clipped them
    limit: float = math.inf


class Updates:
    def __init__(self, sync_points: SyncPoints, weights: WholeWeights, models: Models, progress: Progress) -> None:
        self._sync_points = sync_points
        self._weights = weights
        self._models = models
        self._pending: WeakKeyDictionary[Any, _Accumulated] = WeakKeyDictionary()
        self._progress = progress
        self._backward_passes = 0
        self._has_stepped = False

    def wrap_torch(self) -> None:
        """Wraps torch's clipping. Call it before the script imports those functions by name."""
        for module in (torch.nn.utils, torch.nn.utils.clip_grad):
            wrap(module, "clip_grad_norm_", self._clip)
            wrap(module, "clip_grad_value_", self._clip_by_value)

    def install(self) -> None:
        wrap(Accelerator, "prepare", self._prepare)
        wrap(Accelerator, "clip_grad_norm_", _clip_through_accelerator)
        wrap(DeepSpeedEngineWrapper, "backward", self._backward)
        wrap(DeepSpeedOptimizerWrapper, "step", self._step)
        wrap(DeepSpeedOptimizerWrapper, "zero_grad", self._zero_optimizer)
        for owner in (torch.nn.Module, deepspeed.DeepSpeedEngine):
            wrap(owner, "zero_grad", self._zero_model)
        gradients.on_plain_backward(self._accumulate)
        register_optimizer_step_pre_hook(self._before_unprepared_step)

    def check_some_update_was_made(self) -> None:
        """accelerate alone would have trained a script that forgets its steps."""
        if self._backward_passes and not self._has_stepped:
            raise ZlaunchError(
                "The script computed gradients and never applied them, so its model is untrained. Call "
                "`optimizer.step()` after `accelerator.backward`, and check that the data fills one accumulated batch."
            )

    def _prepare(self, stock: Any, accelerator: Any, *objects: Any, **options: Any) -> Any:
        if not (plugin := accelerator.state.deepspeed_plugin):
            return stock(accelerator, *objects, **options)
        optimizers = sum(isinstance(one, Optimizer) for one in objects)
        if optimizers and (earlier := accelerator.deepspeed_engine_wrapped):
            if gradients.has_zero_optimizer(earlier.engine):
                raise ZlaunchError(
                    f"The script prepares a second optimizer. {_ONE_OPTIMIZER} If it is done with the first, call "
                    "`accelerator.free_memory()` in between."
                )
            accelerator.deepspeed_engine_wrapped = None  # or else `backward` would go to that frozen model
        if optimizers > 1:
            raise ZlaunchError(f"The script prepares {optimizers} optimizers. {_ONE_OPTIMIZER}")
        if not any(isinstance(one, torch.nn.Module) for one in objects):
            if optimizers:
                raise ZlaunchError(f"The script prepares its optimizer apart from its model. {_ONE_OPTIMIZER}")
            # Under DeepSpeed, accelerate would hand a scheduler back as it is, to run at another pace.
            objects = tuple(
                accelerator.prepare_scheduler(one) if isinstance(one, LRScheduler) else one for one in objects
            )
            return stock(accelerator, *objects, **options)
        if plugin.is_auto("gradient_clipping"):
            plugin.deepspeed_config["gradient_clipping"] = 0.0
        return stock(accelerator, *objects, **options)

    def _backward(self, stock: Any, wrapper: Any, loss: Any, sync_gradients: bool = True, **options: Any) -> None:
        if gradients.has_zero_optimizer(wrapper.engine):
            self._accumulate(wrapper.engine)
            wrapper.engine.backward(loss, **options)
        else:
            stock(wrapper, loss, sync_gradients, **options)

    def _accumulate(self, engine: Any) -> None:
        """This runs before each backward pass."""
        if not gradients.has_zero_optimizer(engine):
            return
        self._backward_passes += 1
        if self._backward_passes == MANY_PASSES and not self._has_stepped:
            self._progress.note(f"After {MANY_PASSES} backward passes, the script has yet to call `optimizer.step()`.")
        earlier = self._pending.get(engine)
        if earlier and earlier.norm is not None:
            if engine.zero_optimization_stage() < 3:
                raise ZlaunchError(
                    "The script clips its gradients and then adds to them, which needs zero.stage 3. Clip once, just "
                    "before `optimizer.step()`."
                )
            if earlier.norm > earlier.limit:
                gradients.scale(engine, earlier.limit / (earlier.norm + 1e-6))
        self._pending[engine] = _Accumulated()
        engine.set_gradient_accumulation_boundary(False)

    def _clip(self, stock: Any, parameters: Any, max_norm: float, norm_type: float = 2, *args: Any, **kw: Any) -> Any:
        parameters = _listed(parameters)
        if (engine := self._engine_with_gradients(parameters)) is None:
            return stock(parameters, max_norm, norm_type, *args, **kw)
        if float(norm_type) != 2:
            raise ZlaunchError(f"The script clips with norm_type={norm_type}. DeepSpeed clips by the 2-norm alone.")
        if engine.zero_optimization_stage() < 3 and not GradientState().sync_gradients:
            return torch.zeros((), device=engine.device)  # only the whole sum can be clipped
        pending = self._pending[engine]
        if pending.norm is None:
            self._sync_points.sync(Call.TRAINING, "clip")
            with self._sync_points.suspended():
                gradients.finish_accumulating(engine)
                pending.norm = gradients.norm(engine)
        norm = min(pending.norm, pending.limit)
        if not engine.gradient_clipping():  # otherwise the spec, a DeepSpeed config or the Trainer has set the limit
            pending.limit = min(pending.limit, float(max_norm))
        return torch.full((), norm, device=engine.device)

    def _clip_by_value(self, stock: Any, parameters: Any, *args: Any, **options: Any) -> None:
        parameters = _listed(parameters)
        if self._engine_with_gradients(parameters) is not None:
            raise ZlaunchError("The script calls clip_grad_value_, which DeepSpeed can't do. Use clip_grad_norm_.")
        stock(parameters, *args, **options)

    def _engine_with_gradients(self, parameters: list[torch.Tensor]) -> Any:
        """Parameters from `optimizer.param_groups` are DeepSpeed's own, in no model and with no `grad`."""
        given = set(map(id, parameters))
        for engine in self._pending:
            if given & set(map(id, engine.module.parameters())):
                return engine
        return None if any(one.grad is not None for one in parameters) else next(iter(self._pending), None)

    def _step(self, _stock: Any, wrapper: Any) -> None:
        if wrapper.gradient_state.sync_gradients:
            for engine in list(self._pending):
                if engine.optimizer is wrapper.optimizer:
                    self._update(engine)

    def _before_unprepared_step(self, optimizer: Optimizer, *_: Any) -> None:
        if not self._sync_points.can_sync or isinstance(optimizer, DeepSpeedOptimizerWrapper):
            return
        stepped = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        for engine in self._models.engines:
            if optimizer is engine.client_optimizer:
                if engine in self._pending:
                    self._update(engine)
            elif stepped & set(map(id, engine.module.parameters())):
                raise ZlaunchError(f"The script steps an optimizer that it has not prepared. {_ONE_OPTIMIZER}")

    def _update(self, engine: Any) -> None:
        self._sync_points.sync(Call.TRAINING, "update")
        self._weights.release()
        pending = self._pending.pop(engine)
        self._has_stepped = True
        with self._sync_points.suspended():
            if pending.norm is None:
                gradients.finish_accumulating(engine)
            gradients.apply(engine, pending.limit)

    def _zero_optimizer(self, _stock: Any, wrapper: Any, set_to_none: bool | None = None) -> None:
        if wrapper.gradient_state.sync_gradients:
            for engine in list(self._pending):
                if engine.optimizer is wrapper.optimizer:
                    self._discard(engine)

    def _zero_model(self, stock: Any, model: torch.nn.Module, *args: Any, **options: Any) -> None:
        for engine in list(self._pending):
            if self._sync_points.can_sync and model in (engine, *models_in(engine)):
                self._discard(engine)
        stock(model, *args, **options)

    def _discard(self, engine: Any) -> None:
        with self._sync_points.suspended():
            gradients.discard(engine, has_overflowed=self._pending.pop(engine).norm == math.inf)


def _clip_through_accelerator(stock: Any, accelerator: Any, *args: Any, **options: Any) -> Any:
    wrapper = accelerator.deepspeed_engine_wrapped
    if wrapper and gradients.has_zero_optimizer(wrapper.engine):
        return torch.nn.utils.clip_grad_norm_(*args, **options)
    return stock(accelerator, *args, **options)


def _listed(parameters: Any) -> list[torch.Tensor]:
    return [parameters] if torch.is_tensor(parameters) else list(parameters)
