"""ai-toolkit's YAML, and the JSON of its web interface, which has the same keys."""

import re
from typing import Any, NamedTuple

from zlaunch.init.ledger import Outcome, Reasons, Setting
from zlaunch.init.recipes import ai_toolkit_data, diffusion, families, trainer
from zlaunch.init.recipes.diffusion import OFF, Optimizer, as_pattern
from zlaunch.init.recipes.families import Family
from zlaunch.init.recipes.recipe import Dialect, Recipe, run_folder
from zlaunch.noise_levels import HIGH_NOISE, LOW_NOISE


class Arch(NamedTuple):
    family: Family
    shift: float | None = None  # of `timestep_type: shift`, where it does not follow the resolution
    is_fused: bool = False  # It trains the original code, whose layers have other names.
    pair: str = ""  # the published pipeline, if it has two denoisers


ARCHS = {
    "sd1": Arch(families.SD),
    "sd15": Arch(families.SD),
    "sd2": Arch(families.SD),
    "sdxl": Arch(families.SDXL),
    "ssd": Arch(families.SDXL),
    "vega": Arch(families.SDXL),
    "sd3": Arch(families.SD3, 3),
    "flux": Arch(families.FLUX),
    "flex1": Arch(families.FLUX),
    "chroma": Arch(families.CHROMA, is_fused=True),
    "flux2": Arch(families.FLUX2, is_fused=True),
    "flux2_klein_4b": Arch(families.KLEIN, is_fused=True),
    "flux2_klein_9b": Arch(families.KLEIN, is_fused=True),
    "qwen_image": Arch(families.QWEN_IMAGE),
    "zimage": Arch(families.Z_IMAGE, 3),
    "lumina2": Arch(families.LUMINA2, 6),
    "hidream": Arch(families.HIDREAM, 3),
    "ernie_image": Arch(families.ERNIE, 3),
    "flux_kontext": Arch(families.KONTEXT),
    "qwen_image_edit": Arch(families.QWEN_EDIT),
    "qwen_image_edit_plus": Arch(families.QWEN_EDIT_PLUS),
    "wan21": Arch(families.WAN, 3),
    "wan21_i2v": Arch(families.WAN_I2V, 3),
    "wan22_5b": Arch(families.WAN_5B, 5),
    "wan22_14b": Arch(families.WAN, 5, pair=families.WAN22),
    "wan22_14b_i2v": Arch(families.WAN_I2V, 5, pair=families.WAN22_I2V),
}
# Older recipes name the architecture by a switch. The first that is on counts.
SWITCHES = {
    "is_v2": "sd2",
    "is_v3": "sd3",
    "is_xl": "sdxl",
    "is_pixart": "pixart",
    "is_pixart_sigma": "pixart_sigma",
    "is_auraflow": "auraflow",
    "is_flux": "flux",
    "is_lumina2": "lumina2",
    "is_vega": "vega",
    "is_ssd": "ssd",
}
TRAINERS = ("sd_trainer", "diffusion_trainer", "ui_trainer")
OPTIMIZERS = {
    "adamw": Optimizer("adamw", epsilon=1e-6),
    "adam": Optimizer("adamw", 0, 1e-6, is_decoupled=False),
    "adamw8bit": Optimizer("adamw_8bit", epsilon=1e-6),
    "adam8bit": Optimizer("adamw_8bit", 0, 1e-6, is_decoupled=False),
    "lion": diffusion.LION,
    "lion8bit": diffusion.LION_8BIT,
    "prodigy": Optimizer("prodigy", 0, 1e-6),
    "prodigy8bit": Optimizer("prodigy", 0, 1e-6, change="Its state is kept in 32 bits, not 8."),
}
SHIFTED = ("shift", "flux_shift", "lumina2_shift")  # All three mean the shift of the architecture.
CHROMA_FILES = re.compile(r"lodestones/Chroma(?:/v(\d+))?")
LAST_CHROMA = "50"

