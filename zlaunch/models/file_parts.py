"""Finds a pipeline's parts in a single file, and converts each to diffusers' folder, one tensor at a time.

This file's digest is part of a conversion's name, so it holds nothing else.
"""

import json
import math
import pickle
import re
import zipfile
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from huggingface_hub import split_state_dict_into_shards_factory
from transformers import PreTrainedModel

from zlaunch.errors import UsageError, some_of
from zlaunch.files import atomic_write
from zlaunch.models.float8 import SCALE, is_quantized, unknown_quantization, weights_and_scales
from zlaunch.models.naming import TransformersNaming, diffusers_naming
from zlaunch.models.original_keys import CONTROLNET_PREFIX, DENOISER_PREFIX, Change, Fused, comfyui_key, original_keys
from zlaunch.models.pipeline import PipelineFolder
from zlaunch.noise_levels import LOW_NOISE
from zlaunch.spec.paths import CHECKPOINT_SUFFIXES
from zlaunch.spec.schema import CONTROLNET, DENOISERS
from zlaunch.tensors.reader import (
    FP8_DTYPES,
    PICKLE_SUFFIXES,
    PRECISIONS,
    TensorInfo,
    UnreadableWeights,
    WeightFiles,
    WeightLayout,
    cast_layout,
    file_fault,
    index_name,
)
from zlaunch.tensors.writer import write_tensors

_DENOISER_PREFIXES = re.compile(rf"{re.escape(DENOISER_PREFIX)}|diffusion_model\.|model\.model\.")
_DENOISERS = (*DENOISERS, LOW_NOISE)
_PREFIXES = {"vae": re.compile(r"first_stage_model\.|vae\."), CONTROLNET: re.compile(re.escape(CONTROLNET_PREFIX))}
_ENCODER_PREFIXES = re.compile(
    r"(cond_stage_model|conditioner\.embedders\.\d+|text_encoders\.\w+)\.(transformer|model)\."
)
_NO_WEIGHTS = re.compile(r"(position_ids|logit_scale|spiece_model|tekken_model)$")
_LIKE_A_SCALE = re.compile(r"weight[._]+scale|scale_weight")
_HEAD = "lm_head.weight"
_PROJECTION = "text_projection.weight"
_SHARD_SIZE = "10GB"  # diffusers' own
_MAPPED_BYTES = 1 << 28


class SingleFile:
    """A .safetensors file, or a pickle of plain weights. One that is not on this machine is known by its `layout`."""

    def __init__(self, path: Path, layout: WeightLayout | None = None) -> None:
        self.path = path
        self.is_pickle = path.suffix.lower() in PICKLE_SUFFIXES
        self._unpickled: dict[str, torch.Tensor] = {}
        self._touched = 0
        self.layout = self._list() if layout is None else layout

    def read(self, key: str) -> torch.Tensor:
        if not self.is_pickle:
            return self._files.read(key)
        # The pages of a mapping count against this process until it is closed.
        if self._touched > _MAPPED_BYTES and zipfile.is_zipfile(self.path):
            self._unpickle()
        self._touched += self.layout[key].nbytes
        return self._unpickled[key].detach().clone()

    def under(self, prefix: str) -> WeightLayout:
        return {key.removeprefix(prefix): info for key, info in self.layout.items() if key.startswith(prefix)}

    def prefixes(self, part: str) -> list[str]:
        """Those under which the file has parts of this kind."""
        pattern = _DENOISER_PREFIXES if part in _DENOISERS else _PREFIXES.get(part, _ENCODER_PREFIXES)
        return sorted({found[0] for found in map(pattern.match, self.layout) if found})

    def _list(self) -> WeightLayout:
        if not self.path.name.lower().endswith(CHECKPOINT_SUFFIXES + PICKLE_SUFFIXES + (".sft",)):
            raise UsageError(f"{self.path} is neither .safetensors nor .ckpt. Give one of those: GGUF is not read.")
        if fault := file_fault(self.path):
            raise UsageError(fault)
        try:
            if not self.is_pickle:
                self._files = WeightFiles(self.path.parent, (self.path.name,), exactly=True, allows_fp8=True)
                return self._files.layout
            self._unpickle()
        except UnreadableWeights as error:
            raise UsageError(f"{self.path} can't be loaded: {error}.") from error
        except (
            pickle.UnpicklingError,
            EOFError,
            RuntimeError,
            AttributeError,
            LookupError,
            ValueError,
            TypeError,
        ) as error:
            fix = "Download it again, as .safetensors."
            raise UsageError(f"{self.path} is cut short, or holds more than plain weights. {fix}") from error
        return {key: TensorInfo.of(value) for key, value in self._unpickled.items()}

    def _unpickle(self) -> None:
        stored = torch.load(self.path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(self.path))
        while "state_dict" in stored:
            stored = stored["state_dict"]
        if isinstance(stored.get("module"), dict):  # as HunyuanVideo's makers save it
            stored = stored["module"]
            if any(value.dtype in FP8_DTYPES.values() for value in stored.values()):
                raise UsageError(f"{self.path} is in fp8, with its scales in another file. Give the 16-bit one.")
        self._unpickled = {str(key): value for key, value in stored.items() if isinstance(value, torch.Tensor)}
        self._touched = 0


