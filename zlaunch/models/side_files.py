"""What a result carries beside its weights. Unchanged files are copied byte for byte, for older libraries' sake."""

import json
import re
import shutil
import string
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer
from transformers import AutoTokenizer, PreTrainedTokenizerBase, PreTrainedTokenizerFast

from zlaunch.tensors.writer import VerificationError

PROCESSOR_FILES = ("*processor_config.json",)
MODEL_SETTINGS = ("config.json", "generation_config.json", *PROCESSOR_FILES, "LICENSE*", "NOTICE*")
CODE_FILES = ("*.py",)
TEMPLATE_FILES = ("chat_template.*", "additional_chat_templates/*")
TOKENIZER_FILES = (
    "tokenizer*", "special_tokens_map.json", "added_tokens.json", "vocab*", "merges.txt", "tekken.json", "*.model",
    "*.tiktoken", "*.spm", "*.codes", *TEMPLATE_FILES,
)  # fmt: skip


def files_in(folder: Path, patterns: Iterable[str]) -> list[Path]:
    return sorted({path for pattern in patterns for path in folder.glob(pattern) if path.is_file()})


def copy_files(source: Path, folder: Path, patterns: Iterable[str]) -> None:
    for path in files_in(source, patterns):
        copy = folder / path.relative_to(source)
        copy.parent.mkdir(exist_ok=True)
        shutil.copyfile(path, copy)


def amend_config(folder: Path, **changes: Any) -> None:
    """Sets keys of config.json, also in the sections that repeat them and under their older spelling."""
    if not changes:
        return
    config = json.loads((folder / "config.json").read_bytes()) | changes
    changes |= {"torch_dtype": changes["dtype"]} if "dtype" in changes else {}
    for section in (config, *(value for value in config.values() if isinstance(value, dict))):
        section |= {key: value for key, value in changes.items() if key in section}
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")


def amend_vocabulary(folder: Path, size: int) -> None:
    """That of the text alone: other parts may have their own."""
    config = json.loads((folder / "config.json").read_bytes())
    for section in (config.get("text_config", config), *[config] * ("vocab_size" in config)):
        section["vocab_size"] = size
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")


def save_stop_tokens(tokens: list[int], source: Path, folder: Path) -> None:
    name = "generation_config.json"
    settings = json.loads((source / name).read_bytes()) if (source / name).exists() else {}
    settings.pop("_from_model_config", None)  # it lets transformers put config.json's values back
    (folder / name).write_text(json.dumps(settings | {"eos_token_id": tokens}, indent=2) + "\n")


# MERGED weights.tokenizer_files: Reads a tokenizer as its files define it, and saves it and its processor as the
# base's files, amended.  Files that transformers 5 saves anew don't load in transformers 4, which llama.cpp's
# converter and many servers use.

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


def read_tokenizer(folder: Path, trust_remote_code: bool) -> PreTrainedTokenizerBase:
    """Most of transformers' classes take only the vocabulary from tokenizer.json, and split text in their own way.
    The model was trained with the file's, so that is used."""
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
    kind, file = type(tokenizer), folder / "tokenizer.json"
    is_rebuilt = kind is not PreTrainedTokenizerFast and kind.__module__.startswith("transformers.")
    if is_rebuilt and isinstance(tokenizer, PreTrainedTokenizerFast) and file.is_file():
        before, stored = _probed(tokenizer), Tokenizer.from_file(str(file))
        for step in ("normalizer", "pre_tokenizer", "model", "decoder"):
            setattr(tokenizer.backend_tokenizer, step, getattr(stored, step))
        tokenizer.stock_class_drifts = _probed(tokenizer) != before
    return tokenizer


def drifts(tokenizer: PreTrainedTokenizerBase) -> bool:
    """Whether `AutoTokenizer` splits some text otherwise than this one, which follows tokenizer.json."""
    return getattr(tokenizer, "stock_class_drifts", False)


