"""What a conversion must know of each diffusion family, since it opens no model. Layers have diffusers' names."""

from dataclasses import dataclass

ATTENTION = ("to_q", "to_k", "to_v", "to_out.0")
JOINT_ATTENTION = (*ATTENTION, "add_q_proj", "add_k_proj", "add_v_proj", "to_add_out")
CLIP_ATTENTION = ("q_proj", "k_proj", "v_proj", "out_proj")
CLIP_BLOCKS = r"encoder\.layers\."
CLIP_ATTENTION_BLOCKS = r"encoder\.layers\.\d+\.self_attn\."


@dataclass(frozen=True)
class Family:
    pipeline: str  # the class, as in `tasks.diffusion.families.FAMILIES`
    # Patterns for the layers in the denoiser's transformer blocks, in its attention, and in diffusers' FeedForward.
    blocks: str = r"transformer_blocks\."
    attention: str = r"\.attn\d?\."
    feed_forward: str | None = r"\.ff(_context)?\."
    clips: tuple[str, ...] = ()  # the text encoders that other tools train
    denoiser: str = "transformer"
    is_flow: bool = True
    embeds_guidance: bool = False


_TWO_CLIPS = ("text_encoder", "text_encoder_2")

SD = Family("StableDiffusionPipeline", r"\.attentions\.", clips=("text_encoder",), denoiser="unet", is_flow=False)
SDXL = Family("StableDiffusionXLPipeline", r"\.attentions\.", clips=_TWO_CLIPS, denoiser="unet", is_flow=False)
SD3 = Family("StableDiffusion3Pipeline", clips=_TWO_CLIPS)
FLUX = Family("FluxPipeline", clips=("text_encoder",), embeds_guidance=True)
FLUX2 = Family("Flux2Pipeline", feed_forward=None, embeds_guidance=True)
KLEIN = Family("Flux2KleinPipeline", feed_forward=None)
CHROMA = Family("ChromaPipeline")
QWEN_IMAGE = Family("QwenImagePipeline", feed_forward=r"\.(img|txt)_mlp\.")
Z_IMAGE = Family("ZImagePipeline", r"^layers\.", r"\.attention\.", r"\.feed_forward\.")
LUMINA2 = Family("Lumina2Pipeline", r"^(layers|noise_refiner|context_refiner)\.", feed_forward=None)
HIDREAM = Family("HiDreamImagePipeline", r"_stream_blocks\.", feed_forward=None)
SANA = Family("SanaPipeline", feed_forward=None)
AURA_FLOW = Family("AuraFlowPipeline", feed_forward=None)
ERNIE = Family("ErnieImagePipeline", r"^layers\.", r"\.self_attention\.", None)
KREA2 = Family("Krea2Pipeline", feed_forward=None)
LONGCAT = Family("LongCatImagePipeline")
IDEOGRAM = Family("Ideogram4Pipeline", r"^layers\.", r"\.attention\.", None)

SHIFT_BY_RESOLUTION = (FLUX, QWEN_IMAGE)  # Their schedulers do so, except schnell's.
# These have a token for each 16 x 16 pixels.
LATENTS_LIKE_FLUX = (FLUX, CHROMA, SD3, LUMINA2, HIDREAM, Z_IMAGE, AURA_FLOW, LONGCAT)
WITHOUT_NEGATIVE_PROMPT = (FLUX, FLUX2, IDEOGRAM)
