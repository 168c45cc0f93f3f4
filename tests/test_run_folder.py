"""zlaunch changes only what it wrote in `output`, and one job at a time holds that folder."""

import errno
import os
import shutil
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support import jobs
from tests.support.files import contents
from zlaunch.errors import UsageError, ZlaunchError
from zlaunch.plan.plan import Plan
from zlaunch.run.folder import RunFolder
from zlaunch.spec import SpecFile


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


def test_restart_moves_each_stored_run_aside(tmp_path):
    run = RunFolder(tmp_path / "run")
    for number in (1, 2):
        claim(run.path)
        run.model.mkdir()
        assert run.move_aside() == tmp_path / f"run.old-{number}"
        assert (tmp_path / f"run.old-{number}/model").exists()


def test_a_result_with_no_checkpoint_is_never_replaced(tmp_path, llama, data):
    spec = jobs.write_spec(tmp_path, llama, data)
    (model := jobs.prepared(spec)[0].model).mkdir()
    (model / "model.safetensors").touch()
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


@pytest.mark.parametrize("text", ['{"spec": {}, "steps": 3}', "[1]", "not JSON"])
def test_another_programs_run_json_does_not_make_a_run(tmp_path, text):
    (tmp_path / "config").mkdir()
    (tmp_path / "config/run.json").write_text(text)
    before = contents(tmp_path)

    assert RunFolder(tmp_path).move_aside() is None
    with pytest.raises(UsageError, match=r"did not write \(config\)"):
        claim(tmp_path)
    assert contents(tmp_path) == before


def test_a_folder_with_only_clutter_is_empty(tmp_path):
    (tmp_path / "lost+found").mkdir()
    for name in (".gitkeep", ".DS_Store"):
        (tmp_path / name).touch()
    claim(tmp_path)

    assert RunFolder(tmp_path).contents() == [".zlaunch", "config", "logs"]


def test_restart_on_a_mount_point_moves_the_run_aside_within_it(tmp_path, monkeypatch):
    def busy(*_):
        raise OSError(errno.EBUSY, os.strerror(errno.EBUSY))

    monkeypatch.setattr(Path, "rename", busy)
    run = RunFolder(tmp_path / "disk")
    (run.path / "lost+found").mkdir(parents=True)
    for number in (1, 2):
        claim(run.path)
        run.checkpoint(number).mkdir(parents=True)
        aside = RunFolder(run.move_aside())

        assert (aside.path, aside.is_run, aside.saved_steps()) == (run.path / f"disk.old-{number}", True, [number])
    assert sorted(path.name for path in run.path.iterdir()) == [".zlaunch", "disk.old-1", "disk.old-2", "lost+found"]


@pytest.mark.parametrize("name", ["checkpoints", "model", "checkpoints/step-5"])
def test_a_dangling_link_is_refused_at_the_start(tmp_path, name):
    claim(run := tmp_path / "run")
    (run / name).parent.mkdir(exist_ok=True)
    (run / name).symlink_to(tmp_path / "unmounted")
    with pytest.raises(UsageError, match=f"{name} is a link to .*unmounted, which is not there"):
        claim(run)

    (tmp_path / "unmounted").mkdir()
    claim(run)


def test_a_folder_that_is_gone_or_taken_is_noticed(tmp_path):
    run = RunFolder(tmp_path / "run")
    with run.claimed():
        (run.path / ".zlaunch").unlink()
        assert not run.is_lost
        shutil.rmtree(run.path)
        assert (run.is_lost, run.is_taken) == (True, False)
        claim(run.path)
        with pytest.raises(ZlaunchError, match="another job has begun there"):
            run.check_is_ours()


def test_variables_in_a_path_are_expanded_or_refused(tmp_path, llama, data, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SCRATCH", str(tmp_path))
    monkeypatch.setenv("EMPTY", "")
    spec = jobs.write_spec(tmp_path, llama, data)

    assert SpecFile(spec, ["output=$SCRATCH/run"]).spec.output == f"{tmp_path}/run"
    assert SpecFile(spec, ["output=/a${SCRATCH}b"]).spec.output == f"/a{tmp_path}b"
    for name in ("EMPTY", "NEVER_SET"):
        with pytest.raises(UsageError, match=rf"variable \${name}, which is not set"):
            SpecFile(spec, [f"output=${name}/run"])
    (tmp_path / "$SCRATCH/run").mkdir(parents=True)
    assert SpecFile(spec, ["output=$SCRATCH/run"]).spec.output == "$SCRATCH/run"


@pytest.mark.parametrize("key", ["output", "model", "data", "data.eval", "lora.init"])
def test_a_nul_in_a_path_is_named(tmp_path, llama, data, key):
    with pytest.raises(UsageError, match="which no path can have"):
        SpecFile(jobs.write_spec(tmp_path, llama, data), [rf'{key}="a/b\0c"'])
