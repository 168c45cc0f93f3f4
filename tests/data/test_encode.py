"""Which tokens the loss falls on. In the expected texts, «this» is trained."""

import itertools
import json
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import ByT5Tokenizer, PreTrainedTokenizerFast

from tests.support import templates, tiny
from zlaunch.data.text import chat
from zlaunch.data.text.encode import RowEncoder
from zlaunch.data.text.layouts import SFT_ROWS, PromptCompletion
from zlaunch.data.text.rows import BadRow
from zlaunch.errors import UsageError
from zlaunch.spec.schema import DataSpec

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
FIRST_PROMPT = "<|start|>user\nHi<|end|>\n<|start|>assistant\n"
LAST_PROMPT = f"{FIRST_PROMPT}Ho<|end|>\n<|start|>user\nHo<|end|>\n<|start|>assistant\n"
HI_HO = f"{FIRST_PROMPT}«Ho<|end|>»\n"


def turns(pairs):
    return [{"role": role, "content": content} for role, content in pairs]


def encoded(row, jinja=tiny.CHATML, max_length=999, tokenizer=None, columns=None, **data):
    tokenizer = tokenizer or tiny.tokenizer(jinja)
    return templates.records(row, RowEncoder(tokenizer, max_length, data=DataSpec(**data)), columns=columns), tokenizer


def shown(*arguments, **settings):
    """A row's sequences, with | between them."""
    records, tokenizer = encoded(*arguments, **settings)
    return "|".join(templates.marked(record, tokenizer) for record in records)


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
    """This tokenizer pads with EOS, which must not be masked as padding."""
    assert shown(row, tokenizer=tiny.tokenizer(frame=frame), template=False) == expected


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
    assert shown(row, None, columns={"question": "prompt", "answer": "completion"}) == "<s>a«b</s>»"


