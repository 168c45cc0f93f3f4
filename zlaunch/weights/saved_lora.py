"""A pipeline's LoRA in a folder, put on unloaded parts by the stock loaders, which know the community's key names."""

import math
from pathlib import Path

import torch
from peft import inject_adapter_in_model, set_peft_model_state_dict

from zlaunch.errors import UsageError
from zlaunch.weights.lora import ADAPTER, lora_layers
from zlaunch.weights.pipeline import PipelineFolder
from zlaunch.weights.saved_adapter import ADAPTER_FILE, DoesNotFit, SavedAdapter, lora_config
from zlaunch.weights.source import LORA_FILE, Source
from zlaunch.weights.stored import Stored
from zlaunch.weights.tensors import streamed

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
