"""Another tool's config as a flat list of settings, each of which must meet a fate."""

import json
import re
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum
from fnmatch import fnmatchcase
from functools import cached_property, reduce
from pathlib import Path
from typing import Any

import hjson
from pydantic import ValidationError

from zlaunch.errors import UsageError
from zlaunch.spec import Spec, paths
from zlaunch.spec.document import BLANK, MAX_BYTES, MAX_DEPTH, Document, plain_value

LONGEST_SHOWN = 80
SECRET = re.compile(r"api_?key|secret|password|(?<![a-z])token(?![a-z])", re.IGNORECASE)


class Outcome(Enum):
    CARRIED = "Carried over"
    NEEDLESS = "Not needed"
    CHANGED = "Carried over with a change"
    LOST = "Not carried over"


@dataclass(eq=False)
class Setting:
    key: tuple[str, ...]
    written: Any = None
    fate: Outcome | None = None
    why: str = ""

    @property
    def is_auto(self) -> bool:
        return isinstance(self.written, str) and self.written.lower() == "auto"

    @property
    def is_unset(self) -> bool:
        return self.value is None and not self.is_auto

    @cached_property
    def value(self) -> Any:
        """None if it is absent, empty or "auto". 5e8 is a whole number, in quotes too, and "no" is false."""
        value = plain_value(str(self.written)) if isinstance(self.written, str | float | int) else self.written
        return None if self.is_auto or value is BLANK or value in ({}, []) else value

    @property
    def word(self) -> str:
        return "" if self.value is None else str(self.value).lower()

    @property
    def count(self) -> int | None:
        return self.value if type(self.value) is int and 0 < self.value < 2**31 else None

    @cached_property
    def name(self) -> str:
        """Quoted where it is more than a word, so that it can't pass for an editor's directive in a comment."""
        return ".".join(part if re.fullmatch(r"\w{1,80}", part, re.ASCII) else shown(part) for part in self.key)

    def __str__(self) -> str:
        is_secret = SECRET.search(f"{self.key} {self.written}")
        return f"{self.name} = {'(hidden)' if is_secret else shown(self.written)}"

    def settle(self, fate: Outcome, why: str) -> None:
        """The first fate stands."""
        if not self.fate:
            self.fate, self.why = fate, why


class Config:
    def __init__(self, name: str = "", values: dict[str, Any] | None = None) -> None:
        self.name = name
        self.settings = list(_flat(values or {}, ()))
        self._in_force = {setting.key: setting for setting in self.settings}

    def __bool__(self) -> bool:
        return bool(self.settings)

    def __getitem__(self, dotted: str) -> Setting:
        """A key that is absent reads as an empty setting."""
        key = tuple(dotted.split("."))
        return self._in_force.get(key) or Setting(key)

    def under(self, dotted: str) -> list[Setting]:
        start = tuple(dotted.split("."))
        return [setting for key, setting in self._in_force.items() if key[: len(start)] == start]

    def set_aside(self, settings: list[Setting], fate: Outcome, why: str) -> None:
        """From here on, they read as absent."""
        for setting in settings:
            if not setting.is_unset:
                setting.settle(fate, why)
            self._in_force.pop(setting.key, None)


def shown(value: Any) -> str:
    text = json.dumps(None if value is BLANK else value, ensure_ascii=False, default=lambda _: None)
    return escaped(text if len(text) <= LONGEST_SHOWN else text[:LONGEST_SHOWN] + "...")


