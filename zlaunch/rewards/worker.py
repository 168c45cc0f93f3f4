"""`python -m zlaunch.rewards.worker`: the process in which a rank's reward functions run. process.py starts it.

It is first sent the functions' names and options, and then lists of calls. It answers each function and each call with
`[number, "done", value]` or `[number, "failed", message]`.
"""

import asyncio
import faulthandler
import importlib
import inspect
import json
import os
import signal
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from zlaunch.host import die_with_parent
from zlaunch.rewards.functions import Call, Fault, Function, rewards_in

STACK_SIGNAL = signal.SIGRTMIN + 1  # The worker writes its stack, and ends.
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)
MOST_FRAMES = 12
LONGEST_ERROR = 4000  # characters
_PLUMBING = (f"{Path(__file__).parents[1]}/", *asyncio.__path__, *importlib.__path__, "<frozen ")


def is_plumbing(file: str) -> bool:
    """Whether a frame in this file would tell the user nothing."""
    return file.startswith(_PLUMBING)


class Worker:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._functions: list[Function] = []
        self._pid = os.getpid()
        # One loop serves the whole run, since an async client belongs to the loop on which it was first used.
        self._loop = asyncio.new_event_loop()
        asyncio.set_event_loop(self._loop)

    def serve(self) -> None:
        for number, (name, options) in enumerate(self._receive()):
            with self._reporting_failure(number):
                self._functions.append(function := Function(name, options))
                facts = {"needs": function.needs, "is_async": function.is_async, "files": _files_of(function)}
                self._send(number, "done", facts)
        while True:
            calls = [(number, self._functions[at], Call(*call)) for number, (at, call) in enumerate(self._receive())]
            for number, function, call in calls:
                if not function.is_async:
                    self._call(number, function, call)
            waiting = [
                self._call_async(number, function, call) for number, function, call in calls if function.is_async
            ]
            self._loop.run_until_complete(asyncio.gather(*waiting))

    def _call(self, number: int, function: Function, call: Call) -> None:
        """No loop runs meanwhile, so the function may start its own."""
        with self._reporting_failure(number):
            returned, result = function.start(call)
            if inspect.isawaitable(returned):  # A plain wrapper may hide an async function.
                returned = self._loop.run_until_complete(returned)
            self._send(number, "done", result._replace(rewards=rewards_in(returned, len(call.completions))))
        asyncio.set_event_loop(self._loop)  # `asyncio.run` leaves none behind.

    async def _call_async(self, number: int, function: Function, call: Call) -> None:
        with self._reporting_failure(number):
            returned, result = function.start(call)
            self._send(number, "done", result._replace(rewards=rewards_in(await returned, len(call.completions))))

    @contextmanager
    def _reporting_failure(self, number: int) -> Iterator[None]:
        try:
            yield
        except Fault as fault:
            self._send(number, "failed", f"{fault}.")
        except BaseException as error:  # also sys.exit, which graded code may call
            self._send(number, "failed", f"raised an error:\n{_traceback(error)}")

    def _receive(self) -> Any:
        return json.loads(self._connection.recv_bytes())

    def _send(self, *message: Any) -> None:
        if os.getpid() != self._pid:  # The function has forked, and its child has returned too.
            os._exit(0)
        self._connection.send_bytes(json.dumps(message).encode())


def _traceback(error: BaseException) -> str:
    described = traceback.TracebackException.from_exception(error)
    frames = [frame for frame in described.stack if not is_plumbing(frame.filename)]
    described.stack[:] = frames if len(frames) <= MOST_FRAMES else frames[:2] + frames[2 - MOST_FRAMES :]
    return "".join(part[:LONGEST_ERROR] for part in described.format()).rstrip()


def _files_of(function: Function) -> list[str]:
    """The function's file, and those of the modules that were imported from its folder or below."""
    if not function.file:
        return []
    folder = Path(function.file).parent
    files = {str(getattr(module, "__dict__", {}).get("__file__")) for module in list(sys.modules.values())}
    installed = tuple(f"{place}/" for place in (sys.prefix, sys.base_prefix) if not folder.is_relative_to(place))
    near = {file for file in files if file.startswith(f"{folder}/") and not file.startswith((*installed, *_PLUMBING))}
    return sorted({function.file, *(file for file in near if "-packages/" not in file and Path(file).is_file())})


def _outlive_stop_signals() -> None:
    """A scheduler signals every process, and the rank must still get its rewards. Child processes can be ended."""
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())  # A rank blocks them.
    os.register_at_fork(after_in_child=lambda: [signal.signal(number, signal.SIG_DFL) for number in STOP_SIGNALS])


def main(parent: int, channel: int, stack_file: int) -> None:
    die_with_parent(parent)
    _outlive_stop_signals()
    faulthandler.enable(stack_file, all_threads=False)
    faulthandler.register(STACK_SIGNAL, stack_file, all_threads=False, chain=True)
    del sys.argv[1:]  # A user's file may parse them.
    with suppress(EOFError, ConnectionError):
        Worker(Connection(channel)).serve()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
