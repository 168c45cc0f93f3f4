"""The best and the worst completions of a run that samples its own, as the run folder keeps them for the report."""

import math
from collections.abc import Sequence
from typing import NamedTuple

EACH_END = 2  # completions that are kept of a step's best, and of its worst
LONGEST_PROMPT = 1000  # characters
LONGEST_COMPLETION = 4000
MOST_EXTRAS = 8


class Scored(NamedTuple):
    where: str  # the row's file and line
    prompt: str
    completion: str
    reward: float
    rewards: dict[str, float]  # unweighted, of those that apply
    extras: dict[str, str]  # what the functions gave to `log_extra`


def extremes(scored: Sequence[Scored]) -> list[Scored]:
    """The few that are worth keeping, with the best first."""
    ranked = sorted((one for one in scored if not math.isnan(one.reward)), key=lambda one: -one.reward)
    kept = ranked if len(ranked) <= 2 * EACH_END else ranked[:EACH_END] + ranked[-EACH_END:]
    return [
        one._replace(
            prompt=_abridged(one.prompt, LONGEST_PROMPT),
            completion=_abridged(one.completion, LONGEST_COMPLETION),
            extras=dict(list(one.extras.items())[:MOST_EXTRAS]),
        )
        for one in kept
    ]


def _abridged(text: str, most: int) -> str:
    """The end is kept too, since the answer stands there."""
    if len(text) <= most:
        return text
    return f"{text[: most // 2]} [... {len(text) - most:,} characters ...] {text[-(most // 2) :]}"
