"""Fine-tune under DeepSpeed ZeRO-3 from one YAML spec, and end with a model that loads.

The names in `__all__` are for your own tasks and scripts; docs/own-code.md describes them.
"""

import pkgutil
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from zlaunch.api import Answer, Batch, CustomTask, Runner, measure
    from zlaunch.errors import ZlaunchError
    from zlaunch.job.from_python import train
    from zlaunch.models.bases import load_pipeline
    from zlaunch.training.session import Session

__version__ = "0.8.0"
__all__ = ["Answer", "Batch", "CustomTask", "Runner", "Session", "ZlaunchError", "load_pipeline", "measure", "train"]
_MODULES = {
    "Session": "training.session",
    "ZlaunchError": "errors",
    "load_pipeline": "models.bases",
    "train": "job.from_python",
}


def __getattr__(name: str) -> Any:
    """Imports the public names on first use. Most need torch, which `--help` and spec errors must not wait for."""
    if name not in __all__:
        raise AttributeError(f"module 'zlaunch' has no attribute {name!r}")
    return pkgutil.resolve_name(f"zlaunch.{_MODULES.get(name, 'api')}:{name}")
