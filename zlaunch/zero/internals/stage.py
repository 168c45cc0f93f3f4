"""What `Engine` needs of DeepSpeed's optimizers, which lay their state out differently at each ZeRO stage."""

import bisect
import itertools
from abc import ABC, abstractmethod
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.bf16_optimizer import BF16_Optimizer
from deepspeed.runtime.zero.partitioned_param_coordinator import ZeRoTraceMode
from torch import nn

from zlaunch.compat import patch
from zlaunch.tensors.checkpoint import span
from zlaunch.zero.internals import COORDINATOR, SAVED_COUNTERS, coordinator_of, without_gathering
from zlaunch.zero.internals.flats import Flat, give_watchable_inputs, join_gradients
from zlaunch.zero.internals.gathering import EngineRoot, Resident, gather_stream, saving_no_weights

_SCALER_STATE = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")
_TRACE = ("__trace_mode", "__submodule_order", "__param_order", "__step_id_module_fetched_for")

Values = Callable[[nn.Parameter], torch.Tensor]  # gives those of this rank's piece of a parameter


class Piece(NamedTuple):
    """The part of a flattened parameter that this rank optimizes. It may be empty."""

    master: int  # its number among `masters`
    start: int  # in that
    elements: range  # of the parameter

    def view(self, flat: torch.Tensor) -> torch.Tensor:
        """Its values in its master, or in anything laid out like that."""
        return flat.data[self.start : self.start + len(self.elements)]


