"""Any node but node 0. It runs its ranks, and ends as node 0 says."""

import socket
import time
from typing import Any, Self

from zlaunch.errors import UsageError, ZlaunchError
from zlaunch.launch.endings import Ending
from zlaunch.launch.hello import Hello
from zlaunch.launch.idleness import Stall
from zlaunch.launch.layout import Layout
from zlaunch.launch.link import ATTEMPT, Link
from zlaunch.launch.network import interface_of
from zlaunch.launch.nodes import Nodes, Restart, from_words, frozen, gone, in_words
from zlaunch.progress import Progress

RETRY_SECONDS = 0.25
BEAT_SECONDS = 5
ANSWER_SECONDS = 30
VERDICT_SECONDS = 120


class Follower(Nodes):
    def __init__(self, layout: Layout, hello: Hello, timeout: int) -> None:
        super().__init__(timeout)
        self.count, self.number, self._hello, self._given = layout.count, layout.number, hello, layout.address
        self._address = layout.address.resolved()
        self.host = self._address.host
        self._said: dict[str, Any] = {}
        self._leaders_host = ""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if self._said:
            if error:
                self.say(failed=in_words(error))
            self._link.close()

    def meet(self, progress: Progress) -> None:
        progress.stage(f"Waiting for node 0 at {self._given}")
        self._link = link = Link(self._connect(), lambda _: self._wake())
        self.say(hello=self._hello.model_dump())
        deadline = time.monotonic() + ANSWER_SECONDS
        while not (link.heard or link.is_lost or time.monotonic() > deadline):
            time.sleep(RETRY_SECONDS)
        if not link.heard.keys() & {"welcome", "verdict"}:
            raise UsageError(
                f"the program at {self._given} is not zlaunch's node 0. Choose another port, on every node.",
                "launch.address",
            )
        self._leaders_host = link.heard.get("welcome", "")
        self.interface = interface_of(link.own_host)

    def hear(self, word: str) -> Any:
        """Waits for as long as node 0 lives. Returns None if that has ended well without saying it."""
        while not self._wait(lambda: word in self._link.heard or self._has_ended_well, 1):
            self._check_leader_answers()
        return self._link.heard.get(word)

    def say(self, **values: Any) -> None:
        """Tells node 0, unless it knows."""
        if not values.items() <= self._said.items():
            self._said |= values
            self._link.say(**values)

    def name(self, number: int) -> str:
        return f"node 0 ({self._leaders_host})" if number == 0 else super().name(number)

    def start(self, port: int, progress: Progress) -> int:
        self._can_interrupt = False
        self.say(ready=True)
        progress.stage("Waiting for the other nodes to prepare")
        port = self.hear("port")
        progress.stage(f"Running as node {self.number} of {self.count}; node 0 shows the progress")
        return port

    def share_stop(self, number: int) -> int:
        if number:
            self.say(stop=number)
        return number or self._link.heard.get("stop", 0)

    def share_stall(self, stall: Stall) -> Stall:
        self.say(stall=stall, beat=time.monotonic() // BEAT_SECONDS)
        if stall:  # while the ranks get on, the job needs nothing of node 0's launcher
            self._check_leader_answers()
        return ""

    def share_success(self) -> bool:
        self.say(success=True)
        return self._has_ended_well

    @property
    def is_halting(self) -> bool:
        return "halt" in self._link.heard

    def halt(self) -> None:
        self.say(halt=True)

    def share_endings(self, own: list[Ending]) -> list[Ending]:
        self.say(endings=[ending.model_dump() for ending in own])
        deadline = time.monotonic() + VERDICT_SECONDS
        while not self._wait(lambda: self._link.heard.get(ATTEMPT) != self._said.get(ATTEMPT), 1):
            self._check_leader_answers()
            if time.monotonic() > deadline:
                raise frozen(self.name(0))
        raise Restart

    def restart(self) -> None:
        self._said = {}
        self.say(**{ATTEMPT: self._link.heard[ATTEMPT]})
        self._can_interrupt = True

    def check(self) -> None:
        is_lost, verdict = self._link.is_lost, self._link.heard.get("verdict")  # in this order: it speaks, then goes
        if verdict and verdict["status"]:
            raise from_words(verdict)
        if is_lost and not verdict:
            raise gone(self.name(0))

    def _check_leader_answers(self) -> None:
        if self._link.silent_seconds > max(self.timeout or 0, ANSWER_SECONDS):
            raise frozen(self.name(0))

    @property
    def _has_ended_well(self) -> bool:
        return self._link.heard.get("verdict", {}).get("status") == 0

    def _connect(self) -> socket.socket:
        deadline = time.monotonic() + (self.timeout or 0)
        while True:
            try:
                return socket.create_connection(self._address, timeout=5)
            except OSError as error:
                if time.monotonic() > deadline:
                    raise ZlaunchError(
                        f"Node 0 did not answer at {self._given} within {self.timeout:,} s (launch.timeout): "
                        f"{error.strerror or error}. Start the same command there with launch.node_rank=0, and see "
                        "that no firewall is between the nodes."
                    ) from None
            time.sleep(RETRY_SECONDS)
