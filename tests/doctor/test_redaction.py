"""The report names no private path, person, machine or token."""

import signal
import socket
import sysconfig
from pathlib import Path

import pytest

import zlaunch
from zlaunch.doctor.results import CheckResult, crashed, redacted, report
from zlaunch.launch.diagnosis import first_cause
from zlaunch.run.folder import RunFolder


@pytest.fixture(autouse=True)
def _someones_machine(monkeypatch):
    monkeypatch.setenv("USER", "ada")
    monkeypatch.setenv("HF_HOME", "/mnt/Ada Lovelace (lab), 2/hub")
    monkeypatch.setenv("WANDB_API_KEY", "0123abcd4567")
    monkeypatch.setattr(socket, "gethostname", lambda: "node-7.lab.example")


@pytest.mark.parametrize(
    ("text", "shared"),
    [
        ("No such file: '/data/secret project/rows.jsonl'.", "No such file: '<path>'."),
        ("9 GB free in /mnt/Ada Lovelace (lab), 2/hub, which is read-only", "9 GB free in <path>, which is read-only"),
        ("see ~/work/a.log or ../other/b.log", "see <path> or <path>"),
        ("-I/opt/acme/include LD_PATH=/opt/a:/opt/b", "-I<path> LD_PATH=<path>:<path>"),
        ('File "/home/bo b/env/lib/site-packages/torch/cuda.py", line 3', 'File "torch/cuda.py", line 3'),
        (f'File "{Path(zlaunch.__file__).parent}/cli.py"', 'File "zlaunch/cli.py"'),
        (f'File "{sysconfig.get_path("stdlib")}/runpy.py"', 'File "python/runpy.py"'),
        ("node-7:41:52 [0] NCCL WARN on node-7.lab.example", "<host>:41:52 [0] NCCL WARN on <host>"),
        (
            "peer [10.0.3.17]:4410, fe80::1ff:fe23:4567 and 10.0.3.18.",
            "peer [<address>]:4410, <address> and <address>.",
        ),
        ("ada owns torchinductor_ada, unlike adam", "<user> owns torchinductor_<user>, unlike adam"),
        ("keys 0123abcd4567 and hf_" + "x" * 30, "keys <token> and <token>"),
        ("401 for https://me:word@proxy.example/a, says bob@corp.example", "401 for <url> says <address>"),
        ("CUDA_VISIBLE_DEVICES is 'GPU-8932f937-d72c-4106'", "CUDA_VISIBLE_DEVICES is '<gpu>'"),
    ],
)
def test_what_is_private_is_replaced(text, shared):
    assert redacted(text) == shared


@pytest.mark.parametrize(
    "text",
    ["1.2 GB/s, 30 tokens/s and 3 / 4", "64 MB free in /dev/shm, of", "torch 2.11.0+cu130 at 12:30:01", "c10::Error"],
)
def test_the_rest_is_kept(text):
    assert redacted(text) == text


def test_every_text_of_a_finding_is_redacted():
    result = CheckResult("Parity", "failed in /srv/acme/a", "FAIL", "See /srv/acme/b", log="ada on node-7: /srv/acme/c")
    written = report([result], "1 check failed.", 1)

    assert [word for word in ("acme", "ada ", "node-7") if word in written] == []
    assert "<user> on <host>: <path>" in written


def test_a_rank_that_aborts_leaves_no_pointer_to_a_log_that_is_deleted(tmp_path):
    run = RunFolder(tmp_path)
    run.logs.mkdir()
    error = first_cause(run, {0: -signal.SIGABRT})

    assert str(run.logs) in str(error)
    assert crashed("All-reduce", "failed", error, "", run).text == "failed:\nRank 0 was ended by signal 6 (Aborted)."
