"""`zlaunch init` on the diffusion trainers' recipes. These recipes are model-written, in the forms that users have."""

import json
import re
from copy import deepcopy
from functools import partial, reduce
from pathlib import Path

import pytest
import torch
import yaml
from diffusers.models.attention import FeedForward
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from tests.support import clips, controlnets, editing, jobs, pipelines, video_families, wan
from tests.support.sweeps import sweep
from zlaunch.errors import UsageError
from zlaunch.init.convert import convert
from zlaunch.init.project import initialize
from zlaunch.init.recipes import families, simpletuner
from zlaunch.models.pipeline import PipelineFolder
from zlaunch.spec import SpecFile
from zlaunch.spec.load import flat
from zlaunch.tasks.diffusion.families import FAMILIES, family_of

AI_TOOLKIT = {
    "type": "sd_trainer",
    "training_folder": "out",
    "network": {"linear": 8, "linear_alpha": 2},
    "datasets": [{"folder_path": "foxes", "resolution": [512, 768]}],
    "train": {"noise_scheduler": "flowmatch"},
    "model": {"name_or_path": "org/flux", "is_flux": True},
}
SIMPLETUNER = {"--model_family": "flux", "--model_type": "lora", "--data_backend_config": "config/backends.json"}
BACKEND = {"id": "foxes", "type": "local", "instance_data_dir": "foxes"}
LOKR = {"algo": "lokr", "linear_dim": 10000, "factor": 8, "apply_preset": {"target_module": ["Attention"]}}
KOHYA = {
    "pretrained_model_name_or_path": "org/sd",
    "train_data_dir": "foxes",
    "network_module": "networks.lora",
    "resolution": "512,512",
}
MUSUBI = {"dit": "wan.safetensors", "dataset_config": "clips.toml", "network_module": "networks.lora_wan"}
RECIPES = {"ai-toolkit": AI_TOOLKIT, "SimpleTuner": SIMPLETUNER, "kohya": KOHYA, "musubi": MUSUBI}
CONDITIONING = {"dataset_type": "conditioning", "type": "local", "conditioning_type": "reference_strict"}
LINKED = [
    CONDITIONING | {"id": "a", "instance_data_dir": "before"},
    CONDITIONING | {"id": "b", "instance_data_dir": "./dogs"},
    CONDITIONING | {"id": "masks", "instance_data_dir": "dogs", "conditioning_type": "mask"},
]
DATASET_TOML = """[general]
resolution = 16
[[datasets]]
batch_size = 4
  [[datasets.subsets]]
  image_dir = 'foxes'
  num_repeats = 2
  [[datasets.subsets]]
  image_dir = 'dogs'
  is_reg = true
"""


@pytest.fixture(autouse=True)
def in_a_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pipelines.save_images(Path("foxes"), [(16, 16), (24, 16), (16, 24)])
    pipelines.save_images(Path("dogs"), [(16, 16)], seed=5)
    pipelines.save_images(Path("before"), [(16, 16), (24, 16), (16, 24)], seed=9)
    Path("clips").mkdir()
    Path("clips.toml").write_text("[[datasets]]\nvideo_directory = 'clips'\ntarget_frames = [9]\nresolution = 32")
    pairs = "image_directory = 'foxes'\ncontrol_directory = 'before'\nresolution = 64\nbatch_size = 2"
    Path("pairs.toml").write_text(f"[[datasets]]\n{pairs}")
    Path("samples.txt").write_text("a fox --w 32 --h 32 --f 7 --s 2 --i dogs/00.png\na hen --w 32 --h 32 --f 5 --s 2")
    Path("config").mkdir()
    Path("dataset.toml").write_text(DATASET_TOML)


def with_keys(values, changes):
    values = deepcopy(values)
    for dotted, value in changes.items():
        *sections, name = dotted.split(".")
        inner = reduce(
            lambda outer, key: outer[int(key)] if key.isdigit() else outer.setdefault(key, {}), sections, values
        )
        inner[int(name) if name.isdigit() else name] = value
    return values


