"""Keeps what libraries print off the screen."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO


@contextmanager
def noise_to(log: Path) -> Iterator[TextIO]:
    """Sends this process's output to `log`, that of C++ code too, and yields the real standard output."""
    streams = (sys.stdout, sys.stderr)
    originals = [os.dup(stream.fileno()) for stream in streams]

    def point_at(descriptors: list[int]) -> None:
        for stream, descriptor in zip(streams, descriptors, strict=True):
            stream.flush()
            os.dup2(descriptor, stream.fileno())

    with log.open("a") as file:
        point_at([file.fileno()] * len(streams))
    try:
        yield open(originals[0], "w", encoding=sys.stdout.encoding, errors="backslashreplace", closefd=False)  # noqa: SIM115
    finally:
        point_at(originals)
        for descriptor in originals:
            os.close(descriptor)
