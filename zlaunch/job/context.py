"""What `train` and `run` share: the claim on `output`, the screen, the log, the summary and the report."""

import json
import os
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TextIO

from zlaunch.advice import unforeseen
from zlaunch.cache import cache_folder, file_digest
from zlaunch.compat.versions import check_versions
from zlaunch.errors import UsageError, ZlaunchError, some_of
from zlaunch.host import uncollected
from zlaunch.launch.layout import NodeLayout, is_seen, note_on_idle_nodes, probe_in
from zlaunch.launch.multinode import Follower, Leader, NodeInfo
from zlaunch.launch.nodes import Nodes, Restart
from zlaunch.progress import Progress
from zlaunch.run.events import Summary
from zlaunch.run.folder import RunFolder
from zlaunch.signals import stop_at_once
from zlaunch.spec import Spec, SpecFile, paths
from zlaunch.spec.checks import input_paths
from zlaunch.spec.load import flat, stored_spec
from zlaunch.training.trackers import check_installed
from zlaunch.ui.report import LiveReport
from zlaunch.ui.screen import Screen, noise_to
from zlaunch.ui.text import printable

# MERGED commands.failures: Turns what a command's work raised into the message that the user sees.


@contextmanager
def locating_keys(spec_file: SpecFile) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        if error.key:
            error.args = (f"{spec_file.origin(error.key)}: `{error.key}`: {error}",)
        raise


@contextmanager
def logging_surprises(log: Path) -> Iterator[None]:
    """For use while stderr goes to `log`."""
    try:
        yield
    except ZlaunchError:
        raise
    except Exception as error:
        traceback.print_exc()
        raise ZlaunchError(f"{unforeseen(error)}The traceback is in {log}.") from error


@contextmanager
def open_run(spec_file: SpecFile, restart: bool) -> Iterator[tuple[RunFolder, Screen, Summary]]:
    check_versions()
    run = RunFolder(Path(spec_file.spec.output))
    stop_at_once()
    with locating_keys(spec_file):
        check_installed(spec_file.spec.report_to)
        aside = run.move_aside() if restart else None
        with (
            run.claimed(),
            noise_to(run.launcher_log) as out,
            Screen(out, run.report) as screen,
            logging_surprises(run.launcher_log),
            LiveReport(run, summary := Summary(run), screen),
            summary,
        ):
            if aside:
                screen.note(f"Moved the earlier run to {aside}.")
            if idle := note_on_idle_nodes(spec_file.spec.launch, os.environ):
                screen.note(idle)
            screen.stage("Starting")
            yield run, screen, summary


# MERGED commands.quiet: What the commands that have no run folder share. They have no log, so the libraries' noise is
# dropped.


@contextmanager
def quietly(gpus: bool = False) -> Iterator[TextIO]:
    stop_at_once()
    if not gpus:  # a job may be training on them
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    try:
        with noise_to(Path(os.devnull)) as out:
            yield out
    except ZlaunchError:
        raise
    except Exception as error:
        raise ZlaunchError(f"{unforeseen(error)}Add --debug for the traceback.") from error


# MERGED commands.run_spec: A run folder in place of a spec: `zlaunch train RUN_FOLDER` continues that run.

# Where a spec leaves these at `auto`, each command settles them afresh: it may have another machine, or export more.
AUTO_KEYS = (
    "launch.processes", "launch.device", "launch.nodes", "zero.resident", "data.cache", "train.micro_batch_size",
    "train.gradient_checkpointing", "train.packing", "train.liger", "train.precision", "export.dtype",
)  # fmt: skip


def auto_keys(spec_file: SpecFile) -> list[str]:
    """Those of `AUTO_KEYS` that the user has left to zlaunch."""
    values = dict(flat(spec_file.spec.as_written()))
    return [key for key in AUTO_KEYS if key in values and (values[key] == "auto" or not spec_file.sets(key))]


def spec_at(path: Path, overrides: Sequence[str]) -> tuple[Path, list[str]]:
    """The spec file and the overrides that a command's arguments stand for.

    For a run folder, this changes to the directory at which the run's relative paths start.
    """
    if not paths.exists(f"{path}/"):
        return path, list(overrides)
    run = RunFolder(path.absolute())
    if not (record := run.stored_record()) or not run.spec.is_file():
        raise UsageError(f"{path} is a folder, and no run is recorded in it. Give a spec, or the `output` of a run.")
    spec = stored_spec(record["spec"])
    if (start := _starting_directory(run, spec, record.get("directory"))) != Path.cwd():
        os.chdir(start)
        print(printable(f"Note: Relative paths start at {start}, as they did for this run."), file=sys.stderr)
    own = [f"{key}=auto" for key in record.get("auto_keys", ())]
    if Path(spec.output).resolve() != run.path.resolve():
        own.append(f"output={json.dumps(str(run.path), ensure_ascii=False)}")
    return run.spec, joined(own, overrides)


def joined(overrides: Sequence[str], further: Sequence[str]) -> list[str]:
    """A key may be overridden only once, so `further` wins."""
    keys = {override.partition("=")[0] for override in further}
    return [*(override for override in overrides if override.partition("=")[0] not in keys), *further]


def _starting_directory(run: RunFolder, spec: Spec, recorded: str | None) -> Path:
    """The run may have moved, alone or with its inputs. So this is the likeliest one that has the most of them."""
    folder = run.path.resolve()
    relative = [place for _, place in input_paths(spec) if not Path(place).is_absolute()]

    def found(directory: Path) -> int:
        return sum(bool(paths.matches(str(directory / place))) for place in relative)

    around = [parent for parent in folder.parents if parent / spec.output == folder != Path(spec.output)]
    likeliest = max([*around, *([Path(recorded)] if recorded else []), Path.cwd(), *folder.parents], key=found)
    return likeliest if found(likeliest) else Path.cwd()


# MERGED commands.machines: What `train` and `run` share where a job may have several machines: their meeting, and the
# other nodes' frame.

PATIENCE_SECONDS = 3  # with a network file system


@contextmanager
def rendezvous(spec_file: SpecFile, command: dict[str, Any]) -> Iterator[Nodes]:
    """Settles `launch.nodes`. All nodes are there and agree before any touches `output`, and all end alike."""
    stop_at_once()
    spec = spec_file.spec
    with ExitStack() as stack:
        with locating_keys(spec_file):
            layout = NodeLayout.of(spec.launch, os.environ)
            if layout.count == 1:
                nodes = Nodes(spec.launch.timeout)
            else:
                check_versions()
                spec_file.spec = spec = spec.but(launch=spec.launch.but(nodes=layout.count, node_rank=None))
                hello = NodeInfo.of(layout.number, spec, command | _own_code(spec))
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
        in_cache = probes.enter_context(probe_in(cache_folder())) if spec.modality.shares_cache else None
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
