"""Whether ComfyUI and diffusers agree on a ControlNet: python -m benchmarks.comfyui_controlnet CHECKOUT

CHECKOUT is as for benchmarks.comfyui. Each ControlNet has random weights of the published shapes, but that FLUX.1's
has one block of each kind. It takes 7 GB of memory, and 10 GB of disk.
"""

import argparse
import importlib
import sys
import tempfile
from pathlib import Path
from typing import Any

import diffusers
import torch

from benchmarks.comfyui import import_comfyui
from tests.support import full_size
from zlaunch.export.controlnet import save_controlnet_file
from zlaunch.progress import Progress
from zlaunch.run.folder import RunFolder
from zlaunch.tasks.diffusion.latents import patchify, positions

CONFIGS: dict[str, dict[str, Any]] = {
    "sd": {"cross_attention_dim": 768},
    "sd2": full_size.SD2_UNET,
    "sdxl": full_size.SDXL_UNET,
    "flux": {"guidance_embeds": True, "num_layers": 1, "num_single_layers": 1},
}
TOLERANCE = 1e-3  # of a residual's largest value


def of_a_unet(model: Any) -> tuple[list[torch.Tensor], dict[str, Any]]:
    """diffusers' residuals, and the same inputs as ComfyUI's model takes them."""
    latents, hint, timesteps = torch.randn(1, 4, 8, 8), torch.rand(1, 3, 64, 64), torch.tensor([400.0])
    text = torch.randn(1, 7, model.config.cross_attention_dim)
    added = {"text_embeds": torch.randn(1, 1280), "time_ids": torch.tensor([[64.0, 64, 0, 0, 64, 64]])}
    down, middle = model(latents, timesteps, text, hint, added_cond_kwargs=added, return_dict=False)
    inputs = {"x": latents, "hint": hint, "timesteps": timesteps, "context": text}
    if model.config.addition_embed_type:
        inputs["y"] = torch.cat([added["text_embeds"], model.add_time_proj(added["time_ids"][0]).view(1, -1)], 1)
    return [*down, middle], inputs


def of_flux(model: Any) -> tuple[list[torch.Tensor], dict[str, Any]]:
    latents, hint, text, pooled = *torch.randn(2, 1, 16, 8, 8), torch.randn(1, 7, 4096), torch.randn(1, 768)
    timesteps, guidance = torch.tensor([0.4]), torch.tensor([3.5])
    (double,), (single,) = model(
        patchify(latents), patchify(hint), None, 1.0, text, pooled, timesteps, positions(1, 4, 4), torch.zeros(7, 3),
        guidance, return_dict=False,
    )  # fmt: skip
    inputs = {"x": latents, "hint": hint, "timesteps": timesteps, "context": text, "y": pooled, "guidance": guidance}
    return [double] * 19 + [single] * 38, inputs


@torch.no_grad()
def difference(loader: Any, family: str, scratch: Path) -> float:
    kind = diffusers.FluxControlNetModel if family == "flux" else diffusers.ControlNetModel
    model = kind.from_config(CONFIGS[family])
    for parameter in model.parameters():
        if not parameter.std():  # Zeros and ones would hide a tensor in the wrong place.
            parameter += torch.randn_like(parameter) * 0.05
    expected, inputs = (of_flux if family == "flux" else of_a_unet)(model)
    run = RunFolder(scratch)
    model.save_pretrained(run.model)
    del model
    file = save_controlnet_file(run.model, run.results, {}, Progress()).path
    theirs = loader.load_controlnet(file, model_options={"dtype": torch.float32}).control_model(**inputs)
    residuals = [one for place in ("input", "output", "middle") for one in theirs.get(place, ())]
    return max(float((a - b).abs().max() / b.abs().max()) for a, b in zip(residuals, expected, strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("families", nargs="*", default=list(CONFIGS))
    arguments = parser.parse_args()
    import_comfyui(arguments.checkout)
    loader = importlib.import_module("comfy.controlnet")
    torch.manual_seed(0)
    failed = []
    for family in arguments.families:
        with tempfile.TemporaryDirectory() as scratch:
            found = difference(loader, family, Path(scratch))
        print(f"{family}: the residuals differ by at most {found:.1e} of their largest value", flush=True)
        failed += [] if found < TOLERANCE else [family]
    sys.exit(f"These failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
