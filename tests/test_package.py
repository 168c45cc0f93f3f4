"""The package as it is shipped, used as the manual says."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support import jobs, manual, oracle, tiny
from tests.support.manual import REPOSITORY

STARTER_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def installed(folder, route):
    """The folder that holds zlaunch alone, built from a copy that is then deleted."""

    def run(*program):
        subprocess.run(program, check=True, cwd=source, timeout=jobs.TIMEOUT, capture_output=True)

    source, site = folder / "source", folder / "site"
    shutil.copytree(REPOSITORY / "zlaunch", source / "zlaunch", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(REPOSITORY / name, source)
    pip, offline = (sys.executable, "-m", "pip"), ("--no-deps", "--no-build-isolation", "--no-index")
    if route == "wheel":
        run(*pip, "wheel", *offline, "--wheel-dir", folder, ".")
        (origin,) = folder.glob("*.whl")
    else:
        run("git", "init")
        run("git", "add", ".")
        run("git", "-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "--no-gpg-sign", "-m", "All")
        origin = f"git+{source.as_uri()}"
    run(*pip, "install", *offline, "--target", site, origin)
    shutil.rmtree(source)
    return site


def hub_cache(folder):
    """In which a tiny model has the starter's name."""
    repository, commit = folder / f"models--{STARTER_MODEL.replace('/', '--')}", "a" * 40
    base = tiny.save_model(repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    return base


@pytest.mark.timeout(1200)
def test_the_manuals_commands_run_from_a_wheel(tmp_path):
    site, base, home = installed(tmp_path, "wheel"), hub_cache(tmp_path / "hub"), tmp_path / "home"
    variables = os.environ | {"PYTHONPATH": str(site), "HF_HUB_CACHE": str(tmp_path / "hub")}
    home.mkdir()
    shutil.copytree(REPOSITORY / "tests/rescue/from-2024/lora-zero3-2ranks-empty-tensors", home / "output")
    (home / "output/checkpoint-6").rename(home / "output/checkpoint-28500")

    said = {}
    for words in manual.command_lines(REPOSITORY / "README.md"):
        done = subprocess.run(
            [site / "bin/zlaunch", *words],
            cwd=home,
            env=variables,
            capture_output=True,
            text=True,
            timeout=jobs.TIMEOUT,
        )
        assert (done.returncode, done.stderr) == (int(words[0] == "inspect"), ""), words
        said[words[0]] = done.stdout

    assert said.keys() == {"init", "train", "sample", "plan", "rehearse", "doctor", "inspect", "export"}
    assert "zlaunch export" in said["inspect"]
    assert "<svg" in (home / "runs/spec/report.html").read_text()
    assert oracle.load(home / "runs/spec/model", base).peft_config["default"].r == 16
    assert (home / "runs/merged/merged/model.safetensors").exists()
    assert (home / "rescued/adapter_model.safetensors").exists()


def test_an_install_from_git_uses_nothing_of_the_checkout(tmp_path, llama, data):
    site, spec = installed(tmp_path, "git"), jobs.write_spec(tmp_path, llama, data, lora={})
    job = jobs.command(spec, program=[site / "bin/zlaunch"], env={"PYTHONPATH": str(site), "PYTHONVERBOSE": "1"})

    assert job.status == 0
    for log in ("launcher.log", "rank-0.log"):
        loaded = (job.output / "logs" / log).read_text()
        assert f"{site}/zlaunch/tasks" in loaded
        assert f"{REPOSITORY}/zlaunch/" not in loaded
    assert oracle.load(job.output / "model", llama).peft_config["default"].r == 16
