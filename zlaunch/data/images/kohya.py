"""Reads kohya's dataset config, of sd-scripts or of musubi-tuner, in TOML or JSON.

Each key is applied, has no effect on the result, or is refused.
"""

import difflib
import json
import re
import tomllib
from collections.abc import Collection, Mapping
from pathlib import Path, PureWindowsPath
from typing import Annotated, Any, NamedTuple, TypeVar

from pydantic import BeforeValidator, Field, ValidationError

from zlaunch.errors import UsageError, in_one_line
from zlaunch.spec import paths
from zlaunch.spec.data_checks import MOST_REPEATS
from zlaunch.spec.schema import Count, FrameCount, Section, Side, Size, Text

MAX_CONFIG_BYTES = 1_000_000
CONDITIONING = "conditioning_data_dir"  # `data.control` takes this key of the subsets as it takes a column.

Share = Annotated[float, Field(ge=0, le=1)]
Keys = TypeVar("Keys", bound="SubsetKeys")

# The keys that are fields of `ImageOptions`, and their names there.
OPTIONS = {
    "enable_bucket": "buckets",
    "bucket_reso_steps": "bucket_step",
    "min_bucket_reso": "shortest_side",
    "max_bucket_reso": "longest_side",
    "bucket_no_upscale": "never_enlarge",
    "flip_aug": "flip",
    "caption_dropout_rate": "caption_dropout",
    "caption_dropout_every_n_epochs": "captionless_epochs",
    "shuffle_caption": "shuffle_tags",
    "keep_tokens": "keep_tags",
    "caption_tag_dropout_rate": "tag_dropout",
    "caption_separator": "separator",
    "keep_tokens_separator": "keep_separator",
    "secondary_separator": "secondary_separator",
    "enable_wildcard": "wildcards",
}
WITHOUT_EFFECT = ("cache_info", "token_warmup_min")  # The second counts only with token_warmup_step.
# What zlaunch can't do: the value that turns each off, and the reason.
REFUSED: dict[str, tuple[Any, str]] = {
    "color_aug": (False, "colours are not augmented"),
    "random_crop": (False, "an image is always cropped to its middle"),
    "face_crop_aug_range": (None, "an image is always cropped to its middle"),
    "token_warmup_step": (0, "a caption has all of its tags from the first step"),
    "network_multiplier": (1, "a LoRA trains at one strength"),
    "resize_interpolation": ("lanczos", "images are scaled with Lanczos"),
    "custom_attributes": ({}, "they are for kohya's own losses"),
}

MUSUBI_SOURCES = ("image_directory", "image_jsonl_file", "video_directory", "video_jsonl_file")
MUSUBI_SHARES = ("resolution", "caption_extension", "batch_size", "num_repeats", "enable_bucket", "bucket_no_upscale")
MUSUBI_RENAMED = {
    "flux_kontext_no_resize_control": "no_resize_control",
    "qwen_image_edit_no_resize_control": "no_resize_control",
    "qwen_image_edit_control_resolution": "control_resolution",
}
# The second counts only with a frame_extraction that is refused, and the third only for FramePack.
MUSUBI_WITHOUT_EFFECT = ("cache_directory", "frame_stride", "fp_latent_window_size")
_ONE_FRAME = "it is for training a video model to draw one frame"
MUSUBI_REFUSED: dict[str, tuple[Any, str]] = {
    "multiple_target": (False, "an example has one image"),
    "fp_1f_clean_indices": (None, _ONE_FRAME),
    "fp_1f_target_index": (None, _ONE_FRAME),
    "fp_1f_no_post": (False, _ONE_FRAME),
}
MUSUBI_STRIDE = 4  # It rounds every length down to a multiple of this, and one more.
MUSUBI_BUCKET_STEP = 16


def _both_sides(resolution: Any) -> Any:
    """A resolution as its width and height. kohya's manual also writes it as on the command line, "768,512"."""
    if isinstance(resolution, str) and (sides := re.fullmatch(r"([0-9]{1,9})(?:, *([0-9]{1,9}))?", resolution)):
        return [int(sides[1]), int(sides[2] or sides[1])]
    return [resolution, resolution] if isinstance(resolution, int) else resolution


Sides = Annotated[list[Side], Field(min_length=2, max_length=2), BeforeValidator(_both_sides)]


