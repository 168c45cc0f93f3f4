"""Tiny Wan pipelines of the real classes, one for each kind that is published."""

import diffusers
import torch
import transformers

from tests.support import pipelines

SIDE = 32  # Wan's pipelines take multiples of 16.
VAE = {"base_dim": 4, "z_dim": 4, "dim_mult": [1, 1, 1], "num_res_blocks": 1, "temperal_downsample": [True, True]}
TRANSFORMER = {"num_attention_heads": 2, "attention_head_dim": 12, "text_dim": 13, "freq_dim": 8, "ffn_dim": 17}


def _transformer(in_channels=4, **settings):
    return diffusers.WanTransformer3DModel(
        **TRANSFORMER, in_channels=in_channels, out_channels=4, num_layers=2, rope_max_seq_len=32, **settings
    )


def _parts(flow_shift=3.0, **vae):
    return pipelines._t5("", 13, transformers.UMT5EncoderModel) | {
        "vae": diffusers.AutoencoderKLWan(**VAE | pipelines.STATISTICS | {"scale_factor_spatial": 4} | vae),
        "scheduler": diffusers.UniPCMultistepScheduler(**pipelines.FLOW_SOLVER | {"flow_shift": flow_shift}),
    }


def wan21():
    return diffusers.WanPipeline(**_parts(), transformer=_transformer())


def wan22():
    return diffusers.WanPipeline(
        **_parts(), transformer=_transformer(), transformer_2=_transformer(), boundary_ratio=0.875
    )


def wan22_5b():
    vae = {"is_residual": True, "patch_size": 2, "in_channels": 12, "out_channels": 12, "scale_factor_spatial": 8}
    return diffusers.WanPipeline(**_parts(5.0, **vae), transformer=_transformer(), expand_timesteps=True)


def wan21_i2v():
    config = transformers.CLIPVisionConfig(
        hidden_size=10, intermediate_size=13, projection_dim=7, num_hidden_layers=3, num_attention_heads=2,
        image_size=12, patch_size=4,
    )  # fmt: skip
    return diffusers.WanImageToVideoPipeline(
        **_parts(),
        image_processor=transformers.CLIPImageProcessorPil(size={"height": 12, "width": 12}, do_center_crop=False),
        image_encoder=transformers.CLIPVisionModelWithProjection(config),
        transformer=_transformer(12, image_dim=10, added_kv_proj_dim=24),
    )


def wan22_i2v():
    return diffusers.WanImageToVideoPipeline(
        **_parts(), transformer=_transformer(12), transformer_2=_transformer(12), boundary_ratio=0.9
    )


KINDS = {build.__name__: build for build in (wan21, wan22, wan22_5b, wan21_i2v, wan22_i2v)}


def save(folder, kind, dtype=torch.float32):
    torch.manual_seed(1234)
    KINDS[kind]().to(dtype).save_pretrained(folder)
    return folder
