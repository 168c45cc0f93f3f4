"""Reads a model's weights from another tool's training state: DeepSpeed's ZeRO shards, FSDP's `.distcp` files, or one
pickle, as Lightning and many scripts write.

Nothing that a pickle names is imported or called, and no tensor is loaded until it is wanted.
"""

import io
import math
import pickle
import re
import zipfile
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from zlaunch.compat.pytorch import checkpoint_offset
from zlaunch.errors import some_of
from zlaunch.tensors.reader import TensorInfo, UnreadableWeights, WeightLayout, raw_bytes

DCP_METADATA = ".metadata"
# Of several models in one state, these are not the one that was meant to train.
NOT_THE_RESULT = re.compile(r"(?<![a-z])(teacher|ref|reference|ema|frozen|target)(?![a-z])")
_MODEL_KEYS = ("model", "state_dict", "model_state_dict", "module")
_OPTIMIZER_KEYS = ("exp_avg", "exp_avg_sq", "momentum_buffer", "step")
_BESIDE_THE_MODEL = re.compile("optim|sched|rng|random|scaler|loader|train_state|callbacks|loops|hyper_parameters")
_MODEL_PARALLEL_FILE = re.compile(r"mp_rank_(?!00_)|^layer_|^expp_")

_KeyPath = tuple[Any, ...]  # the keys that lead to a tensor through nested dicts


class UnknownFormat(UnreadableWeights):
    """These readers don't know the format. The weights may well be sound, and another tool may read them."""


def shard_files(folder: Path) -> list[Path]:
    return sorted([*folder.glob("*_optim_states.pt"), *folder.glob("*_model_states.pt")])


def dcp_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("*.distcp"))


class _Inert:
    """Stands in for every class and function that torch's safe loader does not know, such as DeepSpeed's scalers."""

    def __init__(self, *_: Any, **__: Any) -> None: ...

    def __setstate__(self, _: Any) -> None: ...


def read_structure(path: Path) -> Any:
    """The content of a file that `torch.save` wrote, with meta tensors in place of its tensors."""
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
class LazyTensor:
    """A meta tensor of `read_structure(path)`, whose values are read from the file on demand."""

    path: Path
    meta: torch.Tensor

    def read(self) -> torch.Tensor:
        meta = self.meta
        extent = 1 + sum((size - 1) * step for size, step in zip(meta.shape, meta.stride(), strict=True))
        values = torch.empty(extent if meta.numel() else 0, dtype=meta.dtype)
        self.read_into(values, 0)
        return values.as_strided(meta.shape, meta.stride())

    def read_into(self, values: torch.Tensor, start: int) -> None:
        """Fills `values` with the stored elements from `start` on."""
        if values.dtype != self.meta.dtype:
            stored = torch.empty_like(values, dtype=self.meta.dtype)
            self.read_into(stored, start)
            values.copy_(stored)
            return
        with self.path.open("rb") as file:
            file.seek(checkpoint_offset(self.meta) + (int(self.meta.storage_offset()) + start) * values.element_size())
            if file.readinto(raw_bytes(values)) != values.nbytes:
                raise UnreadableWeights(f"{self.path.name} is cut short")

    def check(self) -> None:
        """Checks the stored bytes against the archive's checksum, which `torch.load` ignores."""
        with zipfile.ZipFile(self.path) as archive:
            before = (entry for entry in archive.infolist() if entry.header_offset < checkpoint_offset(self.meta))
            entry = max(before, key=lambda entry: entry.header_offset)
            try:
                with archive.open(entry) as record:
                    while entry.CRC and record.read(1 << 24):
                        pass
            except (zipfile.BadZipFile, EOFError) as error:
                raise UnreadableWeights(f"{self.path.name} does not match its own checksum") from error


class PickledState:
    """A file that `torch.save` wrote. `left_out` names its other dicts of tensors, such as an EMA."""

    def __init__(self, path: Path) -> None:
        try:
            tensors = dict(_tensors_in(read_structure(path), ()))
        except (TypeError, AttributeError, RecursionError) as error:
            raise UnknownFormat(f"{path.name} holds Python objects that can't be read safely") from error
        key_paths, self.left_out = _model_key_paths(tensors)
        self._tensors = {name: LazyTensor(path, tensors[key_path]) for name, key_path in key_paths.items()}
        self.layout: WeightLayout = {name: TensorInfo.of(lazy.meta) for name, lazy in self._tensors.items()}

    def read(self, key: str) -> torch.Tensor:
        return self._tensors[key].read()


