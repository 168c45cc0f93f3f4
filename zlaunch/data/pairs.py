"""The layouts of preference datasets. Each row becomes two of prompt and completion, with the same prompt."""

import itertools
import re
from os.path import commonprefix

from zlaunch.data.cells import BadRow, Row, is_empty, text_of
from zlaunch.data.layouts import Chat, Plain, alpaca_prompt, chat_of, completed
from zlaunch.data.turns import Turn, holds_turns, turns_of

PAIR_LAYOUTS = {
    "chosen/rejected": {"chosen", "rejected"},
    "messages/rejected_response": {"messages", "rejected_response"},
}
SIDES = ("chosen", "rejected")
NO_PROMPT = "it has no prompt, and its two sides do not begin alike. Add a `prompt`."


def parse_pair(row: Row) -> list[Plain | Chat]:
    """The chosen row, then the rejected one."""
    if not row.keys() >= set(SIDES):
        turns = turns_of(row, "messages")
        # The rejected response replaces all that follows the last question, calls and their results included.
        end = max((n + 1 for n, turn in enumerate(turns) if turn.role == "user"), default=0)
        prompt, sides = turns[:end], [turns[end:], turns_of(row, "rejected_response", "assistant")]
    elif row.keys() & {"messages", "conversations", "instruction"} or any(
        holds_turns(row.get(name)) for name in ("prompt", *SIDES)
    ):
        prompt, sides = _as_chats(row)
    else:
        return _as_texts(row)
    if not prompt:
        raise BadRow(NO_PROMPT)
    return [chat_of(row, prompt + side, first_answer=len(prompt)) for side in sides]


def _as_chats(row: Row) -> tuple[list[Turn], list[list[Turn]]]:
    chosen, rejected = (turns_of(row, side, "assistant") for side in SIDES)
    # Sides that are whole conversations hold the prompt themselves, whatever other columns repeat it.
    if chosen and chosen[0].role != "assistant":
        alike = itertools.takewhile(lambda turns: turns[0] == turns[1], zip(chosen, rejected, strict=False))
        prompt = [turn for turn, _ in alike]
        return prompt, [chosen[len(prompt) :], rejected[len(prompt) :]]
    if "instruction" in row:
        return alpaca_prompt(row), [chosen, rejected]
    name = next((name for name in ("conversations", "prompt", "messages") if not is_empty(row.get(name))), None)
    return turns_of(row, name, "user" if name == "prompt" else None) if name else [], [chosen, rejected]


def _as_texts(row: Row) -> list[Plain | Chat]:
    sides = [text_of(row[side], side) for side in SIDES]
    if "prompt" in row:
        return [completed(row, row["prompt"], side) for side in sides]
    # The word in which they part belongs to the answers, with the space before it.
    prompt = re.sub(r"^\w*\s?", "", commonprefix(sides)[::-1])[::-1] or commonprefix(sides)
    if not prompt:
        raise BadRow(NO_PROMPT)
    system = text_of(row.get("system"), "system")
    return [Plain(prompt, side[len(prompt) :], system, is_rendered=True) for side in sides]
