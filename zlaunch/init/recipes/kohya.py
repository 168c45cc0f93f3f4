"""kohya's sd-scripts: a training config in TOML, which its GUI writes too, or a script with the command."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from zlaunch.data.images.kohya import CONDITIONING, inherited_keys
from zlaunch.errors import UsageError
from zlaunch.init.ledger import Outcome, Reasons, Setting
from zlaunch.init.recipes import diffusion, families, kohya_data, lycoris, trainer
from zlaunch.init.recipes.diffusion import OFF, Optimizer, as_pattern
from zlaunch.init.recipes.families import Family
from zlaunch.init.recipes.recipe import Dialect, Recipe, run_folder
from zlaunch.init.shell import COMMAND, ENVIRONMENT, KOHYAS_FILE
from zlaunch.spec import paths

MODEL = "pretrained_model_name_or_path"
SCRIPTS = {
    "train_network.py": families.SD,
    "train_db.py": families.SD,
    "fine_tune.py": families.SD,
    "sdxl_train_network.py": families.SDXL,
    "sdxl_train.py": families.SDXL,
    "sd3_train_network.py": families.SD3,
    "sd3_train.py": families.SD3,
    "flux_train_network.py": families.FLUX,
    "flux_train.py": families.FLUX,
    "train_control_net.py": families.SD,
    "train_controlnet.py": families.SD,
    "sdxl_train_control_net.py": families.SDXL,
    "flux_train_control_net.py": families.FLUX,
}
FLUX_CONTROLNET = {"num_layers": 2, "num_single_layers": 0}
NETWORKS = ("networks.lora", "networks.lora_flux", "networks.lora_sd3", "lycoris.kohya")
RATE_FOR_EACH_ENCODER = ("networks.lora_flux", "networks.lora_sd3")  # The others take the first of a list for all.
OWN_KEYS = {"dataset_config", "train_data_dir", "network_module"}
GUI_KEYS = {"max_resolution", "LoRA_type", "sdxl_no_half_vae"}
ARGUMENT_LISTS = ("network_args", "optimizer_args", "lr_scheduler_args")
SDXL_NAME = re.compile(r"xl|pony|illustrious|noob", re.IGNORECASE)
SDXL_TENSOR = b"conditioner.embedders.1."
HEADER_BYTES = 2_000_000
PARTS = {
    families.SD3: {"clip_l": "text_encoder", "clip_g": "text_encoder_2", "t5xxl": "text_encoder_3"},
    families.FLUX: {"clip_l": "text_encoder", "t5xxl": "text_encoder_2", "ae": "vae"},
    families.CHROMA: {"t5xxl": "text_encoder", "ae": "vae"},
}
_ADAMW_8BIT = Optimizer("adamw_8bit")
OPTIMIZERS = {
    "adamw": Optimizer("adamw"),
    "pagedadamw": Optimizer("adamw"),
    "pagedadamw32bit": Optimizer("adamw"),
    "adamw8bit": _ADAMW_8BIT,
    "pagedadamw8bit": _ADAMW_8BIT,
    "lion": diffusion.LION,
    "lion8bit": diffusion.LION_8BIT,
    "pagedlion8bit": diffusion.LION_8BIT,
    "prodigy": Optimizer("prodigy", 0),
}
OBJECTIVE = (
    "min_snr_gamma noise_offset timestep_sampling sigmoid_scale discrete_flow_shift training_shift weighting_scheme "
    "logit_std model_prediction_type guidance_scale"
)
LYCORIS_PRESETS = ("", "full", "attn-mlp", "attn-only")
FLUX_BLOCKS = {
    "all": families.FLUX.blocks,
    "double": r"^transformer_blocks\.",
    "single": r"^single_transformer_blocks\.",
}

DEFAULTS = {
    "network_dim": 4,
    "network_alpha": 1,
    "network_args.conv_alpha": 1,
    "per_device_train_batch_size": 1,
    "gradient_accumulation_steps": 1,
    "max_train_steps": 1600,
    "learning_rate": 2e-6,
    "control_net_lr": 1e-4,
    "optimizer_type": "AdamW",
    "lr_scheduler": "constant",
    "max_grad_norm": 1,
    "mixed_precision": "no",
    "enable_bucket": False,
    "caption_extension": ".caption",
    "guidance_scale": 3.5,
    "timestep_sampling": "sigma",
    "model_prediction_type": "sigma_scaled",
    "discrete_flow_shift": 3,
    "weighting_scheme": "uniform",
    "training_shift": 1,
}
SPELLINGS = {
    "activation_offloading": "cpu_offload_checkpointing",
    "per_device_train_batch_size": "train_batch_size",
    "caption_extension": "caption_extension caption_extention",
    "fp8_base": "fp8_base fp8_base_unet",
}
REASONS = Reasons(
    idle={
        "l2": "loss_type",
        "75": "max_token_length",
        "1000": "max_timestep",
        "0": "logit_mean",
        "1": "lr_scheduler_num_cycles lr_scheduler_power",
        "all": "network_args.train_*_block_indices",
    },
    needless={
        trainer.SPEED: (
            "gradient_checkpointing cpu_offload_checkpointing xformers sdpa mem_eff_* diffusers_xformers lowram "
            "highvram *blocks_to_swap split_mode torch_compile dynamo_* *data_loader* vae_batch_size no_half_vae "
            "text_encoder_batch_size disable_mmap_load_safetensors fused_* blockwise_fused_optimizers t5xxl_device "
            "t5xxl_dtype deepspeed zero_stage zero3_* offload_*"
        ),
        diffusion.CACHES: "cache_* skip_cache_check skip_latents_validity_check tokenizer_cache_dir",
        trainer.LOGS: "logging_dir log_* wandb_* metadata_* no_metadata training_comment network_args.verbose",
        trainer.RUN_FOLDER: "save_state* save_last_n_* save_model_as use_safetensors save_clip save_t5xxl",
        diffusion.SAMPLES: "sample_*",
        "zlaunch tells the family from the model.": "v2 model_type",
        "It is a key of the GUI, which sd-scripts does not read.": "epoch noise_offset_type sdxl",
        diffusion.TUNES: (
            "huber_* multires_noise_discount mode_scale token_warmup_min validation_seed validate_every_n_* "
            "max_validation_steps base_weights_multiplier huggingface_[tp]* huggingface_repo_[tv]* async_upload"
        ),
    },
    changed={
        "The trained weights are kept in 32 bits, not 16.": "full_bf16 full_fp16",
        "Nothing is uploaded. For that, set `hub`.": "huggingface_repo_id",
        "zlaunch saves as `checkpoint.every` says.": "save_n_epoch_ratio",
    },
    lacking={
        "zlaunch cuts a caption at CLIP's 75 tokens. `zlaunch data` says whether any is longer.": "max_token_length",
        "zlaunch takes this from the model's scheduler, or its `v_pred` and `ztsnr` keys. See `zlaunch plan`.": (
            "v_parameterization zero_terminal_snr"
        ),
        "zlaunch's text encoders run as in the stock pipeline.": (
            "apply_*_attn_mask clip_?_dropout_rate t5_dropout_rate weighted_captions no_token_padding"
        ),
        "zlaunch does not cap the norm of a LoRA's weights.": "scale_weight_norms",
        "zlaunch continues only its own runs. See `lora.init`.": "resume* initial_* skip_until_initial_step",
        "zlaunch merges no LoRA into the base first. See `zlaunch export --merge`.": "base_weights",
        "A part trains for the whole run.": "stop_text_encoder_training",
        "zlaunch's schedules are cosine, linear and constant.": "lr_scheduler_type lr_scheduler_args.* lr_decay_steps",
        diffusion.PLAIN_LOSS: "loss_type debiased_estimation_loss v_pred_like_loss scale_v_pred_loss_like_noise_pred",
        diffusion.PLAIN_NOISE: "multires_noise_iterations ip_noise_gamma* adaptive_noise_scale noise_offset_random_*",
        diffusion.TIMESTEPS: "m??_timestep logit_mean",
        diffusion.ONE_LORA: "network_args.* block_lr",
        "zlaunch lacks it.": "pos_emb_random_crop_rate enable_scaled_pos_embed",
    },
)
LAUNCH_REASONS = Reasons(needless={trainer.SPREADS: "ddp_* ENV.CUDA_* ENV.PYTORCH_* ENV.OMP_*"})


def flattened(values: dict[str, Any]) -> dict[str, Any]:
    """sd-scripts passes over a TOML's sections. Lists of `name=value` become sections here."""
    options: dict[str, Any] = {}
    for name, value in values.items():
        options |= value if isinstance(value, dict) and name != ENVIRONMENT else {name: value}
    for name in options.keys() & ARGUMENT_LISTS:
        words = options[name] if isinstance(options[name], list) else [options[name]]
        options[name] = diffusion.arguments(words)
    return options


