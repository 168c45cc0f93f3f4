"""`zlaunch rehearse`: runs a job in miniature, with its model shrunk, a few of its rows, and three steps on CPU ranks.

This file has the scratch folder. The command opens it before it imports torch, whose output goes to a log there.
"""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from zlaunch.cache import caching_in
from zlaunch.errors import UsageError
from zlaunch.run.folder import RunFolder


class Scratch:
    """The temporary folder that takes all that a rehearsal writes, its caches too."""

    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="zlaunch-rehearsal-")).resolve()
        self.model = self.path / "miniature"
        self.data = self.path / "data"
        self.cache = self.path / "cache"
        self.spec = self.path / "spec.yaml"
        self.log = self.path / "rehearsal.log"
        self.run = RunFolder(self.path / "run")
        self.data.mkdir()

    @contextmanager
    def as_the_cache(self) -> Iterator[None]:
        """Takes the place of the user's cache. Hub datasets that are prepared already are still found."""
        import datasets  # It is slow to import.

        usual = Path(datasets.config.HF_DATASETS_CACHE)
        self.cache.mkdir()
        for prepared in usual.resolve().glob("*/"):
            if prepared.name != "zlaunch":
                (self.cache / prepared.name).symlink_to(prepared)
        with caching_in(self.cache):
            yield

    def keep_only_the_logs(self) -> None:
        """Deletes the large files. The logs stay, with the spec and the configs that they speak of."""
        shutil.rmtree(self.cache, ignore_errors=True)
        shutil.rmtree(self.data, ignore_errors=True)
        for pattern in ("*.safetensors", "tokenizer*"):
            for path in [path for path in self.path.rglob(pattern) if path.is_file()]:
                path.unlink()


@contextmanager
def scratch_folder() -> Iterator[Scratch]:
    """Yields a new `Scratch` and then deletes it. Its logs stay after a failure that a message alone can't explain."""
    scratch = Scratch()
    needs_logs = False
    try:
        yield scratch
    except Exception as error:
        needs_logs = not isinstance(error, UsageError)
        raise
    finally:
        if needs_logs:
            scratch.keep_only_the_logs()
        else:
            shutil.rmtree(scratch.path, ignore_errors=True)