@given(st.lists(st.text("ab \né<|>", min_size=1).filter(str.strip), min_size=2, max_size=7))
def test_without_markers_the_mask_is_the_one_that_transformers_gets_from_markers(contents):
    messages = turns(zip(itertools.cycle(["user", "assistant"]), contents))
    expected = tiny.tokenizer(MARKED).apply_chat_template(messages, return_assistant_tokens_mask=True, return_dict=True)

    (record,), _ = encoded({"messages": messages})
    assert (record["tokens"], record["trained"]) == (expected["input_ids"], expected["assistant_masks"])


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        pytest.param(
            tiny.CHATML.replace(
                "{{ m.content }}", "{{ '<think></think>' if loop.last and m.role == 'assistant' }}{{ m.content }}"
            ),
            f"{FIRST_PROMPT}«<think></think>Ho<|end|>»|{LAST_PROMPT}«<think></think>Hi<|end|>»\n",
            id="only the last turn thinks",
        ),
        pytest.param(
            tiny.CHATML.replace("assistant\n{% endif %}", "assistant\n<think>{% endif %}"),
            f"{FIRST_PROMPT}<think>«\n\n</think>\n\nHo<|end|>»|{LAST_PROMPT}<think>«\n\n</think>\n\nHi<|end|>»",
            id="the generation prompt opens a thought",
        ),
        pytest.param(
            tiny.CHATML.replace("{% endif %}", "{% else %}</s>{% endif %}"),
            f"{FIRST_PROMPT}«Ho<|end|>\n</s>»|{LAST_PROMPT}«Hi<|end|>\n</s>»",
            id="EOS after the last turn",
        ),
        pytest.param(
            "<s>{% for m in messages %}{% if m.role == 'user' %}[I]{{ 'S ' if loop.last }}{{ m.content }}[/I]"
            "{% else %}{{ m.content }}</s>{% endif %}{% endfor %}",
            "<s>[I]S Hi[/I]«Ho</s>»|<s>[I]Hi[/I]Ho</s>[I]S Ho[/I]«Hi</s>»",
            id="the system prompt moves to the last question",
        ),
        pytest.param(
            tiny.CHATML.partition("{% if add_generation_prompt %}")[0],
            CHAT_TEXT.replace("<|start|>assistant\n«", "«<|start|>assistant\n"),
            id="no generation prompt",
        ),
        pytest.param(
            "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}\n{% endfor %}{{ 'a:' if add_generation_prompt }}",
            "u:Hi\na:«Ho\n</s>»|u:Hi\na:Ho\nu:Ho\na:«Hi\n</s>»",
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
    with pytest.raises(UsageError, match="has tools, which the chat template leaves out"):
        shown(row)
    with pytest.raises(UsageError, match="has tool calls, which the chat template leaves out"):
        shown(row | {"tools": None})


def test_a_template_that_shows_only_a_calls_name_takes_calls_with_no_arguments():
    def row(**arguments):
        call = {"role": "assistant", "tool_calls": [{"function": {"name": "now", "arguments": arguments}}]}
        return {"messages": [{"role": "user", "content": "Q"}, call]}

    template = WITH_TOOLS.replace("{{ c.function.arguments | tojson }}", "")
    assert shown(row(), template) == "<|start|>user\nQ<|end|>\n<|start|>assistant\n«now<|end|>»\n"
    for lossy, jinja in ((row(zone="UTC"), template), (row(), tiny.CHATML)):
        with pytest.raises(UsageError, match="has tool calls, which the chat template leaves out"):
            shown(lossy, jinja)


def test_a_new_row_format_is_only_data():
    """As for KTO: a row is one term of the loss, and one that is labelled as bad is no mistake."""
    row_format = replace(
        SFT_ROWS,
        required={"labelled": {"prompt", "completion"}},
        parse=lambda row: [PromptCompletion(row["prompt"], row["completion"].upper())],
        imitates=False,
        is_one_target=True,
    )
    tokenizer = tiny.tokenizer(tiny.CHATML)
    (record,) = templates.records(
        {"Question": "Hi", "Answer": "ho", "label": False}, RowEncoder(tokenizer, 99), row_format
    )

    assert templates.marked(record, tokenizer) == HI_HO.replace("Ho", "HO")
    assert (record["layout"], record["targets"]) == ("labelled", 1)


def test_a_truncated_row_gets_no_false_ending():
    assert shown({"prompt": "ab", "completion": "cdef"}, None, max_length=5) == "<s>ab«cd»"


@pytest.mark.parametrize(
    ("row", "template", "message"),
    [
        ({"question": "a"}, tiny.CHATML, r"columns \(question\) make no known layout"),
        (["a"], tiny.CHATML, "must be an object"),
        ({"text": "a", "Text": "b"}, tiny.CHATML, "differ only in letter case"),
        ({"prompt": "a", "completion": {"b": 1}}, tiny.CHATML, "`completion` must be text in quotes"),
        ({"prompt": "[{'role': 'user', 'content': 'Hi'", "completion": "b"}, tiny.CHATML, "`prompt` must be a list"),
        ({"problem": "a", "solution": "b", "answer": "c"}, tiny.CHATML, "each of answer, solution could be its compl"),
        ({"messages": [*turns(CHAT[:1]), turns(CHAT)[1] | {"weight": 0.5}]}, tiny.CHATML, "write 0 or 1"),
        ({"messages": [turns(CHAT)[0] | {"audio": "a.wav"}]}, tiny.CHATML, "a turn has `audio`"),
        ({"messages": turns(CHAT * 501)}, tiny.CHATML, "2,004 turns, and a chat has at most 2,000"),
        ({"messages": turns(CHAT), "Videos": ["a.mp4"]}, tiny.CHATML, r"`videos`.*\{videos: ignore\}"),
        ({"prompt": "a", "completion": "b", "audio": {"path": "a"}}, tiny.CHATML, r"`audio`.*\{audio: ignore\}"),
        ({"messages": turns(CHAT), "label": False}, tiny.CHATML, r"`label` marks a bad answer.*KTO"),
        ({"instruction": "a", "output": "b", "kto_tag": "FALSE"}, tiny.CHATML, "`kto_tag` marks a bad answer"),
        ({"messages": turns(CHAT), "chosen": "a", "rejected": "b"}, tiny.CHATML, "task: dpo"),
        ({"user": "u17", "message": "Hi", "reply": "Ho"}, tiny.CHATML, "make no known layout"),
        ({"messages": turns(CHAT), "chat_template_kwargs": {"custom": "Be brief."}}, tiny.CHATML, "has `custom`"),
        ({"messages": [turns(CHAT)[0] | {"tools": [CALL]}, *turns(CHAT)[1:]]}, tiny.CHATML, "a turn with `tools`"),
        ({"prompt": "a", "completion": "b", "reasoning": "c"}, None, r"data\.reasoning: inline"),
        ({"messages": turns(CHAT), "rejected_response": "b"}, tiny.CHATML, "task: dpo"),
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
    with pytest.raises((BadRow, UsageError), match=message):
        shown(row, template)


def test_a_templates_today_is_always_the_same_day():
    template = "\n{% if strftime_now is defined %}{{ strftime_now('%d %b %Y, %A') }}{% endif %}" + tiny.CHATML
    assert shown({"instruction": "Hi", "output": "Ho"}, template).startswith("\n01 Jan 2026, Thursday<|start|>user")


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Hi", "completion": "Ho"},
        {"Question": "Hi", "Answer": "Ho", "Id": 7},
        {"instruction": "Hi", "context": "", "response": "Ho"},
        {"input": "Hi", "output": "Ho"},
        {"prompt": "Hi", "response": "Ho", "system_prompt": ""},
        {"User": "Hi", "Assistant": "Ho"},
        {"user": "u17", "query": "Hi", "response": "Ho", "history": []},
        {"instruction": "Hi", "output": "Ho", "reasoning": "off", "system_prompt": "unused"},
        {"prompt": "Hi", "input": "raw", "completion": "Ho"},
        {"messages": turns(CHAT[:2]), "chat_template_kwargs": {"enable_thinking": True, "xml_tools": []}},
        {"instruction": "Hi", "input": float("nan"), "output": "Ho", "history": None},
        {"prompt": repr(turns(CHAT[:1])), "completion": repr(turns(CHAT[1:2]))},
        {"prompt": json.dumps(turns(CHAT[:1]), indent=2), "completion": json.dumps(turns(CHAT[1:2]), indent=2)},
        {"messages": repr(turns(CHAT[:2]))},
        {"messages": repr(turns(CHAT[:2])).replace("}, {", "}\n {")},
        {"messages": [{"role": role, "content": [{"type": "text", "value": text}]} for role, text in CHAT[:2]]},
        {"messages": turns(CHAT[:2]), "label": True, "videos": []},
        {"messages": turns(CHAT[:2]), "chosen": turns(CHAT[:2]), "rejected": turns(CHAT[2:])},
        {"prompt": FIRST_PROMPT, "completion": "Ho<|end|>\n"},
        {"prompt": FIRST_PROMPT, "completion": "Ho"},
    ],
)
def test_a_question_and_its_answer_go_through_the_template_once_however_they_are_stored(row):
    assert shown(row).rstrip() == HI_HO.rstrip()


@pytest.mark.parametrize(
    "answer",
    ['[{"content": "a"}]', '{"from": "Oslo"}', '[{"role": "cook"}]', "[1]", 3.5, True, json.dumps(turns(CHAT))],
)
def test_an_answer_that_is_json_or_a_number_stays_text(answer):
    text = answer if isinstance(answer, str) else json.dumps(answer)
    assert shown({"prompt": "Hi", "completion": answer}) == HI_HO.replace("Ho", text)


def test_a_template_may_insist_on_a_system_prompt():
    template = "{{ raise_exception('no system') if messages[0].role != 'system' }}" + tiny.CHATML
    assert shown({"messages": turns(CHAT)}, template, system="S") == f"<|start|>system\nS<|end|>\n{CHAT_TEXT}"


def test_a_rendered_prompt_gets_the_bos_that_its_template_begins_with():
    for prompt in (FIRST_PROMPT, f"<s>{FIRST_PROMPT}"):
        assert shown({"prompt": prompt, "completion": "Ho"}, "<s>" + tiny.CHATML) == f"<s>{HI_HO.rstrip()}"


def test_a_question_keeps_its_history_and_its_own_tokens_on_a_base_model():
    assert shown({"query": "Ho", "response": "Hi", "history": [["Hi", "Ho"]]}) == CHAT_TEXT
    tokenizer = merging_tokenizer("bytes", None)
    assert shown({"Question": "Ho H", "Answer": "i"}, tokenizer=tokenizer) == "Ho H«i</s>»"
    assert shown({"Question": "Ho H", "Answer": "i"}, tokenizer=tokenizer, template=False) == "Ho «Hi</s>»"


def test_a_questions_context_joins_it_and_other_columns_are_named():
    row = {"Context": "C", "Question": "Hi", "Answer": "Ho", "Source": "web", "Note": "", "label": False}
    (record,), tokenizer = encoded(row, columns={"label": "ignore"})
    assert (templates.marked(record, tokenizer), record["unused"]) == (HI_HO.replace("Hi", "Hi\nC"), ["Source"])


@pytest.mark.parametrize(
    ("row", "outcome"),
    [
        ({"prompt": "a", "completion": None}, "no answer"),
        ({"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": None}]}, "no answer"),
        ({"Question": " ", "Answer": "b"}, "no question"),
        ({"instruction": None, "input": "", "output": "b"}, "no question"),
    ],
)
def test_an_empty_cell_drops_its_row_and_says_why(row, outcome):
    (record,), _ = encoded(row)
    assert (record["fate"], record["targets"]) == (outcome, 0)


