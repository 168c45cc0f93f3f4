"""What a save turns out to contain, and how that is recognized from the names of its tensors.

A tensor's name in a live, wrapped model becomes the key that the stock loader expects.
"""

import json
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import torch

from zlaunch.adapters.lora_files import LORA_SETTINGS
from zlaunch.adapters.methods import ADAPTER_KEY, TENSOR_NAMES, adapted_layers
from zlaunch.adapters.saved import ADAPTER_CONFIG, PEFT_PREFIX
from zlaunch.errors import UsageError, some_of
from zlaunch.tensors.checkpoint import Checkpoint
from zlaunch.tensors.reader import LORA_FILE, TensorReader, WeightFiles, file_fault, header_of
from zlaunch.tensors.training_state import ZeroShards

KINDS = {"model": "model", "adapter": "peft adapter", "LoRA": "LoRA for a diffusion pipeline"}
_EMBEDDING = re.compile(r"\.(embed_tokens|lm_head|wte|embed_in|embed_out|word_embeddings)(\.base_layer)?\.weight$")
_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module|_forward_module)\.")
_LEADING = re.compile(
    r"^(?:module\.|pretrained_model\.)*((?:unet|transformer|text_encoder\w*)\.)?(?:.*base_model\.model\.)?(?:module\.)*"
)
_ADAPTER_NAME = re.compile(
    rf"(?P<tensor>\.(?:{TENSOR_NAMES}|trainable_tokens_delta))"
    r"\.(?!(?:weight|bias)$)(?P<name>[^.]+)|\.modules_to_save\.(?P<whole>[^.]+)"
)
_OF_A_PIPELINE = re.compile(
    r"(unet|text_encoder\w*|diffusion_model)\.|lora_(unet|te|transformer)|lycoris_|"
    r"transformer\.(?!h\.|blocks\.\d+\.(?!attn[12]\.|ffn\.net\.))"  # MPT and Wan both have `blocks`.
)
_OF_DIFFUSION_PIPE = re.compile(r"diffusion_model\.|transformer\.(double|single|transformer)_blocks\.")
_DENOISERS = {
    "unet": ("down_blocks.", "mid_block.", "up_blocks."),
    "transformer": ("transformer_blocks.", "single_transformer_blocks.", "noise_refiner.", "context_refiner."),
}
_PARTS = ("unet.", "transformer.", "text_encoder", "diffusion_model.", "lora_", "lycoris_")
_KOHYA_KEY = re.compile(r"(?<![^.])lora_(unet|te[0-9]*)_")
_BLOCKS = tuple(start for starts in _DENOISERS.values() for start in starts)
_AROUND_A_PART = re.compile(
    rf"(?:(?!controlnet)[A-Za-z_]\w*\.)+?(?:(?={_KOHYA_KEY.pattern}|text_encoder\w*\.)|"
    rf"(?:unet\.|transformer\.)?(?={'|'.join(map(re.escape, _BLOCKS))}))"
)


class Rekeyed:
    """Tensors of other readers under new keys. `origins` has the reader and the old key for each."""

    def __init__(self, origins: Mapping[str, tuple[TensorReader, str]]) -> None:
        self.origins = dict(origins)
        self.layout = {key: weights.layout[old] for key, (weights, old) in origins.items()}

    @classmethod
    def of(cls, weights: TensorReader, keys: Mapping[str, str]) -> "Rekeyed":
        return cls({key: (weights, old) for key, old in keys.items()})

    def read(self, key: str) -> torch.Tensor:
        weights, old = self.origins[key]
        return weights.read(old)


@dataclass
class FoundTensors:
    """The tensors of one model, adapter or LoRA, under the keys that they should have."""

    kind: Literal["model", "adapter", "LoRA"]  # an adapter is peft's, and a LoRA is a pipeline's
    weights: Rekeyed
    origin: Path
    folders: list[Path]  # where its config and tokenizer may lie, nearest first
    settings: dict[str, Any] | None = None  # adapter_config.json
    metadata: dict[str, str] = field(default_factory=dict)  # of a LoRA's file
    aliases: dict[str, str] = field(default_factory=dict)  # other names of its tensors
    trained: list[str] = field(default_factory=list)  # the names that trained, where a model's shards say so
    lacks_alpha: bool = False
    extras: Rekeyed | None = None  # what lay outside the model, such as a value head
    embeddings: Rekeyed | None = None  # frozen ones, which an adapter needs if tokens were added
    partner: "FoundTensors | None" = None  # the LoRA of Wan 2.2's other denoiser

    @property
    def described(self) -> str:
        method = "LoKr" if any(".lokr_" in key for key in self.weights.layout) else "LoRA"
        return f"{KINDS[self.kind].replace('LoRA', method)} with {len(self.weights.layout):,} tensors"

    @property
    def stands_alone(self) -> bool:
        """Whether it is a pipeline's LoRA in one file, of which the adapters in the folders beside it are no part."""
        return self.kind == "LoRA" and self.origin.suffix == ".safetensors" and self.origin.name != LORA_FILE

    def folder_with(self, name: str) -> Path | None:
        """The nearest of its folders that has a file of this name, which may be a pattern."""
        return next((folder for folder in self.folders if any(folder.glob(name))), None)


