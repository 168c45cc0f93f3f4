"""Downloads a model from the Hugging Face Hub: once, and only the files that will be loaded."""

import glob
import json
import shlex
import shutil
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from huggingface_hub.errors import (
    CachedRepoTreeNotFoundError,
    EntryNotFoundError,
    IncompleteSnapshotError,
    LocalEntryNotFoundError,
)
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_backoff
from rich.filesize import decimal
from tqdm import tqdm

from zlaunch.errors import UsageError, ZlaunchError, in_one_line, some_of
from zlaunch.hub import connection_error, explain_hub_error, is_full_disk
from zlaunch.models.side_files import CODE_FILES, MODEL_SETTINGS, TOKENIZER_FILES
from zlaunch.progress import Progress
from zlaunch.spec.paths import is_hub_id
from zlaunch.spec.schema import ModelSpec
from zlaunch.tensors.reader import (
    MAX_HEADER_BYTES,
    MODEL_FILES,
    KnownShapes,
    WeightLayout,
    has_weights,
    index_name,
    known_shapes,
    tensor_info,
    weight_files,
)

WeightNames = Mapping[str, tuple[str, ...]]  # by subfolder: the names that its weights may have

_ONE_MODEL: WeightNames = {".": MODEL_FILES}
MODEL_SIDE_FILES = (*MODEL_SETTINGS, *TOKENIZER_FILES, *map(index_name, MODEL_FILES))
_HEADERS_AT_ONCE = 8
USUAL_HEADER_BYTES = 100_000
# Without one of these the result is the same, or its loader says what is missing.
_OPTIONAL = ("LICENSE*", "NOTICE*", "*.index.json", "*.index.*.json", *CODE_FILES)
_VOCABULARIES = ("vocab*", "merges.txt", "tekken.json", "*.model", "*.model.*", "*.tiktoken", "*.spm")


def fetch_side_files(model: ModelSpec, patterns: tuple[str, ...] = MODEL_SIDE_FILES) -> Path:
    """Fetches the side files and returns the model's folder, so that bad data is refused before the long download."""
    if not is_hub_id(model.path):
        return Path(model.path).resolve()
    wanted = [*patterns, *(CODE_FILES if model.trust_remote_code else ())]
    with _explained(model):
        network_error = connection_error(model.path, "model")
        offline = bool(network_error)
        try:
            revision = _commit_of(model, patterns[0], offline)
            path = hub.snapshot_download(model.path, revision=revision, allow_patterns=wanted, local_files_only=offline)
            return Path(path)
        except IncompleteSnapshotError as error:
            return _usable_snapshot(model.path, Path(error.snapshot_path), wanted)
        except LocalEntryNotFoundError as error:
            raise network_error or error from error.__cause__


def listed_files(name: str, folder: Path) -> list[str]:
    """The paths of a repository's files, as `fetch_side_files` has seen them. `folder` is its snapshot."""
    try:
        return [entry.path for entry in hub.get_cached_repo_tree(name, revision=folder.name)]
    except CachedRepoTreeNotFoundError:  # The hub is out of reach, and another tool has filled the cache.
        return [str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()]


def _usable_snapshot(name: str, folder: Path, patterns: list[str]) -> Path:
    """Accepts a cached snapshot that lacks only files it can do without, as one that `from_pretrained` filled does."""
    listed = [Path(path) for path in listed_files(name, folder)]
    needed = [path for path in listed if _is_needed(path, patterns, listed)]
    if missing := [str(path) for path in needed if not (folder / path).exists()]:
        raise UsageError(
            f"{name} is in the cache without {some_of(missing)}, and the Hugging Face Hub is offline or can't be "
            f"reached. Where it can, run: {shlex.join(['hf', 'download', name, *missing, '--revision', folder.name])}",
            "model.path",
        )
    return folder


def _is_needed(path: Path, patterns: list[str], listed: list[Path]) -> bool:
    # To the hub, `*.model` also matches original/tokenizer.model, which nothing loads.
    is_wanted = any(path.match(pattern) and len(path.parts) == len(Path(pattern).parts) for pattern in patterns)
    is_superseded = any(map(path.match, _VOCABULARIES)) and path.with_name("tokenizer.json") in listed
    return is_wanted and not is_superseded and not any(map(path.match, _OPTIONAL))


