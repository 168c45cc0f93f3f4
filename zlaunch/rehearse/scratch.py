"""Where a rehearsal writes: one temporary folder, which takes the caches too."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from zlaunch.cache import caching_in
from zlaunch.errors import UsageError
from zlaunch.run.folder import RunFolder


class Scratch:
    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="zlaunch-rehearsal-")).resolve()
        self.model, self.data, self.cache = self.path / "miniature", self.path / "data", self.path / "cache"
        self.spec, self.log = self.path / "spec.yaml", self.path / "rehearsal.log"
        self.run = RunFolder(self.path / "run")
        self.data.mkdir()

    @contextmanager
    def as_the_cache(self) -> Iterator[None]:
        """Hub datasets that are prepared already are still found."""
        import datasets  # slow

        usual = Path(datasets.config.HF_DATASETS_CACHE)
        self.cache.mkdir()
        for prepared in usual.resolve().glob("*/"):
            if prepared.name != "zlaunch":
                (self.cache / prepared.name).symlink_to(prepared)
        with caching_in(self.cache):
            yield

    def keep_only_the_logs(self) -> None:
        """And the spec and configs that they speak of."""
        shutil.rmtree(self.cache, ignore_errors=True)
        shutil.rmtree(self.data, ignore_errors=True)
        for pattern in ("*.safetensors", "tokenizer*"):
            for path in [path for path in self.path.rglob(pattern) if path.is_file()]:
                path.unlink()


@contextmanager
def scratch_folder() -> Iterator[Scratch]:
    """It goes at the end, unless something failed that the message alone does not explain."""
    scratch, has_clues = Scratch(), False
    try:
        yield scratch
    except Exception as error:
        has_clues = not isinstance(error, UsageError)
        raise
    finally:
        scratch.keep_only_the_logs() if has_clues else shutil.rmtree(scratch.path, ignore_errors=True)
