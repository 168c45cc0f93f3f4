"""Loads and saves what turns text and images into a language model's inputs: its tokenizer and processor.

Training and `zlaunch sample` load them through the same functions, so a result is prompted as it was trained.

They are saved as the base's files with the fewest changes. Files that transformers 5 saves anew don't load in
transformers 4, which llama.cpp's converter and many servers use.
"""

import json
import re
import string
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from copy import copy
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer
from transformers import (
    AutoModelForImageTextToText,
    AutoProcessor,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedTokenizerBase,
    PreTrainedTokenizerFast,
)
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from zlaunch.compat.huggingface import has_class_for
from zlaunch.compat.versions import torchvision_command
from zlaunch.data.text.encode import RowEncoder
from zlaunch.data.text.layouts import NO_VISION
from zlaunch.data.text.rows import BadRow
from zlaunch.data.text.template import with_defaults, words_in
from zlaunch.data.text.vision import Vision
from zlaunch.errors import UsageError, in_one_line, some_of
from zlaunch.models.overrides import Overrides
from zlaunch.models.prequantized import stored_quantization
from zlaunch.models.pretrained import explain_load_errors, read_config
from zlaunch.models.side_files import CODE_FILES, PROCESSOR_FILES, TEMPLATE_FILES, TOKENIZER_FILES, copy_files, files_in
from zlaunch.spec import Spec
from zlaunch.spec.checks import BUILDING_ON_AN_ADAPTER
from zlaunch.spec.prompt_format import as_trained, is_all_formatted
from zlaunch.spec.schema import ModelSpec
from zlaunch.tasks.language.kinds import CAUSAL, kind_for
from zlaunch.tasks.language.markers import apply_model_keys
from zlaunch.tensors.writer import VerificationError

# Texts that tokenizers tend to split differently.
_PROBES = (
    "Hello, world! I'm sure THEY'LL say it's HTTPServer.",
    "primes = [\n    2,\n    3,\n]",
    " a  b   1\t\tc \r\n\n\n d\u00a0e\u200bf ",
    "1 22 333 4444 1234567.890 a1b2",
    "Zo\u00eb, Zoe\u0308, \ufb01n, \uff21\uff11, \u00bd, \u20ac, \U0001f98a",
    "東京タワー 서울 Москва हिन्दी ภาษาไทย العَرَبِيَّة",
    string.punctuation + "\n/" + string.ascii_letters,
)
_TOKEN_FIELDS = ("content", "single_word", "lstrip", "rstrip", "normalized", "special")
_PART_FILES = {
    "image_processor": "preprocessor_config.json",
    "video_processor": "video_preprocessor_config.json",
    "feature_extractor": "preprocessor_config.json",
}