def fetch_weights(model: ModelSpec, folder: Path, progress: Progress, parts: WeightNames = _ONE_MODEL) -> None:
    # A 16-bit variant that happens to be in the cache must not stand in for the hub's own weights.
    usable = {part: names if hub.is_offline_mode() else names[:2] for part, names in parts.items()}
    if not is_hub_id(model.path) or all(has_weights(folder / part, names) for part, names in usable.items()):
        return

    class Bar(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            options.pop("name", None)
            super().__init__(*args, **options)

        def display(self, *_: Any, **__: Any) -> None:
            if self.unit == "B":
                progress.advance(self.n, needed, "bytes")

    with _explained(model):
        if network_error := connection_error(model.path, "model"):
            if known_shapes():  # the configs are here, and they give the shapes too
                return
            raise network_error
        commit = folder.name  # a snapshot's folder is named after its commit
        listing = hub.list_repo_tree(model.path, revision=commit, recursive=True)
        sizes = {entry.path: entry.size for entry in listing if isinstance(entry, hub.RepoFile)}
        wanted = list(_weight_paths(folder, parts, sizes))
        absent = [path for path in wanted if not (folder / path).exists()]
        if shapes := known_shapes():
            shapes.to_download |= {(model.path, name): sizes.get(name, 0) for name in absent}
            _fetch_headers(model.path, folder, wanted, shapes)
            return
        needed = sum(sizes.get(name, 0) for name in absent)
        free = shutil.disk_usage(folder).free
        if needed > free:
            raise UsageError(
                f"{model.path} needs {decimal(needed)}, and the disk of {folder} has {decimal(free)} free. "
                "Make room, or set HF_HOME to a folder on a larger disk.",
                "model.path",
            )
        progress.stage(f"Downloading {model.path} ({decimal(needed)})")
        patterns = list(map(glob.escape, absent))
        hub.snapshot_download(model.path, revision=commit, allow_patterns=patterns, tqdm_class=Bar)


def _commit_of(model: ModelSpec, file: str, offline: bool) -> str | None:
    """The commit that the files come from, as for `from_pretrained`. A mirror's API may name another."""
    try:
        path = hub.hf_hub_download(model.path, file, revision=model.revision, local_files_only=offline)
    except EntryNotFoundError:
        return model.revision
    return Path(path).parts[-1 - len(Path(file).parts)]


def _fetch_headers(name: str, folder: Path, paths: list[str], shapes: KnownShapes) -> None:
    """Learns the shapes in safetensors files by range requests. A pickle has no header."""
    paths = [path for path in paths if path.endswith(".safetensors") and (folder / path).parent not in shapes.layouts]
    with ThreadPoolExecutor(_HEADERS_AT_ONCE) as pool:
        for path, layout in zip(paths, pool.map(partial(_fetch_layout, name, folder.name), paths), strict=True):
            shapes.layouts.setdefault((folder / path).parent, {}).update(layout)


def _fetch_layout(name: str, commit: str, path: str) -> WeightLayout:
    """Reads one file's header. Unlike the hub's `parse_safetensors_file_metadata`, this waits out a 429."""

    def first(count: int) -> bytes:
        headers = build_hf_headers() | {"Range": f"bytes=0-{count - 1}"}
        response = http_backoff("GET", hub.hf_hub_url(name, path, revision=commit), headers=headers)
        hf_raise_for_status(response)
        return response.content

    content = first(USUAL_HEADER_BYTES)
    end = 8 + int.from_bytes(content[:8], "little")
    if len(content) < end <= MAX_HEADER_BYTES:
        content = first(end)
    try:
        entries = {key: entry for key, entry in json.loads(content[8:end]).items() if key != "__metadata__"}
        return {key: tensor_info(key, entry["shape"], entry["dtype"]) for key, entry in entries.items()}
    except (ValueError, LookupError, TypeError, AttributeError):
        raise ZlaunchError(f"{path} has no safetensors header") from None


def _weight_paths(folder: Path, parts: WeightNames, listed: Collection[str]) -> Iterator[str]:
    for part, names in parts.items():
        present = {path.name for path in map(Path, listed) if path.parent == Path(part)}
        yield from (str(Path(part, name)) for name in weight_files(folder / part, present, names))


@contextmanager
def _explained(model: ModelSpec) -> Iterator[None]:
    try:
        yield
    except ZlaunchError as error:
        raise error if isinstance(error, UsageError) else UsageError(f"{model.path}: {error}.", "model.path") from None
    except Exception as error:
        if explained := explain_hub_error(error, model.path, "model", "model.path", model.revision):
            raise explained from error
        if is_full_disk(error) or not isinstance(error, OSError | ValueError):
            raise
        cause = in_one_line(error)
        raise UsageError(
            f"{model.path} is no folder here, and can't be fetched from the Hugging Face Hub ({cause}).", "model.path"
        ) from error
