"""What a forked rank does in place of plain training: the real work, with a fault at a chosen moment."""

import errno
import itertools
import os
import pkgutil
import signal
import time
from functools import partial

from zlaunch.training.loop import train_rank

STEP = "zlaunch.zero.engine:Engine.step"


def at_call(function, number, fault, rank=-1):
    """`fault()` runs on that rank just before the call of that number to `module:name`."""
    return partial(_train, function, number, fault, rank)


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def full_disk():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def ask_to_stop():
    from zlaunch.signals import STOP

    STOP.number = signal.SIGUSR1


def sleep():
    time.sleep(999)


def plant(function, number, fault, rank=-1):
    """The fault of `at_call`, for this process and those that it forks."""
    module, _, path = function.partition(":")
    *owners, name = path.split(".")
    owner = pkgutil.resolve_name(f"{module}:{'.'.join(owners)}")
    real, calls = getattr(owner, name), itertools.count(1)

    def faulty(*arguments, **options):
        if next(calls) == number and int(os.environ["RANK"]) == rank % int(os.environ["WORLD_SIZE"]):
            fault()
        return real(*arguments, **options)

    setattr(owner, name, faulty)


def _train(function, number, fault, rank, run):
    plant(function, number, fault, rank)
    train_rank(run)
