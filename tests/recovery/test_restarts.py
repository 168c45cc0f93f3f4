"""`launch.restarts` starts the ranks again after a death, and after nothing else."""

import os
import signal
from functools import partial

import pytest
import yaml

from tests.support import faults, jobs, oracle
from zlaunch.errors import Activity
from zlaunch.files import write_json
from zlaunch.launch.diagnosis import Died, OutOfMemory, first_cause
from zlaunch.run.folder import RunFolder

ECC = "CUDA error: uncorrectable ECC error encountered"


def first_time(marker, fault):
    if not marker.exists():
        marker.touch()
        fault()


def crash():
    raise RuntimeError(ECC)


def plant_two_faults(folder):
    """Rank 0 crashes in step 2, before any checkpoint. The next time, rank 1 is killed in step 4."""
    faults.plant(faults.STEP, 2, partial(first_time, folder / "crashed", crash), rank=0)
    faults.plant(faults.STEP, 4, partial(first_time, folder / "killed", faults.kill), rank=1)


def test_two_nodes_resume_after_a_crash_and_a_kill(node, tmp_path, llama, data, rows):
    settings = {
        "train": {"steps": 5, "batch_size": 7, "max_grad_norm": 0},
        "launch": {"restarts": 2},
        "checkpoint": {"every": 2},
        "eval": {"every": 1, "prompts": ["red"], "max_new_tokens": 1},
        "report_to": ["tensorboard"],
    }
    spec = jobs.write_spec(tmp_path, llama, data, ranks=1, **settings)
    both = [node(number, spec, setup=partial(plant_two_faults, tmp_path)) for number in (0, 1)]
    assert [(launcher.status, launcher.err) for launcher in both] == [(0, "")] * 2

    job, expected = jobs.Job(tmp_path / "run"), oracle.train(llama, [rows] * 5, [0.1] * 5)
    oracle.assert_same_weights(oracle.load(job.output / "model"), expected.model)
    assert job.column("loss") == pytest.approx(expected.losses, abs=1e-5)
    assert [len(jobs.json_lines(job.output / f"samples/step-{step}.jsonl")) for step in range(6)] == [1] * 6
    assert (job.summary["status"], job.summary["resumed_from"]) == ("finished", 2)
    crashed, killed = job.summary["restarts"]
    assert crashed == {"cause": "death", "error": f"Rank 0 failed: RuntimeError: {ECC}"}
    assert killed["error"].startswith("Rank 1 was killed (SIGKILL)")
    assert "Starting the ranks again: restart 2 of 2." in both[0].out
    assert both[1].out.count("node 0 starts them again") == 2
    assert "uncorrectable ECC" in (job.output / "logs/rank-0.log").read_text()
    assert tracked_steps(job.output) == [1, 2, 3, 4, 5]


def tracked_steps(run):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return [event.step for event in EventAccumulator(str(run / "trackers/tensorboard")).Reload().Scalars("loss")]


def script_job(folder, text, ranks=1, train=None, **launch):
    """The script knows the number of its `attempt`, from 1."""
    counting = (
        "import os, pathlib, signal, sys, time\n"
        f"with open({str(folder)!r} + '/attempts-' + os.environ['RANK'], 'a') as file:\n"
        "    attempt = file.write('x') and file.tell()\n"
    )
    (folder / "script.py").write_text(counting + text)
    launch |= {"processes": ranks, "device": "cpu"}
    (folder / "spec.yaml").write_text(yaml.safe_dump({"output": str(folder / "run"), "launch": launch, "train": train}))
    return "run", folder / "spec.yaml", folder / "script.py"


def attempts(folder):
    return len((folder / "attempts-0").read_text())


def test_a_plain_script_runs_again_after_a_hang_until_the_restarts_are_used_up(launch, tmp_path):
    launcher = launch(*script_job(tmp_path, "time.sleep(999) if attempt == 1 else os.abort()", restarts=1, timeout=2))

    assert launcher.status == 1
    assert "Note: The job hung: no rank did any work" in launcher.out
    assert launcher.err.startswith("Error: Rank 0 was ended by signal 6")
    assert launcher.err.endswith("The restarts are used up (launch.restarts: 1).\n")
    assert attempts(tmp_path) == 2


CATCHING = """
import torch, zlaunch
session = zlaunch.Session()
session.prepare(net=(net := torch.nn.Linear(5, 1)))
for step in session.steps:
    if (attempt, step) == (1, 3):
        os.kill(os.getpid(), signal.SIGKILL)
    session.step(lambda rows: net(torch.stack(rows)).square().sum(), list(torch.eye(5)))
    if step == 3:
        try:
            session.run(lambda: 1 / 0)
        except ZeroDivisionError:
            pass
session.export()
"""


def test_a_session_resumes_after_a_kill_and_refuses_to_continue_after_a_caught_error(launch, tmp_path):
    """The error leaves the EMA in place of the weights. A refusal would recur, so it ends the job."""
    _, spec, script = script_job(tmp_path, CATCHING, train={"steps": 4, "ema": 0.9}, restarts=5)
    spec.write_text(spec.read_text() + "checkpoint: {every: 2}\n")
    launcher, job = launch("run", spec, script), jobs.Job(tmp_path / "run")

    assert launcher.status == 1
    assert "an earlier call failed halfway and its error was caught (ZeroDivisionError" in launcher.err
    assert (job.column("step"), job.summary["resumed_from"], attempts(tmp_path)) == ([1, 2, 3], 2, 2)
    assert not (job.output / "model").exists()


def stop_and_crash():
    os.kill(os.getppid(), signal.SIGTERM)
    crash()


def test_a_crash_after_a_stop_signal_is_the_end(launch, tmp_path, llama, data):
    spec = jobs.write_spec(tmp_path, llama, data, ranks=1, launch={"restarts": 1})
    launcher = launch("train", spec, setup=partial(faults.plant, faults.STEP, 1, stop_and_crash))

    assert (launcher.status, "uncorrectable ECC" in launcher.err) == (1, True)
    assert "restarts" not in jobs.Job(tmp_path / "run").summary


def cause_of(folder, message, explained=False, activity=None):
    (run := RunFolder(folder)).logs.mkdir()
    report = {"time": 0, "explained": explained, "exit_status": 1, "traceback": "", "activity": activity}
    write_json(run.rank_error(0), report | {"message": message})
    return first_cause(run, {0: 1})


@pytest.mark.parametrize(
    ("message", "explained", "restarts"),
    [
        ("DistBackendError: NCCL error: unhandled system error", False, True),
        ("OSError: [Errno 116] Stale file handle", False, True),
        ("OSError: [Errno 28] No space left on device", False, False),
        ("ModuleNotFoundError: No module named 'einops'", False, False),
        ("OutOfMemoryError: CUDA out of memory.", False, False),
        ("The gradients overflowed", True, False),
    ],
)
def test_an_error_that_would_recur_is_no_death(tmp_path, message, explained, restarts):
    assert isinstance(cause_of(tmp_path, message, explained), Died) == restarts


@pytest.mark.parametrize(
    ("message", "blamed"),
    [
        ("OutOfMemoryError: CUDA out of memory.", Activity.SAMPLING),
        ("Cuda failure 2 'out of memory'", Activity.TRAINING),
    ],
)
def test_memory_that_nccl_lacks_is_blamed_on_the_passes_that_filled_torchs_cache(tmp_path, message, blamed):
    cause = cause_of(tmp_path, message, activity=Activity.SAMPLING)

    assert (type(cause), cause.activity) == (OutOfMemory, blamed)
