"""The memory estimate: what a rank holds at its peak. Each term is a tensor that DeepSpeed, torch or zlaunch allocates.

It leaves out what Liger saves, cuDNN's workspaces, and the weights that stay gathered where the user raises
stage3_max_reuse_distance or the persistence threshold.
"""

import math
from dataclasses import dataclass, field

from zlaunch.compat.versions import has_pinned_memory_limits
from zlaunch.data.prefetch import THREADS
from zlaunch.plan.activations import activations_of_a_rank, pass_bytes
from zlaunch.plan.hardware import Machine
from zlaunch.plan.optimizer import orthogonalizing_bytes, state_bytes, working_bytes
from zlaunch.plan.workload import ModelSizes, Workload
from zlaunch.spec import Spec
from zlaunch.tasks.base import FP32, Activations
from zlaunch.tensors.reader import PRECISIONS

FILL = 0.85  # The rest of the memory is for what the estimate misses.
FP64 = 8
ALLOCATION = 512  # the bytes that CUDA's allocator rounds each tensor up to
NORM_AT_ONCE = 250_000_000  # With offload, DeepSpeed takes the norm of this many gradients at once, in fp64.
PROCESS = 620_000_000  # Python with the libraries imported, as measured on a job with a tiny model
HEAP_SLACK = 128 << 20  # freed, and not given back: the ranks' MALLOC_TRIM_THRESHOLD_
# These are allowances, not measurements.
HEAP_HOLES = 512 << 20  # Tensors under 2 MiB lie on glibc's heap, which fragments.
CUDA_ON_HOST = 1_500_000_000  # the CUDA libraries, in each rank
CUDA_CONTEXT = 600_000_000
NCCL_BUFFERS = 600_000_000
FRAGMENTATION = 0.05

# What a rank does outside its passes. "encoding" is `Task.encode`, and "warm_up" is loading and `Task.precompute`.
PHASES = ("optimizer_step", "encoding", "warm_up", "generation", "rollout", "evaluation", "sampling", "export")

Breakdown = dict[str, float]  # bytes, under the names that `plan --json` prints


@dataclass(frozen=True)
class Memory:
    """A job's estimated memory, in bytes. On CPU ranks, a rank's memory is part of the host's."""

    rank: dict[str, int]  # on its device
    host: dict[str, int]  # of one machine, for all its ranks
    # What is free changes all the time, so it does not make two estimates differ.
    room: int = field(compare=False)  # for a rank
    host_room: int | None = field(compare=False)
    on_gpus: bool
    knows_activations: bool
    micro_batch_tokens: int  # or pixels, of the micro-batch that the estimate is for
    taken: int = field(default=0, compare=False)  # of a GPU's memory, by other programs

    @property
    def peak(self) -> int:
        return sum(self.rank.values())

    @property
    def in_a_pass(self) -> int:
        """The peak of a forward and backward pass."""
        return sum(size for part, size in self.rank.items() if part not in PHASES)

    @property
    def host_peak(self) -> int:
        return sum(self.host.values())

    @property
    def has_ram_to_spare(self) -> bool:
        return self.host_peak <= FILL * (self.host_room or math.inf)

    @property
    def fits(self) -> bool:
        return self.peak <= self.room and self.host_peak <= (self.host_room or math.inf)


