"""The launcher's side of a job."""

import os
import signal
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from accelerate.utils import check_cuda_p2p_ib_support
from torch.distributed import DistError, TCPStore
from torch.distributed.elastic.agent.server.api import WorkerSpec
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.rendezvous.static_tcp_rendezvous import StaticTCPRendezvous

from zlaunch.compat.pytorch import SIGNALS_VARIABLE, has_pinned_memory_limits, watched_agent
from zlaunch.errors import Stopped, ZlaunchError
from zlaunch.host import usable_cpus
from zlaunch.launch.diagnosis import (
    Died,
    NeedsCache,
    RankExit,
    RankFailure,
    examine_ranks,
    first_cause,
    hang,
    report_of,
)
from zlaunch.launch.layout import Address
from zlaunch.launch.nodes import POLL_SECONDS, Failure, Nodes, Restart
from zlaunch.progress import Progress
from zlaunch.run.events import Summary
from zlaunch.run.folder import RunFolder
from zlaunch.run.heartbeat import Idleness, Stall
from zlaunch.signals import RELAYED, noting_signals
from zlaunch.training.worker import LAUNCHER_VARIABLE, RUN_VARIABLE

# MERGED launch.watch: Follows this node's ranks until the job is over.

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
    endings = nodes.share_endings(examine_ranks(run, pids, codes))
    stop = stop or nodes.share_stop(signals[0] if signals else 0)  # a scheduler's may have reached the ranks first
    raise _cause(run, sorted(endings, key=lambda ending: ending.rank not in first), nodes, len(pids), stall, stop)


def _cause(run: RunFolder, endings: list[RankExit], nodes: Nodes, per_node: int, stall: Stall, stop: int) -> Failure:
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


# MERGED launch.environment: The environment variables of the ranks.

# What another launcher or an accelerate config left behind would change the job.
FOREIGN_PREFIXES = ("ACCELERATE_", "FSDP_", "PARALLELISM_CONFIG_", "TORCHELASTIC_", "PMI_", "OMPI_COMM_", "MV2_COMM_")
PINNED_LIMITS = ("pinned_max_round_threshold_mb", "pinned_max_cached_size_mb")


