"""Runs the doctor's checks and prints their results. Those of versions and compilers, which need no torch, are here."""

import os
import platform
import re
import shlex
import shutil
import subprocess
import sysconfig
import tempfile
import textwrap
import time
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from unittest.mock import patch

from zlaunch import __version__
from zlaunch.advice import explain_unexpected
from zlaunch.cache import caching_in
from zlaunch.compat.versions import RELIED_ON, libraries, to_install
from zlaunch.doctor.results import CheckResult, crashed, guarded, report
from zlaunch.errors import Stopped, UsageError
from zlaunch.host import freezing_gc
from zlaunch.job.context import quietly
from zlaunch.progress import Progress
from zlaunch.run.folder import first_free
from zlaunch.signals import recording_signals
from zlaunch.ui.screen import Screen
from zlaunch.ui.text import plural

NO_GPU = "Nothing was proved of a GPU: the checks ran on CPU ranks."
COMPILER_SECONDS = 60
_CACHES = ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "PYTORCH_KERNEL_CACHE_PATH", "CUDA_CACHE_PATH")


def doctor(full: bool = False, report_file: Path | None = None) -> bool:
    """Runs the checks, and returns whether none failed."""
    if report_file and not full:
        raise UsageError("--report: only `zlaunch doctor --full` writes a report. Add --full.")
    report_file = _writable(report_file) if full else None
    results: list[CheckResult] = []
    started = time.monotonic()

    with quietly(gpus=True) as out, Screen(out) as screen:
        progress = screen if full or out.isatty() else Progress()

        def conclude(conclusion: str) -> None:
            screen.say(f"\n{conclusion}")
            if report_file:
                report_file.write_text(report(results, conclusion, time.monotonic() - started), encoding="utf-8")
                screen.say(f"The report to share is in {report_file}.")

        try:
            with _temporary_folder() as scratch, closing(_results(full, scratch, progress)) as checks:
                for result in checks:
                    results.append(result)
                    screen.say(str(result))
                    if result.log and not full:  # There is no report to hold it.
                        screen.say(textwrap.indent(result.log, "    "))
        except Stopped:
            if report_file:
                conclude(f"Stopped before the end. {_failures(results) or 'Nothing had failed so far.'}")
            raise
        conclusion = _failures(results) or "This machine can train."
        has_no_gpu = any(result.topic == "GPUs" and result.verdict != "ok" for result in results)
        conclude(f"{conclusion} {NO_GPU}" if full and has_no_gpu else conclusion)
    return not _failures(results)


def _writable(report_file: Path | None) -> Path:
    """The report's place, checked before the minutes of work. By default it replaces no earlier report."""
    path = report_file or first_free(lambda number: Path(f"zlaunch-doctor-{number}.md"))
    is_writable = os.access(path, os.W_OK) if path.exists() else os.access(path.parent, os.W_OK)
    if path.is_dir() or not path.parent.is_dir() or not is_writable:
        raise UsageError(f"can't write the report to {path}. Give --report a file in a folder that you can write to.")
    return path


def _failures(results: list[CheckResult]) -> str:
    count = sum(result.verdict == "FAIL" for result in results)
    return f"{plural(count, 'check')} failed." if count else ""


def _results(full: bool, scratch: Path, progress: Progress) -> Generator[CheckResult, None, None]:
    yield from guarded("Versions", versions)
    yield from guarded("Compiler", compiler)
    try:
        import torch
        from torch.utils.cpp_extension import CUDA_HOME

        from zlaunch.doctor import hardware
        from zlaunch.plan.hardware import CPU_RANKS, Machine

        machine = Machine.detect()
    except Exception as error:  # A broken install or driver is what this command is for.
        yield CheckResult("PyTorch", explain_unexpected(error).strip(), "FAIL")
        if full:
            yield CheckResult("Training", "every other check needs PyTorch", "skip")
        return
    yield from guarded("GPUs", hardware.gpus, machine)
    if machine.gpus and torch.version.cuda:
        yield from guarded("CUDA toolkit", toolkit, CUDA_HOME, torch.version.cuda)
    yield from guarded("Shared memory", hardware.shared_memory, machine)
    yield from guarded("Disk", hardware.disks)
    ranks = machine.gpus or CPU_RANKS
    progress.stage(f"Starting {plural(ranks, 'rank')} for an all-reduce")
    (summed,) = guarded("All-reduce", hardware.all_reduce, "cuda" if machine.gpus else "cpu", ranks, scratch)
    yield summed
    if not full:
        return
    if summed.verdict == "FAIL" and ranks > 1:  # Each job would wait for its timeout.
        yield CheckResult("Ranks", "the other checks use one rank, since the all-reduce failed", "note")
        ranks = 1
    try:
        with freezing_gc():
            from zlaunch.doctor.full import FullCheck

        with caching_in(scratch / "datasets"):
            yield from FullCheck(machine, ranks, scratch, progress).results()
    except Exception as error:  # A library may not import, for instance.
        yield crashed("Training", "the checks could not run", error, "Install zlaunch again, in a new environment.")