class Tokenization:
    """The config, tokenizer and processor of the spec's model. No weights are needed.

    A vision-language model whose processor can't be used still trains on text. `no_images` then says why.
    """

    def __init__(self, spec: Spec, folder: Path) -> None:
        self.folder = folder
        self._model = spec.model
        self.overrides = Overrides(folder, _trainable_config(spec.model, folder), spec.model.overrides)
        self.config = self.overrides.config
        self.kind = kind_for(spec, self.config)
        self.tokenizer = load_tokenizer(spec.model, folder)
        if self.tokenizer.eos_token_id is None and not self.kind.pools:
            raise UsageError(f"{spec.model.path} has no EOS token. Name one with model.eos_token.", "model.path")
        stored = self.config.get_text_config().vocab_size
        self.vocabulary: int = max(stored, len(self.tokenizer)) if spec.model.add_tokens else stored
        self.max_length = min(spec.data.max_length or sys.maxsize, position_limit(self.config))
        self.vision: Vision | None = None
        self.no_images: str | None = None
        if "images" not in spec.task_row.columns:
            self.no_images = f"`task: {spec.task}` takes text only. Remove them."
        try:
            self.vision = self._load_vision()
        except BadRow as why:
            self.no_images = self.no_images or str(why)
            if spec.model.processor:
                raise UsageError(f"it is for images, and {why}", "model.processor") from why
        self._apply_template_options()
        self.generation_config: GenerationConfig | None = None  # the stored one
        if (folder / "generation_config.json").exists():
            with explain_load_errors(spec.model, "generation_config.json"):
                self.generation_config = GenerationConfig.from_pretrained(folder)
        stops = stop_tokens(self.generation_config or GenerationConfig.from_model_config(self.config))
        self.encoder = self.kind.encoder(self.tokenizer, self.max_length, self.vision, spec.data, stops)
        if spec.grpo:
            self.encoder.new_tokens = spec.grpo.max_new_tokens
        if spec.distill and spec.distill.on_policy == 1:
            self.encoder.new_tokens = spec.distill.new_tokens

    def save(self, folder: Path) -> None:
        model = self._model
        save_tokenizer(self.tokenizer, self.folder, folder, model.trust_remote_code, bool(model.eos_token))
        if self.vision:
            save_processor(self._stock_processor, self.vision.template, self.folder, folder, model.processor)

    def prompt_tokens(self, prompt: str, as_chat: bool) -> list[int]:
        try:
            tokens = tokenize_prompt(prompt, as_chat, self.tokenizer, self.encoder)
        except BadRow as error:
            raise UsageError(str(error), "eval.prompts") from error
        if not 0 < len(tokens) < position_limit(self.config):
            raise UsageError(f"a prompt of {len(tokens)} tokens leaves the model no room to answer.", "eval.prompts")
        return tokens

    def _apply_template_options(self) -> None:
        """Writes the options into the template, so that the result renders by default as it was trained."""
        if not (options := self._model.template_options):
            return
        stored: Any = self.tokenizer.chat_template
        texts = list(stored.values()) if isinstance(stored, dict) else [stored]
        if self.vision:
            texts.append(self.vision.template)
        words = {word for text in filter(None, texts) for word in words_in(text)}
        if unknown := options.keys() - (words - {"messages", "tools", "add_generation_prompt"}):
            raise UsageError(f"the chat template has no option {min(unknown)}. Remove it.", "model.template_options")
        if isinstance(stored, dict):
            self.tokenizer.chat_template = {name: with_defaults(text, options) for name, text in stored.items()}
        elif stored:
            self.tokenizer.chat_template = with_defaults(stored, options)
        if self.vision:
            self.vision.template = with_defaults(self.vision.template, options)

    def _load_vision(self) -> Vision:
        """Raises BadRow with the reason if the model can't be trained on images."""
        model = self._model
        if self.kind is not CAUSAL:
            raise BadRow(f"{self.kind.name} trains on text only. Remove them.")
        if not has_vision(self.config):
            if hasattr(self.config, "auto_map"):
                raise BadRow("zlaunch can't drive a vision tower in remote code. Give a model that transformers has.")
            raise BadRow(NO_VISION)
        if getattr(self.config.get_text_config(), "cross_attention_layers", None):
            raise BadRow("the model reads them by cross-attention, which zlaunch can't train. Give another model.")
        self._stock_processor = processor = read_processor(self.folder, model.trust_remote_code, model.processor)
        known = {*processor.image_processor.valid_kwargs.__annotations__, *processor.to_dict()}
        if unknown := model.processor.keys() - known:  # The processor would ignore them.
            raise UsageError(f"it has no setting {min(unknown)}, only {some_of(sorted(known), 50)}.", "model.processor")
        if not (template := (not model.chat_template and processor.chat_template) or self.tokenizer.chat_template):
            raise BadRow("the model has no chat template. Set model.chat_template.")
        return vision_of(processor, self.tokenizer, template, self.folder, model.processor)


def has_vision(config: PreTrainedConfig) -> bool:
    return has_class_for(AutoModelForImageTextToText, config)


def stop_tokens(config: GenerationConfig) -> list[int]:
    eos = config.eos_token_id
    if eos is None:
        return []
    return eos if isinstance(eos, list) else [eos]


def position_limit(config: PreTrainedConfig) -> int:
    """The model's context length, with its RoPE scaling."""
    text = config.get_text_config()
    limit = getattr(text, "max_position_embeddings", None)
    if not limit or limit < 0:
        return sys.maxsize
    if re.search("roberta|camembert|longformer|mpnet|data2vec-text|xmod|luke|ibert", text.model_type):
        return limit - text.pad_token_id - 1  # Their positions begin after the padding's.
    rope = getattr(text, "rope_parameters", None) or {}
    kind = rope.get("rope_type")
    factor = rope.get("factor") or 1
    if kind == "yarn":  # the limit is the extended length, unless the user has added the scaling
        return max(limit, int((rope.get("original_max_position_embeddings") or limit) * factor))
    return int(limit * factor) if kind in ("linear", "dynamic") else limit


