"""ControlNets as diffusers starts them, pairs to train them on, and their loss through the stock pipelines."""

import diffusers
import numpy as np
import torch
from PIL import Image

from tests.support import diffusion_oracle as oracle
from tests.support import pipelines

PIPELINES = {
    diffusers.StableDiffusionPipeline: diffusers.StableDiffusionControlNetPipeline,
    diffusers.StableDiffusionXLPipeline: diffusers.StableDiffusionXLControlNetPipeline,
    diffusers.FluxPipeline: diffusers.FluxControlNetPipeline,
}
WIDTHS = (16, 32)  # The tiny VAE has two levels.


def control_of(image):
    """It goes pixel by pixel, so the control of a flipped image is the flipped control."""
    return Image.fromarray(255 - np.roll(np.asarray(image), 1, axis=2))


def save_pairs(folder, sizes):
    rows = pipelines.save_images(folder / "images", sizes)
    (folder / "controls").mkdir()
    for row, (image, _) in enumerate(rows):
        control_of(image).save(folder / f"controls/{row:02}.png")
    return rows


def write_spec(folder, base, pairs, ranks=2, data_keys=None, **sections):
    data_keys = {"control": str(pairs / "controls")} | (data_keys or {})
    return pipelines.write_spec(folder, base, pairs / "images", ranks, data_keys, **sections)


def stock_start(pipeline, seed=0, depths=(2, 2), widths=WIDTHS):
    """What `from_unet` or `from_transformer` gives. The hint embedding is the first thing drawn from the seed."""
    if isinstance(pipeline, diffusers.FluxPipeline):
        config = pipeline.transformer.config
        heads = config.attention_head_dim, config.num_attention_heads
        return diffusers.FluxControlNetModel.from_transformer(pipeline.transformer, *depths, *heads)
    controlnet = diffusers.ControlNetModel.from_unet(pipeline.unet, conditioning_embedding_out_channels=widths)
    torch.manual_seed(seed)
    hint = controlnet.controlnet_cond_embedding
    controlnet.controlnet_cond_embedding = type(hint)(hint.conv_out.out_channels, 3, widths)
    return controlnet


@torch.no_grad()
def trained(pipeline, **options):
    """One that differs from the start in every tensor, and so has an effect."""
    controlnet = stock_start(pipeline, **options)
    for parameter in controlnet.parameters():
        parameter += torch.randn_like(parameter) * 0.1
    return controlnet


def around(pipeline, controlnet):
    both = PIPELINES[type(pipeline)].from_pipe(pipeline, controlnet=controlnet)
    both.set_progress_bar_config(disable=True)
    return both


def load(folder, like):
    return type(like).from_pretrained(folder)


def drawn(pipeline, prompt, control, guidance):
    is_flux = isinstance(pipeline, diffusers.FluxControlNetPipeline)
    return oracle.drawn(pipeline, prompt, guidance_scale=guidance, **{"control_image" if is_flux else "image": control})


def loss(pipeline, image, caption, draws):
    """The stock ControlNet pipeline prepares the control, and calls both models."""
    vae, latent, index = pipeline.vae.config, oracle.posterior(pipeline, image), int(draws.time * 1000)
    sample = latent.mean + latent.std * draws.latent_noise
    if isinstance(pipeline, diffusers.FluxControlNetPipeline):
        clean, noise = (
            pipeline._pack_latents(one, *one.shape)
            for one in ((sample - vae.shift_factor) * vae.scaling_factor, draws.noise)
        )
        timestep, kept, added = oracle.shifted(pipeline.scheduler, clean.shape[1], index)
        noisy, target = kept * clean + added * noise, noise - clean
        given = {"control_image": control_of(image), "guidance_scale": 1}
    else:
        if vae.latents_mean:
            mean, deviation = (torch.tensor(one).view(1, -1, 1, 1) for one in (vae.latents_mean, vae.latents_std))
            sample = (sample - mean) / deviation
        clean, timestep, scheduler = sample * vae.scaling_factor, torch.tensor(index), pipeline.scheduler
        noisy, target = scheduler.add_noise(clean, draws.noise, timestep), draws.noise
        if scheduler.config.prediction_type == "v_prediction":
            target = scheduler.get_velocity(clean, draws.noise, timestep)
        given = {"image": control_of(image)}
    with oracle.sampling_with(draws.control_noise):
        answer = oracle._one_step(pipeline, caption, image.size, oracle._stop_at, noisy, timestep, **given)
    return torch.nn.functional.mse_loss(answer, target)
