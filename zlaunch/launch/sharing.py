"""Whether two machines see one folder. Names prove nothing: each may have a /scratch of its own."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from uuid import uuid4

LOOK_EVERY_SECONDS = 0.25


@contextmanager
def probe_in(folder: Path) -> Iterator[Path]:
    """A file that was never there before."""
    folder.mkdir(parents=True, exist_ok=True)
    (probe := folder.resolve() / f"probe-{uuid4().hex}").touch()
    try:
        yield probe
    finally:
        probe.unlink()


def is_seen(probe: Path, patience_seconds: float = 0) -> bool:
    deadline = time.monotonic() + patience_seconds
    while True:
        for folder in reversed(probe.parents[:3]):
            look_afresh(folder)
        with suppress(OSError):
            if probe.exists():
                return True
        if time.monotonic() > deadline:
            return False
        time.sleep(LOOK_EVERY_SECONDS)


def look_afresh(folder: Path) -> None:
    """NFS remembers for up to a minute that a name was absent, unless its folder is listed."""
    with suppress(OSError):
        next(folder.iterdir(), None)
