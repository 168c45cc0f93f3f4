"""The `Sampler` that generates with the model that trains. Each rank takes an equal share of the completions."""

import itertools
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from zlaunch.errors import ZlaunchError
from zlaunch.spec.schema import Auto
from zlaunch.tasks.language.rope import same_rope_until
from zlaunch.tasks.language.sampling.decoders import Decoder, SharedPrefix, Uncached, decoder_for, takes_unequal_prompts
from zlaunch.tasks.language.sampling.lean_layers import lean_layers, packed_bytes
from zlaunch.tasks.language.sampling.prefix_cache import filling_gaps
from zlaunch.tasks.language.sampling.sampler import Completion, Group, Sampling
from zlaunch.tasks.language.sampling.token_choice import NOT_A_NUMBER, TokenChoice, random_stream
from zlaunch.tasks.language.tokenizer import position_limit
from zlaunch.tasks.rollouts import RolloutRunner
from zlaunch.tensors.reader import TensorStream
from zlaunch.tensors.upload import upload

CACHE_TOKENS = 16384  # where no plan has settled `train.cache_tokens`
TOKENS_PER_SYNC = 8  # The host waits for a GPU only so often, to see which rows have ended.
CHECK_IN_SECONDS = 2  # Ranks that sample independently meet so often.


@dataclass
class _Row:
    """A completion in the making."""

    prompt: list[int]
    stream: np.random.Generator
    limit: int  # of its tokens
    tokens: list[int] = field(default_factory=list)
    has_stopped: bool = False

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.tokens)

    @property
    def is_done(self) -> bool:
        return self.has_stopped or len(self.tokens) >= self.limit

    def extend(self, tokens: list[int], stops: Collection[int]) -> None:
        for token in tokens:
            if token == NOT_A_NUMBER:
                raise ZlaunchError(
                    "The model's logits are not finite, so no completion can be sampled. If the run has diverged, "
                    "lower train.learning_rate. If it is in fp16, the model may need bf16 or fp32."
                )
            self.tokens.append(token)
            if token in stops:
                self.has_stopped = True
                return


