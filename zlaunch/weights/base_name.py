"""How an adapter names its base model.

Adapters get published, so their files hold no absolute path. This machine keeps that in its cache.
"""

import json
import os
import re
from contextlib import suppress
from pathlib import Path

from zlaunch.cache import cache_folder, drafted, remembered_digest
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
    return {"base_model_name_or_path": _relative_name(Path(path)), "revision": None}


def _relative_name(folder: Path) -> str:
    """peft's Auto classes look for the base from the working directory, so the name leads there where it can."""
    relative = Path(os.path.relpath(folder))
    is_in_project = relative.parts[:1] != ("..",) and Path.cwd() not in Path.home().parents
    is_in_folder_above = set(relative.parent.parts) == {".."}
    if folder.is_absolute() and not is_in_project and not is_in_folder_above:
        relative = Path(folder.name)
    # Without the dot, a loader that does not find the folder would take a stranger's model from the hub.
    return str(relative) if relative.parts[:1] == ("..",) else f"./{relative}"


def remember_base(adapter_file: Path, folder: Path, identity: str) -> None:
    with suppress(OSError), drafted(_note_for(adapter_file)) as draft:
        draft.write_text(json.dumps({"folder": str(folder), "identity": identity}))


def remembered_base(adapter_file: Path) -> tuple[Path, str] | None:
    """The folder and the identity of its base, if the adapter was saved on this machine."""
    try:
        note = json.loads(_note_for(adapter_file).read_bytes())
        return Path(note["folder"]), note["identity"]
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _note_for(adapter_file: Path) -> Path:
    return cache_folder() / "bases" / remembered_digest(adapter_file)
