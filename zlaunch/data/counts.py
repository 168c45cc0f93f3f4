"""What became of a dataset's rows, counted for the screen and for summary.json."""

import numpy as np
import pyarrow.compute

from zlaunch.data.batches import Rows
from zlaunch.data.sequences import Fate
from zlaunch.data.tokenized import Tokenized
from zlaunch.errors import UsageError, some_of
from zlaunch.progress import Progress

DROPPED = (Fate.TOO_LONG, Fate.NO_ANSWER_FITS, Fate.NO_ANSWER, Fate.NO_QUESTION)
PLACES_SHOWN = 3


def count_rows(records: Tokenized, names: str, max_length: int, key: str, progress: Progress) -> dict[str, int]:
    """Notes each row that does not train whole. `key` is the spec's key that names the data."""
    fates, lost = records.column("fate"), records.column("lost")
    found: dict[Fate, Rows] = {fate: np.flatnonzero(fates == fate.value) for fate in Fate}
    read = int(records.column("first").sum())
    if not records.column("targets").any():
        raise _nothing_to_train(records, found, names, max_length, key)

    def note(rows: Rows, what: str, tokens: int = 0) -> None:
        places = ", ".join(records.places(rows[:PLACES_SHOWN])) + (", ..." if len(rows) > PLACES_SHOWN else "")
        loss = f". That loses {tokens:,} trained token{'' if tokens == 1 else 's'}." if tokens else ""
        progress.note(f"{len(rows):,} of {read:,} rows {what}: {places}{loss}")

    for fate, what in _descriptions(max_length).items():
        if len(rows := found[fate]):
            note(rows, what, int(lost[rows].sum()))
    if len(rows := np.flatnonzero(records.column("skipped_answers"))):
        note(rows, "have an answer that is not trained, since it is empty or opens the chat")
    if len(rows := np.flatnonzero(np.diff(records.column("follows").astype(int)) > 0)):
        note(rows, "train as several sequences, since the chat template rewrites their earlier answers")
    if unused := pyarrow.compute.list_flatten(records.table.data.column("unused")).unique().to_pylist():
        progress.note(f"These columns of {names} are not trained on: {some_of(unused, 10)}. See data.columns.")
    counts = {"read": read, "truncated": len(found[Fate.TRUNCATED]), "dropped": sum(len(found[f]) for f in DROPPED)}
    rare = {"split": len(found[Fate.SPLIT]), "lost_tokens": int(lost.sum())}
    return counts | {name: count for name, count in rare.items() if count}


def _descriptions(max_length: int) -> dict[Fate, str]:
    length = f"{max_length} tokens (data.max_length)"
    return {
        Fate.SPLIT: f"split into sequences of at most {length}",
        Fate.TRUNCATED: f"truncated to {length}",
        Fate.TOO_LONG: f"dropped, for being longer than {length}",
        Fate.NO_ANSWER_FITS: f"dropped, with no answer within {length}",
        Fate.NO_ANSWER: "dropped, with no answer",
        Fate.NO_QUESTION: "dropped, with no question",
    }


def _nothing_to_train(records: Tokenized, found: dict[Fate, Rows], names: str, max_length: int, key: str) -> UsageError:
    if len(found[Fate.TOO_LONG]):
        message = f"every row of {names} is longer than {max_length} tokens. Raise it, or set data.overflow: truncate."
        return UsageError(message, "data.max_length")
    if len(found[Fate.NO_ANSWER_FITS]):
        return UsageError(
            f"no row of {names} has any of its answer within the first {max_length} tokens. Raise data.max_length.",
            "data.max_length",
        )
    lacks = "an answer to learn from" if len(found[Fate.NO_ANSWER]) else "a question"
    return UsageError(f"no row has {lacks}, beginning with {records.places(np.arange(1))[0]}. Check the columns.", key)
