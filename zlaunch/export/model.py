"""A whole model or an adapter, written into a folder and checked there.

Each export is laid out from the unloaded model, so whatever can be refused is refused before training.
"""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from peft import PeftConfig, PeftModel, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from peft.utils.constants import EMBEDDING_LAYER_NAMES

from zlaunch.adapters.lora import ADAPTER
from zlaunch.adapters.saved import ADAPTER_FILE, name_in_base
from zlaunch.errors import UsageError, some_of
from zlaunch.export.result import published_base
from zlaunch.models.component import Component
from zlaunch.models.pretrained import Pretrained
from zlaunch.models.side_files import MODEL_SETTINGS, copy_files
from zlaunch.models.stored import Stored
from zlaunch.tensors.stream import PRECISIONS, Source, Stream, TensorInfo, split_buffers
from zlaunch.tensors.writer import VerificationError, may_erase, rounded, verify_tensors, write_tensors


class ModelExport:
    """The base model under its own keys, with new values for the `changed` names.

    `trained_in` is the precision in which the model computed with those values, if it did. Saved in that precision,
    they are rounded just as training rounded them.
    """

    def __init__(self, base: Stored, changed: Collection[str], precision: str, trained_in: str | None = None) -> None:
        self._base, self._changed, self._precision = base, set(changed), precision
        self._trained_in = trained_in
        self.layout = base.saved_layout(precision, changed)

    def write(self, folder: Path, values: Stream) -> None:
        base, path = self._base, folder / self._base.FILES[0]
        buffers, values = split_buffers(values, self._changed)
        # A buffer that has grown, or that a forward pass has added, is a cache. The stock loader would refuse it.
        buffers = {name: value for name, value in buffers.items() if base.has_place_for(name, value)}
        values = ((name, self._rounded(name, value)) for name, value in values)
        stream = base.saved_stream(self._changed | buffers.keys(), itertools.chain(buffers.items(), values))
        checksums = write_tensors(path, self.layout, stream)
        copy_files(base.folder, folder, MODEL_SETTINGS)
        base.amend_settings(folder, self._precision)
        verify_tensors(path, self.layout, checksums, base.verbatim_keys())

    def check_stock_loader(self, folder: Path) -> Any:
        """Returns the model that it built, without weights."""
        model, report = self._base.load_weightless(folder)
        if complaints := self._base.complaints(report):
            raise VerificationError(f"{type(model).__name__}.from_pretrained says that {some_of(complaints)}")
        return model

    def _rounded(self, name: str, value: torch.Tensor) -> torch.Tensor:
        key = self._base.key_of(name)
        if key is None or not may_erase(value, self.layout[key].dtype, self._trained_in):
            return value
        return rounded(value, self._base.read(name), self.layout[key].dtype, name)


class PeftExport:
    """A peft adapter, under the keys that peft itself would write."""

    def __init__(
        self,
        base: Pretrained,
        component: Component,
        precision: str,
        base_name: str,
        revision: str | None,
        trained_in: str | None = None,
    ) -> None:
        self._base, self._component = base, component
        self._dtype, self._trained_in = PRECISIONS[precision], trained_in
        adapted: PeftModel = component.module
        self._config = deepcopy(adapted.peft_config[ADAPTER])
        vars(self._config).update(published_base(base_name, revision))
        self._config.inference_mode = True
        _list_tied_head(self._config)
        tensors = get_peft_model_state_dict(adapted, adapted.state_dict(keep_vars=True), save_embedding_layers=False)
        self.layout = {
            key: TensorInfo(tuple(tensor.shape), PRECISIONS[precision] if tensor.is_floating_point() else tensor.dtype)
            for key, tensor in tensors.items()
        }
        if lost := set_peft_model_state_dict(adapted, dict(tensors)).unexpected_keys:
            raise UsageError(
                f"peft would not load this adapter back: it misplaces {some_of(lost, 2)}. Name other layers.",
                "lora.targets",
            )
        names = {parameter: name for name, parameter in adapted.named_parameters()}
        self._starts = {name: component.origins[own] for own, name in names.items() if own in component.origins}
        self._buffers = {key: tensor for key, tensor in tensors.items() if tensor not in names}
        self._buffer_names = {buffer: name for name, buffer in adapted.named_buffers()}
        self._keys: dict[str, list[str]] = defaultdict(list)  # a tied head and embedding are stored under both
        for key, tensor in tensors.items():
            if tensor in names:
                self._keys[names[tensor]].append(key)

    def write(self, folder: Path, values: Stream) -> None:
        path = folder / ADAPTER_FILE
        buffers, values = split_buffers(values, self._keys)
        # peft does not save the base's buffers, but it loads those that it finds in an adapter.
        others = {key: own for key, own in buffers.items() if key not in self._buffers}
        of_base = {key: own for key, own in others.items() if self._base.is_new_value(name_in_base(key), own)}
        self.layout.update({key: TensorInfo.of(own) for key, own in of_base.items()})
        stream = itertools.chain(self._stream(values, buffers), of_base.items())
        checksums = write_tensors(path, self.layout, stream, shard_bytes=float("inf"))  # peft reads one file
        self._config.save_pretrained(folder)
        verify_tensors(path, self.layout, checksums)

    def check_stock_loader(self, folder: Path) -> None:
        config = PeftConfig.from_pretrained(folder)
        config.base_model_name_or_path = None  # or peft warns that a hub name differs from the model's folder
        adapted = get_peft_model(self._base.rebuilt().module, config)
        for parameter in adapted.parameters():
            if 0 in parameter.stride() and parameter.ndim == 1:  # a placeholder for a bias that the adapter may hold
                parameter.data = parameter.data.clone()
        report = adapted.load_adapter(folder, ADAPTER, torch_device="cpu")
        distinct = dict(adapted.named_parameters())  # peft stores a layer with two names once, then misses the other
        if strays := [*(key for key in report.missing_keys if key in distinct), *report.unexpected_keys]:
            raise VerificationError(f"peft finds these keys missing or not expected: {some_of(strays)}")
        saved = Source(folder, (ADAPTER_FILE,))
        loaded = dict(adapted.named_buffers()) | get_peft_model_state_dict(adapted, save_embedding_layers=False)
        if changed := [key for key in self.layout if not torch.equal(loaded[key], saved.read(key).to(loaded[key]))]:
            raise VerificationError(f"peft loads other values for {some_of(changed)}")

    def _stream(self, values: Stream, changed: dict[str, torch.Tensor]) -> Iterator[tuple[str, torch.Tensor]]:
        for name, value in values:
            if name in self._starts and may_erase(value, self._dtype, self._trained_in):  # a module that trains whole
                value = rounded(value, self._component.read(self._starts[name]), self._dtype, name)
            yield from ((key, value) for key in self._keys[name])
        origins, read = self._component.origins, self._component.read
        for key, own in self._buffers.items():
            if (name := self._buffer_names.get(own, "")) in changed:
                yield key, changed[name]
            else:
                yield key, read(origins[own]) if own in origins else own


def _list_tied_head(config: Any) -> None:
    """peft takes it off the list, yet ties it on loading only if the list has a name that it knows, unlike `wte`."""
    listed = config.modules_to_save or []
    if not any(name.rpartition(".")[2] in EMBEDDING_LAYER_NAMES for name in listed):
        config.modules_to_save = [*listed, *sorted(getattr(config, "modules_to_tie", None) or ())] or None
