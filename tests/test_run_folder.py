import shutil
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from tests.support import jobs
from zlaunch.errors import UsageError
from zlaunch.plan.plan import Plan
from zlaunch.run_folder import RunFolder


def claim(path):
    with RunFolder(path).claimed():
        pass


def test_a_folder_with_other_files_is_left_untouched_even_by_restart(tmp_path):
    (tmp_path / "summary.json").write_text("mine")

    assert RunFolder(tmp_path).move_aside() is None
    with pytest.raises(UsageError, match=r"did not write \(summary.json\)"):
        claim(tmp_path)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("summary.json", "mine")]


def test_an_output_that_cannot_be_made_is_refused(tmp_path):
    (tmp_path / "file").touch()
    for path in (tmp_path / "file", tmp_path / "file/run"):
        with pytest.raises(UsageError, match="can't write to"):
            claim(path)


def test_restart_moves_each_earlier_run_aside(tmp_path):
    run = RunFolder(tmp_path / "run")
    for number in (1, 2):
        claim(run.path)
        run.model.mkdir()
        assert run.move_aside() == tmp_path / f"run.old-{number}"
        assert (tmp_path / f"run.old-{number}/model").exists()


def test_a_result_with_no_checkpoint_is_never_replaced(tmp_path, llama, data):
    spec = jobs.write_spec(tmp_path, llama, data)
    jobs.prepared(spec)[0].model.mkdir()
    with pytest.raises(UsageError, match=r"no whole checkpoint.*--restart"):
        jobs.prepared(spec)


def test_a_run_that_saved_nothing_is_begun_anew_and_what_may_matter_is_kept(tmp_path, llama, data):
    spec = jobs.write_spec(tmp_path, llama, data)
    run = jobs.prepared(spec)[0]
    run.metrics.write_text('{"step": 1}\n')
    kept = ["model.partial/model.safetensors", "samples/step-5/pytorch_lora_weights.safetensors"]
    for path in (*kept, "logs/rank-0.error.json", "logs/mine.txt", "samples/step-0.jsonl"):
        (run.path / path).parent.mkdir(parents=True, exist_ok=True)
        (run.path / path).touch()
    jobs.prepared(spec, "train.learning_rate=0.5")

    assert run.metrics.read_text() == ""
    assert sorted(path.name for path in run.logs.iterdir()) == ["job.json", "mine.txt"]
    assert not any(run.samples.iterdir())
    assert all((run.path / "earlier/1" / path).exists() for path in kept)


def test_a_newer_releases_folder_is_refused(tmp_path):
    (tmp_path / ".zlaunch").write_text('{"format_version": 2}')
    with pytest.raises(UsageError, match="Upgrade zlaunch"):
        claim(tmp_path)


def test_two_runs_cannot_share_a_folder(tmp_path):
    with RunFolder(tmp_path).claimed():
        for second in (claim, lambda path: RunFolder(path).move_aside()):
            with pytest.raises(UsageError, match="another run is using"):
                second(tmp_path)


@pytest.mark.parametrize(("free", "fits"), [(2.9, False), (3.1, True)])
def test_the_disk_must_hold_one_more_checkpoint_than_is_kept(tmp_path, llama, data, monkeypatch, free, fits):
    """The result is written after the pruning, into the room that this makes."""
    monkeypatch.setattr(Plan, "checkpoint_bytes", 10**9)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=free * 10**9))
    spec = jobs.write_spec(tmp_path, llama, data, train={"steps": 9}, checkpoint={"every": 1, "keep": 2})
    with nullcontext() if fits else pytest.raises(UsageError, match=r"needs 3\.00 GB"):
        jobs.prepared(spec)


def test_too_little_disk_is_found_out_before_training(tmp_path, llama, data, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(UsageError, match="the result needs"):
        jobs.prepared(jobs.write_spec(tmp_path, llama, data))