class _Reading(NamedTuple):
    """One way to read a model from a file: under a `prefix`, and with the library's keys or the `original` ones."""

    prefix: str
    is_original: bool
    stored: WeightLayout
    places: dict[str, Fused]  # by the key that the file would have

    @property
    def found(self) -> dict[str, Fused]:
        return {key: fused for key, fused in self.places.items() if key in self.stored}

    @property
    def misfits(self) -> list[str]:
        def fits(shape: tuple[int, ...], fused: Fused) -> bool:
            if fused.change is Change.CONVOLUTION:  # It may be of one pixel in any number of dimensions.
                return shape[:2] == fused.info.shape[:2] and math.prod(shape[2:]) == 1
            return shape == fused.info.shape

        return [key for key, fused in self.found.items() if not fits(self.stored[key].shape, fused)]

    @property
    def merit(self) -> tuple[int, int]:
        """How many of the model's tensors it has in the right shape, and how many at all."""
        sizes = {key: len(fused.parts) for key, fused in self.found.items()}
        return sum(sizes.values()) - sum(sizes[key] for key in self.misfits), sum(sizes.values())


class FilePart:
    """One part of a pipeline in a single file. It lists and reads its tensors under the model's own names.

    Weights in fp8 stay so, with their scales. With `has_one_dtype`, all get the usual 16 or 32 bits among them.
    """

    def __init__(self, file: SingleFile, base: PipelineFolder, name: str, has_one_dtype: bool = False) -> None:
        self.file = file
        self.name = name
        self.module = base.weightless(name)
        self._base = base
        self._wanted = {name: TensorInfo.of(tensor) for name, tensor in self.module.state_dict().items()}
        self._table = self._original_keys()
        self._reading = reading = max(self._readings(), key=lambda one: one.merit)
        self._has_one_dtype = has_one_dtype
        self.prefix = reading.prefix
        self.fitting, self.named = reading.merit

    def check(self) -> list[str]:
        """Settles `layout`, or refuses the file. Returns what the user should know."""
        reading = self._reading
        path = self.file.path
        weights, self._scales = weights_and_scales(reading.stored, path)
        self._found = found = reading.found
        self._check_shapes()
        self._keys = {name: key for key, fused in found.items() for name in fused.parts}
        layout = {name: found[key].parts[name]._replace(dtype=weights[key].dtype) for name, key in self._keys.items()}
        notes = list(self._fill_in(layout))
        self.layout = {name: layout[name] for name in self.module.state_dict() if name in layout}
        if self._has_one_dtype and not self._scales:
            counts = Counter(info.dtype for info in weights.values())
            self.layout = cast_layout(self.layout, max(PRECISIONS.values(), key=lambda dtype: counts[dtype]))
        for name, key in self._keys.items():
            if scale := self._scales.get(key):
                rows = layout[name].shape[:1] if math.prod(reading.stored[scale].shape) > 1 else ()
                self.layout[name.removesuffix(".weight") + SCALE] = TensorInfo(rows, torch.float32)
        self.unused = [key for key in weights if key not in found and not _NO_WEIGHTS.search(key)]
        # A scale that has another name must not pass for a spare weight.
        if is_quantized(weights) and (scales := list(filter(_LIKE_A_SCALE.search, self.unused))):
            raise unknown_quantization(path, scales[0])
        if self.name.startswith("transformer") and (
            layers := [key for key in self.unused if len(weights[key].shape) > 1]
        ):
            raise UsageError(f"{path} has {some_of(layers, 3)}, which this transformer has no place for. {self._fix}")
        if self.name == CONTROLNET and "difference" in self.file.layout:
            raise UsageError(f"{path} holds differences from a UNet's weights. Give a whole ControlNet.")
        if self.name == CONTROLNET and self.unused:
            raise UsageError(f"{path} has {some_of(self.unused, 3)}, which a plain ControlNet lacks. {self._fix}")
        if self.unused and not self.is_verbatim:  # Otherwise the model finds them itself.
            notes.append(f"The {self.name} does not use these weights of {path}: {some_of(self.unused, 3)}.")
        return notes

    @property
    def is_verbatim(self) -> bool:
        """Whether the file can stand in the part's folder as it is."""
        is_changed = self._reading.is_original or self._has_one_dtype or self._is_unprojected
        return not (self.prefix or self.file.is_pickle or is_changed)

    @property
    def suits_diffusers(self) -> bool:
        """Whether `from_single_file` is sure to give the same. For most classes it assumes the published sizes."""
        if isinstance(self.module, PreTrainedModel):
            return self.prefix.startswith(("cond_stage_model.", "conditioner."))
        is_whole = not self.prefix and self._reading.stored.keys() == self.layout.keys()
        has_prefix = self.prefix == DENOISER_PREFIX or self.name == "vae"
        is_known = type(self.module).__name__ in ("AutoencoderKL", "UNet2DConditionModel")
        return is_known and (is_whole or (self._reading.is_original and has_prefix))

    def read(self, name: str) -> torch.Tensor:
        if name == _PROJECTION and self._is_unprojected:
            return torch.eye(*self.layout[name].shape)
        if not name.endswith(SCALE):
            key = self._keys[name]
            return self._found[key].split(self.file.read(self.prefix + key))[name]
        weight = name.removesuffix(SCALE) + ".weight"
        key = self._keys[weight]
        scale = self.file.read(self.prefix + self._scales[key]).flatten()
        if len(scale) == 1:
            return scale[0]
        return self._found[key].split(scale[:, None].expand(self._reading.stored[key].shape))[weight][:, 0]

    def save(self, folder: Path) -> None:
        """Writes the very bytes that `save_pretrained` would, since a stored run knows its base by their digest."""
        file = Path(self._base.weight_names()[self.name][0])
        shards = split_state_dict_into_shards_factory(
            self.layout,
            get_storage_size=lambda info: info.nbytes,
            filename_pattern=f"{file.stem}{{suffix}}{file.suffix}",
            max_shard_size=_SHARD_SIZE,
        )
        for shard, names in shards.filename_to_tensors.items():
            layout = {name: self.layout[name] for name in sorted(names)}
            write_tensors(folder / shard, layout, ((name, self.read(name)) for name in layout), math.inf)
        if shards.is_sharded:
            write_index(folder / file, {"metadata": shards.metadata, "weight_map": shards.tensor_to_filename})

    @property
    def _fix(self) -> str:
        if self.name == CONTROLNET:
            return "Give one of this base that is no union, or its diffusers folder, whose config has its sizes."
        if self.name in _DENOISERS and not self._table:
            return f"Give a {type(self.module).__name__} that fits this pipeline, with diffusers' keys."
        return f"Give a {self.name} that fits this pipeline, or the pipeline that this one was made for."

    @property
    def _is_unprojected(self) -> bool:
        """SD3 does not project CLIP-L's output. diffusers' class does, and so gets the identity."""
        is_clip_l = self._base.class_name == "StableDiffusion3Pipeline" and self.name == "text_encoder"
        return is_clip_l and (bool(self.prefix) or _PROJECTION not in self._reading.found)

    def _original_keys(self) -> dict[str, Fused]:
        kind = type(self.module).__name__
        if kind.startswith("CLIP"):
            kind = "OpenCLIP"
        elif kind == "UMT5EncoderModel":
            kind = "WanT5"
        elif isinstance(self.module, PreTrainedModel):  # transformers knows the original keys of its other models.
            return {}
        return original_keys(kind, self._wanted) or {}

    def _readings(self) -> Iterator[_Reading]:
        is_encoder = isinstance(self.module, PreTrainedModel)
        for prefix in [*self.file.prefixes(self.name), ""]:
            stored = self.file.under(prefix)
            naming = TransformersNaming(self.module, stored) if is_encoder else diffusers_naming(self.module, stored)
            keys = {name: next(iter(group.patterns)) for name, group in naming.groups.items() if not group.converter}
            own = {keys.get(name, name): Fused({name: info}) for name, info in self._wanted.items()}
            yield _Reading(prefix, False, stored, own)
            if self._table:
                original = {self._as_spelt(key, stored): fused for key, fused in self._table.items()}
                yield _Reading(prefix, True, stored, original)

    def _as_spelt(self, key: str, stored: WeightLayout) -> str:
        """ComfyUI saves the keys of its own model, and the `scale` of a norm as its `weight`."""
        own = comfyui_key(type(self.module).__name__, key)
        return next((one for one in (re.sub(r"\.scale$", ".weight", own), own) if one in stored), key)

    def _check_shapes(self) -> None:
        reading = self._reading
        if not self.named:
            raise UsageError(
                f"{self.file.path} holds no {self.name} for this pipeline, which has a {type(self.module).__name__}. "
                f"Its keys are such as {some_of(self.file.layout, 2) or 'none'}. {self._fix}"
            )
        for key in reading.misfits:
            raise UsageError(
                f"{self.prefix}{key} has the shape {reading.stored[key].shape} in {self.file.path}, and the "
                f"{self.name}'s config makes it {reading.places[key].info.shape}. {self._fix}"
            )

    def _fill_in(self, layout: WeightLayout) -> Iterator[str]:
        """Refuses a file that lacks a weight, unless no image depends on it."""
        aliases = defaultdict(list)
        for name, tensor in self.module.state_dict(keep_vars=True).items():
            aliases[tensor].append(name)
        missing = {names[0]: tensor for tensor, names in aliases.items() if not layout.keys() & set(names)}
        if self._is_unprojected:
            shape = tuple(self.module.get_parameter(_PROJECTION).shape)
            layout[_PROJECTION] = TensorInfo(shape, next(iter(layout.values())).dtype)
            missing.pop(_PROJECTION, None)
            yield f"The {self.name} of {self.file.path} gets the identity as its projection, as SD3 was trained."
        if missing.pop(_HEAD, None) is not None:
            yield f"{self.file.path} has no {_HEAD}. No image depends on it, and a whole pipeline gets a random one."
        if lacking := [self.prefix + key for key, fused in self._reading.places.items() if missing.keys() & fused.keys]:
            raise UsageError(f"{self.file.path} lacks {some_of(lacking, 3)} of the {self.name}. {self._fix}")


def write_index(file: Path, index: Mapping[str, Any]) -> None:
    """Writes the index of the shards that stand for `file`."""
    with atomic_write(file.with_name(index_name(file.name))) as draft:
        draft.write_text(json.dumps(index, indent=2) + "\n")
