"""The divergence of a student's next-token distribution from a teacher's, fused with both heads and run in chunks.

It is taken over the ids that both heads have. Any further rows of a head only pad it to a round size.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn

from zlaunch.tasks.base import FP32
from zlaunch.tasks.language.loss import LOGITS_AT_ONCE, Head

MEASURES = ("kl", "cross_entropy", "agreement")
SHRINK = 4  # A chunk has this many times fewer logits than one of the cross-entropy, and so takes about as much memory.
FP16_SUM = 1024  # what the sizes of a token's derivatives add up to while they are in fp16
ALL = slice(None)


@dataclass(frozen=True)
class Divergence:
    """`beta` is 0 for the forward KL, 1 for the reverse KL, and between them the generalized JSD's."""

    beta: float = 0
    temperature: float = 1
    kl_weight: float = 1
    ce_weight: float = 0

    def __call__(self, teacher: Head, student: Head, targets: torch.Tensor) -> torch.Tensor:
        """A row for each token: its loss, and then its `MEASURES`."""
        factors = (student.hidden, student.weight, student.bias, student.added)
        losses, measures = _ChunkedDivergence.apply(*factors, student, teacher, targets, self, torch.is_grad_enabled())
        return torch.cat([losses[:, None], measures], 1)

    @property
    def bytes_per_logit(self) -> int:
        """The most that is alive for each logit of a chunk."""
        return FP32 * {0.0: 4, 1.0: 5}.get(self.beta, 6)


def logits_at_once(device: str) -> int:
    return LOGITS_AT_ONCE[device] // SHRINK


