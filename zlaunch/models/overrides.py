"""`model.overrides`: a stored model's config with other values, and the ways in which they reach a result."""

import difflib
import json
import tempfile
from collections.abc import Iterator
from copy import deepcopy
from functools import reduce
from pathlib import Path
from typing import Any, NamedTuple

from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import RopeParameters

from zlaunch.compat.huggingface import from_config
from zlaunch.errors import UsageError, in_one_line, some_of
from zlaunch.models.component import parameters_on_meta
from zlaunch.models.side_files import copy_files

Values = dict[str, Any]

OVERRIDES = "overrides"  # their key in the `auto_mapping` of an adapter_config.json, where peft allows any
_KEY = "model.overrides"
_ROPE = "rope_parameters"
_BESIDE_SCALING = ("rope_theta", "partial_rotary_factor")  # The older spelling has these outside `rope_scaling`.
_ROPE_KEYS = (_ROPE, "rope_scaling", *_BESIDE_SCALING)
_OF_SCALING = RopeParameters.__annotations__.keys() - {*_BESIDE_SCALING, "mrope_section", "rope_type"}
_LENGTH = "max_position_embeddings"
_GLOBAL_LAYERS = "full_attention"
_FIXED = {
    **dict.fromkeys(("dtype", "torch_dtype"), "Set train.precision or export.dtype."),
    **dict.fromkeys(("model_type", "architectures", "auto_map", "transformers_version"), "Remove it."),
    "quantization_config": "Set model.quantize.",
    "output_router_logits": "Set train.router_aux_loss.",
}


class _Change(NamedTuple):
    section: tuple[str, ...]  # such as ("text_config",); empty for the config itself
    key: str
    value: Any


class Overrides:
    """`config` is what the stock loader makes of the config.json in `folder`, once that has the `values`."""

    def __init__(self, folder: Path, stored: PreTrainedConfig, values: Values) -> None:
        self.values = values
        self.config = self._stored = stored
        self._changes = list(_changes(stored, values, ()))
        if self._changes:
            self.config = self._loaded(folder)
            self._check_all_hold()

    @property
    def loader_options(self) -> Values:
        """The arguments with which `from_pretrained` of the stored model gets this config."""
        return _difference(self._stored, self.config) if self._changes else {}

    def check_shapes(self, model_class: Any, **options: Any) -> None:
        """Refuses values with which the model would have other weights than those that are stored."""
        if not self._changes:
            return

        def shapes(config: PreTrainedConfig) -> set[tuple[str, Any]]:
            with parameters_on_meta():
                model = from_config(model_class, deepcopy(config), **options)
            # A tied tensor is one parameter, so this shows the ties too.
            tensors = (*model.state_dict().items(), *((name, None) for name, _ in model.named_parameters()))
            return {(name, getattr(tensor, "shape", None)) for name, tensor in tensors}

        stored = shapes(self._stored)
        try:
            changed = sorted({name for name, _ in stored ^ shapes(self.config)})
        except Exception as error:  # A model's code fails in any way on a value that it does not expect.
            raise _refusal(error) from error
        if changed:
            raise UsageError(
                f"with these values the stored weights would not fit: see {some_of(changed, 2)}. "
                "Remove those that set a size, a number of layers or a tie.",
                _KEY,
            )

    def amend_config(self, folder: Path) -> None:
        """Puts the values into the copy of the stored config.json in `folder`, as that file spells them."""
        if not self._changes:
            return
        file = json.loads((folder / "config.json").read_bytes())
        for section, key, value in self._changes:
            config = reduce(getattr, section, self._stored)
            is_flat = config is self._stored.get_text_config() and section and not file.get(section[0])
            place = file if is_flat else reduce(lambda outer, name: outer.setdefault(name, {}), section, file)
            place |= _spelt_as(place, config.rope_parameters, value) if key == _ROPE else {key: value}
        (folder / "config.json").write_text(json.dumps(file, indent=2) + "\n")

    def _loaded(self, folder: Path) -> PreTrainedConfig:
        with tempfile.TemporaryDirectory() as scratch:
            copy_files(folder, Path(scratch), ["config.json"])
            try:
                self.amend_config(Path(scratch))
                config = type(self._stored).from_pretrained(scratch)
            except Exception as error:  # A config class validates in its own way.
                raise _refusal(error) from error
        config.name_or_path = self._stored.name_or_path  # Remote code is found by it.
        return config

    def _check_all_hold(self) -> None:
        for section, key, value in self._changes:
            loaded = getattr(reduce(getattr, section, self.config), key, None)
            if not _holds(*json.loads(json.dumps([loaded, value], default=str))):
                raise UsageError(
                    f"this model's config turns {key} into {str(loaded)[:200]}, since another of its keys decides it. "
                    "Override that one too, or remove this.",
                    _KEY,
                )


