"""Checks stored tensors against the model that a config.json describes, and removes a wrapper's prefix from them."""

import json
import re
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
import transformers

from zlaunch.adapters.methods import adapted_layers
from zlaunch.adapters.saved import PEFT_PREFIX
from zlaunch.compat.huggingface import class_for, from_config, optional_keys
from zlaunch.errors import UsageError, in_one_line, some_of
from zlaunch.models.component import parameters_on_meta
from zlaunch.models.naming import Naming, Sharing, TransformersNaming, diffusers_naming
from zlaunch.models.prequantized import without_quantization
from zlaunch.models.pretrained import needs_remote_code, read_config, remote_code_message, untie_head
from zlaunch.rescue.contents import FoundTensors, Rekeyed
from zlaunch.tensors.reader import DIFFUSERS_FILES, MODEL_FILES, WeightLayout
from zlaunch.tensors.training_state import NOT_THE_RESULT
from zlaunch.tensors.writer import VerificationError

# The keys by which configs count their layers for multi-token prediction.
_MTP_LAYERS = ("mtp_num_hidden_layers", "num_nextn_predict_layers", "mtp_num_layers")
_DEEPEST_WRAPPER = 3
_CLASSIFIERS_OUTPUT = re.compile(r"(score|classifier|(classifier|classification_head)\.out_proj)\.weight")


class UnknownArchitecture(UsageError):
    """The model of a config.json can't be built."""


class RemoteCode(UnknownArchitecture):
    """The model can be built only by its remote code, which was not trusted."""


