"""Ranks, buckets, the cache and the memory settings leave the result that of a plain PyTorch loop."""

from functools import partial

import peft
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from tests.support import diffusion_oracle as oracle
from tests.support import jobs, pipelines
from tests.support.sweeps import sweep

SQUARE, WIDE, TALL = (16, 16), (32, 8), (8, 32)
SIZES = [SQUARE, WIDE, TALL, SQUARE, WIDE, SQUARE, TALL]
BATCHES = [[0, 1, 2, 3, 4], [5, 6], [0, 1, 2, 3, 4]]
AUGMENTED = {"flip": True, "caption_dropout": 0.3}
KEPT_GATHERED = "zero.deepspeed={stage3_param_persistence_threshold: 1e5, stage3_max_reuse_distance: 1e9}"


@pytest.fixture(scope="module")
def shapes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shapes")
    return folder, pipelines.save_images(folder, SIZES)


def assert_equals_plain_loop(job, loop, folder="model"):
    assert job.column("loss") == pytest.approx(loop.losses, rel=1e-5)
    assert job.column("grad_norm") == pytest.approx(loop.norms, rel=1e-4)
    result = pipelines.load(job.output / folder)
    torch.testing.assert_close(oracle.weights(result), oracle.weights(loop.pipeline), atol=1e-5, rtol=0)


@pytest.mark.parametrize("ranks", [sweep(1), 3])
def test_sd2_with_its_text_encoder_equals_the_plain_loop(tmp_path, pipeline_of, shapes, ranks):
    """Several models train in one engine."""
    base, (data, rows), rates = pipeline_of("sd2"), shapes, {"unet": 0.1, "text_encoder": 0.5}
    validation = pipelines.save_images(tmp_path / "held", [WIDE, SQUARE], seed=20)
    train = {"components": list(rates), "learning_rate": rates, "steps": 3, "batch_size": 5, "snr_gamma": 2.0}
    keys = AUGMENTED | {"eval": str(tmp_path / "held")}
    job = jobs.forked(pipelines.write_spec(tmp_path, base, data, ranks, keys, train))

    loss = partial(oracle.sd_loss, snr_gamma=2.0)
    loop = oracle.Loop(pipelines.load(base), loss, rows, **AUGMENTED).train(BATCHES, rates)
    assert_equals_plain_loop(job, loop)
    expected = oracle.Loop(loop.pipeline, loss, validation).mean_loss(0, [0, 1]).item()
    assert job.metrics[-1]["eval_loss"] == pytest.approx(expected, rel=1e-5)
    assert job.metrics[0]["learning_rates"] == rates
    assert job.column("images") == [5, 2, 5]
    for part, name in [
        ("unet", "diffusion_pytorch_model"),
        ("text_encoder", "model"),
        ("vae", "diffusion_pytorch_model"),
    ]:
        old, new = (load_file(folder / part / f"{name}.safetensors") for folder in (base, job.output / "model"))
        assert old.keys() == new.keys()
        assert all(new[key].equal(old[key]) for key in old) == (part == "vae")


@pytest.mark.parametrize(
    "settings",
    [
        ["launch.processes=3", "train.components=transformer,text_encoder,text_encoder_2"],
        ["zero.offload=all", "train.gradient_checkpointing=true", "data.cache=false", "train.micro_batch_size=1"],
        ["launch.processes=1", "train.components=text_encoder_2", "train.gradient_checkpointing=true", KEPT_GATHERED],
        sweep(["launch.processes=1", "train.components=transformer,text_encoder,text_encoder_2"]),
        sweep(["launch.processes=3", "data.cache=false", "train.micro_batch_size=1"]),
        sweep(["zero.offload=all", "train.gradient_checkpointing=true"]),
        sweep([KEPT_GATHERED]),
        sweep(["train.components=text_encoder_2", "train.gradient_checkpointing=true"]),
    ],
    ids=" ".join,
)
def test_flux_on_three_aspect_ratios_equals_the_plain_loop(tmp_path, pipeline_of, shapes, settings):
    base, (data, rows) = pipeline_of("flux"), shapes
    spec = pipelines.write_spec(tmp_path, base, data, data_keys=AUGMENTED, train={"steps": 3, "batch_size": 5})
    job = jobs.forked(spec, *settings)

    parts = dict(setting.split("=", 1) for setting in settings).get("train.components", "transformer").split(",")
    loop = oracle.Loop(pipelines.load(base), oracle.flux_loss, rows, **AUGMENTED)
    assert_equals_plain_loop(job, loop.train(BATCHES, dict.fromkeys(parts, 0.1)))


FURTHER_CASES = [(family, ranks) for family in pipelines.FURTHER for ranks in (1, 3)]


