"""Runs that an earlier release stored must resume, and export, in every later one."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.support import jobs
from tests.support.files import flip_a_bit, tensors_in
from tests.support.rescue import exported, problems
from zlaunch.errors import UsageError
from zlaunch.rescue.examine import report_on


@pytest.fixture(params=["format-1/sft", "format-1/diffusion"])
def stored(request, tmp_path, monkeypatch):
    monkeypatch.chdir(folder := shutil.copytree(Path(__file__).parent / request.param, tmp_path / "stored"))
    return folder


def test_a_stored_run_exports_and_resumes(stored):
    at_step_2 = tensors_in(exported(stored / "run/checkpoints/step-2", stored / "out", base=stored / "base"))
    torch.testing.assert_close(at_step_2, load_file(stored / "at-step-2.safetensors"), atol=0, rtol=0)
    places = [f"{key}={stored / name}" for key, name in (("output", "run"), ("model", "base"), ("data", "data"))]
    job = jobs.forked(stored / "spec.yaml", *places, "launch.processes=2")

    assert (job.summary["resumed_from"], job.column("step")) == (2, [1, 2, 3, 4])
    expected = load_file(stored / "at-step-4.safetensors")
    torch.testing.assert_close(tensors_in(job.output / "model"), expected, atol=1e-4, rtol=0)


def test_a_stored_run_of_a_custom_task_exports_and_resumes(tmp_path, monkeypatch):
    monkeypatch.chdir(stored := shutil.copytree(Path(__file__).parent / "format-1/own", tmp_path / "stored"))
    at_step_2 = tensors_in(exported(stored / "run/checkpoints/step-2", stored / "out", base=stored / "base"))
    torch.testing.assert_close(at_step_2, load_file("at-step-2.safetensors"), atol=0, rtol=0)
    job = jobs.forked(stored / "spec.yaml", "train.steps=4", "launch.processes=2")

    assert (job.summary["resumed_from"], job.column("step")) == (2, [1, 2, 3, 4])
    torch.testing.assert_close(tensors_in(job.output / "model"), load_file("at-step-4.safetensors"), atol=1e-4, rtol=0)


def test_inspect_knows_an_unfinished_run_and_each_damage_to_it(stored):
    checkpoint, manifest = stored / "run/checkpoints/step-2", stored / "run/checkpoints/step-2/manifest.json"
    assert (report_on(stored / "run")["what"], problems(stored / "run")) == ("a zlaunch run that has not finished", "")
    with pytest.raises(UsageError, match="is not the model that this checkpoint was trained on"):
        flip_a_bit(max((stored / "base").rglob("*.safetensors")), at=-4)
        exported(checkpoint, stored / "out", base=stored / "base")

    (checkpoint / "exp_avg-2.safetensors").unlink()
    assert ("exp_avg-2.safetensors is missing" in problems(checkpoint), report_on(checkpoint)["recoverable"]) == (
        True,
        True,
    )
    manifest.write_text(manifest.read_text().replace('"updates": 2', '"updates": 3'))
    assert "manifest.json does not match its checksum" in problems(stored / "run")
    assert not report_on(checkpoint)["recoverable"]
    manifest.write_text(manifest.read_text().replace('"format_version": 1', '"format_version": 2'))
    with pytest.raises(UsageError, match="Upgrade zlaunch"):
        report_on(checkpoint)
