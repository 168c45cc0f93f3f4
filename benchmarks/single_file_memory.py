"""The RAM that converting and writing a single file take: python -m benchmarks.single_file_memory [flux | sd]

A file of about 1B random parameters is converted to a pipeline, which is then written for ComfyUI. A figure is the peak
above that after the imports, and mapped pages count too. It needs about 5 GB of RAM and 11 GB of disk.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file

from tests.support import pipelines
from zlaunch.cache import file_digest
from zlaunch.models.original_keys import checkpoint_keys, original_keys
from zlaunch.models.pipeline import PipelineFolder
from zlaunch.models.side_files import amend_config
from zlaunch.tensors.reader import TensorInfo, WeightFiles, WeightLayout, checksum, streamed
from zlaunch.tensors.writer import write_tensors

# FLUX.1 at its published width, with fewer blocks. SD 1.5's UNet and CLIP, with a smaller VAE.
LARGE = {
    "flux": {
        "transformer": {
            "attention_head_dim": 128, "num_attention_heads": 24, "axes_dims_rope": [16, 56, 56],
            "num_single_layers": 2,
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
MEASURED = """
from pathlib import Path
import diffusers, torch
from zlaunch.models.bases import ModelSpec, PipelineFolder, Progress, fetch_parts, fetch_pipeline
from zlaunch.rescue.export import ExportOptions, export

def peak():
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024

def convert(file):
    model = ModelSpec(path=file, config="config")
    base = PipelineFolder(fetch_pipeline(model, Progress()))
    fetch_parts(model, base, Progress())
    Path("converted").unlink(missing_ok=True)
    Path("converted").symlink_to(base.folder)

def stock(kind, **options):
    loaded = kind.from_single_file("one.safetensors", config="config", torch_dtype=torch.float16, **options)
    loaded.save_pretrained(Path("stock", *options.values()))

start = peak()
{}
print(f"{{(peak() - start) / 1e9:.2f}} GB above the {{start / 1e9:.2f}} GB of the imports")
"""
COMMANDS = {
    "converting": "convert('one.safetensors')",
    "writing": "export(Path('converted'), Path('written'), ExportOptions(comfyui=True), Progress())",
}
FURTHER_COMMANDS = {
    "flux": {"from_single_file": "stock(diffusers.FluxTransformer2DModel, subfolder='transformer')"},
    "sd": {"converting a .ckpt": "convert('one.ckpt')", "from_single_file": "stock(diffusers.StableDiffusionPipeline)"},
}


def write_file(folder: Path, family: str) -> WeightLayout:
    base = PipelineFolder(pipelines.save(folder / "config", family))
    layouts = {}
    for name, sizes in LARGE[family].items():
        amend_config(base.folder / name, **sizes)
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


def checksums(file: Path) -> dict[str, str]:
    return {key: checksum(value) for key, value in streamed(WeightFiles(file.parent, (file.name,), exactly=True))}


def measure(folder: Path, family: str) -> None:
    sizes = [info.nbytes for info in write_file(folder, family).values()]
    print(f"{family}: {sum(sizes) / 2e9:.2f}B parameters in fp16; the largest tensor is {max(sizes) / 1e9:.2f} GB")
    variables = os.environ | {"HF_DATASETS_CACHE": str(folder / "cache"), "PYTHONPATH": str(Path.cwd())}
    for name, code in (COMMANDS | FURTHER_COMMANDS[family]).items():
        command = [sys.executable, "-c", MEASURED.format(code)]
        figure = subprocess.check_output(command, cwd=folder, env=variables, text=True)
        print(f"  {name:20}{figure}", end="", flush=True)
    files = [file.relative_to(folder / "stock") for file in folder.glob("stock/*/*.safetensors")]
    same = sum(file_digest(folder / "stock" / file) == file_digest(folder / "converted" / file) for file in files)
    print(f"  {same} of {len(files)} converted files have the bytes of diffusers'")
    written = max(folder.glob("written/*.safetensors"), key=lambda file: file.stat().st_size)
    is_same = checksums(written) == checksums(folder / "one.safetensors")
    print(f"  The written file has the tensors of the first: {is_same}")


if __name__ == "__main__":
    for chosen in sys.argv[1:] or LARGE:
        with tempfile.TemporaryDirectory() as scratch:
            measure(Path(scratch), chosen)