def _recognizes(values: dict[str, Any]) -> bool:
    keys = flattened(values).keys()
    return bool(KOHYAS_FILE.fullmatch(str(values.get(COMMAND))) or (MODEL in keys and keys & OWN_KEYS))


def _task(recipe: Recipe) -> None:
    if any(setting.name in GUI_KEYS for setting in recipe.config):
        recipe.stop("it is a preset of kohya's GUI. Give the TOML file that the GUI writes beside each run's results.")
    script = recipe[COMMAND]
    if "lllite" in script.text or "textual" in script.text:
        diffusion.no_objective(recipe, script)
    for name in ("cond_emb_dim", "token_string"):
        if recipe[name].is_on:
            diffusion.no_objective(recipe, recipe[name])
    if script.text and script.text not in SCRIPTS:
        diffusion.no_family(recipe, script)
    for name in ("gemma2", "qwen3", "byt5"):
        if recipe[name].is_on:
            diffusion.no_family(recipe, recipe[name])
    recipe.set_task("diffusion")
    if not script.text:
        job = "a ControlNet for " if _trains_a_controlnet(recipe) else ""
        recipe.notes.append(f"The config names no script, and is taken for one of {job}a {_family(recipe).pipeline}.")


def _trains_a_controlnet(recipe: Recipe) -> bool:
    """In a config alone, conditioning images that mask no loss show it."""
    if script := recipe[COMMAND].text:
        return "control" in script
    if recipe["network_module"].text:
        return False
    has_folder = bool(recipe[CONDITIONING].text)
    if file := recipe.find(recipe["dataset_config"].text):
        with suppress(UsageError):  # It is named where the data is converted.
            has_folder = any(keys.get(CONDITIONING) for keys in inherited_keys(file).values())
    has_keys = recipe["controlnet_model_name_or_path"].text or recipe.given("control_net_lr").text
    return bool(has_keys or (has_folder and not recipe["masked_loss"].is_on))


