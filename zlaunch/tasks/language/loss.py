"""The cross-entropy of each token, or another score of its logits, for any causal language model.

No work is spent on padding or on logits that have no label. The head and the cross-entropy are fused and run in
chunks, so that tokens x vocabulary never exists whole.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from peft.utils import ModulesToSaveWrapper, TrainableTokensWrapper
from torch import nn
from transformers import PreTrainedModel

from zlaunch.adapters.token_rows import TokenRows
from zlaunch.tasks.base import CPU
from zlaunch.tasks.language.kernels import AttentionKernels
from zlaunch.tasks.language.model import logits_of, padded, text_inputs
from zlaunch.tasks.language.packing import packed_inputs
from zlaunch.tasks.language.padded_rows import padded_attention
from zlaunch.tasks.language.rope import padded_rope
from zlaunch.tasks.language.split_rows import token_bounds
from zlaunch.tasks.sequence_parallel import ALONE, SequenceGroup
from zlaunch.tensors.upload import upload

ExtraInputs = Callable[[torch.Tensor], dict[str, Any]]  # those of the images, for a micro-batch's padded tokens

LOGITS_AT_ONCE = {"cpu": 1 << 23, "cuda": 1 << 27}
_MASKED = -1e4  # It stands for a logit of -inf, whose product with its probability would be NaN.
_TINY = 2.0**-20
_HUGE = 2.0**60


@dataclass(frozen=True)
class LogitTransform:
    """What a model does to the output of its head: it may scale it, and cap it softly."""

    scale: float = 1.0
    cap: float | None = None

    def __call__(self, logits: torch.Tensor) -> torch.Tensor:
        """Transforms `logits` in place."""
        if self.cap:
            return logits.mul_(self.scale / self.cap).tanh_().mul_(self.cap)
        return logits if self.scale == 1 else logits.mul_(self.scale)

    def at_temperature(self, temperature: float) -> "LogitTransform":
        """This, and then a division by the temperature, which also lowers the cap."""
        return LogitTransform(self.scale / temperature, self.cap and self.cap / temperature)

    def slope(self, logits: torch.Tensor) -> torch.Tensor | float:
        """The derivative, from the transformed `logits`."""
        return (logits / self.cap).square_().neg_().add_(1).mul_(self.scale) if self.cap else self.scale


@dataclass(frozen=True)
class Head:
    """Some tokens' logits, as the factors that they are still to be computed from."""

    hidden: torch.Tensor  # With no `weight`, these are the logits themselves.
    weight: torch.Tensor | None = None
    bias: torch.Tensor | None = None
    transform: LogitTransform = LogitTransform()
    added: torch.Tensor | None = None  # what the token rows that train add to the logits of `ids`
    ids: torch.Tensor | None = None

    @property
    def width(self) -> int:
        return self.hidden.shape[1] if self.weight is None else len(self.weight)

    def logits(self, tokens: slice, vocabulary: slice) -> torch.Tensor:
        """A new fp32 tensor. A head with `added` must be asked for all of the vocabulary."""
        if self.weight is None:
            return self.hidden[tokens, vocabulary].to(torch.float32, copy=True).clamp_(min=_MASKED)
        bias = None if self.bias is None else self.bias[vocabulary]
        logits = _linear(self.hidden[tokens], self.weight[vocabulary], bias).float()
        if self.added is not None and self.ids is not None:
            logits.index_add_(1, self.ids, self.added[tokens].float())
        return self.transform(logits)


FusedScore = Callable[[Head, torch.Tensor], torch.Tensor]  # It gets the targets too, and gives a value or row for each.


def fused_cross_entropy(head: Head, targets: torch.Tensor) -> torch.Tensor:
    factors = (head.hidden, head.weight, head.bias, head.added, head.ids)
    return _ChunkedCrossEntropy.apply(*factors, targets, head.transform, torch.is_grad_enabled())


