"""The frozen model that some objectives, such as DPO's, compare with."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import cast

import torch
from peft import PeftModel
from torch import nn

from zlaunch.adapters.methods import METHODS
from zlaunch.api import Batch
from zlaunch.models.component import Snapshot
from zlaunch.tasks.language.base import LanguageTask
from zlaunch.tasks.language.export import COMPONENT
from zlaunch.tasks.language.model import unloaded

REFERENCE = "reference"  # the component of a full fine-tune's frozen copy


class Reference:
    """The task's model as it was before step 1. A full fine-tune gets a frozen copy; a LoRA shares its base.

    Make it in the task's `__init__`, after that of `LanguageTask`.
    """

    def __init__(self, task: LanguageTask) -> None:
        self._task = task
        self._initial_adapter: Snapshot | None = None
        disable_base_dropout(task.model)
        if not task.spec.lora:
            task.described["Reference"] = "a frozen copy of the model"
            task.components[REFERENCE] = unloaded(task.spec, task.tokenization, task.has_images).component()
            task.components[REFERENCE].module.requires_grad_(False)
        elif task.spec.train.reference == "init":
            task.described["Reference"] = "the base model, with a frozen copy of lora.init"
            self._initial_adapter = Snapshot(task.components[COMPONENT], task.dtype)
        else:
            task.described["Reference"] = "the base model, with the LoRA off"

    @torch.no_grad()
    def token_losses(self, batch: Batch, device: torch.device) -> torch.Tensor:
        """The reference's counterpart of `LanguageTask.token_losses`, with no gradients."""
        task = self._task
        if not task.spec.lora:
            return task.token_scores(batch, device, model=task.components[REFERENCE].module)
        if self._initial_adapter:
            with self._initial_adapter.swapped_in(), _without_dropout(task.model):
                return task.token_losses(batch, device)
        with cast(PeftModel, task.components[COMPONENT].module).disable_adapter():
            return task.token_losses(batch, device)


def disable_base_dropout(model: nn.Module) -> None:
    """Turns the base model's dropout off, since its noise would count as a difference from the reference."""
    for name, module in model.named_modules():
        if isinstance(module, nn.Dropout) and not any(method.dropout_key in name for method in METHODS.values()):
            module.p = 0.0
        for rate, value in vars(module).items():
            if isinstance(value, float) and re.search("dropout|pdrop|layerdrop", rate):
                setattr(module, rate, 0.0)


@contextmanager
def _without_dropout(model: nn.Module) -> Iterator[None]:
    """Turns `lora.dropout` off inside, since it is for the adapter that trains."""
    active = [module for module in model.modules() if isinstance(module, nn.Dropout) and module.training]
    for module in active:
        module.eval()
    try:
        yield
    finally:
        for module in active:
            module.train()
