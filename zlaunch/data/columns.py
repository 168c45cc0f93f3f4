"""From a file's own column names to those of the layouts."""

from collections.abc import Iterable, Mapping
from typing import Any, get_args

from zlaunch.data.layouts import LAYOUTS, BadRow, Layouts, Row, folded, holds_turns, layout_of, shown
from zlaunch.errors import some_of
from zlaunch.spec.schema import Column

COLUMNS = set(get_args(Column))
NO_VISION = "the model has no vision tower. Remove them, or give a vision-language model."


class Columns:
    """Brings a file's column names to the layouts' own, whatever their letter case.

    `no_images` says why a row can't have any, unless it can.
    """

    def __init__(
        self, renaming: Mapping[str, str], layouts: Layouts = LAYOUTS, no_images: str | None = NO_VISION
    ) -> None:
        self.layouts, self.no_images = layouts, no_images
        self._renaming = {folded(theirs): ours for theirs, ours in renaming.items()}
        self.unseen = set(self._renaming)  # the renamed columns that no row has had yet

    def is_header(self, names: Iterable[str]) -> bool:
        return layout_of({self._ours(name) for name in names}, self.layouts) is not None

    def select(self, row: Any) -> Row:
        if not isinstance(row, dict):
            raise BadRow(f'a row must be an object, such as {{"text": "..."}}, not {shown(row)}.')
        cells = {folded(name): value for name, value in row.items()}
        if len(cells) < len(row) and len([n for n in row if self._ours(n) in COLUMNS]) > len(cells.keys() & COLUMNS):
            raise BadRow("two columns differ only in letter case or spaces. Keep one.")
        self.unseen -= cells.keys()
        mapped = {ours: cells[theirs] for theirs, ours in self._renaming.items() if theirs in cells}
        others = {name: value for name, value in cells.items() if name in COLUMNS and name not in self._renaming}
        # A renaming that makes a whole layout is the user's choice of it, whatever else the file has.
        if chosen := layout_of(mapped, self.layouts):
            rivals = set().union(*self.layouts.values()) - self.layouts[chosen]
            others = {name: value for name, value in others.items() if name not in rivals}
        if not layout_of(selected := others | mapped, self.layouts):
            known = "; ".join(" + ".join(sorted(columns, reverse=True)) for columns in self.layouts.values())
            raise BadRow(
                f"its columns ({some_of(row, 10)}) make no known layout ({known}). "
                "Add what it lacks, or map your columns with data.columns, as in {question: prompt}."
                + " For preferences, write `task: dpo`."
                * ({"chosen", "rejected"} <= selected.keys())
            )
        # Otherwise the answers' first words, where they are alike, would pass for the prompt.
        is_bare_pair = self.layouts != LAYOUTS and not selected.keys() & {
            "prompt",
            "instruction",
            "messages",
            "conversations",
        }
        questions = cells.keys() & {"question", "input", "query", "problem"}
        if is_bare_pair and questions and not holds_turns(selected["chosen"]):
            raise BadRow(f"it has a {min(questions)} and no prompt. Set data.columns to {{{min(questions)}: prompt}}.")
        if self.no_images and (selected.get("images") or selected.get("image")):
            raise BadRow(f"this row has images, and {self.no_images}")
        return selected

    def _ours(self, name: str) -> str:
        return self._renaming.get(folded(name), folded(name))
