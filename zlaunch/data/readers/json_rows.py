"""Reads JSON Lines, and JSON files of any size."""

import itertools
import json
import re
from collections.abc import Iterator
from functools import cache
from typing import Any

from zlaunch.data.readers.files import BOM, MAX_ROW_CHARACTERS, Header, LocatedRows, TextFile, too_long
from zlaunch.errors import UsageError, some_of

_SPACE = re.compile(rf"[\s{BOM}]*")
_LONGEST_TOKEN = 64  # A number or an escape that begins this near the end of the buffer may be cut short.


class _SpelledFloat(float):
    """A number that Python would print otherwise than the file does, such as 4.50."""

    text: str


class _TooLong(Exception):
    """The next value is over the limit on a row."""


def json_lines(file: TextFile, wanted: Header) -> LocatedRows:
    for number, line in enumerate(file.lines(), 1):
        if line.strip():
            where = f"{file.path}:{number}"
            yield where, json_row(where, line, wanted)


def json_row(where: str, line: str, wanted: Header) -> Any:
    try:
        return _as_spelled(_decoder(wanted.verbatim or wanted.keeps_types).decode(line))
    except json.JSONDecodeError as error:
        advice = "Each line must be one whole object; name a JSON list *.json."
        raise UsageError(f"{where}: this is not valid JSON ({error.msg}, column {error.colno}). {advice}") from None
    except (ValueError, RecursionError) as error:
        raise _unreadable(where, error) from None


def json_rows(file: TextFile, wanted: Header) -> LocatedRows:
    """The rows of a list of objects, of an object that wraps such a list, or of objects one after another."""
    stream = _Stream(file, wanted)
    if stream.peek() == "[":
        yield from stream.items()
    elif stream.peek() == "{" and _is_wrapper(file, wanted):
        yield from _wrapped_rows(stream, wanted)
    else:
        while stream.peek():
            where = stream.where()
            yield from ((where, row) for row in _transposed(stream.value(), wanted))
    if stream.peek():
        raise UsageError(f"{stream.where()}: more follows the end of its list. Keep one list in a file.")


def _is_wrapper(file: TextFile, wanted: Header) -> bool:
    """Whether the file is like {"data": [rows]}, and not one row that has a list, like {"messages": [turns]}."""
    stream = _Stream(file, wanted)
    try:
        outer = stream.decode()
    except _TooLong:
        return True
    if stream.peek():
        return False
    lists = {key: cell[0] for key, cell in outer.items() if isinstance(cell, list) and cell}
    firsts = {key: first for key, first in lists.items() if isinstance(first, dict)}
    has_rows = [key for key, first in firsts.items() if wanted.matches(list(first))]
    if wanted.matches(list(outer)):
        return any(wanted.matches(list(outer.keys() - {key})) and not wanted.matches([key]) for key in has_rows)
    return bool(has_rows if wanted.verbatim else firsts)


def _wrapped_rows(stream: "_Stream", wanted: Header) -> LocatedRows:
    start = stream.where()
    chosen = None
    others = []
    for key in stream.keys():  # noqa: SIM118
        if stream.peek() != "[":
            stream.value()
            continue
        items = stream.items()
        if not (first := next(items, None)):
            continue
        where, row = first
        if isinstance(row, dict) and wanted.matches(list(row)):
            if chosen is not None:
                raise UsageError(
                    f"{where}: both `{chosen}` and `{key}` hold rows. Save each list in a file of its own."
                )
            chosen = key
            yield from itertools.chain([first], items)
            continue
        if isinstance(row, dict):
            others.append(f"`{key}` has {some_of(row, 10)}")
        for _ in items:
            pass
    if chosen is None and (not others or wanted.matches(stream.keys_read)):
        raise too_long(start)
    if chosen is None:
        raise UsageError(f"{start}: no list in it has the columns of a layout: {some_of(others)}. {wanted.advice}")


def _transposed(value: Any, wanted: Header) -> list[Any]:
    """The rows of a table that pandas saved as {"column": {"0": cell, "1": cell}}. Anything else is one row."""
    if wanted.verbatim or not isinstance(value, dict) or not value:
        return [value]
    first = next(iter(value.values()))
    is_indexed = all(isinstance(cells, dict) and cells.keys() == first.keys() for cells in value.values())
    if not (is_indexed and first and all(map(str.isdigit, first))):
        return [value]
    return [_as_spelled({name: cells[index] for name, cells in value.items()}) for index in first]


