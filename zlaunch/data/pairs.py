"""The layouts of preference datasets. Each row becomes two of prompt and completion, with the same prompt."""

import itertools
import re
from os.path import commonprefix

from zlaunch.data.layouts import BadRow, Chat, Message, Plain, Row, alpaca_turns, holds_turns, parse, text_of, turns_of

PAIR_LAYOUTS = {
    "chosen/rejected": {"chosen", "rejected"},
    "messages/rejected_response": {"messages", "rejected_response"},
}
SIDES = ("chosen", "rejected")


def parse_pair(row: Row) -> list[Plain | Chat]:
    """The chosen row, then the rejected one."""
    prompt: str | list[Message]
    sides: list[str] | list[list[Message]]
    if not row.keys() >= set(SIDES):
        messages = turns_of(row, "messages")
        prompt, sides = messages[:-1], [messages[-1:], turns_of(row, "rejected_response", "assistant")]
    elif row.keys() & {"messages", "conversations", "instruction"} or any(
        holds_turns(row.get(name)) for name in ("prompt", *SIDES)
    ):
        prompt, sides = _as_chats(row)
    else:
        prompt, sides = _as_texts(row)
    if not prompt:
        raise BadRow("it has no prompt, and its two sides do not begin alike. Add a `prompt`.")
    shared = {name: row[name] for name in ("system", "tools") if name in row}
    return [parse(shared | {"prompt": prompt, "completion": side}) for side in sides]


def _as_chats(row: Row) -> tuple[list[Message], list[list[Message]]]:
    chosen, rejected = (turns_of(row, side, "assistant") for side in SIDES)
    # Sides that are whole conversations hold the prompt themselves, whatever other columns repeat it.
    if chosen and chosen[0]["role"] != "assistant":
        alike = itertools.takewhile(lambda turns: turns[0] == turns[1], zip(chosen, rejected, strict=False))
        prompt = [turn for turn, _ in alike]
        return prompt, [chosen[len(prompt) :], rejected[len(prompt) :]]
    if "instruction" in row:
        return alpaca_turns(row | {"output": ""})[:-1], [chosen, rejected]
    name = next((name for name in ("conversations", "prompt", "messages") if row.get(name)), None)
    return turns_of(row, name, "user" if name == "prompt" else None) if name else [], [chosen, rejected]


def _as_texts(row: Row) -> tuple[str, list[str]]:
    sides = [text_of(row[side], side) for side in SIDES]
    if row.get("prompt") not in (None, ""):
        return text_of(row["prompt"], "prompt"), sides
    # The word in which they part belongs to the answers, with the space before it.
    prompt = re.sub(r"^\w*\s?", "", commonprefix(sides)[::-1])[::-1] or commonprefix(sides)
    return prompt, [side[len(prompt) :] for side in sides]
