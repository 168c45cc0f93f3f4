"""Python imports this at start-up in every contender's ranks, so that all are measured alike and from outside.

At each call of an optimizer it appends a line: the time, the collectives so far, and the GPU's peak memory.
"""

import json
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

COLLECTIVES = ("allgather", "all_gather", "allreduce", "reduce", "broadcast", "alltoall", "barrier")


def watch(path: Path) -> None:
    import torch
    from torch.distributed import ProcessGroup
    from torch.optim.optimizer import register_optimizer_step_post_hook

    totals = {"collectives": 0, "bytes": 0}

    def size(value: Any) -> int:
        return sum(map(size, value)) if isinstance(value, list) else value.nbytes if torch.is_tensor(value) else 0

    def counted(collective: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any, **options: Any) -> Any:
            totals["collectives"] += 1
            totals["bytes"] += max(map(size, arguments))  # the whole, not this rank's part of it
            return collective(*arguments, **options)

        return call

    def mark(*_: Any) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        with path.open("a") as file:
            print(json.dumps(totals | {"time": time.monotonic(), "gpu": torch.cuda.max_memory_reserved()}), file=file)

    for name in dir(ProcessGroup):
        if name.lstrip("_").startswith(COLLECTIVES):
            setattr(ProcessGroup, name, counted(getattr(ProcessGroup, name)))
    register_optimizer_step_post_hook(mark)


if "RANK" in os.environ:
    watch(Path(os.environ["BENCHMARK_MARKS"], f"{os.environ['RANK']}.jsonl"))
