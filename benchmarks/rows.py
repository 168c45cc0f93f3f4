"""How preparation and a rank's memory grow with the data: python -m benchmarks.rows

A tiny model trains for two steps on 100,000 rows and on 1,000,000, each twice. Preparation is the time from the
command's start until it starts the ranks.
"""

import json
import os
import subprocess
import tempfile
import time
from pathlib import Path

from tests.support import jobs, tiny

COUNTS = (100_000, 1_000_000)


def preparation_and_peak(spec: Path) -> tuple[float, int]:
    started = time.monotonic()
    variables = os.environ | {"HF_DATASETS_CACHE": str(spec.parent / "cache")}
    command = [*jobs.ZLAUNCH, "train", str(spec), "--restart"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=variables) as job:
        times = [time.monotonic() - started for line in job.stdout if line.startswith("Starting 2 ranks")]
    if job.returncode:
        raise SystemExit(job.returncode)
    return times[0], json.loads((spec.parent / "run/summary.json").read_text())["peak_memory_bytes"]


if __name__ == "__main__":
    firsts = []
    for count in COUNTS:
        with tempfile.TemporaryDirectory() as scratch:
            base = tiny.save_model(Path(scratch, "base"))
            data = tiny.save_rows(Path(scratch, "rows.jsonl"), tiny.rows(count))
            spec = jobs.write_spec(Path(scratch), base, data, data_keys={"shuffle": True}, train={"steps": 2})
            (first, peak) = preparation_and_peak(spec)
            (second, _) = preparation_and_peak(spec)
        print(f"{count:,} rows: {first:.1f} s, then {second:.1f} s from the cache; a rank peaks at {peak / 1e9:.2f} GB")
        firsts.append(first)
    print(f"{COUNTS[1] // COUNTS[0]}x the rows take {firsts[1] / firsts[0]:.1f}x the time")
