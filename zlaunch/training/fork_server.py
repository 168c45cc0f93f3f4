"""The fork server: it imports the ranks' libraries once, while the launcher prepares the job, and then forks each rank.

It talks to `launch/preload.py` over a socket, in lines of JSON. Like worker.py, it imports nothing heavy at first.
"""

import importlib
import json
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from typing import TextIO

from zlaunch.host import SERVER_VARIABLE, die_with_parent, freezing_gc

TRIAL_SECONDS = 20


def serve_forks(import_libraries: Callable[[], object]) -> None:
    """Returns only in a rank, which is then a child of the launcher, with its own session and environment."""
    launcher, descriptor, task_module = json.loads(os.environ.pop(SERVER_VARIABLE))
    die_with_parent(launcher)
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")  # So `cuda.is_available` does not start CUDA.
    with socket.socket(fileno=descriptor) as link, link.makefile("r") as requests, link.makefile("w") as replies:
        import_libraries()
        if task_module:
            with freezing_gc():
                importlib.import_module(task_module)
        if threading.active_count() > 1 or not _torch_survives_a_fork():
            sys.exit("An import has started CUDA or a thread, so each rank imports the libraries itself.")
        _reply(replies, dict(os.environ))
        for request in requests:
            if _fork_an_orphan():
                os.setsid()
                die_with_parent(launcher)
                os.environ.update(json.loads(request))
                _reply(replies, os.getpid())
                return
    os._exit(0)


def _reply(replies: TextIO, value: object) -> None:
    print(json.dumps(value), file=replies, flush=True)


def _torch_survives_a_fork() -> bool:
    """Tries it in a child. Once this process has used them, CUDA fails there, and OpenMP hangs."""
    import torch

    server = os.getpid()
    if child := os.fork():
        return os.waitpid(child, 0)[1] == 0
    try:
        die_with_parent(server)
        signal.alarm(TRIAL_SECONDS)
        torch.ones(1 << 20).sum()
        if os.environ["DS_ACCELERATOR"] == "cuda":
            torch.cuda.init()
        os._exit(0)
    finally:
        os._exit(1)


def _fork_an_orphan() -> bool:
    """Forks twice. It returns True in the grandchild, once the launcher has adopted that, and False here."""
    if child := os.fork():
        os.waitpid(child, 0)
        return False
    parent = os.getpid()
    if os.fork():
        os._exit(0)
    while os.getppid() == parent:
        time.sleep(0.001)
    return True