@contextmanager
def _temporary_folder() -> Iterator[Path]:
    """A folder that is deleted however the block ends. Meanwhile the compilers cache in it, and the hub is off."""
    path = Path(tempfile.mkdtemp(prefix="zlaunch-doctor-")).resolve()
    try:
        variables = {name: str(path / name.lower()) for name in _CACHES}
        for folder in variables.values():
            Path(folder).mkdir()
        with patch.dict(os.environ, variables | {"HF_HUB_OFFLINE": "1"}):
            yield path
    finally:
        with recording_signals():  # It may hold gigabytes, so this takes a while.
            shutil.rmtree(path, ignore_errors=True)


def versions() -> CheckResult:
    found = libraries()
    main = [str(library) for library in found if library.requirement.name in {"torch", *RELIED_ON}]
    text = f"zlaunch {__version__} on Python {platform.python_version()}\n{', '.join(main)}"
    if not found:
        return CheckResult("Versions", text.strip(), "note", "zlaunch is not installed, so they can't be checked.")
    if wrong := [library for library in found if not library.is_supported]:
        is_refused = any(library.is_refused for library in wrong)
        return CheckResult("Versions", text, "FAIL" if is_refused else "note", to_install(wrong))
    return CheckResult("Versions", text)


def compiler() -> CheckResult:
    """Builds what Triton builds: a C module against Python's headers."""
    program = shlex.split(os.environ.get("CC") or "gcc")
    headers = sysconfig.get_path("include")
    fix = "Only Triton's kernels, such as Liger's, and compiled ops need one: apt install g++ python3-dev"
    if not shutil.which(program[0]):
        return CheckResult("Compiler", f"{program[0]} is not on the PATH", "note", fix)
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch, "probe.c")
        source.write_text("#include <Python.h>\nPyObject *probe(void) { Py_RETURN_NONE; }\n")
        built = _run(*program, "-shared", "-fPIC", f"-I{headers}", source, "-o", source.with_suffix(".so"))
    if built.returncode:
        error = re.search(r"error: (.*)", built.stderr)
        cause = error[1] if error else built.stderr.strip()
        return CheckResult("Compiler", f"{program[0]} fails: {cause}", "note", fix)
    return CheckResult("Compiler", f"{program[0]} builds a Python module")


def toolkit(home: str | None, wanted: str) -> CheckResult:
    """Checks nvcc against `wanted`, the CUDA version that torch was built with."""
    fix = f"Only a script's compiled ops, such as FusedAdam, need it. For those, set CUDA_HOME to a CUDA {wanted}."
    nvcc = shutil.which("nvcc", path=f"{home}/bin") if home else None
    release = re.search(r"release ((\d+)\.\d+)", _run(nvcc, "--version").stdout) if nvcc else None
    if not release:
        return CheckResult("CUDA toolkit", "no nvcc", "note", fix)
    if release[2] != wanted.partition(".")[0]:
        return CheckResult("CUDA toolkit", f"nvcc is {release[1]}, and torch was built with {wanted}", "note", fix)
    return CheckResult("CUDA toolkit", f"nvcc {release[1]}")


def _run(*command: str | Path) -> subprocess.CompletedProcess[str]:
    return subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=COMPILER_SECONDS)
