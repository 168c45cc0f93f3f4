"""How much of a model one rank holds while it loads, trains, saves and merges: python -m benchmarks.memory

The same job runs on a tiny model and on one of 1B parameters, on 4 CPU ranks. The difference between the worst ranks'
peaks is what the model costs a rank.
"""

import tempfile
from pathlib import Path

import torch

from tests.support import jobs, tiny

RANKS = 4
LARGE = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 22, "num_attention_heads": 16}


def peak_and_size(folder: Path, **sizes: int) -> tuple[int, int]:
    base = tiny.save_model(folder / "base", dtype=torch.bfloat16, **sizes)
    data = tiny.save_rows(folder / "rows.jsonl", tiny.rows(2 * RANKS))
    keys = {"lora": {"rank": 8}, "train": {"precision": "bf16"}, "export": {"merge": True}}
    job = jobs.command(jobs.write_spec(folder, base, data, RANKS, **keys), "zero.deepspeed=null")
    if job.status:
        raise SystemExit(job.err)
    return job.summary["peak_memory_bytes"], job.summary["results"][1]["bytes"]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        start_up, _ = peak_and_size(Path(scratch, "tiny"))
        peak, size = peak_and_size(Path(scratch, "large"), **LARGE, head_dim=128, vocab_size=32000)
    print(f"model {size / 1e9:.2f} GB; peak of a rank {peak / 1e9:.2f} GB, against {start_up / 1e9:.2f} GB when tiny")
    print(f"a rank holds {(peak - start_up) / size:.2f} of the model; its partition is {1 / RANKS:.2f}")
