"""The outcome of one check."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from zlaunch.screen.text import rounded


class Figure(NamedTuple):
    """One measurement. With no unit, it is a relative error."""

    name: str
    value: float
    limit: float | None = None
    unit: Literal["", "B", "B/s", "s", "tokens/s", "x"] = ""

    @property
    def holds(self) -> bool:
        return self.limit is None or self.value <= self.limit  # false for NaN too

    def shown(self, value: float) -> str:
        if self.unit in ("B", "B/s"):
            return f"{value / 1e9:.3f} G{self.unit}" if value >= 1e9 else rounded(value, self.unit)
        formats = {"": "{:.1e}", "s": "{:.3g} s", "tokens/s": "{:,.0f} tokens/s", "x": "{:.2f}"}
        return formats[self.unit].format(value)

    def __str__(self) -> str:
        limit = "" if self.limit is None else f" (limit {self.shown(self.limit)})"
        return f"{self.name} {self.shown(self.value)}{limit}"


@dataclass(frozen=True)
class Finding:
    topic: str
    text: str
    verdict: Literal["ok", "note", "skip", "FAIL"] = "ok"  # a note affects only some jobs
    fix: str = ""
    # These three are for the report alone.
    figures: Sequence[Figure] = ()
    method: str = ""
    log: str = ""

    def __str__(self) -> str:
        head = f"{self.verdict:<6}{self.topic:<15}"
        return head + "\n".join(filter(None, (self.text, self.fix))).replace("\n", "\n" + " " * len(head))


def judged(topic: str, subject: str, figures: Sequence[Figure], method: str, fix: str, summary: str = "") -> Finding:
    """A finding that fails if any figure is over its limit. Without a `summary`, it shows the one that is nearest."""
    if over := [figure for figure in figures if not figure.holds]:
        return Finding(topic, "\n".join([f"{subject}:", *map(str, over)]), "FAIL", fix, figures, method)
    nearest = max(figures, key=lambda figure: figure.value / figure.limit if figure.limit else 0)
    return Finding(topic, f"{subject}: {summary or nearest}", "ok", "", figures, method)