class Stage(ABC):
    """One ZeRO stage. It is made before the models are loaded, and every method may be collective.

    The `resident` parameters are whole at all times. Of those, DeepSpeed never sees the frozen ones. It has any other
    parameter by its holder: a flat if it is in one of the `blocks`, and else the parameter itself.
    """

    engine: Any  # DeepSpeed's

    def __init__(self, root: nn.Module, blocks: Iterable[nn.Module], resident: Iterable[nn.Parameter]) -> None:
        self.root = root
        self.resident = set(resident)
        self.flats: dict[nn.Module, list[Flat]] = {block: [] for block in blocks}
        self.flat_of: dict[torch.Tensor, Flat] = {}  # by member
        self._shapes = {parameter: parameter.shape for parameter in root.parameters()}
        self._engine_root = EngineRoot(root)

    def takes(self, parameter: nn.Parameter) -> bool:
        """Whether DeepSpeed is to have this parameter."""
        return parameter.requires_grad or parameter not in self.resident

    def add_flat(self, block: nn.Module, flat: Flat) -> None:
        self.flats[block].append(flat)
        self.flat_of |= dict.fromkeys(flat.places, flat)

    def holder(self, parameter: nn.Parameter) -> nn.Parameter:
        return self.flat_of.get(parameter, parameter)

    def holders(self, parameters: Iterable[nn.Parameter]) -> list[nn.Parameter]:
        return list(dict.fromkeys(map(self.holder, parameters)))

    @abstractmethod
    def place(self, holder: nn.Parameter) -> None:
        """Gives every rank its part of rank 0's values."""

    def start(self, make_engine: Callable[[nn.Module], Any]) -> None:
        module = self._engine_root
        module.whole.extend(self.holders(one for one in self._shapes if one in self.resident and one.requires_grad))
        trained = {block: [flat for flat in flats if flat.requires_grad] for block, flats in self.flats.items()}
        for block, flats in trained.items():
            if flats and self.is_whole(block):
                give_watchable_inputs(block, trains=True)
        self.engine = make_engine(module)
        for block, flats in trained.items():
            if flats:
                join_gradients(block, flats)
        if self._scaler:
            # Otherwise it raises a bare Exception in the middle of a step.
            patch(self._scaler, "raise_error_at_min_scale", False)

    def forward_context(self) -> AbstractContextManager[None]:
        return nullcontext()

    def is_whole(self, model: nn.Module) -> bool:
        return self.resident.issuperset(model.parameters())

    def with_whole(self, model: nn.Module) -> AbstractContextManager[None]:
        """Inside, each rank may call this model as often as it likes, and no other model. `release` undoes it."""
        return nullcontext()

    def use_trace(self, key: Hashable) -> None:  # noqa: B027 (only stage 3 prefetches)
        """Says which order of modules the next passes have. Passes of one key should all have the same."""

    @abstractmethod
    def optimized_parameters(self) -> set[nn.Parameter]: ...

    def is_unreduced(self, parameter: nn.Parameter) -> bool:
        """Whether the last backward pass left this parameter's gradient outside its flat."""
        return parameter.grad is not None and parameter in self.flat_of

    @abstractmethod
    def masters(self) -> list[torch.Tensor]:
        """This rank's fp32 copy of what trains, in a few flat tensors."""

    def piece(self, parameter: nn.Parameter) -> Piece:
        """Finds a parameter in `masters`. The ranks' pieces of it follow each other."""
        piece = self._piece_of_holder(self.holder(parameter))
        if parameter not in self.flat_of:
            return piece
        place = self.flat_of[parameter].places[parameter]
        start, stop = max(piece.elements.start, place.start), min(piece.elements.stop, place.stop)
        if start >= stop:
            return Piece(piece.master, 0, range(0))
        elements = range(start - place.start, stop - place.start)
        return Piece(piece.master, piece.start + start - piece.elements.start, elements)

    def gathered(self, parameters: Iterable[nn.Parameter], values: Values) -> Iterator[torch.Tensor]:
        """The whole of each parameter's fp32 `values`, gathered by holder as it is asked for."""
        waiting: dict[nn.Parameter, torch.Tensor] = {}
        for parameter in parameters:
            if parameter not in waiting:
                waiting |= self._gather(self.holder(parameter), values)
            # A view would keep the whole flat alive.
            yield waiting.pop(parameter).clone() if parameter in self.flat_of else waiting.pop(parameter)

    @abstractmethod
    def compute_with_masters(self) -> None:
        """Passes a change of `masters` on to the weights that the models use."""

    def after_update(self) -> None:
        """Makes the resident weights follow DeepSpeed's step.

        A model may have given one other memory, as cuDNN's RNNs do. It would then keep its old values for good.
        """
        for parameter, values in self._bound:
            if parameter.data_ptr() != values.data_ptr():
                parameter.data = values

    def release(self) -> None:  # noqa: B027 (only stage 3 gathers)
        """Frees the weights that were gathered or prefetched."""

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        """torch's optimizer inside DeepSpeed's. It need not be the one that was given: DeepSpeed rebuilds Adagrad."""
        return self.engine.optimizer.optimizer

    def optimizer_states(self) -> list[tuple[dict[str, Any], torch.Tensor]]:
        """Each of `masters`, after the optimizer's dictionary for it. Most optimizers fill that at the first update."""
        return [(self.optimizer.state[master], master) for master in self.masters()]

    @contextmanager
    def without_updating(self) -> Iterator[None]:
        """Inside, DeepSpeed makes its whole step, which is what clears the gradients, but torch's optimizer idles."""
        counters = {name: getattr(self.engine, name) for name in (*SAVED_COUNTERS, "micro_steps")}
        loss_scale = self.loss_scale_state()
        vars(self.optimizer)["step"] = lambda: None
        yield
        del self.optimizer.step
        vars(self.engine).update(counters)
        self.set_loss_scale_state(loss_scale)

    @contextmanager
    def without_updating_those_of(self, components: Collection[str]) -> Iterator[None]:
        """Inside, torch's optimizer passes over these models, as it would over weights that have no gradient.

        DeepSpeed gives it zeros for them, on which momentum and weight decay would still move them.
        """
        optimizer = self.optimizer
        stock = optimizer.step

        def step() -> None:
            hidden = [(group, group["params"]) for group in optimizer.param_groups if group["component"] in components]
            for group, _ in hidden:
                group["params"] = []
            stock()
            for group, masters in hidden:
                group["params"] = masters

        vars(optimizer)["step"] = step
        try:
            yield
        finally:
            del optimizer.step

    def is_at_min_loss_scale(self) -> bool:
        return bool(self._scaler and self._scaler.cur_scale <= self._scaler.min_scale)

    def loss_scale_state(self) -> dict[str, int | float]:
        return {name: getattr(self._scaler, name) for name in _SCALER_STATE} if self._scaler else {}

    def set_loss_scale_state(self, state: dict[str, int | float]) -> None:
        for name in self.loss_scale_state():
            patch(self._scaler, name, state[name])

    @property
    def _scaler(self) -> Any:
        return self.engine.optimizer.loss_scaler if self.engine.fp16_enabled() else None

    @abstractmethod
    def _piece_of_holder(self, holder: Any) -> Piece: ...

    def _note_where_bound(self) -> None:
        self._bound = [(one, one.data) for one in self.resident if one.requires_grad]

    def _gather(self, holder: nn.Parameter, values: Values) -> dict[nn.Parameter, torch.Tensor]:
        """Each rank fills its pieces in. A sum of their bits then needs no word on where the others' lie."""
        size = holder.size_in_all if isinstance(holder, Flat) else self._shapes[holder].numel()
        whole = torch.zeros(size, dtype=torch.float32, device=holder.device)
        views = dict(holder.views(whole)) if isinstance(holder, Flat) else {holder: whole.view(self._shapes[holder])}
        for parameter, view in views.items():
            if elements := self.piece(parameter).elements:
                view.view(-1)[elements.start : elements.stop] = values(parameter)
        dist.all_reduce(whole.view(torch.int32))
        return views


