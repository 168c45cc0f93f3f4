"""`zlaunch plan`'s estimates for GPU jobs that others have measured: python -m benchmarks.published

It needs no GPU and no weights: the models are their configs. docs/measured.md names the sources. Those runs used other
trainers, so they check the scale of an estimate and no more:

- The gist gives two GPU figures a row, from 8 A800s. This takes the larger, as GB.
- peft's DeepSpeed guide ran at stage 3, with rank 8 on all linear layers.
- torchtune's README ran with torch.compile and no DeepSpeed, and gives neither the rank nor the checkpointing.
"""

import tempfile
from pathlib import Path

import yaml
from transformers import LlamaConfig

from tests.support import tiny
from zlaunch.job.plan import Planner

LARGE = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64}
GROUPED = {"num_key_value_heads": 8}
MODELS = {
    "Llama 7B": {},
    "Llama 3.1 8B": GROUPED | {"intermediate_size": 14336, "vocab_size": 128256},
    "Llama 2 70B": LARGE | GROUPED,
    "Llama 3.1 70B": LARGE | GROUPED | {"vocab_size": 128256},
}
UNCHECKPOINTED = "train.gradient_checkpointing=false"
NF4 = "model.quantize=nf4"
LORA = "lora.rank=8"
DROPOUT = "lora.dropout=0.1"
# The model, the GPUs, the rows of a micro-batch and their tokens, the overrides, and the published figure.
JOBS = [
    ("Llama 7B", 8, 2, 4096, [UNCHECKPOINTED], "75.7 GB"),
    ("Llama 7B", 8, 2, 4096, [], "20.4 GB"),
    ("Llama 7B", 8, 8, 4096, [], "39.1 GB"),
    ("Llama 7B", 8, 2, 4096, ["zero.offload=optimizer"], "9.4 GB"),
    ("Llama 7B", 8, 4, 4096, ["zero.offload=all"], "7.9 GB"),
    ("Llama 7B", 8, 1, 4096, ["zero.stage=2", UNCHECKPOINTED], "44.8 GB"),
    ("Llama 2 70B", 8, 8, 2048, [LORA, DROPOUT], "64 GB"),
    ("Llama 2 70B", 2, 2, 2048, [LORA, DROPOUT, NF4], "36.6 GB"),
    ("Llama 3.1 8B", 1, 2, 2048, [LORA], "16.2 GiB"),
    ("Llama 3.1 8B", 1, 2, 2048, [LORA, NF4], "7.4 GiB"),
    ("Llama 3.1 70B", 8, 2, 2048, [LORA], "27.6 GiB"),
]

if __name__ == "__main__":
    print("| Model | GPUs | Micro-batch | Settings | Estimate | Without runtime | Published |")
    print("|---|--:|--:|---|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as scratch:
        for name, settings in MODELS.items():
            LlamaConfig(**settings, max_position_embeddings=4096).save_pretrained(Path(scratch, name))
            tiny.tokenizer().save_pretrained(Path(scratch, name))
        data = tiny.save_rows(Path(scratch, "rows.jsonl"), [{"text": "a" * 4096}] * 64)
        for name, gpus, rows, length, overrides, published in JOBS:
            values = {
                "task": "sft",
                "model": str(Path(scratch, name)),
                "data": {"path": str(data), "max_length": length, "overflow": "truncate"},
                "output": str(Path(scratch, "run")),
                "train": {"batch_size": gpus * rows, "micro_batch_size": rows, "gradient_checkpointing": True},
                "zero": {} if "zero.stage=2" in overrides else {"resident": False},
            }
            (spec := Path(scratch, "spec.yaml")).write_text(yaml.safe_dump(values))
            memory = Planner(spec, overrides, f"{gpus}x1000GB").forecast().memory  # so that no micro-batch is cut
            figures = (f"{size / 1e9:.1f} GB" for size in (memory.peak, memory.peak - memory.rank["runtime"]))
            print(
                "|", " | ".join([name, str(gpus), f"{rows} x {length}", " ".join(overrides), *figures, published]), "|"
            )
