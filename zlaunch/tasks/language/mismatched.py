"""Prompts with the answers to other prompts, on which KTO estimates how far the model is from its reference."""

from typing import Any

import numpy as np

from zlaunch.data.batches import Examples, RowIndices
from zlaunch.data.text.encode import image_prompts
from zlaunch.data.text.rows import Row


def mismatched(examples: Examples, rows: RowIndices, max_length: int) -> Examples:
    """The prompts of these rows of the token cache, each with the answer of the row before it, as in TRL.

    Where that row has the same prompt, as a pair's other side does, all answers move on further. If no distance parts
    them all, the rows that still meet their own prompt are left out. Rows of one prompt borrow from others of the data.
    """
    records = _records(examples, rows)
    numbers: dict[tuple[Any, ...], int] = {}
    prompts = np.array([numbers.setdefault(_identity(record), len(numbers)) for record in records])
    if len(numbers) == 1:
        pairs = list(zip(records, _records(examples, (rows + len(examples) // 2) % len(examples)), strict=True))
    else:
        shift = min(range(1, len(rows)), key=lambda shift: np.count_nonzero(prompts == np.roll(prompts, shift)))
        pairs = [(one, records[n - shift]) for n, one in enumerate(records) if prompts[n] != prompts[n - shift]]
    joined = [_joined(asking, answering, max_length) for asking, answering in pairs]

    def load(wanted: list[int], _step: int) -> dict[str, list[Any]]:
        return {name: [joined[number][name] for number in wanted] for name in joined[0]}

    sizes = np.array([len(record["tokens"]) for record in joined])
    return Examples(load, sizes, np.ones_like(sizes))


def _records(examples: Examples, rows: RowIndices) -> list[Row]:
    columns = examples.load(rows.tolist(), 0)
    return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]


def _identity(record: Row) -> tuple[Any, ...]:
    return *record["tokens"][: _prompt_length(record)], *record["image_digests"]


def _prompt_length(record: Row) -> int:
    """An answer of several turns begins with its first. With images it is only the last, so that it holds none."""
    before_last_turn = max(1, record["prompt_lengths"][0])  # Nothing predicts a first token.
    return before_last_turn if record["images"] else min(before_last_turn, record["trained"].index(True))


def _joined(asking: Row, answering: Row, max_length: int) -> Row:
    """One sequence: the prompt of one record, and the answer of another as far as its first sequence has it."""
    prompt = asking["tokens"][: _prompt_length(asking)]
    answer = slice(_prompt_length(answering), answering["lengths"][0])
    tokens = (prompt + answering["tokens"][answer])[:max_length]
    text, images = image_prompts(asking)[0]
    return {
        "tokens": tokens,
        "trained": ([False] * len(prompt) + answering["trained"][answer])[:max_length],
        "lengths": [len(tokens)],
        "targets": 1,
        "texts": [text],
        "image_counts": [len(images)],
        "images": images,
        "where": asking["where"],
    }
