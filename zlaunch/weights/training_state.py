"""The model's weights within a saved training state: FSDP's, Lightning's, or a script's own. Nothing in it is run."""

import io
import math
import pickle
import re
import zipfile
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from zlaunch.weights.pickles import Lazy, UnknownFormat, outline
from zlaunch.weights.source import UnreadableWeights
from zlaunch.weights.tensors import Layout, TensorInfo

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
            tensors = dict(_tensors_in(outline(path), ()))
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
