"""The package as it is shipped, used as the manual says."""

import importlib
import os
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants

from tests.support import jobs, launchers, manual, oracle, tiny
from tests.support.manual import REPOSITORY
from tests.support.sweeps import sweep
from zlaunch.spec import SpecFile

STARTER_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Each Python lists the source files that it imports, beside this file.
NOTE_MODULES = """
import os
from importlib.machinery import SourceFileLoader
for_ranks = {"RANK", "ZLAUNCH_FORK_SERVER"} & os.environ.keys()
notes = open(f"{os.path.dirname(__file__)}/modules-{'ranks' if for_ranks else 'launcher'}", "a", buffering=1)
get_code = SourceFileLoader.get_code
SourceFileLoader.get_code = lambda loader, name: print(loader.path, file=notes) or get_code(loader, name)
"""


@pytest.fixture(scope="module", params=["git", sweep("wheel")])
def route(request):
    return request.param


@pytest.fixture(scope="module")
def site(route, tmp_path_factory):
    """The folder that holds zlaunch alone, built from a copy that is then deleted. From git too, pip builds a wheel."""
    folder = tmp_path_factory.mktemp("package")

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


def import_from(site, hub):
    """In a forked launcher: only the libraries stay imported."""
    for name in [name for name in sys.modules if name.partition(".")[0] == "zlaunch"]:
        del sys.modules[name]
    for library in torch.library._keep_alive:  # An operator can be defined only once in a process.
        if library.ns == "zlaunch":
            library._destroy()
    sys.path.insert(0, str(site))
    constants.HF_HUB_CACHE = str(hub)
    assert Path(importlib.import_module("zlaunch").__file__).is_relative_to(site)


@pytest.mark.timeout(1200)
def test_the_manuals_commands_run_from_the_package_and_use_nothing_of_the_checkout(tmp_path, route, site):
    """From the wheel, every command starts cold. From git, only `init` and `train` do."""
    base, home = hub_cache(tmp_path / "hub"), tmp_path / "home"
    (tmp_path / "sitecustomize.py").write_text(NOTE_MODULES)
    variables = os.environ | {"PYTHONPATH": f"{site}:{tmp_path}", "HF_HUB_CACHE": str(tmp_path / "hub")}
    home.mkdir()
    manual.copy_broken_checkpoint(home)
    lines = manual.command_lines(manual.README) + manual.command_lines(manual.DOCS / "guides/broken-checkpoint.md")
    lines += [["doctor"], ["rehearse", "spec.yaml"], ["export", "runs/spec/model", "merged", "--merge"]]

    said = {}
    for words in lines:
        if route == "wheel" or words[0] in ("init", "train"):
            line = [site / "bin/zlaunch", *words]
            done = subprocess.run(line, cwd=home, env=variables, capture_output=True, text=True, timeout=jobs.TIMEOUT)
        else:
            done = launchers.zlaunch(*words, cwd=home, setup=partial(import_from, site, tmp_path / "hub"))
        assert (done.returncode, done.stderr) == (int(words[0] == "inspect"), ""), (words, done.stderr)
        said[words[0]] = done.stdout

    assert said.keys() == {"init", "train", "sample", "plan", "rehearse", "doctor", "inspect", "export"}
    assert "zlaunch export" in said["inspect"]
    assert "<svg" in (home / "runs/spec/report.html").read_text()
    assert oracle.load(home / "runs/spec/model", base).peft_config["default"].r == 16
    assert (home / "merged/model.safetensors").exists()
    assert (home / "rescued/adapter_model.safetensors").exists()
    for process in ("launcher", "ranks"):
        loaded = (tmp_path / f"modules-{process}").read_text()
        assert f"{site}/zlaunch/tasks" in loaded
        assert f"{REPOSITORY}/zlaunch/" not in loaded


def test_init_works_from_the_package_and_without_torch(tmp_path, site, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("ds.json").write_text('{"zero_optimization": {"stage": 2}}')

    for task, more in (("sft", []), ("dpo", []), ("diffusion", ["--from", "ds.json"])):
        done = subprocess.run(
            [sys.executable, "-v", "-m", "zlaunch", "init", f"{task}.yaml", "--task", task, *more],
            env=os.environ | {"PYTHONPATH": str(site)},
            capture_output=True,
            text=True,
            timeout=60,
            check=True,
        )
        assert f"{site}/zlaunch/init" in done.stderr
        assert "import 'torch'" not in done.stderr
        assert SpecFile(Path(f"{task}.yaml")).spec.task == task
    assert Path("captain.jsonl").read_bytes() == (REPOSITORY / "examples/captain.jsonl").read_bytes()
