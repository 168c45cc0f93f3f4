import json
from pathlib import Path

import pytest

from tests.support import jobs
from zlaunch import cli
from zlaunch.job import context


@pytest.fixture
def evaluated(capfd, monkeypatch, tmp_path):
    """`zlaunch eval --json`, in this process and in an empty working directory, with its notes and its file's lines."""
    monkeypatch.setattr(context, "stop_at_once", lambda: None)
    (tmp_path / "here").mkdir()

    def evaluate(spec, *arguments, **options):
        monkeypatch.chdir(tmp_path / "here")
        capfd.readouterr()
        cli.eval(spec, list(map(str, arguments)), as_json=True, **options)
        out, notes = capfd.readouterr()
        report = json.loads(out)
        lines = jobs.json_lines(Path(tmp_path, "here", report["answers"])) if report["answers"] else []
        return report | {"lines": lines, "notes": notes}

    return evaluate
