"""Fine-tune under DeepSpeed ZeRO-3 from one YAML spec, and end with a model that loads.

The names in `__all__` are for your own tasks and scripts; docs/own-code.md describes them.
"""

import pkgutil
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from zlaunch.tasks.base import Batch, Runner
    from zlaunch.tasks.custom.task import CustomTask
    from zlaunch.training.session import Session

__version__ = "0.2.0"
__all__ = ["Batch", "CustomTask", "Runner", "Session"]

_HOMES = {
    "Batch": "tasks.base",
    "CustomTask": "tasks.custom.task",
    "Runner": "tasks.base",
    "Session": "training.session",
}


def __getattr__(name: str) -> Any:
    """They import torch, which `--help` and spec errors must not wait for."""
    if name not in _HOMES:
        raise AttributeError(f"module 'zlaunch' has no attribute {name!r}")
    return pkgutil.resolve_name(f"zlaunch.{_HOMES[name]}:{name}")
