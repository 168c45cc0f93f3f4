"""Saves each of the user's models that trains. All that it needs is in `notes`, which checkpoints keep."""

import itertools
import json
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import torch
from peft import inject_adapter_in_model
from torch import nn

from zlaunch.adapters.lora import ADAPTER, adapted_component, lora_layers
from zlaunch.adapters.saved import PEFT_PREFIX, adapt, lora_config, name_in_base
from zlaunch.errors import UsageError, some_of
from zlaunch.export.model import ModelExport, PeftExport
from zlaunch.export.result import READ_BACK, Result, commit_of, hide_config_paths, write_card
from zlaunch.models.pretrained import Pretrained
from zlaunch.models.side_files import CODE_FILES, TOKENIZER_FILES, amend_config, copy_files
from zlaunch.models.stored import Stored, identity_of
from zlaunch.progress import Progress
from zlaunch.run.folder import Places
from zlaunch.spec import Spec
from zlaunch.spec.paths import is_hub_id
from zlaunch.tasks.custom.models import CustomModels, LoadedModel, Origin, as_config_arguments
from zlaunch.tasks.language.export import SIDE_FILE_BYTES
from zlaunch.tensors.stream import (
    LORA_FILE,
    MODEL_FILES,
    PRECISIONS,
    Layout,
    Source,
    Stream,
    TensorInfo,
    size_of,
    split_buffers,
)
from zlaunch.tensors.writer import VerificationError, rounded_without_start, staged, verify_tensors, write_tensors

# MERGED tasks.own.formats: How one of the user's models is saved. Each takes the trained values by the model's own
# names.

Untrained = Mapping[str, tuple[TensorInfo, Callable[[], torch.Tensor]]]


class Format(Protocol):
    kind: str
    layout: Layout
    verified: list[str]

    def write(self, folder: Path, values: Stream) -> None: ...

    def python(self, folder: Path) -> str: ...


class StateDict:
    """Any module. A shared tensor is stored under each of its names, as `load_state_dict` wants it."""

    kind, verified = "state dict", READ_BACK

    def __init__(self, name: str, trained: Layout, untrained: Untrained, spec: Spec) -> None:
        self._name = name
        self._trained = trained
        self._untrained = untrained
        self._trained_in = spec.train.precision
        dtype = PRECISIONS.get(spec.export.dtype, torch.float32)
        self.layout = {key: info._replace(dtype=dtype) for key, info in trained.items()}
        self.layout |= {key: info for key, (info, _) in untrained.items()}

    def write(self, folder: Path, values: Stream) -> None:
        buffers, parameters = split_buffers(values, self._trained)
        for key, value in buffers.items():  # statistics that were cast for training go back to fp32
            is_half = value.dtype in (torch.bfloat16, torch.float16)
            self.layout[key] = TensorInfo(tuple(value.shape), torch.float32 if is_half else value.dtype)

        def stream() -> Stream:
            yield from rounded_without_start(parameters, self.layout, self._trained_in)
            yield from buffers.items()
            yield from ((key, read()) for key, (_, read) in self._untrained.items() if key not in buffers)

        # A mask or a running minimum may hold infinities. NaN in a buffer means that training has spoilt it.
        spoilt = {key for key, value in buffers.items() if value.isnan().any()}
        unchecked = {*self._untrained, *buffers} - spoilt
        path = folder / MODEL_FILES[0]
        verify_tensors(path, self.layout, write_tensors(path, self.layout, stream(), math.inf), unchecked)

    def python(self, folder: Path) -> str:
        file = str(folder / MODEL_FILES[0])
        return f"from safetensors.torch import load_file\n\n{self._name}.load_state_dict(load_file({file!r}))"


