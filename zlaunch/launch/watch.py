"""Follows this node's ranks until the job is over."""

import os
import signal
import time
from collections.abc import Mapping

from zlaunch.errors import Stopped
from zlaunch.launch.deaths import first_cause
from zlaunch.launch.endings import Ending, examine
from zlaunch.launch.hangs import hang
from zlaunch.launch.idleness import Idleness
from zlaunch.launch.nodes import POLL_SECONDS, Failure, Nodes
from zlaunch.progress import Progress
from zlaunch.run_folder import STAGING_SUFFIX, RunFolder

GRACE_SECONDS = 1  # for the others to notice a failure, and say so


def watch(run: RunFolder, pids: Mapping[int, int], nodes: Nodes, signals: list[int], progress: Progress) -> None:
    """`pids` are those of our children, by rank. `signals` grows as the launcher gets any."""
    idleness, stop = Idleness(pids.values(), nodes.timeout) if nodes.timeout else None, 0
    while True:
        codes = _exit_codes(pids)
        nodes.check()
        if run.is_taken:
            run.check_is_ours()
        if not stop and (stop := nodes.share_stop(signals[0] if signals else 0)):
            progress.note("Stopping, once any unsaved steps are saved. Ctrl-C again stops at once.")
            for pid in pids.values():
                os.kill(pid, signal.SIGUSR1)
        if set(codes.values()) == {0} and nodes.share_success():
            return
        is_idle = bool(idleness and nodes.share_idleness(idleness.is_too_long()))
        is_idle = is_idle and not (codes.get(0) is None and _is_exporting(run))
        if any(codes.values()) or is_idle or nodes.is_halting:
            break
        time.sleep(POLL_SECONDS)

    nodes.halt()
    first, deadline = [rank for rank, code in codes.items() if code], time.monotonic() + GRACE_SECONDS
    while None in (codes := _exit_codes(pids)).values() and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS)
    endings = nodes.share_endings(examine(run, pids, codes))
    stop = stop or nodes.share_stop(signals[0] if signals else 0)  # a scheduler's may have reached the ranks first
    raise _cause(run, sorted(endings, key=lambda ending: ending.rank not in first), nodes, len(pids), is_idle, stop)


def _cause(run: RunFolder, endings: list[Ending], nodes: Nodes, per_node: int, was_idle: bool, stop: int) -> Failure:
    def name(rank: int) -> str:
        return f"{rank} on {nodes.name(rank // per_node)}" if nodes.count > 1 else str(rank)

    if error := hang(run, sorted(endings, key=lambda ending: ending.rank), was_idle, nodes.timeout, name):
        return error
    codes = {ending.rank: ending.code or -signal.SIGTERM for ending in endings if ending.code != 0}
    homes = {rank: (rank // per_node, nodes.name(rank // per_node)) for rank in codes if nodes.count > 1}
    cause = first_cause(run, codes, homes)
    # A rank that has only just started dies of the signal itself.
    return Stopped(stop) if stop and (isinstance(cause, Stopped) or max(codes.values()) < 0) else cause


def _exit_codes(pids: Mapping[int, int]) -> dict[int, int | None]:
    """None for a rank that runs, and minus the signal that ended one. It leaves the reaping to torch."""
    codes: dict[int, int | None] = dict.fromkeys(pids)
    for rank, pid in pids.items():
        if ended := os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            codes[rank] = ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status
    return codes


def _is_exporting(run: RunFolder) -> bool:
    """Rank 0 may then wait for a slow disk for any time."""
    return any(path.exists() or path.with_name(path.name + STAGING_SUFFIX).exists() for path in run.results)
