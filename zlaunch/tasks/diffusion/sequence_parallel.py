"""`zero.sequence_parallel` for diffusion transformers: each rank of a group holds a part of the latents' tokens.

The tokens are split after the patch embedding and gathered after the last layer, so the loss sees whole latents. Every
rank keeps all of the caption's tokens, which are few. Cross-attention therefore needs no exchange.

diffusers' own context parallelism can't train on counts that don't divide, and has no plan for HunyuanVideo.
"""

import inspect
import re
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from zlaunch.compat.huggingface import reroute_attention
from zlaunch.spec.schema import CONTROLNET
from zlaunch.tasks.diffusion.family import Family
from zlaunch.tasks.sequence_parallel import SequenceGroup


class Argument(NamedTuple):
    """An argument with a value for each token. It may also be None, or lack that dimension."""

    modules: str  # a pattern of their names
    name: str
    dim: int


class Rope(NamedTuple):
    """The module that returns the tokens' rotary embeddings."""

    module: str
    dim: int
    outputs: int = 2  # Any further ones are the caption's.


class TokenLayout(NamedTuple):
    """Where a denoiser has the latents' tokens. All of them leave it through `proj_out`."""

    embedder: str
    attention: str  # a pattern of the names of those in which the tokens see each other
    rope: Rope | None = None
    arguments: tuple[Argument, ...] = ()
    is_text_last: bool = False  # in joint attention

    @property
    def is_joint(self) -> bool:
        """Whether the caption's tokens go through the blocks beside the latents'."""
        return self.attention == _JOINT


_JOINT = r"(single_)?transformer_blocks\.\d+\.attn"
_LIKE_FLUX = TokenLayout("x_embedder", _JOINT, arguments=(Argument("", "img_ids", -2),))
# By the denoiser's class, since a family may inherit from one with another denoiser.
LAYOUTS = {
    "WanTransformer3DModel": TokenLayout(
        "patch_embedding", r"blocks\.\d+\.attn1", Rope("rope", 1), (Argument("", "timestep", 1),)
    ),
    "LTXVideoTransformer3DModel": TokenLayout("proj_in", r"transformer_blocks\.\d+\.attn1", Rope("rope", 1)),
    "HunyuanVideoTransformer3DModel": TokenLayout("x_embedder", _JOINT, Rope("rope", 0), is_text_last=True),
    "QwenImageTransformer2DModel": TokenLayout(
        "img_in", _JOINT, Rope("pos_embed", 0, 1), (Argument(r"transformer_blocks\.\d+", "modulate_index", 1),)
    ),
    "FluxTransformer2DModel": _LIKE_FLUX,
    "Flux2Transformer2DModel": _LIKE_FLUX,
    "BriaTransformer2DModel": _LIKE_FLUX,
    "LongCatImageTransformer2DModel": _LIKE_FLUX,
    "OvisImageTransformer2DModel": _LIKE_FLUX,
}


def layout_of(denoiser: nn.Module) -> TokenLayout:
    return LAYOUTS[type(denoiser).__name__]


def obstacle_in(family: Family, denoiser: nn.Module) -> str | None:
    """Why the tokens of this family's denoiser can't be split, if so."""
    if CONTROLNET in family.trainable_parts:
        return "a ControlNet can't be split over ranks"
    if type(denoiser).__name__ not in LAYOUTS:
        return f"the {family.denoiser} of {family.name} can't be split over ranks"
    return None


