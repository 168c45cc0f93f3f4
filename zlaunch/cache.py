"""Where prepared things are kept between runs, and the digests that name them."""

import errno
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch

import xxhash

from zlaunch.errors import UsageError
from zlaunch.files import atomic_write

WORTH_REMEMBERING = 10**8  # bytes


def cache_folder() -> Path:
    import datasets  # slow, and of no use to those who want only a digest

    return Path(datasets.config.HF_DATASETS_CACHE).resolve() / "zlaunch"


@contextmanager
def caching_in(folder: Path) -> Iterator[None]:
    """Inside, `folder` takes the place of the user's cache, here and in the processes that are started."""
    import datasets

    with (
        patch.object(datasets.config, "HF_DATASETS_CACHE", folder),
        patch.dict(os.environ, HF_DATASETS_CACHE=str(folder)),
    ):
        yield


@contextmanager
def writing_cache() -> Iterator[None]:
    """Explains the error of a cache that can't be written. Those of other files pass."""
    try:
        yield
    except OSError as error:
        root = cache_folder().parent
        path = Path(str(error.filename)).resolve()
        is_denied = error.errno in (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EEXIST)
        if is_denied and error.filename and (path.is_relative_to(root) or root.is_relative_to(path)):
            raise UsageError(
                f"the cache in {root} can't be written ({error.strerror}). "
                "Set HF_DATASETS_CACHE to a folder that you can write to."
            ) from error
        raise


def digest_of(value: Any) -> str:
    """Of bytes, or of JSON values."""
    return xxhash.xxh3_128_hexdigest(value if isinstance(value, bytes) else json.dumps(value).encode())


def file_digest(path: Path) -> str:
    digest = xxhash.xxh3_128()
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            digest.update(chunk)
    return digest.hexdigest()


def remembered_digest(path: Path) -> str:
    """A model's files are read once for this, and again only when they have been touched."""
    status = path.stat()
    if status.st_size < WORTH_REMEMBERING:
        return file_digest(path)
    stamp = [str(path.resolve()), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    note = cache_folder() / "digests" / digest_of(stamp)
    if note.exists() and (digest := note.read_text()):
        return digest
    digest = file_digest(path)
    with suppress(OSError), atomic_write(note) as draft:
        draft.write_text(digest)
    return digest
