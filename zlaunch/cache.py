"""The cache that runs share: where it is, the digests that name its entries, and their eviction."""

import errno
import hashlib
import importlib.util
import json
import os
import re
import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import xxhash

from zlaunch.errors import UsageError
from zlaunch.files import atomic_write

WORTH_REMEMBERING = 10**8  # bytes
EVICT_AFTER_DAYS = 30
_PACKAGE = Path(__file__).parent
_IMPORT = re.compile(r"^ *(?:from|import) (zlaunch[\w.]*)(?: import (\([^)]*\)|.*))?", re.MULTILINE)
# The digests of an entry's code and of its key. zlaunch 0.1 named an entry by one digest of both.
_ENTRY_NAME = re.compile(r"[0-9a-f]{32}(-[0-9a-f]{32})?")


def cache_folder() -> Path:
    import datasets  # It is slow to import, and a digest does not need it.

    return Path(datasets.config.HF_DATASETS_CACHE).resolve() / "zlaunch"


def cache_entry(parent: Path, code: str, key: Any) -> Path:
    """The folder for what the code of that `code_digest` computes from `key`. It need not exist yet.

    This marks the entry as used, and evicts those beside it that other code made and nothing has used for a while.
    So it is only for what can be computed again, and what no stored run points to.
    """
    entry = parent / f"{code}-{digest_of(key)}"
    with suppress(OSError):
        os.utime(entry)
    with suppress(OSError):  # The cache may not exist yet, or another job is evicting too.
        for other in parent.iterdir():
            if (
                _ENTRY_NAME.fullmatch(other.name)
                and not other.name.startswith(code)
                and other.is_dir()
                and _is_unused(other)
            ):
                shutil.rmtree(other, ignore_errors=True)
    return entry


def _is_unused(entry: Path) -> bool:
    """Whether an entry is long unused. A running job and zlaunch 0.1 do not mark it, but they read its files."""
    oldest = time.time() - EVICT_AFTER_DAYS * 24 * 3600
    return entry.stat().st_mtime < oldest and all(file.stat().st_atime < oldest for file in entry.iterdir())


@contextmanager
def caching_in(folder: Path) -> Iterator[None]:
    """Puts `folder` in the place of the user's cache, here and in the processes that are started meanwhile."""
    from unittest.mock import patch  # It imports asyncio, which would delay every spec error.

    import datasets

    with (
        patch.object(datasets.config, "HF_DATASETS_CACHE", folder),
        patch.dict(os.environ, HF_DATASETS_CACHE=str(folder)),
    ):
        yield


@contextmanager
def writing_cache() -> Iterator[None]:
    """Explains the error of a cache that can't be written. Errors about other files pass through."""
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
    """The digest of bytes or JSON values. Checkpoints store such digests, so it must never change."""
    return xxhash.xxh3_128_hexdigest(value if isinstance(value, bytes) else json.dumps(value).encode())


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def remembered_digest(path: Path) -> str:
    """A `file_digest` for which a large file is read once, and again only when it has been touched."""
    status = path.stat()
    if status.st_size < WORTH_REMEMBERING:
        return file_digest(path)
    stamp = [str(path.resolve()), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    memo = cache_folder() / "digests" / digest_of(stamp)
    if memo.exists() and (digest := memo.read_text()):
        return digest
    digest = file_digest(path)
    with suppress(OSError), atomic_write(memo) as draft:
        draft.write_text(digest)
    return digest


@cache  # A process keeps running the code that it has imported, even if the files change.
def code_digest(*modules: str) -> str:
    """The digest of these modules' or packages' source, and of all that they import from zlaunch, however indirectly.

    It is a part of a cache key. A version number would not do: one that nobody raised would train on stale values.
    """
    return digest_of(sorted(map(file_digest, _source_files(modules))))


def _source_files(modules: Iterable[str]) -> set[Path]:
    pending: list[Path] = []
    for name in modules:
        if not (spec := importlib.util.find_spec(name)) or not spec.origin:
            raise ModuleNotFoundError(f"A cache key depends on the module {name}, which does not exist.", name=name)
        file = Path(spec.origin)
        pending += file.parent.rglob("*.py") if spec.submodule_search_locations else [file]
    found = set()
    while pending:
        file = pending.pop()
        if file not in found:
            found.add(file)
            pending += _imported_by(file)
    return found


def _imported_by(file: Path) -> Iterator[Path]:
    """The files of zlaunch that this one imports. A pattern finds them, since parsing would delay every start."""
    for module, names in _IMPORT.findall(file.read_text(encoding="utf-8")):
        path = _PACKAGE.joinpath(*module.split(".")[1:])
        for one in (path, *(path / name for name in re.findall(r"\w+", names))) if path.is_dir() else [path]:
            yield from filter(Path.is_file, (one.with_suffix(".py"), one / "__init__.py"))
