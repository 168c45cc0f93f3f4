"""The frozen reference model that an objective such as DPO compares the trained model with."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import cast

import torch
from peft import PeftModel
from torch import nn

from zlaunch.models.component import Snapshot
from zlaunch.tasks.language import model as causal_lm
from zlaunch.tasks.language.base import LanguageTask
from zlaunch.tasks.language.export import COMPONENT
from zlaunch.tasks.language.loss import TokenLosses

REFERENCE = "reference"  # the component of a full fine-tune's frozen copy


class Reference:
    """The task's model as it was before step 1. A full fine-tune gets a frozen copy; a LoRA shares its base."""

    def __init__(self, task: LanguageTask) -> None:
        self._task = task
        self._initial_adapter: Snapshot | None = None
        _disable_base_dropout(task.model)
        if not task.spec.lora:
            task.described["Reference"] = "a frozen copy of the model"
            task.components[REFERENCE] = causal_lm.unloaded(task.spec, task.tokenization, has_images=False).component()
            task.components[REFERENCE].module.requires_grad_(False)
        elif task.spec.train.reference == "init":
            task.described["Reference"] = "the base model, with a frozen copy of lora.init"
            self._initial_adapter = Snapshot(task.components[COMPONENT], task.dtype)
        else:
            task.described["Reference"] = "the base model, with the LoRA off"

    @contextmanager
    def token_losses(self) -> Iterator[TokenLosses]:
        """Yields the reference's counterpart of `LanguageTask.token_losses`. No gradients are kept inside."""
        task = self._task
        with torch.no_grad():
            if not task.spec.lora:
                yield replace(task.token_losses, model=task.components[REFERENCE].module)
            elif self._initial_adapter:
                with self._initial_adapter.swapped_in(), _without_dropout(task.model):
                    yield task.token_losses
            else:
                with cast(PeftModel, task.components[COMPONENT].module).disable_adapter():
                    yield task.token_losses


def _disable_base_dropout(model: nn.Module) -> None:
    """Dropout's noise would count as a difference from the reference."""
    for name, module in model.named_modules():
        if isinstance(module, nn.Dropout) and "lora_dropout" not in name:
            module.p = 0.0
        for rate, value in vars(module).items():
            if isinstance(value, float) and re.search("dropout|pdrop|layerdrop", rate):
                setattr(module, rate, 0.0)


@contextmanager
def _without_dropout(model: nn.Module) -> Iterator[None]:
    """`lora.dropout` is for the adapter that trains."""
    active = [module for module in model.modules() if isinstance(module, nn.Dropout) and module.training]
    for module in active:
        module.eval()
    try:
        yield
    finally:
        for module in active:
            module.train()
