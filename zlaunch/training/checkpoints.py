"""When a run saves, which checkpoints it keeps, and how the ranks make one appear whole or not at all.

`BaseGuard` points to one of them when the result can't be exported.
"""

import errno
import math
import os
import shutil
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from zlaunch.errors import Stopped, UsageError, ZlaunchError, some_of
from zlaunch.export.result import Exporter
from zlaunch.files import draft_of, fsync, publish
from zlaunch.rescue.base import KnownBase, bases_of_run
from zlaunch.run.folder import RunFolder, export_command, refresh_listing
from zlaunch.run.metrics import RunRecords
from zlaunch.signals import STOP
from zlaunch.spec import Spec
from zlaunch.tensors.checkpoint import (
    Best,
    Checkpoint,
    Manifest,
    Position,
    RunRecord,
    write_buffers,
    write_manifest,
    write_slices,
)
from zlaunch.tensors.reader import TensorStream, is_finite
from zlaunch.zero.collectives import FAILURE, RankFailed
from zlaunch.zero.engine import Engine

# A rise of the validation loss counts once it is larger than both of these.
RELATIVE_RISE = 0.05
ABSOLUTE_RISE = 0.005


class NotSaved(ZlaunchError):
    """A checkpoint could not be saved. Every rank raises it."""


