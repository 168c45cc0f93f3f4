"""Which tokens the loss falls on. In the expected texts, «this» is trained."""

import itertools
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import ByT5Tokenizer

from tests.support import tiny
from zlaunch.data.columns import Columns
from zlaunch.data.encode import Encoder
from zlaunch.data.layouts import BadRow, parse

MARKED = tiny.CHATML.replace(
    "{{ m.content }}<|end|>",
    "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<|end|>{% endgeneration %}"
    "{% else %}{{ m.content }}<|end|>{% endif %}{{ '' }}",
)
TOOLS = "{% if tools %}<|start|>tools\n{{ tools | map(attribute='function.name') | join(',') }}<|end|>\n{% endif %}"
CALLS = "{% for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"
WITH_TOOLS = TOOLS + tiny.CHATML.replace("{{ m.content }}", "{{ m.content }}" + CALLS)
CHAT = [("user", "Hi"), ("assistant", "Ho"), ("user", "Ho"), ("assistant", "Hi")]
CHAT_TEXT = (
    "<|start|>user\nHi<|end|>\n<|start|>assistant\n«Ho<|end|>»\n"
    "<|start|>user\nHo<|end|>\n<|start|>assistant\n«Hi<|end|>»\n"
)


def turns(pairs):
    return [{"role": role, "content": content} for role, content in pairs]


def shown(row, template=tiny.CHATML, max_length=999, tokenizer=None, columns=None):
    tokenizer = tokenizer or tiny.tokenizer(template)
    encoded = Encoder(tokenizer, max_length)(parse(Columns(columns or {}).select(row)))
    runs = itertools.groupby(zip(encoded.tokens, encoded.trained, strict=True), key=lambda pair: pair[1])
    texts = ((trained, tokenizer.decode([token for token, _ in run])) for trained, run in runs)
    return "".join(f"«{text}»" if trained else text for trained, text in texts)


@pytest.mark.parametrize("frame", ["<s> $A", "<s> $A </s>"])
@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"text": "ab"}, "<s>«ab</s>»"),
        ({"prompt": "a ", "completion": "é東"}, "<s>a «é東</s>»"),
        ({"prompt": "1+1=", "completion": 2}, "<s>1+1=«2</s>»"),
    ],
)
def test_plain_rows_get_the_tokenizers_own_tokens_and_one_trained_eos(row, expected, frame):
    """Failure kind 11: this tokenizer pads with EOS."""
    assert shown(row, tokenizer=tiny.tokenizer(frame=frame)) == expected


@pytest.mark.parametrize("text", ["ab</s>", "<s>ab", "<s>ab</s>\n"])
def test_rendered_text_gets_no_second_bos_or_eos(text):
    assert shown({"text": text}) == "<s>«ab</s>»"


def test_a_tokenizer_without_offsets_marks_the_same_tokens():
    tokenizer = ByT5Tokenizer()
    assert shown({"prompt": "ab", "completion": "cd"}, tokenizer=tokenizer) == "ab«cd</s>»"
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}</s>{% endfor %}{{ 'a:' if add_generation_prompt }}"
    )
    assert shown({"messages": turns(CHAT)}, tokenizer=tokenizer) == "u:Hi</s>a:«Ho</s>»u:Ho</s>a:«Hi</s>»"


@pytest.mark.parametrize("template", [tiny.CHATML, MARKED], ids=["no markers", "markers"])
@pytest.mark.parametrize(
    "row",
    [
        {"messages": turns(CHAT), "prompt": "ignored", "id": 3},
        {"Messages ": json.dumps(turns(CHAT))},
        {"messages": [{"role": role, "content": [{"type": "text", "text": text}]} for role, text in CHAT]},
        {"conversations": [{"from": {"user": "human"}.get(role, "gpt"), "value": text} for role, text in CHAT]},
        {"history": [["Hi", "Ho"]], "instruction": "Ho", "input": "", "output": "Hi", "text": "ignored"},
    ],
)
def test_every_chat_layout_trains_on_the_answers_and_their_closing_token(row, template):
    assert shown(row, template) == CHAT_TEXT


