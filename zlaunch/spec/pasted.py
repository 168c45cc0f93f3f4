"""Finds the invisible characters that text from a web page or a word processor brings into a spec."""

import re
import unicodedata
from contextlib import suppress

import yaml

_ODD = "[\u00a0\u1680\u2000-\u200b\u202f\u205f\u2060\u3000\ufeff]"
_ODD_OR_COMMENT = re.compile(rf"(?P<odd>(?<![^\s:,{{\[-]){_ODD}|{_ODD}(?![^\s#]))|(?<![^ \t\n])#.*")
_MEANT_AS_YAML = re.compile(rf"\A([\w.-]+:|-){_ODD}|{_ODD}#")


def odd_space(text: str) -> tuple[int, str] | None:
    """The line and the name of the first one that stands where YAML needs a plain space, or nothing."""
    places = [match.start() for match in _ODD_OR_COMMENT.finditer(text) if match["odd"]]
    in_text = _places_in_text(text) if places else set()
    for place in places:
        if place not in in_text:
            return text.count("\n", 0, place) + 1, f"{unicodedata.name(text[place]).lower()} (U+{ord(text[place]):04X})"
    return None


def _places_in_text(text: str) -> set[int]:
    """Inside a prompt or a name, such a character is the user's own."""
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
