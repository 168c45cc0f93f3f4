"""A ControlNet starts as diffusers starts it, trains as a plain loop around the stock pipeline does, and loads."""

import json
import shutil

import diffusers
import pytest
import torch
from diffusers.loaders.single_file_utils import convert_controlnet_checkpoint
from PIL import Image
from safetensors.torch import load_file, save_file

from tests.diffusion.test_quantized import ROUNDED, rounded
from tests.models.test_download import use_hub
from tests.rehearse.test_rehearse import rehearsed
from tests.support import controlnets, full_size, jobs, launchers, pipelines
from tests.support import diffusion_oracle as oracle
from tests.support import hub as stand_in
from tests.support.rescue import exactly, exported
from tests.support.sweeps import sweep
from zlaunch import load_pipeline
from zlaunch.errors import UsageError
from zlaunch.generate.images import Drawing, Sampler
from zlaunch.generate.result import loadable_result
from zlaunch.models.side_files import amend_config
from zlaunch.progress import Progress
from zlaunch.rescue import ExportOptions
from zlaunch.rescue.examine import examine
from zlaunch.spec import SpecFile
from zlaunch.tasks import task_class
from zlaunch.tensors.reader import shapes_only

SQUARE, WIDE, TALL = (16, 16), (32, 8), (8, 32)
SIZES = [SQUARE, WIDE, TALL, SQUARE, WIDE, SQUARE, TALL]
BATCHES = [[0, 1, 2, 3, 4], [5, 6], [0, 1, 2, 3, 4]]
TRAIN = {"steps": 3, "batch_size": 5, "learning_rate": 0.5}
WEIGHTS = "diffusion_pytorch_model.safetensors"


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pairs")
    return folder, controlnets.save_pairs(folder, SIZES)


def task_of(spec, *overrides):
    spec = SpecFile(spec, ["train.precision=fp32", *overrides]).spec
    kind = task_class(spec)
    task = kind(spec, kind.prepare(spec, Progress()), Progress())
    task.check()
    return task


def first_weights(task):
    component = task.components["controlnet"]
    return {
        name: component.read(component.origins[value]).float() for name, value in component.module.named_parameters()
    }


def settings(model):
    plain = json.loads(model.to_json_string())
    return {key: value for key, value in plain.items() if key[0] != "_" and key != "out_channels"}


def plain_loop(pipeline, controlnet, rows, **options):
    loop = oracle.Loop(controlnets.around(pipeline, controlnet), controlnets.loss, rows, flip=True)
    return loop.train(BATCHES, {"controlnet": TRAIN["learning_rate"]}, **options)


def assert_equals(job, loop):
    assert job.column("loss") == pytest.approx(loop.losses, rel=1e-5)
    assert job.column("grad_norm") == pytest.approx(loop.norms, rel=1e-4)
    expected = loop.pipeline.controlnet
    result = controlnets.load(job.output / "model", expected)
    torch.testing.assert_close(result.state_dict(), expected.state_dict(), atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("family", "overrides", "stock"),
    [
        ("sd", "{}", {}),
        ("sd2", "{conditioning_embedding_out_channels: [5, 7]}", {"widths": (5, 7)}),
        ("sdxl", "{}", {}),
        ("flux", "{}", {}),
        ("flux", "{num_layers: 1, num_single_layers: 0}", {"depths": (1, 0)}),
    ],
)
def test_it_starts_as_diffusers_starts_it(tmp_path, pipeline_of, pairs, family, overrides, stock):
    spec = controlnets.write_spec(tmp_path, pipeline_of(family), pairs[0])
    task = task_of(spec, "train.seed=7", f"model.overrides={overrides}")

    expected = controlnets.stock_start(pipelines.load(pipeline_of(family)), seed=7, **stock)
    exactly(first_weights(task), expected.state_dict())
    module = task.components["controlnet"].module
    assert settings(module) == settings(expected)
    assert all(parameter.untyped_storage().nbytes() == 4 for parameter in module.parameters())
    assert task.spec.train.components == ["controlnet"]


