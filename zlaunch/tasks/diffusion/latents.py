"""Latents as a transformer's tokens: 2 x 2 patches and their positions. Also values that broadcast over latents."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pixel_shuffle, pixel_unshuffle

from zlaunch.tensors.upload import upload


def predict_on_patches(model: Any, noisy: Tensor, references: Sequence[Tensor] = (), **inputs: Any) -> Tensor:
    """Calls a denoiser that takes patches and their positions as FLUX.1 does, and gives latents back."""
    latents = [noisy, *references]
    places = upload(patch_positions(latents), noisy.device, noisy.dtype)
    return unpatchify(model(hidden_states=patchify_all(latents), img_ids=places, **inputs).sample, noisy)


def patchify(latents: Tensor) -> Tensor:
    """Turns latents into a sequence with a token for each 2 x 2 patch."""
    return pixel_unshuffle(latents, 2).flatten(2).transpose(1, 2)


def patchify_all(latents: Sequence[Tensor]) -> Tensor:
    """One sequence for an image and its references."""
    return torch.cat(list(map(patchify, latents)), dim=1) if len(latents) > 1 else patchify(latents[0])


def unpatchify(tokens: Tensor, like: Tensor) -> Tensor:
    """The latents of the first image in a sequence. The tokens of its references are dropped."""
    grid = patch_grid(like)
    return pixel_shuffle(tokens[:, : math.prod(grid)].transpose(1, 2).unflatten(2, grid), 2)


def patch_positions(latents: Sequence[Tensor], spacing: int = 1) -> Tensor:
    """The time, row and column of each token of `patchify_all`. The images lie `spacing` apart in time."""
    grids = (positions(1, *patch_grid(one)) for one in latents)
    return torch.cat([grid + torch.tensor([number * spacing, 0, 0]) for number, grid in enumerate(grids)])


def patch_grid(latents: Tensor) -> tuple[int, int]:
    return latents.shape[2] // 2, latents.shape[3] // 2


def positions(*extents: int) -> Tensor:
    """The coordinates of each cell of a grid, with the last axis running fastest."""
    return torch.cartesian_prod(*map(torch.arange, extents))


def per_channel(values: Any, like: Tensor) -> Tensor:
    return torch.as_tensor(values).to(like, non_blocking=True).view(1, -1, *[1] * (like.ndim - 2))


def per_example(values: Tensor, like: Tensor) -> Tensor:
    return values.view(-1, *[1] * (like.ndim - 1))
