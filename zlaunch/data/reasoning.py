"""Reasoning that stands in an answer's text, between think tags."""

import re
from dataclasses import replace

from zlaunch.data.turns import Part, Turn

OPEN, CLOSE = "<think>", "</think>"
_EMPTY_THOUGHT = re.compile(rf"^\s*({OPEN})?\s*{CLOSE}\s*")


def split_thought(content: str) -> tuple[str, str]:
    """The thought with its tags and the space after it, and the answer. A prompt may have held the opening tag."""
    thought, tag, answer = content.partition(CLOSE)
    if not tag:
        return "", content
    end = len(thought) + len(tag) + len(answer) - len(answer.lstrip())
    return content[:end], content[end:]


def without_tags(text: str) -> list[str]:
    return re.split("</?think>", text)


def inlined(turn: Turn) -> Turn:
    if not turn.reasoning:
        return turn
    return replace(
        turn, parts=[Part(f"{OPEN}\n{turn.reasoning.strip()}\n{CLOSE}\n\n", True), *turn.parts], reasoning=""
    )


def without_reasoning(turn: Turn) -> Turn:
    if turn.role != "assistant":
        return turn
    parts, left = [], len(split_thought(turn.content)[0])
    for part in turn.parts:
        parts.append(part._replace(text=part.text[left:]))
        left = max(0, left - len(part.text))
    return replace(turn, parts=parts, reasoning="")


def continuation_of(prompt: str, thought: str, answer: str) -> str:
    """What follows the prompt, which may have opened a thought or closed an empty one."""
    if prompt.rstrip().endswith(CLOSE):
        return answer
    if thought:
        answer = _EMPTY_THOUGHT.sub("", answer)  # which some templates give every finished answer
    if not prompt.rstrip().endswith(OPEN):
        return (thought if not thought or OPEN in thought else f"{OPEN}\n{thought}") + answer
    if not thought and CLOSE not in answer:
        thought = f"{OPEN}\n\n{CLOSE}\n\n"
    space = prompt[len(prompt.rstrip()) :]
    return thought.lstrip().removeprefix(OPEN).removeprefix(space) + answer
