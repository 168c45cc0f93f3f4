"""A plan's sample of large data, against all of its rows."""

import csv
import json

import datasets
import pytest

from tests.support import jobs, pipelines, tiny
from zlaunch.data import subsample
from zlaunch.data.images import splits
from zlaunch.data.mixture import open_mixture
from zlaunch.data.readers import files
from zlaunch.data.text.cache import text_header
from zlaunch.data.text.layouts import Columns
from zlaunch.errors import UsageError
from zlaunch.job.plan import Planner
from zlaunch.spec.schema import DataSpec

ROWS = tiny.rows(3001)
ROWS[1234] = {"prompt": "long", "completion": "x" * 300}
TOKENS = [2 + len(row["prompt"] + row["completion"]) for row in ROWS]


@pytest.fixture(autouse=True)
def small_samples(monkeypatch):
    monkeypatch.setattr(subsample, "SUBSAMPLE_CHARACTERS", 20_000)


def saved(folder, form):
    path = folder / f"rows.{form}"
    if form == "jsonl":  # as Windows saves it
        path.write_bytes("".join(f"{json.dumps(row)}\r\n\r\n" for row in ROWS).encode("utf-8-sig"))
    elif form == "json":
        path.write_text(json.dumps(ROWS))
    elif form == "csv":
        with path.open("w", newline="") as file:
            csv.writer(file, delimiter=";").writerows([["Prompt", "Completion"], *(row.values() for row in ROWS)])
    elif form == "parquet":
        datasets.Dataset.from_list(ROWS).to_parquet(path, batch_size=100)
    elif form == "saved":
        datasets.Dataset.from_list(ROWS).save_to_disk(path)
    else:
        tiny.save_rows(folder / "a.jsonl", ROWS[:50])
        tiny.save_rows(folder / "b.jsonl", ROWS[50:])
        return folder / "*.jsonl"
    return path


@pytest.mark.parametrize("form", ["jsonl", "json", "csv", "parquet", "saved", "several"])
def test_a_sample_gives_the_exact_steps_and_about_the_lengths(tmp_path, llama, form):
    forecast = Planner(jobs.write_spec(tmp_path, llama, saved(tmp_path, form))).forecast()

    sizes = forecast.task.examples.sizes
    assert (len(sizes), forecast.plan.steps) == (3001, 751)
    assert sizes.mean() == pytest.approx(sum(TOKENS) / 3001, rel=0.1)
    assert sizes.max() == max(TOKENS) or form in ("parquet", "saved")  # which are not read through
    assert any("of 3,001 rows were tokenized" in note for note in forecast.notes)


def test_a_file_too_large_to_read_is_counted_by_its_size(tmp_path, llama, monkeypatch):
    monkeypatch.setattr(subsample, "SCANNED_BYTES", 1000)
    forecast = Planner(jobs.write_spec(tmp_path, llama, tiny.save_rows(tmp_path / "rows.jsonl", ROWS))).forecast()

    assert len(forecast.task.examples) == pytest.approx(3001, rel=0.03)
    assert any("of about " in note for note in forecast.notes)


@pytest.mark.parametrize("form", ["csv", "json", "saved", "parquet"])
def test_other_formats_are_not_read_through_either(tmp_path, llama, monkeypatch, form):
    monkeypatch.setattr(subsample, "SCANNED_BYTES", 50_000)
    monkeypatch.setattr(files, "CHUNK_CHARACTERS", 100)
    forecast = Planner(jobs.write_spec(tmp_path, llama, saved(tmp_path, form))).forecast()

    assert len(forecast.task.examples) == pytest.approx(3001, rel=0.25 if form in ("csv", "json") else 0)


@pytest.mark.parametrize("scanned_bytes", [1000, 10**9])
def test_many_documents_do_not_each_give_a_row(tmp_path, monkeypatch, scanned_bytes):
    monkeypatch.setattr(subsample, "SCANNED_BYTES", scanned_bytes)
    for number in range(300):
        (tmp_path / f"{number}.txt").write_text("word " * 400)
    opener = subsample.SubsampleOpener(text_header(Columns({})))
    (part,) = open_mixture(DataSpec(path=[str(tmp_path)]), opener).training
    samples = [one.subsample for one in opener.combined(part.sources)]

    assert sum(sample.total for sample in samples) == 300
    assert sum(len(sample.rows) for sample in samples) <= 11


def test_lines_that_end_in_cr_alone_are_counted(tmp_path, llama):
    (rows := tmp_path / "rows.jsonl").write_bytes(b'{"text": "a line"}\r' * 3001)

    assert len(Planner(jobs.write_spec(tmp_path, llama, rows)).forecast().task.examples) == 3001


def test_small_data_is_not_sampled(tmp_path, llama, data):
    assert Planner(jobs.write_spec(tmp_path, llama, data)).forecast().notes == []


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "has no rows"),
        (b"{oops\n" * 9000, r"rows.jsonl:1: this is not valid JSON"),
        (b'{"text": "a"}\n' * 5000 + b'{"text": "caf\xe9"}\n', "rows.jsonl:5001: this line is not UTF-8"),
        ('{"text": "a"}\n'.encode("utf-16-le") * 9000, "not UTF-8"),
    ],
    ids=["empty", "broken", "one byte", "utf-16"],
)
def test_a_bad_file_gets_trains_message(tmp_path, llama, content, message):
    (tmp_path / "rows.jsonl").write_bytes(content)
    with pytest.raises(UsageError, match=message):
        Planner(jobs.write_spec(tmp_path, llama, tmp_path / "rows.jsonl")).forecast()


@pytest.mark.parametrize("form", ["folder", "parquet"])
def test_only_some_images_are_opened(tmp_path, pipeline_of, monkeypatch, form):
    monkeypatch.setattr(splits, "SUBSAMPLE_IMAGES", 4)
    rows = pipelines.save_images(data := tmp_path / "images", [(16, 16)] * 23)
    if form == "parquet":
        table = datasets.Dataset.from_dict({"image": [one for one, _ in rows], "text": [text for _, text in rows]})
        table.to_parquet(data := tmp_path / "images.parquet")
    spec = pipelines.write_spec(tmp_path, pipeline_of("sd"), data, data_keys={"eval": 0.1})
    forecast = Planner(spec).forecast()

    assert (forecast.task.counts["train"], forecast.task.counts["held_out"]) == (21, 2)
    assert any("Only 4 of the 23 images" in note for note in forecast.notes)