@dataclass
class FoundPipeline:
    """A diffusers pipeline, with the sound weights of each part that has any."""

    folder: Path
    parts: dict[str, FoundTensors]
    lost: list[str]  # the parts that have to come from the base


Recoverable = FoundTensors | FoundPipeline | Checkpoint


def origin_of(weights: Recoverable) -> Path:
    return weights.origin if isinstance(weights, FoundTensors) else weights.folder


@dataclass
class Inspection:
    what: str
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    sound_weights: Recoverable | None = None  # what an export would read; None where the weights are gone
    needs: dict[str, str] = field(default_factory=dict)  # the options that the export needs, each with the reason
    loads: bool = False  # whether the stock loader takes it as it is
    listed: FoundTensors | None = None  # what its file holds, sound or not
    read: set[Path] = field(default_factory=set)  # the files on which this is the last word, resolved
    unread: list[Path] = field(default_factory=list)  # where no sound weights were found: what else may hold some

    def recover_from(self, other: "Inspection") -> None:
        self.sound_weights = other.sound_weights
        self.needs = other.needs
        self.notes += other.notes

    def include(self, part: "Inspection", name: str) -> None:
        self.problems += [f"{name}: {problem}" for problem in part.problems]
        self.read |= part.read

    def fall_back_on(self, inner: "Inspection", name: str) -> None:
        self.include(inner, name)
        self.recover_from(inner)


def recognize(weights: TensorReader, origin: Path, folders: list[Path]) -> FoundTensors:
    """Tells whether stored tensors are a model, a peft adapter or a pipeline's LoRA."""
    names = list(weights.layout)
    settings = adapter_settings(folders)
    trained, aliases = (weights.trained, weights.aliases) if isinstance(weights, ZeroShards) else ([], {})
    is_state = not isinstance(weights, WeightFiles)  # A training state has the live model's names, and no metadata.
    is_pefts = origin.name.startswith("adapter_model") or (settings is not None and is_state)
    if any(map(_OF_DIFFUSION_PIPE.match, names)) and (not settings or settings.get("lora_alpha") == settings.get("r")):
        is_pefts = False  # diffusion-pipe saves a pipeline's LoRA under peft's name, with an alpha of its rank.
    if not _is_lora(names):
        if is_pefts:  # one of peft's other methods
            unchanged = Rekeyed.of(weights, {name: name for name in names})
            return FoundTensors("adapter", unchanged, origin, folders, settings)
        return _whole_model(weights, origin, folders, trained, aliases)

    # kohya's alphas are buffers, and so are some tensors of the modules that peft trains whole.
    untrained = [name for name in names if ".modules_to_save." in name or _KOHYA_KEY.search(name)]
    chosen = [*trained, *untrained] if trained else _adapter_part(names, settings)
    lora = {name: name for name in chosen}
    lora |= {alias: owner for alias, owner in aliases.items() if owner in lora and ".modules_to_save." in alias}
    if not is_pefts and (is_state or not origin.name.startswith("pytorch_lora")):
        lora = _without_pipeline_wrapper(lora)
    file = folders[0] / LORA_FILE if is_state else origin
    if not is_pefts and (_is_of_a_pipeline(lora) or (file.name.startswith("pytorch_lora") and file.exists())):
        return _pipeline_lora(weights, lora, origin, folders, file)
    if not is_pefts and not any(map(ADAPTER_KEY.search, lora)):  # a script's custom LoRA, which no loader knows
        return _whole_model(weights, origin, folders, trained, aliases)

    tensors = FoundTensors("adapter", Rekeyed({}), origin, folders, settings, lacks_alpha=not settings)
    if any(PEFT_PREFIX in name for name in lora if ADAPTER_KEY.search(name)):
        outside = {_bare(name): lora.pop(name) for name in list(lora) if PEFT_PREFIX not in name}
        tensors.extras = Rekeyed.of(weights, outside) if outside else None
    tensors.weights = Rekeyed.of(weights, _adapter_keys(lora, PEFT_PREFIX))
    frozen = {name: name for name in names if name not in lora and _EMBEDDING.search(name)}
    tensors.embeddings = Rekeyed.of(weights, _adapter_keys(frozen, PEFT_PREFIX)) if frozen else None
    return tensors


def _whole_model(
    weights: TensorReader, origin: Path, folders: list[Path], trained: list[str], aliases: dict[str, str]
) -> FoundTensors:
    rekeyed = Rekeyed.of(weights, {_bare(name): name for name in weights.layout})
    shared = {_bare(alias): _bare(owner) for alias, owner in aliases.items()}
    return FoundTensors("model", rekeyed, origin, folders, aliases=shared, trained=list(map(_bare, trained)))


