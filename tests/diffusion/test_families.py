"""Every family against its stock pipeline: what training feeds the denoiser, and what the result generates."""

import functools
import json
import os
import re

import diffusers
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from tests.support import diffusion_oracle as oracle
from tests.support import jobs, pipelines
from tests.support.sweeps import each
from zlaunch.training.loop import train_rank

PROMPTS = ["a blue hen", "a fox", "7"]
WIDE = (32, 8)
ALWAYS = ["sdxl", "qwen_image"]  # test_conditioning.py and test_parity.py have the others


def prompts_of(family):
    """Each rank samples one. A third, which leaves a rank idle, is the same case in every family."""
    return PROMPTS if family == "qwen_image" else PROMPTS[:2]


def recording(run):
    """Trains as usual, and keeps what each rank first feeds the denoiser."""
    path = run.logs / f"fed-{os.environ['RANK']}.pt"

    def record(module, args, kwargs, _output):
        is_denoiser = isinstance(module, diffusers.loaders.PeftAdapterMixin) and not hasattr(module, "decode")
        if is_denoiser and torch.is_grad_enabled() and not path.exists():
            torch.save(oracle.arguments(module, args, kwargs), path)

    torch.nn.modules.module.register_module_forward_hook(record, with_kwargs=True)
    train_rank(run)


@pytest.fixture(scope="module")
def lora_run(tmp_path_factory, pipeline_of):
    @functools.cache
    def run(family):
        folder = tmp_path_factory.mktemp("lora")
        rows = pipelines.save_images(folder / "data", pipelines.sizes_for(pipeline_of(family), [WIDE, WIDE, (16, 16)]))
        rate = 0.1 if family == "aura_flow" else 0.02  # Its attention goes through two gates.
        spec = pipelines.write_spec(
            folder, pipeline_of(family), folder / "data", lora={"rank": 4, "alpha": 16}, export={"merge": True},
            train={"batch_size": 2, "steps": 3, "optimizer": "adamw", "learning_rate": rate},
            eval={"prompts": prompts_of(family), "inference_steps": 2, "every": 2},
        )  # fmt: skip
        return jobs.forked(spec, work=recording), rows

    return run


def one_stock_step(pipeline, prompt, latents, timestep):
    """Has the stock pipeline denoise `latents` once, and then decode them as they were.

    Returns what it fed the denoiser, the answer that it handed the scheduler, and what it fed the VAE.
    """
    seen, scheduler = {}, pipeline.scheduler
    set_timesteps, prepare_latents, decode = scheduler.set_timesteps, pipeline.prepare_latents, pipeline.vae.decode

    @functools.wraps(set_timesteps)
    def one_timestep(*args, **kwargs):
        set_timesteps(*args, **kwargs)
        scheduler.timesteps = timestep[None]

    def our_latents(*args, **kwargs):
        stock = prepare_latents(*args, **kwargs)
        return (latents, stock[1]) if isinstance(stock, tuple) else latents

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scheduler, "set_timesteps", one_timestep)
        patch.setattr(scheduler, "step", lambda answer, *_, **__: (seen.update(answer=answer), [latents])[1])
        patch.setattr(pipeline, "prepare_latents", our_latents)
        patch.setattr(pipeline.vae, "decode", lambda z, **options: (seen.update(z=z), decode(z, **options))[1])
        guidance = {diffusers.FluxPipeline: 1, diffusers.QwenImagePipeline: None}.get(type(pipeline), 0)
        denoiser = getattr(pipeline, pipelines.denoiser_name(pipeline))
        with denoiser.register_forward_pre_hook(
            lambda *call: seen.update(fed=oracle.arguments(*call)), with_kwargs=True
        ):
            pipeline(prompt=prompt, width=WIDE[0], height=WIDE[1], num_inference_steps=1, guidance_scale=guidance)
    return seen["fed"], seen["answer"], seen["z"]


