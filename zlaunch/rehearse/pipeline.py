"""Shrinks a diffusers pipeline to a miniature. A VAE keeps its scale and latent channels, and a UNet its levels."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers

from zlaunch.compat.huggingface import from_config
from zlaunch.models.pipeline import MODEL_INDEX
from zlaunch.models.side_files import copy_files
from zlaunch.rehearse.language import HEAD_WIDTH, HEADS, WIDTH, CannotShrink, Settings, narrowed, sections, shallow
from zlaunch.tasks.diffusion.families import flux2, ideogram4
from zlaunch.tasks.diffusion.family import Family

BLOCKS = 2
ENCODER_LAYERS = 3  # Most pipelines read the last but one.
T5_WIDTH = 2 * WIDTH  # SD3 pads both CLIPs' states to it.
CHANNELS = 16
GROUPS = 4
MOST_LATENTS = 32  # on a side

_DEPTHS = ("num_layers", "num_single_layers", "num_mmdit_layers", "num_single_dit_layers")
_ROPE_AXES = ("axes_dims_rope", "axes_dim_rope", "rope_axes_dim")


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
    kind = family.base.parts[name][1]
    real = vars(family.base.config(name))
    if kind not in _RULES:
        raise ValueError(f"it is a {kind}")
    return getattr(diffusers, kind).from_config(real | _RULES[kind](real, len(family.encoders)))


def _vae(real: Settings, _encoders: int) -> Settings:
    channels = [CHANNELS // 2] * len(real["block_out_channels"])
    decoder = {"decoder_block_out_channels": channels} if real.get("decoder_block_out_channels") else {}
    return {"block_out_channels": channels, "layers_per_block": 1, "norm_num_groups": GROUPS} | decoder


def _unet(real: Settings, encoders: int) -> Settings:
    small = {
        "block_out_channels": [CHANNELS * min(level + 1, 2) for level in range(len(real["block_out_channels"]))],
        "norm_num_groups": GROUPS,
        "attention_head_dim": HEADS,  # Despite its name, it counts the heads.
        "cross_attention_dim": encoders * WIDTH,
        **dict.fromkeys(["layers_per_block", "transformer_layers_per_block"], 1),
        "reverse_transformer_layers_per_block": None,
    }
    if real["addition_embed_type"] == "text_time":  # six numbers of the crop, and the pooled text
        small |= {"addition_time_embed_dim": 8, "projection_class_embeddings_input_dim": 6 * 8 + WIDTH}
    return small


def _controlnet(real: Settings, encoders: int) -> Settings:
    small = {key: value for key, value in _unet(real, encoders).items() if key in real}
    return small | {"num_attention_heads": None}


def _transformer(real: Settings, text_width: int, **more: Any) -> Settings:
    small = {"attention_head_dim": HEAD_WIDTH, "num_attention_heads": HEADS, "joint_attention_dim": text_width}
    small = {key: value for key, value in small.items() if key in real}
    small |= {key: min(real[key], BLOCKS) for key in _DEPTHS if key in real}
    return small | {key: _axes(real[key]) for key in _ROPE_AXES if key in real} | more


def _sd3(real: Settings, _encoders: int) -> Settings:
    """Keeps three kinds of blocks: SD3.5's first have dual attention, and any last one gives no text states."""
    return _transformer(
        real,
        T5_WIDTH,
        num_layers=min(real["num_layers"], BLOCKS + 1),
        dual_attention_layers=[0] if real["dual_attention_layers"] else [],
        caption_projection_dim=WIDTH,
        pooled_projection_dim=2 * WIDTH,
    )


def _z_image(real: Settings, _encoders: int) -> Settings:
    widths = {"dim": WIDTH, "cap_feat_dim": WIDTH, "n_heads": HEADS, "n_kv_heads": HEADS}
    return widths | {"n_layers": BLOCKS, "n_refiner_layers": 1, "axes_dims": _axes(real["axes_dims"])}


def _sana_vae(real: Settings, _encoders: int) -> Settings:
    small: Settings = {"attention_head_dim": GROUPS}
    for half in ("encoder", "decoder"):
        small[f"{half}_block_out_channels"] = [real["latent_channels"]] * len(real[f"{half}_block_out_channels"])
        small[f"{half}_layers_per_block"] = [min(count, 1) for count in real[f"{half}_layers_per_block"]]
    return small


def _sana(real: Settings, _encoders: int) -> Settings:
    cross = {"num_cross_attention_heads": HEADS, "cross_attention_head_dim": HEAD_WIDTH, "cross_attention_dim": WIDTH}
    return _transformer(real, WIDTH, caption_channels=WIDTH, **cross)


def _lumina2(real: Settings, _encoders: int) -> Settings:
    widths = {"hidden_size": WIDTH, "cap_feat_dim": WIDTH, "num_kv_heads": 1, "multiple_of": WIDTH}
    return _transformer(real, WIDTH, num_refiner_layers=1, **widths)


def _hidream(real: Settings, _encoders: int) -> Settings:
    """An image that is not square is padded to `max_resolution`, so that shrinks too."""
    small = _transformer(real, WIDTH, caption_channels=[T5_WIDTH, WIDTH], text_emb_dim=2 * WIDTH)
    small["max_resolution"] = [min(side, MOST_LATENTS) for side in real["max_resolution"]]
    return small | {"llama_layers": real["llama_layers"][: small["num_layers"] + small["num_single_layers"]]}


