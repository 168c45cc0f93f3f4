"""Tokenises a dataset once, into Arrow files that every rank and every later run reads."""

import json
import shutil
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
from datasets import Dataset, Features, Value

from zlaunch.cache import cache_folder, digest_of, file_digest
from zlaunch.data.batches import Rows
from zlaunch.data.columns import Columns
from zlaunch.data.encode import Encoder
from zlaunch.data.indexed import write_index
from zlaunch.data.layouts import LAYOUTS, BadRow, Layouts
from zlaunch.data.readers import Header
from zlaunch.data.sequences import FEATURES, sequences_of
from zlaunch.data.sources import RowSource
from zlaunch.data.vision import with_image_files
from zlaunch.data.workers import in_workers
from zlaunch.errors import UsageError
from zlaunch.limits import usable_cpus

ROWS_PER_PROCESS = 10_000
IMAGE_ROWS_PER_PROCESS = 200
MAX_NESTING = 50
HEADER_ADVICE = "Name them {}, or map yours with data.columns, as in {{question: prompt}}."
_RAW = Features(where=Value("string"), row=Value("large_string"), has_images=Value("bool"))


@dataclass(frozen=True)
class Tokenised:
    """Every row that was read, with those that have nothing to learn from."""

    table: Dataset

    @classmethod
    def open(cls, folder: Path) -> "Tokenised":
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
        return self.table[rows.tolist()]["where"]


def tokenise(sources: list[RowSource], columns: Columns, encoder: Encoder, settings: Any) -> Path:
    """The cache folder of these rows. `settings` is whatever else decides their tokens, as JSON values."""
    code = [file_digest(file) for file in sorted(Path(__file__).parent.glob("*.py"))]
    # Images are named from where the data file lies.
    places = [(source.name, source.fingerprint, str(_folder_of(source))) for source in sources]
    folder = cache_folder() / (
        key := digest_of([places, settings, list(columns.layouts), code, transformers.__version__])
    )
    if folder.exists():
        if Tokenised.open(folder).images_are_unchanged():
            return folder
        shutil.rmtree(folder)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        draft = Path(scratch, "tokenised")
        draft.mkdir()
        raw = _gathered(sources, columns, scratch, key)
        has_images = pyarrow.compute.any(raw.data.column("has_images")).as_py()
        share = IMAGE_ROWS_PER_PROCESS if has_images else ROWS_PER_PROCESS
        shards = max(1, min(usable_cpus(), 32, len(raw) // share))

        def encode(shard: int) -> None:
            raw.shard(shards, shard, contiguous=True).map(
                _encode,
                fn_kwargs={"encoder": encoder, "layouts": columns.layouts, "as_chat": has_images},
                batched=True,
                batch_size=100,
                remove_columns=list(_RAW),
                features=FEATURES,
                cache_file_name=str(draft / f"rows-{shard:02}.arrow"),
                new_fingerprint=key,
            )

        in_workers(encode, shards)
        write_index(draft)
        with suppress(OSError):  # another job got there first
            draft.rename(folder)
    return folder


def header_of(columns: Columns) -> Header:
    usual = "text, or prompt and completion" if columns.layouts == LAYOUTS else "prompt, chosen and rejected"
    return Header(columns.is_header, HEADER_ADVICE.format(usual))


def _gathered(sources: list[RowSource], columns: Columns, scratch: str, key: str) -> Dataset:
    """All rows in one table on disk, each as JSON text, since rows of one file may differ in shape."""

    def rows() -> Iterator[dict[str, Any]]:
        for source in sources:
            where, folder = None, _folder_of(source)
            for where, row in source.rows(header_of(columns)):
                try:
                    selected = with_image_files(_shallow(columns.select(row)), folder)
                    yield {
                        "where": where,
                        "row": json.dumps(selected, default=str),
                        "has_images": bool(selected["images"]),
                    }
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


def _folder_of(source: RowSource) -> Path | None:
    path = Path(source.name).absolute()
    return path.parent if path.is_file() else path if path.is_dir() else None


def _encode(batch: dict[str, list[str]], encoder: Encoder, layouts: Layouts, as_chat: bool) -> dict[str, list[Any]]:
    rows = zip(batch["where"], map(json.loads, batch["row"]), strict=True)
    encoded = [one for where, row in rows for one in sequences_of(where, row, encoder, layouts, as_chat)]
    return {name: [sequence[name] for sequence in encoded] for name in FEATURES}
