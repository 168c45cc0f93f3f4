"""A script's saves and checkpoints: from any rank, with shared tensors, onto any number of ranks, and on a signal."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from signal import SIGINT
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from accelerate import Accelerator

from zlaunch.compat import wrap
from zlaunch.compat.huggingface import wrap_trainer_save
from zlaunch.errors import Stopped
from zlaunch.files import publish
from zlaunch.progress import Progress
from zlaunch.signals import ScriptSignals
from zlaunch.zero.internals import whole
from zlaunch.zero.scripts.models import Models, models_in
from zlaunch.zero.scripts.sync_points import Call, SyncPoints
from zlaunch.zero.scripts.weights import WholeWeights


class Saving:
    """Wraps the calls by which a script saves and resumes."""

    def __init__(self, sync_points: SyncPoints, weights: WholeWeights, models: Models, progress: Progress) -> None:
        self._sync_points = sync_points
        self._weights = weights
        self._models = models
        self._progress = progress

    def install(self) -> None:
        from transformers import modeling_utils

        self._sync_points.services |= {
            "checkpoint": partial(self._serve_checkpoint, deepspeed.DeepSpeedEngine.save_checkpoint),
            "consolidate": partial(self._serve_consolidation, whole.wrap_consolidation(self._consolidate)),
        }
        wrap(deepspeed.DeepSpeedEngine, "save_checkpoint", self._save_checkpoint)
        wrap(deepspeed.DeepSpeedEngine, "load_checkpoint", self._load_checkpoint)
        wrap(Accelerator, "get_state_dict", _get_state_dict)
        wrap(Accelerator, "register_save_state_pre_hook", self._register_save_hook)
        wrap(Accelerator, "register_load_state_pre_hook", self._register_load_hook)
        wrap(modeling_utils, "remove_tied_weights_from_state_dict", _without_shared_tensors)
        wrap_trainer_save(_save_trainers_model)

    def _save_checkpoint(self, stock: Any, engine: Any, save_dir: Any, tag: Any = None, *args: Any, **kw: Any) -> Any:
        """The script's own state, which may be any object, stays with the ranks that gave it."""
        if engine not in self._models.engines:
            return stock(engine, save_dir, tag, *args, **kw)
        where = str(Path(save_dir).absolute()), None if tag is None else str(tag)
        return self._sync_points.request("checkpoint", self._models.engines.index(engine), *where, payload=(args, kw))

    def _serve_checkpoint(self, stock: Any, _asker: int, payload: Any, index: int, folder: str, tag: str | None) -> Any:
        args, options = payload or ((), {})
        self._weights.release()
        return stock(self._models.engines[index], folder, tag, *args, **options)

    def _consolidate(self, stock: Any, engine: Any, exclude_frozen_parameters: bool = False) -> Any:
        if engine not in self._models.engines:
            return stock(engine, exclude_frozen_parameters)
        return self._sync_points.request("consolidate", self._models.engines.index(engine), exclude_frozen_parameters)

    def _serve_consolidation(self, stock: Any, _asker: int, _payload: Any, index: int, excludes_frozen: bool) -> Any:
        self._weights.release()
        return stock(self._models.engines[index], excludes_frozen)

    def _load_checkpoint(self, stock: Any, engine: Any, load_dir: Any, tag: Any = None, *args: Any, **kw: Any) -> Any:
        self._sync_points.sync(Call.TRAINING, "resume")
        self._weights.release()
        latest = Path(load_dir, "latest")
        folder = Path(load_dir, str(tag or (latest.read_text().strip() if latest.is_file() else "")))
        ranks = whole.ranks_that_wrote(folder) if engine.zero_optimization_stage() == 3 else None
        with self._sync_points.suspended():
            if ranks in (None, dist.get_world_size()):
                return stock(engine, load_dir, tag, *args, **kw)
            with_optimizer = kw.get("load_optimizer_states", True) and not kw.get("load_module_only")
            state = whole.load_resharded(engine, folder, with_optimizer)
        self._progress.note(
            f"{load_dir} was saved with {ranks} as the number of ranks, and is resharded for {dist.get_world_size()}. "
            "To keep the batch size and the place in the data, scale the script's batch or accumulation to match."
        )
        return str(folder), state

    def _register_save_hook(self, stock: Any, accelerator: Any, hook: Callable[..., None]) -> Any:
        """Hooks expect the models themselves, and pop an entry of `weights` for each. DeepSpeed has saved those."""

        def call(engines: list[Any], _weights: list[Any], folder: str) -> None:
            models = _unwrapped(engines)
            hook(models, [{} for _ in models], folder)

        return stock(accelerator, call if accelerator.state.deepspeed_plugin else hook)

    def _register_load_hook(self, stock: Any, accelerator: Any, hook: Callable[..., None]) -> Any:
        def call(_models: list[Any], folder: str) -> None:
            hook(_unwrapped(self._models.engines), folder)

        return stock(accelerator, call if accelerator.state.deepspeed_plugin else hook)


def _unwrapped(engines: list[Any]) -> list[torch.nn.Module]:
    return [model for engine in engines for model in models_in(engine)]


