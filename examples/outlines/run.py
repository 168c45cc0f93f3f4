"""Teaches a ControlNet to make a small Stable Diffusion pipeline fill a given outline, and measures how well it does.

python examples/outlines/run.py [key.path=value ...]
"""

import string
import subprocess
import sys
from pathlib import Path

import diffusers
import numpy as np
import torch
import transformers
from PIL import Image, ImageDraw, ImageFilter

FOLDER = Path("runs/outlines")
SIDE = 16
COLOURS = {"red": (255, 40, 40), "green": (40, 255, 40), "blue": (40, 40, 255)}
SHOWN = 600
HELD_OUT = 90
ENOUGH = 0.75


def shapes(count):
    """Masks of ellipses, boxes and triangles, of any size and place. No two are the same."""
    random = np.random.default_rng(0)
    masks = {}
    while len(masks) < count:
        width, height = random.integers(5, 12, 2).tolist()
        left, top = random.integers(0, [SIDE - width, SIDE - height]).tolist()
        right, bottom = left + width, top + height
        mask = Image.new("L", (SIDE, SIDE))
        draw = ImageDraw.Draw(mask)
        if (kind := random.choice(["ellipse", "rectangle", "triangle"])) == "triangle":
            draw.polygon([(left, bottom), (right, bottom), (int(random.integers(left, right + 1)), top)], 255)
        else:
            getattr(draw, kind)((left, top, right, bottom), 255)
        masks[mask.tobytes()] = mask
    return list(masks.values())


def outline(mask):
    inside = Image.fromarray(np.pad(mask, 1)).filter(ImageFilter.MinFilter(3)).crop((1, 1, SIDE + 1, SIDE + 1))
    return Image.fromarray(np.asarray(mask) - np.asarray(inside)).convert("RGB")


def filled(mask, colour):
    image = Image.new("RGB", mask.size)
    image.paste(COLOURS[colour], mask=mask)
    return image


def colours(count):
    return [list(COLOURS)[number % len(COLOURS)] for number in range(count)]


def save_data(shown, held_out):
    for name in ("images", "controls"):
        (FOLDER / name).mkdir(parents=True, exist_ok=True)
    for number, (mask, colour) in enumerate(zip(shown, colours(len(shown)), strict=True)):
        filled(mask, colour).save(FOLDER / f"images/{number}.png")
        (FOLDER / f"images/{number}.txt").write_text(colour)
        outline(mask).save(FOLDER / f"controls/{number}.png")
    outline(held_out[0]).save(FOLDER / "outline.png")


def fitted_vae(images):
    """zlaunch leaves a VAE frozen, so this one learns to compress the shapes here. It sees no outline."""
    vae = diffusers.AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * 2,
        up_block_types=["UpDecoderBlock2D"] * 2,
        block_out_channels=(16, 16),
        norm_num_groups=4,
        mid_block_add_attention=False,
    )
    pixels = torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2) / 127.5 - 1
    optimizer = torch.optim.Adam(vae.parameters(), lr=3e-3)
    for _ in range(300):
        batch = pixels[torch.randint(len(pixels), (16,))]
        latent = vae.encode(batch).latent_dist
        loss = (vae.decode(latent.sample()).sample - batch).square().mean() + 1e-5 * latent.kl().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        vae.register_to_config(scaling_factor=1 / vae.encode(pixels).latent_dist.mean.std().item())
    return vae


