"""A tiny SD or SDXL pipeline under the original key names, as single-file checkpoints have them."""

import re

import torch

RESNET = {
    "norm1": "in_layers.0", "conv1": "in_layers.2", "norm2": "out_layers.0", "conv2": "out_layers.3",
    "time_emb_proj": "emb_layers.1", "conv_shortcut": "skip_connection",
}  # fmt: skip
UNET = [
    (r"time_embedding.linear_(\d)", lambda m: f"time_embed.{2 * int(m[1]) - 2}"),
    (r"add_embedding.linear_(\d)", lambda m: f"label_emb.0.{2 * int(m[1]) - 2}"),
    (r"(resnets.\d).(\w+)", lambda m: f"{m[1]}.{RESNET[m[2]]}"),
    (r"down_blocks.(\d).(resnets|attentions).0", lambda m: f"input_blocks.{2 * int(m[1]) + 1}.{int(m[2][0] == 'a')}"),
    (r"up_blocks.(\d).(resnets|attentions).(\d)",
     lambda m: f"output_blocks.{2 * int(m[1]) + int(m[3])}.{int(m[2][0] == 'a')}"),
    (r"mid_block.resnets.(\d)", lambda m: f"middle_block.{2 * int(m[1])}"),
    ("mid_block.attentions.0", "middle_block.1"),
    ("down_blocks.0.downsamplers.0.conv", "input_blocks.2.0.op"),
    ("up_blocks.0.upsamplers.0", "output_blocks.1.2"),
    ("^conv_in", "input_blocks.0.0"), ("^conv_norm_out", "out.0"), ("^conv_out", "out.2"),
]  # fmt: skip
VAE = [
    (r"up_blocks.(\d)", lambda m: f"up.{1 - int(m[1])}"),
    (r"mid_block.resnets.(\d)", lambda m: f"mid.block_{int(m[1]) + 1}"),
    ("down_blocks", "down"), ("resnets", "block"), (r"samplers\.0", "sample"), ("conv_shortcut", "nin_shortcut"),
    ("mid_block.attentions.0", "mid.attn_1"), ("group_norm", "norm"), (r"to_out\.0", "proj_out"), ("to_", ""),
    ("conv_norm_out", "norm_out"),
]  # fmt: skip
OPEN_CLIP = [
    ("text_model.encoder.layers", "transformer.resblocks"), ("layer_norm(?=[12])", "ln_"), ("self_attn", "attn"),
    ("fc1", "c_fc"), ("fc2", "c_proj"), ("text_model.final_layer_norm", "ln_final"),
    ("text_model.embeddings.position_embedding.weight", "positional_embedding"), ("text_model.embeddings.", ""),
]  # fmt: skip


def _renamed(model, prefix, rules=()):
    def key(name):
        for pattern, replacement in rules:
            name = re.sub(pattern, replacement, name)
        return prefix + name

    return {key(name): value for name, value in model.state_dict().items()}


def checkpoint(pipeline):
    tensors = _renamed(pipeline.unet, "model.diffusion_model.", UNET) | _renamed(
        pipeline.vae, "first_stage_model.", VAE
    )
    if not hasattr(pipeline, "text_encoder_2"):
        return tensors | _renamed(pipeline.text_encoder, "cond_stage_model.transformer.text_model.")
    tensors |= _renamed(pipeline.text_encoder, "conditioner.embedders.0.transformer.text_model.")
    prefix = "conditioner.embedders.1.model."
    tensors |= _renamed(pipeline.text_encoder_2, prefix, OPEN_CLIP)
    tensors[f"{prefix}text_projection"] = tensors.pop(f"{prefix}text_projection.weight").T.contiguous()
    for key in [key for key in tensors if key.startswith(prefix) and ".q_proj." in key]:
        fused = torch.cat([tensors.pop(key.replace("q_proj", f"{letter}_proj")) for letter in "qkv"])
        tensors[key.replace("q_proj.", "in_proj_")] = fused
    return tensors
