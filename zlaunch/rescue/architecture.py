"""The weightless model that a config.json describes, to hold stored tensors against."""

import json
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
import transformers

from zlaunch.compat.huggingface import from_config, optional_keys
from zlaunch.errors import UsageError, some_of
from zlaunch.models.component import parameters_on_meta
from zlaunch.models.naming import Naming, Sharing, TransformersNaming, diffusers_naming
from zlaunch.tensors.stream import DIFFUSERS_FILES, MODEL_FILES, Layout
from zlaunch.tensors.writer import VerificationError

# The keys by which configs count their layers for multi-token prediction.
_MTP_LAYERS = ("mtp_num_hidden_layers", "num_nextn_predict_layers", "mtp_num_layers")


class UnknownArchitecture(UsageError):
    pass


class RemoteCode(UnknownArchitecture):
    pass


class Architecture:
    def __init__(self, folder: Path, trust_remote_code: bool = False, **amended: Any) -> None:
        """`amended` are keys of the config that are to have other values."""
        self.folder, self.amended = folder, amended
        self.options: dict[str, Any] = {}  # for the stock loader
        try:
            self.settings = json.loads((folder / "config.json").read_bytes())
            self.is_diffusers = "_class_name" in self.settings
            with parameters_on_meta():
                self.module = self._diffusers_model() if self.is_diffusers else self._model(trust_remote_code)
            self._sharing = None if self.is_diffusers else Sharing(self.module)
        except Exception as error:  # a config's validation and a model's constructor can raise anything
            if "trust_remote_code" in str(error):
                raise RemoteCode(
                    f"{folder} comes with Python code of its own. Read it, then add --trust-remote-code."
                ) from error
            cause = " ".join(str(error).split())[:200].partition(". ")[0].rstrip(".")
            raise UnknownArchitecture(f"The model of {folder / 'config.json'} can't be built: {cause}.") from error
        self.files = DIFFUSERS_FILES if self.is_diffusers else MODEL_FILES
        self._tensors = self.module.state_dict(keep_vars=True)
        self._aliases: dict[torch.Tensor, list[str]] = defaultdict(list)
        for name, tensor in self._tensors.items():
            self._aliases[tensor].append(name)

    def with_vocabulary_of(self, layout: Layout) -> "Architecture":
        """A config that was saved before tokens were added, or that is the base's, has too few."""
        if self.is_diffusers or not self.misshapen(layout):
            return self
        embedding, groups = self.module.get_input_embeddings().weight, self.naming(layout).groups
        rows = [
            groups[n].loads[n].shape[0] for n, tensor in self._tensors.items() if tensor is embedding and n in groups
        ]
        trusts = self.options.get("trust_remote_code", False)
        return Architecture(self.folder, trusts, vocab_size=rows[0]) if rows and rows[0] != len(embedding) else self

    def homeless(self, layout: Layout) -> list[str]:
        """Stored keys that the model has no place for."""
        return [key for key in self.naming(layout).unused if key.endswith(("weight", "bias")) and "v_head." not in key]

    def lacks_mtp_head(self, layout: Layout) -> bool:
        """transformers has no place for one, so it drops the head on saving, and leaves it in the config."""
        text = self.settings.get("text_config") or self.settings
        if self.is_diffusers or not any(text.get(key) for key in _MTP_LAYERS):
            return False
        return not self.homeless(layout) and not any(re.search("mtp|nextn", key) for key in layout)

    def naming(self, layout: Layout) -> Naming:
        return diffusers_naming(self.module, layout) if self.is_diffusers else TransformersNaming(self.module, layout)

    def missing(self, layout: Layout) -> list[str]:
        """A tied tensor is missing under all of its names, or under none."""
        present = self.naming(layout).groups
        optional = [] if self.is_diffusers else optional_keys(self.module)
        absent = (name for own in self._aliases.values() if not any(name in present for name in own) for name in own)
        return [name for name in absent if not any(re.search(pattern, name) for pattern in optional)]

    def unrestored(self, layout: Layout) -> dict[str, str]:
        """Names of shared tensors that the stock loader would leave random, each with the key that has its value."""
        groups = self.naming(layout).groups
        return {
            name: next(iter(groups[stored[0]].patterns))
            for aliases in self._aliases.values()
            if self._sharing and (stored := [n for n in aliases if n in groups and not groups[n].converter])
            for name in self._sharing.unrestored(aliases, groups)
        }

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
            raise ValueError("it is quantized")
        self.config = transformers.AutoConfig.from_pretrained(self.folder, trust_remote_code=trust_remote_code)
        self.config.get_text_config().update(self.amended)
        # Its own choice, such as flash attention, may not be installed here.
        self.options = {"attn_implementation": "eager"}
        name = (self.config.architectures or [""])[0]
        if name.startswith("FSDP"):  # FSDP2 renames the class of a model, and save_pretrained stores that name
            name = name.removeprefix("FSDP")
            self.amended["architectures"] = [name]
        auto = [auto for auto, kind in self.settings.get("auto_map", {}).items() if str(kind).endswith(f".{name}")]
        stock: Any = getattr(transformers, name, None)
        is_stock = isinstance(stock, type) and issubclass(stock, transformers.PreTrainedModel)
        if is_stock and not (trust_remote_code and auto):
            self.model_class = stock
            return from_config(stock, self.config, **self.options)
        self.options["trust_remote_code"] = trust_remote_code
        self.model_class = getattr(transformers, auto[0] if auto else "AutoModelForCausalLM")
        return self.model_class.from_config(self.config, **self.options)
