"""Data at a URL: fsspec copies it into the cache, from where it is read as any local file or folder is."""

import glob
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote, urlsplit
from uuid import uuid4

import fsspec

from zlaunch.cache import cache_folder, digest_of, writing_cache
from zlaunch.errors import UsageError, in_one_line
from zlaunch.files import atomic_write
from zlaunch.hub import is_full_disk
from zlaunch.progress import Progress
from zlaunch.spec.paths import without_credentials

WEB = ("http", "https")
COMPLETE = "complete.json"
CREDENTIALS = {
    "s3": "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE; FSSPEC_S3_ANON=true reads a public bucket",
    "gs": "GOOGLE_APPLICATION_CREDENTIALS",
    "hf": "HF_TOKEN",
}
# Of what a server says about a file, these change while the file stays the same: a redirect's target, and access times.
_FLEETING = ("url", "time", "atime", "last_accessed_on")


class _Unavailable(UsageError):
    """The server can't be reached or refuses, so what the URL names may well be unchanged."""


def local_copy(url: str, key: str, progress: Progress) -> str:
    """The file, folder or pattern in the cache that has what the URL names. Only new or changed files are fetched."""
    home = cache_folder() / "downloads" / digest_of(url)
    try:
        with _explaining(url, key):
            system, path = fsspec.core.url_to_fs(url, use_listings_cache=False)
            place, files = _listing(system, path, _protocol(url) in WEB)
    except _Unavailable as error:  # A run must be able to resume all the same.
        if not (earlier := _earlier_copy(home)):
            raise
        progress.note(f"{error} Going on with the copy that was downloaded earlier, which may be out of date.")
        return earlier
    if not files:
        raise UsageError(f"there is no file at {url}. Check the URL.", key)
    if strays := [name for name in files if name.is_absolute() or ".." in name.parts]:
        raise UsageError(f"{url} has a file named {strays[0]}, which would lie outside its copy. Rename it.", key)

    copies = {home / "files" / name: info for name, info in files.items()}
    records = {copy: home / "versions" / digest_of(os.fsencode(copy)) for copy in copies}
    wanted = {copy: info for copy, info in copies.items() if not _is_current(copy, records[copy], info)}
    with writing_cache():
        for gone in {path for path in (home / "files").rglob("*") if path.is_file()} - copies.keys():
            gone.unlink(missing_ok=True)
        if wanted:
            progress.stage(f"Downloading {url}")
        total = sum(info["size"] or 0 for info in wanted.values())
        done = 0
        for copy, info in wanted.items():
            for folder in (copy.parent, records[copy].parent):
                folder.mkdir(parents=True, exist_ok=True)
            with atomic_write(copy, home / f"{uuid4().hex}.draft") as draft, _explaining(url, key):
                system.get_file(info["name"], str(draft), callback=_Reporting(progress, done, total))
                if info["size"] not in (None, draft.stat().st_size):
                    raise OSError(f"{copy.name} came with {draft.stat().st_size:,} of its {info['size']:,} bytes")
            records[copy].write_text(_version(copy, info))
            done += info["size"] or 0
        with atomic_write(home / COMPLETE) as draft:
            draft.write_text(json.dumps([place, _stamps(home)]))
    return str(home / "files" / place)


def _earlier_copy(home: Path) -> str | None:
    """The last download that was completed, if its files are still as it left them."""
    with suppress(OSError, ValueError):
        place, stamps = json.loads((home / COMPLETE).read_bytes())
        if stamps == _stamps(home):
            return str(home / "files" / place)
    return None


def _stamps(home: Path) -> str:
    files = sorted(path for path in (home / "files").rglob("*") if path.is_file())
    return digest_of([(str(file), _version(file, {})) for file in files])


def _listing(system: Any, path: str, is_web: bool) -> tuple[str, dict[PurePosixPath, dict[str, Any]]]:
    """The name or pattern of the copy, and the files by the names that they get. A web address is one file."""
    if is_web:
        name = PurePosixPath(unquote(urlsplit(path).path)).name or "index"
        return name, {PurePosixPath(name): system.info(path)}
    if glob.has_magic(path):
        above = path[: path.rfind("/", 0, min(path.find(mark) for mark in "*?[" if mark in path)) + 1]
        place, found = "**/*", system.glob(path, detail=True)
    else:
        info = system.info(path)
        path = info["name"].rstrip("/")
        parent, slash, place = path.rpartition("/")
        above = parent + slash
        found = system.find(path, detail=True) if info["type"] == "directory" else {path: info}
    # An object whose name ends in a slash only marks a folder.
    files = {name: info for name, info in found.items() if info["type"] == "file" and not name.endswith("/")}
    return place, {PurePosixPath(name.removeprefix(above)): info for name, info in files.items()}


def _is_current(copy: Path, record: Path, info: dict[str, Any]) -> bool:
    """Whether the copy is intact and of this version. A file that the server tells by its size alone is never that."""
    is_told = bool(info.keys() - {"name", "size", "type", "mimetype", "partial", *_FLEETING})
    return is_told and copy.is_file() and record.is_file() and record.read_text() == _version(copy, info)


def _version(copy: Path, info: dict[str, Any]) -> str:
    told = sorted((name, repr(value)) for name, value in info.items() if name not in _FLEETING)
    status = copy.stat()
    return digest_of([told, status.st_size, status.st_mtime_ns])


class _Reporting(fsspec.Callback):
    """Shows one file's progress as a part of the whole download's."""

    def __init__(self, progress: Progress, done: int, total: int) -> None:
        super().__init__()
        self._progress = progress
        self._done = done
        self._total = total

    def call(self, *_arguments: Any, **_options: Any) -> None:
        if self._total:
            self._progress.advance(self._done + self.value, self._total, "bytes")


def _protocol(url: str) -> str:
    return url.partition("://")[0].lower()


@contextmanager
def _explaining(url: str, key: str) -> Iterator[None]:
    """Explains a failure. Its cause is dropped, since a library's traceback may show a signed address."""
    protocol = _protocol(url)
    try:
        yield
    except ImportError as error:
        package = getattr(error.__cause__, "name", None)
        advice = f"Run pip install {package}" if package else in_one_line(error)
        raise UsageError(f"a package that reads {protocol}:// is missing. {advice}", key) from None
    except Exception as error:  # Each file system has errors of its own.
        if is_full_disk(error):
            raise
        cause = error.__cause__ if protocol in WEB and error.__cause__ else error
        why = without_credentials(in_one_line(cause))
        is_gone = isinstance(cause, FileNotFoundError) or getattr(cause, "status", None) in (404, 410)
        what = "there is no such file" if is_gone else f"{type(cause).__name__}: {why}"
        credentials = f", and your credentials: {CREDENTIALS[protocol]}" if protocol in CREDENTIALS else ""
        kind = UsageError if is_gone else _Unavailable
        raise kind(f"{url} can't be downloaded ({what}). Check the URL{credentials}.", key) from None
