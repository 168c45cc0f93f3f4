"""Shrinks a diffusers pipeline to a miniature. Its family says how, but for the text encoders."""

import json
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers

from zlaunch.compat.huggingface import from_config
from zlaunch.models.miniature import T5_WIDTH
from zlaunch.models.pipeline import MODEL_INDEX
from zlaunch.models.side_files import copy_files
from zlaunch.rehearse.language import CannotShrink, narrowed, shallow
from zlaunch.tasks.diffusion.family import VAE, Family

ENCODER_LAYERS = 3  # Most pipelines read the last but one.


def save_pipeline(family: Family, folder: Path) -> dict[str, Any]:
    """Saves a miniature, and returns its models by name. Those that training never runs are left out."""
    base = family.base
    left_out = base.weight_names().keys() - family.parts
    folder.mkdir()
    copy_files(base.folder, folder, base.side_files_of(base.parts.keys() - base.weight_names().keys()))
    index = json.loads((base.folder / MODEL_INDEX).read_bytes())
    (folder / MODEL_INDEX).write_text(json.dumps(index | {name: [None, None] for name in left_out}, indent=2))

    torch.manual_seed(0)
    models = {}
    for name in family.parts:
        try:
            models[name] = _text_encoder(family, name) if name in family.encoders else _diffusers_model(family, name)
        except Exception as error:  # A config's validation and a constructor can raise anything.
            raise CannotShrink(name, error) from error
        models[name].save_pretrained(folder / name)
    return models


def _text_encoder(family: Family, name: str) -> Any:
    config = family.base.config(name)
    depth = max(family.encoders[name].least_depth, ENCODER_LAYERS)
    settings = shallow(narrowed(json.loads(config.to_json_string(use_diff=False))), depth)
    if "d_model" in settings:
        settings["d_model"] = T5_WIDTH
    model_class = getattr(transformers, family.base.parts[name][1])
    return from_config(model_class, type(config).from_dict(settings), dtype=torch.float32)


def _diffusers_model(family: Family, name: str) -> Any:
    """A part beside the denoiser, such as a ControlNet, has its widths."""
    real = vars(family.base.config(name))
    small = family.small_vae(real) if name == VAE else family.small_denoiser(real)
    return getattr(diffusers, family.base.parts[name][1]).from_config(real | small)
