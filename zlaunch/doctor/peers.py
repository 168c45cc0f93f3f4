"""What the peers' ranks share: the ZeRO-3 config that Hugging Face's docs recommend, and their metrics.jsonl."""

import json
import os
import time
from pathlib import Path
from typing import Any

import torch

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
TIMEOUT_SECONDS = 1800  # torch's own
DEEPSPEED: dict[str, Any] = {
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
    "train_batch_size": "auto",
    "train_micro_batch_size_per_gpu": "auto",
    "bf16": {"enabled": "auto"},
    "fp16": {"enabled": "auto"},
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


def use_deepspeed(device: str) -> None:
    os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
    if device == "cpu":  # Left alone, DeepSpeed compiles for a minute, and each rank takes itself to be the only one.
        from zlaunch.zero.group import ready_for_a_script

        ready_for_a_script(device, TIMEOUT_SECONDS)


class StepLog:
    """Writes rank 0's metrics.jsonl. A step lasts from the line before, so it includes the loading of its rows."""

    def __init__(self, output: str) -> None:
        self._path = Path(output, "metrics.jsonl")
        self.start()

    def start(self) -> None:
        self._started = time.perf_counter()

    def write(self, **values: float) -> None:
        now = time.perf_counter()
        line = {"seconds": now - self._started, "peak_memory_bytes": torch.cuda.max_memory_reserved()} | values
        self._started = now
        if os.environ["RANK"] == "0":
            with self._path.open("a") as file:
                print(json.dumps(line), file=file)
