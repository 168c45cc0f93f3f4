"""The result of a check, and the Markdown report of `doctor --full`, which is redacted so that it can be shared."""

import getpass
import os
import platform
import re
import shutil
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from traceback import format_exception
from typing import Any, Literal, NamedTuple

import psutil
from rich.filesize import decimal

import zlaunch
from zlaunch import __version__
from zlaunch.advice import explain_unexpected
from zlaunch.errors import ZlaunchError
from zlaunch.launch.diagnosis import log_tail
from zlaunch.run.events import LIBRARIES
from zlaunch.run.folder import RunFolder
from zlaunch.ui.text import format_duration, labelled, printable

LOG_LINES = 60
_POINTERS = re.compile(r"(The traceback is|Its last output is|All stacks are) in .*")
_OTHER_LIBRARIES = ("numpy", "triton", "liger-kernel", "bitsandbytes", "nvidia-nccl", "nvidia-cudnn", "nvidia-cublas")
_GPU_FACTS = "name,memory.total,compute_cap,power.limit,compute_mode,driver_version"

_SECRET_NAME = re.compile(r"TOKEN(?!IZER)|KEY|SECRET|PASS|CREDENTIAL|AUTH|COOKIE", re.IGNORECASE)
_SHORTEST_SECRET = 6
_START = r"(?:(?<![\w.>])|(?<=-[IL]))"  # of a path, which may follow a compiler's flag
# A path runs up to a quote, a bracket or a space, and over the spaces before a later slash.
_PART = r"""[^\s'"`<>()\[\],;:]"""
_REST_OF_PATH = rf"{_PART}*(?:(?: [^\s'\"`<>()\[\],;:/=]+){{1,3}}(?<![.])/{_PART}*)*"
_ADDRESSES = {
    r"\b[a-z][a-z0-9+.-]*://[^\s'\"]+": "<url>",
    r"[\w.+-]+@[\w-]+(?:\.[\w-]+)*": "<address>",
    r"(?<![\w.])\d{1,3}(?:\.\d{1,3}){3}(?!\w|\.\d)": "<address>",
    r"(?<![\w:])(?:(?:[0-9a-f]{1,4}:){7}|(?:[0-9a-f]{1,4}:)+(?::[0-9a-f]{1,4})*:)[0-9a-f]{1,4}(?![\w:])": "<address>",
    r"\b(?:GPU|MIG)-[0-9a-f][0-9a-f-]{6,}": "<gpu>",
    r"\b(?:hf_|gh[pousr]_|github_pat_|sk-|AKIA)[A-Za-z0-9]{16}[\w-]*|(?<=Bearer )\S+": "<token>",
}


class Figure(NamedTuple):
    """One measurement. With no unit, it is a relative error."""

    name: str
    value: float
    limit: float | None = None
    unit: Literal["", "B", "B/s", "s", "tokens/s", "x"] = ""

    @property
    def holds(self) -> bool:
        return self.limit is None or self.value <= self.limit  # This is false for NaN too.

    def shown(self, value: float) -> str:
        if self.unit in ("B", "B/s"):
            return decimal(round(value), precision=3 if value >= 1e9 else 1) + self.unit.removeprefix("B")
        formats = {"": "{:.1e}", "s": "{:.3g} s", "tokens/s": "{:,.0f} tokens/s", "x": "{:.2f}"}
        return formats[self.unit].format(value)

    def __str__(self) -> str:
        limit = "" if self.limit is None else f" (limit {self.shown(self.limit)})"
        return f"{self.name} {self.shown(self.value)}{limit}"


@dataclass(frozen=True)
class CheckResult:
    topic: str
    text: str
    verdict: Literal["ok", "note", "skip", "FAIL"] = "ok"  # A note affects only some jobs.
    fix: str = ""
    # These three are for the report alone.
    figures: Sequence[Figure] = ()
    method: str = ""
    log: str = ""

    @property
    def details(self) -> str:
        return "\n".join(filter(None, (self.text, self.fix)))

    def __str__(self) -> str:
        return labelled(f"{self.verdict:<6}{self.topic}", self.details, indent=21)


def judged(
    topic: str, subject: str, figures: Sequence[Figure], method: str, fix: str, summary: str = ""
) -> CheckResult:
    """A result that fails if any figure is over its limit. Without a `summary`, it shows the one that is nearest."""
    if over := [figure for figure in figures if not figure.holds]:
        return CheckResult(topic, "\n".join([f"{subject}:", *map(str, over)]), "FAIL", fix, figures, method)
    nearest = max(figures, key=lambda figure: figure.value / figure.limit if figure.limit else 0)
    return CheckResult(topic, f"{subject}: {summary or nearest}", "ok", "", figures, method)


def crashed(topic: str, subject: str, error: Exception, fix: str, run: RunFolder | None = None) -> CheckResult:
    """The result of a check that ended in an error. `run` is the folder of the ranks that it had started.

    Their logs are deleted with the temporary folder, so the result keeps their ends and no pointer to them.
    """
    cause = _POINTERS.sub("", str(error) if isinstance(error, ZlaunchError) else explain_unexpected(error))
    return CheckResult(topic, f"{subject}:\n{cause.strip()}", "FAIL", fix, log=_log(error, run))


def guarded(
    topic: str, check: Callable[..., CheckResult | Iterable[CheckResult]], *arguments: Any
) -> list[CheckResult]:
    """Runs a quick check, and turns a crash into a result."""
    try:
        found = check(*arguments)
        return [found] if isinstance(found, CheckResult) else list(found)
    except Exception as error:
        return [crashed(topic, "the check crashed", error, "")]


