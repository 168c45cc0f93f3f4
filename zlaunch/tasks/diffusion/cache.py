"""The disk cache of latents and text embeddings. Every name in it is a digest of content."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import diffusers
import PIL
import torch
import transformers
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from zlaunch.cache import cache_entry, cache_folder, code_digest, digest_of, remembered_digest
from zlaunch.errors import CacheLost, ZlaunchError
from zlaunch.files import atomic_write
from zlaunch.models.side_files import files_in
from zlaunch.tasks.diffusion.encoders import EncoderOutputs
from zlaunch.tasks.diffusion.family import Family
from zlaunch.tensors.reader import checksum, weight_files

# With what they import, these compute every latent and text embedding.
ENCODING_CODE = ("zlaunch.tasks.diffusion.precompute", "zlaunch.tasks.diffusion.families")


class LatentCache:
    """The cached outputs of one frozen component under one set of settings. A key is any JSON value."""

    def __init__(self, *settings: Any) -> None:
        self._folder = cache_entry(cache_folder() / "encoded", code_digest(*ENCODING_CODE), settings)

    def missing(self, keys: Iterable[Any]) -> list[Any]:
        return [key for key in keys if not self._has(key)]

    def put(self, key: Any, tensors: EncoderOutputs) -> None:
        tensors = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
        try:
            with atomic_write(self._path(key)) as draft:
                save_file(tensors, draft, {"checksum": _checksum(tensors)})
        except (OSError, SafetensorError) as error:
            fix = "Make room, move it with HF_DATASETS_CACHE, or set data.cache to false."
            raise ZlaunchError(f"Writing to the cache {self._folder} failed ({error}). {fix}") from error

    def get(self, key: Any) -> EncoderOutputs:
        path = self._path(key)
        try:
            if not path.exists():  # NFS remembers a miss until the folder is opened again.
                os.scandir(self._folder).close()
            with safe_open(path, "pt", backend="pread") as file:
                tensors = file.get_tensors()
                if file.metadata() == {"checksum": _checksum(tensors)}:
                    return tensors
        except (OSError, SafetensorError) as error:
            raise CacheLost(f"{path} has gone from the cache, or can't be read.") from error
        raise CacheLost(f"{path} is damaged.")

    def drop_damaged(self, keys: Iterable[Any]) -> None:
        """Reads these entries and deletes those that fail their checksum, so that they are `missing` afterwards."""
        for key in keys:
            try:
                self.get(key)
            except CacheLost:
                with suppress(OSError):
                    self._path(key).unlink()

    def _has(self, key: Any) -> bool:
        try:
            with safe_open(self._path(key), "pt"):
                return True
        except (OSError, SafetensorError):  # A crash may have cut it short.
            return False

    def _path(self, key: Any) -> Path:
        return self._folder / f"{digest_of(key)}.safetensors"


def encoder_identity(family: Family, component: str) -> str:
    """The digest of a pipeline component's files, and of the versions of the libraries that run it."""
    base = family.base
    folder = base.folder / component
    weights = weight_files(folder, {path.name for path in folder.iterdir()}, base.weight_names()[component])
    files = [folder / "config.json", *(folder / name for name in weights)]
    if component in family.encoders:
        files += files_in(base.folder / family.encoders[component].tokenizer_name, ["*"])
    versions = [library.__version__ for library in (diffusers, transformers, torch, PIL)]
    return digest_of([base.class_name, component, versions, [remembered_digest(file) for file in files]])


def _checksum(tensors: EncoderOutputs) -> str:
    return digest_of(sorted((name, str(value.dtype), value.shape, checksum(value)) for name, value in tensors.items()))
