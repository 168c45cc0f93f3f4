"""Whether anything is lost to SIGKILL or a full disk: python -m benchmarks.faults [KILLS]

One run is killed again and again, in its launcher or a rank, at random moments of its steps, checkpoints and export.
Another has its disk filled during a save. That disk is a tmpfs in a mount namespace of its own, which needs `unshare`.
Both must end with the weights of an unbroken run, bit for bit.
"""

import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import torch

from tests.support import jobs, tiny
from tests.support.files import tensors_in
from zlaunch.run.folder import RunFolder
from zlaunch.tensors.checkpoint import Checkpoint

SIZES = {"hidden_size": 384, "intermediate_size": 1025, "num_hidden_layers": 4, "attention_dropout": 0.1}
DISK_BYTES = 400_000_000
ORPHAN_SECONDS = 2


def require(condition: object, failure: str) -> None:
    if not condition:
        raise SystemExit(f"FAILED: {failure}")


def start(spec: Path, output: Path) -> psutil.Popen:
    command = [*jobs.ZLAUNCH, "train", spec, f"output={output}"]
    return psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)


def phase_of(run: RunFolder, since: float) -> str:
    """The phase, by what is on disk. Until the ranks train, that is what an earlier kill left."""
    try:
        if run.events.stat().st_mtime < since or '"Training"' not in run.events.read_text():
            return "start"
    except FileNotFoundError:
        return "start"
    return (
        "export" if any(run.path.glob("model*")) else "checkpoint" if any(run.checkpoints.glob("*.partial")) else "step"
    )


def wait_for(phase: str, run: RunFolder, launcher: psutil.Popen) -> float:
    since = time.time()
    while phase_of(run, since) != phase:
        require(launcher.poll() is None, f"the job ended before its {phase}")
        time.sleep(0.002)
    return since


def check_nothing_is_lost(run: RunFolder, unbroken: RunFolder, saved_before: int) -> int:
    for step in run.saved_steps():
        Checkpoint(run.checkpoint(step)).check()
    newest = max(run.saved_steps(), default=0)
    require(newest >= saved_before, f"step {saved_before} was saved, and is gone")
    if run.model.exists():
        torch.testing.assert_close(tensors_in(run.model), tensors_in(unbroken.model), atol=0, rtol=0)
    return newest


def finish(spec: Path, run: RunFolder, unbroken: RunFolder) -> None:
    launcher = start(spec, run.path)
    require(not launcher.communicate()[1] and run.model.exists(), "the same command did not finish the run")
    check_nothing_is_lost(run, unbroken, unbroken.saved_steps()[-1])
    columns = [[jobs.Job(one.path).column(name) for name in ("step", "loss")] for one in (run, unbroken)]
    require(columns[0] == columns[1], "metrics.jsonl differs")


def kill_again_and_again(spec: Path, run: RunFolder, unbroken: RunFolder, kills: int) -> None:
    dice = random.Random(0)
    landed = Counter()
    saved = 0
    phases = [dice.choice(["step", "checkpoint"]) for _ in range(kills - kills // 4)] + ["export"] * (kills // 4)
    for phase in phases:
        launcher = start(spec, run.path)
        since = wait_for(phase, run, launcher)
        ranks = launcher.children()
        time.sleep(dice.uniform(0, {"step": 1.0, "checkpoint": 0.1, "export": 0.2}[phase]))
        # Only rank 0 is still at work in an export.
        victim = dice.choice([launcher, ranks[0] if phase == "export" else dice.choice(ranks)])
        victim.kill()
        launcher.communicate()
        _, alive = psutil.wait_procs(ranks, ORPHAN_SECONDS)
        require(all(rank.status() == psutil.STATUS_ZOMBIE for rank in alive), "a rank outlived the job")
        landed[phase_of(run, since), "launcher" if victim is launcher else "rank"] += 1
        saved = check_nothing_is_lost(run, unbroken, saved)
        print(f"killed in {phase_of(run, since)}; step {saved} is saved", flush=True)
    finish(spec, run, unbroken)
    print(
        f"{kills} kills lost nothing:",
        ", ".join(f"{n} of the {who} in {at}" for (at, who), n in sorted(landed.items())),
    )


@contextmanager
def small_disk(folder: Path) -> Iterator[Path]:
    folder.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={DISK_BYTES}", "none", folder], check=True)
    try:
        yield folder
    finally:
        subprocess.run(["umount", folder], check=True)


def fill_the_disk(spec: Path, disk: Path, unbroken: RunFolder) -> None:
    launcher = start(spec, disk / "run")
    run = RunFolder(disk / "run")
    while not run.saved_steps():
        require(launcher.poll() is None, "the job ended before its first checkpoint")
        time.sleep(0.01)
    while not any(run.checkpoints.glob("*.partial")):
        time.sleep(0.002)
    with (disk / "ballast").open("wb", buffering=0) as ballast, suppress(OSError):
        while True:
            ballast.write(bytes(1 << 22))
    said = launcher.communicate()[1]
    require(launcher.returncode == 1 and "No space left" in said, f"the full disk was not reported: {said}")
    check_nothing_is_lost(run, unbroken, 1)
    (disk / "ballast").unlink()
    finish(spec, run, unbroken)
    print(f"A full disk lost nothing. It said:\n{said}")


def main(kills: int) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        train = {"optimizer": "adamw", "learning_rate": 1e-3, "steps": 4 * kills}
        base = tiny.save_model(folder / "base", **SIZES)
        data = tiny.save_rows(folder / "rows.jsonl", tiny.rows(23))
        spec = jobs.write_spec(folder, base, data, data_keys={"shuffle": True}, train=train, checkpoint={"every": 2})
        unbroken = RunFolder(folder / "unbroken")
        require(not start(spec, unbroken.path).communicate()[1], "the unbroken run failed")
        kill_again_and_again(spec, RunFolder(folder / "killed"), unbroken, kills)
        with small_disk(folder / "disk") as disk:
            fill_the_disk(spec, disk, unbroken)


if __name__ == "__main__":
    if "IN_ITS_OWN_NAMESPACE" not in os.environ:
        command = ["unshare", "--map-root-user", "--mount", sys.executable, "-m", "benchmarks.faults", *sys.argv[1:]]
        os.execvpe("unshare", command, os.environ | {"IN_ITS_OWN_NAMESPACE": "1"})
    main(int(sys.argv[1]) if sys.argv[1:] else 50)