class Architecture:
    """The model of a folder's config.json, with meta parameters. `amended` overrides keys of that config.

    A quantized model's files have other keys than its class, so it is refused unless it is wanted `dequantized`.
    """

    def __init__(
        self, folder: Path, trust_remote_code: bool = False, dequantized: bool = False, **amended: Any
    ) -> None:
        self._dequantized = dequantized
        self.folder = folder
        self.amended = amended
        self.options: dict[str, Any] = {}  # for the stock loader
        try:
            self.settings = json.loads((folder / "config.json").read_bytes())
            self.is_diffusers = "_class_name" in self.settings
            with parameters_on_meta():
                self.module = self._diffusers_model() if self.is_diffusers else self._model(trust_remote_code)
                # T5's config ties the head whatever it says, and the stock loader then parts one that differs.
                if self.settings.get("is_encoder_decoder") and self.settings.get("tie_word_embeddings") is False:
                    untie_head(self.module)
            self._sharing = None if self.is_diffusers else Sharing(self.module)
        except Exception as error:  # a config's validation and a model's constructor can raise anything
            if needs_remote_code(error):
                raise RemoteCode(remote_code_message(folder)) from error
            cause = in_one_line(error).partition(". ")[0].rstrip(".")
            raise UnknownArchitecture(f"The model of {folder / 'config.json'} can't be built: {cause}.") from error
        self.files = DIFFUSERS_FILES if self.is_diffusers else MODEL_FILES
        self._tensors = self.module.state_dict(keep_vars=True)
        self._aliases: dict[torch.Tensor, list[str]] = defaultdict(list)
        for name, tensor in self._tensors.items():
            self._aliases[tensor].append(name)

    @property
    def has_no_head(self) -> bool:
        """Whether the config names a bare model, as those of BART and of many embedding models do."""
        return not self.is_diffusers and type(self.module) is class_for(transformers.AutoModel, self.config)

    def fitted_to(self, layout: WeightLayout) -> "Architecture":
        """This architecture with the stored head and vocabulary. A config from before training may have others."""
        return self if self.is_diffusers else self._with_head_of(layout)._with_vocabulary_of(layout)

    def _with_head_of(self, layout: WeightLayout) -> "Architecture":
        """Only `save_pretrained` of the model names its class in the config, and the base's config has no labels."""
        body = f"{self.module.base_model_prefix}."
        outputs = [info.shape[0] for key, info in layout.items() if _CLASSIFIERS_OUTPUT.fullmatch(key)]
        generating = class_for(transformers.AutoModelForSeq2SeqLM, self.config)
        if not outputs and self.has_no_head and generating and any(key.startswith(body) for key in layout):
            whole = self._amended(architectures=[generating.__name__])
            return self if whole.unexpected(layout) or whole.missing(layout) else whole
        kind = outputs and class_for(transformers.AutoModelForSequenceClassification, self.config)
        if not kind or not (self.unexpected(layout) or self.mismatched(layout)):
            return self
        amended: dict[str, Any] = {"architectures": [kind.__name__]}
        if outputs[0] != self.config.num_labels:
            names = [f"LABEL_{number}" for number in range(outputs[0])]
            amended |= {"id2label": dict(enumerate(names)), "label2id": {name: n for n, name in enumerate(names)}}
        classifier = self._amended(**amended)
        return self if classifier.unexpected(layout) or classifier.missing(layout) else classifier

    def _amended(self, **amended: Any) -> "Architecture":
        return Architecture(self.folder, self.options.get("trust_remote_code", False), **self.amended | amended)

    def _with_vocabulary_of(self, layout: WeightLayout) -> "Architecture":
        if not self.mismatched(layout):
            return self
        embedding = self.module.get_input_embeddings().weight
        groups = self.naming(layout).groups
        rows = [groups[name].loads[name].shape[0] for name in self._aliases.get(embedding, ()) if name in groups]
        return self._amended(vocab_size=rows[0]) if rows and rows[0] != len(embedding) else self

    def unexpected(self, layout: WeightLayout) -> list[str]:
        """Stored keys that the model has no place for."""
        return [key for key in self.naming(layout).unused if key.endswith(("weight", "bias")) and "v_head." not in key]

    def lacks_mtp_head(self, layout: WeightLayout) -> bool:
        """Whether the config calls for a multi-token prediction head that transformers has dropped on saving."""
        text = self.settings.get("text_config") or self.settings
        if self.is_diffusers or not any(text.get(key) for key in _MTP_LAYERS):
            return False
        return not self.unexpected(layout) and not any(re.search("mtp|nextn", key) for key in layout)

    def naming(self, layout: WeightLayout) -> Naming:
        return diffusers_naming(self.module, layout) if self.is_diffusers else TransformersNaming(self.module, layout)

    def missing(self, layout: WeightLayout) -> list[str]:
        """The names that have no stored value. A tied tensor is missing under all of its names, or under none."""
        present = self.naming(layout).groups
        optional = [] if self.is_diffusers else optional_keys(self.module)
        absent = (name for names in self._aliases.values() if not present.keys() & names for name in names)
        return [name for name in absent if not any(re.search(pattern, name) for pattern in optional)]

    def unrestored(self, layout: WeightLayout) -> dict[str, str]:
        """Names of shared tensors that the stock loader would leave random, each with the key that has its value."""
        groups = self.naming(layout).groups
        return {
            name: next(iter(groups[stored[0]].patterns))
            for aliases in self._aliases.values()
            if self._sharing and (stored := [n for n in aliases if n in groups and not groups[n].converter])
            for name in self._sharing.unrestored(aliases, groups)
        }

    def mismatched(self, layout: WeightLayout) -> list[str]:
        return [
            f"{name} is {shape}, not {tuple(self._tensors[name].shape)}"
            for name, group in self.naming(layout).groups.items()
            if (shape := group.loads[name].shape) != self._tensors[name].shape
        ]

    def check_stock_loader(self, folder: Path) -> None:
        options = {"device_map": {"": "meta"}, "output_loading_info": True, "ignore_mismatched_sizes": True}
        if not self.is_diffusers:
            options["use_kernels"] = False
        _, report = self.model_class.from_pretrained(folder, **options, **self.options)
        if lost := [*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])]:
            raise VerificationError(f"the stock loader finds no fitting values for {some_of(sorted(lost))}")

    def _diffusers_model(self) -> Any:
        import diffusers  # slow, and of no use to most rescues

        self.model_class = getattr(diffusers, self.settings["_class_name"])
        return self.model_class.from_config(self.settings)

    def _model(self, trust_remote_code: bool) -> Any:
        if self.settings.get("quantization_config") and not self._dequantized:
            raise ValueError("it is quantized")
        self.config = without_quantization(read_config(self.folder, trust_remote_code))
        self.config.get_text_config().update(self.amended)
        # The config's choice, such as flash attention, may not be installed here.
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
        usual = "AutoModelForSeq2SeqLM" if self.config.is_encoder_decoder else "AutoModelForCausalLM"
        self.model_class = getattr(transformers, auto[0] if auto else usual)
        return self.model_class.from_config(self.config, **self.options)