def test_it_starts_from_the_dequantized_weights_of_a_base_in_fp8(tmp_path, pipeline_of, pairs):
    base = shutil.copytree(pipeline_of("flux"), tmp_path / "base")
    stored, pipeline = load_file(base / "transformer" / WEIGHTS), pipelines.load(base)
    for name, weight in pipeline.transformer.named_parameters():
        if "attn.to_" in name and weight.ndim == 2:
            stored[name] = (stored[name] * 4).to(torch.float8_e4m3fn)
            stored[f"{name}_scale"] = torch.tensor(0.25)
            weight.data = stored[name].float() / 4
    save_file(stored, base / "transformer" / WEIGHTS)
    task = task_of(controlnets.write_spec(tmp_path, base, pairs[0]))

    exactly(first_weights(task), controlnets.stock_start(pipeline).state_dict())
    assert task.components["transformer"].quantized
    assert not task.components["controlnet"].quantized


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("sdxl", "launch.processes=3 train.gradient_checkpointing=true"),
        sweep("sdxl", "launch.processes=1"),
        sweep("sd", "launch.processes=3 data.cache=false zero.offload=all"),
        sweep("sd2", "launch.processes=1 train.gradient_checkpointing=true"),
        sweep("flux", "launch.processes=3 data.cache=false train.micro_batch_size=1"),
        sweep("flux", "launch.processes=1 zero.stage=2 zero.resident=auto"),
    ],
)
def test_it_trains_and_draws_as_the_plain_loop(tmp_path, pipeline_of, pairs, family, overrides):
    base, (data, rows) = pipeline_of(family), pairs
    control = data / "controls/00.png"
    samples = {"prompts": [{"prompt": "a hen", "image": str(control)}], "inference_steps": 2, "guidance": 2}
    spec = controlnets.write_spec(tmp_path, base, data, data_keys={"flip": True}, train=TRAIN, eval=samples)
    job = jobs.forked(spec, *overrides.split())

    pipeline = pipelines.load(base)
    loop = plain_loop(pipeline, controlnets.stock_start(pipeline), rows)
    assert_equals(job, loop)
    before, after = (Image.open(job.output / f"samples/step-{step}/0.png") for step in (0, 3))
    assert oracle.difference(before, after) > 2
    done = launchers.zlaunch("sample", job.output, "a hen", "--image", control, "--out", tmp_path / "sampled.png")
    assert (done.returncode, done.stderr) == (0, "")
    assert oracle.difference(after, Image.open(tmp_path / "sampled.png")) <= 1
    for stock in (loop.pipeline, pipelines.loaded_as_told(job)):
        assert oracle.difference(after, controlnets.drawn(stock, "a hen", Image.open(control), 2)) <= 1
    assert "ControlNetPipeline.from_pipe" in (job.output / "model/README.md").read_text()


def test_on_a_quantized_base_it_resumes_on_other_ranks_and_exports_its_ema(tmp_path, pipeline_of, pairs):
    """With no single blocks, the last block's layers for the text get no gradient."""
    base, (data, rows) = pipeline_of("flux"), pairs
    train = TRAIN | {"ema": 0.6, "gradient_checkpointing": True}
    spec = controlnets.write_spec(tmp_path, base, data, data_keys={"flip": True}, train=train, export={"comfyui": True})
    keys = ["model.quantize=fp8", "model.overrides.num_single_layers=0", "checkpoint.every=1"]
    jobs.forked(spec, *keys, "launch.processes=1", "train.steps=1")
    with pytest.raises(UsageError, match="num_layers"):
        jobs.prepared(spec, *keys, "model.overrides.num_layers=1", accept_changes=True)
    job = jobs.forked(spec, *keys, "launch.processes=3")

    start = controlnets.stock_start(pipelines.load(base), depths=(2, 0))
    assert_equals(job, plain_loop(rounded(base, "fp8", ROUNDED), start, rows, ema=0.6))
    assert job.summary["resumed_from"]
    result, checkpoint = load_file(job.output / "model" / WEIGHTS), job.output / "checkpoints/step-3"
    assert examine(job.output / "model").loads
    assert not examine(checkpoint).problems
    again = exported(checkpoint, tmp_path / "again", comfyui=True)
    only = exported(job.output / "model", tmp_path / "only", comfyui=True)
    for file in (job.output / "run.safetensors", again / WEIGHTS, again / "again.safetensors", *only.iterdir()):
        exactly(load_file(file), result)


@pytest.mark.sweep
@pytest.mark.parametrize("family", ["sd", "flux"])
def test_one_that_exists_trains_on_and_keeps_what_is_frozen(tmp_path, pipeline_of, pairs, family):
    base, (data, rows) = pipeline_of(family), pairs
    start = controlnets.trained(pipeline := pipelines.load(base))
    start.save_pretrained(tmp_path / "start", variant="fp16")
    spec = controlnets.write_spec(tmp_path, base, data, 1, {"flip": True}, train=TRAIN | {"freeze": ["to_k"]})
    job = jobs.forked(spec, f"model.parts.controlnet={tmp_path / 'start'}", "checkpoint.every=3")

    for name, parameter in start.named_parameters():
        parameter.requires_grad_(".to_k." not in name)
    assert_equals(job, plain_loop(pipeline, start, rows))
    torch.testing.assert_close(pipelines.loaded_as_told(job).controlnet.state_dict(), start.state_dict())
    again = exported(job.output / "checkpoints/step-3", tmp_path / "again")
    exactly(load_file(again / WEIGHTS), load_file(job.output / "model" / WEIGHTS))


