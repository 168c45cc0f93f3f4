"""The models that a spec names beside `model`, and that never train, such as a teacher."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

from zlaunch.errors import UsageError
from zlaunch.spec.schema import DistillSpec, ModelSpec, Spec

_KEY_OF_MODEL = re.compile(r"(?<![\w/.-])model\.(\w+)")


class FrozenSpec(NamedTuple):
    """A frozen model, as `model` would describe it."""

    model: ModelSpec
    keys: Mapping[str, str]  # for "path" and each other field that the user can set, the spec's key that does so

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


def frozen_models(spec: Spec) -> Iterator[FrozenSpec]:
    if spec.distill:
        yield teacher_of(spec.distill)
