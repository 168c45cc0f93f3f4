"""Which rows a step takes, at which rate, and after which steps a run evaluates and saves."""

import itertools
import math
from fractions import Fraction

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from tests.support import faults, jobs, launchers, oracle, tiny
from tests.support.sweeps import sweep
from zlaunch.data.batches import Examples
from zlaunch.data.timetable import Timetable
from zlaunch.errors import UsageError
from zlaunch.spec import Spec, SpecFile
from zlaunch.spec.schema import TrainSpec
from zlaunch.training.schedule import learning_rate


def timetable(sizes, shuffle=True, validation_rows=0, sections=None, **train):
    spec = Spec(task="sft", output="run", train=train, data={"shuffle": shuffle}, **sections or {})
    return Timetable(spec, Examples(None, np.array(sizes), np.ones(len(sizes))), validation_rows)


def filled(sizes, most, epoch, shuffle=True):
    """An epoch's steps, a row at a time."""
    steps = []
    for row in np.random.RandomState([0, epoch]).permutation(len(sizes)).tolist() if shuffle else range(len(sizes)):
        if not steps or sum(sizes[taken] for taken in [*steps[-1], row]) > most:
            steps.append([])
        steps[-1].append(row)
    return steps


def rates_of(name, steps, ratio, peak=1.0, **options):
    optimizer = torch.optim.SGD([torch.zeros(1)], peak)
    warmup = math.ceil(steps * ratio)  # as `TrainingArguments.get_warmup_steps`
    factor = transformers.get_scheduler(name, optimizer, warmup, steps, options).lr_lambdas[0]
    return [peak * factor(step) for step in range(steps)]


@given(st.integers(1, 200), st.sampled_from([0, 0.03, 0.07, 0.5, 1]), st.sampled_from([0, 0.1, 0.9]))
def test_the_rates_are_those_of_transformers(steps, ratio, floor):
    for schedule, expected in {
        "cosine": rates_of("cosine_with_min_lr", steps, ratio, min_lr_rate=floor),
        "linear": rates_of("polynomial", steps, ratio, lr_end=floor, power=1),
    }.items():
        train = TrainSpec(schedule=schedule, learning_rate=1, warmup_ratio=ratio, min_lr_ratio=floor)
        assert [learning_rate(train, steps, step) for step in range(steps)] == pytest.approx(expected, abs=1e-12)


@given(st.lists(st.integers(1, 60), min_size=1, max_size=30), st.integers(1, 200), st.booleans())
def test_a_step_takes_the_rows_that_fit_and_epochs_end_where_their_rows_do(sizes, most, shuffle):
    table = timetable(sizes, shuffle, batch_tokens=most, epochs=2.5)
    first, second, third = (filled(sizes, most, epoch, shuffle) for epoch in range(3))

    assert [rows.tolist() for _, rows in table.rows()] == first + second + third[: math.ceil(len(third) / 2)]
    ends = [step for step in range(1, table.steps) if table.is_due("epoch", step)]
    assert ends == [len(first), len(first) + len(second)]


@given(st.integers(1, 12), st.integers(1, 60), st.sampled_from(["0.1", "0.5", "1", "1.5", "2"]), st.integers(0, 60))
def test_an_interval_in_epochs_does_not_drift(per_epoch, steps, epochs, start):
    table = timetable([1] * per_epoch, batch_size=1, steps=steps)
    ends = {math.ceil(number * Fraction(epochs) * per_epoch) for number in range(1, 601)}
    due = [step for step in range(1, steps + 1) if table.is_due(f"{epochs} epochs", step)]

    assert due == sorted(end for end in ends if end <= steps)
    assert table.times_due(f"{epochs} epochs", start) == sum(step > start for step in {*due, steps})


@pytest.mark.parametrize("steps", [1, 7, 11, 137, 5000])
def test_auto_evaluates_ten_times(steps):
    table = timetable([1], steps=steps)
    due = [step for step in range(1, steps + 1) if table.is_due("auto", step)]

    assert (len(due), due[-1]) == (min(10, steps), steps)
    assert np.ptp(np.diff([0, *due])) <= 1


@pytest.mark.parametrize(
    ("steps", "validation_rows", "sections", "times"),
    [
        (20, 500, {}, 10),
        (1000, 1600, {}, 10),
        (1000, 4000, {}, 4),
        (100, 50_000, {}, 1),
        (100, 50_000, {"eval": {"patience": 2}}, 10),
        (100, 50_000, {"export": {"select": "best"}}, 10),
    ],
)
def test_auto_evaluates_no_more_rows_than_train_for_a_curve_alone(steps, validation_rows, sections, times):
    table = timetable([1] * 32, True, validation_rows, sections, steps=steps, batch_size=16)

    assert sum(table.is_due("auto", step) for step in range(1, steps + 1)) == times


