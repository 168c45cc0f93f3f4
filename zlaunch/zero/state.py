"""All that training changes on one rank: its slices of the weights, optimizer state and EMA, and its buffers."""

from collections import Counter
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from zlaunch.compat.pytorch import persistent_buffers
from zlaunch.errors import Stopped, ZlaunchError
from zlaunch.models.component import trains
from zlaunch.spec.schema import TrainSpec
from zlaunch.tensors.checkpoint import Checkpoint, Counters
from zlaunch.tensors.reader import TensorStream, checksum
from zlaunch.zero.collectives import RankFailed
from zlaunch.zero.internals.stage import Stage
from zlaunch.zero.optimizer_state import OptimizerState
from zlaunch.zero.slices import stored_slices


class State:
    """What a checkpoint saves and restores, by kind and parameter name. Make it once the engine has started."""

    def __init__(
        self,
        stage: Stage,
        train: TrainSpec,
        trained: Mapping[str, nn.Parameter],
        shapes: dict[str, torch.Size],
        buffers: "Buffers",
        hosts: Any,
    ) -> None:
        self.stage = stage
        self.shapes = shapes  # of the whole parameters
        self.buffers = buffers
        self.optimizer = OptimizerState(stage, train, trained)
        self.ema = Ema(stage, train.ema, train.ema_warmup) if train.ema else None
        self.updates = 0
        self.idle: Counter[str] = Counter()  # the updates that have passed over each model
        self.overflows = 0  # in a row
        self._trained = trained
        self._hosts = hosts  # a group for CPU tensors

    @property
    def kinds(self) -> list[str]:
        return ["weights", *self.optimizer.kinds, *(["ema"] if self.ema else [])]

    def counters(self) -> Counters:
        return Counters(
            updates=self.updates,
            idle=dict(self.idle),
            overflows=self.overflows,
            loss_scale=self.stage.loss_scale_state(),
            optimizer=self.optimizer.scalars,
        )

    def slices(self, kind: str) -> TensorStream:
        """This rank's slices of one kind, after an update. All ranks must exhaust it."""
        values = self.optimizer.values if kind in self.optimizer.kinds else self._weights
        sizes = {parameter: self.shapes[name].numel() for name, parameter in self._trained.items()}
        stored = stored_slices(self.stage, sizes, partial(values, kind), self._hosts)
        # A generator ends with its error. A bare `zip` that was asked again would hide that under one of its own.
        yield from zip(self._trained, stored, strict=True)

    def whole_weights(self) -> Iterator[torch.Tensor]:
        """The fp32 weights that the models compute with, which may be the EMA."""
        kind = "ema" if self.ema and self.ema.is_swapped else "weights"
        return self.stage.gathered(self._trained.values(), partial(self._weights, kind))

    def restore(self, checkpoint: Checkpoint) -> None:
        checkpoint.check_shapes(self.shapes)
        self.optimizer.restore(checkpoint)
        counters = checkpoint.manifest.counters
        self.updates = counters.updates
        self.idle = Counter(counters.idle)
        self.overflows = counters.overflows
        if counters.loss_scale:  # Only a run in fp16 has one.
            self.stage.set_loss_scale_state(counters.loss_scale)
        for name, parameter in self._trained.items():
            elements = self.stage.piece(parameter).elements
            self._weights("weights", parameter).copy_(checkpoint.read("weights", name, elements))
            if self.ema:  # One that is new begins from the weights.
                self._weights("ema", parameter).copy_(checkpoint.read(checkpoint.result_kind, name, elements))
        self.stage.compute_with_masters()
        has_same_ranks = checkpoint.manifest.ranks == dist.get_world_size()
        self.buffers.restore(checkpoint.buffers(dist.get_rank() if has_same_ranks else 0))

    @contextmanager
    def holding_room_for_optimizer(self) -> Iterator[None]:
        """Before the first update: inside, the GPU memory that the optimizer's state will take is in use."""
        room = self.optimizer.room()
        yield
        room.clear()

    def _weights(self, kind: str, parameter: nn.Parameter) -> torch.Tensor:
        """A view of this rank's piece of the `weights` or the `ema`."""
        # They are still swapped if an error has ended an evaluation.
        flats = self.ema.slices if self.ema and (kind == "ema") != self.ema.is_swapped else self.stage.masters()
        piece = self.stage.piece(parameter)
        return piece.view(flats[piece.master])


def decay_at(update: int, final: float) -> float:
    """The EMA's decay, with the warm-up of diffusers' `EMAModel`. It begins at 0, to forget the untrained weights."""
    return 0.0 if update == 1 else min(final, update / (update + 9))


