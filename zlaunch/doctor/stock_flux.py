"""A FLUX LoRA with stock diffusers and peft: the files that it starts from, and its losses for the plain loop."""

import string
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import transformers
from peft import LoraConfig, get_peft_model_state_dict
from PIL import Image

from zlaunch.doctor.jobs import IMAGE_SIDE, LORA_RANK, TIMESTEP_SHIFT, Job

BLOCKS = {"num_layers": 19, "num_single_layers": 38}  # as in FLUX.1
TARGETS = (
    "to_q", "to_k", "to_v", "to_out.0", "add_q_proj", "add_k_proj", "add_v_proj", "to_add_out",
    "ff.net.0.proj", "ff.net.2", "ff_context.net.0.proj", "ff_context.net.2",
)  # fmt: skip
CAPTION = "a fox"
EPOCH_STEPS = 4
TIMESTEPS = 1000


def write_files(job: Job) -> None:
    """Writes a pipeline and an adapter with random weights, and images of noise."""
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        pipeline = _random_pipeline(job)
        pipeline.save_pretrained(job.model)
        pipeline.transformer.add_adapter(LoraConfig(r=LORA_RANK, lora_alpha=LORA_RANK, target_modules=list(TARGETS)))
        adapter = get_peft_model_state_dict(pipeline.transformer)
        pipeline.save_lora_weights(job.adapter, {name: 0.02 * torch.randn_like(one) for name, one in adapter.items()})
    job.data_file.mkdir(exist_ok=True)
    for row in range(EPOCH_STEPS * job.batch_size):
        pixels = np.random.default_rng(row).integers(0, 256, (IMAGE_SIDE, IMAGE_SIDE, 3), np.uint8)
        Image.fromarray(pixels).save(job.data_file / f"{row:04}.png")
        (job.data_file / f"{row:04}.txt").write_text(CAPTION)


def _random_pipeline(job: Job) -> Any:
    diffusers = _diffusers()
    width = job.shape.width
    words = [*string.ascii_lowercase, *(f"{one}</w>" for one in string.ascii_lowercase)]
    words += ["<|startoftext|>", "<|endoftext|>"]
    clip = transformers.CLIPTextConfig(
        vocab_size=len(words), hidden_size=width, intermediate_size=width, num_hidden_layers=1, num_attention_heads=1,
        bos_token_id=len(words) - 2, eos_token_id=len(words) - 1, pad_token_id=len(words) - 1,
    )  # fmt: skip
    pieces = [(piece, -1.0) for piece in ("<pad>", "</s>", "<unk>", "▁", *string.ascii_lowercase)]
    t5 = transformers.T5Config(vocab_size=len(pieces), d_model=width, d_kv=width, d_ff=width, num_layers=1, num_heads=1)
    vae = diffusers.AutoencoderKL(
        block_out_channels=(4, 4), down_block_types=["DownEncoderBlock2D"] * 2, up_block_types=["UpDecoderBlock2D"] * 2,
        norm_num_groups=2, shift_factor=0.1, use_quant_conv=False, use_post_quant_conv=False,
    )  # fmt: skip
    transformer = diffusers.FluxTransformer2DModel(
        **BLOCKS, in_channels=4 * vae.config.latent_channels, attention_head_dim=8, num_attention_heads=width // 8,
        axes_dims_rope=(2, 2, 4), joint_attention_dim=width, pooled_projection_dim=width, guidance_embeds=True,
    )  # fmt: skip
    return diffusers.FluxPipeline(
        diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True),
        vae,
        transformers.CLIPTextModel(clip),
        transformers.CLIPTokenizer({word: index for index, word in enumerate(words)}, [], model_max_length=77),
        transformers.T5EncoderModel(t5),
        transformers.T5Tokenizer(pieces, extra_ids=0),
        transformer,
    )


def load(
    job: Job, device: torch.device, dtype: torch.dtype
) -> tuple[list[torch.Tensor], Iterator[list[Callable[[], torch.Tensor]]]]:
    """Returns the LoRA's parameters, and this rank's part of each step's loss. The encoders run once, beforehand."""
    pipeline = _diffusers().FluxPipeline.from_pretrained(job.model)
    pipeline.load_lora_weights(job.adapter, weight_name="pytorch_lora_weights.safetensors")
    vae = pipeline.vae
    images = [Image.open(file) for file in sorted(job.data_file.glob("*.png"))]
    with torch.no_grad():
        posterior = vae.encode(pipeline.image_processor.preprocess(images)).latent_dist
        encoded = pipeline.encode_prompt(CAPTION, max_sequence_length=job.shape.length)
    states, pooled, text_ids = (tensor.to(device, dtype) for tensor in encoded)
    grid = torch.arange(posterior.mean.shape[-1] // 2)
    image_ids = torch.cartesian_prod(grid[:1], grid, grid).to(device, dtype)
    guidance = torch.ones(1, device=device)
    model = pipeline.transformer.to(device, dtype).requires_grad_(False).train()
    parameters = [parameter for name, parameter in model.named_parameters() if ".lora_" in name]
    for parameter in parameters:
        parameter.data = parameter.data.float()
        parameter.requires_grad_()

    def loss(step: int) -> torch.Tensor:
        row = ((step - 1) * job.batch_size + dist.get_rank()) % len(images)
        # These are zlaunch's random numbers, by the recipe in docs/diffusion.md, so that the losses can be compared.
        generator = torch.Generator().manual_seed(int(np.random.SeedSequence([0, step, row]).generate_state(1)[0]))
        even = 1 - int(torch.rand(4, generator=generator)[3] * TIMESTEPS) / TIMESTEPS
        sigma = TIMESTEP_SHIFT * even / (1 + (TIMESTEP_SHIFT - 1) * even)
        drawn = [torch.randn(posterior.mean[row].shape, generator=generator) for _ in range(2)]
        latents = posterior.mean[row] + posterior.std[row] * drawn[0]
        latents = (latents - vae.config.shift_factor) * vae.config.scaling_factor
        patches = torch.nn.functional.pixel_unshuffle(torch.stack([latents, drawn[1]]), 2).flatten(2).transpose(1, 2)
        clean, noise = patches.to(device, non_blocking=True).split(1)
        prediction = model(
            hidden_states=clean.lerp(noise, sigma).to(dtype),
            timestep=guidance * sigma,
            guidance=guidance,
            pooled_projections=pooled,
            encoder_hidden_states=states,
            txt_ids=text_ids,
            img_ids=image_ids,
        ).sample
        return torch.nn.functional.mse_loss(prediction.float(), noise - clean) / job.batch_size

    return parameters, ([partial(loss, step)] for step in range(1, job.steps + 1))


def _diffusers() -> Any:
    """It is slow to import, and only this job needs it."""
    import diffusers

    return diffusers
