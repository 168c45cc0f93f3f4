"""The whole command line, with its signals and sockets, in a process of its own. Only the imports are saved: the
launcher is forked from a process that has made them, and its ranks from it."""

import atexit
import importlib
import multiprocessing
import os
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path

import psutil
import torch
import yaml

from tests.support import jobs
from zlaunch.launch import preload
from zlaunch.plan.workload import Workload


class Launcher:
    def __init__(self, folder, *arguments, env=None, setup=None, cwd=None, cold=False):
        """`setup()` runs in the launcher before the command, and what it patches holds in the ranks too.

        The libraries have read their environment variables already, unless it is `cold`: a new Python, as a user's is.
        """
        cold = cold or bool(torch.version.cuda and torch.cuda.is_available())  # real CUDA does not survive a fork
        folder.mkdir(parents=True)
        self._out, self._err = folder / "out", folder / "err"
        self._out.touch()
        arguments = (self._out, self._err, list(map(str, arguments)), env or {}, setup, cwd, cold)
        self._process = multiprocessing.get_context("forkserver").Process(target=_launch, args=arguments)
        self._process.start()
        self.process = psutil.Process(self._process.pid)

    @property
    def status(self):
        self._process.join(jobs.TIMEOUT)
        assert self._process.exitcode is not None, "the launcher hung"
        return self._process.exitcode

    @property
    def out(self):
        return self._out.read_text()

    @property
    def err(self):
        _ = self.status
        return self._err.read_text()

    @property
    def ranks(self):
        return sorted(self.process.children(), key=lambda child: child.pid)

    def wait_for(self, is_there):
        deadline = time.monotonic() + jobs.TIMEOUT
        while not is_there():
            assert self._process.is_alive(), self.err
            assert time.monotonic() < deadline
            time.sleep(0.05)

    def kill(self):
        self._process.kill()
        self._process.join()


def zlaunch(*arguments, **options):
    """Runs one command to its end, with the options of `Launcher`."""
    with tempfile.TemporaryDirectory() as folder:
        launcher = Launcher(Path(folder, "launcher"), *arguments, **options)
        try:
            return subprocess.CompletedProcess(arguments, launcher.status, launcher.out, launcher.err)
        finally:
            launcher.kill()


def command(spec, *arguments, **options):
    """`zlaunch train`, in the spec's folder."""
    done = zlaunch("train", spec, *arguments, cwd=spec.parent, **options)
    return jobs.Job(Path(yaml.safe_load(spec.read_text())["output"]), done.returncode, done.stdout, done.stderr)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def survivors(processes, seconds):
    def lives(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1

    deadline = time.monotonic() + seconds
    while any(map(lives, processes)) and time.monotonic() < deadline:
        time.sleep(0.02)
    return list(filter(lives, processes))


class _ForkedRank(subprocess.Popen):
    def _execute_child(self, args, _executable, _preexec_fn, _close_fds, _pass_fds, _cwd, env, *_):
        if pid := os.fork():
            self.pid, self._child_created = pid, True
            return
        try:
            os.setsid()
            atexit._clear()  # the launcher's
            signal.signal(signal.SIGUSR1, signal.SIG_DFL)
            os.environ.clear()
            os.environ.update(env)
            runpy.run_module(args[-1], run_name="__main__")
        except SystemExit:  # a script's rank ends as Python does
            threading._shutdown()
            atexit._run_exitfuncs()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)


def _in_a_child(function, *arguments):
    """A plan traces a backward pass. With GPUs that starts autograd's threads, and a rank forked after it has none."""
    context = multiprocessing.get_context("fork")
    reader, writer = context.Pipe(duplex=False)
    child = context.Process(target=lambda: writer.send(function(*arguments)))
    child.start()
    writer.close()
    try:
        return reader.recv()
    finally:
        child.join()


def _launch(out, err, arguments, env, setup, cwd, cold):
    import datasets
    from torch.distributed.elastic.multiprocessing.subprocess_handler import SubprocessHandler

    for name, path, descriptor in (("stdout", out, 1), ("stderr", err, 2)):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
        setattr(sys, name, open(descriptor, "w", buffering=1, encoding="utf-8", closefd=False))  # noqa: SIM115
    for name in [name for name in os.environ if name.startswith("SLURM_")]:
        del os.environ[name]
    os.environ.update(env)
    if cwd:
        os.chdir(cwd)
    if cold:
        os.execv(sys.executable, [*jobs.ZLAUNCH, *arguments])
    tempfile.tempdir = None  # so that TMPDIR is read again
    datasets.config.HF_DATASETS_CACHE = Path(os.environ["HF_DATASETS_CACHE"])
    torch.set_num_threads(1)
    # A forked child makes torch's thread pool anew at its first use. Autograd's threads for two GPUs would race there.
    os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))
    SubprocessHandler._popen = lambda _, args, env: _ForkedRank(args, env=env)
    preload.preloading = lambda *_: nullcontext()  # This launcher is its own fork server.
    if "SIMULATED_GPUS" in os.environ:
        Workload.of = partial(_in_a_child, Workload.of)
    if setup:
        setup()
    importlib.import_module("zlaunch.cli").app(arguments)
