"""The memory that a pipeline's training holds for each pixel, from a trace of its own models."""

import math
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from zlaunch.data.images.decode import Crop
from zlaunch.models.component import Component
from zlaunch.models.trace import Trace, traced
from zlaunch.tasks.base import Activations
from zlaunch.tasks.diffusion.dataset import ImageDataset, ImageExample
from zlaunch.tasks.diffusion.family import VAE
from zlaunch.tasks.diffusion.models import Cached, PipelineModels
from zlaunch.tasks.diffusion.precompute import CAPTIONS_AT_ONCE, images_at_once

CPU = torch.device("cpu")
GUESS_MARGIN = 1.5  # for the norms and activation functions between the layers that are counted
VAE_BYTES = 2500  # a pixel: four fp32 maps of 128 channels, and some to spare


def activations(
    parts: PipelineModels, components: dict[str, Component], cached: Collection[str], feed: ImageDataset
) -> Activations:
    """For the largest bucket and the longest caption. `cached` names the parts that run only before step 1."""
    try:
        return _traced(parts, components, cached, feed)
    except Exception as error:  # a model's code can fail in any way without its values, and must train all the same
        return _guessed(parts, components, type(error).__name__)


def _guessed(parts: PipelineModels, components: dict[str, Component], cause: str) -> Activations:
    """Cautiously: as if every layer of the denoiser kept its input and output for each of the latent's patches."""
    family, denoiser = parts.family, components[parts.family.denoiser]
    tokens_a_pixel = 1 / family.patch**2 + family.length / (parts.spec.data.resolution or 1) ** 2
    scale = tokens_a_pixel * parts.dtype.itemsize * GUESS_MARGIN
    blocks = [widths for block in denoiser.blocks() if (widths := _widths(block))]
    checkpointed = sum(map(min, blocks)) + 2 * max(map(sum, blocks), default=0)
    kept, checkpointed = (
        math.ceil(max(values * scale, VAE_BYTES)) for values in (sum(_widths(denoiser.module)), checkpointed)
    )
    return Activations(kept, checkpointed, guessed=cause)


def _widths(module: nn.Module) -> list[int]:
    layers = list(module.modules())
    return [one.in_features + one.out_features for one in layers if isinstance(one, nn.Linear)] + [
        one.in_channels + one.out_channels for one in layers if isinstance(one, nn.Conv2d)
    ]


def _traced(
    parts: PipelineModels, components: dict[str, Component], cached: Collection[str], feed: ImageDataset
) -> Activations:
    width, height = size = max((feed.buckets[at] for at in set(feed.bucket_of)), key=lambda size: size[0] * size[1])
    captions, pixels = set(feed.captions()), torch.zeros(3, height, width)
    caption = max(sorted(captions), key=len)
    outputs: Cached = {}

    def trace(work: Callable[[], Any], *names: str) -> Trace:
        return traced(work, [components[name] for name in names], parts.dtype)

    def run(name: str) -> None:
        count = at_once[name]
        with torch.no_grad():
            hollow, *_ = (
                parts.posteriors([pixels] * count, CPU) if name == VAE else parts.encode(name, [caption] * count, CPU)
            )
        outputs[name] = {key: torch.zeros(value.shape, dtype=value.dtype) for key, value in hollow.items()}

    def decode() -> None:
        vae, latents = parts.models[VAE], outputs[VAE]["mean"][None]
        with torch.no_grad():
            vae.decode(latents.unsqueeze(2) if any(isinstance(m, nn.Conv3d) for m in vae.modules()) else latents)

    images = min(images_at_once(size), len(feed.images) * (1 + parts.spec.data.flip))
    at_once = dict.fromkeys(cached, min(CAPTIONS_AT_ONCE, len(captions) + 1)) | {VAE: images}
    once = {name: trace(lambda name=name: run(name), name).peak for name in {*cached, VAE}}  # type: ignore[misc]
    noise = torch.zeros_like(outputs[VAE]["mean"])
    example = ImageExample(
        Crop(size, size), caption, {name: outputs[name] for name in at_once}, None, 1, 0.5, noise, noise
    )
    running = components.keys() - cached | {VAE}
    step = Activations.of(trace(lambda: parts.loss([example], CPU), *running), width * height)
    encoding = 0 if VAE in cached else once[VAE] // (images * width * height)  # before the denoiser holds anything
    prior = parts.spec.data.prior
    drawing = 0
    if parts.spec.eval.prompts or (prior and not prior.path):  # guidance runs the denoiser on two at once
        denoising = trace(torch.no_grad()(lambda: parts.loss([example], CPU)), *running)
        drawing = max(trace(decode, VAE).peak, 2 * denoising.peak)
    return replace(
        step,
        kept=max(step.kept, encoding),
        checkpointed=max(step.checkpointed or 0, encoding),
        precompute=max([drawing, *(once[name] for name in cached)]),
        sampling=drawing if parts.spec.eval.prompts else 0,
    )
