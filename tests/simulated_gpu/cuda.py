"""`torch.cuda`, for the cards that the environment describes."""

import os
from types import SimpleNamespace

import torch

from tests.simulated_gpu import streams
from tests.simulated_gpu.native import counts, library


def capability(device=None):
    major, minor = os.environ.get("SIMULATED_GPU_CAPABILITY", "9.0").split(".")
    return int(major), int(minor)


def _bytes(name, default=0):
    return int(float(os.environ.get(f"SIMULATED_GPU_{name}", default)))


def _device_count():
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return int(os.environ["SIMULATED_GPUS"]) if visible is None else len(list(filter(None, visible.split(","))))


def _index(device):
    number = device if isinstance(device, int | None) else torch.device(device).index
    return library.swap_device(-1) if number is None else number


def _set_device(device):
    if _index(device) >= _device_count():
        raise RuntimeError("CUDA error: invalid device ordinal")
    library.swap_device(_index(device))


def _properties(device=None):
    major, minor = capability()
    return SimpleNamespace(
        name="Simulated GPU",
        uuid=f"simulated-{_index(device)}",
        major=major,
        minor=minor,
        total_memory=_bytes("BYTES", 80e9),
        multi_processor_count=132,
        memory_clock_rate=2619000,
        memory_bus_width=5120,
    )


def _free_and_total(device=None):
    total = _properties().total_memory
    return total - _bytes("TAKEN_BYTES") - _bytes("RUNTIME_BYTES") - counts.bytes, total


def _reset_peak(device=None):
    counts.peak_bytes = counts.bytes


def _doing_nothing(*names):
    """Each is a function of its own, since torch._dynamo keeps its rules by function."""
    return {name: lambda *_, **__: None for name in names}


def _deep_copies_on_device(stock):
    """A CPU build can't make a "cuda" storage by itself."""

    def deep_copy(tensor, memo):
        return tensor.detach().clone().requires_grad_(tensor.requires_grad) if tensor.is_cuda else stock(tensor, memo)

    return deep_copy


def install():
    vars(torch.cuda).update(
        _doing_nothing("_lazy_init", "init", "empty_cache", "manual_seed", "manual_seed_all"),
        is_available=lambda: _device_count() > 0,
        is_initialized=lambda: counts.allocations > 0,
        is_current_stream_capturing=lambda: False,
        is_bf16_supported=lambda *_, **__: capability() >= (8, 0),
        device_count=_device_count,
        current_device=lambda: library.swap_device(-1),
        set_device=_set_device,
        _exchange_device=library.swap_device,
        _maybe_exchange_device=library.swap_device,
        get_device_properties=_properties,
        get_device_name=lambda device=None: _properties().name,
        get_device_capability=capability,
        Stream=streams.Stream,
        Event=streams.Event,
        current_stream=streams.current_stream,
        default_stream=streams.default_stream,
        stream=streams.stream,
        synchronize=streams.synchronize,
        # Its kernels draw from the CPU's generator.
        get_rng_state=lambda device=None: torch.get_rng_state(),
        set_rng_state=lambda state, device=None: torch.set_rng_state(state),
        mem_get_info=_free_and_total,
        memory_stats=lambda device=None: {},
        memory_allocated=lambda device=None: counts.bytes,
        memory_reserved=lambda device=None: counts.bytes,
        max_memory_allocated=lambda device=None: counts.peak_bytes,
        max_memory_reserved=lambda device=None: counts.peak_bytes,
        reset_peak_memory_stats=_reset_peak,
    )
    torch.cuda.random.get_rng_state_all = lambda: [torch.get_rng_state()]
    vars(torch.cuda.nvtx).update(_doing_nothing("range_push", "range_pop"))
    torch.Tensor.record_stream = lambda tensor, stream: None
    torch.Tensor.__deepcopy__ = _deep_copies_on_device(torch.Tensor.__deepcopy__)
