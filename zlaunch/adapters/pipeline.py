"""A LoRA on parts of a diffusers pipeline: added, and written as the stock loaders read it."""

import difflib
import json
import math
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

import torch
from peft import LoraConfig, inject_adapter_in_model, set_peft_model_state_dict
from torch import nn

from zlaunch.adapters.lora import ADAPTER, ends_in, lora_layers
from zlaunch.adapters.saved import ADAPTER_FILE, DoesNotFit, SavedAdapter, lora_config
from zlaunch.errors import UsageError, some_of
from zlaunch.models.pipeline import PipelineFolder
from zlaunch.models.stored import Stored
from zlaunch.registry import EVERY_LINEAR_LAYER
from zlaunch.spec.schema import LoraSpec
from zlaunch.tensors.stream import LORA_FILE, PRECISIONS, Layout, Source, Stream, TensorInfo, known_shapes, streamed
from zlaunch.tensors.writer import VerificationError, verify_tensors, write_tensors

_KEY = "lora.targets"


def add_loras(models: Mapping[str, nn.Module], lora: LoraSpec, seed: int) -> None:
    """Only layers whose weights require grad can get one. Afterwards, only the LoRA requires grad."""
    layers = {part: _adaptable(model) for part, model in models.items()}
    every = [name for own in layers.values() for name in own]
    for target in lora.targets:
        if target != EVERY_LINEAR_LAYER and not any(ends_in(name, target) for name in every):
            known = sorted({_ending(name) for name in every})
            guess = "".join(f"Did you mean {close}? " for close in difflib.get_close_matches(target, known, 1))
            raise UsageError(f"no layer that trains is named {target}. {guess}There are {some_of(known, 40)}.", _KEY)
    for part, own in layers.items():
        if lora.targets == [EVERY_LINEAR_LAYER]:
            chosen = [name for name, layer in own.items() if isinstance(layer, nn.Linear)]
        else:
            chosen = [name for name in own if any(ends_in(name, target) for target in lora.targets)]
        if not chosen:
            known = sorted({_ending(name) for name in own})
            raise UsageError(f"none of them is a layer of the {part}. Add some of {some_of(known, 40)}.", _KEY)
        add_lora_to(models[part], chosen, lora, seed, has_values=not known_shapes())


def add_lora_to(model: nn.Module, layers: list[str], lora: LoraSpec, seed: int, has_values: bool = True) -> None:
    torch.manual_seed(seed)
    config = LoraConfig(r=lora.rank, lora_alpha=lora.alpha, lora_dropout=lora.dropout, target_modules=layers)
    inject_adapter_in_model(config, model, low_cpu_mem_usage=not has_values)
    for parameter in model.parameters():
        if parameter.is_meta:  # zeros, which take no time or memory, and can still be saved as a trial
            torch.utils.swap_tensors(parameter, nn.Parameter(torch.zeros(()).expand(parameter.shape)))


def has_layer(model: nn.Module, target: str) -> bool:
    return any(ends_in(name, target) for name in _adaptable(model))


