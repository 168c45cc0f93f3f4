"""The rows of `task: reward`, and their tokens against those of `apply_chat_template`."""

import io
import json
import re
from types import SimpleNamespace

import pytest
from transformers.utils import chat_template_utils

from tests.support import heads, rewarding, templates, tiny
from tests.support.sweeps import each
from tests.support.tasks import checked_task
from zlaunch.data.text.scored import SCORED_ROWS, ScoreEncoder
from zlaunch.data.text.template import TEMPLATE_DATE
from zlaunch.errors import UsageError
from zlaunch.job.data import show_data
from zlaunch.spec import SpecFile
from zlaunch.spec.schema import DataSpec

ASKED = "<|start|>user\nq<|end|>\n<|start|>assistant\n"


def turns(*texts):
    return [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(texts)]


def record(row, tokenizer=None, max_length=10**6, **data):
    encoder = ScoreEncoder(tokenizer or tiny.tokenizer(), max_length, data=DataSpec(**data))
    (only,) = templates.records(row, encoder, SCORED_ROWS)
    return only


def text(row, **settings):
    return tiny.tokenizer().decode(record(row, **settings)["tokens"])


@pytest.mark.parametrize("name", each(templates.NAMES, always=["qwen3", "llama3_2", "gemma3", "gptoss"]))
def test_a_conversation_has_the_stock_tokens(name, monkeypatch):
    monkeypatch.setattr(chat_template_utils, "datetime", SimpleNamespace(now=lambda: TEMPLATE_DATE))
    tokenizer = templates.tokenizer(name)
    chat = turns("Why?", "So.", "And then?", "No more.")
    as_parts = [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in chat]

    takes_parts = name.startswith(("idefics", "llava", "smolvlm"))
    expected = tokenizer.apply_chat_template(as_parts if takes_parts else chat, return_dict=False)
    assert record({"messages": chat, "score": 1}, tokenizer)["tokens"] == expected
    assert ScoreEncoder(tokenizer, 10).tokens(chat) == expected


def test_tools_and_the_templates_options_are_rendered():
    tokenizer = templates.tokenizer("qwen3")
    tools = [{"type": "function", "function": {"name": "now", "description": "The time", "parameters": {}}}]
    call = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "now", "arguments": {"a": 1}}}]}
    sides = [[*turns("When?"), call], turns("When?", "<think>\nHm.\n</think>\n\nSoon.")]
    found = record({"chosen": sides[0], "rejected": sides[1], "tools": json.dumps(tools)}, tokenizer)
    chosen, rejected = (tokenizer.apply_chat_template(side, tools=tools, return_dict=False) for side in sides)
    assert (found["tokens"], found["split"]) == (chosen + rejected, len(chosen))


def test_a_thought_that_the_template_cuts_off_is_refused():
    tokenizer = templates.tokenizer("deepseek_r1_distill")
    row = {"messages": turns("Why?", "<think>Hm.</think>So."), "score": 1}
    with pytest.raises(UsageError, match="would not be scored"):
        record(row, tokenizer)
    assert record(row, tokenizer, reasoning="drop")["targets"] == 1