def _job(recipe: Recipe) -> Family:
    """The family, or the ControlNet for it."""
    family = _family(recipe)
    if not _trains_a_controlnet(recipe):
        return family
    return families.CONTROLNETS.get(family) or diffusion.no_family(recipe, recipe[MODEL])


def _family(recipe: Recipe) -> Family:
    """The script says it. A config alone is told by its parts, then by the model's files, and then by their name."""
    if recipe["model_type"].word == "chroma":
        return families.CHROMA
    if script := SCRIPTS.get(recipe[COMMAND].text):
        return script
    if recipe["clip_g"].text or recipe["network_module"].word.endswith("sd3"):
        return families.SD3
    if recipe["ae"].text or recipe["network_module"].word.endswith("flux"):
        return families.FLUX
    return families.SDXL if _is_sdxl(recipe[MODEL].text) else families.SD


def _is_sdxl(model: str) -> bool:
    path = Path(paths.expand(model))
    if paths.exists(str(path / "model_index.json")):
        return (path / "text_encoder_2").is_dir()
    if paths.exists(str(path)) and path.is_file() and path.suffix.lower() == ".safetensors":
        try:
            with path.open("rb") as file:
                return SDXL_TENSOR in file.read(HEADER_BYTES)
        except OSError as error:
            raise UsageError(f"{path}: can't read it ({error.strerror}). Check its permissions.") from None
    return bool(SDXL_NAME.search(path.name))