class Checkpoints:
    """Saves, restores and prunes a run's checkpoints. Every method is collective."""

    def __init__(
        self, engine: Engine, run: RunFolder, record: RunRecord, records: RunRecords, exporter: Exporter
    ) -> None:
        self._engine = engine
        self._exporter = exporter
        self._run = run
        self._record = record
        self._records = records
        self._settings = record.parsed_spec.checkpoint
        self._exports_best = record.parsed_spec.export.select == "best"
        self.is_enabled = self._settings.every != "never"
        self._stale_step = 0  # Its validation loss may be of other rows.
        self._saved_step = 0
        self._saved_updates = 0
        self._saved_at = time.monotonic()

    def restore(self, step: int) -> Position:
        self._records.stage(f"Reading {self._run.checkpoint(step)}")
        checkpoint = Checkpoint(self._run.checkpoint(step))
        if not checkpoint.has_buffers and (names := list(self._engine.state.buffers.to_export())):
            self._records.note(
                f"This checkpoint is from before buffers were saved, so {some_of(names)} are as the model builds "
                "them. If training changes them, as it does BatchNorm's statistics, the result needs further steps "
                f"to set them again. Any result that the run had saved has them, and is in {self._run.earlier}."
            )
        self._engine.state.restore(checkpoint)
        self._saved_step = step
        self._saved_updates = self._engine.state.updates
        position = checkpoint.manifest.position
        if not self._record.has_validation_of(checkpoint.run):
            if position.best and self._exports_best:
                self._records.note(f"The validation loss is now another, so only the steps after {step:,} can be best.")
            position.eval_loss_before = position.best = None
            position.eval_measures_before = {}
            position.misses = 0
            position.counted_step = self._stale_step = step
        return position

    @contextmanager
    def saving_when_stopped(self, position: Position) -> Iterator[None]:
        """Inside, a signal or a failed write ends the work at the next micro-batch. The last whole step is saved."""
        self._saved_at = time.monotonic()
        self._engine.stop_request = lambda: FAILURE if self._records.failure else STOP.number
        STOP.can_wait = self.is_enabled
        with self._records.deferring_failure():
            try:
                yield
                STOP.can_wait = False
                self._engine.stop_if_asked()
            except Stopped:
                self.save(position)
                raise
            except RankFailed:
                self._save_after_failure(position)
                if self._records.failure:
                    raise self._records.failure from None
                # The rank that failed must be the first to end, so that its error is shown. That breaks this wait.
                self._engine.agree(0)
                raise

    @contextmanager
    def saving_on_error(self, position: Position) -> Iterator[None]:
        """Inside, an error on any rank saves a checkpoint first. Use it between steps, when the weights are valid."""
        try:
            yield
        except Exception:
            if self.is_enabled and position.step != self._saved_step and self._engine.share_failure():
                self._save_after_failure(position)
            raise

    def _save_after_failure(self, position: Position) -> None:
        with suppress(Exception):  # The first error is the one to show.
            self.save(position)

    def save_if_due(self, position: Position, is_due_by_epoch: bool = False) -> None:
        if position.step == self._record.steps:
            self.save_last(position)
        elif is_due_by_epoch or self._is_due(position.step):
            self._engine.settle()
            # While steps overflow, copies of the same weights would push out the checkpoints from before the trouble.
            if self._engine.state.updates > self._saved_updates:
                self.save(position)

    def save_last(self, position: Position) -> None:
        try:
            self.save(position)
        except NotSaved as error:  # The result is smaller, and may still fit.
            self._records.note(f"{error} Saving the result all the same.")

    def keep_if_best(
        self, position: Position, eval_loss: float, measures: dict[str, Any] | None = None, may_save: bool = True
    ) -> None:
        """Gives the step with the lowest validation loss a checkpoint, which is not pruned.

        `export.select: best` needs that checkpoint, so it is then written even under `every: never`.
        """
        last = position.best
        if not self._engine.state.updates:  # These are still the untrained weights.
            return
        if not math.isfinite(eval_loss) or position.step == self._stale_step or (last and last.eval_loss <= eval_loss):
            return
        self._engine.stop_if_asked()  # A rank may have failed at the end of the evaluation.
        is_extra = position.step != self._saved_step
        position.best = Best(step=position.step, eval_loss=eval_loss, is_extra=is_extra, measures=measures or {})
        if is_extra and not may_save:
            return
        is_needed = self._exports_best and position.step < self._record.steps  # The last step is in the engine.
        try:
            self.save(position, even_if_never=is_needed)
        except NotSaved as error:
            if is_needed:
                raise
            if not self._exports_best:
                position.best = last
                self._records.note(f"{error} It had the lowest validation loss so far. The run continues.")
        else:
            if self._engine.rank == 0 and (self.is_enabled or self._exports_best):
                self._prune(position.best, last)

    def _is_due(self, step: int) -> bool:
        if self._settings.seconds is not None:
            return bool(self._engine.agree(time.monotonic() - self._saved_at >= self._settings.seconds))
        return isinstance(self._settings.every, int) and step % self._settings.every == 0

    def save(self, position: Position, even_if_never: bool = False) -> None:
        self._engine.settle()
        if not (self.is_enabled or even_if_never):
            return
        if position.step == self._saved_step or not self._engine.state.updates:
            return
        self._records.emit("pause", text="Saving a checkpoint")
        final = self._run.checkpoint(position.step)
        draft = draft_of(final)
        try:
            written = [self._together(partial(self._write, draft, kind)) for kind in self._engine.state.kinds]
            buffers = self._engine.state.buffers.to_save()
            if self._engine.agree(bool(buffers)):
                written.append(self._together(partial(write_buffers, draft, self._engine.rank, buffers)))
            files = {name: file for by_rank in written for listed in by_rank for name, file in listed.items()}
            self._together(lambda: self._commit(draft, final, position, files) if self._engine.rank == 0 else None)
        except NotSaved as error:
            self._together(lambda: shutil.rmtree(draft, ignore_errors=True))  # before a rank's exit ends the others
            raise NotSaved(f"{final} could not be saved: {error}") from error
        self._saved_step = position.step
        self._saved_at = time.monotonic()
        self._saved_updates = self._engine.state.updates
        self._records.emit("checkpoint", step=position.step, path=str(final))
        if self._exporter.kept_bytes:
            self._together(lambda: self._keep(final, position.step) if self._engine.rank == 0 else None)

    def _keep(self, folder: Path, step: int) -> None:
        """The checkpoint has the weights whole and `zlaunch export` can do this again, so a failure stops nothing."""
        try:
            refresh_listing(folder)
            self._exporter.keep(Checkpoint(folder).result(), self._run.results, step)
        except (ZlaunchError, OSError) as error:
            self._records.note(f"The LoRA of step {step:,} is only in its checkpoint. {error}")

    def _together(self, work: Callable[[], Any]) -> list[Any]:
        """Runs `work` on every rank, and returns all the results. If it fails on one, it fails on all."""
        result = failure = None
        try:
            result = work()
        except OSError as error:
            fix = "Check its disk and its permissions."
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                fix = "Make room on its disk, or lower checkpoint.keep."
            failure = f"{error.strerror}. {fix}"
        except NotSaved as error:
            failure = str(error)
        results, failures = zip(*self._engine.gather((result, failure)), strict=True)
        if any(failures):
            raise NotSaved(next(filter(None, failures)))
        return list(results)

    def _write(self, draft: Path, kind: str) -> dict[str, Any]:
        engine = self._engine
        slices = engine.state.slices(kind)
        try:
            if (ema := engine.state.ema) and ema.is_half_swapped:
                raise NotSaved("an error has left the weights mixed with their EMA.")
            self._run.check_is_ours()
            draft.mkdir(parents=True, exist_ok=True)
            return write_slices(draft, engine.rank, engine.ranks, kind, engine.state.shapes, _finite(kind, slices))
        finally:
            deque(slices, maxlen=0)  # The other ranks' slices need this one's, even if it has failed.

    def _commit(self, draft: Path, final: Path, position: Position, files: dict[str, Any]) -> None:
        state = self._engine.state
        manifest = Manifest(
            position=position,
            counters=state.counters(),
            ranks=self._engine.ranks,
            kinds=state.kinds,
            shapes={name: list(shape) for name, shape in state.shapes.items()},
            files=files,
            run=self._record,
        )
        self._run.check_is_ours()
        write_manifest(draft, manifest)
        with suppress(PermissionError):  # That may be the error for which the run saves.
            self._run.metrics.touch()
        fsync(self._run.metrics)  # A checkpoint must not outlive the lines of its steps.
        fsync(draft)  # Each rank has flushed its own files.
        publish(draft, final)
        fsync(final.parent)
        fsync(self._run.path)
        if not (position.best and position.best.step == position.step):  # `keep_if_best` prunes after its own save
            self._prune(position.best)

    def _prune(self, best: Best | None, last_best: Best | None = None) -> None:
        if self._settings.keep == "all" and self.is_enabled:
            return
        steps = self._run.saved_steps()
        extras = [one.step for one in (best, last_best) if one and one.is_extra]
        keep = len(steps) if self._settings.keep == "all" else self._settings.keep
        kept = [step for step in steps if step not in extras][-keep:]
        for step in steps:
            if step not in kept and not (best and step == best.step):
                old = self._run.checkpoint(step)
                shutil.rmtree(old.rename(draft_of(old)), ignore_errors=True)  # never half there under its own name

    def drop_best_if_never(self, best: Best | None) -> None:
        """Under `every: never`, the best step's checkpoint is kept only until the result is saved."""
        if self._engine.rank == 0 and self._exports_best and not self.is_enabled:
            self._prune(None, best)