@pytest.mark.parametrize(
    ("family", "ranks"), [case if case == ("hidream", 3) else sweep(*case) for case in FURTHER_CASES]
)
def test_a_further_family_equals_the_plain_loop_around_its_stock_pipeline(tmp_path, pipeline_of, family, ranks):
    """On three ranks, HiDream's tokens choose different experts, in training and in validation."""
    base = pipeline_of(family)
    rows = pipelines.save_images(tmp_path / "data", pipelines.sizes_for(base, SIZES))
    validation = pipelines.save_images(tmp_path / "held", pipelines.sizes_for(base, [WIDE, SQUARE]), seed=20)
    train = {"steps": 3, "batch_size": 5, "gradient_checkpointing": ranks == 3}
    keys = AUGMENTED | {"eval": str(tmp_path / "held")}
    job = jobs.forked(pipelines.write_spec(tmp_path, base, tmp_path / "data", ranks, keys, train))

    loop = oracle.Loop(pipelines.load(base), oracle.stock_loss(family), rows, **AUGMENTED)
    assert_equals_plain_loop(job, loop.train(BATCHES, {"transformer": 0.1}))
    expected = oracle.Loop(loop.pipeline, loop.loss, validation).mean_loss(0, [0, 1]).item()
    assert job.metrics[-1]["eval_loss"] == pytest.approx(expected, rel=1e-5)


def test_a_lora_equals_pefts_in_the_plain_loop(tmp_path, pipeline_of, shapes):
    base, (data, rows) = pipeline_of("sd"), shapes
    train = {
        "components": ["unet", "text_encoder"],
        "steps": 3,
        "batch_size": 5,
        "learning_rate": 1.0,
        "snr_gamma": 1.0,
    }
    spec = pipelines.write_spec(tmp_path, base, data, train=train, lora={"rank": 3, "alpha": 5}, export={"merge": True})
    job = jobs.forked(spec)

    pipeline, adapted = pipelines.load(base), []
    targets = {"unet": ["to_q", "to_k", "to_v", "to_out.0"], "text_encoder": ["q_proj", "k_proj", "v_proj", "out_proj"]}
    for part, names in targets.items():
        torch.manual_seed(0)
        config = peft.LoraConfig(r=3, lora_alpha=5, target_modules=names)
        adapted.append(peft.get_peft_model(getattr(pipeline, part), config))
    loop = oracle.Loop(pipeline, partial(oracle.sd_loss, snr_gamma=1.0), rows).train(
        BATCHES, dict.fromkeys(targets, 1.0)
    )
    for model in adapted:
        model.merge_and_unload()
    assert_equals_plain_loop(job, loop, "merged")


@pytest.mark.parametrize("settings", [sweep(["launch.processes=3"]), ["zero.offload=all"]], ids=" ".join)
def test_the_ema_is_evaluated_sampled_and_saved(tmp_path, pipeline_of, shapes, settings):
    """The EMA must be neither empty nor wrong, and evaluating it must not disturb the weights that train."""
    base, (data, rows) = pipeline_of("sd"), shapes
    spec = pipelines.write_spec(
        tmp_path, base, data, train={"steps": 3, "batch_size": 5, "ema": 0.6},
        eval={"every": 1, "prompts": ["a hen"], "inference_steps": 2},
    )  # fmt: skip
    job = jobs.forked(spec, *settings)

    loop = oracle.Loop(pipelines.load(base), oracle.sd_loss, rows).train(BATCHES, {"unet": 0.1}, ema=0.6)
    assert_equals_plain_loop(job, loop)
    assert oracle.difference(oracle.drawn(loop.pipeline, "a hen"), Image.open(job.output / "samples/step-3/0.png")) <= 1


def test_dreambooth_adds_the_loss_of_class_images_that_the_base_model_generated(tmp_path, pipeline_of):
    base = pipeline_of("sd")
    images = [pipelines.image(SQUARE, seed) for seed in (1, 2)]
    (tmp_path / "dog").mkdir()
    for number, image in enumerate(images):
        image.save(tmp_path / "dog" / f"{number}.png")
    keys = {"prompt": "a sks dog", "prior": {"prompt": "a dog", "count": 3, "weight": 0.5}}
    train = {"batch_size": 2, "components": ["unet", "text_encoder"]}
    job = jobs.forked(
        pipelines.write_spec(tmp_path, base, tmp_path / "dog", 2, keys, train, eval={"inference_steps": 2})
    )

    pipeline = pipelines.load(base)
    rows = [(image, "a sks dog") for image in images]
    rows += [(oracle.drawn(pipeline, "a dog", seed=2**31 + number), "a dog") for number in range(3)]
    loop = oracle.Loop(pipeline, oracle.sd_loss, rows, weights=dict.fromkeys([2, 3, 4], 0.5))
    assert_equals_plain_loop(job, loop.train([[0, 1, 2, 3], [0, 1, 4, 2]], {"unet": 0.1, "text_encoder": 0.1}))
    assert (job.column("images"), job.column("rows")) == ([2, 2], [4, 4])
