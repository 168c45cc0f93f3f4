"""The libraries and the compilers."""

import os
import platform
import re
import shlex
import shutil
import subprocess
import sysconfig
import tempfile
from pathlib import Path

from zlaunch import __version__
from zlaunch.doctor.finding import Finding
from zlaunch.libraries import RELIED_ON, libraries, to_install

SECONDS = 60


def versions() -> Finding:
    found = libraries()
    main = [str(library) for library in found if library.requirement.name in {"torch", *RELIED_ON}]
    text = f"zlaunch {__version__} on Python {platform.python_version()}\n{', '.join(main)}"
    if not found:
        return Finding("Versions", text.strip(), "note", "zlaunch is not installed, so they can't be checked.")
    if wrong := [library for library in found if not library.is_supported]:
        return Finding("Versions", text, "FAIL" if any(one.is_refused for one in wrong) else "note", to_install(wrong))
    return Finding("Versions", text)


def compiler() -> Finding:
    """Builds what Triton builds: a C module against Python's headers."""
    program, headers = shlex.split(os.environ.get("CC") or "gcc"), sysconfig.get_path("include")
    fix = "Only Triton's kernels, such as Liger's, and compiled ops need one: apt install g++ python3-dev"
    if not shutil.which(program[0]):
        return Finding("Compiler", f"{program[0]} is not on the PATH", "note", fix)
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch, "probe.c")
        source.write_text("#include <Python.h>\nPyObject *probe(void) { Py_RETURN_NONE; }\n")
        built = _run(*program, "-shared", "-fPIC", f"-I{headers}", source, "-o", source.with_suffix(".so"))
    if built.returncode:
        cause = re.search(r"error: (.*)", built.stderr)
        return Finding("Compiler", f"{program[0]} fails: {cause[1] if cause else built.stderr.strip()}", "note", fix)
    return Finding("Compiler", f"{program[0]} builds a Python module")


def toolkit(home: str | None, wanted: str) -> Finding:
    """`wanted` is the CUDA version that torch was built with."""
    fix = f"Only a script's compiled ops, such as FusedAdam, need it. For those, set CUDA_HOME to a CUDA {wanted}."
    nvcc = shutil.which("nvcc", path=f"{home}/bin") if home else None
    if not nvcc or not (release := re.search(r"release ((\d+)\.\d+)", _run(nvcc, "--version").stdout)):
        return Finding("CUDA toolkit", "no nvcc", "note", fix)
    if release[2] != wanted.partition(".")[0]:
        return Finding("CUDA toolkit", f"nvcc is {release[1]}, and torch was built with {wanted}", "note", fix)
    return Finding("CUDA toolkit", f"nvcc {release[1]}")


def _run(*command: str | Path) -> subprocess.CompletedProcess[str]:
    return subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=SECONDS)
