"""Writes a whole model or pipeline from rescued tensors."""

from pathlib import Path

import torch

from zlaunch.errors import UsageError, some_of
from zlaunch.export.result import READ_BACK, Result
from zlaunch.models.download import fetch_settings, fetch_weights
from zlaunch.models.side_files import CODE_FILES, MODEL_SETTINGS, TOKENIZER_FILES, amend_config, copy_files
from zlaunch.progress import Progress
from zlaunch.rescue.architecture import Architecture, RemoteCode, UnknownArchitecture
from zlaunch.rescue.base import base_of, fetched, required
from zlaunch.rescue.examine import examine_saved
from zlaunch.rescue.finding import FoundTensors, Options, Pipeline, Rekeyed
from zlaunch.rescue.sources import may_be_infinite, unwrap_model
from zlaunch.spec import paths
from zlaunch.spec.schema import ModelSpec
from zlaunch.tensors.stream import MODEL_FILES, PRECISIONS, Layout, Source, UnreadableWeights, size_of, streamed
from zlaunch.tensors.writer import rounded_without_start, staged, verify_tensors, write_tensors

# MERGED rescue.results: How an export describes what it wrote.


def result_of(path: Path, kind: str, layout: Layout, verified: list[str], python: str) -> Result:
    return Result(str(path), kind, len(layout), size_of(layout), verified, python)


def model_lines(architecture: Architecture, path: Path, trust_remote_code: bool) -> str:
    library, name = "diffusers" if architecture.is_diffusers else "transformers", architecture.model_class.__name__
    trust = ", trust_remote_code=True" * trust_remote_code
    return f"from {library} import {name}\n\nmodel = {name}.from_pretrained({str(path)!r}{trust})"


WRAPPERS_FILE = "wrapper/other_weights.safetensors"  # servers load every such file that lies beside the config
_DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in PRECISIONS.values()}


def export_model(tensors: FoundTensors, out: Path, options: Options, progress: Progress) -> Result:
    model = WholeModel(tensors, options, progress)
    with staged(out) as folder:
        model.write(folder)
    if not model.architecture:
        return result_of(out, "weights", model.layout, READ_BACK, "")
    python = model_lines(model.architecture, out, options.trust_remote_code)
    return result_of(out, "model", model.layout, [*READ_BACK, "stock loader"], python)


def export_pipeline(pipeline: Pipeline, out: Path, options: Options, progress: Progress) -> Result:
    from zlaunch.models.pipeline import PipelineFolder  # imports diffusers

    parts = pipeline.parts | _parts_of_the_base(pipeline.lost, options, progress)
    models = {name: WholeModel(tensors, Options(dtype=options.dtype), Progress()) for name, tensors in parts.items()}
    others = [f"{name}/*" for name in PipelineFolder(pipeline.folder).parts if name not in models]
    with staged(out) as folder:
        copy_files(pipeline.folder, folder, ["model_index.json", "LICENSE*", "NOTICE*", *others])
        for name, model in models.items():
            (folder / name).mkdir()
            model.write(folder / name)
    layout = {f"{name}.{key}": info for name, model in models.items() for key, info in model.layout.items()}
    python = f"from diffusers import DiffusionPipeline\n\npipeline = DiffusionPipeline.from_pretrained({str(out)!r})"
    return result_of(out, "pipeline", layout, [*READ_BACK, "stock loader"], python)


def _parts_of_the_base(names: list[str], options: Options, progress: Progress) -> dict[str, FoundTensors]:
    from zlaunch.models.pipeline import SETTINGS, PipelineFolder

    if not names:
        return {}
    base = required(ModelSpec(path=options.base) if options.base else None, f"Filling in the {some_of(names)}")
    pipeline = PipelineFolder(fetch_settings(base, SETTINGS))
    fetch_weights(base, pipeline.folder, progress, {n: own for n, own in pipeline.weight_names().items() if n in names})
    parts = {
        name: part for name in names if isinstance(part := examine_saved(pipeline.folder / name).remedy, FoundTensors)
    }
    if absent := [name for name in names if name not in parts]:
        raise UsageError(f"{base.path} has no sound {some_of(absent)} either.")
    progress.note(f"Took the {some_of(names)} from {base.path}, untrained.")
    return parts