class Replicated(Stage):
    """Stages 1 and 2: every rank has the whole weights, and optimizes one stretch of them, laid end to end."""

    def __init__(self, root: nn.Module, blocks: Iterable[nn.Module]) -> None:
        super().__init__(root, blocks, resident=root.parameters())

    def place(self, holder: nn.Parameter) -> None:
        """DeepSpeed broadcasts the parameters when it starts."""

    def start(self, make_engine: Callable[[nn.Module], Any]) -> None:
        super().start(make_engine)
        for flat in itertools.chain.from_iterable(self.flats.values()):
            flat.bind()  # DeepSpeed has moved it into a buffer of its own.
        self._note_where_bound()
        optimizer = self.engine.optimizer
        self._is_bf16 = isinstance(optimizer, BF16_Optimizer)  # stage 1 has another class for it, with other names
        groups = optimizer.bf16_groups if self._is_bf16 else optimizer.bit16_groups
        self._group_of = {holder: index for index, group in enumerate(groups) for holder in group}

    def optimized_parameters(self) -> set[nn.Parameter]:
        return set(self._group_of)

    def masters(self) -> list[torch.Tensor]:
        optimizer = self.engine.optimizer
        return optimizer.fp32_groups_flat_partition if self._is_bf16 else optimizer.single_partition_of_fp32_groups

    def compute_with_masters(self) -> None:
        self.engine.optimizer.update_lp_params()
        self.after_update()

    def _piece_of_holder(self, holder: Any) -> Piece:
        mapping = holder._hp_mapping
        if not mapping:
            return Piece(self._group_of[holder], 0, range(0))
        in_holder = mapping.lp_fragment_address
        elements = range(in_holder.start, in_holder.start + in_holder.numel)
        return Piece(self._group_of[holder], mapping.hp_fragment_address.start, elements)


