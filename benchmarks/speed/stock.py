"""What the peers share: the ZeRO-3 config that Hugging Face's docs recommend, and what it takes to run on CPU ranks."""

import json
import os
import sys
from pathlib import Path
from typing import Any

import deepspeed
import torch
import yaml
from accelerate import PartialState

ON_CPU = not torch.cuda.is_available()
_LEFT_TO_ACCELERATE = ("gradient_accumulation_steps", "gradient_clipping", "train_batch_size")
DEEPSPEED = dict.fromkeys(_LEFT_TO_ACCELERATE, "auto") | {
    "train_micro_batch_size_per_gpu": "auto",
    "bf16": {"enabled": "auto"},
    "zero_optimization": {
        "stage": 3,
        "overlap_comm": True,
        "contiguous_gradients": True,
        "reduce_bucket_size": "auto",
        "stage3_prefetch_bucket_size": "auto",
        "stage3_param_persistence_threshold": "auto",
        "stage3_gather_16bit_weights_on_model_save": True,
    },
}


def start() -> dict[str, Any]:
    """Returns the spec that zlaunch gets for the same work."""
    os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
    if ON_CPU:
        deepspeed.ops.__compatible_ops__.clear()  # or it compiles for a minute
        PartialState(cpu=True)
        deepspeed.init_distributed("gloo")
    return yaml.safe_load(Path(sys.argv[1]).read_text())


def write_losses(spec: dict[str, Any], losses: list[float]) -> None:
    Path(spec["output"], "metrics.jsonl").write_text("".join(json.dumps({"loss": loss}) + "\n" for loss in losses))