def written(tool, changes):
    """Writes the tool's recipe, with a BOM and CRLF. For SimpleTuner, `backend` and `lycoris` go to their own files."""
    if tool == "ai-toolkit":
        job = {"job": "extension", "config": {"name": "fox", "process": [with_keys(AI_TOOLKIT, changes)]}}
        name, text = "recipe.yaml", yaml.safe_dump(job)
    elif tool in ("kohya", "musubi"):
        values = RECIPES[tool] | changes
        lines = (f"{key} = {json.dumps(value)}" for key, value in values.items() if value is not None)
        name, text = "recipe.toml", "[any_section]\n" + "\n".join(lines)
    else:
        values = with_keys(SIMPLETUNER | {"backend": BACKEND, "lycoris": LOKR}, changes)
        cache = {"id": "text", "dataset_type": "text_embeds", "type": "local"}
        backend = values.pop("backend")
        links = backend.get("conditioning_data")
        linked = [one for one in LINKED if one["id"] in (links if isinstance(links, list) else [links])]
        Path("config/backends.json").write_text(json.dumps([backend, cache, *linked]))
        Path("config/lycoris_config.json").write_text(json.dumps(values.pop("lycoris")))
        name, text = "config/config.json", json.dumps(values, indent=1)
    Path(name).write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    return Path(name)


def converted(recipe, gpus=None):
    """The keys of the new spec, and the settings that were refused. It loads once the line that names those is gone."""
    try:
        initialize(Path("spec.yaml"), None, recipe, None, gpus)
    except UsageError:
        if not Path("spec.yaml").exists():
            raise
    text = Path("spec.yaml").read_text()
    Path("spec.yaml").write_text(re.sub("(?m)^not_carried_over.*", "", text))
    SpecFile(Path("spec.yaml"))
    values = yaml.safe_load(text)
    lost = values.pop("not_carried_over", [])
    return dict(flat(values)), lost


def short(text):
    """Keys and values, from YAML on one line."""
    return yaml.safe_load(f"{{{text}}}")