def escaped(text: str) -> str:
    """On one line, and with nothing in it that a terminal or a YAML parser would act on."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def _flat(section: dict[str, Any], at: tuple[str, ...]) -> Iterator[Setting]:
    for name, value in section.items():
        if isinstance(value, dict) and value:
            yield from _flat(value, (*at, name))
        else:
            yield Setting((*at, name), value)


# MERGED starter.convert.reading: From the file that the user names to an accelerate config, a DeepSpeed config, or
# both.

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
        link.settle(Outcome.NEEDLESS, "It names no file.")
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
    link.settle(Outcome.CARRIED, "that file is converted too")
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


# MERGED starter.convert.ledger: The spec's values so far, and what became of each setting.

WIDTH = 100


@dataclass
class Ledger:
    accelerate: Config
    deepspeed: Config
    values: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)  # on what the configs leave unsaid

    def put(self, key: str, value: Any, *sources: Setting, change: str = "") -> bool:
        """Sets a key of the spec, if the spec takes that value. `change` says how the result differs."""
        *sections, name = key.split(".")
        alone = reduce(lambda inner, section: {section: inner}, reversed(sections), {name: value})
        try:
            Spec.model_validate({"task": "sft", "output": "anywhere", **alone})
        except ValidationError:
            for source in sources:
                source.settle(Outcome.LOST, f"`{key}` can't take this value.")
            return False
        reduce(lambda outer, section: outer.setdefault(section, {}), sections, self.values)[name] = value
        for source in sources:
            source.settle(Outcome.CHANGED if change else Outcome.CARRIED, change or key)
        return True

    def carry(self, setting: Setting, key: str) -> bool:
        """For a setting that means just what `key` means."""
        if setting.is_auto:
            setting.settle(Outcome.LOST, f"Your script filled it in. Set `{key}` to what you gave the script.")
        return setting.value is not None and self.put(key, setting.value, setting)

    def assume(self, key: str, value: Any, why: str) -> None:
        """For a setting that was left out, and whose default there is not zlaunch's."""
        self.put(key, value)
        self.notes.append(f"`{key}` is {value}: {why}")

    def account(self) -> list[str]:
        """Lines for the screen and for the spec's comments. What needs attention comes last."""
        lines: list[str] = []
        for fate in Outcome:
            for config in (self.accelerate, self.deepspeed):
                if settings := [setting for setting in config.settings if setting.fate is fate]:
                    lines += ["", f"{fate.value}, from {config.name}:", *_entries(settings)]
        if self.notes:
            lines += ["", "To check:", *(line for note in self.notes for line in _wrapped(note, "  - ", "    "))]
        return lines[1:]


def first_given(*settings: Setting) -> Setting:
    """Of several ways to say one thing, the one that counts. It settles the others."""
    given = [setting for setting in settings if setting.value is not None]
    autos = [setting for setting in settings if setting.is_auto]
    first, *others = [*given, *autos] or settings[:1]
    for other in others:
        if other.is_auto or other.word == first.word:
            other.settle(Outcome.NEEDLESS, f"`{first.name}` stands for it.")
        else:
            other.settle(Outcome.LOST, f"`{first.name}` counts in its place.")
    return first


def _entries(settings: list[Setting]) -> Iterator[str]:
    if settings[0].fate is Outcome.CARRIED:
        yield from (f"  {setting}  ->  {setting.why}" for setting in settings)
        return
    for why in dict.fromkeys(setting.why for setting in settings):
        yield from (f"  {setting}" for setting in settings if setting.why == why)
        yield from _wrapped(why, " " * 6, " " * 6)


def _wrapped(text: str, first: str, rest: str) -> list[str]:
    return textwrap.wrap(text, WIDTH, initial_indent=first, subsequent_indent=rest, break_on_hyphens=False)


# MERGED starter.convert.leftovers: Why each setting that the spec has no key for stays behind.

SECTIONS_OF_KINDS = {"deepspeed_config": "deepspeed", "fsdp_config": "fsdp", "megatron_lm_config": "megatron_lm"}
TRACKERS = ("tensorboard", "wandb")

