"""What examining a path finds, and what a user may ask of an export."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from zlaunch.rescue.keys import Rekeyed
from zlaunch.weights.checkpoint import Checkpoint

KINDS = {"model": "model", "adapter": "peft adapter", "LoRA": "LoRA for a diffusion pipeline"}


@dataclass
class Tensors:
    """Sound weights, under the keys that they should have."""

    kind: Literal["model", "adapter", "LoRA"]  # an adapter is peft's, and a LoRA is a pipeline's
    weights: Rekeyed
    origin: Path
    homes: list[Path]  # where its config and tokenizer may lie, nearest first
    settings: dict[str, Any] | None = None  # adapter_config.json
    metadata: dict[str, str] = field(default_factory=dict)  # of a LoRA's file
    aliases: dict[str, str] = field(default_factory=dict)  # other names of its tensors
    trained: list[str] = field(default_factory=list)  # of a model, where its shards say so
    lacks_alpha: bool = False
    extras: Rekeyed | None = None  # what lay outside the model, such as a value head
    embeddings: Rekeyed | None = None  # frozen ones, which an adapter needs if tokens were added

    @property
    def described(self) -> str:
        return f"{KINDS[self.kind]} with {len(self.weights.layout):,} tensors"

    def home_of(self, name: str) -> Path | None:
        return next((home for home in self.homes if any(home.glob(name))), None)


@dataclass
class Pipeline:
    folder: Path
    parts: dict[str, Tensors]
    lost: list[str]  # the parts that have to come from the base


Remedy = Tensors | Pipeline | Checkpoint


def origin_of(remedy: Remedy) -> Path:
    return remedy.origin if isinstance(remedy, Tensors) else remedy.folder


@dataclass
class Finding:
    what: str
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    remedy: Remedy | None = None  # what an export would read; None where the weights are gone
    needs: dict[str, str] = field(default_factory=dict)  # the options that the export needs, each with the reason
    loads: bool = False  # whether the stock loader takes it as it is
    listed: Tensors | None = None  # what its file holds, sound or not
    read: set[Path] = field(default_factory=set)  # the files on which this is the last word, resolved
    unread: list[Path] = field(default_factory=list)  # where no sound weights were found: what else may hold some

    def recover_from(self, other: "Finding") -> None:
        self.remedy, self.needs = other.remedy, other.needs
        self.notes += other.notes

    def include(self, part: "Finding", name: str) -> None:
        self.problems += [f"{name}: {problem}" for problem in part.problems]
        self.read |= part.read


@dataclass(frozen=True)
class Options:
    merge: bool = False
    base: str | None = None
    dtype: str = "auto"
    alpha: float | None = None
    trust_remote_code: bool = False
    no_ema: bool = False