def untrained_pipeline(vae):
    """Its text encoder and UNet are random, and its tokenizer reads letter by letter."""
    letters = string.ascii_lowercase
    tokens = [*letters, *(f"{letter}</w>" for letter in letters), "<|startoftext|>", "<|endoftext|>"]
    text = transformers.CLIPTextConfig(
        vocab_size=len(tokens),
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=8,
        bos_token_id=len(tokens) - 2,
        eos_token_id=len(tokens) - 1,
    )
    unet = diffusers.UNet2DConditionModel(
        sample_size=SIDE // 2,
        down_block_types=["DownBlock2D", "CrossAttnDownBlock2D"],
        up_block_types=["CrossAttnUpBlock2D", "UpBlock2D"],
        block_out_channels=(32, 32),
        layers_per_block=1,
        norm_num_groups=8,
        cross_attention_dim=32,
        attention_head_dim=2,
    )
    vocabulary = {token: number for number, token in enumerate(tokens)}
    return diffusers.StableDiffusionPipeline(
        vae=vae,
        text_encoder=transformers.CLIPTextModel(text),
        tokenizer=transformers.CLIPTokenizer(vocab=vocabulary, merges=[], model_max_length=8),
        unet=unet,
        scheduler=diffusers.DDIMScheduler(
            beta_schedule="squaredcos_cap_v2", prediction_type="v_prediction", clip_sample=False, steps_offset=1
        ),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )


def train(name, *overrides):
    spec = Path(__file__).with_name(name)
    subprocess.run([sys.executable, "-m", "zlaunch", "train", spec, "--restart", *overrides], check=True)


def draw_in(masks, base, controlnet):
    parts = base.components | {"controlnet": controlnet}
    pipeline = diffusers.StableDiffusionControlNetPipeline(**parts, requires_safety_checker=False)
    pipeline.set_progress_bar_config(disable=True)
    options = {"num_inference_steps": 10, "guidance_scale": 1.0, "generator": torch.Generator().manual_seed(0)}
    return pipeline(colours(len(masks)), list(map(outline, masks)), **options).images


def overlap(images, masks):
    """The mean intersection over union of what was drawn, and what the outline encloses."""
    drawn, wanted = np.stack(images).max(axis=3) > 127, np.stack(masks) > 127
    return np.mean((drawn & wanted).sum(axis=(1, 2)) / (drawn | wanted).sum(axis=(1, 2)))


def right_colour(images):
    brightest = np.stack(images).sum(axis=(1, 2)).argmax(axis=1)
    return np.mean(brightest == [np.argmax(COLOURS[colour]) for colour in colours(len(images))])


def main():
    diffusers.logging.disable_progress_bar()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    masks = shapes(SHOWN + HELD_OUT)
    shown, held_out = masks[:SHOWN], masks[SHOWN:]

    print("Building a small pipeline ...", flush=True)
    save_data(shown, held_out)
    untrained_pipeline(fitted_vae(list(map(filled, shown, colours(SHOWN))))).save_pretrained(FOLDER / "untrained")
    train("base.yaml")
    train("spec.yaml", *sys.argv[1:])

    base = diffusers.DiffusionPipeline.from_pretrained(FOLDER / "base/model")
    trained = diffusers.ControlNetModel.from_pretrained(FOLDER / "run/model")
    widths = trained.config.conditioning_embedding_out_channels
    untrained = diffusers.ControlNetModel.from_unet(base.unet, conditioning_embedding_out_channels=widths)
    before, after = draw_in(held_out, base, untrained), draw_in(held_out, base, trained)
    rows = [np.hstack(row[:24]) for row in (list(map(outline, held_out)), before, after)]
    sheet = Image.fromarray(np.vstack(rows))
    sheet.resize((sheet.width * 3, sheet.height * 3), Image.Resampling.NEAREST).save(FOLDER / "outlines.png")
    print(f"On {HELD_OUT} outlines that it never saw, what is drawn overlaps the shape (intersection over union) by")
    print(f"{overlap(before, held_out):.0%} before training, and {overlap(after, held_out):.0%} after.")
    print(f"It has the prompt's colour in {right_colour(before):.0%} before, and {right_colour(after):.0%} after.")
    print(f"See {FOLDER / 'outlines.png'}: the outlines, the pictures before, and those after.")
    sys.exit(0 if overlap(after, held_out) >= ENOUGH else f"That overlap is below {ENOUGH:.0%}.")


if __name__ == "__main__":
    main()
