"""Loads a `Spec`: from a file and its overrides, or from a stored run.

A stored run resumes under the settings that it began with, whatever the defaults have since become.
"""

import copy
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from zlaunch.errors import UsageError, some_of
from zlaunch.spec import checks, paths
from zlaunch.spec.document import BLANK, Document, Key, plain_value
from zlaunch.spec.explain import ENTRY_LISTS, Schema, explain, missing, options_of
from zlaunch.spec.schema import SCRIPT, Spec, ZeroOptimizationSpec

MOST_PROBLEMS_SHOWN = 20
SHORT_FOR_PATH = ("model", "data")
# Two ways to say one thing. An override of either replaces the file's other.
ALTERNATIVES = (
    ("train.steps", "train.epochs"),
    ("train.batch_size", "train.batch_tokens"),
    ("train.warmup_steps", "train.warmup_ratio"),
    ("data.prior.path", "data.prior.count"),
)

# Keys whose default has changed, or is settled late. Where a spec leaves one unset, a stored run keeps its value.
KEPT: list[str] = [
    "checkpoint.keep",
    "data.max_length",
    "eval.every",
    "eval.guidance",
    "eval.inference_steps",
    "lora.alpha",
    "train.guidance",
    "train.learning_rate",
    "train.timestep_shift",
]

# For each newer key, the value that says what a run did that was stored before the key existed. A new run must store
# such a key, so its resolved value is never None. These keys are kept as well.
IMPLIED: dict[str, Any] = {
    "model.quantize_experts": False,
    "lora.train_tokens": [],
    "data.overflow": "truncate",
    "data.template": False,
    "lora.routers": True,
    "lora.frozen_experts": True,
    "train.ema_warmup": False,
    "train.reference": "base",
    "train.router_aux_loss": 0.0,
}


class SpecFile:
    """A valid spec, and the line that each of its keys came from."""

    def __init__(self, path: Path, overrides: Sequence[str] = (), for_script: bool = False) -> None:
        self._document = Document.read(path)
        self._expand_shorthands()
        self._apply(overrides)
        if for_script:
            self._document.values["task"] = SCRIPT
        elif self._document.values.get("task") == SCRIPT:
            raise self._refusal({("task",): "this spec is for a script. Start that with `zlaunch run SPEC SCRIPT`."})
        self._validate()

    def allows(self, override: str) -> bool:
        """Whether the spec would still be valid with this further override."""
        changed = copy.deepcopy(self)
        try:
            changed._apply([override])
            changed._validate()
        except UsageError:
            return False
        return True

    def _validate(self) -> None:
        values = _unquoted(_without_unset(self._document.values, ()))
        try:
            self.spec = Spec.model_validate(values).with_defaults()
        except ValidationError as error:
            raise self._refusal(_missing_paths(values) | explain(error, str(values.get("task")))) from None
        if problems := _missing_paths(values) or dict(checks.problems(self.spec)):
            raise self._refusal(problems)

    def origin(self, key: str) -> str:
        return self._document.origin(tuple(key.split(".")))

    def sets(self, key: str) -> bool:
        """Whether the user gave the key a value. Null asks for the default."""
        value: Any = self._document.values
        for name in key.split("."):
            value = value.get(name) if isinstance(value, dict) else None
        return value is not None and value is not BLANK

    def _apply(self, overrides: Sequence[str]) -> None:
        seen: set[str] = set()
        for override in overrides:
            origin = f"override {paths.without_credentials(override)[:100]}"
            name, equals, text = override.partition("=")
            if not equals or not text or not re.fullmatch(r"[^.]+(\.[^.]+){0,9}", name):
                raise UsageError(f"{origin}: write it as key.path=value with no spaces, as in train.epochs=3.")
            if name in seen:
                raise UsageError(f"{origin}: `{name}` is overridden twice. Keep one.")
            seen.add(name)
            is_shorthand = name in SHORT_FOR_PATH and not text.startswith("{")
            self._document.override((name, "path") if is_shorthand else tuple(name.split(".")), text, origin)
            self._expand_shorthands()
        for pair in ALTERNATIVES:
            in_the_file = [key for key in pair if not self.origin(key).startswith("override ")]
            if all(map(self.sets, pair)) and len(in_the_file) == 1:
                self._document.remove(tuple(in_the_file[0].split(".")))

    def _expand_shorthands(self) -> None:
        values = self._document.values
        origins = self._document.origins
        for name in SHORT_FOR_PATH:
            if isinstance(values.get(name), str | list):
                values[name] = {"path": values[name]}
        for section, name in (map(str, key) for key in ENTRY_LISTS):
            if isinstance(values.get(section), dict) and isinstance(values[section].get(name), dict):
                values[section][name] = [values[section][name]]
        # DeepSpeed's tuning keys may be written without their `zero_optimization` level.
        deepspeed = values["zero"].get("deepspeed") if isinstance(values.get("zero"), dict) else None
        if not isinstance(deepspeed, dict) or not isinstance(deepspeed.setdefault("zero_optimization", {}), dict):
            return
        for name in deepspeed.keys() & ZeroOptimizationSpec.model_fields:
            short = ("zero", "deepspeed", name)
            full = ("zero", "deepspeed", "zero_optimization", name)
            if full in origins and not origins[short].startswith("override "):
                raise self._refusal({short: f"`{name}` is repeated from {origins[full]}. Keep one."})
            deepspeed["zero_optimization"][name] = deepspeed.pop(name)
            origins[full] = origins[short]

    def _refusal(self, problems: dict[Key, str]) -> UsageError:
        # What was written comes first, in its order: a missing key often follows from a misspelt one.
        order = {key: index for index, key in enumerate(self._document.origins)}
        keys = sorted(problems, key=lambda key: order.get(key, len(order)))
        lines = [f"{self._document.origin(key)}: {problems[key]}" for key in keys[:MOST_PROBLEMS_SHOWN]]
        if len(keys) > MOST_PROBLEMS_SHOWN:
            lines.append(f"... and {len(keys) - MOST_PROBLEMS_SHOWN} more.")
        return UsageError(paths.without_credentials("\n".join(lines)))


