"""The interface between a task that trains on its own completions and whatever generates them."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from zlaunch.tensors.reader import TensorStream


class Group(NamedTuple):
    """A prompt that is to be completed several times."""

    prompt: list[int]
    generations: int
    key: tuple[int, int, int]  # the seed, the step and the row, from which all of its randomness comes


class Completion(NamedTuple):
    tokens: list[int]  # with the stop token, if it came
    is_truncated: bool  # whether the limit came first


class Sampling(NamedTuple):
    max_new_tokens: int
    stop_tokens: Sequence[int]  # all of them, since a sampler adds none of the model's
    temperature: float = 1
    top_p: float = 1
    top_k: int = 0
    min_p: float = 0


class Sampler(Protocol):
    def sample(self, groups: Sequence[Group], sampling: Sampling, weights: TensorStream) -> list[list[Completion]]:
        """Each group's completions. All ranks give the same groups, and get all the completions.

        A completion depends only on the weights, the prompt, the key and its number in the group.
        A sampler that has its own copy of the model, as a server does, first exhausts `weights` on every rank.
        """
