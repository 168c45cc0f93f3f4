"""A model in a folder, matched with its weight files before any weight is loaded."""

import json
import re
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from zlaunch.cache import digest_of, remembered_digest
from zlaunch.compat.huggingface import ignored_keys
from zlaunch.errors import UsageError, some_of
from zlaunch.models.component import Component, make_placeholder
from zlaunch.models.float8 import Float8Files, is_quantized
from zlaunch.models.naming import KeyGroup, Naming, StateDict
from zlaunch.models.prequantized import UNDECLARED_FP8, DequantizedFiles, drop_quantization, stored_quantization
from zlaunch.models.schemes import Packing
from zlaunch.tensors.reader import (
    PRECISIONS,
    TensorInfo,
    TensorStream,
    UnreadableWeights,
    WeightFiles,
    WeightLayout,
    WeightSource,
    is_finite,
    known_shapes,
    weight_files,
)


def model_files(folder: Path, names: tuple[str, ...]) -> list[Path]:
    """The files that decide what the model in `folder` computes, if its weights may have these `names`."""
    weights = weight_files(folder, {path.name for path in folder.iterdir()}, names)
    return [folder / name for name in ("config.json", *weights)]


def identity_of(files: Iterable[Path]) -> str:
    """A digest of a model's content, whatever its path and the library version that last saved its config.

    Checkpoints store it, so the way that it is computed must never change.
    """
    return digest_of([_canonical_config(f) if f.name.endswith("config.json") else remembered_digest(f) for f in files])


def _canonical_config(file: Path) -> str:
    def meaningful(section: dict[str, object]) -> dict[str, object]:
        return {key: value for key, value in section.items() if key[:1] != "_" and key != "transformers_version"}

    return json.dumps(json.loads(file.read_bytes(), object_hook=meaningful), sort_keys=True)


class ResizedEmbeddings:
    """A model's weight files as they would be with a larger vocabulary: the tensors under `keys` get `rows` rows.

    A new row is the mean of the old ones, so it makes no token likely.
    """

    def __init__(self, source: WeightSource, keys: Collection[str], rows: int) -> None:
        self._source = source
        self._keys = keys
        self.files: list[Path] = source.files
        self.layout: WeightLayout = {
            key: info._replace(shape=(rows, *info.shape[1:])) if key in keys else info
            for key, info in source.layout.items()
        }

    def read(self, key: str) -> torch.Tensor:
        old = self._source.read(key)
        if key not in self._keys:
            return old
        rows, *rest = self.layout[key].shape
        return torch.cat([old, old.mean(0, dtype=torch.float32).to(old.dtype).expand(rows - len(old), *rest)])


class PrefixedKeys:
    """A model's weight files as they would be with a prefix on each key."""

    def __init__(self, source: WeightSource, prefix: str) -> None:
        self._source = source
        self._prefix = prefix
        self.files: list[Path] = source.files
        self.layout: WeightLayout = {prefix + key: info for key, info in source.layout.items()}

    def read(self, key: str) -> torch.Tensor:
        return self._source.read(key.removeprefix(self._prefix))