class LoraExport:
    """One file for `load_lora_weights`, and a peft adapter for each part that this call does not reach."""

    def __init__(
        self, base: PipelineFolder, models: Mapping[str, Stored], lora: LoraSpec, loadable: Collection[str], dtype: str
    ) -> None:
        self._base, self._models, self._lora = base, models, lora
        self._layers = {part: list(own) for part, model in models.items() if (own := lora_layers(model.module))}
        self.in_file = [part for part in self._layers if part in loadable]
        self.apart = [part for part in self._layers if part not in loadable]
        self.layout: Layout = {
            f"{part}.{name}".replace(f".{ADAPTER}.", "."): TensorInfo(tuple(parameter.shape), PRECISIONS[dtype])
            for part in self._layers
            for name, parameter in models[part].module.named_parameters()
            if parameter.requires_grad
        }

    @staticmethod
    def collect(trained: Stream) -> dict[str, torch.Tensor]:
        """By `layout`'s names. An adapter is small, and goes into several files."""
        return {name.replace(f".{ADAPTER}.", "."): value.detach().cpu() for name, value in trained}

    def write(self, folder: Path, values: Mapping[str, torch.Tensor]) -> None:
        if self.in_file:
            settings = {f"{part}.{key}": value for part in self.in_file for key, value in self._config(part).items()}
            keys = {key: self._stored_key(key) for key in self.layout if key.partition(".")[0] in self.in_file}
            self._write(folder / LORA_FILE, keys, values, {"lora_adapter_metadata": json.dumps(settings)})
        for part in self.apart:
            LoraConfig(**self._config(part), inference_mode=True).save_pretrained(folder / part)
            own = [key for key in self.layout if key.startswith(f"{part}.")]
            keys = {key: f"base_model.model{key.removeprefix(part)}" for key in own}
            self._write(folder / part / ADAPTER_FILE, keys, values, {})

    def load_with_stock_loader(self, folder: Path, values: Mapping[str, torch.Tensor]) -> dict[str, Stored]:
        """Weightless copies of the adapted parts, with the saved LoRA on them."""
        models = {part: model.rebuilt() for part, model in self._models.items()}
        parts = {part: model.module for part, model in models.items()} | {"scheduler": self._base.load("scheduler")}
        try:
            if self.in_file:
                self._base.assemble(parts).load_lora_weights(folder, weight_name=LORA_FILE, adapter_name=ADAPTER)
            for part in self.apart:
                parts[part].load_adapter(str(folder / part), ADAPTER)
        except (ValueError, RuntimeError, KeyError, IndexError) as error:
            raise VerificationError(f"the stock loader refuses it ({str(error)[:300]})") from error
        loaded = {key: value for part in self._layers for key, value in self._loaded(part, parts[part])}
        expected = {key: values[key].to(info.dtype).float() for key, info in self.layout.items()}
        both = loaded.keys() & expected.keys()
        if lost := sorted((loaded.keys() | expected.keys()) - {k for k in both if loaded[k].equal(expected[k])}):
            raise VerificationError(f"the stock loader loses or changes {some_of(lost, 3)}")
        return {part: models[part] for part in self._layers}

    def _loaded(self, part: str, model: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
        for name, layer in lora_layers(model).items():
            if layer.scaling[ADAPTER] != (self._lora.alpha or 0) / self._lora.rank:
                raise VerificationError(f"the stock loader scales {part}.{name} by {layer.scaling[ADAPTER]}")
            yield f"{part}.{name}.lora_A.weight", layer.lora_A[ADAPTER].weight.float()
            yield f"{part}.{name}.lora_B.weight", layer.lora_B[ADAPTER].weight.float()

    def _write(
        self, path: Path, keys: dict[str, str], values: Mapping[str, torch.Tensor], metadata: dict[str, str]
    ) -> None:
        layout = {stored: self.layout[key] for key, stored in keys.items()}
        stream = ((stored, values[key]) for key, stored in keys.items())
        verify_tensors(path, layout, write_tensors(path, layout, stream, float("inf"), metadata))

    def _config(self, part: str) -> dict[str, object]:
        """Without it, diffusers takes alpha to equal the rank. Few keys, so that an older peft knows them all."""
        return {"r": self._lora.rank, "lora_alpha": self._lora.alpha, "target_modules": self._layers[part]}

    @staticmethod
    def _stored_key(key: str) -> str:
        """transformers 5 dropped the `text_model` level of a CLIP. Files keep it, and diffusers reads them so."""
        part, _, name = key.partition(".")
        return f"{part}.text_model.{name}" if part.startswith("text_encoder") and name.startswith("encoder.") else key


def _adaptable(model: nn.Module) -> dict[str, nn.Module]:
    layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, nn.Linear | nn.Conv2d)}
    return {name: layer for name, layer in layers.items() if layer.weight.requires_grad}


def _ending(name: str) -> str:
    parts = name.split(".")
    return ".".join(parts[-2:] if parts[-1].isdigit() else parts[-1:])


# MERGED weights.saved_lora: A pipeline's LoRA in a folder, put on unloaded parts by the stock loaders, which know the
# community's key names.

DENOISERS = ("unet", "transformer")


def adapted_parts(base: PipelineFolder, folder: Path) -> dict[str, Stored]:
    """`folder` has a LoRA file, a peft adapter of the denoiser, or one in a subfolder for each part."""
    names = [name for name in base.parts if name in DENOISERS or name.startswith("text_encoder")]
    models = {name: base.model(name, torch.float32) for name in names}
    modules = {name: model.module for name, model in models.items()}
    apart = {name: folder if name in DENOISERS else folder / name for name in names}
    files = [path for path in (folder / LORA_FILE, *(own / ADAPTER_FILE for own in apart.values())) if path.exists()]
    try:
        if folder / LORA_FILE in files:
            pipeline = base.assemble(modules | {"scheduler": base.load("scheduler")})
            pipeline.load_lora_weights(folder, weight_name=LORA_FILE, adapter_name=ADAPTER)
        for name, own in apart.items():
            if own / ADAPTER_FILE in files:
                inject_adapter_in_model(lora_config(SavedAdapter(own).settings), modules[name])
                set_peft_model_state_dict(modules[name], dict(streamed(Source(own, (ADAPTER_FILE,)))))
    except (ValueError, RuntimeError, KeyError, IndexError, AttributeError) as error:
        raise DoesNotFit(f"the LoRA does not fit this pipeline: {' '.join(str(error).split())[:300]}") from error

    loaded = [value for model in modules.values() for name, value in model.named_parameters() if "lora_" in name]
    layouts = [Source(path.parent, (path.name,)).layout for path in files]
    stored = sum(math.prod(info.shape) for own in layouts for key, info in own.items() if not key.endswith("alpha"))
    if not loaded or any(value.is_meta for value in loaded) or sum(value.numel() for value in loaded) < stored:
        raise DoesNotFit("the LoRA does not fit this pipeline: the stock loader leaves some of it out.")
    return {name: model for name, model in models.items() if lora_layers(model.module)}


def rank_and_alpha(models: dict[str, Stored]) -> tuple[int, float]:
    layers = [layer for model in models.values() for layer in lora_layers(model.module).values()]
    shapes = {(layer.r[ADAPTER], round(layer.scaling[ADAPTER] * layer.r[ADAPTER], 9)) for layer in layers}
    if len(shapes) > 1 or any(layer.lora_variant or layer.lora_bias[ADAPTER] for layer in layers):
        raise UsageError(
            "its layers differ in rank or alpha, or have DoRA or biases, and a diffusion run trains one plain LoRA. "
            "Merge it with zlaunch export --merge, and train on that pipeline."
        )
    ((rank, alpha),) = shapes
    return rank, int(alpha) if alpha == int(alpha) else alpha