def test_an_encoder_takes_texts_as_they_are_and_chats_once_it_has_a_template(tmp_path):
    base = heads.save_base(tmp_path / "base", "bert")

    def shown(rows, *overrides):
        task, _ = checked_task(rewarding.spec_of(tmp_path, base, rows), *overrides)
        return task.tokenization.tokenizer.decode(task.examples.load([0], 0)["tokens"][0])

    assert shown([{"prompt": "q", "chosen": " a", "rejected": " b"}]) == "<s>q a</s><s>q b</s>"
    chats = [{"messages": turns("q", "a"), "score": 1}]
    with pytest.raises(UsageError, match=r"set model.chat_template"):
        shown(chats)
    with pytest.raises(UsageError, match=r"with model.eos_token"):
        shown(chats, "model.chat_template=plain")
    assert "Assistant:\na</s>" in shown(chats, "model.chat_template=plain", "model.eos_token=</s>")


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "q", "completion": "a", "score": 1},
        {"question": "q", "response": "a", "Label": "True"},
        {"prompt": turns("q"), "completion": turns("q", "a")[1:], "label": 1.0},
        {"messages": turns("q", "a"), "score": " 1.0 "},
        {"conversations": [{"from": "human", "value": "q"}, {"from": "gpt", "value": "a"}], "score": 1},
        {"instruction": "q", "output": "a", "score": 1, "label": 7},
        {"prompt": ASKED, "completion": "a", "score": 1},
        {"prompt": ASKED, "completion": "a<|end|>", "score": 1},
    ],
)
def test_every_layout_with_a_score_gives_the_same_record(row):
    assert (text(row), record(row)["values"]) == (f"{ASKED}a<|end|>\n", '{"score": 1.0}')


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"question": "q", "chosen": "a", "rejected": ""}, f"{ASKED}a<|end|>\n{ASKED}<|end|>\n"),
        ({"messages": turns("q", "a"), "rejected_response": "b"}, f"{ASKED}a<|end|>\n{ASKED}b<|end|>\n"),
        (
            {"prompt": "q", "chosen": turns("q", "a"), "rejected": turns("q", "b")},
            f"{ASKED}a<|end|>\n{ASKED}b<|end|>\n",
        ),
        (
            {"chosen": turns("q", "a"), "rejected": turns("r", "a")},
            f"{ASKED}a<|end|>\n{ASKED.replace('q', 'r')}a<|end|>\n",
        ),
        ({"chosen": "yes</s>", "rejected": "<s>no"}, "<s>yes</s><s>no</s>"),
    ],
)
def test_the_sides_of_a_pair_are_read_whole(row, expected):
    assert text(row) == expected


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "q", "completion": "a", "score": ""},
        {"prompt": "q", "completion": None, "score": 1},
        {"prompt": "Total", "completion": "", "score": 17},
        {"prompt": "q", "chosen": "a", "rejected": None},
        {"prompt": turns("q"), "chosen": turns("q", "a")[1:], "rejected": []},
        {"messages": turns("q"), "score": 1},
        {"chosen": "a", "rejected": " "},
    ],
)
def test_a_row_with_a_missing_part_is_counted(row):
    assert record(row)["fate"] == "no answer"


@pytest.mark.parametrize("score", ["good", "3,5", "inf", "nan", 1e30, [1, 2]])
def test_a_score_that_is_no_number_is_named(score):
    with pytest.raises(UsageError, match=r"rows:1: `score` must be"):
        record({"text": "a", "score": score})


@pytest.mark.parametrize(
    ("row", "overflow", "fate"),
    [
        ({"prompt": "q", "chosen": "a" * 40, "rejected": "b"}, "auto", "too long"),
        ({"prompt": "q", "chosen": "a" * 40, "rejected": "b"}, "truncate", "truncated"),
        ({"prompt": "q", "chosen": "a" * 40 + "y", "rejected": "a" * 40 + "n"}, "truncate", "too long"),
        ({"prompt": "q", "completion": "a" * 40, "score": 1}, "auto", "too long"),
        ({"prompt": "q", "completion": "a" * 40, "score": 1}, "truncate", "truncated"),
        ({"prompt": "q" * 40, "completion": "a", "score": 1}, "truncate", "no answer fits"),
    ],
)
@pytest.mark.parametrize("template", [True, False])
def test_a_cut_never_hides_what_a_row_is_judged_by(row, overflow, fate, template):
    found = record(row, max_length=30, overflow=overflow, template=template)
    assert found["fate"] == fate
    assert max(found["lengths"], default=30) == 30


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("\ufeffTopic;Response;Score\r\nq;a;2.5\r\n\r\n", "<s>Q: q a</s> score 2.5"),
        ("topic,chosen,rejected,margin\nq,a,b,3\n", "(chosen) <s>Q: q a</s> (rejected) <s>Q: q b</s> margin 3"),
    ],
)
def test_data_shows_a_formatted_row_with_its_number(tmp_path, llama, content, expected):
    (tmp_path / "rows.csv").write_bytes(content.encode())
    entry = {"path": str(tmp_path / "rows.csv"), "prompt_format": "Q: {topic} "}
    spec = rewarding.spec_of(tmp_path, llama, tmp_path / "rows.csv", data_keys={"path": [entry]})
    show_data(SpecFile(spec), None, False, out := io.StringIO(), io.StringIO())
    assert expected in " ".join(re.sub(r"\[\[|\]\]", "", out.getvalue()).split())