def test_more_epochs_than_can_be_counted_are_refused():
    assert timetable([3, 4, 5], batch_tokens=7, steps=10**9).steps == 10**9
    with pytest.raises(UsageError, match="at most 1,000 epochs"):
        timetable([3, 4, 5], batch_tokens=7, epochs=10**9).times_due(1, 0)


@pytest.mark.parametrize(("first", "then", "packing"), [(3, 1, True), sweep(1, 3, False)])
def test_batches_of_tokens_train_as_the_plain_loop_does_across_a_resume(tmp_path, llama, first, then, packing):
    rows = tiny.rows(11)
    sizes = [len(row["prompt"] + row["completion"]) + 2 for row in rows]  # a token a byte, with BOS and EOS
    validation = tiny.save_rows(tmp_path / "validation.jsonl", tiny.rows(2, seed=1))
    spec = jobs.write_spec(
        tmp_path, llama, tiny.save_rows(tmp_path / "rows.jsonl", rows), first,
        data_keys={"shuffle": True, "eval": str(validation)},
        train={"epochs": 2, "schedule": "cosine", "warmup_ratio": 0.2, "min_lr_ratio": 0.25, "packing": packing},
        checkpoint={"every": "epoch", "keep": "all"}, eval={"every": "epoch", "max_new_tokens": 1},
    )  # fmt: skip
    epochs = [filled(sizes, 100, epoch) for epoch in range(2)]
    batches = [[rows[row] for row in step] for step in itertools.chain(*epochs)]
    error = jobs.failure(spec, "train.batch_tokens=100", work=faults.at_call(faults.STEP, len(batches), faults.kill))
    stored = tmp_path / "run/config/spec.yaml"
    for change in ("train.batch_tokens=90", "train.warmup_ratio=0.3", "train.min_lr_ratio=0"):
        with pytest.raises(UsageError, match=f"(?s)`{change.partition('=')[0]}` was.*--accept-changes"):
            jobs.prepared(stored, change)
    job = jobs.forked(stored, f"launch.processes={then}")

    rates = rates_of("cosine_with_min_lr", len(batches), 0.2, peak=0.1, min_lr_rate=0.25)
    expected = oracle.train(llama, batches, rates, clip=1)
    oracle.assert_same_weights(oracle.load(job.output / "model"), expected.model)
    assert job.column("loss") == pytest.approx(expected.losses, rel=1e-4)
    assert len(set(job.column("rows"))) > 1
    ends = [len(epochs[0]), len(batches)]
    assert f"Step {ends[0]} of {ends[1]} is saved" in str(error)
    assert [line["step"] for line in job.metrics if "eval_loss" in line] == ends
    assert {path.name for path in (job.output / "checkpoints").iterdir()} == {f"step-{end}" for end in ends}
    assert "up to 100 tokens a step" in job.out


@pytest.mark.sweep
def test_checkpoints_by_epoch_need_no_validation_rows(tmp_path, llama, data):
    checkpoint = {"every": "1.5 epochs", "keep": "all"}
    job = jobs.forked(jobs.write_spec(tmp_path, llama, data, 1, train={"steps": 7}, checkpoint=checkpoint))

    assert sorted(path.name for path in (job.output / "checkpoints").iterdir()) == ["step-3", "step-6", "step-7"]


@pytest.mark.parametrize(
    ("train", "words"),
    [
        ({"batch_tokens": 9}, "both size a step"),
        ({"warmup_steps": 2, "warmup_ratio": 0.1}, "both set the warm-up"),
        ({"min_lr_ratio": 0.1}, "a constant rate never falls"),
    ],
)
def test_settings_that_clash_are_refused(tmp_path, llama, data, train, words):
    with pytest.raises(UsageError, match=words):
        SpecFile(jobs.write_spec(tmp_path, llama, data, train=train))


@pytest.mark.parametrize(
    "setting",
    [
        "checkpoint: {every: epoch}",
        sweep("export: {select: best}"),
        sweep("eval: {every: 2 epochs}"),
        sweep("eval: {patience: 2}"),
        sweep("train: {batch_tokens: 9}"),
    ],
)
def test_a_script_is_refused_what_needs_its_data(tmp_path, setting):
    (tmp_path / "spec.yaml").write_text(f"output: run\nlaunch: {{processes: 1, device: cpu}}\n{setting}\n")
    (tmp_path / "script.py").write_text("open('ran', 'w')")
    done = launchers.zlaunch("run", "spec.yaml", "script.py", cwd=tmp_path)

    section, name, _ = setting.replace("{", "").split(": ")
    assert (done.returncode, (tmp_path / "ran").exists()) == (2, False)
    assert f"`{section}.{name}`" in done.stderr
