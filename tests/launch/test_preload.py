"""Ranks that are forked from the fork server. Only a cold command has one."""

import json
import os
import signal
from importlib import metadata
from pathlib import Path

import psutil
import pytest
from packaging.version import Version

from tests.support import jobs, pipelines
from tests.support.launchers import survivors
from tests.support.sweeps import sweep

# Each rank writes down how it was started. Rank 1 kills itself if it finds the file `die`.
TASK = """
import json, os, sys
from pathlib import Path
import accelerate.tracking, psutil, torch, zlaunch

{top}

class Noting(zlaunch.CustomTask):
    def models(self):
        torch.manual_seed(0)
        self.line = torch.nn.Linear(3, 1)
        return {{"line": self.line}}

    def data(self, rows):
        return list(range(8))

    def loss(self, batch, device):
        if os.environ["RANK"] == "1" and batch.step == 2 and Path("die").exists():
            Path("die").unlink()
            os.kill(os.getpid(), 9)
        facts = {{
            "is_forked": "ZLAUNCH_FORK_SERVER" in psutil.Process().environ(),
            "leads_a_session": os.getsid(0) == os.getpid(),
            "of_the_launcher": len(psutil.Process().parent().children()),
            "parent": psutil.Process().parent().cmdline()[-2],
            "threads": torch.get_num_threads(),
            "modules": list(sys.modules),
            "trackers": accelerate.tracking.get_available_trackers(),
        }}
        Path(f"rank-{{os.environ['RANK']}}.json").write_text(json.dumps(facts, default=str))
        return self.line(torch.ones(len(batch.examples), 3, device=device)).square().sum()
"""
IN_THE_SERVER = "import os\nif 'ZLAUNCH_FORK_SERVER' in os.environ:\n    {}\n"


def noting_spec(folder, top="", **launch):
    (folder / "task.py").write_text(TASK.format(top=top))
    spec = {
        "task": "task.py:Noting",
        "output": str(folder / "run"),
        "train": {"steps": 2, "batch_size": 4, "precision": "fp32"},
        "checkpoint": {"every": 1},
        "launch": {"processes": 2, "device": "cpu"} | launch,
    }
    (folder / "spec.yaml").write_text(json.dumps(spec))
    return folder / "spec.yaml"


def noted(spec, startup="", **variables):
    """Runs the job, with `startup` as every Python's sitecustomize, and returns what each rank wrote down."""
    if startup:
        (site := spec.parent / "site").mkdir()
        (site / "sitecustomize.py").write_text(startup)
        variables["PYTHONPATH"] = f"{site}:{Path.cwd()}"
    job = jobs.command(spec, env=variables)
    assert (job.status, job.err) == (0, "")
    assert job.column("step") == [1, 2]
    return [json.loads(path.read_text()) for path in sorted(spec.parent.glob("rank-*.json"))]


def test_a_forked_rank_is_what_a_new_python_would_be(tmp_path):
    ranks = noted(noting_spec(tmp_path, processes=3), OMP_NUM_THREADS="2")

    assert len(ranks) == 3
    for rank in ranks:
        assert rank["is_forked"]
        assert rank["leads_a_session"]
        assert (rank["parent"], rank["of_the_launcher"]) == ("train", 3)  # The server has gone.
        assert rank["threads"] == min(2, psutil.cpu_count(logical=False))
        assert not {"mlflow", "torch._inductor.compile_fx"} & set(rank["modules"])
        assert "mlflow" in rank["trackers"]


@pytest.mark.sweep
def test_a_variable_that_the_tasks_file_sets_holds_for_the_ranks_imports(tmp_path):
    ranks = noted(noting_spec(tmp_path, top="os.environ['OMP_NUM_THREADS'] = '1'"), OMP_NUM_THREADS="2")

    assert [(rank["is_forked"], rank["threads"]) for rank in ranks] == [(False, 1)] * 2
    assert "changed OMP_NUM_THREADS" in (tmp_path / "run/logs/launcher.log").read_text()


@pytest.mark.parametrize(
    "fault",
    [
        sweep("os._exit(1)", id="the server dies"),
        sweep("import threading; threading.Thread(target=threading.Event().wait, daemon=True).start()", id="a thread"),
        sweep("import torch; torch.set_num_threads(2); torch.ones(1 << 20).sum()", id="OpenMP has run"),
    ],
)
def test_ranks_start_as_new_pythons_where_a_fork_is_unsafe(tmp_path, fault):
    ranks = noted(noting_spec(tmp_path), IN_THE_SERVER.format(fault))

    assert [rank["is_forked"] for rank in ranks] == [False, False]


