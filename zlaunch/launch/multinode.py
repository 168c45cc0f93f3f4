"""The protocol between the launchers of several nodes. The others connect to node 0, which decides how the job ends.

Each side sends named JSON values over TCP, a line at a time, and keeps the newest value of each name.
"""

import json
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Self

from pydantic import BaseModel, ValidationError

from zlaunch.errors import Stopped, UsageError, ZlaunchError, some_of
from zlaunch.launch.diagnosis import RankExit
from zlaunch.launch.nodes import POLL_SECONDS, NodeLayout, Nodes, interface_of
from zlaunch.progress import Progress
from zlaunch.run.heartbeat import Stall

LONGEST_LINE = 1 << 24  # bytes
MOST_DIFFERENCES_SHOWN = 10
ATTEMPT = "attempt"  # A line with this name cancels all that was sent before it.
HANDSHAKE = "hello"  # Every release must send this, `welcome` and `verdict` alike, to tell another that they differ.
MESSAGE_SIGNAL = signal.SIGRTMIN + 2

TCP_TIMEOUT_SECONDS = 60  # after which a machine counts as gone
ANSWER_SECONDS = 20  # after which a follower counts as frozen
LEADER_ANSWER_SECONDS = 30
VERDICT_SECONDS = 120
LATECOMER_SECONDS = 20  # for which a refusal waits, so that the nodes that are still starting get it too
HEARTBEAT_SECONDS = 1
STALL_REPORT_SECONDS = 5
RETRY_SECONDS = 0.25


class LeaderRestarts(Exception):
    """Raised on a follower: the job has failed, and node 0 starts the ranks again."""


class _Interruption(BaseException):
    """Carries another node's failure past the `except Exception` of libraries."""


class Handshake(BaseModel):
    """What a node says of itself when it connects."""

    number: int
    host: str
    facts: dict[str, Any]  # All nodes must agree on these. They have the names that a message gives them.

    def mismatch_with(self, other: "Handshake") -> str:
        """Why the two nodes would not run the same job. It is empty if they would."""
        names = [name for name in self.facts | other.facts if self.facts.get(name) != other.facts.get(name)]
        if not names:
            return ""
        lines = [f"{name} is {self._shown(name)}, and {other._shown(name)}" for name in names[:MOST_DIFFERENCES_SHOWN]]
        if len(names) > len(lines):
            lines.append(f"... and {len(names) - len(lines)} more")
        return (
            f"Node {self.number} ({self.host}) and node {other.number} ({other.host}) would not run the same job:"
            + "".join(f"\n  {line}" for line in lines)
            + "\nGive every node the same spec, command and libraries."
        )

    def _shown(self, name: str) -> str:
        value = self.facts.get(name)
        return f"{'unset' if value is None else json.dumps(value, ensure_ascii=False)[:200]} on node {self.number}"


class _Link:
    """The connection between node 0's launcher and another's."""

    def __init__(self, connection: socket.socket, on_message: Callable[["_Link"], None]) -> None:
        self.received: dict[str, Any] = {}
        self.received_at = time.monotonic()
        self.is_closed = False
        self.silent_seconds = 0  # of this launcher's running time, so that a suspended job is not silent
        self._connection = connection
        self._on_message = on_message
        self._sending = threading.Lock()
        connection.settimeout(None)
        # With TCP keepalive, a launcher may be busy for hours, and a power cut is still noticed.
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 10)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 5)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, TCP_TIMEOUT_SECONDS * 1000)
        os.register_at_fork(after_in_child=connection.close)  # A tokenizing worker must not keep a dead node alive.
        threading.Thread(target=self._receive, daemon=True).start()
        threading.Thread(target=self._send_heartbeats, daemon=True).start()

    def send(self, **values: Any) -> None:
        self._send_line(json.dumps(values).encode())

    def close(self) -> None:
        with suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)

    def _send_line(self, line: bytes) -> None:
        with self._sending, suppress(OSError):  # The failure shows in `is_closed`.
            self._connection.sendall(line + b"\n")

    def _send_heartbeats(self) -> None:
        """The kernel of a frozen launcher still answers keepalives, so the launchers send each other empty lines."""
        while not self.is_closed:
            time.sleep(HEARTBEAT_SECONDS)
            self.silent_seconds += HEARTBEAT_SECONDS
            self._send_line(b"")

    def _receive(self) -> None:
        unfinished = b""
        with self._connection, suppress(OSError, ValueError, TypeError, RecursionError):
            while len(unfinished) < LONGEST_LINE and (chunk := self._connection.recv(1 << 16)):
                *lines, unfinished = (unfinished + chunk).split(b"\n")
                self.silent_seconds = 0
                for values in map(json.loads, filter(None, lines)):
                    self.received = ({} if ATTEMPT in values else self.received) | values
                    self.received_at = time.monotonic()
                    self._on_message(self)
        self.is_closed = True
        self._on_message(self)


