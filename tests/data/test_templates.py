"""The rule for chats, under every template that TRL installs. The oracle renders each prompt as a server does."""

import itertools
import json
import re
from unittest.mock import Mock, patch

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from transformers.utils import chat_template_utils

from tests.support import templates
from tests.support.sweeps import sweep
from tests.support.templates import NAMES, shown, trained
from zlaunch.data.text import template
from zlaunch.data.text.layouts import PREFERENCE_ROWS
from zlaunch.data.text.template import TEMPLATE_DATE
from zlaunch.errors import UsageError

PARAMETERS = {
    "type": "object",
    "properties": {"city": {"type": "string", "description": "A city"}},
    "required": ["city"],
}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Gets it", "parameters": PARAMETERS}}]
PIECE = re.compile(r"(?:Ask|Say|Why|Arg|Got|Sys)\d+x")
TRAINED_PIECES = ("Say", "Why", "Arg")


def user(text):
    return {"role": "user", "content": text}


def answer(text, **keys):
    return {"role": "assistant", "content": text, **keys}


def calling(*cities, text="", **keys):
    function = [{"name": "weather", "arguments": {"city": city}} for city in cities]
    return answer(text, tool_calls=[{"id": "abcdefgh1", "type": "function", "function": f} for f in function], **keys)


def result(text):
    return {"role": "tool", "content": text, "tool_call_id": "abcdefgh1", "name": "weather"}


def served(name, messages, tools, **options):
    """By the stock tokenizer, in the first of the forms that clients send in which the template shows every call."""
    tokenizer = templates.tokenizer(name)
    for null_content, text_arguments in itertools.product((False, True), repeat=2):
        sent = json.loads(json.dumps(messages))
        for message in sent:
            if name.startswith(("idefics", "llava", "smolvlm")):
                message["content"] = [{"type": "text", "text": message["content"]}]
            for call in message.get("tool_calls", ()):
                message["content"] = message["content"] or (None if null_content else "")
                if text_arguments:
                    call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
        try:
            with patch.object(chat_template_utils, "datetime", Mock(now=lambda: TEMPLATE_DATE)):
                if null_content:  # which `apply_chat_template` takes out of a turn
                    variables = {"chat_template": tokenizer.chat_template, **tokenizer.special_tokens_map}
                    (text,), _ = chat_template_utils.render_jinja_template([sent], tools, **variables, **options)
                else:
                    text = tokenizer.apply_chat_template(sent, tools, tokenize=False, **options)
        except Exception:
            continue
        if all(piece in text for piece in PIECE.findall(json.dumps(messages)) if piece.startswith("Arg")):
            return text
    return None


def has_no_place(name, messages, tools):
    """Whether the stock template fails on an answer, or leaves out a piece that is new in its prompt or in it."""
    start = 0
    for turn in (n for n, message in enumerate(messages) if message["role"] == "assistant"):
        prompt = served(name, messages[:turn], tools, add_generation_prompt=True)
        finished = served(name, messages[: turn + 1], tools)
        if prompt is None or finished is None or (tools and "Gets it" not in prompt):
            return True
        if any(piece not in prompt for piece in PIECE.findall(json.dumps(messages[start:turn]))):
            return True
        has_reasoning = "Why" in json.dumps(messages[turn])
        if has_reasoning and prompt.rstrip().endswith(("</think>", "<channel|>")):
            return True
        knows_tags = "think>" in templates.tokenizer(name).chat_template
        pieces = [p for p in PIECE.findall(json.dumps(messages[turn])) if not (knows_tags and p.startswith("Why"))]
        if any(piece not in finished for piece in pieces):
            return True
        places = [finished.rindex(piece) for piece in pieces]
        if any(stop in finished[min(places) : max(places)] for stop in templates.stop_tokens(name)):
            return True  # generation would stop inside the answer
        start = turn + 1
    return False