class _Chunk(NamedTuple):
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    file: Path
    start: int
    length: int


class DcpShards:
    """A folder that `torch.distributed.checkpoint` wrote, from any number of ranks."""

    def __init__(self, folder: Path) -> None:
        if not (folder / DCP_METADATA).is_file():
            raise UnreadableWeights(
                f"it has no {DCP_METADATA}, which gives the tensors' names and shapes (`cp *` leaves that file behind)"
            )
        try:
            with (folder / DCP_METADATA).open("rb") as file:
                self._open(folder, _RecordsOnly(file).load())
        except (pickle.UnpicklingError, EOFError, LookupError, TypeError, AttributeError, ValueError) as error:
            raise UnknownFormat(f"its {DCP_METADATA} is garbled, or not laid out as PyTorch's is") from error
        for name, chunks in self._chunks.items():
            if sum(math.prod(chunk.sizes) for chunk in chunks) != math.prod(self.layout[name].shape):
                raise UnreadableWeights(f"its pieces of {name} do not make up the whole tensor")
            for chunk in chunks:
                if not chunk.file.is_file():
                    raise UnreadableWeights(
                        f"{chunk.file.name} is missing (after training on several machines, each has its own ranks' "
                        "files)"
                    )
                if chunk.file.stat().st_size < chunk.start + chunk.length:
                    raise UnreadableWeights(f"{chunk.file.name} is cut short")

    def read(self, key: str) -> torch.Tensor:
        values = torch.empty(self.layout[key].shape, dtype=self.layout[key].dtype)
        for chunk in self._chunks[key]:
            region = tuple(slice(start, start + size) for start, size in zip(chunk.offsets, chunk.sizes, strict=True))
            values[region] = _read_chunk(chunk)
        return values

    def _open(self, folder: Path, metadata: Any) -> None:
        entries = {key: entry for key, entry in metadata.state_dict_metadata.items() if hasattr(entry, "chunks")}
        nesting = getattr(metadata, "planner_data", None) or {}
        keys = {tuple(nesting.get(key, (key,))): key for key in entries}
        key_paths, self.left_out = _model_key_paths(keys)
        stored = {(index.fqn, getattr(index, "offset", None)): where for index, where in metadata.storage_data.items()}
        if any(getattr(where, "transform_descriptors", None) for where in stored.values()):
            raise UnknownFormat("it is compressed. torch's dcp_to_torch_save makes one file of it")
        self.layout: WeightLayout = {}
        self._chunks: dict[str, list[_Chunk]] = defaultdict(list)
        for name, key_path in key_paths.items():
            entry = entries[keys[key_path]]
            self.layout[name] = TensorInfo(entry.size, _dtype_of(entry.properties))
            for chunk in (chunk for chunk in entry.chunks if math.prod(chunk.sizes)):
                where = stored[keys[key_path], chunk.offsets]
                file = folder / Path(where.relative_path).name
                self._chunks[name].append(_Chunk(chunk.offsets, chunk.sizes, file, where.offset, where.length))


class _Record:
    """Stands in for every class and function of a pickle, and only keeps the state that it is given."""

    def __init__(self, *_: Any) -> None: ...

    def __setstate__(self, state: Any) -> None:
        vars(self).update(state if isinstance(state, dict) else {"state": state})


class _RecordsOnly(pickle.Unpickler):
    """Reads a `.metadata` pickle without importing or calling anything that it names."""

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        return {("torch", "Size"): tuple, ("collections", "OrderedDict"): dict}.get((module, name), _Record)


def _dtype_of(properties: Any) -> torch.dtype:
    dtype = properties.state[0] if hasattr(properties, "state") else properties.dtype
    if not isinstance(dtype, torch.dtype):
        raise TypeError("not a dtype")
    return dtype


def _read_chunk(chunk: _Chunk) -> torch.Tensor:
    with chunk.file.open("rb") as file:
        file.seek(chunk.start)
        content = io.BytesIO(file.read(chunk.length))
    try:
        with zipfile.ZipFile(content) as archive:
            if any(entry.CRC for entry in archive.infolist()) and archive.testzip():
                raise UnreadableWeights(f"{chunk.file.name} does not match its own checksum")
        content.seek(0)
        return torch.load(content, "cpu", weights_only=True).detach().reshape(chunk.sizes)
    except (zipfile.BadZipFile, pickle.UnpicklingError, EOFError, RuntimeError, ValueError, AttributeError) as error:
        raise UnreadableWeights(f"{chunk.file.name} is garbled, or holds more than plain tensors") from error


