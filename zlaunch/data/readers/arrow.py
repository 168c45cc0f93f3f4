"""Reads Parquet files, and the Arrow tables of `datasets`.

Arrow unpacks a cell before it can be measured, which takes about three times its size. `datasets` parses a hub
dataset's files before our limits apply.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import datasets
import pyarrow
import pyarrow.compute
import pyarrow.parquet

from zlaunch.data.readers.files import MAX_ROW_BYTES, MAX_ROW_CHARACTERS, Header, LocatedRows, OnProgress, too_long
from zlaunch.errors import UsageError

BATCH_ROWS = 100
BATCH_BYTES = 200_000_000
MAX_COMPRESSION = 200  # Text that is compressed more than this, at a size over BATCH_BYTES, is no dataset.


def parquet_rows(path: Path, wanted: Header, report: OnProgress) -> LocatedRows:
    with opened_parquet(path) as file:
        total = file.metadata.num_rows
        rows = (row for group in range(file.num_row_groups) for row in row_group(path, file, group, wanted))
        for count, row in enumerate(rows, 1):
            if count % BATCH_ROWS == 0:
                report(count / total)
            yield row


@contextmanager
def opened_parquet(path: Path) -> Iterator[pyarrow.parquet.ParquetFile]:
    # Python opens it, since Arrow takes only names that are UTF-8.
    with path.open("rb") as stored, pyarrow.parquet.ParquetFile(stored, buffer_size=1 << 20, pre_buffer=False) as file:
        yield file


def row_group(path: Path, file: pyarrow.parquet.ParquetFile, group: int, wanted: Header, step: int = 1) -> LocatedRows:
    metadata = file.metadata.row_group(group)
    before = sum(file.metadata.row_group(earlier).num_rows for earlier in range(group))
    columns = [metadata.column(index) for index in range(metadata.num_columns)]
    # Arrow unpacks a cell whole, so one that would exhaust the memory is refused by the sizes in the footer.
    for column in columns:
        size = column.total_uncompressed_size
        plausible = min(MAX_COMPRESSION * column.total_compressed_size, MAX_ROW_BYTES * column.num_values)
        if size > max(BATCH_BYTES, plausible):
            raise UsageError(
                f"{too_long(f'{path}, rows {before + 1} to {before + metadata.num_rows}')} "
                f"Their column {column.path_in_schema} unpacks to {size // 10**6:,} MB."
            )
    # A value that many rows share is stored once, so each row may be as large as the whole group.
    stored = sum(column.total_uncompressed_size for column in columns)
    batch_rows = max(1, min(BATCH_ROWS, BATCH_BYTES // max(1, stored)))
    features = {} if wanted.verbatim else datasets.Features.from_arrow_schema(file.schema_arrow)
    batches = file.iter_batches(batch_rows, [group], use_threads=False)
    return arrow_rows(str(path), batches, features, wanted, before, step)


def arrow_rows(
    name: str, batches: Iterable[Any], features: Any, wanted: Header, before: int = 0, step: int = 1
) -> LocatedRows:
    """Every `step`th row, although all are held to the size limit. `before` rows precede these batches."""
    encoded = {column: feature for column, feature in (features or {}).items() if _is_encoded(feature, wanted)}
    done = 0
    for batch in batches:
        is_large = batch.nbytes > MAX_ROW_CHARACTERS
        for index in range(len(batch)) if is_large else ():
            if sum(map(_characters, batch.slice(index, 1).columns)) > MAX_ROW_CHARACTERS:
                raise too_long(f"{name}, row {before + done + index + 1}")
        chosen = range(-done % step, len(batch), step)
        if step == 1 and not is_large:
            rows = batch.to_pylist()
        else:
            rows = (batch.slice(index, 1).to_pylist()[0] for index in chosen)
        for index, row in zip(chosen, rows, strict=True):
            # A null cell counts as an empty one, as in a CSV file. Without it the row could take another layout.
            cells = {column: _decoded(cell, encoded.get(column), wanted) for column, cell in row.items()}
            yield f"{name}, row {before + done + index + 1}", {c: "" if v is None else v for c, v in cells.items()}
        done += len(batch)


def _characters(array: Any) -> int:
    """The length of all the text in an array. Images and other bytes have their own limits."""
    if isinstance(array, pyarrow.ChunkedArray):
        return sum(map(_characters, array.chunks))
    if isinstance(array, pyarrow.ExtensionArray):
        return _characters(array.storage)
    if isinstance(array, pyarrow.DictionaryArray):
        return _characters(array.dictionary_decode())
    if isinstance(array, pyarrow.StructArray):
        return sum(map(_characters, array.flatten()))
    if isinstance(array, pyarrow.MapArray):
        return sum(_characters(entry.values) for entry in array if entry.is_valid)
    if pyarrow.types.is_nested(array.type):
        return _characters(array.flatten())
    if array.type in (pyarrow.string(), pyarrow.large_string(), pyarrow.string_view()):
        text = array.cast(pyarrow.large_string())
        return max(len(array), pyarrow.compute.sum(pyarrow.compute.utf8_length(text)).as_py() or 0)
    return len(array)


def _is_encoded(feature: Any, wanted: Header) -> bool:
    """Whether a value of this feature is stored as something else, as a class label is. Images stay bytes."""
    if isinstance(feature, dict):
        return any(_is_encoded(inner, wanted) for inner in feature.values())
    if isinstance(feature, datasets.List | datasets.LargeList):
        return _is_encoded(feature.feature, wanted)
    if wanted.verbatim:
        return getattr(feature, "decode", False) and not isinstance(feature, datasets.Image)
    return isinstance(feature, datasets.ClassLabel) or (isinstance(feature, datasets.Json) and feature.decode)


def _decoded(value: Any, feature: Any, wanted: Header) -> Any:
    if value is None:
        return None
    if feature is not None and not isinstance(feature, dict | datasets.List | datasets.LargeList):
        if isinstance(feature, datasets.ClassLabel) and not wanted.verbatim:
            return feature.names[value] if 0 <= value < feature.num_classes else None  # -1 is "not labelled"
        if _is_encoded(feature, wanted):
            return _decoded(feature.decode_example(value), None, wanted)
        feature = None
    if isinstance(value, dict):
        # Arrow gives every row the keys of all rows, as nulls. In a tool's arguments they would be trained on.
        present = {key: inner for key, inner in value.items() if inner is not None}
        return {key: _decoded(inner, feature and feature.get(key), wanted) for key, inner in present.items()}
    if isinstance(value, list):
        return [_decoded(inner, feature and feature.feature, wanted) for inner in value]
    return value
