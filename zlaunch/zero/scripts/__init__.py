"""Makes a Trainer or accelerate script, written for whole copies of its models, correct under ZeRO.

Such a script runs frozen models beside the prepared one, saves and samples on the main rank alone, and clips its
gradients after the backward pass. The modules here wrap the libraries' calls so that all of that works.
"""

from pathlib import Path
from typing import Any

from accelerate import DeepSpeedPlugin

from zlaunch.compat import wrap
from zlaunch.progress import Progress
from zlaunch.signals import STOP, ScriptSignals
from zlaunch.zero.scripts.models import Models
from zlaunch.zero.scripts.saving import Saving, Stopping
from zlaunch.zero.scripts.sync_points import SyncPoints
from zlaunch.zero.scripts.updates import Updates
from zlaunch.zero.scripts.weights import WholeWeights


class ScriptSupport:
    """Sets this package up around one rank's script.

    It does nothing until the script sets DeepSpeed up, by making an `Accelerator` or `TrainingArguments`.
    """

    is_wanted = True  # A zlaunch.Session needs none of this.

    def __init__(self, output: Path, timeout_seconds: int, progress: Progress) -> None:
        self.sync_points = SyncPoints(timeout_seconds)
        signals = ScriptSignals(timeout_seconds, lambda: self.stopping.is_training, lambda: self.sync_points.is_busy)
        weights = WholeWeights(self.sync_points)
        models = Models(self.sync_points, weights)
        saving = Saving(self.sync_points, weights, models, progress)
        self.updates = Updates(self.sync_points, weights, models, progress)
        self.stopping: Stopping = Stopping(self.sync_points, signals, output, progress)
        self._parts: list[Any] = [weights, models, self.updates, saving, self.stopping]
        models.at_step_start = self.stopping.at_step_start
        self.sync_points.wrap_collectives()
        self.updates.wrap_torch()
        wrap(DeepSpeedPlugin, "set_deepspeed_weakref", self._start)
        STOP.give_time = signals.give_time

    def _start(self, stock: Any, plugin: Any) -> None:
        """transformers and peft are imported only now, since they read variables that a script may set first."""
        if ScriptSupport.is_wanted and not self.sync_points.is_open:
            for part in self._parts:
                part.install()
            self.sync_points.is_open = True
        stock(plugin)
