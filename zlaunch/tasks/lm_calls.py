"""Calling any causal language model: its inputs, its loss and its answers."""

from typing import Any

import torch
from transformers import PreTrainedModel

from zlaunch.tasks.reader import position_limit


def token_losses(model: PreTrainedModel, inputs: dict[str, Any], trained: torch.Tensor) -> torch.Tensor:
    """The fp32 cross-entropy of each `trained` token, row after row.

    The model runs its own forward, with whatever scaling or capping it applies to logits, but its head is given
    only the positions that predict a target. No labels go in, so a router's auxiliary loss is off.
    """
    predicts = trained.roll(-1, dims=1)  # the first token is never trained, so nothing wraps around
    narrowed = False

    def narrow(_head: torch.nn.Module, hidden: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
        nonlocal narrowed
        narrowed = len(hidden) == 1 and hidden[0].shape[:-1] == predicts.shape
        return (hidden[0][predicts][None],) if narrowed else hidden

    head = model.get_output_embeddings() or torch.nn.Identity()
    with head.register_forward_pre_hook(narrow, prepend=True):
        logits = model(**inputs, use_cache=False, return_dict=True).logits
    logits = logits[0] if narrowed else logits[predicts]
    return torch.nn.functional.cross_entropy(logits.float(), inputs["input_ids"][trained], reduction="none")


def padded(rows: list[list[Any]], value: float, device: torch.device, side: str = "right") -> torch.Tensor:
    tensors = [torch.tensor(row) for row in rows]
    return torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_value=value, padding_side=side).to(device)


def text_inputs(rows: list[list[int]], padding: int, device: torch.device, side: str = "right") -> dict[str, Any]:
    present = [[1] * len(row) for row in rows]
    return {"input_ids": padded(rows, padding, device, side), "attention_mask": padded(present, 0, device, side)}


def stop_tokens(model: PreTrainedModel) -> list[int]:
    own = model.generation_config.eos_token_id
    return own if isinstance(own, list) else [] if own is None else [own]


def generate(model: PreTrainedModel, inputs: dict[str, Any], eos: int, most_tokens: int) -> list[list[int]]:
    length = inputs["input_ids"].shape[1]
    output = model.generate(
        **inputs,
        max_new_tokens=min(most_tokens, position_limit(model.config) - length),
        do_sample=False,
        eos_token_id=[eos, *stop_tokens(model)],
        pad_token_id=eos,
        # A rank that finished first would leave the others waiting for its share of the weights.
        synced_gpus=torch.distributed.is_initialized(),
    )
    return output[:, length:].tolist()