def cross_entropy(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return nn.functional.cross_entropy(logits.float(), targets, reduction="none")


def is_likeliest(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return logits.argmax(-1) == targets


@dataclass
class TokenLosses:
    """Computes each token's cross-entropy through the model's forward. It gets no labels, and so computes no loss."""

    model: PreTrainedModel
    padding: int
    packs: bool = False
    transform: LogitTransform | None = None  # Where it is known, the head works in chunks.
    kernels: AttentionKernels | None = None  # for a trace, those of the device that is planned for
    score: Callable[[torch.Tensor, torch.Tensor], torch.Tensor] = cross_entropy  # where `transform` is None
    group: SequenceGroup = ALONE  # the ranks that split the packed rows
    fused_score: FusedScore = fused_cross_entropy  # where it is known

    def observe_head(self, device: torch.device) -> None:
        """Finds `transform` out. It calls the model, so the weights must be loaded."""
        if linear_head(self.model):
            inputs = text_inputs([[self.padding] * 2], self.padding, device)
            self.transform = _observed_transform(self.model, inputs)

    def __call__(
        self, rows: list[list[int]], trained: list[list[bool]], device: torch.device, extra: ExtraInputs = lambda _: {}
    ) -> torch.Tensor:
        """The fp32 cross-entropy of each `trained` token, row after row."""
        marks = [[mark for row in trained for mark in row]] if self.packs else trained
        # This is done on the host, so that nothing waits for the device. A row's first token is never trained.
        places = padded(marks, False, CPU).flatten().nonzero()[:, 0]
        if self.group.size > 1:
            return self._split_losses(rows, places, device)
        places = upload(places, device)
        with self._inputs(rows, device) as inputs:
            tokens = inputs["input_ids"]
            return self._losses(inputs | extra(tokens), places - 1, tokens.flatten()[places])

    def last_logits(self, rows: list[list[int]], device: torch.device) -> torch.Tensor:
        """The logits of the token that follows each row. The rows are padded."""
        longest = max(map(len, rows))
        last = upload(torch.tensor([number * longest + len(row) - 1 for number, row in enumerate(rows)]), device)
        unscored = replace(self, transform=None, score=lambda logits, _targets: logits)
        with self._padded_inputs(rows, device) as inputs:
            return unscored._losses(inputs, last, last)

    def _split_losses(self, rows: list[list[int]], places: torch.Tensor, device: torch.device) -> torch.Tensor:
        """Each rank scores what its own tokens predict, which may be the next rank's first. All get every loss."""
        group = self.group
        bounds = token_bounds([len(row) for row in rows], group)
        counts = torch.searchsorted(places - 1, torch.tensor(bounds)).diff().tolist()
        own = places.split(counts)[group.rank]
        predicting = own - 1 - bounds[group.rank]
        targets = torch.tensor(list(itertools.chain(*rows)))[own]
        if not len(own):  # It must still call the head, and not every kernel takes an empty input.
            predicting = targets = torch.zeros(1, dtype=torch.long)
        with self._inputs(rows, device) as inputs:
            losses = self._losses(inputs, *(upload(each, device) for each in (predicting, targets)))
        return group.gather(losses[: len(own)], 0, counts)

    def _inputs(self, rows: list[list[int]], device: torch.device) -> AbstractContextManager[dict[str, Any]]:
        if self.packs:
            return packed_inputs(self.model, rows, device, self.kernels, self.group)
        return self._padded_inputs(rows, device)

    @contextmanager
    def _padded_inputs(self, rows: list[list[int]], device: torch.device) -> Iterator[dict[str, Any]]:
        lengths = [len(row) for row in rows]
        with padded_attention(self.model, lengths, self.kernels), padded_rope(self.model, lengths):
            yield text_inputs(rows, self.padding, device)

    def _losses(self, inputs: dict[str, Any], predicting: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        narrowed = False

        def narrow(_head: nn.Module, hidden: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
            nonlocal narrowed
            narrowed = len(hidden) == 1 and hidden[0].shape[:-1] == inputs["input_ids"].shape
            return (hidden[0].flatten(0, 1).index_select(0, predicting)[None],) if narrowed else hidden

        with (self.model.get_output_embeddings() or nn.Identity()).register_forward_pre_hook(narrow, prepend=True):
            if self.transform:
                with _fused_head(self.model, self.transform, self.fused_score, targets) as losses:
                    logits_of(self.model, inputs)
                return losses[0]
            logits = logits_of(self.model, inputs).flatten(0, 1)
        predictions = logits if narrowed else logits[predicting]
        return self.score(predictions, targets)


def linear_head(model: PreTrainedModel) -> list[nn.Linear]:
    """The head, with peft's copy of it if it trains whole. The list is empty unless it is linear, and comes last."""
    head = model.get_output_embeddings()
    layers = [head.original_module, *head.modules_to_save.values()] if type(head) is ModulesToSaveWrapper else [head]
    if type(head) is TrainableTokensWrapper:
        layers = [head.original_module]
    # Any other weight might be applied after the head, where it would get no gradient.
    beside = [child for child in model.children() if child is not model.base_model and list(child.parameters())]
    is_last = beside == [head] and not list(model.parameters(recurse=False))
    return layers if is_last and all(type(layer) is nn.Linear for layer in layers) else []


def _observed_transform(model: PreTrainedModel, inputs: dict[str, Any]) -> LogitTransform | None:
    """Hands the model known values as its head's output, and returns what it does to them, if that is recognized."""
    given: list[torch.Tensor] = []

    def substitute(_head: nn.Module, _hidden: Any, raw: torch.Tensor) -> torch.Tensor:
        values = torch.linspace(-40, 40, raw.numel(), device=raw.device)
        values[0] = _TINY  # This one shows the scale.
        values[1] = _HUGE  # This one shows the cap.
        given.append(values.view(raw.shape))
        return given[-1].clone()

    with model.get_output_embeddings().register_forward_hook(substitute):
        logits = logits_of(model, inputs).float()
    if len(given) != 1 or logits.shape != given[0].shape or logits.shape[:-1] != inputs["input_ids"].shape:
        return None
    tiny, huge = logits.flatten()[:2].tolist()
    transform = LogitTransform(tiny / _TINY, huge if 0 < huge < math.sqrt(_HUGE) else None)
    return transform if torch.allclose(transform(given[0]), logits, rtol=1e-5, atol=1e-5) else None


@contextmanager
def _fused_head(
    model: PreTrainedModel, transform: LogitTransform, score: FusedScore, targets: torch.Tensor
) -> Iterator[list[torch.Tensor]]:
    """Inside, the head puts the `score` of each of `targets` into the list, and the model gets a blank.

    The head is still called once, however many chunks it takes, so every rank gathers its weights equally often.
    """
    layers = linear_head(model)
    losses: list[torch.Tensor] = []

    def forward(
        layer: nn.Linear, hidden: torch.Tensor, added: torch.Tensor | None = None, ids: torch.Tensor | None = None
    ) -> torch.Tensor:
        return score(Head(hidden[0], layer.weight, layer.bias, transform, added, ids), targets)

    def with_rows(layer: TokenRows, hidden: torch.Tensor) -> torch.Tensor:
        added = None if layer.disable_adapters else layer.added_logits(hidden[0])
        return layer.base_layer(hidden, added, layer.ids)

    def take(_head: nn.Module, _hidden: Any, output: torch.Tensor) -> torch.Tensor:
        losses.append(output)
        return output.new_zeros(1, 1, layers[0].out_features)

    forwards: dict[nn.Module, Any] = dict.fromkeys(layers, forward)
    forwards |= {rows: with_rows for rows in model.get_output_embeddings().modules() if isinstance(rows, TokenRows)}
    for layer, function in forwards.items():
        vars(layer)["forward"] = partial(function, layer)
    try:
        with model.get_output_embeddings().register_forward_hook(take):
            yield losses
    finally:
        for layer in forwards:
            del layer.forward


class _ChunkedCrossEntropy(torch.autograd.Function):
    """A linear head and its cross-entropy, for a chunk of the logits at a time.

    Under a frozen head, each token's gradient is found in the forward pass, while its logits are at hand. Such a head
    may have a few rows that train, which give the `added` part of the logits of `ids`.

    A head that trains gets its logits again in the backward pass, this time for a part of the vocabulary at once.
    So each part of its gradient is one product, and is rounded once.
    """

    @staticmethod
    def forward(
        context: Any,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        added: torch.Tensor | None,
        ids: torch.Tensor,
        targets: torch.Tensor,
        transform: LogitTransform,
        with_gradients: bool,
    ) -> torch.Tensor:
        context.transform = transform
        context.trains = any(context.needs_input_grad[1:3])
        at_hand = with_gradients and not context.trains
        chosen, logsumexp = hidden.new_empty(2, len(hidden), 1, dtype=torch.float32)
        slopes = torch.empty_like(hidden) if at_hand else None
        added_grad = torch.empty_like(added) if at_hand and added is not None else None
        for part, raw, logits in _chunks(len(hidden), len(weight), hidden):
            logits.copy_(_linear(hidden[part], weight, bias, raw))
            transform(logits if added is None else logits.index_add_(1, ids, added[part].float()))
            chosen[part] = logits.gather(1, targets[part, None])
            slope = transform.slope(logits) if at_hand else 1
            highest = logits.amax(1, keepdim=True)
            odds = logits.sub_(highest).exp_()
            total = odds.sum(1, keepdim=True)
            logsumexp[part] = total.log() + highest
            if slopes is not None:
                errors = odds.div_(total).scatter_add_(1, targets[part, None], -torch.ones_like(total))
                slopes[part] = raw.copy_(errors if transform == LogitTransform() else errors.mul_(slope)) @ weight
            if added_grad is not None:
                added_grad[part] = raw.index_select(1, ids)
            del slope  # It is freed before the next chunk's is made.
        context.save_for_backward(*(slopes, added_grad) if at_hand else (hidden, weight, bias, targets, logsumexp))
        return (logsumexp - chosen)[:, 0]

    @staticmethod
    def backward(context: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        upstream = upstream[:, None]
        transform = context.transform
        if not context.trains:
            hidden_grad, added_grad = (
                None if saved is None else (saved * upstream).to(saved.dtype) for saved in context.saved_tensors
            )
            return hidden_grad, None, None, added_grad, None, None, None, None
        hidden, weight, bias, targets, logsumexp = context.saved_tensors
        hidden_grad = torch.zeros_like(hidden, dtype=torch.float32)
        weight_grad = torch.empty_like(weight)
        bias_grad = None if bias is None else torch.empty_like(bias)
        for part, raw, logits in _chunks(len(weight), len(hidden), hidden):
            raw, logits = raw.view(len(hidden), len(raw)), logits.view(len(hidden), len(logits))
            transform(logits.copy_(_linear(hidden, weight[part], None if bias is None else bias[part], raw)))
            slope = transform.slope(logits)
            places = targets[:, None] - part.start
            within = places.clamp(0, logits.shape[1] - 1)
            errors = logits.sub_(logsumexp).exp_().scatter_add_(1, within, -(within == places).float())
            errors = raw.copy_(errors.mul_(slope.mul_(upstream) if torch.is_tensor(slope) else slope * upstream))
            hidden_grad += errors @ weight[part]
            torch.mm(errors.T, hidden, out=weight_grad[part])
            if bias_grad is not None:
                bias_grad[part] = errors.sum(0)
            del slope
        return hidden_grad.to(hidden.dtype), weight_grad, bias_grad, None, None, None, None, None


def _linear(
    hidden: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, out: torch.Tensor | None = None
) -> torch.Tensor:
    return torch.mm(hidden, weight.T, out=out) if bias is None else torch.addmm(bias, hidden, weight.T, out=out)


def _chunks(count: int, width: int, like: torch.Tensor) -> Iterator[tuple[slice, torch.Tensor, torch.Tensor]]:
    """Parts of `count` rows, each with room for its logits: in the model's type, and in fp32. All share that room."""
    size = max(1, min(count, LOGITS_AT_ONCE[like.device.type] // max(1, width)))
    raw = like.new_empty(size, width)
    logits = raw if raw.dtype == torch.float32 else torch.empty_like(raw, dtype=torch.float32)
    for start in range(0, count, size):
        yield slice(start, start + size), raw[: count - start], logits[: count - start]
