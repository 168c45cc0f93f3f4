"""Which installed versions zlaunch accepts, by the ranges in pyproject.toml, and what it says of the others."""

import re

import pytest
import torch
from packaging.requirements import Requirement

from tests.versions.run import OLDEST, PROJECT, REPOSITORY
from zlaunch.advice import advice
from zlaunch.compat.versions import check_versions
from zlaunch.errors import ZlaunchError


@pytest.fixture
def pretend(tmp_path, monkeypatch):
    """Writes only a package's metadata, which is found before that of the real one."""

    def write(name, version, requirements=()):
        folder = tmp_path / name / f"{name}-{version}.dist-info"
        folder.mkdir(parents=True)
        lines = [f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {one}" for one in requirements)]
        (folder / "METADATA").write_text("\n".join(lines))
        monkeypatch.syspath_prepend(folder.parent)

    write("zlaunch", "1", PROJECT["dependencies"])
    return write


def refusal():
    with pytest.raises(ZlaunchError) as caught:
        check_versions()
    return str(caught.value)


@pytest.mark.parametrize("version", ["2.11.0+cu128", "2.16.0", "2.17.0.dev20270101+cu132", "3.0.0"])
def test_a_torch_that_works_is_neither_refused_nor_suspected(pretend, version):
    pretend("torch", version)
    check_versions()
    assert advice("KeyError: 'x'") == ""


def test_an_old_torch_is_refused_with_the_cause_and_kept_out_of_the_pip_command(pretend):
    pretend("torch", "2.10.0+cu128")
    pretend("peft", "0.1.0")
    said = refusal()
    assert "torch 2.10.0+cu128. It needs torch>=2.11, for its variable-length attention" in said
    assert re.findall(r"pip install '(\w+)\S*$", said, re.MULTILINE) == ["peft"]


def test_a_newer_torch_is_refused_for_a_private_name_that_is_gone(pretend, monkeypatch):
    pretend("torch", "2.99.0")
    monkeypatch.delattr(torch._C, "_current_graph_task_id")
    assert "torch 2.99.0, which no longer has torch._C._current_graph_task_id." in refusal()


def test_the_development_pins_are_within_the_ranges_and_every_range_has_a_lower_bound():
    lines = (REPOSITORY / "requirements-dev.txt").read_text().lower().replace("_", "-").splitlines()
    pins = dict(line.split("==") for line in lines if not line.startswith("#"))
    for requirement in map(Requirement, PROJECT["dependencies"]):
        assert pins[requirement.name] in requirement.specifier
        assert requirement.marker or requirement.name in OLDEST
