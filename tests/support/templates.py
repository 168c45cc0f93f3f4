"""The chat templates that TRL installs, each with a tokenizer of one token a byte and the template's control tokens."""

import functools
import importlib.util
import itertools
import re
from pathlib import Path

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from zlaunch.data.text.encode import RowEncoder, sequences_of
from zlaunch.data.text.layouts import SFT_ROWS, Columns
from zlaunch.spec.schema import DataSpec

FOLDER = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
NAMES = sorted(file.stem for file in FOLDER.glob("*.jinja"))
# Beside the EOS, by the beginning of the template's name. The first match counts.
STOP_TOKENS = {
    "cohere": ["<|END_OF_TURN_TOKEN|>"],
    "deepseek": ["<｜end▁of▁sentence｜>"],  # noqa: RUF001
    ("gemma4", "diffusion_gemma"): ["<turn|>", "<|tool_response>"],
    "gemma": ["<end_of_turn>"],
    "glm": ["<|user|>", "<|observation|>"],
    "gptoss": ["<|return|>", "<|call|>"],
    ("idefics", "smolvlm"): ["<end_of_utterance>"],
    "inkling": ["<|content_model_end_sampling|>"],
    "laguna": ["</assistant>"],
    "llama3": ["<|eot_id|>", "<|eom_id|>"],
    "muse": ["<|eot|>"],
    ("phi3", "phi4_mini"): ["<|end|>"],
    "": ["<|im_end|>"],
}
_CONTROL = re.compile(r"<[|｜][^<>\s'\"{}]+>|<[^<>\s'\"{}]+\|>|</?think>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]")  # noqa: RUF001


def stop_tokens(name):
    return ["</s>", *next(tokens for start, tokens in STOP_TOKENS.items() if name.startswith(start))]


@functools.cache
def tokenizer(name):
    template = (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")
    specials = list(dict.fromkeys(["<s>", *stop_tokens(name), *_CONTROL.findall(template)]))
    vocabulary = {text: index for index, text in enumerate(specials + sorted(pre_tokenizers.ByteLevel.alphabet()))}
    backend = Tokenizer(models.BPE(vocabulary, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(specials)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template
    )


@functools.cache
def encoder(name, max_length=10**6, **data):
    stops = tokenizer(name).convert_tokens_to_ids(stop_tokens(name))
    return RowEncoder(tokenizer(name), max_length, data=DataSpec(**data), stop_tokens=stops)


def records(row, encoder, row_format=SFT_ROWS, columns=None):
    return list(
        sequences_of("rows:1", Columns(columns or {}, row_format).select(row), encoder, row_format, as_chat=False)
    )


def marked(record, tokenizer):
    """The record's text, in which «this» is trained."""
    runs = itertools.groupby(zip(record["tokens"], record["trained"], strict=True), key=lambda pair: pair[1])
    texts = ((trained, tokenizer.decode([token for token, _ in run])) for trained, run in runs)
    return "".join(f"«{text}»" if trained else text for trained, text in texts)


def shown(row, name, row_format=SFT_ROWS, **settings):
    return [marked(record, tokenizer(name)) for record in records(row, encoder(name, **settings), row_format)]


def trained(row, name, row_format=SFT_ROWS, **settings):
    return [
        piece for text in shown(row, name, row_format, **settings) for piece in re.findall("«(.*?)»", text, re.DOTALL)
    ]
