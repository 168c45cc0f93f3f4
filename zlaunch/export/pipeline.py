"""A whole diffusers pipeline, for `DiffusionPipeline.from_pretrained`."""

import itertools
import json
from collections.abc import Collection, Mapping
from pathlib import Path

import torch
from diffusers import DiffusionPipeline

from zlaunch.adapters.methods import adapter_layers
from zlaunch.adapters.saved import Merge
from zlaunch.errors import UsageError
from zlaunch.export.base_loading import Code
from zlaunch.export.model import ModelFormat, TrainedModel
from zlaunch.export.result import STOCK_LOADER, Format, Loader
from zlaunch.models.pipeline import MODEL_INDEX, Conversion, PipelineFolder
from zlaunch.models.side_files import copy_files
from zlaunch.models.stored import StoredModel
from zlaunch.tensors.reader import TensorStream, UnreadableWeights, WeightFiles, streamed
from zlaunch.tensors.writer import VerificationError

# Given no type, diffusers loads its models in fp32 and transformers keeps the stored one, and such a mix can't draw.
IN_ONE_TYPE = {"dtype": Code("torch.float32")}
PIPELINE_LOADER = Loader("diffusers", "DiffusionPipeline", variable="pipeline", options=IN_ONE_TYPE)


class PipelineFormat(Format):
    """Writes each of a pipeline's models in its own format, beside the files of `source` that match `settings`."""

    kind = "pipeline"
    library = "diffusers"
    checks = STOCK_LOADER

    def __init__(self, parts: Mapping[str, Format], source: Path, settings: list[str]) -> None:
        self.layout = {f"{name}.{key}": info for name, part in parts.items() for key, info in part.layout.items()}
        self._parts = parts
        self._source = source
        self._settings = settings

    def write(self, folder: Path, values: TensorStream) -> None:
        """`values` are named `part.parameter`, and come part by part. A part may get none."""
        copy_files(self._source, folder, self._settings)
        for name in self._parts:
            (folder / name).mkdir(exist_ok=True)
        unwritten = dict(self._parts)
        for name, group in itertools.groupby(values, key=lambda item: item[0].partition(".")[0]):
            unwritten.pop(name).write(folder / name, ((key.partition(".")[2], value) for key, value in group))
        for name, part in unwritten.items():
            part.write(folder / name, ())

    def check_stock_loader(self, folder: Path) -> dict[str, object]:
        return {name: part.check_stock_loader(folder / name) for name, part in self._parts.items()}

    def loading(self, path: Path) -> list[str]:
        return ["import torch", *PIPELINE_LOADER.lines(path)]


class TrainedPipeline(PipelineFormat):
    """The base pipeline, with new values for the `changed` names of some parts. The others leave as they came."""

    def __init__(
        self,
        base: PipelineFolder,
        models: Mapping[str, StoredModel],
        changed: Mapping[str, Collection[str]],
        precision: str,
        trained_in: str | None = None,
    ) -> None:
        # A plain copy of these parts would keep their quantization, or lack the prefix of their keys.
        prefixed = [name for name in base.weight_names() if Conversion.of(base.folder / name).prefix]
        others = [name for name in (*base.quantized_parts(), *prefixed) if name not in models]
        models = {**models, **{name: base.model(name, torch.float32) for name in others}}
        parts: dict[str, Format] = {
            name: TrainedModel(model, changed.get(name, ()), precision if name in changed else "auto", trained_in)
            for name, model in models.items()
        }
        # A bystander, such as a safety checker, is never loaded, and is part of the result all the same.
        self._bystanders = {name: _bystander(base, name) for name in base.weight_names() if name not in models}
        for name, source in self._bystanders.items():
            parts[name] = ModelFormat(base.weight_names()[name][0], source.layout, verbatim=source.layout)
        settings = [path for path in base.side_files_of(base.parts) if ".index." not in Path(path).name]
        super().__init__(parts, base.folder, settings)
        self._base = base

    def write(self, folder: Path, values: TensorStream) -> None:
        copied = ((f"{name}.{key}", value) for name, part in self._bystanders.items() for key, value in streamed(part))
        super().write(folder, itertools.chain(values, copied))
        renames_tokenizer = self._base.repairs.renames_tokenizer
        if self._base.is_misnamed or renames_tokenizer:
            index = json.loads((folder / MODEL_INDEX).read_bytes()) | {"_class_name": self._base.class_name}
            index |= {"tokenizer": self._base.parts["tokenizer"]} if renames_tokenizer else {}
            (folder / MODEL_INDEX).write_text(json.dumps(index, indent=2) + "\n")

    def check_stock_loader(self, folder: Path) -> dict[str, object]:
        models = super().check_stock_loader(folder)
        try:
            DiffusionPipeline.from_pretrained(folder, **models)
        except (OSError, ValueError) as error:
            raise VerificationError(f"DiffusionPipeline.from_pretrained says: {error}") from error
        return models

    def loading(self, path: Path) -> list[str]:
        return [*super().loading(path), *self._base.repairs.lines]


class MergedPipeline(TrainedPipeline):
    """The base pipeline, with the adapters on `models` folded in. It has its values, and takes none."""

    kind = "merged pipeline"

    def __init__(self, base: PipelineFolder, models: Mapping[str, StoredModel], precision: str) -> None:
        layers = {name: adapter_layers(model.module).values() for name, model in models.items()}
        self._merges = {name: Merge(models[name], layers[name]) for name in models if layers[name]}
        super().__init__(base, models, {name: merge.changed for name, merge in self._merges.items()}, precision)

    def write(self, folder: Path, values: TensorStream) -> None:
        merged = ((f"{name}.{key}", value) for name, merge in self._merges.items() for key, value in merge.values())
        super().write(folder, merged)


def _bystander(base: PipelineFolder, name: str) -> WeightFiles:
    try:
        return WeightFiles(base.folder / name, base.weight_names()[name])
    except (UnreadableWeights, OSError) as error:
        raise UsageError(
            f"the result is a whole pipeline, and the {name} of {base.folder} can't be read: {error}. "
            "Download it, or take it out of model_index.json.",
            "model.path",
        ) from error
