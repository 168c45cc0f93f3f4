"""Maps the keys in a model's files to the names of its tensors, and knows which names are tied.

transformers renames, fuses and splits on loading. Its conversion rules do the work; this module runs them on one small
group of tensors at a time.
"""

from collections.abc import Callable, Container, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)

from zlaunch.compat.huggingface import renamed_on_load, set_weight_conversions
from zlaunch.tensors.reader import TensorInfo, WeightLayout

StateDict = dict[str, torch.Tensor]


@dataclass(eq=False)
class KeyGroup:
    """Stored keys that load together. Without a converter, one key is one tensor of the model."""

    first_name: str
    converter: Any
    patterns: dict[str, Any] = field(default_factory=dict)  # by stored key: the converter's pattern that it matched
    loads: WeightLayout = field(default_factory=dict)  # by the model's name

    @property
    def only_joins(self) -> bool:
        """Whether loading does no more than stack or concatenate the stored tensors."""
        operations = self.converter.operations if self.converter else ()
        return all(type(operation) in (MergeModulelist, Concatenate) for operation in operations)


class Naming:
    """A naming in which each stored key loads as one tensor of the model: the one that `names` gives."""

    def __init__(self, names: dict[str, str], stored: WeightLayout) -> None:
        self.groups = {name: KeyGroup(name, None, {key: None}, {name: stored[key]}) for key, name in names.items()}
        self.unused = [key for key in stored if key not in names]

    def load(self, group: KeyGroup, read: Callable[[str], torch.Tensor]) -> StateDict:
        """Reads the group's tensors, under the model's names."""
        (key,) = group.patterns
        return {group.first_name: read(key)}

    def store(self, group: KeyGroup, tensors: StateDict) -> StateDict:
        """Puts the group's tensors back under their stored keys."""
        return dict.fromkeys(group.patterns, tensors[group.first_name])

    def is_reversible(self, group: KeyGroup) -> bool:
        return True


def diffusers_naming(model: Any, stored: WeightLayout) -> Naming:
    """The naming of a diffusers model, whose loader renames the query, key and value of older VAEs."""
    keys = renamed_on_load(model, {key: key for key in stored})
    return Naming({keys[name]: name for name in model.state_dict() if name in keys}, stored)


class TransformersNaming(Naming):
    """The naming of a transformers model, by its weight conversion mapping."""

    def __init__(self, model: PreTrainedModel, stored: WeightLayout) -> None:
        self._model = model
        self._stored = stored
        self.unused = []
        rules = get_model_conversion_mapping(model)
        renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
        names = model.state_dict()

        groups: dict[str, KeyGroup] = {}
        for key in sorted(stored, key=dot_natural_key):
            name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, names)
            if name not in names and key in names:
                name = key
                pattern = None
            if name in names and (pattern or name not in groups):
                groups.setdefault(name, KeyGroup(name, by_pattern.get(pattern))).patterns[key] = pattern
            else:
                self.unused.append(key)
        self._used_rules = [rule for rule in rules if rule.was_used()]
        for group in groups.values():
            loaded = self.load(group, lambda key: stored[key].meta())
            group.loads = {name: TensorInfo.of(tensor) for name, tensor in loaded.items()}
        self.groups = {name: group for group in groups.values() for name in group.loads}

    def load(self, group: KeyGroup, read: Callable[[str], torch.Tensor]) -> StateDict:
        if not group.converter:
            return super().load(group, read)
        converter = deepcopy(group.converter)
        for key, pattern in group.patterns.items():
            converter.add_tensor(group.first_name, key, pattern, read(key))
        converted = converter.convert(group.first_name, model=self._model, config=self._model.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in converted.items()}

    def store(self, group: KeyGroup, tensors: StateDict) -> StateDict:
        if not group.converter:
            return super().store(group, tensors)
        set_weight_conversions(self._model, self._used_rules)
        prefix = f"{self._model.base_model_prefix}."
        reverted = revert_weight_conversion(self._model, tensors)
        return {key if key in self._stored else key.removeprefix(prefix): value for key, value in reverted.items()}

    def is_reversible(self, group: KeyGroup) -> bool:
        stored = self.store(group, {name: info.meta() for name, info in group.loads.items()})
        return {key: t.shape for key, t in stored.items()} == {key: self._stored[key].shape for key in group.patterns}


class Sharing:
    """Why several names share one tensor. That decides what the stock loader needs stored, and what can be untied.

    A class may declare a tie, which its config can turn off. Its code may also hold one module under two names, as
    Phi-3.5-vision does its embedding, or give one parameter to two modules. The loader restores only the first two.
    """

    def __init__(self, model: PreTrainedModel) -> None:
        self._declared: dict[str, str] = dict(model.all_tied_weights_keys)  # each follower, and whom it follows
        self._modules = dict(model.named_modules(remove_duplicate=False))

    def inseparable(self, name: str, aliases: Sequence[str]) -> list[str]:
        """The names among `aliases` that would still be `name` if the config declared no ties."""
        places = [self._place(alias) for alias in aliases]
        free = {alias for alias in aliases if alias in self._declared and places.count(self._place(alias)) == 1}
        return [name] if name in free else [alias for alias in aliases if alias not in free]

    def unrestored(self, aliases: Sequence[str], stored: Container[str]) -> list[str]:
        """The fewest of `aliases` to add to `stored`, for the loader to give a value to all."""
        filled = {self._origin(alias) for alias in aliases if alias in stored}
        lacking = []
        for alias in sorted(aliases, key=lambda alias: alias in self._declared):
            if (origin := self._origin(alias)) not in filled:
                filled.add(origin)
                lacking.append(alias)
        return lacking

    def _origin(self, name: str) -> tuple[object, str]:
        return self._place(self._declared.get(name, name))

    def _place(self, name: str) -> tuple[object, str]:
        owner, _, attribute = name.rpartition(".")
        return self._modules.get(owner, owner), attribute
