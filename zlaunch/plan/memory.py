"""What a rank holds at its fullest, by part. Each term is a tensor that DeepSpeed, torch or zlaunch allocates."""

import math
from dataclasses import dataclass, field

from zlaunch.compat.pytorch import has_pinned_memory_limits
from zlaunch.plan.hardware import Machine
from zlaunch.plan.needs import Needs, Sizes
from zlaunch.spec import Spec
from zlaunch.tensors.stream import PRECISIONS

FP32 = 4
FP64 = 8
ALLOCATION = 512  # the bytes that CUDA's allocator rounds each tensor up to
PROCESS = 620_000_000  # Python with the libraries imported, as measured on a job with a tiny model
HEAP_SLACK = 128 << 20  # freed, and not given back: the ranks' MALLOC_TRIM_THRESHOLD_
# Allowances, not measurements.
HEAP_HOLES = 512 << 20  # tensors under 2 MiB lie on glibc's heap, which fragments
CUDA_ON_HOST = 1_500_000_000  # the CUDA libraries, in each rank
CUDA_CONTEXT = 600_000_000
NCCL_BUFFERS = 600_000_000
FRAGMENTATION = 0.05

NORM_AT_ONCE = 250_000_000  # with offload, DeepSpeed takes the norm of this many gradients at once, in fp64

PHASES = ("optimizer_step", "warm_up", "evaluation", "sampling", "export")

Breakdown = dict[str, float]


@dataclass(frozen=True)
class Memory:
    """In bytes. On CPU ranks, a rank's memory is part of the host's."""

    rank: dict[str, int]  # on its device
    host: dict[str, int]  # of one machine, for all its ranks
    # What is free changes from moment to moment, so it does not make two estimates differ.
    room: int = field(compare=False)  # for a rank
    host_room: int | None = field(compare=False)
    on_gpus: bool
    knows_activations: bool
    load: int  # the tokens or pixels of the micro-batch that this is for
    taken: int = field(default=0, compare=False)  # of a GPU's memory, by other programs

    @property
    def peak(self) -> int:
        return sum(self.rank.values())

    @property
    def in_a_pass(self) -> int:
        return sum(size for part, size in self.rank.items() if part not in PHASES)

    @property
    def host_peak(self) -> int:
        return sum(self.host.values())

    @property
    def fits(self) -> bool:
        return self.peak <= self.room and self.host_peak <= (self.host_room or math.inf)


def estimated(spec: Spec, needs: Needs, machine: Machine, load: int, validation_load: int | None = None) -> Memory:
    """`spec` has no "auto". A load is the tokens or pixels of a micro-batch. Validation defaults to one row."""
    on_gpus, processes = spec.launch.device == "cuda", int(spec.launch.processes)
    held, offloaded = _held(spec, needs.kept)
    process = PROCESS + spec.modality.library_bytes
    if not on_gpus:
        held = _sum(held, offloaded)
    rank = _sum(held, _in_a_pass(spec, needs, load))
    # The other moments reuse the memory of a pass. The fullest of them counts for what it needs beyond that.
    moments = _other_moments(spec, needs, sum(held.values()), validation_load or needs.longest_validation)
    moment, most = max(moments.items(), key=lambda item: item[1])
    if most > sum(rank.values()):
        rank[moment] = most - sum(rank.values())
    if on_gpus:
        slack = FRAGMENTATION * sum(rank.values())
        rank["runtime"] = CUDA_CONTEXT + NCCL_BUFFERS * (spec.launch.ranks > 1) + slack
        host = _sum(_pinned(spec, needs.sizes), {"runtime": process + CUDA_ON_HOST})
    else:
        tensors = sum(rank.values())
        rank["runtime"] = process + min(HEAP_SLACK, tensors) + min(HEAP_HOLES, tensors / 2)
        host = dict(rank)
    host = {part: size * processes for part, size in host.items()}
    # The launcher stays, and on GPUs rank 0 passes whole tensors through the host.
    host = _sum(host, {"runtime": process, "export": _export(spec, needs.sizes) * on_gpus})
    return Memory(
        rank={part: math.ceil(size) for part, size in rank.items()},
        host={part: math.ceil(size) for part, size in host.items() if size},
        room=machine.memory_per_rank(spec),
        host_room=machine.host_memory or None,
        on_gpus=on_gpus,
        knows_activations=not spec.is_custom,
        load=load,
        taken=machine.gpu_memory - machine.memory_per_rank(spec) if on_gpus else 0,
    )


def weight_bytes(spec: Spec, sizes: Sizes) -> float:
    return sizes.frozen_bytes + sizes.trainable * _itemsize(spec)


def state_copies(spec: Spec) -> int:
    """The fp32 copies of each trained weight: the master weight, the optimizer's state and the EMA."""
    return 1 + len(spec.train.optimizer_row.state) + (1 if spec.train.ema else 0)


