"""Calling any causal language model: its inputs, with or without images, its logits and its answers.

In a job with images, every micro-batch runs the vision tower, or ranks would wait for each other.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from transformers import PreTrainedModel

from zlaunch.data.batches import Examples
from zlaunch.data.cells import BadRow
from zlaunch.data.text.vision import Vision, open_image
from zlaunch.errors import ZlaunchError
from zlaunch.tasks.language.tokenizer import position_limit, stop_tokens


def logits_of(model: PreTrainedModel, inputs: dict[str, Any]) -> torch.Tensor:
    return model(**inputs, use_cache=False, return_dict=True).logits


def padded(rows: list[list[Any]], value: float, device: torch.device, side: str = "right") -> torch.Tensor:
    tensors = [torch.tensor(row) for row in rows]
    whole = torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_value=value, padding_side=side)
    return whole.to(device, non_blocking=True)


def text_inputs(rows: list[list[int]], padding: int, device: torch.device, side: str = "right") -> dict[str, Any]:
    present = [[1] * len(row) for row in rows]
    return {"input_ids": padded(rows, padding, device, side), "attention_mask": padded(present, 0, device, side)}


def generate(model: PreTrainedModel, inputs: dict[str, Any], eos: int, most_tokens: int) -> list[list[int]]:
    """The new tokens of each row, decoded greedily."""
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


def with_images(examples: Examples, vision: Vision) -> Examples:
    """These examples, with `processed` in each batch: the processor's output for the rows with images, now first."""
    return replace(examples, load=partial(_load_with_images, examples, vision))


def image_inputs(processed: dict[str, Any], tokens: torch.Tensor, dtype: torch.dtype) -> dict[str, Any]:
    """The processor's tensors, for the model. Those with a value for each token are fitted to `tokens`."""
    inputs = {}
    for name, value in processed.items():
        if torch.is_tensor(value) and name not in ("input_ids", "attention_mask"):
            if value.shape == processed["input_ids"].shape and "token" in name:
                value = torch.nn.functional.pad(
                    value, (0, tokens.shape[1] - value.shape[1], 0, len(tokens) - len(value))
                )
            inputs[name] = value.to(tokens.device, dtype if value.is_floating_point() else None, non_blocking=True)
    return inputs


def _load_with_images(examples: Examples, vision: Vision, rows: list[int], step: int) -> dict[str, Any]:
    batch = examples.load(rows, step)
    order = sorted(range(len(rows)), key=lambda index: not batch["images"][index])
    batch = {name: [values[index] for index in order] for name, values in batch.items()}
    count = sum(map(bool, batch["images"]))
    if not count:  # An extra row then runs the vision tower, and has nothing to train on.
        (tokens,) = vision.stand_in["input_ids"].tolist()
        extra = {"tokens": tokens, "trained": [False] * len(tokens), "lengths": [len(tokens)], "targets": 0}
        return {name: [value, *batch[name]] for name, value in extra.items()} | {"processed": vision.stand_in}
    try:
        processed = vision.inputs(
            batch["text"][:count], [list(map(open_image, files)) for files in batch["images"][:count]]
        )
    except BadRow as error:
        raise ZlaunchError(f"{error} Put it back; the same command then continues.") from error
    masked = zip(processed["input_ids"], processed["attention_mask"], strict=True)
    prompts = [row[mask.bool()].tolist() for row, mask in masked]
    for where, tokens, prompt in zip(batch["where"], batch["tokens"], prompts, strict=False):
        if prompt[: len(tokens)] != tokens[: len(prompt)]:
            raise ZlaunchError(f"{where}: an image has changed since the run began. Put it back.")
    return batch | {"processed": processed}
