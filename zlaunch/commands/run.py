"""`zlaunch run`: check the spec, claim the output, and run the user's script on every rank."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from zlaunch.cache import digest_of, file_digest
from zlaunch.commands.job import opened
from zlaunch.commands.machines import following_node_0, leading, met
from zlaunch.errors import UsageError
from zlaunch.launch.follower import Follower
from zlaunch.spec import SpecFile, paths


def run(
    spec_path: Path, script: Path, arguments: Sequence[str] = (), restart: bool = False, accept_changes: bool = False
) -> None:
    spec_file = SpecFile(spec_path, for_script=True)
    if not paths.exists(str(script)) or not script.is_file():
        raise UsageError(
            f"There is no script {script}. Write zlaunch's options first, then the spec, then a Python file."
        )
    command = [str(script), *arguments]
    alike = {
        "--restart": restart,
        "the script's digest": file_digest(script),
        "the digest of its arguments": digest_of(command[1:]),  # which may hold a token
    }
    with met(spec_file, alike) as nodes:
        if isinstance(nodes, Follower):
            with following_node_0(nodes, spec_file) as (folder, screen):
                from zlaunch.commands.script_job import follow_script

                follow_script(spec_file, command, folder, screen, nodes)
            return
        with opened(spec_file, restart) as (folder, screen, summary), leading(nodes, spec_file.spec, folder, screen):
            from zlaunch.commands.script_job import run_script  # imports torch, which nothing above needs
            from zlaunch.launch.ranks import run_ranks

            run_script(
                spec_file, command, folder, screen, summary, partial(run_ranks, nodes=nodes), nodes, accept_changes
            )
