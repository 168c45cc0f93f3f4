"""A rank of the doctor that also counts what each turn asks of the simulated GPU: python -m this module."""

from tests.simulated_gpu.native import counts
from tests.simulated_gpu.observer import tallies
from zlaunch.doctor import rank, turns
from zlaunch.training.worker import serve

METERS = {
    "launches": lambda: counts.kernels,
    "collectives": lambda: tallies["collective"],
    "host collectives": lambda: tallies["host collective"],
    "host syncs": lambda: tallies["sync"],
}


def main(run):
    turns.METERS.update(METERS)
    turns._wait_for_device = lambda job: None  # That sync is the clock's, and not the loop's.
    rank.main(run)


if __name__ == "__main__":
    serve(main)
