"""A diffusers pipeline in a folder: its model_index.json, and the parts that this names."""

import inspect
import json
from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import diffusers
import torch
import transformers

from zlaunch.compat.huggingface import diffusers_fp32_modules
from zlaunch.errors import UsageError, ZlaunchError, in_one_line
from zlaunch.models.component import parameters_on_meta
from zlaunch.models.naming import diffusers_naming
from zlaunch.models.prequantized import without_quantization
from zlaunch.models.pretrained import Pretrained
from zlaunch.models.side_files import files_in
from zlaunch.models.stored import StoredModel
from zlaunch.tensors.reader import DIFFUSERS_FILES, MODEL_FILES

MODEL_INDEX = "model_index.json"
PIPELINE_SIDE_FILES = (MODEL_INDEX, "LICENSE*", "NOTICE*", "*/*.json", "*/*.txt", "*/*.model", "*/*.jinja")
_LIBRARIES = {"diffusers": diffusers, "transformers": transformers}
_NOT_MODELS = ("scheduler", "tokenizer", "feature_extractor", "processor")


class DiffusersModel(StoredModel):
    FILES = DIFFUSERS_FILES
    MAY_BE_FLOAT8 = True

    def __init__(self, folder: Path, model_class: Any, dtype: torch.dtype) -> None:
        super().__init__(folder, dtype)
        self._class = model_class
        with parameters_on_meta():
            module = model_class.from_config(_unquantized(model_class.load_config(folder)))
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


class TextEncoder(Pretrained):
    MAY_BE_FLOAT8 = True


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

    @property
    def pipeline_class(self) -> Any:
        return getattr(diffusers, self.class_name)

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

    def setting(self, name: str) -> Any:
        return self._index.get(name)

    def config(self, name: str) -> Any:
        """A part's config, with its class's defaults for what the file leaves out."""
        with self._explained(name):
            model_class = self._class_of(name)
            stored = json.loads((self.folder / name / "config.json").read_bytes())
            if not issubclass(model_class, diffusers.ModelMixin):
                return without_quantization(model_class.config_class.from_pretrained(self.folder / name))
            defaults = {key: argument.default for key, argument in inspect.signature(model_class).parameters.items()}
            return SimpleNamespace(**defaults | _unquantized(stored))

    def model(self, name: str, dtype: torch.dtype) -> StoredModel:
        with self._explained(name):
            model_class = self._class_of(name)
            if issubclass(model_class, diffusers.ModelMixin):
                return DiffusersModel(self.folder / name, model_class, dtype)
            return TextEncoder(self.folder / name, model_class, self.config(name), dtype)

    def load(self, name: str) -> Any:
        """Loads a part that has no weights: a tokenizer or the scheduler."""
        with self._explained(name):
            if not any((self.folder / name).glob("*")):
                raise FileNotFoundError("its folder is missing or empty")
            return self._class_of(name).from_pretrained(self.folder / name)

    def assemble(self, parts: Mapping[str, Any]) -> Any:
        """Builds the stock pipeline around these parts, with None for the others."""
        arguments = inspect.signature(self.pipeline_class).parameters
        absent = {name: None for name, argument in arguments.items() if argument.default is argument.empty}
        settings = {name: one for name, one in self._index.items() if name in arguments and not _names_a_class(one)}
        if "processor" in self.parts.keys() - parts.keys():  # A constructor may use it.
            settings["processor"] = self.load("processor")
        pipeline = self.pipeline_class(**absent | settings | dict(parts))
        pipeline.set_progress_bar_config(disable=True)
        return pipeline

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
            raise UsageError(
                f"the {name} of {self.folder} can't be loaded ({cause}). Give a complete pipeline.", "model.path"
            ) from error


def _names_a_class(entry: object) -> bool:
    """Whether an entry of the index is a part's library and class, which are null for an absent part."""
    return isinstance(entry, list) and len(entry) == 2 and all(isinstance(word, str | None) for word in entry)


def _unquantized(config: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if key != "quantization_config"}
