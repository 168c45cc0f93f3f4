"""Starts a spec from the user's own data: images and clips here, and text in from_rows.py."""

from collections.abc import Iterator
from pathlib import Path

from zlaunch.errors import UsageError
from zlaunch.init.columns import data_files, first_rows
from zlaunch.init.ledger import Ledger
from zlaunch.spec import paths
from zlaunch.spec.data_checks import is_there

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
ROWS_SEARCHED_FOR_CLIPS = 20


def from_data(place: str, task: str | None) -> Ledger:
    if task == "diffusion" or (not task and _holds_images(place)):
        return _from_images(place)
    from zlaunch.init.from_rows import from_rows  # It imports `datasets`.

    return from_rows(place, task)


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