class StoredModel(ABC):
    """A model whose weights are still in its files. A subclass builds `module` as its library does.

    `module` has placeholders for its stored parameters. `fresh` names those that the files lack. A "name" is the
    module's and a "key" is the files'; tied tensors have several names, their "aliases". One that is stored quantized
    is read, and saved, dequantized.
    """

    FILES: tuple[str, ...]  # the names that its weights may have; a result gets the first
    MAY_BE_FLOAT8 = False  # whether its files may be in fp8 although its config does not say so

    def __init__(self, folder: Path, dtype: torch.dtype) -> None:
        self.folder = folder
        self._dtype = dtype
        self.quantization = stored_quantization(folder)
        self._dequantized: DequantizedFiles | None = None
        try:
            self.source = self._open()
        except UnreadableWeights as error:
            raise UsageError(f"{folder} can't be loaded: {error}. Download the model again.", "model.path") from error
        self.fresh: list[str] = []
        self._last_group: StateDict = {}

    @abstractmethod
    def rebuilt(self) -> "StoredModel":
        """Builds the same model once more, in fp32, untouched by adapters or an engine."""

    @abstractmethod
    def load_on_meta(self, folder: Path) -> tuple[Any, dict[str, Any]]:
        """Runs the stock loader on a saved copy, on the meta device. Returns the model and its loading info."""

    def amend_settings(self, folder: Path, precision: str) -> None:
        """Brings the copied config in `folder` in line with the weights that were saved there."""
        if self.quantization:
            drop_quantization(folder)

    def complaints(self, report: dict[str, Any]) -> list[str]:
        """What is wrong with a saved copy, by the stock loader's loading info."""
        # The source's own unused keys are passed on, so the loader may find as many.
        surplus = report["unexpected_keys"] if len(report["unexpected_keys"]) > len(self._naming.unused) else ()
        return [
            *(f"{key} is missing" for key in sorted(report["missing_keys"])),
            *(f"{key} has the wrong shape" for key, *_ in sorted(report["mismatched_keys"])),
            *(f"{key} is not expected" for key in sorted(surplus)),
            *report["error_msgs"],
        ]

    @property
    def stored_precision(self) -> str:
        """The precision that most of the stored values have."""
        sizes: Counter[torch.dtype] = Counter()
        for info in self.source.layout.values():
            sizes[info.dtype] += info.nbytes // info.dtype.itemsize
        return max(PRECISIONS, key=lambda name: sizes[PRECISIONS[name]])

    @property
    def unused(self) -> list[str]:
        """Stored keys that the model has no place for, other than those that its class expects to find."""
        expected = [*ignored_keys(self.module), r"\.inv_freq$", r"position_ids$"]
        return [key for key in self._naming.unused if not any(re.search(pattern, key) for pattern in expected)]

    @property
    def files(self) -> list[Path]:
        """The files that decide what the model computes, as the folder is now. With shapes only, that is its config."""
        return model_files(self.folder, self.FILES) if self.source.files else [self.folder / "config.json"]

    def identity(self) -> str:
        return identity_of(self.files)

    def component(self) -> Component:
        origins = {tensor: names[0] for tensor, names in self._aliases.items() if names[0] not in self.fresh}
        return Component(self.module, origins, self.read)

    def loaded(self) -> Any:
        """The module with all of its values, for use outside an engine."""
        for tensor, names in self._aliases.items():
            tensor.data = self.read(names[0]).to(tensor.dtype)
        return self.module.eval()

    def has_tensor(self, tensor: torch.Tensor) -> bool:
        return tensor in self._aliases

    def name_of(self, tensor: torch.Tensor) -> str:
        return self._aliases[tensor][0]

    def aliases_of(self, name: str) -> list[str]:
        """All the names of this tensor."""
        return self._aliases[self._tensors[name]] if name in self._tensors else []

    def has_place_for(self, name: str, value: torch.Tensor) -> bool:
        """Whether this is the first name of one of its tensors, and the shape is that tensor's."""
        return self.aliases_of(name)[:1] == [name] and self.shapes[name] == value.shape

    def is_new_value(self, name: str, value: torch.Tensor) -> bool:
        """Whether `value` fits one of the stored tensors, and differs from what is stored."""
        is_stored = self.has_place_for(name, value) and self.key_of(name) is not None
        return is_stored and not torch.equal(self.read(name).to(value.dtype), value)

    def inseparable_from(self, name: str) -> list[str]:
        """The names of this tensor that no config can part from this one, itself included."""
        return self.aliases_of(name)

    def is_tied(self, name: str) -> bool:
        """Whether this tensor is shared in a way that a config can undo, as a head is with its embedding."""
        return len(self.aliases_of(name)) > len(self.inseparable_from(name))

    def read(self, name: str) -> torch.Tensor:
        """The stored value of one of the model's tensors."""
        if name in self.fresh:
            return self._tensors[name].detach()
        stored_as = self._stored_names(name)[0]
        if stored_as not in self._last_group:
            self._last_group = self._naming.load(self._naming.groups[stored_as], self.source.read)
        value = self._last_group.pop(stored_as)
        if isinstance(self._tensors[name], nn.Parameter) and not is_finite(value):
            raise UsageError(f"{name} holds NaN or infinity in {self.folder}. Give a sound copy of the model.")
        return value

    def is_stored_quantized(self, name: str) -> bool:
        files = self._dequantized
        return bool(files and any(files.holds(self._naming, alias) for alias in self._stored_names(name)))

    def stored_packing(self, name: str) -> Packing | None:
        """How a weight can stay as it is stored. None if it is not quantized, or if loading rearranges its values."""
        if not self._dequantized or not self.is_stored_quantized(name):
            return None
        return self._dequantized.packing(self._naming, self._stored_names(name)[0])

    def key_of(self, name: str) -> str | None:
        """A key of a result that holds this tensor or a part of it. None if the tensor has no stored value."""
        stored = self._stored_names(name)
        return next(iter(self._naming.groups[stored[0]].patterns)) if stored else None

    def saved_layout(self, precision: str, changed: Collection[str]) -> WeightLayout:
        """A result's layout: the source's keys and those that it lacks. What it keeps in another dtype stays so."""
        for group in self._groups_of(changed):
            if not self._naming.is_reversible(group):
                raise UsageError(
                    f"{group.first_name} can't be written back under this model's own keys. "
                    "Train a LoRA without export.merge.",
                    "model.path",
                )
        usual = PRECISIONS[self.stored_precision]
        wanted = PRECISIONS[precision]
        parameters = [name for name, tensor in self._tensors.items() if isinstance(tensor, nn.Parameter)]
        cast = {key for group in self._groups_of(parameters) for key in group.patterns}
        stored = {
            key: info._replace(dtype=wanted) if key in cast and info.dtype == usual else info
            for key, info in self.source.layout.items()
        }
        return stored | {
            key: TensorInfo(self.shapes[name], wanted if tensor.is_floating_point() else tensor.dtype)
            for tensor, (name, *_) in self._aliases.items()
            for key in self._new_keys(name)
        }

    def verbatim_keys(self) -> set[str]:
        """Stored keys that are no parameters, and pass to a result as they are."""
        buffers = [name for name, tensor in self._tensors.items() if not isinstance(tensor, nn.Parameter)]
        return {*self._naming.unused, *(key for group in self._groups_of(buffers) for key in group.patterns)}

    def saved_stream(self, changed: Collection[str], values: TensorStream) -> Iterator[tuple[str, torch.Tensor]]:
        """Yields every tensor of `saved_layout`: the `changed` ones from `values`, then the rest from the source."""
        awaited = {alias for name in changed for alias in self._stored_names(name)}
        arrived: dict[KeyGroup, StateDict] = defaultdict(dict)
        for name, value in values:
            yield from ((key, value) for key in self._new_keys(name))
            for alias in self._stored_names(name):
                group = self._naming.groups[alias]
                arrived[group][alias] = value
                if len(arrived[group]) == len(group.loads.keys() & awaited):
                    unchanged = {other: self.read(other).to(value) for other in group.loads if other not in awaited}
                    yield from self._naming.store(group, unchanged | arrived.pop(group)).items()
        written = {key for group in self._groups_of(changed) for key in group.patterns}
        yield from ((key, self.source.read(key)) for key in self.source.layout if key not in written)
        as_stored = (names[0] for names in self._aliases.values() if not any(name in changed for name in names))
        yield from ((key, self.read(name)) for name in as_stored for key in self._new_keys(name))

    def _files(self) -> WeightSource:
        return WeightFiles(self.folder, self.FILES, allows_fp8=self.MAY_BE_FLOAT8 or bool(self.quantization))

    def _open(self) -> WeightSource:
        files = self._files()
        if self.quantization:
            self._dequantized = DequantizedFiles(files, self.quantization, self._dtype)
        elif self.MAY_BE_FLOAT8 and is_quantized(files.layout):
            self.quantization = UNDECLARED_FP8
            self._dequantized = DequantizedFiles(Float8Files(files, self.folder), UNDECLARED_FP8, self._dtype)
        return self._dequantized or files

    def _new_keys(self, name: str) -> list[str]:
        """The keys that a result needs for this tensor, and the source lacks."""
        return [name] if name in self.fresh else []

    def _layout_for(self, module: nn.Module, dtype: torch.dtype) -> WeightLayout:
        """The stored layout. With shapes only and no headers, it is taken to be the module's tensors, in `dtype`."""
        if not self.source.layout and known_shapes():
            once = {tensor: name for name, tensor in reversed(module.state_dict(keep_vars=True).items())}
            for tensor, name in once.items():
                stored = dtype if tensor.is_floating_point() else tensor.dtype
                self.source.layout[name] = TensorInfo(tuple(tensor.shape), stored)
        return self.source.layout

    def _adopt(self, module: Any, naming: Naming, in_fp32: list[str], dtype: torch.dtype | None = None) -> None:
        """Takes a module whose parameters are on the meta device. Names that match `in_fp32` keep that type."""
        self.module = module
        self._naming = naming
        self._tensors = module.state_dict(keep_vars=True)
        self.shapes = {name: tuple(tensor.shape) for name, tensor in self._tensors.items()}  # before any adapter
        self._aliases: dict[torch.Tensor, list[str]] = defaultdict(list)
        for name, tensor in self._tensors.items():
            stays_fp32 = tensor.is_floating_point() and any(re.search(pattern, name) for pattern in in_fp32)
            if tensor.is_meta:
                make_placeholder(tensor, torch.float32 if stays_fp32 else dtype or tensor.dtype)
            elif stays_fp32:
                tensor.data = tensor.data.float()
            self._aliases[tensor].append(name)

    def _stored_names(self, name: str) -> list[str]:
        return [alias for alias in self._aliases[self._tensors[name]] if alias in self._naming.groups]

    def _groups_of(self, names: Collection[str]) -> set[KeyGroup]:
        return {self._naming.groups[alias] for name in names for alias in self._stored_names(name)}

    def _check_shapes(self) -> None:
        for name, group in self._naming.groups.items():
            if group.loads[name].shape != self.shapes.get(name):
                raise UsageError(
                    f"{name} is stored with shape {group.loads[name].shape} in {self.folder}, but config.json makes "
                    f"it {self.shapes.get(name)}. Give a model whose weights were saved whole, with their own config.",
                    "model.path",
                )

    def _missing(self) -> list[str]:
        return [names[0] for names in self._aliases.values() if not self._stored_names(names[0])]

    def _refuse_missing(self, names: list[str]) -> None:
        if names:
            others = f" It has {some_of(self._naming.unused, 2)} instead." if self._naming.unused else ""
            raise UsageError(
                f"{self.folder} has no weights for {some_of(names)}.{others} Give a complete model.", "model.path"
            )
