"""What ComfyUI reads of a diffusion family. Each family has its own as `Family.comfyui`."""

from typing import NamedTuple, Self

NO_LAYER = r"(?!)"
EVERY_LAYER = r""
TWO_CLIPS = ("lora_te1", "lora_te2")


class Architecture(NamedTuple):
    """A family as ComfyUI and other UIs know it."""

    modelspec: str  # its name in the ModelSpec metadata
    kohya: str  # and in kohya's
    encoders: tuple[str, ...] = ("lora_te",)  # what a LoRA's keys begin with, for each text encoder in turn
    unnamed: str = NO_LAYER  # a pattern of the denoiser's layers that ComfyUI does not know by diffusers' names
    ignored: str = ""  # a `part.layer` that ComfyUI loads and does not run
    renamed: str = NO_LAYER  # a pattern of the original keys that a LoRA must spell as ComfyUI's own model does
    settings: str = ""  # what ComfyUI can't tell from the weights, as JSON for the header of a single file
    spiece_model: str = ""  # the tokenizer's file, where ComfyUI takes it from the text encoder's single file
    is_open_clip: bool = False  # whether a checkpoint has the text encoder under OpenCLIP's keys
    has_lora: bool = True  # whether ComfyUI takes its LoRA
    has_single_file: bool = True  # whether ComfyUI or diffusers is known to read its whole denoiser back

    @classmethod
    def unknown(cls, pipeline_class: str) -> Self:
        name = pipeline_class.removesuffix("Pipeline").lower()
        return cls(name, name, has_lora=False, has_single_file=False)


def decoder_prefix(name: str) -> str:
    """What a LoRA's keys begin with for a language model, by ComfyUI's name for it."""
    return f"text_encoders.{name}.transformer.model"
