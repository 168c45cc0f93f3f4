"""Diffusion training in a plain PyTorch loop: one process, one example at a time, the stock pipeline's own parts."""

import functools
import inspect
from dataclasses import dataclass, field
from types import SimpleNamespace
from unittest.mock import patch

import diffusers
import numpy as np
import pytest
import torch
from diffusers.pipelines.flux.pipeline_flux import calculate_shift
from diffusers.schedulers.scheduling_utils import SchedulerOutput
from diffusers.training_utils import EMAModel, compute_snr
from PIL import Image, ImageOps

from tests.support import pipelines


@dataclass
class Clip:
    """It stands where an image does, for a video pipeline. A still is a clip of one frame."""

    frames: list  # of images

    @classmethod
    def of(cls, values):
        return cls([Image.fromarray(frame) for frame in values])

    @property
    def size(self):
        return self.frames[0].size


@dataclass
class Pair:
    """It stands where an image does, for an edit."""

    image: Image.Image
    references: list

    @property
    def size(self):
        return self.image.size


def mirrored(image):
    if isinstance(image, Pair):
        return Pair(mirrored(image.image), list(map(mirrored, image.references)))
    return Clip(list(map(ImageOps.mirror, image.frames))) if isinstance(image, Clip) else ImageOps.mirror(image)


