"""`zlaunch doctor` finds what is really wrong, and passes a machine that trains."""

import re
import shutil
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from tests.support import jobs
from zlaunch.doctor import command, hardware
from zlaunch.plan.hardware import Machine

NO_GPU = Machine(gpus=0, gpu_name="", gpu_memory=0, gpus_have_bf16=True, host_memory=1 << 34)


def verdicts(out):
    return {topic: verdict for verdict, topic in re.findall(r"^(ok|note|FAIL) +(\S+(?: \S+)?)  ", out, re.MULTILINE)}


def program(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


def test_a_machine_that_trains_passes_and_is_left_clean(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    done = jobs.zlaunch("doctor")

    assert (done.returncode, done.stderr) == (0, "")
    assert verdicts(done.stdout).keys() >= {"Versions", "Compiler", "GPUs", "Shared memory", "Disk", "All-reduce"}
    assert verdicts(done.stdout)["All-reduce"] == verdicts(done.stdout)["Versions"] == "ok"
    assert list(tmp_path.glob("zlaunch-*")) == []


def test_an_all_reduce_that_gives_a_wrong_sum_fails(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(
        "import os\nif os.environ.get('RANK') == '1' or os.environ.get('WORLD_SIZE') == '1':\n"
        "    import torch.distributed as dist\n"
        "    real = dist.all_reduce\n"
        "    dist.all_reduce = lambda values: (real(values), values[-1].add_(1))\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    done = jobs.zlaunch("doctor")

    assert (done.returncode, verdicts(done.stdout)["All-reduce"]) == (1, "FAIL")
    assert "got a wrong sum" in done.stdout


def test_a_torch_that_does_not_import_is_reported(tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text("raise OSError('libcudnn.so.9: cannot open shared object file')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    done = jobs.zlaunch("doctor")

    assert (done.returncode, done.stderr, verdicts(done.stdout)["PyTorch"]) == (1, "", "FAIL")
    assert "libcudnn" in done.stdout


def test_a_compiler_that_is_absent_or_lacks_the_headers(tmp_path, monkeypatch):
    monkeypatch.setenv("CC", str(tmp_path / "cc"))
    assert "is not on the PATH" in command.compiler().text

    program(tmp_path / "cc", "echo 'probe.c:1:10: fatal error: Python.h: No such file or directory' >&2; exit 1")
    assert command.compiler().text.endswith("fails: Python.h: No such file or directory")


@pytest.mark.parametrize(("release", "verdict"), [("13.1", "ok"), ("11.8", "note"), (None, "note")])
def test_the_toolkit_must_be_of_torchs_cuda(tmp_path, release, verdict):
    if release:
        program(tmp_path / "bin/nvcc", f"echo 'Cuda compilation tools, release {release}, V{release}.89'")

    assert command.toolkit(str(tmp_path), "13.0").verdict == verdict


def test_a_rented_gpu_that_torch_cannot_use_fails():
    result = hardware.gpus(replace(NO_GPU, unseen_gpu="Update the driver."))

    assert hardware.gpus(NO_GPU).verdict == "note"
    assert (result.verdict, result.fix) == ("FAIL", "Update the driver.")


def test_dockers_default_shared_memory_and_a_small_disk_get_a_fix(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=64 << 20))

    assert "--shm-size" in hardware.shared_memory(NO_GPU).fix
    assert {result.verdict for result in hardware.disks()} == {"note"}


@pytest.mark.gpu
def test_the_all_reduce_runs_on_every_gpu():
    assert f"right on {torch.cuda.device_count()} GPU" in jobs.zlaunch("doctor").stdout
