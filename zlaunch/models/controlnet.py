"""A ControlNet's config and first weights, which follow from those of its denoiser."""

import difflib
import inspect
import json
import math
import re
from collections.abc import Collection, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import diffusers
import torch
from diffusers.models.controlnets.controlnet import ControlNetConditioningEmbedding

from zlaunch.errors import UsageError
from zlaunch.models.pipeline import DiffusersModel, PipelineFolder
from zlaunch.models.stored import StoredModel
from zlaunch.spec.schema import CONTROLNET
from zlaunch.tensors.reader import PRECISIONS, TensorInfo, WeightSource

Settings = dict[str, Any]

UNET_CONTROLNET = "ControlNetModel"
FLUX_CONTROLNET = "FluxControlNetModel"
# By the base's pipeline: the class of its ControlNets, and that of the pipeline that draws with one.
CLASSES = {
    "StableDiffusionPipeline": (UNET_CONTROLNET, "StableDiffusionControlNetPipeline"),
    "StableDiffusionXLPipeline": (UNET_CONTROLNET, "StableDiffusionXLControlNetPipeline"),
    "FluxPipeline": (FLUX_CONTROLNET, "FluxControlNetPipeline"),
}
FLUX_DEPTH = 4  # of each kind of block, as in diffusers' training script

_KEY = "model.overrides"
_HINT = "controlnet_cond_embedding."
_HINT_WIDTHS = "conditioning_embedding_out_channels"
_USUAL_WIDTHS = (16, 32, 96, 256)
_WIDEST = 4096
_BLOCKS = {"num_layers": "transformer_blocks", "num_single_layers": "single_transformer_blocks"}
# A ControlNet is given what its denoiser is given, and its residuals have the shapes of that one's states.
_INTERFACE = (
    "in_channels", "block_out_channels", "layers_per_block", "cross_attention_dim", "addition_embed_type",
    "projection_class_embeddings_input_dim", "joint_attention_dim", "pooled_projection_dim", "guidance_embeds",
)  # fmt: skip
_FLUX_INTERFACE = ("attention_head_dim", "num_attention_heads", "axes_dims_rope")


def controlnet_class(base: PipelineFolder) -> Any:
    return getattr(diffusers, CLASSES[base.class_name][0])


def controlnet_pipeline_class(base: PipelineFolder) -> Any:
    return getattr(diffusers, CLASSES[base.class_name][1])


def is_controlnet(folder: Path) -> bool:
    """Whether this is the folder of a ControlNet of any class."""
    try:
        return "ControlNet" in json.loads((folder / "config.json").read_bytes())["_class_name"]
    except (OSError, ValueError, LookupError, TypeError):
        return False


def with_controlnet(pipeline: Any, controlnet: Any) -> Any:
    """The stock pipeline that draws with a loaded base and this ControlNet. `from_pipe` would cast every part."""
    kind = getattr(diffusers, CLASSES[type(pipeline).__name__][1])
    arguments = inspect.signature(kind).parameters
    given = {**pipeline.config, **pipeline.components, CONTROLNET: controlnet}
    return kind(**{name: value for name, value in given.items() if name in arguments})


def new_settings(base: PipelineFolder, overrides: Mapping[str, Any]) -> Settings:
    """The config of a ControlNet that starts from the base's denoiser."""
    denoiser = vars(base.config(base.denoiser))
    settings = {key: denoiser[key] for key in inspect.signature(controlnet_class(base)).parameters if key in denoiser}
    if base.denoiser == "unet":
        own: Settings = {_HINT_WIDTHS: _hint_widths(base, overrides.get(_HINT_WIDTHS))}
    else:
        own = {key: _depth(key, denoiser[key], overrides.get(key)) for key in _BLOCKS}
    for key in overrides.keys() - own.keys():
        guess = "".join(f"Did you mean {close}? " for close in difflib.get_close_matches(key, own, 1))
        raise UsageError(f"{key} can't be set. {guess}This ControlNet takes {' and '.join(own)}.", _KEY)
    return settings | own


def settings_of_file(base: PipelineFolder, file: Path, keys: Collection[str]) -> Settings:
    """The config of a ControlNet in a single file, which has none. FLUX.1's `keys` show its depth."""
    settings = new_settings(base, {}) | {"_class_name": controlnet_class(base).__name__}
    if base.denoiser == "unet":  # Only its name tells a ControlNet that pools its residuals, as in ComfyUI.
        return settings | {"global_pool_conditions": bool(re.search(r"_shuffle(_fp16)?$", file.stem))}
    for setting, blocks in _BLOCKS.items():
        settings[setting] = len({key.split(".")[1] for key in keys if key.startswith(f"{blocks}.")})
    return settings | {"num_mode": 1 if "controlnet_mode_embedder.weight" in keys else None}


