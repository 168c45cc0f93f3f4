"""A stored transformers model as a sequence classifier, which gets a new head unless it has one."""

import json
from pathlib import Path
from typing import Any

import torch

from zlaunch.models.pretrained import Pretrained
from zlaunch.models.side_files import amend_config

_HEAD_STD = 0.02


class Classifier(Pretrained):
    """Its config names the labels. A result has them, and lacks the head that the new one replaces."""

    @property
    def head_modules(self) -> list[str]:
        """The outermost modules of the head. A LoRA trains them whole."""
        body = f"{self.module.base_model_prefix}."
        depths = {name: 2 if name.startswith(body) else 1 for name in self.shapes if name in self.head_names}
        return list(dict.fromkeys(".".join(name.split(".")[:depth]) for name, depth in depths.items()))

    @property
    def label_settings(self) -> dict[str, Any]:
        """The keys of its config that its base lacks, as `from_pretrained` takes them."""
        keys = ("id2label", "label2id", "pad_token_id", "problem_type")
        return {key: value for key in keys if (value := getattr(self._config, key, None)) is not None}

    def amend_settings(self, folder: Path, precision: str) -> None:
        super().amend_settings(folder, precision)
        stored = json.loads((folder / "config.json").read_bytes())
        counts = {key: self._config.num_labels for key in ("num_labels", "_num_labels") if key in stored}
        padding = {"pad_token_id": getattr(self._config.get_text_config(), "pad_token_id", None)}
        amend_config(folder, **self.label_settings | counts | padding, architectures=[type(self.module).__name__])

    def _initialize_missing(self) -> list[str]:
        # BERT pools inside its body, and its class for masked tokens saves no pooler.
        self.head_names |= {name for name in self._missing() if ".pooler." in name}
        head = {self._tensors[name]: self._tensors[name].dtype for name in self._missing() if name in self.head_names}
        for weight in head:  # In 16 bits, the same seed would give other values.
            weight.data = torch.zeros(weight.shape)
        missing = super()._initialize_missing()
        for weight, dtype in head.items():
            if weight.ndim == 2 and not weight.any():  # Some classes initialize a head only with the whole model.
                torch.nn.init.normal_(weight, std=_HEAD_STD)
            weight.data = weight.data.to(dtype)
        if head:
            self._drop_former_head()
        return missing

    def _drop_former_head(self) -> None:
        body = f"{self.module.base_model_prefix}."
        has_prefix = any(key.startswith(body) for key in self.source.layout)
        for key in list(self._naming.unused):
            if "pooler." in key or "lm_head." in key or (has_prefix and not key.startswith(body)):
                self._naming.unused.remove(key)
                del self.source.layout[key]
