"""Whether ComfyUI's own code takes what zlaunch writes: python -m benchmarks.comfyui CHECKOUT [FAMILY ...]

CHECKOUT is one of https://github.com/Comfy-Org/ComfyUI. Its code is imported and run, so give no fork or repackaging.
Only the modules that load models are used, which need einops and scipy. No picture is drawn.

Each family that the checkout has is checked twice, with an adapter on every layer of the denoiser and the encoders:

- At the published shapes, without weights. ComfyUI must detect the model, and find a tensor of the right shape for each
  weight of its own, and a weight for each key of a LoRA and of a LoKr.
- In miniature, with real files. ComfyUI patches the base's single files with the adapter, by the key maps that it made
  for the published shapes. That must give the single files of the merged model.

Wan 2.2 is checked for each of its denoisers. For video, ComfyUI's VAE must also have the keys that zlaunch reads.
"""

import argparse
import importlib
import json
import logging
import re
import shutil
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import MagicMock, patch

import diffusers
import torch
import transformers
from safetensors.torch import load_file

from tests.support import exports, full_size, pipelines
from zlaunch.errors import UsageError, some_of
from zlaunch.export.comfyui import SingleFile, single_files
from zlaunch.export.comfyui_lora import comfyui_loras
from zlaunch.export.diffusers_lora import PipelineLora
from zlaunch.models.original_keys import original_keys
from zlaunch.models.pipeline import ZERO_TIME_MARK, PipelineFolder
from zlaunch.tasks.diffusion.families import architecture_of
from zlaunch.tensors.reader import TensorInfo, WeightLayout, header_of, shapes_only

Tensors = dict[str, torch.Tensor]

META = torch.device("meta")
PREFIX = "model.diffusion_model."
UNNEEDED = (
    "av", "torchaudio", "torchaudio.functional", "torchaudio.transforms", "torchsde", "torchvision",
    "torchvision.models", "torchvision.ops", "torchvision.transforms", "torchvision.transforms.functional",
)  # fmt: skip
# ComfyUI's class for each family, and the type that its CLIP loader is given.
FAMILIES = {
    "sd": ("SD15", ""), "sd2": ("SD20", ""), "sdxl": ("SDXL", ""), "sd3": ("SD3", "SD3"), "flux": ("Flux", "FLUX"),
    "chroma": ("Chroma", "CHROMA"), "qwen_image": ("QwenImage", "QWEN_IMAGE"), "lumina2": ("Lumina2", "LUMINA2"),
    "hidream": ("HiDream", "HIDREAM"), "aura_flow": ("AuraFlow", "STABLE_DIFFUSION"),
    "pixart": ("PixArtSigma", "PIXART"),
    "flux2": ("Flux2", "FLUX2"), "flux2_dev": ("Flux2", "FLUX2"), "z_image": ("ZImage", "LUMINA2"),
    "qwen_image21": ("QwenImage21", ""), "krea2": ("Krea2", ""), "ernie": ("ErnieImage", ""),
}  # fmt: skip
VIDEO = {
    "wan21": ("WAN21_T2V", "WAN"), "wan21_i2v": ("WAN21_I2V", "WAN"), "wan22": ("WAN21_T2V", "WAN"),
    "wan22_i2v": ("WAN21_T2V", "WAN"), "wan22_5b": ("WAN22_T2V", "WAN"),
    "hunyuan_video": ("HunyuanVideo", "HUNYUAN_VIDEO"), "ltx": ("LTXV", "LTXV"), "ltx_condition": ("LTXV", "LTXV"),
}  # fmt: skip
FAMILIES |= VIDEO | {family: FAMILIES[base] for family, base in full_size.BASES.items()}
ADAPTERS = {
    "LoRA": {"rank": 3, "alpha": 5, "targets": ["re:."]},
    "LoKr": {"method": "lokr", "rank": 2, "alpha": 3, "targets": ["re:."]},
}
# The miniatures take these settings from the published model, since they decide what a key means.
STRUCTURE = {
    "UNet2DConditionModel": ("down_block_types", "up_block_types", "layers_per_block", "transformer_layers_per_block"),
    "SD3Transformer2DModel": ("num_layers", "dual_attention_layers", "qk_norm"),
}
# ComfyUI builds these, and diffusers' models lack them. They have no part in a picture.
UNUSED = re.compile(
    r"logit_scale|clip_[lh].transformer.text_projection|^clip_h.*layers\.23\.|y_embedding$|model.norm_final.weight|"
    r"per_channel_statistics\.(channel|mean-of-stds)"
)
TOLERANCE = 2e-3  # of the largest update, for an adapter in fp16


