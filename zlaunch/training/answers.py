"""The few validation rows that a run answers before and after training, for its report."""

import numpy as np

from zlaunch.api import Answer
from zlaunch.data.batches import RowIndices
from zlaunch.errors import Activity, during
from zlaunch.progress import Progress
from zlaunch.tasks.base import Task
from zlaunch.zero.engine import Engine

ROWS = 4
MOST_TOKENS = 1024  # The plan does not count these answers, so they must take less memory than a training pass.


def rows_to_answer(sizes: RowIndices) -> list[int]:
    """Short rows from all over the data, which may be sorted by its answers. If none is short, the shortest."""
    short = np.flatnonzero(sizes <= MOST_TOKENS)
    if not len(short):
        return [int(sizes.argmin())]
    return [int(part[0]) for part in np.array_split(short, min(ROWS, len(short)))]


@during(Activity.SAMPLING)
def held_out_answers(task: Task, engine: Engine) -> list[Answer]:
    """It is collective, and changes nothing that training depends on."""
    if not task.validation or not task.answers_in_training:
        return []
    with engine.with_ema_weights(), engine.leaving_no_trace():
        return task.answers(rows_to_answer(task.validation.sizes), engine, Progress())
