"""Where the doctor writes: one temporary folder, which takes the libraries' caches too."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

from zlaunch.launch.signals import noting_signals

_CACHES = ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "PYTORCH_KERNEL_CACHE_PATH", "CUDA_CACHE_PATH")


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """A folder that is deleted however the block ends. Meanwhile the compilers cache in it, and the hub is off."""
    path = Path(tempfile.mkdtemp(prefix="zlaunch-doctor-")).resolve()
    try:
        variables = {name: str(path / name.lower()) for name in _CACHES}
        for folder in variables.values():
            Path(folder).mkdir()
        with patch.dict(os.environ, variables | {"HF_HUB_OFFLINE": "1"}):
            yield path
    finally:
        with noting_signals():  # it may hold gigabytes
            shutil.rmtree(path, ignore_errors=True)
