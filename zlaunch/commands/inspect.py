"""`zlaunch inspect`: what a path is, what is wrong with it, and the command that mends it."""

import json
from pathlib import Path

from zlaunch.commands.imports import uncollected
from zlaunch.commands.quiet import quietly
from zlaunch.screen.text import printable


def inspect(path: Path, as_json: bool = False) -> bool:
    """Returns whether it is sound."""
    with quietly() as out:
        with uncollected():
            from zlaunch.rescue.report import as_text, report_on  # imports torch

        report = report_on(path)
        print(json.dumps(report, indent=2) if as_json else printable(as_text(report)), file=out, flush=True)
    return not report["problems"]
