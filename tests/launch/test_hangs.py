"""A hang ends after launch.timeout, and says who was behind and where."""

import re
import socket
import threading
import time
from functools import partial

import pytest
import yaml

from tests.support import faults, jobs
from tests.support.launchers import survivors
from zlaunch import signals
from zlaunch.launch.diagnosis import Frame, _parse_stack_dump, _place_of, _relevant_stack
from zlaunch.run import heartbeat

TIMEOUT = 5
SCRIPT = """import ctypes, os, signal, sys, time, torch, torch.distributed as dist, zlaunch
from concurrent.futures import ThreadPoolExecutor
def odd():
    {}
session = zlaunch.Session()
session.prepare(net=(net := torch.nn.Linear(5, 1)))
for step in session.steps:
    if step == 3:
        odd()
    session.step(lambda rows: net(torch.stack(rows)).square().sum(), list(torch.eye(5)))
"""


@pytest.fixture
def script(tmp_path):
    return tmp_path / "größe.py"


@pytest.fixture
def run(launch, tmp_path, script):
    def run(odd, ranks, timeout=TIMEOUT, **place):
        script.write_text(SCRIPT.format(odd))
        settings = {"processes": ranks, "device": "cpu", "timeout": timeout} | place
        spec = tmp_path / f"spec-{place.get('node_rank')}.yaml"
        spec.write_text(yaml.safe_dump({"output": str(tmp_path / "run"), "launch": settings, "train": {"steps": 4}}))
        return launch("run", spec, script)

    return run


@pytest.mark.parametrize(
    ("odd", "did"),
    [
        ("while session.rank == 1: pass", "stood"),
        ("session.rank == 1 and ctypes.PyDLL(None).sleep(999)", "stood"),
        # Once woken, it must stay on this line: another thread may write its stack a moment later.
        ("session.rank == 1 and (os.kill(os.getpid(), signal.SIGSTOP), time.sleep(999))", "had been suspended"),
    ],
    ids=["spinning", "in C with the GIL", "stopped"],
)
def test_the_rank_that_was_behind_is_named_with_the_users_line(run, script, tmp_path, odd, did):
    launcher = run(odd, ranks=3)
    launcher.wait_for(lambda: "step 1/" in launcher.out)
    ranks = launcher.ranks

    first, behind, waiting, fix = launcher.err.splitlines()
    assert first == "Error: The job hung after step 2: rank 1 was behind, and the rest waited for 5 s (launch.timeout)."
    assert behind == f"  rank 1 {did} at {script}:4, in odd"
    assert waiting.startswith(f"  ranks 0, 2 waited at {script}:10, in <module> (inside ")
    assert fix.endswith(f"All stacks are in {tmp_path}/run/logs/rank-*.log.")
    for rank, line in enumerate((10, 4, 10)):
        assert f'e.py", line {line}' in (tmp_path / f"run/logs/rank-{rank}.log").read_text()
    assert (launcher.status, survivors(ranks, 0)) == (1, [])


def test_ranks_in_different_collectives_are_listed(run, script):
    said = run("if session.rank: dist.barrier()", ranks=2).err

    assert said.startswith("Error: The job hung after step 2: all ranks waited for 5 s (launch.timeout), in different")
    assert f"\n  rank 0 waited at {script}:10, in <module>" in said
    assert f"\n  rank 1 waited at {script}:4, in odd (inside torch/distributed/" in said


def test_a_lone_rank_that_does_nothing_is_ended_at_the_thread_that_it_waits_for(run, script):
    said = run("ThreadPoolExecutor().submit(lambda: time.sleep(999)).result()", ranks=1, timeout=2).err

    assert said.splitlines()[:2] == [
        "Error: The job hung after step 2: no rank did any work for 2 s (launch.timeout).",
        f"  rank 0 stood at {script}:4, in <lambda>",
    ]


def test_a_lone_rank_may_work_for_longer_than_the_timeout(run):
    compute = "end = time.time() + 5\\nwhile time.time() < end: pass"
    launcher = run(f'__import__("subprocess").run([sys.executable, "-c", "import time; {compute}"], check=True)', 1, 1)

    assert (launcher.status, launcher.err) == (0, "")


def export_slowly():
    from zlaunch.tasks.language.export import LanguageExport

    save = LanguageExport.save
    LanguageExport.save = lambda *arguments: (save(*arguments), time.sleep(TIMEOUT + 4))[0]


