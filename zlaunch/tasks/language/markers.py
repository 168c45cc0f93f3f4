"""The spec's changes to a tokenizer: its chat template, new tokens and EOS, and the markers that these rely on."""

import json
import re
from pathlib import Path

from transformers import AddedToken, PreTrainedTokenizerBase

from zlaunch.errors import UsageError, some_of
from zlaunch.models.pretrained import explain_load_errors
from zlaunch.spec.chat_templates import CHAT_TEMPLATES
from zlaunch.spec.schema import ModelSpec, is_jinja

_MARKERS = {marker for template in CHAT_TEMPLATES.values() for marker in template.markers}
_LIKE_A_MARKER = re.compile(r"<\|\w{1,40}\|>")


def apply_model_keys(tokenizer: PreTrainedTokenizerBase, model: ModelSpec) -> None:
    known = tokenizer.get_vocab() if model.add_tokens else {}  # adding one of those would split the words that hold it
    special = {*_MARKERS, model.eos_token}  # Decoding leaves these out of an answer.
    new = [token for token in model.add_tokens if token not in known]
    tokenizer.add_tokens([AddedToken(token, normalized=False, special=token in special) for token in new])
    if model.eos_token:
        _set_eos(tokenizer, model, model.eos_token)
    if model.chat_template:
        tokenizer.chat_template = _template_text(tokenizer, model, model.chat_template)


def note_on_markers(tokenizer: PreTrainedTokenizerBase, model: ModelSpec) -> str | None:
    """A note if the user's own template has what look like markers, and they are no tokens. Some formats mean that."""
    if not model.chat_template or model.chat_template in CHAT_TEMPLATES or not isinstance(tokenizer.chat_template, str):
        return None
    markers = sorted(
        {*_LIKE_A_MARKER.findall(tokenizer.chat_template), *filter(tokenizer.chat_template.count, _MARKERS)}
    )
    if not (split := _split_markers(tokenizer, markers)):
        return None
    return (
        f"The tokenizer has no token for {some_of(split)} of the chat template. They train as ordinary text, at which "
        "generation can't stop. To make them tokens, list them in model.add_tokens."
    )


def _set_eos(tokenizer: PreTrainedTokenizerBase, model: ModelSpec, token: str) -> None:
    if token not in tokenizer.get_vocab():
        raise UsageError(f"the tokenizer has no token {token}. {_advice_to_add([token], model)}", "model.eos_token")
    if token not in {*tokenizer.get_added_vocab(), *tokenizer.all_special_tokens}:
        # Loading the result would make it special, and so split every word that holds it.
        raise UsageError(f"{token} is an ordinary piece of text. Choose a special token.", "model.eos_token")
    tokenizer.eos_token = token


def _template_text(tokenizer: PreTrainedTokenizerBase, model: ModelSpec, template: str) -> str:
    if is_jinja(template):
        return template
    if template not in CHAT_TEMPLATES or Path(template).is_file():
        with explain_load_errors(model, f"chat template {template}", "model.chat_template"):
            return Path(template).read_text(encoding="utf-8-sig")
    if split := _split_markers(tokenizer, list(CHAT_TEMPLATES[template].markers)):
        raise UsageError(
            f"the tokenizer lacks {some_of(split)}, which {template} is written with. {_advice_to_add(split, model)} "
            "Or choose plain, which needs none.",
            "model.chat_template",
        )
    return CHAT_TEMPLATES[template].text


def _split_markers(tokenizer: PreTrainedTokenizerBase, markers: list[str]) -> list[str]:
    return [marker for marker in markers if marker not in tokenizer.tokenize(marker)]


def _advice_to_add(tokens: list[str], model: ModelSpec) -> str:
    listed = json.dumps(list(dict.fromkeys([*model.add_tokens, *tokens])), ensure_ascii=False)
    return f"To train {'them as new tokens' if tokens[1:] else 'it as a new token'}, set model.add_tokens: {listed}."