@pytest.mark.parametrize("template", [tiny.CHATML, MARKED], ids=["no markers", "markers"])
@pytest.mark.parametrize(
    "row",
    [
        {"prompt": turns(CHAT[:3]), "completion": turns(CHAT[3:])},
        {"prompt": turns(CHAT[:3]), "completion": "Hi"},
        {"messages": [turn | {"weight": int(index == 3)} for index, turn in enumerate(turns(CHAT))]},
        {"messages": [turn | {"loss": index == 3} for index, turn in enumerate(turns(CHAT))]},
    ],
)
def test_answers_within_the_prompt_are_not_trained(row, template):
    assert shown(row, template) == CHAT_TEXT.replace("«Ho<|end|>»", "Ho<|end|>")


def test_alpaca_joins_instruction_and_input_under_its_system_prompt():
    assert shown({"system": "S", "instruction": "A", "input": "B", "output": "C"}) == (
        "<|start|>system\nS<|end|>\n<|start|>user\nA\nB<|end|>\n<|start|>assistant\n«C<|end|>»\n"
    )


def test_renamed_columns_win_over_the_files_own():
    row = {"Question": "a", "answer": "b", "prompt": "x", "messages": turns(CHAT)}
    assert shown(row, columns={"question": "prompt", "answer": "completion"}) == "<s>a«b</s>»"


@given(st.lists(st.text("ab \né<|>", min_size=1).filter(str.strip), min_size=2, max_size=7))
def test_without_markers_the_mask_is_the_one_that_transformers_gets_from_markers(contents):
    messages = turns(zip(itertools.cycle(["user", "assistant"]), contents))
    expected = tiny.tokenizer(MARKED).apply_chat_template(messages, return_assistant_tokens_mask=True, return_dict=True)

    encoded = Encoder(tiny.tokenizer(), 999)(parse({"messages": messages}))
    assert (encoded.tokens, encoded.trained) == (expected["input_ids"], expected["assistant_masks"])


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        pytest.param(
            tiny.CHATML.replace(
                "{{ m.content }}", "{{ '<think></think>' if loop.last and m.role == 'assistant' }}{{ m.content }}"
            ),
            CHAT_TEXT.replace("«Hi", "«<think></think>Hi"),
            id="only the last turn thinks",
        ),
        pytest.param(
            tiny.CHATML.replace("assistant\n{% endif %}", "assistant\n<think>{% endif %}"),
            CHAT_TEXT,
            id="the generation prompt opens a thought",
        ),
        pytest.param(
            tiny.CHATML.replace("{% endif %}", "{% else %}</s>{% endif %}"),
            CHAT_TEXT.replace("«Hi<|end|>»\n", "«Hi<|end|>\n</s>»"),
            id="EOS after the last turn",
        ),
        pytest.param(
            "<s>{% for m in messages %}{% if m.role == 'user' %}[I]{{ 'S ' if loop.last }}{{ m.content }}[/I]"
            "{% else %}{{ m.content }}</s>{% endif %}{% endfor %}",
            "<s>[I]Hi[/I]«Ho</s>»[I]Ho[/I]«Hi</s>»",
            id="the system prompt moves to the last question",
        ),
        pytest.param(tiny.CHATML.partition("{% if add_generation_prompt %}")[0], CHAT_TEXT, id="no generation prompt"),
        pytest.param(
            "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}\n{% endfor %}{{ 'a:' if add_generation_prompt }}",
            "u:Hi\na:«Ho\n»u:Ho\na:«Hi\n</s>»",
            id="no closing token",
        ),
        pytest.param(
            "{% for m in messages %}{% if m.role == 'user' %}{{ m.content }}:{% else %}"
            "{% generation %}{{ m.content }}{% endgeneration %}</s>{% endif %}{% endfor %}",
            "Hi:«Ho</s>»Ho:«Hi</s>»",
            id="EOS outside the markers",
        ),
    ],
)
def test_awkward_templates(template, expected):
    assert shown({"messages": turns(CHAT)}, template) == expected


