"""Reads what `torch.save` wrote without running any of it, and without loading a tensor until it is wanted."""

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
from zlaunch.tensors.stream import Layout, TensorInfo, UnreadableWeights, raw_bytes


class UnknownFormat(UnreadableWeights):
    """The weights may well be sound, and another tool may read them."""


class _Inert:
    """Stands in for every class and function that torch's safe loader does not know, such as DeepSpeed's scalers."""

    def __init__(self, *_: Any, **__: Any) -> None: ...

    def __setstate__(self, _: Any) -> None: ...


def read_structure(path: Path) -> Any:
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


# MERGED weights.training_state: The model's weights within a saved training state: FSDP's, Lightning's, or a script's
# own. Nothing in it is run.

Place = tuple[Any, ...]  # the keys that lead to a tensor through nested dicts

DCP_METADATA = ".metadata"
_MODEL = ("model", "state_dict", "model_state_dict", "module")
_BESIDE_THE_MODEL = re.compile("optim|sched|rng|random|scaler|loader|train_state|callbacks|loops|hyper_parameters")
NOT_THE_RESULT = re.compile(r"(?<![a-z])(teacher|ref|reference|ema|frozen|target)(?![a-z])")
_OF_AN_OPTIMIZER = ("exp_avg", "exp_avg_sq", "momentum_buffer", "step")


def dcp_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("*.distcp"))


class PickledState:
    """A file that `torch.save` wrote. `left_out` names its other dicts of tensors, such as an EMA."""

    def __init__(self, path: Path) -> None:
        try:
            tensors = dict(_tensors_in(read_structure(path), ()))
        except (TypeError, AttributeError, RecursionError) as error:
            raise UnknownFormat(f"{path.name} holds Python objects that can't be read safely") from error
        places, self.left_out = _places_of_the_model(tensors)
        self._tensors = {name: Lazy(path, tensors[place]) for name, place in places.items()}
        self.layout: Layout = {name: TensorInfo.of(lazy.meta) for name, lazy in self._tensors.items()}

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
        places, self.left_out = _places_of_the_model(keys)
        stored = {(index.fqn, getattr(index, "offset", None)): where for index, where in metadata.storage_data.items()}
        if any(getattr(where, "transform_descriptors", None) for where in stored.values()):
            raise UnknownFormat("it is compressed. torch's dcp_to_torch_save makes one file of it")
        self.layout: Layout = {}
        self._chunks: dict[str, list[_Chunk]] = defaultdict(list)
        for name, place in places.items():
            entry = entries[keys[place]]
            self.layout[name] = TensorInfo(entry.size, _dtype_of(entry.properties))
            for chunk in (chunk for chunk in entry.chunks if math.prod(chunk.sizes)):
                where = stored[keys[place], chunk.offsets]
                file = folder / Path(where.relative_path).name
                self._chunks[name].append(_Chunk(chunk.offsets, chunk.sizes, file, where.offset, where.length))


class _Record:
    """Stands in for every class and function of a pickle, and only keeps the state that it is given."""

    def __init__(self, *_: Any) -> None: ...

    def __setstate__(self, state: Any) -> None:
        vars(self).update(state if isinstance(state, dict) else {"state": state})


class _RecordsOnly(pickle.Unpickler):
    """It imports nothing, and calls nothing that the file names."""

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


def _tensors_in(value: Any, place: Place) -> Iterator[tuple[Place, torch.Tensor]]:
    if type(value) in (torch.Tensor, torch.nn.Parameter) and place:
        yield place, value
    elif isinstance(value, Mapping):
        for key, inner in value.items():
            yield from _tensors_in(inner, (*place, key))


def _places_of_the_model(places: Collection[Place]) -> tuple[dict[str, Place], list[str]]:
    """The model's tensors by name, and the names of the dicts that are passed over for it."""
    weights = [
        place
        for place in places
        if place[-1] not in _OF_AN_OPTIMIZER and not any(_BESIDE_THE_MODEL.search(str(key)) for key in place[:-1])
    ]
    if not weights:
        raise UnknownFormat("it holds no state dict of plain tensors")
    sizes = Counter(place[:-1] for place in weights)
    named = [group for group in sizes if group and group[-1] in _MODEL and not NOT_THE_RESULT.search(_dotted(group))]
    if not named and len(sizes) > 1:
        return {_dotted(place): place for place in weights}, []
    model = max(named or sizes, key=lambda group: sizes[group])
    others = [_dotted(group) for group in sizes if group and group != model]
    return {str(place[-1]): place for place in weights if place[:-1] == model}, others


def _dotted(place: Place) -> str:
    return ".".join(map(str, place))


# MERGED weights.zero_shards: The weights in a `global_step` folder that DeepSpeed wrote under ZeRO 1, 2 or 3, one
# tensor at a time.

_PARALLEL = r"mp_rank_(?!00_)|^layer_|^expp_"


def shard_files(folder: Path) -> list[Path]:
    return sorted([*folder.glob("*_optim_states.pt"), *folder.glob("*_model_states.pt")])


class Run:
    """Flat tensors, read as if they were joined end to end."""

    def __init__(self, pieces: list[Lazy]) -> None:
        self.pieces, self.length = pieces, sum(piece.meta.numel() for piece in pieces)

    def read_into(self, values: torch.Tensor, start: int) -> None:
        for piece in self.pieces:
            first, last = max(0, start), min(piece.meta.numel(), start + len(values))
            if first < last:
                piece.read_into(values[first - start : last - start], first)
            start -= piece.meta.numel()


