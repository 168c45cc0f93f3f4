"""Loads what comes next while the caller works on what came last."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Loaded = TypeVar("Loaded")


def ahead(load: Callable[[Item], Loaded], items: Iterable[Item], threads: int = 2) -> Iterator[Loaded]:
    """Like `map`, but always at work on the next few items, and on no more."""
    with ThreadPoolExecutor(threads) as pool:
        loading: deque[Future[Loaded]] = deque()
        for item in items:
            loading.append(pool.submit(load, item))
            if len(loading) > threads:
                yield loading.popleft().result()
        while loading:
            yield loading.popleft().result()
