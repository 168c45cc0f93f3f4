"""A Stable Diffusion loop of one's own: the text encoder, VAE and UNet are all partitioned, and the UNet trains."""

from pathlib import Path

import numpy as np
import torch
from diffusers import AutoencoderKL, DDPMScheduler, StableDiffusionPipeline, UNet2DConditionModel
from PIL import Image, ImageOps
from transformers import CLIPTextModel

import zlaunch

session = zlaunch.Session()
base = session.spec.model.path
device = session.device
side = session.spec.options["resolution"]
models = {
    "text_encoder": session.load(CLIPTextModel, base, subfolder="text_encoder").requires_grad_(False),
    "vae": session.load(AutoencoderKL, base, subfolder="vae", precision="fp32").requires_grad_(False),
    "unet": session.load(UNet2DConditionModel, base, subfolder="unet"),
}
pipeline = StableDiffusionPipeline.from_pretrained(base, **models, safety_checker=None)
noiser = DDPMScheduler.from_config(pipeline.scheduler.config)
files = sorted(Path(session.spec.data.path[0]).glob("*.png"))
session.prepare(**models)


def loss(examples):
    """Each example brings its own seed, so that the noise does not depend on the rank."""
    pixels = np.stack([ImageOps.fit(Image.open(file).convert("RGB"), (side, side)) for file, _ in examples])
    captions = [file.with_suffix(".txt").read_text() for file, _ in examples]
    generators = [torch.Generator().manual_seed(seed) for _, seed in examples]
    with torch.no_grad():
        text, _ = pipeline.encode_prompt(captions, device, 1, False)
        pixels = torch.from_numpy(pixels).to(device).permute(0, 3, 1, 2) / 127.5 - 1
        latents = pipeline.vae.encode(pixels).latent_dist.sample(generators) * pipeline.vae.config.scaling_factor
    noise = torch.stack([torch.randn(latents.shape[1:], generator=generator) for generator in generators]).to(device)
    times = torch.cat([torch.randint(len(noiser), (1,), generator=generator) for generator in generators]).to(device)
    guess = pipeline.unet(noiser.add_noise(latents, noise, times).to(session.dtype), times, text).sample
    wanted = noise if noiser.config.prediction_type == "epsilon" else noiser.get_velocity(latents, noise, times)
    return (guess.float() - wanted).square().mean((1, 2, 3)).sum()


def draw():
    options = {"height": side, "width": side, "num_inference_steps": 20, "generator": torch.Generator().manual_seed(0)}
    latents = pipeline(session.spec.options["prompt"], output_type="latent", **options).images
    pixels = pipeline.vae.decode(latents.float() / pipeline.vae.config.scaling_factor).sample
    return pipeline.image_processor.postprocess(pixels)[0]


for step in session.steps:
    rng = np.random.RandomState(step)
    chosen = rng.choice(len(files), session.spec.train.batch_size)
    session.step(loss, [(files[index], int(rng.randint(2**31))) for index in chosen])

session.export()
image = session.run(draw)
if session.rank == 0:
    image.save(session.output / "sample.png")