def _tensors_in(value: Any, key_path: _KeyPath) -> Iterator[tuple[_KeyPath, torch.Tensor]]:
    if type(value) in (torch.Tensor, torch.nn.Parameter) and key_path:
        yield key_path, value
    elif isinstance(value, Mapping):
        for key, inner in value.items():
            yield from _tensors_in(inner, (*key_path, key))


def _model_key_paths(key_paths: Collection[_KeyPath]) -> tuple[dict[str, _KeyPath], list[str]]:
    """Where the model's tensors are, by name, and the names of the other dicts of tensors, which are left out."""
    weights = [
        key_path
        for key_path in key_paths
        if key_path[-1] not in _OPTIMIZER_KEYS and not any(_BESIDE_THE_MODEL.search(str(key)) for key in key_path[:-1])
    ]
    if not weights:
        raise UnknownFormat("it holds no state dict of plain tensors")
    sizes = Counter(key_path[:-1] for key_path in weights)
    named = [path for path in sizes if path and path[-1] in _MODEL_KEYS and not NOT_THE_RESULT.search(_dotted(path))]
    if not named and len(sizes) > 1:
        return {_dotted(key_path): key_path for key_path in weights}, []
    model = max(named or sizes, key=lambda path: sizes[path])
    others = [_dotted(path) for path in sizes if path and path != model]
    return {str(key_path[-1]): key_path for key_path in weights if key_path[:-1] == model}, others


def _dotted(key_path: _KeyPath) -> str:
    return ".".join(map(str, key_path))


class _FlatBuffer:
    """Flat tensors, read as if they were concatenated."""

    def __init__(self, pieces: list[LazyTensor]) -> None:
        self.pieces = pieces
        self.length = sum(piece.meta.numel() for piece in pieces)

    def read_into(self, values: torch.Tensor, start: int) -> None:
        for piece in self.pieces:
            first = max(0, start)
            last = min(piece.meta.numel(), start + len(values))
            if first < last:
                piece.read_into(values[first - start : last - start], first)
            start -= piece.meta.numel()

    def check(self, length: int) -> None:
        if length != self.length:
            raise UnreadableWeights(f"its optimizer files hold {self.length:,} values where its shapes need {length:,}")
        for piece in self.pieces:
            piece.check()


