"""Prompts with the answers to other prompts, on which KTO estimates how far the model is from its reference."""

from typing import Any, NamedTuple

import numpy as np

from zlaunch.cache import digest_of
from zlaunch.data.batches import Examples, RowIndices
from zlaunch.data.text.encode import image_prompts
from zlaunch.data.text.rows import Row
from zlaunch.tasks.rollouts import RolloutRunner

LEAST_LENDERS = 8  # A step with one prompt looks at so many other rows, or at as many as it has.


class _Outline(NamedTuple):
    """What every rank must know of a row, to pair it and to place it in a micro-batch."""

    row: int
    prompt: str  # a digest of its tokens and images
    prompt_length: int
    answer_length: int


def mismatched(examples: Examples, rows: RowIndices, max_length: int, runner: RolloutRunner) -> Examples:
    """The prompts of these rows of the token cache, each with the answer of the row before it, as in TRL.

    Where that row has the same prompt, as a pair's other side does, all answers move on further. If no distance parts
    them all, the rows that still meet their own prompt are left out. Rows of one prompt borrow from others of the data.
    """
    step = _outlines(examples, rows, runner)
    _, prompts = np.unique([one.prompt for one in step], return_inverse=True)
    if prompts.any():
        shift = min(range(1, len(rows)), key=lambda shift: np.count_nonzero(prompts == np.roll(prompts, shift)))
        pairs = [(one, step[n - shift]) for n, one in enumerate(step) if prompts[n] != prompts[n - shift]]
    else:
        count = len(examples)
        most = min(count, max(len(rows), LEAST_LENDERS))
        others = _outlines(examples, (rows[0] + count // 2 + np.arange(most) * count // most) % count, runner)
        lenders = [one for one in others if one.prompt != step[0].prompt] or others  # The data may have one prompt.
        pairs = [(one, lenders[n % len(lenders)]) for n, one in enumerate(step)]

    def load(wanted: list[int], _step: int) -> dict[str, list[Any]]:
        records = ([_record(examples, one.row) for one in pairs[number]] for number in wanted)
        joined = [_joined(asking, answering, max_length) for asking, answering in records]
        return {name: [record[name] for record in joined] for name in joined[0]}

    sizes = np.array([min(asking.prompt_length + answering.answer_length, max_length) for asking, answering in pairs])
    return Examples(load, sizes, np.ones_like(sizes))


def _outlines(examples: Examples, rows: RowIndices, runner: RolloutRunner) -> list[_Outline]:
    """Each rank reads only its share, since the GPUs wait for this."""

    def outline(row: int) -> _Outline:
        record = _record(examples, row)
        length = _prompt_length(record)
        prompt = digest_of([record["tokens"][:length], record["image_digests"]])
        return _Outline(row, prompt, length, record["lengths"][0] - length)

    own = [outline(row) for row in np.array_split(rows, runner.ranks)[runner.rank].tolist()]
    return [_Outline(*one) for share in runner.gather(own) for one in share]


def _record(examples: Examples, row: int) -> Row:
    return {name: column[0] for name, column in examples.load([row], 0).items()}


def _prompt_length(record: Row) -> int:
    """An answer of several turns begins with its first. With images it is only the last, so that it holds none."""
    before_last_turn = max(1, record["prompt_lengths"][0])  # Nothing predicts a first token.
    return min(before_last_turn, record["lengths"][0] if record["images"] else record["trained"].index(True))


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
