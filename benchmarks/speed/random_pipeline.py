"""Writes Stable Diffusion 1.5 at about 0.4 of its widths, with random weights, and images to train it on."""

import sys
from pathlib import Path

import diffusers
import torch
import transformers

from tests.support import pipelines

folder = Path(sys.argv[1])
count = int(sys.argv[2])
side = int(sys.argv[3])
torch.manual_seed(0)
tokenizer = pipelines.sd().tokenizer
tokenizer.model_max_length = 77
text = transformers.CLIPTextConfig(
    vocab_size=len(tokenizer), hidden_size=320, intermediate_size=1280, num_attention_heads=5,
    bos_token_id=tokenizer.bos_token_id, eos_token_id=tokenizer.eos_token_id, pad_token_id=tokenizer.eos_token_id,
)  # fmt: skip
vae = diffusers.AutoencoderKL(
    block_out_channels=(48, 96, 192, 192), layers_per_block=2, norm_num_groups=16,
    down_block_types=["DownEncoderBlock2D"] * 4, up_block_types=["UpDecoderBlock2D"] * 4,
)  # fmt: skip
unet = diffusers.UNet2DConditionModel(side // 8, block_out_channels=(128, 256, 512, 512), cross_attention_dim=320)
diffusers.StableDiffusionPipeline(
    vae, transformers.CLIPTextModel(text), tokenizer, unet, diffusers.DDIMScheduler(**pipelines.BETAS, steps_offset=1),
    safety_checker=None, feature_extractor=None, requires_safety_checker=False,
).save_pretrained(folder / "pipeline")  # fmt: skip
pipelines.save_images(folder / "images", [(side, side)] * count)
print(f"The UNet has {unet.num_parameters() / 1e6:.0f}M parameters.")
