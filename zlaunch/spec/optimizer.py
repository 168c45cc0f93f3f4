"""The settings that `train.optimizer` can't take, and what it needs in order to train."""

from collections.abc import Iterator

from zlaunch.errors import UsageError
from zlaunch.spec.document import Key
from zlaunch.spec.schema import Spec

LOWEST_MULTIPLE = 0.01  # of an estimated rate. Below it the weights barely move, and the estimate never grows.


def optimizer_problems(spec: Spec) -> Iterator[tuple[Key, str]]:
    train = spec.train
    row = train.optimizer_row
    named = f"`train.optimizer: {train.optimizer}`"
    for key in ("betas", "epsilon"):
        if getattr(train, key) and not getattr(row, key):
            yield ("train", key), f"{named} has no {key}. Remove `train.{key}`."
    if not row.finds_its_rate:
        return
    if isinstance(train.learning_rate, dict):
        yield ("train", "learning_rate"), f"{named} finds one rate for all models. Remove `train.learning_rate`."
    elif train.learning_rate and train.learning_rate < LOWEST_MULTIPLE:
        yield (
            ("train", "learning_rate"),
            f"{named} finds its own rate, which `train.learning_rate` multiplies, so {train.learning_rate:g} would "
            "learn next to nothing. Remove it, for the default of 1.",
        )
    if spec.lora and spec.lora.plus_ratio:
        yield ("lora", "plus_ratio"), f"{named} finds one rate for all weights. Remove `lora.plus_ratio`."


def check_package(spec: Spec) -> None:
    """Only training needs the optimizer's package. A run may be planned or evaluated on a machine without it."""
    from zlaunch.compat.versions import has_extra, install_command  # It would slow every spec down by 20 ms.

    package = spec.train.optimizer_row.package
    if package and not has_extra(package):
        raise UsageError(
            f"{spec.train.optimizer} needs {package}, which is missing or of another version. "
            f"Run {install_command(package)}",
            "train.optimizer",
        )


def check_muon_has_work(hidden_matrices: int) -> None:
    if not hidden_matrices:
        raise UsageError("Muon is for hidden matrices, and none trains. Write adamw.", "train.optimizer")
