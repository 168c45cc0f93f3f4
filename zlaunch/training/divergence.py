"""The warning for a run whose validation loss has risen."""

import math

from zlaunch.run_folder import RunFolder
from zlaunch.spec import Spec
from zlaunch.training.checkpoints import export_command
from zlaunch.weights.checkpoint import Position

# A rise counts once it is larger than both of these.
RELATIVE_RISE = 0.05
ABSOLUTE_RISE = 0.005


def warning_on(loss: float, position: Position, run: RunFolder, spec: Spec) -> str | None:
    """`loss` is the validation loss at `position`."""
    best, before = position.best, position.eval_loss_before
    now = f"{loss:.4f} at step {position.step:,}"
    sentences = []
    if before is not None and _has_risen(before, loss):
        sentences.append(f"The validation loss rose from {before:.4f} before training to {now}.")
        if not best or best.eval_loss >= before:
            sentences.append("No step has done better. To try a lower train.learning_rate, add --restart.")
    if best and _has_risen(best.eval_loss, loss):
        if sentences:
            sentences.append(f"Its lowest in training was {best.eval_loss:.4f}, at step {best.step:,}.")
        else:
            sentences.append(f"The validation loss rose from {best.eval_loss:.4f} at step {best.step:,} to {now}.")
        if run.checkpoint(best.step).exists():
            sentences.append(
                f"That checkpoint is kept, and this exports it:\n    {export_command(run, best.step, spec)}"
            )
    return " ".join(sentences) or None


def _has_risen(lowest: float, loss: float) -> bool:
    return math.isnan(loss) or loss - lowest > max(RELATIVE_RISE * abs(lowest), ABSOLUTE_RISE)
