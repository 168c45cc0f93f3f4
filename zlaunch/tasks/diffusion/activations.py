"""The activation memory of a pipeline: traced, or else guessed."""

import inspect
import math
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import nn

from zlaunch.models.component import Component
from zlaunch.models.tiling import tiled_layers
from zlaunch.models.trace import Trace, trace_memory
from zlaunch.tasks.base import CPU, FP32, Activations
from zlaunch.tasks.diffusion.cache import prompts_at_once, views_at_once
from zlaunch.tasks.diffusion.conditioning import Prompt, View
from zlaunch.tasks.diffusion.dataset import ImageDataset, ImageExample, cost_of, index_of_costliest
from zlaunch.tasks.diffusion.family import VAE
from zlaunch.tasks.diffusion.models import CachedOutputs, PipelineModels
from zlaunch.tasks.diffusion.samples import SampleRequest, sample_requests
from zlaunch.tasks.diffusion.sequence_parallel import layout_of, named_modules, obstacle_in

GUESS_MARGIN = 1.5  # for the norms and activation functions between the layers that are counted
DECODED_COPIES = 5  # of a video that is decoded in tiles: the overlapping tiles, their rows, the whole, and its clamp
CROSS_ATTENTION_SHARE = 0.1  # of a latent token's activations, for a caption's token that only gives keys and values
LATENT_COPIES = 8  # in fp32, such as the noise, the target, the prediction and its error
FRAMES_TRACED = 17
VAE_BYTES = 2500  # for each pixel: four fp32 maps of 128 channels, and some to spare