def validation_warning(loss: float, position: Position, run: RunFolder, spec: Spec) -> str | None:
    """The warning, if `loss`, the validation loss at `position`, has risen. It points to the best checkpoint."""
    best = position.best
    before = position.eval_loss_before
    # GRPO's validation loss is minus its reward.
    sign, worsened, extreme = (-1, "reward fell", "highest") if spec.grpo else (1, "loss rose", "lowest")
    now = f"{sign * loss:.4f} at step {position.step:,}"
    sentences = []
    if before is not None and _has_risen(before, loss):
        sentences.append(f"The validation {worsened} from {sign * before:.4f} before training to {now}.")
        if not best or best.eval_loss >= before:
            sentences.append("No step has done better. To try a lower train.learning_rate, add --restart.")
    if best and _has_risen(best.eval_loss, loss):
        if sentences:
            sentences.append(f"Its {extreme} in training was {sign * best.eval_loss:.4f}, at step {best.step:,}.")
        else:
            then = f"{sign * best.eval_loss:.4f} at step {best.step:,}"
            sentences.append(f"The validation {worsened} from {then} to {now}.")
        if run.checkpoint(best.step).exists():
            command = export_command(run, best.step, spec)
            sentences.append(f"That checkpoint is kept, and this exports it:\n    {command}")
    if sentences and spec.takes_prompts and not math.isnan(loss):
        sentences.insert(1, "Its answers are sampled, so with few validation rows that may be chance.")
    return " ".join(sentences) or None


