"""SimpleTuner's config.json or config.toml, with the LyCORIS config and the prompt library that it names."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from zlaunch.init.convert import read_values
from zlaunch.init.ledger import Config, Outcome, Reasons
from zlaunch.init.recipes import diffusion, families, lycoris, simpletuner_data, trainer
from zlaunch.init.recipes.diffusion import OFF, Optimizer
from zlaunch.init.recipes.families import ATTENTION, JOINT_ATTENTION, Family
from zlaunch.init.recipes.recipe import Dialect, Recipe, output
from zlaunch.init.recipes.simpletuner_data import named_file
from zlaunch.noise_levels import HIGH_NOISE, LOW_NOISE


class Model(NamedTuple):
    family: Family
    flavours: Mapping[str, str]  # The first is the default.
    targets: Sequence[str] = ATTENTION
    max_length: int | None = None  # of a caption. It is the default, and the most that SimpleTuner allows.
    others: Mapping[str, Family] = {}  # the flavours of another family


_BFL = "black-forest-labs"
_SANA = "Efficient-Large-Model"
_KLEIN = {"klein-9b": f"{_BFL}/FLUX.2-klein-base-9B", "klein-4b": f"{_BFL}/FLUX.2-klein-base-4B"}
STAGES = {"i2v-14b-2.2-high": HIGH_NOISE, "i2v-14b-2.2-low": LOW_NOISE}
_WAN_I2V = {
    "i2v-14b-2.1": "Wan-AI/Wan2.1-I2V-14B-480P-Diffusers",
    "i2v-14b-2.1-720p": "Wan-AI/Wan2.1-I2V-14B-720P-Diffusers",
} | dict.fromkeys(STAGES, families.WAN22_I2V)
MODELS = {
    "sd1x": Model(
        families.SD,
        {
            "dreamshaper": "Lykon/dreamshaper-8",
            "1.5": "stable-diffusion-v1-5/stable-diffusion-v1-5",
            "1.4": "CompVis/stable-diffusion-v1-4",
        },
    ),
    "sdxl": Model(families.SDXL, {"base-1.0": "stabilityai/stable-diffusion-xl-base-1.0"}),
    "sd3": Model(
        families.SD3, {size: f"stabilityai/stable-diffusion-3.5-{size}" for size in ("medium", "large")}, max_length=154
    ),
    "flux": Model(
        families.FLUX,
        {"krea": f"{_BFL}/FLUX.1-Krea-dev", "dev": f"{_BFL}/FLUX.1-dev", "schnell": f"{_BFL}/FLUX.1-schnell"}
        | {"kontext": families.KONTEXT_DEV},
        others={"kontext": families.KONTEXT},
    ),
    "flux2": Model(
        families.KLEIN,
        _KLEIN | {"dev": f"{_BFL}/FLUX.2-dev"},
        (*ATTENTION, "to_qkv_mlp_proj"),
        others={"dev": families.FLUX2},
    ),
    "chroma": Model(
        families.CHROMA,
        {"base": "lodestones/Chroma1-Base", "hd": "lodestones/Chroma1-HD", "flash": "lodestones/Chroma1-Flash"},
    ),
    "qwen_image": Model(
        families.QWEN_IMAGE,
        {
            "v2.0": "Qwen/Qwen-Image-2512",
            "v1.0": "Qwen/Qwen-Image",
            "edit-v1": "Qwen/Qwen-Image-Edit",
            "edit-v2": "Qwen/Qwen-Image-Edit-2509",
            "edit-v3": "Qwen/Qwen-Image-Edit-2511",
        },
        others={"edit-v1": families.QWEN_EDIT, "edit-v2": families.QWEN_EDIT_PLUS, "edit-v3": families.QWEN_EDIT_PLUS},
    ),
    "z_image": Model(
        families.Z_IMAGE,
        dict.fromkeys(["turbo-ostris-v2", "turbo"], "Tongyi-MAI/Z-Image-Turbo") | {"base": "Tongyi-MAI/Z-Image"},
    ),
    "lumina2": Model(
        families.LUMINA2, {"2.0": "Alpha-VLLM/Lumina-Image-2.0", "neta-lumina": "terminusresearch/neta-lumina-v1"}
    ),
    "hidream": Model(
        families.HIDREAM,
        {name: f"HiDream-ai/HiDream-I1-{name.title()}" for name in ("full", "dev", "fast")},
        ("to_q", "to_k", "to_v"),  # Its `to_out` is no list, so SimpleTuner's `to_out.0` misses it.
        max_length=128,
    ),
    "sana": Model(
        families.SANA,
        {
            "sana1.5-4.8b-1024": f"{_SANA}/SANA1.5_4.8B_1024px_diffusers",
            "sana1.5-1.6b-1024": f"{_SANA}/SANA1.5_1.6B_1024px_diffusers",
            "sana1.0-1.6b-2048": f"{_SANA}/Sana_1600M_2Kpx_BF16_diffusers",
            "sana1.0-1.6b-1024": f"{_SANA}/Sana_1600M_1024px_BF16_diffusers",
            "sana1.0-600m-1024": f"{_SANA}/Sana_600M_1024px_diffusers",
            "sana1.0-600m-512": f"{_SANA}/Sana_600M_512px_diffusers",
        },
    ),
    "auraflow": Model(
        families.AURA_FLOW,
        {
            "v0.3": "terminusresearch/auraflow-v0.3",
            "v0.2": "fal/AuraFlow-v0.2",
            "v0.1": "fal/AuraFlow",
            "pony": "purplesmartai/pony-v7-base",
        },
        JOINT_ATTENTION,
        max_length=120,
    ),
    "ernie": Model(families.ERNIE, {"base": "baidu/ERNIE-Image", "turbo": "baidu/ERNIE-Image-Turbo"}),
    "ideogram": Model(
        families.IDEOGRAM, dict.fromkeys(["fp8", "nf4"], "ideogram-ai/ideogram-v4"), (*ATTENTION, "w1", "w2", "w3")
    ),
    "krea2": Model(families.KREA2, {"raw": "krea/Krea-2-Raw", "turbo": "krea/Krea-2-Turbo"}),
    "longcat_image": Model(
        families.LONGCAT, {"final": "meituan-longcat/LongCat-Image", "dev": "meituan-longcat/LongCat-Image-Dev"}
    ),
    "wan": Model(
        families.WAN,
        {
            "t2v-480p-1.3b-2.1": "Wan-AI/Wan2.1-T2V-1.3B-Diffusers",
            "t2v-480p-14b-2.1": "Wan-AI/Wan2.1-T2V-14B-Diffusers",
            "ti2v-5b-2.2": "Wan-AI/Wan2.2-TI2V-5B-Diffusers",
            **_WAN_I2V,
        },
        others=dict.fromkeys(_WAN_I2V, families.WAN_I2V) | {"ti2v-5b-2.2": families.WAN_5B},
    ),
    "ltxvideo": Model(
        families.LTX, {"0.9.5": "Lightricks/LTX-Video-0.9.5", "0.9.0": "Lightricks/LTX-Video"}, max_length=226
    ),
}
# What SimpleTuner takes for a stage of Wan 2.2, whatever the recipe says.
FOR_A_STAGE = {"flow_schedule_shift": 5, "validation_num_inference_steps": 40, "validation_guidance": 3.5}
FLUX_CONTROLNET = {"num_layers": 4, "num_single_layers": 10}
_Z_ADAPTER = "ostris/zimage_turbo_training_adapter/zimage_turbo_training_adapter_"
# What SimpleTuner takes for a family, or a flavour of it, where the recipe is silent.
FLAVOUR_DEFAULTS: dict[tuple[str, ...], dict[str, Any]] = {
    ("sdxl",): {"pretrained_vae_model_name_or_path": "madebyollin/sdxl-vae-fp16-fix"},
    ("wan",): {"framerate": 15, "validation_num_video_frames": 81},
    ("ltxvideo",): {"framerate": 25, "validation_num_video_frames": 125},
    ("auraflow", "pony"): {"tokenizer_max_length": 768},
    ("hidream",): {"llama": "terminusresearch/HiDream-I1-Llama-3.1-8B-Instruct"},
    ("flux", "schnell"): {"assistant_lora_path": "ostris/FLUX.1-schnell-training-adapter", "tokenizer_max_length": 256},
    ("z_image", "turbo"): {"assistant_lora_path": f"{_Z_ADAPTER}v1.safetensors"},
    ("z_image", "turbo-ostris-v2"): {"assistant_lora_path": f"{_Z_ADAPTER}v2.safetensors"},
}
READ_THE_LENGTH = ("sd3", "chroma", "z_image", "lumina2", "hidream", "auraflow", "ernie")
_TEXT_ATTENTION = JOINT_ATTENTION[len(ATTENTION) :]
_TEXT_FFS = ("ff_context.net.0.proj", "ff_context.net.2")
_FFS = ("ff.net.0.proj", "ff.net.2", *_TEXT_FFS, "proj_mlp", "proj_out")
FLUX_TARGETS = {
    "mmdit": ATTENTION,
    "all": JOINT_ATTENTION,
    "context": _TEXT_ATTENTION,
    "context+ffs": (*_TEXT_ATTENTION, *_TEXT_FFS),
    "all+ffs": (*JOINT_ATTENTION, *_FFS),
    "all+ffs+embedder": (*JOINT_ATTENTION, *_FFS, "x_embedder"),
}
FLUX_ONLY_TARGETS = {
    "ai-toolkit": (*JOINT_ATTENTION, *_FFS, "norm.linear", "norm1.linear", "norm1_context.linear"),
    "tiny": ("single_transformer_blocks.7.proj_out", "single_transformer_blocks.20.proj_out"),
    "nano": ("single_transformer_blocks.7.proj_out",),
}
_ADAMW = Optimizer("adamw", epsilon=1e-6)
_ADAMW_8BIT = _ADAMW._replace(name="adamw_8bit")
OPTIMIZERS = {
    "adamw_bf16": _ADAMW._replace(
        change="It keeps 32 bits, not 16, and corrects its first moment's bias, so its first 20 steps are larger."
    ),
    "torch-adamw": Optimizer("adamw"),
    "torch-adam": Optimizer("adamw", 0, is_decoupled=False),
    "optimi-adamw": Optimizer("adamw", 0, 1e-6, (0.9, 0.99)),
    "optimi-adam": Optimizer("adamw", 0, 1e-6, (0.9, 0.99), is_decoupled=False),
    "bnb-adamw": _ADAMW,
    "bnb-adamw-paged": _ADAMW,
    "bnb-adamw8bit": _ADAMW_8BIT,
    "bnb-adamw8bit-paged": _ADAMW_8BIT,
    "ao-adamw8bit": _ADAMW_8BIT._replace(change="The moments are rounded by bitsandbytes, not torchao."),
    "optimi-lion": diffusion.LION,
    "bnb-lion": diffusion.LION,
    "bnb-lion8bit": diffusion.LION_8BIT,
}
# The share of a cosine's way down within which the rate falls by less than 1%.
FLAT_COSINE = 0.06
IDEOGRAMS_SIDE = 512  # at which its timesteps have the mean `ideogram_schedule_mu`

DEFAULTS = {
    "model_type": "full",
    "lora_type": "standard",
    "lora_rank": 16,
    "lora_dropout": 0.1,
    "lycoris_config": "config/lycoris_config.json",
    "flux_lora_target": "all",
    "flux_guidance_value": 1,
    "flow_schedule_shift": 3,
    "ideogram_schedule_mu": 0,
    "ideogram_schedule_std": 1.5,
    "ideogram_auto_json": True,
    "per_device_train_batch_size": 4,
    "gradient_accumulation_steps": 1,
    "num_train_epochs": 1,
    "learning_rate": 4e-7,
    "optimizer": "adamw_bf16",
    "lr_scheduler": "constant_with_warmup",
    "lr_end": 4e-7,
    "lr_power": 0.8,
    "max_grad_norm": 2,
    "grad_clip_method": "value",
    "mixed_precision": "bf16",
    "ema_decay": 0.995,
    "resolution": 1024,
    "resolution_type": "pixel_area",
    "caption_strategy": "filename",
    "conditioning_multidataset_sampling": "random",
    "caption_dropout_probability": 0.1,
    "noise_offset": 0.1,
    "noise_offset_probability": 0.25,
    "checkpoint_step_interval": 500,
    "checkpoints_total_limit": 5,
    "validation_step_interval": 100,
    "validation_guidance": 7.5,
    "validation_num_inference_steps": 30,
    "validation_negative_prompt": "blurry, cropped, ugly",
    "validation_resolution": "256",
}
SPELLINGS = {
    "torch_compile": "dynamo_backend",
    "per_device_train_batch_size": "train_batch_size",
    "checkpoint_step_interval": "checkpoint_step_interval checkpointing_steps",
    "validation_step_interval": "validation_step_interval validation_steps",
    "flow_schedule_shift": "flow_schedule_shift flux_schedule_shift",
    "flow_schedule_auto_shift": "flow_schedule_auto_shift flux_schedule_auto_shift",
    "hub_private_repo": "model_card_private",
}
REASONS = Reasons(
    idle={
        "l2": "loss_type",
        "t2v": "ltx_train_mode",
        "latest": "resume_from_checkpoint",
        "constant": "flux_guidance_mode",
        "default": "lora_init_type",
        "standard": "peft_lora_mode",
        "auto-weighting": "data_backend_sampling",
        "unmodified": "t5_padding",
        "no_change": "text_encoder_?_precision",
        "0": "assistant_lora_inference_strength",
        "1": "snr_weight ema_update_interval assistant_lora_strength lr_num_cycles",
    },
    needless={
        trainer.SPEED: (
            "gradient_checkpointing* attention_mechanism quantize_via dynamo_* ramtorch* *group_offload* musubi_* "
            "offload_* vae_batch_size vae_enable_* vae_dtype text_encoder_batch_size *_batch_size *max_workers "
            "torch_num_threads dataloader_* keep_vae_loaded fully_unload_text_encoder ema_device ema_cpu_only "
            "ema_foreach_disable set_grads_to_none disable_tf32 sdnq_compile_mode base_model_default_dtype "
            "gradient_precision accelerator_cache_clear_interval enable_multiprocessing aspect_bucket_worker_count"
        ),
        trainer.SPREADS: (
            "fsdp_* find_unused_parameters context_parallel_comm_strategy seed_for_each_device main_process_* "
            "num_machines machine_rank same_network"
        ),
        diffusion.CACHES: (
            "cache_dir* compress_disk_cache skip_file_discovery vae_cache_* text_cache_* preserve_data_backend_cache "
            "metadata_update_interval override_dataset_config"
        ),
        diffusion.SAMPLES: (
            "validation_* num_validation_images disable_benchmark ema_validation user_prompt_library evaluation_type "
            "inference_scheduler_timestep_spacing ideogram_validation ideogram_prompt_enhancer_head_id"
        ),
        "There are no validation images.": "num_eval_images eval_*",
        trainer.LOGS: "tracker_* logging_dir webhook_* print_* debug_* model_card_note model_card_safe_for_work",
        trainer.RUN_FOLDER: "checkpointing_use_tempdir checkpoint*_rolling_* lora_format",
        "zlaunch uploads only the result, and only with `hub`.": "push_checkpoints_to_hub push_to_hub_background",
        "zlaunch trains on every image, and deletes none.": (
            "disable_bucket_pruning allow_dataset_oversubscription delete_*_images"
        ),
        "The run has the length that the spec says.": "strict_epoch_limit ignore_final_epochs",
        "SimpleTuner reads it only under DeepSpeed.": "adam_beta? adam_epsilon adam_weight_decay",
        diffusion.TUNES: (
            "prodigy_steps huber_* hidream_load_balancing_loss_weight flow_beta_schedule_* flux_guidance_min "
            "flux_guidance_max conditioning_multidataset_sampling i_know_what_i_am_doing"
        ),
    },
    changed={
        diffusion.BUCKETS: "aspect_bucket_rounding aspect_bucket_alignment",
        diffusion.FUSED: "fuse_qkv_projections",
        "zlaunch rounds only the weights, in its own way.": "sdnq_* quantize_activations ideogram_fp8_base_upcast",
        "The text encoders are not rounded. They run before the denoiser is loaded.": "text_encoder_?_precision",
        "zlaunch updates the EMA at every step, so it follows the weights faster.": "ema_update_interval",
    },
    lacking={
        "zlaunch has no TREAD: every token passes through every block.": "tread_config*",
        "zlaunch trains all blocks together.": "diffusion_blocks_config*",
        "zlaunch continues only its own runs. See `lora.init`.": "resume_from_checkpoint",
        diffusion.LORA_OR_LOKR: "use_dora peft_lora_mode lora_init_type init_lokr_norm",
        diffusion.PLAIN_LOSS: "loss_type use_soft_min_snr *_enabled hidream_use_load_balancing_loss",
        diffusion.PLAIN_NOISE: "input_perturbation*",
        diffusion.TIMESTEPS: "flow_* flux_fast_schedule timestep_bias_*",
        "zlaunch lacks it.": (
            "flux_attention_masked_training flux_guidance_mode rescale_betas_zero_snr ideogram_prompt_upsample"
        ),
    },
)


def _without_dashes(values: dict[str, Any]) -> dict[str, Any]:
    options = {name.removeprefix("--"): value for name, value in values.items()}
    if isinstance(arguments := options.get("optimizer_config"), str) and arguments:
        options["optimizer_config"] = diffusion.arguments(arguments.split(","))
    return options


def _task(recipe: Recipe) -> None:
    recipe.set_task("diffusion")
    for name in ("control", "distillation_method", "slider_lora_target", "refiner_training"):
        if recipe[name].is_on:
            diffusion.no_objective(recipe, recipe[name])
        recipe.needless(OFF, name)


def _row(recipe: Recipe) -> Model:
    if not (row := MODELS.get(recipe["model_family"].word)):
        diffusion.no_family(recipe, recipe["model_family"])
    recipe.defaults["model_flavour"] = next(iter(row.flavours))
    family = row.others.get(recipe["model_flavour"].word, row.family)
    if (switch := recipe["controlnet"]).is_on:
        if family not in families.CONTROLNETS or recipe["model_type"].word != "full":
            recipe.stop(
                f"`{switch}` asks for a LoRA of a ControlNet, or for one of this family. zlaunch trains whole "
                "ControlNets (`model_type: full`) for SD, SDXL and FLUX.1."
            )
        family = families.CONTROLNETS[family]
    return row._replace(family=family)


def _controlnet(recipe: Recipe) -> None:
    switch, start = recipe["controlnet"], recipe["controlnet_model_name_or_path"]
    if switch.is_on:
        recipe.put("train.components", [families.CONTROLNET], switch)
        if start.text:
            recipe.put("model.parts.controlnet", start.text, start)
        elif _row(recipe).family in families.FLUX1:
            recipe.put("model.overrides", FLUX_CONTROLNET, recipe.read_as("controlnet_blocks", "4 double, 10 single"))
    recipe.needless("No ControlNet trains.", "controlnet", "controlnet_model_name_or_path")


def _model(recipe: Recipe) -> None:
    row = _row(recipe)
    family, flavour, path = (
        recipe[name] for name in ("model_family", "model_flavour", "pretrained_model_name_or_path")
    )
    if flavour.text not in row.flavours:
        diffusion.no_family(recipe, flavour)
    if path.text:
        diffusion.base(recipe, row.family, path)
    else:
        recipe.put("model.path", row.flavours[flavour.text], family, flavour)
    if flavour.text in STAGES:
        recipe.config.set_aside(list(map(recipe.given, FOR_A_STAGE)), Outcome.NEEDLESS, "The flavour decides it.")
        recipe.defaults |= FOR_A_STAGE
    elif "a14b" in path.word:
        path.alter("Its high-noise denoiser trains on its own timesteps alone. For both, remove `train.components`.")
    if (encoder := recipe["pretrained_t5_model_name_or_path"]).text == recipe.has("model.path"):
        encoder.settle(Outcome.NEEDLESS, "It is the model itself.")
    recipe.needless("zlaunch tells the family from the model.", "model_family", "model_flavour")
    recipe.defaults["tokenizer_max_length"] = row.max_length
    recipe.defaults |= FLAVOUR_DEFAULTS.get((family.word,), {}) | FLAVOUR_DEFAULTS.get((family.word, flavour.text), {})
    _caption_length(recipe)
    vae = recipe.given("pretrained_vae_model_name_or_path")
    if family.word in ("sd3", "sana") or (family.word != "sdxl" and "sdxl" in vae.text):
        recipe.config.set_aside([vae], Outcome.NEEDLESS, "SimpleTuner takes the model's own VAE in its place.")
    denoiser = STAGES.get(flavour.text, MODELS[family.word].family.denoiser)
    for name, key in {
        "pretrained_vae_model_name_or_path": "parts.vae",
        f"pretrained_{denoiser.removesuffix('_2')}_model_name_or_path": f"parts.{denoiser}",
        "llama": "parts.text_encoder_4",
        "revision": "revision",
        "variant": "variant",
    }.items():
        if recipe[name].text:
            recipe.put(f"model.{key}", recipe[name].text, recipe[name])
    if not recipe["disable_assistant_lora"].is_on and (adapter := recipe["assistant_lora_path"]).text:
        recipe.put("model.training_adapter", adapter.text, adapter)
    recipe.needless("It is as `model.training_adapter` says.", "disable_assistant_lora", "assistant_lora_path")


def _caption_length(recipe: Recipe) -> None:
    given = recipe.given("tokenizer_max_length")
    limit = recipe.defaults["tokenizer_max_length"]
    is_too_long = limit and (given.count or 0) > limit and not recipe["i_know_what_i_am_doing"].is_on
    if recipe["model_family"].word not in READ_THE_LENGTH or is_too_long:
        recipe.config.set_aside([given], Outcome.NEEDLESS, "SimpleTuner takes the family's own length in its place.")
    recipe.carry(recipe["tokenizer_max_length"], "data.max_length")


def _lora(recipe: Recipe) -> None:
    kind = recipe["model_type"]
    shape = ("lora_rank", "lora_alpha", "lora_dropout", "flux_lora_target", "peft_lora_target_modules")
    diffusion.one_of(kind, "lora", "full")
    if kind.word != "lora":
        kind.settle(Outcome.CARRIED, "no `lora`: every weight trains")
        recipe.needless(diffusion.NO_LORA, "lora_type", "lycoris_config", *shape)
        return
    diffusion.one_of(recipe["lora_type"], "standard", "lycoris")
    recipe.put("lora", {}, kind, recipe["lora_type"])
    if recipe["lora_type"].word == "lycoris":
        _lycoris(recipe)
        recipe.needless("The LyCORIS config decides it.", *shape)
    else:
        recipe.carry(recipe["lora_dropout"], "lora.dropout")
        if not recipe["init_lora"].text:
            recipe.carry(recipe["lora_rank"], "lora.rank")
            recipe.carry(recipe["lora_alpha"], "lora.alpha")
            _targets(recipe)
        recipe.needless("This LoRA does not read it.", "lycoris_config", *shape)
    if (start := recipe["init_lora"]).text:
        recipe.put("lora.init", start.text, start)


def _targets(recipe: Recipe) -> None:
    row = _row(recipe)
    encoders = families.CLIP_ATTENTION if recipe["train_text_encoder"].is_on else ()
    if (named := recipe["peft_lora_target_modules"]).names:
        recipe.put("lora.targets", [*named.names, *encoders], named)
    elif row.family in (*families.FLUX1, families.CHROMA):
        choice = recipe["flux_lora_target"]
        known = FLUX_TARGETS | (FLUX_ONLY_TARGETS if row.family in families.FLUX1 else {})
        if choice.word not in known:
            choice.refuse("Name these layers in `lora.targets`.")
        recipe.put("lora.targets", [*known.get(choice.word, ATTENTION), *encoders], choice)
    else:
        recipe.put("lora.targets", [*row.targets, *encoders], recipe.read_as("lora_target", "attention"))


def _lycoris(recipe: Recipe) -> None:
    link = recipe["lycoris_config"]
    if not (file := named_file(recipe, link)):
        link.refuse("That file is not here. Run `init` where you ran SimpleTuner.")
        return
    values = {"linear_dim": 4, "linear_alpha": 1} | read_values(file)
    config = Config(file, values)
    recipe.include(config)
    link.settle(Outcome.CARRIED, "lora")
    lycoris.shape(recipe, config, config["linear_dim"], config["linear_alpha"])
    lycoris.preset(recipe, _row(recipe).family, config.section("apply_preset"))
    if config["multiplier"].value == 1:
        config["multiplier"].settle(Outcome.NEEDLESS, "zlaunch does the same.")


def _quantization(recipe: Recipe) -> None:
    kind = recipe["base_model_precision"]
    if _row(recipe).family is families.IDEOGRAM and not recipe["pretrained_model_name_or_path"].text:
        flavour = recipe["model_flavour"]  # It is how the base is stored.
        diffusion.quantized(recipe, flavour.word, flavour)
        flavour.alter(f"The model is diffusers' copy. {diffusion.FUSED}")
    if kind.word in ("", "no_change"):
        recipe.needless("It rounds nothing.", "base_model_precision", "sdnq_*", "quantize_activations")
        return
    diffusion.quantized(recipe, kind.word, kind)
    if recipe.has("model.quantize"):
        recipe.put("model.quantize_encoders", False)


def _data(recipe: Recipe) -> None:
    simpletuner_data.backends(recipe, _row(recipe).family)


def _training(recipe: Recipe) -> None:
    counts, processes = trainer.sizes(recipe, "num_processes")
    sharers, sharing = trainer.sizes(recipe, "context_parallel_size")
    trainer.batch(recipe, trainer.gpu_count(recipe, processes if counts else None, sharing), *counts, *sharers)
    diffusion.length(recipe, {"max_train_steps": "train.steps", "num_train_epochs": "train.epochs"})
    diffusion.optimizer(recipe, recipe["optimizer"], OPTIMIZERS, "optimizer_config")
    betas = [recipe["optimizer_beta1"], recipe["optimizer_beta2"]]
    if recipe.has("train.betas") and not any(beta.is_unset for beta in betas):
        recipe.put("train.betas", [beta.value for beta in betas], *betas)
    _learning_rates(recipe)
    _schedule(recipe)
    _clipping(recipe)
    diffusion.mixed_precision(recipe)
    recipe.carry(recipe["seed"], "train.seed")
    if (ema := recipe["use_ema"]).is_on:
        recipe.put("train.ema", recipe["ema_decay"].value, ema, recipe["ema_decay"])
    else:
        recipe.needless("There is no EMA.", "use_ema", "ema_*")


def _learning_rates(recipe: Recipe) -> None:
    family = _row(recipe).family
    flavour = recipe["model_flavour"]
    rates = {STAGES.get(flavour.text, family.denoiser): recipe["learning_rate"]}
    if flavour.text in STAGES:
        flavour.alter(
            f"The denoiser of that name, `{STAGES[flavour.text]}`, trains on its own timesteps. SimpleTuner takes the "
            "other one's folder, and all timesteps."
        )
    if (encoders := recipe["train_text_encoder"]).is_on:
        rate = recipe["text_encoder_lr"]
        rates |= dict.fromkeys(family.clips, rate if rate.is_on else recipe["learning_rate"])
        if not family.clips or recipe["lora_type"].word == "lycoris":
            encoders.refuse("Name the text encoders in `train.components`, and their layers in `lora.targets`.")
    diffusion.learning_rates(recipe, rates)
    encoders.settle(Outcome.CARRIED, "train.components")
    recipe.needless("No text encoder trains.", "text_encoder_lr")
    if (scales := recipe["lr_scale"]).is_on:
        scales.refuse("Multiply `train.learning_rate` by `train.batch_size`, or its root, yourself.")
    recipe.needless(OFF, "lr_scale", "lr_scale_sqrt")


def _schedule(recipe: Recipe) -> None:
    kind, warmup = recipe["lr_scheduler"], recipe["lr_warmup_steps"]
    steps = recipe.has("train.steps")
    if kind.word in ("constant", "constant_with_warmup", "linear"):
        recipe.put("train.schedule", trainer.SCHEDULES[kind.word], kind)
        if kind.word != "constant":
            recipe.carry(warmup, "train.warmup_steps")
    elif kind.word == "polynomial" and recipe["lr_power"].value == 1:
        recipe.put("train.schedule", "linear", kind, recipe["lr_power"])
        recipe.carry(warmup, "train.warmup_steps")
        trainer.lowest_rate(recipe, recipe["lr_end"])
    # SimpleTuner's cosine has no warm-up. It falls over `lr_warmup_steps`, and then rises again.
    elif kind.word == "cosine" and steps and steps == warmup.count:
        recipe.put("train.schedule", "cosine", kind, warmup)
        trainer.lowest_rate(recipe, recipe["lr_end"])
    elif kind.word == "cosine" and steps and steps <= FLAT_COSINE * (warmup.count or 0):
        change = "The rate is constant. SimpleTuner's cosine would fall by less than 1% within the run."
        recipe.put("train.schedule", "constant", kind, warmup, change=change)
    else:
        kind.refuse("zlaunch's schedules are constant, or fall once, as a line or a cosine. Set `train.schedule`.")
    recipe.needless("This schedule does not read it.", "lr_warmup_steps", "lr_end", "lr_power")


def _clipping(recipe: Recipe) -> None:
    method, limit = recipe["grad_clip_method"], recipe["max_grad_norm"]
    diffusion.one_of(method, "value", "norm")
    if method.word == "value" and limit.is_on:
        recipe.put("train.max_grad_norm", 0)
        recipe.put("train.max_grad_value", limit.value, method, limit)
    else:
        recipe.put("train.max_grad_norm", limit.value, method, limit)


def _objective(recipe: Recipe) -> None:
    family = _row(recipe).family
    if not family.is_flow:
        recipe.needless(diffusion.NOT_FLOW, "flow_*", "flux_*")
        diffusion.if_on(recipe, recipe["snr_gamma"], "train.snr_gamma")
        if (offset := recipe["offset_noise"]).is_on:
            recipe.put("train.noise_offset", recipe["noise_offset"].value, offset, recipe["noise_offset"])
            if (share := recipe["noise_offset_probability"]).value != 1:
                share.refuse("zlaunch offsets the noise of every image.")
    elif family is families.SANA:
        diffusion.timesteps(recipe, "uniform", None, recipe.read_as("timesteps", "uniform"))
        recipe.needless("SimpleTuner does not read it for Sana.", "flow_*", "flux_schedule_*")
        recipe.read_as("sana_latent_scale", 0.5).refuse("zlaunch trains on latents at the scale of the stock pipeline.")
    elif family is families.IDEOGRAM:
        _ideogram(recipe)
    else:
        _timesteps(recipe, family)
    recipe.needless("It has no effect in this recipe.", "snr_gamma", "offset_noise", "noise_offset*")
    if family is families.FLUX2:
        given = [recipe.given("flux_guidance_value"), recipe.given("flux_guidance_mode")]
        recipe.config.set_aside(given, Outcome.NEEDLESS, "SimpleTuner trains FLUX.2 at a guidance of 1.")
    diffusion.guidance(recipe, family, recipe["flux_guidance_value"])


def _ideogram(recipe: Recipe) -> None:
    """Its timesteps are logit-normal, with a mean that grows with the image's side. Its captions are JSON."""
    mean = recipe["ideogram_schedule_mu"]
    side = recipe.has("data.resolution")
    if isinstance(side, int) and mean.number is not None and abs(mean.number) < 10:
        diffusion.timesteps(recipe, "logit_normal", round(math.exp(mean.number) * side / IDEOGRAMS_SIDE, 6), mean)
        diffusion.logit_std(recipe, recipe["ideogram_schedule_std"])
    else:
        mean.refuse("zlaunch has one `train.timestep_shift` for all resolutions.")
    recipe.needless("SimpleTuner does not read it for Ideogram.", "flow_*")
    entries = recipe.has("data.path") or []
    if not (to_json := recipe["ideogram_auto_json"]).is_on:
        to_json.settle(Outcome.NEEDLESS, OFF)
    elif all(isinstance(entry, dict) and entry.get("prompt", "").startswith("{") for entry in entries):
        to_json.alter("The prompt is JSON already. It trains as it is written, and a dropped one is empty.")
    else:
        to_json.refuse("zlaunch trains on captions as they are. Write them as Ideogram's JSON first.")