class Draws:
    """An example's random numbers, by the recipe in docs/diffusion.md."""

    def __init__(self, step, row, size, seed=0, scale=2, channels=4, shape=None):
        self.first_frame = np.random.SeedSequence([seed, step, row]).generate_state(3)[2] / 2**32
        generator = torch.Generator().manual_seed(int(np.random.SeedSequence([seed, step, row]).generate_state(1)[0]))
        self.flip, self.drop, self.choice, self.time = torch.rand(4, generator=generator).tolist()
        shape = shape or (channels, size[1] // scale, size[0] // scale)
        self.latent_noise, self.noise, self.control_noise = (
            torch.randn(shape, generator=generator)[None] for _ in range(3)
        )


def posterior(pipeline, image):
    if isinstance(image, Clip):
        with torch.no_grad():
            return pipeline.vae.encode(pipeline.video_processor.preprocess_video(image.frames)).latent_dist
    has_alpha = pipeline.vae.config.get("in_channels") == 4
    pixels = pipeline.image_processor.preprocess(image.convert("RGBA") if has_alpha else image)
    with torch.no_grad():
        encoded = pipeline.vae.encode(pixels.unsqueeze(2) if "z_dim" in pipeline.vae.config else pixels)
    return encoded.get("latent_dist") or SimpleNamespace(mean=encoded.latent, std=0)


def sampling_with(noise):
    """While it is open, a VAE's samples have this noise."""
    return patch("diffusers.models.autoencoders.vae.randn_tensor", lambda *_, **__: noise)


def vae_scale(pipeline):
    counts_patches = isinstance(pipeline, diffusers.ErnieImagePipeline | diffusers.BriaPipeline)
    return pipeline.vae_scale_factor // (2 if counts_patches else 1)


def draws_for(pipeline, step, row, size):
    return Draws(step, row, size, scale=vae_scale(pipeline), channels=pipeline.vae.config.get("latent_channels", 4))


def arguments(module, args, kwargs):
    """Those of a call that say something about the image, by name."""
    bound = inspect.signature(module.forward).bind(*args, **kwargs).arguments
    return {name: value for name, value in bound.items() if name != "return_dict" and value not in (None, {})}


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


def shifted(scheduler, tokens, index, mu_of=calculate_shift):
    """The timestep, and the shares of the image and the noise, at one of 1,000 steps of FLUX's own schedule."""
    scheduler = type(scheduler).from_config(scheduler.config)
    scheduler.set_timesteps(sigmas=np.linspace(1, 0.001, 1000), mu=mu_of(tokens))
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


class _Reached(Exception):
    """It carries a value out of the middle of a stock pipeline's call."""


def _stop_at(value, *_, **__):
    raise _Reached(value)


def _unguided(pipeline, caption):
    """The arguments with which a pipeline runs its denoiser once. An empty caption is the empty negative prompt."""
    text = {"prompt": caption}
    if not caption and isinstance(pipeline, diffusers.SanaPipeline | diffusers.Lumina2Pipeline):
        states, mask = pipeline.encode_prompt("unused", negative_prompt="")[2:]
        text = {"prompt_embeds": states, "prompt_attention_mask": mask}
    if not caption and isinstance(pipeline, diffusers.BriaPipeline):
        text = {"prompt_embeds": pipeline.encode_prompt("unused", negative_prompt="")[1]}
    if isinstance(pipeline, diffusers.Ideogram4Pipeline):
        turn = {"role": "user", "content": [{"text": caption}]}
        tokens = pipeline.tokenizer.apply_chat_template([turn], add_generation_prompt=True).input_ids
        return text | {"guidance_schedule": [1], "max_sequence_length": len(tokens)}
    if type(pipeline).__name__.startswith("QwenImageEdit"):
        return text | {"true_cfg_scale": 1}
    if isinstance(pipeline, diffusers.FluxKontextPipeline):
        return text | {"guidance_scale": 1}
    others = {diffusers.Flux2Pipeline: {"guidance_scale": 1}, diffusers.QwenImage21Pipeline: {"use_kv_cache": False}}
    return text | others.get(type(pipeline), {"guidance_scale": 0})


def _one_step(pipeline, caption, size, step, latents=None, timestep=None, **more):
    """Calls the stock pipeline with gradients, and `step` in place of its scheduler's, up to `_stop_at` or the VAE."""
    scheduler, options = pipeline.scheduler, _unguided(pipeline, caption) | _sized(pipeline, size) | more
    set_timesteps, prepare_latents = scheduler.set_timesteps, getattr(pipeline, "prepare_latents", None)

    @functools.wraps(set_timesteps)
    def our_timestep(*args, **kwargs):
        set_timesteps(*args, **kwargs)
        scheduler.timesteps = scheduler.timesteps if timestep is None else timestep[None]

    def our_latents(*args, **kwargs):
        stock = prepare_latents(*args, **kwargs)
        return (latents, *stock[1:]) if isinstance(stock, tuple) else latents

    with pytest.MonkeyPatch.context() as patch, pytest.raises(_Reached) as reached:
        patch.setattr(scheduler, "set_timesteps", our_timestep)
        patch.setattr(scheduler, "step", step)
        patch.setattr(pipeline.vae, "decode", _stop_at)
        if latents is not None and prepare_latents:
            patch.setattr(pipeline, "prepare_latents", our_latents)
        else:
            options["latents"] = latents
        inspect.unwrap(type(pipeline).__call__)(pipeline, num_inference_steps=1, **options)
    return reached.value.args[0]


def second_step(pipeline, size):
    """The share of noise at the second of three steps of a flow pipeline, and what its denoiser is given there."""
    fed, options = [], _unguided(pipeline, "a") | _sized(pipeline, size)
    options |= {"guidance_schedule": [1] * 3} if "guidance_schedule" in options else {}
    with pipeline.transformer.register_forward_pre_hook(lambda *call: fed.append(arguments(*call)), with_kwargs=True):
        pipeline(num_inference_steps=3, output_type="latent", **options)
    return pipeline.scheduler.sigmas[1], fed[1]


class StockLoss:
    """The loss of any family, for which the stock pipeline itself encodes the caption and denoises.

    Its way from the denoiser's latents to the VAE's moves, scales and shifts each value, and is inverted by autograd.
    """

    def __init__(self, samples_latents=True):
        self._samples_latents = samples_latents
        self._ways = {}

    def __call__(self, pipeline, image, caption, draws, /, **more):
        """`more` goes to the pipeline."""
        for module in pipeline.transformer.modules():
            module.training = hasattr(module, "moe_infer")  # HiDream's experts have gradients only so.
        clean, noise, _ = self._latents(pipeline, image, draws, **more)
        timestep, kept, added = _noise_level(pipeline, image.size, int(draws.time * 1000))
        answer = _one_step(pipeline, caption, image.size, _stop_at, kept * clean + added * noise, timestep, **more)
        return torch.nn.functional.mse_loss(answer, noise - clean if timestep.is_floating_point() else noise)

    def _latents(self, pipeline, picture, draws, /, **more):
        """The clean latents and the noise as the denoiser has them, and what moves other values to their places."""
        latent = posterior(pipeline, picture)
        sample = latent.mean + self._samples_latents * latent.std * draws.latent_noise.view_as(latent.mean)
        if sample.shape not in self._ways:
            self._ways[sample.shape] = self._way_back(pipeline, picture.size, **more)
        moved, scale, shift = self._ways[sample.shape]
        return moved((sample - shift) / scale), moved(draws.noise.view_as(sample)), moved

    @staticmethod
    def _way_back(pipeline, size, **more):
        ends = []

        def ending_at(value):
            def step(_answer, _timestep, latents, **_):
                ends.append(torch.full_like(latents, value, requires_grad=True))
                return SchedulerOutput(ends[-1])

            return _one_step(pipeline, "a", size, step, **more)

        shift, of_ones = ending_at(0).detach(), ending_at(1)
        scale = of_ones.detach() - shift
        return lambda values: torch.autograd.grad(of_ones, ends[1], values / scale, retain_graph=True)[0], scale, shift


class VideoLoss(StockLoss):
    """The same for a `Clip`. A pipeline that needs a picture is given the first frame.

    That frame is also given for the share `first_frame` of the clips, through the pipeline `with_picture(pipeline)`,
    and is then no part of the loss. `noise_level(pipeline, clip, index)` stands in for `_noise_level`.
    `options` go to the pipeline.
    """

    def __init__(self, samples_latents=False, first_frame=0.0, with_picture=None, noise_level=None, **options):
        super().__init__(samples_latents)
        self._options = options
        self._first_frame = first_frame
        self._with_picture = with_picture
        self._noise_level = noise_level or (lambda pipeline, clip, index: _noise_level(pipeline, clip.size, index))

    def __call__(self, pipeline, clip, caption, draws):
        more = {"num_frames": len(clip.frames)}
        if "image" in inspect.signature(pipeline.__call__).parameters:
            more["image"] = clip.frames[0]
        more |= self._options
        clean, noise, moved = self._latents(pipeline, clip, draws, **more)
        counted = torch.ones_like(draws.noise)
        if len(clip.frames) > 1 and draws.first_frame < self._first_frame:
            pipeline, more["image"], counted[:, :, 0] = self._with_picture(pipeline), clip.frames[0], 0
        timestep, kept, added = self._noise_level(pipeline, clip, int(draws.time * 1000))
        answer = _one_step(pipeline, caption, clip.size, _stop_at, kept * clean + added * noise, timestep, **more)
        if isinstance(pipeline, diffusers.LTXConditionPipeline):  # Its scheduler steps each token the other way.
            answer = -answer
        return (answer - (noise - clean))[moved(counted) > 0.5].square().mean()


class EditLoss(StockLoss):
    """The same for a `Pair`. `given(pipeline, references, size)` yields the stock call's further arguments."""

    def __init__(self, given, samples_latents):
        super().__init__(samples_latents)
        self._given = given

    def __call__(self, pipeline, pair, caption, draws):
        with self._given(pipeline, pair.references, pair.size) as more:
            return super().__call__(pipeline, pair.image, caption, draws, **more)


def stock_loss(family):
    return StockLoss(samples_latents=family not in ("flux2", "z_image", "flux2_dev", "ernie", "ideogram4"))


def _noise_level(pipeline, size, index):
    """The timestep, and the shares of the image and the noise, from a stock scheduler's own tables."""
    scheduler, module = pipeline.scheduler, inspect.getmodule(pipeline)
    config = scheduler.config
    if config.get("prediction_type") == "epsilon":
        return torch.tensor(index), scheduler.alphas_cumprod[index].sqrt(), (1 - scheduler.alphas_cumprod[index]).sqrt()
    if config.use_dynamic_shifting:
        patch = vae_scale(pipeline) * (1 if isinstance(pipeline, diffusers.QwenImage21Pipeline) else 2)
        mu_of = getattr(module, "calculate_shift", calculate_shift)
        timestep, kept, added = shifted(scheduler, size[0] * size[1] // patch**2, index, mu_of)
        is_unshifted = isinstance(pipeline, diffusers.CogView4Pipeline)
        return torch.tensor(1000.0 - index) if is_unshifted else timestep, kept, added
    shift = config.get("flow_shift") or config.shift
    if isinstance(pipeline, diffusers.Ideogram4Pipeline):
        shift = np.exp(module._resolution_aware_mu(*size, base_mu=0))
    table = diffusers.FlowMatchEulerDiscreteScheduler(shift=shift)
    return table.timesteps[index], 1 - table.sigmas[index], table.sigmas[index]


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
            if isinstance(image, Clip):
                draws = Draws(step, row, image.size, shape=posterior(self.pipeline, image).mean.shape[1:])
            else:
                draws = draws_for(self.pipeline, step, row, image.size)
            image = mirrored(image) if self.flip and draws.flip < 0.5 else image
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
    side = pipelines.LARGER_SIDES.get(type(pipeline).__name__, pipelines.SIDE)
    options |= _sized(pipeline, (side, side))
    if isinstance(pipeline, diffusers.QwenImagePipeline):
        options["negative_prompt"] = ""  # it has no guidance without one
    if isinstance(pipeline, diffusers.Ideogram4Pipeline):
        options |= {"guidance_scale": 7, "guidance_schedule": None}
    generator = torch.Generator().manual_seed(seed)
    return pipeline(prompt=prompt, num_inference_steps=steps, generator=generator, **options).images[0]


def _sized(pipeline, size):
    """The arguments with which a pipeline draws at this size, and not at one of its own. Chroma's mask is mended."""
    if isinstance(pipeline, diffusers.ChromaPipeline):
        pipeline._prepare_attention_mask = lambda **given: (
            None
            if given["attention_mask"] is None
            else type(pipeline)._prepare_attention_mask(pipeline, **given).bool()
        )
    if isinstance(pipeline, diffusers.HiDreamImagePipeline):
        pipeline.default_sample_size = pipelines.SIDE // pipeline.vae_scale_factor
    known = inspect.signature(pipeline.__call__).parameters
    switches = ("use_resolution_binning", "clean_caption", "enable_prompt_rewrite")
    literal = {name: False for name in switches if name in known}
    return {"width": size[0], "height": size[1]} | literal


def difference(image, other):
    return np.abs(np.asarray(image, dtype=int) - np.asarray(other, dtype=int)).max()
