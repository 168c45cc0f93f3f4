"""A result gets its final name only after it has been read back."""

import os
from collections.abc import Container, Iterator
from contextlib import contextmanager
from pathlib import Path

from zlaunch.errors import ZlaunchError, some_of
from zlaunch.run_folder import STAGING_SUFFIX
from zlaunch.weights.source import Source, UnreadableWeights
from zlaunch.weights.tensors import Layout, TensorInfo, checksum, is_finite


class VerificationError(ZlaunchError):
    pass


def verify_tensors(path: Path, layout: Layout, checksums: dict[str, str], verbatim: Container[str] = ()) -> None:
    """Reads `path` or its shards back. The `verbatim` keys, such as a source's masks, may hold infinities."""
    try:
        saved = Source(path.parent, (path.name,))
    except UnreadableWeights as error:
        raise VerificationError(str(error)) from error
    if differing := sorted(saved.layout.keys() ^ layout.keys()):
        raise VerificationError(f"these keys are missing or not expected: {some_of(differing)}")
    for key, expected in layout.items():
        tensor = saved.read(key)
        if TensorInfo.of(tensor) != expected:
            raise VerificationError(f"{key} is {TensorInfo.of(tensor)}, not {expected}")
        if checksum(tensor) != checksums[key]:
            raise VerificationError(f"{key} reads back with other values than were written")
        if key not in verbatim and not is_finite(tensor):
            raise VerificationError(f"{key} holds NaN or infinity as {expected.dtype}")


@contextmanager
def staged(final: Path, is_folder: bool = True) -> Iterator[Path]:
    """Yields a new folder or file, and renames it to `final` if the block ends well. Otherwise it is kept as it is."""
    draft = draft_of(final)
    try:
        if is_folder:
            draft.mkdir(parents=True)
        yield draft
        for path in (*draft.rglob("*"), draft):
            sync(path)
        if final.is_file():
            raise FileExistsError(f"{final} exists")
        draft.rename(final)  # fails, and replaces nothing, if `final` is a folder that holds anything
        sync(final.parent)
    except VerificationError as error:
        raise ZlaunchError(f"{final} failed its check: {error}. What was written is kept in {draft}.") from error
    except OSError as error:
        raise ZlaunchError(f"Writing {final} failed: {error}. What was written is kept in {draft}.") from error


def draft_of(final: Path) -> Path:
    return final.with_name(final.name + STAGING_SUFFIX)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
