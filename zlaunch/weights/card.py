"""The model card: the README.md that the Hugging Face Hub shows for a result."""

import textwrap
from pathlib import Path
from typing import Any

import yaml

from zlaunch import __version__
from zlaunch.spec import Spec


def card_facts(spec: Spec, outcome: dict[str, Any]) -> dict[str, Any]:
    written = spec.as_written()
    written.get("lora", {}).pop("init", None)  # a card is published, and a path is private
    written["task"] = Path(spec.task).name
    return {key: value for key, value in written.items() if key in ("task", "lora", "train")} | {"outcome": outcome}


def write_card(folder: Path, header: dict[str, str], title: str, facts: dict[str, Any], python: str) -> None:
    # Whatever the user named stands in indented code blocks, which no text can break out of.
    def block(text: str) -> str:
        return textwrap.indent(text.rstrip(), "    ")

    (folder / "README.md").write_text(
        f"---\n{yaml.safe_dump(header | {'tags': ['zlaunch']})}---\n\n"
        f"# {title}\n\nTrained with zlaunch {__version__} under DeepSpeed ZeRO-3.\n\n"
        f"## Loading\n\n{block(python)}\n\n"
        f"## Training\n\n{block(yaml.safe_dump(facts, sort_keys=False))}\n",
        encoding="utf-8",
    )
