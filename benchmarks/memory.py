"""How much of a model one rank holds while it loads and exports it: python -m benchmarks.memory

The same job runs on a tiny model and on one of 1B parameters, on 4 CPU ranks with `zero.resident: false`: one step of a
LoRA on short rows, which is then saved and merged. The difference between the worst ranks' peaks is what the model
costs a rank.
"""

import tempfile
from pathlib import Path

import torch

from tests.support import jobs, tiny
from zlaunch.tensors.reader import WeightFiles

RANKS = 4
LARGE = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 22, "num_attention_heads": 16}
ALLOWANCE = 0.5e9


def peak(folder: Path, **sizes: int) -> int:
    base = tiny.save_model(folder / "base", dtype=torch.bfloat16, **sizes)
    data = tiny.save_rows(folder / "rows.jsonl", [{"prompt": "a", "completion": "b"}] * RANKS)
    keys = {"lora": {"rank": 8}, "train": {"precision": "bf16"}, "export": {"merge": True}}
    job = jobs.command(jobs.write_spec(folder, base, data, RANKS, **keys), "zero.deepspeed=null")
    if job.status:
        raise SystemExit(job.err)
    return job.summary["peak_memory_bytes"]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        start_up = peak(Path(scratch, "tiny"))
        added = peak(Path(scratch, "large"), **LARGE, head_dim=128, vocab_size=32000) - start_up
        tensors = [info.nbytes for info in WeightFiles(Path(scratch, "large/base")).layout.values()]
    bound = sum(tensors) / RANKS + 2 * max(tensors) + ALLOWANCE
    print(f"model {sum(tensors) / 1e9:.2f} GB; the worst rank adds {added / 1e9:.2f} GB to {start_up / 1e9:.2f} GB")
    print(f"its partition + 2 x the largest tensor + {ALLOWANCE / 1e9} GB is {bound / 1e9:.2f} GB")
