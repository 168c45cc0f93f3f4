"""Atomic writes: a file or folder is written under a draft name, and gets its own only once it is whole."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from uuid import uuid4

DRAFT_SUFFIX = ".partial"


def draft_of(final: Path) -> Path:
    """The draft's name in a run folder. It is fixed, so that the next run recognizes what a kill left behind."""
    return final.with_name(final.name + DRAFT_SUFFIX)


def publish(draft: Path, final: Path, durable: bool = False) -> None:
    """Renames `draft` in one step. That replaces a file, and fails on a folder that holds anything.

    A durable one is flushed to the disk first, so it is whole even after the machine has crashed.
    """
    for path in (*draft.rglob("*"), draft) if durable else ():
        fsync(path)
    draft.replace(final)
    if durable:
        fsync(final.parent)


@contextmanager
def atomic_write(final: Path, draft: Path | None = None) -> Iterator[Path]:
    """Yields the path to write a file or folder at. It is published if the block ends well, and removed otherwise.

    By default the draft has a name of its own, so ranks and jobs may write the same cache entry at once.
    """
    if not draft:
        final.parent.mkdir(parents=True, exist_ok=True)
        draft = final.with_name(f"{uuid4().hex}.draft{final.suffix}")
    try:
        yield draft
        try:
            publish(draft, final)
        except OSError:
            if not (draft.is_dir() and final.is_dir()):  # Otherwise another job has written the folder meanwhile.
                raise
    finally:
        if draft.is_dir():
            shutil.rmtree(draft)
        else:
            draft.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    with atomic_write(path, draft_of(path)) as draft:
        draft.write_text(json.dumps(value, indent=2) + "\n")


def fsync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
