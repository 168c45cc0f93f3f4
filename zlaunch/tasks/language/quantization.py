"""Which of a language model's weights may stay quantized under a LoRA."""

import torch
from torch import nn

from zlaunch.adapters.dora import with_magnitudes
from zlaunch.adapters.inject import is_mixer
from zlaunch.errors import UsageError
from zlaunch.models.component import Component
from zlaunch.models.pretrained import Pretrained
from zlaunch.models.quantized import has_plain_experts
from zlaunch.models.schemes import SCHEMES
from zlaunch.progress import Progress
from zlaunch.spec import Spec
from zlaunch.tasks.quantization import with_quantized_weights
from zlaunch.tensors.reader import PRECISIONS


def quantized(
    spec: Spec,
    base: Pretrained,
    component: Component,
    progress: Progress,
    name: str = "base",
    key: str = "model.quantize",
) -> Component:
    """The component with the frozen weights of its text model quantized, if the spec or the stored model asks."""
    asked = SCHEMES[spec.model.quantize] if spec.model.quantize else None
    candidates = _candidates(base, PRECISIONS[spec.train.precision]) if asked or base.quantization else set()
    packed = with_quantized_weights(spec, base, component, candidates, asked, progress, name, key)
    if asked and not spec.model.quantize_experts and has_plain_experts(packed.module):
        progress.note("The fused experts stay as they are, since model.quantize_experts is false.")
    if asked and not packed.quantized:
        raise UsageError("this model has no frozen linear layer that can be quantized. Remove it.", "model.quantize")
    return with_magnitudes(packed) if packed.quantized else packed


def _candidates(base: Pretrained, dtype: torch.dtype) -> set[nn.Parameter]:
    """Towers stay as they are, as do layers that are kept in fp32 and those whose kernels read their weights."""
    model = base.module
    stacks = nn.ModuleList([model.get_decoder(), *([model.get_encoder()] if model.config.is_encoder_decoder else ())])
    mixers = nn.ModuleList(filter(is_mixer, model.modules()))
    in_mixers = {weight for weight in mixers.parameters() if weight.ndim == 2}  # Jamba has experts in them.
    return {weight for weight in stacks.parameters() if weight.dtype == dtype} - in_mixers
