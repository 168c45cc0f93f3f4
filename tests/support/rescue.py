"""`inspect` and `export` in this process, which saves their start-up."""

import shlex

from zlaunch.progress import Progress
from zlaunch.rescue.export import export
from zlaunch.rescue.finding import Options
from zlaunch.rescue.report import report_on


def exported(path, out, **options):
    export(path, out, Options(**{k: str(v) if k == "base" else v for k, v in options.items()}), Progress())
    return out


def problems(path):
    return "\n".join(report_on(path)["problems"])


def options_asked_for(path):
    return shlex.split(report_on(path)["command"])[4:]