def _model(recipe: Recipe) -> None:
    family = _family(recipe)
    path = recipe[MODEL]
    recipe.put("model.path", path.text, path)
    is_schnell = diffusion.is_schnell(recipe)
    if path.word.endswith((".safetensors", ".sft")) and family in (families.FLUX, families.CHROMA):
        flux = f"black-forest-labs/FLUX.1-{'schnell' if is_schnell else 'dev'}"
        pipeline = flux if family is families.FLUX else "lodestones/Chroma1-HD"
        recipe.assume("model.config", pipeline, "the file has no configs or tokenizers.")
    for name, part in ({"vae": "vae"} | PARTS.get(family, {})).items():
        if recipe[name].text:
            recipe.put(f"model.parts.{part}", recipe[name].text, recipe[name])
    if family is families.SD and recipe["clip_skip"].is_on:
        recipe.carry(recipe["clip_skip"], "model.clip_skip")
    recipe.needless("sd-scripts does not read it for this family.", "clip_skip", "clip_l")
    if family.is_flow:
        recipe.defaults["t5xxl_max_token_length"] = 256 if is_schnell else None
        recipe.carry(recipe["t5xxl_max_token_length"], "data.max_length")
        recipe.needless("sd-scripts does not read it for this family.", "max_token_length")
    if family is families.CHROMA and recipe["apply_t5_attn_mask"].is_on:
        recipe.needless("zlaunch does the same.", "apply_t5_attn_mask")


def _network(recipe: Recipe) -> None:
    module = recipe["network_module"]
    if _trains_a_controlnet(recipe):
        _controlnet(recipe)
        return
    if not module.text and "network" not in recipe[COMMAND].text:
        if recipe["save_model_as"].word in ("diffusers", "diffusers_safetensors"):
            return
        recipe.put("export.comfyui", True, recipe["save_model_as"])
        return
    if module.word not in NETWORKS:
        module.refuse(diffusion.LORA_OR_LOKR)
    family = _family(recipe)
    arguments = recipe.config.section("network_args")
    is_fused = family.is_flow and not arguments["split_qkv"].is_on
    recipe.put("lora", {}, module, change=diffusion.FUSED if is_fused else "")
    arguments["split_qkv"].settle(Outcome.NEEDLESS, "zlaunch gives q, k and v a LoRA each.")
    if not starts_from_a_lora(recipe):
        _shape(recipe, family)
    diffusion.rank_dropout(recipe, recipe["network_dropout"])
    recipe.carry(arguments["loraplus_lr_ratio"], "lora.plus_ratio")


def starts_from_a_lora(recipe: Recipe) -> bool:
    if (start := recipe["network_weights"]).text:
        recipe.put("lora.init", start.text, start)
        shape = ("network_dim", "network_alpha", "dim_from_weights", "network_args.conv_*", "network_args.algo")
        recipe.needless("The adapter of `lora.init` decides it.", *shape)
    recipe.needless("No adapter is loaded.", "dim_from_weights")
    return bool(start.text)


def _controlnet(recipe: Recipe) -> None:
    family, start = _family(recipe), recipe["controlnet_model_name_or_path"]
    recipe.put("train.components", [_job(recipe).denoiser])
    recipe.put("export.comfyui", True, recipe["save_model_as"])
    if family is families.FLUX:
        change = "It is diffusers' ControlNet, which starts from the base and reads latents. sd-scripts' is XLabs'."
        recipe.put("model.overrides", FLUX_CONTROLNET, recipe.read_as("controlnet", "2 double blocks"), change=change)
        if start.text:
            start.refuse("zlaunch can't start from a ControlNet of XLabs' kind.")
        return
    if start.text:
        recipe.put("model.parts.controlnet", start.text, start)
    recipe.read_as("control_range", "-1 to 1").alter("A control's pixels go from 0 to 1, as in diffusers and ComfyUI.")
    if family is families.SDXL:
        if (rate := recipe["control_net_lr"]).value != recipe["learning_rate"].value:
            rate.refuse("zlaunch trains the ControlNet's new layers at the `learning_rate` of its other ones.")
        rate.settle(Outcome.CARRIED, "train.learning_rate")