class _OfALibrary:
    verified = [*READ_BACK, "stock loader"]  # noqa: RUF012 (never changed)

    def __init__(self, name: str, origin: Origin, base: Stored, spec: Spec) -> None:
        self._name, self._origin, self._base = name, origin, base
        self._trusts = spec.model.trust_remote_code and origin.library == "transformers"

    def _copy_side_files(self, folder: Path) -> None:
        copy_files(self._base.folder, folder, TOKENIZER_FILES + CODE_FILES * self._trusts)

    def _loading(self, path: str, **options: Any) -> str:
        origin, options = self._origin, options | ({"trust_remote_code": True} if self._trusts else {})
        arguments = ", ".join([repr(path), *(f"{name}={value!r}" for name, value in options.items())])
        imports = f"from {origin.library} import {origin.model_class}"
        return f"{imports}\n\n{self._name} = {origin.model_class}.from_pretrained({arguments})"

    def _loading_the_base(self, **changes: Any) -> str:
        place = {name: value for name in ("subfolder", "revision") if (value := getattr(self._origin, name))}
        return self._loading(self._origin.path, **place, **as_config_arguments(self._origin.settings | changes))

    def _check_trains(self, trained: Layout, expected: Mapping[str, Any], exactly: bool) -> None:
        strays = [key for key, info in trained.items() if key not in expected or expected[key].shape != info.shape]
        if strays := strays + [key for key in expected if exactly and key not in trained]:
            raise UsageError(
                f"{self._name} could not be saved for the stock loader, which knows {some_of(strays, 2)} otherwise. "
                "Put new layers in a model of their own; beside a LoRA, train whole ones by modules_to_save."
            )


class WholeModel(_OfALibrary):
    kind = "model"

    def __init__(self, name: str, origin: Origin, base: Stored, trained: Layout, config: dict[str, Any], spec: Spec):
        super().__init__(name, origin, base, spec)
        self._config = config
        self._check_trains(trained, base.module.state_dict(), exactly=False)
        precision = base.stored_precision if spec.export.dtype == "auto" else spec.export.dtype
        self._aliases = {key for key in trained if base.aliases_of(key)[0] != key}
        self._export = ModelExport(base, trained.keys() - self._aliases, precision, spec.train.precision)
        self.layout = self._export.layout

    def write(self, folder: Path, values: Stream) -> None:
        self._export.write(folder, ((key, value) for key, value in values if key not in self._aliases))
        amend_config(folder, **self._config)
        self._copy_side_files(folder)
        self._export.check_stock_loader(folder)

    def python(self, folder: Path) -> str:
        return self._loading(str(folder))


class PeftAdapter(_OfALibrary):
    kind = "adapter"

    def __init__(
        self,
        name: str,
        origin: Origin,
        base: Pretrained,
        trained: Layout,
        lora: dict[str, Any],
        config: dict[str, Any],
        spec: Spec,
    ) -> None:
        """`config` has what the task changed in the base's config, such as a classifier's labels."""
        super().__init__(name, origin, base, spec)
        self._config = {key: value for key, value in config.items() if key != "architectures"}
        # peft's Auto class reads the first two keys, and a merge reads all three.
        base_class = {"base_model_class": origin.model_class, "parent_library": "transformers", "config": self._config}
        settings = lora_config(lora, lora_dropout=lora["lora_dropout"], auto_mapping=base_class)
        component = adapted_component(base, adapt(base.module, settings))
        self._check_trains(trained, _trainable(base.module), exactly=True)
        base_name = origin.path if is_hub_id(origin.path) else str(base.folder)
        precision = "fp32" if spec.export.dtype == "auto" else spec.export.dtype
        self._export = PeftExport(base, component, precision, base_name, origin.revision, spec.train.precision)
        self.layout = self._export.layout

    def write(self, folder: Path, values: Stream) -> None:
        self._export.write(folder, ((PEFT_PREFIX + key, value) for key, value in values))
        self._copy_side_files(folder)
        self._export.check_stock_loader(folder)

    def python(self, folder: Path) -> str:
        adapting = f"{self._name} = PeftModel.from_pretrained({self._name}, {str(folder)!r})"
        return f"from peft import PeftModel\n{self._loading_the_base(**self._config)}\n{adapting}"


