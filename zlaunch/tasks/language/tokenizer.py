"""All that turns rows into a language model's inputs: its config, tokenizer and processor. No weights are needed."""

import sys
from contextlib import suppress
from copy import copy
from pathlib import Path
from typing import Any

from transformers import (
    AddedToken,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoProcessor,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedTokenizerBase,
)
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from zlaunch.compat.huggingface import has_class_for
from zlaunch.compat.versions import torchvision_command
from zlaunch.data.cells import BadRow
from zlaunch.data.text.encode import RowEncoder
from zlaunch.data.text.layouts import NO_VISION
from zlaunch.data.text.template import PLAIN_TEMPLATE_TEXT, with_defaults, words_in
from zlaunch.data.text.vision import Vision
from zlaunch.errors import UsageError, some_of
from zlaunch.models.pretrained import explained, first_line
from zlaunch.models.side_files import read_tokenizer, save_processor, save_tokenizer
from zlaunch.spec import Spec
from zlaunch.spec.checks import BUILDING_ON_AN_ADAPTER
from zlaunch.spec.schema import PLAIN_TEMPLATE, ModelSpec

# MERGED tasks.tokenizer: Loads a language model's tokenizer, with the spec's chat template and new tokens.


def load_tokenizer(model: ModelSpec, folder: Path) -> PreTrainedTokenizerBase:
    with explained(model, "tokenizer"):
        tokenizer = read_tokenizer(folder, model.trust_remote_code)
    # With no files, transformers builds a tokenizer that knows nothing but its special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise UsageError(f"{model.path} has no tokenizer. Copy in the files of its base model's.", "model.path")
    if tokenizer.eos_token_id is None:
        raise UsageError(f"{model.path} has no EOS token. Set eos_token in its tokenizer_config.json.", "model.path")
    if model.chat_template == PLAIN_TEMPLATE:
        tokenizer.chat_template = PLAIN_TEMPLATE_TEXT
    elif model.chat_template:
        with explained(model, f"chat template {model.chat_template}", "model.chat_template"):
            tokenizer.chat_template = Path(model.chat_template).read_text(encoding="utf-8-sig")
    known = tokenizer.get_vocab() if model.add_tokens else {}  # adding one of those would split the words that hold it
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in model.add_tokens if token not in known])
    return tokenizer


