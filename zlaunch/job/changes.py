"""How a job differs from a stored run, and what each key of the spec means for resuming."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from zlaunch.cache import digest_of, remembered_digest
from zlaunch.spec import Spec, paths
from zlaunch.spec.load import flat
from zlaunch.tensors.checkpoint import RunRecord

# These leave the trained weights alone, up to rounding. Any key that is not listed counts, a new one too.
FREE_KEYS = (
    "output", "launch", "zero", "checkpoint", "eval", "export", "data.cache", "model.attention",
    "model.trust_remote_code", "train.micro_batch_size", "train.gradient_checkpointing", "train.packing",
    "train.liger", "train.tiled_mlp", "train.compile", "train.steps", "train.epochs", "report_to", "hub",
    "distill.trust_remote_code", "train.cache_tokens", "grpo.reward_timeout",
)  # fmt: skip
REWARDS = "grpo.rewards"
# These count only through the content that they lead to: the entry of the identity that they stand under.
CONTENT_KEYS = {
    "model": ("model.path", "model.revision", "model.config", "model.variant", "model.parts"),
    "data": (
        "data.path", "data.split", "data.subset", "data.columns", "data.eval", "data.prior.path", "model.chat_template",
        "model.template_options", "data.overflow", "data.train_on", "data.system", "data.template", "data.reasoning",
        "data.limit", "data.masks", "data.control",
        "eval.inference_steps", "eval.guidance",  # Class images are generated with these.
    ),
    "lora.init": ("lora.init",),
    "model.training_adapter": ("model.training_adapter",),
    "distill.teacher": ("distill.teacher", "distill.revision"),
    REWARDS: (REWARDS,),
}  # fmt: skip
OTHER_TENSORS = "it holds other trained tensors"
# Why a checkpoint can't resume with another value of these keys.
OBSTACLES = {
    "task": "it is of another task",
    **dict.fromkeys(CONTENT_KEYS["model"], "it was trained on another base model"),
    "model.add_tokens": "it was trained with other added tokens",
    "lora.init": "it began from another adapter",
    "lora.rank": "its tensors have the shapes of another rank, or of a run with or without a LoRA",
    "lora.alpha": "another alpha would rescale all that its LoRA has learnt",
    "lora.conv_alpha": "another alpha would rescale all that its LoRA has learnt",
    "lora.rslora": "another scaling would rescale all that its LoRA has learnt",
    "lora.method": "it holds another kind of adapter",
    **dict.fromkeys(("lora.targets", "lora.also_train", "lora.train_tokens"), OTHER_TENSORS),
    **dict.fromkeys(("lora.factor", "lora.conv_rank", "train.components", "train.freeze"), OTHER_TENSORS),
    "train.optimizer": "it holds the state of another optimizer",
}
LENGTH_KEYS = ("train.steps", "train.epochs")
RATE_KEYS = (
    "train.learning_rate", "train.schedule", "train.warmup_steps", "train.warmup_ratio", "train.min_lr_ratio",
    *LENGTH_KEYS,
)  # fmt: skip
ORDER_KEYS = (*CONTENT_KEYS["data"], "data.shuffle", "train.batch_size", "train.batch_tokens", "train.seed")
VALIDATION = "data.eval"  # This entry of the identity does not keep a run from resuming, but resets its best loss.


class SpecChange(NamedTuple):
    key: str
    text: str


def validation_identity(spec: Spec) -> dict[str, str]:
    """The entry of a record's identity for the files that `data.eval` names, if it names any."""
    places = [spec.data.eval] if isinstance(spec.data.eval, str) else [one.path for one in spec.data.eval_datasets]
    digests = [remembered_digest(path) for place in places for path in paths.matches(place) if path.is_file()]
    return {VALIDATION: digest_of(digests)} if digests else {}


