"""Teaches a small Wan pipeline to move the ball in a picture as the caption says, and measures that in its videos.

make moving, or python examples/moving/run.py [key.path=value ...]
"""

import subprocess
import sys
from pathlib import Path

import av
import diffusers
import numpy as np
import torch
import transformers
from PIL import Image

FOLDER = Path("runs/moving")
SIDE = 32
BALL = 10  # its width
FRAMES = 9
FPS = 16
WAY = FRAMES - 1  # The ball moves by a pixel a frame.
DIRECTIONS = {"left": (-1, 0), "right": (1, 0), "up": (0, -1), "down": (0, 1)}
CLIPS_OF_EACH = 64
VAE_STEPS = 400
DRAWN_OF_EACH = 10
ENOUGH = 0.8


def caption(direction):
    return f"a ball moves {direction}"


def moving_ball(direction, random):
    """A clip as (frame, y, x, RGB). Where the ball starts says nothing of where it goes."""
    step = np.array(DIRECTIONS[direction])
    start = random.integers(WAY, SIDE - BALL - WAY, size=2, endpoint=True)
    is_inside = np.hypot(*np.indices((BALL, BALL)) - (BALL - 1) / 2) < BALL / 2
    frames = np.zeros((FRAMES, SIDE, SIDE, 3), np.uint8)
    for number, frame in enumerate(frames):
        x, y = start + number * step
        frame[y : y + BALL, x : x + BALL][is_inside] = 255
    return frames


def save_clips():
    (FOLDER / "clips").mkdir(parents=True, exist_ok=True)
    random = np.random.default_rng(0)
    clips = []
    for number, direction in enumerate(list(DIRECTIONS) * CLIPS_OF_EACH):
        clips.append(moving_ball(direction, random))
        (FOLDER / f"clips/{number}.txt").write_text(caption(direction))
        with av.open(FOLDER / f"clips/{number}.mp4", "w") as file:
            stream = file.add_stream("libx264", FPS, {"crf": "10"}, width=SIDE, height=SIDE)
            for frame in clips[-1]:
                file.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
            file.mux(stream.encode())
    Image.fromarray(clips[0][0]).save(FOLDER / "ball.png")
    return np.stack(clips)


def fitted_vae(clips):
    """zlaunch leaves a VAE frozen, so this one learns to compress the clips here. It sees no captions."""
    vae = diffusers.AutoencoderKLWan(
        base_dim=16,
        z_dim=8,
        dim_mult=[1, 2, 2],
        num_res_blocks=1,
        temperal_downsample=[True, True],
        is_residual=True,
        patch_size=4,
        in_channels=48,
        out_channels=48,
        scale_factor_spatial=16,
    )
    pixels = torch.from_numpy(clips).permute(0, 4, 1, 2, 3) / 127.5 - 1
    optimizer = torch.optim.Adam(vae.parameters(), lr=2e-3, betas=(0.9, 0.95))
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, 20, VAE_STEPS)
    for _ in range(VAE_STEPS):
        batch = pixels[torch.randint(len(pixels), (6,))]
        latents = vae.encode(batch).latent_dist.mean
        # The decoder clamps its values, and so has no gradient at pure black or white.
        errors = (vae.decode(latents).sample - 0.8 * batch).square()
        (errors * (2 + batch)).mean().backward()  # The ball counts more, or it would be lost in the background.
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    with torch.no_grad():
        latents = vae.encode(pixels[:64]).latent_dist.mean.transpose(0, 1).flatten(1)
    vae.register_to_config(latents_mean=latents.mean(1).tolist(), latents_std=latents.std(1).tolist())
    return vae


