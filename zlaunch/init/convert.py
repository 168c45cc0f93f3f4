"""Reads another tool's config, and hands it to the dialect that converts it to keys of a spec."""

import json
import pkgutil
from pathlib import Path
from typing import Any

import hjson

from zlaunch.errors import UsageError
from zlaunch.init.ledger import Ledger, Source, shown
from zlaunch.init.shell import read_script
from zlaunch.spec.document import MAX_BYTES, MAX_DEPTH, Document

# Each takes a `Source` and returns a `Ledger`, or None if the file is not of its dialect. The first ledger counts.
DIALECTS = (
    "zlaunch.init.from_accelerate:convert_accelerate_or_deepspeed",
    "zlaunch.init.recipes.axolotl:AXOLOTL",
    "zlaunch.init.recipes.llamafactory:LLAMAFACTORY",
    "zlaunch.init.recipes.llamafactory_v1:LLAMAFACTORY_V1",
    "zlaunch.init.recipes.megatron:MEGATRON_SWIFT",
    "zlaunch.init.recipes.swift:SWIFT",
    "zlaunch.init.recipes.trl:TRL",
)
KINDS = "a recipe of axolotl, LlamaFactory, ms-swift or TRL, an accelerate config or a DeepSpeed JSON"
MERGE = "<<"


def convert(path: Path, task: str | None = None, gpus: int | None = None) -> Ledger:
    values = read_script(read_text(path), path, read_values) if path.suffix.lower() == ".sh" else read_values(path)
    for dialect in DIALECTS:
        if ledger := pkgutil.resolve_name(dialect)(Source(path, values, task, gpus)):
            return ledger
    if not values:
        hint = "It holds no keys."
    elif {"task", "output"} <= values.keys():
        hint = "It is a spec already: give it to `zlaunch plan`."
    else:
        hint = (
            "A recipe has `base_model`, `model_name_or_path`, or `model` and `dataset`. "
            "The other two have `distributed_type` and `zero_optimization`."
        )
    raise UsageError(f"{path} is not {KINDS}. {hint}")


def is_yaml(path: Path) -> bool:
    return path.suffix.lower() in (".yaml", ".yml")


def read_values(path: Path) -> dict[str, Any]:
    text = read_text(path)
    is_json = path.suffix.lower() == ".json" or (not is_yaml(path) and text.lstrip().startswith("{"))
    values = _from_json(text, path) if is_json else _merged(Document(str(path), kind="config").parse(text))
    return values if isinstance(values, dict) else {}


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            stored = file.read(MAX_BYTES + 1)
        if len(stored) > MAX_BYTES:
            raise UsageError(f"{path}: a config is at most {MAX_BYTES // 1000} kB. Is this the right file?")
        text = stored.decode(json.detect_encoding(stored))
    except OSError as error:
        raise UsageError(f"{path}: can't read it ({error.strerror}). Give {KINDS}.") from None
    except UnicodeDecodeError as error:
        raise UsageError(f"{path}: can't be read as text ({error.reason}). Use UTF-8.") from None
    if text.lstrip().startswith("```"):
        raise UsageError(f"{path}: it begins with a Markdown fence. Remove the lines of backticks.")
    return text


def _merged(value: Any) -> Any:
    """Resolves YAML's `<<: *anchor`. A section's own keys win, and then the first anchor's."""
    if isinstance(value, list):
        return [_merged(item) for item in value]
    if not isinstance(value, dict):
        return value
    own = {name: _merged(inner) for name, inner in value.items()}
    bases = own[MERGE] if isinstance(own.get(MERGE), list) else [own.get(MERGE)]
    if not all(isinstance(base, dict) for base in bases):
        return own
    del own[MERGE]
    return {name: inner for section in (*reversed(bases), own) for name, inner in section.items()}


def _from_json(text: str, path: Path) -> Any:
    """Parses JSON as DeepSpeed does, with Hjson, which allows comments and trailing commas."""

    def section(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for name, value in pairs:
            if name in values:
                raise UsageError(f"{path}: {shown(name)} is repeated within one section. Keep one.")
            values[name] = value
        return values

    too_deep = UsageError(f"{path}: a config nests at most {MAX_DEPTH} levels deep. Is this the right file?")
    try:
        values = hjson.loads(text, object_pairs_hook=section)
    except hjson.HjsonDecodeError as error:
        raise UsageError(f"{path}:{error.lineno}: this is not valid JSON: {error.msg}. Fix that line.") from None
    except (ValueError, OverflowError):
        raise UsageError(f"{path}: one of its numbers is too large to read. Fix it.") from None
    except IndexError:
        raise UsageError(f"{path}: this is not valid JSON: it ends too early. Copy it again.") from None
    except RecursionError:
        raise too_deep from None
    if _nests_deeper(values, MAX_DEPTH):
        raise too_deep
    return values


def _nests_deeper(value: Any, levels: int) -> bool:
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return levels < 0 or any(_nests_deeper(item, levels - 1) for item in inner)
