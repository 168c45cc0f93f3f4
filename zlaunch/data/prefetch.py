"""Background work on data: prefetching on threads, and preprocessing in worker processes."""

import multiprocessing
import os
import signal
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from multiprocessing.connection import Connection
from typing import TypeVar

from zlaunch.errors import ZlaunchError
from zlaunch.host import die_with_parent

Item = TypeVar("Item")
Loaded = TypeVar("Loaded")

POLL_SECONDS = 0.2
THREADS = 2  # and so the items that are loaded ahead


def prefetch(load: Callable[[Item], Loaded], items: Iterable[Item], threads: int = THREADS) -> Iterator[Loaded]:
    """Maps `load` over the items on threads, always at work on the next few and on no more."""
    with ThreadPoolExecutor(threads) as pool:
        loading: deque[Future[Loaded]] = deque()
        for item in items:
            loading.append(pool.submit(load, item))
            if len(loading) > threads:
                yield loading.popleft().result()
        while loading:
            yield loading.popleft().result()


def in_workers(work: Callable[[int], object], count: int, waiting: Callable[[], None] = lambda: None) -> None:
    """Runs `work(n)` for each n below `count`, in processes. Of several errors, that of the lowest n is raised.

    This process calls `waiting` a few times a second, and a signal can end it at any moment. The pool of `datasets.map`
    would hide the signal under an error of its own, or wait for a dead worker's lock.
    """
    if count == 1:
        work(0)
        return
    with ExitStack() as stack:
        outcomes = [_started(work, number, stack) for number in range(count)]
        for outcome in outcomes:
            while not outcome.poll(POLL_SECONDS):
                waiting()
            try:
                error = outcome.recv()
            except EOFError:
                raise ZlaunchError("A process that prepared the data died, most often for lack of RAM.") from None
            if error:
                raise error


def _started(work: Callable[[int], object], number: int, stack: ExitStack) -> Connection:
    outcome, sender = multiprocessing.Pipe(duplex=False)
    with sender:
        worker = multiprocessing.get_context("fork").Process(target=_serve, args=(work, number, sender, os.getpid()))
        worker.start()
    for cleanup in (outcome.close, worker.join, worker.kill):  # They run in reverse.
        stack.callback(cleanup)
    return outcome


def _serve(work: Callable[[int], object], number: int, sender: Connection, launcher: int) -> None:
    die_with_parent(launcher)  # Otherwise it would keep the run folder's lock, which it has inherited.
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # The launcher decides what they mean.
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    try:
        work(number)
    except Exception as error:
        error.add_note(traceback.format_exc())
        sender.send(error)
    else:
        sender.send(None)