def untrained_pipeline(vae):
    """Its text encoder and its transformer are random, and its tokenizer knows the captions' words."""
    words = sorted({word for direction in DIRECTIONS for word in caption(direction).split()})
    pieces = [(piece, -1.0) for piece in ["<pad>", "</s>", "<unk>", *(f"▁{word}" for word in words)]]
    text = transformers.UMT5Config(
        vocab_size=len(pieces), d_model=16, d_kv=8, d_ff=32, num_layers=1, num_heads=2, dropout_rate=0.0
    )
    transformer = diffusers.WanTransformer3DModel(
        num_attention_heads=2,
        attention_head_dim=32,
        in_channels=2 * vae.config.z_dim + 4,  # the noisy latents, the picture's, and its mask
        out_channels=vae.config.z_dim,
        text_dim=text.d_model,
        freq_dim=32,
        ffn_dim=192,
        num_layers=2,
    )
    for block in transformer.blocks:  # Sharper attention finds a caption's few tokens among Wan's 512 sooner.
        torch.nn.init.constant_(block.attn2.norm_q.weight, 3)
    return diffusers.WanImageToVideoPipeline(
        tokenizer=transformers.T5Tokenizer(vocab=pieces, extra_ids=0),
        text_encoder=transformers.UMT5EncoderModel(text),
        vae=vae,
        transformer=transformer,
        scheduler=diffusers.UniPCMultistepScheduler(
            prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0
        ),
    )


def draw_each_direction(folder):
    """The stock pipeline's videos, as (direction, picture, frame, y, x, RGB) from 0 to 1."""
    pipeline = diffusers.DiffusionPipeline.from_pretrained(folder)
    pipeline.set_progress_bar_config(disable=True)
    options = {"width": SIDE, "height": SIDE, "num_frames": FRAMES, "num_inference_steps": 10, "guidance_scale": 2.0}
    options["generator"] = torch.Generator().manual_seed(0)
    # The text-to-video pipeline reads captions in the same way, and does not need ftfy for that.
    reader = diffusers.WanPipeline(pipeline.tokenizer, pipeline.text_encoder, pipeline.vae, pipeline.scheduler)
    random = np.random.default_rng(1)
    pictures = [Image.fromarray(moving_ball("up", random)[0]) for _ in range(DRAWN_OF_EACH)]
    rows = []
    for direction in DIRECTIONS:
        texts = reader.encode_prompt(caption(direction), max_sequence_length=512)
        options["prompt_embeds"], options["negative_prompt_embeds"] = texts
        rows.append([pipeline(picture, **options).frames[0] for picture in pictures])
    return np.array(rows)


def direction_of(video):
    """The way in which its bright pixels' centre moves, if that is by half as much as a real ball's, or more."""
    first, last = (np.argwhere(frame.mean(axis=2) > 0.5)[:, ::-1] for frame in video[[0, -1]])
    if not (len(first) and len(last)):
        return None
    moved = {name: (last.mean(axis=0) - first.mean(axis=0)) @ step for name, step in DIRECTIONS.items()}
    most = max(moved, key=moved.get)
    return most if moved[most] >= WAY / 2 else None


def as_told(rows):
    return np.mean([direction_of(video) == told for told, row in zip(DIRECTIONS, rows, strict=True) for video in row])


def save_sheet(rows, path):
    framed = np.pad(rows, [(0, 0)] * 3 + [(1, 1), (1, 1), (0, 0)], constant_values=0.5)
    sheets = [np.vstack([np.hstack(row) for row in framed[:, :, number]]) for number in range(FRAMES)]
    first, *rest = (Image.fromarray((255 * sheet.repeat(2, 0).repeat(2, 1)).astype(np.uint8)) for sheet in sheets)
    first.save(path, save_all=True, append_images=rest, duration=120, loop=0)


def main():
    diffusers.logging.disable_progress_bar()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    print("Building a small pipeline ...", flush=True)
    untrained_pipeline(fitted_vae(save_clips())).save_pretrained(FOLDER / "base")

    spec = Path(__file__).with_name("spec.yaml")
    subprocess.run([sys.executable, "-m", "zlaunch", "train", spec, "--restart", *sys.argv[1:]], check=True)

    before, after = draw_each_direction(FOLDER / "base"), draw_each_direction(FOLDER / "run/model")
    save_sheet(after, FOLDER / "moving.gif")
    print(f"Videos that move as their caption says: {as_told(before):.0%} before training, {as_told(after):.0%} after.")
    print(f"See {FOLDER / 'moving.gif'}: a row for each of {', '.join(DIRECTIONS)}.")
    sys.exit(0 if as_told(after) >= ENOUGH else f"That is below {ENOUGH:.0%}.")


if __name__ == "__main__":
    main()
