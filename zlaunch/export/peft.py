"""A peft adapter: adapter_model.safetensors and its config, for `PeftModel.from_pretrained`."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
from peft import PeftConfig, PeftModel, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from peft.utils import ModulesToSaveWrapper
from peft.utils.constants import EMBEDDING_LAYER_NAMES

from zlaunch.adapters.dora import magnitudes_as_placeholders
from zlaunch.adapters.methods import ADAPTER
from zlaunch.adapters.saved import ADAPTER_FILE, Renaming, add_saved_adapter, name_in_base
from zlaunch.adapters.selection import full_class
from zlaunch.adapters.token_rows import add_token_rows
from zlaunch.errors import UsageError, some_of
from zlaunch.export.result import STOCK_LOADER, Format
from zlaunch.models.component import Component, trainable
from zlaunch.models.overrides import OVERRIDES
from zlaunch.models.pretrained import Pretrained
from zlaunch.spec.paths import HUB_SNAPSHOT, is_hub_id
from zlaunch.tensors.reader import (
    PRECISIONS,
    TensorInfo,
    TensorStream,
    WeightFiles,
    WeightLayout,
    cast_layout,
    split_buffers,
)
from zlaunch.tensors.writer import VerificationError, may_erase, rounded, save_tensors


@dataclass
class PeftFormat(Format):
    """Writes a peft adapter from tensors that have their final keys. `base_loading` leaves its model in `base`."""

    kind = "adapter"
    library = "peft"

    layout: WeightLayout
    config: PeftConfig | None
    base_loading: Sequence[str] = ()
    variable: str = "model"

    def write(self, folder: Path, values: TensorStream) -> None:
        save_tensors(folder / ADAPTER_FILE, self.layout, values, math.inf)  # peft reads no shards.
        if self.config:
            self.config.save_pretrained(folder)

    def loading(self, path: Path) -> list[str]:
        adapting = f"{self.variable} = PeftModel.from_pretrained(base, {str(path)!r})"
        return ["from peft import PeftModel", *self.base_loading, adapting]


class TrainedPeftAdapter(PeftFormat):
    """The adapter of a `PeftModel`, under the keys that peft itself would write. `named` is from `published_base`."""

    checks = STOCK_LOADER

    def __init__(
        self,
        base: Pretrained,
        component: Component,
        precision: str,
        trained_in: str | None,
        named: dict[str, str | None],
        base_loading: Sequence[str] = (),
        variable: str = "model",
        overrides: dict[str, Any] | None = None,
    ) -> None:
        self._base = base
        self._component = component
        self._dtype = PRECISIONS[precision]
        self._trained_in = trained_in
        adapted: PeftModel = component.module
        config = deepcopy(adapted.peft_config[ADAPTER])
        vars(config).update(named, inference_mode=True)
        if overrides:
            config.auto_mapping = (config.auto_mapping or {}) | {OVERRIDES: overrides}
        _list_tied_head(config)
        tensors = get_peft_model_state_dict(adapted, adapted.state_dict(keep_vars=True), save_embedding_layers=False)
        layout = cast_layout({key: TensorInfo.of(tensor) for key, tensor in tensors.items()}, self._dtype)
        super().__init__(layout, config, base_loading, variable)
        if lost := set_peft_model_state_dict(adapted, dict(tensors)).unexpected_keys:
            raise UsageError(
                f"peft would not load this adapter back: it misplaces {some_of(lost, 2)}. Name other layers.",
                "lora.targets",
            )
        names = {parameter: name for name, parameter in adapted.named_parameters()}
        self._starts = {name: component.origins[value] for value, name in names.items() if value in component.origins}
        self._buffers = {key: tensor for key, tensor in tensors.items() if tensor not in names}
        self._buffer_names = {buffer: name for name, buffer in adapted.named_buffers()}
        self._keys: dict[str, list[str]] = defaultdict(list)  # A tied head and embedding have a key each.
        for key, tensor in tensors.items():
            if tensor in names:
                self._keys[names[tensor]].append(key)

    def write(self, folder: Path, values: TensorStream) -> None:
        buffers, values = split_buffers(values, self._keys)
        # peft does not save the base's buffers, but it loads those that it finds in an adapter.
        others = {key: value for key, value in buffers.items() if key not in self._buffers}
        of_base = {key: value for key, value in others.items() if self._base.is_new_value(name_in_base(key), value)}
        self.layout.update({key: TensorInfo.of(value) for key, value in of_base.items()})
        super().write(folder, itertools.chain(self._stream(values, buffers), of_base.items()))

    def check_stock_loader(self, folder: Path) -> None:
        config = PeftConfig.from_pretrained(folder)
        config.base_model_name_or_path = None  # Or peft warns that a hub name differs from the model's folder.
        with magnitudes_as_placeholders():
            adapted = get_peft_model(self._base.rebuilt().module, config)
        for parameter in adapted.parameters():
            if 0 in parameter.stride() and parameter.ndim == 1:  # The adapter may hold this placeholder bias.
                parameter.data = parameter.data.clone()
        report = adapted.load_adapter(folder, ADAPTER, torch_device="cpu")
        distinct = dict(adapted.named_parameters())  # peft stores a layer with two names once, and misses the other.
        if strays := [*(key for key in report.missing_keys if key in distinct), *report.unexpected_keys]:
            raise VerificationError(f"peft finds these keys missing or not expected: {some_of(strays)}")
        saved = WeightFiles(folder, (ADAPTER_FILE,))
        loaded = dict(adapted.named_buffers()) | get_peft_model_state_dict(adapted, save_embedding_layers=False)
        if changed := [key for key in self.layout if not torch.equal(loaded[key], saved.read(key).to(loaded[key]))]:
            raise VerificationError(f"peft loads other values for {some_of(changed)}")

    def _stream(self, values: TensorStream, changed: dict[str, torch.Tensor]) -> Iterator[tuple[str, torch.Tensor]]:
        for name, value in values:
            if name in self._starts and may_erase(value, self._dtype, self._trained_in):  # It trains whole.
                value = rounded(value, self._component.read(self._starts[name]), self._dtype, name)
            yield from ((key, value) for key in self._keys[name])
        origins = self._component.origins
        for key, buffer in self._buffers.items():
            name = self._buffer_names.get(buffer, "")
            if name in changed:
                yield key, changed[name]
            else:
                yield key, self._component.read(origins[buffer]) if buffer in origins else buffer


def published_base(path: str, revision: str | None = None) -> dict[str, str | None]:
    """The keys of adapter_config.json for the base at `path`, which is a folder or a hub id."""
    if is_hub_id(path):
        return {"base_model_name_or_path": path, "revision": revision}
    if (found := HUB_SNAPSHOT.search(str(Path(path).resolve()))) and not found["subfolder"]:
        return {"base_model_name_or_path": found["repo"].replace("--", "/"), "revision": found["commit"]}
    # peft's Auto classes load the base by this name, from whichever directory they run in.
    return {"base_model_name_or_path": str(Path(path).resolve()), "revision": None}


class FullClassAdapter(NamedTuple):
    """The same adapter on the class that the base's config names."""

    base: Pretrained
    component: Component
    names: dict[str, list[str]]  # the names there of each buffer, and of each parameter that trains

    def renamed(self, values: TensorStream) -> TensorStream:
        return ((new, value) for name, value in values for new in self.names.get(name, ()))