def estimate_memory(
    spec: Spec, workload: Workload, machine: Machine, tokens: int, validation_tokens: int | None = None
) -> Memory:
    """The memory for a `spec` with no "auto", and micro-batches of so many tokens. Validation defaults to one row."""
    on_gpus = spec.launch.device == "cuda"
    process = PROCESS + spec.modality.library_bytes
    held, offloaded = _held(spec, workload.kept_sizes)
    if not on_gpus:
        held = _sum(held, offloaded)
    rank = _sum(held, _in_a_pass(spec, workload, tokens))
    # The other phases reuse the memory of a pass. The fullest of them counts for what it needs beyond that.
    phases = _phase_peaks(spec, workload, sum(held.values()), validation_tokens or workload.longest_validation)
    phase, most = max(phases.items(), key=lambda item: item[1])
    if most > sum(rank.values()):
        rank[phase] = most - sum(rank.values())
    tensors = sum(rank.values())
    if on_gpus:
        communicators = (spec.launch.ranks > 1) + (spec.zero.ranks_per_row > 1)
        rank["runtime"] = CUDA_CONTEXT + communicators * NCCL_BUFFERS + FRAGMENTATION * tensors
        host = _sum(_pinned(spec, workload.sizes), {"runtime": process + CUDA_ON_HOST})
        stepping = _working(spec, workload.sizes) if spec.zero.offload != "none" else 0
        host = _sum(host, {"optimizer": stepping})
        host["activations"] = tokens * activations_of_a_rank(spec, workload, tokens).pinned
    else:
        rank["runtime"] = process + min(HEAP_SLACK, tensors) + min(HEAP_HOLES, tensors / 2)
        host = rank
    host = _sum(host, {"pixels": _loaded_pixels(spec, workload)})
    host = {part: size * int(spec.launch.processes) for part, size in host.items()}
    # The launcher stays. On GPUs, the export passes whole tensors through the host, and a checkpoint a flat's pieces.
    exchanged = 2 * workload.sizes.largest_trained_block * FP32 if spec.launch.ranks > 1 else 0
    host = _sum(host, {"runtime": process, "export": max(_export(spec, workload.sizes), exchanged) if on_gpus else 0})
    return Memory(
        rank={part: math.ceil(size) for part, size in rank.items()},
        host={part: math.ceil(size) for part, size in host.items() if size},
        room=machine.memory_per_rank(spec),
        host_room=machine.host_memory or None,
        on_gpus=on_gpus,
        knows_activations=not spec.is_custom,
        micro_batch_tokens=tokens,
        taken=machine.gpu_memory - machine.memory_per_rank(spec) if on_gpus else 0,
    )


def for_inference(spec: Spec) -> Spec:
    """The settings of a frozen model that runs alone: it is at stage 3, and has no optimizer."""
    offload = "all" if spec.zero.offload == "all" else "none"
    return spec.but(zero=spec.zero.but(stage=3, resident=False, offload=offload))


def weight_bytes(spec: Spec, sizes: ModelSizes) -> float:
    return sizes.frozen_bytes + sizes.trainable * _itemsize(spec)


def state_copies(spec: Spec) -> int:
    """The fp32 copies of each trained weight in a checkpoint: the master weight, the optimizer's state and the EMA."""
    return 1 + len(spec.train.optimizer_row.state) + (1 if spec.train.ema else 0)


def resident_share(spec: Spec, sizes: ModelSizes, spare: float) -> bool | float:
    """The value of `zero.resident` with `spare` bytes to spend: the share of the weights that stays gathered."""
    if spec.zero.stage < 3:
        return True
    if spec.zero.resident != "auto":
        return spec.zero.resident
    if spec.zero.offload == "all" or spec.is_custom:  # The activations of custom code are not known.
        return False
    share = math.floor(100 * min(1, spare / max(1, _resident_bytes(spec, sizes)))) / 100
    return share if 0 < share < 1 else share >= 1


def evaluation_bytes(spec: Spec, workload: Workload, tokens: int) -> float:
    """What a micro-batch of so many validation tokens takes."""
    each = activations_of_a_rank(spec, workload, tokens)
    logits = _logits(workload.activations, tokens / spec.zero.ranks_per_row)
    in_a_block = tokens * each.evaluation  # The logits reuse half of it, as they do in a training pass.
    return max(in_a_block, in_a_block / 2 + logits) + each.fixed_checkpointed


