"""Finds the final answer in a text, and compares it with the expected one."""

import re
from collections.abc import Callable
from fractions import Fraction
from typing import Literal

Place = Literal["any", "boxed", "tags", "hashes", "last_number"]

_DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+"
# A dash after an operand is a subtraction or a range, and no sign.
_NUMBER = re.compile(rf"(?:(?<![\w)])[-+])?(?:{_DIGITS})(?:[eE][-+]?\d{{1,3}}(?!\d))?(?:/\d+(?:\.\d+)?)?")
_LETTER = r"[^\W\d]"
_WORD = rf"{_LETTER}+(?:['\N{{RIGHT SINGLE QUOTATION MARK}}/-]{_LETTER}+)*"
# Words may stand around a number, as in "about 18 dollars". A variable or a root may not.
_QUANTITY = re.compile(rf"(?:{_WORD}[:,]? )*({_NUMBER.pattern})(?: (?={_LETTER}\S|a ){_WORD}(?: {_WORD})*)?")
_NO_PLAIN_VALUE = re.compile(r"(?i)\b(?:not|or|minus|negative|sqrt|root|pi|squared|cubed)\b|[<>!]=|, \S+ ?=")
_LONGEST_NUMBER = 1000  # Python refuses to read many more digits.
_TEXT = r"\\(?:text|textbf|mathrm|mathbf|mbox)\{([^{}]*)\}"
_UNIT = re.compile(rf"(?:{_TEXT}|(?<=\d )(?:[ckm]?m|ft|in))\^\{{?[23]\}}?(?!\d)|(?<=\d) ?\\text\{{ ?[gmsL] ?\}}")
_REWRITES: tuple[tuple[str, str | Callable[[re.Match[str]], str]], ...] = (
    (_TEXT, r" \1 "),
    (r"\\[dt]frac", r"\\frac"),
    (r"\\frac(\d)(\d)", r"\\frac{\1}{\2}"),
    (
        r"(?<![\d.])(\d{1,9}) ?\\frac\{(\d{1,9})\}\{(\d{1,9})\}",  # a mixed number
        lambda found: f"{int(found[1]) * int(found[3]) + int(found[2])}/{found[3]}",
    ),
    (r"\\frac\{(-?\d+)\}\{(\d+)\}", r"\1/\2"),
    (r"\{,\}", ","),
    (r"(?<=\d)\*\*(?=\d)", "^"),
    (r"\\(?:left|right)(?![a-z])|\\[!,;()\[\]]|\\?[$%]|\^\{?\\circ\}?|\*\*|[€£¥°`\"]", ""),
    ("\N{MINUS SIGN}", "-"),
    (r"(?:\\ |\s)+", " "),
)


def is_correct(completion: str, expected: str, place: Place = "any") -> bool:
    """Numbers are compared by their value, and other answers as text, whatever their letter case and spacing."""
    wanted = final_of(expected)
    number = _value(_plain(wanted)) if _NUMBER.fullmatch(_plain(wanted)) else None
    text = after_thinking(completion)
    if place == "last_number":
        return number is not None and _last_number(text) == number
    found = _marked(text, place)
    if found is None and place != "any":
        return False
    if number is None:
        return _is_same_text(_announced(text) if found is None else found, wanted)
    return (_unmarked_number(text) if found is None else _quantity(found)) == number


def final_of(solution: str) -> str:
    """The answer that a row expects. It may stand alone, or end a worked solution."""
    text = after_thinking(solution)
    if (marked := _marked(text, "any")) is not None:
        return marked
    text = _announced(text).strip()
    is_prose = ("\n" in text or text.endswith(".")) and sum(map(str.isalpha, text.split())) >= 3
    numbers = _NUMBER.findall(_plain(text.rpartition("\n")[2]))
    return numbers[-1] if is_prose and numbers else text


def after_thinking(text: str) -> str:
    """Thoughts hold no answer, even where they were cut off."""
    return text.rpartition("</think>")[2].partition("<think>")[0]


def _tags(text: str) -> str | None:
    before, end, _ = text.rpartition("</answer>")
    return before.rpartition("<answer>")[2] if end and "<answer>" in before else None


def _boxed(text: str) -> str | None:
    """A box that was cut off holds no answer."""
    _, start, rest = text.replace("\\boxed {", "\\boxed{").rpartition("\\boxed{")
    depth = 1
    for at, character in enumerate(rest if start else ""):
        depth += {"{": 1, "}": -1}.get(character, 0)
        if not depth:
            return rest[:at]
    return "" if start else None


def _hashes(text: str) -> str | None:
    """`####` also begins a heading in Markdown, so it counts only before a number, or on the last line."""
    _, start, rest = text.rpartition("####")
    line, _, later = rest.strip().partition("\n")
    return line if start and (not later or _NUMBER.fullmatch(_plain(line))) else None


_MARKS: dict[str, Callable[[str], str | None]] = {"tags": _tags, "boxed": _boxed, "hashes": _hashes}


def _marked(text: str, place: Place) -> str | None:
    """The last answer that is marked as one. A mark may hold another, as in `<answer>\\boxed{3}</answer>`."""
    found = None if place == "any" else _MARKS[place](text)
    if found is None and place != "any":
        return None
    for find in _MARKS.values():
        inner = find(text if found is None else found)
        found = found if inner is None else inner
    return found


def _announced(text: str) -> str:
    """What follows the last "The answer is" or "Answer:", or else all of the text."""
    *before, last = re.split(r"(?i)\banswer(?: is\b:?|\**:)", text)
    return last.strip("* \n").partition("\n")[0] if before else text


def _plain(text: str) -> str:
    for pattern, replacement in _REWRITES:
        text = re.sub(pattern, replacement, text)
    return text.strip().removesuffix(".").strip()


def _is_same_text(answer: str, wanted: str) -> bool:
    answer, wanted = _plain(answer), _as_text(_plain(wanted))
    if len(wanted) == 1 and (choice := re.match(rf"\(?({_LETTER})[).:] ", answer)):  # B) Paris
        answer = choice[1]
    return bool(wanted) and _as_text(answer) == wanted


def _as_text(answer: str) -> str:
    return re.sub(r"^\((\w)\)$", r"\1", answer.replace(" ", "")).casefold()  # (B) is B


def _quantity(answer: str) -> Fraction | None:
    """The value of an answer that is one number. Several numbers would let a model guess more than once."""
    answer = _plain(_UNIT.sub("", answer))
    found = _QUANTITY.fullmatch(answer.rpartition("=")[2].strip())
    return _value(found[1]) if found and not _NO_PLAIN_VALUE.search(answer) else None


def _unmarked_number(text: str) -> Fraction | None:
    """The number of the last "The answer is 18.", whatever check follows it. Or else the last number."""
    *before, last = re.split(r"(?i)\banswer is\b:?", text)
    stated = _quantity(re.split(r"\.\s|\n", last, maxsplit=1)[0]) if before else None
    return _last_number(text) if stated is None else stated


def _last_number(text: str) -> Fraction | None:
    """None if it is an exponent, or stands under a root."""
    text = _plain(_UNIT.sub("", text))
    *_, last = None, *_NUMBER.finditer(text)
    return _value(last[0]) if last and not text.endswith(("^", "^{", "sqrt{", "√"), 0, last.start()) else None


def _value(number: str) -> Fraction | None:
    if len(number) > _LONGEST_NUMBER:
        return None
    above, _, below = number.replace(",", "").partition("/")
    return Fraction(above) / divisor if (divisor := Fraction(below or 1)) else None
