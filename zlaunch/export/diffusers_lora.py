"""A diffusers LoRA: the file that `load_lora_weights` reads."""

import json
import math
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from zlaunch.adapters.lora_files import (
    LOADER_ERRORS,
    LORA_SETTINGS,
    add_lora_file,
    is_lokr_file,
    lora_file_of,
    stock_parts,
    unused_alphas,
)
from zlaunch.adapters.methods import ADAPTER, adapter_layers, is_adapter_tensor, method_of
from zlaunch.adapters.saved import ADAPTER_FILE, PEFT_PREFIX, name_in_base
from zlaunch.errors import some_of
from zlaunch.export.peft import PeftFormat
from zlaunch.export.result import STOCK_LOADER, Format
from zlaunch.models.component import trainable
from zlaunch.models.stored import StoredModel
from zlaunch.noise_levels import HIGH_NOISE, LOW_NOISE, NOISE_LEVEL_KEY, NOISE_LEVELS
from zlaunch.spec.schema import DENOISERS, LoraSpec
from zlaunch.tensors.reader import LORA_FILE, PRECISIONS, TensorInfo, TensorStream, WeightFiles, WeightLayout
from zlaunch.tensors.writer import VerificationError, save_tensors

if TYPE_CHECKING:
    from zlaunch.models.pipeline import PipelineFolder  # It imports diffusers.


class DiffusersLoraFormat(Format):
    """Writes a diffusers LoRA from tensors that have their final keys, each of which begins with a part's name.

    `settings` has each part's peft config. Without one, diffusers takes alpha to equal the rank.
    """

    kind = "LoRA"
    library = "diffusers"

    def __init__(self, layout: WeightLayout, settings: Mapping[str, dict[str, Any]], metadata: dict[str, str]) -> None:
        self.layout = layout
        flat = {f"{part}.{key}": value for part, config in settings.items() for key, value in config.items()}
        self._metadata = metadata | {LORA_SETTINGS: json.dumps(flat)} if settings else metadata

    def write(self, folder: Path, values: TensorStream) -> None:
        save_tensors(
            folder / LORA_FILE, self.layout, values, math.inf, self._metadata, verbatim=unused_alphas(self.layout)
        )

    def loading(self, path: Path) -> list[str]:
        is_low_noise = self._metadata.get(NOISE_LEVEL_KEY) == NOISE_LEVELS[LOW_NOISE]
        if is_lokr_file(self.layout):  # Few pipelines take one, and every denoiser does.
            return _into_denoiser(path, self.layout, LOW_NOISE if is_low_noise else None)
        # A second call would get a name of its own, under which `set_adapters` finds only half of the LoRA.
        options = f", adapter_name={ADAPTER!r}" if NOISE_LEVEL_KEY in self._metadata else ""
        options += ", load_into_transformer_2=True" if is_low_noise else ""
        return [f"pipeline.load_lora_weights({str(path)!r}, weight_name={LORA_FILE!r}{options})"]


