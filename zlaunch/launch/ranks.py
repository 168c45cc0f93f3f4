"""The launcher's side of a job."""

import os
import sys

from torch.distributed import DistError, TCPStore
from torch.distributed.elastic.agent.server.api import WorkerSpec
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.rendezvous.static_tcp_rendezvous import StaticTCPRendezvous

from zlaunch.compat.elastic import SIGNALS_VARIABLE, watched_agent
from zlaunch.errors import Stopped, ZlaunchError
from zlaunch.launch.deaths import RankFailure
from zlaunch.launch.environment import rank_environment, replaced_environment
from zlaunch.launch.network import Address
from zlaunch.launch.nodes import Nodes, Restart
from zlaunch.launch.signals import noting_signals
from zlaunch.launch.watch import watch
from zlaunch.launch.worker import LAUNCHER_VARIABLE, RUN_VARIABLE
from zlaunch.progress import Progress
from zlaunch.run_folder import RunFolder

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
