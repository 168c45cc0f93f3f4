"""Rows of single answers that are marked as good or bad, as KTO takes them. A preference pair gives one of each."""

from dataclasses import replace

from zlaunch.data.text.layouts import (
    PREFERENCE_ROWS,
    SFT_ROWS,
    Chat,
    Document,
    PromptCompletion,
    RowFormat,
    parse,
    parse_pair,
)
from zlaunch.data.text.rows import DESIRABLE, BadRow, Row, is_empty, label_of, shown

_LABELLED = {f"{layout}/label": layout for layout in ("prompt/completion", "messages", "ShareGPT", "alpaca")}


def parse_unpaired(row: Row) -> list[Document | PromptCompletion | Chat]:
    if PREFERENCE_ROWS.layout_of(row):
        return [*parse_pair(row)]
    side = parse(row)
    if isinstance(side, Chat) and "completion" not in row:
        # The label is about all that follows the last question. Earlier answers belong to the prompt.
        question = max((n for n, turn in enumerate(side.turns) if turn.role == "user"), default=-1)
        side = replace(side, answers=[n for n in side.answers if n > question])
    return [side]


def labels_of(row: Row) -> list[Row]:
    if PREFERENCE_ROWS.layout_of(row):
        return [{DESIRABLE: True}, {DESIRABLE: False}]
    label = row.get("label")
    if (is_desirable := label_of(label)) is None:
        problem = "it has no `label`" if is_empty(label) else f"its `label` is {shown(label)}"
        raise BadRow(f"{problem}. Give true, 1 or yes for a good answer, and false, 0 or no for a bad one.")
    return [{DESIRABLE: is_desirable}]


UNPAIRED_ROWS = RowFormat(
    required={**PREFERENCE_ROWS.required}
    | {ours: {*SFT_ROWS.required[layout], "label"} for ours, layout in _LABELLED.items()},
    optional={**PREFERENCE_ROWS.optional}
    | {ours: SFT_ROWS.optional[layout] for ours, layout in _LABELLED.items() if layout in SFT_ROWS.optional},
    parse=parse_unpaired,
    usual_columns="prompt, completion and label",
    imitates=False,
    is_one_target=True,
    side_values=labels_of,
)
