"""Tokenized rows as a rank reads them: a few numbers for each, and from disk only what a step needs.

Mapping the Arrow files would touch every batch in them, and so count all the data as each rank's memory.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow

from zlaunch.data.batches import Examples, Rows

INDEX = "index.npz"


def write_index(folder: Path) -> None:
    places = []
    columns: dict[str, list[Any]] = {"size": [], "targets": [], "follows": []}
    for number, file in enumerate(_files(folder)):
        for offset, batch in _batches(file):
            places.append((number, offset, len(batch)))
            for name, parts in columns.items():
                parts.append(batch[name].to_numpy(zero_copy_only=False).copy())
    joined: dict[str, Any] = {name: np.concatenate(parts) for name, parts in columns.items()}
    np.savez(folder / INDEX, places=places, **joined)


class Indexed:
    def __init__(self, folder: Path) -> None:
        with np.load(folder / INDEX) as index:
            self._places, self._sizes, self._targets = index["places"], index["size"], index["targets"]
            self._follows = index["follows"]
        self._firsts = np.cumsum(self._places[:, 2]) - self._places[:, 2]
        # Held open, so that a run outlives the deletion of its cache.
        self._files = [pyarrow.OSFile(str(file)) for file in _files(folder)]
        self._schema = pyarrow.ipc.open_stream(self._files[0]).schema

    def usable(self) -> Rows:
        return np.flatnonzero(self._targets)

    def groups(self) -> Rows:
        """A number for each sequence. Those of one chat have the same."""
        return np.cumsum(~self._follows)

    def examples(self, rows: Rows) -> Examples:
        def load(wanted: list[int], _step: int) -> dict[str, list[Any]]:
            return pyarrow.Table.from_batches(map(self._row, rows[wanted].tolist())).to_pydict()

        return Examples(load, self._sizes[rows], self._targets[rows])

    def _row(self, row: int) -> pyarrow.RecordBatch:
        batch = np.searchsorted(self._firsts, row, side="right") - 1
        number, offset, _ = self._places[batch].tolist()
        file = self._files[number]
        message = pyarrow.ipc.read_message(file.get_stream(offset, file.size() - offset))
        return pyarrow.ipc.read_record_batch(message, self._schema).take([row - self._firsts[batch]])


def _files(folder: Path) -> list[Path]:
    return sorted(folder.glob("*.arrow"))


def _batches(file: Path) -> Iterator[tuple[int, pyarrow.RecordBatch]]:
    with pyarrow.OSFile(str(file)) as stream:
        reader = pyarrow.ipc.open_stream(stream)
        offset = stream.tell()
        for batch in reader:
            yield offset, batch
            offset = stream.tell()
