"""A stored transformers model, and the messages for one that does not load, with or without remote code."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedConfig

from zlaunch.compat.huggingface import class_for, from_config, init_weights, optional_keys, transformers_fp32_modules
from zlaunch.errors import UsageError, ZlaunchError, in_one_line
from zlaunch.models.component import parameters_on_meta
from zlaunch.models.naming import Sharing, TransformersNaming
from zlaunch.models.prequantized import without_quantization
from zlaunch.models.side_files import amend_config, amend_vocabulary
from zlaunch.models.stored import ResizedEmbeddings, StoredModel
from zlaunch.spec.schema import ModelSpec
from zlaunch.tensors.reader import MODEL_FILES, PRECISIONS, known_shapes

# What remote code raises when a name or an argument that it relies on is gone from transformers.
_OUT_OF_DATE = (AttributeError, ImportError, TypeError)


class Pretrained(StoredModel):
    """A stored transformers model. With a `vocabulary` above the stored one, its embeddings are resized."""

    FILES = MODEL_FILES

    def __init__(
        self,
        folder: Path,
        model_class: Any,
        config: PreTrainedConfig,
        dtype: torch.dtype,
        vocabulary: int = 0,
        **options: Any,
    ) -> None:
        super().__init__(folder, dtype)
        self.model_class = model_class
        self._config = config = without_quantization(config)
        self._options = options
        self._vocabulary = vocabulary if vocabulary > getattr(config.get_text_config(), "vocab_size", 0) else 0
        self.untied = False
        self._twins: dict[str, str] = {}  # for an untied head: the stored tensor that it starts as
        if self._vocabulary and not self.source.layout:  # With shapes only, assume the shapes before resizing.
            self.source = Pretrained(folder, model_class, config, dtype, **options).source
        self._build(config)
        self.resized = self._resize_embeddings() if self._vocabulary else []
        # transformers keeps a stored head that differs from the embedding, whatever the config says.
        self.untied = self._seems_untied() if known_shapes() else bool(self._stored_differently())
        if self.untied:
            self._build(_untied(config))
            if not known_shapes() and (names := self._stored_differently()):
                raise UsageError(
                    f"{folder} stores different values for {' and '.join(names)}, which are one tensor in its code. "
                    "Delete the key that is out of date.",
                    "model.path",
                )
        self._check_shapes()
        if self._dequantized:
            self._dequantized.check(self.module)
        head = self.module.get_output_embeddings() or nn.Identity()
        self.head_names = {name for name in map(self.name_of, head.parameters()) if len(self.aliases_of(name)) == 1}
        if re.search("Classification|QuestionAnswering", type(self.module).__name__):
            body = set(self.module.base_model.parameters())
            self.head_names = {name for name, parameter in self.module.named_parameters() if parameter not in body}
        self.fresh = self._initialize_missing()

    def rebuilt(self) -> "Pretrained":
        return type(self)(self.folder, self.model_class, self._config, torch.float32, self._vocabulary, **self._options)

    @property
    def is_declared_class(self) -> bool:
        return type(self.module).__name__ in (self._config.architectures or ())

    def in_other_class(self) -> "Pretrained | None":
        """The same files in the model's other class, for a vision-language model that also has one for text alone."""
        autos = {AutoModelForCausalLM, AutoModelForImageTextToText}
        classes = {class_for(auto, self._config) for auto in autos}
        if len(classes - {None}) < 2 or type(self.module) not in classes:
            return None
        (other,) = autos - {self.model_class}
        try:
            return Pretrained(self.folder, other, self._config, torch.float32, self._vocabulary, **self._options)
        except UsageError:  # the files have no tower
            return None

    def untie(self) -> None:
        """Rebuilds the module with a head of its own, which starts as a copy of the embedding."""
        stored_as = {name: stored[0] for name in self._tensors if (stored := self._stored_names(name))}
        self.untied = True
        self._build(_untied(self._config))
        self.fresh = self._missing()
        self._twins = {name: stored_as[name] for name in self.fresh if name in stored_as}

    def read(self, name: str) -> torch.Tensor:
        return super().read(self._twins.get(name, name))

    def key_of(self, name: str) -> str | None:
        return name if name in self._twins else super().key_of(name)

    def inseparable_from(self, name: str) -> list[str]:
        return self._sharing.inseparable(name, self.aliases_of(name))

    def load_on_meta(self, folder: Path) -> tuple[Any, dict[str, Any]]:
        options: dict[str, Any] = {"output_loading_info": True, "ignore_mismatched_sizes": True, "use_kernels": False}
        if self.quantization and folder == self.folder:  # The stock quantizers want a GPU, or further packages.
            options["config"] = deepcopy(self._config)
        return self.model_class.from_pretrained(folder, device_map="meta", **options, **self._options)

    def amend_settings(self, folder: Path, precision: str) -> None:
        if precision != self.stored_precision:
            amend_config(folder, dtype=str(PRECISIONS[precision]).removeprefix("torch."))
        super().amend_settings(folder, precision)
        if self.untied and not self._config.is_encoder_decoder:
            amend_config(folder, tie_word_embeddings=False)
        if self._vocabulary:
            amend_vocabulary(folder, self._vocabulary)

    def _build(self, config: PreTrainedConfig) -> None:
        config = deepcopy(config)
        if self._vocabulary:
            config.get_text_config().vocab_size = self._vocabulary
        with parameters_on_meta():
            module = from_config(self.model_class, config, dtype=self._dtype, **self._options)
        if self.untied and config.is_encoder_decoder:
            untie_head(module)
        in_fp32 = [pattern.replace("*", ".*") for pattern in transformers_fp32_modules(module, self._dtype)]
        layout = self._layout_for(module, self._config.dtype or self._dtype)
        self._adopt(module, TransformersNaming(module, layout), in_fp32)
        self._sharing = Sharing(module)

    def _resize_embeddings(self) -> list[str]:
        """Resizes the tensors that have a row for each token, and returns their names."""
        stored = self._config.get_text_config().vocab_size
        groups = {
            name: group
            for name, group in self._naming.groups.items()
            if group.loads[name].shape[:1] == (stored,) and self.shapes[name][0] == self._vocabulary
        }
        keys = [key for group in groups.values() for key in group.patterns]
        self.source = ResizedEmbeddings(self.source, keys, self._vocabulary)
        self._build(self._config)
        return list(groups)

    def _new_keys(self, name: str) -> list[str]:
        return self._sharing.unrestored(self.aliases_of(name), self._naming.groups)

    def _seems_untied(self) -> bool:
        """By the shapes alone. T5's config always ties the head, but FLAN-T5 stores one beside its embedding."""
        head = self.module.get_output_embeddings() if self._config.is_encoder_decoder else None
        stored = self._stored_names(self.name_of(head.weight)) if head else []
        return "lm_head.weight" in stored and len(stored) > 1

    def _stored_differently(self) -> list[str]:
        """Two names of one tensor under which the files have different values, if there are any."""

        def value(name: str) -> torch.Tensor:
            return self._naming.load(self._naming.groups[name], self.source.read)[name]

        stored = (self._stored_names(names[0]) for names in self._aliases.values())
        pairs = ([names[0], other] for names in stored for other in names[1:])
        return next((pair for pair in pairs if not torch.equal(*map(value, pair))), [])

    def _initialize_missing(self) -> list[str]:
        """Initializes a missing head as the model's class would. Any other missing tensor means a broken model."""
        missing = self._missing()
        optional = optional_keys(self.module)
        required = [name for name in missing if not any(re.search(pattern, name) for pattern in optional)]
        self._refuse_missing([name for name in required if name not in self.head_names])
        for owner in dict.fromkeys(self.module.get_submodule(name.rpartition(".")[0]) for name in missing):
            # The class initializes all of a module's parameters, and can't write to a placeholder.
            for parameter in owner.parameters(recurse=False):
                parameter.data = torch.zeros(parameter.shape, dtype=parameter.dtype)
            with torch.no_grad():
                init_weights(self.module, owner)
        return missing


