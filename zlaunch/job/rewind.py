"""Takes a run folder back to the step that its run resumes from."""

import json
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from zlaunch.errors import some_of
from zlaunch.files import DRAFT_SUFFIX, atomic_write, draft_of
from zlaunch.job.resume import StoredRun
from zlaunch.progress import Progress
from zlaunch.run.folder import RunFolder, first_free
from zlaunch.training.trackers import TRACKERS


def drop_drafts(run: RunFolder, has_checkpoint: bool) -> None:
    """Deletes what a kill left half written. With no checkpoint, the draft of a result may be all that there is."""
    drafts = [*run.checkpoints.glob(f"step-*{DRAFT_SUFFIX}"), *run.samples.glob(f"step-*{DRAFT_SUFFIX}")]
    drafts += run.loras.glob(f"*{DRAFT_SUFFIX}")
    if has_checkpoint:
        drafts += map(draft_of, run.results)
    for draft in drafts:
        _delete(draft)


def rewind(run: RunFolder, stored: StoredRun | None, progress: Progress, is_restart: bool) -> dict[str, Any] | None:
    """Takes the folder back to the step that the run resumes from. Whatever may hold weights is moved, not deleted.

    Returns that step's line in metrics.jsonl. Without one, its evaluation is still to do.
    """
    step = stored.step if stored else 0
    keeps_metrics = bool(stored and not step)
    line = None if keeps_metrics else _cut_metrics(run.metrics, step)
    _cut_metrics(run.completions, step)  # Its lines go by their step too.
    samples = dict(_samples_from(run, step + 1 if line else step))
    adapters = [path for path, sampled_at in samples.items() if sampled_at and any(path.rglob("*.safetensors"))]
    adapters += [path for path, kept_at in run.kept_loras().items() if kept_at > step]
    damaged = [run.checkpoint(later) for later in run.saved_steps() if later > step]
    for result in run.results:
        with suppress(OSError):
            result.rmdir()  # An empty one is not worth keeping.
    results = [path for result in run.results for path in (result, draft_of(result)) if path.exists()]
    if keeps_metrics and run.metrics.exists():
        results.append(run.metrics)
    if kept := [path.relative_to(run.path) for path in (*results, *damaged, *adapters)]:
        aside = first_free(lambda number: run.earlier / str(number))
        for path in kept:
            (aside / path).parent.mkdir(parents=True, exist_ok=True)
            (run.path / path).rename(aside / path)
        progress.note(f"Moved the earlier {some_of(map(str, kept))} to {aside}.")
    for path in samples:
        _delete(path)
    for path in (run.answers("after"), *(() if step else [run.answers("before")])):
        _delete(path)
    drop_reports(run)
    if not step and not is_restart:
        # A command that starts at step 1 begins its logs anew, and its run in each tracker.
        for path in run.logs.glob("rank-*.log"):
            _delete(path)
        for name in TRACKERS:
            with suppress(OSError):
                run.bookmark(name).unlink()
    return line


def drop_reports(run: RunFolder) -> None:
    """Deletes what the ranks of the last launch told the launcher."""
    for path in (*run.logs.glob("rank-*.json"), run.events):
        _delete(path)


def _cut_metrics(path: Path, step: int) -> dict[str, Any] | None:
    if not path.exists():
        return None
    last = None
    with path.open("rb") as file, atomic_write(path) as draft, draft.open("wb") as kept:
        for text in file:
            with suppress(ValueError, KeyError, TypeError):  # A kill or a full disk may have torn a line.
                line = json.loads(text)
                if line["step"] <= step:
                    kept.write(text.rstrip() + b"\n")
                    last = line
    return last if last and last["step"] == step else None


def _samples_from(run: RunFolder, step: int) -> Iterator[tuple[Path, int]]:
    for path in run.samples.glob("step-*"):
        name = re.fullmatch(r"step-([0-9]+)(\.jsonl)?", path.name)
        if name and int(name[1]) >= step:
            yield path, int(name[1])


def _delete(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
