"""The token cache: a dataset is tokenized once, into Arrow files that every rank and every later run reads."""

import itertools
import json
import multiprocessing
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import pyarrow
import pyarrow.compute
import tokenizers
import transformers
import xxhash
from datasets import Dataset

from zlaunch.cache import (
    cache_entry,
    cache_folder,
    code_digest,
    digest_of,
    file_digest,
    remembered_digest,
    writing_cache,
)
from zlaunch.data.batches import Examples, RowIndices
from zlaunch.data.mixture import Part, sources_of
from zlaunch.data.prefetch import in_workers
from zlaunch.data.readers import Header
from zlaunch.data.readers.files import MAX_ROW_CHARACTERS, too_long
from zlaunch.data.text.encode import DROPPED, FEATURES, RowEncoder, RowOutcome, sequences_of
from zlaunch.data.text.layouts import Columns, RowFormat
from zlaunch.data.text.rows import BadRow, Row
from zlaunch.data.text.vision import with_image_files
from zlaunch.errors import UsageError, some_of
from zlaunch.files import atomic_write
from zlaunch.host import usable_cpus
from zlaunch.progress import Progress
from zlaunch.spec.entries import way_of_reading

# With what it imports, this module reads the rows, loads the tokenizer and computes every token.
TOKENIZING_CODE = "zlaunch.tasks.language.data"

# The work of tokenizing is counted in characters. A row and an image each take as long as this many do.
ROW_WORK = 200
IMAGE_WORK = 25_000
WORK_PER_PROCESS = 5_000_000
BATCH_WORK = 500_000
BATCH_ROWS = 100
MAX_NESTING = 50
_RAW = pyarrow.schema(
    {"where": pyarrow.string(), "row": pyarrow.large_string(), "images": pyarrow.int32(), "part": pyarrow.int32()}
)

INDEX = "index.npz"
MANIFEST = "manifest.json"  # the digest of each file in a cache folder
MAX_PROCESSES = 32
BATCH_TOKENS = 50_000  # A rank reads a whole batch for each sequence that it needs.

PLACES_SHOWN = 3


@dataclass(frozen=True)
class TokenCache:
    """The token cache as the launcher reads it: every record, even of rows with nothing to learn from."""

    folder: Path
    table: Dataset

    @classmethod
    def open(cls, folder: Path) -> "TokenCache":
        return cls(folder, datasets.concatenate_datasets([Dataset.from_file(str(file)) for file in _files(folder)]))

    def column(self, name: str) -> Any:
        return self.table.data.column(name).to_numpy()

    def digest(self, rows: RowIndices) -> str:
        """The digest of these records' tokens, in their order. Checkpoints store it, so it must never change."""
        digests = {name: xxhash.xxh3_128() for name in ("size", "tokens", "trained")}
        for batch in self.table.select(rows).select_columns(list(digests)).with_format("arrow").iter(1000):
            for name, digest in digests.items():
                values = batch[name] if name == "size" else pyarrow.compute.list_flatten(batch[name])
                digest.update(values.to_numpy().astype("<i4").tobytes())
        parts = [digest.hexdigest() for digest in digests.values()]
        if self.has_images:
            parts += self.table.data.column("image_digests").take(rows).to_pylist()
        if (values := self.table.data.column("values")).null_count < len(values):
            parts.append(digest_of(values.take(rows).to_pylist()))
        return digest_of(parts)

    @property
    def has_images(self) -> bool:
        return len(self.flat("images")) > 0

    def images_are_unchanged(self) -> bool:
        files = dict(zip(self.flat("images").to_pylist(), self.flat("image_digests").to_pylist(), strict=True))
        return all(Path(file).is_file() and file_digest(Path(file)) == digest for file, digest in files.items())

    def flat(self, name: str) -> Any:
        """All the values of a column of lists."""
        return pyarrow.compute.list_flatten(self.table.data.column(name))

    def places(self, rows: RowIndices) -> list[str]:
        return self.table.data.column("where").take(rows).to_pylist()

    def row_numbers(self) -> RowIndices:
        """The number of the row that each record came from. Rows count from 1 through all the files."""
        return self.column("first").cumsum()