class ModelSampler:
    """It reads no `weights`, since `model` has them. Nothing of the model's generation config applies."""

    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        runner: RolloutRunner,
        cache_tokens: Auto | int = "auto",
    ) -> None:
        self._model = model
        self._runner = runner
        self._cache_tokens = CACHE_TOKENS if cache_tokens == "auto" else cache_tokens
        self._known = frozenset(tokenizer.get_vocab().values())
        self._padding: int = tokenizer.eos_token_id
        self._decoder = decoder_for(model)
        self._packs = packed_bytes(model, model.dtype, runner.device) > 0

    def sample(self, groups: Sequence[Group], sampling: Sampling, weights: TensorStream) -> list[list[Completion]]:
        runner = self._runner
        shares = _shares(groups, runner.ranks)
        positions = position_limit(self._model.config)
        rows = []
        for number, generation in shares[runner.rank]:
            prompt, _, key = groups[number]
            limit = min(sampling.max_new_tokens, positions - len(prompt))
            rows.append(_Row(prompt, random_stream(key, generation), limit))
        runner.run_gathered(self._model, partial(self._complete, rows, sampling))
        by_rank = runner.gather([(row.tokens, not row.has_stopped) for row in rows])
        done = dict(zip(itertools.chain(*shares), itertools.chain(*by_rank), strict=True))
        return [
            [Completion(*done[number, generation]) for generation in range(group.generations)]
            for number, group in enumerate(groups)
        ]

    def _complete(self, rows: list[_Row], sampling: Sampling, is_whole: bool) -> None:
        """The ranks check in with each other, so a stop is heard in time, and one that is done meets no timeout.

        Where the weights are not whole, they do so before each call of the model, which all of them must make.
        """
        model = self._model
        runner = self._runner
        choice = TokenChoice(sampling, self._known, runner.device)
        due = time.monotonic() + CHECK_IN_SECONDS

        def any_is_busy(is_busy: bool) -> bool:
            runner.stop_if_asked()  # first, since that is where a rank that has failed waits for the others
            return bool(runner.agree(is_busy))

        def check_in(*_call: object) -> None:
            nonlocal due
            if not is_whole or time.monotonic() >= due:
                any_is_busy(True)
                due = time.monotonic() + CHECK_IN_SECONDS

        with (
            model.register_forward_pre_hook(check_in, prepend=True),
            lean_layers(model, self._packs) if is_whole else nullcontext(),
        ):
            while rows := [row for row in rows if not row.is_done]:
                for decoder, batch in self._batches(rows):
                    self._decode(decoder, batch, choice, frozenset(sampling.stop_tokens))
        while any_is_busy(False):
            if not is_whole:
                Uncached(model, self._padding, runner.device).start([[self._padding] * 2], [0], 0)

    def _batches(self, rows: list[_Row]) -> Iterator[tuple[type[Decoder], list[_Row]]]:
        """Rows that can share a call, as many as fit. The longest come first, as they need the most memory."""
        takes_unequal = takes_unequal_prompts(self._model, self._decoder)

        def kind(row: _Row) -> tuple[int, int]:
            if self._decoder is Uncached or (until := same_rope_until(self._model, row.length)) == row.length:
                return 0, 0
            return until, 0 if takes_unequal else row.length

        ordered = sorted(rows, key=lambda row: (kind(row), row.length), reverse=True)
        for (until, _), alike in [(key, list(alike)) for key, alike in itertools.groupby(ordered, kind)]:
            decoder = self._decoder if until else Uncached
            new = max(row.limit - len(row.tokens) for row in alike)
            batch: list[_Row] = []
            prompts: set[tuple[int, ...]] = set()
            for row in alike:
                prompts.add(prompt := (*row.prompt, *row.tokens))
                held = len(prompts) if decoder is SharedPrefix else len(batch) + 1
                if batch and held * batch[0].length + (len(batch) + 1) * new > self._cache_tokens:
                    yield decoder, batch
                    batch = []
                    prompts = {prompt}
                batch.append(row)
            yield decoder, batch

    def _room(self, row: _Row) -> int:
        """How many tokens the row can get before it ends, or its cache must be made anew."""
        if self._decoder is Uncached:
            return 1
        return min(row.limit - len(row.tokens), same_rope_until(self._model, row.length) - row.length + 1)

    def _decode(self, kind: type[Decoder], rows: list[_Row], choice: TokenChoice, stops: Collection[int]) -> None:
        """Extends each row until it stops, or has no more room."""
        device = self._runner.device
        rooms = [self._room(row) for row in rows]
        numbers: dict[tuple[int, ...], int] = {}
        owners = [numbers.setdefault((*row.prompt, *row.tokens), len(numbers)) for row in rows]
        decoder = kind(self._model, self._padding, device)
        logits = decoder.start([list(prompt) for prompt in numbers], owners, max(rooms) - 1)
        unread: list[torch.Tensor] = []
        for drawn in itertools.count(1):
            unread.append(choice(logits, [row.stream for row in rows]))
            tokens = unread[-1].clamp(min=0)
            if device.type == "cpu" or len(unread) == TOKENS_PER_SYNC or drawn == min(rooms):
                for row, new in zip(rows, torch.stack(unread, 1).tolist(), strict=True):
                    row.extend(new, stops)
                unread = []
                kept = filling_gaps([at for at, row in enumerate(rows) if not row.has_stopped and drawn < rooms[at]])
                if not kept:
                    return
                if len(kept) < len(rows):
                    decoder.keep(kept)
                    rows = [rows[at] for at in kept]
                    rooms = [rooms[at] for at in kept]
                    tokens = tokens[upload(torch.tensor(kept), device)]
            logits = decoder.step(tokens)


def _shares(groups: Sequence[Group], ranks: int) -> list[list[tuple[int, int]]]:
    """Each rank's pairs of a group's number and a generation. A group is split only where a share ends.

    Each share gets long and short prompts.
    """
    by_length = sorted(range(len(groups)), key=lambda number: len(groups[number].prompt))
    order = [number for rank in range(ranks) for number in by_length[rank::ranks]]
    pairs = [(number, generation) for number in order for generation in range(groups[number].generations)]
    return [pairs[len(pairs) * rank // ranks : len(pairs) * (rank + 1) // ranks] for rank in range(ranks)]