DEFAULTS = {
    "model.arch": "sd1",
    "model.qtype": "qfloat8",
    "model.model_kwargs.train_high_noise": True,
    "model.model_kwargs.train_low_noise": True,
    "train.switch_boundary_every": 1,
    "network.type": "lora",
    "network.linear": 4,
    "network.linear_alpha": 1,
    "network.lokr_full_rank": True,
    "network.transformer_only": True,
    "train.steps": 1000,
    "train.batch_size": 1,
    "learning_rate": 1e-6,
    "train.optimizer": "adamw",
    "train.lr_scheduler": "constant",
    "train.max_grad_norm": 1,
    "train.dtype": "fp32",
    "train.noise_scheduler": "ddpm",
    "train.timestep_type": "sigmoid",
    "train.cfg_scale": 1,
    "train.ema_config.ema_decay": 0.999,
    "train.lr_scheduler_params.num_warmup_steps": 1000,
    "save.save_every": 1000,
    "save.max_step_saves_to_keep": 5,
    "save.dtype": "float16",
    "sample.sample_every": 100,
    "sample.num_frames": 1,
    "sample.width": 512,
    "sample.height": 512,
    "sample.guidance_scale": 7,
    "sample.sample_steps": 20,
}
SPELLINGS = {
    "torch_compile": "model.compile",
    "network.linear": "network.rank network.linear",
    "network.linear_alpha": "network.linear_alpha network.alpha",
    "push_to_hub": "save.push_to_hub",
    "hub_model_id": "save.hf_repo_id",
    "hub_private_repo": "save.hf_private",
    "output_dir": "name",
    "learning_rate": "train.lr",
}
REASONS = Reasons(
    idle={
        "balanced": "train.content_or_style*",
        "mse": "train.loss_type",
        "noise": "train.loss_target",
        "image": "datasets.*.type",
        "true": "datasets.*.full_size_control_images datasets.*.trim_auto_frame_count_tail",
        "false": "datasets.*.auto_frame_count datasets.*.control_from_same_folder",
        "txt": "datasets.*.caption_ext",
        ".txt": "datasets.*.caption_ext",
        "0": "train.min_denoising_steps train.start_step",
        "999": "train.max_denoising_steps",
        "1000": "train.max_denoising_steps train.num_train_timesteps",
        "1": (
            "datasets.*.network_weight datasets.*.num_frames datasets.*.scale datasets.*.loss_multiplier "
            "train.*_multiplier train.pred_scaler train.ema_config.param_multiplier train.reg_weight"
        ),
    },
    needless={
        trainer.SPEED: (
            "device train.gradient_checkpointing train.xformers train.sdp train.attention_backend model.low_vram "
            "model.layer_offloading* model.auto_memory model.compile* model.block_compile model.*_device model.*dtype "
            "model.split_model_* network.layer_offloading datasets.*.num_workers datasets.*.prefetch_factor"
        ),
        diffusion.CACHES: "datasets.*.cache_* train.cache_text_embeddings",
        trainer.LOGS: "logging.* log_dir performance_log_every sqlite_db_path meta.*",
        trainer.RUN_FOLDER: "save.save_format network.old_lokr_format",
        diffusion.SAMPLES: "sample.* train.skip_first_sample train.force_first_sample model.inference_lora_path",
        "It has no effect on this model and data.": (
            "datasets.*.shrink_video_to_frames datasets.*.fps datasets.*.do_i2v datasets.*.do_audio datasets.*.audio_* "
            "train.switch_boundary_every model.model_kwargs.match_target_res"
        ),
        "Each denoiser has a LoRA file of its own.": "network.split_multistage_loras",
        diffusion.TUNES: (
            "train.*_preservation_class train.*_preservation_multiplier train.inverted_mask_prior_multiplier "
            "train.differential_guidance_scale train.guidance_loss_target train.paramiter_swapping_factor"
        ),
    },
    changed={
        diffusion.BUCKETS: "datasets.*.bucket_tolerance",
        "zlaunch chooses which layers are rounded.": "model.quantize_kwargs.*",
    },
    lacking={
        "zlaunch's loss weights all timesteps alike.": "train.linear_timesteps* train.snr_gamma train.learnable_snr*",
        "zlaunch has no loss against the base model's prediction. `data.prior` trains on class images.": (
            "train.diff_output_preservation train.blank_prompt_preservation train.inverted_mask_prior"
        ),
        "With no `trigger_word`, every caption would be empty. The spec keeps them.": "train.unload_text_encoder",
        "zlaunch takes whether a model predicts v from its scheduler. See what `zlaunch plan` says.": "model.is_v_pred",
        "zlaunch reads captions from .txt and .caption files.": "datasets.*.caption_ext datasets.*.caption_type",
        "zlaunch merges no LoRA into the base first. See `zlaunch export --merge`.": "model.lora_path",
        diffusion.NO_AUGMENTATION: (
            "datasets.*.flip_y datasets.*.random_crop datasets.*.random_scale datasets.*.augment*"
        ),
        diffusion.PLAIN_LOSS: "train.loss_type train.loss_target train.do_* train.t0_*",
        diffusion.PLAIN_NOISE: "train.*noise_* train.blended_blur_noise train.force_consistent_noise",
        diffusion.TIMESTEPS: "train.content_or_style* train.*_denoising_steps",
        diffusion.ONE_LORA: "network.network_kwargs.* network.all_layers",
        "zlaunch lacks it.": (
            "train.ema_config.use_feedback train.train_turbo train.merge_network_on_save train.prompt_*_prob "
            "model.attn_masking datasets.*.invert_mask datasets.*.random_triggers datasets.*.replacements"
        ),
    },
)