class TokenIndex:
    """The token cache as a rank reads it: a few numbers for each record, and from disk only what a step needs.

    Mapping the Arrow files would touch every batch in them, and so count all the data as each rank's memory.
    """

    def __init__(self, folder: Path) -> None:
        with np.load(folder / INDEX) as index:
            self._places = index["places"]
            self._sizes = index["size"]
            self._targets = index["targets"]
            self._follows = index["follows"]
        self._firsts = np.cumsum(self._places[:, 2]) - self._places[:, 2]
        # The files are held open, so that a run outlives the deletion of its cache.
        self._files = [pyarrow.OSFile(str(file)) for file in _files(folder)]
        self._schema = pyarrow.ipc.open_stream(self._files[0]).schema

    def usable(self) -> RowIndices:
        """The numbers of the records that have something to train on."""
        return np.flatnonzero(self._targets)

    def groups(self) -> RowIndices:
        """A number for each sequence. Those of one chat have the same."""
        return np.cumsum(~self._follows)

    def examples(self, rows: RowIndices) -> Examples:
        def load(wanted: list[int], _step: int) -> dict[str, list[Any]]:
            return pyarrow.Table.from_batches(map(self._row, rows[wanted].tolist())).to_pydict()

        return Examples(load, self._sizes[rows], self._targets[rows])

    def _row(self, row: int) -> pyarrow.RecordBatch:
        batch = np.searchsorted(self._firsts, row, side="right") - 1
        number, offset, _ = self._places[batch].tolist()
        file = self._files[number]
        message = pyarrow.ipc.read_message(file.get_stream(offset, file.size() - offset))
        return pyarrow.ipc.read_record_batch(message, self._schema).take([row - self._firsts[batch]])


