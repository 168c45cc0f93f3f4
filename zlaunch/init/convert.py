"""Reads another tool's config, and hands it to the dialect that converts it to keys of a spec."""

import json
import pkgutil
import tomllib
from pathlib import Path
from typing import Any

import hjson

from zlaunch.errors import UsageError
from zlaunch.init.ledger import Ledger, Source, shown
from zlaunch.init.shell import read_script
from zlaunch.spec.document import MAX_BYTES, MAX_DEPTH, Document

# Each takes a `Source` and returns a `Ledger`, or None if the file is not of its dialect. The first ledger counts.
DIALECTS = (
    "zlaunch.init.recipes.ai_toolkit:AI_TOOLKIT",
    "zlaunch.init.recipes.simpletuner:SIMPLETUNER",
    "zlaunch.init.recipes.musubi:MUSUBI",
    "zlaunch.init.recipes.kohya:KOHYA",
    "zlaunch.init.from_accelerate:convert_accelerate_or_deepspeed",
    "zlaunch.init.recipes.axolotl:AXOLOTL",
    "zlaunch.init.recipes.llamafactory:LLAMAFACTORY",
    "zlaunch.init.recipes.llamafactory_v1:LLAMAFACTORY_V1",
    "zlaunch.init.recipes.megatron:MEGATRON_SWIFT",
    "zlaunch.init.recipes.swift:SWIFT",
    "zlaunch.init.recipes.trl:TRL",
)
KINDS = (
    "a recipe of axolotl, LlamaFactory, ms-swift, TRL, sd-scripts, musubi-tuner, ai-toolkit or SimpleTuner, "
    "an accelerate config or a DeepSpeed JSON"
)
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
    elif path.suffix.lower() == ".toml" and "datasets" in values:
        hint = "It is a dataset config: give it after --data, or convert the training config that names it."
    else:
        hint = (
            "A recipe names its model, as `base_model`, `model_name_or_path` and `model_family` do. "
            "The other two have `distributed_type` and `zero_optimization`."
        )
    raise UsageError(f"{path} is not {KINDS}. {hint}")


def is_yaml(path: Path) -> bool:
    return path.suffix.lower() in (".yaml", ".yml")


def read_values(path: Path) -> dict[str, Any]:
    values = read_document(path)
    return values if isinstance(values, dict) else {}


def read_document(path: Path) -> Any:
    text = read_text(path)
    if path.suffix.lower() == ".toml":
        return _from_toml(text, path)
    is_json = path.suffix.lower() == ".json" or (not is_yaml(path) and text.lstrip().startswith("{"))
    return _from_json(text, path) if is_json else _merged(Document(str(path), kind="config").parse(text))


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

    try:
        values = hjson.loads(text, object_pairs_hook=section)
    except hjson.HjsonDecodeError as error:
        raise UsageError(f"{path}:{error.lineno}: this is not valid JSON: {error.msg}. Fix that line.") from None
    except (ValueError, OverflowError):
        raise UsageError(f"{path}: one of its numbers is too large to read. Fix it.") from None
    except IndexError:
        raise UsageError(f"{path}: this is not valid JSON: it ends too early. Copy it again.") from None
    except RecursionError:
        raise _too_deep(path) from None
    if _nests_deeper(values, MAX_DEPTH):
        raise _too_deep(path)
    return values


def _from_toml(text: str, path: Path) -> dict[str, Any]:
    try:
        values = tomllib.loads(text)
    except ValueError as error:
        raise UsageError(
            f"{path}: this is not valid TOML: {error}. A Windows path goes in single quotes, or takes forward slashes."
        ) from None
    except RecursionError:
        raise _too_deep(path) from None
    if _nests_deeper(values, MAX_DEPTH):
        raise _too_deep(path)
    return values


def _too_deep(path: Path) -> UsageError:
    return UsageError(f"{path}: a config nests at most {MAX_DEPTH} levels deep. Is this the right file?")


def _nests_deeper(value: Any, levels: int) -> bool:
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return levels < 0 or any(_nests_deeper(item, levels - 1) for item in inner)