def rank_environment(device: str, ranks: int, interface: str | None = None) -> dict[str, str]:
    """`ranks` are this machine's. `interface` leads to the other machines, if there are any."""
    defaults = {
        "OMP_NUM_THREADS": str(max(1, usable_cpus() // ranks)),
        "TOKENIZERS_PARALLELISM": "false",
        # Left to itself, glibc puts gathered weights among long-lived memory, and the heap outgrows the whole model.
        # So large tensors get mappings of their own, on huge pages to keep that cheap.
        "MALLOC_MMAP_THRESHOLD_": str(2 << 20),
        "MALLOC_TRIM_THRESHOLD_": str(128 << 20),
        "THP_MEM_ALLOC_ENABLE": "1",
    }
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(FOREIGN_PREFIXES)}
    fixed = {
        "DS_ACCELERATOR": device,
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "PYTHONUNBUFFERED": "1",
    }
    if interface:  # a cluster may have set these to its faster network; without "=", NCCL takes eth10 for eth1
        defaults |= {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": f"={interface}"}
    else:
        fixed |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    if device == "cpu":
        fixed["CUDA_VISIBLE_DEVICES"] = ""
    else:
        fixed |= _allocator_settings()
        if not check_cuda_p2p_ib_support():  # accelerate insists on these for RTX 4000 cards
            defaults |= {"NCCL_P2P_DISABLE": "1", "NCCL_IB_DISABLE": "1"}
    return defaults | inherited | fixed


def _allocator_settings() -> dict[str, str]:
    """The user's own replace ours for the GPU. The plan relies on those for pinned memory, so they are added."""
    name = "PYTORCH_CUDA_ALLOC_CONF" if "PYTORCH_CUDA_ALLOC_CONF" in os.environ else "PYTORCH_ALLOC_CONF"
    settings = [os.environ.get(name, "expandable_segments:True")]  # each micro-batch has tensors of other sizes
    if has_pinned_memory_limits():  # without them, torch rounds pinned memory up to a power of two, and never frees it
        settings += [f"{key}:1" for key in PINNED_LIMITS if key not in settings[0]]
    return {name: ",".join(filter(None, settings))}


@contextmanager
def replaced_environment(variables: Mapping[str, str]) -> Iterator[None]:
    """The elastic launcher gives its own environment to the ranks, and takes no other."""
    before = dict(os.environ)
    os.environ.clear()
    os.environ.update(variables)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)


SHUTDOWN_SECONDS = 5
RENDEZVOUS_SECONDS = 60  # all nodes have just said that they are ready


def run_ranks(
    module: str, run: RunFolder, device: str, ranks: int, progress: Progress, nodes: Nodes | None = None
) -> None:
    """Runs `python -m module` on each of this machine's ranks until all of the job's have ended, or one has failed."""
    nodes = nodes or Nodes()
    store = None if nodes.number else _open_store(nodes.host)
    port = nodes.start(store.port if store else 0, progress)
    spec = WorkerSpec(
        role="rank",
        local_world_size=ranks,
        rdzv_handler=StaticTCPRendezvous(nodes.host, port, nodes.number, nodes.count, "zlaunch", RENDEZVOUS_SECONDS),
        entrypoint=sys.executable,
        args=("-P", "-m", module),  # -P: a datasets/ folder or a random.py in the user's directory must not be imported
        max_restarts=0,
    )
    variables = rank_environment(device, ranks, nodes.interface if nodes.count > 1 else None) | {
        RUN_VARIABLE: str(run.path),  # not an argument, in which the agent would expand `$`
        LAUNCHER_VARIABLE: str(os.getpid()),
        SIGNALS_VARIABLE: "SIGQUIT",  # on any other, it would end the ranks before they have saved
    }
    try:
        with replaced_environment(variables), noting_signals() as signals:
            watched_agent(spec, lambda pids: watch(run, pids, nodes, signals, progress), SHUTDOWN_SECONDS).run()
    except SignalException as error:
        raise Stopped(error.sigval) from None
    except RankFailure as failure:
        failure.was_stopping = bool(signals or nodes.share_stop(0))
        raise
    except Restart:
        if signals:  # it came too late for node 0 to hear of it
            raise Stopped(signals[0]) from None
        raise
    except DistError as error:
        nodes.check()
        raise ZlaunchError(
            f"The nodes could not meet in torch's store at {Address(nodes.host, port)}: {str(error).splitlines()[0]}\n"
            "It and the ranks use ports that the system picks, so open all ports between the nodes."
        ) from error


def _open_store(host: str) -> TCPStore:
    """On that address alone, where torch would take every interface. The agent then shares it."""
    listener = Address(host, 0).listen()
    port = listener.getsockname()[1]
    return TCPStore(host, port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach())


# MERGED launch.restarts: Starts a job's ranks again after a failure, on all its nodes.


class Restarts:
    """The restarts of one command, on node 0. `allowed` is `launch.restarts`, which counts deaths alone."""

    def __init__(self, run: RunFolder, allowed: int, summary: Summary, progress: Progress, nodes: Nodes | None) -> None:
        self._run, self._summary, self._progress = run, summary, progress
        self._allowed = allowed
        self._nodes = nodes or Nodes()
        self._deaths = 0
        self._refilled_at: int | None = None
        self._history: list[dict[str, Any]] = []

    def is_possible(self, failure: RankFailure) -> bool:
        """Not once a stop was asked for, nor over a result that no checkpoint could make again."""
        run = self._run
        holds_only_a_result = run.is_recorded and run.model.exists() and not run.saved_steps()
        return not failure.was_stopping and not holds_only_a_result

    def after_death(self, death: Died) -> None:
        """Raises `death` unless the ranks may start again."""
        if not self.is_possible(death):
            raise death
        if self._deaths == self._allowed:
            if self._allowed:
                death.args = (f"{death}\nThe restarts are used up (launch.restarts: {self._allowed}).",)
            raise death
        self._deaths += 1
        self.begin(death, f"{death}\nStarting the ranks again: restart {self._deaths} of {self._allowed}.")

    def after_losing_cache(self, failure: NeedsCache) -> None:
        """Raises `failure` if the last refill has not got the run any further."""
        step = max(self._run.saved_steps(), default=0)
        if not self.is_possible(failure) or step == self._refilled_at:
            failure.args = (f"{failure}\nLeave the cache alone while a job runs, or set data.cache to false.",)
            raise failure
        self._refilled_at = step
        self.begin(failure, f"{failure}\nFilling the cache again, to go on from step {step:,}.")

    def begin(self, failure: RankFailure, note: str) -> None:
        """Returns once no rank is left on any node, so that the run folder can be rewound."""
        self._progress.note(note)
        self._nodes.restart()
        self._history.append({"cause": failure.cause, "error": str(failure).splitlines()[0]})
        self._summary.forget_progress()
        self._summary.update(restarts=list(self._history))
