"""Rewards SmolLM2-135M-Instruct for right sums, and never shows it an answer: python examples/sums/run.py"""

import itertools
import json
import random
import subprocess
import sys
from pathlib import Path

DATA = Path("runs/sums-data")
QUESTIONS = ["What is {} + {}?", "Add {} and {}.", "Sam has {} apples, and buys {} more. How many has he now?"]

if __name__ == "__main__":
    DATA.mkdir(parents=True, exist_ok=True)
    dice = random.Random(0)
    # No two rows have the same numbers in either order, so a held-out sum is a new one.
    pairs = [dice.sample(pair, 2) for pair in dice.sample(list(itertools.combinations(range(2, 100), 2)), 1000)]
    rows = [{"question": dice.choice(QUESTIONS).format(*pair), "answer": sum(pair)} for pair in pairs]
    (DATA / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    spec = Path(__file__).with_name("spec.yaml")
    sys.exit(subprocess.call([sys.executable, "-m", "zlaunch", "train", spec, *sys.argv[1:]]))