@pytest.mark.sweep
def test_a_forked_ranks_death_is_seen_and_the_job_restarts(tmp_path):
    (tmp_path / "die").touch()
    ranks = noted(noting_spec(tmp_path, restarts=1))

    assert [rank["is_forked"] for rank in ranks] == [False, False]
    assert "SIGKILL" in jobs.Job(tmp_path / "run").summary["restarts"][0]["error"]


@pytest.mark.gpu
@pytest.mark.skipif("SIMULATED_GPUS" not in os.environ, reason="needs the simulated GPU")
@pytest.mark.parametrize("has_started", [False, sweep(True)])
def test_gpu_ranks_are_forked_unless_an_import_has_started_cuda(tmp_path, has_started):
    startup = "from tests.simulated_gpu import install\ninstall()\n"
    if has_started:  # Then it fails in every fork.
        startup += IN_THE_SERVER.format("import torch; torch.cuda.init = lambda: 1 / 0")
    ranks = noted(noting_spec(tmp_path, device="cuda"), startup)

    assert [rank["is_forked"] for rank in ranks] == [not has_started] * 2


@pytest.mark.gpu
@pytest.mark.sweep
@pytest.mark.skipif("SIMULATED_GPUS" not in os.environ, reason="needs the simulated GPU")
@pytest.mark.skipif(Version(metadata.version("peft")) < Version("0.22"), reason="peft itself imports bitsandbytes")
@pytest.mark.parametrize("task", ["sft", "diffusion"])
def test_an_installed_bitsandbytes_does_not_keep_gpu_ranks_from_being_forked(tmp_path, request, task):
    """On a real GPU, importing it starts CUDA."""
    fixture = request.getfixturevalue
    keys = {"ranks": 1, "train": {"steps": 1}, "lora": {"rank": 2}}
    if task == "sft":
        spec = jobs.write_spec(tmp_path, fixture("llama"), fixture("data"), **keys)
    else:
        spec = pipelines.write_spec(tmp_path, fixture("pipeline_of")("sd"), fixture("images"), **keys)
    trial = "import sys, torch; torch.cuda.init = lambda: 'bitsandbytes' in sys.modules or open('forked', 'w')"
    startup = "from tests.simulated_gpu import install\ninstall()\n" + IN_THE_SERVER.format(trial)
    (tmp_path / "sitecustomize.py").write_text(startup)
    job = jobs.command(spec, "launch.device=cuda", env={"PYTHONPATH": f"{tmp_path}:{Path.cwd()}"})

    assert (job.status, job.err) == (0, "")
    assert (tmp_path / "forked").exists()
    assert "imports the libraries itself" not in (tmp_path / "run/logs/launcher.log").read_text()


@pytest.mark.sweep
def test_each_node_forks_its_own_ranks(node, tmp_path):
    spec = noting_spec(tmp_path, processes=1)
    launchers = [node(number, spec, cold=True, cwd=tmp_path) for number in (0, 1)]

    assert [(launcher.status, launcher.err) for launcher in launchers] == [(0, "")] * 2
    assert [json.loads((tmp_path / f"rank-{rank}.json").read_text())["is_forked"] for rank in (0, 1)] == [True, True]


@pytest.mark.parametrize(
    ("number", "status"), [(signal.SIGKILL, -9), sweep(signal.SIGINT, 130), sweep(0, 2, id="a refused task")]
)
def test_the_server_never_outlives_the_launcher(launch, tmp_path, number, status):
    spec = noting_spec(tmp_path, top="raise zlaunch.errors.UsageError('refused')")
    (tmp_path / "sitecustomize.py").write_text(IN_THE_SERVER.format("open('started', 'w')"))
    launcher = launch("train", spec, cold=True, cwd=tmp_path, env={"PYTHONPATH": f"{tmp_path}:{Path.cwd()}"})
    launcher.wait_for((tmp_path / "started").exists)
    (server,) = launcher.process.children()
    os.kill(launcher.process.pid, number)

    assert launcher.status == status
    assert survivors([server], 3) == []
