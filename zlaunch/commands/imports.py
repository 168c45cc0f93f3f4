"""Importing torch and transformers makes a million objects that live for good."""

import atexit
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def uncollected() -> Iterator[None]:
    """The garbage collector passes over what is made inside, then and in every later collection."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


@atexit.register
def _let_triton_be_freed() -> None:
    """Triton 3.9, which torch 2.16 brings, prints 30 lines about leaks if its objects are never collected."""
    if "triton" in sys.modules:
        gc.unfreeze()
