"""The package as it is shipped."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import jobs, oracle

REPOSITORY = Path(__file__).parents[1]


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_the_main_job_runs_outside_the_checkout(tmp_path, llama, data, route):
    def run(*program):
        subprocess.run(program, check=True, cwd=source, timeout=jobs.TIMEOUT, capture_output=True)

    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(REPOSITORY / "zlaunch", source / "zlaunch", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(REPOSITORY / name, source)
    pip, offline = (sys.executable, "-m", "pip"), ("--no-deps", "--no-build-isolation", "--no-index")
    if route == "wheel":
        run(*pip, "wheel", *offline, "--wheel-dir", tmp_path, ".")
        (origin,) = tmp_path.glob("*.whl")
    else:
        run("git", "init")
        run("git", "add", ".")
        run("git", "-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "--no-gpg-sign", "-m", "All")
        origin = f"git+{source.as_uri()}"
    run(*pip, "install", *offline, "--target", site, origin)
    shutil.rmtree(source)

    spec = jobs.write_spec(tmp_path, llama, data, lora={})
    job = jobs.command(spec, program=[site / "bin/zlaunch"], env={"PYTHONPATH": str(site), "PYTHONVERBOSE": "1"})
    assert job.status == 0
    for log in ("launcher.log", "rank-0.log"):
        loaded = (job.output / "logs" / log).read_text()
        assert f"{site}/zlaunch/tasks" in loaded
        assert f"{REPOSITORY}/zlaunch/" not in loaded
    assert oracle.load(job.output / "model", llama).peft_config["default"].r == 16
