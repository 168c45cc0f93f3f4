"""However a job ends, no rank outlives it, and the user is told the first cause once."""

import json
import os
import shutil
import signal
from functools import partial
from types import SimpleNamespace

import psutil
import pytest

from tests.support import faults, jobs, launchers
from tests.support.launchers import survivors
from zlaunch.errors import ZlaunchError
from zlaunch.launch.diagnosis import first_cause
from zlaunch.run.folder import RunFolder

BEFORE_TRAINING, WHILE_TRAINING = "logs/rank-1.log", "metrics.jsonl"


def stall_the_ranks():
    """Where real ranks spend their first seconds on imports."""
    for rank in (0, 1):
        faults.plant("zlaunch.training.loop:train_rank", 1, faults.sleep, rank)


@pytest.fixture
def start(launch, tmp_path, llama, data):
    """Starts an endless job, and returns the launcher and its ranks once `ready` exists."""

    def start(ready=WHILE_TRAINING, **options):
        spec = jobs.write_spec(tmp_path, llama, data, train={"steps": 10**6, "learning_rate": 1e-4})
        launcher = launch("train", spec, **{"setup": stall_the_ranks} if ready == BEFORE_TRAINING else options)
        launcher.wait_for((tmp_path / "run" / ready).exists)
        assert len(launcher.ranks) == 2
        return launcher, launcher.ranks

    return start


@pytest.mark.parametrize(
    ("number", "to_ranks_too"), [(signal.SIGINT, False), (signal.SIGUSR1, False), (signal.SIGTERM, True)]
)
def test_a_signal_saves_the_last_whole_step_and_stops(start, tmp_path, number, to_ranks_too):
    """A scheduler such as SLURM signals every process. Only a cold rank has the threads that its imports start."""
    launcher, ranks = start(cold=to_ranks_too)
    everyone = [launcher.process, *ranks]
    listening = [c.laddr.ip for p in everyone for c in p.net_connections() if c.status == psutil.CONN_LISTEN]
    for process in everyone if to_ranks_too else [launcher.process]:
        process.send_signal(number)

    said, job = launcher.err, jobs.Job(tmp_path / "run")
    last = job.metrics[-1]["step"]
    assert said.startswith(f"Stopped by {number.name}.\nStep {last} of 1,000,000 is saved in ")
    assert launcher.status == 128 + number
    assert [path.name for path in (job.output / "checkpoints").iterdir()] == [f"step-{last}"]
    assert survivors(ranks, 0) == []
    assert job.summary["status"] == "stopped"
    assert set(listening) == {"127.0.0.1"}


def test_a_second_ctrl_c_stops_at_once(start):
    launcher, ranks = start()
    ranks[1].suspend()  # so that the first can't be carried out
    launcher.process.send_signal(signal.SIGINT)
    assert survivors([launcher.process, *ranks], 1) == [launcher.process, *ranks]
    launcher.process.send_signal(signal.SIGINT)

    assert survivors([launcher.process], 60) == []
    assert launcher.err == "Stopped by SIGINT.\n"
    assert survivors(ranks, 0) == []


def test_a_signal_before_training_stops_at_once(start, tmp_path):
    launcher, ranks = start(BEFORE_TRAINING)
    launcher.process.terminate()

    assert (launcher.err, launcher.status) == ("Stopped by SIGTERM.\n", 143)
    assert survivors(ranks, 0) == []
    assert not (tmp_path / "run/metrics.jsonl").exists()


def test_under_nohup_a_closed_terminal_leaves_the_job_running(start):
    launcher, ranks = start(setup=partial(signal.signal, signal.SIGHUP, signal.SIG_IGN))  # as nohup does
    launcher.process.send_signal(signal.SIGHUP)

    assert survivors(ranks, 2) == ranks


@pytest.mark.parametrize("ready", [BEFORE_TRAINING, WHILE_TRAINING], ids=["while importing", "while training"])
def test_ranks_die_with_a_killed_launcher(start, tmp_path, ready):
    launcher, ranks = start(ready)
    launcher.kill()

    assert survivors(ranks, 10) == []
    assert jobs.prepared(tmp_path / "spec.yaml")[1]  # the lock died with it


def test_a_killed_rank_is_named_and_not_the_one_that_lost_it(start):
    launcher, ranks = start()
    ranks[1].kill()

    assert launcher.err.startswith("Error: Rank 1 was killed (SIGKILL), most often by the system")
    assert launcher.status == 1
    assert survivors(ranks, 0) == []


def test_the_first_error_is_shown_once_and_its_traceback_on_request(tmp_path, llama, data):
    base = shutil.copytree(llama, tmp_path / "base")
    (base / "remote.py").write_text(
        "import os\nfrom transformers import LlamaForCausalLM\n"
        "class Remote(LlamaForCausalLM):\n"
        "    def forward(self, **inputs):\n"
        "        if os.environ['RANK'] == '1':\n"
        "            raise KeyError('only here')\n"
        "        return super().forward(**inputs)\n"
    )
    config = json.loads((base / "config.json").read_text()) | {"auto_map": {"AutoModelForCausalLM": "remote.Remote"}}
    (base / "config.json").write_text(json.dumps(config))
    spec = jobs.write_spec(tmp_path, base, data, ranks=3, model_keys={"trust_remote_code": True})

    job = launchers.command(spec)
    assert job.status == 1
    assert (
        job.err == f"Error: Rank 1 failed: KeyError: 'only here'\nThe traceback is in {job.output}/logs/rank-1.log.\n"
    )
    assert "remote.py" in (job.output / "logs/rank-1.log").read_text()
    assert job.summary["status"] == "failed"
    assert "remote.py" in launchers.command(spec, "--debug", "launch.processes=2").err


def abort(message, _run):
    os.write(2, message)
    os.abort()


def test_a_rank_that_aborts_is_explained_from_what_it_logged_this_time(tmp_path, llama, data):
    spec = jobs.write_spec(tmp_path, llama, data, ranks=1)
    error = jobs.failure(spec, work=partial(abort, b"terminate called after throwing std::bad_alloc"))
    assert str(error).startswith("Rank 0 was ended by signal 6 (Aborted). The RAM is full.")

    with pytest.raises(ZlaunchError, match=r"\(Aborted\)\. Its last output"):
        jobs.fork_ranks(partial(abort, b""), None, RunFolder(tmp_path / "run"), "cpu", 1, None)


def test_a_rank_that_a_full_disk_silences_is_explained(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0))

    assert "No space left" in str(first_cause(RunFolder(tmp_path), {0: 1, 1: -signal.SIGTERM}))