def in_stock_layout(pipeline, latents):
    if isinstance(pipeline, diffusers.Flux2KleinPipeline):
        return pipeline._pack_latents(pipeline._patchify_latents(latents))
    return pipeline._pack_latents(latents, *latents.shape) if hasattr(pipeline, "_pack_latents") else latents


def noise_level(family, pipeline, draw):
    """The timestep, and the shares of the image and of the noise, from the stock scheduler's own tables."""
    scheduler = type(pipeline.scheduler).from_config(pipeline.scheduler.config)
    if family == "sd3":
        draw = torch.distributions.Normal(0, 1).icdf(torch.tensor(draw)).sigmoid()
    index = int(draw * 1000)
    if hasattr(scheduler, "alphas_cumprod"):
        return torch.tensor(index), scheduler.alphas_cumprod[index].sqrt(), (1 - scheduler.alphas_cumprod[index]).sqrt()
    if scheduler.config.use_dynamic_shifting:
        return oracle.shifted(scheduler, WIDE[0] * WIDE[1] // 16, index)
    return scheduler.timesteps[index], 1 - scheduler.sigmas[index], scheduler.sigmas[index]


@pytest.mark.parametrize("family", each(pipelines.FAMILIES, always=ALWAYS))
def test_training_feeds_the_denoiser_as_the_stock_pipeline_does(lora_run, pipeline_of, family):
    """With the frozen text encoders and VAE partitioned too, the loss is the reference's."""
    (job, rows), pipeline, losses = lora_run(family), pipelines.load(pipeline_of(family)), []
    for rank in (0, 1):
        (image, caption), draws = rows[rank], oracle.Draws(step=1, row=rank, size=WIDE)
        timestep, kept, added = noise_level(family, pipeline, draws.time)
        fed = torch.load(job.output / f"logs/fed-{rank}.pt")
        noisy = next(iter(fed.values()))
        noisy = torch.stack(noisy).squeeze(2) if family == "z_image" else noisy
        stock_fed, answer, decoded = one_stock_step(pipeline, caption, noisy, timestep)

        assert fed.keys() == stock_fed.keys()
        if family in ("sd", "sd2", "sdxl"):
            stock_fed["timestep"] = stock_fed["timestep"][None]
        torch.testing.assert_close(fed, stock_fed, atol=2e-5, rtol=1e-5)

        # The way from the denoiser's latents to the VAE's is affine, so it can be read off at three points.
        noise, posterior = in_stock_layout(pipeline, draws.noise), oracle.posterior(pipeline, image)
        of_noise, of_zero = (one_stock_step(pipeline, caption, at, timestep)[2] for at in (noise, 0 * noise))
        latent = posterior.mean
        if family not in ("flux2", "z_image"):
            latent = latent + posterior.std * draws.latent_noise.view_as(latent)
        expected = of_zero + kept * (latent - of_zero) + added * (of_noise - of_zero)
        torch.testing.assert_close(decoded, expected, atol=1e-5, rtol=0)

        clean = (noisy - added * noise) / kept
        target = {"sd": noise, "sdxl": noise, "sd2": kept * noise - added * clean}.get(family, noise - clean)
        losses.append(((answer - target) * (added if family == "sd3" else 1)).square().mean().item())
    assert job.metrics[0]["loss"] == pytest.approx(sum(losses) / 2, rel=1e-4)


@pytest.mark.parametrize("family", each(pipelines.WITH_LORA, always=ALWAYS))
def test_the_stock_pipeline_samples_what_the_live_model_did(lora_run, pipeline_of, family):
    """Alpha is four times the rank, so a saved LoRA that had lost it would give another image."""
    job, _ = lora_run(family)

    def assert_draws_as_at(step, pipeline):
        for number, prompt in enumerate(prompts_of(family)):
            live = Image.open(job.output / f"samples/step-{step}/{number}.png")
            assert oracle.difference(oracle.drawn(pipeline, prompt, seed=number), live) <= 1

    pipeline = pipelines.load(pipeline_of(family))
    assert_draws_as_at(0, pipeline)
    load = getattr(pipeline, "load_lora_weights", None) or pipeline.transformer.load_lora_adapter
    load(job.output / "samples/step-2", weight_name="pytorch_lora_weights.safetensors")
    assert_draws_as_at(2, pipeline)
    assert_draws_as_at(3, pipelines.loaded_as_told(job))
    assert_draws_as_at(3, pipelines.load(job.output / "merged"))

    first, middle, last = (Image.open(job.output / f"samples/step-{step}/0.png") for step in (0, 2, 3))
    assert min(oracle.difference(first, last), oracle.difference(middle, last)) > 2
    adapter = load_file(job.output / "model/pytorch_lora_weights.safetensors")
    assert sum(value.any() for key, value in adapter.items() if "lora_B" in key) > 0.75 * len(adapter) / 2


def trainable_parts(base):
    index = json.loads((base / "model_index.json").read_text())
    return [name for name in index if re.fullmatch(r"text_encoder(_\d)?|unet|transformer", name)]


@pytest.mark.parametrize("family", each(pipelines.EVERY, always=["sd3", "z_image"]))
def test_every_part_trains_in_full_in_bf16_beside_an_fp32_vae(tmp_path, pipeline_of, images, family):
    base = pipeline_of(family)
    train = {"components": trainable_parts(base), "precision": "bf16", "gradient_checkpointing": True, "batch_size": 3}
    spec = pipelines.write_spec(
        tmp_path, base, images, train=train | {"optimizer": "adamw", "learning_rate": 0.01},
        eval={"prompts": PROMPTS[:1], "inference_steps": 2}, data_keys={"caption_dropout": 0.3, "eval": 0.2},
    )  # fmt: skip
    job = jobs.forked(spec)

    before, after = oracle.weights(pipelines.load(base)), oracle.weights(pipelines.loaded_as_told(job))
    for part in before.keys() - set(train["components"]):
        torch.testing.assert_close(after[part], before.pop(part), atol=0, rtol=0)
    for part, tensors in before.items():
        assert max((after[part][key] - old.bfloat16()).abs().max() for key, old in tensors.items()) > 0.009, part
    assert None not in job.column("grad_norm")


@pytest.mark.parametrize(
    "family", each([name for name in pipelines.WITH_LORA if name not in ("sd", "sd2", "flux")], always=["qwen_image"])
)
def test_a_lora_on_every_part_is_the_same_for_any_split_of_the_rows(tmp_path, pipeline_of, family):
    """Ranks hold unequal rows of unequal shapes, and DeepSpeed prefetches. One row at a time needs no padding."""
    base = pipeline_of(family)
    pipelines.save_images(tmp_path / "data", pipelines.sizes_for(base, [WIDE, WIDE, WIDE, (16, 16), WIDE]))
    for row in range(5):  # CogView4 pads to a multiple of 16 tokens, so shorter captions would have one length.
        (tmp_path / f"data/{row:02}.txt").write_text(f"a {'red ' * 4 * row}fox")
    train = {"components": trainable_parts(base), "steps": 4, "batch_size": 5, "learning_rate": 1.0}
    spec = pipelines.write_spec(
        tmp_path, base, tmp_path / "data", 3, train=train, lora={"rank": 3}, zero={"deepspeed": {}}
    )
    split = jobs.forked(spec, "train.gradient_checkpointing=true", "export.merge=true")
    alone = jobs.forked(spec, "launch.processes=1", "train.micro_batch_size=1", f"output={tmp_path / 'alone'}")

    for column in ("loss", "grad_norm"):
        assert split.column(column) == pytest.approx(alone.column(column), rel=1e-3)
    adapted, merged = pipelines.loaded_as_told(alone), pipelines.load(split.output / "merged")
    assert oracle.difference(oracle.drawn(adapted, "a fox"), oracle.drawn(merged, "a fox")) <= 1
    for part in train["components"]:
        assert any(value.any() for key, value in getattr(adapted, part).state_dict().items() if "lora_B" in key), part