def _processes(values: dict[str, Any]) -> list[Any]:
    config = values.get("config")
    processes = config.get("process") if isinstance(config, dict) else None
    return processes if isinstance(processes, list) else []


def _first_process(values: dict[str, Any]) -> dict[str, Any]:
    """The keys of the job and of its first process, side by side."""
    first, *others = _processes(values)
    job = {name: value for name, value in (values | values["config"]).items() if name not in ("config", "process")}
    return job | (first if isinstance(first, dict) else {}) | ({"further_processes": len(others)} if others else {})


def _task(recipe: Recipe) -> None:
    if recipe["type"].word not in TRAINERS:
        diffusion.no_objective(recipe, recipe["type"])
    recipe.set_task("diffusion", recipe["type"], recipe["job"])
    for setting in recipe.config:
        of_dataset = setting.key[-1] if setting.key[0] == "datasets" else ""
        if setting.is_on and (setting.key[0] in ("adapter", "embedding", "slider") or of_dataset == "inpaint_path"):
            diffusion.no_objective(recipe, setting)
        if setting.is_on and of_dataset in ("controls", "control_from_same_folder"):
            diffusion.makes_no_controls(recipe, setting)


def _arch(recipe: Recipe) -> Arch:
    switches = {arch: recipe[f"model.{name}"] for name, arch in SWITCHES.items()}
    on = [arch for arch, switch in switches.items() if switch.is_on]
    if on and recipe.given("model.arch").is_unset:
        name, setting = on[0], switches[on[0]]
    else:
        setting = recipe["model.arch"]
        name = setting.word.partition(":")[0]
    if name not in ARCHS:
        diffusion.no_family(recipe, setting)
    for one in (setting, *switches.values()):
        one.settle(Outcome.NEEDLESS, "zlaunch tells the family from the model.")
    return ARCHS[name]


def _model(recipe: Recipe) -> None:
    arch = _arch(recipe)
    family = arch.family
    path = recipe["model.name_or_path"]
    extras = recipe["model.extras_name_or_path"]
    if chroma := CHROMA_FILES.fullmatch(path.text):
        recipe.put("model.path", "lodestones/Chroma1-HD")
        change = "" if chroma[1] else f"ai-toolkit takes the newest version there, and the spec names v{LAST_CHROMA}."
        file = f"lodestones/Chroma/chroma-unlocked-v{chroma[1] or LAST_CHROMA}.safetensors"
        recipe.put("model.parts.transformer", file, path, change=change)
    elif (
        arch.pair and path.text != arch.pair
    ):  # ai-toolkit reads only the denoisers there, and its copies have no more.
        recipe.assume("model.path", arch.pair, "it gives the text encoder, the VAE and the scheduler.")
        for denoiser in (HIGH_NOISE, LOW_NOISE):
            recipe.put(f"model.parts.{denoiser}", path.text, path)
        extras.settle(Outcome.NEEDLESS, "ai-toolkit does not read it for this model.")
    elif extras.text not in ("", path.text):
        recipe.put("model.path", extras.text, extras)
        recipe.put(f"model.parts.{family.denoiser}", path.text, path)
    else:
        diffusion.base(recipe, family, path)
        extras.settle(Outcome.NEEDLESS, "It is the model itself.")
    if family is families.HIDREAM:  # Its pipeline comes without the Llama.
        recipe.defaults["model.model_kwargs.llama_model_path"] = "unsloth/Meta-Llama-3.1-8B-Instruct"
    for name, key in {
        "vae_path": "parts.vae",
        "unet_path": f"parts.{family.denoiser}",
        "model_kwargs.llama_model_path": "parts.text_encoder_4",
        "assistant_lora_path": "training_adapter",
    }.items():
        if (place := recipe[f"model.{name}"]).text:
            recipe.put(f"model.{key}", place.text, place)


