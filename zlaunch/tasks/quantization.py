"""Chooses the frozen weights that stay quantized: those of `model.quantize`, and those that are stored so."""

from collections import Counter
from collections.abc import Container, Iterable

import torch

from zlaunch.models.component import Component, trains
from zlaunch.models.quantized import quantize
from zlaunch.models.schemes import Packing, Scheme
from zlaunch.models.stored import StoredModel
from zlaunch.progress import Progress
from zlaunch.spec import Spec

OWN_KEY = "model.quantize"  # A model that another key quantizes, such as a teacher, is in no result.


def with_quantized_weights(
    spec: Spec,
    base: StoredModel,
    component: Component,
    candidates: Container[torch.Tensor],
    asked: Scheme | None,
    progress: Progress,
    name: str = "base",
    key: str = OWN_KEY,
) -> Component:
    """The component with its frozen `candidates` quantized, if `asked` or stored so. Notes call the model `name`."""
    stored = base.quantization
    is_saved = trains(component.module) if spec.trains_controlnet else not spec.lora or spec.export.merge
    if stored and is_saved and key == OWN_KEY:
        result = "merged model" if spec.lora else "result"
        progress.note(
            f"The {name} is stored in {stored.scheme.name}. The {result} is saved dequantized, and is larger."
        )
    if not (stored or asked) or (not spec.lora and trains(component.module)):
        return component
    # Those who made such a base chose which of its layers to spare.
    is_small_enough = bool(stored and asked and stored.scheme.bits <= asked.bits)
    if stored and asked:
        effect = "keeps its layers as they are" if is_small_enough else "rounds its weights a second time"
        progress.note(f"The {name} is stored in {stored.scheme.name}, so {key}: {asked.name} {effect}.")
    unpacked = []

    def packing_of(weight: torch.Tensor) -> Packing | None:
        if weight not in candidates:
            return None
        origin = component.origins[weight]
        kept = base.stored_packing(origin)
        may_round = asked and (weight.ndim == 2 or spec.model.quantize_experts)
        if is_small_enough:
            may_round = may_round and not kept and (base.is_stored_quantized(origin) or weight.ndim == 3)
        if asked and may_round:
            return Packing(asked)
        if not kept and base.is_stored_quantized(origin):
            unpacked.append(weight.numel())
        return kept

    packed = quantize(component, packing_of, spec.launch.device)
    if unpacked:
        progress.note(
            f"{sum(unpacked):,} weights can't stay as they are stored, and are held dequantized. "
            f"{key} would round them again, to save memory."
        )
    return packed


def description(components: Iterable[Component]) -> str:
    counts = sum((Counter(component.quantized) for component in components), Counter[str]())
    return ", and ".join(f"{count:,} frozen parameters in {name}" for name, count in counts.most_common())
