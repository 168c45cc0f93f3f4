"""What musubi-tuner's dataset config has beyond that of sd-scripts: lengths of clips, and controls."""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from zlaunch.data.images.kohya import MUSUBI_SOURCES, MusubiKeys, Subset, is_config, mentions, read_config
from zlaunch.errors import some_of

CONTROL_DIRECTORY = "control_directory"  # `data.control` takes this key of the datasets as it takes a column.
MOST_LENGTHS = 64  # in `data.frames`
_CONTROL_COLUMN = re.compile(r"control_path(?:_([0-9]{1,9}))?")


def datasets_in(places: Iterable[str]) -> list[MusubiKeys]:
    """The datasets of those places that are musubi-tuner's configs."""
    keys = (subset.keys for place in places for subset in _subsets(Path(place)))
    return [one for one in keys if isinstance(one, MusubiKeys) and one.num_repeats]


def _subsets(file: Path) -> list[Subset]:
    """A config of sd-scripts is left unread, so that its faults are named where its images are listed."""
    is_musubis = is_config(file) and any(mentions(file, key.encode()) for key in MUSUBI_SOURCES)
    return read_config(file) if is_musubis else []


def has_controls(file: Path) -> bool:
    """Whether a dataset of stills in this file, if it is a config, has controls in a folder or in its JSON lines."""
    for subset in _subsets(file):
        keys = subset.keys
        if isinstance(keys, MusubiKeys) and keys.num_repeats:
            table = subset.place("image_jsonl_file")
            if keys.control_directory or (table and mentions(table, b'"control_path')):
                return True
    return False


def target_frames(places: Iterable[str]) -> list[int]:
    """The lengths that the datasets of clips ask for, from the shortest."""
    return sorted({count for keys in datasets_in(places) for count in keys.lengths})[-MOST_LENGTHS:]


def controls_of_row(row: dict[str, Any]) -> list[str]:
    """A JSON line's `control_path`, or its `control_path_0` and so on."""
    cells = ((_CONTROL_COLUMN.fullmatch(key), str(path)) for key, path in row.items() if path)
    numbered = ((int(match[1] or 0), path) for match, path in cells if match)
    return [path for _, path in sorted(numbered)]


def differences(file: Path, datasets: Sequence[MusubiKeys]) -> Iterator[str]:
    """Says what trains otherwise than in musubi-tuner."""
    clips = [keys for keys in datasets if keys.has_clips]
    if several := [str(list(keys.lengths)) for keys in clips if keys.frame_extraction != "full" and keys.lengths[1:]]:
        yield (
            f"Of the target_frames of {file} ({some_of(dict.fromkeys(several), 3)}), a clip trains once, at the "
            "longest that it has. musubi-tuner takes it at each."
        )
    if any(keys.source_fps for keys in clips):
        yield f"The source_fps of {file} is not used: each clip is resampled to data.fps by its own timestamps."
    if any(not keys.source_fps for keys in clips):
        yield (
            "Clips are resampled to data.fps. With no source_fps, musubi-tuner takes their frames as they are stored. "
            "For that, set data.fps to the clips' own rate."
        )
    if sized := [key for key in ("control_resolution", "no_resize_control") if any(getattr(k, key) for k in datasets)]:
        yield f"Not used from {file}: {' and '.join(sized)}. A control has about the area of its image."
