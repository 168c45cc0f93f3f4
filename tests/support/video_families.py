"""Tiny pipelines of HunyuanVideo and LTX-Video, of the real classes."""

import diffusers
import torch
import transformers

from tests.support import pipelines

HUNYUAN_VAE = {"latent_channels": 4, "block_out_channels": (4, 4, 6, 6), "layers_per_block": 1, "norm_num_groups": 2}
HUNYUAN = {
    "in_channels": 4, "out_channels": 4, "num_attention_heads": 2, "attention_head_dim": 10, "num_layers": 2,
    "num_single_layers": 1, "num_refiner_layers": 1, "mlp_ratio": 1.5, "text_embed_dim": 12,
    "pooled_projection_dim": 10, "rope_axes_dim": (2, 4, 4),
}  # fmt: skip
LTX = {
    "in_channels": 4, "out_channels": 4, "num_attention_heads": 2, "attention_head_dim": 10, "cross_attention_dim": 20,
    "num_layers": 2, "caption_channels": 13,
}  # fmt: skip
LTX_VAE = {
    "latent_channels": 4, "block_out_channels": (4, 6, 8, 8), "decoder_block_out_channels": (4, 6, 8, 8),
    "layers_per_block": (1,) * 5, "decoder_layers_per_block": (1,) * 5,
}  # fmt: skip
LTX_095_VAE = {
    "down_block_types": ("LTXVideo095DownBlock3D",) * 4,
    "spatio_temporal_scaling": (True,) * 4,
    "decoder_spatio_temporal_scaling": (True,) * 3,
    "decoder_inject_noise": (False,) * 4,
    "downsample_type": ("spatial", "temporal", "spatiotemporal", "spatiotemporal"),
    "upsample_residual": (True,) * 3,
    "upsample_factor": (2,) * 3,
    "timestep_conditioning": True,
    "spatial_compression_ratio": 32,
    "temporal_compression_ratio": 8,
}
LTX_SCHEDULE = {
    "use_dynamic_shifting": True, "base_shift": 0.95, "max_shift": 2.05, "base_image_seq_len": 1024,
    "max_image_seq_len": 4096, "shift_terminal": 0.1,
}  # fmt: skip


def hunyuan_video():
    llama = transformers.LlamaConfig(**pipelines.LANGUAGE_MODEL, **pipelines.HEADS, num_hidden_layers=4)
    tokenizer = pipelines._bos_tokenizer(padding_side="right")
    # With these, the template has as many tokens as in the real tokenizer, and the pipeline crops just those.
    template = diffusers.pipelines.hunyuan_video.pipeline_hunyuan_video.DEFAULT_PROMPT_TEMPLATE["template"]
    llama.vocab_size += tokenizer.add_tokens([template.partition("{}")[0][93:], "<|eot_id|>"])
    return diffusers.HunyuanVideoPipeline(
        text_encoder=transformers.LlamaModel(llama),
        tokenizer=tokenizer,
        **pipelines._clip("_2", positions=77),
        transformer=diffusers.HunyuanVideoTransformer3DModel(**HUNYUAN),
        vae=diffusers.AutoencoderKLHunyuanVideo(**HUNYUAN_VAE),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=7.0),
    )


def _ltx_parts(schedule, **vae):
    vae = diffusers.AutoencoderKLLTXVideo(**LTX_VAE | vae)
    for name, values in pipelines.STATISTICS.items():
        getattr(vae, name).copy_(torch.tensor(values))
    return pipelines._t5("", 13) | {
        "transformer": diffusers.LTXVideoTransformer3DModel(**LTX),
        "vae": vae,
        "scheduler": diffusers.FlowMatchEulerDiscreteScheduler(**schedule),
    }


def ltx():
    return diffusers.LTXPipeline(**_ltx_parts(LTX_SCHEDULE))


def ltx_condition():
    widths = {"block_out_channels": (4, 8, 8, 8, 8), "decoder_block_out_channels": (8, 16, 32)}
    return diffusers.LTXConditionPipeline(**_ltx_parts({}, **LTX_095_VAE, **widths, decoder_layers_per_block=(1,) * 4))


KINDS = {build.__name__: build for build in (hunyuan_video, ltx, ltx_condition)}


def save(folder, kind, dtype=torch.float32):
    torch.manual_seed(1234)
    KINDS[kind]().to(dtype).save_pretrained(folder)
    return folder
