"""Starts a spec from the user's own data: its task, the roles of its columns, and the rows to hold out."""

from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import Any

from zlaunch.errors import UsageError, some_of
from zlaunch.init.columns import data_files, first_rows
from zlaunch.init.ledger import Ledger, shown
from zlaunch.spec import paths
from zlaunch.spec.data_checks import is_there

MODELS = {
    "sft": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "dpo": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "classify": "distilbert/distilbert-base-uncased",
}
IMAGE_MODEL = "stable-diffusion-v1-5/stable-diffusion-v1-5"
VIDEO_MODEL = "Wan-AI/Wan2.1-T2V-1.3B-Diffusers"
EDITING_MODEL = "Qwen/Qwen-Image-Edit-2509"
MODEL_NAMES = {IMAGE_MODEL: "Stable Diffusion 1.5", VIDEO_MODEL: "Wan 2.1 1.3B", EDITING_MODEL: "Qwen-Image-Edit 2509"}
VIDEO_COLUMNS = {"video", "video_path"}
IMAGE_COLUMNS = {"image", "file_name", *VIDEO_COLUMNS}
CAPTION_COLUMNS = {"text", "caption", "prompt"}
# The columns of diffusers' two layouts of pairs: for a ControlNet, and InstructPix2Pix's.
CONTROLNET_COLUMN = "conditioning_image"
EDIT_COLUMN = "input_image"
EDIT_ROLES = {"edited_image": "image", "edit_prompt": "text"}
ANSWER_COLUMNS = {"messages", "conversations", "completion", "chosen", "answer", "response", "output"}
ROWS_READ = 5000
ROWS_SEARCHED_FOR_CLIPS = 20
HELD_OUT_SHARE = 0.1
MOST_HELD_OUT = 500
FEWEST_TO_SHARE = 20  # rows
METADATA = ("id", "index", "url", "source", "meta", "metadata", "timestamp")


def from_data(place: str, task: str | None) -> Ledger:
    if task == "diffusion" or (not task and _holds_images(place)):
        return _from_images(place)
    if task and task not in MODELS:
        raise UsageError(
            f"--data reads text, images or clips. For --task {task}, leave it out, and set `data.path` in the new spec."
        )
    if "\0" in place or not (files := data_files(paths.expand_home(place))):
        raise UsageError(f"there is no data file at {place}. Give one that ends in {', '.join(paths.DATA_SUFFIXES)}.")
    if not (rows := first_rows(files[0], ROWS_READ)):
        raise UsageError(f"{files[0]} has no rows with named columns. Give a file with some.")
    names = [name for name in dict.fromkeys(name for row in rows for name in row) if name.strip()]
    if len(names) > 2 or any(name.strip().lower() == "text" for name in names):
        names = [name for name in names if name.strip().lower() not in METADATA]
    task = task or ("dpo" if _has_layout("dpo", rows[0]) else "sft")

    ledger = Ledger([])
    ledger.put("task", task)
    ledger.put("model.path", MODELS[task])
    ledger.notes.append("`model.path` is a small model that needs no GPU. Put in your own.")
    ledger.put("data.path", [place])
    # `text` beside a label is a whole layout, which would train on the text and leave the label out.
    folded = {name.strip().lower() for name in names}
    is_labelled = task != "dpo" and "text" in folded and (len(names) == 2 or "label" in folded)
    is_labelled &= not folded & {"messages", "conversations"}
    if is_labelled or not _has_layout(task, rows[0]):
        _map_columns(ledger, task, rows, names, str(files[0]))
    _hold_out(ledger, rows, is_one_file=len(files) == 1)
    if task != "classify":
        ledger.put("lora.rank", 16)
    ledger.put("train.epochs", 3 if len(rows) < ROWS_READ else 1)
    return ledger


def _holds_images(place: str) -> bool:
    """Whether it is kohya's dataset config, or images with nothing but their captions. Other rows may be chats."""
    from zlaunch.data.images.kohya import is_config  # It imports Pillow.

    if "\0" in place:
        return False
    found = paths.matches(paths.expand_home(place))
    tables = _tables(place)
    if any(map(is_config, found)):
        return True
    if any(_images_and_clips(place)):
        return all(_has_captions(table, is_beside_images=True) for table in tables)
    return bool(tables) and _has_captions(tables[0], is_beside_images=False)


def _holds_clips(place: str) -> bool:
    """Whether it is for a video model. A few clips with no captions among photos are strays."""
    from zlaunch.data.images.clips import CLIP_SUFFIXES
    from zlaunch.data.images.decode import animation_of

    rows = (row for table in _tables(place)[:1] for row in first_rows(table, ROWS_SEARCHED_FOR_CLIPS))
    for name, cell in ((name.strip().lower(), cell) for row in rows for name, cell in row.items() if cell):
        if name in VIDEO_COLUMNS or (name in IMAGE_COLUMNS and str(cell).strip().lower().endswith(CLIP_SUFFIXES)):
            return True
    files = list(_images_and_clips(place))
    clips = [file for file in files if file.suffix.lower() in CLIP_SUFFIXES]
    gifs = [file for file in files if file.suffix.lower() == ".gif" and animation_of(file)]
    captioned = {file.with_suffix("") for file in clips if file.with_suffix(".txt").exists()}
    captioned -= {file.with_suffix("") for file in set(files) - set(clips)}  # The caption may be a live photo's.
    return bool(captioned) or 2 * (len(clips) + len(gifs)) > len(files)


def _images_and_clips(place: str) -> Iterator[Path]:
    from zlaunch.data.images.clips import CLIP_SUFFIXES
    from zlaunch.data.images.decode import SUFFIXES

    for path in paths.matches(paths.expand_home(place)):
        files = path.rglob("*") if path.is_dir() else [path]
        yield from (file for file in files if file.suffix.lower() in SUFFIXES + CLIP_SUFFIXES)