def resident_share(spec: Spec, sizes: Sizes, spare: float) -> bool | float:
    """Of the weights' bytes."""
    if spec.zero.stage < 3:
        return True
    if spec.zero.resident != "auto":
        return spec.zero.resident
    if spec.zero.offload == "all" or spec.is_custom:  # whose activations are not known
        return False
    share = math.floor(100 * min(1, spare / max(1, _resident_bytes(spec, sizes)))) / 100
    return share if 0 < share < 1 else share >= 1


def _held(spec: Spec, sizes: Sizes) -> tuple[Breakdown, Breakdown]:
    """From step to step: on a rank's device, and offloaded."""
    stage, offload, itemsize = spec.zero.stage, spec.zero.offload, _itemsize(spec)
    own = sizes.trainable * FP32 / spec.launch.ranks  # its slice of one fp32 copy
    weights = weight_bytes(spec, sizes) / (spec.launch.ranks if stage == 3 else 1)
    # At stage 3, fp32 weights are their own master copy.
    optimizer = own * (state_copies(spec) - (stage == 3 and itemsize == FP32 and offload == "none"))
    gathered = float(spec.zero.resident) * _resident_bytes(spec, sizes) * _gathers(spec)
    device = {"weights": weights, "gradients": own, "optimizer": optimizer, "gathered": gathered}
    if offload == "none":
        offloaded: Breakdown = {}
    else:  # gradients add up in one buffer, and the optimizer reads them from another
        offloaded = {"weights": weights * (offload == "all"), "gradients": 2 * own, "optimizer": optimizer}
        device |= {"weights": weights - offloaded["weights"], "gradients": 0, "optimizer": 0}
    device["buffers"] = sizes.buffer_bytes + sizes.tensors * ALLOCATION
    if stage == 1:  # whole, and in bf16 with a whole fp32 sum beside them
        device["gradients"] += sizes.trainable * itemsize
        device["gradients"] += (sizes.trainable * FP32 - own) * (spec.train.precision == "bf16" and offload == "none")
    return device, offloaded


def _pinned(spec: Spec, sizes: Sizes) -> Breakdown:
    """What a GPU's rank keeps on the host. `sizes` include the models that are freed, since they are loaded first."""
    _, offloaded = _held(spec, sizes)
    if not offloaded or has_pinned_memory_limits():
        return offloaded
    # This torch rounds each pinned buffer up to a power of two, and keeps the first copy of the slices that train.
    masters = sizes.trainable * FP32 / spec.launch.ranks
    first_copy = sizes.trainable * _itemsize(spec) / spec.launch.ranks if spec.zero.offload == "all" else 0
    weights = 2 * (offloaded["weights"] + first_copy)
    return {"weights": weights, "gradients": 2 * offloaded["gradients"], "optimizer": offloaded["optimizer"] + masters}


def _in_a_pass(spec: Spec, needs: Needs, load: int) -> Breakdown:
    sizes, each = needs.kept, needs.activations
    logits, shared = _logits(needs, load * needs.trained_share), 0.0
    if spec.train.gradient_checkpointing and each.checkpointed is not None:
        # No block runs beside the loss, so the logits reuse its memory. Half is left for the loss's other tensors.
        shared = min(logits, load * each.recomputed / 2)
        activations = load * each.checkpointed + each.fixed_checkpointed - shared
    else:
        activations = load * each.kept + each.fixed
    # The logits are gone before any gradient is reduced. Only the head's own is made beside them.
    reducing = max(_reducing(spec, sizes) - (logits - shared), sizes.largest_trained_tensor * _itemsize(spec))
    return {
        "gradients": _bucket(spec, sizes) * _itemsize(spec) + reducing,
        "gathered": _in_flight(spec, sizes) * (float(spec.zero.resident) < 1),
        "activations": activations * (not spec.is_custom),
        "logits": logits,
    }


def _logits(needs: Needs, tokens: float) -> float:
    return min(tokens * needs.activations.logits, needs.activations.most_logits or math.inf)


def _bucket(spec: Spec, sizes: Sizes) -> int:
    return _setting(spec, "reduce_bucket_size", sizes.reduce_bucket)


def _reducing(spec: Spec, sizes: Sizes) -> float:
    """A block's gradients, beside the copies that are made of a full bucket, or of a larger tensor, to reduce it."""
    itemsize, piece = _itemsize(spec), _largest_piece(spec, sizes)
    values = max(_bucket(spec, sizes), sizes.largest_trained_tensor)
    copies = values * itemsize + max(piece, values / spec.launch.ranks) * FP32 * (itemsize < FP32)
    if spec.zero.offload != "none" and spec.launch.device == "cuda":  # the sum so far comes up from the host
        copies += piece * FP32 + min(piece, NORM_AT_ONCE) * FP64
    # A head that is tied to the embedding has its gradient at the start of the pass, and holds it to the end.
    return (sizes.largest_trained_block + sizes.shared_trained) * itemsize + copies