def stored_spec(values: dict[str, Any]) -> Spec:
    """The spec of a run that this release or an earlier one has stored."""
    try:
        spec = Spec.model_validate(values)
    except ValidationError as error:
        keys = dict.fromkeys(".".join(map(str, problem["loc"][:2])) for problem in error.errors())
        raise UsageError(
            f"This release can't read {some_of(list(keys))} in the stored run's spec. If a newer zlaunch wrote the "
            "run, upgrade zlaunch."
        ) from None
    values = copy.deepcopy(values)
    for key, value in IMPLIED.items():
        if _has(spec, key):
            section, name = key.split(".")
            values.setdefault(section, {}).setdefault(name, value)
    return Spec.model_validate(values)


def with_stored_values(spec_file: SpecFile, stored: Spec) -> Spec:
    """The file's spec, with the stored run's value for each kept key that the file leaves unset."""
    spec = spec_file.spec
    for key in (*KEPT, *IMPLIED):
        if _has(spec, key) and _has(stored, key) and not spec_file.sets(key):
            section, name = key.split(".")
            value = getattr(getattr(stored, section), name)
            spec = spec.but(**{section: getattr(spec, section).but(**{name: value})})
    if spec.lora and stored.lora and spec.lora.rank != stored.lora.rank and not spec.lora.init:
        spec = spec.but(lora=spec_file.spec.lora)  # its defaults follow the rank, and no checkpoint takes another
    rates = spec.train.learning_rate
    stored_rates = stored.train.learning_rate
    if spec.is_pipeline and isinstance(rates, dict) and isinstance(stored_rates, dict):
        # A map may leave some of the parts that train to the default rate.
        trained = spec.train.components or stored_rates
        kept = {name: rate for name, rate in stored_rates.items() if name in trained}
        spec = spec.but(train=spec.train.but(learning_rate=kept | rates))
    return spec


def flat(section: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """A spec's values by dotted key."""
    for name, value in section.items():
        if isinstance(value, dict):
            yield from flat(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def _unquoted(value: Any, key: Key = ()) -> Any:
    """Reads quoted numbers and booleans, as JSON exports and templates write them, where the key takes no text."""
    if isinstance(value, dict):
        return {name: _unquoted(inner, (*key, name)) for name, inner in value.items()}
    if isinstance(value, list):
        return [_unquoted(inner, (*key, index)) for index, inner in enumerate(value)]
    if not isinstance(value, str):
        return value
    plain = plain_value(value.strip())
    return plain if isinstance(plain, int | float) and _is_meant(key, value, plain) else value


def _is_meant(key: Key, text: str, plain: float) -> bool:
    if key == ("data", "eval"):  # a share, unless it names a file or a split
        return 0 < plain < 1 and not paths.exists(text)
    if key[:2] == ("model", "processor"):
        return True
    if key[:2] == ("model", "template_options"):  # to a template, the text "false" is true
        return isinstance(key[-1], str) and text.lower() in ("true", "false")
    kinds = ("boolean",) if isinstance(plain, bool) else ("integer", "number")
    return any(option.get("type") in kinds for option in _options(key))


def _options(key: Key) -> list[Schema]:
    """The schemas of a key's values. It may be in a map or a list, as one component's learning rate or a beta is."""
    entries = [option.get("additionalProperties") or option.get("items") for option in options_of(key[:-1])]
    return options_of(key) or [entry for entry in entries if isinstance(entry, dict)]


def _missing_paths(values: dict[str, Any]) -> dict[Key, str]:
    """Only custom code can do without a model and data."""
    if values.get("task") == SCRIPT or ".py:" in str(values.get("task")):
        return {}
    keys: list[Key] = [(name,) for name in SHORT_FOR_PATH if name not in values]
    sections = [name for name in SHORT_FOR_PATH if isinstance(values.get(name), dict)]
    keys += [(name, "path") for name in sections if "path" not in values[name]]
    return {key: missing(key) for key in keys}


def _without_unset(section: Any, at: Key) -> Any:
    """Null or nothing means the default. A bare `lora:` is kept for refusal: it could mean either kind of run."""
    if isinstance(section, list):
        return [_without_unset(entry, (*at, index)) for index, entry in enumerate(section)]
    if not isinstance(section, dict):
        return section
    kept = {}
    for name, value in section.items():
        key = (*at, name)
        unset = value is None or (value is BLANK and key != ("lora",))
        if not (unset and options_of(key)):
            kept[name] = _without_unset(value, key)
    return kept


def _has(spec: Spec, key: str) -> bool:
    """Whether the key means something to this job. A full fine-tune has no `lora.alpha`, for example."""
    section, name = key.split(".")
    return getattr(spec, section) is not None and name not in spec.other_tasks_keys.get(section, ())
