"""Folders with the configs of published models, as a model recalled them, tiny tokenizers, and no weights."""

import json
import shutil

import transformers

from tests.support import editing, inpainting, pipelines, tiny, video_families, wan

BASES = {
    "kontext": "flux", "qwen_edit": "qwen_image", "qwen_2511": "qwen_image",
    "sd_inpaint": "sd", "sd2_inpaint": "sd2", "sdxl_inpaint": "sdxl",
}  # fmt: skip
CLIP_L = {"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12, "num_hidden_layers": 12}
CLIP_H = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16, "num_hidden_layers": 23}
CLIP_G = {"hidden_size": 1280, "intermediate_size": 5120, "num_attention_heads": 20, "num_hidden_layers": 32}
T5_XXL = {"d_model": 4096, "d_kv": 64, "d_ff": 10240, "num_heads": 64, "num_layers": 24, "vocab_size": 32128}
QWEN3_4B = {
    "hidden_size": 2560, "intermediate_size": 9728, "num_attention_heads": 32, "num_key_value_heads": 8,
    "head_dim": 128, "num_hidden_layers": 36, "vocab_size": 151936, "tie_word_embeddings": True,
}  # fmt: skip
QWEN25_VL_7B = {
    "text_config": {
        "hidden_size": 3584, "intermediate_size": 18944, "num_attention_heads": 28, "num_key_value_heads": 4,
        "num_hidden_layers": 28, "vocab_size": 152064,
        "rope_parameters": {"rope_type": "default", "mrope_section": [16, 24, 24], "rope_theta": 1e6},
    },
    "vision_config": {"depth": 32, "hidden_size": 1280, "num_heads": 16, "out_hidden_size": 3584},
}  # fmt: skip
MISTRAL_SMALL = {
    "model_type": "mistral", "hidden_size": 5120, "intermediate_size": 32768, "num_attention_heads": 32,
    "num_key_value_heads": 8, "head_dim": 128, "num_hidden_layers": 40, "vocab_size": 131072, "sliding_window": None,
}  # fmt: skip
GEMMA2_2B = {"hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26, "vocab_size": 256000}
LLAMA_8B = {"intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}
LLAMA_31_8B = LLAMA_8B | {
    "max_position_embeddings": 131072,
    "rope_parameters": {
        "rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
    "dtype": "bfloat16",
}  # fmt: skip
QWEN3_VL_ROPE = {"rope_type": "default", "mrope_section": [24, 20, 20], "mrope_interleaved": True, "rope_theta": 5e6}
QWEN3_8B = QWEN3_4B | {"hidden_size": 4096, "intermediate_size": 12288, "tie_word_embeddings": False}
QWEN3_2B = QWEN3_4B | {
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_attention_heads": 16,
    "num_hidden_layers": 28,
}
YARN = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 16384, "llama_4_scaling_beta": 0.1}
MINISTRAL_3B = MISTRAL_SMALL | {
    "model_type": "ministral3", "hidden_size": 3072, "intermediate_size": 9216, "num_hidden_layers": 26,
    "rope_parameters": YARN | {"rope_theta": 1e6},
}  # fmt: skip
PILE_T5_XL = {"d_model": 2048, "d_kv": 64, "d_ff": 5120, "num_heads": 32, "num_layers": 24, "vocab_size": 32128}
VIT_H = CLIP_H | {"hidden_size": 1280, "intermediate_size": 5120, "num_hidden_layers": 32, "patch_size": 14}
UMT5_XXL = T5_XXL | {"vocab_size": 256384}  # Wan's sizes are those in its makers' repository, not recalled.
WAN_5B = {"in_channels": 48, "out_channels": 48, "num_attention_heads": 24, "ffn_dim": 14336, "num_layers": 30}
WAN_5B_VAE = {
    "base_dim": 160, "decoder_base_dim": 256, "z_dim": 48, "in_channels": 12, "out_channels": 12, "is_residual": True,
    "patch_size": 2, "scale_factor_spatial": 16, "latents_mean": [0.0] * 48, "latents_std": [1.0] * 48,
}  # fmt: skip
LTX_13B = {"attention_head_dim": 128, "cross_attention_dim": 4096, "num_layers": 48}
LTX_095_VAE = {
    "block_out_channels": [128, 256, 512, 1024, 2048], "decoder_block_out_channels": [256, 512, 1024],
    "layers_per_block": [4, 6, 6, 2, 2], "decoder_layers_per_block": [5, 5, 5, 5],
}  # fmt: skip
VAE = {
    "block_out_channels": [128, 256, 512, 512], "layers_per_block": 2,
    "down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4,
}  # fmt: skip
WIDE_VAE = VAE | {"latent_channels": 16, "shift_factor": 0.1159, "use_quant_conv": False, "use_post_quant_conv": False}
SDXL_UNET = {
    "block_out_channels": [320, 640, 1280], "attention_head_dim": [5, 10, 20], "cross_attention_dim": 2048,
    "down_block_types": ["DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"],
    "up_block_types": ["CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"], "sample_size": 128,
    "transformer_layers_per_block": [1, 2, 10], "use_linear_projection": True, "addition_embed_type": "text_time",
    "addition_time_embed_dim": 256, "projection_class_embeddings_input_dim": 2816,
}  # fmt: skip
SD2_UNET = {"attention_head_dim": [5, 10, 20, 20], "cross_attention_dim": 1024, "use_linear_projection": True}
SD35_MEDIUM = {
    "num_layers": 24, "num_attention_heads": 24, "caption_projection_dim": 1536, "pos_embed_max_size": 384,
    "dual_attention_layers": list(range(13)), "qk_norm": "rms_norm",
}  # fmt: skip
DC_AE = dict.fromkeys(["encoder_block_types", "decoder_block_types"], ["ResBlock"] * 3 + ["EfficientViTBlock"] * 3)
DC_AE |= {"downsample_block_type": "Conv", "upsample_block_type": "interpolate", "scaling_factor": 0.41407}
HIDREAM = {
    "patch_size": 2, "in_channels": 16, "out_channels": 16, "caption_channels": [4096, 4096],
    "axes_dims_rope": [64, 32, 32], "llama_layers": [*range(32), *[31] * 16],
}  # fmt: skip
ERNIE = {
    "hidden_size": 4096,
    "num_attention_heads": 32,
    "num_layers": 36,
    "ffn_hidden_size": 12288,
    "text_in_dim": 3072,
}
PIXART = {
    "num_layers": 28, "attention_head_dim": 72, "cross_attention_dim": 1152, "caption_channels": 4096, "in_channels": 4,
    "out_channels": 8, "patch_size": 2, "sample_size": 128, "norm_type": "ada_norm_single", "num_embeds_ada_norm": 1000,
    "use_additional_conditions": False,
}  # fmt: skip
KLEIN_4B = {"num_layers": 5, "num_single_layers": 20, "num_attention_heads": 24, "joint_attention_dim": 7680}


def _clip(sizes, positions=77):
    width = sizes["hidden_size"]
    return transformers.CLIPTextConfig(**sizes, projection_dim=width, eos_token_id=2, max_position_embeddings=positions)


def _qwen3_vl(sizes):
    text = sizes | {"rope_parameters": dict(QWEN3_VL_ROPE)}
    return transformers.Qwen3VLConfig(text_config=text, vision_config={"out_hidden_size": sizes["hidden_size"]})


def _mistral3(sizes):
    return transformers.Mistral3Config(text_config=dict(sizes), tie_word_embeddings=False)


def _parts(family):
    """What a diffusers config leaves out has its class's default, which is a published model's value."""
    clip, t5 = _clip(CLIP_L), transformers.T5Config(**T5_XXL, feed_forward_proj="gated-gelu")
    two_clips, qwen3 = {"text_encoder": clip, "text_encoder_2": _clip(CLIP_G)}, transformers.Qwen3Config(**QWEN3_4B)
    gemma = transformers.Gemma2Config(**GEMMA2_2B)
    four_encoders = {"text_encoder": _clip(CLIP_L, 248), "text_encoder_2": _clip(CLIP_G, 218), "text_encoder_3": t5}
    four_encoders["text_encoder_4"] = transformers.LlamaConfig(**LLAMA_8B)
    seen = {"image_encoder": transformers.CLIPVisionConfig(**VIT_H)}
    wan21 = {"transformer": {}, "vae": {}, "text_encoder": transformers.UMT5Config(**UMT5_XXL)}
    return {
        "wan21": wan21,
        "wan21_i2v": wan21 | {"transformer": {"in_channels": 36, "image_dim": 1280, "added_kv_proj_dim": 5120}} | seen,
        "wan22_5b": wan21 | {"transformer": WAN_5B, "vae": WAN_5B_VAE},
        "hunyuan_video": {
            "transformer": {},
            "vae": {},
            "text_encoder": transformers.LlamaConfig(**LLAMA_8B | {"vocab_size": 128320}),
            "text_encoder_2": clip,
        },
        "ltx": {"transformer": {}, "vae": {}, "text_encoder": t5},
        "ltx_condition": {"transformer": LTX_13B, "vae": video_families.LTX_095_VAE | LTX_095_VAE, "text_encoder": t5},
        "wan22": wan21 | {"transformer_2": {}},
        "wan22_i2v": wan21 | {name: {"in_channels": 36} for name in ("transformer", "transformer_2")},
        "sd": {"unet": {"cross_attention_dim": 768, "sample_size": 64}, "vae": VAE, "text_encoder": clip},
        "sd2": {"unet": SD2_UNET | {"sample_size": 96}, "vae": VAE, "text_encoder": _clip(CLIP_H)},
        "sdxl": {"unet": SDXL_UNET, "vae": VAE, **two_clips},
        "sd3": {"transformer": SD35_MEDIUM, "vae": WIDE_VAE, **two_clips, "text_encoder_3": t5},
        "flux": {"transformer": {"guidance_embeds": True}, "vae": WIDE_VAE, "text_encoder": clip, "text_encoder_2": t5},
        "flux2": {"transformer": KLEIN_4B | {"guidance_embeds": False}, "vae": {}, "text_encoder": qwen3},
        "qwen_image": {"transformer": {}, "vae": {}, "text_encoder": transformers.Qwen2_5_VLConfig(**QWEN25_VL_7B)},
        "z_image": {"transformer": {}, "vae": WIDE_VAE, "text_encoder": qwen3},
        "flux2_dev": {"transformer": {}, "vae": {}, "text_encoder": _mistral3(MISTRAL_SMALL)},
        "chroma": {"transformer": {}, "vae": WIDE_VAE, "text_encoder": t5},
        "sana": {"transformer": {}, "vae": DC_AE, "text_encoder": gemma},
        "lumina2": {"transformer": {"cap_feat_dim": 2304}, "vae": WIDE_VAE, "text_encoder": gemma},
        "hidream": {"transformer": HIDREAM, "vae": WIDE_VAE, **four_encoders},
        "qwen_image21": {"transformer": {}, "vae": {}, "text_encoder": _qwen3_vl(QWEN3_8B)},
        "ideogram4": {
            "transformer": {},
            "unconditional_transformer": {},
            "vae": {},
            "text_encoder": _qwen3_vl(QWEN3_8B),
        },
        "cogview4": {"transformer": {}, "vae": WIDE_VAE, "text_encoder": transformers.GlmConfig()},
        "ovis": {"transformer": {}, "vae": WIDE_VAE, "text_encoder": transformers.Qwen3Config(**QWEN3_2B)},
        "pixart": {"transformer": PIXART, "vae": VAE, "text_encoder": t5},
        "longcat": {
            "transformer": {"num_layers": 10, "num_single_layers": 20},
            "vae": WIDE_VAE,
            "text_encoder": transformers.Qwen2_5_VLConfig(**QWEN25_VL_7B),
        },
        "bria": {"transformer": {"in_channels": 16, "num_layers": 8}, "vae": VAE, "text_encoder": t5},
        "krea2": {"transformer": {}, "vae": {}, "text_encoder": _qwen3_vl(QWEN3_4B)},
        "ernie": {"transformer": ERNIE, "vae": {}, "text_encoder": _mistral3(MINISTRAL_3B)},
        "aura_flow": {
            "transformer": {"pos_embed_max_size": 9216},
            "vae": VAE,
            "text_encoder": transformers.UMT5Config(**PILE_T5_XL),
        },
    }[family]


def _parts_with_inputs(family):
    """Those of an editing or inpainting model are its base's, but for a setting."""
    parts = _parts(BASES.get(family, family))
    if family.endswith("_inpaint"):
        parts["unet"] = parts["unet"] | {"in_channels": 9}
    if family in editing.EDITING and family.startswith("qwen"):
        parts["text_encoder"].update(editing.MARK_IDS)  # as the tiny tokenizer has them
    return parts | ({"transformer": {"zero_cond_t": True}} if family == "qwen_2511" else {})


def save_tiny(folder, family):
    if family.endswith("_inpaint"):
        return inpainting.save(folder, BASES[family])
    if family in editing.EDITING:
        return editing.save(folder, family)
    return next((one for one in (wan, video_families) if family in one.KINDS), pipelines).save(folder, family)


def save_pipeline(folder, family):
    save_tiny(folder, family)
    index = json.loads((folder / "model_index.json").read_text())
    if family == "pixart":
        index["transformer"][1] = "Transformer2DModel"  # the older name, under which it was published
    _save_configs(folder, _parts_with_inputs(family), index)
    if family == "wan21_i2v":
        transformers.CLIPImageProcessorPil().save_pretrained(folder / "image_processor")
    if family == "sd":
        index["safety_checker"] = ["stable_diffusion", "StableDiffusionSafetyChecker"]
        transformers.CLIPConfig().save_pretrained(folder / "safety_checker")
    index.pop("text_encoder_select_layers", None)  # Krea 2's default is the published one.
    (folder / "model_index.json").write_text(json.dumps(index))
    return folder


def _save_configs(folder, parts, index):
    for name, config in parts.items():
        shutil.rmtree(folder / name)
        (folder / name).mkdir()
        if isinstance(config, dict):
            (folder / name / "config.json").write_text(json.dumps(config | {"_class_name": index[name][1]}))
        else:
            config.save_pretrained(folder / name)


def save_model(folder, architecture, **settings):
    """The class's defaults, which are those of a model of several billion parameters."""
    ids = {"bos_token_id": tiny.BOS, "eos_token_id": tiny.EOS}
    transformers.CONFIG_MAPPING[architecture](**ids | settings).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder
