"""What a container or a SLURM job leaves a process, and what the ranks' environment makes of it."""

import os
from types import SimpleNamespace

import psutil
import pytest

from zlaunch import host
from zlaunch.compat.versions import has_pinned_memory_limits
from zlaunch.launch.environment import rank_environment
from zlaunch.plan.hardware import Machine

GB = 10**9
V1 = "4:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc\n0::/\n"
SETUPS = {
    "no limit": ("0::/\n", {"cpu.max": "max 100000", "memory.max": "max"}, 128, 500),
    "v2 container": (
        "0::/\n",
        {
            "cpu.max": "1550000 100000",
            "memory.max": 64 * GB,
            "memory.stat": f"anon {3 * GB}\nfile {50 * GB}\nshmem {GB}",
        },
        16,
        60,
    ),
    "v2 job above its step": (
        "0::/slurm/job/step\n",
        {"slurm/job/memory.max": 32 * GB, "slurm/job/step/memory.max": "max", "slurm/cpu.max": "800000 100000"},
        8,
        32,
    ),
    "v1 container": (
        V1,
        {
            "cpu/cpu.cfs_quota_us": 200000,
            "cpu/cpu.cfs_period_us": 50000,
            "memory/memory.limit_in_bytes": 16 * GB,
            "memory/memory.stat": f"total_rss {2 * GB}\ntotal_cache {9 * GB}",
        },
        4,
        14,
    ),
    "v1 with no limit": (
        V1,
        {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000, "memory/memory.limit_in_bytes": 2**63 - 4096},
        128,
        500,
    ),
}


@pytest.mark.parametrize("name", SETUPS)
def test_the_tightest_cgroup_limits_threads_and_memory(tmp_path, monkeypatch, name):
    cgroups, files, cpus, gigabytes = SETUPS[name]
    for path, text in {"cgroups": cgroups.strip(), **files}.items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(f"{text}\n")
    monkeypatch.setattr(host, "CGROUPS", tmp_path)
    monkeypatch.setattr(host, "PROCESS_CGROUPS", tmp_path / "cgroups")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(128))
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=1000 * GB, available=500 * GB))
    monkeypatch.setattr(psutil.Process, "memory_info", lambda _: SimpleNamespace(rss=7))
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)

    assert rank_environment("cpu", 2)["OMP_NUM_THREADS"] == str(cpus // 2)
    assert Machine.detect().host_memory == gigabytes * GB + 7  # The launcher's memory is part of the job.


@pytest.mark.parametrize(
    ("name", "given"),
    [("PYTORCH_ALLOC_CONF", None), ("PYTORCH_ALLOC_CONF", ""), ("PYTORCH_CUDA_ALLOC_CONF", "max_split_size_mb:64")],
)
def test_pinned_memory_is_not_rounded_up_whatever_else_the_user_sets(monkeypatch, name, given):
    for variable in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"):
        monkeypatch.delenv(variable, raising=False)
    if given is not None:
        monkeypatch.setenv(name, given)
    settings = rank_environment("cuda", 1)[name]

    assert settings.startswith("expandable_segments:True" if given is None else given)
    assert ("pinned_max_round_threshold_mb:1,pinned_max_cached_size_mb:1" in settings) == has_pinned_memory_limits()
    assert not settings.startswith(",")