def _trainable_config(model: ModelSpec, folder: Path) -> PreTrainedConfig:
    if not (folder / "config.json").exists():  # the spec's checks have seen a local folder, and not a hub model
        raise UsageError(
            f"{model.path} has no config.json, and may be an adapter. {BUILDING_ON_AN_ADAPTER}", "model.path"
        )
    with explain_load_errors(model, "config.json"):
        config = read_config(folder, model.trust_remote_code)
    stored_quantization(folder)  # It refuses a method that can't be read, before the long download.
    return config


def load_tokenizer(model: ModelSpec, folder: Path) -> PreTrainedTokenizerBase:
    """The model's tokenizer, with the spec's chat template, new tokens and EOS."""
    with explain_load_errors(model, "tokenizer"):
        tokenizer = read_tokenizer(folder, model.trust_remote_code)
    require_vocabulary(tokenizer, model.path)
    apply_model_keys(tokenizer, model)
    return tokenizer


def read_tokenizer(folder: Path, trust_remote_code: bool) -> PreTrainedTokenizerBase:
    """Loads a tokenizer that splits text as its tokenizer.json does, since the model was trained with that.

    Most of transformers' classes take only the vocabulary from that file, and split text in their own way.
    """
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
    kind = type(tokenizer)
    file = folder / "tokenizer.json"
    is_rebuilt = kind is not PreTrainedTokenizerFast and kind.__module__.startswith("transformers.")
    if is_rebuilt and isinstance(tokenizer, PreTrainedTokenizerFast) and file.is_file():
        before = _probed(tokenizer)
        stored = Tokenizer.from_file(str(file))
        for step in ("normalizer", "pre_tokenizer", "model", "decoder"):
            setattr(tokenizer.backend_tokenizer, step, getattr(stored, step))
        tokenizer.auto_tokenizer_differs = _probed(tokenizer) != before
    return tokenizer


def auto_tokenizer_differs(tokenizer: PreTrainedTokenizerBase) -> bool:
    """Whether `AutoTokenizer` splits some text otherwise than this tokenizer, which follows tokenizer.json."""
    return getattr(tokenizer, "auto_tokenizer_differs", False)


def require_vocabulary(tokenizer: PreTrainedTokenizerBase, model: str | Path) -> None:
    """Refuses the tokenizer that transformers builds from no files, which knows nothing but its special tokens."""
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise UsageError(f"{model} has no tokenizer. Copy in the files of its base model's.", "model.path")


def tokenize_prompt(prompt: str, as_chat: bool, tokenizer: PreTrainedTokenizerBase, encoder: RowEncoder) -> list[int]:
    prompt = as_trained(prompt, encoder.data)
    if (as_chat and not is_all_formatted(encoder.data)) or not encoder.is_causal:
        return encoder.question(prompt)
    system = encoder.data.system
    tokens = tokenizer(f"{system}\n\n{prompt}" if system else prompt)["input_ids"]
    has_appended_eos = len(tokens) > 1 and tokens[-1] == tokenizer.eos_token_id
    return tokens[:-1] if has_appended_eos else tokens


def read_processor(folder: Path, trust_remote_code: bool, settings: dict[str, Any]) -> Any:
    """Loads the stock processor. Raises BadRow with the reason if it can't be used for images."""
    try:
        processor = AutoProcessor.from_pretrained(folder, trust_remote_code=trust_remote_code, **settings)
    except (ImportError, OSError, ValueError, TypeError) as error:
        if "torchvision" in str(error).lower():
            raise BadRow(f"the model's processor needs torchvision. Run `{torchvision_command()}`.") from error
        raise BadRow(f"the model's processor can't be loaded: {in_one_line(error)}") from error
    if not (hasattr(processor, "image_processor") and hasattr(processor, "image_token")):
        raise BadRow(f"the model's {type(processor).__name__} marks no place for an image in the text.")
    return processor