def _largest_piece(spec: Spec, sizes: Sizes) -> float:
    """Of a tensor that trains, on one rank. Before stage 3, a tensor may lie whole in a rank's share."""
    if spec.zero.stage == 3:
        return sizes.largest_trained_tensor / spec.launch.ranks
    return min(sizes.largest_trained_tensor, sizes.trainable / spec.launch.ranks)


def _other_moments(spec: Spec, needs: Needs, held: float, validation_load: int) -> Breakdown:
    """All that the device holds in each."""
    sizes, each, on_gpus = needs.sizes, needs.activations, spec.launch.device == "cuda"
    bucket = _bucket(spec, sizes) * _itemsize(spec)
    in_flight = _in_flight(spec, sizes)
    running = held + bucket + in_flight * (float(spec.zero.resident) < 1)
    evaluating = validation_load * each.evaluation + each.fixed_checkpointed + _logits(needs, validation_load)
    # Before step 1 the optimizer has no moments, nothing is resident, and every model is still there.
    early, offloaded = _held(spec.but(train=spec.train.but(optimizer="sgd"), zero=spec.zero.but(resident=False)), sizes)
    loaded = sum(early.values()) + sum(offloaded.values()) * (not on_gpus)
    return {
        "optimizer_step": held + bucket + _updating(spec, sizes),
        "warm_up": loaded + bucket + max(in_flight + each.precompute, _loading(spec, sizes)),
        "evaluation": running + evaluating,
        "sampling": running + each.sampling,
        "export": held + bucket + (2 * sizes.largest_trained_tensor * FP32 if on_gpus else _export(spec, sizes)),
    }


def _loading(spec: Spec, sizes: Sizes) -> float:
    """Each tensor is whole on every rank before it is cut."""
    return sizes.largest_tensor * _itemsize(spec)


def _updating(spec: Spec, sizes: Sizes) -> float:
    """The most of: a slice of the gradients in fp32, one gradient in fp64 for its norm, and the search for overflow."""
    if spec.zero.offload != "none":
        return 0
    own, largest = sizes.trainable / spec.launch.ranks, _largest_piece(spec, sizes)
    group = _setting(spec, "sub_group_size", sizes.optimizer_slice) + largest  # it ends with a whole tensor
    stepped = min(own, group) if spec.zero.stage == 3 else own
    return max(stepped * FP32, largest * FP64, own * (FP32 + 1) * (spec.train.precision == "fp16"))


def _in_flight(spec: Spec, sizes: Sizes) -> float:
    """DeepSpeed prefetches whole tensors until it has passed its limit, and copies what arrives out of a buffer."""
    if not _gathers(spec):
        return 0
    itemsize, is_copied = _itemsize(spec), spec.launch.ranks > 1
    in_blocks = sizes.packed_itemsize or itemsize
    block, tensor = sizes.largest_block * in_blocks, sizes.largest_inside_blocks * in_blocks
    outside = sizes.largest_outside_blocks * itemsize
    limit = _setting(spec, "stage3_max_live_parameters", sizes.gathered)
    prefetch = min(limit, _setting(spec, "stage3_prefetch_bucket_size", sizes.largest_block)) * in_blocks
    live = max(limit * in_blocks, block + outside) + tensor
    among_blocks = live + (max(block, prefetch) + tensor) * is_copied
    return max(among_blocks, 2 * block + outside * (1 + is_copied))


def _gathers(spec: Spec) -> bool:
    """A single rank uses its slices as they lie, unless they lie on the host."""
    return spec.zero.stage == 3 and (spec.launch.ranks > 1 or spec.zero.offload == "all")


def _export(spec: Spec, sizes: Sizes) -> float:
    """One tensor at a time: gathered or read, in fp32, and cast. An adapter is collected whole."""
    largest = sizes.largest_tensor if spec.export.merge or not spec.lora else sizes.largest_trained_tensor
    return (2 * largest + sizes.trainable * bool(spec.lora)) * FP32


def _resident_bytes(spec: Spec, sizes: Sizes) -> float:
    """What it adds to keep all weights whole. A frozen one then needs no slice beside it."""
    return weight_bytes(spec, sizes) - sizes.frozen_bytes / spec.launch.ranks * (spec.zero.offload != "all")


def _setting(spec: Spec, name: str, ours: int) -> int:
    return getattr(spec.zero.deepspeed.zero_optimization, name) or ours


def _itemsize(spec: Spec) -> int:
    return PRECISIONS[spec.train.precision].itemsize


def _sum(first: Breakdown, second: Breakdown) -> Breakdown:
    return first | {part: first.get(part, 0) + size for part, size in second.items()}
