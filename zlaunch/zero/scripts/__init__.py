"""Makes a Trainer or accelerate script, written for whole copies of its models, correct under ZeRO.

Such a script runs frozen models beside the prepared one, saves and samples on the main rank alone, and clips its
gradients after the backward pass. The modules here wrap the libraries' calls so that all of that works.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from accelerate import DeepSpeedPlugin

from zlaunch.compat import wrap
from zlaunch.progress import Progress
from zlaunch.zero.scripts.meetings import Meetings
from zlaunch.zero.scripts.models import Models
from zlaunch.zero.scripts.saving import Saving, Stopping
from zlaunch.zero.scripts.updates import Updates
from zlaunch.zero.scripts.weights import WholeWeights

# MERGED zero.scripts.support: Sets all of this package up around one rank's script.


class ScriptSupport:
    """It does nothing until the script sets DeepSpeed up, by making an `Accelerator` or `TrainingArguments`."""

    is_wanted = True  # a zlaunch.Session has its own way for all of this

    def __init__(
        self,
        output: Path,
        timeout_seconds: int,
        progress: Progress,
        signal: Callable[[], int],
        call_handler: Callable[[int], bool],
    ) -> None:
        self.meetings = Meetings(timeout_seconds, signal)
        weights = WholeWeights(self.meetings)
        models = Models(self.meetings, weights)
        self.updates = Updates(self.meetings, weights, models, progress)
        self.stopping = Stopping(self.meetings, models, output, progress, call_handler)
        self._parts: list[Any] = [
            weights,
            models,
            self.updates,
            Saving(self.meetings, weights, models, progress),
            self.stopping,
        ]
        self.meetings.wrap_collectives()
        self.updates.wrap_torch()
        wrap(DeepSpeedPlugin, "set_deepspeed_weakref", self._start)

    def _start(self, stock: Any, plugin: Any) -> None:
        """transformers and peft are imported only now, since they read variables that a script may set first."""
        if ScriptSupport.is_wanted and not self.meetings.is_open:
            for part in self._parts:
                part.install()
            self.meetings.is_open = True
        stock(plugin)
