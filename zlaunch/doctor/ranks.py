"""Starts the ranks of a check, as the launcher does for a job."""

import gc

from zlaunch.errors import Stopped
from zlaunch.launch.nodes import Nodes
from zlaunch.progress import Progress
from zlaunch.run_folder import RunFolder

TIMEOUT_SECONDS = 180  # for a collective, or for ranks that do nothing
LONGEST_LAUNCH_SECONDS = 1200


class _StoppingAtOnce(Nodes):
    """A check has nothing to save. Ranks that were asked to stop might also finish first, and the checks go on."""

    def share_stop(self, number: int) -> int:
        if number:
            raise Stopped(number)
        return 0


def run_check(module: str, run: RunFolder, device: str, ranks: int) -> None:
    from zlaunch.launch.ranks import run_ranks  # imports torch, which a rank does only once `serve` guards it

    gc.collect()  # closes the store of an earlier launch that failed
    run_ranks(module, run, device, ranks, Progress(), _StoppingAtOnce(TIMEOUT_SECONDS))
