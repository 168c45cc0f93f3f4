"""A run folder in place of a spec: `zlaunch train RUN_FOLDER` continues that run."""

import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from zlaunch.errors import UsageError
from zlaunch.run_folder import RunFolder
from zlaunch.screen.text import printable
from zlaunch.spec import Spec, SpecFile, paths
from zlaunch.spec.checks import input_paths
from zlaunch.spec.flat import flat
from zlaunch.spec.stored import stored_spec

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