def _timesteps(recipe: Recipe, family: Family) -> None:
    shift, follows, is_uniform = (
        recipe[name] for name in ("flow_schedule_shift", "flow_schedule_auto_shift", "flow_use_uniform_schedule")
    )
    sampling = "uniform" if is_uniform.is_on else "logit_normal"
    if shift.is_on:
        diffusion.timesteps(recipe, sampling, shift.value, shift, is_uniform)
        follows.settle(Outcome.NEEDLESS, f"`{shift.name}` counts in its place.")
    elif follows.is_on:
        diffusion.timesteps(recipe, sampling, None, shift, is_uniform)
        diffusion.shifted_by_resolution(recipe, family, sampling, recipe.has("data.resolution"), follows)
    else:
        diffusion.timesteps(recipe, sampling, 1, shift, follows, is_uniform)
    diffusion.logit_std(recipe, recipe["flow_sigmoid_scale"])
    if family is families.CHROMA:
        warp = recipe.read_as("chroma_timesteps", "pushed towards both ends")
        warp.refuse(diffusion.TIMESTEPS)
    if family is families.SD3:
        recipe.put("train.loss_weighting", "none", recipe.read_as("loss_weighting", "none"))


def _results(recipe: Recipe) -> None:
    output(recipe)
    _interval(recipe, "checkpoint", "checkpoint.every")
    keep = recipe["checkpoints_total_limit"]
    recipe.put("checkpoint.keep", keep.count or "all", keep)
    trainer.trackers(recipe, recipe["report_to"])
    trainer.hub(recipe)


