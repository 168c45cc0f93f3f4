"""Models known by their shapes alone. Inside `outlines_only`, no weight is downloaded or read."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path

from zlaunch.weights.tensors import Layout


@dataclass
class Outlines:
    layouts: dict[Path, Layout] = field(default_factory=dict)  # by folder: from the headers of files that are not here
    assumed: set[Path] = field(default_factory=set)  # folders with no headers, whose shapes come from their config
    to_download: dict[tuple[str, str], int] = field(default_factory=dict)  # the bytes of each repository's file


_OUTLINES: ContextVar[Outlines | None] = ContextVar("outlines", default=None)


def outlines() -> Outlines | None:
    """None where the weights themselves are wanted."""
    return _OUTLINES.get()


@contextmanager
def outlines_only() -> Iterator[Outlines]:
    before = _OUTLINES.set(found := Outlines())
    try:
        yield found
    finally:
        _OUTLINES.reset(before)