def _network(recipe: Recipe) -> None:
    arch = _arch(recipe)
    if not any(not setting.is_unset for setting in recipe.config.under("network")):
        _frozen(recipe, arch)
        return
    kind = recipe["network.type"]
    if kind.word not in ("lora", "lokr"):
        kind.refuse(diffusion.LORA_OR_LOKR)
    method = "lokr" if kind.word == "lokr" else "lora"
    recipe.put("lora.method", method, kind, change=diffusion.FUSED if arch.is_fused else "")
    if (start := recipe["network.pretrained_lora_path"]).text:
        recipe.put("lora.init", start.text, start)
        recipe.needless("The adapter of `lora.init` decides it.", "network.linear*", "network.conv*", "network.rank")
    else:
        _shape(recipe, arch.family, method)
        _targets(recipe, arch)
    diffusion.rank_dropout(recipe, recipe["network.dropout"])
    recipe.needless("This network does not read it.", "network.lokr_*")


def _shape(recipe: Recipe, family: Family, method: str) -> None:
    if method == "lokr" and (factor := recipe["network.lokr_factor"]).count:
        recipe.carry(factor, "lora.factor")
    if method == "lokr" and (full := recipe["network.lokr_full_rank"]).is_on:
        recipe.put("lora.rank", diffusion.FULL_RANK, full)
        recipe.needless("The LoKr has full rank.", "network.linear", "network.linear_alpha")
        if not family.is_flow:
            full.alter("ai-toolkit adapts the UNet's convolutions too. For that, set `lora.conv_rank`.")
    else:
        recipe.carry(recipe["network.linear"], "lora.rank")
        if family.is_flow:
            recipe.needless(
                "ai-toolkit gives a transformer an alpha of its rank, as zlaunch does.", "network.linear_alpha"
            )
        else:
            recipe.carry(recipe["network.linear_alpha"], "lora.alpha")
            if (rank := recipe["network.conv"]).is_on:
                recipe.carry(rank, "lora.conv_rank")
                recipe.carry(recipe["network.conv_alpha"], "lora.conv_alpha")
    recipe.needless("No convolution is adapted at this rank.", "network.conv", "network.conv_alpha")


def _targets(recipe: Recipe, arch: Arch) -> None:
    family = arch.family
    in_blocks = recipe["network.transformer_only"]
    pattern = family.blocks if in_blocks.is_on or not family.is_flow else "."
    only, ignored = _filters(recipe, arch, "network.network_kwargs")
    if only or ignored:
        pattern = (
            "^"
            + (f"(?!.*(?:{ignored}))" if ignored else "")
            + (f"(?=.*(?:{only}))" if only else "")
            + (f".*(?:{pattern})")
        )
    encoders = [as_pattern(families.CLIP_BLOCKS)] if recipe["train.train_text_encoder"].is_on and family.clips else []
    recipe.put("lora.targets", [as_pattern(pattern), *encoders], in_blocks)


def _frozen(recipe: Recipe, arch: Arch) -> None:
    only, ignored = _filters(recipe, arch, "model", "train.freeze")
    if patterns := [*([f"^(?!.*(?:{only}))"] if only else []), *([ignored] if ignored else [])]:
        recipe.put("train.freeze", list(map(as_pattern, patterns)))


def _filters(recipe: Recipe, arch: Arch, section: str, key: str = "lora.targets") -> tuple[str, str]:
    """Patterns for `only_if_contains` and `ignore_if_contains`. Each is empty if it is not given."""

    def pattern(setting: Setting) -> str:
        names_a_denoiser = arch.pair and any("transformer" in name for name in setting.names)
        if setting.names and (
            names_a_denoiser or arch.is_fused or not arch.family.is_flow or recipe["train.train_text_encoder"].is_on
        ):
            setting.refuse(f"These names do not carry over to this job's layers. Write them in `{key}`.")
            return ""
        if setting.names:
            setting.settle(Outcome.CARRIED, key)
        return diffusion.containing(setting.names, "transformer.")

    return pattern(recipe[f"{section}.only_if_contains"]), pattern(recipe[f"{section}.ignore_if_contains"])