def _interval(recipe: Recipe, name: str, key: str) -> None:
    if recipe[f"{name}_epoch_interval"].count:
        del recipe.defaults[f"{name}_step_interval"]
    diffusion.interval(recipe, key, recipe[f"{name}_epoch_interval"], recipe[f"{name}_step_interval"])


def _samples(recipe: Recipe) -> None:
    prompt, library = recipe["validation_prompt"], recipe["user_prompt_library"]
    file = named_file(recipe, library)
    texts = [
        text for text in (prompt.text, *(read_values(file).values() if file else ())) if text and isinstance(text, str)
    ]
    if not texts or recipe["validation_disable"].is_on:
        return
    family = _row(recipe).family
    if family.pictures[0] or any("control" in entry for entry in recipe.has("data.path") or () if type(entry) is dict):
        (prompt if prompt.text else library).alter(
            "No samples are drawn, since SimpleTuner takes their pictures from the data. Set `eval.prompts`, with an "
            "`image` for each."
        )
        return
    if family is families.WAN_5B:
        (prompt if prompt.text else library).alter("The samples are drawn from text alone, unless they get an `image`.")
    sizes, negative = recipe["validation_resolution"], recipe["validation_negative_prompt"]
    frames = [recipe["validation_num_video_frames"]] if family.frame_stride else []
    longest = recipe.defaults.get("validation_num_video_frames")  # It is the most that SimpleTuner draws, too.
    length = min(frames[0].count or longest, longest) if frames and longest else None
    prompts = [
        {"prompt": text, "negative": negative.text, "size": size if "x" in size else f"{size}x{size}", "frames": length}
        for text in texts
        for size in sizes.names[:4]
    ]
    _interval(recipe, "validation", "eval.every")
    scale = recipe["validation_guidance"]
    is_unguided = family is families.Z_IMAGE and scale.value == 1  # The stock pipeline would guide at 1.
    recipe.put("eval.guidance", 0 if is_unguided else scale.value, scale)
    recipe.carry(recipe["validation_num_inference_steps"], "eval.inference_steps")
    diffusion.samples(
        recipe, family, prompts, prompt, *([library] if file else []), negative=[negative], size=[sizes], frames=frames
    )


SIMPLETUNER = Dialect(
    "SimpleTuner",
    lambda values: {"model_family", "--model_family"} & values.keys(),
    SPELLINGS,
    DEFAULTS,
    [_task, trainer.speed, _model, _controlnet, _lora, _quantization, _data, _training, _objective, _results, _samples],
    [REASONS, simpletuner_data.REASONS],
    reshape=_without_dashes,
)