class ZeroShards:
    """A `global_step` folder that DeepSpeed wrote under ZeRO 1, 2 or 3.

    `trained` names what the optimizer held. The rest is frozen weights and buffers, where those were stored.
    """

    def __init__(self, folder: Path) -> None:
        self.layout: WeightLayout = {}
        self.trained: list[str] = []
        self.shortfall: str | None = None  # why the weights are the 16-bit ones, if they are
        self._readers: dict[str, Callable[[], torch.Tensor]] = {}
        self._folder = folder
        if any(_MODEL_PARALLEL_FILE.search(path.name) for path in shard_files(folder)):
            raise UnknownFormat("it is tensor-, pipeline- or expert-parallel, and only ZeRO's shards can be read")
        try:
            self._open()
        except (KeyError, TypeError, AttributeError, IndexError, ValueError) as error:
            raise UnknownFormat(f"its files are not laid out as DeepSpeed's are ({error!r:.100})") from error

    def read(self, key: str) -> torch.Tensor:
        return self._readers[key]()

    def _open(self) -> None:
        whole = self._folder / "mp_rank_00_model_states.pt"
        by_rank = self._by_rank("model")
        if not whole.exists() and not by_rank:
            raise UnreadableWeights("it has no *_model_states.pt, which gives the tensors' names and shapes")
        self.is_stage_3 = bool(by_rank)
        path = by_rank[min(by_rank)] if by_rank else whole
        state = read_structure(path)
        self.aliases: dict[str, str] = dict(state.get("shared_params") or {})
        shapes = state.get("param_shapes") or []
        groups = shapes if isinstance(shapes, list) else [shapes]
        self.trained = [name for group in groups for name in group]
        stored = state["module"] or {}
        module = {name: LazyTensor(path, value) for name, value in stored.items() if torch.is_tensor(value)}
        if self.is_stage_3:
            self._add_stage_3(groups)
            self._add_frozen_slices(state.get("frozen_param_shapes") or {}, by_rank)
            module = {name: value for name, value in module.items() if name in state["buffer_names"]}
        else:
            try:
                self._add_stage_2(groups)
            except UnreadableWeights as error:  # these stages also store the whole model as it computes
                if not module or module.keys() < set(self.trained):
                    raise
                self.layout = {}
                self.shortfall = str(error)
        for name, value in module.items():
            if name not in self.layout and name not in self.aliases:
                self.layout[name] = TensorInfo.of(value.meta)
                self._readers[name] = value.read

    def _add_stage_3(self, groups: list[dict[str, Any]]) -> None:
        """Under ZeRO-3, each rank holds an equal, padded partition of each parameter in turn."""
        states = self._optimizers()
        partitions = [_FlatBuffer([LazyTensor(path, flat) for flat in one["fp32_flat_groups"]]) for path, one in states]
        self.ranks = len(partitions)
        start = 0
        for name, shape in (item for group in groups for item in group.items()):
            self._add(name, shape, torch.float32, partitions, start)
            start += math.ceil(math.prod(shape) / self.ranks)
        for partition in partitions:
            partition.check(start)

    def _add_stage_2(self, groups: list[dict[str, Any]]) -> None:
        """Under ZeRO-1 and ZeRO-2, each group's parameters lie end to end in a buffer that is cut among the ranks."""
        optimizers = self._optimizers()
        self.ranks = len(optimizers)
        paddings = optimizers[0][1].get("param_alignment_paddings")
        for index, group in enumerate(groups):
            pieces = [LazyTensor(path, state["single_partition_of_fp32_groups"][index]) for path, state in optimizers]
            buffer = _FlatBuffer(pieces)
            start = 0
            gaps = paddings[index] if paddings else [0] * len(group)
            for (name, shape), padding in zip(group.items(), gaps, strict=True):
                self._add(name, shape, torch.float32, [buffer], start)
                start += math.prod(shape) + padding
            aligned = start + -start % (2 * self.ranks)
            buffer.check(min(max(buffer.length, start), aligned))

    def _add_frozen_slices(self, shapes: dict[str, Any], files: dict[int, Path]) -> None:
        """Adds the frozen weights that can be read. The base model has any others."""
        if not shapes:
            return
        try:
            paths = [files[rank] for rank in range(self.ranks)]
            stored = [(path, read_structure(path)["frozen_param_fragments"]) for path in paths]
        except (KeyError, UnreadableWeights):
            return
        for name, shape in shapes.items():
            partitions = [_FlatBuffer([LazyTensor(path, fragments[name])]) for path, fragments in stored]
            if all(partition.length == math.ceil(math.prod(shape) / self.ranks) for partition in partitions):
                self._add(name, shape, stored[0][1][name].dtype, partitions, 0)

    def _add(self, name: str, shape: Any, dtype: torch.dtype, partitions: list[_FlatBuffer], start: int) -> None:
        self.layout[name] = info = TensorInfo(tuple(shape), dtype)
        self._readers[name] = partial(_gathered, info, partitions, start)

    def _optimizers(self) -> list[tuple[Path, dict[str, Any]]]:
        if not (files := self._by_rank("optim")):
            raise UnreadableWeights("it has no *_optim_states.pt, where the trained weights are kept")
        states = {rank: read_structure(path)["optimizer_state_dict"] for rank, path in files.items()}
        counts = [state["partition_count"] for state in states.values()]
        counts = [max(count) if isinstance(count, list) else count for count in counts]
        if len(set(counts)) > 1 or max(files) >= counts[0]:
            raise UnreadableWeights("it mixes the files of runs with different numbers of ranks")
        if len(files) < counts[0]:
            missing = some_of(str(rank) for rank in range(min(counts[0], 10**5)) if rank not in files)
            raise UnreadableWeights(
                f"it was written by {counts[0]} ranks, and the *_optim_states.pt of rank {missing} is missing "
                "(after training on several machines, each has its own ranks' files)"
            )
        return [(files[rank], states[rank]) for rank in sorted(files)]

    def _by_rank(self, kind: str) -> dict[int, Path]:
        pattern = rf"zero_pp_rank_(\d+)_?mp_rank_00_?{kind}_states\.pt"
        return {int(name[1]): path for path in shard_files(self._folder) if (name := re.search(pattern, path.name))}


def _gathered(info: TensorInfo, partitions: list[_FlatBuffer], start: int) -> torch.Tensor:
    values = torch.empty(math.prod(info.shape), dtype=info.dtype)
    size = math.ceil(len(values) / len(partitions))
    for rank, partition in enumerate(partitions):
        partition.read_into(values[rank * size : (rank + 1) * size], start)
    return values.view(info.shape)
