"""A loop in the manner of the diffusers examples: only the UNet is sharded, and the encoders run at every step."""

import os
import sys
from pathlib import Path

import numpy as np
import torch
import yaml
from accelerate import Accelerator, DeepSpeedPlugin
from diffusers import DDPMScheduler, StableDiffusionPipeline
from peft import LoraConfig, get_peft_model_state_dict
from PIL import Image

from zlaunch.doctor.peers import DEEPSPEED, DTYPES, StepLog, use_deepspeed

spec = yaml.safe_load(Path(sys.argv[1]).read_text())
use_deepspeed(spec["launch"]["device"])
train = spec["train"]
dtype = DTYPES[train["precision"]]
rank = spec["lora"]["rank"]
pipeline = StableDiffusionPipeline.from_pretrained(spec["model"], dtype=dtype)
unet = pipeline.unet
vae = pipeline.vae
text_encoder = pipeline.text_encoder
tokenizer = pipeline.tokenizer
scheduler = DDPMScheduler.from_config(pipeline.scheduler.config)

# A UNet has no hidden_size for accelerate to size the buckets by, so they keep DeepSpeed's defaults.
zero = {key: value for key, value in DEEPSPEED["zero_optimization"].items() if value != "auto"}
plugin = DeepSpeedPlugin(DEEPSPEED | {"zero_optimization": zero}, gradient_clipping=1.0, zero3_init_flag=False)
accelerator = Accelerator(
    mixed_precision="no" if dtype == torch.float32 else train["precision"], deepspeed_plugin=plugin
)
for model in (unet, vae, text_encoder):
    model.requires_grad_(False).to(accelerator.device)
unet.add_adapter(LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=["to_q", "to_k", "to_v", "to_out.0"]))
if train["gradient_checkpointing"]:
    unet.enable_gradient_checkpointing()


def load(files: list[Path]) -> tuple[torch.Tensor, torch.Tensor]:
    pixels = torch.from_numpy(np.stack([Image.open(file) for file in files])).permute(0, 3, 1, 2) / 127.5 - 1
    captions = [file.with_suffix(".txt").read_text() for file in files]
    return pixels.contiguous(), tokenizer(captions, padding="max_length", return_tensors="pt").input_ids


files = sorted(Path(spec["data"]["path"]).glob("*.png"))
rows = train["batch_size"] // int(os.environ["WORLD_SIZE"])
loader = torch.utils.data.DataLoader(files, rows, collate_fn=load)
optimizer = torch.optim.AdamW([p for p in unet.parameters() if p.requires_grad], train["learning_rate"])
engine, optimizer, loader = accelerator.prepare(unet.train(), optimizer, loader)

log = StepLog(spec["output"])
for pixels, tokens in loader:
    latents = vae.encode(pixels.to(dtype)).latent_dist.sample() * vae.config.scaling_factor
    noise = torch.randn_like(latents)
    times = torch.randint(scheduler.config.num_train_timesteps, (len(latents),), device=latents.device)
    answer = engine(scheduler.add_noise(latents, noise, times), times, text_encoder(tokens)[0], return_dict=False)[0]
    loss = torch.nn.functional.mse_loss(answer.float(), noise.float())
    accelerator.backward(loss)
    optimizer.step()
    optimizer.zero_grad()
    log.write(loss=accelerator.gather(loss.detach()[None]).mean().item())

gathered = accelerator.get_state_dict(engine)
if accelerator.is_main_process:
    StableDiffusionPipeline.save_lora_weights(spec["output"], get_peft_model_state_dict(unet, gathered))