@pytest.mark.parametrize(
    ("tool", "changes", "expected"),
    [
        (
            "ai-toolkit",
            "",
            "output: out/fox, lora.rank: 8, lora.alpha: null, data.resolution: [512, 768], train.steps: 1000, "
            "train.batch_size: 1, train.learning_rate: 1.0e-6, train.epsilon: 1.0e-6, train.weight_decay: 0.01, "
            "train.schedule: constant, train.precision: fp32, train.timestep_sampling: logit_normal, "
            "train.timestep_shift: 1, train.guidance: 1, export.dtype: fp16, checkpoint.every: 1000",
        ),
        (
            "ai-toolkit",
            "model: {name_or_path: org/sd}, train.noise_scheduler: ddpm, network.conv: 4, train.min_snr_gamma: 5, "
            "train.train_text_encoder: true, train.text_encoder_lr: 1.0e-7",
            "lora.alpha: 2, lora.conv_rank: 4, train.snr_gamma: 5, train.timestep_shift: null, "
            "train.components: [unet, text_encoder], train.learning_rate: 1.0e-6",
        ),
        (
            "ai-toolkit",
            "train.gradient_accumulation_steps: 4, train.steps: 2000, train.ema_config: {use_ema: true}",
            "train.batch_size: 1, train.steps: 500, checkpoint.every: 250, train.ema: 0.999, train.ema_warmup: false",
        ),
        ("ai-toolkit", "train.gradient_accumulation: 4", "train.batch_size: 4, train.steps: 1000"),
        ("ai-toolkit", "train.optimizer: prodigy, train.lr: 1", "train.learning_rate: 1, train.weight_decay: 0"),
        (
            "ai-toolkit",
            "datasets.0.shuffle_tokens: true, datasets.0.cache_text_embeddings: true, train.timestep_type: shift",
            "data.shuffle_tags: null, train.timestep_sampling: uniform, train.timestep_shift: null",
        ),
        (
            "ai-toolkit",
            "model.arch: 'zimage:turbo', sample: {prompts: [a], neg: blurry, guidance_scale: 1}",
            "eval.guidance: 0, eval.negative: null",
        ),
        ("ai-toolkit", "model.quantize: true, model.qtype: uint6", "model.quantize: int8"),
        ("ai-toolkit", "train.bypass_guidance_embedding: true", "train.guidance: bypass"),
        (
            "ai-toolkit",
            "model: {name_or_path: org/sd3, arch: sd3, quantize: true, quantize_te: false}, train.timestep_type: shift",
            "train.timestep_sampling: uniform, train.timestep_shift: 3, train.loss_weighting: none, "
            "model.quantize: fp8, model.quantize_encoders: false, train.guidance: null",
        ),
        (
            "ai-toolkit",
            "network: {type: lokr, linear: 8, lokr_factor: 4}, trigger_word: '007', model.arch: qwen_image, "
            "sample: {neg: blurry, samples: [{prompt: a}, {prompt: b, width: 768}]}",
            "lora.method: lokr, lora.rank: 10000, lora.factor: 4, data.trigger: '007', eval.negative: blurry, "
            "eval.prompts: [{prompt: a, size: 512x512}, {prompt: b, size: 768x512}], eval.guidance: 7",
        ),
        (
            "SimpleTuner",
            "",
            "model.path: black-forest-labs/FLUX.1-Krea-dev, lora.rank: 16, lora.dropout: 0.1, train.batch_size: 4, "
            "train.epochs: 1, train.learning_rate: 4.0e-7, train.max_grad_norm: 0, train.max_grad_value: 2, "
            "train.timestep_sampling: logit_normal, train.timestep_shift: 3, data.caption_dropout: 0.1, "
            "data.resolution: 1024, data.path: [{path: foxes, captions: filename}]",
        ),
        (
            "SimpleTuner",
            "backend.repeats: 2, backend.crop: true, backend.caption_strategy: instanceprompt, "
            "backend.instance_prompt: sks, backend.resolution: 0.59, backend.resolution_type: area",
            "data.buckets: false, data.resolution: 768, "
            "data.path: [{path: foxes, repeat: 3, captions: prompt, prompt: sks}]",
        ),
        (
            "SimpleTuner",
            "lora_type: lycoris, lora_rank: 4, model_flavour: schnell, grad_clip_method: norm",
            "lora.method: lokr, lora.rank: 10000, lora.factor: 8, lora.dropout: null, train.guidance: null, "
            "data.max_length: 256, model.training_adapter: ostris/FLUX.1-schnell-training-adapter, "
            "train.max_grad_norm: 2, train.max_grad_value: null",
        ),
        (
            "SimpleTuner",
            "lr_scheduler: constant, lr_warmup_steps: 9, flow_schedule_shift: 0, flow_schedule_auto_shift: true, "
            "optimizer_config: 'weight_decay=0.1,eps=1e-7', adam_epsilon: 1",
            "train.warmup_steps: null, train.timestep_shift: null, train.weight_decay: 0.1, train.epsilon: 1.0e-7",
        ),
        (
            "SimpleTuner",
            "--model_family: lumina2, flow_schedule_shift: 0, flow_schedule_auto_shift: true, validation_prompt: a",
            "train.timestep_shift: 3.1582, eval.negative: 'blurry, cropped, ugly'",
        ),
        (
            "SimpleTuner",
            "--model_family: flux2, model_flavour: dev, flux_guidance_value: 4, tokenizer_max_length: 77, "
            "pretrained_vae_model_name_or_path: madebyollin/sdxl-vae-fp16-fix, validation_prompt: a, "
            "num_processes: 8, num_machines: 1, context_parallel_size: 4, dynamo_backend: inductor",
            "train.guidance: 1, data.max_length: null, model.parts.vae: null, eval.negative: null, "
            "train.batch_size: 8, zero.sequence_parallel: 4, train.compile: true",
        ),
        ("SimpleTuner", "--model_family: sd3, tokenizer_max_length: 512", "data.max_length: 154"),
        ("SimpleTuner", "--model_family: auraflow, model_flavour: pony", "data.max_length: 768"),
        (
            "SimpleTuner",
            "lr_scheduler: cosine, lr_warmup_steps: 90, max_train_steps: 90, learning_rate: 4.0e-5",
            "train.schedule: cosine, train.warmup_steps: null, train.min_lr_ratio: 0.01",
        ),
        (
            "kohya",
            "",
            "lora.rank: 4, lora.alpha: 1, train.components: [unet, text_encoder], train.steps: 1600, "
            "train.learning_rate: 2.0e-6, train.weight_decay: 0.01, train.precision: fp32, data.buckets: false, "
            "data.resolution: 512, train.schedule: constant",
        ),
        (
            "kohya",
            "pretrained_model_name_or_path: org/ponyXL, clip_skip: 2, text_encoder_lr: [1.0e-5, 0], unet_lr: 1.0e-4, "
            "network_args: [conv_dim=8], optimizer_args: ['betas=(0.9, 0.99)'], max_train_epochs: 3, "
            "max_train_steps: 9",
            "model.clip_skip: null, train.learning_rate.text_encoder_2: 1.0e-5, train.learning_rate.unet: 1.0e-4, "
            "lora.conv_rank: 8, lora.conv_alpha: 1, train.betas: [0.9, 0.99], train.epochs: 3, train.steps: null",
        ),
        (
            "kohya",
            "network_module: networks.lora_flux, model_prediction_type: raw",
            "train.timestep_sampling: uniform, train.timestep_shift: 3, train.guidance: 3.5",
        ),
        (
            "kohya",
            "network_module: networks.lora_sd3, text_encoder_lr: [1.0e-5, 0]",
            "train.timestep_sampling: uniform, train.timestep_shift: 1, train.loss_weighting: sigma_squared, "
            "train.components: [transformer, text_encoder]",
        ),
        (
            "kohya",
            "network_module: networks.lora_flux, timestep_sampling: sigmoid, sigmoid_scale: 1.3, "
            "discrete_flow_shift: 3.2, model_prediction_type: raw, network_train_unet_only: true",
            "train.timestep_sampling: logit_normal, train.timestep_shift: 1, train.logit_std: 1.3, "
            "train.loss_weighting: null, train.components: [transformer]",
        ),
        (
            "kohya",
            "dataset_config: dataset.toml, train_batch_size: 1, prior_loss_weight: 0.5",
            "data.path: [dataset.toml], train.batch_size: 2, data.prior.weight: 0.5",
        ),
        (
            "kohya",
            "network_module: null",
            "lora.rank: null, export.comfyui: true, train.components: [unet, text_encoder]",
        ),
        (
            "ai-toolkit",
            "model.arch: 'wan22_14b:t2v', model.model_kwargs.train_high_noise: false, train.timestep_type: shift, "
            "datasets.0: {folder_path: clips, num_frames: 40, resolution: 632, fps: 12}, "
            "sample: {prompts: [a --w 832 --frames 18, b --n dark], num_frames: 17}",
            "model.path: Wan-AI/Wan2.2-T2V-A14B-Diffusers, model.parts.transformer_2: org/flux, data.frames: 37, "
            "data.fps: null, data.resolution: 640, train.components: [transformer_2], train.timestep_shift: 5, "
            "eval.frames: 17, eval.prompts: [{prompt: a, size: 832x512}, {prompt: b, negative: dark, size: 512x512}]",
        ),
        (
            "ai-toolkit",
            "model.arch: wan22_5b, datasets.0: {folder_path: clips, num_frames: 9, do_i2v: true, "
            "shrink_video_to_frames: false}",
            "train.first_frame: 1, data.fps: 24",
        ),
        (
            "ai-toolkit",
            "model.arch: wan21, trigger_word: sks, train.unload_text_encoder: true, "
            "datasets.0.caption_dropout_rate: 0.1",
            "data.frames: 1, data.path: [{path: foxes, captions: prompt, prompt: sks}], data.caption_dropout: null",
        ),
        (
            "ai-toolkit",
            "model.arch: flux_kontext, datasets.0.control_path: before, sample.prompts: [a --ctrl_img x.png]",
            "model.path: black-forest-labs/FLUX.1-Kontext-dev, model.parts.transformer: org/flux, train.guidance: 1, "
            "data.path: [{path: foxes, control: [./before]}], eval.prompts: [{prompt: a, image: [x.png]}]",
        ),
        (
            "ai-toolkit",
            "model.arch: qwen_image_edit_plus, datasets.0.control_path_1: dogs, datasets.0.control_path_3: before, "
            "sample.samples: [{prompt: a, ctrl_img_1: x.png, ctrl_img_2: y.png}, {prompt: b}]",
            "data.path: [{path: foxes, control: [./dogs, ./before]}], "
            "eval.prompts: [{prompt: a, image: [x.png, y.png]}]",
        ),
        (
            "SimpleTuner",
            "--model_family: wan, model_flavour: i2v-14b-2.2-low, flow_schedule_shift: 2, backend.dataset_type: video, "
            "validation_prompt: a",
            "train.components: [transformer_2], train.timestep_shift: 5, data.frames: 73, eval.prompts: null",
        ),
        (
            "SimpleTuner",
            "--model_family: ltxvideo, framerate: 30, backend.dataset_type: video, backend.video.num_frames: 48, "
            "validation_prompt: a",
            "data.frames: 41, data.fps: 30, data.max_length: 226, eval.frames: 121",
        ),
        (
            "SimpleTuner",
            "--model_family: flux2, backend.conditioning_data: [b, a], conditioning_multidataset_sampling: combined",
            "data.path: [{path: foxes, captions: filename, control: [./dogs, ./before]}]",
        ),
        (
            "SimpleTuner",
            "backend.conditioning_data: masks",
            "data.path: [{path: foxes, captions: filename, masks: dogs}]",
        ),
        (
            "SimpleTuner",
            "--model_type: full, controlnet: true, backend.conditioning_data: a, base_model_precision: int8-quanto",
            "train.components: [controlnet], model.overrides.num_single_layers: 10, model.quantize: int8",
        ),
        (
            "kohya",
            "network_module: null, conditioning_data_dir: before, controlnet_model_name_or_path: canny.safetensors",
            "train.components: [controlnet], data.control: ./before, model.parts.controlnet: canny.safetensors",
        ),
        (
            "kohya",
            "network_module: null, conditioning_data_dir: before, masked_loss: true",
            "train.components: [unet, text_encoder], data.control: null, data.masks: before",
        ),
        (
            "musubi",
            "task: i2v-A14B, min_timestep: 900, timestep_sampling: shift, discrete_flow_shift: 5, fp8_base: true, "
            "sample_prompts: samples.txt",
            "model.path: Wan-AI/Wan2.2-I2V-A14B-Diffusers, model.parts.transformer: wan.safetensors, lora.alpha: 1, "
            "train.components: [transformer], train.timestep_sampling: logit_normal, train.timestep_shift: 5, "
            "model.quantize: fp8, eval.frames: 5, eval.prompts: [{prompt: a fox, image: [dogs/00.png]}]",
        ),
        (
            "musubi",
            "task: t2v-A14B, dit_high_noise: high.safetensors",
            "model.parts.transformer: high.safetensors, model.parts.transformer_2: wan.safetensors, "
            "train.components: [transformer, transformer_2], train.timestep_sampling: uniform, train.timestep_shift: 1",
        ),
        (
            "musubi",
            "network_module: networks.lora_qwen_image, edit_plus: true, dataset_config: pairs.toml, "
            "timestep_sampling: qwen_shift",
            "model.path: Qwen/Qwen-Image-Edit-2509, data.control: control_directory, train.batch_size: 2, "
            "train.timestep_shift: null",
        ),
    ],
)
def test_a_recipe_trains_as_its_tool_would(tool, changes, expected):
    values, lost = converted(written(tool, short(changes)))
    expected = short(expected)
    assert ({key: values.get(key) for key in expected}, lost) == (expected, [])


