"""Joins this process to the job's ranks, as the run's accelerate config says."""

import os
from datetime import timedelta
from pathlib import Path
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from accelerate import Accelerator, DeepSpeedPlugin, InitProcessGroupKwargs, PartialState
from accelerate.commands.config.config_args import load_config_from_file

from zlaunch.compat.huggingface import accelerate_on_cpu_ranks
from zlaunch.errors import ZlaunchError
from zlaunch.zero import internals


def catch_up(device: torch.device) -> None:
    """Waits for the collectives queued on a GPU. A rank that ran far ahead of rank 0's disk would time out."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def between_hosts(device: str, timeout_seconds: int) -> Any:
    """A group for CPU tensors. On CPU ranks that is the default one."""
    return None if device == "cpu" else dist.new_group(backend="gloo", timeout=timedelta(seconds=timeout_seconds))


def for_stopping(timeout_seconds: int) -> Any:
    """A group for one purpose alone, so that a rank which has failed can call it wherever the others are."""
    return dist.new_group(backend="gloo", timeout=timedelta(seconds=timeout_seconds))


def without_timeout() -> Any:
    """A group for CPU tensors. A rank that dies still ends the wait."""
    return dist.new_group(backend="gloo", timeout=timedelta(days=20))  # about the most milliseconds that 32 bits hold


def ready_for_a_script(device: str, timeout_seconds: int) -> None:
    """Joins the ranks, for code that sets accelerate up by itself."""
    if device == "cpu":
        internals.allow_cpu_ranks()
        accelerate_on_cpu_ranks()
    else:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    backend, timeout = "gloo" if device == "cpu" else "nccl", timedelta(seconds=timeout_seconds)
    internals.limit_waits_in_new_groups(timeout)
    deepspeed.init_distributed(backend, auto_mpi_discovery=False, timeout=timeout)


def share_first_gpu(timeout_seconds: int) -> None:
    """Puts all ranks on GPU 0, for the doctor. Call it before `join`, which then keeps this group.

    NCCL refuses two ranks on a GPU, so they talk over gloo. DeepSpeed then copies its tensors through the host.
    gloo itself takes CUDA tensors in the collectives that zlaunch calls: all-reduce, broadcast and all-gather.
    """
    os.environ["LOCAL_RANK"] = "0"
    torch.cuda.set_device(0)
    internals.allow_gloo_on_gpus()
    dist.init_process_group("gloo", timeout=timedelta(seconds=timeout_seconds))


def join(accelerate_config: Path, device: str, timeout_seconds: int) -> Accelerator:
    config = load_config_from_file(str(accelerate_config))
    timeout = timedelta(seconds=timeout_seconds)
    internals.limit_waits_in_new_groups(timeout)
    if device == "cpu":
        internals.allow_cpu_ranks()
        # Without these two, accelerate and DeepSpeed each take a CPU rank to be alone.
        PartialState(cpu=True, timeout=timeout)
        deepspeed.init_distributed("gloo", auto_mpi_discovery=False, timeout=timeout)
    else:
        os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
    plugin = DeepSpeedPlugin(
        hf_ds_config=config.deepspeed_config["deepspeed_config_file"],
        zero3_init_flag=config.deepspeed_config["zero3_init_flag"],
    )
    accelerator = Accelerator(deepspeed_plugin=plugin, kwargs_handlers=[InitProcessGroupKwargs(timeout=timeout)])
    if not config.num_processes == accelerator.num_processes == dist.get_world_size():
        raise ZlaunchError(
            f"{accelerate_config} asks for {config.num_processes} ranks, but accelerate sees "
            f"{accelerator.num_processes} and torch {dist.get_world_size()}. Start the job with zlaunch train."
        )
    return accelerator
