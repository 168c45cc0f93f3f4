"""`zlaunch doctor`: whether this machine can train."""

import os
import textwrap
import time
from collections.abc import Generator
from contextlib import closing
from pathlib import Path

from zlaunch.advice import unforeseen
from zlaunch.cache import caching_in
from zlaunch.commands.imports import uncollected
from zlaunch.commands.quiet import quietly
from zlaunch.doctor import software
from zlaunch.doctor.all_reduce import all_reduce
from zlaunch.doctor.crashes import crashed, guarded
from zlaunch.doctor.finding import Finding
from zlaunch.doctor.report import report
from zlaunch.doctor.scratch import scratch_folder
from zlaunch.errors import Stopped, UsageError
from zlaunch.progress import Progress
from zlaunch.run_folder import first_free
from zlaunch.screen.screen import Screen
from zlaunch.screen.text import plural

NO_GPU = "Nothing was proved of a GPU: the checks ran on CPU ranks."


def doctor(full: bool = False, report_file: Path | None = None) -> bool:
    """Returns whether nothing failed."""
    if report_file and not full:
        raise UsageError("--report: only `zlaunch doctor --full` writes a report. Add --full.")
    report_file = _writable(report_file) if full else None
    findings: list[Finding] = []
    started = time.monotonic()

    with quietly(gpus=True) as out, Screen(out) as screen:
        progress = screen if full or out.isatty() else Progress()

        def conclude(conclusion: str) -> None:
            screen.say(f"\n{conclusion}")
            if report_file:
                report_file.write_text(report(findings, conclusion, time.monotonic() - started), encoding="utf-8")
                screen.say(f"The report to share is in {report_file}.")

        try:
            with scratch_folder() as scratch, closing(_findings(full, scratch, progress)) as checks:
                for finding in checks:
                    findings.append(finding)
                    screen.say(str(finding))
                    if finding.log and not full:  # there is no report to hold it
                        screen.say(textwrap.indent(finding.log, "    "))
        except Stopped:
            if report_file:
                conclude(f"Stopped before the end. {_failures(findings) or 'Nothing had failed so far.'}")
            raise
        conclusion = _failures(findings) or "This machine can train."
        has_no_gpu = any(finding.topic == "GPUs" and finding.verdict != "ok" for finding in findings)
        conclude(f"{conclusion} {NO_GPU}" if full and has_no_gpu else conclusion)
    return not _failures(findings)


def _writable(report_file: Path | None) -> Path:
    """The report's place, checked before the minutes of work. By default it replaces no earlier report."""
    path = report_file or first_free(lambda number: Path(f"zlaunch-doctor-{number}.md"))
    is_writable = os.access(path, os.W_OK) if path.exists() else os.access(path.parent, os.W_OK)
    if path.is_dir() or not path.parent.is_dir() or not is_writable:
        raise UsageError(f"can't write the report to {path}. Give --report a file in a folder that you can write to.")
    return path


def _failures(findings: list[Finding]) -> str:
    count = sum(finding.verdict == "FAIL" for finding in findings)
    return f"{plural(count, 'check')} failed." if count else ""


def _findings(full: bool, scratch: Path, progress: Progress) -> Generator[Finding, None, None]:
    yield from guarded("Versions", software.versions)
    yield from guarded("Compiler", software.compiler)
    try:
        import torch
        from torch.utils.cpp_extension import CUDA_HOME

        from zlaunch.doctor import hardware
        from zlaunch.plan.hardware import CPU_RANKS, Machine

        machine = Machine.detect()
    except Exception as error:  # a broken install or driver is what this command is for
        yield Finding("PyTorch", unforeseen(error).strip(), "FAIL")
        if full:
            yield Finding("Training", "every other check needs PyTorch", "skip")
        return
    yield from guarded("GPUs", hardware.gpus, machine)
    if machine.gpus and torch.version.cuda:
        yield from guarded("CUDA toolkit", software.toolkit, CUDA_HOME, torch.version.cuda)
    yield from guarded("Shared memory", hardware.shared_memory, machine)
    yield from guarded("Disk", hardware.disks)
    ranks = machine.gpus or CPU_RANKS
    progress.stage(f"Starting {plural(ranks, 'rank')} for an all-reduce")
    (summed,) = guarded("All-reduce", all_reduce, "cuda" if machine.gpus else "cpu", ranks, scratch)
    yield summed
    if not full:
        return
    if summed.verdict == "FAIL" and ranks > 1:  # each job would wait for its timeout
        yield Finding("Ranks", "the other checks use one rank, since the all-reduce failed", "note")
        ranks = 1
    try:
        with uncollected():
            from zlaunch.commands.doctor_job import FullCheck

        with caching_in(scratch / "datasets"):
            yield from FullCheck(machine, ranks, scratch, progress).findings()
    except Exception as error:  # such as a library that does not import
        yield crashed("Training", "the checks could not run", error, "Install zlaunch again, in a new environment.")
