"""A whole model, for `from_pretrained` of transformers or diffusers, and the plain state dict of any module."""

import itertools
import math
from collections.abc import Callable, Collection, Container, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from zlaunch.adapters.saved import Merge
from zlaunch.errors import some_of
from zlaunch.export.result import STOCK_LOADER, Format, Loader
from zlaunch.models.side_files import MODEL_SETTINGS, copy_files
from zlaunch.models.stored import StoredModel
from zlaunch.tensors.reader import MODEL_FILES, PRECISIONS, TensorInfo, TensorStream, WeightLayout, split_buffers
from zlaunch.tensors.writer import VerificationError, may_erase, rounded, rounded_without_start, save_tensors

Untrained = Mapping[str, tuple[TensorInfo, Callable[[], torch.Tensor]]]


@dataclass
class ModelFormat(Format):
    """Writes a model's shards from tensors that have their final keys. The `verbatim` ones may hold infinities."""

    kind = "model"

    file: str
    layout: WeightLayout
    verbatim: Container[str]
    loader: Loader | None = None

    def write(self, folder: Path, values: TensorStream) -> None:
        save_tensors(folder / self.file, self.layout, values, verbatim=self.verbatim)

    def loading(self, path: Path) -> list[str]:
        return self.loader.lines(path) if self.loader else []


class TrainedModel(ModelFormat):
    """The base model under its own keys, with new values for the `changed` names. `auto` keeps its precision.

    `trained_in` is the precision in which the model computed with those values, if it did.
    """

    checks = STOCK_LOADER

    def __init__(
        self,
        base: StoredModel,
        changed: Collection[str],
        precision: str,
        trained_in: str | None = None,
        loader: Loader | None = None,
    ) -> None:
        self._base = base
        self._changed = set(changed)
        self._precision = base.stored_precision if precision == "auto" else precision
        self._trained_in = trained_in
        self.library = loader.library if loader else None
        super().__init__(base.FILES[0], base.saved_layout(self._precision, changed), base.verbatim_keys(), loader)

    def write(self, folder: Path, values: TensorStream) -> None:
        base = self._base
        buffers, values = split_buffers(values, self._changed)
        # A buffer that has grown, or that a forward pass has added, is a cache. The stock loader would refuse it.
        buffers = {name: value for name, value in buffers.items() if base.has_place_for(name, value)}
        values = ((name, self._rounded(name, value)) for name, value in values)
        stream = base.saved_stream(self._changed | buffers.keys(), itertools.chain(buffers.items(), values))
        super().write(folder, stream)
        copy_files(base.folder, folder, MODEL_SETTINGS)
        base.amend_settings(folder, self._precision)

    def check_stock_loader(self, folder: Path) -> Any:
        """Returns the model that the loader has built, without weights."""
        model, report = self._base.load_on_meta(folder)
        if complaints := self._base.complaints(report):
            raise VerificationError(f"{type(model).__name__}.from_pretrained says that {some_of(complaints)}")
        return model

    def _rounded(self, name: str, value: torch.Tensor) -> torch.Tensor:
        key = self._base.key_of(name)
        if key is None or not may_erase(value, self.layout[key].dtype, self._trained_in):
            return value
        return rounded(value, self._base.read(name), self.layout[key].dtype, name)


class MergedModel(TrainedModel):
    """The base model with an adapter folded in. It has its values, and takes none."""

    kind = "merged model"

    def __init__(self, base: StoredModel, merge: Merge, precision: str, loader: Loader | None = None) -> None:
        super().__init__(base, merge.changed, precision, loader=loader)
        self._merge = merge

    def write(self, folder: Path, values: TensorStream) -> None:
        super().write(folder, self._merge.values())


class StateDict(Format):
    """Any module, in one file. A shared tensor is stored under each of its names, as `load_state_dict` wants it."""

    kind = "state dict"

    def __init__(self, name: str, trained: WeightLayout, untrained: Untrained, precision: str, trained_in: str) -> None:
        self._name = name
        self._trained = trained
        self._untrained = untrained
        self._trained_in = trained_in
        self.layout = {key: info._replace(dtype=PRECISIONS[precision]) for key, info in trained.items()}
        self.layout |= {key: info for key, (info, _) in untrained.items()}

    def write(self, folder: Path, values: TensorStream) -> None:
        buffers, parameters = split_buffers(values, self._trained)
        for key, value in buffers.items():  # Statistics that were cast for training go back to fp32.
            is_half = value.dtype in (torch.bfloat16, torch.float16)
            self.layout[key] = TensorInfo(tuple(value.shape), torch.float32 if is_half else value.dtype)
        stream = itertools.chain(
            rounded_without_start(parameters, self.layout, self._trained_in),
            buffers.items(),
            ((key, read()) for key, (_, read) in self._untrained.items() if key not in buffers),
        )
        # A mask or a running minimum may hold infinities. NaN in a buffer means that training has spoilt it.
        spoilt = {key for key, value in buffers.items() if value.isnan().any()}
        verbatim = {*self._untrained, *buffers} - spoilt
        save_tensors(folder / MODEL_FILES[0], self.layout, stream, math.inf, verbatim=verbatim)

    def loading(self, path: Path) -> list[str]:
        file = str(path / MODEL_FILES[0])
        return ["from safetensors.torch import load_file", f"{self._name}.load_state_dict(load_file({file!r}))"]
