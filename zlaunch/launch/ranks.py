"""Starts this node's ranks, watches them until the job is over, and restarts them."""

import gc
import os
import signal
import time
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest.mock import patch

from torch.distributed import DistError
from torch.distributed.elastic.agent.server.api import WorkerSpec
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.rendezvous.static_tcp_rendezvous import StaticTCPRendezvous

from zlaunch.compat.pytorch import SIGNALS_VARIABLE, starting_ranks_with, watched_agent
from zlaunch.errors import Stopped, ZlaunchError
from zlaunch.launch import diagnosis
from zlaunch.launch.diagnosis import Died, NeedsCache, NoAnswers, OutOfMemory, RankExit, RankFailure
from zlaunch.launch.environment import rank_environment
from zlaunch.launch.multinode import LeaderRestarts
from zlaunch.launch.nodes import POLL_SECONDS, Address, Nodes
from zlaunch.launch.preload import PYTHON, ForkServer
from zlaunch.launch.store import open_store
from zlaunch.progress import Progress
from zlaunch.run.events import Event, Summary, tailing_events
from zlaunch.run.folder import RunFolder
from zlaunch.run.heartbeat import Stall, StallDetector
from zlaunch.signals import RELAYED, recording_signals
from zlaunch.spec.schema import LaunchSpec
from zlaunch.training.worker import LAUNCHER_VARIABLE, RANK_MODULE, RUN_VARIABLE

GRACE_SECONDS = 1  # for the other ranks to notice a failure, and report it
SHUTDOWN_SECONDS = 5
RENDEZVOUS_SECONDS = 60  # All nodes have just said that they are ready.

Launch = Callable[..., None]  # `run_ranks` or a stand-in, called without `nodes` and `server`


@dataclass
class Supervisor:
    """Starts a command's ranks from node 0, and decides after a failure whether they start again."""

    run: RunFolder
    restarts: int  # `launch.restarts`, which counts deaths alone
    summary: Summary
    progress: Progress
    show: Callable[[Event], None]  # It is given each event of rank 0.
    launch: Launch | None = None
    nodes: Nodes | None = None
    server: ForkServer | None = None

    def __post_init__(self) -> None:
        self._deaths = 0
        self._refilled_at: int | None = None
        self._history: list[dict[str, Any]] = []

    def attempt(self, settings: LaunchSpec, replan: Callable[[OutOfMemory], str] | None = None) -> bool:
        """Returns True if the ranks have succeeded, and False if the job must be prepared and attempted again.

        `replan` frees memory for the next attempt and returns a note on how, or raises.
        """
        launch = self.launch or partial(run_ranks, nodes=self.nodes, server=self.server)
        try:
            with tailing_events(self.run.events, self.summary.absorb, self.show):
                launch(RANK_MODULE, self.run, settings.device, settings.processes, self.progress)
            return True
        except Died as death:
            self._restart(death, self._count_death(death))
        except NeedsCache as failure:
            self._restart(failure, self._count_refill(failure))
        except NoAnswers as failure:
            if not self._can_restart(failure):
                raise
            self._restart(failure, f"{failure}\nStarting the ranks again, as with eval.report_rows=0.")
        except OutOfMemory as failure:
            if not replan or settings.device != "cuda" or not self._can_restart(failure):
                raise
            self._restart(failure, replan(failure))
        gc.collect()  # The failure's traceback holds the last launch's store, which still listens.
        return False

    def _can_restart(self, failure: RankFailure) -> bool:
        """The ranks can't restart once a stop was asked for, nor over a result that no checkpoint could make again."""
        holds_only_a_result = self.run.is_recorded and self.run.model.exists() and not self.run.saved_steps()
        return not failure.was_stopping and not holds_only_a_result

    def _count_death(self, death: Died) -> str:
        """Returns the note on the restart, or raises `death` if there may be none."""
        if not self._can_restart(death):
            raise death
        if self._deaths == self.restarts:
            if self.restarts:
                death.args = (f"{death}\nThe restarts are used up (launch.restarts: {self.restarts}).",)
            raise death
        self._deaths += 1
        return f"{death}\nStarting the ranks again: restart {self._deaths} of {self.restarts}."

    def _count_refill(self, failure: NeedsCache) -> str:
        """Returns the note on the restart, or raises `failure` if the last refill has not got the run any further."""
        step = max(self.run.saved_steps(), default=0)
        if not self._can_restart(failure) or step == self._refilled_at:
            failure.args = (f"{failure}\nLeave the cache alone while a job runs, or set data.cache to false.",)
            raise failure
        self._refilled_at = step
        return f"{failure}\nFilling the cache again, to resume from step {step:,}."

    def _restart(self, failure: RankFailure, note: str) -> None:
        """Returns once no rank is left on any node, so that the run folder can be rewound."""
        self.progress.note(note)
        if self.nodes:
            self.nodes.restart()
        self._history.append({"cause": failure.cause, "error": str(failure).splitlines()[0]})
        self.summary.forget_progress()
        self.summary.update(restarts=list(self._history))


