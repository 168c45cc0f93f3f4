"""What a command sets up around its work: the spec that its arguments mean, the rendezvous of its nodes, the claim on
`output`, the screen, the log, and the wording of errors. It imports no torch, so that a refusal comes at once.

Node 0 prepares the job and keeps the run folder. Any others must share that folder and be alike, and they follow it.
"""

import json
import os
import platform
import socket
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from importlib import metadata
from pathlib import Path
from typing import Any, TextIO
from uuid import uuid4

from zlaunch import __version__
from zlaunch.advice import explain_unexpected
from zlaunch.cache import cache_folder, file_digest
from zlaunch.compat.versions import check_versions
from zlaunch.errors import UsageError, ZlaunchError, some_of
from zlaunch.host import freezing_gc
from zlaunch.job.push import check_access, push_run
from zlaunch.launch.multinode import Follower, Handshake, Leader, LeaderRestarts
from zlaunch.launch.nodes import NodeLayout, Nodes, note_on_idle_nodes
from zlaunch.progress import Progress
from zlaunch.run.events import LIBRARIES, Summary
from zlaunch.run.folder import RunFolder, refresh_listing
from zlaunch.signals import stop_at_once
from zlaunch.spec import Spec, SpecFile, paths
from zlaunch.spec.checks import input_paths
from zlaunch.spec.load import flat, stored_spec
from zlaunch.spec.optimizer import check_package
from zlaunch.training.trackers import check_installed
from zlaunch.ui.report import LiveReport
from zlaunch.ui.screen import Screen, noise_to
from zlaunch.ui.text import plural, printable

# Whether `output` is one folder is tried with a probe file, since each node may have a /scratch of its own.
PER_NODE_KEYS = ("output", "launch.node_rank", "launch.address")
PROBE_SECONDS = 3  # for a network file system to show a new file
PROBE_POLL_SECONDS = 0.25


@contextmanager
def quietly(gpus: bool = False) -> Iterator[TextIO]:
    """The frame of a command that has no run folder, and so no log. It yields stdout, and drops all other output."""
    stop_at_once()
    if not gpus:  # A job may be training on them.
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    with noise_to(Path(os.devnull)) as out, logging_unexpected(None):
        yield out


@contextmanager
def locating_keys(spec_file: SpecFile) -> Iterator[None]:
    """Puts a UsageError's spec key, and the line or override that set it, before its message."""
    try:
        yield
    except UsageError as error:
        if error.key:
            error.args = (f"{spec_file.origin(error.key)}: `{error.key}`: {error}",)
        raise


@contextmanager
def logging_unexpected(log: Path | None) -> Iterator[None]:
    """Turns a library's error into one for the user, and prints its traceback. Stderr must be going to any `log`."""
    try:
        yield
    except ZlaunchError:
        raise
    except Exception as error:
        traceback.print_exc()
        pointer = f"The traceback is in {log}." if log else "Add --debug for the traceback."
        raise ZlaunchError(explain_unexpected(error) + pointer) from error


def locate_spec(path: Path, overrides: Sequence[str]) -> tuple[Path, list[str]]:
    """The spec file and the overrides that a command's arguments stand for.

    A run folder stands for the spec of its run. This then changes to the directory at which its relative paths start.
    """
    if not paths.exists(f"{path}/"):
        return path, list(overrides)
    run = RunFolder(path.absolute())
    record = run.stored_record()
    if not record or not run.spec.is_file():
        raise UsageError(f"{path} is a folder, and no run is recorded in it. Give a spec, or the `output` of a run.")
    spec = stored_spec(record["spec"])
    start = _starting_directory(run, spec, record.get("directory"))
    if start != Path.cwd():
        os.chdir(start)
        print(printable(f"Note: Relative paths start at {start}, as they did for this run."), file=sys.stderr)
    implied = [f"{key}=auto" for key in record.get("auto_keys", ())]
    if Path(spec.output).resolve() != run.path.resolve():
        implied.append(f"output={json.dumps(str(run.path), ensure_ascii=False)}")
    return run.spec, merge_overrides(implied, overrides)


