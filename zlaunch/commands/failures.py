"""Turns what a command's work raised into the message that the user sees."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from zlaunch.advice import unforeseen
from zlaunch.errors import UsageError, ZlaunchError
from zlaunch.spec import SpecFile


@contextmanager
def locating_keys(spec_file: SpecFile) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        if error.key:
            error.args = (f"{spec_file.origin(error.key)}: `{error.key}`: {error}",)
        raise


@contextmanager
def logging_surprises(log: Path) -> Iterator[None]:
    """For use while stderr goes to `log`."""
    try:
        yield
    except ZlaunchError:
        raise
    except Exception as error:
        traceback.print_exc()
        raise ZlaunchError(f"{unforeseen(error)}The traceback is in {log}.") from error
