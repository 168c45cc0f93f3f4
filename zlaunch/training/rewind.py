"""Takes a run folder back to the step that the run goes on from. Whatever may hold weights is moved, not deleted."""

import json
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from zlaunch.cache import drafted
from zlaunch.errors import some_of
from zlaunch.progress import Progress
from zlaunch.run_folder import STAGING_SUFFIX, RunFolder, first_free
from zlaunch.training.trackers import TRACKERS
from zlaunch.weights.verify import draft_of


def drop_drafts(run: RunFolder, has_checkpoint: bool) -> None:
    """What a kill left half written. With no checkpoint, the draft of a result may be all that there is."""
    drafts = [*run.checkpoints.glob(f"step-*{STAGING_SUFFIX}"), *run.samples.glob(f"step-*{STAGING_SUFFIX}")]
    for draft in drafts + [draft_of(result) for result in run.results if has_checkpoint]:
        _delete(draft)


def rewind(run: RunFolder, step: int, progress: Progress, keep_metrics: bool) -> dict[str, Any] | None:
    """Returns the line of `step` in metrics.jsonl. Without one, that step's evaluation is still to do."""
    line = None if keep_metrics else _cut_metrics(run.metrics, step)
    samples = dict(_samples_from(run, step + bool(line)))
    adapters = [path for path, drawn_at in samples.items() if drawn_at and any(path.rglob("*.safetensors"))]
    damaged = [run.checkpoint(later) for later in run.saved_steps() if later > step]
    for result in run.results:
        with suppress(OSError):
            result.rmdir()  # an empty one is not worth keeping
    results = [path for result in run.results for path in (result, draft_of(result)) if path.exists()]
    results += [run.metrics] * (keep_metrics and run.metrics.exists())
    if kept := [path.relative_to(run.path) for path in (*results, *damaged, *adapters)]:
        aside = first_free(lambda number: run.earlier / str(number))
        for path in kept:
            (aside / path).parent.mkdir(parents=True, exist_ok=True)
            (run.path / path).rename(aside / path)
        progress.note(f"Moved the earlier {some_of(map(str, kept))} to {aside}.")
    for path in samples:
        _delete(path)
    drop_reports(run)
    return line


def forget_earlier_run(run: RunFolder) -> None:
    """For a command that starts at step 1: its logs begin anew, and so does its run in each tracker."""
    for path in run.logs.glob("rank-*.log"):
        _delete(path)
    for name in TRACKERS:
        with suppress(OSError):
            run.bookmark(name).unlink()


def drop_reports(run: RunFolder) -> None:
    """What the ranks of the last command told its launcher."""
    for path in (*run.logs.glob("rank-*.json"), run.events):
        _delete(path)


def _cut_metrics(path: Path, step: int) -> dict[str, Any] | None:
    if not path.exists():
        return None
    last = None
    with path.open("rb") as file, drafted(path) as draft, draft.open("wb") as kept:
        for text in file:
            with suppress(ValueError, KeyError, TypeError):  # a line that a kill or a full disk tore
                if (line := json.loads(text))["step"] <= step:
                    kept.write(text.rstrip() + b"\n")
                    last = line
    return last if last and last["step"] == step else None


def _samples_from(run: RunFolder, step: int) -> Iterator[tuple[Path, int]]:
    for path in run.samples.glob("step-*"):
        if (name := re.fullmatch(r"step-([0-9]+)(\.jsonl)?", path.name)) and int(name[1]) >= step:
            yield path, int(name[1])


def _delete(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
