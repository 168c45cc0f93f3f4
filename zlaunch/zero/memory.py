"""The most memory that this rank has held."""

from pathlib import Path

import torch


def peak_memory(device: torch.device) -> int:
    """In bytes: reserved on a GPU, resident on a CPU. It waits for no kernel."""
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    # Not getrusage, which counts what the launcher held when it started this process.
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024