class ZeroShards:
    """`trained` names what the optimizer held. The rest is frozen weights and buffers, where they were stored."""

    def __init__(self, folder: Path) -> None:
        self.layout: Layout = {}
        self.trained: list[str] = []
        self.shortfall: str | None = None  # why the weights are the 16-bit ones, if they are
        self._readers: dict[str, Callable[[], torch.Tensor]] = {}
        self._folder = folder
        if any(re.search(_PARALLEL, path.name) for path in shard_files(folder)):
            raise UnknownFormat("it is tensor-, pipeline- or expert-parallel, and only ZeRO's shards can be read")
        try:
            self._open()
        except (KeyError, TypeError, AttributeError, IndexError, ValueError) as error:
            raise UnknownFormat(f"its files are not laid out as DeepSpeed's are ({error!r:.100})") from error

    def read(self, key: str) -> torch.Tensor:
        return self._readers[key]()

    def _open(self) -> None:
        whole, by_rank = self._folder / "mp_rank_00_model_states.pt", self._by_rank("model")
        if not whole.exists() and not by_rank:
            raise UnreadableWeights("it has no *_model_states.pt, which gives the tensors' names and shapes")
        self.is_stage_3 = bool(by_rank)
        path = by_rank[min(by_rank)] if by_rank else whole
        state = read_structure(path)
        shared = state.get("shared_params") or {}
        self.aliases: dict[str, str] = dict(shared)
        shapes = state.get("param_shapes") or []
        groups = shapes if isinstance(shapes, list) else [shapes]
        self.trained = [name for group in groups for name in group]
        module = {name: Lazy(path, value) for name, value in (state["module"] or {}).items() if torch.is_tensor(value)}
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
                self.layout, self.shortfall = {}, str(error)
        for name, value in module.items():
            if name not in self.layout and name not in self.aliases:
                self.layout[name], self._readers[name] = TensorInfo.of(value.meta), value.read

    def _add_stage_3(self, groups: list[dict[str, Any]]) -> None:
        """Each rank holds an equal, padded share of each parameter in turn."""
        ranks = [Run([Lazy(path, flat) for flat in own["fp32_flat_groups"]]) for path, own in self._optimizers()]
        self.ranks, start = len(ranks), 0
        for name, shape in (item for group in groups for item in group.items()):
            self._add(name, shape, torch.float32, ranks, start)
            start += math.ceil(math.prod(shape) / len(ranks))
        for run in ranks:
            self._account(start, run.length, run)

    def _add_stage_2(self, groups: list[dict[str, Any]]) -> None:
        """Each group's parameters lie end to end, and that line is cut among the ranks."""
        optimizers = self._optimizers()
        self.ranks, paddings = len(optimizers), optimizers[0][1].get("param_alignment_paddings")
        for index, group in enumerate(groups):
            run = Run([Lazy(path, own["single_partition_of_fp32_groups"][index]) for path, own in optimizers])
            start = 0
            for (name, shape), padding in zip(
                group.items(), paddings[index] if paddings else [0] * len(group), strict=True
            ):
                self._add(name, shape, torch.float32, [run], start)
                start += math.prod(shape) + padding
            aligned = start + -start % (2 * self.ranks)
            self._account(min(max(run.length, start), aligned), run.length, run)

    def _add_frozen_slices(self, shapes: dict[str, Any], files: dict[int, Path]) -> None:
        """Without them the rescue still has all that trained, and the base model has the rest."""
        try:
            stored = [
                (files[rank], read_structure(files[rank])["frozen_param_fragments"])
                for rank in range(self.ranks)
                if shapes
            ]
        except (KeyError, UnreadableWeights):
            return
        for name, shape in shapes.items():
            ranks = [Run([Lazy(path, fragments[name])]) for path, fragments in stored]
            if all(run.length == math.ceil(math.prod(shape) / self.ranks) for run in ranks):
                self._add(name, shape, stored[0][1][name].dtype, ranks, 0)

    def _add(self, name: str, shape: Any, dtype: torch.dtype, shares: list[Run], start: int) -> None:
        self.layout[name] = info = TensorInfo(tuple(shape), dtype)
        self._readers[name] = partial(_joined, info, shares, start)

    def _account(self, expected: int, found: int, run: Run) -> None:
        if expected != found:
            raise UnreadableWeights(f"its optimizer files hold {found:,} values where its shapes need {expected:,}")
        for piece in run.pieces:
            piece.check()

    def _optimizers(self) -> list[tuple[Path, dict[str, Any]]]:
        if not (files := self._by_rank("optim")):
            raise UnreadableWeights("it has no *_optim_states.pt, where the trained weights are kept")
        states = {rank: read_structure(path)["optimizer_state_dict"] for rank, path in files.items()}
        counts = [own["partition_count"] for own in states.values()]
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


def _joined(info: TensorInfo, shares: list[Run], start: int) -> torch.Tensor:
    values = torch.empty(math.prod(info.shape), dtype=info.dtype)
    share = math.ceil(len(values) / len(shares))
    for rank, run in enumerate(shares):
        run.read_into(values[rank * share : (rank + 1) * share], start)
    return values.view(info.shape)
