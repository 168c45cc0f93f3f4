"""The RAM that converting a single file takes, beside diffusers: python -m benchmarks.single_file_memory

Each command runs on random weights of about 1B parameters, and on tiny ones. The difference of the peaks is what the
model costs. Mapped pages of a file count too. It needs about 5 GB of RAM and 8 GB of disk.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from safetensors.torch import load_file

from benchmarks.export_memory import PEAK
from tests.support import pipelines
from zlaunch.models.original_keys import checkpoint_keys, original_keys
from zlaunch.models.pipeline import PipelineFolder
from zlaunch.models.side_files import amend_config
from zlaunch.tensors.reader import TensorInfo, WeightLayout
from zlaunch.tensors.writer import write_tensors

# FLUX.1 at its published width, with fewer blocks. SD 1.5's UNet and CLIP, with a smaller VAE.
LARGE = {
    "flux": {
        "transformer": {
            "attention_head_dim": 128, "num_attention_heads": 24, "axes_dims_rope": [16, 56, 56], "num_single_layers": 2,
        },
    },
    "sd": {
        "unet": {
            "block_out_channels": [320, 640, 1280, 1280], "layers_per_block": 2, "cross_attention_dim": 768,
            "down_block_types": ["CrossAttnDownBlock2D"] * 3 + ["DownBlock2D"],
            "up_block_types": ["UpBlock2D"] + ["CrossAttnUpBlock2D"] * 3,
        },
        "vae": {"block_out_channels": [512, 512], "layers_per_block": 2},
        "text_encoder": {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12, "vocab_size": 49408},
    },
}  # fmt: skip
CONVERT = """
from zlaunch.models.bases import ModelSpec, PipelineFolder, Progress, fetch_parts, fetch_pipeline
model = ModelSpec(path={file!r}, config="config")
fetch_parts(model, PipelineFolder(fetch_pipeline(model, Progress())), Progress())
"""
STOCK = """
import diffusers, torch
diffusers.{}.from_single_file("one.safetensors", config="config", torch_dtype=torch.float16, {}).save_pretrained("out")
"""
COMMANDS = {
    "flux": {
        "zlaunch": CONVERT.format(file="one.safetensors"),
        "diffusers": STOCK.format("FluxTransformer2DModel", "subfolder='transformer'"),
    },
    "sd": {
        "zlaunch": CONVERT.format(file="one.safetensors"),
        "zlaunch, from .ckpt": CONVERT.format(file="one.ckpt"),
        "diffusers": STOCK.format("StableDiffusionPipeline", ""),
    },
}


def write_file(folder: Path, family: str, is_large: bool) -> WeightLayout:
    base = PipelineFolder(pipelines.save(folder / "config", family))
    layouts = {}
    for name, sizes in LARGE[family].items():
        amend_config(base.folder / name, **sizes if is_large else {})
        tensors = base.weightless(name).state_dict()
        layouts[name] = {key: TensorInfo(tuple(value.shape), torch.float16) for key, value in tensors.items()}
    if family == "sd":
        tables = list(checkpoint_keys(layouts).values())
    else:
        tables = [original_keys("FluxTransformer2DModel", layouts["transformer"]) or {}]
    layout = {key: fused.info for table in tables for key, fused in table.items()}
    values = ((key, torch.empty(info.shape, dtype=info.dtype).uniform_()) for key, info in layout.items())
    write_tensors(folder / "one.safetensors", layout, values)
    if family == "sd":
        torch.save({"state_dict": load_file(folder / "one.safetensors")}, folder / "one.ckpt")
    return layout


def run(folder: Path, code: str) -> tuple[int, float]:
    started = time.perf_counter()
    variables = os.environ | {"HF_DATASETS_CACHE": str(folder / "out"), "PYTHONPATH": str(Path.cwd())}
    subprocess.run([sys.executable, "-c", PEAK + code], cwd=folder, env=variables, check=True, capture_output=True)
    shutil.rmtree(folder / "out")
    return int((folder / "peak").read_text()) * 1024, time.perf_counter() - started


if __name__ == "__main__":
    for family in sys.argv[1:] or LARGE:
        with tempfile.TemporaryDirectory() as scratch:
            tiny, large = Path(scratch, "tiny"), Path(scratch, "large")
            write_file(tiny, "sd", is_large=False)
            sizes = [info.nbytes for info in write_file(large, family, is_large=True).values()]
            print(
                f"{family}: {sum(sizes) / 2e9:.2f}B parameters in fp16; the largest tensor is {max(sizes) / 1e9:.2f} GB"
            )
            start_up = {tool: run(tiny, COMMANDS["sd"][tool])[0] for tool in ("zlaunch", "diffusers")}
            for name, code in COMMANDS[family].items():
                peak, seconds = run(large, code)
                added = peak - start_up[name.partition(",")[0]]
                print(f"  {name:22}{added / 1e9:6.2f} GB above start-up {seconds:6.0f} s", flush=True)
