"""Reads what `torch.save` wrote without running any of it, and without loading a tensor until it is wanted."""

import pickle
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from zlaunch.compat.pytorch import checkpoint_offset
from zlaunch.weights.source import UnreadableWeights
from zlaunch.weights.tensors import raw_bytes


class UnknownFormat(UnreadableWeights):
    """The weights may well be sound, and another tool may read them."""


class _Inert:
    """Stands in for every class and function that torch's safe loader does not know, such as DeepSpeed's scalers."""

    def __init__(self, *_: Any, **__: Any) -> None: ...

    def __setstate__(self, _: Any) -> None: ...


def outline(path: Path) -> Any:
    """The file's content, with its tensors on the meta device."""
    try:
        with zipfile.ZipFile(path) as archive:
            if any(entry.compress_type != zipfile.ZIP_STORED for entry in archive.infolist()):
                raise UnknownFormat(f"{path.name} was compressed after torch wrote it")
        unknown = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        with torch.serialization.safe_globals([(_Inert, name) for name in unknown]):
            return torch.load(path, "meta", weights_only=True)
    except pickle.UnpicklingError as error:
        raise UnknownFormat(f"{path.name} holds Python objects that can't be read safely") from error
    except (zipfile.BadZipFile, OSError, EOFError, RuntimeError, ValueError, KeyError, IndexError) as error:
        raise UnreadableWeights(f"{path.name} is cut short or garbled") from error


@dataclass(frozen=True)
class Lazy:
    """A tensor of `outline(path)`."""

    path: Path
    meta: torch.Tensor

    def read(self) -> torch.Tensor:
        meta = self.meta
        extent = 1 + sum((size - 1) * step for size, step in zip(meta.shape, meta.stride(), strict=True))
        values = torch.empty(extent if meta.numel() else 0, dtype=meta.dtype)
        self.read_into(values, 0)
        return values.as_strided(meta.shape, meta.stride())

    def read_into(self, values: torch.Tensor, start: int) -> None:
        """The stored elements from `start` on."""
        if values.dtype != self.meta.dtype:
            self.read_into(stored := torch.empty_like(values, dtype=self.meta.dtype), start)
            values.copy_(stored)
            return
        with self.path.open("rb") as file:
            file.seek(self._position + (int(self.meta.storage_offset()) + start) * values.element_size())
            if file.readinto(raw_bytes(values)) != values.nbytes:
                raise UnreadableWeights(f"{self.path.name} is cut short")

    def check(self) -> None:
        """Against the archive's own checksum, which `torch.load` ignores."""
        with zipfile.ZipFile(self.path) as archive:
            before = (entry for entry in archive.infolist() if entry.header_offset < self._position)
            entry = max(before, key=lambda entry: entry.header_offset)
            try:
                with archive.open(entry) as record:
                    while entry.CRC and record.read(1 << 24):
                        pass
            except (zipfile.BadZipFile, EOFError) as error:
                raise UnreadableWeights(f"{self.path.name} does not match its own checksum") from error

    @property
    def _position(self) -> int:
        return checkpoint_offset(self.meta)