def _quantization(recipe: Recipe) -> None:
    denoiser, encoders = recipe["model.quantize"], recipe["model.quantize_te"]
    if denoiser.is_on:
        kind = recipe["model.qtype"]
        name = kind.word.partition("|")[0]  # What follows names an adapter that makes up for 3 bits.
        diffusion.quantized(recipe, name, denoiser, kind)
        if recipe.has("model.quantize") and not encoders.is_unset:
            recipe.put("model.quantize_encoders", encoders.is_on, encoders)
    if encoders.is_on and not recipe.has("model.quantize"):
        encoders.alter("The text encoders are not rounded. They run before the denoiser is loaded.")
    elif (
        (kind := recipe["model.qtype_te"]).text
        and recipe.has("model.quantize_encoders") is not False
        and denoiser.is_on
    ):
        kind.alter("The text encoders are rounded as `model.quantize` says.")
    recipe.needless("It rounds nothing.", "model.quantize", "model.quantize_te", "model.qtype", "model.qtype_te")


def _training(recipe: Recipe) -> None:
    size, batches = recipe["train.batch_size"], recipe["train.gradient_accumulation"]
    rows = size.count and size.count * (batches.count or 1) * trainer.gpu_count(recipe)
    recipe.put("train.batch_size", rows, size, *([batches] if batches.count else []))
    if (batches.count or 1) > 1:
        batches.alter("The gradient is the mean of the batches' and not their sum, so it is clipped less.")
    if (skips := recipe["train.gradient_accumulation_steps"]).count == 1:
        skips.settle(Outcome.NEEDLESS, OFF)
    elif skips.count:
        skips.alter(
            "ai-toolkit updates once in so many steps, from the last one's gradient alone. So the spec has fewer "
            "steps, and no larger a batch. To accumulate, multiply `train.batch_size`."
        )
    _in_steps(recipe, recipe["train.steps"], "train.steps")
    diffusion.optimizer(recipe, recipe["train.optimizer"], OPTIMIZERS, "train.optimizer_params")
    _learning_rates(recipe)
    _schedule(recipe)
    recipe.carry(recipe["train.max_grad_norm"], "train.max_grad_norm")
    recipe.put("train.precision", trainer.DTYPES.get(recipe["train.dtype"].word), recipe["train.dtype"])
    recipe.carry(recipe["training_seed"], "train.seed")
    if (ema := recipe["train.ema_config.use_ema"]).is_on:
        recipe.carry(recipe["train.ema_config.ema_decay"], "train.ema")
        recipe.put("train.ema_warmup", False, ema)
    recipe.needless(OFF, "train.ema_config.use_ema", "train.ema_config.ema_decay")