def test_an_empty_answer_and_a_greeting_are_counted():
    (record,), tokenizer = encoded(
        {"messages": turns([("assistant", "Hello"), ("user", "A"), ("assistant", ""), *CHAT])}
    )
    assert (record["skipped_answers"], templates.marked(record, tokenizer).count("«")) == (2, 2)


@pytest.mark.parametrize(
    "flag",
    [
        {"weight": "0"}, {"weight": 0.0}, {"train": False}, {"Training": "False"}, {"loss_weight": 0},
        {"loss_scale": 0}, {"masked": True}, {"content": [{"type": "text", "text": "Ho", "weight": 0}]},
    ],
)  # fmt: skip
def test_a_turn_that_is_flagged_off_is_not_trained(flag):
    messages = turns(CHAT)
    messages[1] |= flag
    assert shown({"messages": messages}) == f"{LAST_PROMPT}«Hi<|end|>»\n"


@pytest.mark.parametrize(
    "answer",
    [
        {"content": [{"type": "text", "text": "Ho Ho", "train": False}, {"type": "text", "text": " Ho"}]},
        {"content": "Ho Ho Ho", "train_detail": [{"begin_offset": 5, "end_offset": 7, "train": True}]},
    ],
)
def test_a_part_that_is_flagged_off_is_not_trained(answer):
    row = {"messages": [*turns(CHAT[:1]), {"role": "assistant"} | answer]}
    assert shown(row) == f"{FIRST_PROMPT}Ho Ho« Ho<|end|>»\n"


