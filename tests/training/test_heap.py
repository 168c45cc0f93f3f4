"""A CPU rank keeps its freed memory only where all weights are resident and the RAM is ample."""

import subprocess
import sys

import pytest

from zlaunch.launch.environment import rank_environment

# It prints whether a freed allocation of 16 MB stays in the process, after a step and once the memory is given back.
SCRIPT = """
import sys
from types import SimpleNamespace as Keys
import psutil
from zlaunch.training.heap import Heap

def keeps():
    before = psutil.Process().memory_info().rss
    block = b"x" * (16 << 20)
    del block
    return psutil.Process().memory_info().rss - before > 8 << 20

zero = Keys(stage=3, resident=float(sys.argv[1]))
heap = Heap(Keys(zero=zero, launch=Keys(device="cpu", ranks=2, processes=2)))
heap.after_step(int(sys.argv[2]))
print(keeps())
before = psutil.Process().memory_info().rss
heap.give_back()
print(before - psutil.Process().memory_info().rss > 8 << 20, keeps())
"""


@pytest.mark.parametrize(("resident", "peak", "keeps"), [(1, 1, True), (0.5, 1, False), (1, 1 << 50, False)])
def test_freed_memory_is_kept_and_given_back(resident, peak, keeps):
    command = [sys.executable, "-c", SCRIPT, str(resident), str(peak)]
    printed = subprocess.check_output(command, env=rank_environment("cpu", 2), text=True, timeout=60)
    assert printed.split() == [str(keeps), str(keeps), "False"]
