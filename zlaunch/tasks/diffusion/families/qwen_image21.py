"""Qwen-Image 2.1, whose tokens are single latents and whose VAE has an alpha channel."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from zlaunch.compat import patched
from zlaunch.data.images.decode import Size
from zlaunch.export.architecture import Architecture
from zlaunch.models.miniature import WIDTH, Settings, small_transformer
from zlaunch.models.pipeline import PipelineFolder
from zlaunch.tasks.diffusion.conditioning import Conditioning, ControlRule
from zlaunch.tasks.diffusion.encoders import LanguageModelEncoder, TextEncoder
from zlaunch.tasks.diffusion.families.qwen_image import QwenImage
from zlaunch.tasks.diffusion.family import SamplerSettings
from zlaunch.tasks.diffusion.qwen_vl import PICTURE, QwenVl
from zlaunch.tasks.diffusion.references import MOST_REFERENCES, TakesReferences, pictures_in

LATENTS_PER_SLOT = 4  # `img_mask` has the text encoder's tokens, each of which stands for 2 x 2 latents.


class QwenImage21(TakesReferences, QwenImage):
    name = "Qwen-Image 2.1"
    takes_patches = False
    control_rule = ControlRule(0, MOST_REFERENCES)
    comfyui = Architecture("qwen-image-2.1", "qwen_image21")

    @classmethod
    def distilled_sampling(cls, base: PipelineFolder) -> SamplerSettings | None:
        sigmas = base.settings.get("sample_sigmas")
        return SamplerSettings(len(sigmas), 1.0) if sigmas else None

    @classmethod
    def sampling_arguments(cls, pipeline: Any, size: Size | None, steps: int, guidance: float) -> dict[str, Any]:
        """A pipeline that has sigmas of its own would pass over the number of steps."""
        has_its_steps = steps == len(pipeline.config.sample_sigmas or ())
        sigmas = {} if has_its_steps else {"sigmas": np.linspace(1, 1 / steps, steps)}
        return super().sampling_arguments(pipeline, size, steps, guidance) | sigmas

    def text_encoders(self) -> list[TextEncoder]:
        stock = self.base.assemble({})
        system = [{"role": "system", "content": [{"type": "text", "text": stock.sys_prompt}]}]
        (skipped,) = stock.processor.apply_chat_template(system, tokenize=True, return_dict=False)
        if self._has_pictures:  # Without any, several captions are encoded at once.
            return [_SeeingQwen3(self.base, self.length, stock.prompt_template_t2i, len(skipped))]
        in_prompt = stock.prompt_template_t2i.format
        return [_Qwen3(self.base, self.length, lambda _, caption: in_prompt(caption or " "), (-1,), len(skipped))]

    def posterior(self, vae: Any, pixels: Tensor) -> tuple[Tensor, Tensor]:
        opaque = pad(pixels, (0, 0, 0, 0, 0, vae.config.in_channels - 3), value=1)
        return super().posterior(vae, opaque)

    def predict(self, model: Any, noisy: Tensor, timesteps: Tensor, given: Conditioning) -> Tensor:
        latents = [*given.latents, noisy]
        states, mask = given.text["prompt_embeds"], given.text["prompt_embeds_mask"]
        *references, target = [one.shape[2] * one.shape[3] for one in latents]
        slots = pad(self._slots(references, states.shape[1]), (0, target // LATENTS_PER_SLOT), value=True)
        unpadded = partial(_as_if_unpadded, mask, target, self.config.axes_dims_rope[0] // 2)
        with model.pos_embed.register_forward_hook(unpadded):
            tokens = model(
                hidden_states=torch.cat([one.flatten(2).transpose(1, 2) for one in latents], dim=1),
                timestep=timesteps / 1000,
                encoder_hidden_states=states,
                encoder_hidden_states_mask=mask,
                img_shapes=[[(1, *one.shape[2:]) for one in latents]] * len(noisy),
                img_mask=slots.to(states.device, non_blocking=True).repeat(len(states), 1),
            ).sample
        return tokens[:, -target:].transpose(1, 2).reshape(noisy.shape)

    def run_pipeline(self, pipeline: Any, arguments: dict[str, Any]) -> Any:
        """The stock call has no argument that says where the references lie in a prompt that comes encoded."""
        references = [one.width * one.height // self.patch**2 for one in pictures_in(arguments)]
        stock = pipeline.encode_prompt

        def encode_prompt(prompt_embeds: Tensor | None, **given: Any) -> Any:
            if prompt_embeds is not None:
                given["image_pad_mask"] = self._slots(references, prompt_embeds.shape[1])[None].to(prompt_embeds.device)
            return stock(prompt_embeds=prompt_embeds, **given)

        with (
            patched(pipeline, "encode_prompt", encode_prompt),
            patched(pipeline.processor.image_processor, "do_resize", _SeeingQwen3.resizes),
        ):
            return super().run_pipeline(pipeline, arguments)

    def adapt_denoiser(self, denoiser: Any) -> None:
        for block in denoiser.transformer_blocks:
            block.attn.forward = partial(_attend_by_row, block.attn.forward)

    def pipeline_options(self) -> dict[str, Any]:
        return {}

    def small_denoiser(self, real: Settings) -> Settings:
        return small_transformer(real, context_in_dim=WIDTH)

    @property
    def patch(self) -> int:
        return self.vae_scale

    @property
    def multiple(self) -> int:
        return 2 * self.vae_scale

    def _slots(self, references: Sequence[int], length: int) -> Tensor:
        """Which of a prompt's states stand for references that have these numbers of latents."""
        if not references:
            return torch.zeros(length, dtype=torch.bool)
        encoder: Any = self.encoders["text_encoder"]
        return encoder.picture_slots([latents // LATENTS_PER_SLOT for latents in references], length)


class _Qwen3(LanguageModelEncoder):
    """The denoiser reads the last layer's output from before the final norm."""

    tokenizer_stem = "processor"
    reads_final_norm = False


class _SeeingQwen3(QwenVl):
    reads_final_norm = False
    resizes = False  # A reference's latents take the places of its tokens, so the two must have one size.

    def _marks(self, pictures: int) -> str:
        return " ".join(f"<image{number + 1}>{PICTURE}" for number in range(pictures))

    def _caption_tokens(self, caption: str) -> list[int]:
        return super()._caption_tokens(caption or " ")


def _as_if_unpadded(
    mask: Tensor | None, target: int, pairs: int, _module: Any, _args: Any, rotations: Tensor
) -> Tensor:
    """The rotary embeddings of each row, with the image at the position that follows that row's own caption.

    The model puts it after the padding, so an example's loss would depend on the other captions in its micro-batch.
    """
    if mask is None:
        return rotations
    by_row = rotations.repeat(len(mask), 1, 1)
    ends = len(rotations) - target - (mask.shape[1] - mask.sum(dim=1))
    by_row[:, -target:, :pairs] = rotations[ends, None, :pairs]
    return by_row


@torch.compiler.disable  # A graph would hold for one batch's rows alone.
def _attend_by_row(attend: Callable[..., Tensor], hidden_states: Tensor, **given: Any) -> Tensor:
    """The stock attention takes one rotary embedding for all of its rows."""
    if given["rotary_emb"].ndim == 2:
        return attend(hidden_states, **given)
    rows = zip(hidden_states, given.pop("rotary_emb"), given.pop("key_valid"), strict=True)
    return torch.cat([attend(row[None], rotary_emb=own, key_valid=valid[None], **given) for row, own, valid in rows])
