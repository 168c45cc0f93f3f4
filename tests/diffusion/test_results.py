"""What a diffusion run takes as its base, and what it leaves."""

import json
import shutil

import pytest
import torch
import transformers
from diffusers.pipelines.stable_diffusion.safety_checker import StableDiffusionSafetyChecker
from PIL import Image
from safetensors.torch import load_file, save_file

from tests.support import diffusion_oracle as oracle
from tests.support import exports, jobs, launchers, pipelines, single_file
from zlaunch.errors import UsageError

QUICKLY = {"optimizer": "adamw", "learning_rate": 0.02}
DRAWING = {"prompts": ["a hen"], "inference_steps": 2}


def test_the_command_trains_draws_and_says_how_to_load(tmp_path, pipeline_of, images):
    spec = pipelines.write_spec(tmp_path, pipeline_of("sd"), images, data_keys={"eval": 0.2}, lora={}, eval=DRAWING)
    job = launchers.command(spec)

    assert (job.status, job.err) == (0, "")
    for expected in [
        "4 images, 1 for validation",
        "SD 1.5/2, epsilon",
        "frozen: text_encoder (cached, then freed), vae (cached)",
        "lora.targets=to_q,to_k,to_v,to_out.0",
        "samples/step-2/0.png",
        "Validation loss: ",
        "pipeline.load_lora_weights(",
    ]:
        assert expected in job.out
    assert [result["kind"] for result in job.summary["results"]] == ["LoRA", "LoRA for ComfyUI"]
    assert jobs.json_lines(job.output / "samples/step-2.jsonl") == [
        {"step": 2, "prompt": "a hen", "picture": "step-2/0.png"}
    ]
    assert "--restart" in launchers.command(spec, "train.learning_rate=0.3").err


@pytest.mark.parametrize(
    ("family", "parts", "key"),
    [
        ("sd", "unet,text_encoder", "lora_te_text_model_encoder_layers_0_self_attn_q_proj.alpha"),
        ("sdxl", "unet,text_encoder,text_encoder_2", "lora_te2_text_model_encoder_layers_0_self_attn_q_proj.alpha"),
        ("flux", "transformer", "transformer.single_transformer_blocks.0.attn.to_q.lora_A.weight"),
    ],
)
def test_the_comfyui_file_has_the_same_strength_with_no_metadata(tmp_path, pipeline_of, images, family, parts, key):
    """diffusers reads kohya's keys too, and so stands in for ComfyUI."""
    base, lora = pipeline_of(family), {"rank": 4, "alpha": 16}
    spec = pipelines.write_spec(tmp_path, base, images, 1, train=QUICKLY, lora=lora, eval=DRAWING)
    job = jobs.forked(spec, f"train.components={parts}")

    tensors, pipeline = load_file(job.output / "comfyui.safetensors"), pipelines.load(base)
    assert key in tensors
    assert all(value == 4 for name, value in tensors.items() if name.endswith(".alpha"))
    torch.testing.assert_close(load_file(job.output / f"loras/{job.output.name}-step-000002.safetensors"), tensors)
    pipeline.load_lora_weights(tensors)
    expected = pipelines.loaded_as_told(job)
    for one in (pipeline, expected):
        one.fuse_lora(components=parts.split(","))
        one.unload_lora_weights()
    torch.testing.assert_close(oracle.weights(pipeline), oracle.weights(expected), atol=2e-4, rtol=0)
    assert oracle.difference(oracle.drawn(pipeline, "a hen"), Image.open(job.output / "samples/step-2/0.png")) <= 1