def save_tokenizer(tokenizer: PreTrainedTokenizerBase, source: Path, folder: Path, trust_remote_code: bool) -> None:
    """Leaves in `folder` a tokenizer that loads as the one that was trained with."""

    def differences() -> set[str]:
        wanted = _behaviour(tokenizer)
        try:
            saved = read_tokenizer(folder, trust_remote_code)
        except (OSError, ValueError, TypeError):
            return set(wanted)
        found = {aspect for aspect, value in _behaviour(saved).items() if value != wanted[aspect]}
        return found | {"class"} if drifts(saved) and not drifts(tokenizer) else found

    copy_files(source, folder, TOKENIZER_FILES + (CODE_FILES if trust_remote_code else ()))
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
    """`processor` was loaded with these `settings`. Call it after saving the tokenizer, which is a part of it."""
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
    """The base's config.json may have decided it, and an adapter has none."""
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
            known = {token["id"] for token in stored["added_tokens"]}
            stored["added_tokens"] += [{"id": number} | own for number, own in tokens.items() if number not in known]
    with _editing(folder / "tokenizer_config.json") as config:
        if "added_tokens_decoder" in config or not has_json:
            listed = config.setdefault("added_tokens_decoder", {})
            listed |= {str(number): own for number, own in tokens.items() if str(number) not in listed}
    if (folder / "added_tokens.json").exists():
        with _editing(folder / "added_tokens.json") as ids:
            ids |= {own["content"]: number for number, own in tokens.items() if number >= tokenizer.vocab_size}


def _replace_template(tokenizer: PreTrainedTokenizerBase, folder: Path) -> None:
    """Programs differ in which of a template's places they read first, so none may keep the old one."""
    templates = _templates(template := tokenizer.chat_template)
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
    """The last resort, for a model's own tokenizer class, which may keep its state anywhere."""
    for stale in files_in(folder, (*TEMPLATE_FILES, "special_tokens_map.json", "added_tokens.json")):
        stale.unlink()
    tokenizer.save_pretrained(folder)


def _replace_processors_template(template: str, folder: Path) -> bool:
    """Returns whether the folder has one of the older places, which a processor prefers to chat_template.jinja."""
    found = False
    for name in ("chat_template.json", "processor_config.json"):
        with _editing(folder / name) as config:
            if config.get("chat_template"):
                config["chat_template"] = template
                found = True
    return found


def _amend_processor(processor: Any, settings: dict[str, Any], folder: Path) -> None:
    """Each setting goes to every part that takes it, as `from_pretrained` hands it out."""
    with _editing(folder / "processor_config.json") as config:
        config |= {key: settings[key] for key in settings.keys() & processor.to_dict().keys()}
        for name, file in _PART_FILES.items():
            if (part := getattr(processor, name, None)) is None:
                continue
            known = {*part.to_dict(), *getattr(getattr(part, "valid_kwargs", None), "__annotations__", ())}
            own = {key: value for key, value in settings.items() if key in known}
            if name in config:
                config[name] |= own
            if (folder / file).exists():
                with _editing(folder / file) as apart:
                    apart |= own


@contextmanager
def _editing(path: Path) -> Iterator[dict[str, Any]]:
    """A JSON file's values, or none. The file is written only if they change."""
    stored = path.read_bytes() if path.exists() else b"{}"
    yield (values := json.loads(stored))
    if values != json.loads(stored):
        path.write_text(json.dumps(values, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def _templates(template: str | dict[str, str] | None) -> dict[str, str]:
    """By name, and with the line ends that reading a file and Jinja both give."""
    named = {"default": template} if isinstance(template, str) else template or {}
    return {name: re.sub(r"\r\n?", "\n", text) for name, text in named.items()}


def _probed(tokenizer: PreTrainedTokenizerBase) -> list[list[int]]:
    eos = tokenizer.eos_token or ""
    return tokenizer([*_PROBES, f"a{eos}b{eos} c{eos}\nd"], verbose=False)["input_ids"]


def _behaviour(tokenizer: PreTrainedTokenizerBase) -> dict[str, Any]:
    return {
        "class": tokenizer.eos_token_id,
        "tokens": (len(tokenizer), tokenizer.get_added_vocab()),
        "template": _templates(tokenizer.chat_template),
        "splitting": _probed(tokenizer),
    }
