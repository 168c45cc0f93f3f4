"""What every reader shares: its limits, and a file's text in bounded memory, whatever its compression."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TextIO

import pyarrow

from zlaunch.errors import UsageError, in_one_line

LocatedRows = Iterator[tuple[str, Any]]  # each row after its place, such as "a.csv:12"
OnProgress = Callable[[float], None]  # It is told, now and then, the share of the file that has been read.

MAX_ROW_CHARACTERS = 16_000_000
MAX_ROW_BYTES = 4 * MAX_ROW_CHARACTERS  # in UTF-8

BOM = "\ufeff"
CHUNK_CHARACTERS = 1 << 16
MAX_BLANK_LINES = 1_000_000  # one after another
_LFS_POINTER = re.compile(rb"version https://git-lfs\.github\.com/spec/v1\s+oid ")
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")  # A byte that does not decode is read as one of these surrogates.
_READ_ERRORS = (OSError, EOFError, UnicodeError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, pyarrow.ArrowException)


class Header(NamedTuple):
    """How to tell the columns that a task needs, and what to say if a file has none."""

    matches: Callable[[list[str]], bool]
    advice: str
    # A custom task interprets its own rows, so numbers stay numbers and a .txt file gives its lines.
    verbatim: bool = False
    keeps_types: bool = False  # Rewards get a row's cells, so numbers stay numbers and an empty cell is None.


def folded(name: str) -> str:
    """A column's name as it is compared."""
    return name.strip().lower()


def no_report(share: float) -> None:
    """Ignores the progress, for a caller that shows none."""


@dataclass(frozen=True)
class TextFile:
    """A text file. Each method reads from the start, with every kind of line ending as a line feed."""

    path: Path
    report: OnProgress = no_report

    def start(self) -> str:
        """The first characters, which are enough to tell the format by."""
        with self._opened() as (text, _):
            return text.read(CHUNK_CHARACTERS)

    def lines(self) -> Iterator[str]:
        blank_lines = blank_characters = unreported = 0
        with self._opened() as (text, share):
            for number, line in enumerate(iter(partial(text.readline, MAX_ROW_CHARACTERS + 2), ""), 1):
                self._check(line, number)
                if len(line) > MAX_ROW_CHARACTERS and line[MAX_ROW_CHARACTERS] != "\n":
                    raise too_long(f"{self.path}:{number}", "line")
                if line.isspace():
                    blank_lines += 1
                    blank_characters += len(line)
                    if blank_lines > MAX_BLANK_LINES or blank_characters > MAX_ROW_CHARACTERS:
                        raise self._only_blanks(number - blank_lines + 1)
                else:
                    blank_lines = blank_characters = 0
                unreported += len(line)
                if unreported > CHUNK_CHARACTERS:
                    self.report(share())
                    unreported = 0
                yield line.lstrip(BOM)  # Files that were joined with `cat` have one in the middle.

    def chunks(self) -> Iterator[str]:
        number = 1
        last_filled = 1
        blank_characters = 0
        with self._opened() as (text, share):
            while chunk := text.read(CHUNK_CHARACTERS):
                self._check(chunk, number)
                number += chunk.count("\n")
                if not chunk.isspace():
                    blank_characters = 0
                    last_filled = number
                else:
                    blank_characters += len(chunk)
                    if blank_characters > MAX_ROW_CHARACTERS:
                        raise self._only_blanks(last_filled)
                self.report(share())
                yield chunk

    @contextmanager
    def _opened(self) -> Iterator[tuple[TextIO, Callable[[], float]]]:
        """Yields the text, and a function that gives the share of the file that has been read."""
        size = max(1, self.path.stat().st_size)
        with self.path.open("rb") as stored:
            start = stored.peek(10)
            decompress = next((one for magic, one in _DECOMPRESSORS.items() if re.match(magic, start)), None)
            data = io.BufferedReader(decompress(stored)) if decompress else stored
            # Excel's "Unicode text" and PowerShell's `>` write UTF-16.
            is_utf16 = data.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
            with io.TextIOWrapper(data, "utf-16" if is_utf16 else "utf-8-sig", errors="surrogateescape") as text:
                yield text, lambda: stored.tell() / size

    def _check(self, text: str, first_line: int) -> None:
        if found := bad_character(text):
            number = first_line + text.count("\n", 0, found.start())
            raise not_utf8(f"{self.path}:{number}", found)

    def _only_blanks(self, number: int) -> UsageError:
        return UsageError(f"{self.path}:{number}: over a million blank characters follow. Check the file.")


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Refuses a Git LFS pointer, and turns the errors of a damaged file into a message that names it."""
    try:
        refuse_lfs_pointer(path)
        yield
    except _READ_ERRORS as error:
        raise UsageError(f"{path} can't be read ({in_one_line(error)}). Check the file.") from None


def refuse_lfs_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if _LFS_POINTER.match(file.read(100)):
            raise UsageError(f"{path} is a Git LFS pointer, not the data. Run `git lfs pull` in its repository.")


def too_long(where: str, what: str = "row") -> UsageError:
    return UsageError(f"{where}: a {what} is at most {MAX_ROW_CHARACTERS:,} characters. Split it.")


def bad_character(text: str) -> re.Match[str] | None:
    """The first NUL, or byte that did not decode, in text that was decoded with `surrogateescape`."""
    return None if text.isascii() and "\0" not in text else _NOT_TEXT.search(text)


def not_utf8(where: str, found: re.Match[str]) -> UsageError:
    before = found.string[max(0, found.start() - 20) : found.start()].rpartition("\n")[2]
    what = "a NUL" if found[0] == "\0" else f"the byte 0x{ord(found[0]) & 0xFF:02X}"
    return UsageError(
        f"{where}: this line is not UTF-8 text: it holds {what} after {before!r}. "
        "Correct it, or save the file with that encoding (in Excel: CSV UTF-8)."
    )


def _only_member(archive: BinaryIO) -> Any:
    opened = zipfile.ZipFile(archive)
    members = [name for name in opened.namelist() if not name.endswith("/") and not name.startswith("__MACOSX/")]
    if len(members) != 1:
        raise zipfile.BadZipFile(f"it is an archive of {len(members)} files; unpack it")
    try:
        return opened.open(members[0])
    except RuntimeError as error:  # It has a password, or a compression that Python lacks.
        raise zipfile.BadZipFile(f"{error}; unpack it") from None


# A file's first bytes decide and not its name, since a browser may unpack a download and keep the name.
_DECOMPRESSORS: dict[bytes, Callable[[BinaryIO], Any]] = {
    b"\x1f\x8b": gzip.open,
    rb"BZh\d(?:1AY&SY|\x17rE8P)": bz2.open,
    b"\xfd7zXZ\0|]\0\0": lzma.open,
    rb"\(\xb5/\xfd|P\*M\x18": partial(pyarrow.CompressedInputStream, compression="zstd"),
    b'\x04"M\x18': partial(pyarrow.CompressedInputStream, compression="lz4"),
    b"PK\x03\x04": _only_member,
}