class _RawRows:
    """All rows in one file on disk, in batches that worker processes share out."""

    def __init__(self, file: Path, rows: Iterable[Row]) -> None:
        self._file = file
        self.count = 0
        self.has_images = False
        self.work: list[int] = []  # of each batch, in characters
        with pyarrow.ipc.new_file(str(file), _RAW) as writer:
            for batch in _batched(rows, _work, BATCH_WORK):
                writer.write_batch(pyarrow.RecordBatch.from_pylist(batch, _RAW))
                self.count += len(batch)
                self.has_images |= any(row["images"] for row in batch)
                self.work.append(sum(map(_work, batch)))

    def shards(self, most: int) -> list[range]:
        """Splits the batches into runs that take about equally long, and are each worth a process."""
        ends = np.cumsum(self.work)
        count = max(1, min(most, ends[-1] // WORK_PER_PROCESS))
        middles = ends - np.array(self.work) / 2
        cuts = np.searchsorted(middles, np.linspace(0, ends[-1], count + 1))
        return [range(start, end) for start, end in itertools.pairwise(cuts) if start < end]

    def rows(self, batches: range) -> Iterator[Row]:
        with pyarrow.OSFile(str(self._file)) as file:
            reader = pyarrow.ipc.open_file(file)
            for batch in batches:
                yield from reader.get_batch(batch).to_pylist()


def tokenize(
    parts: list[Part], columns: Sequence[Columns], encoder: RowEncoder, settings: Any, progress: Progress
) -> Path:
    """Returns the cache folder of these rows, filled. `settings` is all else that decides the tokens, as JSON."""
    row_format = columns[0].row_format
    sources = sources_of(parts)
    # A source's folder counts, since its rows name their images from there.
    places = [(source.name, source.fingerprint, str(source.folder)) for source in sources]
    ways = [(len(part.sources), way_of_reading(part.entry)) for part in parts]
    key = [places, ways, settings, _format_key(row_format), transformers.__version__, tokenizers.__version__]
    folder = cache_entry(cache_folder(), code_digest(TOKENIZING_CODE), key)
    if _is_sound(folder):
        return folder
    names = some_of((source.name for source in sources), 3)
    with writing_cache():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with (
            tempfile.TemporaryDirectory(dir=folder.parent) as scratch,
            atomic_write(folder, Path(scratch, "tokenized")) as draft,
        ):
            progress.stage(f"Reading {names}")
            raw = _RawRows(Path(scratch, "raw.arrow"), _selected_rows(parts, columns, progress))
            progress.stage(f"Tokenizing {names}")
            draft.mkdir()
            _encode(raw, draft, encoder, row_format, progress)
            write_index(draft)
            (draft / MANIFEST).write_text(json.dumps(_digests(draft)))
            if not _is_sound(folder):  # A damaged one makes way. One that another job has just written stays.
                with suppress(FileNotFoundError):
                    folder.rename(Path(scratch, "damaged"))
    return folder


def _format_key(row_format: RowFormat) -> str:
    """Every field of a row format, and its functions' code. A task may define either in its own file."""
    functions = {name: one for name, one in vars(row_format).items() if callable(one)}
    fields = vars(row_format) | {
        name: [one.__qualname__, code_digest(one.__module__)] for name, one in functions.items()
    }
    return json.dumps(fields, default=sorted)  # Its sets have no fixed order.


def _selected_rows(parts: list[Part], columns: Sequence[Columns], progress: Progress) -> Iterator[Row]:
    """Each row's columns that train, as JSON text, since rows of one file may differ in shape."""
    sources = sources_of(parts)
    total = sum(source.size for source in sources)
    before = 0
    is_empty = True
    for number, source in ((number, source) for number, part in enumerate(parts) for source in part.sources):
        folder = source.folder

        def report(share: float, before: int = before, size: int = source.size) -> None:
            progress.advance(before + share * size, total, "bytes")

        for where, row in source.rows(text_header(columns[number]), report):
            is_empty = False
            try:
                selected = with_image_files(_shallow(columns[number].select(row)), folder)
                text = json.dumps(selected, default=partial(_as_text, where))
            except BadRow as error:
                raise UsageError(f"{where}: {error}") from None
            # A file's name need not be UTF-8, and Arrow's text must be.
            where = os.fsencode(where).decode(errors="backslashreplace")
            yield {"where": where, "row": text, "images": len(selected["images"]), "part": number}
        before += source.size
    if is_empty:
        others = ", nor have the other files" if len(sources) > 1 else ""
        raise UsageError(f"{sources[0].name} has no rows{others}. Give a file with some.")
    for part in parts:
        # A renaming that several entries share may be meant for only some of them.
        alike = [
            own.unseen for other, own in zip(parts, columns, strict=True) if other.entry.columns == part.entry.columns
        ]
        if unseen := set.intersection(*alike):
            raise UsageError(f"{part.sources[0].name} has no column {min(unseen)}. Check its name.", "data.columns")


def _as_text(where: str, value: Any) -> str:
    """The text of a cell that JSON has no type for: a date, a decimal, or text that Parquet stores as bytes."""
    if not isinstance(value, bytes):
        return str(value)
    if len(value) > MAX_ROW_CHARACTERS:
        raise too_long(where)
    try:
        return value.decode()
    except UnicodeDecodeError:
        raise BadRow("a cell holds bytes that are not UTF-8 text. Check the columns.") from None


def _shallow(value: Any, depth: int = 0) -> Any:
    """Returns the value, unless it nests too deeply."""
    if depth > MAX_NESTING:
        raise BadRow(f"it nests deeper than {MAX_NESTING} levels. Flatten it.")
    for inner in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        _shallow(inner, depth + 1)
    return value


def _work(row: Row) -> int:
    return ROW_WORK + len(row["row"]) + IMAGE_WORK * row["images"]


def _batched(rows: Iterable[Row], weight: Callable[[Row], int], most: int) -> Iterator[list[Row]]:
    """Groups rows into batches that end at BATCH_ROWS rows, or once their weights reach `most`."""
    batch = []
    total = 0
    for row in rows:
        batch.append(row)
        total += weight(row)
        if total >= most or len(batch) == BATCH_ROWS:
            yield batch
            batch = []
            total = 0
    if batch:
        yield batch


def _encode(raw: _RawRows, folder: Path, encoder: RowEncoder, row_format: RowFormat, progress: Progress) -> None:
    shards = raw.shards(min(usable_cpus(), MAX_PROCESSES))
    done = multiprocessing.RawArray("q", len(shards))  # rows, by shard
    schema = FEATURES.arrow_schema

    def report() -> None:
        progress.advance(sum(done), raw.count, "rows")

    def sequences(shard: int) -> Iterator[Row]:
        for row in raw.rows(shards[shard]):
            for record in sequences_of(row["where"], json.loads(row["row"]), encoder, row_format, raw.has_images):
                yield record | {"part": row["part"]}
            done[shard] += 1

    def write(shard: int) -> None:
        with pyarrow.ipc.new_stream(str(folder / f"rows-{shard:02}.arrow"), schema) as writer:
            for batch in _batched(sequences(shard), lambda sequence: len(sequence["tokens"]), BATCH_TOKENS):
                writer.write_batch(pyarrow.RecordBatch.from_pylist(batch, schema))
                if len(shards) == 1:  # Only then is this the launcher's own process.
                    report()

    report()
    in_workers(write, len(shards), report)
    report()


def write_index(folder: Path) -> None:
    """Writes what `TokenIndex` reads: where each Arrow batch lies, and a few numbers for each record."""
    places = []
    columns: dict[str, list[Any]] = {"size": [], "targets": [], "follows": []}
    for number, file in enumerate(_files(folder)):
        with pyarrow.OSFile(str(file)) as stream:
            reader = pyarrow.ipc.open_stream(stream)
            offset = stream.tell()
            for batch in reader:
                places.append((number, offset, len(batch)))
                offset = stream.tell()
                for name, parts in columns.items():
                    parts.append(batch[name].to_numpy(zero_copy_only=False).copy())
    arrays: dict[str, Any] = {name: np.concatenate(parts) for name, parts in columns.items()}
    np.savez(folder / INDEX, places=places, **arrays)


def _files(folder: Path) -> list[Path]:
    return sorted(folder.glob("*.arrow"))


def _is_sound(folder: Path) -> bool:
    """Whether a cache folder is intact. A full disk, a purge of old files or a broken copy may have damaged it."""
    try:
        is_whole = json.loads((folder / MANIFEST).read_bytes()) == _digests(folder)
    except (OSError, ValueError):
        return False
    return is_whole and TokenCache.open(folder).images_are_unchanged()


def _digests(folder: Path) -> dict[str, str]:
    return {file.name: remembered_digest(file) for file in (*_files(folder), folder / INDEX)}


def text_header(columns: Columns) -> Header:
    usual = columns.usual_columns
    advice = f"Name them {usual}, or map yours with data.columns, as in {{question: prompt}}."
    return Header(columns.is_header, advice, keeps_types=columns.row_format.keeps_columns)


def count_rows(cache: TokenCache, names: str, max_length: int, key: str, progress: Progress) -> dict[str, int]:
    """Counts what became of the rows, and notes those that do not train whole. `key` names the data in the spec."""
    outcomes = cache.column("fate")
    lost = cache.column("lost")
    found: dict[RowOutcome, RowIndices] = {outcome: np.flatnonzero(outcomes == outcome.value) for outcome in RowOutcome}
    read = int(cache.column("first").sum())
    if not cache.column("targets").any():
        raise _nothing_to_train(cache, found, names, max_length, key)

    def note(rows: RowIndices, what: str, tokens: int = 0) -> None:
        if not len(rows):
            return
        places = ", ".join(cache.places(rows[:PLACES_SHOWN])) + (", ..." if len(rows) > PLACES_SHOWN else "")
        loss = f". That loses {tokens:,} trained token{'' if tokens == 1 else 's'}." if tokens else ""
        progress.note(f"{len(rows):,} of {read:,} rows {what}: {places}{loss}")

    length = f"{max_length} tokens (data.max_length)"
    descriptions = {
        RowOutcome.SPLIT: f"split into sequences of at most {length}",
        RowOutcome.TRUNCATED: f"truncated to {length}",
        RowOutcome.TOO_LONG: f"dropped, for being longer than {length}",
        RowOutcome.NO_ANSWER_FITS: f"dropped, with no answer within {length}",
        RowOutcome.NO_ROOM: f"dropped, since their prompt leaves no room for max_new_tokens within {length}",
        RowOutcome.NO_ANSWER: "dropped, with no answer",
        RowOutcome.NO_QUESTION: "dropped, with no question",
    }
    for outcome, what in descriptions.items():
        note(found[outcome], what, int(lost[found[outcome]].sum()))
    skipping = np.flatnonzero(cache.column("skipped_answers"))
    note(skipping, "have an answer that is not trained, since it is empty or opens the chat")
    rewritten = np.flatnonzero(np.diff(cache.column("follows").astype(int)) > 0)
    rewritten = rewritten[pyarrow.compute.is_null(cache.table.data.column("values")).to_numpy()[rewritten]]  # not sides
    note(rewritten, "train as several sequences, since the chat template rewrites their earlier answers")
    if unused := cache.flat("unused").unique().to_pylist():
        progress.note(f"These columns of {names} are not trained on: {some_of(unused, 10)}. See data.columns.")
    dropped = sum(len(found[outcome]) for outcome in DROPPED)
    counts = {"read": read, "truncated": len(found[RowOutcome.TRUNCATED]), "dropped": dropped}
    rare = {"split": len(found[RowOutcome.SPLIT]), "lost_tokens": int(lost.sum())}
    return counts | {name: count for name, count in rare.items() if count}


def _nothing_to_train(
    cache: TokenCache, found: dict[RowOutcome, RowIndices], names: str, max_length: int, key: str
) -> UsageError:
    if len(found[RowOutcome.TOO_LONG]):
        message = f"every row of {names} is longer than {max_length} tokens. Raise it, or set data.overflow: truncate."
        return UsageError(message, "data.max_length")
    if len(found[RowOutcome.NO_ROOM]):
        message = f"no prompt of {names} leaves room for its completion within {max_length} tokens."
        return UsageError(f"{message} Lower max_new_tokens, or raise data.max_length.", "data.max_length")
    if len(found[RowOutcome.NO_ANSWER_FITS]):
        message = f"no row of {names} has any of its answer within the first {max_length} tokens."
        return UsageError(f"{message} Raise data.max_length.", "data.max_length")
    lacks = "an answer to learn from" if len(found[RowOutcome.NO_ANSWER]) else "a question"
    return UsageError(f"no row has {lacks}, beginning with {cache.places(np.arange(1))[0]}. Check the columns.", key)
