"""Draws each completion's next token from its logits, with random numbers that are that completion's alone.

A draw is a race, which is the Gumbel-max trick: the winner has the highest probability over an exponential number.
Rounding changes the winner only in a near tie, whereas it shifts a cumulative sum under all the later tokens.
One race picks a block of the vocabulary and another a token in it, so a draw takes about 2 * sqrt(V) numbers.
"""

import math
from collections.abc import Collection, Sequence

import numpy as np
import torch
from torch import nn

from zlaunch.tasks.language.sampling.sampler import Sampling
from zlaunch.tensors.upload import upload

NOT_A_NUMBER = -1  # is drawn from logits that hold NaN or infinity
_BLOCK_MULTIPLE = 64  # It fills the vector registers, and divides most vocabularies.


def random_stream(key: Sequence[int], generation: int) -> np.random.Generator:
    """A completion's random numbers. Each of its tokens takes equally many."""
    return np.random.default_rng([*key, generation])


class TokenChoice:
    """`known` are the ids that the tokenizer can decode. Many models have further logits, as padding."""

    def __init__(self, sampling: Sampling, known: Collection[int], device: torch.device) -> None:
        self._sampling = sampling
        self._size = max(known) + 1
        self._block = _BLOCK_MULTIPLE * math.ceil(math.sqrt(self._size) / _BLOCK_MULTIPLE)
        self._blocks = math.ceil(self._size / self._block)
        gaps = sorted(set(range(self._size)).difference(known)) if len(known) < self._size else []
        self._gaps = upload(torch.tensor(gaps), device) if gaps else None

    def __call__(self, logits: torch.Tensor, streams: Sequence[np.random.Generator]) -> torch.Tensor:
        """A token for each row of `logits`. Nothing here waits for the device."""
        by_block = self.odds(logits).view(len(logits), self._blocks, self._block)
        # They are drawn in fp64, since in fp32 one in some millions is 0, and would win whatever its odds.
        numbers = np.stack([stream.standard_exponential(self._blocks + self._block) for stream in streams])
        times = upload(torch.from_numpy(numbers.astype(np.float32)), logits.device)
        best, blocks = by_block.sum(2).div_(times[:, : self._blocks]).max(1)
        within = by_block.gather(1, blocks[:, None, None].expand(-1, 1, self._block))[:, 0]
        tokens = within.div_(times[:, self._blocks :]).argmax(1).add_(blocks, alpha=self._block)
        return tokens.masked_fill_(best.isnan(), NOT_A_NUMBER)

    def odds(self, logits: torch.Tensor) -> torch.Tensor:
        """The tokens' probabilities up to a factor, padded to whole blocks. The filters go in transformers' order."""
        _, _, temperature, top_p, top_k, min_p = self._sampling
        scores = logits[:, : self._size].to(torch.float32, copy=True)
        if missing := self._blocks * self._block - scores.shape[1]:
            scores = nn.functional.pad(scores, (0, missing), value=-math.inf)
        if self._gaps is not None:
            scores.index_fill_(1, self._gaps, -math.inf)
        odds = (scores if temperature == 1 else scores.div_(temperature)).softmax(1)
        del scores
        likeliest = None
        if 0 < top_k < self._size:
            likeliest = odds.topk(top_k).values
            odds.masked_fill_(odds < likeliest[:, -1:], 0)
        if top_p < 1:
            likeliest = _descending(odds) if likeliest is None else likeliest
            is_short = likeliest.cumsum(1) < top_p * odds.sum(1, keepdim=True)
            last = is_short.sum(1, keepdim=True).clamp_(max=likeliest.shape[1] - 1)
            odds.masked_fill_(odds < likeliest.gather(1, last), 0)  # Tokens that tie with the last one stay too.
        if min_p:
            odds.masked_fill_(odds < min_p * odds.amax(1, keepdim=True), 0)
        return odds


def _descending(odds: torch.Tensor) -> torch.Tensor:
    if odds.is_cpu:  # numpy's sort is vectorized, and many times as fast as torch's.
        return torch.from_numpy(np.sort(odds.numpy())).flip(1)
    return odds.sort(descending=True).values