class Tokenization:
    """A vision-language model whose processor can't be used still trains on text. `no_images` then says why."""

    def __init__(self, spec: Spec, folder: Path) -> None:
        self.folder, self._model = folder, spec.model
        self.config, self.tokenizer = _load_config(spec.model, folder), load_tokenizer(spec.model, folder)
        stored = self.config.get_text_config().vocab_size
        self.vocabulary: int = max(stored, len(self.tokenizer)) if spec.model.add_tokens else stored
        self.max_length = min(spec.data.max_length or sys.maxsize, position_limit(self.config))
        self.vision: Vision | None = None
        self.no_images: str | None = (
            None if "images" in spec.task_row.columns else f"`task: {spec.task}` takes text only. Remove them."
        )
        try:
            self.vision = self._load_vision()
        except BadRow as why:
            self.no_images = self.no_images or str(why)
            if spec.model.processor:
                raise UsageError(f"it is for images, and {why}", "model.processor") from why
        self._apply_template_options()
        self.encoder = RowEncoder(self.tokenizer, self.max_length, self.vision, spec.data, self._stop_tokens())

    def save(self, folder: Path) -> None:
        save_tokenizer(self.tokenizer, self.folder, folder, self._model.trust_remote_code)
        if self.vision:
            save_processor(self._stock_processor, self.vision.template, self.folder, folder, self._model.processor)

    def closing_token(self) -> int | None:
        return self.encoder.closing_token()

    def prompt_tokens(self, prompt: str, as_chat: bool) -> list[int]:
        if as_chat:
            try:
                tokens = self.encoder.question(prompt)
            except BadRow as error:
                raise UsageError(str(error), "eval.prompts") from error
        else:
            tokens = self.tokenizer(prompt)["input_ids"]
            tokens = tokens[:-1] if tokens[1:][-1:] == [self.tokenizer.eos_token_id] else tokens  # some append one
        if not 0 < len(tokens) < position_limit(self.config):
            raise UsageError(f"a prompt of {len(tokens)} tokens leaves the model no room to answer.", "eval.prompts")
        return tokens

    def _apply_template_options(self) -> None:
        """They go into the template, so that the result renders by default as it was trained."""
        if not (options := self._model.template_options):
            return
        stored: Any = self.tokenizer.chat_template
        texts = [*(stored.values() if isinstance(stored, dict) else [stored])]
        texts += [self.vision.template] if self.vision else []
        words = {word for text in filter(None, texts) for word in words_in(text)}
        if strays := options.keys() - (words - {"messages", "tools", "add_generation_prompt"}):
            raise UsageError(f"the chat template has no option {min(strays)}. Remove it.", "model.template_options")
        if isinstance(stored, dict):
            self.tokenizer.chat_template = {name: with_defaults(text, options) for name, text in stored.items()}
        elif stored:
            self.tokenizer.chat_template = with_defaults(stored, options)
        if self.vision:
            self.vision.template = with_defaults(self.vision.template, options)

    def _stop_tokens(self) -> list[int]:
        """Those that `generate` ends at."""
        if (self.folder / "generation_config.json").exists():
            with explained(self._model, "generation_config.json"):
                return stop_tokens(GenerationConfig.from_pretrained(self.folder))
        return stop_tokens(GenerationConfig.from_model_config(self.config))

    def _load_vision(self) -> Vision:
        model = self._model
        if not has_vision(self.config):
            own = "zlaunch can't drive a vision tower in a model's own code. Give a model that transformers has."
            raise BadRow(own if hasattr(self.config, "auto_map") else NO_VISION)
        if getattr(self.config.get_text_config(), "cross_attention_layers", None):
            raise BadRow("the model reads them by cross-attention, which zlaunch can't train. Give another model.")
        try:
            processor = AutoProcessor.from_pretrained(
                self.folder, trust_remote_code=model.trust_remote_code, **model.processor
            )
        except (ImportError, OSError, ValueError, TypeError) as error:
            if "torchvision" in str(error).lower():
                raise BadRow(f"the model's processor needs torchvision. Run `{torchvision_command()}`.") from error
            raise BadRow(f"the model's processor can't be loaded: {first_line(error)}") from error
        if not (hasattr(processor, "image_processor") and hasattr(processor, "image_token")):
            raise BadRow(f"the model's {type(processor).__name__} marks no place for them in the text.")
        known = {*processor.image_processor.valid_kwargs.__annotations__, *processor.to_dict()}
        if strays := model.processor.keys() - known:  # it would pass over them
            raise UsageError(f"it has no setting {min(strays)}, only {some_of(sorted(known), 50)}.", "model.processor")
        if not (template := (not model.chat_template and processor.chat_template) or self.tokenizer.chat_template):
            raise BadRow("the model has no chat template. Set model.chat_template.")
        self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token
        self._stock_processor, processor = processor, copy(processor)
        processor.tokenizer = self.tokenizer
        with suppress(ValueError):  # where there is one for PIL, the pixels do not depend on what else is installed
            processor.image_processor = AutoImageProcessor.from_pretrained(
                self.folder, backend="pil", **model.processor
            )
        return Vision(processor, template["default"] if isinstance(template, dict) else template)


def has_vision(config: PreTrainedConfig) -> bool:
    return has_class_for(AutoModelForImageTextToText, config)


def stop_tokens(config: GenerationConfig) -> list[int]:
    own = config.eos_token_id
    return own if isinstance(own, list) else [] if own is None else [own]


def position_limit(config: PreTrainedConfig) -> int:
    text = config.get_text_config()
    limit = getattr(text, "max_position_embeddings", None)
    if not limit or limit < 0:
        return sys.maxsize
    rope = getattr(text, "rope_parameters", None) or {}
    kind, factor = rope.get("rope_type"), rope.get("factor") or 1
    if kind == "yarn":  # the limit is the extended length, unless the user has added the scaling
        return max(limit, int((rope.get("original_max_position_embeddings") or limit) * factor))
    return int(limit * factor) if kind in ("linear", "dynamic") else limit


def _load_config(model: ModelSpec, folder: Path) -> PreTrainedConfig:
    if not (folder / "config.json").exists():  # the spec's checks have seen a local folder, and not a hub model
        raise UsageError(
            f"{model.path} has no config.json, and may be an adapter. {BUILDING_ON_AN_ADAPTER}", "model.path"
        )
    with explained(model, "config.json"):
        config = AutoConfig.from_pretrained(folder, trust_remote_code=model.trust_remote_code)
    if getattr(config, "quantization_config", None):
        raise UsageError(
            f"{model.path} is quantized. Give the model in bf16, fp16 or fp32; model.quantize packs it.", "model.path"
        )
    has_own_class = "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    is_known = has_class_for(AutoModelForCausalLM, config) or has_vision(config)
    if config.is_encoder_decoder or not (has_own_class or is_known):
        raise UsageError(
            f"{model.path} is a {config.model_type}, and this task needs a causal language model.", "model.path"
        )
    if getattr(config, "is_decoder", None) is False and any("MaskedLM" in n for n in config.architectures or ()):
        raise UsageError(f"{model.path} sees ahead, and this task needs a causal language model.", "model.path")
    return config