def _shape(recipe: Recipe, family: Family) -> None:
    arguments = recipe.config.section("network_args")
    pattern = family.blocks
    clip_pattern = families.CLIP_BLOCKS
    has_convolutions = not family.is_flow
    if recipe["network_module"].word == "lycoris.kohya":
        lycoris.shape(recipe, arguments, recipe["network_dim"], recipe["network_alpha"])
        preset = arguments["preset"]
        if preset.word not in LYCORIS_PRESETS:
            preset.refuse("Name the layers that are to train in `lora.targets`.")
        if preset.word == "attn-only":
            pattern = family.attention
            clip_pattern = families.CLIP_ATTENTION_BLOCKS
        has_convolutions &= preset.word in ("", "full")
        if has_convolutions:  # LyCORIS adapts them unless it is told not to.
            recipe.defaults["network_args.conv_dim"] = recipe.has("lora.rank")
            recipe.defaults["network_args.conv_alpha"] = recipe.has("lora.alpha")
            recipe["network_module"].alter(
                "The UNet's first and last convolutions and its time embedding do not train."
            )
        preset.settle(Outcome.CARRIED, "lora.targets")
    else:
        recipe.carry(recipe["network_dim"], "lora.rank")
        recipe.carry(recipe["network_alpha"], "lora.alpha")
        if family in (families.FLUX, families.CHROMA) and (blocks := arguments["train_blocks"]).word in FLUX_BLOCKS:
            pattern = FLUX_BLOCKS[blocks.word]
            blocks.settle(Outcome.CARRIED, "lora.targets")
    if has_convolutions and recipe["network_args.conv_dim"].is_on:
        recipe.carry(recipe["network_args.conv_dim"], "lora.conv_rank")
        recipe.carry(recipe["network_args.conv_alpha"], "lora.conv_alpha")
    recipe.needless("No convolution is adapted.", "network_args.conv_dim", "network_args.conv_alpha")
    parts = [part for part, rate in _rates(recipe).items() if rate.number != 0]
    patterns = [pattern] if family.denoiser in parts else []
    patterns += [clip_pattern] if set(parts) & set(family.clips) else []
    recipe.put("lora.targets", list(map(as_pattern, patterns)))


def _rates(recipe: Recipe) -> dict[str, Setting]:
    """The parts that the recipe asks to train, with their rates."""

    def rate(name: str) -> Setting:
        return recipe["learning_rate"] if recipe[name].is_unset else recipe[name]

    family = _job(recipe)
    if "lora" not in recipe.values:
        is_dreambooth = family is families.SD and recipe[COMMAND].text != "fine_tune.py" and not recipe["in_json"].text
        stop = recipe["stop_text_encoder_training"]
        if is_dreambooth and (stop.number or 0) < 0:
            stop.settle(Outcome.CARRIED, "train.components")
        trains = (stop.number or 0) >= 0 if is_dreambooth else recipe["train_text_encoder"].is_on
        names = ["learning_rate_te"] if family is families.SD else ["learning_rate_te1", "learning_rate_te2"]
        encoders = {part: rate(name) for part, name in zip(family.clips, names, strict=False)} if trains else {}
        return {family.denoiser: recipe["learning_rate"]} | encoders
    rates = {} if recipe["network_train_text_encoder_only"].is_on else {family.denoiser: rate("unet_lr")}
    if not recipe["network_train_unet_only"].is_on and family.clips:
        whole = rate("text_encoder_lr")
        each = [Setting(whole.key, one) for one in whole.value] if isinstance(whole.value, list) else [whole]
        if recipe["network_module"].word not in RATE_FOR_EACH_ENCODER:
            del each[1:]
        rates |= {part: each[min(place, len(each) - 1)] for place, part in enumerate(family.clips)}
    return rates


