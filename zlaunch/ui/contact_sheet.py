"""A page of the crops that will train, with their captions, controls and frames. It is one file, with no script."""

import base64
import io
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from PIL import Image, ImageOps

from zlaunch.errors import UsageError
from zlaunch.files import atomic_write
from zlaunch.spec import paths
from zlaunch.ui.page import template
from zlaunch.ui.report import is_foreign

MOST_TILES = 300
TILE_SIDE = 320  # pixels
FRAME_SIDE = 160
VEIL = (200, 0, 160)  # a colour that photos seldom have
VEIL_OPACITY = 0.65


class Tile(NamedTuple):
    source: str  # the thumbnail, as a data URL
    name: str
    facts: list[str]
    captions: list[str]
    draws: list[str]  # what the first steps make of a caption that varies
    is_masked: bool
    controls: tuple[str, ...] = ()  # thumbnails too
    frames: tuple[str, ...] = ()

    def with_pictures(self, controls: Iterable[Image.Image], frames: Iterable[Image.Image]) -> "Tile":
        return self._replace(
            controls=tuple(_source(_thumbnail(control, TILE_SIDE)) for control in controls),
            frames=tuple(_source(_thumbnail(frame, FRAME_SIDE)) for frame in frames),
        )


def tile_of(
    crop: Image.Image, mask: Image.Image | None, name: str, facts: list[str], captions: list[str], draws: list[str]
) -> Tile:
    """Makes the thumbnail, with a veil over what the mask hides."""
    thumbnail = _thumbnail(crop, TILE_SIDE)
    if mask:
        veil = mask.point(lambda shade: round((255 - shade) * VEIL_OPACITY))
        thumbnail.paste(VEIL, mask=veil.resize(thumbnail.size, Image.Resampling.NEAREST))
    return Tile(_source(thumbnail), name, facts, captions, draws, bool(mask))


def _thumbnail(picture: Image.Image, side: int) -> Image.Image:
    return ImageOps.contain(picture, (side, side), Image.Resampling.LANCZOS)


def _source(thumbnail: Image.Image) -> str:
    content = io.BytesIO()
    thumbnail.save(content, "JPEG", quality=85)
    return f"data:image/jpeg;base64,{base64.b64encode(content.getvalue()).decode()}"


def check_can_write(path: Path) -> None:
    if path.suffix.lower() not in (".html", ".htm"):
        raise UsageError(f"--out {path}: the contact sheet is a web page. End its name in .html.")
    if not paths.exists(f"{path.parent}/") or paths.exists(f"{path}/") or is_foreign(path):
        raise UsageError(f"{path} is another program's file, or has no folder. Name another with --out.")


def write_contact_sheet(path: Path, tiles: list[Tile], buckets: Counter[tuple[int, int]]) -> None:
    page = template("contact_sheet.html.jinja").render(
        tiles=tiles, buckets=buckets.most_common(), total=buckets.total()
    )
    try:
        with atomic_write(path) as draft:
            draft.write_text(page, "utf-8")
    except OSError as error:
        raise UsageError(f"{path} can't be written to ({error.strerror}). Name another with --out.") from error
