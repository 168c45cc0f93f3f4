"""Says what any saved model or checkpoint is, and makes a loadable one of it. One process, no GPU, inputs untouched."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ExportOptions:
    """The flags of `zlaunch export`. `zlaunch sample` has `base` and `trust_remote_code` too."""

    merge: bool = False
    base: str | None = None
    dtype: str = "auto"
    alpha: float | None = None
    trust_remote_code: bool = False
    no_ema: bool = False
    comfyui: bool = False
