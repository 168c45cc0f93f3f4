"""`zlaunch init`: a spec that runs, and the commands to run it with."""

import shlex
from pathlib import Path

from zlaunch.screen.text import printable
from zlaunch.starter.convert import convert
from zlaunch.starter.project import start_project


def init(path: Path, task: str = "sft", source: Path | None = None) -> None:
    converted = convert(source) if source else None
    project = start_project(path, task, converted)
    lines = [*converted.account(), ""] if converted else []
    lines += [f"Wrote {written}" for written in project.written]
    lines += ["", "Put in your own model and data, or try the samples. Then:" if converted else "Next:"]
    lines += [f"  {shlex.join(command)}" for command in project.commands]
    print(printable("\n".join(lines)))
