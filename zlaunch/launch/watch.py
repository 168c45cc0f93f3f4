"""Follows this node's ranks until the job is over."""

import os
import signal
import time
from collections.abc import Mapping

from zlaunch.errors import Stopped
from zlaunch.launch.deaths import first_cause
from zlaunch.launch.endings import Ending, examine, report_of
from zlaunch.launch.hangs import hang
from zlaunch.launch.idleness import Idleness, Stall
from zlaunch.launch.nodes import POLL_SECONDS, Failure, Nodes
from zlaunch.launch.signals import RELAYED
from zlaunch.progress import Progress
from zlaunch.run_folder import RunFolder

GRACE_SECONDS = 1  # for the others to notice a failure, and say so


def watch(run: RunFolder, pids: Mapping[int, int], nodes: Nodes, signals: list[int], progress: Progress) -> None:
    """`pids` are those of our children, by rank. `signals` grows as the launcher gets any."""
    idleness = Idleness(run, pids, nodes.timeout) if nodes.timeout else None
    stop = 0
    while True:
        codes = _exit_codes(pids)
        nodes.check()
        if run.is_taken:
            run.check_is_ours()
        if not stop and (stop := nodes.share_stop(signals[0] if signals else 0)):
            for pid in pids.values():  # before the note, which the terminal may hold up
                os.kill(pid, RELAYED[signal.Signals(stop)])
            progress.note("Stopping, once any unsaved steps are saved. Ctrl-C again stops at once.")
        if set(codes.values()) == {0} and nodes.share_success():
            # A script that a signal has stopped still ends well, so that each rank can finish its save.
            if number := report_of(run, min(pids)).get("signal"):
                raise Stopped(number)
            return
        stall = nodes.share_stall(idleness.stall()) if idleness else ""
        if any(codes.values()) or stall or nodes.is_halting:
            break
        time.sleep(POLL_SECONDS)

    nodes.halt()
    first, deadline = [rank for rank, code in codes.items() if code], time.monotonic() + GRACE_SECONDS
    while None in (codes := _exit_codes(pids)).values() and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS)
    endings = nodes.share_endings(examine(run, pids, codes))
    stop = stop or nodes.share_stop(signals[0] if signals else 0)  # a scheduler's may have reached the ranks first
    raise _cause(run, sorted(endings, key=lambda ending: ending.rank not in first), nodes, len(pids), stall, stop)


def _cause(run: RunFolder, endings: list[Ending], nodes: Nodes, per_node: int, stall: Stall, stop: int) -> Failure:
    def name(rank: int) -> str:
        return f"{rank} on {nodes.name(rank // per_node)}" if nodes.count > 1 else str(rank)

    if error := hang(run, sorted(endings, key=lambda ending: ending.rank), stall, nodes.timeout, name):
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
