"""Loads a language model's tokenizer, with the spec's chat template and new tokens."""

from pathlib import Path

from transformers import AddedToken, PreTrainedTokenizerBase

from zlaunch.data.rendering import PLAIN_TEMPLATE_TEXT
from zlaunch.errors import UsageError
from zlaunch.spec.schema import PLAIN_TEMPLATE, ModelSpec
from zlaunch.tasks.remote_code import explained
from zlaunch.weights.tokenizer_files import read_tokenizer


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
