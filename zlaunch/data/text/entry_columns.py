"""How one entry of the spec reads its rows: its columns, its `prompt` or `prompt_format`, and what it replaces."""

import re
from collections.abc import Collection, Iterable
from typing import Any

from zlaunch.data.readers.files import folded
from zlaunch.data.text.layouts import (
    ANSWERS,
    FORMATTED,
    KEPT,
    LABELS,
    NO_VISION,
    QUESTIONS,
    SIDES,
    UNUSED,
    Columns,
    RowFormat,
)
from zlaunch.data.text.rows import RANGE_KEYS, BadRow, Row, decoded, holds_turns, is_empty, text_of
from zlaunch.errors import some_of
from zlaunch.spec.prompt_format import ALPACA, fields_of, filled, texts_of
from zlaunch.spec.schema import IGNORE, DatasetSpec

_IMAGES = ("image", "images")
_NOT_TEXT = ("role", "from", "type")  # in a turn
_ASKING = {*QUESTIONS, "messages", "conversations", "user", "human"} - {"input"}


class EntryColumns(Columns):
    def __init__(self, entry: DatasetSpec, row_format: RowFormat, no_images: str | None = NO_VISION) -> None:
        super().__init__(entry.columns or {}, row_format, no_images)
        self._entry = entry
        self._full_text, self._short_text = texts_of(entry.prompt_format)
        self._fields = [folded(name) for name in fields_of(self._short_text)]
        self._optional = {folded(name) for name in fields_of(self._full_text)} - set(self._fields)
        self._replaced = re.compile("|".join(map(re.escape, sorted(entry.replace, key=len, reverse=True))))

    @property
    def usual_columns(self) -> str:
        return f"{some_of(self._fields)} and an answer" if self._fields else super().usual_columns

    def is_header(self, names: Iterable[str]) -> bool:
        names = list(names)
        if self._fields:
            return self._both_names(names).keys() >= set(self._fields)
        return super().is_header([*names, "prompt"] if self._lacks_a_question(names) else names)

    def select(self, row: Any) -> Row:
        if isinstance(row, dict) and self._lacks_a_question(name for name in row if not is_empty(row[name])):
            asking = (name for name in row if self._renaming.get(folded(name), folded(name)) in _ASKING)
            row = row | {next(asking, "prompt"): self._entry.prompt}
        selected = self._formatted(row) if self._fields and isinstance(row, dict) else super().select(row)
        if self.row_format.keeps_columns:
            left_out = {"prompt", *(name for name, ours in self._renaming.items() if ours == IGNORE)}
            selected |= {KEPT: {name: cell for name, cell in row.items() if folded(name) not in left_out}, UNUSED: []}
        if not self._entry.replace:
            return selected
        for name in ("messages", "conversations"):
            if holds_turns(selected.get(name)):  # In a table they are JSON text, with escapes.
                selected[name] = decoded(selected[name], name)
        return {
            name: cell if name in (*_IMAGES, UNUSED) else self._with_replacements(cell)
            for name, cell in selected.items()
        }

    def _lacks_a_question(self, names: Iterable[str]) -> bool:
        """Whether a row with these columns gets the entry's `prompt`."""
        ours = {self._renaming.get(name, name) for name in map(folded, names)}
        return bool(self._entry.prompt) and not ours & _ASKING

    def _our_names(self, names: Iterable[str]) -> dict[str, str]:
        """The file's columns that are not ignored, by the names that they are mapped to, or else by their own."""
        own = {folded(name): name for name in names}
        mapped = {ours: own[theirs] for theirs, ours in self._renaming.items() if theirs in own and ours != IGNORE}
        return {ours: name for ours, name in own.items() if ours not in self._renaming} | mapped

    def _both_names(self, names: Collection[str]) -> dict[str, str]:
        """The file's columns by each name that a format may give them."""
        return {folded(name): name for name in names} | self._our_names(names)

    def _formatted(self, row: Row) -> Row:
        self.unseen -= set(map(folded, row))
        columns = self._both_names(row)
        free = self._our_names(row)
        has_all = all(name in free and text_of(row[free[name]], name) != "" for name in self._optional)
        text = self._full_text if has_all else self._short_text
        fields = {name: columns.get(folded(name)) for name in fields_of(text)}
        if lacking := [name for name, column in fields.items() if column is None]:
            raise BadRow(f"`prompt_format` names the column {lacking[0]}, and this row has only {some_of(row, 10)}.")
        values = {name: text_of(row[str(column)], name) for name, column in fields.items()}
        free = {ours: name for ours, name in free.items() if name not in fields.values()}
        answers = self._answers(free, row)
        selected = {ours: row[theirs] for ours, theirs in answers.items()}
        unused = {
            ours: row[name] for ours, name in free.items() if name not in answers.values() and not is_empty(row[name])
        }
        if unused.keys() & set(_IMAGES):
            raise BadRow("this row has images, and a `prompt_format` has no place for them. Remove it.")
        self._check_unused(unused, selected)
        prompt = filled(text, values.__getitem__) if any(map(str.strip, values.values())) else ""
        return selected | {"prompt": prompt, FORMATTED: True, UNUSED: [free[ours] for ours in unused]}

    def _answers(self, free: dict[str, str], row: Row) -> dict[str, str]:
        """The file's column for the completion, or for each side of a pair, and for what is said of the answer."""
        if self.row_format.keeps_columns:
            return {name: free[name] for name in ("completion", "output") if name in free}
        if free.keys() >= set(SIDES) and self.row_format.layout_of(SIDES):
            has_margin = "margin" in free and "margin" in self.row_format.optional.get("chosen/rejected", ())
            return {name: free[name] for name in ((*SIDES, "margin") if has_margin else SIDES)}
        if not self.row_format.has_completion:
            raise BadRow(f"its columns ({some_of(row, 10)}) lack chosen or rejected. Map yours with `columns`.")
        if "label" in free and self.row_format.layout_of(["prompt", "label"]):
            return {"label": free["label"]}
        found = [name for name in ANSWERS if name in free]
        found = [name for name in found if name in self._renaming.values()] or found
        if self._entry.prompt_format == ALPACA and "output" in found:
            found = ["output"]
        if len(found) != 1:
            raise BadRow(
                f"it is not clear which of its columns ({some_of(row, 10)}) answers the `prompt_format`. "
                "Map that one to completion with `columns`."
            )
        if self.row_format.values:
            if not (score := next((name for name in ("score", "label") if name in free), None)):
                raise BadRow(f"its columns ({some_of(row, 10)}) lack a score. Map yours with `columns`.")
            return {"completion": free[found[0]], score: free[score]}
        label = next((free[name] for name in LABELS if name in free and self.row_format.side_values), None)
        return {"completion": free[found[0]]} | ({"label": label} if label else {})

    def _with_replacements(self, cell: Any) -> Any:
        if isinstance(cell, str):
            return self._replaced.sub(lambda match: self._entry.replace[match[0]], cell)
        if isinstance(cell, dict):
            replaced = {
                name: value if folded(name) in _NOT_TEXT else self._with_replacements(value)
                for name, value in cell.items()
            }
            if any(folded(name) in RANGE_KEYS and not is_empty(cell[name]) for name in cell) and replaced != cell:
                raise BadRow("`replace` would move text that a turn marks by its offsets. Edit the file instead.")
            return replaced
        return list(map(self._with_replacements, cell)) if isinstance(cell, list) else cell
