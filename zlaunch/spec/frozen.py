"""The models that a spec names beside `model`, and that never train, such as a teacher."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from zlaunch.errors import UsageError
from zlaunch.spec.rewards import reward_entries
from zlaunch.spec.schema import DistillSpec, GrpoSpec, ModelSpec, Spec

_KEY_OF_MODEL = re.compile(r"(?<![\w/.-])model\.(\w+)")


class FrozenSpec(NamedTuple):
    """A frozen model, as `model` would describe it."""

    model: ModelSpec
    keys: Mapping[str, str]  # for "path" and each other field that the user can set, the spec's key that does so
    adapter: str = ""  # the folder that the user has named, if that is an adapter. `model` is then its base.

    @property
    def place(self) -> str:
        """What the spec names."""
        return self.adapter or self.model.path

    def key_for(self, name: str) -> str:
        return self.keys.get(name, self.keys["path"])

    def reworded(self, message: str) -> str:
        """A message about `model`, with this model's keys in place of that one's."""
        return _KEY_OF_MODEL.sub(lambda found: self.keys.get(found[1], found[0]), message)

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Turns a UsageError from the block into one about this model."""
        try:
            yield
        except UsageError as error:
            error.key = self.key_for((error.key or "").removeprefix("model."))
            error.args = (self.reworded(str(error)),)
            raise


def teacher_of(distill: DistillSpec) -> FrozenSpec:
    names = {"path": "teacher", **{name: name for name in ("revision", "trust_remote_code", "quantize")}}
    model = ModelSpec().but(**{field: getattr(distill, name) for field, name in names.items()})
    return FrozenSpec(model, {field: f"distill.{name}" for field, name in names.items()})


def reward_models_of(grpo: GrpoSpec) -> dict[str, FrozenSpec]:
    """The reward models, by their rewards' names."""
    names = {"path": "model", **{name: name for name in ("revision", "trust_remote_code", "quantize")}}
    found = {}
    for index, entry in enumerate(reward_entries(grpo)):
        if entry.model:
            model = ModelSpec().but(**{field: getattr(entry, name) for field, name in names.items()})
            keys = {field: f"grpo.rewards.{index}.{name}" for field, name in names.items()}
            found[str(entry.name)] = _with_base(FrozenSpec(model, keys))
    return found


def _with_base(frozen: FrozenSpec) -> FrozenSpec:
    """Where the model is an adapter, it is put on the base that it names."""
    model = frozen.model
    with suppress(OSError, ValueError):
        match json.loads(Path(model.path, "adapter_config.json").read_bytes()):
            case {"base_model_name_or_path": str(base), **others} if base:
                model = model.but(path=base, revision=model.revision or others.get("revision"))
                return FrozenSpec(model, frozen.keys, frozen.model.path)
    return frozen


def frozen_models(spec: Spec) -> Iterator[FrozenSpec]:
    if spec.distill:
        yield teacher_of(spec.distill)
    if spec.grpo:
        yield from reward_models_of(spec.grpo).values()
