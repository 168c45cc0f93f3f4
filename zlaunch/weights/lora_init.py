"""With `lora.init`, the adapter decides the LoRA's shape. A spec may repeat that, and must not contradict it."""

from collections.abc import Collection, Iterable

from zlaunch.errors import UsageError, some_of
from zlaunch.spec.schema import EVERY_LINEAR_LAYER, LoraSpec
from zlaunch.weights.lora import ends_in


def following(
    lora: LoraSpec,
    rank: int,
    alpha: float,
    adapted: Collection[str],
    left_out: Collection[str],
    whole: Iterable[str] = (),
) -> LoraSpec:
    """`adapted` names the layers that have a LoRA, and `left_out` those that all-linear would add to them."""
    endings = sorted({".".join(name.split(".")[-2 if name[-1].isdigit() else -1 :]) for name in adapted})
    if lora.targets == [EVERY_LINEAR_LAYER]:
        same_layers = not left_out
    else:
        matches = [(name, target) for name in adapted for target in lora.targets if ends_in(name, target)]
        same_layers = {name for name, _ in matches} == set(adapted) and {t for _, t in matches} == set(lora.targets)
    whole = sorted(whole)
    for key, agrees, its_own in (
        ("rank", "rank" not in lora.model_fields_set or lora.rank == rank, rank),
        ("alpha", lora.alpha in (None, alpha), alpha),
        ("targets", not lora.targets or same_layers, some_of(endings, 12)),
        (
            "also_train",
            all(any(ends_in(name, own) for name in whole) for own in lora.also_train),
            some_of(whole) or "none",
        ),
    ):
        if not agrees:
            raise UsageError(f"the adapter of lora.init decides this, and has {its_own}. Remove it.", f"lora.{key}")
    return lora.but(rank=rank, alpha=alpha, targets=endings, also_train=whole)
