"""Chooses the weights that stay quantized under a LoRA: those of `model.quantize`, and those that are stored so."""

import torch
from torch import nn

from zlaunch.adapters.dora import with_magnitudes
from zlaunch.adapters.inject import is_mixer
from zlaunch.errors import UsageError
from zlaunch.models.component import Component
from zlaunch.models.pretrained import Pretrained
from zlaunch.models.quantized import has_plain_experts, quantize
from zlaunch.models.schemes import SCHEMES, Packing
from zlaunch.progress import Progress
from zlaunch.spec import Spec
from zlaunch.tensors.reader import PRECISIONS


def quantized(spec: Spec, base: Pretrained, component: Component, progress: Progress) -> Component:
    """The component with the frozen weights of its text model quantized, if the spec or the stored model asks."""
    stored = base.quantization
    asked = SCHEMES[spec.model.quantize] if spec.model.quantize else None
    if stored and (not spec.lora or spec.export.merge):
        result = "merged model" if spec.lora else "result"
        progress.note(f"The base is stored in {stored.scheme.name}. The {result} is saved dequantized, and is larger.")
    if not spec.lora or not (stored or asked):
        return component
    # Those who made such a base chose which of its layers to spare.
    is_small_enough = bool(stored and asked and stored.scheme.bits <= asked.bits)
    if stored and asked:
        effect = "keeps its layers as they are" if is_small_enough else "rounds its weights a second time"
        progress.note(f"The base is stored in {stored.scheme.name}, so model.quantize: {asked.name} {effect}.")
    candidates = _candidates(base, PRECISIONS[spec.train.precision])
    unpacked = []

    def packing_of(weight: torch.Tensor) -> Packing | None:
        if weight not in candidates:
            return None
        name = component.origins[weight]
        kept = base.stored_packing(name)
        may_round = asked and (weight.ndim == 2 or spec.model.quantize_experts)
        if is_small_enough:
            may_round = may_round and not kept and (base.is_stored_quantized(name) or weight.ndim == 3)
        if asked and may_round:
            return Packing(asked)
        if not kept and base.is_stored_quantized(name):
            unpacked.append(weight.numel())
        return kept

    packed = quantize(component, packing_of, spec.launch.device)
    if unpacked:
        progress.note(
            f"{sum(unpacked):,} weights can't stay as they are stored, and are held dequantized. "
            "model.quantize would round them again, to save memory."
        )
    if asked and not spec.model.quantize_experts and has_plain_experts(packed.module):
        progress.note("The fused experts stay as they are, since model.quantize_experts is false.")
    if asked and not packed.quantized:
        raise UsageError("this model has no frozen linear layer that can be quantized. Remove it.", "model.quantize")
    return with_magnitudes(packed)


def description(component: Component) -> str:
    return ", and ".join(f"{count:,} frozen parameters in {name}" for name, count in component.quantized.items())


def _candidates(base: Pretrained, dtype: torch.dtype) -> set[nn.Parameter]:
    """Towers stay as they are, as do layers that are kept in fp32 and those whose kernels read their weights."""
    model = base.module
    stacks = nn.ModuleList([model.get_decoder(), *([model.get_encoder()] if model.config.is_encoder_decoder else ())])
    mixers = nn.ModuleList(filter(is_mixer, model.modules()))
    in_mixers = {weight for weight in mixers.parameters() if weight.ndim == 2}  # Jamba has experts in them.
    return {weight for weight in stacks.parameters() if weight.dtype == dtype} - in_mixers
