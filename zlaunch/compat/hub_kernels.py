"""Keeps bitsandbytes from running code from the Hugging Face Hub. It needs no torch.

On a CPU with AVX-512 in bf16, merely importing bitsandbytes downloads a kernel and runs it. It has no switch for
that. Without the kernel it uses its own.
"""

from collections.abc import Callable
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any

from zlaunch.compat import wrap

OF_BITSANDBYTES = "kernels-community/quantization-bitsandbytes"


def withhold_from_bitsandbytes() -> None:
    if find_spec("bitsandbytes") and find_spec("kernels"):
        import kernels  # type: ignore[import-untyped]

        wrap(kernels, "get_kernel", _get_kernel)


def _get_kernel(stock: Callable[..., Any], repo_id: str, *args: Any, **kwargs: Any) -> Any:
    if repo_id == OF_BITSANDBYTES:  # An error would have it warn on every start.
        return SimpleNamespace(gemm_4bit_forward=None)
    return stock(repo_id, *args, **kwargs)
