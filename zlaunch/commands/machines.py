"""What `train` and `run` share where a job may have several machines: their meeting, and the other nodes' frame."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from zlaunch.cache import cache_folder, file_digest
from zlaunch.commands.failures import locating_keys, logging_surprises
from zlaunch.commands.imports import uncollected
from zlaunch.errors import UsageError, some_of
from zlaunch.launch.follower import Follower
from zlaunch.launch.hello import Hello
from zlaunch.launch.layout import Layout
from zlaunch.launch.leader import Leader
from zlaunch.launch.nodes import Nodes, Restart
from zlaunch.launch.sharing import is_seen, probe_in
from zlaunch.launch.signals import stop_at_once
from zlaunch.libraries import check_versions
from zlaunch.progress import Progress
from zlaunch.run_folder import RunFolder
from zlaunch.screen.noise import noise_to
from zlaunch.screen.screen import Screen
from zlaunch.spec import Spec, SpecFile

PATIENCE_SECONDS = 3  # with a network file system


@contextmanager
def met(spec_file: SpecFile, command: dict[str, Any]) -> Iterator[Nodes]:
    """Settles `launch.nodes`. All nodes are there and agree before any touches `output`, and all end alike."""
    stop_at_once()
    spec = spec_file.spec
    with ExitStack() as stack:
        with locating_keys(spec_file):
            layout = Layout.of(spec.launch, os.environ)
            if layout.count == 1:
                nodes = Nodes(spec.launch.timeout)
            else:
                check_versions()
                spec_file.spec = spec = spec.but(launch=spec.launch.but(nodes=layout.count, node_rank=None))
                hello = Hello.of(layout.number, spec, command | _own_code(spec))
                nodes = several = (Follower if layout.number else Leader)(layout, hello, spec.launch.timeout)
                stack.enter_context(several)
                with Screen(sys.stdout) as screen:
                    several.meet(screen)
        yield nodes


@contextmanager
def leading(nodes: Nodes, spec: Spec, run: RunFolder, progress: Progress) -> Iterator[None]:
    """On node 0, once it holds `output`."""
    with nodes.interrupting():
        if isinstance(nodes, Leader):
            _check_the_others(nodes, spec, run, progress)
        yield


@contextmanager
def following_node_0(node: Follower, spec_file: SpecFile) -> Iterator[tuple[RunFolder, Screen]]:
    """What `opened` is to node 0. It claims nothing, and writes only this node's own log."""
    run = RunFolder(Path(spec_file.spec.output), node.number)
    with locating_keys(spec_file), node.interrupting():
        with noise_to(Path(os.devnull)):
            _answer(node, spec_file.spec, run)
        if node.hear("cache"):
            _move_the_cache(run)
        with noise_to(run.launcher_log) as out, Screen(out) as screen, logging_surprises(run.launcher_log):
            screen.stage("Waiting for node 0 to prepare")
            yield run, screen


def follow_restarts(node: Follower, progress: Progress, attempt: Callable[[], None]) -> bool:
    """Calls `attempt` each time that node 0 starts the ranks. Returns False if it found the run finished instead."""
    while node.hear("prepare"):
        try:
            attempt()
        except Restart:
            progress.note("The ranks have failed, and node 0 starts them again. It shows the cause.")
            node.restart()
        else:
            return True
    return False


def _check_the_others(leader: Leader, spec: Spec, run: RunFolder, progress: Progress) -> None:
    progress.stage("Checking the other nodes")
    with ExitStack() as probes:
        probe = probes.enter_context(probe_in(run.logs))
        # A diffusion job's ranks fill the cache for each other. In any other, each node prepares its own.
        in_cache = probes.enter_context(probe_in(cache_folder())) if spec.task == "diffusion" else None
        leader.say(question={"output": str(probe), "cache": in_cache and in_cache.name})
        ranks, answers = _ranks_here(spec), leader.answers()
    if apart := [leader.name(number) for number, answer in answers.items() if not answer["output"]]:
        raise UsageError(
            f"{run.path.resolve()} is not shared: {some_of(apart)} can't see a file that node 0 wrote there. Each rank "
            "writes its own part of a checkpoint, so choose a folder that all nodes mount at the same path.",
            "output",
        )
    for number, answer in answers.items():
        if answer["ranks"] != ranks:
            raise UsageError(
                f"{leader.name(0)} has {ranks}, and {leader.name(number)} has {answer['ranks']}. Check nvidia-smi on "
                "both, or set launch.device and launch.processes to what every node has.",
                "launch.processes",
            )
    if moves := not all(answer["cache"] for answer in answers.values()):
        progress.note(f"The nodes do not share {cache_folder()}, so this run keeps its cache in {run.cache}.")
        _move_the_cache(run)
    leader.say(cache=moves)


def _answer(node: Follower, spec: Spec, run: RunFolder) -> None:
    ranks, question = _ranks_here(spec), node.hear("question")
    probe, in_cache = Path(question["output"]), question["cache"]
    shares = is_seen(run.logs / probe.name, PATIENCE_SECONDS) and is_seen(probe)
    if shares and not os.access(run.logs, os.W_OK):
        raise UsageError(f"can't write to {run.path}. Mount it writable, and run as the same user.", "output")
    node.say(answer={"output": shares, "cache": not in_cache or is_seen(cache_folder() / in_cache), "ranks": ranks})


def _ranks_here(spec: Spec) -> str:
    with uncollected():
        from zlaunch.plan.hardware import Machine  # imports torch

    launch = Machine.detect().resolve(spec).launch
    return f"{launch.processes} rank{'s' * (launch.processes != 1)} on {launch.device}"


def _move_the_cache(run: RunFolder) -> None:
    import datasets

    os.environ["HF_DATASETS_CACHE"] = datasets.config.HF_DATASETS_CACHE = str(run.cache.resolve())


def _own_code(spec: Spec) -> dict[str, str]:
    file = Path(spec.task.rpartition(":")[0])
    return {f"the digest of {file}": file_digest(file)} if file.is_file() else {}
