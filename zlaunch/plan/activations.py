"""A rank's activations under the settings for long rows, from those that the task has traced for a single rank."""

import math
from dataclasses import replace
from functools import cache

from zlaunch.plan.workload import Workload
from zlaunch.spec import Spec
from zlaunch.tasks.base import Activations
from zlaunch.tasks.sequence_parallel import SequenceGroup


def activations_of_a_rank(spec: Spec, workload: Workload, tokens: int) -> Activations:
    """The busiest rank's bytes for each token of a micro-batch of `tokens`, which all of its group shares."""
    each = workload.activations
    size = spec.zero.ranks_per_row
    if spec.train.tiled_mlp is True:
        each = _tiled(spec, each, tokens / size, int(workload.lengths[-1]) / size)
    if spec.zero.offload_activations is True and spec.launch.device == "cuda" and each.checkpointed:
        each = replace(each, checkpointed=each.checkpointed - each.offloaded)
    else:
        each = replace(each, pinned=0)
    if size > 1:
        each = _divided(each, workload, size)
    floor = workload.activations.floor
    checkpointed = each.checkpointed and max(each.checkpointed, floor)
    return replace(each, kept=max(each.kept, floor), checkpointed=checkpointed, evaluation=max(each.evaluation, floor))


def pass_bytes(spec: Spec, each: Activations, tokens: float) -> float:
    if spec.train.gradient_checkpointing and each.checkpointed is not None:
        return tokens * each.checkpointed + each.fixed_checkpointed
    return tokens * each.kept + each.fixed


def _tiled(spec: Spec, each: Activations, most: float, least: float) -> Activations:
    """For a rank that runs from `least` to `most` tokens at once."""
    tiled = each.with_tiles(most)
    if spec.train.gradient_checkpointing or not least <= each.tile < most:
        return tiled
    # A micro-batch that just fits in one tile is not tiled, and so may keep more than a larger one.
    beyond = pass_bytes(spec, each, each.tile) - pass_bytes(spec, tiled, most)
    return replace(tiled, fixed=tiled.fixed + max(0, math.ceil(beyond)))


def _divided(each: Activations, workload: Workload, size: int) -> Activations:
    whole = workload.activations
    share = whole.undivided + (1 - whole.undivided) / size
    kept, in_flight = (whole.queries * copies for copies in _exchanged(*workload.attention_heads, size))
    return replace(
        each,
        kept=math.ceil(share * each.kept + whole.attention_layers * kept + in_flight),
        checkpointed=each.checkpointed and math.ceil(share * each.checkpointed + kept + in_flight),
        recomputed=int(share * each.recomputed),
        evaluation=math.ceil(share * each.evaluation + kept + in_flight),
        pinned=math.ceil(share * each.pinned),
    )


@cache
def _exchanged(heads: int, key_heads: int, size: int) -> tuple[float, float]:
    """What a layer's exchanges add to a rank's even share: for the backward pass, and while they run.

    Both are in copies of all the layer's queries.
    """
    queries = math.ceil(heads / size)
    keys = [SequenceGroup(rank, size).key_heads(heads, key_heads) for rank in range(size)]
    arrived = (queries + 2 * max(len(set(own)) for own in keys)) / heads
    # Attention keeps its inputs and its output by heads, and the next layer keeps the output by tokens.
    by_heads = 2 * (queries + max(map(len, keys))) / heads
    even_share = 2 * (heads + key_heads) / heads / size
    return by_heads - even_share + 1 / size, arrived
