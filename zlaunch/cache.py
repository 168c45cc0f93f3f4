"""Where prepared things are kept between runs, and the digests that name them."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from uuid import uuid4

import datasets
import xxhash


def cache_folder() -> Path:
    return Path(datasets.config.HF_DATASETS_CACHE).resolve() / "zlaunch"


def digest_of(value: Any) -> str:
    """Of bytes, or of JSON values."""
    return xxhash.xxh3_128_hexdigest(value if isinstance(value, bytes) else json.dumps(value).encode())


def file_digest(path: Path) -> str:
    digest = xxhash.xxh3_128()
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            digest.update(chunk)
    return digest.hexdigest()


@contextmanager
def drafted(path: Path) -> Iterator[Path]:
    """Yields where to write the file `path`. Other ranks and jobs see it whole or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f"{uuid4().hex}.draft{path.suffix}")
    try:
        yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