def test_what_to_train_on_and_the_system_prompt_of_rows_with_none():
    system = "<|start|>system\nS<|end|>\n"
    assert shown({"messages": turns(CHAT)}, train_on="last_answer") == f"{LAST_PROMPT}«Hi<|end|>»\n"
    assert shown({"messages": turns(CHAT)}, train_on="all") == f"<|start|>«{LAST_PROMPT[9:]}Hi<|end|>»\n"
    assert shown({"prompt": "a", "completion": "b"}, None, train_on="all", system="S") == "<s>«S\n\nab</s>»"
    assert shown({"prompt": "Hi", "completion": "Ho"}, system="S") == system + HI_HO
    assert shown({"prompt": "Hi", "completion": "Ho", "system": "S"}, system="other") == system + HI_HO
    assert shown({"messages": turns([("system", "S"), *CHAT[:2]])}, system="other") == system + HI_HO


@given(st.text("ab \né", min_size=1, max_size=60).filter(str.strip), st.integers(2, 20), st.booleans())
def test_long_text_is_split_so_that_each_token_is_trained_once(text, length, continues):
    records, tokenizer = encoded({"text": text, "continues": continues}, max_length=length, overflow="truncate")
    trained = [
        token for r in records for token, is_trained in zip(r["tokens"], r["trained"], strict=True) if is_trained
    ]

    assert trained == tokenizer(text, add_special_tokens=False).input_ids + ([] if continues else [tiny.EOS])
    assert all(len(r["tokens"]) <= length and not r["trained"][0] and not r["lost"] for r in records)
    assert length == 2 or all(record["tokens"][0] == tiny.BOS for record in records)


