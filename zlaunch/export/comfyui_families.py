"""What ComfyUI reads of each family."""

from typing import NamedTuple

from zlaunch.models.pipeline import PipelineFolder

_OPEN_CLIP_WIDTH = 1024  # ComfyUI knows SD 2 by it.
_NO_LAYER = r"(?!)"
_EVERY_LAYER = r""


class Architecture(NamedTuple):
    """A family as ComfyUI and other UIs know it."""

    modelspec: str  # its name in the ModelSpec metadata
    kohya: str  # and in kohya's
    encoders: tuple[str, ...] = ("lora_te",)  # what a LoRA's keys begin with, for each text encoder in turn
    unnamed: str = _NO_LAYER  # a pattern of the denoiser's layers that ComfyUI does not know by diffusers' names
    ignored: str = ""  # a `part.layer` that ComfyUI loads and does not run
    renamed: str = _NO_LAYER  # a pattern of the original keys that a LoRA must spell as ComfyUI's own model does
    settings: str = ""  # what ComfyUI can't tell from the weights, as JSON for the header of a single file
    has_lora: bool = True  # whether ComfyUI takes its LoRA
    has_single_file: bool = True  # whether ComfyUI or diffusers is known to read its whole denoiser back


def _decoder(name: str) -> str:
    return f"text_encoders.{name}.transformer.model"


_CLIPS = ("lora_te1", "lora_te2")
_FLUX = Architecture("flux-1-dev", "flux1", ("lora_te1", "lora_te3"))
_FLUX2 = Architecture("flux-2", "flux2", unnamed=r"time_guidance_embed|\w+_stream_modulation")
_QWEN = Architecture("qwen-image", "qwen_image", (_decoder("qwen25_7b"),))
_WAN = Architecture("wan", "wan", ("text_encoders.umt5xxl.transformer",), _EVERY_LAYER)
_LTX = Architecture("ltx-video", "ltx_video", ("lora_te1",), _EVERY_LAYER)
SD2 = Architecture("stable-diffusion-v2", "sd_v2")
SD2_INPAINTING = SD2._replace(modelspec="stable-diffusion-v2-inpainting")
_SD2_OF = {"StableDiffusionPipeline": SD2, "StableDiffusionInpaintPipeline": SD2_INPAINTING}
_ARCHITECTURES = {
    "StableDiffusionPipeline": Architecture("stable-diffusion-v1", "sd_v1"),
    "StableDiffusionXLPipeline": Architecture("stable-diffusion-xl-v1-base", "sdxl_base_v1-0", _CLIPS),
    "StableDiffusionInpaintPipeline": Architecture("stable-diffusion-v1-inpainting", "sd_v1"),
    "StableDiffusionXLInpaintPipeline": Architecture(
        "stable-diffusion-xl-v1-base-inpainting", "sdxl_base_v1-0", _CLIPS
    ),
    "StableDiffusion3Pipeline": Architecture(
        "stable-diffusion-3", "sd3", (*_CLIPS, "lora_te3"), ignored="text_encoder.text_projection"
    ),
    "FluxPipeline": _FLUX,
    "FluxKontextPipeline": _FLUX,
    "Flux2Pipeline": _FLUX2,
    "Flux2KleinPipeline": _FLUX2._replace(modelspec="flux-2-klein"),
    "ChromaPipeline": Architecture("chroma", "chroma", ("lora_te1",), r"distilled_guidance_layer"),
    "Lumina2Pipeline": Architecture("lumina-2", "lumina2", (_decoder("gemma2_2b"),), _EVERY_LAYER),
    "ZImagePipeline": Architecture("z-image", "z_image"),
    "HiDreamImagePipeline": Architecture("hidream-i1", "hidream", (*_CLIPS, "lora_te3", _decoder("llama"))),
    "QwenImagePipeline": _QWEN,
    "QwenImageEditPipeline": _QWEN._replace(modelspec="qwen-image-edit"),
    "QwenImageEditPlusPipeline": _QWEN._replace(modelspec="qwen-image-edit-plus"),
    "QwenImage21Pipeline": Architecture("qwen-image-2.1", "qwen_image21"),
    "Krea2Pipeline": Architecture("krea-2", "krea2"),
    "AuraFlowPipeline": Architecture("auraflow", "auraflow", ("text_encoders.pile_t5xl.transformer",)),
    "ErnieImagePipeline": Architecture("ernie-image", "ernie_image"),
    "PixArtSigmaPipeline": Architecture("pixart-sigma", "pixart_sigma", ("lora_te1",)),
    "Ideogram4Pipeline": Architecture("ideogram-4", "ideogram4", unnamed=_EVERY_LAYER, has_single_file=False),
    "WanPipeline": _WAN,
    "WanImageToVideoPipeline": _WAN._replace(modelspec="wan-i2v"),
    "HunyuanVideoPipeline": Architecture(
        "hunyuan-video",
        "hunyuan_video",
        (_decoder("llama"), "lora_te1"),
        _EVERY_LAYER,
        renamed=r"(\w+_in|txt_in\.._embedder)\.(mlp|linear)",
    ),
    "LTXPipeline": _LTX,
    "LTXConditionPipeline": _LTX._replace(settings='{"transformer": {"causal_temporal_positioning": true}}'),
}


def architecture_of(base: PipelineFolder) -> Architecture:
    """A family that has no row gets nothing for ComfyUI."""
    if base.class_name in _SD2_OF and base.config("unet").cross_attention_dim == _OPEN_CLIP_WIDTH:
        return _SD2_OF[base.class_name]
    name = base.class_name.removesuffix("Pipeline").lower()
    return _ARCHITECTURES.get(base.class_name, Architecture(name, name, has_lora=False, has_single_file=False))
