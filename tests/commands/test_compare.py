"""`zlaunch compare`, on real runs."""

import json
import shutil

import numpy as np
import pytest

from tests.support import jobs, launchers, pages, tiny, wan
from zlaunch.ui.compare import Comparison

RATES = {"slow": 0.01, "<b>fast": 3.0}


@pytest.fixture(scope="module")
def runs(tmp_path_factory, llama, data):
    home = tmp_path_factory.mktemp("sweep")
    validation = tiny.save_rows(home / "validation.jsonl", tiny.rows(3, seed=5))
    spec = jobs.write_spec(home, llama, data, 1, data_keys={"eval": str(validation)}, eval={"every": 1})
    for name, rate in RATES.items():
        jobs.forked(spec, f"output={home / name}", f"train.learning_rate={rate}", "train.steps=5")
    return home


def page_at(path):
    return pages.read(shutil.move(path, path.with_name("report.html")).parent)


def test_the_table_and_the_plots_have_each_runs_own_figures(runs, tmp_path):
    done = launchers.zlaunch("compare", *RATES, "spec.yaml", "--json", "--out", tmp_path / "runs.html", cwd=runs)

    assert done.returncode == 0
    assert "Left out, since no run is recorded there: spec.yaml." in done.stderr
    assert "same tokens" not in done.stderr
    page = page_at(tmp_path / "runs.html")
    assert [row.all("td")[0].text for row in page.all("tr")[1:]] == list(RATES)
    for index, (row, (name, rate)) in enumerate(zip(json.loads(done.stdout), RATES.items(), strict=True)):
        job = jobs.Job(runs / name)
        losses = job.column("eval_loss")
        assert row["settings"] == {"train.learning_rate": rate}
        assert (row["run"], row["status"], row["steps"]) == (name, "finished", 5)
        assert (row["loss"], row["eval_loss"]) == (job.column("loss")[-1], losses[-1])
        assert (row["best_eval_loss"], row["best_step"]) == (min(losses), np.argmin(losses) + 1)
        assert row["seconds"] == pytest.approx(sum(job.column("seconds")))
        for chart, values in {
            "eval_loss": [job.summary["eval_loss_before"], *losses],
            "loss": job.column("loss"),
        }.items():
            assert pages.plotted(page, chart, f"line c{index}")[1] == pytest.approx(values, rel=0.01)


def test_many_runs_some_unfinished_or_on_other_data(runs, tmp_path):
    names = [f"run-{number:02}" for number in range(12)]
    for name in names:
        shutil.copytree(runs / "slow", tmp_path / name)
    record = json.loads((tmp_path / "run-00/config/run.json").read_text())
    record["spec"]["data"]["system"] = "Be\nbrief.\x1b[2J"
    (tmp_path / "run-00/config/run.json").write_text(json.dumps(record))
    (tmp_path / "run-00/metrics.jsonl").write_text('{"step": 1, "loss": null, "seconds": 1}\n{"step": 2, "lo')
    (tmp_path / "run-00/summary.json").write_text('{"status": "running"}')

    done = launchers.zlaunch("compare", *names, cwd=tmp_path)

    header, first, *others = done.stdout.splitlines()
    assert header.split()[:6] == ["run", "status", "steps", "loss", "validation", "best"]
    assert first.split() == ["run-00", "running", "1", "NaN", "0:00:01", r"data.system=Be\nbrief.\x1b[2J"]
    assert len(others) == 11
    assert "The runs differ in data.system, so their losses may not be of the same tokens." in done.stderr
    assert len(page_at(tmp_path / "compare.html").all("span", class_="key")) == 10


def test_losses_of_another_kind_are_noted_and_other_tasks_keys_are_left_out(runs, tmp_path):
    def copied(name, **train):
        record = shutil.copytree(runs / "slow", tmp_path / name) / "config/run.json"
        values = json.loads(record.read_text())
        values["spec"] |= {"task": "dpo", "train": values["spec"]["train"] | {"beta": 0.1} | train}
        record.write_text(json.dumps(values))
        return tmp_path / name

    sigmoid = copied("sigmoid", loss="sigmoid")

    (note,) = Comparison([sigmoid, copied("ipo", loss="ipo")]).notes
    assert note == "The runs differ in train.loss, train.label_smoothing, so their losses are not measured alike."
    assert Comparison([sigmoid, copied("adam", loss="sigmoid", betas=[0.8, 0.9])]).notes == []
    assert [row.settings for row in Comparison([sigmoid, runs / "slow"]).rows] == [{"task": "dpo"}, {"task": "sft"}]


def test_it_replaces_only_its_own_page(runs, tmp_path):
    (tmp_path / "compare.html").write_text("mine")

    refused = launchers.zlaunch("compare", runs / "slow", cwd=tmp_path)

    assert (refused.returncode, (tmp_path / "compare.html").read_text()) == (2, "mine")
    assert "No run is recorded in nowhere." in launchers.zlaunch("compare", "nowhere", cwd=tmp_path).stderr


@pytest.mark.sweep
def test_video_runs_are_compared_and_other_timesteps_are_noted(tmp_path):
    wan.save_clips(tmp_path / "data", "wan22", count=2)
    spec = wan.write_spec(tmp_path, wan.save(tmp_path / "base", "wan22"), tmp_path / "data", 1, train={"steps": 2})
    settings = ["train.learning_rate=0.1", "train.learning_rate=0.2", "train.timestep_shift=12"]
    both, faster, shifted, low = (
        jobs.forked(spec, f"output={tmp_path / str(number)}", setting)
        for number, setting in enumerate([*settings, "train.components=transformer_2"])
    )

    alike = Comparison([both.output, faster.output])
    assert (alike.notes, [row.loss for row in alike.rows]) == ([], [one.column("loss")[-1] for one in (both, faster)])
    for other, key in ((shifted, "train.timestep_shift"), (low, "train.components")):
        (note,) = Comparison([both.output, other.output]).notes
        assert note == f"The runs differ in {key}, so their losses are not of the same noise."
