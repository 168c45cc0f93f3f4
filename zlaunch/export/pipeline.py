"""A whole pipeline, written into a folder and checked there."""

import itertools
from collections.abc import Collection, Mapping
from pathlib import Path

from diffusers import DiffusionPipeline

from zlaunch.errors import UsageError
from zlaunch.export.model import ModelExport
from zlaunch.models.pipeline import SETTINGS, PipelineFolder
from zlaunch.models.side_files import copy_files, files_in
from zlaunch.models.stored import Stored
from zlaunch.tensors.stream import Layout, Source, Stream, UnreadableWeights, streamed
from zlaunch.tensors.writer import VerificationError, verify_tensors, write_tensors


class PipelineExport:
    """The base pipeline, with new values for the `changed` names of some parts. The others leave as they came."""

    def __init__(
        self,
        base: PipelineFolder,
        models: Mapping[str, Stored],
        changed: Mapping[str, Collection[str]],
        dtype: str,
        trained_in: str | None = None,
    ) -> None:
        self._base = base
        self._exports = {
            name: ModelExport(
                model,
                changed.get(name, ()),
                dtype if name in changed and dtype != "auto" else model.stored_precision,
                trained_in,
            )
            for name, model in models.items()
        }
        self._unchanged = [name for name in models if name not in changed]
        # Such as a safety checker: never loaded, and part of the result all the same.
        self._bystanders = {name: self._source(name) for name in base.weight_names() if name not in models}
        layouts = {name: part.layout for name, part in (self._exports | self._bystanders).items()}
        self.layout: Layout = {f"{name}.{key}": info for name, own in layouts.items() for key, info in own.items()}

    def write(self, folder: Path, values: Stream) -> None:
        """`values` are named `part.parameter`, and come part by part."""
        base = self._base
        settings = [path.relative_to(base.folder) for path in files_in(base.folder, SETTINGS)]
        wanted = [path for path in settings if path.parent.name in ("", *base.parts) and ".index." not in path.name]
        copy_files(base.folder, folder, map(str, wanted))
        for name, own in itertools.groupby(values, key=lambda item: item[0].partition(".")[0]):
            self._exports[name].write(folder / name, ((key.partition(".")[2], value) for key, value in own))
        for name in self._unchanged:
            self._exports[name].write(folder / name, ())
        for name, source in self._bystanders.items():
            path = folder / name / base.weight_names()[name][0]
            path.parent.mkdir(exist_ok=True)
            checksums = write_tensors(path, source.layout, streamed(source))
            verify_tensors(path, source.layout, checksums, source.layout)

    def check_stock_loader(self, folder: Path) -> None:
        models = {name: export.check_stock_loader(folder / name) for name, export in self._exports.items()}
        try:
            DiffusionPipeline.from_pretrained(folder, **models, **dict.fromkeys(self._bystanders))
        except (OSError, ValueError) as error:
            raise VerificationError(f"DiffusionPipeline.from_pretrained says: {error}") from error

    def _source(self, name: str) -> Source:
        try:
            return Source(self._base.folder / name, self._base.weight_names()[name])
        except (UnreadableWeights, OSError) as error:
            raise UsageError(
                f"the result is a whole pipeline, and the {name} of {self._base.folder} can't be read: {error}. "
                "Download it, or take it out of model_index.json.",
                "model.path",
            ) from error
