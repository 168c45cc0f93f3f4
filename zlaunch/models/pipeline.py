"""A diffusers pipeline in a folder: its model_index.json, and the parts that this names."""

import inspect
import json
from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import diffusers
import torch
import transformers

from zlaunch.compat.huggingface import diffusers_fp32_modules, from_config
from zlaunch.compat.versions import torchvision_command
from zlaunch.errors import UsageError, ZlaunchError, in_one_line
from zlaunch.models.component import parameters_on_meta
from zlaunch.models.float8 import is_quantized
from zlaunch.models.naming import diffusers_naming
from zlaunch.models.prequantized import stored_quantization, without_quantization
from zlaunch.models.pretrained import Pretrained
from zlaunch.models.repairs import Repairs
from zlaunch.models.side_files import files_in
from zlaunch.models.stored import PrefixedKeys, StoredModel
from zlaunch.noise_levels import LOW_NOISE, NOISE_LEVELS
from zlaunch.tensors.reader import DIFFUSERS_FILES, MODEL_FILES, WeightFiles, WeightSource, has_weights

MODEL_INDEX = "model_index.json"
PIPELINE_SIDE_FILES = (MODEL_INDEX, "LICENSE*", "NOTICE*", "*/*.json", "*/*.txt", "*/*.model", "*/*.jinja")
CONVERSION = "conversion"  # It has no suffix, so that no result takes it for a side file.
ZERO_TIME_MARK = "__index_timestep_zero__"  # an empty tensor, by which a single file says `zero_cond_t`
_LIBRARIES = {"diffusers": diffusers, "transformers": transformers}
_NOT_MODELS = ("scheduler", "tokenizer", "feature_extractor", "processor")
INPAINTING = {
    "StableDiffusionPipeline": "StableDiffusionInpaintPipeline",
    "StableDiffusionXLPipeline": "StableDiffusionXLInpaintPipeline",
}
_INPAINTING_CHANNELS = 9


class Conversion(NamedTuple):
    """What the folder of a part that came from a single file says of that."""

    notes: list[str]
    prefix: str = ""  # Results put it before each key. The files lack it, as runs know their base by its bytes.
    suits_diffusers: bool = False  # whether `from_single_file` gives the same

    @classmethod
    def of(cls, folder: Path) -> "Conversion":
        return cls(*json.loads((folder / CONVERSION).read_bytes())) if (folder / CONVERSION).is_file() else cls([])


class DiffusersModel(StoredModel):
    FILES = DIFFUSERS_FILES
    MAY_BE_FLOAT8 = True

    def __init__(self, folder: Path, model_class: Any, dtype: torch.dtype) -> None:
        self._class = model_class
        super().__init__(folder, dtype)
        module = self._on_meta()
        naming = diffusers_naming(module, self._layout_for(module, torch.float32))
        self._adopt(module, naming, diffusers_fp32_modules(module), dtype)
        self._check_shapes()
        self._refuse_missing(self._missing())
        if self._dequantized:
            self._dequantized.check(module)

    def rebuilt(self) -> "DiffusersModel":
        return DiffusersModel(self.folder, self._class, torch.float32)

    def load_on_meta(self, folder: Path) -> tuple[Any, dict[str, Any]]:
        return self._class.from_pretrained(folder, device_map={"": "meta"}, output_loading_info=True)

    def _settings(self) -> dict[str, Any]:
        return _unquantized(self._class.load_config(self.folder))

    def _on_meta(self) -> Any:
        with parameters_on_meta():
            return self._class.from_config(self._settings())


class TextEncoder(Pretrained):
    MAY_BE_FLOAT8 = True

    def _files(self) -> WeightSource:
        prefix = Conversion.of(self.folder).prefix
        return PrefixedKeys(super()._files(), prefix) if prefix else super()._files()


