"""The reward of the GRPO workload."""

import statistics
from typing import Any


def mean_token(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """It differs for all completions. zlaunch would skip the passes of a group whose rewards are equal."""
    return [statistics.fmean(ids) for ids in completion_ids]
