"""Tiny Wan pipelines of the real classes, one for each kind that is published, and clips to train them on."""

import diffusers
import torch
import transformers
from diffusers.pipelines.wan import pipeline_wan, pipeline_wan_i2v
from PIL import Image

from tests.support import clips, pipelines
from tests.support import diffusion_oracle as oracle

SIDE = 32  # Wan's pipelines take multiples of 16.
FPS = 16
LENGTHS = [5, 9]
# Each row's size, its frames in the file, and those of them that train.
ROWS = [((32, 32), 9, 9), ((32, 32), 7, 5), ((32, 32), 1, 1), ((32, 32), 12, 9), ((64, 16), 5, 5)]
ROWS += [((32, 32), 5, 5), ((16, 64), 9, 9)]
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


def save_clips(folder, kind, count=None, seed=0):
    """Clips of mixed lengths, and a still where this kind takes one. Returns the rows for the plain loop."""
    folder.mkdir(parents=True, exist_ok=True)
    rows = []
    for row, (size, stored, trained) in enumerate(ROWS[:count]):
        if stored == 1 and kind.endswith("i2v"):
            stored = trained = 5
        frames = clips.random_frames(stored, size, seed + row)
        if stored == 1:
            Image.fromarray(frames[0]).save(folder / f"{row:02}.png")
        else:
            clips.write_clip(folder / f"{row:02}.mp4", frames, FPS)
        rows.append((oracle.Clip.of(frames[:trained]), f"a {'red ' * (row % 3)}fox {seed + row}"))
        (folder / f"{row:02}.txt").write_text(rows[-1][1])
    return rows


def write_spec(folder, model, data, ranks=2, data_keys=None, train=None, **sections):
    data_keys = {"resolution": SIDE, "frames": LENGTHS, "fps": FPS} | (data_keys or {})
    return pipelines.write_spec(folder, model, data, ranks, data_keys, train, **sections)


def with_picture(pipeline):
    """The stock image-to-video pipeline around the same models."""
    settings = {name: pipeline.config[name] for name in ("boundary_ratio", "expand_timesteps")}
    other = diffusers.WanImageToVideoPipeline(**pipeline.components, **settings)
    other.set_progress_bar_config(disable=True)
    return other


def loss(**options):
    return oracle.VideoLoss(with_picture=with_picture, **options)


def mend_prompt_cleaning(monkeypatch):
    """The stock image-to-video pipeline fails without ftfy, which the text-to-video one can do without."""
    monkeypatch.setattr(pipeline_wan_i2v, "basic_clean", pipeline_wan.basic_clean)
