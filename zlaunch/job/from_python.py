"""`zlaunch.train`: the command, called from a script or a notebook.

The job gets a process of its own, since a launcher takes over signals and output, and must give all its memory back.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from zlaunch.errors import UsageError, ZlaunchError
from zlaunch.run.events import stored_summary
from zlaunch.run.folder import RunFolder
from zlaunch.spec import SpecFile
from zlaunch.spec.document import Document
from zlaunch.spec.explain import known_keys

_MISREAD_BY_YAML = re.compile("[\x7f-\x9f\u2028\u2029]")


def train(
    spec: str | os.PathLike[str] | Mapping[str, Any],
    *,
    restart: bool = False,
    accept_changes: bool = False,
    **overrides: Any,
) -> dict[str, Any]:
    """Trains as `zlaunch train` does, and returns the values of summary.json. A failure raises `ZlaunchError`.

    `spec` is a YAML file or a dict. An override such as `train={"epochs": 3}` changes only the keys that it names.
    """
    flags = [flag for flag, is_set in {"--restart": restart, "--accept-changes": accept_changes}.items() if is_set]
    if not isinstance(spec, Mapping):
        return _train(Path(spec), overrides, flags)
    with tempfile.TemporaryDirectory(prefix="zlaunch-") as scratch:
        path = Path(scratch, "spec.yaml")
        path.write_text(_as_yaml(spec), "utf-8")
        try:
            return _train(path, overrides, flags)
        except ZlaunchError as error:  # The caller has never seen that file.
            error.args = (re.sub(rf"{re.escape(str(path))}(:\d+)?", "spec", str(error)),)
            raise


def _train(path: Path, changes: Mapping[str, Any], flags: list[str]) -> dict[str, Any]:
    overrides = list(_overrides(changes, Document.read(path).values))
    run = RunFolder(Path(SpecFile(path, overrides).spec.output).absolute())
    # -P keeps a random.py or a datasets.py in the user's folder from being imported.
    command = [sys.executable, "-P", "-m", "zlaunch", "train", *flags, "--", str(path), *overrides]
    with tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as errors:
        status = _follow(command, errors.fileno())
        errors.seek(0)
        message = errors.read().strip().removeprefix("Error: ")
    if status:
        kind = UsageError if status == UsageError.exit_status else ZlaunchError
        raise kind(message or f"The launcher ended with status {status}. Its log is {run.launcher_log}.")
    return stored_summary(run)


def _overrides(changes: Mapping[str, Any], written: Any, prefix: str = "") -> Iterator[str]:
    """The changes as on the command line. `written` is the same section of the spec."""
    for name, value in changes.items():
        key = f"{prefix}{name}"
        before = written.get(name) if isinstance(written, dict) else None
        is_section = any(known.startswith(f"{key}.") for known in known_keys())
        if is_section and isinstance(value, Mapping) and (value or before is not None):
            yield from _overrides(value, before, f"{key}.")
        else:
            yield f"{key}={_as_yaml(value)}"


def _as_yaml(value: Any) -> str:
    """JSON is YAML in which all text is quoted, so that none is read as a number."""
    text = json.dumps(value, ensure_ascii=False, default=_plain)
    return _MISREAD_BY_YAML.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):  # as numpy's numbers in a sweep have
        return value.tolist()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    raise UsageError(f"A spec holds text, numbers, paths, lists and dicts, and no {type(value).__name__}.")


def _follow(command: list[str], errors: int) -> int:
    """Runs the launcher to its end. Its lines are passed on, since a notebook shows only `sys.stdout`."""
    with subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=None if sys.stdout.isatty() else subprocess.PIPE,
        stderr=errors,
        encoding="utf-8",
        env=os.environ | {"PYTHONIOENCODING": "utf-8"},
    ) as launcher:

        def relay() -> int:
            for line in launcher.stdout or ():
                print(line, end="", flush=True)
            return launcher.wait()

        try:
            return relay()
        except BaseException:
            launcher.terminate()  # It then saves a checkpoint, which a second Ctrl-C would prevent.
            relay()
            raise