def test_the_single_file_of_a_unets_has_the_original_keys_and_can_be_started_from(tmp_path, pairs):
    """diffusers' converter assumes the published numbers of levels and layers."""
    pipeline = pipelines.sd()
    pipeline.vae = diffusers.AutoencoderKL(**pipelines.VAE | pipelines.FOUR_LEVELS)
    sizes = {"block_out_channels": [4] * 4, "norm_num_groups": 2, "attention_head_dim": 2, "cross_attention_dim": 10}
    pipeline.unet = diffusers.UNet2DConditionModel(**sizes)
    pipeline.save_pretrained(tmp_path / "base")
    start = controlnets.trained(pipeline, widths=(16, 32, 96, 256))
    start.save_pretrained(tmp_path / "start")
    original = load_file(exported(tmp_path / "start", tmp_path / "one", comfyui=True) / "one.safetensors")
    exactly(convert_controlnet_checkpoint(original, start.config), start.state_dict())

    torch.save(original, tmp_path / "original.pth")
    spec = controlnets.write_spec(tmp_path, tmp_path / "base", pairs[0])
    for file in (tmp_path / "original.pth", tmp_path / "start" / WEIGHTS):
        exactly(first_weights(task_of(spec, f"model.parts.controlnet={file}")), start.state_dict())
    for extra, message in [("difference", "holds differences"), ("control_model.task_embedding", "task_embedding")]:
        save_file(original | {extra: torch.ones(1)}, tmp_path / f"{extra}.safetensors")
        with pytest.raises(UsageError, match=message):
            task_of(spec, f"model.parts.controlnet={tmp_path}/{extra}.safetensors")
    shuffle = shutil.copy(tmp_path / "original.pth", tmp_path / "control_v11e_sd15_shuffle.pth")
    with pytest.raises(UsageError, match="pools its residuals"):
        task_of(spec, f"model.parts.controlnet={shuffle}", "export.comfyui=true")


def test_a_folder_and_a_file_come_from_the_hub_and_a_plan_downloads_neither(tmp_path, pipeline_of, pairs, monkeypatch):
    start = controlnets.trained(pipelines.load(base := pipeline_of("flux")), depths=(1, 2))
    start.save_pretrained(tmp_path / "start")
    spec = controlnets.write_spec(tmp_path, base, pairs[0])
    files = {file.name: file.read_bytes() for file in (tmp_path / "start").iterdir()}
    with stand_in.serving() as hub:
        hub.repositories["me/folder"] = stand_in.Repository(False, files)
        hub.repositories["me/files"] = stand_in.Repository(False, {"canny.safetensors": files[WEIGHTS]})
        monkeypatch.setenv("HF_TOKEN", stand_in.READER)
        use_hub(hub.address, tmp_path / "home", monkeypatch.setattr)
        keys = [f"model.parts.controlnet=me/{place}" for place in ("folder", "files/canny.safetensors")]
        for key in keys:
            with shapes_only():
                assert settings(task_of(spec, key).components["controlnet"].module) == settings(start)
        assert not list((tmp_path / "home/hub").rglob("*.safetensors"))
        for key in keys:
            exactly(first_weights(task_of(spec, key)), start.state_dict())


def test_one_from_elsewhere_is_sampled_with_its_base_and_gets_one_file_from_its_shards(tmp_path, pipeline_of, pairs):
    start = controlnets.trained(pipeline := pipelines.load(base := pipeline_of("flux")))
    start.save_pretrained(folder := tmp_path / "start", max_shard_size="100kB")
    exactly(load_file(exported(folder, tmp_path / "one", comfyui=True) / "one.safetensors"), start.state_dict())

    control = pairs[0] / "controls/00.png"
    drawing = Drawing("a hen", size=SQUARE, pictures=(str(control),))
    sampler = Sampler(loadable_result(folder), ExportOptions(base=str(base)), Progress())
    expected = controlnets.drawn(controlnets.around(pipeline, start), "a hen", Image.open(control), 2)
    assert oracle.difference(sampler.draw(sampler.load(), drawing, 0, 2, 2), expected) <= 1
    with pytest.raises(UsageError, match="--image"):
        sampler.check(Drawing("a hen"))
    with pytest.raises(UsageError, match="takes a ControlNetModel"):
        Sampler(loadable_result(folder), ExportOptions(base=str(pipeline_of("sd"))), Progress())