def changes_between(stored: RunRecord, wanted: RunRecord) -> Iterator[SpecChange]:
    """How a job differs from a stored run, in the ways that alter the result."""
    old, new = (_settings(record.parsed_spec) for record in (stored, wanted))

    def shown(values: dict[str, Any], key: str) -> str:
        return json.dumps(values[key], ensure_ascii=False)[:200] if key in values else "unset"

    def described(key: str) -> str:
        return f"`{key}` was {shown(old, key)}, and is now {shown(new, key)}"

    differing = _differing(old, new)
    settings = [key for key in differing if not is_under(key, FREE_KEYS + sum(CONTENT_KEYS.values(), ()))]
    yield from (SpecChange(key, described(key)) for key in settings)
    for name, keys in CONTENT_KEYS.items():
        if _is_same_content(stored.identity.get(name), wanted.identity.get(name)):
            continue
        if moved := [key for key in differing if is_under(key, keys)]:
            yield from (SpecChange(key, f"{described(key)}, with other content") for key in moved)
        elif name == "data":
            yield SpecChange(keys[0], _describe_data_change(stored, wanted, shown(new, keys[0]), settings))
        elif name == REWARDS:
            yield SpecChange(name, f"`{name}`: the code or the model of one of these has changed: {shown(new, name)}")
        elif name == "model" and (parts := wanted.parsed_spec.model.parts):
            places = ", ".join([wanted.parsed_spec.model.path, *parts.values()])
            yield SpecChange(keys[0], f"`model.path` or `model.parts`: one of these has other content: {places}")
        else:
            yield SpecChange(keys[0], f"`{keys[0]}`: the content of {shown(new, keys[0])} has changed")
    if wanted.steps < stored.steps:
        key = next(key for key in LENGTH_KEYS if key in new)
        yield SpecChange(key, f"`{key}` makes {wanted.steps:,} steps, and the run has {stored.steps:,}")


def is_same_job_in_another_release(stored: RunRecord, wanted: RunRecord) -> bool:
    """Whether the spec and the models are the same. The data may differ, since a release may read it otherwise."""
    differing = _differing(_settings(stored.parsed_spec), _settings(wanted.parsed_spec))
    ignored = {"data": "", VALIDATION: ""}
    return (
        stored.versions.get("zlaunch") != wanted.versions.get("zlaunch")
        and all(is_under(key, FREE_KEYS + CONTENT_KEYS["model"]) and key not in LENGTH_KEYS for key in differing)
        and stored.identity | ignored == wanted.identity | ignored
    )


def is_under(key: str, keys: tuple[str, ...]) -> bool:
    return any(f"{key}.".startswith(f"{other}.") for other in keys)


def _differing(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    # An adapter decides these, and its content is compared. Releases differ in how they store them.
    decided = ("lora.targets", "lora.method", "lora.rslora") if "lora.init" in old and "lora.init" in new else ()
    # In `model.overrides`, null is a value.
    return [key for key in old | new if (key in old, old.get(key)) != (key in new, new.get(key)) and key not in decided]


def _is_same_content(stored: str | None, wanted: str | None) -> bool:
    """A digest may have gained a part after a colon since the run was stored."""
    return stored in (wanted, wanted and wanted.partition(":")[0])


def _describe_data_change(stored: RunRecord, wanted: RunRecord, place: str, settings: list[str]) -> str:
    """A record has a digest of what trains, and that depends on more than the files."""
    spec = wanted.parsed_spec
    what = "tokens" if spec.is_language_model else "examples"
    if any(is_under(key, ("data", "model", "options", "train.seed")) for key in settings):
        return f"`data.path`: {place} now gives other {what}"
    before, now = (record.versions.get("zlaunch") for record in (stored, wanted))
    if before != now:
        return (
            f"zlaunch {before} stored this run, and this release, {now}, makes other {what} of {place}. Unless you "
            "have edited the data, that is a correction in how rows are read; CHANGELOG.md lists them"
        )
    or_else = ", or the tokenizer or its chat template has" if spec.is_language_model else ""
    if spec.data.has_controls:
        or_else = ", or that of its controls has"
    return f"`data.path`: the content of {place} has changed{or_else}"


def _settings(spec: Spec) -> dict[str, Any]:
    """The spec's values by key. Lists of modules or tokens are sorted, since their order means nothing."""
    return {
        key: sorted(value) if is_under(key, ("lora", "train.freeze")) and isinstance(value, list) else value
        for key, value in flat(spec.model_dump(exclude_none=True))
    }
