"""Each task's starter: a spec with blanks, the data that it trains on, and a prompt that shows what it learnt."""

import io
from collections.abc import Callable
from dataclasses import dataclass
from importlib.resources import files
from itertools import product

from zlaunch.starter.writing import Content

SIDES = {"triangle": 3, "square": 4, "hexagon": 6, "circle": 90}
INKS = {"red": "#d1342b", "blue": "#2156a5", "yellow": "#f2b705"}


@dataclass(frozen=True)
class Sample:
    name: str  # of the data's file or folder
    content: Callable[[], Content]
    prompt: str  # not in the data


def packaged(name: str) -> bytes:
    return (files("zlaunch.starter") / "files" / name).read_bytes()


def _posters() -> Content:
    from PIL import Image, ImageDraw  # only this task needs it

    folder = {}
    for (colour, ink), (shape, sides) in product(INKS.items(), SIDES.items()):
        image, file = Image.new("RGB", (1024, 1024), "#f4ecd8"), io.BytesIO()
        ImageDraw.Draw(image).regular_polygon((512, 512, 360), sides, fill=ink, outline="black", width=24)
        image.reduce(2).save(file, "PNG")  # which smooths the edges
        folder[f"{colour}-{shape}.png"] = file.getvalue()
        folder[f"{colour}-{shape}.txt"] = f"a flat poster of a {colour} {shape}\n".encode()
    return folder


SAMPLES = {
    "sft": Sample("captain.jsonl", lambda: packaged("captain.jsonl"), "What is the capital of Spain?"),
    "dpo": Sample("brief.jsonl", lambda: packaged("brief.jsonl"), "What is the capital of Spain?"),
    "diffusion": Sample("posters", _posters, "a flat poster of a green star"),
}
