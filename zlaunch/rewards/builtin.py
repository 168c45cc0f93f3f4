"""The rewards that a spec names by a word. Each is made from its `options`, and then called as a user's function is."""

import re
from collections.abc import Callable
from typing import Any

from zlaunch.rewards.answers import Place, is_correct

Reward = Callable[..., Any]
Completion = str | list[dict[str, Any]]

ANSWER_COLUMNS = ("answer", "final_answer", "ground_truth", "solution", "completion")
LIMIT = "limit"  # This option is `grpo.max_new_tokens`, unless the spec sets it.
OVERLONG_SHARE = 5  # DAPO punishes the last 4,096 of 20,480 tokens.


class FinalAnswer:
    """1 for a completion whose final answer is the row's, and otherwise 0. None for a row that has no answer."""

    def __init__(self, column: str | None = None, find: Place = "any") -> None:
        self.columns = (column,) if column else ANSWER_COLUMNS  # The data needs one of them.
        self._place = find

    def __call__(self, completions: list[Completion], **columns: Any) -> list[float | None]:
        rewards: list[float | None] = []
        for at, completion in enumerate(completions):
            given = (_answers(columns[name][at]) for name in self.columns if name in columns)
            answers = next(filter(None, given), [])
            is_right = any(is_correct(_text(completion), answer, self._place) for answer in answers)
            rewards.append(float(is_right) if answers else None)
        return rewards


def format_(pattern: str) -> Reward:
    """1 for a completion in which the regular expression is found, and otherwise 0."""
    try:
        compiled = re.compile(pattern, re.DOTALL)
    except re.error as error:
        raise ValueError(f"`pattern` is no regular expression: {error}") from None
    return lambda completions: [float(bool(compiled.search(_text(one).strip()))) for one in completions]


def think_format(opened: bool = False) -> Reward:
    """1 for one pair of think tags and then an answer. With `opened`, the chat template has written the first tag."""
    untagged = r"(?:(?!</?think>).)*"
    return format_(rf"^{'' if opened else '<think>'}{untagged}</think>(?=\s*\S){untagged}$")


def length(limit: int, target: int = 0) -> Reward:
    """0 at `target` tokens, and 1 less for each `limit` tokens more or fewer."""
    if limit < 1 or not 0 <= target <= limit:
        raise ValueError(f"`target` must be from 0 to the limit of {limit:,} tokens")
    return lambda completion_ids: [-abs(len(ids) - target) / limit for ids in completion_ids]


def overlong(limit: int, margin: int | None = None) -> Reward:
    """DAPO's soft punishment: it falls from 0 to -1 over the last `margin` tokens before `limit`."""
    width = max(1, limit // OVERLONG_SHARE) if margin is None else margin
    if not 1 <= width <= limit:
        raise ValueError(f"`margin` must be from 1 to the limit of {limit:,} tokens")
    return lambda completion_ids: [max(-1.0, min(0.0, (limit - width - len(ids)) / width)) for ids in completion_ids]


BUILT_IN: dict[str, Callable[..., Reward]] = {
    "final_answer": FinalAnswer,
    "format": format_,
    "think_format": think_format,
    "length": length,
    "overlong": overlong,
}


def _text(completion: Completion) -> str:
    return completion if isinstance(completion, str) else completion[-1]["content"]


def _answers(value: Any) -> list[str]:
    """A column's right answers. It may hold a text, a number, a list of either, or a chat that ends in one."""
    match value:
        case [*_, {"role": _, "content": content}] | {"content": content} | {"text": content}:
            return _answers(content)
        case list():
            return [answer for one in value for answer in _answers(one)]
        case dict():
            raise TypeError(f"the row's answer has the keys {', '.join(value)}, and must be a text or a number")
    return [] if value is None or not str(value).strip() else [str(value)]
