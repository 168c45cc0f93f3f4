"""Completes rescued tensors to a whole model or pipeline, from their config and their base, for the export formats."""

from pathlib import Path

from zlaunch.errors import UsageError, some_of
from zlaunch.export.model import ModelFormat
from zlaunch.export.result import STOCK_LOADER, Format, Loader, SideFiles
from zlaunch.models.download import fetch_side_files, fetch_weights
from zlaunch.models.side_files import CODE_FILES, MODEL_SETTINGS, TOKENIZER_FILES
from zlaunch.progress import Progress
from zlaunch.rescue import ExportOptions
from zlaunch.rescue.architecture import Architecture, RemoteCode, UnknownArchitecture, unwrap_model
from zlaunch.rescue.base import base_of, fetch_base, require_base
from zlaunch.rescue.contents import FoundPipeline, FoundTensors, Rekeyed
from zlaunch.rescue.third_party import examine_saved, may_be_infinite
from zlaunch.spec import paths
from zlaunch.spec.schema import ModelSpec
from zlaunch.tensors.reader import (
    MODEL_FILES,
    PRECISIONS,
    TensorStream,
    UnreadableWeights,
    WeightFiles,
    cast_layout,
    streamed,
)
from zlaunch.tensors.writer import rounded_without_start, save_tensors

_WRAPPERS_FILE = "wrapper/other_weights.safetensors"  # Servers load every such file that lies beside the config.
_DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in PRECISIONS.values()}


def rescued_pipeline(pipeline: FoundPipeline, options: ExportOptions, progress: Progress) -> Format:
    # These import diffusers, which most rescues have no use for.
    from zlaunch.export.pipeline import PipelineFormat
    from zlaunch.models.pipeline import PipelineFolder

    parts = pipeline.parts | _parts_of_the_base(pipeline.lost, options, progress)
    dtype_only = ExportOptions(dtype=options.dtype)
    models = {name: RescuedModel(tensors, dtype_only, Progress()) for name, tensors in parts.items()}
    others = [f"{name}/*" for name in PipelineFolder(pipeline.folder).parts if name not in models]
    settings = ["model_index.json", "LICENSE*", "NOTICE*", *others]
    return PipelineFormat(models, pipeline.folder, settings)


def _parts_of_the_base(names: list[str], options: ExportOptions, progress: Progress) -> dict[str, FoundTensors]:
    from zlaunch.models.pipeline import PIPELINE_SIDE_FILES, PipelineFolder

    if not names:
        return {}
    base = require_base(ModelSpec(path=options.base) if options.base else None, f"Filling in the {some_of(names)}")
    pipeline = PipelineFolder(fetch_side_files(base, PIPELINE_SIDE_FILES))
    wanted = {name: files for name, files in pipeline.weight_names().items() if name in names}
    fetch_weights(base, pipeline.folder, progress, wanted)
    found = {name: examine_saved(pipeline.folder / name).sound_weights for name in names}
    parts = {name: part for name, part in found.items() if isinstance(part, FoundTensors)}
    if absent := [name for name in names if name not in parts]:
        raise UsageError(f"{base.path} has no sound {some_of(absent)} either.")
    progress.note(f"Took the {some_of(names)} from {base.path}, untrained.")
    return parts


