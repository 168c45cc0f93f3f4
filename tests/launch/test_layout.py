"""Which machine this is, from the spec and from SLURM. No ranks start."""

import os
import signal
import socket
import subprocess
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from tests.support import jobs
from zlaunch.errors import UsageError
from zlaunch.launch.environment import rank_environment
from zlaunch.launch.multinode import Handshake, Leader
from zlaunch.launch.nodes import Address, NodeLayout, expand_nodelist, interface_of, note_on_idle_nodes
from zlaunch.spec.schema import LaunchSpec

SBATCH = Path(__file__).parents[2] / "examples/slurm.sbatch"
BATCH_SCRIPT = {"SLURM_JOB_ID": "12345", "SLURM_JOB_NUM_NODES": "3", "SLURM_NODEID": "0", "SLURM_PROCID": "0"}


def srun(nodes=3, tasks=None, **others):
    values = {"STEP_ID": 0, "STEP_NUM_NODES": nodes, "STEP_NUM_TASKS": tasks or nodes, "NODEID": nodes - 1} | others
    return BATCH_SCRIPT | {"SLURM_STEP_NODELIST": "gpu[08-10]"} | {f"SLURM_{k}": str(v) for k, v in values.items()}


@pytest.mark.parametrize(
    ("nodelist", "expanded"),
    [
        ("solo", "solo"),
        ("a,b", "a b"),
        ("gpu[008-010,014],spare", "gpu008 gpu009 gpu010 gpu014 spare"),
        ("gpu[3,9-10]", "gpu3 gpu9 gpu10"),
        ("head,gpu[1-2]", "head gpu1 gpu2"),
        ("rack[2-3]-n[09,11].ib,other[1]", "rack2-n09.ib rack2-n11.ib rack3-n09.ib rack3-n11.ib other1"),
    ],
)
def test_the_hosts_of_a_compressed_list(nodelist, expanded):
    assert expand_nodelist(nodelist) == expanded.split()


@pytest.mark.parametrize(
    ("launch", "variables", "expected"),
    [
        ({}, {}, NodeLayout()),
        ({"nodes": 2, "node_rank": 1, "address": "head"}, {}, NodeLayout(2, 1, ("head", 29500))),
        ({"nodes": 2, "node_rank": 0, "address": "[::1]:7"}, {}, NodeLayout(2, 0, ("::1", 7))),
        ({"nodes": 2, "node_rank": 0, "address": "::1"}, {}, NodeLayout(2, 0, ("::1", 29500))),
        ({"nodes": 1, "node_rank": 0, "address": "head"}, {}, NodeLayout()),
        ({}, srun(), NodeLayout(3, 2, ("gpu08", 22345))),
        ({"nodes": 3, "address": "gpu08-ib"}, srun(), NodeLayout(3, 2, ("gpu08-ib", 22345))),
        ({}, srun(STEP_ID=1), NodeLayout(3, 2, ("gpu08", 23342))),
        ({}, srun(nodes=1), NodeLayout()),
        ({"nodes": 1}, srun(tasks=24), NodeLayout()),
        ({"nodes": 1}, BATCH_SCRIPT, NodeLayout()),
        ({}, BATCH_SCRIPT | {"SLURM_JOB_NUM_NODES": "1"}, NodeLayout()),
        ({"nodes": 1}, srun(nodes=1, tasks=4), NodeLayout()),
        ({}, srun(JOB_NODELIST="cpu1,gpu[07-10]", JOB_NUM_NODES=5, GTIDS=2), NodeLayout(3, 2, ("gpu08", 22345))),
        # A batch job of one node, with the variables of the step that submitted it.
        ({}, srun(JOB_NUM_NODES=1, NODEID=0), NodeLayout()),
        ({}, srun(tasks=24, JOB_NUM_NODES=1, JOB_NODELIST="gpu08", NODEID=0, GTIDS=0), NodeLayout()),
        (
            {},
            srun(nodes=1, tasks=8, STEP_NODELIST="gpu08", JOB_NUM_NODES=1, JOB_NODELIST="gpu08", GTIDS=0),
            NodeLayout(),
        ),
        ({"nodes": 3, "node_rank": 1, "address": "head:9"}, srun(nodes=1), NodeLayout(3, 1, ("head", 9))),
    ],
)
def test_layouts(launch, variables, expected):
    assert NodeLayout.of(LaunchSpec(**launch), variables) == expected
    assert note_on_idle_nodes(LaunchSpec(**launch), variables) == ""


@pytest.mark.parametrize(
    "variables",
    [BATCH_SCRIPT, srun(STEP_ID=0xFFFFFFFA), srun(STEP_ID=""), srun(PTY_PORT=1), srun(JOB_NODELIST="gpu[08-09,11]")],
)
def test_a_command_that_srun_did_not_start_runs_on_one_node_and_says_so(monkeypatch, variables):
    monkeypatch.setattr(psutil.Process, "terminal", lambda _: "/dev/pts/0")

    assert NodeLayout.of(LaunchSpec(), variables) == NodeLayout()
    assert "allocated 3 nodes" in note_on_idle_nodes(LaunchSpec(), variables)


def test_a_batch_job_that_was_submitted_from_an_srun_shell_uses_all_nodes(monkeypatch):
    monkeypatch.setattr(psutil.Process, "terminal", lambda _: None)

    assert NodeLayout.of(LaunchSpec(), srun(PTY_PORT=1)).count == 3


