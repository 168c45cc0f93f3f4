"""Turns whose pieces can be found in rendered text. They show what a chat template does with each piece."""

from zlaunch.data.cells import Row
from zlaunch.data.turns import Part, Turn

MARK = "zlaunchStandIn0b5e"
CALL_ID = "call00001"  # Mistral's templates want nine letters or digits


def stand_in(turn: Turn, name: str = "") -> Turn:
    """A turn with the same pieces, each marked with that name."""
    calls = [
        {"id": CALL_ID, **call, "type": "function", "function": _marked(call, f"{MARK}{name}Call{number}End")}
        for number, call in enumerate(turn.calls)
    ]
    extras = {"tool_call_id": CALL_ID, "name": "tool"} | turn.extras if turn.role == "tool" else turn.extras
    content = f"{MARK}{name}Text" if turn.content.strip() else ""
    return Turn(turn.role, [Part(content, True)], turn.reasoning and f"{MARK}{name}Why", calls, extras=extras)


def shows_calls(text: str, turn: Turn) -> bool:
    functions = (call["function"] for call in turn.calls)
    return all(function["arguments"].get("value", function["name"]) in text for function in functions)


def _marked(call: Row, mark: str) -> Row:
    """A call with no arguments loses nothing in a template that shows only its name."""
    if call["function"]["arguments"]:
        return {"name": "tool", "arguments": {"value": mark}}
    return {"name": mark, "arguments": {}}


SYSTEM = Turn.saying("system", "System")
QUESTION = Turn.saying("user", "Question")
ANSWER = Turn.saying("assistant", MARK)
THOUGHT = Turn("assistant", [Part("Answer", True)], reasoning=MARK)
CALL = stand_in(Turn("assistant", [], calls=[{"function": {"arguments": {"value": MARK}}}]))
RESULT = stand_in(Turn.saying("tool", "Result"))
TOOL_NAME = f"{MARK}Tool"
_PARAMETERS = {
    "type": "object",
    "properties": {"value": {"type": "string", "description": "A value"}},
    "required": ["value"],
}
TOOLS: list[Row] = [
    {"type": "function", "function": {"name": TOOL_NAME, "description": "A tool", "parameters": _PARAMETERS}}
]