def _pipeline_lora(
    weights: TensorReader, names: dict[str, str], origin: Path, folders: list[Path], file: Path
) -> FoundTensors:
    # In shards, the names are those within the denoiser, and lack the part's prefix.
    has_parts = any(_bare(name).startswith(_PARTS) for name in names)
    part = denoiser_of(names) or (None if has_parts else "transformer")
    rekeyed = Rekeyed.of(weights, _adapter_keys(names, f"{part}." if part else ""))
    is_readable = file.suffix == ".safetensors" and not file_fault(file)
    metadata = (header_of(file).get("__metadata__") or {}) if is_readable else {}
    has_alpha = any(ADAPTER_KEY.search(name) for name in names)  # Before diffusers used peft, alpha was the rank.
    lacks_alpha = file != origin and has_alpha and LORA_SETTINGS not in metadata
    return FoundTensors("LoRA", rekeyed, origin, folders, metadata=metadata, lacks_alpha=lacks_alpha)


def _bare(name: str) -> str:
    """A name without what torch.compile, DDP, FSDP, TRL and peft put around a model."""
    return _LEADING.sub(r"\1", _WRAPPERS.sub("", name))


def _is_lora(names: Iterable[str]) -> bool:
    patterns = (ADAPTER_KEY, _KOHYA_KEY, re.compile(r"lora(_layer)?[_.](up|down)\."))
    return any(pattern.search(name) for name in names for pattern in patterns)


def _without_pipeline_wrapper(names: Mapping[str, str]) -> dict[str, str]:
    """Removes the module, of any name, in which a script holds a denoiser, its text encoders or kohya's network."""

    def inner(name: str) -> str:
        if PEFT_PREFIX in name or _bare(name).startswith(_PARTS + _BLOCKS):
            return name
        name = _bare(name)
        if not (wrapper := _AROUND_A_PART.match(name)):
            return name
        rest = name[wrapper.end() :]
        part = denoiser_of([rest])
        return f"{part}.{rest}" if part else rest

    unwrapped: dict[str, str] = {}
    for name, stored in names.items():
        if (first := unwrapped.setdefault(inner(name), stored)) != stored:
            raise UsageError(f"It holds the adapters of several models: {first} and {stored}.")
    is_pipelines = any(_KOHYA_KEY.match(name) or name.startswith(("unet.", "transformer.")) for name in unwrapped)
    return unwrapped if is_pipelines else dict(names)


def _is_of_a_pipeline(names: Collection[str]) -> bool:
    is_pefts = any(name.removeprefix("module.").startswith(PEFT_PREFIX) for name in names)
    return bool(denoiser_of(names)) or (not is_pefts and any(_OF_A_PIPELINE.match(_bare(name)) for name in names))


def denoiser_of(names: Collection[str]) -> str | None:
    """Returns "unet" or "transformer" if these are the names within such a denoiser."""
    return next((part for part, starts in _DENOISERS.items() if any(_bare(n).startswith(starts) for n in names)), None)


def _adapter_keys(names: Mapping[str, str], prefix: str) -> dict[str, str]:
    """Turns a map from live to stored names into one from peft's keys, which leave out the adapter's name."""
    owners = {name: found["name"] or found["whole"] for name in names if (found := _ADAPTER_NAME.search(name))}
    adapters = sorted(set(owners.values()))
    if len(adapters) > 1 and "default" not in adapters:
        raise UsageError(f"It holds several adapters ({some_of(adapters)}), and none is named default.")
    keys: dict[str, str] = {}
    for name, stored in names.items():
        if ".original_module." not in name and (len(adapters) < 2 or owners.get(name, "default") == "default"):
            key = _ADAPTER_NAME.sub(lambda found: found["tensor"] or "", _bare(name)).replace(".lora_layer.", ".lora.")
            key = prefix + re.sub(r"(?<=lora_magnitude_vector)\.weight$", "", key)
            if keys.setdefault(key, stored) != stored:
                raise UsageError(f"It holds the adapters of several models: {keys[key]} and {stored}.")
    return keys


def _adapter_part(names: Collection[str], settings: dict[str, Any] | None) -> list[str]:
    """The names that belong to the adapter, where a file may hold the base model's too."""
    if not any(_ADAPTER_NAME.search(name) for name in names):
        return list(names)
    lora_biases = {f"{layer}.base_layer.bias" for layer in adapted_layers(names)}
    bias = (settings or {}).get("bias")
    return [
        name
        for name in names
        if _ADAPTER_NAME.search(name)
        or (bias == "all" and name.endswith("bias"))
        or (bias == "lora_only" and name in lora_biases)
    ]


def adapter_settings(folders: list[Path]) -> dict[str, Any] | None:
    """The values of the nearest adapter_config.json, unless it is garbled."""
    files = (folder / ADAPTER_CONFIG for folder in folders)
    try:
        settings = json.loads(next(file for file in files if file.exists()).read_bytes())
    except (StopIteration, ValueError):
        return None
    return settings if isinstance(settings, dict) and "peft_type" in settings else None