@pytest.mark.parametrize(
    ("tool", "changes", "refused"),
    [
        ("ai-toolkit", "train.optimizer: adafactor", "train.optimizer"),
        ("ai-toolkit", "train.timestep_type: weighted", "train.timestep_type"),
        ("ai-toolkit", "train.lr_scheduler: linear", "train.lr_scheduler"),  # torch's LinearLR rises.
        ("ai-toolkit", "train.brand_new: 1", "train.brand_new"),
        (
            "ai-toolkit",
            "datasets: [{folder_path: foxes, flip_x: true}, {folder_path: dogs}]",
            "datasets.0.flip_x",
        ),
        ("SimpleTuner", "lr_scheduler: cosine, lr_warmup_steps: 10, max_train_steps: 90", "lr_scheduler"),
        ("SimpleTuner", "loss_type: huber", "loss_type"),
        ("SimpleTuner", "--model_type: lroa", "model_type"),
        ("SimpleTuner", "grad_clip_method: values", "grad_clip_method"),
        ("SimpleTuner", "base_model_precision: fp16-sdnq", "base_model_precision"),
        ("SimpleTuner", "backend.probability: 0.5", "0.probability"),
        (
            "SimpleTuner",
            "lora_type: lycoris, lycoris.apply_preset: "
            "{target_module: [Attention, FeedForward], module_algo_map: {FeedForward: {factor: 4}}}",
            "apply_preset.module_algo_map.FeedForward.factor",
        ),
        ("SimpleTuner", "--model_family: sana", "sana_latent_scale"),
        (
            "SimpleTuner",
            "--model_family: ernie, flow_schedule_shift: 0, flow_schedule_auto_shift: 1",
            "flow_schedule_auto_shift",
        ),
        ("ai-toolkit", "model.name_or_path: org/schnell, train.timestep_type: shift", "train.timestep_type"),
        ("kohya", "network_module: networks.lora_flux", "model_prediction_type"),
        ("kohya", "max_token_length: 225", "max_token_length"),
        ("kohya", "network_args: [rank_dropout=0.1]", "network_args.rank_dropout"),
        ("kohya", "lr_scheduler: cosine_with_restarts, lr_scheduler_num_cycles: 3", "lr_scheduler"),
        ("kohya", "optimizer_type: Prodigy, learning_rate: 1, optimizer_args: [d_coef=2]", "optimizer_args.d_coef"),
        ("ai-toolkit", "model.arch: wan21_i2v", "datasets.num_frames"),
        ("ai-toolkit", "model.arch: flux_kontext, datasets.0.control_path: [before, dogs]", "datasets.0.control_path"),
        (
            "ai-toolkit",
            "model.arch: wan22_5b, datasets: [{folder_path: clips, num_frames: 9, do_i2v: true}, "
            "{folder_path: dogs, num_frames: 9}]",
            "datasets.0.do_i2v",
        ),
        (
            "SimpleTuner",
            "--model_family: flux2, backend.conditioning_data: [a, b]",
            "conditioning_multidataset_sampling",
        ),
        (
            "SimpleTuner",
            "--model_family: ltxvideo, backend.dataset_type: video, backend.video.is_i2v: true",
            "0.video.is_i2v",
        ),
        (
            "kohya",
            "pretrained_model_name_or_path: org/sdxl, network_module: null, conditioning_data_dir: before",
            "control_net_lr",
        ),
        ("musubi", "task: t2v-A14B, min_timestep: 500", "min_timestep"),
        ("musubi", "task: t2v-A14B, dit: high_noise.safetensors, max_timestep: 875", "dit"),
    ],
)
def test_a_loss_that_matters_is_refused_by_name(tool, changes, refused):
    assert converted(written(tool, short(changes)))[1] == [refused]


