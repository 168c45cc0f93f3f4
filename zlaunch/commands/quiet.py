"""What the commands that have no run folder share. They have no log, so the libraries' noise is dropped."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from zlaunch.advice import unforeseen
from zlaunch.errors import ZlaunchError
from zlaunch.launch.signals import stop_at_once
from zlaunch.screen.noise import noise_to


@contextmanager
def quietly(gpus: bool = False) -> Iterator[TextIO]:
    stop_at_once()
    if not gpus:  # a job may be training on them
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    try:
        with noise_to(Path(os.devnull)) as out:
            yield out
    except ZlaunchError:
        raise
    except Exception as error:
        raise ZlaunchError(f"{unforeseen(error)}Add --debug for the traceback.") from error