class _Peer(Nodes):
    """What `Leader` and `Follower` share."""

    def __init__(self, layout: NodeLayout, handshake: Handshake, timeout: int) -> None:
        super().__init__(timeout)
        self.count = layout.count
        self.number = layout.number
        self._handshake = handshake
        self._given = layout.address
        self._address = layout.address.resolved()
        self.host = self._address.host
        self._links: dict[int, _Link] = {}  # by the node at the other end
        self._hosts = {self.number: handshake.host}
        self._sent: dict[str, Any] = {}
        self._can_interrupt = False

    def __enter__(self) -> Self:
        return self

    def name(self, number: int) -> str:
        return f"node {number} ({self._hosts.get(number, '')})"

    def send(self, **values: Any) -> None:
        """Sends the values over every link, unless they have been sent already."""
        if not values.items() <= self._sent.items():
            self._sent |= values
            for link in self._links.values():
                link.send(**values)

    @property
    def is_halting(self) -> bool:
        return any("halt" in link.received for link in self._links.values())

    def halt(self) -> None:
        self.send(halt=True)

    @contextmanager
    def interrupting(self) -> Iterator[None]:
        """Inside, and until `start`, what `check` would raise breaks into whatever this launcher is doing."""

        def interrupt(_number: int, _frame: object) -> None:
            try:
                if self._can_interrupt:
                    self.check()
            except (ZlaunchError, Stopped) as failure:
                self._can_interrupt = False
                raise _Interruption(failure) from None

        signal.signal(MESSAGE_SIGNAL, interrupt)
        self._can_interrupt = True
        try:
            self.check()
            yield
        except _Interruption as interruption:
            raise interruption.args[0] from None
        finally:
            self._can_interrupt = False

    def _on_message(self, link: _Link) -> None:
        if self._can_interrupt:
            signal.pthread_kill(threading.main_thread().ident or 0, MESSAGE_SIGNAL)

    def _wait(self, is_done: Callable[[], Any], seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not is_done():
            self.check()
            if time.monotonic() > deadline:
                return False
            time.sleep(POLL_SECONDS)
        return True

    def _check_answers(self, number: int, least_seconds: int) -> None:
        if self._links[number].silent_seconds > max(self.timeout, least_seconds):
            raise self._frozen(number)

    def _frozen(self, number: int) -> ZlaunchError:
        return ZlaunchError(
            f"The job hung: the launcher of {self.name(number)} does not answer. The machine may be frozen, swapping "
            "or suspended. Check it, and run the same command again."
        )

    def _lost(self, number: int) -> ZlaunchError:
        return ZlaunchError(
            f"The job lost {self.name(number)}: its launcher was killed, or the machine or its network went down. "
            "Check it, and run the same command again, with it or without."
        )


class Leader(_Peer):
    """Node 0 of several."""

    def __init__(self, layout: NodeLayout, handshake: Handshake, timeout: int) -> None:
        super().__init__(layout, handshake, timeout)
        if self._address.is_loopback and self._given.host not in ("localhost", self.host):
            raise UsageError(
                f"{self._given.host} is {self.host} on this machine (see /etc/hosts), which no other machine "
                "can reach. Set this to its IP, or to localhost if all nodes are here.",
                "launch.address",
            )
        self._listener = self._address.listen()
        self.interface = interface_of(self.host)
        self._arrived: list[_Link] = []
        self._refusal: UsageError | None = None
        self._admitting = threading.Lock()
        os.register_at_fork(after_in_child=self._listener.close)
        threading.Thread(target=self._accept, daemon=True).start()

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        for link in self._arrived:
            link.send(verdict=_encode_outcome(error))
            link.close()

    def rendezvous(self, progress: Progress) -> None:
        """Waits for the others, and refuses unless all are about to run the same job."""
        progress.stage(f"Waiting at {self._given} for {self._absent()}")
        is_complete = self._wait(lambda: self._refusal or len(self._links) == self.count - 1, self.timeout)
        if self._refusal:
            self._wait(lambda: len(self._arrived) >= self.count - 1, min(self.timeout, LATECOMER_SECONDS))
            raise self._refusal
        if not is_complete:
            raise ZlaunchError(
                f"{self._absent().capitalize()} of {self.count} did not come to {self._given} within {self.timeout:,} s"
                " (launch.timeout). Start the same command on every node, and see that no firewall is between them."
            )

    def gather(self, name: str) -> dict[int, Any]:
        """Each follower's value of that name, by node. It waits for as long as their launchers live."""
        while not self._wait(lambda: not self._lacking(name), 1):
            for number in self._lacking(name):
                self._check_answers(number, ANSWER_SECONDS)
        return {number: link.received[name] for number, link in sorted(self._links.items())}

    def start(self, port: int, progress: Progress) -> int:
        self._can_interrupt = False
        self.send(prepare=True)
        progress.stage("Waiting for the other nodes to prepare")
        self.gather("ready")
        self.send(port=port)
        progress.stage(f"Starting the ranks of {self.count} nodes")
        return port

    def share_stop(self, number: int) -> int:
        number = number or max(link.received.get("stop", 0) for link in self._links.values())
        if number:
            self.send(stop=number)
        return number

    def share_stall(self, stall: Stall) -> Stall:
        frozen_before = time.monotonic() - ANSWER_SECONDS
        running = [link for link in self._links.values() if "success" not in link.received]
        stalls = [stall, *(link.received.get("stall") for link in running if link.received_at >= frozen_before)]
        if not all(stalls):
            return ""
        return "spinning" if "spinning" in stalls else "idle"

    def share_success(self) -> bool:
        return not self._lacking("success")

    def share_exits(self, exits: list[RankExit]) -> list[RankExit]:
        def silent() -> list[int]:
            return [number for number in self._lacking("exits") if not self._links[number].is_closed]

        if not self._wait(lambda: not silent(), ANSWER_SECONDS):
            raise ZlaunchError(
                f"The job hung: {some_of(map(self.name, silent()))} was behind, and its launcher does not answer. "
                "The machine may be frozen, swapping or suspended. Check it, and run the same command again."
            )
        self.check()
        others = (one for _, link in sorted(self._links.items()) for one in link.received.get("exits", ()))
        return exits + [RankExit(**one) for one in others]

    def restart(self) -> None:
        attempt = self._sent.get(ATTEMPT, 0) + 1
        self._sent = {}
        self.send(**{ATTEMPT: attempt})

        def behind() -> list[int]:
            return [number for number, link in sorted(self._links.items()) if link.received.get(ATTEMPT) != attempt]

        self._wait(lambda: all(self._links[number].is_closed for number in behind()), self.timeout)
        self.check()
        if behind():
            raise self._lost(behind()[0])
        self._can_interrupt = True

    def check(self) -> None:
        if self._refusal:
            return
        for number, link in list(self._links.items()):
            is_closed = link.is_closed  # This is read first, since a node may send its failure just before it goes.
            if "failed" in link.received:
                raise _decode_failure(link.received["failed"], f"On {self.name(number)}: ")
            if is_closed and "success" not in link.received:
                raise self._lost(number)

    def _lacking(self, name: str) -> list[int]:
        return [number for number, link in sorted(self._links.items()) if name not in link.received]

    def _absent(self) -> str:
        absent = [str(number) for number in range(1, self.count) if number not in self._links] or ["1"]
        return f"{'nodes' if len(absent) > 1 else 'node'} {some_of(absent)}"

    def _accept(self) -> None:
        with suppress(OSError):  # The listener has been closed.
            while True:
                _Link(self._listener.accept()[0], self._on_message)

    def _on_message(self, link: _Link) -> None:
        with self._admitting:
            if link not in self._arrived and not link.is_closed:
                self._admit(link)
        super()._on_message(link)

    def _admit(self, link: _Link) -> None:
        try:
            handshake = Handshake.model_validate(link.received.get(HANDSHAKE))
        except ValidationError:  # Some other program has connected.
            link.close()
            return
        problem = self._handshake.mismatch_with(handshake)
        if handshake.number in self._hosts:
            problem = (
                f"Two launchers are node {handshake.number} of the job at {self._given}: one on "
                f"{self._hosts[handshake.number]} and one on {handshake.host}. Give each node a launch.node_rank of "
                "its own, and each job a port of its own."
            )
        if problem and len(self._links) == self.count - 1:  # The job has all its nodes, and runs without this one.
            link.send(verdict=_encode_outcome(UsageError(problem)))
            link.close()
            return
        link.send(welcome=self._handshake.host)
        self._arrived.append(link)
        if problem:
            self._refusal = self._refusal or UsageError(problem)
        else:
            self._hosts[handshake.number] = handshake.host
            self._links[handshake.number] = link


class Follower(_Peer):
    """Any node but node 0. It runs its ranks, and ends as node 0 says."""

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if self._sent:
            if error:
                self.send(failed=_encode_outcome(error))
            self._leader.close()

    def rendezvous(self, progress: Progress) -> None:
        progress.stage(f"Waiting for node 0 at {self._given}")
        connection = self._connect()
        local_host = connection.getsockname()[0]
        link = self._leader = self._links[0] = _Link(connection, self._on_message)
        self.send(**{HANDSHAKE: self._handshake.model_dump()})
        deadline = time.monotonic() + LEADER_ANSWER_SECONDS
        while not (link.received or link.is_closed or time.monotonic() > deadline):
            time.sleep(RETRY_SECONDS)
        if not link.received.keys() & {"welcome", "verdict"}:
            raise UsageError(
                f"the program at {self._given} is not zlaunch's node 0. Choose another port, on every node.",
                "launch.address",
            )
        self._hosts[0] = link.received.get("welcome", "")
        self.interface = interface_of(local_host)

    def receive(self, name: str) -> Any:
        """Node 0's value of that name, or None if it has succeeded without one. It waits while node 0 lives."""
        while not self._wait(lambda: name in self._leader.received or self._has_succeeded, 1):
            self._check_answers(0, LEADER_ANSWER_SECONDS)
        return self._leader.received.get(name)

    def start(self, port: int, progress: Progress) -> int:
        self._can_interrupt = False
        self.send(ready=True)
        progress.stage("Waiting for the other nodes to prepare")
        port = self.receive("port")
        progress.stage(f"Running as node {self.number} of {self.count}; node 0 shows the progress")
        return port

    def share_stop(self, number: int) -> int:
        if number:
            self.send(stop=number)
        return number or self._leader.received.get("stop", 0)

    def share_stall(self, stall: Stall) -> Stall:
        self.send(stall=stall, beat=time.monotonic() // STALL_REPORT_SECONDS)
        if stall:  # While the ranks make progress, the job needs nothing of node 0's launcher.
            self._check_answers(0, LEADER_ANSWER_SECONDS)
        return ""

    def share_success(self) -> bool:
        self.send(success=True)
        return self._has_succeeded

    def share_exits(self, exits: list[RankExit]) -> list[RankExit]:
        self.send(exits=[one.model_dump() for one in exits])
        deadline = time.monotonic() + VERDICT_SECONDS
        while not self._wait(lambda: self._leader.received.get(ATTEMPT) != self._sent.get(ATTEMPT), 1):
            self._check_answers(0, LEADER_ANSWER_SECONDS)
            if time.monotonic() > deadline:
                raise self._frozen(0)
        raise LeaderRestarts

    def restart(self) -> None:
        self._sent = {}
        self.send(**{ATTEMPT: self._leader.received[ATTEMPT]})
        self._can_interrupt = True

    def check(self) -> None:
        is_closed = self._leader.is_closed  # This is read first, since node 0 sends its verdict and then goes.
        verdict = self._leader.received.get("verdict")
        if verdict and verdict["status"]:
            raise _decode_failure(verdict)
        if is_closed and not verdict:
            raise self._lost(0)

    @property
    def _has_succeeded(self) -> bool:
        return self._leader.received.get("verdict", {}).get("status") == 0

    def _connect(self) -> socket.socket:
        deadline = time.monotonic() + self.timeout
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


def _encode_outcome(error: BaseException | None) -> dict[str, Any]:
    """How a launcher ended, as JSON values for the others."""
    status = getattr(error, "exit_status", 1) if error else 0
    return {"status": status, "message": str(error or ""), "signal": error.number if isinstance(error, Stopped) else 0}


def _decode_failure(outcome: dict[str, Any], prefix: str = "") -> ZlaunchError | Stopped:
    failure = Stopped(outcome["signal"]) if outcome["signal"] else ZlaunchError()
    failure.args = (outcome["message"] if outcome["signal"] else prefix + outcome["message"],)
    failure.exit_status = outcome["status"]
    return failure
