"""Fine-tune under DeepSpeed ZeRO-3 from one YAML spec, and end with a model that loads.

The names in `__all__` are for your own tasks and scripts; docs/own-code.md describes them.
"""

import pkgutil
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from zlaunch.script import Session
    from zlaunch.tasks.own.task import CustomTask
    from zlaunch.tasks.task import Batch, Runner

__version__ = "0.2.0"
__all__ = ["Batch", "CustomTask", "Runner", "Session"]

_HOMES = {"Batch": "tasks.task", "CustomTask": "tasks.own.task", "Runner": "tasks.task", "Session": "script"}


def __getattr__(name: str) -> Any:
    """They import torch, which `--help` and spec errors must not wait for."""
    if name not in _HOMES:
        raise AttributeError(f"module 'zlaunch' has no attribute {name!r}")
    return pkgutil.resolve_name(f"zlaunch.{_HOMES[name]}:{name}")
