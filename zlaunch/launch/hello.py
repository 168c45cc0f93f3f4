"""What a node says of itself when it arrives, and whether two nodes are about to run the same job."""

import json
import platform
import socket
from importlib import metadata
from typing import Any

from pydantic import BaseModel

from zlaunch import __version__
from zlaunch.spec import Spec
from zlaunch.spec.flat import flat
from zlaunch.training.summary import LIBRARIES

# Whether `output` is one folder is tried, not read from its name.
EACH_NODES_OWN = ("output", "launch.node_rank", "launch.address")
MOST_DIFFERENCES_SHOWN = 10


class Hello(BaseModel):
    number: int
    host: str
    facts: dict[str, Any]  # by the names that a message gives them

    @classmethod
    def of(cls, number: int, spec: Spec, command: dict[str, Any]) -> "Hello":
        """`command` has whatever else decides the job, as JSON values."""
        keys = {f"`{key}`": value for key, value in flat(spec.model_dump(mode="json")) if key not in EACH_NODES_OWN}
        versions = {"zlaunch": __version__, "Python": ".".join(platform.python_version_tuple()[:2])}
        versions |= {name: metadata.version(name) for name in LIBRARIES}
        return cls(number=number, host=socket.gethostname(), facts=versions | command | keys)

    def objection_to(self, other: "Hello") -> str:
        """Empty if there is none."""
        names = [name for name in self.facts | other.facts if self.facts.get(name) != other.facts.get(name)]
        if not names:
            return ""
        lines = [f"{name} is {self._told(name)}, and {other._told(name)}" for name in names[:MOST_DIFFERENCES_SHOWN]]
        lines += [f"... and {len(names) - len(lines)} more"] * (len(names) > len(lines))
        return (
            f"Node {self.number} ({self.host}) and node {other.number} ({other.host}) would not run the same job:"
            + "".join(f"\n  {line}" for line in lines)
            + "\nGive every node the same spec, command and libraries."
        )

    def _told(self, name: str) -> str:
        value = self.facts.get(name)
        return f"{'unset' if value is None else json.dumps(value, ensure_ascii=False)[:200]} on node {self.number}"
