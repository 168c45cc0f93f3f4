"""The best and the worst completions of a run that samples its own, as the run folder keeps them for the report."""

import json
import math
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

MOST_STEPS = 100  # that are recorded, beside the first and the last
EACH_END = 2  # completions that are kept of a step's best, and of its worst
LONGEST_PROMPT = 1000  # characters
LONGEST_COMPLETION = 4000
LONGEST_EXTRA = 200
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
            where=_abridged(one.where, LONGEST_PROMPT),
            prompt=_abridged(one.prompt, LONGEST_PROMPT),
            completion=_abridged(one.completion, LONGEST_COMPLETION),
            extras={_abridged(name): _abridged(text) for name, text in list(one.extras.items())[:MOST_EXTRAS]},
        )
        for one in kept
    ]


def is_recorded(step: int, steps: int) -> bool:
    """It goes by the step alone, so a resumed run records what an unbroken one would."""
    return step in (1, steps) or step % math.ceil(steps / MOST_STEPS) == 0


def recorded_completions(path: Path) -> dict[int, list[Scored]]:
    """Each recorded step's completions, with the best first. A line that is torn or foreign is left out."""
    recorded = {}
    for text in path.read_bytes().splitlines() if path.is_file() else ():
        with suppress(ValueError, KeyError, TypeError):
            line = json.loads(text)
            if scored := [Scored(**one) for one in line["completions"]]:
                recorded[int(line["step"])] = scored
    return recorded


def _abridged(text: str, most: int = LONGEST_EXTRA) -> str:
    """The end is kept too, since the answer stands there."""
    text = text.encode(errors="backslashreplace").decode()  # UTF-8 has no lone surrogates.
    if len(text) <= most:
        return text
    return f"{text[: most // 2]} [... {len(text) - most:,} characters ...] {text[-(most // 2) :]}"