def import_comfyui(checkout: Path) -> Any:
    sys.path.insert(0, str(checkout))
    for name in UNNEEDED:
        sys.modules[name] = MagicMock()
    importlib.import_module("comfy.cli_args").args.cpu = True
    importlib.import_module("comfy.sd")
    logging.disable(logging.WARNING)
    return sys.modules["comfy"]


def blank(layout: WeightLayout) -> Tensors:
    return {key: torch.zeros((), dtype=info.dtype).expand(info.shape) for key, info in layout.items()}


class Loaded:
    """The models that ComfyUI builds for some single files, without weights."""

    def __init__(self, comfy: Any, family: str, files: dict[str, Tensors]) -> None:
        self.comfy = comfy
        self.prefix = PREFIX if any(key.startswith(PREFIX) for key in files[""]) else ""
        self.config = comfy.model_detection.model_config_from_unet(files[""], self.prefix)
        if type(self.config).__name__ != FAMILIES[family][0]:
            raise LookupError(f"ComfyUI takes it for a {type(self.config).__name__}")
        self.config.set_inference_dtype(torch.float32, None)
        self.denoiser = self.config.get_model(files[""], self.prefix, device=META)
        if family.endswith("_inpaint") and self.denoiser.concat_keys != ("mask", "masked_image"):
            raise LookupError("ComfyUI would not give it the mask and then the masked image")
        self.is_checkpoint = any(key.startswith("first_stage_model.") for key in files[""])
        self.encoders = None
        if self.is_checkpoint:
            self.encoders = self._encoders(self.config.clip_target(files[""]))
        elif texts := [dict(tensors) for part, tensors in files.items() if part]:
            kind = getattr(comfy.sd.CLIPType, FAMILIES[family][1])
            with patch.object(comfy.sd, "CLIP", self._encoders):  # That class would also load the tokenizers.
                self.encoders = comfy.sd.load_text_encoder_state_dicts(texts, clip_type=kind).model
        self.encoders = getattr(self.encoders, "model", self.encoders)
        self.shapes = {
            key: value.shape for key, value in self.denoiser.state_dict().items() if "diffusion_model" in key
        }
        self.key_map = comfy.lora.model_lora_keys_unet(self.denoiser, {})
        if self.encoders:
            self.shapes |= {key: value.shape for key, value in self.encoders.state_dict().items()}
            comfy.lora.model_lora_keys_clip(self.encoders, self.key_map)
        self._homes = {part: self._home_of(tensors) for part, tensors in files.items() if part}

    def weights(self, files: dict[str, Tensors]) -> Tensors:
        """The tensors of these files, under the keys of ComfyUI's models."""
        whole = files[""]
        denoiser = {key.removeprefix(self.prefix): whole[key] for key in whole if key.startswith(self.prefix)}
        weights = {f"diffusion_model.{k}": v for k, v in self.config.process_unet_state_dict(denoiser).items()}
        if self.is_checkpoint:
            weights |= self.config.process_clip_state_dict(dict(whole))
        for part, home in self._homes.items():
            weights |= {home + key: value for key, value in files[part].items()}
        return weights

    def patched(self, weights: Tensors, adapter: Tensors) -> Tensors:
        """The weights that the adapter changes. Where they are smaller than ComfyUI's, so are its slices of them."""
        patches = self.comfy.lora.load_lora(self.comfy.lora_convert.convert_lora(adapter), self.key_map)
        if lost := adapter.keys() - {key for one in patches.values() for key in one.loaded_keys}:
            raise LookupError(f"ComfyUI loads none of {some_of(sorted(lost), 3)}")
        changed: Tensors = {}
        for target, one in patches.items():
            key, rows, function = (target, None, None) if isinstance(target, str) else (*target, None)[:3]
            if key not in self.shapes:
                raise LookupError(f"ComfyUI maps the adapter to {key}, which its model lacks")
            weight = changed.get(key, weights[key].float().clone())
            rows = rows and (rows[0], *(number * len(weight) // self.shapes[key][0] for number in rows[1:]))
            changed[key] = self.comfy.lora.calculate_weight([(1.0, one, 1.0, rows, function)], weight, key)
        return changed

    def _encoders(self, target: Any, model_options: dict[str, Any] | None = None, **_: Any) -> Any:
        model = target.clip(**target.params, device=META, dtype=torch.float32, model_options=model_options or {})
        return SimpleNamespace(model=model, load_sd=lambda tensors: ([], []))

    def _home_of(self, tensors: Tensors) -> str:
        """The prefix of the text encoder whose keys and shapes are most like these."""
        homes = {key.partition("transformer.")[0] + "transformer." for key in self.shapes if ".transformer." in key}
        return max(homes, key=lambda home: sum(self.shapes.get(home + k) == v.shape for k, v in tensors.items()))


def encoders_with_a_file(base: PipelineFolder) -> list[str]:
    parts = []
    for part in (name for name in base.weight_names() if name.startswith("text_encoder")):
        try:
            single_files(base, architecture_of(base), [part])
            parts.append(part)
        except UsageError as error:
            print(f"  refused: {error}")
    return parts


def models_of(base: Path, output: Path, parts: list[str], adapter: str, **sections: Any) -> Any:
    lora = ADAPTERS[adapter] | ({"conv_rank": 2} if parts[0] == "unet" else {})
    if adapter == "LoKr" and PipelineFolder(base).class_name == "Lumina2Pipeline":
        lora["targets"] = [r"re:^(?!.*\.to_[qkv]$)"]  # The others are refused.
    if adapter == "LoKr" and PipelineFolder(base).class_name == "HunyuanVideoPipeline":
        lora["targets"] = [r"re:^(?!.*\.(to_[qkv]|add_._proj|proj_mlp)$|norm_out)"]
    return exports.models_of(base, output, parts, lora=lora, **sections)


def files_of(base: PipelineFolder, parts: list[str], level: str) -> dict[str, SingleFile]:
    """The file of one denoiser, under the empty name. Those of the encoders go with the first."""
    files = single_files(base, architecture_of(base), parts)
    encoders = [part for part in parts if part.startswith("text_encoder") and level != "low-noise"]
    return {"": files[level]} | {part: files[part] for part in encoders if part in files}


def check_video_vae(comfy: Any, base: PipelineFolder) -> None:
    layout = {key: TensorInfo.of(value) for key, value in base.weightless("vae").state_dict().items()}
    keys = original_keys(base.parts["vae"][1], layout) or {}
    tensors = blank({key: fused.info for key, fused in keys.items()})
    with patch.object(torch.nn.Module, "load_state_dict", lambda *_, **__: ([], [])):
        own = comfy.sd.VAE(sd=dict(tensors)).first_stage_model.state_dict()
    ours, theirs = ({(key, value.numel()) for key, value in one.items()} for one in (tensors, own))
    if wrong := [key for key, _ in ours ^ theirs if not UNUSED.search(key)]:
        raise LookupError(f"ComfyUI's VAE differs in {some_of(sorted(wrong), 4)}")


def check_published(comfy: Any, family: str, folder: Path, level: str) -> tuple[Loaded, list[str]]:
    base = PipelineFolder(folder)
    parts = [*base.noise_levels, *encoders_with_a_file(base)]
    files = {part: blank(file.layout) for part, file in files_of(base, parts, level).items()}
    if family == "pixart":  # as its loader does
        files[""] = comfy.model_detection.convert_diffusers_mmdit({k: v.to(META) for k, v in files[""].items()})
    loaded = Loaded(comfy, family, files)
    weights = loaded.weights(files)
    wanted = [key for key in loaded.shapes if key in weights or not UNUSED.search(key)]
    if wrong := [key for key in wanted if key not in weights or weights[key].shape != loaded.shapes[key]]:
        raise LookupError(f"ComfyUI's {some_of(wrong, 4)} is missing, or has another shape")
    placed = {*loaded.shapes, f"diffusion_model.{ZERO_TIME_MARK}"}  # One from before 2511 passes over its mark.
    if surplus := [key for key in weights if key.startswith("diffusion_model.") and key not in placed]:
        raise LookupError(f"ComfyUI has no place for {some_of(surplus, 4)}")
    if loaded.is_checkpoint:
        vae = comfy.utils.state_dict_prefix_replace(dict(files[""]), {"first_stage_model.": ""}, filter_keys=True)
        own = comfy.sd.VAE(sd=dict(vae)).first_stage_model.state_dict()
        if {key: value.shape for key, value in own.items()} != {key: value.shape for key, value in vae.items()}:
            raise LookupError("ComfyUI's VAE has other keys or shapes")
    if family in VIDEO:
        check_video_vae(comfy, base)
    print(f"  published: detected as {type(loaded.config).__name__}; all {len(wanted):,} weights are found")
    return loaded, parts


def check_published_adapter(loaded: Loaded, folder: Path, parts: list[str], adapter: str, level: str) -> int:
    models = models_of(folder, folder / "run", parts, adapter)
    base = models.family.base
    layout = PipelineLora(base, models.stored, models.spec.lora, "fp32", []).layout
    tensors = blank(comfyui_loras(base, architecture_of(base), models.stored, layout, torch.float16)[level].layout)
    patches = loaded.comfy.lora.load_lora(tensors, loaded.key_map)
    if lost := tensors.keys() - {key for one in patches.values() for key in one.loaded_keys}:
        raise LookupError(f"ComfyUI loads none of {some_of(sorted(lost), 6)}")
    return len(patches)


def save_miniature(folder: Path, family: str, published: PipelineFolder) -> Path:
    part = published.denoiser
    kind = published.parts[part][1]
    full_size.save_tiny(folder, family)
    if kind in STRUCTURE:
        config = json.loads((folder / part / "config.json").read_text())
        config |= {key: getattr(published.config(part), key) for key in STRUCTURE[kind]}
        if part == "unet":
            config["block_out_channels"] = [4, 6, 8, 8][: len(config["up_block_types"])]
        if family.startswith("sd2"):  # Its width tells it from SD 1.5.
            config["cross_attention_dim"] = published.config(part).cross_attention_dim
        shutil.rmtree(folder / part)
        getattr(diffusers, kind).from_config(config).save_pretrained(folder / part)
    for name in (name for name, (_, kind) in published.parts.items() if kind == "T5EncoderModel"):
        gated = transformers.T5Config.from_pretrained(folder / name, is_gated_act=True)
        transformers.T5EncoderModel(gated).save_pretrained(folder / name)
    return folder


def check_miniature(loaded: Loaded, folder: Path, parts: list[str], adapter: str, level: str) -> float:
    """Returns the largest error, as a share of the largest update."""
    run = folder.with_name(level) / adapter if level else folder.with_name(adapter)
    results = exports.save(models_of(folder, run, parts, adapter, export={"merge": True, "comfyui": True}))
    before = {}
    for part, file in files_of(PipelineFolder(folder), parts, level).items():
        file.write(run / "base.safetensors", ())
        before[part] = {key: value.clone() for key, value in load_file(run / "base.safetensors").items()}
    names = {part: "-".join(filter(None, [adapter, part or level])) for part in before}
    header = header_of(run / f"{names['']}.safetensors")["__metadata__"]
    if "config" in header:
        settings = loaded.comfy.model_detection.detect_unet_config(before[""], PREFIX, metadata=header)
        if not settings.get("causal_temporal_positioning"):
            raise LookupError("ComfyUI would place the frames otherwise than in training")
    merged = loaded.weights({part: load_file(run / f"{name}.safetensors") for part, name in names.items()})
    weights = loaded.weights(before)
    patched = weights | loaded.patched(weights, load_file(results[f"{level} LoRA for ComfyUI".strip()].path))
    merged = {key: value for key, value in merged.items() if value.numel()}  # A mark is empty.
    update = max(float((merged[key] - weights[key]).abs().max()) for key in merged)
    errors = {key: float((merged[key] - patched[key]).abs().max()) / update for key in merged}
    if wrong := [key for key, error in errors.items() if error > TOLERANCE]:
        raise LookupError(f"the patched {some_of(wrong, 4)} is not the merged one")
    return max(errors.values())


def check(comfy: Any, family: str, scratch: Path) -> None:
    if not hasattr(comfy.supported_models, FAMILIES[family][0]):
        print("  NOT CHECKED: this ComfyUI lacks it")
        return
    folder = full_size.save_pipeline(scratch / "published", family)
    published = PipelineFolder(folder)
    miniature = save_miniature(scratch / "miniature", family, published)
    for tokenizer in (folder / "tokenizer", miniature / "tokenizer"):  # A file of Gemma's or Wan's only has to hold it.
        (tokenizer / ("spiece.model" if family.startswith("wan") else "tokenizer.model")).write_bytes(b"pieces")
    for level in published.noise_levels.values():
        check_denoiser(comfy, family, folder, miniature, level)


def check_denoiser(comfy: Any, family: str, folder: Path, miniature: Path, level: str) -> None:
    with shapes_only():
        loaded, parts = check_published(comfy, family, folder, level)
    for adapter in ADAPTERS if family in (*pipelines.WITH_LORA, *VIDEO, *full_size.BASES) else ():
        try:
            with shapes_only():
                layers = check_published_adapter(loaded, folder, parts, adapter, level)
            error = check_miniature(loaded, miniature, parts, adapter, level)
        except UsageError as refusal:
            print(f"  {adapter} refused: {refusal}")
        else:
            print(f"  {adapter}: all keys load, into {layers:,} layers; in miniature, the error is {error:.1e}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("families", nargs="*", default=list(FAMILIES))
    arguments = parser.parse_args()
    diffusers.utils.logging.disable_progress_bar()
    transformers.logging.disable_progress_bar()
    comfy = import_comfyui(arguments.checkout)
    failed = []
    for family in arguments.families:
        print(family, flush=True)
        with tempfile.TemporaryDirectory() as scratch:
            try:
                check(comfy, family, Path(scratch))
            except LookupError as error:
                print(f"  FAILED: {error!r}")
                failed.append(family)
    sys.exit(f"These failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