def test_frozen_parts_and_bystanders_leave_as_they_came_from_an_older_16_bit_download(tmp_path, images):
    """The base has pickles, `.fp16` names, old names for CLIP's and the VAE's weights, dropout and a safety checker."""
    base, pipeline = tmp_path / "base", pipelines.sd()
    small = {"hidden_size": 8, "intermediate_size": 9, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.CLIPConfig(text_config=small, vision_config=small | {"patch_size": 112}, projection_dim=4)
    checker = {
        "safety_checker": StableDiffusionSafetyChecker(config),
        "feature_extractor": transformers.CLIPImageProcessorPil(),
    }
    pipeline.register_modules(**checker)
    pipeline.text_encoder.config.attention_dropout = 0.5
    pipeline.to(torch.float16).save_pretrained(base)
    old = {"to_q": "query", "to_k": "key", "to_v": "value", "to_out.0": "proj_attn"}
    stored = {"vae": load_file(base / "vae/diffusion_pytorch_model.safetensors")}
    for new_name, old_name in old.items():
        stored["vae"] = {key.replace(new_name, old_name): value for key, value in stored["vae"].items()}
    (base / "vae/diffusion_pytorch_model.safetensors").unlink()
    torch.save(stored["vae"], base / "vae/diffusion_pytorch_model.bin")
    stored["text_encoder"] = {f"text_model.{key}": value for key, value in pipeline.text_encoder.state_dict().items()}
    stored["text_encoder"]["text_model.embeddings.position_ids"] = torch.arange(23)[None]
    (base / "text_encoder/model.safetensors").unlink()
    save_file(stored["text_encoder"], base / "text_encoder/model.fp16.safetensors")
    stored["safety_checker"] = load_file(base / "safety_checker/model.safetensors")
    spec = pipelines.write_spec(tmp_path, base, images, 1, train=QUICKLY | {"precision": "bf16"})
    job, uncached = jobs.forked(spec), jobs.forked(spec, "data.cache=false", f"output={tmp_path / 'uncached'}")

    assert job.column("loss") == pytest.approx(uncached.column("loss"), rel=1e-3)
    for part, tensors in stored.items():
        (file,) = (job.output / "model" / part).glob("*.safetensors")
        torch.testing.assert_close(load_file(file), tensors, atol=0, rtol=0)
    unet = load_file(job.output / "model/unet/diffusion_pytorch_model.safetensors")
    assert {value.dtype for value in unet.values()} == {torch.float16}
    assert pipelines.loaded_as_told(job).safety_checker is not None


@pytest.mark.parametrize(("family", "suffix"), [("sd", "ckpt"), ("sdxl", "safetensors")])
def test_a_single_file_is_converted_once(tmp_path, images, family, suffix):
    pipeline, file = pipelines.FAMILIES[family](), tmp_path / f"model.{suffix}"
    pipeline.save_pretrained(tmp_path / "settings")
    for weights in (tmp_path / "settings").glob("*/*.safetensors"):
        weights.unlink()
    tensors = single_file.checkpoint(pipeline) | ({"v_pred": torch.zeros(0)} if family == "sdxl" else {})
    save_file(tensors, file) if suffix == "safetensors" else torch.save({"state_dict": tensors}, file)
    spec = pipelines.write_spec(tmp_path, file, images, 1, lora={}, model_keys={"config": str(tmp_path / "settings")})
    job = jobs.forked(spec)

    result = pipelines.loaded_as_told(job)
    result.unload_lora_weights()
    torch.testing.assert_close(oracle.weights(result), oracle.weights(pipeline), atol=0, rtol=0)
    assert result.scheduler.config.prediction_type == ("v_prediction" if family == "sdxl" else "epsilon")
    assert "Converting" in job.out
    assert "Converting" not in jobs.prepared(spec, f"output={tmp_path / 'again'}")[2]


def test_the_printed_lines_load_a_base_that_has_only_its_16_bit_variant(tmp_path, images):
    pipelines.sd().to(torch.float16).save_pretrained(tmp_path / "base", variant="fp16")
    job = jobs.forked(pipelines.write_spec(tmp_path, tmp_path / "base", images, ranks=1, lora={}))

    told = pipelines.loaded_as_told(job)
    assert told.get_list_adapters()["unet"]
    assert told.text_encoder.dtype == told.unet.dtype


def test_the_printed_lines_draw_with_a_base_that_is_stored_in_16_bits(tmp_path):
    base = pipelines.save(tmp_path / "base", "flux", torch.bfloat16)
    models = exports.models_of(base, tmp_path / "run", ["transformer"], lora={}, export={"merge": True})
    results = exports.save(models)

    for kind in ("LoRA", "merged pipeline"):
        exec(results[kind].python, names := {})
        assert names["pipeline"]("a hen", width=16, height=16, num_inference_steps=1).images[0].size == (16, 16)


def test_a_lora_given_as_the_base_is_refused(tmp_path, images):
    save_file({"lora_unet_x.lora_up.weight": torch.ones(1)}, tmp_path / "lora.safetensors")
    with pytest.raises(UsageError, match="no whole SD or SDXL checkpoint"):
        jobs.prepared(pipelines.write_spec(tmp_path, tmp_path / "lora.safetensors", images))


@pytest.mark.parametrize(
    ("family", "overrides", "message"),
    [
        ("sd", ["train.components=vae"], "the VAE stays frozen. These can train: unet, text_encoder"),
        ("flux", ["train.components=unet"], "FLUX.1 has no unet. Did you mean transformer?"),
        ("sd", ["train.learning_rate={text_encoder: 1e-5}"], "text_encoder does not train"),
        ("sd", ["data.resolution=30"], "a multiple of 8. Set it to 32"),
        ("sd3", ["data.resolution=64"], "positions for 36 pixels"),
        ("sd", ["data.max_length=100"], "read a fixed length"),
        ("flux", ["train.snr_gamma=5"], "not for flow models"),
        ("sdxl", ["train.timestep_shift=3"], "it is for flow models"),
        ("sd3", ["train.guidance=1"], "takes no guidance value"),
        ("sd", ["lora.targets=to_qq"], "Did you mean to_q?"),
        (
            "sd",
            ["lora.targets=to_q", "train.components=unet,text_encoder"],
            "none of them is a layer of the text_encoder",
        ),
        ("sd", ["lora.also_train=conv_in"], "no meaning for `task: diffusion`"),
        ("sd", ["task=sft", "data.resolution=null"], "It is a diffusers pipeline"),
    ],
)
def test_a_setting_that_does_not_fit_the_family_is_refused(tmp_path, pipeline_of, images, family, overrides, message):
    with pytest.raises(UsageError) as error:
        jobs.prepared(pipelines.write_spec(tmp_path, pipeline_of(family), images), *overrides)
    assert message in str(error.value)


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("model_index.json", {"_class_name": "KandinskyPipeline"}, "KandinskyPipeline.*SDXL.*Z-Image"),
        ("model_index.json", {"unet": ["my_code", "Net"]}, "only classes of diffusers and transformers"),
        ("unet/config.json", {"in_channels": 8}, "takes 8 channels"),
        ("unet/config.json", {"cross_attention_dim": 11}, "is stored with shape"),
        ("scheduler/scheduler_config.json", {"prediction_type": "sample"}, "predicts sample"),
    ],
)
def test_a_pipeline_that_cannot_train_is_refused(tmp_path, pipeline_of, images, file, change, message):
    base = shutil.copytree(pipeline_of("sd"), tmp_path / "base")
    (base / file).write_text(json.dumps(json.loads((base / file).read_text()) | change))
    with pytest.raises(UsageError, match=message):
        jobs.prepared(pipelines.write_spec(tmp_path, base, images))


def test_cut_captions_and_enlarged_images_are_noted(tmp_path, pipeline_of):
    pipelines.save_images(tmp_path / "data", [(16, 16), (8, 8)])
    (tmp_path / "data/00.txt").write_text("a very long caption " * 3)
    _, _, out = jobs.prepared(pipelines.write_spec(tmp_path, pipeline_of("sd"), tmp_path / "data"))

    assert '1 of 2 captions are cut at 23 tokens: "a very long' in out
    assert "1 of 2 images are enlarged" in out
