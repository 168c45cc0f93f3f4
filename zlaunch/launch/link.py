"""The connection between node 0's launcher and another's. Each tells the other named JSON values, a line at a time."""

import json
import os
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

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
