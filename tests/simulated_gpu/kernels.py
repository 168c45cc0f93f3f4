"""Gives the device every kernel of the CPU, and stands in for those that only CUDA has, with their limits."""

import sys
from types import ModuleType

import torch

from tests.simulated_gpu.cuda import capability
from tests.simulated_gpu.native import library

aten = torch.ops.aten
_cpu_flash = aten._scaled_dot_product_flash_attention_for_cpu
_cpu_flash_backward = aten._scaled_dot_product_flash_attention_for_cpu_backward
_math_attention = torch.nn.functional.scaled_dot_product_attention
_kernels = torch.library.Library("aten", "IMPL", "CUDA")  # they stay registered as long as this lives


def on_host(value, writes=False):
    """The same memory as CPU tensors. What is computed from those takes none of the device's."""
    if isinstance(value, list):
        return [on_host(item, writes) for item in value]
    if torch.is_tensor(value) and value.is_cuda:
        return torch.ops.simulated_gpu.on_host(value.detach(), writes)
    return value


def _has_flash(query):
    width = query.shape[-1]
    return capability() >= (8, 0) and query.dtype in (torch.float16, torch.bfloat16) and width <= 256


def _rows(bounds, *tensors):
    """Each row's part of each tensor, in fp32 and laid out as for plain attention."""
    assert bounds.is_cuda and bounds.dtype == torch.int32, "cu_seqlens must be int32, on the GPU"
    lengths = on_host(bounds).diff().tolist()
    return zip(*(on_host(tensor).float().transpose(0, 1)[None].split(lengths, 2) for tensor in tensors), strict=True)


def _joined(parts):
    return torch.cat(parts, 2)[0].transpose(0, 1)


def _uploaded(values, like):
    return like.new_empty(values.shape).copy_(values, non_blocking=True)


def _masking(length, is_causal, window_size_left=None, window_size_right=None, scale=None, **_):
    """The mask, as keyword arguments of the CPU's kernel. A window of -1 has no end."""
    left = length if window_size_left in (None, -1) else window_size_left
    right = 0 if is_causal else length if window_size_right in (None, -1) else window_size_right
    if left >= length and right == 0:
        return {"dropout_p": 0.0, "is_causal": True, "scale": scale}
    seen = torch.ones(length, length, dtype=torch.bool).tril(right).triu(-left)
    return {"dropout_p": 0.0, "is_causal": False, "scale": scale, "attn_mask": torch.where(seen, 0.0, -torch.inf)}


def _varlen(query, key, value, bounds, _key_bounds, longest, _longest_key, dropout, is_causal, _debug, **options):
    assert _has_flash(query) and query.shape[-1] % 8 == 0, "flash attention does not take this type, width or GPU"
    assert not dropout and longest >= on_host(bounds).diff().max()
    rows = _rows(bounds, query, key, value)
    results = [_cpu_flash(*row, **_masking(row[0].shape[2], is_causal, **options)) for row in rows]
    output, logsumexp = map(_joined, zip(*results, strict=True))
    unused = [query.new_empty(0) for _ in range(3)]
    return _uploaded(output, query), _uploaded(logsumexp.T, query.new_empty(0, dtype=torch.float32)), *unused


def _varlen_backward(gradient, query, key, value, output, logsumexp, bounds, *rest, **options):
    _key_bounds, _longest, _longest_key, _dropout, is_causal, *_random_state = rest
    # The real kernel adds the queries' gradient up in fp32, and has those of keys and values for every query head.
    workspace = [torch.empty_like(query, dtype=torch.float32)]
    if key.shape != query.shape:
        workspace += [torch.empty_like(query), torch.empty_like(query)]
    rows = _rows(bounds, gradient, query, key, value, output, logsumexp.T)
    results = [_cpu_flash_backward(*row, **_masking(row[0].shape[2], is_causal, **options)) for row in rows]
    return tuple(_uploaded(_joined(parts), query) for parts in zip(*results, strict=True))


