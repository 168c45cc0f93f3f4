"""The outcome of one check."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    topic: str
    text: str
    verdict: Literal["ok", "note", "FAIL"] = "ok"  # a note stops some jobs, a failure all
    fix: str = ""

    def __str__(self) -> str:
        head = f"{self.verdict:<6}{self.topic:<15}"
        return head + "\n".join(filter(None, (self.text, self.fix))).replace("\n", "\n" + " " * len(head))