def _held(spec: Spec, sizes: ModelSizes) -> tuple[Breakdown, Breakdown]:
    """What a rank holds from step to step: on its device, and offloaded."""
    zero = spec.zero
    partition = sizes.trainable * FP32 / spec.launch.ranks  # the rank's share of one fp32 copy
    weights = weight_bytes(spec, sizes) / (spec.launch.ranks if zero.stage == 3 else 1)
    copies = 2 if spec.train.ema else 1
    if zero.stage == 3 and _itemsize(spec) == FP32 and zero.offload == "none":
        copies -= 1  # The weights themselves are the master copy.
    optimizer = partition * copies + state_bytes(spec, sizes)
    gathered = float(zero.resident) * _resident_bytes(spec, sizes) if _gathers(spec) else 0
    device = {"weights": weights, "gradients": partition, "optimizer": optimizer, "gathered": gathered}
    offloaded: Breakdown = {}
    if zero.offload != "none":
        # Gradients add up in one buffer, and the optimizer reads them from another.
        offloaded = {"weights": weights if zero.offload == "all" else 0, "gradients": 2 * partition}
        offloaded["optimizer"] = optimizer
        device |= {"weights": weights - offloaded["weights"], "gradients": 0, "optimizer": 0}
    device["weights"] += sizes.whole_bytes
    device["buffers"] = sizes.buffer_bytes + sizes.tensors * ALLOCATION
    if zero.stage == 1:  # Its gradients are whole, and in bf16 have a whole fp32 sum beside them.
        device["gradients"] += sizes.trainable * _itemsize(spec)
        if spec.train.precision == "bf16" and zero.offload == "none":
            device["gradients"] += sizes.trainable * FP32 - partition
    return device, offloaded


def _pinned(spec: Spec, sizes: ModelSizes) -> Breakdown:
    """What a GPU's rank keeps on the host. `sizes` include the freed models, whose pinned memory torch keeps."""
    _, offloaded = _held(spec, sizes)
    if not offloaded or has_pinned_memory_limits():
        return offloaded
    # This torch rounds each pinned buffer up to a power of two, and keeps the first copy of the slices that train.
    masters = sizes.trainable * FP32 / spec.launch.ranks
    first_copy = sizes.trainable * _itemsize(spec) / spec.launch.ranks if spec.zero.offload == "all" else 0
    weights = 2 * (offloaded["weights"] + first_copy)
    return {"weights": weights, "gradients": 2 * offloaded["gradients"], "optimizer": offloaded["optimizer"] + masters}


def _loaded_pixels(spec: Spec, workload: Workload) -> int:
    """What a rank has read ahead, for the cache or for its steps. The last item may live on as the next one loads."""
    each = workload.activations
    of_a_step = each.loaded_row * math.ceil(workload.rows_per_step / spec.data_ranks)
    return (THREADS + 2) * max(of_a_step, each.loaded_for_encoding)


def _in_a_pass(spec: Spec, workload: Workload, tokens: int) -> Breakdown:
    """What a forward and backward pass adds to what is held."""
    sizes = workload.kept_sizes
    each = activations_of_a_rank(spec, workload, tokens)
    # One rank of a group may have all the trained tokens.
    logits = _logits(workload.activations, tokens * min(workload.trained_share, 1 / spec.zero.ranks_per_row))
    is_checkpointed = spec.train.gradient_checkpointing and each.checkpointed is not None
    # No block runs beside the loss, so the logits reuse its memory. Half is left for the loss's other tensors.
    shared = min(logits, tokens * each.recomputed / 2) if is_checkpointed else 0
    activations = pass_bytes(spec, each, tokens) - shared
    # The logits are gone before any gradient is reduced. Only the head's gradient is made beside them.
    reducing = max(_reducing(spec, sizes) - (logits - shared), sizes.largest_trained_tensor * _itemsize(spec))
    return {
        "gradients": _bucket(spec, sizes) * _itemsize(spec) + reducing,
        "gathered": _in_flight(spec, sizes),
        "activations": 0 if spec.is_custom else activations,
        "logits": logits,
    }


def _phase_peaks(spec: Spec, workload: Workload, held: float, validation_tokens: int) -> Breakdown:
    """All that the device holds in each of the `PHASES`."""
    sizes = workload.kept_sizes
    each = workload.activations
    on_gpus = spec.launch.device == "cuda"
    bucket = _bucket(spec, sizes) * _itemsize(spec)
    running = held + bucket + _in_flight(spec, sizes)
    encoding = (
        _before_step_1(for_inference(spec), one, each.encoding.get(name, 0)) for name, one in workload.staged.items()
    )
    return {
        "optimizer_step": held + bucket + _updating(spec, sizes),
        "encoding": max(encoding, default=0),
        "warm_up": bucket + _before_step_1(spec, sizes, each.precompute),
        "generation": held + bucket + _generating(spec, workload),
        "rollout": running + each.rollout,
        "evaluation": running + evaluation_bytes(spec, workload, validation_tokens),
        "sampling": running + each.sampling,
        "export": held + bucket + (_gathering_masters(sizes) if on_gpus else _export(spec, workload.sizes)),
    }


