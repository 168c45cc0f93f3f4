"""Brings a hub model to this machine: once, and only the files that will be loaded."""

import shutil
from collections.abc import Iterator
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
from zlaunch.weights.source import INDEX_SUFFIX, MODEL_FILES, UnreadableWeights, weight_files


def fetch_settings(model: ModelSpec) -> Path:
    """The model's folder, with all but the weights, so that bad data is refused before the long download."""
    if not is_hub_id(model.path):
        return Path(model.path).resolve()
    wanted = [*MODEL_SETTINGS, *TOKENIZER_FILES, *(name + INDEX_SUFFIX for name in MODEL_FILES)]
    if model.trust_remote_code:
        wanted += CODE_FILES
    with _explained(model):
        return Path(hub.snapshot_download(model.path, revision=model.revision, allow_patterns=wanted))


def fetch_weights(model: ModelSpec, folder: Path, progress: Progress) -> None:
    if not is_hub_id(model.path) or _has_weights(folder):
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
        listing = hub.list_repo_tree(model.path, revision=commit)
        sizes = {entry.path: entry.size for entry in listing if isinstance(entry, hub.RepoFile)}
        absent = [name for name in weight_files(folder, sizes) if not (folder / name).exists()]
        needed, free = sum(sizes.get(name, 0) for name in absent), shutil.disk_usage(folder).free
        if needed > free:
            raise UsageError(
                f"{model.path} needs {needed / 1e9:.1f} GB, and the disk of {folder} has {free / 1e9:.1f} GB free. "
                "Make room, or set HF_HOME to a folder on a larger disk.",
                "model.path",
            )
        progress.stage(f"Downloading {model.path} ({needed / 1e9:.2f} GB)")
        hub.snapshot_download(model.path, revision=commit, allow_patterns=absent, tqdm_class=Bar)


def _has_weights(folder: Path) -> bool:
    try:
        return all((folder / name).exists() for name in weight_files(folder, {p.name for p in folder.iterdir()}))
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