def _log(error: Exception, run: RunFolder | None) -> str:
    if not isinstance(error, ZlaunchError) or not run:
        return _tail("".join(format_exception(error)))
    by_ending: dict[str, str] = {}  # Ranks often fail alike.
    for rank in range(len(list(run.logs.glob("rank-*.log")))):
        if words := log_tail(run, rank).strip():
            by_ending.setdefault(_tail(words).splitlines()[-1], f"Rank {rank}:\n{_tail(words)}")
    return "\n".join(by_ending.values())


def _tail(text: str) -> str:
    """The end of a log. A stack dump is cut short first, since the cause stands before it and its top frame first."""
    lines = text.splitlines()
    dump = next((number for number, line in enumerate(lines) if line.endswith("(most recent call first):")), len(lines))
    return "\n".join(line[:500] for line in lines[: dump + LOG_LINES * 2 // 3][-LOG_LINES:])


def redacted(text: str) -> str:
    """Takes out paths, names, addresses and tokens. A path keeps its part within a library, which a traceback needs."""
    secrets = [value for name, value in os.environ.items() if _SECRET_NAME.search(name)]
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, "<token>")
    for pattern, stand_in in _ADDRESSES.items():
        text = re.sub(pattern, stand_in, text)

    for folder, stand_in in ((Path(zlaunch.__file__).parent, "zlaunch/"), (sysconfig.get_path("stdlib"), "python/")):
        text = re.sub(rf"{re.escape(str(folder))}/(?!site-packages)", stand_in, text)
    text = re.sub(r"""(?<![\w.])/[^\n'"]*?/(?:site|dist)-packages/""", "", text)
    # These are matched whole first, since any character may stand in their names.
    for place in sorted(_user_folders(), key=len, reverse=True):
        text = re.sub(rf"{_START}{re.escape(place)}(?!\w){_REST_OF_PATH}", "<path>", text)
    text = re.sub(rf"{_START}(?!/dev/shm\b(?!/))(?:~|\.\.?)?/(?={_PART}){_REST_OF_PATH}", "<path>", text)

    host = socket.gethostname().partition(".")[0]
    if host:
        text = re.sub(rf"(?<![^\W_]){re.escape(host)}(?![^\W_])(?:\.[\w-]+)*", "<host>", text)
    for user in _user_names():
        text = re.sub(rf"(?<![^\W_]){re.escape(user)}(?![^\W_])", "<user>", text)
    return text


def _user_folders() -> set[str]:
    folders = {sys.prefix, tempfile.gettempdir(), *os.environ.values()}
    with suppress(OSError):  # It may have been deleted.
        folders.add(str(Path.cwd()))
    return {folder.rstrip("/") for folder in folders if folder.startswith("/")} - {"", "/dev/shm"}


def _user_names() -> set[str]:
    names = {os.environ.get(variable, "") for variable in ("USER", "LOGNAME", "SUDO_USER")}
    with suppress(KeyError, OSError):  # A container's user may have no name.
        names.add(getpass.getuser())
    return names - {""}


def report(results: Sequence[CheckResult], conclusion: str, seconds: float) -> str:
    lines = ["# zlaunch doctor --full", "", conclusion, ""]
    lines += [f"Run on {time.strftime('%Y-%m-%d', time.gmtime())}, in {format_duration(seconds)}."]
    lines += ["", "## Machine", ""]
    lines += [f"- {name}: {text}" for name, text in _machine().items()]
    lines += ["", "## Checks", "", "An error is the norm of a difference, as a share of the norm of its reference."]
    for result in results:
        lines += ["", f"### {result.topic}: {result.verdict}", ""]
        lines += _block(result.details)
        if result.figures:
            lines += ["", "| Figure | Measured | Limit |", "|---|--:|--:|"]
        for figure in result.figures:
            limit = "" if figure.limit is None else figure.shown(figure.limit)
            lines.append(f"| {figure.name} | {figure.shown(figure.value)} | {limit} |")
        if result.method:
            lines += ["", f"Method: {result.method}"]
        if result.log:
            lines += ["", "Log:", "", *_block(result.log)]
    return "\n".join(lines) + "\n"


def _block(text: str) -> list[str]:
    """A redacted code block. Any text that may quote an error or a path goes through here."""
    return [f"    {line}".rstrip() for line in printable(redacted(text)).splitlines()]


def _machine() -> dict[str, str]:
    installed = {(one.name or "").lower().replace("_", "-"): one.version for one in metadata.distributions()}
    names = [name for name in sorted(installed) if name in LIBRARIES or name.startswith(_OTHER_LIBRARIES)]
    return {
        "zlaunch": f"{__version__}, on Python {platform.python_version()}",
        "Libraries": ", ".join(f"{name} {installed[name]}" for name in names),
        "Installed GPUs (name, memory, capability, power limit, mode, driver)": _gpus(),
        "CPU": f"{_processor()}, {len(psutil.Process().cpu_affinity())} threads",
        "RAM": decimal(psutil.virtual_memory().total),
        "System": f"{platform.system()} {platform.release().partition('-')[0]}, {platform.machine()}",
    }


def _gpus() -> str:
    """Lists the GPUs through nvidia-smi, which also knows those that torch does not see."""
    if not shutil.which("nvidia-smi"):
        return "no nvidia-smi"
    command = ["nvidia-smi", f"--query-gpu={_GPU_FACTS}", "--format=csv,noheader"]
    try:
        listed = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=30, check=True)
    except (OSError, subprocess.SubprocessError):
        return "nvidia-smi fails"
    return "; ".join(f"{count} x {card}" for card, count in Counter(listed.stdout.splitlines()).items())


def _processor() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.machine()
