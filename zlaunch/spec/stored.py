"""A stored run continues under the settings that it began with, whatever the defaults have since become."""

import copy
from typing import Any

from pydantic import ValidationError

from zlaunch.errors import UsageError, some_of
from zlaunch.spec.load import SpecFile
from zlaunch.spec.schema import Spec

# Keys whose default has changed, or is settled late. Where a spec leaves one unset, a stored run keeps its value.
KEPT: list[str] = [
    "checkpoint.keep",
    "data.max_length",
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
    "lora.train_tokens": [],
    "data.overflow": "truncate",
    "data.template": False,
    "lora.routers": True,
    "train.ema_warmup": False,
    "train.reference": "base",
    "train.router_aux_loss": 0.0,
}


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
    rates, stored_rates = spec.train.learning_rate, stored.train.learning_rate
    if spec.task == "diffusion" and isinstance(rates, dict) and isinstance(stored_rates, dict):
        # A map may leave some of the parts that train to the default rate.
        trained = spec.train.components or stored_rates
        kept = {name: rate for name, rate in stored_rates.items() if name in trained}
        spec = spec.but(train=spec.train.but(learning_rate=kept | rates))
    return spec


def _has(spec: Spec, key: str) -> bool:
    """Whether the key means something to this job. A full fine-tune has no `lora.alpha`, for example."""
    section, name = key.split(".")
    return getattr(spec, section) is not None and name not in spec.other_tasks_keys.get(section, ())
