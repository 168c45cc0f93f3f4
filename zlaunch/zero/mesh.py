"""The ranks as groups that share each micro-batch, for `zero.sequence_parallel`.

DeepSpeed is not told of the groups. It partitions and reduces over all ranks, as it does without them.
"""

from datetime import timedelta
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from zlaunch.tasks.sequence_parallel import SequenceGroup


class Mesh(NamedTuple):
    """Where this rank stands. Without sequence parallelism, each rank is a group."""

    data_rank: int  # the number of its group
    data_ranks: int  # how many groups share out a step's rows
    sequence_group: SequenceGroup


def join_mesh(size: int, device: torch.device, timeout_seconds: int) -> Mesh:
    """Makes groups of `size` neighbouring ranks, so a group lies in one machine if `size` divides a machine's ranks."""
    data_rank, rank = divmod(dist.get_rank(), size)
    data_ranks = dist.get_world_size() // size
    if size == 1:
        return Mesh(data_rank, data_ranks, SequenceGroup())
    timeout = timedelta(seconds=timeout_seconds)
    groups = [dist.new_group(list(range(number * size, (number + 1) * size)), timeout) for number in range(data_ranks)]
    exchange = partial(all_to_all, group=groups[data_rank])
    # NCCL allocates a group's buffers at its first call. By step 1, torch may hold all the memory.
    exchange(torch.zeros(size, device=device), [1] * size, [1] * size)
    return Mesh(data_rank, data_ranks, SequenceGroup(rank, size, exchange))


def all_to_all(values: torch.Tensor, sent: list[int], received: list[int], group: Any = None) -> torch.Tensor:
    """Sends so many of the values to each rank, and joins what each sends back."""
    arrived = values.new_empty(sum(received))
    dist.all_to_all_single(arrived, values, received, sent, group)
    return arrived