def overrides_of_adapter(settings: Values) -> Values:
    """The overrides that an adapter trained with."""
    mapping = settings.get("auto_mapping")
    values = mapping.get(OVERRIDES) if isinstance(mapping, dict) else None
    return values if isinstance(values, dict) else {}


def _changes(config: PreTrainedConfig, values: Values, section: tuple[str, ...]) -> Iterator[_Change]:
    """A key of the text model may be given without its section."""
    if not values:
        return
    text = config.get_text_config()
    homes = {section: config} | {(*section, name): text for name, value in vars(config).items() if value is text}
    for key, value in values.items():
        if key in _FIXED:
            raise UsageError(f"{key} can't be overridden. {_FIXED[key]}", _KEY)
        if isinstance(inner := vars(config).get(key), PreTrainedConfig):
            if not isinstance(value, dict):
                raise UsageError(f"{key} is a section of the config. Give the keys to change in it.", _KEY)
            yield from _changes(inner, value, (*section, key))
            continue
        if not (found := {place: home for place, home in homes.items() if key in _keys(home)}):
            known = sorted({name for home in homes.values() for name in _keys(home)})
            guess = "".join(f"Did you mean {close}? " for close in difflib.get_close_matches(str(key), known, 1))
            raise UsageError(f"the model's config has no key {key}. {guess}It has {some_of(known, 60)}.", _KEY)
        for place, home in found.items():
            if key not in _ROPE_KEYS or not _has_rope(home):
                typed = _as_float(value) if isinstance(getattr(home, key, None), float) else value
                yield _Change(place, home.attribute_map.get(key, key), typed)
    if rope := {key: value for key, value in values.items() if key in _ROPE_KEYS}:
        for place, home in homes.items():
            if _has_rope(home):
                length = values.get(_LENGTH, getattr(home, _LENGTH, None))
                yield _Change(place, _ROPE, _rope(home.rope_parameters, rope, length))


def _as_float(value: Any) -> Any:
    """A spec makes 2 of 2.0, and some config classes insist on a float."""
    return float(value) if type(value) is int else value


def _keys(config: PreTrainedConfig) -> set[str]:
    keys = {*config.to_dict(), *config.attribute_map, *(_ROPE_KEYS if _has_rope(config) else ())}
    return {key for key in keys - _FIXED.keys() if not key.startswith("_")}


def _has_rope(config: PreTrainedConfig) -> bool:
    return bool(getattr(config, _ROPE, None))


def _is_by_layer_type(rope: Values) -> bool:
    return any(isinstance(value, dict) for value in rope.values())


