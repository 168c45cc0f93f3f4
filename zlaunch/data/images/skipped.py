"""Accounts for every file among the images that is not read."""

import os
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from zlaunch.data.images.catalog import CAPTION_SUFFIXES
from zlaunch.data.images.clips import can_train
from zlaunch.data.images.decode import HEIC_ADVICE, HEIC_SUFFIXES
from zlaunch.data.sources import Listing
from zlaunch.errors import some_of

OTHER_IMAGE_SUFFIXES = (".jxl", ".psd", ".svg", ".exr", ".dng", ".cr2", ".cr3", ".nef", ".arw")
OTHER_CLIP_SUFFIXES = (".mts", ".m2ts", ".ts", ".mpg", ".mpeg", ".wmv", ".flv", ".ogv", ".3gp", ".mxf")


class Skipped:
    """Collects the files that were listed and those that were read, and names the difference."""

    def __init__(self, reads_clips: bool = False) -> None:
        self._reads_clips = reads_clips
        self._reasons: dict[str, tuple[Path, str]] = {}  # by real path, since a table may spell one otherwise
        self._read: set[str] = set()

    def listed(self, listing: Listing, of_images: str = "") -> None:
        """`of_images` is the reason for an image that is never read."""
        for file in listing.files:
            reason = of_images if can_train(file, self._reads_clips) else _why_unread(file, self._reads_clips)
            self._reasons.setdefault(os.path.realpath(file), (file, reason))
        for file in listing.ignored:
            self.skip(file, "hidden, or run folders")

    def read(self, *files: object) -> None:
        self._read.update(os.path.realpath(file) for file in files if isinstance(file, Path))

    def skip(self, file: Path, reason: str) -> None:
        self._reasons[os.path.realpath(file)] = file, reason

    def mask(self, file: Path) -> None:
        self.skip(file, "masks or control images, which are not applied (see data.masks and data.control)")

    def notes(self) -> Iterator[str]:
        by_reason = defaultdict(list)
        for real, (file, reason) in self._reasons.items():
            if real not in self._read:
                by_reason[reason].append(file)
        for reason, files in by_reason.items():
            yield f"Skipped {len(files):,} as {reason}: {_some_files(files)}."


def _why_unread(file: Path, reads_clips: bool) -> str:
    suffix = file.suffix.lower()
    if suffix in HEIC_SUFFIXES:
        return f"HEIC images ({HEIC_ADVICE})"
    if suffix in OTHER_IMAGE_SUFFIXES:
        return f"{suffix[1:].upper()} images, which must first be converted to JPEG or PNG"
    if reads_clips and suffix in OTHER_CLIP_SUFFIXES:
        return f"{suffix[1:].upper()} clips, which must first be converted to MP4"
    return "captions that no image uses" if suffix in CAPTION_SUFFIXES else "neither images nor captions"


def _some_files(files: list[Path]) -> str:
    """Names at least one file of each kind, so that a thousand cached latents don't hide a video."""
    of_each_kind = {file.suffix.lower(): file for file in reversed(files)}.values()
    ordered = dict.fromkeys([*sorted(of_each_kind), *files])
    return some_of(map(str, ordered), max(3, min(len(of_each_kind), 20)))
