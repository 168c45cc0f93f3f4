"""Tokenizes a dataset once, into Arrow files that every rank and every later run reads."""

import json
import multiprocessing
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import datasets
import pyarrow
import pyarrow.compute
import transformers
import xxhash
from datasets import Dataset

from zlaunch.cache import cache_folder, digest_of, file_digest, remembered_digest, writing_cache
from zlaunch.data.batches import Rows
from zlaunch.data.cells import Row
from zlaunch.data.columns import Columns
from zlaunch.data.encode import Encoder
from zlaunch.data.indexed import INDEX, write_index
from zlaunch.data.layouts import Layouts
from zlaunch.data.raw_rows import RawRows, batched, selected_rows
from zlaunch.data.sequences import FEATURES, sequences_of
from zlaunch.data.sources import RowSource
from zlaunch.data.workers import in_workers
from zlaunch.errors import some_of
from zlaunch.limits import usable_cpus
from zlaunch.progress import Progress

MANIFEST = "manifest.json"  # the digest of each file in a cache folder
MAX_PROCESSES = 32
BATCH_TOKENS = 50_000  # A rank reads a whole batch for each sequence that it needs.


@dataclass(frozen=True)
class Tokenized:
    """Every row that was read, with those that have nothing to learn from."""

    table: Dataset

    @classmethod
    def open(cls, folder: Path) -> "Tokenized":
        return cls(datasets.concatenate_datasets([Dataset.from_file(str(f)) for f in sorted(folder.glob("*.arrow"))]))

    def column(self, name: str) -> Any:
        return self.table.data.column(name).to_numpy()

    def digest(self, rows: Rows) -> str:
        """Of the tokens that these rows train on, in their order. Checkpoints store it, so it must never change."""
        digests = {name: xxhash.xxh3_128() for name in ("size", "tokens", "trained")}
        for batch in self.table.select(rows).select_columns(list(digests)).with_format("arrow").iter(1000):
            for name, digest in digests.items():
                values = batch[name] if name == "size" else pyarrow.compute.list_flatten(batch[name])
                digest.update(values.to_numpy().astype("<i4").tobytes())
        parts = [digest.hexdigest() for digest in digests.values()]
        if self.has_images:
            parts += self.table.data.column("image_digests").take(rows).to_pylist()
        return digest_of(parts)

    @property
    def has_images(self) -> bool:
        return len(self._flat("images")) > 0

    def images_are_unchanged(self) -> bool:
        files = dict(zip(self._flat("images").to_pylist(), self._flat("image_digests").to_pylist(), strict=True))
        return all(Path(file).is_file() and file_digest(Path(file)) == digest for file, digest in files.items())

    def _flat(self, name: str) -> Any:
        return pyarrow.compute.list_flatten(self.table.data.column(name))

    def layouts(self) -> list[str]:
        return self.table.data.column("layout").unique().to_pylist()

    def places(self, rows: Rows) -> list[str]:
        return self.table.data.column("where").take(rows).to_pylist()

    def row_numbers(self) -> Rows:
        """For each record, the number of the row that it came from. They count from 1 through all the files."""
        return self.column("first").cumsum()


def tokenize(sources: list[RowSource], columns: Columns, encoder: Encoder, settings: Any, progress: Progress) -> Path:
    """The cache folder of these rows. `settings` is whatever else decides their tokens, as JSON values."""
    code = [file_digest(file) for file in sorted(Path(__file__).parent.rglob("*.py"))]
    # Images are named from where the data file lies.
    places = [(source.name, source.fingerprint, str(source.folder)) for source in sources]
    folder = cache_folder() / digest_of([places, settings, list(columns.layouts), code, transformers.__version__])
    if _is_sound(folder):
        return folder
    names = some_of((source.name for source in sources), 3)
    with writing_cache():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            progress.stage(f"Reading {names}")
            raw = RawRows(Path(scratch, "raw.arrow"), selected_rows(sources, columns, progress))
            progress.stage(f"Tokenizing {names}")
            draft = Path(scratch, "tokenized")
            draft.mkdir()
            _encode(raw, draft, encoder, columns.layouts, progress)
            write_index(draft)
            (draft / MANIFEST).write_text(json.dumps(_digests(draft)))
            if not _is_sound(folder):  # Another job may have got there first.
                with suppress(FileNotFoundError):
                    folder.rename(Path(scratch, "stale"))
                try:
                    draft.rename(folder)
                except OSError:
                    if not _is_sound(folder):
                        raise
    return folder


def _is_sound(folder: Path) -> bool:
    """A full disk, a purge of old files or a broken copy may have damaged it since it was written."""
    try:
        is_whole = json.loads((folder / MANIFEST).read_bytes()) == _digests(folder)
    except (OSError, ValueError):
        return False
    return is_whole and Tokenized.open(folder).images_are_unchanged()


def _digests(folder: Path) -> dict[str, str]:
    return {file.name: remembered_digest(file) for file in (*folder.glob("*.arrow"), folder / INDEX)}


def _encode(raw: RawRows, folder: Path, encoder: Encoder, layouts: Layouts, progress: Progress) -> None:
    shards = raw.shards(min(usable_cpus(), MAX_PROCESSES))
    done = multiprocessing.RawArray("q", len(shards))  # rows, by shard
    schema = FEATURES.arrow_schema

    def report() -> None:
        progress.advance(sum(done), raw.count, "rows")

    def sequences(shard: int) -> Iterator[Row]:
        for row in raw.rows(shards[shard]):
            yield from sequences_of(row["where"], json.loads(row["row"]), encoder, layouts, raw.has_images)
            done[shard] += 1

    def write(shard: int) -> None:
        with pyarrow.ipc.new_stream(str(folder / f"rows-{shard:02}.arrow"), schema) as writer:
            for batch in batched(sequences(shard), lambda sequence: len(sequence["tokens"]), BATCH_TOKENS):
                writer.write_batch(pyarrow.RecordBatch.from_pylist(batch, schema))
                if len(shards) == 1:  # Only then is this the launcher's own process.
                    report()

    report()
    in_workers(write, len(shards), report)
    report()
