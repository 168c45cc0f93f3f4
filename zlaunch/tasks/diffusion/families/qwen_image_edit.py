"""Qwen-Image-Edit, and Edit Plus (2509 and 2511), which takes several pictures."""

from zlaunch.data.images.decode import Size
from zlaunch.tasks.diffusion.conditioning import ControlRule
from zlaunch.tasks.diffusion.encoders import TextEncoder
from zlaunch.tasks.diffusion.families.qwen_image import QwenImage
from zlaunch.tasks.diffusion.qwen_vl import PICTURE, QwenVl
from zlaunch.tasks.diffusion.references import MOST_REFERENCES, TakesReferences


class _OnePicture(QwenVl):
    def _marks(self, pictures: int) -> str:
        return PICTURE


class _NumberedPictures(QwenVl):
    def _marks(self, pictures: int) -> str:
        return "".join(f"Picture {number + 1}: {PICTURE}" for number in range(pictures))

    def _seen_size(self, size: Size) -> Size:
        from diffusers.pipelines.qwenimage import pipeline_qwenimage_edit_plus as stock  # No other family needs it.

        return stock.calculate_dimensions(stock.CONDITION_IMAGE_SIZE, size[0] / size[1])


class QwenImageEdit(TakesReferences, QwenImage):
    name = "Qwen-Image-Edit"
    control_rule = ControlRule(1, 1)
    encoder_class: type[QwenVl] = _OnePicture
    comfyui = QwenImage.comfyui._replace(modelspec="qwen-image-edit")

    def text_encoders(self) -> list[TextEncoder]:
        stock = self.base.assemble({})
        template = stock.prompt_template_encode.replace(PICTURE, "")
        return [self.encoder_class(self.base, self.length, template, stock.prompt_template_encode_start_idx)]


class QwenImageEditPlus(QwenImageEdit):
    name = "Qwen-Image-Edit Plus"
    control_rule = ControlRule(1, MOST_REFERENCES)
    encoder_class = _NumberedPictures
    comfyui = QwenImage.comfyui._replace(modelspec="qwen-image-edit-plus")
