"""How an adapter names its base model."""

import re
from pathlib import Path

from zlaunch.spec.paths import is_hub_id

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
