"""The machine's GPUs and memory: what it has, the ranks that a spec gets on it, and what a rank has used."""

import os
import re
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch

from zlaunch.errors import UsageError
from zlaunch.host import free_memory, own_memory
from zlaunch.spec import Spec

CPU_RANKS = 2
DEVICES = Path("/dev")
PCI_DEVICES = Path("/sys/bus/pci/devices")
NVIDIA_VENDOR = "0x10de"
DISPLAY_CLASS = "0x03"
MOST_GPUS = 256
DRIVER_SECONDS = 60
_GPUS = re.compile(r"(?:([0-9]{1,9})\s*[x\u00d7*]\s*)?([0-9]{1,9}(?:[.,][0-9]{1,2})?)\s*(g|gb|gib|mib)?")
_UNITS = {"gib": 2**30, "mib": 2**20}


@dataclass(frozen=True)
class Machine:
    """The hardware that a job is planned for. Memory is in bytes."""

    gpus: int
    gpu_name: str
    gpu_memory: int  # of the smallest
    gpus_have_bf16: bool
    host_memory: int  # that a job can have; 0 for a machine that is only described
    gpu_free: tuple[int, ...] = ()  # on each, where the driver tells
    unseen_gpu: str = ""  # why PyTorch sees none, if the machine has one

    @classmethod
    def detect(cls) -> "Machine":
        gpus = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
        free = _free_gpu_memory() if gpus else {}
        return cls(
            gpus=len(gpus),
            gpu_name=gpus[0].name if gpus else "",
            gpu_memory=min((gpu.total_memory for gpu in gpus), default=0),
            gpus_have_bf16=all(gpu.major >= 8 for gpu in gpus),
            host_memory=free_memory() + own_memory(),  # A plan counts the launcher too.
            gpu_free=tuple(free.get(f"GPU-{gpu.uuid}", gpu.total_memory) for gpu in gpus),
            unseen_gpu="" if gpus else _why_a_gpu_is_unseen(),
        )

    @classmethod
    def described(cls, gpus: str) -> "Machine":
        """The machine that `--gpus` describes, with text such as 4x24GB. Its GPUs are taken to have bf16."""
        match = _GPUS.fullmatch(gpus.strip().lower())
        if not match or not (match[1] or match[3]):  # A bare number might be the count or the memory.
            raise UsageError(
                f"--gpus {gpus[:40]}: give how many GPUs, and the memory of each, as in 4x24GB or 1x80GiB."
            )
        count = int(match[1] or 1)
        memory = round(float(match[2].replace(",", ".")) * _UNITS.get(match[3], 10**9))
        if not 1 <= count <= MOST_GPUS or not 10**9 <= memory <= 10**13:
            raise UsageError(f"--gpus {gpus[:40]}: a machine has 1 to {MOST_GPUS} GPUs, each of 1 GB to 10,000 GB.")
        return cls(count, f"{memory / 1e9:.3g} GB GPU", memory, gpus_have_bf16=True, host_memory=0)

    def resolve(self, spec: Spec) -> Spec:
        """Fills in the device, the number of ranks and the precision."""
        device = spec.launch.device
        if self.unseen_gpu and device != "cpu":
            raise UsageError(
                f"this machine has an NVIDIA GPU, and PyTorch can't use it. {self.unseen_gpu} "
                "To train on the CPU, set launch.device: cpu.",
                "launch.device",
            )
        if device == "auto":
            device = "cuda" if self.gpus else "cpu"
        if device == "cuda" and not self.gpus:
            raise UsageError("PyTorch sees no GPU. Check nvidia-smi and that torch is a CUDA build.", "launch.device")
        on_gpus = device == "cuda"
        processes = spec.launch.processes
        if processes == "auto":
            processes = self.gpus if on_gpus else CPU_RANKS
        if on_gpus and processes > self.gpus:
            raise UsageError(f"{processes} ranks need a GPU each, and {self.gpus} are visible.", "launch.processes")
        precision = spec.train.precision
        if precision == "auto":
            precision = "fp32" if not on_gpus else "bf16" if self.gpus_have_bf16 else "fp16"
        if precision == "bf16" and on_gpus and not self.gpus_have_bf16:
            raise UsageError(f"a {self.gpu_name} has no bf16. Use fp16 or fp32.", "train.precision")
        nodes = 1 if spec.launch.nodes == "auto" else spec.launch.nodes
        launch = spec.launch.but(device=device, processes=processes, nodes=nodes)
        if launch.ranks % spec.zero.ranks_per_row:
            divisors = ", ".join(str(count) for count in range(1, launch.ranks + 1) if launch.ranks % count == 0)
            raise UsageError(
                f"{spec.zero.ranks_per_row} does not divide the number of ranks, {launch.ranks}. "
                f"Write one of auto, {divisors}.",
                "zero.sequence_parallel",
            )
        return spec.but(launch=launch, train=spec.train.but(precision=precision))

    def memory_per_rank(self, spec: Spec) -> int:
        if spec.launch.device == "cuda":
            return min([self.gpu_memory, *self.gpu_free[: int(spec.launch.processes)]])
        return (self.host_memory or sys.maxsize) // int(spec.launch.processes)


def peak_memory(device: torch.device) -> int:
    """The most bytes that this rank has held: reserved on a GPU, resident on a CPU. It waits for no kernel."""
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    # getrusage would count what the launcher held when it started this process.
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024


def _why_a_gpu_is_unseen() -> str:
    """The cause and its fix, where PyTorch sees no GPU. Empty if the machine has none."""
    has_device = any(DEVICES.glob("nvidia[0-9]*"))
    if not has_device and not any(map(_is_nvidia_gpu, PCI_DEVICES.glob("*"))):
        return ""
    if not torch.version.cuda:
        return f"torch {torch.__version__} is a CPU build. Install a CUDA build."
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is not None and not re.match(r"0(,|$)", visible):
        return f"CUDA_VISIBLE_DEVICES is {visible!r}. Unset it, or name a GPU that nvidia-smi lists."
    if not has_device:
        return "Its driver is not loaded, or this container was not given it: see nvidia-smi, or docker run --gpus all."
    return (
        f"nvidia-smi must list it, with CUDA {torch.version.cuda} or later. Update the driver, or install torch for "
        "its CUDA. Under SLURM, ask for it with --gpus."
    )


def _is_nvidia_gpu(device: Path) -> bool:
    with suppress(OSError):
        is_display = (device / "class").read_text().startswith(DISPLAY_CLASS)
        return is_display and (device / "vendor").read_text().strip() == NVIDIA_VENDOR
    return False


def _free_gpu_memory() -> dict[str, int]:
    """The free bytes of each GPU, by UUID, without MIG slices. Asking torch would leave a CUDA context on each."""
    query = ["nvidia-smi", "--query-gpu=uuid,memory.free", "--format=csv,noheader,nounits"]
    try:
        listed = subprocess.run(query, capture_output=True, text=True, timeout=DRIVER_SECONDS).stdout
    except (OSError, subprocess.TimeoutExpired):
        return {}
    return {uuid: int(mebibytes) << 20 for uuid, mebibytes in re.findall(r"(?m)^(GPU-\S+), ([0-9]+)$", listed)}