def test_the_export_may_take_longer_than_the_timeout(node, tmp_path, llama, data):
    spec = jobs.write_spec(tmp_path, llama, data, ranks=1, launch={"timeout": TIMEOUT})
    both = [node(number, spec, setup=export_slowly) for number in (0, 1)]

    assert [(launcher.status, launcher.err) for launcher in both] == [(0, "")] * 2


def test_a_rank_on_another_node_is_named_on_all(node, tmp_path, llama, data):
    settings = {"launch": {"timeout": TIMEOUT}, "train": {"steps": 3}, "checkpoint": {"every": 1}}
    spec = jobs.write_spec(tmp_path, llama, data, ranks=1, **settings)
    both = [node(number, spec, setup=partial(faults.plant, faults.STEP, 2, faults.sleep)) for number in (0, 1)]

    first, behind, *_, resume_advice = both[0].err.splitlines()
    assert first.startswith(f"Error: The job hung after step 1: rank 1 on node 1 ({socket.gethostname()}) was behind")
    assert re.search(r"stood at .*tests/support/faults.py:\d+, in sleep$", behind)
    assert resume_advice.startswith("Step 1 of 3 is saved")
    assert (both[1].status, both[1].err) == (1, both[0].err)
    assert jobs.Job(tmp_path / "run").summary["error"].startswith("The job hung")


def with_less_patience():
    from zlaunch.launch import multinode

    multinode.ANSWER_SECONDS = 1


def test_a_frozen_launcher_is_not_waited_for_once_the_ranks_are_done(node, tmp_path, llama, data):
    spec = jobs.write_spec(tmp_path, llama, data, ranks=1, launch={"timeout": TIMEOUT})
    first, second = node(0, spec, setup=with_less_patience), node(1, spec)
    second.wait_for((tmp_path / "run/logs/rank-1.log").exists)
    second.process.suspend()

    assert first.err.startswith(f"Error: The job hung: node 1 ({socket.gethostname()}) was behind, and its launcher")


def test_a_scripts_export_may_take_longer_than_the_timeout(run):
    slow = "lambda *given: (save(*given), time.sleep(6))[0]"
    launcher = run(
        "exporter = session._prepared._exporter; save = exporter.save; "
        f"type(exporter).save = staticmethod({slow}); session.export()",
        2,
    )

    assert (launcher.status, launcher.err) == (0, "")


def test_nodes_that_all_do_nothing_are_ended(run, script, address):
    both = [run("time.sleep(999)", 1, nodes=2, node_rank=number, address=address) for number in (0, 1)]

    assert both[0].err == both[1].err
    assert "no rank did any work for 5 s" in both[0].err
    assert f"stood at {script}:4, in odd" in both[0].err


def test_a_rank_that_nccls_watchdog_aborts_was_waiting(run, script):
    """No GPU makes this line: it stands in for the watchdog, which logs and aborts."""
    line = "[Rank 0] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=9, OpType=_ALLGATHER_BASE)"
    said = run(f"time.sleep(999) if session.rank else (os.write(2, b'{line}'), os.abort())", 2, timeout=60).err

    assert said.splitlines()[:3] == [
        "Error: The job hung after step 2: rank 1 was behind, and the rest waited for 60 s (launch.timeout).",
        f"  rank 1 stood at {script}:4, in odd",
        f"  rank 0 waited at {script}:4, in odd",
    ]


def test_without_a_line_of_the_users_the_place_is_zlaunchs_own():
    ours = Frame(jobs.run_job.__code__.co_filename, 7, "run_job")
    dump = (
        'Thread 0x01 (most recent call first):\n  File "/elsewhere/heartbeat.py", line 1 in beat\n\n'
        "Current thread 0x02 (most recent call first):\n"
        '  File "/env/site-packages/PIL/Image.py", line 3 in open\n'
        f'  File "{ours.file}", line 7 in run_job\n  File "<frozen runpy>", line 88 in _run_code\n'
    )

    assert _place_of(_relevant_stack(_parse_stack_dump(dump))) == f"{ours} (inside PIL/Image.py:3, in open)"


@pytest.mark.parametrize("module", [heartbeat, signals])
def test_the_threads_that_supervise_a_rank_are_never_taken_for_its_work(module):
    prefetching = [Frame(jobs.run_job.__code__.co_filename, 7, "load")]
    main = [Frame(threading.__file__, 3, "wait")]

    assert _relevant_stack([[Frame(module.__file__, 1, "wait")], prefetching, main]) == prefetching
