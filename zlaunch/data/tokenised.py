"""Tokenises a dataset once, into Arrow files that every rank and every later run maps."""

import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import pyarrow
import pyarrow.compute
import transformers
import xxhash
from datasets import Dataset, Features, List, Value

from zlaunch.cache import cache_folder, digest_of, file_digest
from zlaunch.data.batches import Examples, Rows
from zlaunch.data.encode import Encoder
from zlaunch.data.layouts import BadRow, Chat, Columns, layout_of, parse
from zlaunch.data.readers import Header
from zlaunch.data.sources import RowSource
from zlaunch.errors import UsageError

ROWS_PER_PROCESS = 10_000
MAX_NESTING = 50
HEADER_ADVICE = "Name them text, or prompt and completion, or map yours with data.columns, as in {question: prompt}."
_RAW = Features(where=Value("string"), row=Value("large_string"))
_TOKENISED = Features(
    tokens=List(Value("int32")),
    trained=List(Value("bool")),
    size=Value("int32"),
    targets=Value("int32"),
    truncated=Value("bool"),
    chat=Value("bool"),
    layout=Value("string"),
    where=Value("string"),
)


@dataclass(frozen=True)
class Tokenised:
    """Every row that was read, with those that have nothing to learn from."""

    table: Dataset

    @classmethod
    def open(cls, folder: Path) -> "Tokenised":
        return cls(datasets.concatenate_datasets([Dataset.from_file(str(f)) for f in sorted(folder.glob("*.arrow"))]))

    def column(self, name: str) -> Any:
        return self.table.data.column(name).to_numpy()

    def usable(self) -> Rows:
        return np.flatnonzero(self.column("targets"))

    def examples(self, rows: Rows) -> Examples:
        def load(wanted: list[int], _step: int) -> dict[str, list[Any]]:
            return self.table[rows[wanted].tolist()]

        return Examples(load, self.column("size")[rows], self.column("targets")[rows])

    def digest(self, rows: Rows) -> str:
        """Of the tokens that these rows train on, in their order. Checkpoints store it, so it must never change."""
        digests = {name: xxhash.xxh3_128() for name in ("size", "tokens", "trained")}
        for batch in self.table.select(rows).select_columns(list(digests)).with_format("arrow").iter(1000):
            for name, digest in digests.items():
                values = batch[name] if name == "size" else pyarrow.compute.list_flatten(batch[name])
                digest.update(values.to_numpy().astype("<i4").tobytes())
        return digest_of([digest.hexdigest() for digest in digests.values()])

    def layouts(self) -> list[str]:
        return self.table.data.column("layout").unique().to_pylist()

    def places(self, rows: Rows) -> list[str]:
        return self.table[rows.tolist()]["where"]


def tokenise(sources: list[RowSource], columns: Columns, encoder: Encoder, settings: Any) -> Path:
    """The cache folder of these rows. `settings` is whatever else decides their tokens, as JSON values."""
    code = [file_digest(file) for file in sorted(Path(__file__).parent.glob("*.py"))]
    identity = [[(source.name, source.fingerprint) for source in sources], settings, code, transformers.__version__]
    folder = cache_folder() / (key := digest_of(identity))
    if folder.exists():
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        draft = Path(scratch, "tokenised")
        draft.mkdir()
        raw = _gathered(sources, columns, scratch, key)
        processes = min(len(os.sched_getaffinity(0)), 32, len(raw) // ROWS_PER_PROCESS)
        raw.map(
            _encode,
            fn_kwargs={"encoder": encoder},
            batched=True,
            batch_size=100,
            remove_columns=["row"],
            features=_TOKENISED,
            cache_file_name=str(draft / "rows.arrow"),
            new_fingerprint=key,
            num_proc=processes if processes > 1 else None,
        )
        with suppress(OSError):  # another job got there first
            draft.rename(folder)
    return folder


def _gathered(sources: list[RowSource], columns: Columns, scratch: str, key: str) -> Dataset:
    """All rows in one table on disk, each as JSON text, since rows of one file may differ in shape."""

    def rows() -> Iterator[dict[str, str]]:
        for source in sources:
            where = None
            for where, row in source.rows(Header(columns.is_header, HEADER_ADVICE)):
                try:
                    yield {"where": where, "row": json.dumps(_shallow(columns.select(row)), default=str)}
                except BadRow as error:
                    raise UsageError(f"{where}: {error}") from None
            if where is None and len(sources) == 1:
                raise UsageError(f"{source.name} has no rows. Give a file with some.")
        if columns.unseen:
            raise UsageError(f"{sources[0].name} has no column {min(columns.unseen)}. Check its name.", "data.columns")

    try:
        return Dataset.from_generator(rows, _RAW, cache_dir=scratch, fingerprint=key)
    except datasets.exceptions.DatasetGenerationError as error:
        raise error.__cause__ or error from None
    except (ValueError, pyarrow.ArrowException) as error:
        raise UsageError(f"no rows could be read from {sources[0].name} and the others ({error}).") from error


def _shallow(value: Any, depth: int = 0) -> Any:
    if depth > MAX_NESTING:
        raise BadRow(f"it nests deeper than {MAX_NESTING} levels. Flatten it.")
    for inner in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        _shallow(inner, depth + 1)
    return value


def _encode(batch: dict[str, list[str]], encoder: Encoder) -> dict[str, list[Any]]:
    encoded, chats, layouts = [], [], []
    for where, text in zip(batch["where"], batch["row"], strict=True):
        columns = json.loads(text)
        layouts.append(layout_of(columns))
        try:
            row = parse(columns)
            encoded.append(encoder(row))
        except BadRow as error:
            raise UsageError(f"{where}: {error}") from None
        chats.append(isinstance(row, Chat))
    return {
        "tokens": [row.tokens for row in encoded],
        "trained": [row.trained for row in encoded],
        "size": [len(row.tokens) for row in encoded],
        "targets": [sum(row.trained) for row in encoded],
        "truncated": [row.truncated for row in encoded],
        "chat": chats,
        "layout": layouts,
        "where": batch["where"],
    }
