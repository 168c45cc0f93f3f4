"""The samples, by prompt and then by step. However many there are, the page takes a bounded choice of them."""

import base64
import io
import itertools
from collections import Counter
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

from PIL import Image

from zlaunch.run_folder import RunFolder
from zlaunch.training.written import sampled_steps, samples_at

MOST_PROMPTS = 16
MOST_STEPS = 12
THUMBNAIL_PIXELS = 256


@dataclass(frozen=True)
class Thumbnail:
    address: str  # of the whole image, from the run folder
    data: str
    size: tuple[int, int]


@dataclass
class Gallery:
    # A prompt that is asked twice has two rows, told apart by the number. None stands for an image that is gone.
    rows: dict[tuple[str, int], dict[int, str | Thumbnail | None]] = field(default_factory=dict)
    steps: int = 0
    shown_steps: int = 0
    has_more_prompts: bool = False


def gallery(run: RunFolder) -> Gallery:
    steps = sampled_steps(run)
    shown = _spread(steps)
    found = Gallery(steps=len(steps), shown_steps=len(shown))
    for step in reversed(shown):  # where the prompts have changed, the newest come first
        asked: Counter[str] = Counter()
        for sample in itertools.islice(samples_at(run, step), MOST_PROMPTS + 1):
            asked[sample.prompt] += 1
            key, result = (sample.prompt, asked[sample.prompt]), sample.result
            if key in found.rows or len(found.rows) < MOST_PROMPTS:
                found.rows.setdefault(key, {})[step] = result if isinstance(result, str) else _thumbnail(run, result)
            else:
                found.has_more_prompts = True
    return found


def _spread(steps: list[int]) -> list[int]:
    """The first, the last, and every 2nd, 4th or 8th. So the choice seldom changes, and thumbnails are made once."""
    stride = 1
    while len(steps[:-1:stride]) >= MOST_STEPS:
        stride *= 2
    return steps[:-1:stride] + steps[-1:]


def _thumbnail(run: RunFolder, path: Path) -> Thumbnail | None:
    try:
        return Thumbnail(path.relative_to(run.path).as_posix(), *_shrunk(path, path.stat().st_mtime_ns))
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        return None


@lru_cache(2 * MOST_PROMPTS * MOST_STEPS)
def _shrunk(path: Path, _changed_at: int) -> tuple[str, tuple[int, int]]:
    with Image.open(path) as image:
        small = image.convert("RGB")
    small.thumbnail((THUMBNAIL_PIXELS, THUMBNAIL_PIXELS))
    small.save(data := io.BytesIO(), "JPEG", quality=85, subsampling=0)
    return base64.b64encode(data.getvalue()).decode(), small.size
