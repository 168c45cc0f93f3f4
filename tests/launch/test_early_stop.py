"""A signal before any rank has started."""

import os
import signal
import time
from functools import partial

import pytest

from tests.support import jobs, tiny
from tests.support.launchers import survivors
from zlaunch.data.text import cache


def tokenize_slowly(marks):
    """In three workers, of which the first is soon done."""
    sequences_of = cache.sequences_of

    def slowly(where, row, *arguments):
        (marks / str(os.getpid())).touch()
        time.sleep(60 if row["text"] == "slow" else 0)
        return sequences_of(where, row, *arguments)

    os.setsid()
    os.sched_getaffinity = lambda _pid: range(3)
    cache.WORK_PER_PROCESS = cache.BATCH_ROWS = 1
    cache.sequences_of = slowly


@pytest.mark.parametrize(
    ("send", "number"),
    [(os.kill, signal.SIGTERM), (os.killpg, signal.SIGTERM), (os.killpg, signal.SIGINT), (os.kill, signal.SIGKILL)],
)
def test_a_signal_ends_tokenizing_and_all_its_workers(launch, tmp_path, llama, send, number):
    (marks := tmp_path / "marks").mkdir()
    rows = tiny.save_rows(tmp_path / "rows.jsonl", [{"text": text} for text in ("quick", "slow", "slow")])
    spec = jobs.write_spec(tmp_path, llama, rows)
    launcher = launch("train", spec, setup=partial(tokenize_slowly, marks))
    launcher.wait_for(lambda: len(list(marks.iterdir())) >= 2)
    time.sleep(1)
    everyone = [launcher.process, *launcher.process.children(recursive=True)]
    send(launcher.process.pid, number)
    left = survivors(everyone, 30)
    for process in left:
        process.kill()

    assert left == []
    if number != signal.SIGKILL:
        assert (launcher.status, launcher.err.strip()) == (128 + number, f"Stopped by {number.name}.")
