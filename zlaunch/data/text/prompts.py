"""Rows that the model is to answer itself. Any answer in them is kept for the rewards, and never shown to it."""

from typing import Any

from zlaunch.data.text.layouts import (
    FORMATTED,
    KEPT,
    OF_ANY_CHAT,
    NoQuestion,
    RowFormat,
    Unanswered,
    alpaca_prompt,
    chat_of,
    question_of,
)
from zlaunch.data.text.rows import Row, Turn, holds_turns, is_empty, objects_of, text_of, turns_of

SOLUTION = "solution"  # the column in which TRL's rewards expect a row's answer
_COLUMN_OF = {"prompt": "prompt", "messages": "messages", "ShareGPT": "conversations", "alpaca": "instruction"}


def parse_prompt(row: Row) -> list[Unanswered]:
    if FORMATTED in row:
        return [Unanswered(question_of(row, row["prompt"]), "", is_formatted=True)]
    asked, _ = _turns(row)
    chat = chat_of(row, asked, first_answer=len(asked))
    if "prompt" in row and not holds_turns(row["prompt"]) and not (chat.tools or chat.options):
        return [Unanswered(asked[0].content, "", text_of(row.get("system"), "system"))]
    return [Unanswered("", "", chat=chat)]


def prompt_values(row: Row) -> Row:
    """The prompt as the row has it, text for text and messages for messages, its `system`, and its other columns."""
    columns = row[KEPT]
    solution = _solution(row)
    if solution is not None and is_empty(columns.get(SOLUTION)):
        columns = columns | {SOLUTION: solution}
    return {"prompt": _prompt(row), "system": text_of(row.get("system"), "system"), "columns": columns}


def as_messages(prompt: str | list[Row], system: str | None) -> list[Row]:
    """A prompt of `prompt_values` as a chat, which begins with the system prompt unless it has its own."""
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    lacks_system = system and messages[0]["role"] not in ("system", "developer")
    return [{"role": "system", "content": system}, *messages] if lacks_system else messages


def _prompt(row: Row) -> str | list[Row]:
    if FORMATTED in row:
        return row["prompt"]
    name = _prompt_column(row)
    asked, _ = _turns(row)
    if not holds_turns(row[name]) or name == "instruction":
        return [turn.message() for turn in asked] if asked[1:] else asked[0].content
    written = objects_of(row[name], name)[: len(asked)]
    is_standard = [message.get("role") for message in written] == [turn.role for turn in asked]
    return written if is_standard else [turn.message() for turn in asked]


def _solution(row: Row) -> Any:
    """The text of the row's own answer, or its number. None if it has none."""
    given = next((row[name] for name in ("completion", "output") if not is_empty(row.get(name))), None)
    if given is not None and not _is_messages(given):
        return given
    answer = turns_of(given, "completion") if given else [] if FORMATTED in row else _turns(row)[1]
    return (answer[-1].content or None) if answer else None


def _is_messages(cell: Any) -> bool:
    return holds_turns(cell) and (
        not isinstance(cell, list) or all(isinstance(one, dict) and holds_turns(one) for one in cell)
    )


def _prompt_column(row: Row) -> str:
    return _COLUMN_OF[str(PROMPT_ROWS.layout_of(row))]


def _turns(row: Row) -> tuple[list[Turn], list[Turn]]:
    """The turns that the model is shown, and those of the row's own answer."""
    name = _prompt_column(row)
    if name == "instruction":
        return alpaca_prompt(row), []
    if name == "prompt" and not holds_turns(row[name]):
        return [Turn.saying("user", question_of(row, text_of(row[name], name)))], []
    turns = turns_of(row[name], name)
    if not any(turn.content.strip() for turn in turns if turn.role != "assistant"):
        raise NoQuestion
    # As in TRL, an answer at the end of a `prompt` is one to continue.
    end = len(turns) if name == "prompt" else 1 + max(n for n, turn in enumerate(turns) if turn.role != "assistant")
    return turns[:end], turns[end:]


PROMPT_ROWS = RowFormat(
    required={layout: {column} for layout, column in _COLUMN_OF.items()},
    optional={
        "prompt": {"completion", "input", *OF_ANY_CHAT},
        "messages": {"completion", *OF_ANY_CHAT},
        "ShareGPT": {"completion", *OF_ANY_CHAT},
        "alpaca": {"completion", "output", "input", "history", *OF_ANY_CHAT},
    },
    parse=parse_prompt,
    usual_columns="prompt, and any that the rewards read",
    has_completion=False,
    imitates=False,
    is_one_target=True,
    values=prompt_values,
    keeps_columns=True,
)
