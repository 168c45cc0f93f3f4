"""The few validation rows that a run answers before and after training, for its report.

A run can do without them, so the plan leaves them out. If they fail, the launcher starts the ranks again without.
"""

import numpy as np

from zlaunch.api import Answer
from zlaunch.data.batches import RowIndices
from zlaunch.errors import Activity, during
from zlaunch.progress import Progress
from zlaunch.tasks.base import Task
from zlaunch.zero.engine import Engine

MOST_TOKENS = 1024  # A few such rows take less memory than most training passes.


def rows_to_answer(sizes: RowIndices, count: int) -> list[int]:
    """Short rows from all over the data, which may be sorted by its answers. If none is short, the shortest."""
    short = np.flatnonzero(sizes <= MOST_TOKENS)
    if not len(short):
        return [int(sizes.argmin())]
    return [int(part[0]) for part in np.array_split(short, min(count, len(short)))]


@during(Activity.ANSWERING)
def held_out_answers(task: Task, engine: Engine) -> list[Answer]:
    """It is collective, and changes nothing that training depends on."""
    count = task.spec.eval.report_rows
    if not (count and task.validation and task.answers_in_training):
        return []
    with engine.with_ema_weights(), engine.leaving_no_trace():
        return task.answers(rows_to_answer(task.validation.sizes, count), engine, Progress())
