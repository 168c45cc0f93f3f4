"""kohya's musubi-tuner: a training config in TOML, or a script with the command. Most keys are those of sd-scripts."""

import math
from pathlib import Path
from typing import Any, NamedTuple

from zlaunch.data.images import musubi
from zlaunch.errors import UsageError
from zlaunch.init.ledger import Outcome, Reasons, Setting
from zlaunch.init.recipes import diffusion, families, kohya, kohya_data, trainer
from zlaunch.init.recipes.diffusion import OFF, as_pattern
from zlaunch.init.recipes.families import Family
from zlaunch.init.recipes.recipe import Dialect, Recipe
from zlaunch.init.shell import COMMAND
from zlaunch.noise_levels import HIGH_NOISE, LOW_NOISE, denoiser_named_by


class Model(NamedTuple):
    family: Family
    pipeline: str  # It gives every part but the denoiser.
    boundary: int = 0  # the timestep between two denoisers


class Script(NamedTuple):
    network: str
    key: str  # It chooses among the models.
    models: dict[str, Model]  # The first is the default.
    is_fused: bool = False
    sample_guidance: tuple[str, float | None] = ("g", None)  # a prompt's option, and its default


_BFL = "black-forest-labs"
_WAN_14B = Model(families.WAN, "Wan-AI/Wan2.1-T2V-14B-Diffusers")
_WAN = {
    "t2v-14b": _WAN_14B,
    "t2i-14b": _WAN_14B,
    "t2v-1.3b": Model(families.WAN, "Wan-AI/Wan2.1-T2V-1.3B-Diffusers"),
    "i2v-14b": Model(families.WAN_I2V, "Wan-AI/Wan2.1-I2V-14B-480P-Diffusers"),
    "t2v-a14b": Model(families.WAN, families.WAN22, 875),
    "i2v-a14b": Model(families.WAN_I2V, families.WAN22_I2V, 900),
}
_QWEN = {
    "original": Model(families.QWEN_IMAGE, "Qwen/Qwen-Image"),
    "edit": Model(families.QWEN_EDIT, "Qwen/Qwen-Image-Edit"),
    "edit-2509": Model(families.QWEN_EDIT_PLUS, "Qwen/Qwen-Image-Edit-2509"),
    "edit-2511": Model(families.QWEN_EDIT_PLUS, "Qwen/Qwen-Image-Edit-2511"),
}
_FLUX2 = {"dev": Model(families.FLUX2, f"{_BFL}/FLUX.2-dev")} | {
    f"klein-{size.lower()}": Model(families.KLEIN, f"{_BFL}/FLUX.2-klein-{size}")
    for size in ("4B", "9B", "base-4B", "base-9B")
}
_HUNYUAN = {"16": Model(families.HUNYUAN_VIDEO, "hunyuanvideo-community/HunyuanVideo")}
_KONTEXT = {"dev": Model(families.KONTEXT, families.KONTEXT_DEV)}
SCRIPTS = {
    "wan_train_network.py": Script("lora_wan", "task", _WAN, sample_guidance=("l", None)),
    "hv_train_network.py": Script("lora", "dit_in_channels", _HUNYUAN, True, ("g", 6)),
    "flux_kontext_train_network.py": Script("lora_flux", "model_version", _KONTEXT, True, ("g", 2.5)),
    "qwen_image_train_network.py": Script("lora_qwen_image", "model_version", _QWEN, sample_guidance=("l", 4)),
    "flux_2_train_network.py": Script("lora_flux_2", "model_version", _FLUX2, True),
}
WITHOUT_MODULATION = r"transformer_blocks\.\d+\.(?!norm)"
PUBLISHED_HUNYUAN = "mp_rank_00_model_states.pt"
LAST_TIMESTEP = 1000

DEFAULTS = kohya.DEFAULTS | {
    "mixed_precision": "bf16",
    "guidance_scale": 1,
    "discrete_flow_shift": 1,
    "weighting_scheme": "none",
}
REASONS = Reasons(
    idle={"0": "min_timestep"},
    needless={
        trainer.SPEED: (
            "flash_attn flash3 sage_attn split_attn compile* cuda_* gradient_checkpointing_cpu_offload block_swap_* "
            "use_pinned_memory_for_block_swap img_in_txt_in_offloading disable_numpy_memmap offload_inactive_dit "
            "dit_dtype force_v2_1_time_embedding"
        ),
        "zlaunch takes the text encoders and the VAE of `model.path`, and caches their outputs itself.": (
            "vae vae_* t5 clip text_encoder* fp8_t5 fp8_llm fp8_vl"
        ),
    },
    changed={"Each timestep is drawn on its own, from the same distribution.": "num_timestep_buckets"},
    lacking={"zlaunch lacks it.": "num_layers remove_first_image_from_target"},
)


