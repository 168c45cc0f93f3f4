"""What a row's cells hold, in whichever form a file has it: text, lists, objects, and a chat's turns.

Turns and their reasoning go from the forms that other tools store to the one that chat templates read.
"""

import ast
import json
import math
import re
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from zlaunch.data.readers.files import folded

Row = dict[str, Any]
Message = dict[str, Any]

MAX_REPR_CHARACTERS = 1_000_000  # Parsing Python's notation takes hundreds of bytes for each character.
IMAGE = "\ufdd0"  # It marks an image's place in a turn. Unicode reserves it for a program's internal use.
ROLES = {
    "system": "system", "developer": "developer", "user": "user", "human": "user", "assistant": "assistant",
    "gpt": "assistant", "model": "assistant", "function_call": "tool_call", "tool_call": "tool_call", "tool": "tool",
    "observation": "tool", "tool_response": "tool", "function": "tool", "ipython": "tool",
}  # fmt: skip
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
# Each flag, with the value at which a turn or a part of one is trained.
FLAGS = {
    "weight": True, "loss": True, "train": True, "training": True, "trainable": True, "loss_weight": True,
    "loss_scale": True, "step_loss_mask": True, "masked": False,
}  # fmt: skip
TOOL_KEYS = ("tools", "functions", "function_calls")  # Some templates read these from a turn.
RANGE_KEYS = ("train_detail", "training_detail", "training_details")
_MEDIA_KEYS = ("image", "images", "audio", "audios", "video", "videos")
_TEXT_TYPES = ("text", "input_text", "output_text")
_NAMES_A_ROLE = re.compile(rf"""["'](role|from)["']\s*:\s*["']({"|".join(ROLES)})["']""", re.IGNORECASE)
_BEGINS_AN_OBJECT = re.compile(r"""\s*(\[\s*'?)?\{\s*["']""")
_BEGINS_A_TURN = re.compile(r"""\s*\[\s*'?\{\s*["'](role|content|from)["']""")
_STRING = r"""'[^'\\]*(?:\\.[^'\\]*)*'?|"[^"\\]*(?:\\.[^"\\]*)*"?"""
# NumPy prints an array with no commas, and an inner one as array([...], dtype=object). Strings are passed over.
_NUMPY = re.compile(rf"""(?P<end>{_STRING}|[}}\])])(?P<gap>\s+(?=['"{{\[]|array\())?|array(?=\()|,\s*dtype=\w+""")

DESIRABLE = "desirable"  # among a record's values: whether its answer is a good one
THINK_OPEN = "<think>"
THINK_CLOSE = "</think>"
_EMPTY_THOUGHT = re.compile(rf"^\s*({THINK_OPEN})?\s*{THINK_CLOSE}\s*")


class BadRow(Exception):
    """What is wrong with a row, and the fix. The caller adds where it stands."""


class Part(NamedTuple):
    """A stretch of a turn's text, and whether the loss falls on it."""

    text: str
    is_trained: bool


@dataclass
class Turn:
    role: str
    parts: list[Part]
    reasoning: str = ""
    calls: list[Row] = field(default_factory=list)
    is_flagged_off: bool = False
    extras: Row = field(default_factory=dict)  # such as `name` and `tool_call_id`, which a template may read

    @classmethod
    def saying(cls, role: str, text: str) -> "Turn":
        return cls(role, [Part(text, True)])

    @property
    def content(self) -> str:
        return "".join(part.text for part in self.parts)

    @property
    def makes_calls(self) -> bool:
        return bool(self.calls or self.extras.get("function_calls"))

    def message(self) -> Message:
        message = self.extras | {"role": self.role, "content": self.content}
        if self.reasoning:
            message |= dict.fromkeys(REASONING_KEYS, self.reasoning)  # Each family of templates reads one of them.
        return message | ({"tool_calls": self.calls} if self.calls else {})


def shown(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=repr)[:60]


def is_empty(value: Any) -> bool:
    """Whether a cell is empty. pandas writes an empty cell as NaN."""
    return value in (None, "", [], "[]") or (isinstance(value, float) and math.isnan(value))


def text_of(value: Any, name: str) -> str:
    if isinstance(value, str):
        return value
    if is_empty(value):
        return ""
    if not isinstance(value, int | float):
        raise BadRow(f"`{name}` must be text in quotes, not {shown(value)}.")
    return json.dumps(value)


def decoded(value: Any, name: str) -> Any:
    """The list or object in a cell. In a CSV file it is JSON text, or Python's notation if pandas wrote it."""
    if not isinstance(value, str):
        return value
    with suppress(ValueError, RecursionError):
        return json.loads(value)
    if len(value) <= MAX_REPR_CHARACTERS and value.lstrip().startswith(("[", "{")):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            python = _NUMPY.sub(lambda match: (match["end"] or "") + ("," if match["gap"] else ""), value.strip())
            return json.loads(json.dumps(ast.literal_eval(python)))
    raise BadRow(f"`{name}` must be a list or object, or JSON text of one, not {shown(value)}.")


