"""What examining a path finds, and what a user may ask of an export."""

import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import torch

from zlaunch.adapters.saved import ADAPTER_CONFIG, ADAPTER_FILE, LORA_KEY, PEFT_PREFIX
from zlaunch.errors import UsageError, some_of
from zlaunch.tensors.checkpoint import Checkpoint
from zlaunch.tensors.foreign import dcp_files, shard_files
from zlaunch.tensors.stream import DIFFUSERS_FILES, LORA_FILE, MODEL_FILES, Weights, index_name

# MERGED rescue.keys: From the names that tensors had in a live, wrapped model to the keys that the stock loaders
# expect.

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


KINDS = {"model": "model", "adapter": "peft adapter", "LoRA": "LoRA for a diffusion pipeline"}


@dataclass
class FoundTensors:
    """Sound weights, under the keys that they should have."""

    kind: Literal["model", "adapter", "LoRA"]  # an adapter is peft's, and a LoRA is a pipeline's
    weights: Rekeyed
    origin: Path
    homes: list[Path]  # where its config and tokenizer may lie, nearest first
    settings: dict[str, Any] | None = None  # adapter_config.json
    metadata: dict[str, str] = field(default_factory=dict)  # of a LoRA's file
    aliases: dict[str, str] = field(default_factory=dict)  # other names of its tensors
    trained: list[str] = field(default_factory=list)  # of a model, where its shards say so
    lacks_alpha: bool = False
    extras: Rekeyed | None = None  # what lay outside the model, such as a value head
    embeddings: Rekeyed | None = None  # frozen ones, which an adapter needs if tokens were added

    @property
    def described(self) -> str:
        return f"{KINDS[self.kind]} with {len(self.weights.layout):,} tensors"

    def home_of(self, name: str) -> Path | None:
        return next((home for home in self.homes if any(home.glob(name))), None)


@dataclass
class Pipeline:
    folder: Path
    parts: dict[str, FoundTensors]
    lost: list[str]  # the parts that have to come from the base


Recoverable = FoundTensors | Pipeline | Checkpoint


def origin_of(remedy: Recoverable) -> Path:
    return remedy.origin if isinstance(remedy, FoundTensors) else remedy.folder


@dataclass
class Finding:
    what: str
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    remedy: Recoverable | None = None  # what an export would read; None where the weights are gone
    needs: dict[str, str] = field(default_factory=dict)  # the options that the export needs, each with the reason
    loads: bool = False  # whether the stock loader takes it as it is
    listed: FoundTensors | None = None  # what its file holds, sound or not
    read: set[Path] = field(default_factory=set)  # the files on which this is the last word, resolved
    unread: list[Path] = field(default_factory=list)  # where no sound weights were found: what else may hold some

    def recover_from(self, other: "Finding") -> None:
        self.remedy, self.needs = other.remedy, other.needs
        self.notes += other.notes

    def include(self, part: "Finding", name: str) -> None:
        self.problems += [f"{name}: {problem}" for problem in part.problems]
        self.read |= part.read


@dataclass(frozen=True)
class Options:
    merge: bool = False
    base: str | None = None
    dtype: str = "auto"
    alpha: float | None = None
    trust_remote_code: bool = False
    no_ema: bool = False


# MERGED rescue.folders: Where other tools put things.

USUAL_NAMES = (ADAPTER_FILE, "adapter_model.bin", LORA_FILE, "pytorch_lora_weights.bin", *MODEL_FILES, *DIFFUSERS_FILES)
FSDP_FILE = "pytorch_model_fsdp.bin"
_SUBFOLDERS = ("adapter_model", "unet", "transformer")
SHARD_NAME = re.compile(r"-[0-9]{5}-of-([0-9]{5})\.")


def holds_a_save(folder: Path) -> bool:
    home = homes_of(folder)[0]
    has_config = any((home / name).exists() for name in (ADAPTER_CONFIG, "config.json"))
    return bool(
        has_config or any(file_sets(home)) or tags(folder) or fsdp_states(folder) or numbered_checkpoints(folder)
    )


def file_sets(folder: Path) -> Iterator[list[str]]:
    """Each group of files that should be whole weights, in the order in which the stock loaders look."""
    for name in USUAL_NAMES:
        if (folder / name).is_file() or (folder / name).is_symlink():
            yield [name]
        stem, suffix = name.rsplit(".", 1)
        counts = {found[1] for path in folder.glob(f"{stem}-*.{suffix}") if (found := SHARD_NAME.search(path.name))}
        if listed := _indexed(folder / index_name(name)):
            yield listed
        elif len(counts) == 1 and int(count := min(counts)):
            yield [f"{stem}-{number:05}-of-{count}.{suffix}" for number in range(1, int(count) + 1)]


def tags(folder: Path) -> list[Path]:
    """The folders of DeepSpeed's shards: the one that `latest` names, and then the newest first."""
    found, named = [path for path in folder.glob("*/") if shard_files(path)], latest(folder)
    return sorted(found, key=lambda tag: (tag.name == named, step_of(tag), tag.name), reverse=True)


def fsdp_states(folder: Path) -> list[Path]:
    """The model's, newest first. accelerate numbers the states of further models from 1."""
    sharded = [path for path in folder.glob("*/") if dcp_files(path) and not re.search("optim|fsdp_[1-9]", path.name)]
    return [*folder.glob(FSDP_FILE), *sorted(sharded, key=step_of, reverse=True)]


def latest(folder: Path) -> str | None:
    return (folder / "latest").read_text("utf-8-sig", "replace").strip() if (folder / "latest").is_file() else None


def numbered_checkpoints(folder: Path) -> list[Path]:
    """The `checkpoint-N` folders of a Trainer or a diffusers script, newest first."""
    return sorted(filter(_is_checkpoint, folder.glob("checkpoint-*/")), key=step_of, reverse=True)


def step_of(folder: Path) -> int:
    return int((re.findall(r"[0-9]+", folder.name) or [0])[-1])


def homes_of(folder: Path) -> list[Path]:
    """Where its files lie, and then where else its config may: older Trainers write that at the end, one level up."""
    if not any(file_sets(folder)):
        folder = next((folder / name for name in _SUBFOLDERS if any((folder / name).glob("*"))), folder)
    outer = checkpoint_around(folder)
    return list(dict.fromkeys([folder, outer, *([outer.resolve().parent] if _is_checkpoint(outer.resolve()) else [])]))


def checkpoint_around(folder: Path) -> Path:
    """Save hooks put their files in a subfolder, beside DeepSpeed's."""
    return folder.resolve().parent if folder.resolve().name in _SUBFOLDERS else folder


def _is_checkpoint(folder: Path) -> bool:
    return bool(re.fullmatch(r"checkpoint-[0-9]+", folder.name))


def adapter_settings(homes: list[Path]) -> dict[str, Any] | None:
    try:
        settings = json.loads(next(h / ADAPTER_CONFIG for h in homes if (h / ADAPTER_CONFIG).exists()).read_bytes())
    except (StopIteration, ValueError):
        return None
    return settings if isinstance(settings, dict) and "peft_type" in settings else None


def _indexed(index: Path) -> list[str]:
    try:
        return sorted({Path(name).name for name in json.loads(index.read_bytes())["weight_map"].values()})
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return []