def _krea2(real: Settings, _encoders: int) -> Settings:
    text = {"text_hidden_dim": WIDTH, "text_num_attention_heads": HEADS, "text_num_key_value_heads": HEADS}
    inner = dict.fromkeys(["intermediate_size", "text_intermediate_size"], 2 * WIDTH)
    return _transformer(real, WIDTH, num_key_value_heads=1, **text, **inner)


def _aura_flow(real: Settings, _encoders: int) -> Settings:
    return _transformer(real, T5_WIDTH, caption_projection_dim=WIDTH)


def _ideogram4(real: Settings, _encoders: int) -> Settings:
    widths = {
        "intermediate_size": 2 * WIDTH,
        "adaln_dim": WIDTH,
        "llm_features_dim": len(ideogram4.TEXT_LAYERS) * WIDTH,
    }
    return _transformer(real, WIDTH, mrope_section=sections(HEAD_WIDTH // 2, real["mrope_section"]), **widths)


def _cogview4(real: Settings, _encoders: int) -> Settings:
    """Its `rope_axes_dim` counts positions, not features."""
    widths = {"text_embed_dim": WIDTH, "time_embed_dim": WIDTH, "condition_dim": 8}
    return _transformer(real, WIDTH, rope_axes_dim=real["rope_axes_dim"], **widths)


def _pixart(real: Settings, _encoders: int) -> Settings:
    return _transformer(real, WIDTH, cross_attention_dim=WIDTH, caption_channels=T5_WIDTH)


def _hunyuan_video(real: Settings, _encoders: int) -> Settings:
    return _transformer(real, WIDTH, text_embed_dim=WIDTH, pooled_projection_dim=WIDTH, num_refiner_layers=1)


def _ltx_vae(real: Settings, _encoders: int) -> Settings:
    """Its resamplers fold pixels into channels, so the widths keep their ratios."""
    small: Settings = {}
    for half in ("", "decoder_"):
        widths = real[f"{half}block_out_channels"]
        small[f"{half}block_out_channels"] = [width * CHANNELS // 2 // min(widths) for width in widths]
        small[f"{half}layers_per_block"] = [1] * len(real[f"{half}layers_per_block"])
    return small


def _wan(real: Settings, _encoders: int) -> Settings:
    of_clip = {key: WIDTH for key in ("image_dim", "added_kv_proj_dim") if real[key]}
    return _transformer(real, T5_WIDTH, text_dim=T5_WIDTH, ffn_dim=2 * WIDTH, **of_clip)


def _axes(real: list[int]) -> list[int]:
    """Shares a head's features out in pairs among RoPE's axes."""
    return [2 * pairs for pairs in sections(HEAD_WIDTH // 2, real)]


# By class: the values to change, given the real ones and the number of text encoders.
_RULES: dict[str, Callable[[Settings, int], Settings]] = {
    "AutoencoderKL": _vae,
    "AutoencoderKLFlux2": _vae,
    "AutoencoderKLQwenImage": lambda _real, _: {"base_dim": 4, "num_res_blocks": 1},
    "AutoencoderKLQwenImage21": lambda _real, _: {"base_dim": 4, "decoder_base_dim": 4, "num_res_blocks": 1},
    "AutoencoderKLWan": lambda _real, _: {"base_dim": 4, "decoder_base_dim": 4, "num_res_blocks": 1},
    "AutoencoderDC": _sana_vae,
    "AutoencoderKLHunyuanVideo": _vae,
    "AutoencoderKLLTXVideo": _ltx_vae,
    "UNet2DConditionModel": _unet,
    "ControlNetModel": _controlnet,
    "FluxControlNetModel": lambda real, _: _transformer(real, T5_WIDTH, pooled_projection_dim=WIDTH),
    "SD3Transformer2DModel": _sd3,
    "FluxTransformer2DModel": lambda real, _: _transformer(real, T5_WIDTH, pooled_projection_dim=WIDTH),
    "Flux2Transformer2DModel": lambda real, _: _transformer(real, len(flux2.TEXT_LAYERS) * WIDTH),
    "QwenImageTransformer2DModel": lambda real, _: _transformer(real, WIDTH),
    "ZImageTransformer2DModel": _z_image,
    "ChromaTransformer2DModel": lambda real, _: _transformer(real, T5_WIDTH, approximator_hidden_dim=WIDTH),
    "SanaTransformer2DModel": _sana,
    "Lumina2Transformer2DModel": _lumina2,
    "HiDreamImageTransformer2DModel": _hidream,
    "QwenImage21Transformer2DModel": lambda real, _: _transformer(real, WIDTH, context_in_dim=WIDTH),
    "Krea2Transformer2DModel": _krea2,
    "ErnieImageTransformer2DModel": lambda real, _: _transformer(
        real, WIDTH, hidden_size=WIDTH, ffn_hidden_size=2 * WIDTH, text_in_dim=WIDTH
    ),
    "AuraFlowTransformer2DModel": _aura_flow,
    "Ideogram4Transformer2DModel": _ideogram4,
    "CogView4Transformer2DModel": _cogview4,
    "OvisImageTransformer2DModel": lambda real, _: _transformer(real, WIDTH),
    "LongCatImageTransformer2DModel": lambda real, _: _transformer(real, WIDTH),
    "BriaTransformer2DModel": lambda real, _: _transformer(real, T5_WIDTH),
    "HunyuanVideoTransformer3DModel": _hunyuan_video,
    "LTXVideoTransformer3DModel": _pixart,
    "WanTransformer3DModel": _wan,
    "PixArtTransformer2DModel": _pixart,
    "Transformer2DModel": _pixart,  # the name under which it was published
}
