"""Carries an adapter between the two classes of a vision-language model: the whole one, and that for text alone.

The same layer is `model.language_model.layers.0` in one and `model.layers.0` in the other. Servers build the whole one,
and some pass over an adapter's layers that they can't find.
"""

import re
from typing import Any

from peft import LoraConfig
from peft.tuners.tuners_utils import check_target_module_exists

from zlaunch.weights.lora import ends_in
from zlaunch.weights.pretrained import Pretrained

_SELECTING = (
    "target_modules", "target_parameters", "exclude_modules", "layers_to_transform", "layers_pattern",
    "modules_to_save",
)  # fmt: skip


class Renaming:
    """From the names in `source` to those in `target`, which are built from the same files."""

    def __init__(self, source: Pretrained, target: Pretrained) -> None:
        self._prefixes = dict(zip(_decoder_and_head(source), _decoder_and_head(target), strict=True))
        self._tensors = source.names
        paths = (name.split(".") for name in source.names)
        self._modules = sorted({".".join(path[:end]) for path in paths for end in range(1, len(path))})

    def __call__(self, name: str) -> str:
        for old, new in self._prefixes.items():
            if f"{name}.".startswith(f"{old}."):
                return new + name.removeprefix(old)
        return name

    def settings(self, settings: dict[str, Any]) -> dict[str, Any]:
        """An adapter's config. It gets full names, since a short one may match a tower's layer too."""
        config = LoraConfig(**{key: settings.get(key) for key in _SELECTING})
        targets = [name for name in self._modules if check_target_module_exists(config, name)]
        changes: dict[str, Any] = dict.fromkeys(_SELECTING) | {"target_modules": list(map(self, targets))}
        for key, names in (("target_parameters", self._tensors), ("modules_to_save", self._modules)):
            endings = settings.get(key) or ()
            changes[key] = [self(name) for name in names if any(ends_in(name, ending) for ending in endings)] or None
        for key in ("rank_pattern", "alpha_pattern"):
            changes[key] = {
                re.escape(self(name)): value
                for pattern, value in reversed((settings.get(key) or {}).items())  # the first that matches counts
                for name in (*targets, *self._tensors)
                if re.fullmatch(rf"(.*\.)?({pattern})", name)
            }
        if isinstance(rows := settings.get("trainable_token_indices"), dict):
            changes["trainable_token_indices"] = {self(name): ids for name, ids in rows.items()}
        return settings | changes


def _decoder_and_head(base: Pretrained) -> tuple[str, str]:
    model = base.module
    names = {module: name for name, module in model.named_modules()}
    return names[model.get_input_embeddings()].rpartition(".")[0], names[model.get_output_embeddings()]
