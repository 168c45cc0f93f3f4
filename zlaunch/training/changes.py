"""How a job differs from a stored run, in the ways that alter the result."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from zlaunch.spec import Spec
from zlaunch.spec.flat import flat
from zlaunch.weights.checkpoint import RunRecord

# These leave the trained weights alone, up to rounding. Any key that is not listed counts, a new one too.
FREE = (
    "output", "launch", "zero", "checkpoint", "eval", "export", "data.cache", "model.attention",
    "model.trust_remote_code", "train.micro_batch_size", "train.gradient_checkpointing", "train.packing",
    "train.liger", "train.steps", "train.epochs", "report_to",
)  # fmt: skip
# These count only through the content that they lead to: the entry of the identity that they stand under.
PLACES = {
    "model": ("model.path", "model.revision", "model.config"),
    "data": (
        "data.path", "data.split", "data.subset", "data.columns", "data.eval", "data.prior.path", "model.chat_template",
        "model.template_options", "data.overflow", "data.train_on", "data.system", "data.template", "data.reasoning",
        "eval.inference_steps", "eval.guidance",  # class images are drawn with these
    ),
    "lora.init": ("lora.init",),
}  # fmt: skip
OTHER_PARTS = "it holds other trained tensors"
# Why a checkpoint can't go on with another value of these keys.
OBSTACLES = {
    "task": "it is of another task",
    **dict.fromkeys(PLACES["model"], "it was trained on another base model"),
    "model.add_tokens": "it was trained with other added tokens",
    "lora.init": "it began from another adapter",
    "lora.rank": "its tensors have the shapes of another rank, or of a run with or without a LoRA",
    "lora.alpha": "another alpha would rescale all that its LoRA has learnt",
    **dict.fromkeys(("lora.targets", "lora.also_train", "lora.train_tokens", "train.components"), OTHER_PARTS),
    "train.optimizer": "it holds the state of another optimizer",
}
LENGTH = ("train.steps", "train.epochs")


class Change(NamedTuple):
    key: str
    text: str

    @property
    def obstacle(self) -> str | None:
        return OBSTACLES.get(self.key)


def changes_between(stored: RunRecord, wanted: RunRecord) -> Iterator[Change]:
    old, new = (_settings(record.parsed_spec) for record in (stored, wanted))

    def shown(values: dict[str, Any], key: str) -> str:
        return json.dumps(values[key], ensure_ascii=False)[:200] if key in values else "unset"

    def described(key: str) -> str:
        return f"`{key}` was {shown(old, key)}, and is now {shown(new, key)}"

    differing = _differing(old, new)
    settings = [key for key in differing if not is_under(key, FREE + sum(PLACES.values(), ()))]
    yield from (Change(key, described(key)) for key in settings)
    for name, keys in PLACES.items():
        if _is_same_content(stored.identity.get(name), wanted.identity.get(name)):
            continue
        if moved := [key for key in differing if is_under(key, keys)]:
            yield from (Change(key, f"{described(key)}, with other content") for key in moved)
        elif name == "data":
            yield Change(keys[0], _on_other_data(stored, wanted, shown(new, keys[0]), settings))
        else:
            yield Change(keys[0], f"`{keys[0]}`: the content of {shown(new, keys[0])} has changed")
    if wanted.steps < stored.steps:
        key = next(key for key in LENGTH if key in new)
        yield Change(key, f"`{key}` makes {wanted.steps:,} steps, and the run has {stored.steps:,}")


def is_same_job_in_another_release(stored: RunRecord, wanted: RunRecord) -> bool:
    """Whether the spec and the models are the same. The data may differ, since a release may read it otherwise."""
    differing = _differing(_settings(stored.parsed_spec), _settings(wanted.parsed_spec))
    return (
        stored.versions.get("zlaunch") != wanted.versions.get("zlaunch")
        and all(is_under(key, FREE + PLACES["model"]) and key not in LENGTH for key in differing)
        and stored.identity | {"data": ""} == wanted.identity | {"data": ""}
    )


def is_under(key: str, keys: tuple[str, ...]) -> bool:
    return any(f"{key}.".startswith(f"{other}.") for other in keys)


def _differing(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    return [key for key in old | new if old.get(key) != new.get(key)]


def _is_same_content(stored: str | None, wanted: str | None) -> bool:
    """A digest may have gained a part after a colon since the run was stored."""
    return stored in (wanted, wanted and wanted.partition(":")[0])


def _on_other_data(stored: RunRecord, wanted: RunRecord, place: str, settings: list[str]) -> str:
    """A record has a digest of what trains, and that depends on more than the files."""
    spec = wanted.parsed_spec
    is_text = spec.task in ("sft", "dpo")
    what = "tokens" if is_text else "examples"
    if any(is_under(key, ("data", "model", "options", "train.seed")) for key in settings):
        return f"`data.path`: {place} now gives other {what}"
    before, now = stored.versions.get("zlaunch"), wanted.versions.get("zlaunch")
    if before != now:
        return (
            f"zlaunch {before} stored this run, and this release, {now}, makes other {what} of {place}. Unless you "
            "have edited the data, that is a correction in how rows are read; CHANGELOG.md lists them"
        )
    or_else = ", or the tokenizer or its chat template has" if is_text else ""
    return f"`data.path`: the content of {place} has changed{or_else}"


def _settings(spec: Spec) -> dict[str, Any]:
    """The order of a LoRA's lists means nothing."""
    return {
        key: sorted(value) if key.rpartition(".")[0] == "lora" and isinstance(value, list) else value
        for key, value in flat(spec.model_dump(exclude_none=True))
    }