def traced_activations(
    pipeline: PipelineModels, components: dict[str, Component], cached: Collection[str], dataset: ImageDataset
) -> Activations:
    """The activations for the largest bucket and the longest caption. The `cached` parts run only before step 1."""
    spec = pipeline.spec
    family = pipeline.family
    view = dataset.costliest()
    captions = set(dataset.captions())
    caption = max(sorted(captions), key=len)
    prompt = Prompt(caption, family.controls(view).seen)
    running = components.keys() - cached | {VAE}
    embeddings: CachedOutputs = {}

    def trace(work: Callable[[], Any], *names: str) -> Trace:
        return trace_memory(work, [components[name] for name in names], pipeline.dtype)

    @torch.no_grad()
    def encode(name: str) -> None:
        at_once = min(prompts_at_once(family.encoders[name]), len(captions) + 1)
        outputs = pipeline.encode(name, [prompt] * at_once, CPU)[0]
        embeddings[name] = {key: torch.ones(value.shape, dtype=value.dtype) for key, value in outputs.items()}

    def latents_of(view: View) -> torch.Tensor:
        return torch.ones(family.latent_shape(view))

    def loss(view: View) -> torch.Tensor:
        controls = family.controls(view)
        encoded: list[Any] = [
            dict.fromkeys(("mean", "deviation"), latents_of(one)) for one in (view, *controls.encoded)
        ]
        raw = [torch.ones(3, *one.shape) for one in controls.raw]
        ones = latents_of(view)
        return pipeline.loss([ImageExample(view.crop, prompt, embeddings, encoded, raw, 1, 0.5, ones, ones)], CPU)

    @cache
    def encoding_of(shape: tuple[int, ...], at_once: int) -> int:
        piece = shape
        vae = pipeline.models[VAE]
        if family.encodes_in_tiles:  # All tiles take the same, and there may be hundreds.
            tile = (vae.tile_sample_min_num_frames + 1, vae.tile_sample_min_height, vae.tile_sample_min_width)
            piece = tuple(map(min, shape, tile))
        elif family.is_video and hasattr(vae, "clear_cache"):  # With a frame cache, it takes a few frames at a time.
            piece = (min(shape[0], FRAMES_TRACED), *shape[1:])
        other_pixels = 2 * at_once * (_pixel_bytes(shape) - _pixel_bytes(piece))  # The VAE may copy them.
        return _peak(trace(partial(pipeline.posteriors, [torch.zeros(3, *piece)] * at_once, CPU), VAE)) + other_pixels

    def decoding(drawn: View) -> int:
        vae = pipeline.models[VAE]
        latents = latents_of(drawn)[None]
        if not family.is_video:
            return trace(partial(vae.decode, latents.unsqueeze(2) if family.has_video_vae else latents), VAE).peak
        height, width = (side // family.vae_scale for side in (vae.tile_sample_min_height, vae.tile_sample_min_width))
        timestep = [torch.zeros(1)] if vae.config.get("timestep_conditioning") else []
        of_a_tile = trace(partial(vae.decode, latents[..., :height, :width], *timestep), VAE).peak
        return of_a_tile + DECODED_COPIES * _pixel_bytes(drawn.shape)

    @torch.no_grad()
    def drawing(requests: list[SampleRequest]) -> int:
        views = list(map(pipeline.view, requests))
        pictures = [one.shape for drawn in views for one in family.controls(drawn).encoded]
        sizes = [drawn.size for drawn in views]
        costliest = views[index_of_costliest([cost_of(drawn, family) for drawn in views], sizes)]
        denoising = trace(partial(loss, costliest), *running)
        return max(
            decoding(views[index_of_costliest([math.prod(drawn.shape) for drawn in views], sizes)]),
            encoding_of(max(pictures, key=math.prod), 1) if pictures else 0,
            denoising.peak + _peak(denoising),  # Guidance runs the denoiser on two at once.
        )

    encoding = {name: _peak(trace(partial(encode, name), name)) for name in cached if name != VAE}
    images = min(views_at_once(view.shape), len(dataset.images) * (2 if spec.data.flip else 1))
    of_images = encoding_of(view.shape, images)
    cost = cost_of(view, family)
    encoding[VAE] = math.ceil(of_images * int(dataset.examples.sizes.max()) / cost)
    layers = tiled_layers(components[name] for name in running)

    def a_step(tiled_above: float) -> Activations:
        models = [components[name] for name in running]
        return Activations.of(trace_memory(partial(loss, view), models, pipeline.dtype, layers, tiled_above), cost)

    with _caption_lengths(pipeline.denoiser) as lengths:
        step = a_step(tiled_above=math.inf)
    if 0 < step.tile < cost:
        step = replace(step, tiled=a_step(tiled_above=1))
    if not obstacle_in(family, pipeline.denoiser):
        uncached = [name for name in family.encoders if name not in cached]
        of_encoders = sum(trace(partial(pipeline.encode, name, [prompt], CPU), name).checkpointed for name in uncached)
        step = _with_split_costs(step, pipeline, cost, lengths[0], of_encoders)
    is_all_cached = VAE in cached and not dataset.has_random_controls
    least = 0 if is_all_cached else of_images // (images * cost)  # before the denoiser holds anything
    requests = sample_requests(spec, family)
    controls = family.controls(view)
    loaded = [*controls.raw, *(one for one in (view, *controls.encoded) if VAE not in cached or one.is_random)]
    return replace(
        step,
        kept=max(step.kept, least),
        checkpointed=max(step.checkpointed or 0, least),
        floor=least,
        encoding={name: encoding[name] for name in cached},
        precompute=max(drawing([SampleRequest("")]), encoding[VAE]) if spec.data.generates_class_images else 0,
        sampling=drawing(requests) if requests else 0,
        loaded_row=sum(_pixel_bytes(one.shape) for one in loaded),
        loaded_for_encoding=images * _pixel_bytes(view.shape) if VAE in cached else 0,
    )


def guessed_activations(pipeline: PipelineModels, components: dict[str, Component], cause: str) -> Activations:
    """A cautious guess: that every layer of the denoiser keeps its input and output for each patch of the latents."""
    family = pipeline.family
    denoiser = components[pipeline.turns.denoisers[0]]
    tokens_a_pixel = 1 / family.patch**2 + family.length / (pipeline.spec.data.largest_resolution or 1) ** 2
    scale = tokens_a_pixel * pipeline.dtype.itemsize * GUESS_MARGIN
    blocks = [widths for widths in map(_widths, denoiser.blocks()) if widths]
    kept = sum(_widths(denoiser.module)) * scale
    checkpointed = (sum(map(min, blocks)) + 2 * max(map(sum, blocks), default=0)) * scale
    return Activations(math.ceil(max(kept, VAE_BYTES)), math.ceil(max(checkpointed, VAE_BYTES)), guessed=cause)


def _with_split_costs(
    step: Activations, pipeline: PipelineModels, pixels: int, caption_tokens: int, of_encoders: int
) -> Activations:
    """Adds what the plan needs for `zero.sequence_parallel`. The caption and the latents are whole on each rank."""
    family = pipeline.family
    denoiser = pipeline.denoiser
    layout = layout_of(denoiser)
    tokens = pixels / family.patch**2
    of_caption = caption_tokens * (1 if layout.is_joint else CROSS_ATTENTION_SHARE)
    latents = LATENT_COPIES * FP32 * family.latent_channels * pixels / family.vae_scale**2
    undivided = of_caption / (of_caption + tokens) + (latents + of_encoders) / (pixels * (step.checkpointed or 1))
    width = denoiser.config.num_attention_heads * denoiser.config.attention_head_dim
    return replace(
        step,
        undivided=min(1, undivided),
        queries=(tokens + (caption_tokens if layout.is_joint else 0)) * width * pipeline.dtype.itemsize / pixels,
        attention_layers=len(named_modules(denoiser, layout.attention)),
    )


@contextmanager
def _caption_lengths(denoiser: nn.Module) -> Iterator[list[int]]:
    """Notes how many tokens of a caption each pass of a denoiser that can be split is given."""
    lengths: list[int] = []

    def note(_module: nn.Module, args: Any, kwargs: Any) -> None:
        given = inspect.signature(denoiser.forward).bind(*args, **kwargs).arguments
        if torch.is_tensor(states := given.get("encoder_hidden_states")):
            lengths.append(states.shape[1])

    with denoiser.register_forward_pre_hook(note, with_kwargs=True):
        yield lengths


def _pixel_bytes(shape: tuple[int, ...]) -> int:
    return 3 * math.prod(shape) * torch.float32.itemsize


def _peak(trace: Trace) -> int:
    """The peak of a pass with no gradients, with the weight that it has dequantized."""
    return trace.peak + trace.of_weights_checkpointed


def _widths(module: nn.Module) -> list[int]:
    linear = [one.in_features + one.out_features for one in module.modules() if isinstance(one, nn.Linear)]
    return linear + [one.in_channels + one.out_channels for one in module.modules() if isinstance(one, nn.Conv2d)]
