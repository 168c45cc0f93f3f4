"""Readies a pipeline's VAE for the stock pipeline's calls, when that draws a sample."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from zlaunch.tasks.diffusion.family import Family


def ready_for_samples(vae: Any, family: Family) -> None:
    """The VAE is in fp32, whatever the denoiser's type."""
    vae.encode = partial(_encode_in_fp32, vae.encode)
    vae.decode = partial(_decode_in_fp32, vae.decode)
    if vae.config.get("force_upcast"):  # SDXL's inpainting would leave the VAE in the denoiser's type.
        vae.register_to_config(force_upcast=False)
    if family.is_video:
        decode_in_tiles(vae)
    elif family.has_video_vae:
        vae.decoder.register_forward_pre_hook(_without_frame_cache, with_kwargs=True)


def decode_in_tiles(vae: Any) -> None:
    """Whole frames take gigabytes. Encoding stays untiled, so that a sample is conditioned as training is."""
    decode = vae.decode

    def tiled(*args: Any, **options: Any) -> Any:
        vae.enable_tiling()
        try:
            return decode(*args, **options)
        finally:
            vae.disable_tiling()

    vae.decode = tiled


def _encode_in_fp32(encode: Callable[..., Any], pixels: Tensor, *args: Any, **options: Any) -> Any:
    """Most stock pipelines hand over their pictures in the denoiser's type, and pass the latents on uncast."""
    output = encode(pixels.float(), *args, **options)
    if pixels.dtype != torch.float32:
        output.latent_dist = type(output.latent_dist)(output.latent_dist.parameters.to(pixels.dtype))
    return output


def _decode_in_fp32(decode: Callable[..., Any], latents: Tensor, *args: Any, **options: Any) -> Any:
    """Most stock pipelines hand over the latents in the denoiser's type."""
    return decode(latents.float(), *args, **options)


def _without_frame_cache(_decoder: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """A video VAE keeps each convolution's input for the next frame. An image has none, and it takes gigabytes."""
    return args, kwargs | {"feat_cache": None}