def test_a_single_file_for_flux_shows_its_depth(tmp_path, pipeline_of, pairs):
    start = controlnets.trained(pipelines.load(base := pipeline_of("flux")), depths=(1, 2))
    save_file(start.state_dict(), file := tmp_path / "canny.safetensors")
    task = task_of(controlnets.write_spec(tmp_path, base, pairs[0]), f"model.parts.controlnet={file}")

    exactly(first_weights(task), start.state_dict())
    exactly(load_pipeline(base, parts={"controlnet": file}).controlnet.state_dict(), start.state_dict())


@pytest.mark.parametrize(
    ("family", "overrides", "key", "message"),
    [
        ("flux", "lora.rank=4", "lora", "Kontext"),
        ("sd", "train.components=controlnet,unet", "train.components", "Remove unet"),
        ("flux", "train.guidance=bypass", "train.guidance", "always reads"),
        ("flux", "model.overrides.num_layer=1", "model.overrides", "Did you mean num_layers"),
        ("flux", "model.overrides.num_layers=3", "model.overrides", "one of 1, 2"),
        ("flux", "model.overrides.num_layers=0", "model.overrides", "one of 1, 2"),
        ("sd", "model.overrides.conditioning_embedding_out_channels=[4]", "model.overrides", "takes 2 widths"),
        ("sd", "eval.prompts=[hen]", "eval.prompts", "draws from a picture"),
        ("sd", "data.control=[] train.components=controlnet", "train.components", "Add data.control"),
        ("sd", "data.control=[] model.overrides.num_layers=1", "model.overrides", "trains none"),
        ("sd3", "train.components=controlnet", "train.components", "SD, SDXL and FLUX.1"),
        ("sd3", "model.quantize=fp8", "model.quantize", "needs a `lora`"),
    ],
)
def test_keys_that_would_not_work_are_refused(tmp_path, pipeline_of, pairs, family, overrides, key, message):
    with pytest.raises(UsageError, match=message) as refusal:
        task_of(controlnets.write_spec(tmp_path, pipeline_of(family), pairs[0]), *overrides.split())
    assert refusal.value.key == key


@pytest.mark.parametrize(
    ("family", "made_for", "config", "override", "message"),
    [
        ("flux", "flux", {"num_mode": 10}, "", "union"),
        ("sdxl", "sdxl", {"num_control_type": 6}, "", "union"),
        ("flux", "flux", {"conditioning_embedding_channels": 16}, "", "XLabs"),
        ("flux", "flux", {"guidance_embeds": False}, "", "guidance_embeds is False"),
        ("sd", "sd", {"conditioning_channels": 1}, "", "conditioning_channels is 1"),
        ("sd", "sdxl", {}, "", "cross_attention_dim is 24"),
        ("sd", "flux", {}, "", "takes a ControlNetModel"),
        ("sd", "sd", {}, "data.control=[]", "Add data.control"),
        ("flux", "flux", {}, "model.overrides.num_layers=1", "sizes a new ControlNet"),
    ],
)
def test_a_start_that_does_not_fit_is_refused(
    tmp_path, pipeline_of, pairs, family, made_for, config, override, message
):
    controlnets.stock_start(pipelines.load(pipeline_of(made_for))).save_pretrained(tmp_path / "start")
    amend_config(tmp_path / "start", **config)
    spec = controlnets.write_spec(tmp_path, pipeline_of(family), pairs[0])
    with pytest.raises(UsageError, match=message):
        task_of(spec, f"model.parts.controlnet={tmp_path / 'start'}", *override.split())


@pytest.mark.sweep
@pytest.mark.parametrize(("family", "exists"), [("flux", False), ("flux", True), ("sdxl", True)])
def test_it_is_rehearsed_at_the_published_size(tmp_path, pairs, family, exists):
    base, keys = full_size.save_pipeline(tmp_path / "base", family), []
    if exists:
        kind = diffusers.FluxControlNetModel if family == "flux" else diffusers.ControlNetModel
        config = {"guidance_embeds": True, "num_layers": 5, "num_single_layers": 0}
        config = config if family == "flux" else full_size.SDXL_UNET
        (tmp_path / "start").mkdir()
        (tmp_path / "start/config.json").write_text(json.dumps(config | {"_class_name": kind.__name__}))
        keys = [f"model.parts.controlnet={tmp_path / 'start'}"]
    spec = controlnets.write_spec(tmp_path, base, pairs[0], data_keys={"resolution": 64, "max_length": None})
    screen = rehearsed(spec, *keys)

    assert "the ControlNet with the stock loader: it draws an image" in screen
    assert "The rehearsal passed" in screen
