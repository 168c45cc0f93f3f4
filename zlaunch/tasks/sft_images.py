"""Micro-batches with images. Every one of them runs the vision tower, or ranks would wait for each other."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch

from zlaunch.data.batches import Examples
from zlaunch.data.cells import BadRow
from zlaunch.data.vision import Vision, open_image
from zlaunch.errors import ZlaunchError


def with_images(examples: Examples, vision: Vision) -> Examples:
    """Its batches also have `processed`: what the processor gives for their first rows, which have the images."""
    return replace(examples, load=partial(_load, examples, vision))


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


def _load(examples: Examples, vision: Vision, rows: list[int], step: int) -> dict[str, Any]:
    batch = examples.load(rows, step)
    order = sorted(range(len(rows)), key=lambda index: not batch["images"][index])
    batch = {name: [values[index] for index in order] for name, values in batch.items()}
    if not (count := sum(map(bool, batch["images"]))):
        processed = vision.stand_in  # a row of its own, with nothing to train on
        (tokens,) = processed["input_ids"].tolist()
        return {
            "tokens": [tokens, *batch["tokens"]],
            "trained": [[False] * len(tokens), *batch["trained"]],
            "processed": processed,
        }
    try:
        processed = vision.inputs(
            batch["text"][:count], [list(map(open_image, own)) for own in batch["images"][:count]]
        )
    except BadRow as error:
        raise ZlaunchError(f"{error} Put it back; the same command then continues.") from error
    padded = zip(processed["input_ids"], processed["attention_mask"], strict=True)
    prompts = [row[mask.bool()].tolist() for row, mask in padded]
    for where, tokens, prompt in zip(batch["where"], batch["tokens"], prompts, strict=False):
        if prompt[: len(tokens)] != tokens[: len(prompt)]:
            raise ZlaunchError(f"{where}: an image has changed since the run began. Put it back.")
    return batch | {"processed": processed}
