"""`zlaunch train`: check the spec, claim the output, and run the job."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from zlaunch.commands.imports import uncollected
from zlaunch.commands.job import opened
from zlaunch.commands.machines import following_node_0, leading, met
from zlaunch.commands.run_spec import spec_at
from zlaunch.launch.follower import Follower
from zlaunch.spec import SpecFile


def train(spec_path: Path, overrides: Sequence[str] = (), restart: bool = False, accept_changes: bool = False) -> None:
    spec_file = SpecFile(*spec_at(spec_path, overrides))
    with met(spec_file, {"--restart": restart}) as nodes:
        if isinstance(nodes, Follower):
            with following_node_0(nodes, spec_file) as (run, screen):
                with uncollected():
                    from zlaunch.commands.train_job import follow_job

                follow_job(spec_file, run, screen, nodes)
            return
        with opened(spec_file, restart) as (run, screen, summary), leading(nodes, spec_file.spec, run, screen):
            with uncollected():  # these import torch, which nothing above needs
                from zlaunch.commands.train_job import run_job
                from zlaunch.launch.ranks import run_ranks

            run_job(
                spec_file, run, screen, summary, partial(run_ranks, nodes=nodes), nodes, accept_changes=accept_changes
            )
