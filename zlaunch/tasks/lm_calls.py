"""Calling any causal language model: its inputs, its logits and its answers."""

from typing import Any

import torch
from transformers import PreTrainedModel

from zlaunch.tasks.reader import position_limit, stop_tokens


def logits(model: PreTrainedModel, inputs: dict[str, Any]) -> torch.Tensor:
    return model(**inputs, use_cache=False, return_dict=True).logits


def padded(rows: list[list[Any]], value: float, device: torch.device, side: str = "right") -> torch.Tensor:
    tensors = [torch.tensor(row) for row in rows]
    whole = torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_value=value, padding_side=side)
    return whole.to(device, non_blocking=True)


def text_inputs(rows: list[list[int]], padding: int, device: torch.device, side: str = "right") -> dict[str, Any]:
    present = [[1] * len(row) for row in rows]
    return {"input_ids": padded(rows, padding, device, side), "attention_mask": padded(present, 0, device, side)}


def generate(model: PreTrainedModel, inputs: dict[str, Any], eos: int, most_tokens: int) -> list[list[int]]:
    length = inputs["input_ids"].shape[1]
    output = model.generate(
        **inputs,
        max_new_tokens=min(most_tokens, position_limit(model.config) - length),
        do_sample=False,
        eos_token_id=[eos, *stop_tokens(model.generation_config)],
        pad_token_id=eos,
        # A rank that finished first would leave the others waiting for its share of the weights.
        synced_gpus=torch.distributed.is_initialized(),
    )
    return output[:, length:].tolist()
