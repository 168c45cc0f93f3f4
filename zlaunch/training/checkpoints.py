"""When a run saves, and how the ranks make a checkpoint appear whole or not at all. Every method is collective."""

import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from zlaunch.errors import Stopped, ZlaunchError
from zlaunch.run_folder import RunFolder
from zlaunch.training.records import Records
from zlaunch.training.stop import STOP
from zlaunch.weights.checkpoint import (
    Checkpoint,
    File,
    Kind,
    Manifest,
    Position,
    RunRecord,
    write_manifest,
    write_slices,
)
from zlaunch.weights.tensors import is_finite
from zlaunch.weights.verify import draft_of, sync
from zlaunch.zero.session import Session


class NotSaved(ZlaunchError):
    pass


class Checkpoints:
    def __init__(self, session: Session, run: RunFolder, record: RunRecord, records: Records) -> None:
        self._session, self._run, self._record, self._records = session, run, record, records
        self._settings = record.parsed_spec.checkpoint
        self._saved_step, self._saved_at = 0, time.monotonic()
        self._last: Position | None = None

    def restore(self, step: int) -> Position:
        self._records.stage(f"Reading {self._run.checkpoint(step)}")
        checkpoint = Checkpoint(self._run.checkpoint(step))
        self._session.state.restore(checkpoint)
        self._saved_step = step
        position = checkpoint.manifest.position
        if checkpoint.run.parsed_spec.data.eval != self._record.parsed_spec.data.eval:
            position.eval_loss_before = None  # it may be of other rows
        return position

    @contextmanager
    def saving_when_stopped(self, position: Position) -> Iterator[None]:
        """Inside, a signal ends the work at the next micro-batch, and the last whole step is saved."""
        self._saved_at = time.monotonic()
        self._session.stop_request = lambda: STOP.number
        STOP.can_wait = self._settings.every != "never"
        try:
            yield
        except Stopped:
            self.save(position)
            raise
        STOP.can_wait = False
        self._session.stop_if_asked()

    def save_if_due(self, position: Position) -> None:
        self._last = position
        if position.step == self._record.steps:
            try:
                self.save(position)
            except NotSaved as error:  # the result is smaller, and may still fit
                self._records.note(f"{error} Saving the result all the same.")
        elif self._is_due(position.step):
            self.save(position)

    def _is_due(self, step: int) -> bool:
        every, seconds = self._settings.every, self._settings.seconds
        if seconds is not None:
            return bool(self._session.agree(time.monotonic() - self._saved_at >= seconds))
        return isinstance(every, int) and step % every == 0

    def save_last_step(self) -> None:
        """Even under `every: never`, for when no result can be saved."""
        if self._last:
            self.save(self._last, even_if_never=True)

    def save(self, position: Position, even_if_never: bool = False) -> None:
        if self._settings.every == "never" and not even_if_never:
            return
        if position.step == self._saved_step or not self._session.state.updates:
            return
        self._records.emit("pause", text="Saving a checkpoint")
        final = self._run.checkpoint(position.step)
        draft, is_first = draft_of(final), self._session.rank == 0
        try:
            written = [self._together(partial(self._write, draft, kind)) for kind in self._session.state.kinds]
            files = {name: File(**file) for everyones in written for own in everyones for name, file in own.items()}
            self._together(lambda: self._commit(draft, final, position, files) if is_first else None)
        except NotSaved as error:
            self._together(lambda: shutil.rmtree(draft, ignore_errors=True))  # before a rank's exit ends the others
            raise NotSaved(f"{final} could not be saved: {error}") from error
        self._saved_step, self._saved_at = position.step, time.monotonic()
        self._records.emit("checkpoint", step=position.step, path=str(final))

    def _together(self, work: Callable[[], Any]) -> list[Any]:
        """Every rank's result. If one fails, all do."""
        result, failure = None, None
        try:
            result = work()
        except OSError as error:
            failure = f"{error.strerror}. Make room on its disk, or lower checkpoint.keep."
        except NotSaved as error:
            failure = str(error)
        results, failures = zip(*self._session.gather((result, failure)), strict=True)
        if any(failures):
            raise NotSaved(next(filter(None, failures)))
        return list(results)

    def _write(self, draft: Path, kind: Kind) -> dict[str, dict[str, Any]]:
        slices = self._session.state.slices(kind)
        for name, own in slices.items() if kind == "weights" else ():
            if not is_finite(own):  # it would push out the checkpoints that are still sound
                raise NotSaved(f"{name} holds NaN or infinity. Lower train.learning_rate.")
        draft.mkdir(parents=True, exist_ok=True)
        files = write_slices(draft, self._session.rank, {kind: slices})
        return {name: file.model_dump() for name, file in files.items()}

    def _commit(self, draft: Path, final: Path, position: Position, files: dict[str, File]) -> None:
        state = self._session.state
        manifest = Manifest(
            position=position,
            counters=state.counters(),
            ranks=self._session.ranks,
            kinds=state.kinds,
            shapes={name: list(shape) for name, shape in state.shapes.items()},
            files=files,
            run=self._record,
        )
        write_manifest(draft, manifest)
        self._run.metrics.touch()
        sync(self._run.metrics)  # a checkpoint must not outlive the lines of its steps
        sync(draft)
        draft.rename(final)
        sync(final.parent)
        sync(self._run.path)
        self._prune()

    def _prune(self) -> None:
        if self._settings.keep != "all":
            for old in map(self._run.checkpoint, self._run.saved_steps()[: -self._settings.keep]):
                shutil.rmtree(old.rename(draft_of(old)), ignore_errors=True)  # never half there under its own name