def objects_of(value: Any, name: str) -> list[Row]:
    value = [] if is_empty(value) else decoded(value, name)
    listed = [value] if isinstance(value, dict) else value
    if isinstance(listed, list):  # `datasets` stores a list of objects of unlike shapes as a list of JSON texts.
        listed = [decoded(item, name) if isinstance(item, str) and item.startswith("{") else item for item in listed]
    if not isinstance(listed, list) or not all(isinstance(item, dict) for item in listed):
        raise BadRow(f"`{name}` must be a list of objects, not {shown(value)}.")
    return listed


def flag_of(value: Any) -> bool | None:
    """Whether the value says yes or no, as a number, a boolean or the text of one. None if it says neither."""
    return {"1": True, "1.0": True, "true": True, "0": False, "0.0": False, "false": False}.get(folded(str(value)))


def label_of(value: Any) -> bool | None:
    """Whether a row's label marks its answer as good or as bad. None if it does neither."""
    return {"yes": True, "no": False}.get(folded(str(value)), flag_of(value))


def turns_of(cell: Any, name: str, role_of_text: str | None = None) -> list[Turn]:
    """The turns in a cell of the column `name`. With `role_of_text`, plain text is one turn of that role."""
    if role_of_text and not holds_turns(cell):
        return [Turn.saying(role_of_text, text_of(cell, name))]
    turns: list[Turn] = []
    for turn in map(_turn, objects_of(cell, name)):
        if turn.role != "tool_call":
            turns.append(turn)
        elif turns and turns[-1].role == "assistant" and turns[-1].is_flagged_off == turn.is_flagged_off:
            turns[-1].calls += turn.calls  # A model makes its calls in the turn in which it announces them.
        else:
            turn.role = "assistant"
            turns.append(turn)
    return turns


def holds_turns(value: Any) -> bool:
    """Whether a cell holds turns, or text that spells them. Any other JSON is an answer in its own right."""
    if not isinstance(value, str):
        return isinstance(value, list) or (isinstance(value, dict) and bool({"role", "from"} & value.keys()))
    if not _BEGINS_AN_OBJECT.match(value) or not _NAMES_A_ROLE.search(value):
        return False
    try:
        turns = [{folded(key) for key in turn} for turn in objects_of(value, "turns")]
    except BadRow:
        return bool(_BEGINS_A_TURN.match(value))  # Reading it as turns then names the fault.
    return all(keys & {"role", "from"} and keys & {"content", "value", "tool_calls"} for keys in turns)


def function_of(entry: Row, name: str) -> Row:
    function = entry.get("function", entry)
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRow(f"each entry of `{name}` needs a function `name`, unlike {shown(entry)}.")
    return function


def _turn(written: Row) -> Turn:
    keys = {folded(key): value for key, value in written.items()}
    name = keys.pop("role", None) or keys.pop("from", None)
    if not (role := ROLES.get(folded(str(name)))):
        raise BadRow(f"a turn's role must be system, user, assistant or tool, not {shown(name)}.")
    if media := [key for key in _MEDIA_KEYS if not is_empty(keys.get(key))]:
        raise BadRow(f"a turn has `{media[0]}`, which would be lost. Images go in the row's `images`; remove the rest.")
    is_answer = role in ("assistant", "tool_call")
    content = keys.pop("content", keys.pop("value", None))
    calls = keys.pop("tool_calls", None) or keys.pop("function_call", None)
    if role == "tool_call":
        calls = content
        content = None
    if content is None and not is_answer:
        raise BadRow(f"a turn of the {role} has no `content`. Give it one.")
    if role == "tool" and not isinstance(content, str) and not _is_parts(content):
        content = json.dumps(content, ensure_ascii=False)
    thoughts = [keys.pop(key, None) for key in REASONING_KEYS]
    turn = Turn(role, [], next((text for text in thoughts if isinstance(text, str) and text.strip()), ""))
    if isinstance(content, list):
        for part in objects_of(content, "content"):
            _add_part(turn, part, is_answer)
    else:
        ranges = [objects_of(keys.pop(key, None), key) for key in RANGE_KEYS]
        turn.parts = _parts_in_ranges(text_of(content, "content"), max(ranges, key=len))
    turn.calls += [_call(call) for call in objects_of(calls, "tool_calls")]
    turn.is_flagged_off = not _is_trained(keys, is_answer)
    turn.extras = {key: value for key, value in keys.items() if key not in FLAGS and value is not None}
    return turn