class Partitioned(Stage):
    """Stage 3: each rank holds a slice of every holder. `resident` is the share of the weights that is also whole."""

    def __init__(self, config: dict[str, Any], root: nn.Module, blocks: list[nn.Module], resident: float = 0.0) -> None:
        super().__init__(root, blocks, _first_bytes(root, blocks, resident))
        # Gathered alone, a flat arrives in its place, with no buffer to copy it out of. Only `zero.Init` is told so,
        # since the engine would then prefetch no more than one.
        zero = {"stage3_allgather_sequential": True} | config["zero_optimization"]
        # DeepSpeed's F.linear keeps the input of every frozen layer, and is slow. `saving_no_weights` does its job.
        self._config = config | {"zero_optimization": zero | {"memory_efficient_linear": False}}
        copies = dist.get_world_size() > 1 or "offload_param" in config["zero_optimization"]
        self._gathers = copies and not self.is_whole(root)
        self._first: Any = None
        self._traces: dict[Hashable, dict[str, Any]] = {}
        self._trace_key: Hashable = None

    def place(self, holder: nn.Parameter) -> None:
        """All holders go through a single `zero.Init`."""
        if self._first is None:
            deepspeed.zero.Init(module=nn.ParameterList([holder]), config_dict_or_path=self._config)
            self._first = holder
        else:
            self._first.convert_to_zero_parameters([holder])

    def start(self, make_engine: Callable[[nn.Module], Any]) -> None:
        module = self._engine_root
        if not self.is_whole(self.root):
            module.add_all_but(self.flats, self.root)
        for block, flats in self.flats.items():
            if not self.is_whole(block):
                module.add_block(block, flats)
        super().start(make_engine)
        partitioned = (one for one in self.root.modules() if not self.is_whole(one))
        module.gather_on_access(partitioned, self.flat_of, gather_stream(self.engine))
        self._resident_holders = Resident(module.whole)
        del module.whole
        self._note_where_bound()

    def use_trace(self, key: Hashable) -> None:
        """DeepSpeed prefetches by one recorded order, and after any other needs two passes to record it anew."""
        coordinator = coordinator_of(self.engine)
        if self._trace_key is not None:
            self._traces[self._trace_key] = {name: getattr(coordinator, COORDINATOR + name) for name in _TRACE}
            unrecorded: list[Any] = [ZeRoTraceMode.INVALID, [], [], defaultdict(deque)]
            blank = dict(zip(_TRACE, unrecorded, strict=True))
            for name, value in self._traces.get(key, blank).items():
                patch(coordinator, COORDINATOR + name, value)
        self._trace_key = key

    def forward_context(self) -> AbstractContextManager[None]:
        return saving_no_weights(self.flat_of) if self._gathers else nullcontext()

    @contextmanager
    def with_whole(self, model: nn.Module) -> Iterator[None]:
        self.release()
        holders: list[Any] = self.holders(one for one in model.parameters() if one not in self.resident)
        for holder in holders:
            holder.all_gather_coalesced([holder]).wait()  # On a single rank, this copies nothing.
        with without_gathering(self.engine):
            yield

    def optimized_parameters(self) -> set[nn.Parameter]:
        return {holder for group in self.engine.optimizer.fp16_groups for holder in group}

    def masters(self) -> list[torch.Tensor]:
        return self.engine.optimizer.fp32_partitioned_groups_flat

    def compute_with_masters(self) -> None:
        self.release()
        for index in range(len(self.masters())):
            self.engine.optimizer._reassign_or_swap_out_partitioned_parameters(index)
        self.after_update()
        if "offload_param" in self._config["zero_optimization"]:
            get_accelerator().synchronize()  # The host may change the partitions again while they are being uploaded.

    def after_update(self) -> None:
        self._resident_holders.gather()
        super().after_update()

    def release(self) -> None:
        self.engine.optimizer.empty_partition_cache()  # The engine's also collects garbage, which takes far longer.

    def _piece_of_holder(self, holder: Any) -> Piece:
        index, start, _ = self.engine.optimizer.grad_position[self.engine.optimizer.get_param_id(holder)]
        return Piece(index, start, span(holder.ds_numel, dist.get_rank(), dist.get_world_size()))


def _first_bytes(root: nn.Module, blocks: list[nn.Module], share: float) -> Iterable[nn.Parameter]:
    """All the parameters, or those of as many blocks as that share of the bytes holds."""
    if share >= 1:
        return root.parameters()
    ends = list(itertools.accumulate(sum(one.nbytes for one in block.parameters()) for block in blocks))
    count = bisect.bisect(ends, share * sum(one.nbytes for one in root.parameters()))
    return (parameter for block in blocks[:count] for parameter in block.parameters())
