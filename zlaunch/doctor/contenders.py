"""Times a whole command, of zlaunch or of a peer, on one spec.

Nothing is put into its processes. Each contender times its own steps, and writes them to metrics.jsonl as zlaunch does.
"""

import json
import os
import shutil
import statistics
import subprocess
import sys
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import yaml

from zlaunch.errors import ZlaunchError
from zlaunch.launch.environment import FOREIGN_PREFIXES, rank_environment
from zlaunch.training.heap import keeping_variables

UNSTEADY_STEPS = 2
LOSS_TOLERANCE = 0.03  # Each contender draws its own initial LoRA.
LOG_LINES = 15


@dataclass(frozen=True)
class Contender:
    name: str
    module: str | None = None  # that torchrun starts; None for `zlaunch train`
    arguments: tuple[str, ...] = ()  # after the spec
    is_tuned: bool = False  # whether it gets the allocator settings under which zlaunch's ranks take their steps
    checkout: Path | None = None  # It comes first on Python's path.


class Timing(NamedTuple):
    whole: float
    outside: float  # of the steps
    first_step: float
    steady_step: float  # the mean, since rows differ in length
    peak_bytes: float  # the largest process's resident size, or the most on one GPU
    mean_loss: float
    steady_tokens: float = 0  # that a steady step of GRPO generates


ZLAUNCH = Contender("zlaunch")
TRL = Contender("TRL under ZeRO-3", "zlaunch.doctor.trl_peer")
FASTEST_TRL = Contender("TRL at its fastest", "zlaunch.doctor.trl_peer", ("--fastest",), is_tuned=True)


def measure(contender: Contender, spec: dict[str, Any], folder: Path, timeout: float | None = None) -> Timing:
    """Runs the contender in `folder`, which it empties first."""
    shutil.rmtree(folder, ignore_errors=True)
    output = folder / "output"
    output.mkdir(parents=True)
    spec_file = folder / "spec.yaml"
    spec_file.write_text(yaml.safe_dump(spec | {"output": str(output)}))
    ranks = spec["launch"]["processes"]
    device = spec["launch"]["device"]
    command = ["zlaunch", "train"]
    if contender.module:
        command = ["zlaunch.doctor.torchrun", f"--nproc-per-node={ranks}"]
        command += [f"--log-dir={folder}", "-m", contender.module]  # It would leave a folder in TMPDIR otherwise.
    command = [sys.executable, "-m", *command, str(spec_file), *contender.arguments]

    started = time.monotonic()
    status, resident = _run(command, folder, _environment(contender, device, ranks), timeout)
    seconds = time.monotonic() - started
    if status:
        what = f"took over {timeout:.0f} s" if timeout and seconds >= timeout else "failed"
        raise ZlaunchError(f"{contender.name} {what}:\n{_last_words(folder / 'log')}")

    lines = [json.loads(line) for line in (output / "metrics.jsonl").read_text().splitlines()]
    steps = [line["seconds"] for line in lines]
    reported = max(line.get("peak_memory_bytes", 0) for line in lines)
    return Timing(
        whole=seconds,
        outside=seconds - sum(steps),
        first_step=steps[0],
        steady_step=statistics.mean(steps[UNSTEADY_STEPS:]),
        peak_bytes=reported if device == "cuda" else max(reported, resident),
        mean_loss=statistics.mean(float("nan" if line.get("loss") is None else line["loss"]) for line in lines),
        steady_tokens=statistics.mean(line.get("tokens", 0) for line in lines[UNSTEADY_STEPS:]),
    )


def did_the_same_work(one: Timing, other: Timing) -> bool:
    return abs(one.mean_loss - other.mean_loss) <= LOSS_TOLERANCE * other.mean_loss


def _environment(contender: Contender, device: str, ranks: int) -> dict[str, str]:
    variables = {name: value for name, value in os.environ.items() if not name.startswith(FOREIGN_PREFIXES)}
    if contender.module:  # A peer gets the same threads and network as zlaunch's ranks.
        tuned = rank_environment(device, ranks) | (keeping_variables() if device == "cpu" else {})
        is_shared = ("OMP_", "GLOO_", "NCCL_", "CUDA_VISIBLE_DEVICES")
        variables |= {name: value for name, value in tuned.items() if contender.is_tuned or name.startswith(is_shared)}
    if contender.checkout:
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, (str(contender.checkout), variables.get("PYTHONPATH"))))
    return variables


def _run(command: list[str], folder: Path, variables: dict[str, str], timeout: float | None) -> tuple[int, int]:
    """Returns the exit status, and the largest resident size of any process under the command."""
    with (folder / "log").open("w") as log:
        process = psutil.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=variables, cwd=folder)
    timer = threading.Timer(timeout or threading.TIMEOUT_MAX, _kill, [process])
    timer.start()
    try:
        _, status, usage = os.wait4(process.pid, 0)
    finally:
        timer.cancel()
        _kill(process)
        process.wait()
    return status, usage.ru_maxrss * 1024


def _kill(process: psutil.Process) -> None:
    """Ends its ranks too, which torchrun puts in sessions of their own."""
    with suppress(psutil.NoSuchProcess):
        for one in (process, *process.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                one.kill()


def _last_words(log: Path) -> str:
    """torchrun follows a rank's traceback with a long one of its own, which says nothing."""
    lines = log.read_text(errors="replace").splitlines()
    return "\n".join(([line for line in lines if line.startswith("[rank0]")] or lines)[-LOG_LINES:])