def unwrap_model(tensors: FoundTensors, architecture: Architecture) -> list[str]:
    """Removes the attribute under which a training module holds its model, such as `model.`, and returns notes.

    Any word can be one, so only the model's class can tell. The wrapper's other tensors go to `extras`. Of several
    models, the one that trained is taken; where nothing says so, the one not named like a teacher, reference or EMA.
    """
    layout = tensors.weights.layout
    fits = _better_prefixes(layout, architecture)
    trained = [prefix for prefix in fits if any(name.startswith(prefix) for name in tensors.trained)]
    if not (candidates := trained or [prefix for prefix in fits if not NOT_THE_RESULT.search(prefix)] or list(fits)):
        return []
    prefix = max(candidates, key=lambda prefix: (fits[prefix], -len(prefix)))
    apart = [other for other in fits if not other.startswith(prefix) and not prefix.startswith(other)]
    if twins := [other for other in apart if other in candidates and fits[other] == fits[prefix]]:
        raise UsageError(f"It holds several models ({some_of([prefix, *twins])}), and nothing says which is meant.")

    origins = tensors.weights.origins
    other_models = [other for other in apart if 2 * fits[other][0] > fits[prefix][0]]
    inner = {key.removeprefix(prefix): origin for key, origin in origins.items() if key.startswith(prefix)}
    outer = {key: origin for key, origin in origins.items() if not key.startswith((prefix, *other_models))}
    # A wrapper may hold the model's head beside its body.
    unused = set(architecture.naming({key: layout[key] for key in outer}).unused) | inner.keys()
    tensors.weights = Rekeyed({key: origin for key, origin in outer.items() if key not in unused} | inner)
    extras = {key: origin for key, origin in outer.items() if key in unused}
    tensors.extras = Rekeyed(extras) if extras else None
    tensors.aliases = {name.removeprefix(prefix): key.removeprefix(prefix) for name, key in tensors.aliases.items()}
    others = f", and not the one under `{min(other_models, key=len)}`" if other_models else ""
    return [f"The model is the one under `{prefix}`{others}."]


def unwrap_adapter(tensors: FoundTensors, architecture: Architecture) -> None:
    """Removes a wrapper's prefix from a LoRA that had no PeftModel, whose prefix would mark where the model begins."""
    modules = {name for name, _ in architecture.module.named_modules()}
    if architecture.has_no_head and (tensors.settings or {}).get("task_type") not in (None, "FEATURE_EXTRACTION"):
        # The class that trained holds the bare model under this name.
        modules |= {f"{architecture.module.base_model_prefix}.{name}" for name in modules}
    names = {key.removeprefix(PEFT_PREFIX): origin for key, origin in tensors.weights.origins.items()}
    layers = adapted_layers(names)
    for prefix in ("", *sorted(_prefixes(layers), key=len)):
        if all(layer.startswith(prefix) and layer.removeprefix(prefix) in modules for layer in layers):
            inner = {name.removeprefix(prefix): origin for name, origin in names.items() if name.startswith(prefix)}
            outer = {name: origin for name, origin in names.items() if not name.startswith(prefix)}
            if prefix:
                tensors.weights = Rekeyed({PEFT_PREFIX + name: origin for name, origin in inner.items()})
                tensors.extras = Rekeyed(outer) if outer else tensors.extras
            return


def _better_prefixes(layout: WeightLayout, architecture: Architecture) -> dict[str, tuple[int, int]]:
    """The prefixes without which the keys fit better, with how many tensors then load and how many match exactly."""
    names = architecture.module.state_dict().keys()
    if names & layout.keys() and not architecture.missing(layout):
        return {}

    def fit(prefix: str) -> tuple[int, int]:
        inner = {key.removeprefix(prefix): info for key, info in layout.items() if key.startswith(prefix)}
        return len(architecture.naming(inner).groups), len(names & inner.keys())

    plain = fit("")
    fits = {prefix: fit(prefix) for prefix in _prefixes(layout)}
    # transformers takes a doubled `model.` off as it loads, and servers do not. So then the exact names count too.
    body = f"{getattr(architecture.module, 'base_model_prefix', '')}."
    is_doubled = any(key.startswith(2 * body) for key in layout)
    return {prefix: score for prefix, score in fits.items() if score[0] > plain[0] or (is_doubled and score > plain)}


def _prefixes(names: Collection[str]) -> list[str]:
    starts = {tuple(name.split(".")[:-1][:depth]) for name in names for depth in range(1, _DEEPEST_WRAPPER + 1)}
    return sorted(".".join(words) + "." for words in starts if words and all(map(str.isidentifier, words)))