def check_the_rule(name, messages, tools):
    """Returns whether the row was accepted."""
    tokenizer, stops = templates.tokenizer(name), templates.stop_tokens(name)
    try:
        records = templates.records({"messages": messages, "tools": tools}, templates.encoder(name))
    except UsageError as error:
        assert has_no_place(name, messages, tools), f"{name}: {error}"
        return False
    # Each answer's context, and the answer through its stop token.
    found = []
    for record in records:
        tokens, start = record["tokens"], None
        for at, is_trained in enumerate(record["trained"]):
            start = at if is_trained and start is None else start
            if is_trained and tokenizer.decode(tokens[at]) in stops:
                found.append((tokens[:start], tokenizer.decode(tokens[start : at + 1])))
                start = None
            assert is_trained or start is None, f"{name}: an answer has no stop token"
        assert start is None, f"{name}: an answer has no stop token"

    turns = [n for n, message in enumerate(messages) if message["role"] == "assistant"]
    assert len(found) == len(turns), name
    for turn, (context, completion) in zip(turns, found, strict=True):
        prompt = served(name, messages[:turn], tools, add_generation_prompt=True)
        assert tokenizer.decode(context) == prompt, name
        assert context == tokenizer(prompt, add_special_tokens=False).input_ids, name
        assert sorted(PIECE.findall(completion)) == sorted(PIECE.findall(json.dumps(messages[turn]))), name
        if prompt.rstrip().endswith("<think>"):
            assert (completion.count("<think>"), completion.count("</think>")) == (0, 1), name
        finished = served(name, messages[: turn + 1], tools) or ""
        is_whole = all(piece in finished for piece in PIECE.findall(completion))
        if finished.startswith(prompt) and is_whole and "<think>" not in messages[turn]["content"]:
            without_stop = completion[: completion.rindex("<")]
            assert finished[len(prompt) :].startswith(without_stop), name
    return True


CHATS = {
    "plain": [user("Ask1x"), answer("Say1x"), user("Ask2x"), answer("Say2x"), user("Ask3x")],
    "system": [{"role": "system", "content": "Sys1x"}, user("Ask1x"), answer("Say1x"), user("Ask2x"), answer("Say2x")],
    "reasoning": [
        *(user("Ask1x"), answer("Say1x", reasoning_content="Why1x")),
        *(user("Ask2x"), answer("Say2x", reasoning_content="Why2x")),
    ],
    "tags": [user("Ask1x"), answer("<think>\nWhy1x\n</think>\n\nSay1x")],
    "agent": [user("Ask1x"), calling("Arg1x"), result("Got1x"), answer("Say1x"), user("Ask2x"), calling("Arg2x")],
    "two calls": [user("Ask1x"), calling("Arg1x", "Arg2x"), result("Got1x"), result("Got2x"), answer("Say1x")],
}


@pytest.mark.parametrize("name", [sweep(name) if name.endswith("_training") else name for name in NAMES])
def test_each_answer_is_what_the_model_would_generate_after_a_servers_prompt(name):
    accepted = {kind for kind, messages in CHATS.items() if check_the_rule(name, messages, None)}
    check_the_rule(name, CHATS["agent"], TOOLS)
    assert "plain" in accepted


@st.composite
def chats(draw):
    numbers = itertools.count(1)

    def piece(kind):
        return f"{kind}{next(numbers)}x" + draw(st.sampled_from(["", ".", " é東", "\n\nand so on", " <b>"]))

    thinks = draw(st.booleans())

    def reasoning():
        return {"reasoning_content": piece("Why")} if thinks and draw(st.booleans()) else {}

    messages = [{"role": "system", "content": piece("Sys")}] if draw(st.booleans()) else []
    most_steps = draw(st.sampled_from([0, 2]))
    for _ in range(draw(st.integers(1, 3))):
        messages.append(user(piece("Ask")))
        for _ in range(draw(st.integers(0, most_steps))):
            cities = [f"Arg{next(numbers)}x" for _ in range(draw(st.sampled_from([1, 1, 1, 2])))]
            messages += [calling(*cities, **reasoning()), *(result(piece("Got")) for _ in cities)]
        messages.append(answer(piece("Say"), **reasoning()))
    return messages, TOOLS if most_steps and draw(st.booleans()) else None


SOME = [name for name in NAMES if not name.endswith("_training")]


@settings(max_examples=150, suppress_health_check=list(HealthCheck))
@given(st.sampled_from(SOME), chats())
def test_the_rule_holds_for_random_chats(name, chat):
    check_the_rule(name, *chat)


@pytest.mark.parametrize("name", [sweep(name) for name in NAMES])
@settings(max_examples=25, suppress_health_check=list(HealthCheck))
@given(chats())
def test_the_rule_holds_for_random_chats_under_each_template(name, chat):
    check_the_rule(name, *chat)


