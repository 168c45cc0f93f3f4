"""A stored transformers model as a sequence classifier, which gets a new head unless it has one."""

import json
import re
from pathlib import Path
from typing import Any

import torch

from zlaunch.files import write_json
from zlaunch.models.pretrained import Pretrained
from zlaunch.models.side_files import amend_config
from zlaunch.tensors.reader import WeightLayout

ONE_LABEL = "LABEL_0"  # what transformers calls the output of a reward model
INNER_PADDING = "text_pad_token_id"  # its key in the `auto_mapping` of an adapter_config.json
_HEAD_STD = 0.02
_LAST_LAYER = re.compile(r"(base_model\.model\.)?(score|classifier|(classifier|classification_head)\.out_proj)\.weight")


def outputs_of(layout: WeightLayout) -> int:
    """How many outputs the classification head among a model's or an adapter's tensors has. 0 if there is none."""
    return next((info.shape[0] for key, info in layout.items() if _LAST_LAYER.fullmatch(key)), 0)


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

    @property
    def inner_padding(self) -> int | None:
        """The padding token of a config that is inside the model's, which `from_pretrained` can't be given."""
        text = self._config.get_text_config()
        return None if text is self._config else getattr(text, "pad_token_id", None)

    @property
    def padding_lines(self) -> list[str]:
        """The Python that gives it to `base`."""
        token = self.inner_padding
        return [] if token is None else [f"base.config.get_text_config().pad_token_id = {token}"]

    def amend_settings(self, folder: Path, precision: str) -> None:
        super().amend_settings(folder, precision)
        stored = json.loads((folder / "config.json").read_bytes())
        counts = {key: self._config.num_labels for key in ("num_labels", "_num_labels") if key in stored}
        padding = {"pad_token_id": getattr(self._config.get_text_config(), "pad_token_id", None)}
        amend_config(folder, **self.label_settings | counts | padding, architectures=[type(self.module).__name__])
        amended = json.loads((folder / "config.json").read_bytes())
        if "text_config" in amended:  # The model pools by this one, which its base may have left out.
            write_json(folder / "config.json", amended | {"text_config": amended["text_config"] | padding})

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
