"""A stored diffusers model: a denoiser or a VAE."""

from pathlib import Path
from typing import Any

import torch

from zlaunch.compat.huggingface import diffusers_fp32_modules
from zlaunch.weights.component import parameters_on_meta
from zlaunch.weights.naming import diffusers_naming
from zlaunch.weights.source import DIFFUSERS_FILES
from zlaunch.weights.stored import Stored


class DiffusersModel(Stored):
    FILES = DIFFUSERS_FILES

    def __init__(self, folder: Path, model_class: Any, dtype: torch.dtype) -> None:
        super().__init__(folder)
        self._class = model_class
        with parameters_on_meta():
            module = model_class.from_config(model_class.load_config(folder))
        naming = diffusers_naming(module, self._layout_for(module, torch.float32))
        self._adopt(module, naming, diffusers_fp32_modules(module), dtype)
        self._check_shapes()
        self._refuse_holes(self._missing())

    def rebuilt(self) -> "DiffusersModel":
        return DiffusersModel(self.folder, self._class, torch.float32)

    def load_weightless(self, folder: Path) -> tuple[Any, dict[str, Any]]:
        return self._class.from_pretrained(folder, device_map={"": "meta"}, output_loading_info=True)
