"""The disk cache of what frozen parts make of captions and images. Every name in it is a digest of content."""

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

from zlaunch.cache import cache_folder, digest_of, remembered_digest
from zlaunch.errors import CacheLost, ZlaunchError
from zlaunch.files import atomic_write
from zlaunch.models.side_files import files_in
from zlaunch.tasks.diffusion.encoders import Tensors
from zlaunch.tasks.diffusion.family import Family
from zlaunch.tensors.stream import checksum, weight_files

_PACKAGE = Path(__file__).parents[2]
_CODE = ("tasks/diffusion/**/*.py", "data/images/*.py")


def encoder_identity(family: Family, part: str) -> str:
    """Of a part's files, and of the code that runs it."""
    base, folder = family.base, family.base.folder / part
    weights = weight_files(folder, {path.name for path in folder.iterdir()}, base.weight_names()[part])
    files = [folder / "config.json", *(folder / name for name in weights), *files_in(_PACKAGE, _CODE)]
    if part in family.encoders:
        files += files_in(base.folder / family.encoders[part].tokenizer_name, ["*"])
    versions = [library.__version__ for library in (diffusers, transformers, torch, PIL)]
    return digest_of([base.class_name, part, versions, [remembered_digest(file) for file in files]])


class LatentCache:
    """One part's outputs under one set of settings. A key is any JSON value."""

    def __init__(self, *settings: Any) -> None:
        self._folder = cache_folder() / "encoded" / digest_of(settings)

    def lacking(self, keys: Iterable[Any]) -> list[Any]:
        return [key for key in keys if not self._has(key)]

    def put(self, key: Any, tensors: Tensors) -> None:
        tensors = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
        try:
            with atomic_write(self._path(key)) as draft:
                save_file(tensors, draft, {"checksum": _checksum(tensors)})
        except (OSError, SafetensorError) as error:
            fix = "Make room, move it with HF_DATASETS_CACHE, or set data.cache to false."
            raise ZlaunchError(f"Writing to the cache {self._folder} failed ({error}). {fix}") from error

    def get(self, key: Any) -> Tensors:
        path = self._path(key)
        try:
            if not path.exists():  # NFS remembers a miss until the folder is opened again
                os.scandir(self._folder).close()
            with safe_open(path, "pt", backend="pread") as file:
                tensors = file.get_tensors()
                if file.metadata() == {"checksum": _checksum(tensors)}:
                    return tensors
        except (OSError, SafetensorError) as error:
            raise CacheLost(f"{path} has gone from the cache, or can't be read.") from error
        raise CacheLost(f"{path} is damaged.")

    def drop_damaged(self, keys: Iterable[Any]) -> None:
        """Reads these entries, so that those which do not match their checksums are `lacking` afterwards."""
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
        except (OSError, SafetensorError):  # a crash may have cut it short
            return False

    def _path(self, key: Any) -> Path:
        return self._folder / f"{digest_of(key)}.safetensors"


def _checksum(tensors: Tensors) -> str:
    return digest_of(sorted((name, str(own.dtype), own.shape, checksum(own)) for name, own in tensors.items()))