def vision_of(
    stock_processor: Any, tokenizer: PreTrainedTokenizerBase, template: Any, folder: Path, settings: dict[str, Any]
) -> Vision:
    """Gives a copy of the processor this tokenizer, and the PIL image backend if it has one.

    With PIL, the pixels do not depend on whether torchvision is installed.
    """
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    processor = copy(stock_processor)
    processor.tokenizer = tokenizer
    with suppress(ValueError):
        processor.image_processor = AutoImageProcessor.from_pretrained(
            folder, backend="pil", trust_remote_code=False, **settings
        )
    return Vision(processor, template["default"] if isinstance(template, dict) else template)


def save_tokenizer(
    tokenizer: PreTrainedTokenizerBase, source: Path, folder: Path, trust_remote_code: bool, sets_eos: bool = False
) -> None:
    """Leaves in `folder` a tokenizer that loads as the one that was trained with."""

    def differences() -> set[str]:
        wanted = _behavior(tokenizer)
        try:
            saved = read_tokenizer(folder, trust_remote_code)
        except (OSError, ValueError, TypeError):
            return set(wanted)
        found = {aspect for aspect, value in _behavior(saved).items() if value != wanted[aspect]}
        return found | {"class"} if auto_tokenizer_differs(saved) and not auto_tokenizer_differs(tokenizer) else found

    copy_files(source, folder, TOKENIZER_FILES + (CODE_FILES if trust_remote_code else ()))
    if sets_eos:
        _set_eos(tokenizer, folder)
    found = differences()
    for amend, aspects in (
        (_name_class, {"class"}),
        (_add_tokens, {"tokens"}),
        (_replace_template, {"template"}),
        (_name_class, {"splitting"}),
        (_save_anew, {"class", "tokens", "template", "splitting"}),
    ):
        if found & aspects:
            amend(tokenizer, folder)
            found = differences()
    if found:
        raise VerificationError("the tokenizer, once saved, does not load as the one in use")


