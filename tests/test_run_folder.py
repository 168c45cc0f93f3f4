import shutil
from types import SimpleNamespace

import pytest

from tests.support import jobs
from zlaunch.errors import UsageError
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


@pytest.mark.parametrize("result", ["model", "merged", "model.partial"])
def test_a_result_is_never_replaced_and_restart_moves_it_aside(tmp_path, result):
    run = RunFolder(tmp_path / "run")
    for number in (1, 2):
        claim(run.path)
        (run.path / result).mkdir()
        with pytest.raises(UsageError, match="--restart"):
            claim(run.path)
        assert run.move_aside() == tmp_path / f"run.old-{number}"
        assert (tmp_path / f"run.old-{number}" / result).exists()


def test_a_run_without_a_result_is_begun_anew_and_keeps_the_users_files(tmp_path):
    run = RunFolder(tmp_path)
    claim(tmp_path)
    for path in (run.metrics, run.rank_error(0), run.logs / "mine.txt"):
        path.touch()
    claim(tmp_path)

    assert not run.metrics.exists()
    assert [path.name for path in run.logs.iterdir()] == ["mine.txt"]


def test_two_runs_cannot_share_a_folder(tmp_path):
    with RunFolder(tmp_path).claimed():
        for second in (claim, lambda path: RunFolder(path).move_aside()):
            with pytest.raises(UsageError, match="another run is using"):
                second(tmp_path)


def test_too_little_disk_is_found_out_before_training(tmp_path, llama, data, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(UsageError, match="the result needs"):
        jobs.prepared(jobs.write_spec(tmp_path, llama, data))