CALL = {"name": "add", "arguments": {"a": 1}}


@pytest.mark.parametrize(
    "row",
    [
        {
            "messages": [
                *turns([("user", "Q")]),
                {
                    "role": "assistant",
                    "tool_calls": [{"type": "function", "function": CALL | {"arguments": '{"a": 1}'}}],
                },
                *turns([("tool", 1), ("assistant", "A")]),
            ],
            "tools": [{"type": "function", "function": {"name": "add"}}],
        },
        {
            "conversations": [
                {"from": role, "value": value}
                for role, value in [
                    ("human", "Q"),
                    ("function_call", json.dumps(CALL)),
                    ("observation", "1"),
                    ("gpt", "A"),
                ]
            ],
            "tools": '[{"name": "add"}]',
        },
    ],
)
def test_tool_calls_are_trained_and_tool_results_are_not(row):
    assert shown(row, WITH_TOOLS) == (
        '<|start|>tools\nadd<|end|>\n<|start|>user\nQ<|end|>\n<|start|>assistant\n«add{"a": 1}<|end|>»\n'
        "<|start|>tool\n1<|end|>\n<|start|>assistant\n«A<|end|>»\n"
    )
    with pytest.raises(BadRow, match="has tools, which the chat template leaves out"):
        shown(row)
    with pytest.raises(BadRow, match="has tool calls, which the chat template leaves out"):
        shown(row | {"tools": None})


def test_a_truncated_row_gets_no_false_ending():
    assert shown({"prompt": "ab", "completion": "cdef"}, max_length=5) == "<s>ab«cd»"


@pytest.mark.parametrize(
    ("row", "template", "message"),
    [
        ({"question": "a"}, tiny.CHATML, r"columns \(question\) make no known layout"),
        (["a"], tiny.CHATML, "must be an object"),
        ({"text": "a", "Text": "b"}, tiny.CHATML, "differ only in letter case"),
        ({"prompt": "a", "completion": None}, tiny.CHATML, "`completion` must be text in quotes, not null"),
        ({"prompt": "a", "completion": 4.50}, tiny.CHATML, "`completion` must be text"),
        ({"text": "\ud83d"}, tiny.CHATML, "half of a character"),
        ({"messages": "hello"}, tiny.CHATML, "`messages` must be a list"),
        ({"messages": turns([("robot", "a")])}, tiny.CHATML, 'not "robot"'),
        ({"messages": [{"role": "user"}]}, tiny.CHATML, "has no `content`"),
        ({"messages": turns([("user", [{"type": "image"}])])}, tiny.CHATML, "mark 1 places"),
        ({"messages": turns([("user", [{"type": "video"}])])}, tiny.CHATML, "Only text and image"),
        ({"messages": turns(CHAT), "images": ["a.png"]}, tiny.CHATML, "no vision tower"),
        ({"instruction": "a", "output": "b", "history": ["c"]}, tiny.CHATML, "pairs"),
        ({"messages": turns(CHAT)}, None, "model.chat_template"),
        ({"messages": turns(CHAT)}, "{{ raise_exception('no users') }}", r"refuses this row \(no users\)"),
    ],
)
def test_a_bad_row_says_what_is_wrong(row, template, message):
    with pytest.raises(BadRow, match=message):
        shown(row, template)


def test_a_templates_today_is_always_the_same_day():
    template = "\n{% if strftime_now is defined %}{{ strftime_now('%d %b %Y, %A') }}{% endif %}" + tiny.CHATML
    tokenizer = tiny.tokenizer(template)
    encoded = Encoder(tokenizer, 999)(parse({"instruction": "Hi", "output": "Ho"}))
    assert tokenizer.decode(encoded.tokens).startswith("\n01 Jan 2026, Thursday<|start|>user")
