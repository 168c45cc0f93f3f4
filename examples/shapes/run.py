"""Teaches SmolVLM-256M-Instruct to describe drawn shapes in a set form: python examples/shapes/run.py"""

import json
import random
import subprocess
import sys
from pathlib import Path

from PIL import Image, ImageDraw

DATA = Path("runs/shapes-data")
COLOURS = ["red", "green", "blue", "orange"]
SIDES = {"triangle": 3, "square": 4, "circle": 60}
PLACES = {"left": (60, 128), "right": (196, 128), "top": (128, 60), "bottom": (128, 196)}


def draw(dice: random.Random, file: Path) -> str:
    colour, shape, place = (dice.choice(list(choices)) for choices in (COLOURS, SIDES, PLACES))
    image = Image.new("RGB", (256, 256), "white")
    ImageDraw.Draw(image).regular_polygon((*PLACES[place], dice.randint(35, 55)), SIDES[shape], fill=colour)
    image.save(file)
    return f"shape={shape}; colour={colour}; place={place}"


if __name__ == "__main__":
    DATA.mkdir(parents=True, exist_ok=True)
    dice = random.Random(0)
    names = [f"{number}.png" for number in range(40)]
    rows = [{"image": name, "prompt": "Describe it.", "completion": draw(dice, DATA / name)} for name in names]
    (DATA / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    spec = Path(__file__).with_name("spec.yaml")
    sys.exit(subprocess.call([sys.executable, "-m", "zlaunch", "train", spec, *sys.argv[1:]]))