def _tables(place: str) -> list[Path]:
    return [file for file in data_files(paths.expand_home(place)) if file.suffix.lower() != ".txt"]


def _columns(table: Path) -> set[str]:
    return {name.strip().lower() for row in first_rows(table, 1) for name in row}


def _has_captions(table: Path, is_beside_images: bool) -> bool:
    """Whether its rows are images with captions. Beside images, so are metadata.csv and kohya's meta_cap.json."""
    columns = {EDIT_ROLES.get(name, name) for name in _columns(table)}
    is_metadata = is_beside_images and table.stem.lower().startswith("meta")
    return bool(is_metadata or (columns & IMAGE_COLUMNS and columns & CAPTION_COLUMNS)) and not columns & ANSWER_COLUMNS


def _from_images(place: str) -> Ledger:
    from zlaunch.data.images import musubi  # They import Pillow.
    from zlaunch.data.images.kohya import is_config

    ledger = Ledger([])
    ledger.put("task", "diffusion")
    if "\0" in place or not is_there(paths.expand_home(place)) or not ledger.put("data.path", [place]):
        raise UsageError(f"there are no images at {place}. Give their folder, or kohya's dataset.toml.")
    file = Path(paths.expand_home(place))
    datasets = musubi.datasets_in([str(file)])
    is_video = any(keys.has_clips for keys in datasets) if datasets else _holds_clips(place)
    model = VIDEO_MODEL if is_video or datasets else IMAGE_MODEL  # musubi-tuner does not train Stable Diffusion.
    columns = {name for table in _tables(place)[:1] if not is_config(table) for name in _columns(table)}
    is_controlnet = not is_video and bool(columns & {CONTROLNET_COLUMN, f"{CONTROLNET_COLUMN}_file_name"})
    if musubi.has_controls(file):
        model = EDITING_MODEL
        ledger.put("data.control", musubi.CONTROL_DIRECTORY)
    elif columns >= {EDIT_COLUMN, *EDIT_ROLES}:
        model = EDITING_MODEL
        ledger.put("data.control", EDIT_COLUMN)
        ledger.put("data.columns", EDIT_ROLES)
    elif is_controlnet:
        ledger.put("data.control", CONTROLNET_COLUMN)
        ledger.notes.append(f"It trains a ControlNet, which follows the pictures of {CONTROLNET_COLUMN}.")
    ledger.put("model.path", model)
    ledger.notes.append(f"`model.path` is {MODEL_NAMES[model]}. Put in your own.")
    ledger.notes += musubi.differences(file, datasets)
    if is_video and not datasets:
        ledger.notes.append("A clip trains from its start, for the longest of `data.frames` that it has.")
    kind = "Clips" if is_video else "Images"
    ledger.notes.append(f"{kind} with no caption need `data.prompt`. For samples during the run, set `eval.prompts`.")
    if not is_controlnet:
        ledger.put("lora.rank", 16)
    ledger.put("train.steps", 1000)
    ledger.put("train.schedule", "constant")
    return ledger


def _has_layout(task: str, row: dict[str, Any]) -> bool:
    from zlaunch.data.text.layouts import PREFERENCE_ROWS, SFT_ROWS, Columns  # It imports `datasets`.

    return task != "classify" and Columns({}, PREFERENCE_ROWS if task == "dpo" else SFT_ROWS).is_header(row)


def _map_columns(ledger: Ledger, task: str, rows: list[dict[str, Any]], names: list[str], file: str) -> None:
    if task == "dpo":
        raise UsageError(f"{file} has no `chosen` and `rejected`, only {some_of(names, 10)}. Rename its columns.")
    by_name = {name.strip().lower(): name for name in names}
    if {"text", "label"} <= by_name.keys():
        question, answer = by_name["text"], by_name["label"]
    elif len(names) == 2:
        question, answer = _question_and_answer(rows, *names)
    elif len(names) == 1 and task == "sft":
        ledger.put("data.columns", {names[0]: "text"})
        return
    else:
        raise UsageError(
            f"{file} has the columns {some_of(map(shown, names), 10)}, and their roles can't be told. Keep two of "
            "them, or run `zlaunch init` and name them in `data.columns`, as in {ticket: prompt, team: completion}."
        )
    if any(row.get(answer) == answer for row in rows):
        raise UsageError(f"{file} seems to begin with a row. Put the names of the columns in its first line.")
    roles = ("text", "label") if task == "classify" else ("prompt", "completion")
    ledger.put("data.columns", dict(zip((question, answer), roles, strict=True)))
    ledger.notes.append(f"The model reads {shown(question)}, and learns {shown(answer)}. `data.columns` says so.")


def _question_and_answer(rows: list[dict[str, Any]], first: str, second: str) -> tuple[str, str]:
    """The first column asks, unless it holds labels: a few short values that come again and again."""
    cells = {name: [str(row.get(name, "")) for row in rows] for name in (first, second)}
    repeats = 2 * len(set(cells[first])) <= len(set(cells[second]))
    is_shorter = fmean(map(len, cells[first])) < fmean(map(len, cells[second]))
    return (second, first) if repeats and is_shorter else (first, second)


def _hold_out(ledger: Ledger, rows: list[dict[str, Any]], is_one_file: bool) -> None:
    if len(rows) >= ROWS_READ:
        ledger.put("data.eval", MOST_HELD_OUT)
    elif len(rows) >= FEWEST_TO_SHARE or not is_one_file:
        ledger.put("data.eval", HELD_OUT_SHARE)
    else:
        ledger.notes.append("There are too few rows to hold any out. `data.eval` can name another file.")