def _get_state_dict(stock: Any, accelerator: Any, model: torch.nn.Module, unwrap: bool = True) -> Any:
    if accelerator.state.deepspeed_plugin and not isinstance(model, deepspeed.DeepSpeedEngine):
        return model.state_dict()
    return stock(accelerator, model, unwrap)


def _without_shared_tensors(stock: Any, state_dict: dict[str, Any], model: Any, *args: Any, **options: Any) -> Any:
    """transformers drops the ties that a model declares, and refuses any other. Those are saved under each name."""
    try:
        return stock(state_dict, model, *args, **options)
    except RuntimeError:
        return stock(_unshared(state_dict), model, *args, **options)


def _save_trainers_model(stock: Any, trainer: Any, output_dir: Any = None, state_dict: Any = None) -> None:
    """A plain module goes straight to safetensors, which refuses shared tensors."""
    if state_dict and not hasattr(trainer.model, "save_pretrained"):
        state_dict = _unshared(state_dict)
    stock(trainer, output_dir, state_dict=state_dict)


def _unshared(state: dict[str, Any]) -> dict[str, Any]:
    copies = {}
    seen = set()
    for name, value in state.items():
        if torch.is_tensor(value):
            storage = value.untyped_storage().data_ptr()
            if storage in seen:
                copies[name] = value.clone()
            seen.add(storage)
    return state | copies


class Interrupted(Stopped, KeyboardInterrupt):
    """The stop for Ctrl-C. It reaches scripts that save in `except KeyboardInterrupt`."""


class Stopping:
    """Stops a script on a signal: at the same step on every rank, and with a checkpoint that it can resume."""

    def __init__(self, sync_points: SyncPoints, signals: ScriptSignals, output: Path, progress: Progress) -> None:
        self._sync_points = sync_points
        self._signals = signals
        self._output = output
        self._progress = progress
        self._saved_for = 0  # the signal that the script was saved and stopped for
        self._accelerator: Any = None
        self._has_trainer = False
        self._saves_to_stop = 0  # the signal for which the Trainer has been told to save

    def install(self) -> None:
        from transformers import Trainer

        wrap(Accelerator, "backward", self._backward)
        wrap(Trainer, "train", self._train)

    @property
    def signal(self) -> int:
        """The signal that stopped the script or reached its own handler, or 0."""
        return self._saved_for or self._signals.handled

    @property
    def is_training(self) -> bool:
        """Whether there may be steps to save."""
        return self._accelerator is not None

    def _backward(self, stock: Any, accelerator: Any, *args: Any, **options: Any) -> None:
        self._accelerator = accelerator
        stock(accelerator, *args, **options)

    def at_step_start(self) -> None:
        """Saves and stops on a signal. By now the script's scheduler and counters have caught up with the update."""
        number = self._sync_points.agreed_signal
        if not number or self._saved_for or self._has_trainer or not self.is_training:
            return
        if self._signals.call_handler(number):
            return
        engine = self._accelerator.deepspeed_engine_wrapped.engine
        # diffusers' examples, and the many scripts made from them, resume from a folder of this name.
        folder = Path(self._accelerator.project_dir or self._output, f"checkpoint-{engine.global_steps}")
        while any(self._sync_points.share(folder.exists())):
            folder = folder.with_name(f"{folder.name}-stopped")
        draft = folder.with_name(f".{folder.name}")  # It is hidden from scripts that look for `checkpoint-*`.
        saved = Path(self._accelerator.save_state(str(draft)))
        self._sync_points.sync(Call.COLLECTIVE)
        if saved == draft and self._accelerator.is_main_process:  # otherwise accelerate numbers the checkpoints
            publish(draft, folder)
            saved = folder
        self._stop(number, saved)

    def _train(self, stock: Any, trainer: Any, *args: Any, **options: Any) -> Any:
        from transformers import TrainerCallback

        callback = TrainerCallback()
        vars(callback).update(on_step_end=self._on_step_end, on_save=self._on_save)
        self._has_trainer = True
        trainer.add_callback(callback)
        try:
            return stock(trainer, *args, **options)
        finally:
            trainer.remove_callback(callback)

    def _on_step_end(self, _arguments: Any, _state: Any, control: Any, **_: Any) -> None:
        self._sync_points.sync(Call.TRAINING, "step end")
        number = self._sync_points.agreed_signal
        if number and not control.should_training_stop and not self._signals.call_handler(number):
            self._saves_to_stop = number
            control.should_save = True
            control.should_evaluate = False

    def _on_save(self, arguments: Any, state: Any, _control: Any, **_: Any) -> None:
        """What follows `train` in the script would pass the model off as finished."""
        if self._saves_to_stop:
            self._stop(self._saves_to_stop, Path(arguments.output_dir, f"checkpoint-{state.global_step}"))

    def _stop(self, number: int, folder: Path) -> None:
        self._saved_for = number
        self._sync_points.sync(Call.COLLECTIVE)
        self._progress.note(f"The script's last step is saved in {folder}. Have it resume from there.")
        raise Interrupted(number) if number == SIGINT else Stopped(number)
