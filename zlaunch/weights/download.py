"""Brings a hub model to this machine: once, and only the files that will be loaded."""

import shutil
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from huggingface_hub.errors import GatedRepoError, LocalEntryNotFoundError, RevisionNotFoundError
from tqdm import tqdm

from zlaunch.errors import UsageError, ZlaunchError
from zlaunch.progress import Progress
from zlaunch.spec.paths import is_hub_id
from zlaunch.spec.schema import ModelSpec
from zlaunch.weights.side_files import CODE_FILES, MODEL_SETTINGS, TOKENIZER_FILES
from zlaunch.weights.source import MODEL_FILES, UnreadableWeights, index_name, weight_files

Parts = Mapping[str, tuple[str, ...]]  # by subfolder: the names that its weights may have

ONE_MODEL: Parts = {".": MODEL_FILES}
SETTINGS = (*MODEL_SETTINGS, *TOKENIZER_FILES, *map(index_name, MODEL_FILES))


def fetch_settings(model: ModelSpec, patterns: tuple[str, ...] = SETTINGS) -> Path:
    """The model's folder, with all but the weights, so that bad data is refused before the long download."""
    if not is_hub_id(model.path):
        return Path(model.path).resolve()
    wanted = [*patterns, *(CODE_FILES if model.trust_remote_code else ())]
    with _explained(model):
        return Path(hub.snapshot_download(model.path, revision=model.revision, allow_patterns=wanted))


def fetch_weights(model: ModelSpec, folder: Path, progress: Progress, parts: Parts = ONE_MODEL) -> None:
    # A 16-bit variant that happens to be in the cache must not stand in for the hub's own weights.
    usable = {part: [n for n in names if hub.is_offline_mode() or n.count(".") == 1] for part, names in parts.items()}
    if not is_hub_id(model.path) or all(_has_weights(folder / part, tuple(names)) for part, names in usable.items()):
        return

    class Bar(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            options.pop("name", None)
            super().__init__(*args, **options)

        def display(self, *_: Any, **__: Any) -> None:
            if self.unit == "B":
                progress.advance(self.n, needed)

    with _explained(model):
        commit = folder.name  # a snapshot's folder is named after its commit
        listing = hub.list_repo_tree(model.path, revision=commit, recursive=True)
        sizes = {entry.path: entry.size for entry in listing if isinstance(entry, hub.RepoFile)}
        absent = [path for path in _weight_paths(folder, parts, sizes) if not (folder / path).exists()]
        needed, free = sum(sizes.get(name, 0) for name in absent), shutil.disk_usage(folder).free
        if needed > free:
            raise UsageError(
                f"{model.path} needs {needed / 1e9:.1f} GB, and the disk of {folder} has {free / 1e9:.1f} GB free. "
                "Make room, or set HF_HOME to a folder on a larger disk.",
                "model.path",
            )
        progress.stage(f"Downloading {model.path} ({needed / 1e9:.2f} GB)")
        hub.snapshot_download(model.path, revision=commit, allow_patterns=absent, tqdm_class=Bar)


def _weight_paths(folder: Path, parts: Parts, listed: Collection[str]) -> Iterator[str]:
    for part, names in parts.items():
        present = {path.name for path in map(Path, listed) if path.parent == Path(part)}
        yield from (str(Path(part, name)) for name in weight_files(folder / part, present, names))


def _has_weights(folder: Path, names: tuple[str, ...]) -> bool:
    try:
        return all((folder / name).exists() for name in weight_files(folder, {p.name for p in folder.glob("*")}, names))
    except UnreadableWeights:
        return False


@contextmanager
def _explained(model: ModelSpec) -> Iterator[None]:
    try:
        yield
    except ZlaunchError as error:
        raise error if isinstance(error, UsageError) else UsageError(f"{model.path}: {error}.", "model.path") from None
    except GatedRepoError as error:
        fix = f"Accept its terms at https://huggingface.co/{model.path}, and set HF_TOKEN."
        raise UsageError(f"{model.path} is gated. {fix}", "model.path") from error
    except RevisionNotFoundError as error:
        raise UsageError(f"{model.path} has no revision {model.revision}. Check it.", "model.revision") from error
    except (OSError, ValueError, LocalEntryNotFoundError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise UsageError(
            f"{model.path} is no folder here, and can't be fetched from the Hugging Face Hub ({cause}). "
            "Check the name and the network; a private model needs HF_TOKEN.",
            "model.path",
        ) from error