class ModelLora(DiffusersLoraFormat):
    """The LoRA of one diffusers model. Its keys begin with `name`, so a pipeline takes that of a `unet`."""

    checks = STOCK_LOADER

    def __init__(
        self,
        name: str,
        base: StoredModel,
        trained: WeightLayout,
        lora: dict[str, Any],
        precision: str,
        base_loading: list[str],
    ) -> None:
        self._name = name
        self._base = base
        self._base_loading = base_loading
        layout = {_key(name, key): info._replace(dtype=PRECISIONS[precision]) for key, info in trained.items()}
        wanted = ("r", "lora_alpha", "target_modules", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora")
        super().__init__(layout, {name: {key: lora[key] for key in wanted if lora.get(key)}}, {})

    def lost_buffers(self, buffers: TensorStream) -> list[str]:
        """The buffers that training has changed. diffusers loads nothing but LoRA layers from the file."""
        return [name for name, value in buffers if self._base.is_new_value(name_in_base(name), value)]

    def write(self, folder: Path, values: TensorStream) -> None:
        renamed = ((_key(self._name, name), value) for name, value in values)
        super().write(folder, ((key, value) for key, value in renamed if key in self.layout))

    def check_stock_loader(self, folder: Path) -> None:
        model = self._base.rebuilt().module
        model.load_lora_adapter(folder, prefix=self._name, weight_name=LORA_FILE, adapter_name=ADAPTER)
        saved = WeightFiles(folder, (LORA_FILE,))
        _check_loaded(_adapter_tensors({self._name: model}), {key: saved.read(key) for key in self.layout})

    def loading(self, path: Path) -> list[str]:
        arguments = f"{str(path)!r}, prefix={self._name!r}, weight_name={LORA_FILE!r}"
        return [*self._base_loading, f"{self._name}.load_lora_adapter({arguments})"]


class PipelineLora(Format):
    """The LoRA of a pipeline: one file for `load_lora_weights`, and a peft adapter for each part that this misses.

    That loader fills one denoiser from a file, so Wan 2.2's second has a file of its own, with the keys of a first.
    """

    kind = DiffusersLoraFormat.kind
    library = "diffusers"
    checks = STOCK_LOADER

    def __init__(
        self,
        base: "PipelineFolder",
        models: Mapping[str, StoredModel],
        lora: LoraSpec,
        precision: str,
        base_loading: Sequence[str],
    ) -> None:
        self._base = base
        self._models = models
        self._base_loading = base_loading
        modules = {part: model.module for part, model in models.items()}
        layers = {part: adapter_layers(module) for part, module in modules.items()}
        method = method_of(lora)
        settings = {part: method.saved_settings(lora, layers[part]) for part in models if layers[part]}
        self._scales = _scales(modules)
        self.layout = {
            _key(part, name): TensorInfo(tuple(parameter.shape), PRECISIONS[precision])
            for part in settings
            for name, parameter in trainable(models[part].module).items()
        }
        self._loadable = [] if lora.method == "lokr" else stock_parts(base.pipeline_class, modules)
        self._apart = [part for part in settings if part not in (*base.noise_levels, *self._loadable)]
        self._files: dict[Path, Format] = {}
        for denoiser, level in base.noise_levels.items():
            file = lora_file_of(denoiser)
            if parts := [part for part in settings if self._file_of(part) == file]:
                configs = {HIGH_NOISE if part == LOW_NOISE else part: settings[part] for part in parts}
                mark = {NOISE_LEVEL_KEY: level} if level else {}
                self._files[file] = DiffusersLoraFormat(self._stored_layout(parts), configs, mark)
        for part in self._apart:
            config = method.config_class(**settings[part], inference_mode=True)
            self._files[Path(part, ADAPTER_FILE)] = PeftFormat(self._stored_layout([part]), config)

    def collect(self, trained: TensorStream) -> dict[str, torch.Tensor]:
        """The values of `layout`, from those named `part.parameter`. An adapter is small, and has several files."""
        renamed = ((_key(*name.split(".", 1)), value) for name, value in trained)
        return {key: value.detach().cpu() for key, value in renamed if key in self.layout}

    def write(self, folder: Path, values: TensorStream) -> None:
        collected = self.collect(values)
        for file, form in self._files.items():
            (folder / file).parent.mkdir(exist_ok=True)
            stream = ((self._stored_key(key), value) for key, value in collected.items() if self._file_of(key) == file)
            form.write((folder / file).parent, stream)

    def check_stock_loader(self, folder: Path) -> None:
        parts = {part: model.rebuilt().module for part, model in self._models.items()}
        scheduler = self._base.load("scheduler")
        try:
            for file in (file for file in self._files if file.name == LORA_FILE):
                add_lora_file(self._base.assemble(parts | {"scheduler": scheduler}), folder / file)
            for part in self._apart:
                parts[part].load_adapter(str(folder / part), ADAPTER)
        except LOADER_ERRORS as error:
            raise VerificationError(f"the stock loader refuses it ({str(error)[:300]})") from error
        for name, scale in _scales(parts).items():
            if scale != self._scales.get(name, scale):
                raise VerificationError(f"the stock loader scales {name} by {scale}")
        files = {file: WeightFiles(folder / file.parent, (file.name,)) for file in self._files}
        saved = {key: files[self._file_of(key)].read(self._stored_key(key)) for key in self.layout}
        _check_loaded(_adapter_tensors(parts), saved, exactly=True)

    def loading(self, path: Path) -> list[str]:
        in_file = []
        for file, form in self._files.items():
            if file.name == LORA_FILE:
                is_stock = self._loadable or is_lokr_file(form.layout)
                in_file += form.loading(path / file.parent) if is_stock else _into_denoiser(path, form.layout)
        apart = [f"pipeline.{part}.load_adapter({str(path / part)!r})" for part in self._apart]
        return [*self._base_loading, *in_file, *apart]

    def _file_of(self, key: str) -> Path:
        part = key.partition(".")[0]
        return Path(part, ADAPTER_FILE) if part in self._apart else lora_file_of(part)

    def _stored_key(self, key: str) -> str:
        part, _, name = key.partition(".")
        if part in self._apart:
            return PEFT_PREFIX + name
        if part == LOW_NOISE:
            return f"{HIGH_NOISE}.{name}"
        # transformers 5 dropped the `text_model` level of a CLIP. Files keep it, and diffusers reads them so.
        return f"{part}.text_model.{name}" if part.startswith("text_encoder") and name.startswith("encoder.") else key

    def _stored_layout(self, parts: Collection[str]) -> WeightLayout:
        return {self._stored_key(key): info for key, info in self.layout.items() if key.partition(".")[0] in parts}


def _into_denoiser(path: Path, keys: Collection[str], denoiser: str | None = None) -> list[str]:
    """The line that loads the file without the pipeline's help, if the denoiser has any of these keys."""
    parts = [part for part in DENOISERS if any(key.startswith(f"{part}.") for key in keys)]
    return [
        f"pipeline.{denoiser or part}.load_lora_adapter({str(path)!r}, prefix={part!r}, weight_name={LORA_FILE!r})"
        for part in parts
    ]


def _key(part: str, parameter: str) -> str:
    """Files leave out the adapter's name."""
    return f"{part}.{parameter}".replace(f".{ADAPTER}.", ".").removesuffix(f".{ADAPTER}")


def _scales(parts: Mapping[str, nn.Module]) -> dict[str, float]:
    return {name: layer.scaling[ADAPTER] for name, layer in adapter_layers(nn.ModuleDict(parts)).items()}


def _adapter_tensors(parts: Mapping[str, nn.Module]) -> dict[str, torch.Tensor]:
    named = ((part, *item) for part, model in parts.items() for item in model.state_dict().items())
    return {_key(part, name): value for part, name, value in named if is_adapter_tensor(name)}


def _check_loaded(loaded: dict[str, torch.Tensor], saved: dict[str, torch.Tensor], exactly: bool = False) -> None:
    lost = [key for key, value in saved.items() if key not in loaded or not loaded[key].float().equal(value.float())]
    # Wan's loader gives zeros to the layers that read the first frame, if the LoRA leaves those out.
    lost += [key for key, value in loaded.items() if exactly and key not in saved and (value.is_meta or value.any())]
    if lost:
        raise VerificationError(f"the stock loader loses or changes {some_of(sorted(lost), 3)}")
