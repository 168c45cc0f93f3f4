"""The weightless model that a config.json describes, to hold stored tensors against."""

import json
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
import transformers

from zlaunch.errors import UsageError, some_of
from zlaunch.weights.component import parameters_on_meta
from zlaunch.weights.naming import Naming, TransformersNaming, diffusers_naming
from zlaunch.weights.source import DIFFUSERS_FILES, MODEL_FILES
from zlaunch.weights.tensors import Layout
from zlaunch.weights.verify import VerificationError


class UnknownArchitecture(UsageError):
    pass


class Architecture:
    def __init__(self, folder: Path, trust_remote_code: bool = False) -> None:
        self.folder = folder
        self.options: dict[str, Any] = {}  # for the stock loader
        try:
            self.settings = json.loads((folder / "config.json").read_bytes())
            self.is_diffusers = "_class_name" in self.settings
            with parameters_on_meta():
                self.module = self._diffusers_model() if self.is_diffusers else self._model(trust_remote_code)
        except (OSError, ValueError, TypeError, KeyError, AttributeError, ImportError) as error:
            if "trust_remote_code" in str(error):
                cause = "it comes with Python code of its own; read that, then add --trust-remote-code"
            else:
                cause = str(error).strip().partition("\n")[0][:300]
            raise UnknownArchitecture(f"The model of {folder / 'config.json'} can't be built: {cause}.") from error
        self.files = DIFFUSERS_FILES if self.is_diffusers else MODEL_FILES
        self._tensors = self.module.state_dict(keep_vars=True)

    def naming(self, layout: Layout) -> Naming:
        return diffusers_naming(self.module, layout) if self.is_diffusers else TransformersNaming(self.module, layout)

    def missing(self, layout: Layout) -> list[str]:
        """A tied tensor is missing under all of its names, or under none."""
        names: dict[torch.Tensor, list[str]] = defaultdict(list)
        for name, tensor in self._tensors.items():
            names[tensor].append(name)
        present, optional = self.naming(layout).groups, getattr(self.module, "_keys_to_ignore_on_load_missing", None)
        absent = (name for own in names.values() if not any(name in present for name in own) for name in own)
        return [name for name in absent if not any(re.search(pattern, name) for pattern in optional or ())]

    def misshapen(self, layout: Layout) -> list[str]:
        return [
            f"{name} is {shape}, not {tuple(self._tensors[name].shape)}"
            for name, group in self.naming(layout).groups.items()
            if (shape := group.loads[name].shape) != self._tensors[name].shape
        ]

    def check_stock_loader(self, folder: Path) -> None:
        options = {"device_map": {"": "meta"}, "output_loading_info": True, "ignore_mismatched_sizes": True}
        options |= {} if self.is_diffusers else {"use_kernels": False}
        _, report = self.model_class.from_pretrained(folder, **options, **self.options)
        if lost := [*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])]:
            raise VerificationError(f"the stock loader finds no fitting values for {some_of(sorted(lost))}")

    def _diffusers_model(self) -> Any:
        import diffusers  # slow, and of no use to most rescues

        self.model_class = getattr(diffusers, self.settings["_class_name"])
        return self.model_class.from_config(self.settings)

    def _model(self, trust_remote_code: bool) -> Any:
        if self.settings.get("quantization_config"):
            raise ValueError("it is quantised")
        self.options = {"trust_remote_code": trust_remote_code}
        self.config = transformers.AutoConfig.from_pretrained(self.folder, **self.options)
        name = (self.config.architectures or [""])[0]
        own = {
            kind.rpartition(".")[2]: auto
            for auto, kind in self.settings.get("auto_map", {}).items()
            if isinstance(kind, str)
        }
        stock = getattr(transformers, name, None)
        if (
            isinstance(stock, type)
            and issubclass(stock, transformers.PreTrainedModel)
            and not (trust_remote_code and name in own)
        ):
            self.model_class, self.options = stock, {}
            return self.model_class._from_config(self.config)
        self.model_class = getattr(transformers, own.get(name, "AutoModelForCausalLM"))
        return self.model_class.from_config(self.config, **self.options)