def _efficient(query, key, value, bias, with_logsumexp, dropout_p=0.0, is_causal=False, scale=None):
    """The memory-efficient kernel, with its checks of the layout. It pads the logsumexp to a multiple of 32."""
    assert with_logsumexp and query.shape[:2] == key.shape[:2] and query.dtype == key.dtype == value.dtype
    for tensor in (query, key, value, *(() if bias is None else (bias,))):
        assert tensor.stride(3) == 1 and not any(step % 8 for step in (*tensor.stride()[:3], tensor.storage_offset()))
    assert bias is None or (bias.shape == (*query.shape[:3], key.shape[2]) and bias.dtype == query.dtype)
    output, logsumexp = _cpu_flash(
        *on_host([query, key, value]), dropout_p, is_causal, attn_mask=on_host(bias), scale=scale
    )
    padded = torch.nn.functional.pad(logsumexp, (0, -query.shape[2] % 32), value=torch.inf)
    unused = query.new_empty(0, dtype=torch.float32)
    return _uploaded(output.transpose(1, 2), query).transpose(1, 2), _uploaded(padded, unused), unused, unused.clone()


def _autocast(tensor):
    is_cast = tensor is not None and tensor.is_floating_point()
    return tensor.to(torch.get_autocast_dtype("cuda")) if is_cast else tensor


def _attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, enable_gqa=False):
    """As torch chooses: shared key heads need flash attention, or else the math kernel, which keeps every score."""
    if query.is_cuda and torch.is_autocast_enabled("cuda"):
        query, key, value, attn_mask = (_autocast(tensor) for tensor in (query, key, value, attn_mask))
    is_fused = query.is_cuda and not dropout_p and query.ndim == 4 and query.shape[-1] == value.shape[-1]
    if is_fused and key.shape[1] != query.shape[1]:
        is_fused = enable_gqa and _has_flash(query) and attn_mask is None
    if not is_fused or (attn_mask is not None and attn_mask.requires_grad):
        return _math_attention(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.full_like(attn_mask, -torch.inf, dtype=query.dtype).masked_fill_(attn_mask, 0)
    return _cpu_flash(query, key, value, 0.0, is_causal, attn_mask=attn_mask, scale=scale)[0]


def _softmax(values, dim, widens):
    """On CUDA alone, fp16 may go in and fp32 come out."""
    result = values.new_empty(values.shape, dtype=torch.float32 if widens else values.dtype)
    on_host(result, writes=True).copy_(on_host(values).softmax(dim, dtype=result.dtype))
    return result


def _softmax_backward(gradient, output, dim, dtype):
    values = aten._softmax_backward_data(on_host(gradient), on_host(output), dim, output.dtype)
    return _uploaded(values, output.new_empty(0, dtype=dtype))


def _histogram(values, *settings):
    """On CUDA alone, it counts integers."""
    return _uploaded(torch.histc(on_host(values).float(), *settings), values)


def install():
    stand_ins = {
        "aten::_flash_attention_forward": _varlen,
        "aten::_flash_attention_backward": _varlen_backward,
        "aten::_scaled_dot_product_efficient_attention": _efficient,
        "aten::_softmax": _softmax,
        "aten::_softmax_backward_data": _softmax_backward,
        "aten::histc": _histogram,
    }
    for name, kernel in stand_ins.items():
        _kernels.impl(name.removeprefix("aten::"), kernel)
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    choosing_a_backend = ("aten::copy_", "aten::convolution", "aten::convolution_backward")
    for name in torch._C._dispatch_get_all_op_names():
        is_wanted = name.startswith("aten::") and (has_kernel(name, "CPU") or name in choosing_a_backend)
        # CUDA has a kernel for a whole list of tensors, where the CPU has a loop.
        is_wanted |= name.startswith("aten::_foreach_") and not name.endswith("out")
        if is_wanted and not has_kernel(name, "CUDA"):
            library.use_cpu_kernel(name.encode())
    torch.nn.functional.scaled_dot_product_attention = _attention
    sys.modules["bitsandbytes.backends.cuda.ops"] = ModuleType("ops")  # so that its own are never registered
    for name in ("quantize_4bit", "dequantize_4bit", "optimizer_update_8bit_blockwise"):
        library.use_cpu_kernel(f"bitsandbytes::{name}".encode())