def _in_steps(recipe: Recipe, setting: Setting, key: str) -> None:
    batches = recipe["train.gradient_accumulation_steps"].count or 1
    recipe.put(key, setting.count and max(setting.count // batches, 1), setting)


def _denoisers(recipe: Recipe) -> list[str]:
    arch = _arch(recipe)
    if not arch.pair:
        return [arch.family.denoiser]
    switches = {HIGH_NOISE: "model.model_kwargs.train_high_noise", LOW_NOISE: "model.model_kwargs.train_low_noise"}
    if not (names := [name for name, switch in switches.items() if recipe[switch].is_on]):
        recipe.stop("neither `train_high_noise` nor `train_low_noise` is on, so nothing would train.")
    for switch in switches.values():
        recipe[switch].settle(Outcome.CARRIED, "train.components")
    if len(names) > 1:
        recipe["train.switch_boundary_every"].alter(
            "Each denoiser gets the share of the steps that its timesteps have, where ai-toolkit gives each half. "
            "`zlaunch plan` shows the shares. For equal ones, train each in a job of its own."
        )
    if arch.family is families.WAN_I2V:
        recipe.read_as("boundary", 875).alter("The denoisers meet at the model's own timestep, which is 900.")
    return names


def _learning_rates(recipe: Recipe) -> None:
    family = _arch(recipe).family
    denoiser, encoders = recipe["train.train_unet"], recipe["train.train_text_encoder"]
    parts = _denoisers(recipe) if denoiser.is_unset or denoiser.is_on else []
    if encoders.is_on:
        parts += family.clips
        if family.is_flow:
            encoders.refuse("Name the text encoders that are to train in `train.components`.")
    diffusion.learning_rates(recipe, dict.fromkeys(parts, recipe["learning_rate"]))
    for switch in (denoiser, encoders):
        switch.settle(Outcome.CARRIED, "train.components")
    recipe.needless("ai-toolkit trains every part at `lr`.", "train.*_lr")


def _schedule(recipe: Recipe) -> None:
    kind = recipe["train.lr_scheduler"]
    if kind.word not in ("constant", "constant_with_warmup", "cosine"):
        kind.refuse("zlaunch has no such schedule. Choose cosine, linear or constant as `train.schedule`.")
        return
    recipe.put("train.schedule", trainer.SCHEDULES[kind.word], kind)
    if kind.word == "constant_with_warmup":
        _in_steps(recipe, recipe["train.lr_scheduler_params.num_warmup_steps"], "train.warmup_steps")
    elif kind.word == "cosine":
        trainer.lowest_rate(recipe, recipe["train.lr_scheduler_params.eta_min"])


def _objective(recipe: Recipe) -> None:
    arch = _arch(recipe)
    scheduler = recipe["train.noise_scheduler"]
    if scheduler.word != ("flowmatch" if arch.family.is_flow else "ddpm"):
        scheduler.refuse("zlaunch noises the images as the model's own scheduler does.")
    scheduler.settle(Outcome.NEEDLESS, "zlaunch does the same.")
    recipe.carry(recipe["train.noise_offset"], "train.noise_offset")
    bypass = recipe["train.bypass_guidance_embedding"]
    if bypass.is_on and arch.family in families.FLUX1 and not diffusion.is_schnell(recipe):
        recipe.put("train.guidance", "bypass", bypass)
    bypass.settle(Outcome.NEEDLESS, "It is off, or the model is no FLUX.1 with a guidance embedder.")
    if not arch.family.is_flow:
        recipe.needless(diffusion.NOT_FLOW, "train.timestep_type", "train.linear_timesteps*", "train.cfg_scale")
        diffusion.if_on(recipe, recipe["train.min_snr_gamma"], "train.snr_gamma")
        return
    kind = recipe["train.timestep_type"]
    if kind.word in ("sigmoid", "linear"):
        diffusion.timesteps(recipe, "logit_normal" if kind.word == "sigmoid" else "uniform", 1, kind)
    elif kind.word in SHIFTED and arch.shift:
        diffusion.timesteps(recipe, "uniform", arch.shift, kind)
    elif kind.word in SHIFTED and arch.family is families.KONTEXT:
        diffusion.timesteps(recipe, "uniform", None)
        kind.refuse("The spec has the model's own shift. ai-toolkit shifts Kontext as for four times the tokens.")
    elif kind.word in SHIFTED:
        side = None if arch.is_fused else recipe.has("data.resolution")  # Those count their tokens otherwise.
        diffusion.shifted_by_resolution(recipe, arch.family, "uniform", side, kind)
    else:
        diffusion.timesteps(recipe, "uniform", 1)
        kind.refuse(f"{diffusion.TIMESTEPS} Its loss weights them alike.")
    if arch.family is families.SD3:
        recipe.put("train.loss_weighting", "none", recipe.read_as("loss_weighting", "none"))
    if not recipe.has("train.guidance"):
        diffusion.guidance(recipe, arch.family, recipe["train.cfg_scale"])


def _results(recipe: Recipe) -> None:
    run_folder(recipe, recipe["training_folder"], recipe["name"])
    _in_steps(recipe, recipe["save.save_every"], "checkpoint.every")
    recipe.carry(recipe["save.max_step_saves_to_keep"], "checkpoint.keep")
    recipe.put("export.dtype", trainer.DTYPES.get(recipe["save.dtype"].word), recipe["save.dtype"])
    if (wandb := recipe["logging.use_wandb"]).is_on:
        recipe.put("report_to", ["wandb"], wandb)
    trainer.hub(recipe)


def _data(recipe: Recipe) -> None:
    ai_toolkit_data.datasets(recipe, _arch(recipe).family)


def _samples(recipe: Recipe) -> None:
    if ai_toolkit_data.samples(recipe, _arch(recipe).family):
        _in_steps(recipe, recipe["sample.sample_every"], "eval.every")


AI_TOOLKIT = Dialect(
    "ai-toolkit",
    _processes,
    SPELLINGS,
    DEFAULTS,
    [_task, trainer.speed, _model, _network, _quantization, _data, _training, _objective, _results, _samples],
    [REASONS],
    reshape=_first_process,
)
