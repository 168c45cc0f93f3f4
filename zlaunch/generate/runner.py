"""The `Runner` of a command that has one process, and no engine."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from zlaunch.api import Value
from zlaunch.progress import Progress
from zlaunch.tensors.reader import TensorStream


@dataclass
class LocalRunner:
    """Runs work without gradients. The models must be in eval mode."""

    device: torch.device
    rank: int = 0
    ranks: int = 1

    def run(self, work: Callable[[], Value]) -> Value:
        with torch.no_grad():
            return work()

    def run_gathered(self, model: nn.Module, work: Callable[[bool], Value]) -> Value:
        return self.run(lambda: work(True))

    def stop_if_asked(self) -> None:
        """A signal ends this process by itself."""

    def agree(self, number: int) -> int:
        return number

    def gather(self, value: Value) -> list[Value]:
        return [value]

    def trained_weights(self) -> TensorStream:
        """Nothing trains here."""
        return iter(())

    def map(
        self,
        work: Callable[[Any], Value],
        items: Sequence[Any],
        load: Callable[[Any], Any] = lambda item: item,
        progress: Progress = Progress(),  # noqa: B008 (it has no state)
    ) -> list[Value]:
        results = []
        for item in items:
            loaded = load(item)
            with torch.no_grad():
                results.append(work(loaded))
            progress.advance(len(results), len(items))
        return results
