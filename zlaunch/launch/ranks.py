"""The launcher's side of a job."""

import os
import socket
import sys

import psutil
from torch.distributed import TCPStore
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.launcher.api import LaunchConfig, elastic_launch

from zlaunch.errors import Stopped
from zlaunch.launch.deaths import first_cause
from zlaunch.launch.environment import rank_environment, replaced_environment
from zlaunch.launch.signals import passing_on
from zlaunch.launch.worker import LAUNCHER_VARIABLE, RUN_VARIABLE
from zlaunch.progress import Progress
from zlaunch.run_folder import RunFolder

LOOPBACK = "127.0.0.1"
SHUTDOWN_SECONDS = 5


def run_ranks(module: str, run: RunFolder, device: str, ranks: int, progress: Progress) -> None:
    """Runs `python -m module` on each rank until all have ended, or one has failed."""
    # The store is opened here, on a port that the system picks and on loopback alone. The launcher then shares it.
    listener = socket.create_server((LOOPBACK, 0))
    port = listener.getsockname()[1]
    store = TCPStore(LOOPBACK, port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach())
    config = LaunchConfig(
        min_nodes=1,
        max_nodes=1,
        nproc_per_node=ranks,
        run_id="zlaunch",
        rdzv_backend="static",
        rdzv_endpoint=f"{LOOPBACK}:{store.port}",
        rdzv_configs={"rank": 0},
        max_restarts=0,
        logs_specs=DefaultLogsSpecs(log_dir=os.devnull),
        shutdown_timeout=SHUTDOWN_SECONDS,
        signals_to_handle="SIGQUIT",  # on any other, it would end the ranks before they have saved
    )
    # The folder goes by the environment, since the launcher expands `$` in arguments.
    variables = rank_environment(device, ranks) | {RUN_VARIABLE: str(run.path), LAUNCHER_VARIABLE: str(os.getpid())}
    try:
        with replaced_environment(variables), passing_on(_is_rank, progress) as signals:
            # -P: a datasets/ folder or a random.py in the user's directory must not be imported.
            elastic_launch(config, sys.executable)("-P", "-m", module)
    except ChildFailedError as error:
        codes = {rank: failure.exitcode for rank, failure in error.failures.items()}
        cause = first_cause(run, codes)
        # A rank that has only just started dies of the signal itself.
        was_asked_for = signals and (isinstance(cause, Stopped) or max(codes.values()) < 0)
        raise Stopped(signals[0]) if was_asked_for else cause from None
    except SignalException as error:
        raise Stopped(error.sigval) from None


def _is_rank(child: psutil.Process) -> bool:
    return LAUNCHER_VARIABLE in child.environ()