class Ema:
    """An exponential moving average of what trains. Each rank keeps that of its slices, in fp32."""

    def __init__(self, stage: Stage, decay: float, warms_up: bool) -> None:
        self._stage = stage
        self._decay = decay
        self._warms_up = warms_up
        self._masters = [master.data for master in stage.masters()]
        self.slices = [master.clone() for master in self._masters]
        self.is_swapped = False
        self.is_half_swapped = False  # An error came while the weights and their EMA were changing places.

    def update(self, number: int) -> None:
        """Call it after each update of the weights. The first has number 1."""
        decay = decay_at(number, self._decay) if self._warms_up else self._decay
        for ema, master in zip(self.slices, self._masters, strict=True):
            ema.lerp_(master, 1 - decay)

    @contextmanager
    def in_place_of_the_weights(self) -> Iterator[None]:
        self._swap()
        try:
            yield
        except Stopped:  # A checkpoint follows. After any other error the engine may be unfit for the swap.
            self._swap()
            raise
        self._swap()

    def _swap(self) -> None:
        self.is_half_swapped = True
        for ema, master in zip(self.slices, self._masters, strict=True):
            weights = master.clone()
            master.copy_(ema)
            ema.copy_(weights)
        self.is_half_swapped = False
        self.is_swapped = not self.is_swapped
        self._stage.compute_with_masters()


class Buffers:
    """One rank's persistent buffers, which forward passes may change, as they do BatchNorm's running statistics.

    They are looked up by name each time, since a module may assign a new tensor. Make this once the models are loaded.
    """

    def __init__(self, root: nn.ModuleDict, from_files: Container[torch.Tensor], device: torch.device) -> None:
        self._root = root
        self._device = device
        self._trained_models = {name for name, model in root.items() if trains(model)}
        self._at_start = {
            name: checksum(buffer.cpu())
            for name, buffer in persistent_buffers(root).items()
            if buffer in from_files or not self._is_of_a_trained_model(name)
        }
        built = (name for name, buffer in persistent_buffers(root).items() if buffer not in from_files)
        self._built = {name: root.get_submodule(name.rpartition(".")[0]) for name in built}  # the module of each

    def to_save(self) -> dict[str, torch.Tensor]:
        """Copies of the buffers that have changed, and of those that a trained model's result can get from no file."""
        copies = (
            (name, buffer.detach().to("cpu", copy=True)) for name, buffer in persistent_buffers(self._root).items()
        )
        return {name: copy.contiguous() for name, copy in copies if checksum(copy) != self._at_start.get(name)}

    def to_export(self) -> dict[str, torch.Tensor]:
        return {name: value for name, value in self.to_save().items() if self._is_of_a_trained_model(name)}

    def restore(self, values: Mapping[str, torch.Tensor]) -> None:
        for name, value in values.items():
            path, _, attribute = name.rpartition(".")
            try:
                module = self._root.get_submodule(path)
            except AttributeError:
                raise ZlaunchError(
                    f"The checkpoint has a buffer of {path}, and the models have no such module."
                ) from None
            buffer = dict(module.named_buffers(recurse=False, remove_duplicate=False)).get(attribute)
            if buffer is not None and buffer.shape == value.shape:
                buffer.detach().copy_(value)
            else:  # A forward pass had made or resized it.
                module.register_buffer(attribute, value.to(self._device))

    @contextmanager
    def kept_only_if(self, was_applied: Callable[[], bool | torch.Tensor]) -> Iterator[None]:
        """Undoes what a step did to the buffers, unless it was applied.

        A step that is cut short is run again, and one that overflows may leave NaN behind.
        """
        before = {name: buffer.clone() for name, buffer in self._built_buffers().items()}
        try:
            yield
        except (Stopped, RankFailed):
            self.restore(before)
            raise
        applied = was_applied()
        after = self._built_buffers()
        for name, old in before.items():
            new = after.get(name)
            if isinstance(applied, torch.Tensor) and new is not None and _is_laid_out_like(new, old, applied.device):
                torch.where(applied, new, old, out=new)  # so that the host need not wait for the answer
            elif not applied:
                self.restore({name: old})

    def _built_buffers(self) -> dict[str, torch.Tensor]:
        found = ((name, getattr(module, name.rpartition(".")[2], None)) for name, module in self._built.items())
        return {name: buffer.data for name, buffer in found if buffer is not None}

    def _is_of_a_trained_model(self, name: str) -> bool:
        return name.partition(".")[0] in self._trained_models


def _is_laid_out_like(new: torch.Tensor, old: torch.Tensor, device: torch.device) -> bool:
    """A forward pass may have replaced a buffer with one of another size, or with an expanded view."""
    is_alike = new.shape == old.shape and new.dtype == old.dtype and new.stride() == old.stride()
    return is_alike and new.device == old.device == device


@contextmanager
def restoring_buffers(root: nn.Module) -> Iterator[None]:
    """Puts all buffers back afterwards, a dynamic RoPE's frequencies too. The copies wait on the host."""
    buffers = [
        (module, name, buffer, buffer.to("cpu", copy=True))
        for module in root.modules()
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False)
    ]
    # A module may keep a number that describes its buffers, as RoPE does the length that they are for.
    numbers = {
        module: {name: value for name, value in vars(module).items() if type(value) in (int, float)}
        for module, *_ in buffers
    }
    yield
    for module, name, buffer, values in buffers:
        setattr(module, name, buffer)
        if not torch.equal(buffer.cpu(), values):
            buffer.copy_(values)
    for module, attributes in numbers.items():
        vars(module).update(attributes)
