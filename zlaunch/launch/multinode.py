"""Node 0 of several. The others come to it, and it decides how the job ends for all."""

import json
import os
import platform
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from importlib import metadata
from typing import Any, Self

from pydantic import BaseModel, ValidationError

from zlaunch import __version__
from zlaunch.errors import UsageError, ZlaunchError, some_of
from zlaunch.launch.diagnosis import RankExit
from zlaunch.launch.layout import NodeLayout, interface_of
from zlaunch.launch.nodes import Nodes, Restart, from_words, frozen, gone, in_words
from zlaunch.progress import Progress
from zlaunch.run.events import LIBRARIES
from zlaunch.run.heartbeat import Stall
from zlaunch.spec import Spec
from zlaunch.spec.load import flat

# MERGED launch.link: The connection between node 0's launcher and another's. Each tells the other named JSON values,
# a line at a time.

LONGEST_LINE = 1 << 24  # bytes
SILENCE_SECONDS = 60  # after which a machine counts as gone
BEAT_SECONDS = 1
ATTEMPT = "attempt"  # a line with this name cancels all that was said before it


class Link:
    def __init__(self, connection: socket.socket, on_news: Callable[["Link"], None]) -> None:
        self.heard: dict[str, Any] = {}  # the newest value of each name
        self.heard_at, self.is_lost = time.monotonic(), False
        self.silent_seconds = 0  # of this launcher's own running time, so a suspended job is not silent
        self._sending = threading.Lock()
        self.own_host: str = connection.getsockname()[0]
        self._connection, self._on_news = connection, on_news
        connection.settimeout(None)
        # The kernels ask after each other, so a launcher may be busy for hours, and a power cut is still noticed.
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 10)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 5)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, SILENCE_SECONDS * 1000)
        os.register_at_fork(after_in_child=connection.close)  # a tokenizing worker must not keep a dead node alive
        threading.Thread(target=self._listen, daemon=True).start()
        threading.Thread(target=self._beat, daemon=True).start()

    def say(self, **values: Any) -> None:
        self._send(json.dumps(values).encode())

    def close(self) -> None:
        with suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)

    def _send(self, line: bytes) -> None:
        with self._sending, suppress(OSError):  # `is_lost` tells
            self._connection.sendall(line + b"\n")

    def _beat(self) -> None:
        """The kernel of a frozen launcher still answers, so the launchers send each other empty lines."""
        while not self.is_lost:
            time.sleep(BEAT_SECONDS)
            self.silent_seconds += BEAT_SECONDS
            self._send(b"")

    def _listen(self) -> None:
        unfinished = b""
        with self._connection, suppress(OSError, ValueError, TypeError, RecursionError):
            while len(unfinished) < LONGEST_LINE and (received := self._connection.recv(1 << 16)):
                *lines, unfinished = (unfinished + received).split(b"\n")
                self.silent_seconds = 0
                for line in filter(None, lines):
                    values = json.loads(line)
                    self.heard = ({} if ATTEMPT in values else self.heard) | values
                    self.heard_at = time.monotonic()
                    self._on_news(self)
        self.is_lost = True
        self._on_news(self)


# MERGED launch.hello: What a node says of itself when it arrives, and whether two nodes are about to run the same
# job.

# Whether `output` is one folder is tried, not read from its name.
EACH_NODES_OWN = ("output", "launch.node_rank", "launch.address")
MOST_DIFFERENCES_SHOWN = 10


class NodeInfo(BaseModel):
    number: int
    host: str
    facts: dict[str, Any]  # by the names that a message gives them

    @classmethod
    def of(cls, number: int, spec: Spec, command: dict[str, Any]) -> "NodeInfo":
        """`command` has whatever else decides the job, as JSON values."""
        keys = {f"`{key}`": value for key, value in flat(spec.model_dump(mode="json")) if key not in EACH_NODES_OWN}
        versions = {"zlaunch": __version__, "Python": ".".join(platform.python_version_tuple()[:2])}
        versions |= {name: metadata.version(name) for name in LIBRARIES}
        return cls(number=number, host=socket.gethostname(), facts=versions | command | keys)

    def objection_to(self, other: "NodeInfo") -> str:
        """Empty if there is none."""
        names = [name for name in self.facts | other.facts if self.facts.get(name) != other.facts.get(name)]
        if not names:
            return ""
        lines = [f"{name} is {self._told(name)}, and {other._told(name)}" for name in names[:MOST_DIFFERENCES_SHOWN]]
        lines += [f"... and {len(names) - len(lines)} more"] * (len(names) > len(lines))
        return (
            f"Node {self.number} ({self.host}) and node {other.number} ({other.host}) would not run the same job:"
            + "".join(f"\n  {line}" for line in lines)
            + "\nGive every node the same spec, command and libraries."
        )

    def _told(self, name: str) -> str:
        value = self.facts.get(name)
        return f"{'unset' if value is None else json.dumps(value, ensure_ascii=False)[:200]} on node {self.number}"


LATECOMER_SECONDS = 20  # for which a refusal waits, so that the nodes that are still starting hear it too
ANSWER_SECONDS = 20  # after which a launcher counts as frozen


class Leader(Nodes):
    def __init__(self, layout: NodeLayout, hello: NodeInfo, timeout: int) -> None:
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

    def share_endings(self, own: list[RankExit]) -> list[RankExit]:
        def silent() -> list[int]:
            return [number for number in self._lacking("endings") if not self._links[number].is_lost]

        if not self._wait(lambda: not silent(), ANSWER_SECONDS):
            raise ZlaunchError(
                f"The job hung: {some_of(map(self.name, silent()))} was behind, and its launcher does not answer. "
                "The machine may be frozen, swapping or suspended. Check it, and run the same command again."
            )
        self.check()
        return own + [
            RankExit(**one) for _, link in sorted(self._links.items()) for one in link.heard.get("endings", ())
        ]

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
            hello = NodeInfo.model_validate(link.heard.get("hello"))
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


# MERGED launch.follower: Any node but node 0. It runs its ranks, and ends as node 0 says.

RETRY_SECONDS = 0.25
REPORT_SECONDS = 5
LEADER_ANSWER_SECONDS = 30
VERDICT_SECONDS = 120


class Follower(Nodes):
    def __init__(self, layout: NodeLayout, hello: NodeInfo, timeout: int) -> None:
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
        deadline = time.monotonic() + LEADER_ANSWER_SECONDS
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
        self.say(stall=stall, beat=time.monotonic() // REPORT_SECONDS)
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

    def share_endings(self, own: list[RankExit]) -> list[RankExit]:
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
        if self._link.silent_seconds > max(self.timeout or 0, LEADER_ANSWER_SECONDS):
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
