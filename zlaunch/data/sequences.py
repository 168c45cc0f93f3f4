"""The sequences that a row trains as, in the form in which the token cache stores them."""

import itertools
from collections.abc import Iterator
from enum import StrEnum
from pathlib import Path
from typing import Any

from datasets import Features, List, Value
from transformers import PreTrainedTokenizerBase

from zlaunch.cache import file_digest
from zlaunch.data.cells import BadRow, Row
from zlaunch.data.columns import UNUSED
from zlaunch.data.encode import EncodedRow, Encoder
from zlaunch.data.layouts import Layouts, NoQuestion, are_pairs, layout_of, parse
from zlaunch.data.pairs import parse_pair
from zlaunch.data.tokens import Encoded
from zlaunch.errors import UsageError

# A record is one sequence, or one preference pair with its sequences one after the other.
FEATURES = Features(
    tokens=List(Value("int32")),
    trained=List(Value("bool")),
    lengths=List(Value("int32")),  # of the record's sequences
    split=Value("int32"),  # of a pair: where the rejected side begins
    text=Value("large_string"),
    images=List(Value("string")),
    image_digests=List(Value("string")),
    follows=Value("bool"),  # whether it is a further sequence of the same chat, and so held out with it
    size=Value("int32"),
    targets=Value("int32"),
    chat=Value("bool"),
    layout=Value("string"),
    where=Value("string"),
    # These are about the row, and only its first record has them.
    first=Value("bool"),
    fate=Value("string"),
    lost=Value("int64"),
    skipped_answers=Value("int32"),
    unused=List(Value("string")),
)
_NOT_FIRST = {"first": False, "fate": "", "lost": 0, "skipped_answers": 0, "unused": []}


class Fate(StrEnum):
    WHOLE = "whole"
    SPLIT = "split"
    TRUNCATED = "truncated"
    TOO_LONG = "too long"
    NO_ANSWER_FITS = "no answer fits"
    NO_ANSWER = "no answer"
    NO_QUESTION = "no question"


def sequences_of(where: str, row: Row, encoder: Encoder, layouts: Layouts, as_chat: bool) -> Iterator[Row]:
    """At least one record, so that a row with nothing to learn from is counted."""
    is_pair = are_pairs(layouts)
    try:
        sides = [encoder(side, as_chat) for side in (parse_pair(row) if is_pair else [parse(row)])]
        fate = _fate(sides, encoder.data.overflow)
    except NoQuestion:
        sides, fate = [EncodedRow()], Fate.NO_QUESTION
    except BadRow as error:
        raise UsageError(f"{where}: {error}") from None
    is_kept = fate in (Fate.WHOLE, Fate.SPLIT, Fate.TRUNCATED)
    common = {"chat": sides[0].is_chat, "layout": layout_of(row, layouts), "where": where}
    about_row = {
        "first": True,
        "follows": False,
        "fate": fate.value,
        "lost": sum(side.lost if is_kept else side.lost + side.kept for side in sides),
        "skipped_answers": sum(side.skipped_answers for side in sides) if is_kept else 0,
        "unused": row.get(UNUSED, []),
    }
    if not is_kept:
        yield _record([]) | common | about_row
    elif is_pair:
        split = sum(len(sequence.tokens) for sequence in sides[0].sequences)
        yield _record(sides[0].sequences + sides[1].sequences) | {"split": split, "targets": 1} | common | about_row
    else:
        for number, sequence in enumerate(sides[0].sequences):
            yield _record([sequence]) | common | (_NOT_FIRST | {"follows": sides[0].is_chat} if number else about_row)


def sequences_in(record: Row, name: str) -> list[list[Any]]:
    """The record's `tokens` or `trained`, for each of its sequences."""
    ends = itertools.accumulate(record["lengths"], initial=0)
    return [record[name][start:end] for start, end in itertools.pairwise(ends)]


def pieces_of(record: Row, tokenizer: PreTrainedTokenizerBase) -> list[tuple[str, bool]]:
    """The record's text in pieces, each with whether it is trained. A pair's sequences have headings."""

    def decode(tokens: list[int]) -> str:
        return tokenizer.decode(tokens, clean_up_tokenization_spaces=False)

    pieces: list[tuple[str, bool]] = []
    done = 0
    for tokens, trained in zip(sequences_in(record, "tokens"), sequences_in(record, "trained"), strict=True):
        if len(record["lengths"]) > 1:
            heading = "(chosen)" if done < record["split"] else "(rejected)"
            pieces.append((f"\n{heading}\n" if pieces else f"{heading}\n", False))
        start = 0
        for is_trained, run in itertools.groupby(trained):
            end = start + len(list(run))
            # On its own, a piece could lose the space that it begins with.
            before, text = decode(tokens[max(0, start - 1) : start]), decode(tokens[max(0, start - 1) : end])
            pieces.append((text[len(before) :] if text.startswith(before) else decode(tokens[start:end]), is_trained))
            start = end
        done += len(tokens)
    return pieces


def _fate(sides: list[EncodedRow], overflow: str) -> Fate:
    if not all(side.kept or side.lost for side in sides):
        return Fate.NO_ANSWER
    if not all(side.kept for side in sides):
        return Fate.NO_ANSWER_FITS
    if len(sides) > 1 and any(side.is_split for side in sides):  # the sides would have different prompts
        return Fate.TOO_LONG
    if not any(side.lost for side in sides):
        return Fate.SPLIT if any(side.is_split for side in sides) else Fate.WHOLE
    if len(sides) == 1:
        return Fate.TOO_LONG if overflow == "drop" else Fate.TRUNCATED
    # What makes one side the better may lie past the cut.
    differ = sides[0].sequences != sides[1].sequences
    return Fate.TRUNCATED if overflow == "truncate" and differ else Fate.TOO_LONG


def _record(sequences: list[Encoded]) -> Row:
    lengths = [len(sequence.tokens) for sequence in sequences]
    images = [file for sequence in sequences for file in sequence.images]
    return {
        "tokens": [token for sequence in sequences for token in sequence.tokens],
        "trained": [mark == 1 for sequence in sequences for mark in sequence.trained],
        "lengths": lengths,
        "split": sum(lengths),
        "text": "".join(sequence.text for sequence in sequences),
        "images": images,
        "image_digests": [file_digest(Path(file)) for file in images],
        "size": len(lengths) * max(lengths, default=0),
        "targets": sum(sequence.trained.count(1) for sequence in sequences),
    }