def _untied(config: PreTrainedConfig) -> PreTrainedConfig:
    if config.is_encoder_decoder:  # See `untie_head`.
        return config
    config = deepcopy(config)
    config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
    return config


def untie_head(model: Any) -> None:
    """Gives an encoder-decoder a head of its own, as the stock loader does when it finds one stored.

    `tie_word_embeddings: false` would also part the two embeddings, or stop T5 from scaling its output.
    """
    if head := model.get_output_embeddings():
        head.weight = nn.Parameter(torch.empty_like(head.weight))
        name = next(name for name, module in model.named_modules() if module is head)
        model.all_tied_weights_keys.pop(f"{name}.weight", None)


def read_config(folder: Path, trust_remote_code: bool) -> PreTrainedConfig:
    """Loads a config.json, for training, `sample` and `inspect` alike."""
    return AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)


def needs_remote_code(error: Exception) -> bool:
    """Whether a stock loader failed because it was not allowed to run the model's remote code."""
    return "trust_remote_code" in str(error)


def remote_code_message(model: str | Path, fix: str = "add --trust-remote-code") -> str:
    return f"{model} comes with remote code. Read its Python files, then {fix}."


def _out_of_date(model: ModelSpec, error: Exception, fix: str = "", key: str = "model.path") -> UsageError:
    fix = fix or (
        "Remove model.trust_remote_code if transformers has this architecture, or fix the code in a copy of the "
        "model's folder. Or train with the transformers that it was written for, and save with `zlaunch export`."
    )
    cause, *_ = f"{type(error).__name__}: {error}".splitlines()
    return UsageError(
        f"the code of {model.path} fails with transformers {transformers.__version__} ({cause}). {fix}", key
    )


@contextmanager
def remote_code_trial(model: ModelSpec, fix: str = "", key: str = "model.path") -> Iterator[None]:
    """Refuses remote code that is out of date for the installed transformers.

    Any other error is ignored, since it may come from trying the code with no weights, no GPU and no ranks.
    """
    try:
        yield
    except _OUT_OF_DATE as error:
        raise _out_of_date(model, error, fix, key) from error
    except ZlaunchError:
        raise
    except Exception:
        pass


@contextmanager
def explain_load_errors(model: ModelSpec, what: str, key: str = "model.path") -> Iterator[None]:
    """Turns a failure to load `what`, a part of the spec's model, into a message that names the fix."""
    try:
        yield
    except (OSError, ValueError, KeyError, *_OUT_OF_DATE) as error:
        # transformers itself names the packages that the code needs.
        if model.trust_remote_code and isinstance(error, (KeyError, *_OUT_OF_DATE)) and "pip install" not in str(error):
            raise _out_of_date(model, error) from error
        if needs_remote_code(error) and not model.trust_remote_code:
            raise UsageError(remote_code_message(model.path, "set model.trust_remote_code: true"), key) from error
        raise UsageError(f"the {what} of {model.path} can't be loaded: {in_one_line(error)}", key) from error
