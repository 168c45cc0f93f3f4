"""`model.chat_template` by name or as Jinja text, and `model.eos_token`, from the spec to the stock loaders."""

import json
from functools import partial

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support import jobs, templates, tiny
from zlaunch.data.text.encode import pieces_of, sequences_of
from zlaunch.data.text.layouts import SFT_ROWS
from zlaunch.errors import UsageError
from zlaunch.spec import SpecFile
from zlaunch.spec.chat_templates import CHAT_TEMPLATES
from zlaunch.tasks.language.markers import note_on_markers
from zlaunch.tasks.language.tokenizer import Tokenization

ROLES = ("system", "user", "assistant", "user", "assistant")
CHAT = [{"role": role, "content": text} for role, text in zip(ROLES, "SQARB", strict=True)]
HEADER = "<|start_header_id|>{}<|end_header_id|>\n\n".format
# As each family's model card writes a chat. The trained text is in «».
FORMATS = {
    "plain": "<s>System:\nS\n\nUser:\nQ\n\nAssistant:\n«A</s>»\n\nUser:\nR\n\nAssistant:\n«B</s>»",
    "chatml": "<|im_start|>system\nS<|im_end|>\n<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n«A<|im_end|>»\n"
    "<|im_start|>user\nR<|im_end|>\n<|im_start|>assistant\n«B<|im_end|>»",
    "llama3": f"<s>{HEADER('system')}S<|eot_id|>{HEADER('user')}Q<|eot_id|>{HEADER('assistant')}«A<|eot_id|>»"
    f"{HEADER('user')}R<|eot_id|>{HEADER('assistant')}«B<|eot_id|>»",
    "gemma": "<s><start_of_turn>user\nS\n\nQ<end_of_turn>\n<start_of_turn>model\n«A<end_of_turn>»\n"
    "<start_of_turn>user\nR<end_of_turn>\n<start_of_turn>model\n«B<end_of_turn>»",
    "mistral": "<s>[INST] S\n\nQ[/INST]« A</s>»[INST] R[/INST]« B</s>»",
    "phi3": "<|system|>\nS<|end|>\n<|user|>\nQ<|end|>\n<|assistant|>\n«A<|end|>»\n<|user|>\nR<|end|>\n<|assistant|>\n"
    "«B<|end|>»",
    "zephyr": "<|system|>\nS</s>\n<|user|>\nQ</s>\n<|assistant|>\n«A</s>»\n<|user|>\nR</s>\n<|assistant|>\n«B</s>»",
}


@pytest.fixture
def spec_with(tmp_path, llama, data):
    return lambda **keys: SpecFile(jobs.write_spec(tmp_path, llama, data, model_keys=keys)).spec


def trained(tokenization):
    *_, record = sequences_of("", {"messages": CHAT}, tokenization.encoder, SFT_ROWS, as_chat=False)
    pieces = pieces_of(record, tokenization.tokenizer)
    return "".join(f"«{text}»" if trains else text for text, trains in pieces).rstrip()


@pytest.mark.parametrize("name", CHAT_TEMPLATES)
def test_a_name_gives_its_format(spec_with, llama, name):
    spec = spec_with(chat_template=name, add_tokens=list(CHAT_TEMPLATES[name].markers))
    assert trained(Tokenization(spec, llama)) == FORMATS[name]


@pytest.mark.parametrize(("name", "published"), [("llama3", "llama3"), ("gemma", "gemma3"), ("phi3", "phi3")])
def test_a_name_prompts_as_the_published_template_does(name, published):
    render = partial(templates.tokenizer(published).apply_chat_template, tokenize=False, add_generation_prompt=True)
    for chat in (CHAT[:4], [{"role": "user", "content": " Q\n"}]):
        assert render(chat, chat_template=CHAT_TEMPLATES[name].text) == render(chat)


def test_jinja_text_is_no_path_and_its_missing_markers_are_noted(spec_with, llama):
    spec = spec_with(chat_template="$UNSET" + CHAT_TEMPLATES["chatml"].text)
    tokenization = Tokenization(spec, llama)

    assert trained(tokenization).startswith("$UNSET<|im_start|>system")
    assert "no token for <|im_end|>, <|im_start|>" in note_on_markers(tokenization.tokenizer, spec.model)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"chat_template": "chatml"}, 'set model.add_tokens: ["<|im_start|>", "<|im_end|>"]'),
        ({"chat_template": "vicuna"}, "takes a name (plain, chatml, llama3"),
        ({"eos_token": "<eos>", "add_tokens": "<a>"}, 'set model.add_tokens: ["<a>", "<eos>"]'),
        ({"eos_token": "e"}, "an ordinary piece of text"),
    ],
)
def test_refusals(spec_with, llama, keys, message):
    with pytest.raises(UsageError) as raised:
        Tokenization(spec_with(**keys), llama)
    assert message in str(raised.value)


def test_stock_loaders_prompt_with_the_template_and_stop_at_a_new_eos(tmp_path, llama):
    chat = CHAT[1:3]
    rows = tiny.save_rows(tmp_path / "rows.jsonl", [{"messages": chat}, {"text": "Plain"}])
    model = {"chat_template": "chatml", "eos_token": "<eos>", "add_tokens": ["<|im_start|>", "<|im_end|>", "<eos>"]}
    train = {"optimizer": "adamw", "learning_rate": 0.02, "steps": 40}
    result = (
        jobs.forked(jobs.write_spec(tmp_path, llama, rows, ranks=1, model_keys=model, train=train)).output / "model"
    )

    tokenizer, model = AutoTokenizer.from_pretrained(result), AutoModelForCausalLM.from_pretrained(result)

    def continued(tokens):
        return model.generate(torch.tensor([tokens]), max_new_tokens=20, do_sample=False)[0, len(tokens) :]

    answer = continued(tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True)["input_ids"])
    assert (tokenizer.decode(answer), tokenizer.decode(answer, skip_special_tokens=True)) == ("A<|im_end|>", "A")
    assert tokenizer.decode(continued(tokenizer("Pl").input_ids)) == "ain<eos>"
    assert tokenizer.eos_token == "<eos>"
    assert json.loads((result / "tokenizer.json").read_text())["added_tokens"][-1]["content"] == "<eos>"