def _recognizes(values: dict[str, Any]) -> bool:
    return {"dit", "dataset_config"} <= kohya.flattened(values).keys()


def _script(recipe: Recipe) -> Script:
    """A config alone is told by its network."""
    command, module = recipe[COMMAND], recipe["network_module"]
    by_network = {f"networks.{script.network}": script for script in SCRIPTS.values()}
    script = SCRIPTS.get(command.text) if command.text else by_network.get(_network_name(recipe))
    return script or diffusion.no_family(recipe, command if command.text else module)


def _network_name(recipe: Recipe) -> str:
    return recipe["network_module"].word.removeprefix("musubi_tuner.")


def _row(recipe: Recipe) -> Model:
    script = _script(recipe)
    older = "edit-2509" if recipe["edit_plus"].is_on else "edit" if recipe["edit"].is_on else ""
    recipe.defaults[script.key] = older or next(iter(script.models))
    return script.models.get(recipe[script.key].word) or diffusion.no_family(recipe, recipe[script.key])


def _model(recipe: Recipe) -> None:
    if recipe["one_frame"].is_on:
        diffusion.no_objective(recipe, recipe["one_frame"])
    recipe.needless(OFF, "one_frame")
    recipe.set_task("diffusion")
    if recipe.given("mixed_precision").is_unset:
        recipe["mixed_precision"].alter("musubi-tuner takes it from accelerate. Check `train.precision`.")
    row, file = _row(recipe), recipe["dit"]
    pipeline = row.pipeline.replace("480P", "720P") if "720p" in file.word else row.pipeline
    choices = recipe[_script(recipe).key], recipe["edit"], recipe["edit_plus"]
    if row.boundary:
        recipe.put("model.path", pipeline, *choices)
        _two_denoisers(recipe, row)
        return
    if Path(file.text).name == PUBLISHED_HUNYUAN:
        recipe.put("model.path", pipeline, file, change="The model is diffusers' copy, since a .pt file is not read.")
    else:
        recipe.put("model.path", pipeline)
        _denoiser(recipe, row.family.denoiser, file)
    for choice in choices:
        choice.settle(Outcome.CARRIED, "model.path")
    diffusion.learning_rates(recipe, {row.family.denoiser: recipe["learning_rate"]})


def _denoiser(recipe: Recipe, name: str, file: Setting) -> None:
    if file.word.endswith((".pt", ".pth", ".gguf")) or "-of-0" in file.text:
        file.refuse(f"zlaunch reads one whole .safetensors file. The spec takes the {name} of `model.path`.")
    else:
        recipe.put(f"model.parts.{name}", file.text, file)


def _two_denoisers(recipe: Recipe, row: Model) -> None:
    """With one file, the range of timesteps says which of Wan 2.2's denoisers it is, or else its name does."""
    file, high, boundary = recipe["dit"], recipe["dit_high_noise"], recipe["timestep_boundary"]
    if boundary.value not in (None, row.boundary, row.boundary / LAST_TIMESTEP):
        boundary.refuse(f"zlaunch takes the boundary of the model, which is {row.boundary}.")
    boundary.settle(Outcome.NEEDLESS, "zlaunch does the same.")
    files = {HIGH_NOISE: high, LOW_NOISE: file}
    if high.text:
        high.alter("Each denoiser gets a LoRA of its own, where musubi-tuner trains one for both.")
    else:
        ends = recipe["min_timestep"], recipe["max_timestep"]
        span = ends[0].value or 0, ends[1].value or LAST_TIMESTEP
        spans = {HIGH_NOISE: (row.boundary, LAST_TIMESTEP), LOW_NOISE: (0, row.boundary)}
        by_span = next((name for name in spans if spans[name] == span), None)
        by_name = denoiser_named_by(Path(file.text).name)
        name = by_span or by_name or LOW_NOISE
        files = {name: file}
        keeps_shape = recipe["preserve_distribution_shape"]
        if by_span:
            change = "The timesteps are those of the distribution that fall in this range. musubi-tuner squeezes it in."
            for end in ends:
                recipe.put("train.components", [name], end, change="" if keeps_shape.is_on else change)
        else:
            file.alter(f"It trains as `{name}`, and only on that one's side of timestep {row.boundary}.")
        if by_name not in (None, name):
            file.refuse(f"Its name is that of the other denoiser. By its timesteps, it trains as `{name}`.")
    for name, one in files.items():
        _denoiser(recipe, name, one)
    diffusion.learning_rates(recipe, dict.fromkeys(files, recipe["learning_rate"]))