@pytest.mark.parametrize(
    ("tool", "changes", "message"),
    [
        ("ai-toolkit", "model.arch: ltx2", 'model.arch = "ltx2"` asks for a model'),
        ("ai-toolkit", "datasets.0.control_path: before", "control_path.* as for a control LoRA"),
        ("ai-toolkit", "model.arch: wan21, datasets.0.control_path: before", "takes none"),
        ("ai-toolkit", "model.arch: qwen_image_edit", "has no `control_path`"),
        ("ai-toolkit", "model.arch: flux2, datasets.0.controls: [depth]", "make or draw the controls"),
        ("ai-toolkit", "datasets.0.num_frames: 9", "num_frames = 9` asks for clips"),
        ("SimpleTuner", "--model_family: hunyuanvideo", "hunyuanvideo.* asks for a model"),  # It is version 1.5.
        ("SimpleTuner", "--model_family: wan, model_flavour: flf2v-14b-2.1", "flf2v.* asks for a model"),
        ("SimpleTuner", "model_flavour: kontext, backend.conditioning.type: canny", "make or draw the controls"),
        ("SimpleTuner", "model_flavour: kontext, backend.conditioning_data: gone", "names no conditioning backend"),
        ("SimpleTuner", "controlnet: true, backend.conditioning_data: a", "a LoRA of a ControlNet"),
        ("SimpleTuner", "controlnet: true, --model_type: full", "has no `conditioning_data`"),
        ("SimpleTuner", "--model_type: full, backend.conditioning_data: a", "takes none"),
        ("SimpleTuner", "backend.dataset_type: video", "video.* asks for clips"),
        ("kohya", "network_module: null, conditioning_data_dir: before, cond_emb_dim: 32", "cond_emb_dim.* lacks"),
        ("musubi", "task: t2v-14B-FC", "FC.* asks for a model"),
        ("musubi", "dataset_config: pairs.toml", "takes none"),
        ("musubi", "network_module: networks.lora_hv_1_5", "hv_1_5.* asks for a model"),
        ("SimpleTuner", "--data_backend_config: gone.json", "gone.json.* is not here"),
        ("kohya", "max_resolution: '512,512'", "preset of kohya's GUI"),
    ],
)
def test_another_kind_of_job_makes_no_spec(tool, changes, message):
    with pytest.raises(UsageError, match=message):
        converted(written(tool, short(changes)))


