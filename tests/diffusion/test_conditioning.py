"""Families against their stock pipelines, with no ranks: what the denoiser is given, its loss and its gradients."""

import math

import pytest
import torch
from diffusers.pipelines.flux.pipeline_flux import calculate_shift

from tests.support import diffusion_oracle as oracle
from tests.support import pipelines
from tests.support.sweeps import each
from zlaunch.data.images.decode import Crop
from zlaunch.errors import UsageError
from zlaunch.models.pipeline import PipelineFolder
from zlaunch.spec import Spec
from zlaunch.tasks.diffusion.conditioning import Conditioning
from zlaunch.tasks.diffusion.encoders import TextEmbeddings
from zlaunch.tasks.diffusion.families import family_of

CAPTIONS = [" A red Fox, 'asleep' in the snow ", "a hen", ""]
FLOWS = [name for name in pipelines.EVERY if name not in ("sd", "sd2", "sdxl", "pixart")]


def family_for(base, **sections):
    data = {"path": "unused", "resolution": pipelines.side_of(base)} | sections.pop("data", {})
    return family_of(PipelineFolder(base), Spec(task="diffusion", output="unused", data=data, **sections))


@torch.no_grad()
def text_of(family, pipeline, captions):
    """As the cache gives it, with masks in the type of the states."""
    encoded = {name: one.encode(getattr(pipeline, name), captions, "cpu") for name, one in family.encoders.items()}
    cast = {name: [{k: v.float() for k, v in row.items()} for row in rows] for name, rows in encoded.items()}
    return family.prompt_arguments(TextEmbeddings(captions, cast))


def losses(family, pipeline, image, captions, draws):
    pixels = pipeline.image_processor.preprocess(image).expand(len(captions), -1, -1, -1)
    with torch.no_grad():
        mean, deviation = family.posterior(pipeline.vae, pixels)
    latents = mean + family.samples_latents * deviation * torch.cat([one.latent_noise for one in draws])
    noise, times = torch.cat([one.noise for one in draws]), torch.tensor([one.time for one in draws])
    noised = family.objective.add_noise(family.normalize_latents(pipeline.vae, latents), noise, times)
    text = text_of(family, pipeline, captions)
    crops = [Crop(image.size, image.size)] * len(captions)
    prediction = family.predict(pipeline.transformer, noised.noisy, noised.timesteps, Conditioning(text, crops))
    return (prediction - noised.target).square().mean(dim=(1, 2, 3))


@pytest.mark.parametrize("name", ["sd3", "flux2", "z_image", *pipelines.FURTHER])
def test_a_batch_has_the_loss_and_gradients_that_the_stock_pipeline_gives_each_row(pipeline_of, name):
    """The captions differ in length, the denoiser is in training mode, and its blocks are checkpointed."""
    base = pipeline_of(name)
    family = family_for(base, train={"timestep_sampling": "uniform"})
    pipeline, stock_loss = pipelines.load(base), oracle.stock_loss(name)
    (size,), denoiser, fed = pipelines.sizes_for(base, [(32, 8)]), pipeline.transformer, []
    image = pipelines.image(size, 0)
    draws = [oracle.draws_for(pipeline, 1, row, size) for row in range(len(CAPTIONS))]
    denoiser.register_forward_pre_hook(lambda *call: fed.append(oracle.arguments(*call)), with_kwargs=True)

    def gradients(losses):
        return torch.autograd.grad(losses.sum(), list(denoiser.parameters()), materialize_grads=True)

    expected = torch.stack([stock_loss(pipeline, image, *row) for row in zip(CAPTIONS, draws, strict=True)])
    stock_fed, expected_gradients = fed[-len(CAPTIONS) :], gradients(expected)

    family.adapt_denoiser(denoiser.train())
    with torch.no_grad():
        for caption, own in zip(CAPTIONS, draws, strict=True):
            losses(family, pipeline, image, [caption], [own])
    torch.testing.assert_close(fed[-len(CAPTIONS) :], stock_fed, atol=2e-5, rtol=1e-5)
    denoiser.enable_gradient_checkpointing()
    found = losses(family, pipeline, image, CAPTIONS, draws)
    torch.testing.assert_close(found, expected, atol=0, rtol=1e-5)
    torch.testing.assert_close(gradients(found), expected_gradients, atol=2e-5, rtol=1e-3)


