"""Jobs in which nothing times out by itself: ranks that spin, a frozen first node, and a blocked terminal."""

import gc
import os
import select
import signal
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import pytest
import torch
import yaml

from tests.support import jobs
from tests.support.launchers import survivors
from tests.support.sweeps import sweep
from zlaunch.run import heartbeat

SCRIPT = "import os, time, torch\noutput = os.environ['ZLAUNCH_OUTPUT']\n{}\n"


def with_less_patience():
    from zlaunch.launch import multinode

    multinode.LEADER_ANSWER_SECONDS = 3
    heartbeat.BEAT_SECONDS = 0.1
    heartbeat.SPIN_MARGIN_SECONDS = 3


@pytest.fixture
def run(launch, tmp_path):
    def run(code, ranks=1, timeout=1, **place):
        (tmp_path / "script.py").write_text(SCRIPT.format(code))
        settings = {"processes": ranks, "device": "cpu", "timeout": timeout} | place
        spec = tmp_path / f"spec-{place.get('node_rank')}.yaml"
        spec.write_text(yaml.safe_dump({"output": str(tmp_path / "run"), "launch": settings}))
        return launch("run", spec, tmp_path / "script.py", setup=with_less_patience)

    return run


@pytest.mark.parametrize(("ranks", "timeout"), [(1, 1), sweep(2, 5)])
def test_ranks_that_all_spin_are_ended(run, tmp_path, ranks, timeout):
    launcher = run("while True: torch.ones(9, 9) @ torch.ones(9, 9)", ranks, timeout)

    first, place, _ = launcher.err.splitlines()
    assert first.startswith(f"Error: The job hung: the ranks were busy, but made no progress for {2 * timeout + 3} s")
    assert place.endswith(f"stood at {tmp_path}/script.py:3, in <module>")


def test_a_rank_that_trains_in_silence_is_left_alone(run):
    model = "net, end = torch.nn.TransformerEncoderLayer(8, 2, 8), time.time() + 9"
    launcher = run(f"{model}\nwhile time.time() < end: net(torch.ones(3, 8)).sum().backward()")

    assert (launcher.status, launcher.err) == (0, "")


def test_looking_at_a_rank_keeps_none_of_its_tensors():
    def compute():
        activations = torch.ones(3)
        with ThreadPoolExecutor() as pool:
            assert pool.submit(heartbeat._library_frames).result()
        return weakref.ref(activations)

    gc.disable()
    try:
        assert compute()() is None
    finally:
        gc.enable()


def test_a_folder_named_as_a_result_does_not_hide_a_hang(run):
    assert "no rank did any work" in run("os.mkdir(output + '/model'); time.sleep(999)").err


@pytest.mark.parametrize("seconds", [2, sweep(999)], ids=["ranks end", "ranks hang"])
def test_the_other_nodes_end_when_the_first_one_freezes(run, address, seconds):
    code = f"print('started'); time.sleep({seconds})"
    first, second = (run(code, timeout=5, nodes=2, node_rank=number, address=address) for number in (0, 1))
    first.wait_for(lambda: "started" in first.out)
    ranks = second.ranks
    first.process.suspend()

    assert second.err.startswith("Error: The job hung: the launcher of node 0 (")
    assert (second.status, survivors(ranks, 0)) == (1, [])


def write_to(terminal):
    for descriptor in (1, 2):
        os.dup2(os.open(terminal, os.O_WRONLY | os.O_NOCTTY), descriptor)


def test_sigterm_after_ctrl_s_saves_and_stops(launch, tmp_path, llama, data):
    keyboard, terminal = os.openpty()
    spec = jobs.write_spec(tmp_path, llama, data, ranks=1, train={"steps": 100_000})
    launcher = launch("train", spec, setup=partial(write_to, os.ttyname(terminal)))
    job = jobs.Job(tmp_path / "run")

    def has_trained():
        while select.select([keyboard], [], [], 0)[0]:
            os.read(keyboard, 1 << 16)
        return (job.output / "metrics.jsonl").exists() and job.metrics

    launcher.wait_for(has_trained)
    os.write(keyboard, b"\x13")
    os.set_blocking(terminal, False)
    with suppress(BlockingIOError):  # a sandbox's terminal may ignore Ctrl-S, and then blocks once it is full
        while True:
            os.write(terminal, b"." * 64)
    launcher.process.send_signal(signal.SIGTERM)

    assert launcher.status == 143
    assert (job.output / f"checkpoints/step-{job.column('step')[-1]}").is_dir()
    os.close(keyboard)
    os.close(terminal)