class _Comparison:
    """Both models' log-probabilities, for all of the vocabulary or a part of it. It overwrites them."""

    def __init__(self, student: torch.Tensor, teacher: torch.Tensor, beta: float) -> None:
        self._beta = beta
        self._gap = teacher - student
        self._student = student.exp_()
        self._teacher = teacher.exp_()
        # The student's log-probability minus that of the mixture, which holds the share `beta` of the teacher.
        if 0 < beta < 1:
            self._excess = nn.functional.softplus(self._gap + math.log(beta / (1 - beta)))
            self._excess.add_(math.log1p(-beta)).neg_()
        elif beta == 1:
            self._excess = self._gap.neg_()

    def sums(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Each token's divergence, and the student's KL from the mixture. They need all of the vocabulary."""
        beta = self._beta
        if beta == 0:
            divergence = self._gap.mul_(self._teacher).sum(1)
            return divergence, torch.zeros_like(divergence)
        own = (self._student * self._excess).sum(1)
        if beta == 1:
            return own, own
        return beta * self._gap.add_(self._excess).mul_(self._teacher).sum(1) + (1 - beta) * own, own

    def slopes(self, own: torch.Tensor, scale: float) -> torch.Tensor:
        """The derivatives by the student's softened logits, times `scale`. `own` is the second of `sums`."""
        if self._beta == 0:
            slopes = self._student.sub_(self._teacher)
        else:
            slopes = self._student.mul_(self._excess.sub_(own[:, None]))
            scale *= 1 if self._beta == 1 else 1 - self._beta
        return slopes if scale == 1 else slopes.mul_(scale)


class _Totals(NamedTuple):
    """For each token, the sums over the vocabulary that the gradient of a part of it needs."""

    plain: torch.Tensor  # the logsumexp of the student's logits
    student: torch.Tensor  # that of its softened ones
    teacher: torch.Tensor
    own: torch.Tensor


class _ChunkedDivergence(torch.autograd.Function):
    """It goes as `_ChunkedCrossEntropy` does: by tokens, and for a head that trains, again by the vocabulary."""

    @staticmethod
    def forward(
        context: Any,
        hidden: torch.Tensor,
        weight: torch.Tensor | None,
        bias: torch.Tensor | None,
        added: torch.Tensor | None,
        student: Head,
        teacher: Head,
        targets: torch.Tensor,
        divergence: Divergence,
        with_gradients: bool,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        context.trains = any(context.needs_input_grad[1:3])
        at_hand = with_gradients and not context.trains
        shared = min(student.width, teacher.width)
        measures = hidden.new_empty(len(hidden), len(MEASURES), dtype=torch.float32)
        totals = hidden.new_empty(len(_Totals._fields), len(hidden), dtype=torch.float32)
        slopes = torch.empty_like(hidden) if at_hand else None
        added_grad = torch.empty_like(added) if at_hand and added is not None else None
        units = hidden.new_ones(len(hidden), 1, dtype=torch.float32)  # of each token's `slopes` and `added_grad`

        def work_on(part: slice) -> None:  # A chunk's tensors are freed before the next one's are made.
            taught = teacher.logits(part, slice(0, shared))
            best = taught.argmax(1, keepdim=True)
            taught, of_teacher = _log_softmax(taught, divergence.temperature, best)
            logits = student.logits(part, ALL)
            agrees = logits.argmax(1) == best[:, 0]
            guessed, of_student = _log_softmax(logits[:, :shared], divergence.temperature, best)
            is_plain = divergence.temperature == 1 and shared == student.width
            plain = of_student if is_plain else _log_softmax(logits, 1, best)[1]
            comparison = _Comparison(guessed, taught, divergence.beta)
            kl, own = comparison.sums()
            cross_entropy = plain - logits.gather(1, targets[part, None])[:, 0]
            measures[part] = torch.stack([kl, cross_entropy, agrees.float()], 1)
            totals[:, part] = torch.stack([plain, of_student, of_teacher, own])
            if slopes is None:
                return
            of_kl = comparison.slopes(own, divergence.kl_weight / divergence.temperature)
            del comparison, taught
            errors = _errors(of_kl, logits, plain, targets[part], student, divergence)
            if hidden.dtype == torch.float16:  # The loss scale comes only later, and without it they would underflow.
                units[part] = torch.linalg.vector_norm(errors, 1, 1, keepdim=True).clamp_(min=1e-20) / FP16_SUM
                errors.div_(units[part])
            errors = errors.to(hidden.dtype)
            slopes[part] = errors if weight is None else errors @ weight
            if added_grad is not None and student.ids is not None:
                added_grad[part] = errors.index_select(1, student.ids)

        for part in _parts(len(hidden), student.width, hidden.device):
            work_on(part)
        if at_hand:
            context.save_for_backward(units, slopes, added_grad)
        else:
            context.settings = student.transform, teacher.transform, divergence
            context.save_for_backward(
                hidden, weight, bias, teacher.hidden, teacher.weight, teacher.bias, targets, totals
            )
        context.mark_non_differentiable(measures)
        return divergence.kl_weight * measures[:, 0] + divergence.ce_weight * measures[:, 1], measures

    @staticmethod
    def backward(context: Any, upstream: torch.Tensor, _: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        upstream = upstream[:, None]
        if not context.trains:
            units, *slopes = context.saved_tensors
            hidden_grad, added_grad = (
                None if saved is None else (saved * (units * upstream)).to(saved.dtype) for saved in slopes
            )
            return hidden_grad, None, None, added_grad, *[None] * 5
        hidden, weight, bias, taught_hidden, taught_weight, taught_bias, targets, sums = context.saved_tensors
        transform, taught_transform, divergence = context.settings
        student = Head(hidden, weight, bias, transform)
        teacher = Head(taught_hidden, taught_weight, taught_bias, taught_transform)
        totals = _Totals(*sums)
        shared = min(student.width, teacher.width)
        hidden_grad = torch.zeros_like(hidden, dtype=torch.float32)
        weight_grad = torch.empty_like(weight)
        bias_grad = None if bias is None else torch.empty_like(bias)

        def work_on(part: slice) -> None:
            logits = student.logits(ALL, part)
            taught = teacher.logits(ALL, slice(part.start, min(part.stop, shared)))
            taught.div_(divergence.temperature).sub_(totals.teacher[:, None])
            guessed = (logits[:, : taught.shape[1]] / divergence.temperature).sub_(totals.student[:, None])
            scale = divergence.kl_weight / divergence.temperature
            of_kl = _Comparison(guessed, taught, divergence.beta).slopes(totals.own, scale)
            del taught
            errors = _errors(of_kl, logits, totals.plain, targets - part.start, student, divergence)
            errors = errors.mul_(upstream).to(hidden.dtype)
            hidden_grad.add_(errors @ weight[part])
            torch.mm(errors.T, hidden, out=weight_grad[part])
            if bias_grad is not None:
                bias_grad[part] = errors.sum(0)

        for part in _parts(student.width, len(hidden), hidden.device):
            work_on(part)
        return hidden_grad.to(hidden.dtype), weight_grad, bias_grad, *[None] * 6


def _log_softmax(logits: torch.Tensor, temperature: float, at: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Also returns the logsumexp, read off at the index `at`. `torch.logsumexp` would take four more passes."""
    softened = logits if temperature == 1 else logits / temperature
    normalized = softened.log_softmax(1)
    return normalized, (softened.gather(1, at) - normalized.gather(1, at))[:, 0]


def _errors(
    of_kl: torch.Tensor,
    logits: torch.Tensor,
    logsumexp: torch.Tensor,
    targets: torch.Tensor,
    head: Head,
    divergence: Divergence,
) -> torch.Tensor:
    """The loss's derivatives by the head's raw output, for the part of it that `logits` are. It overwrites those.

    `of_kl` covers the ids that the teacher has too, which come first. `targets` count from the part's first id.
    """
    slope = head.transform.slope(logits)
    if divergence.ce_weight:
        within = targets[:, None].clamp(0, logits.shape[1] - 1)
        errors = logits.sub_(logsumexp[:, None]).exp_().scatter_add_(1, within, -(within == targets[:, None]).float())
        errors.mul_(divergence.ce_weight)[:, : of_kl.shape[1]] += of_kl
    elif padding := logits.shape[1] - of_kl.shape[1]:
        errors = nn.functional.pad(of_kl, (0, padding))
    else:
        errors = of_kl
    return errors.mul_(slope) if torch.is_tensor(slope) or slope != 1 else errors


def _parts(count: int, width: int, device: torch.device) -> Iterator[slice]:
    size = max(1, logits_at_once(device.type) // max(1, width))
    return (slice(start, start + size) for start in range(0, count, size))
