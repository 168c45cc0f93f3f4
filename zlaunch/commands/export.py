"""`zlaunch export`: a loadable adapter or model from any checkpoint."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from zlaunch.commands.imports import uncollected
from zlaunch.commands.quiet import quietly
from zlaunch.screen.screen import Screen


def export(path: Path, out: Path, **options: Any) -> None:
    with quietly() as stream, Screen(stream) as screen:
        screen.stage("Starting")
        with uncollected():
            from zlaunch.rescue.export import export as write  # imports torch
            from zlaunch.rescue.finding import Options

        screen.results([asdict(result) for result in write(path, out, Options(**options), screen)])