@pytest.mark.parametrize("name", each(FLOWS, always=["cogview4"]))
def test_the_denoiser_is_told_the_time_that_the_stock_pipeline_tells_it_at_that_noise(pipeline_of, name):
    """Neither the spec's shift nor its resolution may enter into it."""
    base = pipeline_of(name)
    family, pipeline, fed = family_for(base, train={"timestep_shift": 7}), pipelines.load(base), []
    (size,) = pipelines.sizes_for(base, [(16, 16) if name == "hidream" else (16, 8)])
    sigma, stock_fed = oracle.second_step(pipeline, size)
    noisy = oracle.draws_for(pipeline, 1, 0, size).noise
    family.adapt_denoiser(pipeline.transformer)
    pipeline.transformer.register_forward_pre_hook(lambda *call: fed.append(oracle.arguments(*call)), with_kwargs=True)
    family.predict(
        pipeline.transformer,
        noisy,
        1000 * sigma[None],
        Conditioning(text_of(family, pipeline, ["a"]), [Crop(size, size)]),
    )

    (key,) = stock_fed.keys() & {"t", "timestep", "timesteps"}
    assert fed[0][key].item() == pytest.approx(stock_fed[key].item(), rel=2e-3)  # Some schedulers round it down.


def test_chroma_attends_to_no_padding_but_its_first_token(pipeline_of):
    """In training, and where the stock pipeline encodes a prompt itself."""
    base, image, draws = pipeline_of("chroma"), pipelines.image((16, 16), 0), [oracle.Draws(1, 0, (16, 16))]
    pipeline, tight = pipelines.load(base), {"data": {"max_length": 8}}  # "a hen" and its end are 7 tokens
    unpadded = losses(family_for(base, **tight), pipeline, image, ["a hen"], draws)
    family = family_for(base)
    options = family.sampling_arguments(pipeline, (16, 16), 2, 4) | {"prompt": "a hen", "output_type": "latent"}
    drawn = [pipeline(**options, max_sequence_length=length, generator=torch.manual_seed(0))[0] for length in (8, 99)]
    torch.testing.assert_close(*drawn)
    family.adapt_denoiser(pipeline.transformer)
    torch.testing.assert_close(losses(family, pipeline, image, ["a hen"], draws), unpadded)


@pytest.mark.parametrize("name", each([*pipelines.FURTHER], always=["krea2"]))
def test_a_caption_is_cut_where_the_stock_pipeline_cuts_it_and_is_counted(pipeline_of, name):
    """Those of ERNIE, Ideogram and Qwen-Image 2.1 cut none here. The cache's estimate must cover every caption."""
    base, caption, size = pipeline_of(name), "a red fox " * 110, (pipelines.side_of(pipeline_of(name)),) * 2
    family, pipeline = family_for(base), pipelines.load(base)
    for part, encoder in family.encoders.items():
        assert encoder.truncates(caption * 2)
        for text in ("é", caption):
            (outputs,) = encoder.encode(getattr(pipeline, part), [text], "cpu")
            assert outputs.get("states", torch.ones(0)).numel() <= encoder.most_output_elements(text)
    if name != "qwen_image21":
        image, draws = pipelines.image(size, 0), oracle.draws_for(pipeline, 1, 0, size)
        expected = oracle.stock_loss(name)(pipeline, image, caption, draws)
        family.adapt_denoiser(pipeline.transformer)
        torch.testing.assert_close(losses(family, pipeline, image, [caption], [draws])[0], expected, atol=0, rtol=1e-5)


@pytest.mark.parametrize("name", ["sana", "lumina2"])
def test_a_negative_prompt_goes_without_the_instruction(pipeline_of, name):
    family, pipeline = family_for(pipeline_of(name)), pipelines.load(pipeline_of(name))
    text = text_of(family, pipeline, [family.as_negative("Blurry ")])
    torch.testing.assert_close(tuple(text.values()), pipeline.encode_prompt("a fox", negative_prompt="Blurry ")[2:])


def test_a_bypassed_guidance_embedder_is_as_if_the_model_had_none_and_only_in_training(pipeline_of):
    base, image, draws = pipeline_of("flux"), pipelines.image((16, 16), 0), [oracle.Draws(1, 0, (16, 16))]
    family, pipeline = family_for(base, train={"guidance": "bypass"}), pipelines.load(base)
    before, guided = oracle.drawn(pipeline, "a hen"), pipeline.transformer
    family.adapt_denoiser(guided)
    found = losses(family, pipeline, image, ["a hen"], draws)
    assert oracle.difference(oracle.drawn(pipeline, "a hen"), before) == 0
    assert not any(parameter.requires_grad for parameter in guided.time_text_embed.guidance_embedder.parameters())

    pipeline.transformer = type(guided).from_config(dict(guided.config), guidance_embeds=False)
    assert not pipeline.transformer.load_state_dict(guided.state_dict(), strict=False).missing_keys
    torch.testing.assert_close(found[0], oracle.StockLoss()(pipeline, image, "a hen", draws[0]))


