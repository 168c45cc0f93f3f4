"""What a conversion must know of each diffusion family, since it opens no model. Layers have diffusers' names."""

from dataclasses import dataclass, replace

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
    references: range = range(1)  # how many controls an image may have
    first_frames: range = range(1)  # how many pictures a video's sample may have
    frame_stride: int = 0  # A clip has a multiple of this many frames, and one more. 0 for a family of images.
    multiple: int = 1  # of a resolution, where the tools take others too

    @property
    def pictures(self) -> range:
        """How many pictures a sample may have."""
        return self.first_frames if self.frame_stride else self.references


CONTROLNET = "controlnet"
_ONE = range(1, 2)
_ANY = range(11)
_TWO_CLIPS = ("text_encoder", "text_encoder_2")

SD = Family("StableDiffusionPipeline", r"\.attentions\.", clips=("text_encoder",), denoiser="unet", is_flow=False)
SDXL = Family("StableDiffusionXLPipeline", r"\.attentions\.", clips=_TWO_CLIPS, denoiser="unet", is_flow=False)
SD3 = Family("StableDiffusion3Pipeline", clips=_TWO_CLIPS)
FLUX = Family("FluxPipeline", clips=("text_encoder",), embeds_guidance=True)
FLUX2 = Family("Flux2Pipeline", feed_forward=None, embeds_guidance=True, references=_ANY)
KLEIN = Family("Flux2KleinPipeline", feed_forward=None, references=_ANY)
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

KONTEXT = replace(FLUX, pipeline="FluxKontextPipeline", references=range(2))
QWEN_EDIT = replace(QWEN_IMAGE, pipeline="QwenImageEditPipeline", references=_ONE)
QWEN_EDIT_PLUS = replace(QWEN_IMAGE, pipeline="QwenImageEditPlusPipeline", references=_ANY[1:])

WAN = Family("WanPipeline", r"^blocks\.", feed_forward=r"\.ffn\.", frame_stride=4, multiple=16)
WAN_I2V = replace(WAN, pipeline="WanImageToVideoPipeline", first_frames=_ONE)
WAN_5B = replace(WAN, first_frames=range(2), multiple=32)
HUNYUAN_VIDEO = Family("HunyuanVideoPipeline", embeds_guidance=True, frame_stride=4, multiple=16)
LTX = Family("LTXPipeline", frame_stride=8, multiple=32)

KONTEXT_DEV = "black-forest-labs/FLUX.1-Kontext-dev"
WAN22 = "Wan-AI/Wan2.2-T2V-A14B-Diffusers"
WAN22_I2V = "Wan-AI/Wan2.2-I2V-A14B-Diffusers"

# Each family that takes a ControlNet, with the job that trains one.
CONTROLNETS = {base: replace(base, denoiser=CONTROLNET, clips=(), references=_ONE) for base in (SD, SDXL, FLUX)}
FLUX1 = (FLUX, KONTEXT, CONTROLNETS[FLUX])
SHIFT_BY_RESOLUTION = (*FLUX1, QWEN_IMAGE, QWEN_EDIT, QWEN_EDIT_PLUS)  # Their schedulers do so, except schnell's.
# These have a token for each 16 x 16 pixels.
LATENTS_LIKE_FLUX = (*FLUX1, CHROMA, SD3, LUMINA2, HIDREAM, Z_IMAGE, AURA_FLOW, LONGCAT)
WITHOUT_NEGATIVE_PROMPT = (*FLUX1, FLUX2, IDEOGRAM, HUNYUAN_VIDEO)