def _network(recipe: Recipe) -> None:
    script, module = _script(recipe), recipe["network_module"]
    if _network_name(recipe) != f"networks.{script.network}":
        module.refuse(f"Of musubi-tuner's networks, only networks.{script.network} is converted for this model.")
    recipe.put("lora", {}, module, change=diffusion.FUSED if script.is_fused else "")
    if not kohya.starts_from_a_lora(recipe):
        recipe.carry(recipe["network_dim"], "lora.rank")
        recipe.carry(recipe["network_alpha"], "lora.alpha")
        recipe.put("lora.targets", [as_pattern(WITHOUT_MODULATION if script.is_fused else _row(recipe).family.blocks)])
    diffusion.rank_dropout(recipe, recipe["network_dropout"])
    recipe.carry(recipe["network_args.loraplus_lr_ratio"], "lora.plus_ratio")
    if rounded := [setting for setting in (recipe["fp8_base"], recipe["fp8_scaled"]) if setting.is_on]:
        diffusion.quantized(recipe, "fp8", *rounded)
        recipe.put("model.quantize_encoders", False)
    recipe.needless(OFF, "fp8_base", "fp8_scaled")


def _data(recipe: Recipe) -> None:
    family, link = _row(recipe).family, recipe["dataset_config"]
    kohya_data.dataset_config(recipe, link)
    has_controls = family.references[0] > 0
    if link.outcome is Outcome.CARRIED and (file := recipe.find(link.text)):
        datasets = musubi.datasets_in([str(file)])
        recipe.notes += musubi.differences(file, datasets)
        if not family.frame_stride and any(keys.has_clips for keys in datasets):
            diffusion.no_clips(recipe, link)
        try:
            has_controls |= musubi.has_controls(file)
        except UsageError as error:
            link.refuse(str(error))
    if has_controls and not family.references[-1]:
        diffusion.no_controls(recipe, link)
    if has_controls or family is families.KONTEXT:  # musubi-tuner trains that on pairs alone.
        recipe.put("data.control", musubi.CONTROL_DIRECTORY)


def _objective(recipe: Recipe) -> None:
    family, kind = _row(recipe).family, recipe["timestep_sampling"]
    follows_its_scheduler = {"flux_shift": [families.KONTEXT], "qwen_shift": [row.family for row in _QWEN.values()]}
    if family in follows_its_scheduler.get(kind.word, ()):
        diffusion.timesteps(recipe, "logit_normal", None, kind)
        diffusion.logit_std(recipe, recipe["sigmoid_scale"])
    elif kind.word in ("flux_shift", "flux2_shift") and (area := _area(recipe)):
        diffusion.timesteps(recipe, "logit_normal", diffusion.flux_shift(area // 16**2), kind)
        diffusion.logit_std(recipe, recipe["sigmoid_scale"])
    else:
        kohya.fixed_timesteps(recipe)
    if kind.word != "sigma" and (scheme := recipe["weighting_scheme"]).word in ("sigma_sqrt", "cosmap"):
        scheme.refuse("zlaunch's loss weights the timesteps alike, or by sigma squared.")
    if family is not families.HUNYUAN_VIDEO:
        recipe.config.set_aside([recipe.given("guidance_scale")], Outcome.NEEDLESS, "Only HunyuanVideo reads it.")
    diffusion.guidance(recipe, family, recipe["guidance_scale"])
    recipe.needless("musubi-tuner does not apply it in this job.", *kohya.OBJECTIVE.split())
    recipe.needless("It only says how a range of timesteps is drawn from.", "preserve_distribution_shape")


def _area(recipe: Recipe) -> int | None:
    """That of the images, if all have one."""
    link = recipe["dataset_config"]
    datasets = musubi.datasets_in(recipe.has("data.path")) if link.outcome is Outcome.CARRIED else []
    areas = {math.prod(keys.resolution or [0]) for keys in datasets}
    return areas.pop() if len(areas) == 1 else None


def _samples(recipe: Recipe) -> None:
    option, guidance = _script(recipe).sample_guidance
    kohya_data.samples(recipe, _row(recipe).family, 256, {"s": 20, option: guidance})


MUSUBI = Dialect(
    "musubi-tuner",
    _recognizes,
    {"activation_offloading": "gradient_checkpointing_cpu_offload", "torch_compile": "compile"},
    DEFAULTS,
    [_model, trainer.speed, _network, _data, kohya.training, _objective, kohya.results, _samples],
    [REASONS, kohya.REASONS, kohya.LAUNCH_REASONS],
    reshape=kohya.flattened,
)