def test_a_name_that_only_node_0_takes_for_loopback_is_refused(monkeypatch):
    handshake = Handshake(number=0, host="head", facts={})
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: [(socket.AF_INET, 0, 0, "", ("127.0.1.1", 1))])

    with pytest.raises(UsageError, match=r"head is 127\.0\.1\.1 on this machine"):
        Leader(NodeLayout(2, 0, Address("head", 1)), handshake, 60)


@pytest.mark.parametrize(
    ("launch", "variables", "key", "words"),
    [
        ({"nodes": 2, "address": "head"}, {}, "node_rank", "a number of its own"),
        ({"nodes": 2, "node_rank": 2, "address": "head"}, {}, "node_rank", "the last is 1"),
        ({"nodes": 2, "node_rank": 0}, {}, "address", "a rendezvous address"),
        ({"node_rank": 1}, {}, "nodes", "the number of machines is not"),
        ({"address": "head"}, {}, "nodes", "the number of machines is not"),
        ({"nodes": 2, "node_rank": 0, "address": "tcp://head:1"}, {}, "address", "not HOST or HOST:PORT"),
        ({"nodes": 2, "node_rank": 0, "address": "head:65536"}, {}, "address", "not HOST or HOST:PORT"),
        ({"nodes": 2, "node_rank": 0, "address": "head:0"}, {}, "address", "not HOST or HOST:PORT"),
        ({"nodes": 3}, BATCH_SCRIPT, "node_rank", "srun"),
        ({}, srun(tasks=24), "nodes", "24 tasks on 3 nodes"),
        ({}, srun(nodes=1, tasks=8, GTIDS="0,1,2,3,4,5,6,7"), "nodes", "8 tasks on one node"),
        ({"nodes": 3}, srun(tasks=24), "nodes", "24 tasks on 3 nodes"),
        ({"nodes": 2}, srun(), "nodes", "srun started 3 nodes"),
        ({"node_rank": 0}, srun(), "node_rank", "srun numbers the nodes"),
    ],
)
def test_what_would_hang_or_run_twice_is_refused(launch, variables, key, words):
    with pytest.raises(UsageError) as refusal:
        NodeLayout.of(LaunchSpec(**launch), variables)

    assert (refusal.value.key, words in str(refusal.value)) == (f"launch.{key}", True)


def test_the_command_line_refuses_with_the_keys_line_and_leaves_output_alone(tmp_path):
    (tmp_path / "rows.jsonl").touch()
    job = jobs.command(jobs.write_spec(tmp_path, "some/model", "rows.jsonl"), "launch.nodes=2", "launch.node_rank=2")

    assert job.status == 2
    assert job.err.startswith("Error: override launch.node_rank=2: `launch.node_rank`: nodes count from 0")
    assert not job.output.exists()


def test_every_interface_at_once_is_refused():
    with pytest.raises(UsageError, match="every interface"):
        Address("0.0.0.0", 1).resolved()


def test_ranks_get_the_interface_that_has_our_address(monkeypatch):
    addresses = {"eth1": "192.0.2.1", "eth10": "192.0.2.10"}
    table = {name: [SimpleNamespace(family=socket.AF_INET, address=ip)] for name, ip in addresses.items()}
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: table)
    monkeypatch.delenv("NCCL_SOCKET_IFNAME", raising=False)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "ib0")

    several, alone = rank_environment("cpu", 1, interface_of("192.0.2.10")), rank_environment("cpu", 1)
    assert (several["NCCL_SOCKET_IFNAME"], several["GLOO_SOCKET_IFNAME"]) == ("=eth10", "ib0")
    assert (alone["NCCL_SOCKET_IFNAME"], alone["GLOO_SOCKET_IFNAME"]) == ("lo", "lo")


@pytest.fixture
def sbatch(tmp_path):
    """Runs the example with stand-ins for SLURM's two commands, and returns its status and their calls."""

    def sbatch(srun_does, *arguments):
        for name, body in (("srun", srun_does), ("scontrol", "")):
            (tmp_path / name).write_text(f'#!/bin/bash\n(IFS="|"; echo "{name}|$*" >> {tmp_path}/calls)\n{body}\n')
            (tmp_path / name).chmod(0o755)
        (tmp_path / "calls").touch()
        env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "7"}
        status = subprocess.run(["bash", SBATCH, *arguments], env=env, timeout=60, capture_output=True).returncode
        return status, (tmp_path / "calls").read_text().splitlines()

    return sbatch


@pytest.mark.parametrize("status", [0, 1, 2, 128 + signal.SIGTERM, 128 + signal.SIGUSR1])
def test_the_batch_script_requeues_only_at_the_time_limit(sbatch, status):
    srun_call = "srun|--ntasks-per-node=1|--kill-on-bad-exit=0|--wait=120|zlaunch|train|my spec.yaml|train.steps=9"
    requeue = ["scontrol|requeue|7"] if status == 128 + signal.SIGUSR1 else []

    assert sbatch(f"exit {status}", "my spec.yaml", "train.steps=9") == (status, [srun_call, *requeue])


def test_the_batch_script_outlives_preemptions_signal(sbatch):
    assert sbatch("kill -TERM $PPID; sleep 0.2; exit 143", "spec.yaml")[0] == 143  # and not -15


def test_the_batch_script_refuses_to_restart_each_time(sbatch):
    assert sbatch("", "spec.yaml", "--restart") == (2, [])
