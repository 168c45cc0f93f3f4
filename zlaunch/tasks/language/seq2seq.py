"""What an encoder-decoder does otherwise than a causal model: its losses, and the settings that it can't train with."""

import math
from typing import Any

import torch
from peft.utils import ModulesToSaveWrapper
from torch import nn

from zlaunch.adapters.methods import adapter_layers
from zlaunch.data.batches import Examples
from zlaunch.errors import UsageError
from zlaunch.models.pretrained import Pretrained
from zlaunch.spec import Spec
from zlaunch.tasks.base import CPU
from zlaunch.tasks.language.loss import ExtraInputs, TokenLosses
from zlaunch.tasks.language.model import logits_of, padded, text_inputs

_NO_LABEL = -100


class Seq2SeqLosses(TokenLosses):
    """The encoder reads each row up to its first trained token, and the decoder predicts the rest."""

    def __call__(
        self, rows: list[list[int]], trained: list[list[bool]], device: torch.device, extra: ExtraInputs = lambda _: {}
    ) -> torch.Tensor:
        starts = [marks.index(True) for marks in trained]
        inputs = text_inputs([row[:start] for row, start in zip(rows, starts, strict=True)], self.padding, device)
        labels = padded([row[start:] for row, start in zip(rows, starts, strict=True)], _NO_LABEL, CPU)
        places = (labels.flatten() != _NO_LABEL).nonzero()[:, 0].to(device, non_blocking=True)
        # Each class makes its decoder's inputs from the labels in its own way. Its loss is a mean, and goes unused.
        inputs["labels"] = labels = labels.to(device, non_blocking=True)
        logits = logits_of(self.model, inputs).flatten(0, 1)
        return self.score(logits.index_select(0, places), labels.flatten()[places])

    def trial(self, examples: Examples, rows: list[list[int]]) -> torch.Tensor:
        """A pass for the plan. A micro-batch may hold both the longest prompt and the longest answer."""
        sides = (examples.sizes - examples.targets, examples.targets)
        source, target = (side.max() / examples.sizes.max() for side in sides)
        marks = [[False] * math.ceil(len(row) * source) + [True] * math.ceil(len(row) * target) for row in rows]
        return self([[0] * len(row) for row in marks], marks, CPU)


def check_encoder_decoder(spec: Spec, base: Pretrained) -> None:
    """Refuses what would go wrong in training an encoder-decoder, for text or for labels."""
    model = base.module
    if spec.train.precision == "fp16" and hasattr(model.config, "relative_attention_num_buckets"):
        raise UsageError(
            "T5's activations overflow in fp16. Write bf16, or fp32 on a GPU that has none.", "train.precision"
        )
    # peft would change one use of the embedding, or one that never runs.
    whole = {name: one.original_module for name, one in model.named_modules() if isinstance(one, ModulesToSaveWrapper)}
    adapted = {name: layer.get_base_layer() for name, layer in adapter_layers(model).items()}
    for name, module in (whole | adapted).items():
        if (name in whole or isinstance(module, nn.Embedding)) and _has_shared_weight(module, base):
            key = "lora.targets" if name in adapted else "model.add_tokens" if spec.model.add_tokens else "lora"
            raise UsageError(
                f"a LoRA can't train {name}, whose weight the encoder and the decoder share. Fine-tune in full.", key
            )


def _has_shared_weight(module: Any, base: Pretrained) -> bool:
    stored = filter(base.has_tensor, module.parameters())
    return any(len(base.aliases_of(base.name_of(weight))) > 1 for weight in stored)