@pytest.mark.parametrize(("family", "outcome"), [("flux", "would not read it"), ("lumina2", "eval.negative")])
def test_the_account_says_what_became_of_a_negative_prompt(family, outcome):
    keys = {"--model_family": family, "validation_prompt": "a", "validation_negative_prompt": "ugly"}
    ledger = convert(written("SimpleTuner", keys | {"validation_resolution": "512x768"}))
    whys = {setting.name: setting.why for config in ledger.configs for setting in config.settings if setting.why}
    assert outcome in whys["validation_negative_prompt"]
    assert whys["validation_resolution"] == "eval.size"


def test_a_kohya_command_wins_over_its_config():
    written("kohya", {"network_dim": 4, "lr_scheduler": "cosine", "lr_warmup_steps": 100, "train_batch_size": 3})
    Path("prompts.txt").write_text("# a comment\na fox --w 832 --h 1216 --l 6 --s 28 --n blurry, low --d 1\n")
    Path("train.sh").write_text(
        "accelerate launch --config_file accelerate.yaml --num_processes 2 sd-scripts/sdxl_train_network.py \\\n"
        '  --config_file recipe --network_dim=32 --network_args "conv_dim=8" "conv_alpha=4" --flip_aug \\\n'
        "  --sample_prompts prompts.txt --sample_every_n_epochs 2\n"
    )
    values, lost = converted(Path("train.sh"))
    expected = short(
        "lora.rank: 32, lora.conv_alpha: 4, train.batch_size: 6, train.warmup_steps: 50, data.flip: true, "
        "train.components: [unet, text_encoder, text_encoder_2], eval.prompts: [a fox], eval.size: 832x1216, "
        "eval.negative: 'blurry, low', eval.guidance: 6, eval.inference_steps: 28, eval.every: 2 epochs"
    )
    assert ({key: values.get(key) for key in expected}, lost) == (expected, [])


