"""The layouts of text datasets, recognised by their columns and brought to two forms: plain text and a chat."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

Row = dict[str, Any]
Message = dict[str, Any]
Layouts = Mapping[str, set[str]]  # the columns that each needs

# In order of precedence: chat datasets often carry a `prompt` too, and alpaca a rendered `text`.
LAYOUTS = {
    "messages": {"messages"},
    "ShareGPT": {"conversations"},
    "prompt/completion": {"prompt", "completion"},
    "alpaca": {"instruction", "output"},
    "text": {"text"},
}
IMAGE = "\ufdd0"  # where an image stands in a turn; Unicode reserves this character for a program's own use
IMAGE_TAG = "<image>"
ROLES = {
    "system": "system", "developer": "developer", "user": "user", "human": "user", "assistant": "assistant",
    "gpt": "assistant", "model": "assistant", "function_call": "tool_call", "tool_call": "tool_call", "tool": "tool",
    "observation": "tool", "tool_response": "tool",
}  # fmt: skip


class BadRow(Exception):
    """What is wrong with a row, and the fix. The caller adds where it stands."""


@dataclass
class Plain:
    prompt: str
    completion: str


@dataclass
class Chat:
    messages: list[Message]
    answers: list[int]  # the turns that are trained on
    tools: list[Row] | None
    images: list[str] = field(default_factory=list)  # the file of each IMAGE


def parse(row: Row, as_chat: bool = False) -> Plain | Chat:
    """With `as_chat`, a prompt and a completion are turns even where both are text."""
    match layout_of(row):
        case "text" if row.get("images"):
            raise BadRow("this row has images, and no question. Give it a prompt and a completion, or messages.")
        case "text":
            return Plain("", text_of(row["text"], "text"))
        case "prompt/completion" if not (as_chat or holds_turns(row["prompt"]) or holds_turns(row["completion"])):
            system = text_of(row["system"], "system") + "\n\n" if row.get("system") else ""
            return Plain(system + text_of(row["prompt"], "prompt"), text_of(row["completion"], "completion"))
        case "prompt/completion":
            prompt = [turn | {"weight": 0} for turn in turns_of(row, "prompt", "user")]
            return _chat(row, prompt + turns_of(row, "completion", "assistant"))
        case "alpaca":
            return _chat(row, alpaca_turns(row))
        case layout:
            return _chat(row, turns_of(row, "messages" if layout == "messages" else "conversations"))


def folded(name: str) -> str:
    return name.strip().lower()


def layout_of(names: Iterable[str], layouts: Layouts = LAYOUTS) -> str | None:
    return next((layout for layout, columns in layouts.items() if columns.issubset(names)), None)


def shown(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=repr)[:60]


def text_of(value: Any, name: str) -> str:
    if type(value) is int:
        return str(value)
    if not isinstance(value, str):
        raise BadRow(f"`{name}` must be text in quotes, not {shown(value)}.")
    return value


def decoded(value: Any, name: str) -> Any:
    """Lists and objects come as JSON text from CSV files, and from datasets that keep their schema flat."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise BadRow(f"`{name}` must be a list or object, or JSON text of one, not {shown(value)}.") from None


def _objects(value: Any, name: str) -> list[Row]:
    value = decoded(value, name)
    listed = [value] if isinstance(value, dict) else value
    if not isinstance(listed, list) or not all(isinstance(item, dict) for item in listed):
        raise BadRow(f"`{name}` must be a list of objects, not {shown(value)}.")
    return listed


def holds_turns(value: Any) -> bool:
    as_json = isinstance(value, str) and value.startswith(('[{"role"', '[{"content"', '[{"from"'))
    return as_json or isinstance(value, list) or (isinstance(value, dict) and bool({"role", "from"} & value.keys()))


def turns_of(row: Row, name: str, role_of_text: str | None = None) -> list[Message]:
    if role_of_text and not holds_turns(row[name]):
        return [{"role": role_of_text, "content": text_of(row[name], name)}]
    return [_message(turn) for turn in _objects(row[name] or [], name)]


