"""Wan 2.2's two denoisers, and which of them a file is for.

They have the same keys and shapes, so only a file's name or header tells them apart.
"""

import re
from pathlib import Path

HIGH_NOISE = "transformer"
LOW_NOISE = "transformer_2"
NOISE_LEVELS = {HIGH_NOISE: "high-noise", LOW_NOISE: "low-noise"}  # as they stand in the names of files
NOISE_LEVEL_KEY = "zlaunch.noise_level"  # in the header of a file

_IN_FULL = re.compile(r"(?:(?<![a-zA-Z])(?i:high|low)|High|Low)(?=[-_. ]?(?i:noise))")
_ONE_WORD = re.compile(r"(?<![a-zA-Z])(?i:high|low)(?![a-zA-Z])")


def denoiser_named_by(name: str, in_full: bool = False) -> str | None:
    """The denoiser that a file's name speaks of: by `high_noise` or `LowNoise`, or unless `in_full` by `HIGH` alone."""
    if not (word := _level_in(name, in_full)):
        return None
    return HIGH_NOISE if word[0].lower() == "high" else LOW_NOISE


def partner_of(file: Path) -> Path | None:
    """The file beside this one whose name differs only in that it speaks of the other denoiser."""
    if not (word := _level_in(file.name)):
        return None
    other = "low" if word[0].lower() == "high" else "high"
    names = (file.name[: word.start()] + one + file.name[word.end() :] for one in (other, other.title(), other.upper()))
    return next(filter(Path.is_file, map(file.with_name, names)), None)


def _level_in(name: str, in_full: bool = False) -> re.Match[str] | None:
    """The last one counts, since a name begins with that of its run."""
    words = list(_IN_FULL.finditer(name)) or ([] if in_full else list(_ONE_WORD.finditer(name)))
    return words[-1] if words else None