def check_fits(base: PipelineFolder, file: Path, place: object) -> None:
    """Refuses a ControlNet, by its config, that does not take one picture or is made for another denoiser."""
    try:
        stored = dict(json.loads(file.read_bytes()))
    except (ValueError, TypeError) as error:
        raise UsageError(f"the config.json of {place} is damaged. Download it again.") from error
    if base.class_name not in CLASSES:
        raise UsageError(f"{place} is a ControlNet, and only SD, SDXL and FLUX.1 take one here. Give one of those.")
    wanted = controlnet_class(base)
    kind = stored.get("_class_name", wanted.__name__)
    if kind == "ControlNetUnionModel" or stored.get("num_mode") or stored.get("num_control_type"):
        raise UsageError(
            f"{place} is a union ControlNet, which must be told each control's mode, and zlaunch has no key for "
            "that. Give one for a single kind of control."
        )
    if kind != wanted.__name__:
        raise UsageError(f"{place} is a {str(kind)[:100]}, and this base takes a {wanted.__name__}. Give one.")
    config = {key: argument.default for key, argument in inspect.signature(wanted).parameters.items()} | stored
    if config.get("conditioning_embedding_channels") or config.get("extra_condition_channels"):
        raise UsageError(f"{place} reads pixels or a mask, as XLabs' and Alimama's do. Give one that reads latents.")
    fitting: Settings = new_settings(base, {}) | {"conditioning_channels": 3}
    for key in (*_INTERFACE, *(_FLUX_INTERFACE if kind == FLUX_CONTROLNET else ["conditioning_channels"])):
        if key in config and _plain(config[key]) != _plain(fitting[key]):
            raise UsageError(
                f"{place} does not fit this base: its {key} is {config[key]}, and must be {fitting[key]}. "
                "Give a ControlNet that was made for it."
            )
    if kind == UNET_CONTROLNET and len(config[_HINT_WIDTHS] or ()) != len(fitting[_HINT_WIDTHS]):
        raise UsageError(f"{place} is made for a VAE of another scale. Give a ControlNet that was made for this base.")


def _plain(value: Any) -> Any:
    return list(value) if isinstance(value, tuple) else value


def _hint_widths(base: PipelineFolder, given: Any) -> list[int]:
    """The hint embedding halves the picture between its levels, as the VAE does."""
    levels = len(base.config("vae").block_out_channels)
    usual = [_USUAL_WIDTHS[min(level, len(_USUAL_WIDTHS) - 1)] for level in range(levels)]
    if given is None:
        return usual
    is_list = isinstance(given, list) and len(given) == levels
    if not is_list or not all(type(width) is int and 0 < width <= _WIDEST for width in given):
        raise UsageError(f"{_HINT_WIDTHS} takes {levels} widths of 1 to {_WIDEST}, such as {usual}.", _KEY)
    return list(given)


def _depth(key: str, most: int, given: Any) -> int:
    """Each block's residual goes to a run of the denoiser's blocks. The runs are rounded up, so some may get none."""
    useful = sorted({math.ceil(most / run) for run in range(1, most + 1)} | ({0} if key != "num_layers" else set()))
    if given is None:
        return max(depth for depth in useful if depth <= FLUX_DEPTH)
    if type(given) is not int or given not in useful:
        raise UsageError(
            f"{key} is one of {', '.join(map(str, useful))}. With any other number, not all of the ControlNet's "
            f"blocks would reach the {most} of the transformer.",
            _KEY,
        )
    return given


class FirstWeights:
    """The weight files that a new ControlNet would have, if `from_unet` or `from_transformer` had made it."""

    def __init__(self, denoiser: StoredModel, module: Any, seed: int) -> None:
        self._denoiser = denoiser
        self._config = module.config
        self._seed = seed
        self.files: list[Path] = []
        dtype = PRECISIONS[denoiser.stored_precision]
        self.layout = {name: TensorInfo(tuple(value.shape), dtype) for name, value in module.state_dict().items()}

    def read(self, key: str) -> torch.Tensor:
        if key.startswith(_HINT):
            return self._hint_embedding[key.removeprefix(_HINT)].clone()
        if key.startswith(f"{CONTROLNET}_"):  # With these at zero, it starts with no effect on the denoiser.
            return torch.zeros(self.layout[key].shape)
        return self._denoiser.read(key)

    @cached_property
    def _hint_embedding(self) -> dict[str, torch.Tensor]:
        config = self._config
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self._seed)
            embedding = ControlNetConditioningEmbedding(
                config.block_out_channels[0], config.conditioning_channels, config[_HINT_WIDTHS]
            )
        return embedding.state_dict()


class NewControlNet(DiffusersModel):
    """A ControlNet that has no files yet. Each tensor is read from the denoiser's files, or made, as it is needed."""

    def __init__(
        self, denoiser: StoredModel, model_class: Any, settings: Settings, dtype: torch.dtype, seed: int
    ) -> None:
        self._denoiser = denoiser
        self._own_settings = settings
        self._seed = seed
        super().__init__(denoiser.folder, model_class, dtype)

    def rebuilt(self) -> "NewControlNet":
        return NewControlNet(self._denoiser, self._class, self._own_settings, torch.float32, self._seed)

    def amend_settings(self, folder: Path, precision: str) -> None:
        self.module.save_config(folder)

    @property
    def files(self) -> list[Path]:
        return []

    def _settings(self) -> Settings:
        return self._own_settings

    def _open(self) -> WeightSource:
        self.quantization = None  # That is the denoiser's, whose tensors are read dequantized.
        return FirstWeights(self._denoiser, self._on_meta(), self._seed)
