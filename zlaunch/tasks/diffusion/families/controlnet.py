"""SD, SDXL and FLUX.1 with a ControlNet, which trains while the base stays frozen."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch

from zlaunch.errors import UsageError, some_of
from zlaunch.models.bases import Assembly
from zlaunch.models.controlnet import NewControlNet, controlnet_class, controlnet_pipeline_class, new_settings
from zlaunch.models.pipeline import PipelineFolder
from zlaunch.models.stored import StoredModel
from zlaunch.spec import Spec
from zlaunch.spec.schema import CONTROLNET
from zlaunch.tasks.diffusion.conditioning import AlignedView, Conditioning, ControlRule, Controls, View
from zlaunch.tasks.diffusion.families.flux import Flux
from zlaunch.tasks.diffusion.families.kontext import FOR_KONTEXT
from zlaunch.tasks.diffusion.families.sd import StableDiffusion, StableDiffusionXL
from zlaunch.tasks.diffusion.family import BYPASS, Family
from zlaunch.tasks.diffusion.latents import patchify


class ControlNet(Family):
    """Comes before a base's family among a class's bases. That family's `predict` then calls both models as one."""

    control_rule = ControlRule(1, 1, aligned=True)
    picture_argument = "image"  # the stock pipeline's name for the control
    in_place_of_lora = ""  # for the user who may have meant another job

    def __init__(self, base: PipelineFolder, spec: Spec) -> None:
        if spec.lora:
            raise UsageError(
                "with data.control, this base trains a ControlNet, and that trains in full. Remove it."
                f"{self.in_place_of_lora}",
                "lora",
            )
        if others := [name for name in spec.train.components or () if name != CONTROLNET]:
            raise UsageError(
                f"with data.control, only the {CONTROLNET} trains, and the base stays frozen. Remove {others[0]}.",
                "train.components",
            )
        if spec.train.guidance == BYPASS:
            raise UsageError("a ControlNet always reads the guidance value. Give a number.", "train.guidance")
        super().__init__(base, spec)
        self._is_new = CONTROLNET not in base.parts
        if spec.model.overrides and not self._is_new:
            raise UsageError("it sizes a new ControlNet, and model.parts gives one. Remove it.", "model.overrides")
        self._settings = new_settings(base, spec.model.overrides)

    def residuals(self, controlnet: Any, given: Conditioning, *args: Any, **inputs: Any) -> dict[str, Any]:
        """The denoiser's further arguments. `args` and `inputs` are those that it has without a ControlNet."""
        hint = (given.pixels[0] + 1) / 2  # Unlike a VAE, it reads values from 0 to 1.
        down, middle = controlnet(*args, controlnet_cond=hint, return_dict=False, **inputs)
        return {"down_block_additional_residuals": down, "mid_block_additional_residual": middle}

    def controls(self, view: View) -> Controls:
        return Controls(raw=AlignedView.of(view))

    def with_residuals(self, denoiser: Any, models: Mapping[str, Any], given: Conditioning) -> Callable[..., Any]:
        residuals = partial(self.residuals, models[CONTROLNET], given)
        return lambda *args, **inputs: denoiser(*args, **inputs, **residuals(*args, **inputs))

    def with_new_models(self, stored: dict[str, StoredModel], dtype: torch.dtype) -> dict[str, StoredModel]:
        if self._is_new:
            kind, seed = controlnet_class(self.base), self._spec.train.seed
            stored = stored | {CONTROLNET: NewControlNet(stored[self.denoiser], kind, self._settings, dtype, seed)}
        elif unused := stored[CONTROLNET].unused:
            raise UsageError(
                f"it has {some_of(unused, 3)}, which a plain ControlNet lacks. Give one that is no union.",
                f"model.parts.{CONTROLNET}",
            )
        self.adapt_controlnet(stored[CONTROLNET].module)
        return stored

    def adapt_controlnet(self, controlnet: Any) -> None:
        """Readies the ControlNet for an engine, without changing what it computes."""

    def input_arguments(self, view: View) -> dict[str, Any]:
        return {self.picture_argument: AlignedView.of(view)[0].picture()}

    @property
    def pipeline_class(self) -> Any:
        return controlnet_pipeline_class(self.base)

    @property
    def parts(self) -> list[str]:
        return super().parts if self._is_new else [*super().parts, CONTROLNET]

    @property
    def trainable_parts(self) -> list[str]:
        return [CONTROLNET]


class StableDiffusionControlNet(ControlNet, StableDiffusion):
    name = "SD 1.5/2 ControlNet"


class StableDiffusionXLControlNet(ControlNet, StableDiffusionXL):
    name = "SDXL ControlNet"


class FluxControlNet(ControlNet, Flux):
    name = "FLUX.1 ControlNet"
    picture_argument = "control_image"
    samples_controls = True
    in_place_of_lora = f" {FOR_KONTEXT}"

    def __init__(self, base: PipelineFolder, spec: Spec) -> None:
        if "kontext" in Path(spec.model.denoiser_path).name.lower():  # Its weights have FLUX.1-dev's keys and shapes.
            raise UsageError(
                f"{spec.model.denoiser_path} is named as Kontext, but its pipeline is a FluxPipeline, for which this "
                f"trains a ControlNet. {FOR_KONTEXT} For a ControlNet, rename it.",
                "data.control",
            )
        super().__init__(base, spec)

    def controls(self, view: View) -> Controls:
        return Controls(encoded=AlignedView.of(view))

    def note_on_controls(self) -> str | None:
        if assembly := Assembly.of(self.base.folder):
            place = assembly.places[self.denoiser]
            if place.is_file or self.denoiser in assembly.given:
                return f"This trains a ControlNet. Nothing in {place} tells FLUX.1 from Kontext. {FOR_KONTEXT}"
        return None

    def residuals(self, controlnet: Any, given: Conditioning, *args: Any, **inputs: Any) -> dict[str, Any]:
        double, single = controlnet(*args, controlnet_cond=patchify(given.latents[0]), return_dict=False, **inputs)
        return {"controlnet_block_samples": double, "controlnet_single_block_samples": single}

    def adapt_controlnet(self, controlnet: Any) -> None:
        """For a sample, the stock pipeline hands over the latents of the fp32 VAE as they are."""

        def cast(_module: Any, args: Any, inputs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
            return args, inputs | {"controlnet_cond": inputs["controlnet_cond"].to(inputs["hidden_states"].dtype)}

        controlnet.register_forward_pre_hook(cast, with_kwargs=True)


# By the family of the base.
CONTROLNETS: dict[type[Family], type[Family]] = {
    StableDiffusion: StableDiffusionControlNet,
    StableDiffusionXL: StableDiffusionXLControlNet,
    Flux: FluxControlNet,
}


def check_none_is_asked_for(spec: Spec, family: type[Family]) -> None:
    """Refuses the keys that only a ControlNet has, in a job that trains none."""
    fix = "Add data.control, or remove it." if family in CONTROLNETS else "Remove it: SD, SDXL and FLUX.1 take one."
    asked = {
        "train.components": (CONTROLNET in (spec.train.components or ()), "it names a ControlNet"),
        f"model.parts.{CONTROLNET}": (CONTROLNET in spec.model.parts, "it is the ControlNet to start from"),
        "model.overrides": (bool(spec.model.overrides), "for a pipeline, it sizes a new ControlNet"),
    }
    for key, (is_set, meaning) in asked.items():
        if is_set:
            raise UsageError(f"{meaning}, and this job trains none. {fix}", key)
    if spec.model.quantize and not spec.lora:
        raise UsageError("quantized weights can't train, so it needs a `lora` section. Add one.", "model.quantize")
