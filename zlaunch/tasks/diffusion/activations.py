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
    family = pipeline.family
    sizes = [dataset.buckets[at] for at in sorted(set(dataset.bucket_of))]
    width, height = size = _costliest(sizes)
    captions = set(dataset.captions())
    caption = max(sorted(captions), key=len)
    running = components.keys() - cached | {VAE}
    embeddings: CachedOutputs = {}

    def trace(work: Callable[[], Any], *names: str) -> Trace:
        return trace_memory(work, [components[name] for name in names], pipeline.dtype)

    @torch.no_grad()
    def encode(name: str) -> None:
        outputs = pipeline.encode(name, [caption] * min(CAPTIONS_AT_ONCE, len(captions) + 1), CPU)[0]
        embeddings[name] = {key: torch.ones(value.shape, dtype=value.dtype) for key, value in outputs.items()}

    def latents_of(size: Size) -> torch.Tensor:
        return torch.ones(family.latent_channels, size[1] // family.vae_scale, size[0] // family.vae_scale)

    def loss(size: Size) -> torch.Tensor:
        ones = latents_of(size)
        encoded = embeddings | {VAE: {"mean": ones, "deviation": ones}}
        return pipeline.loss([ImageExample(Crop(size, size), caption, encoded, None, 1, 0.5, ones, ones)], CPU)

    @cache
    @torch.no_grad()
    def drawing(size: Size) -> int:
        latents = latents_of(size)[None, :, None] if family.takes_frames else latents_of(size)[None]
        decoding = trace(partial(pipeline.models[VAE].decode, latents), VAE)
        denoising = trace(partial(loss, size), *running)
        return max(decoding.peak, denoising.peak + _peak(denoising))  # Guidance runs the denoiser on two at once.

    encoding = {name: _peak(trace(partial(encode, name), name)) for name in cached if name != VAE}
    images = min(images_at_once(size), len(dataset.images) * (2 if spec.data.flip else 1))
    of_images = _peak(trace(partial(pipeline.posteriors, [torch.zeros(3, height, width)] * images, CPU), VAE))
    encoding[VAE] = math.ceil(of_images * max(map(math.prod, sizes)) / (width * height))
    step = Activations.of(trace(partial(loss, size), *running), width * height)
    least = 0 if VAE in cached else of_images // (images * width * height)  # before the denoiser holds anything
    side = spec.data.largest_resolution or width
    drawn = [request.size or (side, side) for request in sample_requests(spec)]
    return replace(
        step,
        kept=max(step.kept, least),
        checkpointed=max(step.checkpointed or 0, least),
        encoding={name: encoding[name] for name in cached},
        precompute=max(drawing((side, side)), encoding[VAE]) if spec.data.generates_class_images else 0,
        sampling=drawing(_costliest(drawn)) if drawn else 0,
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


def _costliest(sizes: list[Size]) -> Size:
    """Buckets of one resolution have nearly one area, and some models pad an image that is not square."""
    return max(sizes, key=lambda size: math.prod(size) * (1 if size[0] == size[1] else 1.1))


def _peak(trace: Trace) -> int:
    """The peak of a pass with no gradients, with the weight that it has dequantized."""
    return trace.peak + trace.of_weights_checkpointed


def _widths(module: nn.Module) -> list[int]:
    linear = [one.in_features + one.out_features for one in module.modules() if isinstance(one, nn.Linear)]
    return linear + [one.in_channels + one.out_channels for one in module.modules() if isinstance(one, nn.Conv2d)]