class RescuedModel(ModelFormat):
    """A model that has its values, and takes none. What the tensors lack comes from their tied twins, or the base."""

    def __init__(self, tensors: FoundTensors, options: ExportOptions, progress: Progress) -> None:
        self._tensors = tensors
        self._options = options
        self._progress = progress
        self._base = base_of(tensors, options)
        self._homes = list(tensors.folders)
        if self._base and not (tensors.folder_with("config.json") and tensors.folder_with("tokenizer*")):
            self._homes.append(fetch_base(require_base(self._base, "The export"), progress))
        home = next((home for home in self._homes if (home / "config.json").exists()), None)
        self._architecture = architecture = self._architecture_in(home)
        weights = tensors.weights
        twins = tensors.aliases  # With no class to say which ties it restores, each name gets its value.
        loader = None
        if architecture:
            weights = self._with_unused_of_the_base(self._completed(architecture), architecture)
            twins = architecture.unrestored(weights.layout)
            library = "diffusers" if architecture.is_diffusers else "transformers"
            loader = Loader(library, architecture.model_class.__name__, options.trust_remote_code)
            self.checks = STOCK_LOADER
        else:
            self.kind = "weights"
        copies = {name: (weights, key) for name, key in twins.items() if key in weights.layout}
        self._weights = Rekeyed(copies | weights.origins)
        settings = architecture.settings if architecture else {}
        declared = _DTYPES.get(str(settings.get("dtype") or settings.get("torch_dtype")))
        # With no type, each tensor stays as it is stored. Buffers always do.
        self._dtype = PRECISIONS.get(options.dtype) or (declared if tensors.origin.is_dir() else None)
        self._is_recast = self._dtype != declared  # In its own type, it is rounded as its trainer rounded it.
        buffers = dict(architecture.module.named_buffers()) if architecture else {}
        layout = cast_layout(self._weights.layout, self._dtype, spared=buffers)
        file, *_ = architecture.files if architecture else MODEL_FILES
        super().__init__(file, layout, set(filter(may_be_infinite, layout)), loader)

    def write(self, folder: Path, values: TensorStream) -> None:
        values = streamed(self._weights)
        super().write(folder, rounded_without_start(values, self.layout) if self._is_recast else values)
        if extras := self._tensors.extras:
            (folder / _WRAPPERS_FILE).parent.mkdir()
            save_tensors(folder / _WRAPPERS_FILE, extras.layout, streamed(extras), verbatim=extras.layout)
            self._progress.note(f"{some_of(extras.layout, 2)} lay outside the model, and is in {_WRAPPERS_FILE}.")
        copies = []
        for patterns in (MODEL_SETTINGS, TOKENIZER_FILES, *([CODE_FILES] if self._options.trust_remote_code else [])):
            copies += [(home, patterns) for home in self._homes if any(home.glob(patterns[0]))][:1]
        config = self._architecture.amended if self._architecture else {}
        if self._architecture and not self._architecture.is_diffusers and self._dtype and self._is_recast:
            config = {"dtype": str(self._dtype).removeprefix("torch.")} | config
        SideFiles(copies, config).write(folder)

    def check_stock_loader(self, folder: Path) -> None:
        if self._architecture:
            self._architecture.check_stock_loader(folder)

    def _architecture_in(self, home: Path | None) -> Architecture | None:
        """The weights are worth having even where no loader here can vouch for them."""
        if not home:
            self._progress.note("With no config.json, these are the weights alone. Add --base for a model that loads.")
            return None
        try:
            architecture = Architecture(home, self._options.trust_remote_code)
            for note in unwrap_model(self._tensors, architecture):
                self._progress.note(note)
            fitted = architecture.fitted_to(self._tensors.weights.layout)
            if "id2label" in fitted.amended:
                self._progress.note("Nothing names this classifier's labels. Write them into id2label in config.json.")
            return fitted
        except RemoteCode:
            raise
        except UnknownArchitecture as error:
            self._progress.note(f"{error} So its weights are written as they are, and may be incomplete.")
            return None

    def _completed(self, architecture: Architecture) -> Rekeyed:
        weights = self._tensors.weights
        aliases = self._tensors.aliases
        if mismatched := architecture.mismatched(weights.layout):
            raise UsageError(
                f"The weights do not match {architecture.folder / 'config.json'}: {some_of(mismatched, 2)}."
            )
        twins = [name for name in architecture.missing(weights.layout) if aliases.get(name) in weights.layout]
        weights = Rekeyed(weights.origins | {name: (weights, aliases[name]) for name in twins})
        if not (missing := architecture.missing(weights.layout)):
            return weights
        if unexpected := architecture.unexpected(weights.layout):
            raise UsageError(
                f"{architecture.folder / 'config.json'} is of a {architecture.model_class.__name__}, which has no "
                f"{some_of(unexpected, 2)} and needs {some_of(missing, 2)}. Put its own config beside the weights."
            )
        folder = fetch_base(require_base(self._base, f"Filling in {some_of(missing, 2)}"), self._progress)
        try:
            source = WeightFiles(folder, architecture.files)
        except UnreadableWeights as error:
            raise UsageError(f"{folder} can't be read: {error}.") from error
        groups = architecture.naming(source.layout).groups
        filled = Rekeyed(weights.origins | {k: (source, k) for n in missing if n in groups for k in groups[n].patterns})
        if faults := architecture.missing(filled.layout) + architecture.mismatched(filled.layout):
            raise UsageError(f"{folder} is not the base of these weights: see {some_of(faults, 2)}.")
        self._progress.note(f"Took {some_of(missing, 2)} from {folder}, as frozen weights that were not stored.")
        return filled

    def _with_unused_of_the_base(self, weights: Rekeyed, architecture: Architecture) -> Rekeyed:
        """Tensors that the class has no place for, such as an MTP head, never reach a trainer. Servers do use them."""
        lacks_head = architecture.lacks_mtp_head(weights.layout)
        if not self._base or architecture.is_diffusers or not (lacks_head or paths.exists(self._base.path)):
            return weights
        folder = fetch_base(require_base(self._base, "The export"), self._progress)
        try:
            source = WeightFiles(folder)
            of_base = Architecture(folder, self._options.trust_remote_code)
        except (UnreadableWeights, UnknownArchitecture) as error:
            if lacks_head:
                raise UsageError(f"The MTP head can't be taken from {folder}: {error}") from error
            return weights
        unused = [key for key in of_base.naming(source.layout).unused if key not in weights.layout]
        unused = architecture.naming({key: source.layout[key] for key in unused}).unused
        if unused:
            self._progress.note(f"Took {some_of(unused, 2)} from {folder}, which the model's class does not load.")
        elif lacks_head:
            self._progress.note(f"{folder} has no MTP head either.")
        return Rekeyed(weights.origins | {key: (source, key) for key in unused})
