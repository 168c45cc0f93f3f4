"""The families, by the pipeline class that model_index.json names."""

from zlaunch.errors import UsageError
from zlaunch.export.architecture import Architecture
from zlaunch.models.pipeline import PipelineFolder
from zlaunch.spec import Spec
from zlaunch.tasks.diffusion.families.aura_flow import AuraFlow
from zlaunch.tasks.diffusion.families.bria import Bria
from zlaunch.tasks.diffusion.families.chroma import Chroma
from zlaunch.tasks.diffusion.families.cogview4 import CogView4
from zlaunch.tasks.diffusion.families.controlnet import CONTROLNETS, check_none_is_asked_for
from zlaunch.tasks.diffusion.families.ernie import ErnieImage
from zlaunch.tasks.diffusion.families.flux import Flux
from zlaunch.tasks.diffusion.families.flux2 import Flux2, Flux2Klein
from zlaunch.tasks.diffusion.families.hidream import HiDream
from zlaunch.tasks.diffusion.families.hunyuan_video import HunyuanVideo
from zlaunch.tasks.diffusion.families.ideogram4 import Ideogram4
from zlaunch.tasks.diffusion.families.kontext import FluxKontext
from zlaunch.tasks.diffusion.families.krea2 import Krea2
from zlaunch.tasks.diffusion.families.longcat import LongCatImage
from zlaunch.tasks.diffusion.families.ltx import Ltx, LtxCondition
from zlaunch.tasks.diffusion.families.lumina2 import Lumina2
from zlaunch.tasks.diffusion.families.ovis import OvisImage
from zlaunch.tasks.diffusion.families.pixart import PixArtSigma
from zlaunch.tasks.diffusion.families.qwen_image import QwenImage
from zlaunch.tasks.diffusion.families.qwen_image21 import QwenImage21
from zlaunch.tasks.diffusion.families.qwen_image_edit import QwenImageEdit, QwenImageEditPlus
from zlaunch.tasks.diffusion.families.sana import Sana
from zlaunch.tasks.diffusion.families.sd import StableDiffusion, StableDiffusionXL
from zlaunch.tasks.diffusion.families.sd3 import StableDiffusion3
from zlaunch.tasks.diffusion.families.sd_inpaint import StableDiffusionInpaint, StableDiffusionXLInpaint
from zlaunch.tasks.diffusion.families.wan import Wan
from zlaunch.tasks.diffusion.families.wan_i2v import WanImageToVideo
from zlaunch.tasks.diffusion.families.z_image import ZImage
from zlaunch.tasks.diffusion.family import Family

FAMILIES: dict[str, type[Family]] = {
    "StableDiffusionPipeline": StableDiffusion,
    "StableDiffusionXLPipeline": StableDiffusionXL,
    "StableDiffusionInpaintPipeline": StableDiffusionInpaint,
    "StableDiffusionXLInpaintPipeline": StableDiffusionXLInpaint,
    "StableDiffusion3Pipeline": StableDiffusion3,
    "FluxPipeline": Flux,
    "FluxKontextPipeline": FluxKontext,
    "Flux2Pipeline": Flux2,
    "Flux2KleinPipeline": Flux2Klein,
    "QwenImagePipeline": QwenImage,
    "QwenImageEditPipeline": QwenImageEdit,
    "QwenImageEditPlusPipeline": QwenImageEditPlus,
    "ZImagePipeline": ZImage,
    "AuraFlowPipeline": AuraFlow,
    "ChromaPipeline": Chroma,
    "ErnieImagePipeline": ErnieImage,
    "HiDreamImagePipeline": HiDream,
    "Krea2Pipeline": Krea2,
    "Lumina2Pipeline": Lumina2,
    "QwenImage21Pipeline": QwenImage21,
    "SanaPipeline": Sana,
    "Ideogram4Pipeline": Ideogram4,
    "CogView4Pipeline": CogView4,
    "OvisImagePipeline": OvisImage,
    "PixArtSigmaPipeline": PixArtSigma,
    "LongCatImagePipeline": LongCatImage,
    "BriaPipeline": Bria,
    "WanPipeline": Wan,
    "WanImageToVideoPipeline": WanImageToVideo,
    "HunyuanVideoPipeline": HunyuanVideo,
    "LTXPipeline": Ltx,
    "LTXConditionPipeline": LtxCondition,
}


def family_of(base: PipelineFolder, spec: Spec, has_controlnet: bool | None = None) -> Family:
    """Unless `has_controlnet` says, a base that takes a ControlNet has one if the data has controls."""
    if base.class_name not in FAMILIES:
        known = ", ".join(f"{family.name} ({name})" for name, family in FAMILIES.items())
        raise UsageError(f"it is a {base.class_name[:100]}. These families can be trained: {known}.", "model.path")
    family = FAMILIES[base.class_name]
    if family in CONTROLNETS and (spec.data.has_controls if has_controlnet is None else has_controlnet):
        return CONTROLNETS[family](base, spec)
    check_none_is_asked_for(spec, family)
    return family(base, spec)


def architecture_of(base: PipelineFolder) -> Architecture:
    """What ComfyUI reads of any pipeline, also of one that can't be trained."""
    return FAMILIES.get(base.class_name, Family).architecture(base)