def save_processor(processor: Any, template: str, source: Path, folder: Path, settings: dict[str, Any]) -> None:
    """Saves a processor that was loaded with these `settings`. Its tokenizer must be in `folder` already."""
    copy_files(source, folder, PROCESSOR_FILES)
    if settings:
        _amend_processor(processor, settings, folder)
    try:
        saved = type(processor).from_pretrained(folder)
    except (OSError, ValueError) as error:
        raise VerificationError(f"the processor, once saved, does not load ({error})") from error
    has_template = _templates(saved.chat_template).get("default") == _templates(template)["default"]
    if not has_template and not _replace_processors_template(template, folder):
        (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
    if saved.to_dict() != processor.to_dict():
        raise VerificationError("the processor, once saved, does not load as the one in use")


def _name_class(tokenizer: PreTrainedTokenizerBase, folder: Path) -> None:
    """Names the tokenizer's class. The base's config.json may have decided it, and an adapter has none."""
    is_generic = type(tokenizer) is PreTrainedTokenizerFast  # its name in transformers 5 is unknown to 4
    with _editing(folder / "tokenizer_config.json") as config:
        config["tokenizer_class"] = "PreTrainedTokenizerFast" if is_generic else type(tokenizer).__name__


def _add_tokens(tokenizer: PreTrainedTokenizerBase, folder: Path) -> None:
    """Adds the missing tokens to each of the files that list added tokens."""
    tokens = {
        number: {field: getattr(token, field) for field in _TOKEN_FIELDS}
        for number, token in sorted(tokenizer.added_tokens_decoder.items())
    }
    has_json = (folder / "tokenizer.json").exists()
    if has_json:
        with _editing(folder / "tokenizer.json") as stored:
            added = stored["added_tokens"]
            known = {token["id"] for token in added}
            added += [{"id": number} | token for number, token in tokens.items() if number not in known]
    with _editing(folder / "tokenizer_config.json") as config:
        if "added_tokens_decoder" in config or not has_json:
            listed = config.setdefault("added_tokens_decoder", {})
            listed |= {str(number): token for number, token in tokens.items() if str(number) not in listed}
    if (folder / "added_tokens.json").exists():
        with _editing(folder / "added_tokens.json") as ids:
            ids |= {token["content"]: number for number, token in tokens.items() if number >= tokenizer.vocab_size}


def _set_eos(tokenizer: PreTrainedTokenizerBase, folder: Path) -> None:
    _add_tokens(tokenizer, folder)  # Otherwise loading would add a new EOS, and hide that the files lack it.
    for name in ("tokenizer_config.json", "special_tokens_map.json"):
        with _editing(folder / name) as config:
            if config or name == "tokenizer_config.json":
                config["eos_token"] = tokenizer.eos_token


def _replace_template(tokenizer: PreTrainedTokenizerBase, folder: Path) -> None:
    """Writes the chat template to every place that has one, since programs differ in which they read first."""
    template = tokenizer.chat_template
    templates = _templates(template)
    for stale in files_in(folder, ("chat_template.jinja", "additional_chat_templates/*")):
        stale.unlink()
    for name, text in templates.items():
        path = folder / ("chat_template.jinja" if name == "default" else f"additional_chat_templates/{name}.jinja")
        if path.parent in (folder, folder / "additional_chat_templates"):  # a name from a config is not a path
            path.parent.mkdir(exist_ok=True)
            path.write_text(text, encoding="utf-8")
    with _editing(folder / "tokenizer_config.json") as config:
        if "chat_template" in config:
            named = [{"name": name, "template": text} for name, text in templates.items()]
            config["chat_template"] = named if isinstance(template, dict) else template
    if "default" in templates:
        _replace_processors_template(templates["default"], folder)


def _save_anew(tokenizer: PreTrainedTokenizerBase, folder: Path) -> None:
    """The last resort, for a tokenizer class in remote code, which may keep its state anywhere."""
    for stale in files_in(folder, (*TEMPLATE_FILES, "special_tokens_map.json", "added_tokens.json")):
        stale.unlink()
    tokenizer.save_pretrained(folder)


def _replace_processors_template(template: str, folder: Path) -> bool:
    """Updates the older places, which a processor prefers to chat_template.jinja. Returns whether there are any."""
    found = False
    for name in ("chat_template.json", "processor_config.json"):
        with _editing(folder / name) as config:
            if config.get("chat_template"):
                config["chat_template"] = template
                found = True
    return found


def _amend_processor(processor: Any, settings: dict[str, Any], folder: Path) -> None:
    """Writes each setting to every part of the processor that takes it, as `from_pretrained` hands it out."""
    with _editing(folder / "processor_config.json") as config:
        config |= {key: settings[key] for key in settings.keys() & processor.to_dict().keys()}
        for name, file in _PART_FILES.items():
            if (part := getattr(processor, name, None)) is None:
                continue
            known = {*part.to_dict(), *getattr(getattr(part, "valid_kwargs", None), "__annotations__", ())}
            taken = {key: value for key, value in settings.items() if key in known}
            if name in config:
                config[name] |= taken
            if (folder / file).exists():
                with _editing(folder / file) as part_config:
                    part_config |= taken


@contextmanager
def _editing(path: Path) -> Iterator[dict[str, Any]]:
    """Yields a JSON file's values, which are empty if it is missing. It is written only if they change."""
    stored = path.read_bytes() if path.exists() else b"{}"
    values = json.loads(stored)
    yield values
    if values != json.loads(stored):
        path.write_text(json.dumps(values, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def _templates(template: str | dict[str, str] | None) -> dict[str, str]:
    """The templates by name, with the line ends that reading a file and Jinja both give."""
    named = {"default": template} if isinstance(template, str) else template or {}
    return {name: re.sub(r"\r\n?", "\n", text) for name, text in named.items()}


def _probed(tokenizer: PreTrainedTokenizerBase) -> list[list[int]]:
    eos = tokenizer.eos_token or ""
    return tokenizer([*_PROBES, f"a{eos}b{eos} c{eos}\nd"], verbose=False)["input_ids"]


def _behavior(tokenizer: PreTrainedTokenizerBase) -> dict[str, Any]:
    return {
        "class": tokenizer.eos_token_id,
        "tokens": (len(tokenizer), tokenizer.get_added_vocab()),
        "template": _templates(tokenizer.chat_template),
        "splitting": _probed(tokenizer),
    }