class TokenSplit:
    """Hooks a denoiser, whose passes are then split over `group`.

    Gradient checkpointing runs the blocks again, so `group` must stay as it is until the backward pass has ended.
    """

    def __init__(self, denoiser: nn.Module) -> None:
        self.group = SequenceGroup()
        self._layout = layout = layout_of(denoiser)
        self._tokens = 0  # of this pass, on all ranks together
        self._exchanges = 0  # so far in this pass
        self._attentions = named_modules(denoiser, layout.attention)
        for attention in self._attentions:
            reroute_attention(attention.processor, torch.compiler.disable(self._attend))
        for argument in layout.arguments:
            for module in named_modules(denoiser, argument.modules):
                place = list(inspect.signature(type(module).forward).parameters).index(argument.name) - 1
                module.register_forward_pre_hook(partial(self._split_argument, argument, place), with_kwargs=True)
        if layout.rope:
            denoiser.get_submodule(layout.rope.module).register_forward_hook(partial(self._split_rope, layout.rope))
        denoiser.get_submodule(layout.embedder).register_forward_hook(self._split_tokens)
        denoiser.get_submodule("proj_out").register_forward_hook(self._gather_tokens)

    def _own(self, whole: Tensor, dim: int) -> Tensor:
        """A copy of this rank's part. A view would keep the whole alive."""
        return self.group.split(whole, dim).clone() if self.group.size > 1 else whole

    def _split_argument(
        self, argument: Argument, place: int, _module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        whole = args[place] if place < len(args) else kwargs.get(argument.name)
        if whole is None or whole.ndim <= argument.dim:
            return args, kwargs
        part = self._own(whole, argument.dim)
        if place < len(args):
            return (*args[:place], part, *args[place + 1 :]), kwargs
        return args, kwargs | {argument.name: part}

    def _split_rope(self, rope: Rope, _module: nn.Module, _args: Any, outputs: Any) -> tuple[Tensor, ...]:
        return *(self._own(whole, rope.dim) for whole in outputs[: rope.outputs]), *outputs[rope.outputs :]

    def _split_tokens(self, _module: nn.Module, _args: Any, tokens: Tensor) -> Tensor:
        dim = 1
        if tokens.ndim > 3:  # A convolution gives (batch, channel, frame, y, x), which the denoiser flattens anyway.
            tokens, dim = tokens.flatten(2), 2
        self._tokens = tokens.shape[dim]
        self._exchanges = 0
        return self._own(tokens, dim)

    def _gather_tokens(self, _module: nn.Module, _args: Any, part: Tensor) -> Tensor:
        if self.group.size == 1:
            return part
        if self._exchanges != len(self._attentions):  # The others saw only this rank's tokens, with no error.
            raise RuntimeError(f"only {self._exchanges} of {len(self._attentions)} attentions exchanged their tokens")
        return self.group.gather(part, 1, self.group.sizes(self._tokens))

    def _attend(
        self, attend: Callable[..., Tensor], query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None
    ) -> Tensor:
        """The states are (batch, tokens, heads, width). Their tokens are this rank's, and any of the caption."""
        group = self.group
        if group.size == 1:
            return attend(query, key, value, mask)
        self._exchanges += 1
        sizes = group.sizes(self._tokens)
        if self._layout.is_joint:
            return self._attend_jointly(attend, (query, key, value), mask, sizes)
        return group.to_tokens(attend(*group.to_heads(query, key, value, sizes), mask), query.shape[2], sizes)

    def _attend_jointly(
        self, attend: Callable[..., Tensor], states: tuple[Tensor, ...], mask: Tensor | None, sizes: list[int]
    ) -> Tensor:
        """Each rank brings a part of the caption too, so that it counts once. The order of the keys doesn't matter."""
        group = self.group
        own = sizes[group.rank]
        _, length, heads, _ = states[0].shape
        text_sizes = group.sizes(length - own)
        joint_sizes = [text + latent for text, latent in zip(text_sizes, sizes, strict=True)]

        def apart(joint: Tensor, dim: int) -> tuple[Tensor, ...]:
            if self._layout.is_text_last:
                return joint.split([own, length - own], dim)[::-1]
            return joint.split([length - own, own], dim)

        if mask is not None:  # It is (batch, 1, 1, keys), and hides only the caption's padding.
            of_text, of_latents = apart(mask, 3)
            pairs = zip(of_text.split(text_sizes, 3), sizes, strict=True)
            mask = torch.cat([m for text, size in pairs for m in (text, of_latents[..., :1].expand(-1, 1, 1, size))], 3)
        parts = (apart(joint, 1) for joint in states)
        query, key, value = (torch.cat([group.split(text, 1), latents], 1) for text, latents in parts)
        attended = group.to_tokens(attend(*group.to_heads(query, key, value, joint_sizes), mask), heads, joint_sizes)
        text, latents = attended.split([text_sizes[group.rank], own], 1)
        text = group.gather(text, 1, text_sizes)
        return torch.cat([latents, text] if self._layout.is_text_last else [text, latents], 1)


def named_modules(denoiser: nn.Module, pattern: str) -> list[Any]:
    return [module for name, module in denoiser.named_modules() if re.fullmatch(pattern, name)]
