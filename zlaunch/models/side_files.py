"""The files beside a model's weights: its configs, tokenizer, processor, license and remote code."""

import json
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

# A result has the base's side files, byte for byte, so that it loads wherever the base does. They are amended only for
# export.dtype, new tokens, an untied head, a stop token, the chat template, model.processor and a private path.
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
    if "dtype" in changes:
        changes["torch_dtype"] = changes["dtype"]
    for section in (config, *(value for value in config.values() if isinstance(value, dict))):
        section |= {key: value for key, value in changes.items() if key in section}
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")


def amend_vocabulary(folder: Path, size: int) -> None:
    """Sets the text model's vocab_size. Other parts of the model may have a vocabulary too, and keep it."""
    config = json.loads((folder / "config.json").read_bytes())
    config.get("text_config", config)["vocab_size"] = size
    if "vocab_size" in config:
        config["vocab_size"] = size
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")


def save_stop_tokens(tokens: list[int], source: Path, folder: Path) -> None:
    name = "generation_config.json"
    settings = json.loads((source / name).read_bytes()) if (source / name).exists() else {}
    settings.pop("_from_model_config", None)  # it lets transformers put config.json's values back
    (folder / name).write_text(json.dumps(settings | {"eos_token_id": tokens}, indent=2) + "\n")