# Reasons, each with patterns of the keys that it is for. The first match counts.
NEEDLESS = {
    "zlaunch always gathers the weights for saving, and verifies them.": (
        "*gather_16bit_weights_on_model_save *gather_fp16_weights_on_model_save *.zero3_save_16bit_model "
        "fsdp_config.*state_dict_type"
    ),
    "At stage 3, zlaunch always partitions a model as it loads.": (
        "*.zero3_init_flag fsdp_config.*cpu_ram_efficient_loading fsdp_config.*sync_module_states"
    ),
    "zlaunch finds a model's blocks itself.": (
        "fsdp_config.*_wrap* fsdp_config.*min_num_params *.deepspeed_moe_layer_cls_names *.leaf_module.*"
    ),
    "It tunes FSDP, which ZeRO replaces.": "fsdp_config.*version fsdp_config.*prefetch* fsdp_config.*use_orig_params",
    "Every step is logged to metrics.jsonl.": "steps_per_print csv_monitor.*",
    "zlaunch uses torch's own optimizers.": (
        "zero_allow_untested_optimizer zero_force_ds_cpu_optimizer optimizer.params.torch_adam"
    ),
    "It is a remark.": "_comment* comment",
    "zlaunch starts the ranks itself, through torch's rendezvous.": "rdzv_backend same_network",
    "It is for notebooks and TPUs.": "main_training_function downcast_bf16 tpu_* commands command_file",
}
LOST = {
    "zlaunch sets its own dynamic loss scale, which starts at 2^12.": "fp16.*scale* fp16.*hysteresis",
    "zlaunch pins offloaded memory whenever it runs on GPUs.": "*pin_memory",
    "zlaunch offloads to the host's RAM, not to NVMe.": (
        "*nvme_path aio.* *.buffer_count *.buffer_size *.max_in_cpu *.pipeline_read *.pipeline_write *.fast_init"
    ),
    "zlaunch offloads all of the optimizer, or none.": "*.offload_optimizer.ratio",
    "It tunes DeepSpeed's own checkpointing. zlaunch uses the model's: see `train.gradient_checkpointing`.": (
        "activation_checkpointing.*"
    ),
    "zlaunch has neither ZeRO++ nor MiCS.": "*.zero_hpz_* *.zero_quantized_* *.mics_*",
    "zlaunch has no tensor, pipeline, sequence or context parallelism.": (
        "parallelism_config.* megatron_lm_config.* tensor_parallel.* pipeline.* sequence_parallel* *seq_parallel_*"
    ),
    "zlaunch does not compile models.": "dynamo_* compile.*",
    "zlaunch has no fp8.": "fp8_config.*",
    "Set `train.precision`. Gradients always accumulate in fp32.": "amp.* torch_autocast.* data_types.* fp16.* bf16.*",
    "Choose GPUs with CUDA_VISIBLE_DEVICES.": "gpu_ids *.deepspeed_*clusion_filter",
    "Start zlaunch on each machine yourself, or through srun.": "*.deepspeed_hostfile mpirun_config.*",
    "zlaunch runs on the machine that starts it.": "compute_environment *.deepspeed_multinode_launcher",
    "`report_to` takes only the names of trackers: tensorboard, wandb, mlflow and trackio.": (
        "tensorboard.* wandb.* comet.*"
    ),
    "zlaunch writes checkpoints of its own: see `checkpoint`.": "checkpoint.*",
    "accelerate does not pass it on to DeepSpeed. Convert a DeepSpeed JSON that has it.": "deepspeed_config.*",
    "`zero.deepspeed` does not take it, so DeepSpeed's default applies.": "zero_optimization.*",
}
# Values that ask for nothing.
IDLE = {
    "false": (
        "use_cpu debug enable_cpu_affinity wall_clock_breakdown dump_state memory_breakdown prescale_gradients "
        "sparse_gradients fp16.auto_cast dynamo_* *.zero_quantized_* *.round_robin_gradients activation_checkpointing.*"
    ),
    "true": "*.allgather_partitions *pin_memory",
    "all": "gpu_ids",
    "local_machine": "compute_environment",
    "standard": "*.deepspeed_multinode_launcher",
    "none": "*nvme_path",
    "fp32": "data_types.grad_accum_dtype",
    "0": "fp16.loss_scale",
    "1": "*.zero_hpz_partition_size parallelism_config.*_size gradient_predivide_factor *.offload_optimizer.ratio",
}


def set_aside_unused_sections(ledger: Ledger) -> None:
    accelerate, deepspeed = ledger.accelerate, ledger.deepspeed
    for section, kind in SECTIONS_OF_KINDS.items():
        if kind_of(accelerate) != kind:
            why = f"accelerate reads it only with `distributed_type: {kind.upper()}`."
            accelerate.set_aside(accelerate.under(section), Outcome.LOST, why)
    for switch in deepspeed.settings:
        if len(switch.key) == 2 and switch.key[1] == "enabled" and switch.value is False:
            its_section = [setting for setting in deepspeed.settings if setting.key[0] == switch.key[0]]
            deepspeed.set_aside(its_section, Outcome.NEEDLESS, "It is turned off.")


def explain_leftovers(ledger: Ledger) -> None:
    switches = {name: ledger.deepspeed[f"{name}.enabled"] for name in TRACKERS}
    if trackers := {name: switch for name, switch in switches.items() if switch.value is True}:
        ledger.put("report_to", list(trackers), *trackers.values())
    for setting in (*ledger.accelerate.settings, *ledger.deepspeed.settings):
        setting.settle(*_fate(setting))


def _fate(setting: Setting) -> tuple[Outcome, str]:
    def is_among(patterns: str) -> bool:
        return any(fnmatchcase(setting.name, pattern) for pattern in patterns.split())

    if setting.is_unset:
        return Outcome.NEEDLESS, "It is empty."
    if is_among(IDLE.get(setting.word, "")):
        return Outcome.NEEDLESS, "zlaunch does the same."
    for fate, reasons in ((Outcome.NEEDLESS, NEEDLESS), (Outcome.LOST, LOST)):
        if why := next((why for why, patterns in reasons.items() if is_among(patterns)), None):
            return fate, why
    return Outcome.LOST, "zlaunch has no match for it."