class _Stream:
    """Decodes one value at a time, and holds little more of the file than that value."""

    def __init__(self, file: TextFile, wanted: Header) -> None:
        self._path = file.path
        self._chunks = file.chunks()
        self._decoder = _decoder(wanted.verbatim or wanted.keeps_types)
        self._buffer = ""
        self._position = 0
        self._line = 1
        self.keys_read: list[str] = []

    def where(self) -> str:
        return f"{self._path}:{self._line}"

    def peek(self) -> str:
        """Moves to the next character that is not blank, and gives it. At the end of the file, that is ""."""
        while True:
            self._move_to(_SPACE.match(self._buffer, self._position).end())  # type: ignore[union-attr]
            if self._position < len(self._buffer) or not self._read_more():
                return self._buffer[self._position : self._position + 1]

    def items(self) -> LocatedRows:
        """The items of the list that begins here."""
        self._skip("[")
        while not self._skip("]"):
            if not self.peek():
                raise UsageError(f"{self._path}: its list is cut short. It must end with `]`.")
            yield self.where(), self.value()
            self._skip(",")

    def keys(self) -> Iterator[str]:
        """The keys of the object that begins here. The caller reads each one's value."""
        self._skip("{")
        while not self._skip("}"):
            key = self.value()
            if not isinstance(key, str) or not self._skip(":"):
                raise UsageError(f"{self.where()}: this is not valid JSON (a key and `:` are missing). Correct it.")
            self.keys_read.append(key)
            yield key
            self._skip(",")

    def value(self) -> Any:
        try:
            return _as_spelled(self.decode())
        except _TooLong:
            raise too_long(self.where()) from None

    def decode(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = self._decoder.raw_decode(self._buffer, self._position)
            except json.JSONDecodeError as error:
                may_continue = error.msg.startswith("Unterminated") or error.pos + _LONGEST_TOKEN > len(self._buffer)
                if may_continue and len(self._buffer) - self._position > MAX_ROW_CHARACTERS:
                    raise _TooLong from None
                if may_continue and self._read_more():
                    continue
                self._move_to(error.pos)
                before = self._buffer[max(0, error.pos - 20) : error.pos].strip()
                raise UsageError(
                    f"{self.where()}: this is not valid JSON ({error.msg}, after {before!r}). Correct it."
                ) from None
            except (ValueError, RecursionError) as error:
                raise _unreadable(self.where(), error) from None
            if end - self._position > MAX_ROW_CHARACTERS:
                raise _TooLong
            if end + _LONGEST_TOKEN <= len(self._buffer) or not self._read_more():
                self._move_to(end)
                return value

    def _skip(self, character: str) -> bool:
        found = self.peek() == character
        if found:
            self._position += 1
        return found

    def _move_to(self, position: int) -> None:
        self._line += self._buffer.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        """Doubles what is unread, so that a long value is decoded only a few times."""
        unread = len(self._buffer) - self._position
        chunks = []
        added = 0
        for chunk in self._chunks:
            chunks.append(chunk)
            added += len(chunk)
            if added >= unread:
                break
        if chunks:
            self._buffer = "".join([self._buffer[self._position :], *chunks])
            self._position = 0
        return bool(chunks)


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    row = dict(pairs)
    if len(row) < len(pairs):
        raise ValueError("an object has the same key twice")
    return row


def _float(text: str) -> float:
    number = float(text)
    if repr(number) == text:
        return number
    spelled = _SpelledFloat(number)
    spelled.text = text
    return spelled


def _as_spelled(row: Any) -> Any:
    """The row with its numbers as the file spells them, so that an answer of 4.50 does not train as 4.5.

    Numbers inside a cell, such as a tool's arguments, stay numbers.
    """
    if not isinstance(row, dict):
        return row
    return {name: cell.text if isinstance(cell, _SpelledFloat) else cell for name, cell in row.items()}


@cache
def _decoder(verbatim: bool) -> json.JSONDecoder:
    return json.JSONDecoder(object_pairs_hook=_unique_keys, parse_float=None if verbatim else _float)


def _unreadable(where: str, error: Exception) -> UsageError:
    cause = "it nests too deeply" if isinstance(error, RecursionError) else error
    return UsageError(f"{where}: this JSON can't be read: {cause}. Correct it.")
