"""Stops a script on a signal: at the same step on every rank, and with a checkpoint that the script can resume."""

from collections.abc import Callable
from pathlib import Path
from signal import SIGINT
from typing import Any

from accelerate import Accelerator

from zlaunch.compat import wrap
from zlaunch.errors import Stopped
from zlaunch.progress import Progress
from zlaunch.zero.scripts.meetings import Call, Meetings
from zlaunch.zero.scripts.models import Models


class Interrupted(Stopped, KeyboardInterrupt):
    """For scripts that save in `except KeyboardInterrupt`."""


class Stopping:
    def __init__(
        self, meetings: Meetings, models: Models, output: Path, progress: Progress, call_handler: Callable[[int], bool]
    ) -> None:
        """`call_handler(signal)` calls the script's own handler, at most once, and returns whether it has one."""
        self.signal = 0  # that the script was stopped for
        self._meetings = meetings
        self._models = models
        self._output = output
        self._progress = progress
        self._call_handler = call_handler
        self._accelerator: Any = None
        self._has_trainer = False
        self._saves_to_stop = 0  # the signal for which the Trainer has been told to save
        models.at_step_start = self._at_step_start

    def install(self) -> None:
        from transformers import Trainer

        wrap(Accelerator, "backward", self._backward)
        wrap(Trainer, "train", self._train)

    @property
    def is_training(self) -> bool:
        """Whether there may be steps to save."""
        return self._accelerator is not None

    def _backward(self, stock: Any, accelerator: Any, *args: Any, **options: Any) -> None:
        self._accelerator = accelerator
        stock(accelerator, *args, **options)

    def _at_step_start(self) -> None:
        """The script's scheduler and counters have caught up with the update by now."""
        number = self._meetings.agreed_signal
        if not number or self.signal or self._has_trainer or not self.is_training or self._call_handler(number):
            return
        engine = self._accelerator.deepspeed_engine_wrapped.engine
        # diffusers' examples, and the many scripts made from them, resume from a folder of this name.
        folder = Path(self._accelerator.project_dir or self._output, f"checkpoint-{engine.global_steps}")
        while any(self._meetings.share(folder.exists())):
            folder = folder.with_name(f"{folder.name}-stopped")
        draft = folder.with_name(f".{folder.name}")  # a kill must not leave half a checkpoint under that name
        saved = Path(self._accelerator.save_state(str(draft)))
        self._meetings.meet(Call.COLLECTIVE)
        if saved == draft and self._accelerator.is_main_process:  # otherwise accelerate numbers the checkpoints
            saved = draft.rename(folder)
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
        self._meetings.meet(Call.TRAINING, "step end")
        number = self._meetings.agreed_signal
        if number and not control.should_training_stop and not self._call_handler(number):
            self._saves_to_stop = number
            control.should_save = True
            control.should_evaluate = False

    def _on_save(self, arguments: Any, state: Any, _control: Any, **_: Any) -> None:
        """What follows `train` in the script would pass the model off as finished."""
        if self._saves_to_stop:
            self._stop(self._saves_to_stop, Path(arguments.output_dir, f"checkpoint-{state.global_step}"))

    def _stop(self, number: int, folder: Path) -> None:
        self.signal = number
        self._meetings.meet(Call.COLLECTIVE)
        self._progress.note(f"The script's last step is saved in {folder}. Have it resume from there.")
        raise Interrupted(number) if number == SIGINT else Stopped(number)
