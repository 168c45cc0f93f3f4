"""Diffusion training in a plain PyTorch loop: one process, one image at a time, the stock pipeline's own parts."""

from dataclasses import dataclass, field

import diffusers
import numpy as np
import torch
from diffusers.pipelines.flux.pipeline_flux import calculate_shift
from diffusers.training_utils import EMAModel, compute_snr
from PIL import ImageOps

from tests.support import pipelines


class Draws:
    """An example's random numbers, by the recipe in docs/diffusion.md."""

    def __init__(self, step, row, size, seed=0):
        generator = torch.Generator().manual_seed(int(np.random.SeedSequence([seed, step, row]).generate_state(1)[0]))
        self.flip, self.drop, self.choice, self.time = torch.rand(4, generator=generator).tolist()
        shape = (4, size[1] // 2, size[0] // 2)
        self.latent_noise, self.noise = (torch.randn(shape, generator=generator)[None] for _ in range(2))


def posterior(pipeline, image):
    pixels = pipeline.image_processor.preprocess(image)
    is_video = isinstance(pipeline.vae, diffusers.AutoencoderKLQwenImage)
    with torch.no_grad():
        return pipeline.vae.encode(pixels.unsqueeze(2) if is_video else pixels).latent_dist


def sd_loss(pipeline, image, caption, draws, snr_gamma=None):
    scheduler, latent = diffusers.DDPMScheduler.from_config(pipeline.scheduler.config), posterior(pipeline, image)
    clean = (latent.mean + latent.std * draws.latent_noise) * pipeline.vae.config.scaling_factor
    timestep = torch.tensor([int(draws.time * 1000)])
    states, _ = pipeline.encode_prompt(caption, "cpu", 1, do_classifier_free_guidance=False)
    prediction = pipeline.unet(scheduler.add_noise(clean, draws.noise, timestep), timestep, states).sample
    is_velocity, snr = scheduler.config.prediction_type == "v_prediction", compute_snr(scheduler, timestep)[0]
    target = scheduler.get_velocity(clean, draws.noise, timestep) if is_velocity else draws.noise
    weight = min(snr, snr_gamma) / (snr + is_velocity) if snr_gamma else 1
    return weight * torch.nn.functional.mse_loss(prediction, target)


def shifted(scheduler, tokens, index):
    """The timestep, and the shares of the image and the noise, at one of 1,000 steps of FLUX's own schedule."""
    scheduler = type(scheduler).from_config(scheduler.config)
    scheduler.set_timesteps(sigmas=np.linspace(1, 0.001, 1000), mu=calculate_shift(tokens))
    return scheduler.timesteps[index], 1 - scheduler.sigmas[index], scheduler.sigmas[index]


def flux_loss(pipeline, image, caption, draws):
    vae, latent, index = pipeline.vae.config, posterior(pipeline, image), int(draws.time * 1000)
    clean = (latent.mean + latent.std * draws.latent_noise - vae.shift_factor) * vae.scaling_factor
    timestep, _, sigma = shifted(pipeline.scheduler, clean[0, 0].numel() // 4, index)
    states, pooled, text_ids = pipeline.encode_prompt(caption)
    prediction = pipeline.transformer(
        hidden_states=pipeline._pack_latents((1 - sigma) * clean + sigma * draws.noise, *clean.shape),
        timestep=timestep[None] / 1000,
        guidance=torch.tensor([1.0]),
        pooled_projections=pooled,
        encoder_hidden_states=states,
        txt_ids=text_ids,
        img_ids=pipeline._prepare_latent_image_ids(1, clean.shape[2] // 2, clean.shape[3] // 2, "cpu", torch.float32),
    ).sample
    prediction = pipeline._unpack_latents(prediction, image.height, image.width, pipeline.vae_scale_factor)
    return torch.nn.functional.mse_loss(prediction, draws.noise - clean)


@dataclass
class Loop:
    """`rows` are (image, caption), each image of its bucket's size already."""

    pipeline: object
    loss: object
    rows: list
    flip: bool = False
    caption_dropout: float = 0.0
    weights: dict = field(default_factory=dict)  # of the rows that are class images
    losses: list = field(default_factory=list)
    norms: list = field(default_factory=list)

    def mean_loss(self, step, batch):
        total = 0
        for row in batch:
            image, caption = self.rows[row]
            draws = Draws(step, row, image.size)
            image = ImageOps.mirror(image) if self.flip and draws.flip < 0.5 else image
            caption = "" if draws.drop < self.caption_dropout else caption
            total = total + self.weights.get(row, 1) * self.loss(self.pipeline, image, caption, draws)
        return total / sum(row not in self.weights for row in batch)

    def train(self, batches, rates, ema=None):
        """With plain SGD, at each part's rate. With `ema`, the pipeline ends with the EMA."""
        trained = {p: rate for part, rate in rates.items() for p in getattr(self.pipeline, part).parameters()}
        trained = {parameter: rate for parameter, rate in trained.items() if parameter.requires_grad}
        ema_model = EMAModel(trained, decay=ema or 0)
        for step, batch in enumerate(batches, 1):
            loss = self.mean_loss(step, batch)
            gradients = torch.autograd.grad(loss, list(trained), materialize_grads=True)
            self.losses.append(loss.item())
            self.norms.append(torch.nn.utils.get_total_norm(gradients).item())
            for (parameter, rate), gradient in zip(trained.items(), gradients, strict=True):
                parameter.data -= rate * gradient
            ema_model.step(trained)
        if ema:
            ema_model.copy_to(trained)
        return self


def weights(pipeline):
    parts = {name: part for name, part in pipeline.components.items() if isinstance(part, torch.nn.Module)}
    return {name: part.state_dict() for name, part in parts.items()}


def drawn(pipeline, prompt, seed=0, steps=2, **options):
    side, generator = pipelines.SIDE, torch.Generator().manual_seed(seed)
    if isinstance(pipeline, diffusers.QwenImagePipeline):
        options["negative_prompt"] = ""  # it has no guidance without one
    return pipeline(prompt=prompt, height=side, width=side, num_inference_steps=steps, generator=generator, **options)[
        0
    ][0]


def difference(image, other):
    return np.abs(np.asarray(image, dtype=int) - np.asarray(other, dtype=int)).max()
