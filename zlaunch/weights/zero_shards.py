"""The weights in a `global_step` folder that DeepSpeed wrote under ZeRO 1, 2 or 3, one tensor at a time."""

import math
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from zlaunch.errors import some_of
from zlaunch.weights.pickles import Lazy, UnknownFormat, outline
from zlaunch.weights.source import UnreadableWeights
from zlaunch.weights.tensors import Layout, TensorInfo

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
        state = outline(path)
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
                (files[rank], outline(files[rank])["frozen_param_fragments"]) for rank in range(self.ranks) if shapes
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
        states = {rank: outline(path)["optimizer_state_dict"] for rank, path in files.items()}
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
