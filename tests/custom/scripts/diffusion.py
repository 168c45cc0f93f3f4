"""An accelerate script in the manner of diffusers' examples, which save and sample on the main rank alone.

Its batch is 6 on any number of ranks, and its noise is part of the data, so that plain Python gives the same result.
"""

import argparse
from pathlib import Path

import torch
from accelerate import Accelerator
from diffusers import AutoencoderKL, StableDiffusionPipeline, UNet2DConditionModel
from diffusers.training_utils import EMAModel
from peft import LoraConfig, get_peft_model_state_dict, set_peft_model_state_dict
from transformers import CLIPTextModel, CLIPTokenizer

parser = argparse.ArgumentParser()
parser.add_argument("base")
parser.add_argument("output", type=Path)
parser.add_argument("--trains", choices=["unet", "lora", "both"])
parser.add_argument("--clip", type=float)
parser.add_argument("--steps", type=int, default=3)
given = parser.parse_args()
state = given.output / "state"

accelerator = Accelerator()
torch.manual_seed(0)
words = CLIPTokenizer.from_pretrained(given.base, subfolder="tokenizer")
text_encoder = CLIPTextModel.from_pretrained(given.base, subfolder="text_encoder").requires_grad_(
    given.trains == "both"
)
vae = AutoencoderKL.from_pretrained(given.base, subfolder="vae").requires_grad_(False).to(accelerator.device)
unet = UNet2DConditionModel.from_pretrained(given.base, subfolder="unet")
if given.trains == "lora":
    unet.requires_grad_(False).add_adapter(LoraConfig(r=3, target_modules=["to_q", "to_v"]))
average = EMAModel(unet.parameters(), decay=0.5, min_decay=0.5) if given.trains == "unet" else None
models = [unet, text_encoder] if given.trains == "both" else [unet]
trained = [parameter for model in models for parameter in model.parameters() if parameter.requires_grad]

draws = torch.Generator().manual_seed(1)
tokens = words(["a fox", "a dog", "snow"] * 6, padding="max_length", return_tensors="pt").input_ids
rows = torch.utils.data.TensorDataset(torch.rand(18, 3, 16, 16, generator=draws), tokens)
loader = torch.utils.data.DataLoader(rows, batch_size=6 // accelerator.num_processes)
optimizer = torch.optim.SGD(trained, lr=1 if given.clip else 0.05, momentum=0.9)
*models, optimizer, loader = accelerator.prepare(*models, optimizer, loader)
unet = models[0]
text_encoder.to(accelerator.device)
if average:
    average.to(accelerator.device)


def save_hook(models, weights, folder):
    if accelerator.is_main_process:
        assert isinstance(models[0], UNet2DConditionModel)
        if given.trains == "lora":
            torch.save(get_peft_model_state_dict(models[0]), Path(folder, "lora"))
            weights.pop()


def load_hook(models, folder):
    if given.trains == "lora":
        set_peft_model_state_dict(models.pop(), torch.load(Path(folder, "lora")))


def pipeline():
    parts = {"unet": accelerator.unwrap_model(unet), "vae": vae, "text_encoder": text_encoder}
    return StableDiffusionPipeline.from_pretrained(given.base, **parts)


accelerator.register_save_state_pre_hook(save_hook)
accelerator.register_load_state_pre_hook(load_hook)
done = 0
if state.exists():
    accelerator.load_state(state)
    done = 2

for step, (pixels, tokens) in enumerate(loader, 1):
    if not done < step <= given.steps:
        continue
    latents = vae.encode(pixels).latent_dist.mode()
    loss = (unet(latents, 500, text_encoder(tokens)[0]).sample - latents.flip(-1)).square().mean()
    accelerator.backward(loss)
    accelerator.gather(loss.detach()[None])
    if given.clip:
        assert accelerator.clip_grad_norm_(trained, given.clip).item() > given.clip
    optimizer.step()
    optimizer.zero_grad()
    if average:
        average.step(unet.parameters())
    if step == 2 and accelerator.is_main_process:
        accelerator.save_state(state)
        if average:
            average.store(unet.parameters())
            average.copy_to(unet.parameters())
        noise = torch.randn(latents[:1].shape, generator=draws)
        image = pipeline()("a fox", 16, 16, 2, latents=noise, output_type="pt").images
        torch.save(image.cpu(), given.output / "image")
        if average:
            average.restore(unet.parameters())

accelerator.wait_for_everyone()
accelerator.end_training()
if accelerator.is_main_process:
    if average:
        average.copy_to(unet.parameters())
    if given.trains == "lora":
        adapter = get_peft_model_state_dict(accelerator.unwrap_model(unet))
        StableDiffusionPipeline.save_lora_weights(given.output / "result", adapter)
    else:
        pipeline().save_pretrained(given.output / "result")
