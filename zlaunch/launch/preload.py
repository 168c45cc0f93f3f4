"""The launcher's side of `training/fork_server.py`, which spares each rank the seconds of its imports.

A forked rank must be what a new Python would have been. Where that is in doubt, the ranks start as new Pythons.
"""

import json
import os
import socket
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import psutil

from zlaunch.errors import UsageError, some_of
from zlaunch.host import SERVER_VARIABLE, adopt_orphans, freezing_gc
from zlaunch.launch.nodes import Nodes
from zlaunch.spec import Spec
from zlaunch.training.worker import RANK_MODULE

# -P keeps a datasets/ or a random.py in the user's directory from being imported.
PYTHON = (sys.executable, "-P", "-m")


class ForkedRank:
    """A rank that the launcher has adopted, with as much of `Popen` as torch's elastic agent uses."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.returncode: int | None = None

    def poll(self) -> int | None:
        return self.wait(0)

    def wait(self, timeout: float | None = None) -> int | None:
        if self.returncode is None:
            with suppress(psutil.TimeoutExpired):
                self.returncode = psutil.Process(self.pid).wait(timeout)
        return self.returncode


class ForkServer:
    """Serves one start of the ranks. Once they run it is closed, so that it holds no memory while they train."""

    def __init__(self, variables: Mapping[str, str], task_module: str | None) -> None:
        self._given = dict(variables)
        self._link, theirs = socket.socketpair()
        self._replies = self._link.makefile()
        with theirs:
            orders = {SERVER_VARIABLE: json.dumps([os.getpid(), theirs.fileno(), task_module])}
            self._process = subprocess.Popen(
                [*PYTHON, RANK_MODULE], env=self._given | orders, pass_fds=[theirs.fileno()], start_new_session=True
            )

    def wait(self, variables: Mapping[str, str], timeout: float | None) -> None:
        """Waits for the imports. It closes the server if they have failed, or were made under other `variables`.

        A task's file may set some as the launcher imports it. Those that the libraries set are the server's too.
        """
        with suppress(OSError):  # After a restart, it is closed already.
            self._link.settimeout(timeout)
        found = self._reply()
        if found is None or not adopt_orphans(True):
            self.close()
            return
        changed = [key for key, value in variables.items() if value not in (self._given.get(key), found.get(key))]
        if changed := [*changed, *(self._given.keys() - variables.keys())]:
            print(f"Preparing changed {some_of(changed)}, so each rank imports the libraries itself.", file=sys.stderr)
            self.close()

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._replies.close()
        self._link.close()
        adopt_orphans(False)

    def fork(self, variables: dict[str, str]) -> ForkedRank | None:
        """Starts a rank with these variables. Returns None if the server is closed, or has died."""
        changed = {key: value for key, value in variables.items() if value != self._given.get(key)}
        with suppress(OSError):
            self._link.sendall(f"{json.dumps(changed)}\n".encode())
        if pid := self._reply():
            return ForkedRank(pid)
        self.close()
        return None

    def _reply(self) -> Any:
        """The server's next line, or None if it has ended or hangs."""
        with suppress(OSError, ValueError):
            return json.loads(self._replies.readline())
        return None


@contextmanager
def preloading(spec: Spec, nodes: Nodes) -> Iterator[ForkServer | None]:
    """Starts the fork server for this node's ranks. Enter it before the launcher's imports, so that they overlap."""
    with freezing_gc():
        from zlaunch.launch.environment import rank_environment  # These import torch.
        from zlaunch.plan.hardware import Machine

    server = None
    with suppress(UsageError):  # Preparing refuses such a spec, in its turn.
        launch = Machine.detect().resolve(spec).launch
        variables = rank_environment(launch.device, int(launch.processes), nodes.shared_interface)
        # diffusers imports any bitsandbytes or xformers that is installed, and those start CUDA.
        may_start_cuda = spec.is_pipeline and launch.device == "cuda"
        server = ForkServer(variables, None if may_start_cuda else spec.task_row.code.partition(":")[0])
    try:
        yield server
    finally:
        if server:
            server.close()
