"""`zlaunch doctor --full` from the command line, with its real launcher and ranks."""

import os
import re
import signal
import sys

import pytest
import torch

from tests.support.launchers import survivors, zlaunch
from zlaunch.doctor import against_trl, command, full, host_time, jobs, kernels, stock_flux, training

_ALWAYS_USED = ("Matmul", "Attention", "Chunked loss", "Fused AdamW", "bitsandbytes", "Masks", "Sampling", "Experts")
KERNELS = {name: ["ok"] for name in _ALWAYS_USED}


def verdicts(out):
    found = {}
    for verdict, topic in re.findall(r"^(ok|note|skip|FAIL) +(\S+(?: \S+)?)  ", out, re.MULTILINE):
        found.setdefault(topic, []).append(verdict)
    return found


@pytest.fixture
def start(tmp_path, launch):
    """Starts the command, and checks afterwards that it has left its report and nothing else."""

    def started(plant=None, **variables):
        for name in ("work", "scratch"):
            (tmp_path / name).mkdir()
        variables |= {"HF_DATASETS_CACHE": str(tmp_path / "cache"), "TRITON_CACHE_DIR": str(tmp_path / "cache")}
        variables |= {"TMPDIR": str(tmp_path / "scratch")}
        return launch("doctor", "--full", env=variables, setup=plant, cwd=tmp_path / "work")

    yield started
    assert [path.name for path in (tmp_path / "work").iterdir()] == ["zlaunch-doctor-1.md"]
    assert list((tmp_path / "scratch").iterdir()) == []
    assert not (tmp_path / "cache").exists()
    assert tmp_path.name not in shared(tmp_path)


def shared(tmp_path):
    return (tmp_path / "work/zlaunch-doctor-1.md").read_text()


def assert_proved(launcher, measured_jobs):
    assert (launcher.status, launcher.err) == (0, ""), launcher.out
    found = verdicts(launcher.out)
    assert found.items() >= KERNELS.items()
    assert found["Parity"] == ["ok"] * (4 + measured_jobs)
    assert (found["Resume"], found["Memory"], len(found["Speed"])) == (["ok"], ["ok"] * measured_jobs, 2)
    return found


def _without_ratios():
    full.FullCheck._ratios = lambda _: iter(())


def _with_short_ratios():
    jobs.THIN = jobs.THIN._replace(layers=2)
    stock_flux.BLOCKS = dict.fromkeys(stock_flux.BLOCKS, 2)
    host_time.STEPS = 2
    against_trl.STEPS = 3


def _with_short_ratios_and_no_trl():
    """DistributedDataParallel calls gloo from C++, where the simulated GPU has no say."""
    _with_short_ratios()
    sys.modules["trl"] = None


def _refusing_to_launch_with_gpu_memory_held():
    _without_ratios()
    run_check = full.run_check

    def checked(*arguments):
        assert not torch.cuda.max_memory_allocated(), "the doctor's own process has used the GPU"
        run_check(*arguments)

    full.run_check = training.run_check = checked


@pytest.mark.gpu
def test_one_small_card_is_proved_and_shared_by_two_ranks(start, tmp_path):
    card = {"SIMULATED_GPU_BYTES": "3e9", "SIMULATED_GPU_TAKEN_BYTES": "8e8", "SIMULATED_GPU_RUNTIME_BYTES": "4e8"}
    launcher = start(_refusing_to_launch_with_gpu_memory_held, CUDA_VISIBLE_DEVICES="0", **card)

    assert assert_proved(launcher, measured_jobs=3)["Two ranks"] == ["ok"]
    assert "| heads of 64, shared keys, bf16, variable-length kernel: gradients |" in shared(tmp_path)
    assert re.search(r"\| outside torch's allocator \| (399|400)\.\d MB", shared(tmp_path))
    assert "| RAM of all ranks |" in shared(tmp_path)
    assert "Nothing was proved" not in launcher.out


