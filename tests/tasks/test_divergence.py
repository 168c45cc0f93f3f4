"""The chunked divergence, against autograd on whole logits and TRL's formula."""

import pytest
import torch
from trl.experimental.gkd import GKDTrainer

from zlaunch.tasks.language import divergence, loss
from zlaunch.tasks.language.divergence import Divergence
from zlaunch.tasks.language.loss import Head, LogitTransform

TOKENS = 13
IDS = torch.tensor([2, 5, 30])


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setitem(loss.LOGITS_AT_ONCE, "cpu", 100 * divergence.SHRINK)


def whole_logits(head):
    logits = head.hidden.double()
    if head.weight is not None:
        logits = logits @ head.weight.double().T + head.bias
    if head.added is not None:
        logits = logits.index_add(1, head.ids, head.added.double())
    scale, cap = head.transform.scale, head.transform.cap
    return cap * torch.tanh(logits * scale / cap) if cap else logits * scale


def head_of(kind, vocabulary, width, transform, dtype):
    hidden, weight, bias = torch.randn(TOKENS, width), torch.randn(vocabulary, width), torch.randn(vocabulary)
    hidden, weight, bias = (one.to(dtype) for one in (hidden, weight, bias))
    if kind == "logits":
        return Head((hidden @ weight.T).requires_grad_())
    added = torch.randn(TOKENS, len(IDS), dtype=dtype, requires_grad=True) if kind == "rows" else None
    trains = kind == "trains"
    return Head(
        hidden.requires_grad_(), weight.requires_grad_(trains), bias.requires_grad_(trains), transform, added, IDS
    )


def compare(settings, kind, vocabularies, transforms, teacher_kind="frozen", dtype=torch.float32, tolerance=2e-5):
    torch.manual_seed(0)
    student = head_of(kind, vocabularies[0], 6, transforms[0], dtype)
    teacher = head_of(teacher_kind, vocabularies[1], 9, transforms[1], dtype)
    targets = torch.randint(min(vocabularies), (TOKENS,))
    upstream = torch.rand(TOKENS)
    factors = [one for one in (student.hidden, student.weight, student.bias, student.added) if one is not None]
    factors = [one for one in factors if one.requires_grad]

    scores = settings(teacher, student, targets)

    guessed, taught = whole_logits(student), whole_logits(teacher).detach()[:, : min(vocabularies)]
    kl = GKDTrainer.generalized_jsd_loss(
        guessed[:, : min(vocabularies)], taught, beta=settings.beta, temperature=settings.temperature, reduction="none"
    ).sum(1)
    cross_entropy = torch.nn.functional.cross_entropy(guessed, targets, reduction="none")
    losses = settings.kl_weight * kl + settings.ce_weight * cross_entropy
    wanted = torch.stack([losses, kl, cross_entropy, guessed.argmax(1) == taught.argmax(1)], 1)
    compared = 4 if dtype == torch.float32 else 3  # Rounding can tie the likeliest tokens.
    torch.testing.assert_close(scores[:, :compared], wanted[:, :compared].float(), atol=tolerance, rtol=tolerance)
    ours, theirs = (torch.autograd.grad((one * upstream).sum(), factors) for one in (scores[:, 0], losses))
    torch.testing.assert_close(ours, theirs, atol=tolerance, rtol=tolerance)
    with torch.no_grad():
        assert torch.equal(settings(teacher, student, targets), scores)


PLAIN = LogitTransform(), LogitTransform()
BENT = LogitTransform(0.7, 4), LogitTransform(1.3)


@pytest.mark.parametrize("kind", ["frozen", "trains", "rows", "logits"])
@pytest.mark.parametrize("beta", [0, 0.3, 1])
@pytest.mark.parametrize(
    ("more", "vocabularies", "transforms"),
    [
        ((), (37, 37), PLAIN),
        ((2, 0.9, 0.1), (53, 37), BENT),
        ((0.5, 3), (53, 37), PLAIN),
        ((1, 1, 2), (37, 41), BENT[::-1]),
    ],
)
def test_values_and_gradients_are_those_of_whole_logits(kind, beta, more, vocabularies, transforms):
    compare(Divergence(beta, *more), kind, vocabularies, transforms)


@pytest.mark.parametrize("kind", ["frozen", "trains"])
def test_the_teacher_may_give_whole_logits(kind):
    compare(Divergence(0.5, 2), kind, (37, 41), PLAIN, teacher_kind="logits")


@pytest.mark.parametrize("kind", ["frozen", "trains", "rows"])
def test_it_works_in_bf16(kind):
    compare(Divergence(0.5, 1, 1, 0.1), kind, (37, 41), PLAIN, dtype=torch.bfloat16, tolerance=0.03)


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("beta", [0, 0.5, 1])
def test_in_fp16_a_large_vocabularys_gradient_does_not_underflow(monkeypatch, beta, trains):
    monkeypatch.setitem(loss.LOGITS_AT_ONCE, "cpu", 1 << 20)
    torch.manual_seed(0)
    hidden, weight = torch.randn(3, 8).half(), torch.randn(150_000, 8).half()
    teacher = Head(hidden + 0.2 * torch.randn_like(hidden), weight, torch.zeros(len(weight)).half())
    student = Head(hidden.requires_grad_(), weight.clone().requires_grad_(trains), teacher.bias)
    loss_scale = 2.0**16

    ours = Divergence(beta, 10)(teacher, student, torch.arange(3))[:, 0]
    theirs = GKDTrainer.generalized_jsd_loss(whole_logits(student), whole_logits(teacher), None, beta, 10, "sum")
    ours, theirs = (torch.autograd.grad(one.sum() * loss_scale, hidden)[0].float() for one in (ours, theirs))
    assert (ours - theirs).norm() < 2e-3 * theirs.norm()


@pytest.mark.parametrize("masked", [-torch.inf, torch.finfo(torch.float32).min])
@pytest.mark.parametrize("beta", [0, 0.3, 1])
def test_tokens_that_both_models_mask_are_left_out(beta, masked):
    torch.manual_seed(0)
    guessed, taught = torch.randn(TOKENS, 30, requires_grad=True), torch.randn(TOKENS, 30)
    teacher, student = (Head(torch.nn.functional.pad(one, (0, 7), value=masked)) for one in (taught, guessed))

    ours = Divergence(beta, 0.5)(teacher, student, torch.arange(TOKENS))[:, 0].sum()
    theirs = GKDTrainer.generalized_jsd_loss(guessed, taught, None, beta, 0.5, "sum")
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(one, guessed) for one in (ours, theirs)))
