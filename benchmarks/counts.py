"""Kernel launches, collectives and host syncs a step on the simulated GPU: python -m benchmarks.counts [ROW ...]

The jobs and the plain loop are those of benchmarks.host_time. The counts are exact, and the same on any machine.
"""

import os
import sys
from pathlib import Path

STARTUP = Path(__file__).resolve().parents[1] / "tests/simulated_gpu/startup"


def restart_on_simulated_gpus() -> None:
    """A process has them only from its start."""
    os.environ.update(
        SIMULATED_GPUS="2",
        DS_ACCELERATOR="cuda",
        PATH=f"{STARTUP}{os.pathsep}{os.environ['PATH']}",
        PYTHONPATH=f"{STARTUP}{os.pathsep}{STARTUP.parents[2]}",
    )
    os.execv(sys.executable, sys.orig_argv)


def main() -> None:
    from benchmarks.host_time import arguments, chosen_jobs, train_both
    from tests.simulated_gpu import counting
    from zlaunch.doctor.host_time import compare

    with chosen_jobs(arguments(__doc__, steps=1)) as jobs:
        print(f"| zlaunch (plain loop) | {' | '.join(map(str.capitalize, counting.METERS))} |")
        print("|---" + "|--:" * len(counting.METERS) + "|", flush=True)
        for job in jobs:
            train_both(job, counting.__name__)
            found = (compare(job, meter) for meter in counting.METERS)
            print(f"| {job} | {' | '.join(f'{one.zlaunch:,g} ({one.plain:,g})' for one in found)} |", flush=True)


if __name__ == "__main__":
    if "SIMULATED_GPUS" not in os.environ:
        restart_on_simulated_gpus()
    main()
