"""What a rank holds at its fullest, by part. Each term is a tensor that DeepSpeed, torch or zlaunch allocates."""

import math
from dataclasses import dataclass

from zlaunch.plan.hardware import Machine
from zlaunch.plan.needs import Needs
from zlaunch.plan.sizes import Sizes
from zlaunch.spec import Spec
from zlaunch.weights.tensors import PRECISIONS

FP32 = 4
PROCESS = 620_000_000  # Python with the libraries imported, as measured on a job with a tiny model
DIFFUSERS = 70_000_000  # likewise
HEAP_SLACK = 128 << 20  # freed, and not given back: the ranks' MALLOC_TRIM_THRESHOLD_
# Allowances, not measurements.
CUDA_ON_HOST = 1_500_000_000  # the CUDA libraries, in each rank
CUDA_CONTEXT = 600_000_000
NCCL_BUFFERS = 600_000_000
FRAGMENTATION = 0.05

MOMENTS = ("optimizer_step", "warm_up", "sampling", "export")

Parts = dict[str, float]


@dataclass(frozen=True)
class Memory:
    """In bytes. On CPU ranks, a rank's memory is part of the host's."""

    rank: dict[str, int]  # on its device
    host: dict[str, int]  # of one machine, for all its ranks
    room: int  # for a rank
    host_room: int | None
    on_gpus: bool
    knows_activations: bool
    load: int  # the tokens or pixels of the micro-batch that this is for

    @property
    def peak(self) -> int:
        return sum(self.rank.values())

    @property
    def in_a_pass(self) -> int:
        return sum(size for part, size in self.rank.items() if part not in MOMENTS)

    @property
    def host_peak(self) -> int:
        return sum(self.host.values())

    @property
    def fits(self) -> bool:
        return self.peak <= self.room and self.host_peak <= (self.host_room or math.inf)


def estimated(spec: Spec, needs: Needs, machine: Machine, load: int) -> Memory:
    """`spec` has no "auto". `load` is the tokens or pixels of a micro-batch."""
    on_gpus, processes = spec.launch.device == "cuda", int(spec.launch.processes)
    held, offloaded = _held(spec, needs.kept)
    process = PROCESS + DIFFUSERS * (spec.task == "diffusion")
    if not on_gpus:
        held = _sum(held, offloaded)
    rank = _sum(held, _in_a_pass(spec, needs, load))
    # The other moments reuse the memory of a pass. The fullest of them counts for what it needs beyond that.
    moment, most = max(_other_moments(spec, needs, sum(held.values())).items(), key=lambda item: item[1])
    if most > sum(rank.values()):
        rank[moment] = most - sum(rank.values())
    if on_gpus:
        slack = FRAGMENTATION * sum(rank.values())
        rank["runtime"] = CUDA_CONTEXT + NCCL_BUFFERS * (spec.launch.ranks > 1) + slack
        host = _sum(offloaded, {"runtime": process + CUDA_ON_HOST})
    else:
        rank["runtime"] = process + min(HEAP_SLACK, sum(rank.values()))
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
        knows_activations=not spec.is_own_code,
        load=load,
    )


def weight_bytes(spec: Spec, sizes: Sizes) -> float:
    return sizes.frozen_bytes + sizes.trainable * _itemsize(spec)


def state_copies(spec: Spec) -> int:
    """Of what trains, in fp32: the master weights, Adam's two moments and the moving average."""
    return 1 + 2 * (spec.train.optimizer == "adamw") + bool(spec.train.ema)


def resident_share(spec: Spec, sizes: Sizes, spare: float) -> bool | float:
    """Of the weights' bytes."""
    if spec.zero.stage < 3:
        return True
    if spec.zero.resident != "auto":
        return spec.zero.resident
    if spec.zero.offload == "all" or spec.is_own_code:  # whose activations are not known
        return False
    share = math.floor(100 * min(1, spare / max(1, _resident_bytes(spec, sizes)))) / 100
    return share if 0 < share < 1 else share >= 1


