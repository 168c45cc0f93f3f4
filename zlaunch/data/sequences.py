"""The sequences that a row trains as, in the form in which the token cache stores them."""

from collections.abc import Iterator
from pathlib import Path

from datasets import Features, List, Value

from zlaunch.cache import file_digest
from zlaunch.data.encode import Encoder
from zlaunch.data.layouts import LAYOUTS, BadRow, Chat, Layouts, Row, layout_of, parse
from zlaunch.data.pairs import parse_pair
from zlaunch.errors import UsageError

FEATURES = Features(
    tokens=List(Value("int32")),
    trained=List(Value("bool")),
    split=Value("int32"),  # of a pair: where the rejected row begins
    text=Value("large_string"),
    images=List(Value("string")),
    image_digests=List(Value("string")),
    follows=Value("bool"),  # whether it is a further sequence of the same chat, and so held out with it
    size=Value("int32"),
    targets=Value("int32"),
    truncated=Value("bool"),
    chat=Value("bool"),
    layout=Value("string"),
    where=Value("string"),
)


def sequences_of(where: str, row: Row, encoder: Encoder, layouts: Layouts, as_chat: bool) -> Iterator[Row]:
    """At least one, so that a row with nothing to learn from is counted."""
    try:
        rows = [parse(row, as_chat)] if layouts == LAYOUTS else parse_pair(row)
        first, *_ = sides = [encoder(one) for one in rows]
    except BadRow as error:
        raise UsageError(f"{where}: {error}") from None
    yield {
        "tokens": [token for side in sides for token in side.tokens],
        "trained": [mark for side in sides for mark in side.trained],
        "split": len(first.tokens),
        "text": first.text,
        "images": first.images,
        "image_digests": [file_digest(Path(file)) for file in first.images],
        "follows": False,
        "size": len(sides) * max(len(side.tokens) for side in sides),
        "targets": sum(first.trained) if len(sides) == 1 else int(all(any(side.trained) for side in sides)),
        "truncated": any(side.truncated for side in sides),
        "chat": isinstance(rows[0], Chat),
        "layout": layout_of(row, layouts),
        "where": where,
    }