def run_ranks(
    module: str,
    run: RunFolder,
    device: str,
    ranks: int,
    progress: Progress,
    nodes: Nodes | None = None,
    server: ForkServer | None = None,
) -> None:
    """Runs `python -m module` on each of this machine's ranks until all of the job's have ended, or one has failed.

    They are forked from any `server` that can do so.
    """
    nodes = nodes or Nodes()
    variables = rank_environment(device, ranks, nodes.shared_interface)
    if server:
        server.wait(variables, nodes.timeout or None)
    store = None if nodes.number else open_store(nodes.host)
    port = nodes.start(store.port if store else 0, progress)
    spec = WorkerSpec(
        role="rank",
        local_world_size=ranks,
        rdzv_handler=StaticTCPRendezvous(nodes.host, port, nodes.number, nodes.count, "zlaunch", RENDEZVOUS_SECONDS),
        entrypoint=PYTHON[0],
        args=(*PYTHON[1:], module),
        max_restarts=0,
    )
    variables |= {
        RUN_VARIABLE: str(run.path),  # In an argument, the agent would expand `$`.
        LAUNCHER_VARIABLE: str(os.getpid()),
        SIGNALS_VARIABLE: "SIGQUIT",  # On any other, the agent would end the ranks before they have saved.
    }

    def watch(pids: Mapping[int, int]) -> None:
        if server:
            server.close()
        _watch(run, pids, nodes, signals, progress)

    try:
        # The elastic agent gives its own environment to the ranks, and takes no other.
        with (
            patch.dict(os.environ, variables, clear=True),
            recording_signals() as signals,
            starting_ranks_with(server.fork) if server else nullcontext(),
        ):
            watched_agent(spec, watch, SHUTDOWN_SECONDS).run()
    except SignalException as error:
        raise Stopped(error.sigval) from None
    except RankFailure as failure:
        failure.was_stopping = bool(signals or nodes.share_stop(0))
        raise
    except LeaderRestarts:
        if signals:  # It came too late for node 0 to hear of it.
            raise Stopped(signals[0]) from None
        raise
    except DistError as error:
        nodes.check()
        raise ZlaunchError(
            f"The nodes could not meet in torch's store at {Address(nodes.host, port)}: {str(error).splitlines()[0]}\n"
            "It and the ranks use ports that the system picks, so open all ports between the nodes."
        ) from error


def _watch(run: RunFolder, pids: Mapping[int, int], nodes: Nodes, signals: list[int], progress: Progress) -> None:
    """Returns when the job succeeds, or raises. `pids` are by rank, and `signals` grows as the launcher gets any."""
    detector = StallDetector(run, pids, nodes.timeout) if nodes.timeout else None
    stop = 0
    while True:
        codes = _exit_codes(pids)
        nodes.check()
        if run.is_taken:
            run.check_is_ours()
        if not stop:
            stop = nodes.share_stop(signals[0] if signals else 0)
            if stop:
                for pid in pids.values():  # This comes before the note, which the terminal may hold up.
                    os.kill(pid, RELAYED[signal.Signals(stop)])
                progress.note("Stopping, once any unsaved steps are saved. Ctrl-C again stops at once.")
        if set(codes.values()) == {0} and nodes.share_success():
            # A script that a signal has stopped still ends well, so that each rank can finish its save.
            if number := diagnosis.error_report(run, min(pids)).get("signal"):
                raise Stopped(number)
            return
        stall = nodes.share_stall(detector.stall()) if detector else ""
        if any(codes.values()) or stall or nodes.is_halting:
            break
        time.sleep(POLL_SECONDS)

    nodes.halt()
    first = [rank for rank, code in codes.items() if code]
    deadline = time.monotonic() + GRACE_SECONDS
    while None in _exit_codes(pids).values() and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS)
    exits = nodes.share_exits(diagnosis.examine_ranks(run, pids, _exit_codes(pids)))
    stop = stop or nodes.share_stop(signals[0] if signals else 0)  # A scheduler's may have reached the ranks first.
    raise _cause(run, sorted(exits, key=lambda one: one.rank not in first), nodes, len(pids), stall, stop)


def _cause(
    run: RunFolder, exits: list[RankExit], nodes: Nodes, per_node: int, stall: Stall, stop: int
) -> ZlaunchError | Stopped:
    def name(rank: int) -> str:
        return f"{rank} on {nodes.name(rank // per_node)}" if nodes.count > 1 else str(rank)

    if error := diagnosis.explain_hang(run, sorted(exits, key=lambda one: one.rank), stall, nodes.timeout, name):
        return error
    codes = {one.rank: one.code or -signal.SIGTERM for one in exits if one.code != 0}
    node_of = {rank: (rank // per_node, nodes.name(rank // per_node)) for rank in codes if nodes.count > 1}
    cause = diagnosis.first_cause(run, codes, node_of)
    # A rank that has only just started dies of the signal itself.
    return Stopped(stop) if stop and (isinstance(cause, Stopped) or max(codes.values()) < 0) else cause


def _exit_codes(pids: Mapping[int, int]) -> dict[int, int | None]:
    """Each rank's exit status: None while it runs, or minus the signal that ended it. torch does the reaping."""
    codes: dict[int, int | None] = dict.fromkeys(pids)
    for rank, pid in pids.items():
        if ended := os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            codes[rank] = ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status
    return codes
