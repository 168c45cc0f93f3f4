"""Node 0 of several. The others come to it, and it decides how the job ends for all."""

import os
import socket
import threading
import time
from contextlib import suppress
from typing import Any, Self

from pydantic import ValidationError

from zlaunch.errors import UsageError, ZlaunchError, some_of
from zlaunch.launch.endings import Ending
from zlaunch.launch.hello import Hello
from zlaunch.launch.idleness import Stall
from zlaunch.launch.layout import Layout
from zlaunch.launch.link import ATTEMPT, Link
from zlaunch.launch.network import interface_of
from zlaunch.launch.nodes import Nodes, from_words, frozen, gone, in_words
from zlaunch.progress import Progress

LATECOMER_SECONDS = 20  # for which a refusal waits, so that the nodes that are still starting hear it too
ANSWER_SECONDS = 20  # after which a launcher counts as frozen


class Leader(Nodes):
    def __init__(self, layout: Layout, hello: Hello, timeout: int) -> None:
        super().__init__(timeout)
        self.count, self._hello, self._given = layout.count, hello, layout.address
        self._address = layout.address.resolved()
        if self._address.is_loopback and self._given.host not in ("localhost", self._address.host):
            raise UsageError(
                f"{self._given.host} is {self._address.host} on this machine (see /etc/hosts), which no other machine "
                "can reach. Set this to its IP, or to localhost if all nodes are here.",
                "launch.address",
            )
        self._listener = self._address.listen()
        self.host, self.interface = self._address.host, interface_of(self._address.host)
        self._links: dict[int, Link] = {}
        self._hosts = {0: hello.host}
        self._arrived: list[Link] = []
        self._refusal: UsageError | None = None
        self._said: dict[str, Any] = {}
        self._door = threading.Lock()

    def __enter__(self) -> Self:
        os.register_at_fork(after_in_child=self._listener.close)
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        for link in self._arrived:
            link.say(verdict=in_words(error))
            link.close()

    def meet(self, progress: Progress) -> None:
        """Waits for the others, and refuses unless all are about to run the same job."""
        progress.stage(f"Waiting at {self._given} for {self._absent()}")
        seconds = self.timeout or 0
        is_whole = self._wait(lambda: self._refusal or len(self._links) == self.count - 1, seconds)
        if self._refusal:
            self._wait(lambda: len(self._arrived) >= self.count - 1, min(seconds, LATECOMER_SECONDS))
            raise self._refusal
        if not is_whole:
            raise ZlaunchError(
                f"{self._absent().capitalize()} of {self.count} did not come to {self._given} within {seconds:,} s "
                "(launch.timeout). Start the same command on every node, and see that no firewall is between them."
            )

    def answers(self) -> dict[int, Any]:
        """Waits for those of all the others. They are by node."""
        self._wait_for_all("answer")
        return {number: link.heard["answer"] for number, link in sorted(self._links.items())}

    def say(self, **values: Any) -> None:
        """Tells all, unless they know."""
        if not values.items() <= self._said.items():
            self._said |= values
            for link in self._links.values():
                link.say(**values)

    def name(self, number: int) -> str:
        return f"node {number} ({self._hosts[number]})"

    def start(self, port: int, progress: Progress) -> int:
        self._can_interrupt = False
        self.say(prepare=True)
        progress.stage("Waiting for the other nodes to prepare")
        self._wait_for_all("ready")
        self.say(port=port)
        progress.stage(f"Starting the ranks of {self.count} nodes")
        return port

    def share_stop(self, number: int) -> int:
        if number := number or max(link.heard.get("stop", 0) for link in self._links.values()):
            self.say(stop=number)
        return number

    def share_stall(self, stall: Stall) -> Stall:
        frozen_before = time.monotonic() - ANSWER_SECONDS
        running = [link for link in self._links.values() if "success" not in link.heard]
        stalls = [stall, *(link.heard.get("stall") for link in running if link.heard_at >= frozen_before)]
        if not all(stalls):
            return ""
        return "spinning" if "spinning" in stalls else "idle"

    def share_success(self) -> bool:
        return not self._lacking("success")

    @property
    def is_halting(self) -> bool:
        return any("halt" in link.heard for link in self._links.values())

    def halt(self) -> None:
        self.say(halt=True)

    def share_endings(self, own: list[Ending]) -> list[Ending]:
        def silent() -> list[int]:
            return [number for number in self._lacking("endings") if not self._links[number].is_lost]

        if not self._wait(lambda: not silent(), ANSWER_SECONDS):
            raise ZlaunchError(
                f"The job hung: {some_of(map(self.name, silent()))} was behind, and its launcher does not answer. "
                "The machine may be frozen, swapping or suspended. Check it, and run the same command again."
            )
        self.check()
        return own + [Ending(**one) for _, link in sorted(self._links.items()) for one in link.heard.get("endings", ())]

    def restart(self) -> None:
        attempt = self._said.get(ATTEMPT, 0) + 1
        self._said = {}
        self.say(**{ATTEMPT: attempt})

        def behind() -> list[int]:
            return [number for number, link in sorted(self._links.items()) if link.heard.get(ATTEMPT) != attempt]

        self._wait(lambda: all(self._links[number].is_lost for number in behind()), self.timeout or 0)
        self.check()
        if behind():
            raise gone(self.name(behind()[0]))
        self._can_interrupt = True

    def check(self) -> None:
        for number, link in list(self._links.items()) if not self._refusal else ():
            is_lost, heard = link.is_lost, link.heard  # in this order, since it may speak just before it goes
            if "failed" in heard:
                raise from_words(heard["failed"], f"On {self.name(number)}: ")
            if is_lost and "success" not in heard:
                raise gone(self.name(number))

    def _wait_for_all(self, word: str) -> None:
        """For as long as their launchers live."""
        while not self._wait(lambda: not self._lacking(word), 1):
            for number in self._lacking(word):
                if self._links[number].silent_seconds > max(self.timeout or 0, ANSWER_SECONDS):
                    raise frozen(self.name(number))

    def _lacking(self, word: str) -> list[int]:
        return [number for number, link in sorted(self._links.items()) if word not in link.heard]

    def _absent(self) -> str:
        absent = [str(number) for number in range(1, self.count) if number not in self._links] or ["1"]
        return f"node{'s' * (len(absent) > 1)} {some_of(absent)}"

    def _accept(self) -> None:
        with suppress(OSError):  # it has been closed
            while True:
                Link(self._listener.accept()[0], self._on_news)

    def _on_news(self, link: Link) -> None:
        with self._door:
            if link not in self._arrived and not link.is_lost:
                self._admit(link)
        self._wake()

    def _admit(self, link: Link) -> None:
        try:
            hello = Hello.model_validate(link.heard.get("hello"))
        except ValidationError:  # some other program
            link.close()
            return
        is_whole, problem = len(self._links) == self.count - 1, self._hello.objection_to(hello)
        if hello.number in self._hosts:
            problem = (
                f"Two launchers are node {hello.number} of the job at {self._given}: one on "
                f"{self._hosts[hello.number]} and one on {hello.host}. Give each node a launch.node_rank of its own, "
                "and each job a port of its own."
            )
        if problem and is_whole:  # the job goes on without it
            link.say(verdict=in_words(UsageError(problem)))
            link.close()
            return
        link.say(welcome=self._hello.host)
        self._arrived.append(link)
        if problem:
            self._refusal = self._refusal or UsageError(problem)
        else:
            self._hosts[hello.number], self._links[hello.number] = hello.host, link