class SubsetKeys(Section):
    """A subset's keys, with those of its dataset and of [general]. Where one is None, the spec decides."""

    image_dir: str | None = None
    metadata_file: Text | None = None
    conditioning_data_dir: Text | None = None
    num_repeats: Annotated[int, Field(ge=0, le=MOST_REPEATS)] = 1
    is_reg: bool = False
    class_tokens: str = ""
    caption_extension: Annotated[str, Field(pattern=r"^[^/\\\x00]{0,100}$")] = ""
    caption_prefix: str = ""
    caption_suffix: str = ""
    alpha_mask: bool = False
    validation_split: Share = 0
    validation_seed: Annotated[int, Field(ge=0, lt=2**32)] | None = None
    batch_size: Count | None = None
    resolution: Sides | None = None
    enable_bucket: bool | None = None
    bucket_reso_steps: Side | None = None
    min_bucket_reso: Size | None = None
    max_bucket_reso: Count | None = None
    bucket_no_upscale: bool | None = None
    flip_aug: bool | None = None
    caption_dropout_rate: Share | None = None
    caption_dropout_every_n_epochs: Size | None = None
    shuffle_caption: bool | None = None
    keep_tokens: Size | None = None
    caption_tag_dropout_rate: Share | None = None
    caption_separator: Text | None = None
    keep_tokens_separator: str | None = None
    secondary_separator: str | None = None
    enable_wildcard: bool | None = None

    @property
    def options(self) -> dict[str, Any]:
        """The fields of `ImageOptions` that it sets."""
        options = {name: getattr(self, key) for key, name in OPTIONS.items() if getattr(self, key) is not None}
        if self.resolution:
            options["resolutions"] = [tuple(self.resolution)]
        return options

    @property
    def folder_key(self) -> str:
        """The key that names its folder of images."""
        return "image_dir"

    @property
    def table_key(self) -> str:
        """The key that names its table of images."""
        return "metadata_file"


class MusubiKeys(SubsetKeys):
    """A dataset of musubi-tuner, which has no subsets. Of the keys of sd-scripts, it has `MUSUBI_SHARES`."""

    image_directory: str | None = None
    image_jsonl_file: Text | None = None
    video_directory: str | None = None
    video_jsonl_file: Text | None = None
    control_directory: Text | None = None
    control_resolution: Sides | None = None
    no_resize_control: bool = False
    target_frames: list[FrameCount] = Field([1], min_length=1, max_length=64)
    frame_extraction: str = "head"
    frame_sample: Count = 1
    max_frames: FrameCount = 129
    source_fps: Annotated[float, Field(gt=0)] | None = None

    @property
    def has_clips(self) -> bool:
        return self.video_directory is not None or bool(self.video_jsonl_file)

    @property
    def lengths(self) -> list[int]:
        """The lengths of its clips, from the shortest."""
        counts = range(1, self.max_frames + 1) if self.frame_extraction == "full" else self.target_frames
        return sorted({count - (count - 1) % MUSUBI_STRIDE for count in counts}) if self.has_clips else []

    @property
    def options(self) -> dict[str, Any]:
        longest = {"most_frames": self.lengths[-1]} if self.has_clips else {}
        return super().options | {"bucket_step": MUSUBI_BUCKET_STEP} | longest

    @property
    def folder_key(self) -> str:
        return "video_directory" if self.has_clips else "image_directory"

    @property
    def table_key(self) -> str:
        return "video_jsonl_file" if self.has_clips else "image_jsonl_file"


class Subset(NamedTuple):
    file: Path
    dataset: int  # Both count from 1.
    number: int
    keys: SubsetKeys

    @property
    def where(self) -> str:
        return _where(self.file, self.dataset, 0 if isinstance(self.keys, MusubiKeys) else self.number)

    def place(self, key: str) -> Path | None:
        """The file or folder that this key names. A relative one starts beside the config, or else here."""
        if (written := getattr(self.keys, key)) is None:
            return None
        path = Path(paths.expand_home(written.replace("\\", "/")))
        is_folder = key.endswith(("_dir", "_directory"))
        for place in (self.file.parent / path, path):
            if paths.exists(str(place)) and place.is_dir() == is_folder:
                return place
        start = "" if path.is_absolute() else f": a relative one starts at {self.file.absolute().parent}"
        if PureWindowsPath(written).drive:
            start = f": that is a Windows path, so write it relative to {self.file.absolute().parent}"
        what = "folder" if is_folder else "file"
        raise UsageError(f"{self.where}: there is no {what} {written}. Check its {key}{start}.")


def is_config(file: Path) -> bool:
    """Whether the file is meant as a dataset config. Any other JSON holds rows."""
    if not paths.exists(str(file)) or not file.is_file() or file.suffix.lower() not in (".toml", ".json"):
        return False
    has_sources = (mentions(file, f'"{key}"'.encode()) for key in ("subsets", *MUSUBI_SOURCES))
    return file.suffix.lower() == ".toml" or (mentions(file, b'"datasets"') and any(has_sources))


def mentions(file: Path, words: bytes) -> bool:
    return words in _content(file)


