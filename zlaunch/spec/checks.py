"""What a well-typed spec can still have wrong: keys that clash, and files that are not there."""

from collections.abc import Iterator
from pathlib import Path

from zlaunch.spec import paths
from zlaunch.spec.document import Key
from zlaunch.spec.schema import EVERY_LINEAR_LAYER, PLAIN_TEMPLATE, DataSpec, ModelSpec, Spec

Problems = Iterator[tuple[Key, str]]


def problems(spec: Spec) -> Problems:
    yield from _clashes(spec)
    yield from _model_files(spec.model)
    yield from _data_files(spec.data)


def _clashes(spec: Spec) -> Problems:
    if spec.train.steps and spec.train.epochs:
        yield (
            ("train", "steps"),
            "`train.steps` and `train.epochs` both set the length of the run. Keep one; on the command line, "
            "train.epochs=null or train.steps=null removes the other.",
        )
    if spec.export.merge and not spec.lora:
        yield ("export", "merge"), "`export.merge` needs a LoRA to merge. Add a `lora` section, or remove it."
    if spec.lora and EVERY_LINEAR_LAYER in spec.lora.targets and len(spec.lora.targets) > 1:
        yield ("lora", "targets"), f"`lora.targets` takes {EVERY_LINEAR_LAYER} or names of layers, not both."
    if spec.lora and (both := set(spec.lora.targets) & set(spec.lora.also_train)):
        yield ("lora", "also_train"), f"{min(both)} is in both `lora.targets` and `lora.also_train`. Keep one."
    inputs = [spec.model.path, *spec.data.path, spec.data.eval, spec.model.chat_template]
    for place in inputs:
        if isinstance(place, str) and paths.exists(place) and paths.is_within(place, spec.output):
            yield ("output",), f"`output` holds {place}, which the run reads. Choose a new or empty folder."
    if len(set(spec.data.columns.values())) < len(spec.data.columns):
        yield ("data", "columns"), "`data.columns` gives two columns the same name. Keep one of them."


def _model_files(model: ModelSpec) -> Problems:
    if not paths.is_hub_id(model.path):
        if not paths.exists(model.path):
            yield ("model", "path"), _not_found("model folder", model.path)
        elif not Path(model.path, "config.json").is_file():
            is_adapter = Path(model.path, "adapter_config.json").is_file()
            fix = "It is an adapter: give its base model." if is_adapter else "Give the folder of a transformers model."
            yield ("model", "path"), f"{model.path} has no config.json. {fix}"
        if model.revision:
            yield ("model", "revision"), "`model.revision` is for hub models, and this one is a folder. Remove it."
    if model.chat_template not in (None, PLAIN_TEMPLATE) and not paths.exists(model.chat_template):
        yield (
            ("model", "chat_template"),
            f"`model.chat_template` takes a Jinja file or the word {PLAIN_TEMPLATE}, "
            f"and there is no file {model.chat_template[:200]}.",
        )


def _data_files(data: DataSpec) -> Problems:
    for index, place in enumerate(data.path):
        if not paths.is_hub_id(place) and not paths.matches(place):
            yield ("data", "path", index), _not_found("data file or folder", place)
    has_splits = any(paths.is_hub_id(place) or paths.exists(f"{place}/") for place in data.path)
    for name in ("split", "subset"):
        if getattr(data, name) and not has_splits:
            yield ("data", name), f"`data.{name}` is for hub datasets and folders, not for files. Remove it."
    if isinstance(data.eval, str):
        held_out = {path.resolve() for path in paths.matches(data.eval)}
        if not held_out and not (has_splits and paths.is_hub_id(data.eval)):
            yield ("data", "eval"), _not_found("held-out file", data.eval) + " For a share, write a number like 0.05."
        if both := held_out & {path.resolve() for place in data.path for path in paths.matches(place)}:
            yield ("data", "eval"), f"{min(both)} is in both `data.path` and `data.eval`. Hold out other rows."


def _not_found(what: str, place: str) -> str:
    start = "" if Path(place).is_absolute() else f": a relative one starts at {Path.cwd()}"
    return f"there is no {what} {place}. Check the path{start}."
