"""Two ways to run real ZeRO-3 ranks, each under a timeout.

`forked` forks the ranks from a process that has the libraries imported already, which saves most of a tiny job's time.
`command` and `zlaunch` start the command line cold, at 15 times the cost. launchers.py has forked ones of those names.
"""

import io
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
import yaml

from zlaunch.errors import Stopped, ZlaunchError
from zlaunch.job.train import prepare_job, run_job
from zlaunch.launch.diagnosis import first_cause
from zlaunch.launch.environment import rank_environment
from zlaunch.run.events import Summary
from zlaunch.run.folder import RunFolder
from zlaunch.spec import SpecFile
from zlaunch.training.worker import LAUNCHER_VARIABLE, RUN_VARIABLE, serve
from zlaunch.ui.screen import Screen

TIMEOUT = 240
ZLAUNCH = [sys.executable, "-m", "zlaunch"]
_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["tests.support.warm"])


@dataclass
class Job:
    output: Path
    status: int = 0
    out: str = ""
    err: str = ""

    @property
    def metrics(self):
        return json_lines(self.output / "metrics.jsonl")

    def column(self, name):
        return [line.get(name) for line in self.metrics]

    @property
    def summary(self):
        return json.loads((self.output / "summary.json").read_text())


def json_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def write_spec(folder, model, data, ranks=2, **sections):
    """On CPU ranks, in file order, with plain SGD, and with nothing prefetched or kept gathered."""
    spec = {
        "task": "sft",
        "model": {"path": str(model)},
        "data": {"path": str(data), "shuffle": False},
        "output": str(folder / "run"),
        "train": {"optimizer": "sgd", "learning_rate": 0.1, "schedule": "constant", "batch_size": 4},
        "launch": {"processes": ranks, "device": "cpu"},
        "zero": {"resident": False, "deepspeed": {"stage3_prefetch_bucket_size": 0}},
    }
    if sections.get("task", "sft") in ("sft", "dpo"):
        spec["data"]["template"] = False  # the oracles join a prompt and a completion bare
    for name, values in sections.items():
        name = name.removesuffix("_keys")
        spec[name] = spec.get(name, {}) | values if isinstance(values, dict) else values
    folder.mkdir(exist_ok=True)
    (folder / "spec.yaml").write_text(yaml.safe_dump(spec))
    return folder / "spec.yaml"


def command(spec, *arguments, env=None, program=ZLAUNCH, cwd=None):
    done = subprocess.run(
        [*program, "train", spec, *arguments],
        capture_output=True,
        text=True,
        timeout=TIMEOUT,
        env=os.environ | (env or {}),
        cwd=cwd or spec.parent,
    )
    return Job(Path(yaml.safe_load(spec.read_text())["output"]), done.returncode, done.stdout, done.stderr)


def zlaunch(*arguments, cwd=None):
    return subprocess.run([*ZLAUNCH, *arguments], capture_output=True, text=True, timeout=TIMEOUT, cwd=cwd)


def prepared(spec, *overrides, accept_changes=False):
    """All that the launcher does before it starts the ranks."""
    spec_file, out = SpecFile(spec, overrides), io.StringIO()
    run = RunFolder(Path(spec_file.spec.output))
    with run.claimed():
        plan = prepare_job(spec_file, run, Screen(out), Summary(run), accept_changes=accept_changes)
    return run, plan, out.getvalue()


def forked(spec, *overrides, work=None, accept_changes=False):
    """Raises what the user would be shown if the job fails. `work(run)` replaces what a rank does."""
    spec_file, out = SpecFile(spec, overrides), io.StringIO()
    run = RunFolder(Path(spec_file.spec.output))
    with run.claimed(), Summary(run) as summary:
        run_job(spec_file, run, Screen(out), summary, partial(fork_ranks, work), accept_changes=accept_changes)
    return Job(run.path, out=out.getvalue())


def on_ranks(spec, *overrides, work):
    """Runs `work(run)` on each rank of the prepared job, in place of training."""
    run, plan, _ = prepared(spec, *overrides)
    fork_ranks(work, None, run, plan.spec.launch.device, plan.ranks, None)


def fork_ranks(work, _module, run, device, count, _progress):
    store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True)
    variables = rank_environment(device, count) | {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(store.port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "WORLD_SIZE": str(count),
        "LOCAL_WORLD_SIZE": str(count),
        RUN_VARIABLE: str(run.path),
    }
    # Real CUDA does not survive a fork.
    context = multiprocessing.get_context("spawn") if device == "cuda" and torch.version.cuda else _FORKS
    ranks = [context.Process(target=_rank, args=(rank, variables, work)) for rank in range(count)]
    for process in ranks:
        process.start()
    deadline = time.monotonic() + TIMEOUT
    while any(p.is_alive() for p in ranks) and not any(p.exitcode for p in ranks) and time.monotonic() < deadline:
        time.sleep(0.02)
    # Their parent is the fork server, so a SIGTERM from here would ask for a checkpoint.
    codes = [-signal.SIGTERM if process.is_alive() else process.exitcode for process in ranks]
    for process in ranks:
        process.kill()
        process.join()
    if time.monotonic() > deadline:
        raise TimeoutError(f"the ranks of {run.path} hung")
    if failed := {rank: code for rank, code in enumerate(codes) if code}:
        raise first_cause(run, failed)


def failure(spec, *overrides, work=None):
    try:
        forked(spec, *overrides, work=work)
    except (ZlaunchError, Stopped) as error:
        return error
    raise AssertionError("the job succeeded")


def _rank(rank, variables, work):
    from zlaunch.training.loop import train_rank

    os.environ.update(variables, RANK=str(rank), LOCAL_RANK=str(rank), **{LAUNCHER_VARIABLE: str(os.getppid())})
    torch.set_num_threads(1)
    os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))  # launchers.py says why.
    serve(work or train_rank)
