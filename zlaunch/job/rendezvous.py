"""How `train` and `run` begin on several nodes: the rendezvous, then the checks that all share `output` and are alike.

Node 0 prepares the job and keeps the run folder. The others follow it.
"""

import os
import platform
import socket
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib import metadata
from pathlib import Path
from typing import Any
from uuid import uuid4

from zlaunch import __version__
from zlaunch.cache import cache_folder, file_digest
from zlaunch.compat.versions import check_versions
from zlaunch.errors import UsageError, some_of
from zlaunch.host import freezing_gc
from zlaunch.job.context import locating_keys, logged_screen, open_run
from zlaunch.launch.multinode import Follower, Handshake, Leader, LeaderRestarts
from zlaunch.launch.nodes import NodeLayout, Nodes
from zlaunch.progress import Progress
from zlaunch.run.events import LIBRARIES, Summary
from zlaunch.run.folder import RunFolder, refresh_listing
from zlaunch.signals import stop_at_once
from zlaunch.spec import Spec, SpecFile
from zlaunch.spec.load import flat
from zlaunch.ui.screen import Screen, noise_to
from zlaunch.ui.text import plural

# Whether `output` is one folder is tried with a probe file, since each node may have a /scratch of its own.
PER_NODE_KEYS = ("output", "launch.node_rank", "launch.address")
PROBE_SECONDS = 3  # for a network file system to show a new file
PROBE_POLL_SECONDS = 0.25


@contextmanager
def rendezvous(spec_file: SpecFile, command: dict[str, Any]) -> Iterator[Nodes]:
    """Settles `launch.nodes`. All nodes are there and agree before any touches `output`, and all end alike.

    `command` has whatever decides the job beside the spec, as JSON values.
    """
    stop_at_once()
    spec = spec_file.spec
    with ExitStack() as stack:
        with locating_keys(spec_file):
            layout = NodeLayout.of(spec.launch, os.environ)
            nodes = Nodes(spec.launch.timeout)
            if layout.count > 1:
                check_versions()
                spec_file.spec = spec = spec.but(launch=spec.launch.but(nodes=layout.count, node_rank=None))
                handshake = Handshake(number=layout.number, host=socket.gethostname(), facts=_facts(spec, command))
                nodes = peer = (Follower if layout.number else Leader)(layout, handshake, spec.launch.timeout)
                stack.enter_context(peer)
                with Screen(sys.stdout) as screen:
                    peer.rendezvous(screen)
        yield nodes


@contextmanager
def as_leader(nodes: Nodes, spec_file: SpecFile, restart: bool) -> Iterator[tuple[RunFolder, Screen, Summary]]:
    """Opens the run on node 0, which may be the only one, and checks any others."""
    with open_run(spec_file, restart) as (run, screen, summary), ExitStack() as stack:
        if isinstance(nodes, Leader):
            stack.enter_context(nodes.interrupting())
            _check_followers(nodes, spec_file.spec, run, screen)
        yield run, screen, summary


@contextmanager
def as_follower(node: Follower, spec_file: SpecFile) -> Iterator[tuple[RunFolder, Screen]]:
    """Opens the run on any other node. It claims nothing, and writes only this node's log."""
    run = RunFolder(Path(spec_file.spec.output), node.number)
    with locating_keys(spec_file), node.interrupting():
        with noise_to(Path(os.devnull)):
            _answer_leader(node, spec_file.spec, run)
        if node.receive("cache"):
            _move_cache(run)
        with logged_screen(run) as screen:
            screen.stage("Waiting for node 0 to prepare")
            yield run, screen


def follow_attempts(
    node: Follower, run: RunFolder, screen: Screen, attempt: Callable[[], None], on_success: str
) -> None:
    """Calls `attempt` each time that node 0 has prepared the job, and then says how it ended."""
    while node.receive("prepare"):
        refresh_listing(run.config, run.logs)
        try:
            attempt()
        except LeaderRestarts:
            screen.note("The ranks have failed, and node 0 starts them again. It shows the cause.")
            node.restart()
        else:
            screen.say(f"The job is finished. {on_success}")
            return
    screen.say(f"This run is finished. Its result is in {run.model}.")


def _facts(spec: Spec, command: dict[str, Any]) -> dict[str, Any]:
    """All that the nodes must agree on."""
    facts: dict[str, Any] = {"zlaunch": __version__, "Python": ".".join(platform.python_version_tuple()[:2])}
    facts |= {name: metadata.version(name) for name in LIBRARIES} | command
    task_file = Path(spec.task.rpartition(":")[0])
    if task_file.is_file():
        facts[f"the digest of {task_file}"] = file_digest(task_file)
    return facts | {f"`{key}`": value for key, value in flat(spec.model_dump(mode="json")) if key not in PER_NODE_KEYS}


def _check_followers(leader: Leader, spec: Spec, run: RunFolder, progress: Progress) -> None:
    progress.stage("Checking the other nodes")
    with ExitStack() as probes:
        probe = probes.enter_context(_probe_in(run.logs))
        in_cache = probes.enter_context(_probe_in(cache_folder())) if spec.modality.shares_cache else None
        leader.send(question={"output": str(probe), "cache": in_cache and in_cache.name})
        ranks = _ranks_here(spec)
        answers = leader.gather("answer")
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
    must_move_cache = not all(answer["cache"] for answer in answers.values())
    if must_move_cache:
        progress.note(f"The nodes do not share {cache_folder()}, so this run keeps its cache in {run.cache}.")
        _move_cache(run)
    leader.send(cache=must_move_cache)


def _answer_leader(node: Follower, spec: Spec, run: RunFolder) -> None:
    ranks = _ranks_here(spec)
    question = node.receive("question")
    probe = Path(question["output"])
    shares_output = _is_visible(run.logs / probe.name, PROBE_SECONDS) and _is_visible(probe)
    if shares_output and not os.access(run.logs, os.W_OK):
        raise UsageError(f"can't write to {run.path}. Mount it writable, and run as the same user.", "output")
    shares_cache = not question["cache"] or _is_visible(cache_folder() / question["cache"])
    node.send(answer={"output": shares_output, "cache": shares_cache, "ranks": ranks})


def _ranks_here(spec: Spec) -> str:
    with freezing_gc():
        from zlaunch.plan.hardware import Machine  # This imports torch.

    launch = Machine.detect().resolve(spec).launch
    return f"{plural(int(launch.processes), 'rank')} on {launch.device}"


def _move_cache(run: RunFolder) -> None:
    import datasets

    os.environ["HF_DATASETS_CACHE"] = datasets.config.HF_DATASETS_CACHE = str(run.cache.resolve())


@contextmanager
def _probe_in(folder: Path) -> Iterator[Path]:
    """Yields a file that was never there before."""
    folder.mkdir(parents=True, exist_ok=True)
    probe = folder.resolve() / f"probe-{uuid4().hex}"
    probe.touch()
    try:
        yield probe
    finally:
        probe.unlink()


def _is_visible(probe: Path, seconds: float = 0) -> bool:
    deadline = time.monotonic() + seconds
    while True:
        refresh_listing(*reversed(probe.parents[:3]))
        with suppress(OSError):
            if probe.exists():
                return True
        if time.monotonic() > deadline:
            return False
        time.sleep(PROBE_POLL_SECONDS)
