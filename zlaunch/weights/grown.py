"""A model's files as they would be with a larger vocabulary."""

from collections.abc import Collection
from pathlib import Path

import torch

from zlaunch.weights.source import Source
from zlaunch.weights.tensors import Layout


class Grown:
    """The tensors under `keys` get `rows` rows. A new one is the mean of the old, so it makes no token likely."""

    def __init__(self, source: "Source | Grown", keys: Collection[str], rows: int) -> None:
        self._source, self._keys = source, keys
        self.files: list[Path] = source.files
        self.layout: Layout = {
            key: info._replace(shape=(rows, *info.shape[1:])) if key in keys else info
            for key, info in source.layout.items()
        }

    def read(self, key: str) -> torch.Tensor:
        old = self._source.read(key)
        if key not in self._keys:
            return old
        rows, *rest = self.layout[key].shape
        return torch.cat([old, old.mean(0, dtype=torch.float32).to(old.dtype).expand(rows - len(old), *rest)])
