"""The launcher's part of `zlaunch data`: reads the data as `train` does, and prints what would train."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TextIO

import numpy as np
from rich.console import Console
from rich.text import Text

from zlaunch.data.batches import RowIndices
from zlaunch.data.text.cache import TokenCache
from zlaunch.data.text.encode import pieces_of
from zlaunch.errors import UsageError, ZlaunchError, some_of
from zlaunch.job.resume import StoredRun
from zlaunch.models.download import fetch_side_files
from zlaunch.progress import Progress
from zlaunch.rewards.functions import KEYWORDS
from zlaunch.run.folder import RunFolder
from zlaunch.spec import Spec, SpecFile
from zlaunch.tasks.language import data
from zlaunch.tasks.language.base import row_format_of
from zlaunch.tasks.language.tokenizer import Tokenization, position_limit
from zlaunch.ui.plan import CLOSES, OPENS, example_values, marked
from zlaunch.ui.screen import Screen
from zlaunch.ui.text import printable, truncated

RECORDS_AT_ONCE = 16


def show_data(spec_file: SpecFile, ranges: list[range] | None, as_json: bool, out: TextIO, notes: TextIO) -> None:
    """Prints the sequences of the rows in `ranges`, or of all. Rows count from 1 through all the data's files."""
    with Screen(notes) as screen:
        spec = spec_as_trained(spec_file)
        tokenization = Tokenization(spec, fetch_side_files(spec.model))
        given = spec_file.spec.data
        if spec.data not in (given, given.but(max_length=position_limit(tokenization.config))):
            screen.note(f"These are the sequences of the run in {spec.output}, under the settings that it began with.")
        prepared = data.prepare(spec, tokenization, row_format_of(spec), screen)
        records = TokenCache.open(Path(prepared["train"]))
        row_of = records.row_numbers()
        shown, validation = data.split(spec, prepared)
        if validation is not None:
            screen.note(f"{len(np.unique(row_of[validation])):,} rows have validation sequences, which are not shown.")
        if ranges:
            shown = _of_rows(shown, row_of, ranges, screen)
        if not (as_json or spec.grpo or spec.task_row.scores):
            screen.note(f"The trained tokens are in {OPENS} {CLOSES}.")
    console = Console(file=out, soft_wrap=True, highlight=False)
    with printing_to(out):
        for start in range(0, len(shown), RECORDS_AT_ONCE):
            numbers = shown[start : start + RECORDS_AT_ONCE]
            for row, record in zip(row_of[numbers], records.table.data.table.take(numbers).to_pylist(), strict=True):
                pieces = pieces_of(record, tokenization.tokenizer)
                if as_json:
                    print(json.dumps(example_values(record["where"], pieces)), file=out)
                else:
                    sizes = f"{len(record['tokens']):,} tokens, {sum(record['trained']):,} trained"
                    if record["label"]:
                        sizes = f"{len(record['tokens']):,} tokens, and a label"
                    elif spec.task_row.scores:
                        sizes = f"{len(record['tokens']):,} tokens, scored whole"
                    elif spec.grpo:
                        kept = json.loads(record["values"])["columns"].items()
                        columns = json.dumps({key: one for key, one in kept if key not in KEYWORDS}, ensure_ascii=False)
                        sizes = (
                            f"{len(record['tokens']):,} tokens. The rewards get: {printable(truncated(columns, 300))}"
                        )
                    console.print(Text(f"Row {row} ({printable(record['where'])}): {sizes}", "bold"))
                    console.print(marked(pieces), end="\n\n")


def spec_as_trained(spec_file: SpecFile) -> Spec:
    """The spec, under the settings of the run that `output` holds, if any."""
    stored = None
    with suppress(ZlaunchError):  # What is wrong with `output` is for `train` to say.
        stored = StoredRun.find(RunFolder(Path(spec_file.spec.output)), Progress(), sizes_only=True)
    return stored.pinned_spec(spec_file) if stored else spec_file.spec


@contextmanager
def printing_to(out: TextIO) -> Iterator[None]:
    try:
        yield
        out.flush()
    except BrokenPipeError:  # After `| head`, what is still buffered must go somewhere.
        os.dup2(os.open(os.devnull, os.O_WRONLY), out.fileno())


def _of_rows(records: RowIndices, row_of: RowIndices, ranges: list[range], progress: Progress) -> RowIndices:
    last = max(numbers[-1] for numbers in ranges)
    if last > row_of[-1]:
        raise UsageError(f"--rows: there is no row {last:,}. The data has {row_of[-1]:,}.")
    asked = np.unique(np.concatenate([np.arange(numbers.start, numbers.stop) for numbers in ranges]))
    absent = np.setdiff1d(asked, row_of[records])
    if len(absent):
        progress.note(f"These rows are dropped or in the validation set: {some_of(map(str, absent))}.")
    return records[np.isin(row_of[records], asked)]
