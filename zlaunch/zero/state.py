"""All that training has changed on one rank, as slices by parameter name."""

from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import nn

from zlaunch.compat.pytorch import persistent_buffers
from zlaunch.errors import Stopped, ZlaunchError
from zlaunch.models.component import trains
from zlaunch.tensors.checkpoint import Checkpoint, Counters, Kind
from zlaunch.tensors.stream import checksum
from zlaunch.zero.ema import Ema
from zlaunch.zero.internals.stage import Stage

# MERGED zero.buffers: What forward passes do to the models' buffers, such as running statistics or a dynamic RoPE's
# frequencies.


class Buffers:
    """One rank's persistent buffers. They are looked up by name each time, since a module may assign a new tensor."""

    def __init__(self, root: nn.ModuleDict, from_files: Container[torch.Tensor], device: torch.device) -> None:
        """Make it once the models are loaded."""
        self._root = root
        self._device = device
        self._trained_models = {name for name, model in root.items() if trains(model)}
        self._at_start = {
            name: checksum(buffer.cpu())
            for name, buffer in persistent_buffers(root).items()
            if buffer in from_files or not self._is_of_a_trained_model(name)
        }
        self._built = [name for name, buffer in persistent_buffers(root).items() if buffer not in from_files]

    def to_save(self) -> dict[str, torch.Tensor]:
        """Copies of those that have changed, and of those that a trained model's result can get from no file."""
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
            else:  # a forward pass had made or resized it
                module.register_buffer(attribute, value.to(self._device))

    @contextmanager
    def kept_only_if(self, was_applied: Callable[[], bool]) -> Iterator[None]:
        """Around a step. One that a signal cuts short is run again, and one that overflows may leave NaN behind."""
        current = persistent_buffers(self._root) if self._built else {}
        before = {name: current[name].detach().clone() for name in self._built if name in current}
        try:
            yield
        except Stopped:
            self.restore(before)
            raise
        if not was_applied():
            self.restore(before)

    def _is_of_a_trained_model(self, name: str) -> bool:
        return name.partition(".")[0] in self._trained_models


@contextmanager
def restoring_buffers(root: nn.Module) -> Iterator[None]:
    """The copies wait on the host, so they take no GPU memory."""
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
    for module, own in numbers.items():
        vars(module).update(own)


MOMENTS: tuple[Kind, ...] = ("exp_avg", "exp_avg_sq")


@dataclass
class State:
    stage: Stage
    trained: Mapping[str, nn.Parameter]
    shapes: dict[str, torch.Size]  # of the whole parameters
    average: Ema | None
    has_moments: bool
    buffers: Buffers
    updates: int = 0
    overflows: int = 0  # in a row

    @property
    def kinds(self) -> list[Kind]:
        return list(self._flats())

    @property
    def is_half_swapped(self) -> bool:
        """Whether an error came while the weights and their average were changing places."""
        return bool(self.average and self.average.is_half_swapped)

    def counters(self) -> Counters:
        return Counters(updates=self.updates, overflows=self.overflows, loss_scale=self.stage.loss_scale_state())

    def slices(self, kind: Kind) -> dict[str, torch.Tensor]:
        """Collective, and before stage 3 a copy. There must have been an update."""
        flats = self._flats()[kind]
        return {name: self.stage.stored_slice(flats, parameter) for name, parameter in self.trained.items()}

    def restore(self, checkpoint: Checkpoint) -> None:
        checkpoint.check_shapes(self.shapes)
        counters = checkpoint.manifest.counters
        self.updates, self.overflows = counters.updates, counters.overflows
        if counters.loss_scale:  # only a run in fp16 has one
            self.stage.set_loss_scale_state(counters.loss_scale)
        if self.has_moments:
            for state, flat in zip(self.stage.adam_states(), self.stage.masters(), strict=True):
                state["step"] = flat.new_tensor(self.updates)
                state.update({kind: torch.zeros_like(flat) for kind in MOMENTS})
        for kind, flats in self._flats().items():
            stored = kind if kind in checkpoint.manifest.kinds else "weights"  # an EMA that is new begins from them
            for name, parameter in self.trained.items():
                elements, values = self.stage.piece(flats, parameter)
                values.copy_(checkpoint.read(stored, name, elements))
        self.stage.compute_with_masters()
        has_same_ranks = checkpoint.manifest.ranks == dist.get_world_size()
        self.buffers.restore(checkpoint.buffers(dist.get_rank() if has_same_ranks else 0))

    def _flats(self) -> dict[Kind, list[torch.Tensor]]:
        flats: dict[Kind, list[torch.Tensor]] = {"weights": self.stage.masters()}
        if self.has_moments:
            flats |= {kind: [state[kind] for state in self.stage.adam_states()] for kind in MOMENTS}
        if self.average:
            flats["ema"] = self.average.slices
            if self.average.is_swapped:  # an error has ended an evaluation
                flats["weights"], flats["ema"] = flats["ema"], flats["weights"]
        return flats