class PipelineFolder:
    """A pipeline's folder. `parts` has the library and the class name of each part that its index lists."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        if not (folder / MODEL_INDEX).is_file():
            raise UsageError(f"it has no {MODEL_INDEX}, so it is no diffusers pipeline. Give one.", "model.path")
        with self._explained(MODEL_INDEX):
            self._index = json.loads((folder / MODEL_INDEX).read_bytes())
            self.class_name = str(self._index["_class_name"])
            listed = {name: entry for name, entry in self._index.items() if _names_a_class(entry)}
            public = {name: entry for name, entry in listed.items() if name.isidentifier() and name[0] != "_"}
            self.parts = {name: (library, kind) for name, (library, kind) in public.items() if library}
        named, self.class_name = self.class_name, self._right_class()
        self.is_misnamed = named != self.class_name
        self.repairs = Repairs(folder, self.class_name, self.parts)
        if self.repairs.renames_tokenizer:
            self.parts["tokenizer"] = "transformers", "PreTrainedTokenizerFast"

    @property
    def pipeline_class(self) -> Any:
        return getattr(diffusers, self.class_name)

    @property
    def denoiser(self) -> str:
        return "unet" if "unet" in self.parts else "transformer"

    @property
    def noise_levels(self) -> dict[str, str]:
        """Each denoiser, with the word for its files. That is empty unless there are two."""
        return NOISE_LEVELS if LOW_NOISE in self.parts else {self.denoiser: ""}

    def weight_names(self) -> dict[str, tuple[str, ...]]:
        """The names that the weight files may have, for each part that is a model."""
        return {
            name: DIFFUSERS_FILES if library == "diffusers" else MODEL_FILES
            for name, (library, _) in self.parts.items()
            if not any(word in name for word in _NOT_MODELS)
        }

    def side_files_of(self, parts: Container[str]) -> list[str]:
        """The paths of the side files at the top of the folder and in these parts."""
        paths = [path.relative_to(self.folder) for path in files_in(self.folder, PIPELINE_SIDE_FILES)]
        return [str(path) for path in paths if not path.parent.name or path.parent.name in parts]

    def flag(self, name: str, default: bool) -> bool:
        return bool(self._index.get(name, default))

    @property
    def settings(self) -> dict[str, Any]:
        """The entries of its index that are no parts."""
        return {name: entry for name, entry in self._index.items() if name[:1] != "_" and not _names_a_class(entry)}

    def config(self, name: str) -> Any:
        """A part's config, with its class's defaults for what the file leaves out."""
        with self._explained(name):
            model_class = self._class_of(name)
            stored = json.loads((self.folder / name / "config.json").read_bytes())
            if not issubclass(model_class, diffusers.ModelMixin):
                return without_quantization(model_class.config_class.from_pretrained(self.folder / name))
            defaults = {key: argument.default for key, argument in inspect.signature(model_class).parameters.items()}
            return SimpleNamespace(**defaults | _unquantized(stored))

    def has_zero_time(self, name: str) -> bool:
        """Whether this denoiser reads its references at timestep 0, as Qwen-Image-Edit-2511's does."""
        return bool(getattr(self.config(name), "zero_cond_t", False))

    def model(self, name: str, dtype: torch.dtype) -> StoredModel:
        with self._explained(name):
            model_class = self._class_of(name)
            if issubclass(model_class, diffusers.ModelMixin):
                return DiffusersModel(self.folder / name, model_class, dtype)
            return TextEncoder(self.folder / name, model_class, self.config(name), dtype)

    def weightless(self, name: str) -> Any:
        """A model by its config alone, with its parameters on the meta device."""
        with self._explained(name), parameters_on_meta():
            model_class = self._class_of(name)
            if issubclass(model_class, diffusers.ModelMixin):
                return model_class.from_config(_unquantized(model_class.load_config(self.folder / name)))
            return from_config(model_class, self.config(name), dtype=torch.float32)

    @property
    def variant(self) -> str | None:
        """The variant to load where a part has no plain weights. A pipeline is often downloaded in 16 bits alone."""
        for name, files in self.weight_names().items():
            present = [file.split(".") for file in files if has_weights(self.folder / name, (file,))]
            if present and len(present[0]) > 2:
                return present[0][1]
        return None

    def quantized_parts(self) -> dict[str, str]:
        """The method of each part that is stored quantized."""
        methods = {}
        for name, files in self.weight_names().items():
            folder = self.folder / name
            if has_weights(folder, files):
                if declared := stored_quantization(folder):
                    methods[name] = declared.method
                elif is_quantized(WeightFiles(folder, files, allows_fp8=True).layout):
                    methods[name] = "fp8"
        return methods

    def with_weights(self, dtype: torch.dtype, **options: Any) -> Any:
        """Loads the whole stock pipeline. `options` are those of `from_pretrained`, such as parts that are at hand.

        diffusers would drop the scales of fp8, and takes bitsandbytes only on a GPU. Such parts are dequantized.
        """
        stock = ("bitsandbytes",) if torch.cuda.is_available() else ()
        ours = [name for name, method in self.quantized_parts().items() if method not in stock and name not in options]
        parts = {name: self.model(name, dtype).loaded() for name in ours}
        parts |= {"tokenizer": self.load("tokenizer")} if self.repairs.renames_tokenizer else {}
        load = (self.pipeline_class if self.is_misnamed else diffusers.DiffusionPipeline).from_pretrained
        pipeline = load(self.folder, dtype=dtype, variant=self.variant, **parts, **options)
        self.repairs.apply(pipeline)
        return pipeline

    def load(self, name: str, **options: Any) -> Any:
        """Loads a part that has no weights: a tokenizer or the scheduler."""
        with self._explained(name):
            if not any((self.folder / name).glob("*")):
                raise FileNotFoundError("its folder is missing or empty")
            if name == "tokenizer" and self.repairs.pads_left:
                options["padding_side"] = "left"
            return self._class_of(name).from_pretrained(self.folder / name, **options)

    def assemble(self, parts: Mapping[str, Any], pipeline_class: Any = None) -> Any:
        """Builds the stock pipeline, or one of another class, around these parts, with None for the others."""
        pipeline_class = pipeline_class or self.pipeline_class
        arguments = inspect.signature(pipeline_class).parameters
        absent = {name: None for name, argument in arguments.items() if argument.default is argument.empty}
        settings = {name: one for name, one in self._index.items() if name in arguments and not _names_a_class(one)}
        if "processor" in self.parts.keys() - parts.keys():  # A constructor may use it.
            settings["processor"] = self.load("processor")
        if self.class_name == "BriaPipeline":  # Its constructor reads the VAE's config.
            settings["vae"] = self.weightless("vae")
        pipeline = pipeline_class(**absent | settings | dict(parts))
        pipeline.set_progress_bar_config(disable=True)
        return pipeline

    def _right_class(self) -> str:
        """Some models are published under the class of an earlier one.

        That can't run an inpainting UNet. It runs LTX-Video 0.9.5, but places its frames as 0.9.0 does.
        """
        name = self.class_name
        if name in INPAINTING and (self.folder / "unet/config.json").is_file():
            return INPAINTING[name] if self.config("unet").in_channels == _INPAINTING_CHANNELS else name
        if name == "LTXPipeline" and (self.folder / "vae/config.json").is_file():
            return "LTXConditionPipeline" if "LTXVideo095DownBlock3D" in self.config("vae").down_block_types else name
        return name

    def _class_of(self, name: str) -> Any:
        if name not in self.parts:
            raise ValueError(f"{MODEL_INDEX} names none")
        library, kind = self.parts[name]
        if library not in _LIBRARIES:
            raise ValueError(f"it is {library}.{kind}, and only classes of diffusers and transformers are loaded")
        return getattr(_LIBRARIES[library], kind)

    @contextmanager
    def _explained(self, name: str) -> Iterator[None]:
        try:
            yield
        except ZlaunchError:
            raise
        except (OSError, ValueError, TypeError, KeyError, AttributeError, ImportError) as error:
            cause = in_one_line(error)
            if "torchvision" in str(error).lower():
                raise UsageError(
                    f"its {name} needs torchvision. Run `{torchvision_command()}`.", "model.path"
                ) from error
            raise UsageError(
                f"the {name} of {self.folder} can't be loaded ({cause}). Give a complete pipeline.", "model.path"
            ) from error


def _names_a_class(entry: object) -> bool:
    """Whether an entry of the index is a part's library and class, which are null for an absent part."""
    return isinstance(entry, list) and len(entry) == 2 and all(isinstance(word, str | None) for word in entry)


def _unquantized(config: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if key != "quantization_config"}
