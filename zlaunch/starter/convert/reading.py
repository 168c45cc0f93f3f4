"""From the file that the user names to an accelerate config, a DeepSpeed config, or both."""

import json
from pathlib import Path
from typing import Any

import hjson

from zlaunch.errors import UsageError
from zlaunch.spec import paths
from zlaunch.spec.document import MAX_BYTES, MAX_DEPTH, Document
from zlaunch.starter.convert.config import Config, Fate, escaped, shown

MOST_KEYS = 500
OF_ACCELERATE = {"compute_environment", "distributed_type"}
OF_DEEPSPEED = {"zero_optimization", "train_micro_batch_size_per_gpu"}
# Training recipes have these keys too, but there they hold no sections.
DEEPSPEED_SECTIONS = {"fp16": "enabled", "bf16": "enabled", "bfloat16": "enabled", "optimizer": "type"}


def read_configs(source: Path) -> tuple[Config, Config]:
    """accelerate's and DeepSpeed's. The one that is not there is empty."""
    values = _read(source)
    if values.keys() & OF_ACCELERATE:
        accelerate = _config(source, values)
        return accelerate, _linked(accelerate, source) if kind_of(accelerate) == "deepspeed" else Config()
    if _is_deepspeed(values, source):
        return Config(), _config(source, values)
    if not values:
        hint = "It holds no keys."
    elif {"task", "output"} <= values.keys():
        hint = "It is a spec already: give it to `zlaunch plan`."
    elif isinstance(named := values.get("deepspeed"), str):
        hint = f"It is another trainer's recipe. Convert the DeepSpeed JSON that it names, {shown(named)}."
    else:
        hint = "The first has `distributed_type`, and the second `zero_optimization` or `train_batch_size`."
    raise UsageError(f"{source} is neither an accelerate config nor a DeepSpeed JSON. {hint}")


def kind_of(accelerate: Config) -> str:
    """Its `distributed_type`, in lower case."""
    if kind := accelerate["distributed_type"].word:
        return "no" if kind == "false" else kind
    has_deepspeed = any(setting.value is not None for setting in accelerate.under("deepspeed_config"))
    return "deepspeed" if has_deepspeed else ""


def _linked(accelerate: Config, source: Path) -> Config:
    link = accelerate["deepspeed_config.deepspeed_config_file"]
    if link.word in ("", "none"):
        link.settle(Fate.NEEDLESS, "It names no file.")
        return Config()
    # accelerate starts at the working directory. A config that was copied here has its JSON beside it.
    name = paths.expand_home(str(link.written).replace("\0", ""))
    places = [Path(name), source.parent / name]
    path = next((place for place in places if paths.exists(str(place)) and place.is_file()), None)
    if not path:
        raise UsageError(
            f"{source}: its `deepspeed_config_file`, {shown(link.written)}, is no file in the working directory or "
            "beside the config. Run this where you ran `accelerate launch`, or mend that path."
        )
    if not _is_deepspeed(values := _read(path), path):
        raise UsageError(f"{source}: its `deepspeed_config_file`, {path}, has no `zero_optimization`. Mend that path.")
    link.settle(Fate.CARRIED, "that file is converted too")
    return _config(path, values)


def _is_deepspeed(values: dict[str, Any], path: Path) -> bool:
    has_section = any(isinstance(values.get(n), dict) and key in values[n] for n, key in DEEPSPEED_SECTIONS.items())
    has_batch = "train_batch_size" in values and not _is_yaml(path)  # in a recipe, that is for one GPU
    return bool(values.keys() & OF_DEEPSPEED) or has_section or has_batch


def _config(path: Path, values: dict[str, Any]) -> Config:
    config = Config(escaped(str(path)), values)
    if len(config.settings) > MOST_KEYS:
        raise UsageError(f"{path}: a config holds at most {MOST_KEYS} keys. Is this the right file?")
    return config


def _is_yaml(path: Path) -> bool:
    return path.suffix.lower() in (".yaml", ".yml")


def _read(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            stored = file.read(MAX_BYTES + 1)
        if len(stored) > MAX_BYTES:
            raise UsageError(f"{path}: a config is at most {MAX_BYTES // 1000} kB. Is this the right file?")
        text = stored.decode(json.detect_encoding(stored))
    except OSError as error:
        raise UsageError(
            f"{path}: can't read it ({error.strerror}). Give an accelerate config or a DeepSpeed JSON."
        ) from None
    except UnicodeDecodeError as error:
        raise UsageError(f"{path}: can't be read as text ({error.reason}). Use UTF-8.") from None
    if text.lstrip().startswith("```"):
        raise UsageError(f"{path}: it begins with a Markdown fence. Remove the lines of backticks.")
    is_json = path.suffix.lower() == ".json" or (not _is_yaml(path) and text.lstrip().startswith("{"))
    values = _from_json(text, path) if is_json else Document(str(path), kind="config").parse(text)
    return values if isinstance(values, dict) else {}


def _from_json(text: str, path: Path) -> Any:
    """As DeepSpeed reads it: Hjson allows comments and trailing commas."""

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
        raise UsageError(f"{path}:{error.lineno}: this is not valid JSON: {error.msg}. Mend that line.") from None
    except (ValueError, OverflowError):
        raise UsageError(f"{path}: one of its numbers is too large to read. Mend it.") from None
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