def _has_risen(lowest: float, loss: float) -> bool:
    return math.isnan(loss) or loss - lowest > max(RELATIVE_RISE * abs(lowest), ABSOLUTE_RISE)


class BaseGuard:
    """Checks that the base model's files are still those that training loaded, since an export reads them again.

    Rank 0 makes one before the weights are loaded.
    """

    def __init__(self, exporter: Exporter, record: RunRecord, run: RunFolder) -> None:
        self._bases = exporter.bases()
        self._spec = record.parsed_spec
        self._run = run
        self._identities = {place: _identity(identify) for place, identify in self._bases.items()}
        # An open folder can be followed to its new name.
        self._opened: dict[KnownBase, int] = {}
        for base in bases_of_run(record).values():
            with suppress(OSError):
                self._opened[base] = os.open(base.folder, os.O_RDONLY)

    def change(self) -> str | None:
        """What has happened to a base model since, if anything has."""
        for place, identify in self._bases.items():
            if (identity := _identity(identify)) != self._identities[place]:
                how = "has changed" if identity else "has moved or lost files"
                return f"The base model {place} {how} since training loaded it"
        return None

    @contextmanager
    def exporting(self, step: int) -> Iterator[None]:
        """Raises if the base has changed before the block or within it. What was written then loses its name."""
        if change := self.change():
            raise self._error(f"{change}, so nothing was exported.", step)
        try:
            yield
        finally:
            if change := self.change():
                for result in self._run.results:
                    if result.exists():
                        result.rename(draft_of(result))
                raise self._error(f"{change}, so the export can't be trusted.", step)

    def _error(self, problem: str, step: int) -> ZlaunchError:
        checkpoint = self._run.checkpoint(step)
        if not checkpoint.exists():
            return ZlaunchError(f"{problem}\nStep {step:,} has no checkpoint.")
        options = []
        if lost := [base for base in self._opened if not _is_found(base, checkpoint)]:
            moved = Path(f"/proc/self/fd/{self._opened[lost[0]]}").resolve()
            options = ["--base", str(moved) if lost[0].is_at(moved) else "ORIGINAL_BASE"]
        command = export_command(self._run, step, self._spec, *options)
        error = ZlaunchError(
            f"{problem}\nThe trained weights are safe in {checkpoint}. Put the original base back, and the same "
            f"command saves the result. Or export them, with no GPU, to a folder of your choice:\n    {command}"
        )
        error.has_resume_advice = True
        return error


def _identity(identify: Callable[[], str]) -> str | None:
    try:
        return identify()
    except (OSError, ValueError, KeyError, ZlaunchError):
        return None


def _is_found(base: KnownBase, checkpoint: Path) -> bool:
    try:
        return bool(base.find(checkpoint))
    except UsageError:
        return False


def _finite(kind: str, slices: TensorStream) -> TensorStream:
    for name, values in slices:
        if not is_finite(values):  # It would push out the checkpoints that are still good.
            what = name if kind == "weights" else f"the {kind} of {name}"
            raise NotSaved(
                f"{what} holds NaN or infinity. Lower train.learning_rate, and keep train.max_grad_norm above 0."
            )
        yield name, values