def training(recipe: Recipe) -> None:
    counts, processes = trainer.sizes(recipe, f"{ENVIRONMENT}.NUM_PROCESSES", f"{ENVIRONMENT}.NPROC_PER_NODE")
    gpus = trainer.gpu_count(recipe, processes if counts else None)
    trainer.batch(recipe, gpus, *counts)
    diffusion.length(recipe, {"max_train_epochs": "train.epochs", "max_train_steps": "train.steps"})
    for switch, name in (("use_8bit_adam", "AdamW8bit"), ("use_lion_optimizer", "Lion")):
        if recipe[switch].is_on:
            recipe.defaults["optimizer_type"] = name
        recipe[switch].settle(Outcome.CARRIED, "train.optimizer")
    diffusion.optimizer(recipe, recipe["optimizer_type"], OPTIMIZERS, "optimizer_args")
    _schedule(recipe, gpus)
    recipe.carry(recipe["max_grad_norm"], "train.max_grad_norm")
    diffusion.mixed_precision(recipe)
    recipe.carry(recipe["seed"], "train.seed")


def _quantization(recipe: Recipe) -> None:
    if rounded := [setting for setting in recipe.config.matching("fp8_base*") if setting.is_on]:
        diffusion.quantized(recipe, "fp8", *rounded)
        if recipe.has("model.quantize"):
            recipe.put("model.quantize_encoders", not recipe.config["fp8_base_unet"].is_on)
    recipe.needless(OFF, "fp8_base")


def _learning_rates(recipe: Recipe) -> None:
    rates = _rates(recipe)
    diffusion.learning_rates(recipe, rates)
    for rate in rates.values():  # An item of a list speaks for the list.
        if rate.outcome:
            recipe.config[rate.name].settle(rate.outcome, rate.why)
    for name in ("network_train_unet_only", "network_train_text_encoder_only", "train_text_encoder"):
        recipe[name].settle(Outcome.CARRIED, "train.components")
    recipe.needless("No part trains at this rate.", "learning_rate*", "unet_lr", "text_encoder_lr")