def _is_parts(content: Any) -> bool:
    return isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content)


def _add_part(turn: Turn, part: Row, is_answer: bool) -> None:
    kind = part.get("type")
    value = next((part[key] for key in ("text", "value", "content", str(kind)) if part.get(key) is not None), None)
    if kind == "image":
        turn.parts.append(Part(IMAGE, False))
    elif kind not in (*_TEXT_TYPES, *REASONING_KEYS, "tool_call"):
        raise BadRow(f"a turn has a part of type {shown(kind)}. Only text and image can be trained on.")
    elif value is None:
        raise BadRow(f"a part of type {shown(kind)} has no `text`: {shown(part)}. Give it one.")
    elif kind in _TEXT_TYPES:
        turn.parts.append(Part(text_of(value, "text"), _is_trained(part, is_answer)))
    elif not _is_trained(part, is_answer):
        raise BadRow(f"a part of type {shown(kind)} is flagged off, and only text can be. Flag the whole turn.")
    elif kind == "tool_call":
        turn.calls += [_call(call) for call in objects_of(value, "tool_call")]
    else:
        turn.reasoning += text_of(value, str(kind))


def _parts_in_ranges(content: str, ranges: list[Row]) -> list[Part]:
    """The parts that axolotl's character ranges mark. A range includes its end, and what none covers is untrained."""
    if not ranges:
        return [Part(content, True)]
    parts = []
    done = 0
    for entry in ranges:
        start, last = entry.get("begin_offset"), entry.get("end_offset")
        if not (isinstance(start, int) and isinstance(last, int) and done <= start <= last):
            raise BadRow(f"ranges need a `begin_offset` and an `end_offset`, in order, unlike {shown(entry)}.")
        parts += [Part(content[done:start], False), Part(content[start : last + 1], _is_trained(entry, True))]
        done = last + 1
    return [*parts, Part(content[done:], False)]


def _is_trained(keys: Row, is_answer: bool) -> bool:
    """Whether the flags let a turn or part train. The loss has no weights, so an answer's must be 0 or 1."""
    flags = {name: keys[name] for name in FLAGS if not is_empty(keys.get(name))}
    for name, value in flags.items():
        if is_answer and flag_of(value) is None:
            raise BadRow(f"an answer has `{name}`: {shown(value)}. It is trained or it is not, so write 0 or 1.")
    return all(flag_of(value) in (FLAGS[name], None) for name, value in flags.items())


def _call(call: Row) -> Row:
    function = function_of(call, "tool_calls")
    arguments = function.get("arguments") or function.get("parameters") or {}
    function = function | {"arguments": decoded(arguments, "arguments")}
    identity = call if "function" in call else {key: call[key] for key in ("id",) if key in call}
    return {"type": "function"} | identity | {"function": function}


def split_thought(content: str) -> tuple[str, str]:
    """The thought with its tags and the space after it, and the answer. A prompt may have held the opening tag."""
    thought, tag, answer = content.partition(THINK_CLOSE)
    if not tag:
        return "", content
    end = len(thought) + len(tag) + len(answer) - len(answer.lstrip())
    return content[:end], content[end:]


def without_tags(text: str) -> list[str]:
    return re.split("</?think>", text)


def inlined(turn: Turn) -> Turn:
    """The turn with its reasoning moved into its text, between think tags."""
    if not turn.reasoning:
        return turn
    thought = f"{THINK_OPEN}\n{turn.reasoning.strip()}\n{THINK_CLOSE}\n\n"
    return replace(turn, parts=[Part(thought, True), *turn.parts], reasoning="")


def without_reasoning(turn: Turn) -> Turn:
    if turn.role != "assistant":
        return turn
    parts = []
    left = len(split_thought(turn.content)[0])
    for part in turn.parts:
        parts.append(part._replace(text=part.text[left:]))
        left = max(0, left - len(part.text))
    return replace(turn, parts=parts, reasoning="")


def continuation_of(prompt: str, thought: str, answer: str) -> str:
    """What follows the prompt, which may have opened a thought or closed an empty one."""
    if prompt.rstrip().endswith(THINK_CLOSE):
        return answer
    if thought:
        answer = _EMPTY_THOUGHT.sub("", answer)  # Some templates give one to every finished answer.
    if not prompt.rstrip().endswith(THINK_OPEN):
        return (thought if not thought or THINK_OPEN in thought else f"{THINK_OPEN}\n{thought}") + answer
    if not thought and THINK_CLOSE not in answer:
        thought = f"{THINK_OPEN}\n\n{THINK_CLOSE}\n\n"
    space = prompt[len(prompt.rstrip()) :]
    return thought.lstrip().removeprefix(THINK_OPEN).removeprefix(space) + answer