def _generating(spec: Spec, workload: Workload) -> float:
    """The KV cache of a rollout, and the weights that are gathered for it. What is still `auto` takes the least."""
    generation, model = workload.activations.generation, workload.generating
    if not generation or not model:
        return 0
    gathered = _in_flight(spec, workload.kept_sizes)
    if gathered and spec.zero.gather_for_generation is True:
        # The first blocks are resident, and never an embedding or a head.
        resident = float(spec.zero.resident) * weight_bytes(spec, workload.kept_sizes)
        outside = 2 * model.largest_outside_blocks * _itemsize(spec)
        gathered = min(weight_bytes(spec, model), max(outside, weight_bytes(spec, model) - resident))
        gathered += model.largest_block * _itemsize(spec)
    tokens = 0 if spec.train.cache_tokens == "auto" else min(spec.train.cache_tokens, generation.tokens)
    return gathered + generation.fixed + generation.per_token * max(tokens, generation.least_tokens)


def _before_step_1(spec: Spec, sizes: ModelSizes, activations: int) -> float:
    """The peak of loading these models and running them. The optimizer has no state yet."""
    held, offloaded = _held(spec.but(train=spec.train.but(optimizer="sgd")), sizes)
    loaded = sum(held.values()) + (0 if spec.launch.device == "cuda" else sum(offloaded.values()))
    # Each tensor or block is whole on every rank before it is partitioned.
    block = sizes.largest_block * (sizes.quantized_itemsize or _itemsize(spec))
    loading = max(sizes.largest_tensor * _itemsize(spec), block) + sizes.quantizing_bytes
    return loaded + max(_in_flight(spec, sizes) + activations, loading)


def _logits(each: Activations, tokens: float) -> float:
    return min(tokens * each.logits, each.most_logits or math.inf)


def _bucket(spec: Spec, sizes: ModelSizes) -> int:
    return _setting(spec, "reduce_bucket_size", sizes.reduce_bucket)


def _reducing(spec: Spec, sizes: ModelSizes) -> float:
    """A block's gradients, beside the copies that are made of a full bucket, or of a larger flat, to reduce it."""
    itemsize = _itemsize(spec)
    piece = _largest_piece(spec, sizes)
    values = max(_bucket(spec, sizes), _largest_flat(sizes))
    copies: float = values * itemsize
    if itemsize < FP32:
        copies += max(piece, values / spec.launch.ranks) * FP32
    if spec.zero.offload != "none" and spec.launch.device == "cuda":  # The sum so far comes up from the host.
        copies += piece * FP32 + min(piece, NORM_AT_ONCE) * FP64
    # A head that is tied to the embedding has its gradient at the start of the pass, and holds it to the end.
    return (sizes.largest_trained_block + sizes.shared_trained) * itemsize + copies


def _largest_flat(sizes: ModelSizes) -> int:
    """The most elements that train as one parameter of DeepSpeed's: a block's, or a tensor's outside the blocks."""
    return max(sizes.largest_trained_block, sizes.largest_trained_tensor)


def _largest_piece(spec: Spec, sizes: ModelSizes) -> float:
    """The most elements that a rank has of one flat. Before stage 3, that may be all of it."""
    if spec.zero.stage == 3:
        return _largest_flat(sizes) / spec.launch.ranks
    return min(_largest_flat(sizes), sizes.trainable / spec.launch.ranks)