def on_full_class(base: Pretrained, component: Component) -> FullClassAdapter | None:
    """An adapter that trains on a vision-language model's class for text alone is saved for the full model.

    Returns None if the adapter is on that class already.
    """
    if not (full := full_class(base)):
        return None
    renaming = Renaming(base, full)
    # Versions of peft differ in what a short name matches, so take the modules that it did wrap.
    whole = [name for name, module in base.module.named_modules() if isinstance(module, ModulesToSaveWrapper)]
    config = cast(PeftModel, component.module).peft_config[ADAPTER]
    settings = renaming.settings(config.to_dict() | {"modules_to_save": whole})
    copy = add_saved_adapter(full, settings)
    # peft shortens them. On the class for text alone, short names would load as an adapter that does nothing.
    cast(PeftModel, copy.module).peft_config[ADAPTER].target_modules = set(settings["target_modules"])
    if rows := settings.get("trainable_token_indices"):
        add_token_rows(full, copy, next(iter(rows.values())), {})

    first = {parameter: name for name, parameter in trainable(component.module).items()}
    every = trainable(component.module, remove_duplicate=False)
    sources = {renaming.key(name): first[parameter] for name, parameter in every.items()}
    wanted = trainable(copy.module)
    names: dict[str, list[str]] = {name: [] for name in first.values()}
    for name in sources.keys() & wanted:
        names[sources[name]].append(name)
    if strays := [name for name in wanted if name not in sources] + [name for name in names if not names[name]]:
        raise UsageError(
            f"this LoRA can't be saved for {type(full.module).__name__}: see {some_of(strays, 2)}. Name other layers.",
            "lora.targets",
        )
    for name, _ in component.module.named_buffers():
        names[name] = [renaming.key(name)]
    return FullClassAdapter(full, copy, names)


def _list_tied_head(config: Any) -> None:
    """peft takes a tied head off the list, yet ties it on loading only if it knows a listed name, unlike `wte`."""
    listed = config.modules_to_save or []
    if not any(name.rpartition(".")[2] in EMBEDDING_LAYER_NAMES for name in listed):
        config.modules_to_save = [*listed, *sorted(getattr(config, "modules_to_tie", None) or ())] or None