def alpaca_turns(row: Row) -> list[Message]:
    history = decoded(row.get("history") or [], "history")
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise BadRow(f"`history` must be a list of [user, assistant] pairs, not {shown(history)}.")
    parts = [text_of(row[name], name) for name in ("instruction", "input") if row.get(name) not in (None, "")]
    return [
        {"role": role, "content": text_of(content, "history")}
        for pair in (*history, ("\n".join(parts), text_of(row["output"], "output")))
        for role, content in zip(("user", "assistant"), pair, strict=True)
    ]


def _message(turn: Row) -> Message:
    turn = {folded(key): value for key, value in turn.items() if value is not None}
    written_role = turn.pop("role", None) or turn.pop("from", None)
    if not (role := ROLES.get(folded(str(written_role)))):
        raise BadRow(f"a turn's role must be system, user, assistant or tool, not {shown(written_role)}.")
    content = turn.pop("content", turn.pop("value", None))
    if role == "tool_call":
        role, content, turn["tool_calls"] = "assistant", None, content
    if calls := turn.pop("tool_calls", None):
        turn["tool_calls"] = [_tool_call(call) for call in _objects(calls, "tool_calls")]
    elif content is None:
        raise BadRow(f"a turn of the {role} has no `content`. Give it one.")
    if role == "tool" and not isinstance(content, str) and not _is_parts(content):
        content = json.dumps(content, ensure_ascii=False)
    return turn | {"role": role, "content": "" if content is None else _content(content)}


def _is_parts(content: Any) -> bool:
    return isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content)


def _content(content: Any) -> str:
    if not isinstance(content, list):
        return text_of(content, "content")
    parts = _objects(content, "content")
    if strays := [part.get("type") for part in parts if part.get("type") not in ("text", "image")]:
        raise BadRow(f"a turn has a part of type {shown(strays[0])}. Only text and image can be trained on.")
    return "".join(IMAGE if part["type"] == "image" else text_of(part.get("text"), "text") for part in parts)


def _function(entry: Row, name: str) -> Row:
    function = entry.get("function", entry)
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRow(f"each entry of `{name}` needs a function `name`, unlike {shown(entry)}.")
    return function


def _tool_call(call: Row) -> Row:
    function = _function(call, "tool_calls")
    function = function | {"arguments": decoded(function.get("arguments") or {}, "arguments")}
    return {"type": "function"} | (call if "function" in call else {}) | {"function": function}


def _chat(row: Row, turns: list[Message]) -> Chat:
    if row.get("system") and not (turns and turns[0]["role"] == "system"):
        turns = [{"role": "system", "content": text_of(row["system"], "system")}, *turns]
    answers = [
        index
        for index, turn in enumerate(turns)
        if turn.pop("weight", turn.pop("loss", True))
        and turn["role"] == "assistant"
        and (turn["content"].strip() or "tool_calls" in turn)
    ]
    tools = [{"type": "function", "function": _function(t, "tools")} for t in _objects(row.get("tools") or [], "tools")]
    images = row.get("images") or []
    return Chat(_with_images_placed(turns, len(images)), answers, tools or None, images)


def _with_images_placed(turns: list[Message], count: int) -> list[Message]:
    """Where no turn marks a place, they go before the first question."""
    if count and not any(IMAGE in turn["content"] for turn in turns):
        turns = [turn | {"content": turn["content"].replace(IMAGE_TAG, IMAGE)} for turn in turns]
    places = sum(turn["content"].count(IMAGE) for turn in turns)
    if not places and (first := next((turn for turn in turns if turn["role"] == "user"), None)):
        first["content"], places = IMAGE * count + first["content"], count
    if places != count:
        raise BadRow(f"its turns mark {places} places for an image, and its `images` has {count}. Make them agree.")
    if any(IMAGE in turn["content"] for turn in turns if turn["role"] == "assistant"):
        raise BadRow("an answer holds an image, and a model can only read them. Move it to a question.")
    return turns