@settings(suppress_health_check=list(HealthCheck))
@given(
    st.sampled_from(["qwen3", "qwen3_6", "glm4moe", "gptoss", "gemma4_v5", "mistral_large_4", "nemotron_3_nano"]),
    chats(),
    st.integers(20, 900),
    st.sampled_from(["auto", "split", "truncate", "drop"]),
)
def test_past_the_length_every_token_of_an_answer_is_trained_once_or_counted(name, chat, length, overflow):
    row = {"messages": chat[0]}
    if has_no_place(name, chat[0], None):
        return
    whole = templates.records(row, templates.encoder(name))
    records = templates.records(row, templates.encoder(name, length, overflow=overflow))

    assert max(len(record["tokens"]) for record in records) <= length
    assert sum(record["targets"] + record["lost"] for record in records) == sum(record["targets"] for record in whole)
    pieces = PIECE.findall(" ".join(trained(row, name, max_length=length, overflow=overflow)))
    assert len(pieces) == len(set(pieces))
    assert all(piece.startswith(TRAINED_PIECES) for piece in pieces)


EOS = "<｜end▁of▁sentence｜>"  # noqa: RUF001
THOUGHT = [user("Q"), answer("42", reasoning_content="Why")]


@pytest.mark.parametrize(
    ("name", "messages", "expected"),
    [
        ("deepseek_r1_distill", [user("Q"), answer("<think>\nWhy\n</think>\n42")], [f"Why\n</think>\n42{EOS}"]),
        ("deepseek_r1_distill", [user("Q"), answer("Why\n</think>\n\n42")], [f"Why\n</think>\n\n42{EOS}"]),
        ("deepseek_r1_distill", [user("Q"), answer("42")], [f"\n</think>\n\n42{EOS}"]),
        ("deepseek_r1_distill_v2", THOUGHT, [f"<think>\nWhy\n</think>\n\n42{EOS}"]),
        ("qwen3_8", [user("Q"), answer("<think>\nWhy\n</think>\n\n42")], ["Why\n</think>\n\n42<|im_end|>"]),
        ("gemma4_v10", [user("Q"), answer("42")], ["42<turn|>"]),
        ("phi3", [user("Q"), answer("42")], ["42<|end|>"]),
        ("llama3_1_v2", [user("Q"), answer("a")], ["a<|eot_id|>"]),
        ("olmo3_instruct", [user("Q"), answer("A"), user("Q"), answer("B")], ["A</s>", "B</s>"]),
        (
            "glm5_3",
            [user("Q"), calling("Oslo"), result("3"), answer("Cold.")],
            [
                "</think><tool_call>weather<arg_key>city</arg_key><arg_value>Oslo</arg_value></tool_call><|observation|>",
                "</think>Cold.<|user|>",
            ],
        ),
        (
            "gptoss",
            [user("Q"), answer([{"type": "thinking", "thinking": "Why"}, {"type": "text", "text": "42"}])],
            ["<|channel|>analysis<|message|>Why<|end|><|start|>assistant<|channel|>final<|message|>42<|return|>"],
        ),
    ],
)
def test_the_trained_text_of_known_templates(name, messages, expected):
    assert trained({"messages": messages}, name) == expected


def test_a_row_is_one_sequence_unless_the_template_rewrites_its_answers():
    row = {"messages": [*THOUGHT, *THOUGHT]}
    assert shown(row, "qwen3") == [
        "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n«<think>\nWhy\n</think>\n\n42<|im_end|>»",
        "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n42<|im_end|>\n"
        "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n«<think>\nWhy\n</think>\n\n42<|im_end|>»\n",
    ]
    assert len(shown(row, "qwen3_training")) == len(shown(row, "qwen3", train_on="last_answer")) == 1


@pytest.mark.parametrize(
    ("name", "option", "expected"),
    [
        ("deepseekv3_v5", "thinking", f"\nWhy\n</think>\n\n42{EOS}"),
        ("qwen3_5_nothink", "enable_thinking", "Why\n</think>\n\n42<|im_end|>"),
        ("gemma4_v10", "enable_thinking", "<|channel>thought\nWhy\n<channel|>42<turn|>"),
    ],
)
def test_reasoning_under_a_prompt_that_forbids_it_is_refused_with_the_option_that_allows_it(name, option, expected):
    with pytest.raises(UsageError, match=rf"model\.template_options: \{{{option}: true\}}"):
        shown({"messages": THOUGHT}, name)
    assert trained({"messages": THOUGHT, "chat_template_kwargs": {option: True}}, name) == [expected]


