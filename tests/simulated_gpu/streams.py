"""Streams and events as vector clocks. Nothing is deferred, so a missing wait shows whatever the timing."""

import itertools
import time
from contextlib import contextmanager

from tests.simulated_gpu import observer
from tests.simulated_gpu.native import HOST, STREAMS, clocks, library


class Stream:
    _numbers = itertools.count(1)

    def __init__(self, device=None, priority=0, number=None):
        self.number = self.cuda_stream = next(Stream._numbers) if number is None else number
        assert self.number < STREAMS, "the simulated GPU has no more streams"

    def __eq__(self, other):
        return isinstance(other, Stream) and other.number == self.number

    def __hash__(self):
        return self.number

    def wait_stream(self, other):
        _come_after(self.number, clocks[other.number])

    def wait_event(self, event):
        _come_after(self.number, event.clock)

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def synchronize(self):
        _wait_on_host([clocks[self.number]])


class Event:
    def __init__(self, *_, **__):
        self.clock = [0] * STREAMS
        self._time = 0.0

    def record(self, stream=None):
        self.clock = list(clocks[(stream or current_stream()).number])
        self._time = time.perf_counter()

    def wait(self, stream=None):
        (stream or current_stream()).wait_event(self)

    def query(self):
        """This GPU is as slow as can be: it has finished only what the host has waited for."""
        return all(tick <= known for tick, known in zip(self.clock, clocks[HOST], strict=True))

    def synchronize(self):
        _wait_on_host([self.clock])

    def elapsed_time(self, later):
        return 1000 * (later._time - self._time)


def current_stream(device=None):
    return Stream(number=library.swap_stream(-1))


def default_stream(device=None):
    return Stream(number=0)


@contextmanager
def stream(chosen):
    before = library.swap_stream(chosen.number if chosen else -1)
    try:
        yield
    finally:
        library.swap_stream(before)


def synchronize(device=None):
    _wait_on_host([clock for number, clock in enumerate(clocks) if number < HOST and clock[number]])


def _come_after(later, clock):
    clocks[later][:] = list(map(max, clocks[later][:], clock[:]))


def _wait_on_host(awaited):
    for clock in awaited:
        _come_after(HOST, clock)
    observer.report("sync", "synchronize")
