"""`zlaunch run`: check the spec, claim the output, and run the user's script on every rank."""

from collections.abc import Sequence
from pathlib import Path

from zlaunch.commands.job import opened
from zlaunch.errors import UsageError
from zlaunch.spec import SpecFile, paths


def run(spec_path: Path, script: Path, arguments: Sequence[str] = (), restart: bool = False) -> None:
    spec_file = SpecFile(spec_path, for_script=True)
    if not paths.exists(str(script)) or not script.is_file():
        raise UsageError(
            f"There is no script {script}. Write zlaunch's options first, then the spec, then a Python file."
        )
    with opened(spec_file, restart) as (folder, screen, summary):
        from zlaunch.commands.script_job import run_script  # imports torch, which nothing above needs

        run_script(spec_file, [str(script), *arguments], folder, screen, summary)