def _held(spec: Spec, sizes: Sizes) -> tuple[Parts, Parts]:
    """From step to step: on a rank's device, and offloaded."""
    stage, offload, itemsize = spec.zero.stage, spec.zero.offload, _itemsize(spec)
    own = sizes.trainable * FP32 / spec.launch.ranks  # its slice of one fp32 copy
    weights = weight_bytes(spec, sizes) / (spec.launch.ranks if stage == 3 else 1)
    # At stage 3, fp32 weights are their own master copy.
    optimizer = own * (state_copies(spec) - (stage == 3 and itemsize == FP32 and offload == "none"))
    gathered = float(spec.zero.resident) * _resident_bytes(spec, sizes) * _gathers(spec)
    device = {"weights": weights, "gradients": own, "optimizer": optimizer, "gathered": gathered}
    if offload == "none":
        offloaded: Parts = {}
    else:  # gradients add up in one buffer, and the optimizer reads them from another
        offloaded = {"weights": weights * (offload == "all"), "gradients": 2 * own, "optimizer": optimizer}
        device |= {"weights": weights - offloaded["weights"], "gradients": 0, "optimizer": 0}
    if stage == 1:  # whole, and in bf16 with a whole fp32 sum beside them
        device["gradients"] += sizes.trainable * itemsize
        device["gradients"] += (sizes.trainable * FP32 - own) * (spec.train.precision == "bf16" and offload == "none")
    return device, offloaded


def _in_a_pass(spec: Spec, needs: Needs, load: int) -> Parts:
    sizes, each, itemsize = needs.kept, needs.activations, _itemsize(spec)
    if spec.train.gradient_checkpointing and each.checkpointed is not None:
        activations = load * each.checkpointed + each.fixed_checkpointed
    else:
        activations = load * each.kept + each.fixed
    in_flight = _in_flight(spec, sizes) * (float(spec.zero.resident) < 1)
    bucket = _setting(spec, "reduce_bucket_size", sizes.reduce_bucket)
    # A block's gradients wait in the bucket, which is copied to be reduced. A larger tensor is reduced by itself.
    reducing = bucket + max(bucket + sizes.largest_trained_block, 2 * sizes.largest_trained_tensor)
    return {
        "gradients": reducing * itemsize,
        "gathered": in_flight + sizes.largest_block * itemsize * bool(sizes.packed),  # nf4 is unpacked for each use
        "activations": activations * (not spec.is_own_code),
        "logits": min(load * needs.trained_share * each.logits, each.most_logits or math.inf),
    }


def _other_moments(spec: Spec, needs: Needs, held: float) -> Parts:
    """All that the device holds in each."""
    sizes, ranks, on_gpus = needs.sizes, spec.launch.ranks, spec.launch.device == "cuda"
    own = sizes.trainable / ranks
    stepped = min(own, _setting(spec, "sub_group_size", sizes.optimizer_slice)) if spec.zero.stage == 3 else own
    in_flight = _in_flight(spec, sizes)
    # Before step 1 the optimizer has no moments, nothing is resident, and every model is still there.
    early, offloaded = _held(spec.but(train=spec.train.but(optimizer="sgd"), zero=spec.zero.but(resident=False)), sizes)
    loaded = sum(early.values()) + sum(offloaded.values()) * (not on_gpus)
    return {
        "optimizer_step": held + stepped * FP32 * (spec.zero.offload == "none"),
        "warm_up": loaded + in_flight + needs.activations.warm_up,
        "sampling": held + in_flight * (float(spec.zero.resident) < 1) + needs.activations.sampling,
        "export": held + (2 * sizes.largest_trained_tensor * FP32 if on_gpus else _export(spec, sizes)),
    }


def _in_flight(spec: Spec, sizes: Sizes) -> float:
    """The largest tensor, beside a block that runs and what arrives. A packed block's elements are bytes."""
    room = _setting(spec, "stage3_max_live_parameters", sizes.gathered) - sizes.largest_tensor - sizes.largest_block
    arriving = max(sizes.largest_block, min(_setting(spec, "stage3_prefetch_bucket_size", 0), room))
    blocks = (sizes.largest_block + arriving) * (1 if sizes.packed else _itemsize(spec))
    return (sizes.largest_tensor * _itemsize(spec) + blocks) * _gathers(spec)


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


def _sum(first: Parts, second: Parts) -> Parts:
    return first | {part: first.get(part, 0) + size for part, size in second.items()}
