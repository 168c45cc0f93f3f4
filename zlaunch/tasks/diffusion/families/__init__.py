"""The families, by the pipeline class that model_index.json names."""

from zlaunch.errors import UsageError
from zlaunch.models.pipeline import PipelineFolder
from zlaunch.spec import Spec
from zlaunch.tasks.diffusion.families.flux import Flux
from zlaunch.tasks.diffusion.families.flux2 import Flux2, Flux2Klein
from zlaunch.tasks.diffusion.families.qwen_image import QwenImage
from zlaunch.tasks.diffusion.families.sd import StableDiffusion, StableDiffusionXL
from zlaunch.tasks.diffusion.families.sd3 import StableDiffusion3
from zlaunch.tasks.diffusion.families.z_image import ZImage
from zlaunch.tasks.diffusion.family import Family

FAMILIES: dict[str, type[Family]] = {
    "StableDiffusionPipeline": StableDiffusion,
    "StableDiffusionXLPipeline": StableDiffusionXL,
    "StableDiffusion3Pipeline": StableDiffusion3,
    "FluxPipeline": Flux,
    "Flux2Pipeline": Flux2,
    "Flux2KleinPipeline": Flux2Klein,
    "QwenImagePipeline": QwenImage,
    "ZImagePipeline": ZImage,
}


def family_of(base: PipelineFolder, spec: Spec) -> Family:
    if base.class_name not in FAMILIES:
        known = ", ".join(f"{family.name} ({name})" for name, family in FAMILIES.items())
        raise UsageError(f"it is a {base.class_name[:100]}. These families can be trained: {known}.", "model.path")
    return FAMILIES[base.class_name](base, spec)
