"""Which of a pipeline's weights may be quantized: the linear layers in the blocks of its denoiser and text encoders."""

import re

import torch

from zlaunch.errors import UsageError
from zlaunch.models.component import Component
from zlaunch.models.schemes import SCHEMES, Scheme
from zlaunch.progress import Progress
from zlaunch.spec import Spec
from zlaunch.tasks.diffusion.family import VAE, Family
from zlaunch.tasks.diffusion.models import PipelineModels
from zlaunch.tasks.quantization import with_quantized_weights

# The first block's modulation scales the latents as they come in. Rounded, it is known to make Qwen-Image grainy.
FIRST_MODULATION = re.compile(r"^transformer_blocks\.0\.(\w+_mod|norm\w*)\.")


def scheme_of(spec: Spec, family: Family, part: str) -> Scheme | None:
    """What `model.quantize` asks of this part."""
    is_covered = spec.model.quantize_encoders if part in family.encoders else part != VAE
    return SCHEMES[spec.model.quantize] if spec.model.quantize and is_covered else None


def quantized(pipeline: PipelineModels, progress: Progress) -> dict[str, Component]:
    """The parts, with their frozen weights quantized where the spec or the stored part asks."""
    spec = pipeline.spec
    packed = {}
    for part, stored in pipeline.stored.items():
        candidates = set() if part == VAE else _candidates(pipeline, part)
        asked = scheme_of(spec, pipeline.family, part)
        packed[part] = with_quantized_weights(spec, stored, stored.component(), candidates, asked, progress, part)
        packed[part].is_whole = part in pipeline.family.whole_parts
    if spec.model.quantize and not any(component.quantized for component in packed.values()):
        raise UsageError("this model has no frozen linear layer that can be quantized. Remove it.", "model.quantize")
    return packed


def _candidates(pipeline: PipelineModels, part: str) -> set[torch.Tensor]:
    """Adapters stay as they are, as do the layers that their class keeps in fp32."""
    stored = pipeline.stored[part]
    weights = filter(stored.has_tensor, stored.module.parameters())
    return {
        weight
        for weight in weights
        if weight.dtype == pipeline.dtype and not FIRST_MODULATION.match(stored.name_of(weight))
    }