def merge_overrides(overrides: Sequence[str], further: Sequence[str]) -> list[str]:
    """Both lists of overrides as one. A key may be overridden only once, so `further` wins."""
    keys = {override.partition("=")[0] for override in further}
    return [*(override for override in overrides if override.partition("=")[0] not in keys), *further]


def _starting_directory(run: RunFolder, spec: Spec, recorded: str | None) -> Path:
    """The likeliest directory that has the most of the run's inputs. The run may have moved, alone or with them."""
    folder = run.path.resolve()
    relative = [place for _, place in input_paths(spec) if not Path(place).is_absolute()]

    def found(directory: Path) -> int:
        return sum(bool(paths.matches(str(directory / place))) for place in relative)

    around = [parent for parent in folder.parents if parent / spec.output == folder != Path(spec.output)]
    likeliest = max([*around, *([Path(recorded)] if recorded else []), Path.cwd(), *folder.parents], key=found)
    return likeliest if found(likeliest) else Path.cwd()


@contextmanager
def rendezvous(spec_file: SpecFile, command: dict[str, Any]) -> Iterator[Nodes]:
    """Settles `launch.nodes`. All nodes are there and agree before any touches `output`, and all end alike.

    `command` has whatever decides the job beside the spec, as JSON values.
    """
    stop_at_once()
    spec = spec_file.spec
    with ExitStack() as stack:
        with locating_keys(spec_file):
            check_package(spec)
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
    """Opens the run on node 0: claims `output`, keeps the log, summary and report, and checks any other nodes."""
    check_versions()
    run = RunFolder(Path(spec_file.spec.output))
    stop_at_once()
    with locating_keys(spec_file):
        check_installed(spec_file.spec.report_to)
        run.check_is_usable()
        check_access(spec_file.spec.hub, Screen(sys.stdout))
        aside = run.move_aside() if restart else None
        with run.claimed(), _logged_screen(run, run.report) as screen:
            summary = Summary(run)
            with LiveReport(run, summary, screen), summary, ExitStack() as stack:
                if aside:
                    screen.note(f"Moved the stored run to {aside}.")
                if idle := note_on_idle_nodes(spec_file.spec.launch, os.environ):
                    screen.note(idle)
                screen.stage("Starting")
                if isinstance(nodes, Leader):
                    stack.enter_context(nodes.interrupting())
                    _check_followers(nodes, spec_file.spec, run, screen)
                yield run, screen, summary


def upload_result(nodes: Nodes, spec: Spec) -> None:
    """Uploads from node 0. This comes after the job has ended, so that no rank or node waits, and no failure counts."""
    if spec.hub and not isinstance(nodes, Follower):
        run = RunFolder(Path(spec.output))
        with run.claimed(), _logged_screen(run) as screen:
            push_run(run, spec.hub, screen)


@contextmanager
def as_follower(node: Follower, spec_file: SpecFile) -> Iterator[tuple[RunFolder, Screen]]:
    """Opens the run on any other node. It claims nothing, and writes only this node's log."""
    run = RunFolder(Path(spec_file.spec.output), node.number)
    with locating_keys(spec_file), node.interrupting():
        with noise_to(Path(os.devnull)):
            _answer_leader(node, spec_file.spec, run)
        if node.receive("cache"):
            _move_cache(run)
        with _logged_screen(run) as screen:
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


@contextmanager
def _logged_screen(run: RunFolder, report: Path | None = None) -> Iterator[Screen]:
    """A screen, with the libraries' output and any traceback going to this node's launcher log."""
    with noise_to(run.launcher_log) as out, Screen(out, report) as screen, logging_unexpected(run.launcher_log):
        yield screen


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
