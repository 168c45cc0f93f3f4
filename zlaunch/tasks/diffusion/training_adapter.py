"""`model.training_adapter`: a frozen LoRA that undoes a denoiser's step distillation, in the loss alone.

It is no peft adapter, and changes no stored weight. So whatever saves or merges a result never sees it.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import huggingface_hub as hub
import torch
from torch import nn
from torch.nn import functional

from zlaunch.adapters.methods import ADAPTER, adapter_layers
from zlaunch.adapters.saved import ADAPTER_FILE, cached_values, read_diffusers_lora
from zlaunch.errors import UsageError, about, in_one_line, some_of
from zlaunch.hub import connection_error, explain_hub_error
from zlaunch.models.component import Component, placeholder
from zlaunch.noise_levels import LOW_NOISE
from zlaunch.progress import Progress
from zlaunch.spec import Spec, paths
from zlaunch.tasks.diffusion.family import DISTILLED_NAME, Family
from zlaunch.tensors.reader import LORA_FILE, WeightFiles, file_fault, is_finite, known_shapes

KEY = "model.training_adapter"
_DOWN = "training_adapter_down"
_UP = "training_adapter_up"
_ON_THE_HUB = re.compile(r"(?P<repo>\w[\w.-]{0,95}/\w[\w.-]{0,95})(/(?P<file>.+\.safetensors))?", re.ASCII)
_NO_LONGER_DISTILLED = re.compile(r"(?<![a-z])(de|un|non)[-_]?(distill|turbo)", re.IGNORECASE)


class TrainingAdapter:
    """Adds its update to the output of each of its layers, while it is on."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._is_on = True

    def added_to(self, denoiser: Component, values: Path) -> Component:
        """The denoiser with the adapter. Quantize it first, since that replaces layers.

        Its tensors are frozen parameters of the layers, so they are planned, partitioned and gathered with them.
        """
        source = WeightFiles(values.parent, (values.name,), exactly=True)
        origins = dict(denoiser.origins)
        for key, info in source.layout.items():
            name, _, tensor = key.rpartition(".")
            layer = denoiser.module.get_submodule(name)
            layer.register_parameter(tensor, placeholder(info.shape, self._dtype))
            origins[getattr(layer, tensor)] = key
            if tensor == _UP:
                layer.register_forward_hook(self._add_update)
        return replace(
            denoiser, origins=origins, read=lambda at: (source if at in source.layout else denoiser).read(at)
        )

    @contextmanager
    def off(self) -> Iterator[None]:
        self._is_on = False
        try:
            yield
        finally:
            self._is_on = True

    def _add_update(self, layer: nn.Module, inputs: tuple[torch.Tensor], output: torch.Tensor) -> torch.Tensor:
        if not self._is_on:
            return output
        down, up = getattr(layer, _DOWN), getattr(layer, _UP)
        return output + functional.linear(functional.linear(inputs[0].to(down.dtype), down), up).to(output.dtype)


def find_training_adapter(spec: Spec, family: Family, progress: Progress) -> Path | None:
    """The adapter's file or folder, which it downloads. A distilled base that has none gets a note."""
    if not (place := spec.model.training_adapter):
        _note_if_distilled(spec, family, progress)
        return None
    with about(KEY):
        if LOW_NOISE in family.denoisers:
            raise UsageError("it fits one denoiser, and this model has two. Remove it.")
        if not paths.exists(place):
            return _downloaded(place, progress)
        path = Path(place)
        if path.is_dir() and not (path / ADAPTER_FILE).exists():
            return path / _only_file(place, [file.name for file in sorted(path.iterdir())])
        return path.parent if path.name == ADAPTER_FILE else path


def read_training_adapter(family: Family, path: Path) -> dict[str, str]:
    """Its digest, and a cache file of its matrices by layer. The scale is folded into them."""
    with about(KEY):
        if path.is_file() and path.suffix != ".safetensors":
            raise UsageError(f"{path} is no .safetensors file. Give one.")
        if fault := file_fault(path / ADAPTER_FILE if path.is_dir() else path):
            raise UsageError(fault)
        models = read_diffusers_lora(family.base, path)
        if others := models.keys() - {family.denoiser}:
            raise UsageError(f"it also adapts the {min(others)}. Give a LoRA of the {family.denoiser} alone.")
        values = {}
        for name, layer in adapter_layers(models[family.denoiser].module).items():
            is_linear = isinstance(layer.get_base_layer(), nn.Linear)
            if not is_linear or not hasattr(layer, "lora_A") or layer.lora_variant or layer.lora_bias[ADAPTER]:
                raise UsageError(f"it must be a plain LoRA of linear layers, and is something else on {name}.")
            values[f"{name}.{_DOWN}"] = layer.lora_A[ADAPTER].weight.detach().float()
            values[f"{name}.{_UP}"] = layer.lora_B[ADAPTER].weight.detach().float() * layer.scaling[ADAPTER]
        if not all(map(is_finite, values.values())):
            raise UsageError(f"{path} has NaN or infinity. Download it again.")
    return cached_values(values)


def _downloaded(place: str, progress: Progress) -> Path | None:
    """A plan downloads no weights, so it gets None for a file that is not in the hub's cache."""
    if not (found := _ON_THE_HUB.fullmatch(place)) or not paths.is_hub_id(found["repo"]):
        raise UsageError(f"there is no {place}. Give a file, a folder, or `owner/repository/file.safetensors`.")
    repo = found["repo"]
    network_error = connection_error(repo, "model")
    try:
        name = found["file"] or _only_file(place, _cached_files(repo) if network_error else hub.list_repo_files(repo))
        if known_shapes() and not isinstance(hub.try_to_load_from_cache(repo, name), str):
            progress.note(f"{KEY} is not downloaded, so its weights are not counted.")
            return None
        progress.stage(f"Fetching {place}")
        return Path(hub.hf_hub_download(repo, name, local_files_only=bool(network_error)))
    except UsageError:
        raise
    except Exception as error:
        cause = f"{place} is no file here, and can't be fetched from the Hugging Face Hub ({in_one_line(error)})."
        raise explain_hub_error(network_error or error, repo, "model", KEY) or UsageError(cause) from error


def _cached_files(repo: str) -> list[str]:
    return [path.name for path in Path(hub.snapshot_download(repo, allow_patterns=[], local_files_only=True)).iterdir()]


def _only_file(place: str, names: list[str]) -> str:
    files = [name for name in names if name.endswith(".safetensors")]
    if not files:
        raise UsageError(f"{place} has no .safetensors file.")
    if len(files) > 1 and LORA_FILE not in files:
        raise UsageError(f"{place} has several files: {some_of(files)}. Name one, such as {place}/{files[-1]}.")
    return LORA_FILE if LORA_FILE in files else files[0]


def _note_if_distilled(spec: Spec, family: Family, progress: Progress) -> None:
    place = spec.model.denoiser_path
    snapshot = paths.HUB_SNAPSHOT.search(place)
    path = Path(place).parent if Path(place).name == family.denoiser else Path(place)
    name = f"{snapshot['repo'] if snapshot else ''} {path.name}"
    if _NO_LONGER_DISTILLED.search(name):
        return
    if sign := "config" if family.distilled_sampling(family.base) else DISTILLED_NAME.search(name) and "name":
        progress.note(
            f"By its {sign}, this base is step-distilled. Training wears that away, and images of a few steps turn "
            f"blurry. Set {KEY} to a de-distilling LoRA made for it, or train its undistilled version."
        )