class DiffusersLora(_OfALibrary):
    """Its keys begin with the model's name, so a pipeline's `load_lora_weights` takes that of a `unet`."""

    kind = "LoRA"

    def __init__(self, name: str, origin: Origin, base: Stored, trained: Layout, lora: dict[str, Any], spec: Spec):
        super().__init__(name, origin, base, spec)
        if not hasattr(base.module, "load_lora_adapter"):
            raise UsageError(f"diffusers loads no LoRA into a {origin.model_class}. Train {name} in full.")
        inject_adapter_in_model(lora_config(lora), base.module)
        self._check_trains(trained, {key: own for key, own in _trainable(base.module).items() if "lora_" in key}, True)
        wanted = ("r", "lora_alpha", "target_modules", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora")
        self._settings = {f"{name}.{key}": lora[key] for key in wanted if lora.get(key)}
        dtype = PRECISIONS.get(spec.export.dtype, torch.float32)
        self._keys = {key: f"{name}.{key}".replace(f".{ADAPTER}.", ".") for key in trained}
        self.layout = {self._keys[key]: info._replace(dtype=dtype) for key, info in trained.items()}

    def lost_of(self, buffers: Stream) -> list[str]:
        """Those that training has changed. diffusers loads nothing but LoRA layers from the file."""
        return [name for name, value in buffers if self._base.is_new_value(name_in_base(name), value)]

    def write(self, folder: Path, values: Stream) -> None:
        path, stream = folder / LORA_FILE, ((self._keys[key], value) for key, value in values if key in self._keys)
        metadata = {"lora_adapter_metadata": json.dumps(self._settings)}
        verify_tensors(path, self.layout, write_tensors(path, self.layout, stream, math.inf, metadata))
        model, saved = self._base.rebuilt().module, Source(folder, (LORA_FILE,))
        model.load_lora_adapter(folder, prefix=self._name, weight_name=LORA_FILE, adapter_name=ADAPTER)
        loaded = model.state_dict()
        if lost := [
            n for n, key in self._keys.items() if n not in loaded or not loaded[n].equal(saved.read(key).float())
        ]:
            raise VerificationError(f"the stock loader loses or changes {some_of(lost, 3)}")

    def python(self, folder: Path) -> str:
        arguments = f"{str(folder)!r}, prefix={self._name!r}, weight_name={LORA_FILE!r}"
        return f"{self._loading_the_base()}\n{self._name}.load_lora_adapter({arguments})"


def _trainable(module: torch.nn.Module) -> dict[str, torch.nn.Parameter]:
    return {name: own for name, own in module.named_parameters(remove_duplicate=False) if own.requires_grad}


class CustomExport:
    """One model is saved in the result's folder itself, and several each in a folder of its name."""

    def __init__(
        self,
        spec: Spec,
        notes: dict[str, Any],
        progress: Progress,
        untrained: Mapping[str, Untrained] | None = None,
        bases: Sequence[Stored] = (),
    ) -> None:
        self.notes, self._spec, self._bases = notes, spec, bases
        self._formats = {name: self._format(name, own, progress, untrained) for name, own in notes["models"].items()}
        self.bytes = sum(size_of(own.layout) + SIDE_FILE_BYTES for own in self._formats.values())

    @classmethod
    def of(cls, spec: Spec, models: CustomModels) -> "CustomExport":
        """Call it before the models are partitioned."""
        in_engine = {own: name for name, own in nn.ModuleDict(models.modules).named_parameters() if own.requires_grad}
        notes, untrained = {}, {}
        for name, module in models.modules.items():
            tensors = {key: own for key, own in module.state_dict(keep_vars=True).items() if torch.is_tensor(own)}
            parameters = module.named_parameters(remove_duplicate=False)
            if not (trained := {key: [in_engine[own], list(own.shape)] for key, own in parameters if own in in_engine}):
                continue
            if module in models.loaded:
                notes[name] = {"trained": trained} | _of_a_library(models.loaded[module])
            elif hasattr(module, "save_pretrained"):
                raise UsageError(f"{name} trains, so it must come from `load`. If it is new, save it first.")
            else:
                rest = {key: own for key, own in tensors.items() if key not in trained}
                # A checkpoint has no frozen parameter, and no buffer that is still as a stored model's files have it.
                is_whole = not any(isinstance(own, nn.Parameter) or own in models.readers for own in rest.values())
                notes[name] = {"trained": trained, "is_whole": is_whole}
                untrained[name] = {key: (TensorInfo.of(own), _reader(own, models)) for key, own in rest.items()}
        saved = {inner for name in notes for inner in models.modules[name].modules()}
        bases = [loaded.stored for module, loaded in models.loaded.items() if module in saved]
        return cls(spec, {"model": "", "models": notes, "identity": models.identity()}, Progress(), untrained, bases)

    def base_identity(self) -> str:
        """Each base that the export reads has been checked on its own."""
        return self.notes["identity"]

    def bases(self) -> dict[str, Callable[[], str]]:
        return {str(base.folder): partial(_identity_now, base) for base in self._bases}

    def save(self, trained: Stream, places: Places, facts: dict[str, Any], progress: Progress) -> list[Result]:
        progress.stage(f"Saving and verifying {places.model}")
        models = self.notes["models"]
        parameters = {name for own in models.values() for name, _ in own["trained"].values()}
        buffers, trained = split_buffers(trained, parameters)
        results, shares = [], _Shares(trained, models)
        with staged(places.model) as draft:
            for name, own in self._formats.items():
                part = name * (len(self._formats) > 1)
                (draft / part).mkdir(exist_ok=True)
                if isinstance(own, DiffusersLora) and (lost := own.lost_of(_of_model(name, buffers))):
                    progress.note(
                        f"Training has changed the buffers {some_of(lost)} of {name}, and a LoRA of diffusers can't "
                        f"hold them. So the result computes with the base's. To save them, train {name} in full."
                    )
                own.write(draft / part, itertools.chain(_of_model(name, buffers), shares.of(name)))
                python = own.python(final := places.model / part)
                if (origin := self.notes["models"][name].get("origin")) and not is_hub_id(origin["path"]):
                    hide_config_paths(draft / part)
                write_card(draft / part, places.model, {}, f"Fine-tuned {own.kind}", facts, python)
                results.append(Result(str(final), own.kind, len(own.layout), size_of(own.layout), own.verified, python))
        return results

    def _format(
        self, name: str, notes: dict[str, Any], progress: Progress, untrained: Mapping[str, Untrained] | None
    ) -> Format:
        spec = self._spec
        trained = {key: TensorInfo(tuple(shape), torch.float32) for key, (_, shape) in notes["trained"].items()}
        if "origin" not in notes:
            if untrained is None and not notes["is_whole"]:
                progress.note(f"A checkpoint lacks the frozen weights of {name}. Load that with strict=False.")
            return StateDict(name, trained, (untrained or {}).get(name, {}), spec)
        origin = Origin(**notes["origin"])
        base = origin.open(torch.float32, spec.model.trust_remote_code, progress)
        if identity_of(base.files) != notes["identity"]:
            raise UsageError(f"{base.folder} is not the model that {name} began from. Give that with --base.")
        if not notes["lora"]:
            return WholeModel(name, origin, base, trained, notes["config"], spec)
        if isinstance(base, Pretrained):
            return PeftAdapter(name, origin, base, trained, notes["lora"], notes["config"], spec)
        return DiffusersLora(name, origin, base, trained, notes["lora"], spec)


class _Shares:
    """Hands one stream, which is in the order of the models, out to them. Only a shared value is kept for later."""

    def __init__(self, stream: Stream, models: dict[str, Any]) -> None:
        self._stream, self._models = iter(stream), models
        self._takers = Counter(name for own in models.values() for name in {n for n, _ in own["trained"].values()})
        self._kept: dict[str, torch.Tensor] = {}

    def of(self, model: str) -> Iterator[tuple[str, torch.Tensor]]:
        keys = defaultdict(list)
        for key, (name, _) in self._models[model]["trained"].items():
            keys[name].append(key)
        while keys:
            name, value = next(((name, self._kept[name]) for name in self._kept if name in keys), None) or next(
                self._stream
            )
            yield from ((key, value) for key in keys.pop(name))
            if self._takers[name] > 1:
                self._kept[name] = value
        if model == list(self._models)[-1]:
            next(self._stream, None)  # its end frees the other ranks


def _of_model(model: str, tensors: dict[str, torch.Tensor]) -> Stream:
    prefix = f"{model}."
    return [(name.removeprefix(prefix), value) for name, value in tensors.items() if name.startswith(prefix)]


def _of_a_library(loaded: LoadedModel) -> dict[str, Any]:
    loaded.check_can_be_saved()
    configs = getattr(module := loaded.stored.module, "peft_config", {})
    if configs and (list(configs) != [ADAPTER] or not lora_layers(module)):
        raise UsageError(f"{loaded.name} has adapters that can't be saved. Give it one LoRA, with peft's default name.")
    commit = commit_of(loaded.stored.folder) if is_hub_id(loaded.origin.path) else None
    notes = {
        "origin": asdict(loaded.origin) | {"revision": commit},
        "identity": identity_of(loaded.stored.files),
        "config": loaded.config_changes(),
        "lora": configs[ADAPTER].to_dict() if configs else None,
    }
    return json.loads(json.dumps(notes, default=sorted))  # peft has sets


def _identity_now(base: Stored) -> str:
    return identity_of(base.files)


def _reader(tensor: torch.Tensor, models: CustomModels) -> Any:
    """A frozen parameter or a buffer, as it is now."""
    return models.readers.get(tensor) or partial(torch.detach, tensor.data)