class WholeModel:
    """Whatever the tensors lack comes from their own tied twins, or else from the base model."""

    def __init__(self, tensors: FoundTensors, options: Options, progress: Progress) -> None:
        self._tensors, self._options, self._progress = tensors, options, progress
        self._base = base_of(tensors, options)
        self._homes = list(tensors.homes)
        if self._base and not (tensors.home_of("config.json") and tensors.home_of("tokenizer*")):
            self._homes.append(fetched(required(self._base, "The export"), progress))
        home = next((home for home in self._homes if (home / "config.json").exists()), None)
        self.architecture = self._architecture(home)
        weights = self._completed(self.architecture) if self.architecture else tensors.weights
        if self.architecture:
            weights = self._with_unused_of_the_base(weights, self.architecture)
        # With no class to say which ties it restores, each name gets its value.
        twins = self.architecture.unrestored(weights.layout) if self.architecture else tensors.aliases
        copies = {name: (weights, key) for name, key in twins.items() if key in weights.layout}
        self._weights = Rekeyed(copies | weights.origins)
        self._dtype = self._chosen_dtype()
        self.layout = self._cast(self._weights.layout)

    def write(self, folder: Path) -> None:
        path = folder / (self.architecture.files if self.architecture else MODEL_FILES)[0]
        values = streamed(self._weights)
        if self._dtype != self._declared_dtype():  # in its own type, it is rounded as its trainer rounded it
            values = rounded_without_start(values, self.layout)
        checksums = write_tensors(path, self.layout, values)
        verify_tensors(path, self.layout, checksums, {key for key in self.layout if may_be_infinite(key)})
        if extras := self._tensors.extras:
            (path := folder / WRAPPERS_FILE).parent.mkdir()
            verify_tensors(path, extras.layout, write_tensors(path, extras.layout, streamed(extras)), extras.layout)
            self._progress.note(f"{some_of(extras.layout, 2)} lay outside the model, and is in {WRAPPERS_FILE}.")
        for patterns in (MODEL_SETTINGS, TOKENIZER_FILES, CODE_FILES if self._options.trust_remote_code else ()):
            if home := next((h for h in self._homes if patterns and any(h.glob(patterns[0]))), None):
                copy_files(home, folder, patterns)
        if self.architecture:
            if self._dtype and not self.architecture.is_diffusers and self._dtype != self._declared_dtype():
                amend_config(folder, dtype=str(self._dtype).removeprefix("torch."))
            amend_config(folder, **self.architecture.amended)
            self.architecture.check_stock_loader(folder)

    def _architecture(self, home: Path | None) -> Architecture | None:
        """The weights are worth having even where no loader here can vouch for them."""
        if not home:
            self._progress.note("With no config.json, these are the weights alone. Add --base for a model that loads.")
            return None
        try:
            architecture = Architecture(home, self._options.trust_remote_code)
            for note in unwrap_model(self._tensors, architecture):
                self._progress.note(note)
            return architecture.with_vocabulary_of(self._tensors.weights.layout)
        except RemoteCode:
            raise
        except UnknownArchitecture as error:
            self._progress.note(f"{error} So its weights are written as they are, and may be incomplete.")
            return None

    def _completed(self, architecture: Architecture) -> Rekeyed:
        weights, aliases = self._tensors.weights, self._tensors.aliases
        if misshapen := architecture.misshapen(weights.layout):
            raise UsageError(
                f"The weights do not match {architecture.folder / 'config.json'}: {some_of(misshapen, 2)}."
            )
        twins = [name for name in architecture.missing(weights.layout) if aliases.get(name) in weights.layout]
        weights = Rekeyed(weights.origins | {name: (weights, aliases[name]) for name in twins})
        if not (missing := architecture.missing(weights.layout)):
            return weights
        if homeless := architecture.homeless(weights.layout):
            raise UsageError(
                f"{architecture.folder / 'config.json'} is of a {architecture.model_class.__name__}, which has no "
                f"{some_of(homeless, 2)} and needs {some_of(missing, 2)}. Put its own config beside the weights."
            )
        folder = fetched(required(self._base, f"Filling in {some_of(missing, 2)}"), self._progress)
        try:
            source = Source(folder, architecture.files)
        except UnreadableWeights as error:
            raise UsageError(f"{folder} can't be read: {error}.") from error
        groups = architecture.naming(source.layout).groups
        filled = Rekeyed(weights.origins | {k: (source, k) for n in missing if n in groups for k in groups[n].patterns})
        if faults := architecture.missing(filled.layout) + architecture.misshapen(filled.layout):
            raise UsageError(f"{folder} is not the base of these weights: see {some_of(faults, 2)}.")
        self._progress.note(f"Took {some_of(missing, 2)} from {folder}, as frozen weights that were not stored.")
        return filled

    def _with_unused_of_the_base(self, weights: Rekeyed, architecture: Architecture) -> Rekeyed:
        """Tensors that the class has no place for, such as an MTP head, never reach a trainer. Servers do use them."""
        lacks_head = architecture.lacks_mtp_head(weights.layout)
        if not self._base or architecture.is_diffusers or not (lacks_head or paths.exists(self._base.path)):
            return weights
        folder = fetched(required(self._base, "The export"), self._progress)
        try:
            source, own = Source(folder), Architecture(folder, self._options.trust_remote_code)
        except (UnreadableWeights, UnknownArchitecture) as error:
            if lacks_head:
                raise UsageError(f"The MTP head can't be taken from {folder}: {error}") from error
            return weights
        unused = [key for key in own.naming(source.layout).unused if key not in weights.layout]
        unused = architecture.naming({key: source.layout[key] for key in unused}).unused
        if unused:
            self._progress.note(f"Took {some_of(unused, 2)} from {folder}, which the model's class does not load.")
        elif lacks_head:
            self._progress.note(f"{folder} has no MTP head either.")
        return Rekeyed(weights.origins | {key: (source, key) for key in unused})

    def _chosen_dtype(self) -> torch.dtype | None:
        """None leaves each tensor as it is stored."""
        if self._options.dtype != "auto":
            return PRECISIONS[self._options.dtype]
        return self._declared_dtype() if self._tensors.origin.is_dir() else None

    def _declared_dtype(self) -> torch.dtype | None:
        settings = self.architecture.settings if self.architecture else {}
        return _DTYPES.get(str(settings.get("dtype") or settings.get("torch_dtype")))

    def _cast(self, layout: Layout) -> Layout:
        """Buffers keep their types."""
        buffers = {name for name, _ in self.architecture.module.named_buffers()} if self.architecture else set()
        return {
            key: info._replace(dtype=self._dtype)
            if self._dtype and info.dtype.is_floating_point and key not in buffers
            else info
            for key, info in layout.items()
        }
