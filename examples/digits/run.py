"""Teaches a small Stable Diffusion pipeline to draw scikit-learn's handwritten digits, and has a classifier judge it.

make digits, or python examples/digits/run.py [key.path=value ...]
"""

import string
import subprocess
import sys
from pathlib import Path

import diffusers
import numpy as np
import torch
import transformers
from PIL import Image
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from sklearn.svm import SVC

FOLDER = Path("runs/digits")
SIDE = 16
WORDS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
DRAWN_OF_EACH = 30
ENOUGH = 0.7


def as_image(digit):
    grey = Image.fromarray((digit.reshape(8, 8) * 255 / 16).round().astype(np.uint8))
    return grey.resize((SIDE, SIDE), Image.Resampling.NEAREST).convert("RGB")


def as_digit(image):
    return np.asarray(image.convert("L").resize((8, 8), Image.Resampling.BOX)).ravel() * (16 / 255)


def save_images(images, labels):
    (FOLDER / "images").mkdir(parents=True, exist_ok=True)
    for number, (image, label) in enumerate(zip(images, labels, strict=True)):
        image.save(FOLDER / f"images/{number}.png")
        (FOLDER / f"images/{number}.txt").write_text(WORDS[label])


def fitted_vae(images):
    """zlaunch leaves a VAE frozen, so this one learns to compress digits here. It sees no labels."""
    vae = diffusers.AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * 2,
        up_block_types=["UpDecoderBlock2D"] * 2,
        block_out_channels=(16, 16),
        latent_channels=2,
        norm_num_groups=4,
        mid_block_add_attention=False,
    )
    pixels = torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2) / 127.5 - 1
    optimizer = torch.optim.Adam(vae.parameters(), lr=2e-3)
    for _ in range(300):
        batch = pixels[torch.randint(len(pixels), (32,))]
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
        in_channels=2,
        out_channels=2,
        down_block_types=["DownBlock2D", "CrossAttnDownBlock2D"],
        up_block_types=["CrossAttnUpBlock2D", "UpBlock2D"],
        block_out_channels=(32, 48),
        layers_per_block=1,
        norm_num_groups=8,
        cross_attention_dim=32,
        attention_head_dim=4,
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


def draw_each_digit(folder):
    pipeline = diffusers.DiffusionPipeline.from_pretrained(folder)
    pipeline.set_progress_bar_config(disable=True)
    options = {"num_inference_steps": 20, "guidance_scale": 2.0, "generator": torch.Generator().manual_seed(0)}
    return [pipeline([word] * DRAWN_OF_EACH, **options).images for word in WORDS]


def recognized(rows, classifier):
    return np.mean([classifier.predict(list(map(as_digit, row))) == digit for digit, row in enumerate(rows)])


def main():
    diffusers.logging.disable_progress_bar()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    digits, labels = load_digits(return_X_y=True)
    # The classifier learns from digits that the pipeline never sees.
    shown, unseen, shown_labels, unseen_labels = train_test_split(digits, labels, test_size=0.4, random_state=0)
    classifier = SVC(gamma=0.001).fit(unseen, unseen_labels)

    print("Building a small pipeline ...", flush=True)
    images = list(map(as_image, shown))
    save_images(images, shown_labels)
    untrained_pipeline(fitted_vae(images)).save_pretrained(FOLDER / "base")

    spec = Path(__file__).with_name("spec.yaml")
    subprocess.run([sys.executable, "-m", "zlaunch", "train", spec, "--restart", *sys.argv[1:]], check=True)

    before, after = draw_each_digit(FOLDER / "base"), draw_each_digit(FOLDER / "run/model")
    sheet = Image.fromarray(np.vstack([np.pad(np.hstack(row), ((2, 2), (0, 0), (0, 0))) for row in after]))
    sheet.resize((sheet.width * 2, sheet.height * 2), Image.Resampling.NEAREST).save(FOLDER / "digits.png")
    print(f"The classifier recognizes {classifier.score(shown, shown_labels):.0%} of the real digits. Of those drawn")
    print(
        f"on request: {recognized(before, classifier):.0%} before training, {recognized(after, classifier):.0%} after."
    )
    print(f"See {FOLDER / 'digits.png'}: a row for each digit.")
    sys.exit(0 if recognized(after, classifier) >= ENOUGH else f"That is below {ENOUGH:.0%}.")


if __name__ == "__main__":
    main()