def _updating(spec: Spec, sizes: ModelSizes) -> float:
    """The most of: the optimizer's step, one gradient in fp64 for its norm, and the search for overflow."""
    orthogonalizing = orthogonalizing_bytes(spec, sizes)
    if spec.zero.offload != "none" and spec.launch.device == "cuda":
        # At stage 3, new weights come up from the host in fp32, and are cast beside each gradient's norm.
        comes_up = spec.zero.offload == "optimizer" and spec.zero.stage == 3
        return max(orthogonalizing, _sub_group(spec, sizes) * FP32 + sizes.tensors * ALLOCATION if comes_up else 0)
    working = _working(spec, sizes) + orthogonalizing
    if spec.zero.offload != "none":
        return working
    partition = sizes.trainable / spec.launch.ranks
    gradients = partition if spec.train.optimizer_row.finds_its_rate else _sub_group(spec, sizes)  # copied in fp32
    overflow_check = partition * (FP32 + 1) if spec.train.precision == "fp16" else 0
    return max(gradients * FP32 + working, _largest_piece(spec, sizes) * FP64, overflow_check)


def _sub_group(spec: Spec, sizes: ModelSizes) -> float:
    """The elements that DeepSpeed hands to the optimizer at once. At stage 3, they end with a whole flat."""
    partition = sizes.trainable / spec.launch.ranks
    group = _setting(spec, "sub_group_size", sizes.optimizer_slice) + _largest_piece(spec, sizes)
    return min(partition, group) if spec.zero.stage == 3 else partition


def _working(spec: Spec, sizes: ModelSizes) -> float:
    piece = min(_largest_piece(spec, sizes), sizes.largest_trained_tensor)
    return working_bytes(spec, sizes, _sub_group(spec, sizes), piece)


def _in_flight(spec: Spec, sizes: ModelSizes) -> float:
    """The weights that are gathered for use. DeepSpeed prefetches whole flats until it has passed its limit."""
    if not _gathers(spec) or float(spec.zero.resident) == 1:
        return 0
    in_blocks = sizes.quantized_itemsize or _itemsize(spec)
    block = sizes.largest_block * in_blocks
    outside = sizes.largest_outside_blocks * _itemsize(spec)
    limit = _setting(spec, "stage3_max_live_parameters", sizes.max_live_parameters)
    live = max(limit * in_blocks + block, 2 * block + 2 * outside)
    if spec.launch.ranks > 1 and spec.zero.deepspeed.zero_optimization.stage3_allgather_sequential is False:
        prefetch = min(limit, _setting(spec, "stage3_prefetch_bucket_size", sizes.largest_block)) * in_blocks
        return live + prefetch + block  # What arrives together is copied out of a buffer.
    # An offloaded slice comes up from the host before it is gathered.
    comes_up = spec.zero.offload == "all" and spec.launch.ranks > 1
    return live + (max(block, outside) / spec.launch.ranks if comes_up else 0)


def _gathers(spec: Spec) -> bool:
    """Whether weights are gathered at all. A single rank uses its slices as they lie, unless they lie on the host."""
    return spec.zero.stage == 3 and (spec.launch.ranks > 1 or spec.zero.offload == "all")


def _gathering_masters(sizes: ModelSizes) -> float:
    """The export gathers a flat in fp32, and takes a tensor at a time from it."""
    return (_largest_flat(sizes) + sizes.largest_trained_tensor) * FP32


def _export(spec: Spec, sizes: ModelSizes) -> float:
    """The export holds one tensor at a time, gathered or read, in fp32 and cast. An adapter is collected whole."""
    largest = sizes.largest_tensor if spec.export.merge or not spec.lora else sizes.largest_trained_tensor
    flat = sizes.largest_trained_block if spec.launch.device == "cpu" else 0
    return (2 * largest + max(flat, sizes.trainable if spec.lora else 0)) * FP32


def _resident_bytes(spec: Spec, sizes: ModelSizes) -> float:
    """What it adds to keep all weights whole. A frozen one then needs no slice beside it on the device."""
    slices = 0 if spec.zero.offload == "all" else sizes.frozen_bytes / spec.launch.ranks
    return weight_bytes(spec, sizes) - slices


def _setting(spec: Spec, name: str, default: int) -> int:
    return getattr(spec.zero.deepspeed.zero_optimization, name) or default


def _itemsize(spec: Spec) -> int:
    return PRECISIONS[spec.train.precision].itemsize


def _sum(first: Breakdown, second: Breakdown) -> Breakdown:
    return first | {part: first.get(part, 0) + size for part, size in second.items()}
