"""Tiny inpainting pipelines, and their loss with all that the stock pipeline gives the UNet."""

import inspect

import diffusers
import torch

from tests.support import diffusion_oracle as oracle
from tests.support import pipelines

CLASSES = {"sd": diffusers.StableDiffusionInpaintPipeline, "sdxl": diffusers.StableDiffusionXLInpaintPipeline}


def save(folder, family, is_misnamed=False):
    """With `is_misnamed`, its index names the pipeline for text alone."""
    torch.manual_seed(1234)
    plain = pipelines.FAMILIES[family]()
    plain.vae.register_to_config(latents_mean=None, latents_std=None)
    unet = diffusers.UNet2DConditionModel.from_config(plain.unet.config, in_channels=9)
    options = {"requires_safety_checker": False} if family != "sdxl" else {}
    kind = type(plain) if is_misnamed else CLASSES[family.removesuffix("2")]
    kind(**plain.components | {"unet": unet}, **options).save_pretrained(folder)
    return folder


def given_to_unet(pipeline, image, mask, caption, draws):
    """The arguments of the stock pipeline's call of its UNet."""
    calls = []
    options = {"width": image.width, "height": image.height, "strength": 1.0, "guidance_scale": 0}
    hook = pipeline.unet.register_forward_pre_hook(
        lambda *call: calls.append(oracle.arguments(*call)), with_kwargs=True
    )
    with hook, oracle.sampling_with(draws.control_noise):
        call = inspect.unwrap(type(pipeline).__call__)
        call(pipeline, caption, image=image, mask_image=mask, num_inference_steps=1, output_type="latent", **options)
    return calls[0]


def loss(pipeline, image, mask, caption, draws):
    latent = oracle.posterior(pipeline, image)
    clean = (latent.mean + latent.std * draws.latent_noise) * pipeline.vae.config.scaling_factor
    timestep = torch.tensor([int(draws.time * 1000)])
    noisy = diffusers.DDPMScheduler.from_config(pipeline.scheduler.config).add_noise(clean, draws.noise, timestep)
    given = given_to_unet(pipeline, image, mask, caption, draws)
    given |= {"sample": torch.cat([noisy, given["sample"][:, 4:]], dim=1), "timestep": timestep}
    return torch.nn.functional.mse_loss(pipeline.unet(**given).sample, draws.noise)
