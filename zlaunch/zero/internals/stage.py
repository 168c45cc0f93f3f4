"""What a session needs of DeepSpeed's optimizers, which lay their state out differently at each stage."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import nn

from zlaunch.compat import patch

_SCALER_STATE = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")


class Piece(NamedTuple):
    """The elements of a flattened parameter that this rank optimizes, and a view of their values."""

    elements: range
    values: torch.Tensor


class Stage(ABC):
    """Made before the models are loaded. Every method may be collective."""

    engine: Any

    @abstractmethod
    def add_block(self, block: nn.Module) -> None:
        """Its gradients are reduced together, so ranks may take different paths through it, as experts do."""

    @abstractmethod
    def place(self, parameter: nn.Parameter) -> None:
        """Gives every rank its part of rank 0's values."""

    def start(self, root: nn.Module, make_engine: Callable[[], Any]) -> None:
        self.engine = make_engine()
        if self._scaler:
            # Otherwise it raises a bare Exception in the middle of a step.
            patch(self._scaler, "raise_error_at_min_scale", False)

    def forward_context(self) -> AbstractContextManager[None]:
        """Every forward pass runs inside this."""
        return nullcontext()

    @abstractmethod
    def optimized_parameters(self) -> set[nn.Parameter]: ...

    @abstractmethod
    def is_unreduced(self, parameter: nn.Parameter) -> bool:
        """After a backward pass."""

    @abstractmethod
    def masters(self) -> list[torch.Tensor]:
        """This rank's fp32 copy of what trains, in a few flat tensors."""

    @abstractmethod
    def piece(self, flats: list[torch.Tensor], parameter: nn.Parameter) -> Piece:
        """In `masters`, or in anything laid out like them."""

    @abstractmethod
    def stored_slice(self, flats: list[torch.Tensor], parameter: nn.Parameter) -> torch.Tensor:
        """The elements that this rank writes to a checkpoint, which are the same at every stage."""

    @abstractmethod
    def compute_with_masters(self) -> None:
        """Passes a change of `masters` on to the weights that the models use."""

    @abstractmethod
    def keep_gathered(self, parameters: Iterable[nn.Parameter]) -> None: ...

    @abstractmethod
    def release(self) -> None:
        """Of what was gathered or prefetched."""

    @abstractmethod
    def drop(self, model: nn.Module) -> None:
        """Frees a frozen model that has left the root."""

    def adam_states(self) -> list[dict[str, torch.Tensor]]:
        """The optimizer's own dictionary for each of `masters`. They are empty until the first update."""
        return [self.engine.optimizer.optimizer.state[flat] for flat in self.masters()]

    def is_at_least_scale(self) -> bool:
        return bool(self._scaler and self._scaler.cur_scale <= self._scaler.min_scale)

    def loss_scale_state(self) -> dict[str, int | float]:
        return {name: getattr(self._scaler, name) for name in _SCALER_STATE} if self._scaler else {}

    def set_loss_scale_state(self, state: dict[str, int | float]) -> None:
        for name in self.loss_scale_state():
            patch(self._scaler, name, state[name])

    @property
    def _scaler(self) -> Any:
        return self.engine.optimizer.loss_scaler if self.engine.fp16_enabled() else None
