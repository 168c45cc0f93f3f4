import os
import signal
import time

import pytest

from zlaunch.data.prefetch import in_workers
from zlaunch.errors import UsageError, ZlaunchError


def test_each_share_is_done_by_a_process_of_its_own(tmp_path):
    in_workers(lambda number: (tmp_path / str(number)).write_text(str(os.getpid())), 3)

    assert len({(tmp_path / name).read_text() for name in "012"} - {str(os.getpid())}) == 3


def test_the_first_bad_row_is_named_even_if_a_later_one_is_found_sooner():
    def work(number):
        time.sleep([0.3, 0, 999][number])
        raise UsageError(f"row {number}", "data.path")

    with pytest.raises(UsageError) as raised:
        in_workers(work, 3)
    assert (str(raised.value), raised.value.key) == ("row 0", "data.path")


def test_a_killed_worker_is_an_error():
    with pytest.raises(ZlaunchError, match="lack of RAM"):
        in_workers(lambda number: number and os.kill(os.getpid(), signal.SIGKILL), 2)
