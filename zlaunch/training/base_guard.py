"""An export reads the base model's files again, hours after training loaded them. They must still be the same."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from zlaunch.errors import UsageError, ZlaunchError
from zlaunch.rescue.known_base import KnownBase, bases_of_run
from zlaunch.run_folder import RunFolder
from zlaunch.tasks.task import Exporter
from zlaunch.training.checkpoints import export_command
from zlaunch.weights.checkpoint import RunRecord
from zlaunch.weights.verify import draft_of


class BaseGuard:
    """Rank 0 makes one before the weights are loaded."""

    def __init__(self, exporter: Exporter, record: RunRecord, run: RunFolder) -> None:
        self._bases, self._spec, self._run = exporter.bases(), record.parsed_spec, run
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
            raise ZlaunchError(f"{change}, so nothing was exported.\n{self._advice(step)}")
        try:
            yield
        finally:
            if change := self.change():
                for result in self._run.results:
                    if result.exists():
                        result.rename(draft_of(result))
                raise ZlaunchError(f"{change}, so the export can't be trusted.\n{self._advice(step)}")

    def _advice(self, step: int) -> str:
        checkpoint = self._run.checkpoint(step)
        if not checkpoint.exists():
            return f"Step {step:,} has no checkpoint."
        options = []
        if lost := [base for base in self._opened if not _is_found(base, checkpoint)]:
            moved = Path(f"/proc/self/fd/{self._opened[lost[0]]}").resolve()
            options = ["--base", str(moved) if lost[0].is_at(moved) else "ORIGINAL_BASE"]
        command = export_command(self._run, step, self._spec, *options)
        return (
            f"The trained weights are safe in {checkpoint}. Put the original base back, and the same command saves "
            f"the result. Or export them, with no GPU, to a folder of your choice:\n    {command}"
        )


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
