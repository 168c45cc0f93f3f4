"""What a model is, by content. Where it lies, and which library version last saved its settings, do not count."""

import json
from collections.abc import Iterable
from pathlib import Path

from zlaunch.cache import digest_of, remembered_digest
from zlaunch.weights.source import weight_files


def model_files(folder: Path, names: tuple[str, ...]) -> list[Path]:
    """The files that decide what the model in `folder` computes, if its weights may have these `names`."""
    weights = weight_files(folder, {path.name for path in folder.iterdir()}, names)
    return [folder / name for name in ("config.json", *weights)]


def identity_of(files: Iterable[Path]) -> str:
    """Checkpoints store it, so it must never change."""
    return digest_of([_settings(f) if f.name.endswith("config.json") else remembered_digest(f) for f in files])


def _settings(file: Path) -> str:
    def meaningful(section: dict[str, object]) -> dict[str, object]:
        return {key: value for key, value in section.items() if key[:1] != "_" and key != "transformers_version"}

    return json.dumps(json.loads(file.read_bytes(), object_hook=meaningful), sort_keys=True)
