"""New files that replace nothing, and appear all together or not at all."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path

from zlaunch.errors import UsageError

Content = bytes | dict[str, bytes]  # a file, or a folder of files


def place_for(wanted: Path, content: Content | None = None) -> Path:
    """The first of name, name-2, name-3 and so on that is free, or that holds just this content already."""
    stem, dot, suffixes = wanted.name.partition(".")
    names = (wanted.with_name(f"{stem}-{number}{dot}{suffixes}") if number > 1 else wanted for number in count(1))
    return next(path for path in names if not os.path.lexists(path) or (content and _holds(path, content)))


@contextmanager
def created(contents: Mapping[Path, Content]) -> Iterator[None]:
    """Removes them again, with the folders that it made, if a write or the body fails."""
    with ExitStack() as undo:
        for path, content in contents.items():
            try:
                _create(path, content, undo)
            except OSError as error:
                raise UsageError(f"can't write {path} ({error.strerror}). Give a SPEC in another folder.") from None
        yield
        undo.pop_all()


def _create(path: Path, content: Content, undo: ExitStack) -> None:
    if not os.path.lexists(path.parent):
        _create(path.parent, {}, undo)
    if isinstance(content, bytes):
        with path.open("xb") as file:
            undo.callback(path.unlink)
            file.write(content)
    elif not path.is_dir():  # new/.. is there once new is
        path.mkdir()
        undo.callback(path.rmdir)
        for name, inner in content.items():
            _create(path / name, inner, undo)


def _holds(path: Path, content: Content) -> bool:
    with suppress(OSError):
        if isinstance(content, bytes):
            return path.stat().st_size == len(content) and path.read_bytes() == content
        names = {inner.name for inner in path.iterdir()}
        return names == content.keys() and all(_holds(path / name, inner) for name, inner in content.items())
    return False
