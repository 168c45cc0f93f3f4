"""From the names that tensors had in a live, wrapped model to the keys that the stock loaders expect."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch

from zlaunch.errors import UsageError, some_of
from zlaunch.weights.saved_adapter import LORA_KEY, PEFT_PREFIX
from zlaunch.weights.tensors import Weights

_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module|_forward_module)\.")
_LEADING = re.compile(
    r"^(?:module\.|pretrained_model\.)*((?:unet|transformer|text_encoder\w*)\.)?(?:.*base_model\.model\.)?(?:module\.)*"
)
_ADAPTER_NAME = re.compile(
    r"(?P<own>\.(?:lora_(?:A|B|embedding_A|embedding_B|magnitude_vector)|trainable_tokens_delta))"
    r"\.(?!(?:weight|bias)$)(?P<name>[^.]+)|\.modules_to_save\.(?P<whole>[^.]+)"
)
_OF_A_PIPELINE = re.compile(r"(unet|text_encoder\w*|diffusion_model)\.|transformer\.(?!h\.|blocks\.)|lora_(unet|te)")
_DENOISERS = {
    "unet": ("down_blocks.", "mid_block.", "up_blocks."),
    "transformer": ("transformer_blocks.", "single_transformer_blocks.", "noise_refiner.", "context_refiner."),
}
PARTS = ("unet.", "transformer.", "text_encoder", "diffusion_model.", "lora_")
KOHYA_KEY = re.compile(r"(?<![^.])lora_(unet|te[0-9]*)_")
_BLOCKS = tuple(start for starts in _DENOISERS.values() for start in starts)
_AROUND_A_PART = re.compile(
    rf"(?:(?!controlnet)[A-Za-z_]\w*\.)+?(?:(?={KOHYA_KEY.pattern}|text_encoder\w*\.)|"
    rf"(?:unet\.|transformer\.)?(?={'|'.join(map(re.escape, _BLOCKS))}))"
)


class Rekeyed:
    """Tensors of other `Weights`, each under a key of its own."""

    def __init__(self, origins: Mapping[str, tuple[Weights, str]]) -> None:
        self.origins = dict(origins)
        self.layout = {key: weights.layout[old] for key, (weights, old) in origins.items()}

    @classmethod
    def of(cls, weights: Weights, keys: Mapping[str, str]) -> "Rekeyed":
        return cls({key: (weights, old) for key, old in keys.items()})

    def read(self, key: str) -> torch.Tensor:
        weights, old = self.origins[key]
        return weights.read(old)


def bare(name: str) -> str:
    return _LEADING.sub(r"\1", _WRAPPERS.sub("", name))


def is_lora(names: Iterable[str]) -> bool:
    patterns = (LORA_KEY, KOHYA_KEY, re.compile(r"lora(_layer)?[_.](up|down)\."))
    return any(pattern.search(name) for name in names for pattern in patterns)


def without_pipeline_wrapper(names: Mapping[str, str]) -> dict[str, str]:
    """A script may hold a denoiser, its text encoders or kohya's network in a module of its own, under any names."""

    def inner(name: str) -> str:
        if PEFT_PREFIX in name or bare(name).startswith(PARTS + _BLOCKS):
            return name
        if not (wrapper := _AROUND_A_PART.match(name := bare(name))):
            return name
        part = denoiser_of([rest := name[wrapper.end() :]])
        return f"{part}.{rest}" if part else rest

    unwrapped: dict[str, str] = {}
    for name, stored in names.items():
        if (first := unwrapped.setdefault(inner(name), stored)) != stored:
            raise UsageError(f"It holds the adapters of several models: {first} and {stored}.")
    is_pipelines = any(KOHYA_KEY.match(name) or name.startswith(("unet.", "transformer.")) for name in unwrapped)
    return unwrapped if is_pipelines else dict(names)


def is_of_a_pipeline(names: Collection[str]) -> bool:
    is_pefts = any(name.removeprefix("module.").startswith(PEFT_PREFIX) for name in names)
    return bool(denoiser_of(names)) or (not is_pefts and any(_OF_A_PIPELINE.match(bare(name)) for name in names))


def denoiser_of(names: Collection[str]) -> str | None:
    """The part that these are the names within, if it is a denoiser."""
    return next((part for part, starts in _DENOISERS.items() if any(bare(n).startswith(starts) for n in names)), None)


def adapter_keys(names: Mapping[str, str], prefix: str) -> dict[str, str]:
    """`names` maps each live name to the stored one. peft's files leave out the adapter's name."""
    owners = {name: found["name"] or found["whole"] for name in names if (found := _ADAPTER_NAME.search(name))}
    adapters = sorted(set(owners.values()))
    if len(adapters) > 1 and "default" not in adapters:
        raise UsageError(f"It holds several adapters ({some_of(adapters)}), and none is named default.")
    keys: dict[str, str] = {}
    for name, stored in names.items():
        if ".original_module." not in name and (len(adapters) < 2 or owners.get(name, "default") == "default"):
            key = _ADAPTER_NAME.sub(lambda found: found["own"] or "", bare(name)).replace(".lora_layer.", ".lora.")
            key = prefix + re.sub(r"(?<=lora_magnitude_vector)\.weight$", "", key)
            if keys.setdefault(key, stored) != stored:
                raise UsageError(f"It holds the adapters of several models: {keys[key]} and {stored}.")
    return keys


def adapter_part(names: Collection[str], settings: dict[str, Any] | None) -> list[str]:
    """The adapter's own tensors, where a file may hold the base model's too."""
    if not any(_ADAPTER_NAME.search(name) for name in names):
        return list(names)
    lora_biases = {name[: found.start()] + ".base_layer.bias" for name in names if (found := LORA_KEY.search(name))}
    bias = (settings or {}).get("bias")
    return [
        name
        for name in names
        if _ADAPTER_NAME.search(name)
        or (bias == "all" and name.endswith("bias"))
        or (bias == "lora_only" and name in lora_biases)
    ]
