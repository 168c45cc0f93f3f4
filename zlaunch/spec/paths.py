"""Tells a place on this machine from a URL, and from a name on the Hugging Face Hub."""

import glob
import os
import re
from pathlib import Path

DATA_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".xlsx", ".xlsm", ".txt")
COMPRESSION_SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz", ".lzma", ".lz4", ".zip")
CHECKPOINT_SUFFIXES = (".safetensors", ".ckpt")
VARIABLE = re.compile(r"(?<!\s)\$(?:([A-Za-z_]\w*)|\{([A-Za-z_]\w*)\})", re.ASCII)
HUB_SNAPSHOT = re.compile(r"/models--(?P<repo>[^/]+)/snapshots/(?P<commit>[^/]+)(?P<subfolder>/.+)?$")
_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*://")
# A password or a token before the host, and a query, which may be a signature.
_LOGIN = re.compile(r"(?<=://)[^/@:\s]*:(?!\d+/)[^@\s]*@|(?:(?<=http://)|(?<=https://))[^/@\s]+@", re.IGNORECASE)
_QUERY = re.compile(r"(://[^?\s]*\?)(?!(?:download|dl|raw)=(?:true|1)(?![^\s'\"]))[^\s'\"]*=[^\s'\"]*")


def expand_home(place: str) -> str:
    return os.path.expanduser(place)  # noqa: PTH111 (Path would drop the "./" that says "not a hub id")


def expand(place: str) -> str:
    """Expands `~`, and each `$NAME` or `${NAME}` that is set and not empty. A path that exists as written is kept."""
    if not exists(place):
        place = VARIABLE.sub(lambda match: os.environ.get(match[1] or match[2]) or match[0], place)
    return expand_home(place)


def unset_variable(place: str) -> str | None:
    """The first variable that `expand` has left, unless a file or folder really has that name."""
    for match in VARIABLE.finditer(place):
        if not matches(place[: match.end()] + place[match.end() :].partition("/")[0]):
            return match[0]
    return None


def exists(place: str) -> bool:
    return os.path.exists(place)  # noqa: PTH110 (Path raises on an overlong name)


def is_url(place: str) -> bool:
    return bool(_URL.match(place))


def without_credentials(text: str) -> str:
    """The text, with dots for each part of a URL that may be a secret."""
    return _QUERY.sub(r"\1...", _LOGIN.sub("...@", text))


def is_hub_id(place: str) -> bool:
    """Whether `place` is nothing here, and is spelt like a repository and not like a file."""
    spelt_so = re.fullmatch(r"\w[\w.-]{0,95}(/\w[\w.-]{0,95})?", place, re.ASCII)
    is_file_name = place.lower().endswith(DATA_SUFFIXES + COMPRESSION_SUFFIXES + CHECKPOINT_SUFFIXES + (".toml",))
    return bool(spelt_so) and not is_file_name and not exists(place)


def hub_commit(place: str, folder: Path) -> str | None:
    """The commit that `folder` holds of the model at `place`. None unless `place` is a hub id."""
    found = HUB_SNAPSHOT.search(str(folder))
    return found["commit"] if found and is_hub_id(place) else None


def uncompressed(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() in COMPRESSION_SUFFIXES else path


def data_suffix(path: Path) -> str | None:
    """The ending that tells a data file's format: .jsonl for rows.jsonl.gz, and for Notepad's rows.jsonl.txt."""
    path = uncompressed(path)
    suffix = path.suffix.lower()
    inner = Path(path.stem).suffix.lower()
    if suffix == ".txt" and inner in (".jsonl", ".ndjson", ".json", ".csv", ".tsv"):
        return inner
    return suffix if suffix in DATA_SUFFIXES else None


def is_within(place: str, folder: str) -> bool:
    return Path(os.path.realpath(place)).is_relative_to(os.path.realpath(folder))


def matches(place: str) -> list[Path]:
    """The file or folder of that name, or else the files that match it as a pattern."""
    if exists(place):
        return [Path(place)]
    # A folder that exists is meant as it is written, even with brackets in its name, as in "data [v2]/*.jsonl".
    folder = next((parent for parent in Path(place).parents if exists(str(parent))), Path())
    pattern = str(glob.escape(str(folder)) / Path(place).relative_to(folder))
    return sorted(path for path in map(Path, glob.glob(pattern, recursive=True)) if path.is_file())  # noqa: PTH207
