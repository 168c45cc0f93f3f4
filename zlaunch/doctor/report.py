"""The report of `doctor --full`: one Markdown file to share."""

import platform
import shutil
import subprocess
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import psutil

from zlaunch import __version__
from zlaunch.doctor.finding import Finding
from zlaunch.doctor.redaction import redacted
from zlaunch.screen.text import duration, printable, rounded
from zlaunch.training.summary import LIBRARIES

_OTHER_LIBRARIES = ("numpy", "triton", "liger-kernel", "bitsandbytes", "nvidia-nccl", "nvidia-cudnn", "nvidia-cublas")
_GPU_FACTS = "name,memory.total,compute_cap,power.limit,compute_mode,driver_version"


def report(findings: Sequence[Finding], conclusion: str, seconds: float) -> str:
    lines = ["# zlaunch doctor --full", "", conclusion, ""]
    lines += [f"Run on {time.strftime('%Y-%m-%d', time.gmtime())}, in {duration(seconds)}.", "", "## Machine", ""]
    lines += [f"- {name}: {text}" for name, text in _machine().items()]
    lines += ["", "## Checks", "", "An error is the norm of a difference, as a share of the norm of its reference."]
    for finding in findings:
        lines += ["", f"### {finding.topic}: {finding.verdict}", ""]
        lines += _block("\n".join(filter(None, (finding.text, finding.fix))))
        if finding.figures:
            lines += ["", "| Figure | Measured | Limit |", "|---|--:|--:|"]
        for figure in finding.figures:
            limit = "" if figure.limit is None else figure.shown(figure.limit)
            lines.append(f"| {figure.name} | {figure.shown(figure.value)} | {limit} |")
        if finding.method:
            lines += ["", f"Method: {finding.method}"]
        if finding.log:
            lines += ["", "Log:", "", *_block(finding.log)]
    return "\n".join(lines) + "\n"


def _block(text: str) -> list[str]:
    """Any text that may quote an error or a path goes through here."""
    return [f"    {line}".rstrip() for line in printable(redacted(text)).splitlines()]


def _machine() -> dict[str, str]:
    installed = {(one.name or "").lower().replace("_", "-"): one.version for one in metadata.distributions()}
    names = [name for name in sorted(installed) if name in LIBRARIES or name.startswith(_OTHER_LIBRARIES)]
    return {
        "zlaunch": f"{__version__}, on Python {platform.python_version()}",
        "Libraries": ", ".join(f"{name} {installed[name]}" for name in names),
        "Installed GPUs (name, memory, capability, power limit, mode, driver)": _gpus(),
        "CPU": f"{_processor()}, {len(psutil.Process().cpu_affinity())} threads",
        "RAM": rounded(psutil.virtual_memory().total, "B"),
        "System": f"{platform.system()} {platform.release().partition('-')[0]}, {platform.machine()}",
    }


def _gpus() -> str:
    """From nvidia-smi, which also lists those that torch does not see."""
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
