"""The model card: the README.md that the Hugging Face Hub shows for a result.

Results get published, and a path is private. So a local file or folder goes by its bare name.
"""

import ast
import json
import re
import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import yaml

from zlaunch import __version__
from zlaunch.models.side_files import files_in
from zlaunch.progress import Progress
from zlaunch.run.folder import Places
from zlaunch.spec import Spec, paths
from zlaunch.spec.paths import is_hub_id
from zlaunch.tensors.stream import Stream


def card_facts(spec: Spec, outcome: dict[str, Any]) -> dict[str, Any]:
    written = spec.as_written()
    written.get("lora", {}).pop("init", None)
    written["task"] = Path(spec.task).name
    facts = {key: value for key, value in written.items() if key in ("task", "lora", "train")}
    return facts | {"zero": {"stage": spec.zero.stage}, "outcome": outcome}


def write_card(
    folder: Path, final: Path, header: dict[str, str], title: str, facts: dict[str, Any], python: str
) -> None:
    """`python` loads the result from `final`, the name that it is about to get."""

    # Whatever the user named stands in indented code blocks, which no text can break out of.
    def block(text: str) -> str:
        return textwrap.indent(text.rstrip(), "    ")

    (folder / "README.md").write_text(
        f"---\n{yaml.safe_dump(header | {'tags': ['zlaunch']})}---\n\n"
        f"# {title}\n\nTrained with zlaunch {__version__} under DeepSpeed ZeRO-{facts['zero']['stage']}.\n\n"
        "## Loading\n\n"
        f"{block(_with_bare_names(python, final))}\n\n"
        f"## Training\n\n{block(yaml.safe_dump(facts, sort_keys=False))}\n",
        encoding="utf-8",
    )


def hide_config_paths(folder: Path) -> None:
    """The libraries write into a config the path that its model was loaded from, and a result copies the base's."""
    for file in files_in(folder, ["config.json", "model_index.json", "*/*config.json"]):
        content = file.read_bytes()
        path = json.loads(content).get("_name_or_path")
        if isinstance(path, str) and Path(path).is_absolute():
            file.write_bytes(content.replace(json.dumps(path).encode(), json.dumps(Path(path).name).encode(), 1))


def _with_bare_names(python: str, final: Path) -> str:
    constants = {node.value for node in ast.walk(ast.parse(python)) if isinstance(node, ast.Constant)}
    for text in (constant for constant in constants if isinstance(constant, str)):
        if (path := Path(text)).is_relative_to(final):
            python = python.replace(repr(text), repr(str(path.relative_to(final.parent))))
        elif len(path.parts) > 1 and (path.is_absolute() or paths.exists(text)):
            python = python.replace(repr(text), repr(path.name))
    return python


# MERGED weights.base_name: How an adapter names its base model.

_SNAPSHOT = re.compile(r"/models--(?P<repo>[^/]+)/snapshots/(?P<commit>[^/]+)(?P<subfolder>/.+)?$")


def commit_of(folder: Path) -> str | None:
    """The commit of a folder in the hub's cache."""
    return found["commit"] if (found := _SNAPSHOT.search(str(folder))) else None


def published_base(path: str, revision: str | None = None) -> dict[str, str | None]:
    """The keys of adapter_config.json for the base at `path`, which is a folder or a hub id."""
    if is_hub_id(path):
        return {"base_model_name_or_path": path, "revision": revision}
    if (found := _SNAPSHOT.search(str(Path(path).resolve()))) and not found["subfolder"]:
        return {"base_model_name_or_path": found["repo"].replace("--", "/"), "revision": found["commit"]}
    # peft's Auto classes load the base by this name, from whichever directory they run in.
    return {"base_model_name_or_path": str(Path(path).resolve()), "revision": None}


READ_BACK = ["keys", "shapes", "checksums", "finite values"]  # what is verified of every result


@dataclass(frozen=True)
class Result:
    """A folder or file that was written and verified."""

    path: str
    kind: str
    tensors: int
    bytes: int
    verified: list[str]
    python: str  # the lines that load it, if Python does


class Exporter(Protocol):
    """Turns what trained into results. It needs no data, so `zlaunch export` can build one for a checkpoint."""

    bytes: int  # of all that `save` writes

    def base_identity(self) -> str:
        """A digest of the model that training began from."""

    def bases(self) -> dict[str, Callable[[], str]]:
        """Each model that `save` reads, by its path or hub id, with what gives a digest of its files as they are."""

    def save(self, trained: Stream, places: Places, facts: dict[str, Any], progress: Progress) -> list[Result]:
        """`trained` has values named `component.parameter`. `facts` go on the model card."""