@pytest.mark.parametrize("name", ["qwen2_5", "llama3", "gemma3"])
@pytest.mark.parametrize("row", [{"messages": THOUGHT}, {"Question": "Q", "Reasoning": "Why", "Answer": "42"}])
def test_reasoning_with_no_place_is_refused_with_the_key_that_decides(name, row):
    stop = templates.stop_tokens(name)[1]
    with pytest.raises(UsageError, match=r"has reasoning.*data\.reasoning: inline.*data\.reasoning: drop"):
        shown(row, name)
    assert trained(row, name, reasoning="inline") == [f"<think>\nWhy\n</think>\n\n42{stop}"]
    assert trained(row, name, reasoning="drop") == [f"42{stop}"]


@pytest.mark.parametrize(
    ("name", "messages", "message"),
    [
        ("gptoss", CHATS["two calls"], "several tool calls in one turn, which the chat template leaves out"),
        ("deepseekv3_v3", [*CHATS["agent"][:4], *CHATS["two calls"]], "several tool calls in one turn"),
        ("llama3_1", [user("Q"), calling("Oslo", text="Let me see.")], "text beside a tool call"),
        ("phi3", [user("Q"), result("3"), answer("A")], "a turn of the tool"),
        ("qwen3", [user("Q"), answer("<think>a</think>lost</think>b")], "a part of an answer"),
    ],
)
def test_content_that_would_vanish_is_refused(name, messages, message):
    with pytest.raises(UsageError, match=rf"rows:1: .*{message}.*model\.chat_template"):
        shown({"messages": messages}, name)


SWIFT_CALL = {"role": "tool_call", "content": json.dumps({"name": "weather", "arguments": {"city": "Oslo"}})}
QWEN_CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'


def test_a_template_that_reads_calls_from_a_key_of_its_own_trains_them():
    row = {"messages": [user("Q"), answer("", function_calls="weather()")]}
    assert trained(row, "olmo3_instruct") == ["<function_calls>weather()</function_calls></s>"]
    with pytest.raises(UsageError, match="a turn with `function_calls`, which the chat template leaves out"):
        shown(row, "qwen2_5")


def test_answers_past_the_length_are_counted_without_rendering_their_history():
    row, encoder = {"messages": THOUGHT * 200}, templates.encoder("qwen3", 99)
    with patch.object(template, "render_jinja_template", wraps=template.render_jinja_template) as render:
        records = templates.records(row, encoder)
    assert max(len(call.args[0][0]) for call in render.call_args_list) < 20
    assert sum(record["targets"] + record["lost"] for record in records) == 200 * records[0]["targets"]


def test_a_pair_is_never_split_into_sides_with_different_prompts():
    row = {"prompt": [user("Q"), answer("A"), user("Q")], "chosen": "A", "rejected": "B" * 20}
    (record,) = templates.records(row, templates.encoder("qwen3_vl", 50, overflow="split"), PREFERENCE_ROWS)
    assert (record["fate"], record["targets"]) == ("too long", 0)


def test_text_and_the_calls_after_it_are_one_turn():
    messages = [user("Q"), answer("Checking."), SWIFT_CALL, SWIFT_CALL, result("3"), result("4"), answer("A")]
    assert trained({"messages": messages}, "qwen2_5") == [
        f"Checking.\n{QWEN_CALL}\n{QWEN_CALL}<|im_end|>",
        "A<|im_end|>",
    ]


def test_a_rejected_response_replaces_all_after_the_last_question():
    row = {"messages": [user("Q"), SWIFT_CALL, result("3"), answer("A")], "rejected_response": "B"}
    (record,) = templates.records(row, templates.encoder("qwen3"), PREFERENCE_ROWS)
    empty = "<think>\n\n</think>\n\n"
    assert trained(row, "qwen3", PREFERENCE_ROWS) == [f"{empty}{text}<|im_end|>" for text in (QWEN_CALL, "A", "B")]
    assert templates.tokenizer("qwen3").decode(record["tokens"][record["split"] :]) == (
        f"<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n{empty}B<|im_end|>\n"
    )


@pytest.mark.parametrize("name", ["qwen3", "qwen2_5", "gptoss", "deepseek_r1_distill"])
def test_training_on_all_takes_each_piece_once_but_for_what_is_flagged_off(name):
    messages = [*CHATS["system"], user("Ask3x"), answer("Say3x", weight=0), user("Ask4x"), answer("Say4x")]
    pieces = PIECE.findall(" ".join(trained({"messages": messages}, name, train_on="all")))
    assert pieces == ["Sys1x", "Ask1x", "Say1x", "Ask2x", "Say2x", "Ask3x", "Ask4x", "Say4x"]
