"""The activation memory of a pipeline: traced, or else guessed."""

import math
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import nn

from zlaunch.data.images.decode import Crop, Size
from zlaunch.models.component import Component
from zlaunch.models.trace import Trace, trace_memory
from zlaunch.tasks.base import CPU, Activations
from zlaunch.tasks.diffusion.cache import CAPTIONS_AT_ONCE, images_at_once
from zlaunch.tasks.diffusion.dataset import ImageDataset, ImageExample
from zlaunch.tasks.diffusion.family import VAE
from zlaunch.tasks.diffusion.models import CachedOutputs, PipelineModels
from zlaunch.tasks.diffusion.samples import sample_requests

GUESS_MARGIN = 1.5  # for the norms and activation functions between the layers that are counted
VAE_BYTES = 2500  # for each pixel: four fp32 maps of 128 channels, and some to spare


def traced_activations(
    pipeline: PipelineModels, components: dict[str, Component], cached: Collection[str], dataset: ImageDataset
) -> Activations:
    """The activations for the largest bucket and the longest caption. The `cached` parts run only before step 1."""
    spec = pipeline.spec
    sizes = [dataset.buckets[at] for at in sorted(set(dataset.bucket_of))]
    # Buckets of one resolution have nearly one area, and some models pad an image that is not square.
    width, height = size = max(sizes, key=lambda size: math.prod(size) * (1 if size[0] == size[1] else 1.1))
    growth = max(map(math.prod, sizes)) / (width * height)
    pixels = torch.zeros(3, height, width)
    captions = set(dataset.captions())
    caption = max(sorted(captions), key=len)
    outputs: CachedOutputs = {}

    def trace(work: Callable[[], Any], *names: str) -> Trace:
        return trace_memory(work, [components[name] for name in names], pipeline.dtype)

    def run(name: str) -> None:
        count = at_once[name]
        with torch.no_grad():
            if name == VAE:
                output = pipeline.posteriors([pixels] * count, CPU)[0]
            else:
                output = pipeline.encode(name, [caption] * count, CPU)[0]
        outputs[name] = {key: torch.ones(value.shape, dtype=value.dtype) for key, value in output.items()}

    def decode() -> None:
        vae = pipeline.models[VAE]
        latents = outputs[VAE]["mean"][None]
        with torch.no_grad():
            vae.decode(latents.unsqueeze(2) if pipeline.family.takes_frames else latents)

    images = min(images_at_once(size), len(dataset.images) * (2 if spec.data.flip else 1))
    at_once = dict.fromkeys(cached, min(CAPTIONS_AT_ONCE, len(captions) + 1)) | {VAE: images}
    once = {name: _peak(trace(partial(run, name), name)) for name in {*cached, VAE}}
    noise = torch.zeros_like(outputs[VAE]["mean"])
    encoded = {name: outputs[name] for name in at_once}
    example = ImageExample(Crop(size, size), caption, encoded, None, 1, 0.5, noise, noise)
    running = components.keys() - cached | {VAE}
    step = Activations.of(trace(lambda: pipeline.loss([example], CPU), *running), width * height)
    encoding = 0 if VAE in cached else once[VAE] // (images * width * height)  # before the denoiser holds anything
    once[VAE] = math.ceil(once[VAE] * growth)

    @cache
    def drawing() -> tuple[int, int]:
        """The peaks of decoding and of denoising. Guidance runs the denoiser on two at once."""
        denoising = trace(torch.no_grad()(lambda: pipeline.loss([example], CPU)), *running)
        return trace(decode, VAE).peak, denoising.peak + _peak(denoising)

    def to_draw(drawn: Size | None) -> int:
        scale = (math.prod(drawn) if drawn else (spec.data.largest_resolution or width) ** 2) / (width * height)
        decoding, denoising = drawing()
        return math.ceil(max(decoding * scale, denoising * max(1, scale)))  # A smaller image has as long a prompt.

    return replace(
        step,
        kept=max(step.kept, encoding),
        checkpointed=max(step.checkpointed or 0, encoding),
        encoding={name: once[name] for name in cached},
        precompute=max(to_draw(None), once[VAE]) if spec.data.prior and spec.data.prior.count else 0,
        sampling=max((to_draw(request.size) for request in sample_requests(spec)), default=0),
    )


def guessed_activations(pipeline: PipelineModels, components: dict[str, Component], cause: str) -> Activations:
    """A cautious guess: that every layer of the denoiser keeps its input and output for each patch of the latents."""
    family = pipeline.family
    denoiser = components[family.denoiser]
    tokens_a_pixel = 1 / family.patch**2 + family.length / (pipeline.spec.data.largest_resolution or 1) ** 2
    scale = tokens_a_pixel * pipeline.dtype.itemsize * GUESS_MARGIN
    blocks = [widths for widths in map(_widths, denoiser.blocks()) if widths]
    kept = sum(_widths(denoiser.module)) * scale
    checkpointed = (sum(map(min, blocks)) + 2 * max(map(sum, blocks), default=0)) * scale
    return Activations(math.ceil(max(kept, VAE_BYTES)), math.ceil(max(checkpointed, VAE_BYTES)), guessed=cause)


def _peak(trace: Trace) -> int:
    """The peak of a pass with no gradients, with the weight that it has dequantized."""
    return trace.peak + trace.of_weights_checkpointed


def _widths(module: nn.Module) -> list[int]:
    linear = [one.in_features + one.out_features for one in module.modules() if isinstance(one, nn.Linear)]
    return linear + [one.in_channels + one.out_channels for one in module.modules() if isinstance(one, nn.Conv2d)]