def _rope(stored: Values, values: Values, length: int | None) -> Values:
    """The stored `rope_parameters` with the given ones, in whichever spelling."""
    given = {key: values[key] for key in _BESIDE_SCALING if key in values}
    for key in (key for key in ("rope_scaling", _ROPE) if key in values):
        if not isinstance(values[key], dict | None):
            raise UsageError(f"{key} takes a map, such as {{rope_type: yarn, factor: 4}}.", _KEY)
        given |= {"rope_type": "default"} if values[key] is None else values[key]
    if not _is_by_layer_type(stored):
        return _merged_rope(stored, given, length)
    # Sliding layers see no further in a longer text, so they keep theirs unless they are named.
    by_type = {name: value for name, value in given.items() if isinstance(value, dict)}
    if rest := {key: value for key, value in given.items() if key not in by_type}:
        by_type[_GLOBAL_LAYERS] = rest | by_type.get(_GLOBAL_LAYERS, {})
    if by_type.keys() - stored.keys():
        raise UsageError(f"this model has a RoPE for each of {some_of(stored)}. Name one within {_ROPE}.", _KEY)
    return stored | {name: _merged_rope(stored[name] or {}, value, length) for name, value in by_type.items()}


def _merged_rope(stored: Values, given: Values, length: int | None) -> Values:
    """Another type of scaling replaces the stored one whole. transformers would pass over a key that it can't use."""
    known = {*RopeParameters.__annotations__, *stored, "type"}
    if unknown := given.keys() - known:
        raise UsageError(f"RoPE has no setting {min(map(str, unknown))}, only {some_of(sorted(known), 30)}.", _KEY)
    was = stored.get("rope_type", "default")
    kind = given.get("rope_type", given.get("type", was))
    if kind == "default" and (idle := given.keys() & _OF_SCALING):
        raise UsageError(f"{min(idle)} needs a type of scaling. Add one, such as `rope_type: yarn`.", _KEY)
    kept = {key: value for key, value in stored.items() if kind == was or key not in _OF_SCALING}
    given = {key: _as_float(value) if key.endswith("factor") else value for key, value in given.items()}
    merged = kept | given | {"rope_type": kind}
    if kind == "yarn":  # This is transformers' default, which other readers of the file lack.
        merged.setdefault(f"original_{_LENGTH}", length)
    return merged | {"type": kind} if "type" in merged and kind != was else merged


def _spelt_as(file: Values, stored: Values, rope: Values) -> Values:
    """The keys that give a file this RoPE. An older file keeps its spelling, which older libraries need."""
    changed = [key for key in rope if rope[key] != stored.get(key)]
    if _ROPE in file or (_is_by_layer_type(rope) and changed != [_GLOBAL_LAYERS]):
        return {_ROPE: rope} | ({"rope_scaling": rope} if file.get("rope_scaling") else {})
    if _is_by_layer_type(rope):
        stored, rope = stored[_GLOBAL_LAYERS], rope[_GLOBAL_LAYERS]
    keys = {key: rope[key] for key in _BESIDE_SCALING if rope.get(key) != stored.get(key)}
    scaling, was = ({key: one[key] for key in one if key not in _BESIDE_SCALING} for one in (rope, stored))
    if scaling != was:
        keys["rope_scaling"] = None if scaling == {"rope_type": "default"} else scaling
    return keys


def _holds(loaded: Any, wanted: Any) -> bool:
    """A config class may add its defaults to a map."""
    if isinstance(loaded, dict) and isinstance(wanted, dict):
        return all(_holds(loaded.get(key), value) for key, value in wanted.items())
    return bool(loaded == wanted)


def _difference(stored: PreTrainedConfig, config: PreTrainedConfig) -> Values:
    before = stored.to_dict()
    changed = {key: value for key, value in config.to_dict().items() if value != before.get(key) and key[0] != "_"}
    sections = [key for key in changed if isinstance(getattr(stored, key, None), PreTrainedConfig)]
    return changed | {key: _difference(getattr(stored, key), getattr(config, key)) for key in sections}


def _refusal(error: Exception) -> UsageError:
    cause = f"{type(error).__name__}: {in_one_line(error)}"
    return UsageError(f"transformers can't build the model with these values ({cause}). Correct them.", _KEY)
