"""Tokenizes a spec's data as `train` does, and prints the sequences that would train."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import TextIO, cast

import numpy as np
from rich.console import Console
from rich.text import Text

from zlaunch.data.batches import Rows
from zlaunch.data.sequences import pieces_of
from zlaunch.data.tokenized import Tokenized
from zlaunch.errors import UsageError, ZlaunchError, some_of
from zlaunch.progress import Progress
from zlaunch.run_folder import RunFolder
from zlaunch.screen.plan import CLOSES, OPENS, example_values, marked
from zlaunch.screen.screen import Screen
from zlaunch.screen.text import printable
from zlaunch.spec import SpecFile
from zlaunch.tasks import sft_data, task_class
from zlaunch.tasks.reader import Reader, position_limit
from zlaunch.tasks.sft import Sft
from zlaunch.training.earlier import Earlier
from zlaunch.weights.download import fetch_settings

RECORDS_AT_ONCE = 16


def show_data(spec_file: SpecFile, ranges: list[range] | None, as_json: bool, out: TextIO, notes: TextIO) -> None:
    """`ranges` are of rows, which count from 1 through all the data's files."""
    with Screen(notes) as screen:
        earlier = None
        with suppress(ZlaunchError):  # what is wrong with `output` is for `train` to say
            earlier = Earlier.find(RunFolder(Path(spec_file.spec.output)), Progress(), sizes_only=True)
        spec = earlier.with_its_choices(spec_file) if earlier else spec_file.spec
        reader = Reader(spec, fetch_settings(spec.model))
        given = spec_file.spec.data
        if spec.data not in (given, given.but(max_length=position_limit(reader.config))):
            screen.note(f"These are the sequences of the run in {spec.output}, under the settings that it began with.")
        prepared = sft_data.prepare(spec, reader, cast(type[Sft], task_class(spec.task)).layouts, screen)
        records = Tokenized.open(Path(prepared["train"]))
        row_of = records.row_numbers()
        shown, validation = sft_data.split(spec, prepared)
        if validation is not None:
            screen.note(f"{len(np.unique(row_of[validation])):,} rows have validation sequences, which are not shown.")
        if ranges:
            shown = _of_rows(shown, row_of, ranges, screen)
        if not as_json:
            screen.note(f"The trained tokens are in {OPENS} {CLOSES}.")
    console = Console(file=out, soft_wrap=True, highlight=False)
    try:
        for start in range(0, len(shown), RECORDS_AT_ONCE):
            numbers = shown[start : start + RECORDS_AT_ONCE]
            for row, record in zip(row_of[numbers], records.table.data.table.take(numbers).to_pylist(), strict=True):
                pieces = pieces_of(record, reader.tokenizer)
                if as_json:
                    print(json.dumps(example_values(record["where"], pieces)), file=out)
                else:
                    sizes = f"{len(record['tokens']):,} tokens, {sum(record['trained']):,} trained"
                    console.print(Text(f"Row {row} ({printable(record['where'])}): {sizes}", "bold"))
                    console.print(marked(pieces), end="\n\n")
        out.flush()
    except BrokenPipeError:  # as under `| head`; what is still buffered must go somewhere
        os.dup2(os.open(os.devnull, os.O_WRONLY), out.fileno())


def _of_rows(records: Rows, row_of: Rows, ranges: list[range], progress: Progress) -> Rows:
    if (last := max(numbers[-1] for numbers in ranges)) > row_of[-1]:
        raise UsageError(f"--rows: there is no row {last:,}. The data has {row_of[-1]:,}.")
    asked = np.unique(np.concatenate([np.arange(numbers.start, numbers.stop) for numbers in ranges]))
    if len(absent := np.setdiff1d(asked, row_of[records])):
        progress.note(f"These rows are dropped or held out: {some_of(map(str, absent))}.")
    return records[np.isin(row_of[records], asked)]
