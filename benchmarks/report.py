"""What report.html costs for a very long run: `python benchmarks/report.py FOLDER`. The numbers in it are made up."""

import json
import resource
import sys
import time
from pathlib import Path

import numpy as np
from PIL import Image

from zlaunch.files import write_json
from zlaunch.run.events import append_line
from zlaunch.run.folder import RunFolder
from zlaunch.ui.page import Page

STEPS = 1_000_000
PROMPTS = 16
SAMPLINGS = 200


def lay_out(run: RunFolder) -> None:
    dice = np.random.default_rng(0)
    write_json(run.record, {"steps": STEPS, "spec": {"task": "diffusion"}})
    with run.metrics.open("w") as file:
        for step in range(1, STEPS + 1):
            noise = dice.lognormal(0, 0.1)
            spike = 3 if step == 612_345 else 1
            line = {"step": step, "loss": (1 + step**-0.2) * noise * spike, "learning_rate": 1e-4 * (1 - step / STEPS)}
            line |= {"grad_norm": noise * spike**6, "seconds": noise, "peak_memory_bytes": 2 * 10**10, "images": 16}
            file.write(json.dumps(line) + "\n")
    run.samples.mkdir()
    image = run.samples / "image.png"
    Image.fromarray(dice.integers(0, 256, (64, 64, 3), np.uint8)).resize((1024, 1024)).save(image)
    for step in range(0, STEPS, STEPS // SAMPLINGS):
        run.sample_folder(step).mkdir()
        for number in range(PROMPTS):
            (run.sample_folder(step) / f"{number}.png").hardlink_to(image)
            append_line(run.sample(step), {"prompt": f"Prompt {number}", "picture": f"step-{step}/{number}.png"})


def main() -> None:
    run = RunFolder(Path(sys.argv[1]))
    with run.claimed():
        if not run.metrics.exists():
            lay_out(run)
    page = Page(run)
    summary = {"status": "running", "ranks": 1}
    for what in ("first page", "refresh"):
        started = time.process_time()
        page.read(summary)
        run.report.write_text(page.text(summary))
        print(f"{what}: {time.process_time() - started:.1f} s of CPU")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(f"page: {run.report.stat().st_size / 1e6:.1f} MB, peak RAM: {peak / 1e3:.0f} MB")


if __name__ == "__main__":
    main()
