"""The memory of `train.optimizer` on one rank, in bytes."""

from zlaunch.plan.workload import OPTIMIZER_SLICE, ModelSizes
from zlaunch.spec import Spec
from zlaunch.tasks.base import FP32

CPU_KERNEL_COPIES = 5  # On a CPU, bitsandbytes updates in fp32 copies of a piece. Its CUDA kernel makes none.
BF16 = 2


def state_bytes(spec: Spec, sizes: ModelSizes) -> float:
    row = spec.train.optimizer_row
    taken = getattr(sizes, row.takes) if row.takes else 0
    return (taken * row.bytes_per_taken + (sizes.trainable - taken) * FP32 * len(row.state)) / spec.launch.ranks


def working_bytes(spec: Spec, sizes: ModelSizes, stepped: float, piece: float) -> float:
    """What a step takes beside the master weights, wherever they lie.

    DeepSpeed hands over `stepped` elements at a time, and the rank has at most `piece` of one tensor.
    """
    row = spec.train.optimizer_row
    is_offloaded = spec.zero.offload != "none"
    if row.takes == "large_tensors":
        return CPU_KERNEL_COPIES * piece * FP32 if is_offloaded or spec.launch.device == "cpu" else 0
    if row.takes == "hidden_matrices":  # Offloaded, its pieces of the changes come down to the host.
        return _exchanged(spec, sizes) * (FP32 + BF16) if is_offloaded else 0
    return row.working_copies * (min(stepped, OPTIMIZER_SLICE) if row.finds_its_rate else stepped) * FP32


def orthogonalizing_bytes(spec: Spec, sizes: ModelSizes) -> float:
    """What Muon takes on the device, with or without offload.

    A matrix is there in bf16 six times, counting two Gram matrices, and twice in fp32. Then the changes arrive.
    """
    if spec.train.optimizer_row.takes != "hidden_matrices":
        return 0
    matrix = sizes.largest_hidden_matrix
    return max(matrix * (6 * BF16 + 2 * FP32), (matrix + _exchanged(spec, sizes)) * FP32)


def _exchanged(spec: Spec, sizes: ModelSizes) -> float:
    """What a rank holds of the matrices that Muon updates at once, in elements. It may hold all of them."""
    return min(sizes.largest_hidden_matrix * spec.launch.ranks, sizes.hidden_matrices / spec.launch.ranks)
