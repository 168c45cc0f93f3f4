"""A finding as `inspect` gives it: as JSON values, and in plain words."""

import shlex
from pathlib import Path
from typing import Any

from zlaunch.errors import UsageError
from zlaunch.rescue.base import known_base
from zlaunch.rescue.examine import examine, saves_in
from zlaunch.rescue.finding import Finding, Tensors, origin_of
from zlaunch.rescue.known_base import base_of_result, bases_of_run
from zlaunch.rescue.unread import about_unread
from zlaunch.run_folder import RunFolder, first_free
from zlaunch.weights.checkpoint import Checkpoint

Report = dict[str, Any]

_VALUES = {"--alpha": ["LORA_ALPHA"], "--base": ["BASE_MODEL"]}


def report_on(path: Path) -> Report:
    finding = examine(path)
    _look_for_bases(path, finding)
    wants_export = finding.remedy and (not finding.loads or (finding.problems and "--base" in finding.needs))
    return {
        "path": str(path),
        "what": finding.what,
        "problems": finding.problems,
        "notes": [*finding.notes, *finding.needs.values()],
        "loads": finding.loads,
        "recoverable": None if finding.unread else bool(finding.remedy or finding.loads),
        "unread": list(map(str, finding.unread)),
        "weights_from": str(origin_of(finding.remedy)) if finding.remedy else None,
        "command": export_command(path, finding) if wants_export else None,
    }


def _look_for_bases(path: Path, finding: Finding) -> None:
    """The local base models that what zlaunch saved here can't do without."""
    remedy, run = finding.remedy, RunFolder(path)
    if finding.loads and run.is_recorded:
        bases = [base_of_result(result) for result in saves_in(run)]
    elif isinstance(remedy, Checkpoint):
        bases = list(bases_of_run(remedy.run).values())
    else:
        bases = [known_base(remedy)] if isinstance(remedy, Tensors) else []
    for base in filter(None, bases):
        try:
            if (place := base.find(origin_of(remedy) if remedy else path)) != base.folder:
                finding.notes.append(f"Its base model is now at {place.absolute()}.")
        except UsageError as error:
            finding.problems.append(str(error))
            if isinstance(remedy, Checkpoint) and not finding.loads:
                finding.needs["--base"] = "Name the model that training began from."


def as_text(report: Report) -> str:
    lines = [f"{report['path']} is {report['what']}.", ""]
    lines += [f"Problem: {problem}" for problem in report["problems"]] or ["Nothing is wrong with it."]
    lines += [f"Note: {note}" for note in report["notes"]]
    if report["command"]:
        verdict = "It can be recovered" if report["problems"] else "A loadable copy can be made"
        lines += ["", f"{verdict}, from {report['weights_from']}:", "", f"    {report['command']}"]
    elif any("`git lfs pull`" in problem for problem in report["problems"]):
        lines += ["", "Run this in its repository:", "", "    git lfs pull"]
    elif report["unread"]:
        lines += ["", f"No sound weights were found. {about_unread(report['unread'])}"]
    elif not report["recoverable"]:
        lines += ["", "It can't be recovered from what is here. Look for another copy, or an earlier checkpoint."]
    elif report["problems"]:
        lines += ["", "Its weights load all the same."]
    return "\n".join(lines)


def export_command(path: Path, finding: Finding) -> str:
    folder = path if path.is_dir() else path.parent
    folder = folder.resolve() if folder.name in ("", "..") else folder
    # Not `checkpoint-8-export`, which a Trainer would count among its checkpoints, and delete.
    out = first_free(
        lambda number: folder.with_name(
            f"rescued-{folder.name.removeprefix('checkpoint-')}" + f"-{number}" * (number > 1)
        )
    )
    places = [f"./{place}" if str(place).startswith("-") else str(place) for place in (path, out)]
    options = [word for option in finding.needs for word in (option, *_VALUES.get(option, ()))]
    return shlex.join(["zlaunch", "export", *places, *options])
