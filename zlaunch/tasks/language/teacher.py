"""The teacher of `task: distill`: whether it suits the student, and the memory of its pass."""

import json
from dataclasses import replace

import torch

from zlaunch.errors import UsageError
from zlaunch.spec import Spec
from zlaunch.tasks.base import Activations
from zlaunch.tasks.language.divergence import Divergence, logits_at_once
from zlaunch.tasks.language.frozen import FrozenFiles, FrozenModel
from zlaunch.tasks.language.kinds import CAUSAL, CLASSIFIER, kind_of_saved
from zlaunch.tasks.language.loss import linear_head
from zlaunch.tasks.language.memory import activations
from zlaunch.tasks.language.tokenizer import Tokenization, position_limit
from zlaunch.tensors.reader import PRECISIONS

MOST_TOKENS_ADVISED = 32
SAME_TOKENS = "Choose a teacher with the student's tokenizer, such as a larger model of its family."


def check_writes_text(teacher: FrozenFiles) -> None:
    """A classifier with tied embeddings would load as a language model, whose predictions mean nothing."""
    if (kind := kind_of_saved(teacher.tokenization.config)) is not CAUSAL:
        saved_as = (kind or CLASSIFIER).name
        raise UsageError(f"{teacher.source.model.path} is {saved_as}. Give {CAUSAL.name}.", "distill.teacher")


def check_tokens(spec: Spec, student: Tokenization, teacher: FrozenFiles) -> None:
    """Both models read the same ids, and their outputs are compared id by id. So each must mean the same to both."""
    name = teacher.source.model.path
    ours, theirs = (_by_id(one) for one in (student, teacher.tokenization))
    for number, token in sorted(ours.items()):
        has_no_row = teacher.tokenization.vocabulary <= number < student.vocabulary
        if theirs.get(number) == token and not has_no_row:
            continue
        instead = repr(theirs[number]) if number in theirs and not has_no_row else "no token"
        if token in spec.model.add_tokens:
            raise UsageError(
                f"{token!r} gets the id {number}, which is {instead} to {name}. A student can add only the teacher's "
                "own further tokens, in their order.",
                "model.add_tokens",
            )
        raise UsageError(
            f"the id {number} is {token!r} to the student, and {instead} to {name}. {SAME_TOKENS}", "distill.teacher"
        )
    if further := [
        number for number in sorted(theirs.keys() - ours.keys()) if number < teacher.tokenization.vocabulary
    ]:
        tokens = [*spec.model.add_tokens, *(theirs[number] for number in further)]
        can_be_added = (
            further == list(range(len(ours), len(ours) + len(further))) and len(tokens) <= MOST_TOKENS_ADVISED
        )
        advice = f"Give the student its tokens, with model.add_tokens: {json.dumps(tokens, ensure_ascii=False)}."
        raise UsageError(
            f"{name} may write {theirs[further[0]]!r} (id {further[0]}), and the student has no such token. "
            + (advice if can_be_added else SAME_TOKENS),
            "distill.teacher",
        )


def _by_id(tokenization: Tokenization) -> dict[int, str]:
    return {number: token for token, number in tokenization.tokenizer.get_vocab().items()}


def check_context(teacher: FrozenFiles, longest: int) -> None:
    if longest > (limit := position_limit(teacher.tokenization.config)):
        raise UsageError(
            f"{teacher.source.model.path} takes at most {limit:,} tokens, and a sequence may have {longest:,}. "
            f"Set data.max_length={limit}.",
            "distill.teacher",
        )


def with_teacher(
    student: Activations, teacher: FrozenModel, divergence: Divergence, spec: Spec, longest: int, vocabulary: int
) -> Activations:
    """The activations of both passes. The teacher's comes first, and leaves only its head and that head's input."""
    dtype = PRECISIONS[spec.train.precision]
    device = spec.launch.device
    with torch.no_grad():
        own = activations(
            teacher.module, teacher.component, spec.train.precision, longest, device, spec.train.packing is True
        )
    heads = linear_head(teacher.module)
    left = sum(head.in_features for head in heads) * dtype.itemsize
    fixed = sum(head.weight.nbytes for head in heads)
    # A head that can't work in chunks has its logits whole, and the chunks of the divergence come on top.
    whole = (0 if student.most_logits else student.logits) + (0 if heads else own.logits // 2)
    chunk = logits_at_once(device) * divergence.bytes_per_logit
    per_token = vocabulary * divergence.bytes_per_logit
    if whole:
        logits = replace(student, logits=whole, most_logits=None)
        fixed += min(chunk, longest * per_token)
    else:
        logits = replace(student, logits=per_token, most_logits=chunk)

    def after(each: Activations, first: Activations) -> Activations:
        checkpointed = each.checkpointed and max(each.checkpointed + left, first.kept)
        return replace(
            each,
            kept=max(each.kept + left, first.kept),
            checkpointed=checkpointed,
            offloaded=min(each.offloaded, checkpointed - first.kept) if checkpointed else 0,
            evaluation=each.evaluation and max(each.evaluation + left, first.kept),
            fixed=max(each.fixed + fixed, first.fixed),
            fixed_checkpointed=max(each.fixed_checkpointed + fixed, first.fixed),
            guessed=each.guessed or first.guessed,
        )

    tiled = student.tiled and after(student.tiled, own.with_tiles(student.tile + 1))
    return replace(after(logits, own), tiled=tiled)