def _schedule(recipe: Recipe, gpus: int) -> None:
    kind = recipe["lr_scheduler"]
    is_once = recipe["lr_scheduler_num_cycles"].value in (None, 1)
    if kind.word in ("constant", "constant_with_warmup", "linear", "cosine"):
        recipe.put("train.schedule", trainer.SCHEDULES[kind.word], kind)
    elif kind.word in ("cosine_with_restarts", "cosine_with_min_lr") and is_once:
        recipe.put("train.schedule", "cosine", kind)
        if kind.word == "cosine_with_min_lr":
            recipe.carry(recipe["lr_scheduler_min_lr_ratio"], "train.min_lr_ratio")
    elif kind.word == "polynomial" and recipe["lr_scheduler_power"].value in (None, 1):
        recipe.put("train.schedule", "linear", kind, change="The rate falls to 0, not to 1e-7.")
    else:
        kind.refuse("zlaunch's schedules are constant, or fall once, as a line or a cosine. Set `train.schedule`.")
    warmup = recipe["lr_warmup_steps"]
    if warmup.count:  # The schedule advances once for each process.
        recipe.put("train.warmup_steps", warmup.count // gpus, warmup)
    elif warmup.is_on:
        recipe.carry(warmup, "train.warmup_ratio")
    names = ("lr_warmup_steps", "lr_scheduler_num_cycles", "lr_scheduler_power", "lr_scheduler_min_lr_ratio")
    recipe.needless("It has no effect on this schedule.", *names)


def _objective(recipe: Recipe) -> None:
    family = _family(recipe)
    if not family.is_flow:
        diffusion.if_on(recipe, recipe["min_snr_gamma"], "train.snr_gamma")
        diffusion.if_on(recipe, recipe["noise_offset"], "train.noise_offset")
    elif family is families.SD3:
        _by_scheme(recipe, recipe["training_shift"])
        recipe.put("train.loss_weighting", "sigma_squared", recipe.read_as("loss_weighting", "sigma squared"))
    else:
        _flux_timesteps(recipe)
        diffusion.guidance(recipe, family, recipe["guidance_scale"])
    recipe.needless("sd-scripts does not apply it in this job.", *OBJECTIVE.split())


def _by_scheme(recipe: Recipe, shift: Setting, *sources: Setting) -> None:
    scheme = recipe["weighting_scheme"]
    sampling = "logit_normal" if scheme.word == "logit_normal" else "uniform"
    diffusion.timesteps(recipe, sampling, shift.value, shift, scheme, *sources)
    diffusion.logit_std(recipe, recipe["logit_std"])
    if scheme.word not in ("uniform", "none", "logit_normal"):
        scheme.refuse(f"{diffusion.TIMESTEPS} Its loss weights them alike, or by sigma squared.")


def fixed_timesteps(recipe: Recipe) -> None:
    """For the kinds of `timestep_sampling` that do not follow the resolution."""
    kind = recipe["timestep_sampling"]
    if kind.word == "sigma":
        _by_scheme(recipe, recipe["discrete_flow_shift"], kind)
    elif kind.word == "shift":
        shift = recipe["discrete_flow_shift"]
        diffusion.timesteps(recipe, "logit_normal", shift.value, kind, shift)
    elif kind.word in ("uniform", "sigmoid"):
        diffusion.timesteps(recipe, "uniform" if kind.word == "uniform" else "logit_normal", 1, kind)
    else:
        kind.refuse(f"{diffusion.TIMESTEPS} Set `train.timestep_shift`.")
    if kind.word != "sigma":
        diffusion.logit_std(recipe, recipe["sigmoid_scale"])


def _flux_timesteps(recipe: Recipe) -> None:
    if (kind := recipe["timestep_sampling"]).word == "flux_shift":
        side = None if recipe["dataset_config"].text else recipe.has("data.resolution")
        diffusion.shifted_by_resolution(recipe, _family(recipe), "logit_normal", side, kind)
        diffusion.logit_std(recipe, recipe["sigmoid_scale"])
    else:
        fixed_timesteps(recipe)
    prediction = recipe["model_prediction_type"]
    if prediction.word != "raw":  # The target is the velocity, whatever this makes of the prediction.
        prediction.refuse("The spec trains as `raw` does, which is what sd-scripts recommends.")
    prediction.settle(Outcome.NEEDLESS, "zlaunch does the same.")


def results(recipe: Recipe) -> None:
    run_folder(recipe, recipe["output_dir"], recipe["output_name"])
    diffusion.interval(recipe, "checkpoint.every", recipe["save_every_n_epochs"], recipe["save_every_n_steps"])
    if recipe.has("checkpoint.every"):
        recipe.put("checkpoint.keep", "all")
    if (dtype := recipe["save_precision"]).text:
        recipe.put("export.dtype", (trainer.DTYPES | {"float": "fp32"}).get(dtype.word), dtype)
    trainer.trackers(recipe, recipe["log_with"])


def _images(recipe: Recipe) -> None:
    kohya_data.images(recipe, _trains_a_controlnet(recipe))


def _samples(recipe: Recipe) -> None:
    family = _job(recipe)
    kohya_data.samples(recipe, family, 512, {"s": 20, "g": 3.5} if family in families.FLUX1 else {"s": 30, "l": 7.5})


KOHYA = Dialect(
    "sd-scripts",
    _recognizes,
    SPELLINGS,
    DEFAULTS,
    [
        _task,
        trainer.speed,
        _model,
        _network,
        _images,
        training,
        _learning_rates,
        _quantization,
        kohya_data.class_images_share_a_batch,
        _objective,
        results,
        _samples,
    ],
    [REASONS, kohya_data.REASONS, LAUNCH_REASONS],
    reshape=flattened,
)
