"""Runs reward functions in a process of their own, which can be ended whatever they do.

A thread could not be stopped inside a regular expression or `9**9**9`, and math-verify's alarms need a main thread. The
process is no fork: that could not use a GPU, and would come to hold a copy of each page that the rank then changes.
"""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from multiprocessing import Pipe
from typing import Any

from zlaunch.rewards import worker
from zlaunch.rewards.functions import Call

POLL_SECONDS = 0.2
EXIT_SECONDS = 3


class Failure(Exception):
    """Item `number` of a request has failed. The message continues a sentence that begins with the function's name."""

    def __init__(self, number: int, message: str) -> None:
        super().__init__(message)
        self.number = number


class RewardProcess:
    """It begins to import the `functions`, each a name with its options. `wait` then gives what each of them needs."""

    def __init__(self, functions: Sequence[tuple[str, dict[str, Any]]], environment: Mapping[str, str]) -> None:
        self._connection, theirs = Pipe()
        self._stack = tempfile.TemporaryFile()  # noqa: SIM115 (`close` closes it)
        descriptors = (theirs.fileno(), self._stack.fileno())
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-u", "-m", worker.__name__, *map(str, (os.getpid(), *descriptors))],
            stdin=subprocess.DEVNULL,
            stdout=2,  # The launcher's own output may be JSON.
            pass_fds=descriptors,
            env=environment,
            start_new_session=True,  # so that all that it starts can be ended with it
        )
        theirs.close()
        self._request(functions)

    def submit(self, calls: Sequence[tuple[int, Call]]) -> None:
        """Begins these calls, each with its function's index. Async functions run all at once, and must come last."""
        self._request(calls)

    def wait(self, seconds: float, timeout: float, limit: str) -> list[Any] | None:
        """The answers to the last request, or None if they take longer than `seconds`.

        It raises `Failure` once no answer has come for `timeout` seconds. `limit` names the key that sets those.
        """
        deadline = time.monotonic() + seconds
        while len(self._answers) < self._count:
            if time.monotonic() > deadline:
                return None
            if self._connection.poll(POLL_SECONDS):
                self._take_answer()
                continue
            # A process that it has forked may keep the connection open.
            if self._process.poll() is not None and not self._connection.poll():
                raise self._death()
            self._quiet_polls += 1  # They are counted, since the clock also runs while a job is suspended.
            if self._quiet_polls * POLL_SECONDS >= timeout:
                self._process.send_signal(worker.STACK_SIGNAL)
                raise self._failure(f"did not return within {timeout:g} s ({limit})", "It stood at")
        return [self._answers[number] for number in range(self._count)]

    def close(self) -> None:
        """Lets it run its exit handlers, and then ends it and whatever it has started."""
        self._connection.close()
        if len(self._answers) == self._count:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(EXIT_SECONDS)
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._stack.close()

    def _request(self, items: Sequence[Any]) -> None:
        self._count = len(items)
        self._answers: dict[int, Any] = {}
        self._quiet_polls = 0
        with suppress(ConnectionError):  # `wait` tells of its death.
            self._connection.send_bytes(json.dumps(items).encode())

    def _take_answer(self) -> None:
        try:
            number, outcome, value = json.loads(self._connection.recv_bytes())
        except (EOFError, ConnectionError):
            raise self._death() from None
        self._quiet_polls = 0
        if outcome == "failed":
            raise Failure(number, value)
        self._answers[number] = value

    def _death(self) -> Failure:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(EXIT_SECONDS)
        code = self._process.returncode or 0
        how = f"was ended by signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exited with status {code}"
        advice = ", as when memory runs out" if code == -signal.SIGKILL else ""
        return self._failure(f"crashed: its process {how}{advice}", "That was at")

    def _failure(self, what: str, introduction: str) -> Failure:
        """It blames the first item that has no answer, and shows the stack that the process wrote as it ended."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(EXIT_SECONDS)
        self._stack.seek(0)
        frames = re.findall(r'(  File "(.*)", line .*)', self._stack.read().decode(errors="replace"))
        lines = [line for line, file in frames if not worker.is_plumbing(file)]
        lines = lines if len(lines) <= worker.MOST_FRAMES else lines[: worker.MOST_FRAMES - 2] + lines[-2:]
        stack = "\n".join([f" {introduction} (most recent call last):", *reversed(lines)]) if lines else ""
        return Failure(min(set(range(self._count)) - self._answers.keys()), f"{what}.{stack}")
