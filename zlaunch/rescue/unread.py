"""The files that may hold weights, and that an examination did not read. While there are any, nothing is lost."""

import itertools
import re
from collections.abc import Container, Iterator, Sequence
from pathlib import Path

from zlaunch.errors import some_of
from zlaunch.weights.source import PICKLE_SUFFIXES

DEEPEST = 4
MOST_FILES = 20_000  # a broken file may lie in a home folder
_SUFFIXES = {".safetensors", *PICKLE_SUFFIXES, ".distcp", ".gguf", ".h5", ".msgpack", ".npz", ".onnx", ".nemo", ".sft"}
_NO_WEIGHTS = re.compile(r"optim|scheduler|rng_state|random_states|training_args|scaler|sampler|exp_avg|\.")
_ONE_RANKS = re.compile(r"\.distcp$|_(optim|model)_states\.pt$")


def unread_weights(path: Path, read: Container[Path]) -> list[Path]:
    """Within a folder, or beside a file. A folder stands for its ranks' files. `read` has resolved paths."""
    files = _files(path, DEEPEST) if path.is_dir() else _files(path.parent, 1)
    weights = (file for file in itertools.islice(files, MOST_FILES) if file.suffix.lower() in _SUFFIXES)
    unread = (file for file in weights if file.resolve() not in read and file.stat().st_size)
    return list(dict.fromkeys(file.parent if _ONE_RANKS.search(file.name) else file for file in unread))


def about_unread(paths: Sequence[Path | str]) -> str:
    return (
        f"These may hold some, and were not read: {some_of(map(str, paths), 8)}. Delete nothing. "
        "Inspect each by its own path, or convert it with the tool that wrote it."
    )


def _files(folder: Path, depth: int) -> Iterator[Path]:
    entries = sorted(path for path in folder.glob("*") if not _NO_WEIGHTS.match(path.name))
    yield from (path for path in entries if path.is_file())
    for inner in (path for path in entries if depth and path.is_dir()):
        yield from _files(inner, depth - 1)