def read_config(file: Path) -> list[Subset]:
    subsets = []
    for (dataset, number), keys in inherited_keys(file).items():
        if keys.keys() & MUSUBI_SOURCES:
            subsets.append(Subset(file, dataset, number, _musubi_dataset(keys, _where(file, dataset, 0))))
        else:
            subsets.append(Subset(file, dataset, number, _subset(keys, _where(file, dataset, number))))
    if not subsets:
        raise UsageError(
            f"{file} has no [[datasets]], so it is not kohya's dataset config. If it holds a whole "
            "run's settings, convert it with `zlaunch init --from`."
        )
    return subsets


def inherited_keys(file: Path) -> dict[tuple[int, int], dict[str, Any]]:
    """Each subset's keys over its dataset's and the general ones, unchecked, by the numbers of both.

    Keys above every table are general too, and a dataset with no subsets stands for one. So no key is passed over.
    """
    content = _content(file)
    try:
        if len(content) > MAX_CONFIG_BYTES:
            raise ValueError(f"it is larger than {MAX_CONFIG_BYTES // 10**6} MB")
        text = content.decode("utf-8-sig")
        config = json.loads(text) if file.suffix.lower() == ".json" else tomllib.loads(text)
        general = {key: value for key, value in config.items() if key not in ("general", "datasets")}
        general |= config.get("general", {})
        return {
            (at, number): general | {key: value for key, value in dataset.items() if key != "subsets"} | subset
            for at, dataset in enumerate(config.get("datasets", []), 1)
            for number, subset in enumerate(dataset.get("subsets", [{}]), 1)
        }
    except (TypeError, AttributeError):
        cause = "it needs a table [general], and lists of tables [[datasets]] and [[datasets.subsets]]"
    except (ValueError, RecursionError) as error:
        cause = in_one_line(error)
        if re.match(r"Unescaped '\\'|Invalid (hex value|\\escape)", cause):
            cause += "; in double quotes, write each \\ of a path as /"
    raise UsageError(f"{file} can't be read as kohya's dataset config ({cause}). Fix or remove it.")


def _content(file: Path) -> bytes:
    try:
        with file.open("rb") as opened:
            return opened.read(MAX_CONFIG_BYTES + 1)
    except OSError as error:
        raise UsageError(f"{file} can't be read ({error.strerror}). Check its permissions.") from None


def _subset(keys: dict[str, Any], where: str) -> SubsetKeys:
    checked = _checked(SubsetKeys, keys, where, [*SubsetKeys.model_fields, *WITHOUT_EFFECT], REFUSED)
    if checked.image_dir is None and not checked.metadata_file:
        raise UsageError(f"{where} has neither image_dir nor metadata_file. Give it one.")
    return checked


def _musubi_dataset(keys: dict[str, Any], where: str) -> MusubiKeys:
    keys = {MUSUBI_RENAMED[key]: value for key, value in keys.items() if key in MUSUBI_RENAMED} | {
        key: value for key, value in keys.items() if key not in MUSUBI_RENAMED
    }
    own = MusubiKeys.model_fields.keys() - SubsetKeys.model_fields.keys()
    checked = _checked(MusubiKeys, keys, where, [*own, *MUSUBI_SHARES, *MUSUBI_WITHOUT_EFFECT], MUSUBI_REFUSED)
    if len(sources := [key for key in MUSUBI_SOURCES if getattr(checked, key) is not None]) != 1:
        raise UsageError(f"{where} needs just one of {', '.join(sources or MUSUBI_SOURCES)}. Keep or give one.")
    way = checked.frame_extraction
    if way not in ("head", "full") and (way, checked.frame_sample) != ("uniform", 1):
        raise UsageError(
            f"{where}: frame_extraction = {way[:100]!r} can't be applied, since a clip trains from its start. "
            'Cut long videos into clips, and set it to "head" or "full".'
        )
    if checked.has_clips and checked.control_directory:
        raise UsageError(f"{where}: control_directory can't be applied, since no video model here takes a control.")
    return checked


def _checked(
    kind: type[Keys], keys: dict[str, Any], where: str, taken: Collection[str], refused: Mapping[str, tuple[Any, str]]
) -> Keys:
    known = [*taken, *refused]
    for key, value in keys.items():
        if key not in known:
            guess = "".join(f" Did you mean {close}?" for close in difflib.get_close_matches(key, known, 1))
            raise UsageError(f"{where}: kohya's dataset config has no key {key[:100]}.{guess}")
        if key in refused and value not in (None, refused[key][0]):
            raise UsageError(f"{where}: {key} can't be applied, since {refused[key][1]}. Remove it.")
    try:
        return kind.model_validate({key: keys[key] for key in keys.keys() & kind.model_fields})
    except ValidationError as error:
        first = error.errors()[0]
        key = str(first["loc"][0])
        raise UsageError(f"{where}: {key} is {str(keys[key])[:100]!r}. {first['msg']}.") from None


def _where(file: Path, dataset: int, number: int) -> str:
    return f"{file}, dataset {dataset}" + (f", subset {number}" if number else "")
