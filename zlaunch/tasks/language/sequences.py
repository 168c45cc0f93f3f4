"""A batch's examples as the model's rows, and the losses of those rows' tokens as sums for each answer."""

import itertools
from typing import Any

import torch

from zlaunch.api import Batch


def sequences_in(examples: dict[str, Any], column: str) -> list[list[Any]]:
    """The examples' "tokens" or "trained", cut into their sequences."""
    return [
        values[start:end]
        for values, sizes in zip(examples[column], examples["lengths"], strict=True)
        for start, end in itertools.pairwise(itertools.accumulate(sizes, initial=0))
    ]


def with_stand_in(examples: dict[str, Any]) -> dict[str, Any]:
    """What the model runs. In a job with images, a batch that has none ends with an untrained row that has one."""
    if not (tokens := examples.get("stand_in")):
        return examples
    extra = {"tokens": tokens, "trained": [False] * len(tokens), "lengths": [len(tokens)], "targets": 0}
    return {name: [*examples[name], value] for name, value in extra.items()}


def tokens_by_side(examples: dict[str, Any]) -> list[int]:
    """The number of each side's trained tokens. A pair has a chosen side and then a rejected one; others have one."""
    return [
        sum(side)
        for trained, split in zip(examples["trained"], examples["split"], strict=True)
        for side in (trained[:split], trained[split:])
        if side
    ]


def log_probabilities(token_losses: torch.Tensor, batch: Batch) -> torch.Tensor:
    """The log-probability of each side's answer, from the batch's `token_losses`, in the order of `tokens_by_side`."""
    return -torch.stack([side.sum() for side in token_losses.split(tokens_by_side(batch.examples))])
