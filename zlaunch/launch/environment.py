"""The environment variables that a rank starts with."""

import os

from accelerate.utils import check_cuda_p2p_ib_support

from zlaunch.compat.versions import has_pinned_memory_limits
from zlaunch.host import usable_cpus

# What another launcher or an accelerate config left behind would change the job.
FOREIGN_PREFIXES = ("ACCELERATE_", "FSDP_", "PARALLELISM_CONFIG_", "TORCHELASTIC_", "PMI_", "OMPI_COMM_", "MV2_COMM_")
PINNED_LIMITS = ("pinned_max_round_threshold_mb", "pinned_max_cached_size_mb")


def rank_environment(device: str, ranks: int, interface: str | None = None) -> dict[str, str]:
    """The environment variables of this node's `ranks`. `interface` leads to the other nodes, if there are any."""
    defaults = {
        "OMP_NUM_THREADS": str(max(1, usable_cpus() // ranks)),
        "TOKENIZERS_PARALLELISM": "false",
        # Left to itself, glibc puts gathered weights among long-lived memory, and the heap outgrows the whole model.
        # So large tensors get mappings of their own, on huge pages to keep that cheap.
        "MALLOC_MMAP_THRESHOLD_": str(2 << 20),
        "MALLOC_TRIM_THRESHOLD_": str(128 << 20),
        "THP_MEM_ALLOC_ENABLE": "1",
    }
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(FOREIGN_PREFIXES)}
    fixed = {"DS_ACCELERATOR": device, "HF_HUB_DISABLE_PROGRESS_BARS": "1", "PYTHONUNBUFFERED": "1"}
    if interface:  # A cluster may have set these to its faster network. Without "=", NCCL takes eth10 for eth1.
        defaults |= {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": f"={interface}"}
    else:
        fixed |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    if device == "cpu":
        fixed["CUDA_VISIBLE_DEVICES"] = ""
    else:
        fixed |= _allocator_settings()
        if not check_cuda_p2p_ib_support():  # accelerate insists on these for RTX 4000 cards.
            defaults |= {"NCCL_P2P_DISABLE": "1", "NCCL_IB_DISABLE": "1"}
    return defaults | inherited | fixed


def _allocator_settings() -> dict[str, str]:
    """The user's settings replace ours for the GPU. The plan relies on those for pinned memory, so they are added."""
    name = "PYTORCH_CUDA_ALLOC_CONF" if "PYTORCH_CUDA_ALLOC_CONF" in os.environ else "PYTORCH_ALLOC_CONF"
    settings = [os.environ.get(name, "expandable_segments:True")]  # Each micro-batch has tensors of other sizes.
    if has_pinned_memory_limits():  # Without them, torch rounds pinned memory up to a power of two, and never frees it.
        settings += [f"{key}:1" for key in PINNED_LIMITS if key not in settings[0]]
    return {name: ",".join(filter(None, settings))}