def test_a_kohya_config_alone_is_told_by_the_models_file():
    save_file({"conditioner.embedders.1.model.ln_final.bias": torch.zeros(1)}, "mine.safetensors")
    values, _ = converted(written("kohya", {"pretrained_model_name_or_path": "mine.safetensors"}))
    assert values["train.components"] == ["unet", "text_encoder", "text_encoder_2"]


JUNK = st.sampled_from([0, -1, 1e400, 0.5, True, "", "auto", "a b", "(", "$X", "\0", [], [1, "x"], [[]], {"a": [{}]}])


@settings(max_examples=120, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.sampled_from(list(RECIPES)), st.data())
def test_whatever_the_values_no_key_vanishes(tool, data):
    dialect = {"ai-toolkit": "ai_toolkit", "SimpleTuner": "simpletuner", "kohya": "kohya"}.get(tool, tool)
    source = "".join(file.read_text() for file in Path(families.__file__).parent.glob(f"{dialect}*.py"))
    names = sorted({*re.findall(r'recipe\["([\w.]+)"\]', source)})
    inner = {"ai-toolkit": "datasets.0.", "SimpleTuner": "backend."}.get(tool, "")
    names += [inner + name for name in sorted({*re.findall(r'(?:dataset|backend)\["(\w+)"\]', source)})]
    changes = data.draw(st.dictionaries(st.sampled_from(names), JUNK, max_size=4))
    try:
        ledger = convert(written(tool, changes))
    except UsageError:
        return
    assert all(setting.outcome for config in ledger.configs[:-1] for setting in config.settings)


def test_a_conversion_knows_each_family_as_training_does():
    for row in (one for one in vars(families).values() if isinstance(one, families.Family)):
        family = FAMILIES[row.pipeline]
        rule = family.control_rule
        assert (row.denoiser, row.frame_stride) == (family.denoiser, family.frame_stride), row
        assert row.references == range(rule.fewest, rule.most + 1), row


def test_the_patterns_select_the_layers_of_the_real_classes():
    known = {row.pipeline: row for row in vars(families).values() if isinstance(row, families.Family)}
    assert known.keys() <= FAMILIES.keys()
    targets = {row.family.pipeline: row.targets for row in simpletuner.MODELS.values()}
    others = editing.kontext, editing.qwen_edit, editing.EDITING["qwen_2509"], wan.wan21, wan.wan22_i2v
    for build in (*pipelines.EVERY.values(), *others, video_families.hunyuan_video, video_families.ltx):
        pipeline = build()
        if not (row := known.pop(type(pipeline).__name__, None)):
            continue
        modules = dict(getattr(pipeline, row.denoiser).named_modules())
        layers = [name for name, module in modules.items() if isinstance(module, torch.nn.Linear | torch.nn.Conv2d)]

        def within(is_wanted, modules=modules, layers=layers):
            outer = tuple(f"{name}." for name, module in modules.items() if name and is_wanted(type(module)))
            return [name for name in layers if name.startswith(outer)]

        def matched(pattern, layers=layers):
            return [name for name in layers if pattern and re.search(pattern, name)]

        if row is not families.HUNYUAN_VIDEO:  # No tool chooses its layers by their class.
            assert matched(row.attention) == within(lambda kind: kind.__name__.endswith("Attention")), row
            assert matched(row.feed_forward) == within(lambda kind: kind.__name__ == FeedForward.__name__), row
        assert set(matched(row.blocks)) & set(matched(row.attention)), row
        assert all(matched(rf"\.{target}$") for target in targets.get(row.pipeline, ())), row
    assert not known