@pytest.mark.parametrize(
    ("overflow", "expected", "outcome", "lost"),
    [
        ("auto", f"{HI_HO}<|start|>user\nHo<|end|>\n", "truncated", 3),
        ("drop", "", "too long", 6),
        ("split", f"{HI_HO.rstrip()}|<|start|>user\nHo<|end|>\n<|start|>assistant\n«Hi<|end|>»\n", "split", 0),
    ],
)
def test_a_long_chat_is_cut_dropped_or_split_at_a_question(overflow, expected, outcome, lost):
    settings = {"max_length": 35, "overflow": overflow}
    first = encoded({"messages": turns(CHAT)}, **settings)[0][0]
    assert (shown({"messages": turns(CHAT)}, **settings), first["fate"], first["lost"]) == (expected, outcome, lost)


def merging_tokenizer(kind, template):
    """With tokens of several characters, as real ones have, and blank lines among them."""
    backend = Tokenizer(models.BPE())
    if kind == "sentencepiece":
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        backend.decoder = decoders.Metaspace(prepend_scheme="first")
    else:
        steps = [
            pre_tokenizers.Split(Regex(r" ?\w+|\s+|."), "isolated"),
            pre_tokenizers.ByteLevel(False, use_regex=False),
        ]
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=400, special_tokens=["</s>", "<|start|>", "<|end|>"], max_token_length=3, show_progress=False,
        initial_alphabet=[*pre_tokenizers.ByteLevel.alphabet(), "\n"],
    )  # fmt: skip
    backend.train_from_iterator(["Hi", " Hi", "Ho", " Ho", "\n\n", "user", "assistant", "</think>"] * 9, trainer)
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", chat_template=template)


@pytest.mark.parametrize("kind", ["bytes", "sentencepiece"])
@pytest.mark.parametrize("opening", ["<think>\n", " "])
def test_no_token_spans_the_end_of_a_prompt(kind, opening):
    """A server tokenizes the prompt alone, so the model must learn to continue from those tokens."""
    template = tiny.CHATML.replace("assistant\n{% endif %}", f"assistant\n{{{{ {opening!r} }}}}{{% endif %}}")
    tokenizer = merging_tokenizer(kind, template)
    records, _ = encoded({"messages": turns(CHAT)}, tokenizer=tokenizer)

    for record, turn in zip(records, (1, 3), strict=True):
        prompt = tokenizer.apply_chat_template(turns(CHAT[:turn]), add_generation_prompt=True)["input_ids"]
        thought = "\n</think>\n\n" if opening.strip() else ""
        assert record["tokens"][: record["trained"].index(True)] == prompt
        assert tokenizer.decode(record["tokens"]) == f"{tokenizer.decode(prompt)}{thought}{CHAT[turn][1]}<|end|>"


@pytest.mark.parametrize("kind", ["bytes", "sentencepiece"])
def test_text_that_is_tokenized_in_chunks_has_the_tokens_of_the_whole(kind, monkeypatch):
    monkeypatch.setattr(chat, "CHUNK_CHARACTERS", 40)
    tokenizer, text = merging_tokenizer(kind, None), "Hi Ho\n\nuser Hi  Ho assistant " * 30
    assert chat.TextTokenizer(tokenizer).of(text).tolist() == tokenizer(text).input_ids
