"""What each process may import. Only a new interpreter can show that."""

import subprocess
import sys

import pytest

from tests.support import jobs


@pytest.mark.parametrize(
    ("modules", "unwanted"),
    [
        ("zlaunch.training.rank", {"torch", "numpy", "pydantic"}),  # until `serve` guards the rank
        ("zlaunch.job.train, zlaunch.job.script", {"deepspeed"}),  # the launcher
    ],
)
def test_a_process_imports_only_what_it_needs(modules, unwanted):
    program = [sys.executable, "-c", f"import sys, {modules}; print(*sys.modules)"]
    done = subprocess.run(program, capture_output=True, text=True, check=True, timeout=jobs.TIMEOUT)

    assert not unwanted & set(done.stdout.split())