@pytest.mark.gpu
@pytest.mark.sweep
def test_every_gpu_is_proved_in_fp16_where_there_is_no_bf16(start):
    cards = {"SIMULATED_GPUS": "3", "SIMULATED_GPU_BYTES": "2e9", "SIMULATED_GPU_CAPABILITY": "7.5"}
    launcher = start(_with_short_ratios_and_no_trl, **cards)

    found = assert_proved(launcher, measured_jobs=3)
    has_several = torch.cuda.device_count() > 1
    assert ("Two ranks" in found) != has_several
    assert (found["Long row"], found["Command"]) == (["ok" if has_several else "skip"], ["ok"])
    assert len(found["Host time"]) == (5 if has_several else 3)
    assert "pip install trl" in launcher.out or torch.version.cuda  # On real GPUs, nothing can be planted.


@pytest.mark.sweep
def test_cpu_ranks_prove_what_they_can_and_say_so(start, tmp_path):
    launcher = start(_with_short_ratios, CUDA_VISIBLE_DEVICES="")

    found = assert_proved(launcher, measured_jobs=2)
    assert found["Offload"] == found["Long row"] == ["skip"]
    assert (found["Compile"], found["Command"], found["TRL"]) == (["ok"], ["ok"], ["ok", "ok"])
    assert len(found["Host time"]) == 5
    assert "Nothing was proved of a GPU" in launcher.out
    assert "Nothing was proved of a GPU" in shared(tmp_path)


def _faults_in_training():
    from zlaunch.plan import memory
    from zlaunch.tensors.checkpoint import Checkpoint
    from zlaunch.zero.engine import Engine

    read = Checkpoint.read
    step = Engine.step
    Checkpoint.read = lambda self, kind, *rest, **named: read(self, kind, *rest, **named) * (kind != "exp_avg")
    Engine.step = lambda self, losses, rate, *rest: step(self, losses, lambda updates: 1.1 * rate(updates), *rest)
    memory.PROCESS = 0
    _without_ratios()
    os.environ["CXX"] = "absent"
    jobs.CPU_SHAPE = jobs.SMALL


@pytest.mark.sweep
def test_faults_in_training_are_each_found(start):
    launcher = start(_faults_in_training, CUDA_VISIBLE_DEVICES="")

    assert launcher.status == 1
    found = verdicts(launcher.out)
    assert found.items() >= KERNELS.items()
    assert (found["Parity"][:4], found["Memory"]) == (["FAIL"] * 4, ["FAIL"] * 2)
    assert (found["Resume"], found["Compile"]) == (["FAIL"], ["skip"])


def _missing_library(job, _device):
    raise OSError(f"{job.scratch}/libcublas.so: cannot open shared object file")


def _three_checks_crash():
    for name, check in (("Attention", _missing_library), ("Liger", lambda *_: os.kill(os.getpid(), signal.SIGKILL))):
        kernels.KERNELS[name] = kernels.KERNELS[name]._replace(check=check)
    jobs.CPU_SHAPE = jobs.SMALL
    command.compiler = lambda: 1 / 0


def test_a_crash_stops_no_other_check_and_ctrl_c_leaves_only_the_report(start, tmp_path):
    launcher = start(_three_checks_crash, CUDA_VISIBLE_DEVICES="")
    launcher.wait_for(lambda: "Liger" in verdicts(launcher.out) and launcher.ranks)
    ranks = launcher.ranks
    launcher.process.send_signal(signal.SIGINT)

    assert (launcher.status, survivors(ranks, 5)) == (130, [])
    found = verdicts(launcher.out)
    assert [found[name] for name in list(kernels.KERNELS)[:5]] == [["ok"], ["FAIL"], ["ok"], ["ok"], ["FAIL"]]
    assert "libcublas.so: cannot open" in launcher.out
    assert "train.packing: false" in launcher.out
    assert "Stopped before the end. 3 checks failed." in shared(tmp_path)
    assert "in _missing_library" in shared(tmp_path)


@pytest.mark.parametrize("arguments", [["--report", "a.md"], ["--full", "--report", "absent/a.md"]])
def test_a_report_that_would_not_be_written_is_refused_at_once(tmp_path, arguments):
    done = zlaunch("doctor", *arguments, cwd=tmp_path)

    assert (done.returncode, done.stdout, "--report" in done.stderr) == (2, "", True)
