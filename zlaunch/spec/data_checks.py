"""What the spec's `data` can have wrong before a row is read: its entries' settings, and files that are not there."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from zlaunch.spec import paths
from zlaunch.spec.document import Key
from zlaunch.spec.entries import (
    TRAIN_SPLIT,
    has_splits,
    is_control_folder,
    names_a_split,
    slices_of,
    training_entries,
    validation_entries,
)
from zlaunch.spec.prompt_format import format_problem, is_all_formatted
from zlaunch.spec.schema import ALPHA, IGNORE, SCRIPT, DatasetSpec, DataSpec, Spec

Problems = Iterator[tuple[Key, str]]

MOST_REPEATS = 10_000
MOST_SAMPLED = 100_000_000


def data_problems(spec: Spec) -> Problems:
    data = spec.data
    if spec.task == SCRIPT and (unread := list(_unread_by_a_script(data))):
        yield from unread
        return
    if data.limit and not data.path:
        yield ("data", "limit"), "`data.limit` caps the rows of `data.path`, and there is none. Remove it."
    if not spec.is_custom:
        yield from _columns(("data", "columns"), data.columns, spec)
    if data.subset and not any(map(has_splits, data.datasets)):
        yield ("data", "subset"), "`data.subset` is for hub datasets and folders, not for files. Remove it."
    if data.split:
        yield from _split(("data", "split"), data.split, any(map(has_splits, data.datasets)))
    if data.system and is_all_formatted(data):
        yield ("data", "system"), "a `prompt_format` is the whole prompt. Write `data.system` into it."
    yield from _masks(("data", "masks"), data.masks, data.places)
    yield from _control(("data", "control"), data.control, data.places)
    problems = [problem for key, entry in keyed_entries(data) for problem in _entry(key, entry, spec)]
    yield from problems or _validation(spec)


def keyed_entries(data: DataSpec) -> Iterator[tuple[Key, DatasetSpec]]:
    yield from ((("data", "path", index), entry) for index, entry in enumerate(data.datasets))
    yield from ((("data", "eval", index), entry) for index, entry in enumerate(data.eval_datasets))


def is_there(place: str) -> bool:
    """Whether some file has that name, or only a server could tell."""
    return paths.is_url(place) or paths.is_hub_id(place) or bool(paths.matches(place))


def not_found(what: str, place: str) -> str:
    start = "" if Path(place).is_absolute() else f": a relative one starts at {Path.cwd()}"
    return f"there is no {what} {place}. Check the path{start}."


def _unread_by_a_script(data: DataSpec) -> Problems:
    why = "a script reads its own data, so zlaunch can't"
    if data.limit:
        yield ("data", "limit"), f"{why} apply `data.limit`. Remove it."
    if not all(isinstance(entry, str) and not paths.is_url(entry) for entry in data.path):
        yield ("data", "path"), f"{why} download it or apply an entry's settings. Give plain paths."
    if isinstance(data.eval, int | list) or paths.is_url(str(data.eval)):
        yield ("data", "eval"), f"{why} hold these rows out. Remove `data.eval`."


def _entry(key: Key, entry: DatasetSpec, spec: Spec) -> Problems:
    if not is_there(entry.path):
        yield key, not_found("data file or folder", entry.path)
        return
    yield from _of_another_task(key, entry, spec)
    yield from _columns((*key, "columns"), entry.columns or {}, spec)
    yield from _masks((*key, "masks"), entry.masks, [entry.path])
    yield from _control((*key, "control"), entry.control or [], [entry.path])
    if entry.captions == "prompt" and spec.is_pipeline and not (entry.prompt or spec.data.prompt or spec.data.trigger):
        yield (*key, "captions"), "`captions: prompt` needs a `prompt`. Add one."
    if entry.split:
        yield from _split((*key, "split"), entry.split, has_splits(entry))
    is_on_the_hub = paths.is_hub_id(entry.path)
    if entry.subset and not (is_on_the_hub or has_splits(entry)):
        yield (*key, "subset"), "`subset` is for hub datasets and folders, not for files. Remove it."
    if entry.revision and not is_on_the_hub:
        yield (*key, "revision"), f"`revision` is for hub datasets, and {entry.path} is none. Remove it."
    if entry.files and not is_on_the_hub:
        yield (*key, "files"), f"`files` is for hub datasets, and {entry.path} is none. Name the files in `path`."
    if any(paths.is_url(name) or name.startswith("/") for name in entry.files):
        yield (*key, "files"), "`files` names files within the hub dataset. Give any other as a `path` of its own."
    if entry.prompt_format and (problem := format_problem(entry.prompt_format)):
        yield (*key, "prompt_format"), problem
    if entry.prompt and entry.prompt_format:
        yield (*key, "prompt"), "`prompt` and `prompt_format` both make the prompt. Keep one."
    if key[1] == "eval" and (entry.repeat != 1 or entry.sample):
        yield key, "`repeat` and `sample` are for rows that train. For fewer validation rows, set `limit`."
    elif entry.repeat != 1 and entry.sample:
        yield (*key, "sample"), "`repeat` and `sample` both say how many rows come in an epoch. Keep one."
    elif entry.repeat > MOST_REPEATS or (entry.sample or 0) > MOST_SAMPLED:
        yield key, f"`repeat` is at most {MOST_REPEATS:,}, and `sample` {MOST_SAMPLED:,}. Raise train.epochs instead."


def _of_another_task(key: Key, entry: DatasetSpec, spec: Spec) -> Problems:
    applies = {
        "columns": not spec.is_custom,
        "replace": spec.is_language_model,
        "prompt": spec.is_pipeline or (spec.is_language_model and "label" not in spec.task_row.columns),
        "prompt_format": spec.is_language_model,
        **dict.fromkeys(("captions", "resolution", "masks", "control"), spec.is_pipeline),
    }
    for name, does_apply in applies.items():
        if getattr(entry, name) and getattr(entry, name) != DatasetSpec.model_fields[name].default and not does_apply:
            yield (*key, name), f"`{name}` has no meaning for `task: {spec.task}`. Remove it."


def _masks(key: Key, masks: bool | str | None, places: list[str]) -> Problems:
    if not isinstance(masks, str) or masks == ALPHA:
        return
    if not paths.exists(f"{masks}/"):
        yield key, f"{not_found('folder of masks', masks)} The other values are true, false and {ALPHA}."
    elif within := [place for place in places if not paths.is_hub_id(place) and paths.is_within(place, masks)]:
        yield key, f"{masks} holds {within[0]} too. Give the masks a folder of their own, or set it to true."


def _control(key: Key, control: list[str], places: list[str]) -> Problems:
    if len(set(control)) < len(control):
        yield key, "`control` names a folder or a column twice. Keep one."
    for folder in filter(is_control_folder, control):
        if paths.is_url(folder):
            continue
        if not paths.exists(f"{folder}/"):
            yield key, not_found("folder of controls", folder)
        elif within := [place for place in places if not paths.is_hub_id(place) and paths.is_within(place, folder)]:
            yield key, f"{folder} holds {within[0]} too. Give the controls a folder of their own."


def _columns(key: Key, columns: Mapping[str, str], spec: Spec) -> Problems:
    name = "data.columns" if key == ("data", "columns") else "columns"
    if strays := set(columns.values()) - spec.task_row.columns:
        yield key, f"`task: {spec.task}` has no column {min(strays)}. {spec.task_row.columns_advice}"
    roles = [role for role in columns.values() if role != IGNORE]
    if len(set(roles)) < len(roles):
        yield key, f"`{name}` gives two columns the same name. Keep one of them."


def _split(key: Key, split: str, takes_names: bool) -> Problems:
    try:
        slices = slices_of(split)
    except ValueError:
        yield key, f"{split[:200]} is no split. Write a name, or a slice such as train[:5000] or train[10%:]."
        return
    if not takes_names and any(one.split != TRAIN_SPLIT for one in slices):
        yield key, f"the split {split[:200]} is for hub datasets and folders. Files have only {TRAIN_SPLIT}."


def _validation(spec: Spec) -> Problems:
    data = spec.data
    key = ("data", "eval")
    training = training_entries(data)
    if isinstance(data.eval, str):
        is_split = names_a_split(data, spec.is_pipeline)
        if is_split and ":" in data.eval:
            yield from _split(key, data.eval, any(map(has_splits, training)))
        elif not (paths.is_url(data.eval) or paths.matches(data.eval)) and not (
            any(map(has_splits, training)) and paths.is_hub_id(data.eval.replace("+", ""))
        ):
            yield key, not_found("validation file", data.eval) + " For a share, write a number like 0.05."
    both = _whole_files(training) & _whole_files(validation_entries(data, spec.is_pipeline))
    if both and not data.limit:
        yield key, f"{min(both)} is in both `data.path` and `data.eval`. Hold out other rows."


def _whole_files(entries: list[DatasetSpec]) -> set[Path]:
    """The files and folders that are read whole. Only their rows can tell whether parts of them overlap."""
    whole = [entry for entry in entries if not (entry.split or entry.subset or entry.limit)]
    return {path.resolve() for entry in whole for path in paths.matches(entry.path)}