@pytest.mark.parametrize(
    ("tool", "family", "changes", "adapted"),
    [
        sweep(
            "ai-toolkit",
            "flux",
            "model.name_or_path: tiny, datasets.0.resolution: [16, 32], train.steps: 2, train.lr: 0.01, "
            "trigger_word: sks, "
            "network.network_kwargs.ignore_if_contains: [transformer.single_], train.ema_config.use_ema: true, "
            "sample: {prompts: ['[trigger] runs'], width: 16, height: 32, sample_steps: 2}",
            r"transformer\.transformer_blocks\.",
        ),
        sweep(
            "SimpleTuner",
            "sd3",
            "--model_family: sd3, pretrained_model_name_or_path: tiny, resolution: 16, max_train_steps: 2, "
            "mixed_precision: 'no', optimizer: optimi-lion, validation_prompt: a fox, validation_resolution: 16, "
            "validation_num_inference_steps: 2",
            r"transformer\..*\.to_(q|k|v|out\.0)\.",
        ),
        sweep(
            "kohya",
            "sdxl",
            "pretrained_model_name_or_path: tiny, dataset_config: dataset.toml, max_train_steps: 2, min_snr_gamma: 5, "
            "noise_offset: 0.05, shuffle_caption: true, resolution: 16",
            r"unet\..*attentions\.|text_encoder",
        ),
    ],
)
def test_a_converted_recipe_trains(tool, family, changes, adapted):
    pipelines.save(Path("tiny"), family)
    assert converted(written(tool, short(changes)))[1] == []
    job = jobs.forked(Path("spec.yaml").absolute(), "launch.processes=2", "launch.device=cpu")
    weights = load_file(job.output / "model/pytorch_lora_weights.safetensors")
    assert all(re.match(adapted, name) for name in weights)
    assert any(value.any() for name, value in weights.items() if "lora_B" in name)
    pipelines.load("tiny").load_lora_weights(job.output / "model")


@pytest.mark.parametrize(
    ("tool", "save", "changes", "family", "trained"),
    [
        (
            "ai-toolkit",
            partial(wan.save, kind="wan22_i2v"),
            "model.arch: wan22_14b_i2v, datasets.0: {folder_path: clips, num_frames: 9, resolution: 32}, "
            "sample: {prompts: [a --ctrl_img dogs/00.png], width: 32, height: 32, num_frames: 6}",
            "Wan image-to-video",
            ["transformer", "transformer_2"],
        ),
        sweep(
            "SimpleTuner",
            partial(editing.save, family="kontext"),
            "model_flavour: kontext, resolution: 64, backend.conditioning_data: a",
            "FLUX.1 Kontext",
            ["transformer"],
        ),
        sweep(
            "kohya",
            partial(pipelines.save, family="sd"),
            "network_module: null, conditioning_data_dir: before, resolution: 16",
            "ControlNet",
            ["controlnet"],
        ),
        sweep(
            "musubi",
            partial(video_families.save, kind="hunyuan_video"),
            "network_module: networks.lora, dit: mp_rank_00_model_states.pt, sample_prompts: samples.txt",
            "HunyuanVideo",
            ["transformer"],
        ),
    ],
)
def test_a_converted_recipe_is_the_same_kind_of_job(tool, save, changes, family, trained):
    clips.write_clip(Path("clips/a.mp4"), clips.random_frames(15, (32, 32)))
    Path("clips/a.txt").write_text("a fox")
    assert converted(written(tool, short(changes)))[1] == []
    values = yaml.safe_load(Path("spec.yaml").read_text())
    save(Path("tiny"))
    values["model"] = {"path": "tiny"}
    if trained == ["controlnet"]:
        values["model"]["overrides"] = {"conditioning_embedding_out_channels": list(controlnets.WIDTHS)}
    values["train"] |= {"steps": 2, "epochs": None, "precision": "fp32", "batch_size": 2}
    Path("spec.yaml").write_text(yaml.safe_dump(values))
    jobs.prepared(Path("spec.yaml").absolute(), "launch.processes=2", "launch.device=cpu")
    spec = SpecFile(Path("spec.yaml")).spec
    assert family in family_of(PipelineFolder(Path("tiny")), spec).name
    assert spec.train.components == trained


@pytest.mark.parametrize("place", ["foxes", "foxes/*.png", "foxes/metadata.jsonl", "dogs", "dataset.toml"])
def test_images_start_a_diffusion_spec(place):
    Path("foxes/metadata.jsonl").write_text('{"file_name": "00.png", "text": "a fox"}\n')
    Path("dogs/meta_cap.json").write_text('{"00": {"caption": "a dog"}}')
    initialize(Path("spec.yaml"), None, None, place, None)
    spec = SpecFile(Path("spec.yaml")).spec
    assert (spec.task, spec.data.places) == ("diffusion", [place])


CHAT = [{"role": "user", "content": "<image>What is it?"}, {"role": "assistant", "content": "A fox."}]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": CHAT, "images": ["00.png"]},
        {"image": "00.png", "prompt": "What is it?", "completion": "A fox."},
        {"text": "Foxes are red."},
    ],
)
def test_text_beside_images_stays_text(row):
    Path("foxes/train.jsonl").write_text(json.dumps(row))
    initialize(Path("spec.yaml"), None, None, "foxes", None)
    assert SpecFile(Path("spec.yaml")).spec.task == "sft"
