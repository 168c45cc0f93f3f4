"""`zlaunch sample` for a reward model: the scores of a text, of answers to a prompt, or of the rows of a file."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from zlaunch.data.readers import read_file
from zlaunch.data.readers.files import Header, folded
from zlaunch.data.text.encode import RowEncoder
from zlaunch.data.text.layouts import FORMATTED, SIDES, UNUSED, Columns, NoQuestion
from zlaunch.data.text.rows import BadRow, Row, holds_turns
from zlaunch.data.text.scored import SCORED_ROWS, texts_of
from zlaunch.errors import UsageError
from zlaunch.spec.prompt_format import as_trained, is_all_formatted

_COLUMNS = Columns({}, SCORED_ROWS, "a reward model reads text only. Remove them.")
_HEADER = Header(
    lambda names: _COLUMNS.is_header([*names, "score"]), "Name them prompt and completion, or text, or messages.", True
)


class Scoring(NamedTuple):
    """A row to score."""

    cells: Row
    examples: list[dict[str, Any]]  # one for each of its texts
    is_cut: bool
    is_chat: bool

    def with_scores(self, scores: list[float]) -> Row:
        names = [f"score_{side}" for side in SIDES] if scores[1:] else ["score"]
        return self.cells | dict(zip(names, scores, strict=True))


def rows_of(prompt: str | None, answers: list[str] | None, file: Path | None) -> Iterator[tuple[str, Any]]:
    """The rows that the command's arguments stand for, each with its place."""
    if file:
        yield from read_file(file, _HEADER)
    elif answers:
        yield from (("--answer", {"prompt": prompt, "completion": answer}) for answer in answers)
    else:
        yield "PROMPT", {"messages" if holds_turns(prompt) else "text": prompt}


def scoring_of(where: str, row: Any, encoder: RowEncoder) -> Scoring:
    """The row's texts, in the tokens of training. It may have any layout that trains, and needs no score."""
    if isinstance(row, dict):
        row = {name: cell for name, cell in row.items() if folded(name) != "score"} | {"score": None}
    try:
        cells = {name: cell for name, cell in _COLUMNS.select(row).items() if name not in ("score", UNUSED)}
        formatted = {}
        if is_all_formatted(encoder.data) and isinstance(cells.get("prompt"), str):
            formatted = {"prompt": as_trained(cells["prompt"], encoder.data), FORMATTED: True}
        sides = list(map(encoder, texts_of(cells | formatted)))
    except NoQuestion:
        raise UsageError(f"{where}: the prompt is empty. Give one.") from None
    except BadRow as error:
        raise UsageError(f"{where}: {error}") from None
    if not all(side.sequences for side in sides):
        why = "its prompt leaves no room for its answer" if any(side.lost for side in sides) else "it has no answer"
        raise UsageError(f"{where}: there is nothing to score, since {why}.")
    examples = [{"tokens": side.sequences[0].tokens.tolist()} | side.fields for side in sides]
    return Scoring(cells, examples, any(side.lost for side in sides), sides[0].is_chat)
