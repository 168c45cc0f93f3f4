"""YAML text and overrides as plain values that remember where each key was written."""

import json
import re
import unicodedata
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from zlaunch.errors import UsageError

Key = tuple[str | int, ...]

MAX_BYTES = 100_000
MAX_DEPTH = 12
MAX_VALUES = 10_000
# YAML 1.1, which PyYAML speaks, takes 2e-4 for text, 010 for 8 and 1:30 for 90. Plain values are read by these instead.
INTEGER = re.compile(r"[-+]?[0-9](_?[0-9]){0,30}")
DECIMAL = re.compile(r"[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")
WORDS = {"null": None, "~": None, "true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
# What `key:` with nothing after it holds, as against an explicit null.
BLANK: Any = object()

# Text from a web page or a word processor brings these invisible characters into a spec.
_INVISIBLE = "[\u00a0\u1680\u2000-\u200b\u202f\u205f\u2060\u3000\ufeff]"
_INVISIBLE_OR_COMMENT = re.compile(rf"(?P<odd>(?<![^\s:,{{\[-]){_INVISIBLE}|{_INVISIBLE}(?![^\s#]))|(?<![^ \t\n])#.*")
_MEANT_AS_YAML = re.compile(rf"\A([\w.-]+:|-){_INVISIBLE}|{_INVISIBLE}#")


def dotted(key: Key) -> str:
    return ".".join(str(part) for part in key)


def plain_value(text: str) -> Any:
    if not text:
        return BLANK
    if INTEGER.fullmatch(text):
        return int(text)
    if DECIMAL.fullmatch(text):
        number = float(text)
        return int(number) if number.is_integer() and abs(number) < 2**63 else number
    return WORDS.get(text.lower(), text)


@dataclass
class Document:
    name: str
    values: dict[str, Any] = field(default_factory=dict)
    origins: dict[Key, str] = field(default_factory=dict)
    kind: str = "spec"  # what messages call it

    @classmethod
    def read(cls, path: Path) -> "Document":
        try:
            with path.open("rb") as file:
                text = file.read(MAX_BYTES + 1)
        except OSError as error:
            raise UsageError(f"{path}: can't read the spec ({error.strerror}). Give the path of a YAML file.") from None
        if len(text) > MAX_BYTES:
            raise UsageError(f"{path}: a spec is at most {MAX_BYTES // 1000} kB. Is this the right file?")
        document = cls(str(path))
        document.values = document.parse(_decoded(text, path))
        if not isinstance(document.values, dict):
            raise UsageError(f"{path}:1: a spec is `key: value` lines, with at least task, model, data and output.")
        return document

    def origin(self, key: Key) -> str:
        """Where `key` was written, or else its nearest section."""
        return next((self.origins[key[:end]] for end in range(len(key), 0, -1) if key[:end] in self.origins), self.name)

    def override(self, key: tuple[str, ...], text: str, origin: str) -> None:
        section = self.values
        for depth, name in enumerate(key[:-1], 1):
            if section.get(name) is None or section[name] is BLANK:
                section[name] = {}
                self.origins[key[:depth]] = origin
            section = section[name]
            if not isinstance(section, dict):
                raise UsageError(f"{origin}: `{dotted(key[:depth])}` holds a value, not keys. Set it as a whole.")
        for inner in [known for known in self.origins if known[: len(key)] == key and known != key]:
            del self.origins[inner]  # The file's lines are no longer to blame for what lies under this key.
        self.origins[key] = origin
        structured = text.startswith(("[", "{", "'", '"'))
        section[key[-1]] = self.parse(text, key, origin) if structured else plain_value(text)

    def remove(self, key: tuple[str, ...]) -> None:
        section: Any = self.values
        for name in key[:-1]:
            section = section[name]
        section.pop(key[-1], None)
        self.origins.pop(key, None)

    def parse(self, text: str | bytes, key: Key = (), origin: str | None = None) -> Any:
        try:
            node = yaml.compose(text, _ShallowLoader)
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            raise UsageError(
                f"{origin or f'{self.name}:{line}'}: this is not valid YAML: {error.problem}. Indent with spaces, "
                "not tabs, and put quotes around text that holds `: ` or begins with a sign such as * or {."
            ) from None
        except yaml.reader.ReaderError as error:
            raise UsageError(f"{origin or self.name}: can't be read as text ({error.reason}). Use UTF-8.") from None
        return node and self._value(node, key, origin)

    def _value(self, node: yaml.Node, key: Key, origin: str | None) -> Any:
        def place(of: yaml.Node) -> str:
            return origin or f"{self.name}:{of.start_mark.line + 1}"

        # Aliases can make a small file endless or huge.
        if len(key) > MAX_DEPTH or len(self.origins) > MAX_VALUES:
            limits = f"at most {MAX_VALUES:,} values, {MAX_DEPTH} levels deep"
            raise UsageError(f"{place(node)}: a {self.kind} holds {limits}.")
        if not node.tag.startswith("tag:yaml.org,2002:") or "python/" in node.tag:
            raise UsageError(f"{place(node)}: YAML tags such as {node.tag} are not read. Write the plain value.")
        if isinstance(node, yaml.ScalarNode):
            return node.value if node.style else plain_value(node.value)
        if isinstance(node, yaml.SequenceNode):
            self.origins.update({(*key, index): place(item) for index, item in enumerate(node.value)})
            return [self._value(item, (*key, index), origin) for index, item in enumerate(node.value)]
        mapping: dict[str, Any] = {}
        for name, value in node.value:
            if not isinstance(name, yaml.ScalarNode):
                raise UsageError(f"{place(name)}: a key must be a name. Put quotes around text that holds braces.")
            inner = (*key, name.value)
            if name.value in mapping:
                raise UsageError(f"{place(name)}: `{dotted(inner)}` is repeated from {self.origins[inner]}. Keep one.")
            self.origins[inner] = place(name)
            mapping[name.value] = self._value(value, inner, origin)
        return mapping


def _invisible_space(text: str) -> tuple[int, str] | None:
    """The line and the name of the first invisible character that stands where YAML needs a plain space."""
    places = [match.start() for match in _INVISIBLE_OR_COMMENT.finditer(text) if match["odd"]]
    in_text = _places_in_text(text) if places else set()
    for place in places:
        if place not in in_text:
            return text.count("\n", 0, place) + 1, f"{unicodedata.name(text[place]).lower()} (U+{ord(text[place]):04X})"
    return None


def _places_in_text(text: str) -> set[int]:
    """Inside a prompt or a name, an invisible character is meant as text."""
    places: set[int] = set()
    with suppress(yaml.YAMLError):
        for token in yaml.scan(text, yaml.SafeLoader):
            if isinstance(token, yaml.ScalarToken):
                start, end = token.start_mark, token.end_mark
                if not token.plain:
                    places.update(range(start.index, end.index))
                elif start.line == end.line and not _MEANT_AS_YAML.search(token.value):
                    places.update(range(start.index + 1, end.index - 1))
    return places


def _decoded(content: bytes, path: Path) -> str:
    encoding = json.detect_encoding(content)  # YAML has the same three, and the same byte order marks
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{path}:{line}: can't be read as text ({error.reason}). Use UTF-8.") from None
    if invisible := _invisible_space(text):
        line, name = invisible
        raise UsageError(
            f"{path}:{line}: this line has an invisible character, {name}, as pasted text often does. "
            "Type a plain space in its place, or put quotes around text that needs it."
        )
    return text


class _ShallowLoader(yaml.SafeLoader):
    depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise yaml.MarkedYAMLError(
                problem=f"it nests deeper than {MAX_DEPTH} levels", problem_mark=self.peek_event().start_mark
            )
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node