@pytest.mark.parametrize(
    ("name", "train", "power"),
    [
        ("sd3", {}, 2),
        ("sd3", {"loss_weighting": "none"}, 0),
        ("chroma", {"loss_weighting": "sigma_squared", "timestep_sampling": "logit_normal"}, 2),
    ],
)
def test_the_spec_sets_the_loss_weighting_and_the_spread_of_the_timesteps(pipeline_of, name, train, power):
    train = train | {"logit_std": 1.5, "timestep_shift": 1}
    zeros, uniform = torch.zeros(5000, 1, 1, 1), (torch.arange(5000) + 0.5) / 5000
    noised = family_for(pipeline_of(name), train=train).objective.add_noise(zeros, zeros, uniform)
    sigmas = noised.timesteps / 1000
    torch.testing.assert_close(noised.weights, sigmas**power)
    assert (sigmas - 0.0005).logit().std().item() == pytest.approx(1.5, rel=0.01)


def test_each_resolution_has_the_shift_of_a_run_at_that_one_alone(pipeline_of):
    family = family_for(pipeline_of("flux"), data={"resolution": [64, 256]})
    for side in (64, 256):
        shift = family.objective_at(side).shift
        assert shift == pytest.approx(math.exp(calculate_shift((side // 4) ** 2)))


def test_hidreams_experts_pass_a_gradient_to_the_text_encoders_in_eval_mode(pipeline_of):
    """The denoiser is in that mode when a text encoder trains alone."""
    family, pipeline = family_for(pipeline_of("hidream")), pipelines.load(pipeline_of("hidream"))
    mixture, tokens = pipeline.transformer.single_stream_blocks[0].block.ff_i, torch.randn(2, 5, 24, requires_grad=True)
    expected = torch.autograd.grad(mixture.train()(tokens).square().sum(), tokens)
    family.adapt_denoiser(pipeline.transformer)
    torch.testing.assert_close(torch.autograd.grad(mixture.eval()(tokens).square().sum(), tokens), expected)


@pytest.mark.parametrize(("name", "clip_skip"), [("sd", 2), ("sd", 1), ("sdxl", 3), ("sd3", 1)])
def test_clip_skip_counts_layers_from_the_end(pipeline_of, name, clip_skip):
    base = pipeline_of(name)
    family, pipeline = family_for(base, model={"path": str(base), "clip_skip": clip_skip}), pipelines.load(base)
    found, clip = text_of(family, pipeline, ["a fox"])["prompt_embeds"], pipeline.text_encoder
    tokens = pipeline.tokenizer(["a fox"], padding="max_length", return_tensors="pt").input_ids
    states = clip(tokens, output_hidden_states=True).hidden_states[-clip_skip]
    torch.testing.assert_close(found[:, :23, :10], clip.final_layer_norm(states) if name == "sd" else states)
    assert (family.text_settings == family_for(base).text_settings) == ((name, clip_skip) == ("sd", 1))

    encoder = family.encoders["text_encoder"]
    outputs = encoder.encode(pipeline.text_encoder, ["a fox"], "cpu")[0]
    sum(value.sum() for value in outputs.values()).backward()
    for key, parameter in pipeline.text_encoder.named_parameters():
        assert encoder.is_unused(key) == (parameter.grad is None), key

    options = family.clip_skip_arguments(pipeline, clip_skip) | {"device": "cpu", "do_classifier_free_guidance": False}
    options |= {"prompt_2": None, "prompt_3": None} if name == "sd3" else {}
    torch.testing.assert_close(pipeline.encode_prompt("a fox", num_images_per_prompt=1, **options)[0], found)


@pytest.mark.parametrize(
    ("name", "sections", "message"),
    [
        ("flux", {"model": {"path": "unused", "clip_skip": 2}}, "reads none of CLIP's hidden states"),
        ("sd", {"model": {"path": "unused", "clip_skip": 4}}, "has 3 layers"),
        ("pixart", {"lora": {}}, "loads no LoRA into PixArt-Sigma"),
        ("flux2_dev", {"train": {"guidance": "bypass"}}, "can't be bypassed"),
        ("sd", {"train": {"loss_weighting": "sigma_squared"}}, "it is for flow models"),
        ("flux", {"train": {"logit_std": 1.5}}, "logit_normal"),
        ("lumina2", {"data": {"max_length": 300}}, "positions for 299 tokens"),
    ],
)
def test_a_setting_that_the_family_cannot_follow_is_refused(pipeline_of, name, sections, message):
    with pytest.raises(UsageError, match=message):
        family_for(pipeline_of(name), **sections)
