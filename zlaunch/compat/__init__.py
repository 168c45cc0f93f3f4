"""Other libraries' private names, and what differs between their versions. DeepSpeed's are in `zero/internals`.

`versions.py` lists every private name that zlaunch uses. This file and that one need no torch.
"""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


def patch(owner: Any, name: str, value: Any) -> None:
    """Replaces an attribute of another library. After a rename there, a plain assignment would silently do nothing."""
    if not hasattr(owner, name):
        described = getattr(owner, "__name__", type(owner).__name__)
        raise AttributeError(f"zlaunch replaces {described}.{name}, which the installed version does not have")
    setattr(owner, name, value)


@contextmanager
def patched(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Replaces an attribute of another library for a while."""
    stock = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, stock)


@contextmanager
def hiding(package: str) -> Iterator[None]:
    """Has a package that is not imported yet look uninstalled, for a library that would import it and never use it."""
    sys.modules.setdefault(package, None)  # type: ignore[arg-type]
    try:
        yield
    finally:
        if sys.modules[package] is None:
            del sys.modules[package]


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Sends the calls of another library's function or method to `wrapper(stock, ...)`."""
    found = inspect.getattr_static(owner, name)
    stock = found.__func__ if isinstance(found, classmethod) else found

    @functools.wraps(stock)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(stock, *args, **kwargs)

    patch(owner, name, classmethod(wrapped) if isinstance(found, classmethod) else wrapped)
