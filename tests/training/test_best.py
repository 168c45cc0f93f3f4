"""`export.select: best` and `eval.patience`."""

import json
import math
import shutil
from functools import partial

import numpy as np
import pytest
import torch

from tests.support import faults, heads, jobs, launchers, oracle, pages, pipelines, tiny
from tests.support.files import flip_a_bit, tensors_in
from tests.support.sweeps import sweep
from zlaunch.errors import UsageError, ZlaunchError
from zlaunch.tensors.checkpoint import Checkpoint, RunRecord
from zlaunch.training.answers import rows_to_answer

# By step. Step 3 is the best until step 8, and the third evaluation in a row that does not beat it is step 6's.
LOSSES = [5.0, 4.0, 4.5, 2.5, 2.5, math.nan, 3.0, 9.0, 1.0, 2.0]


def with_those_losses(run, work=faults.train_rank):
    from zlaunch.training.loop import Loop

    Loop._validation_loss = lambda _loop, step: LOSSES[step]
    work(run)


def killed_in(step):
    return partial(with_those_losses, work=faults.at_call(faults.STEP, step, faults.kill))


@pytest.fixture
def write(tmp_path, llama, data):
    validation = tiny.save_rows(tmp_path / "validation.jsonl", tiny.rows(2, seed=1))
    return partial(
        jobs.write_spec, tmp_path, llama, data, ranks=1, data_keys={"eval": str(validation)}, train={"steps": 9},
        eval={"patience": 3, "max_new_tokens": 1}, export={"select": "best"}, checkpoint={"every": 1, "keep": 1},
    )  # fmt: skip


def weights_at(step, llama, rows):
    return oracle.train(llama, ([rows[:4], rows[4:]] * 5)[:step], [0.1] * step, clip=1).model.state_dict()


def assert_result_is(job, expected):
    torch.testing.assert_close(oracle.load(job.output / "model").state_dict(), expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize(("first", "then", "every"), [(3, 1, "1"), sweep(1, 3, "never"), sweep(1, 3, "2")])
def test_the_ema_of_the_best_step_is_saved_after_a_resume_on_other_ranks(write, llama, rows, first, then, every):
    train = {"steps": 9, "ema": 0.5, "ema_warmup": False}
    spec, every = write(ranks=first, train=train), f"checkpoint.every={every}"
    jobs.failure(spec, every, work=killed_in(6))
    job = jobs.forked(spec, every, f"launch.processes={then}", work=with_those_losses)

    steps = [weights_at(step, llama, rows) for step in range(4)]
    shares = (1 / 8, 1 / 8, 1 / 4, 1 / 2)
    assert_result_is(job, {key: sum(a * one[key] for a, one in zip(shares, steps, strict=True)) for key in steps[0]})
    assert job.column("step") == [1, 2, 3, 4, 5, 6]
    wanted = {"status": "finished", "steps": 6, "stopped_early": True, "exported_step": 3, "eval_loss": 2.5}
    assert wanted.items() <= job.summary.items()
    assert job.summary["loss"] == job.column("loss")[2]
    assert "Stopped early, after step 6" in job.out
    assert "The result is step 3" in job.out
    assert "Warning" not in job.out
    assert "exported_step: 3" in (job.output / "model/README.md").read_text()
    for steps in (9, 20):
        assert "This run is finished, after 6 steps" in jobs.prepared(spec, every, f"train.steps={steps}")[2]


@pytest.mark.sweep
def test_a_run_that_stopped_early_saves_another_step_or_trains_on(write, llama, rows):
    run = partial(jobs.forked, write(), work=with_those_losses)
    job = run("export.select=last", "eval.prompts=[a]")
    assert_result_is(job, weights_at(6, llama, rows))
    assert "The result is that step, and the best was step 3" in job.out
    # `auto` has evaluated every step, and sampled only the first and the last.
    assert sorted(path.name for path in (job.output / "samples").iterdir()) == ["step-0.jsonl", "step-6.jsonl"]

    assert_result_is(run(), weights_at(3, llama, rows))
    assert job.column("step") == [1, 2, 3, 4, 5, 6]

    assert_result_is(run("eval.patience=5"), weights_at(8, llama, rows))
    assert (job.summary["steps"], "stopped_early" in job.summary) == (9, False)


@pytest.mark.parametrize(("steps", "best", "keep"), [(7, 3, "all"), sweep(8, 8, 1)])
def test_under_never_no_checkpoint_is_left(write, llama, rows, steps, best, keep):
    spec = write(checkpoint={"every": "never", "keep": keep}, train={"steps": steps})
    job = jobs.forked(spec, "eval.patience=null", work=with_those_losses)

    assert_result_is(job, weights_at(best, llama, rows))
    assert not list(job.output.glob("logs/answers-*"))  # If they failed, the whole run would be lost.
    assert not list((job.output / "checkpoints").iterdir())


@pytest.mark.sweep
@pytest.mark.parametrize("is_gone", [False, True])
def test_a_damaged_best_checkpoint_is_found_before_training_on(write, tmp_path, is_gone):
    spec = write()
    jobs.failure(spec, work=killed_in(5))
    best = tmp_path / "run/checkpoints/step-3"
    shutil.rmtree(best) if is_gone else flip_a_bit(best / "weights-0.safetensors", at=-4)

    assert "step-3 is gone or damaged" in str(jobs.failure(spec, work=with_those_losses))
    assert jobs.Job(tmp_path / "run").column("step") == [1, 2, 3, 4]


@pytest.mark.sweep
def test_the_best_step_is_not_saved_without_the_ema_that_was_evaluated(write):
    spec = write(train={"steps": 9, "ema": 0.5})
    jobs.failure(spec, work=killed_in(5))

    with pytest.raises(ZlaunchError, match=r"step-3 was evaluated with train\.ema, which is now off"):
        jobs.forked(spec, "train.ema=null", work=with_those_losses, accept_changes=True)


@pytest.mark.parametrize("override", ["export.select=best", "eval.patience=2"])
def test_both_need_validation_rows(tmp_path, llama, data, override):
    with pytest.raises(UsageError, match="no validation rows") as refusal:
        jobs.prepared(jobs.write_spec(tmp_path, llama, data), override)
    assert refusal.value.key == override.partition("=")[0]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_report_of_a_run_that_overfits_shows_the_model_that_was_saved(tmp_path, llama, device):
    rows = tiny.rows(4)
    validation = [{"prompt": "red?", "completion": " fox <b>QZ#@!"}]
    spec = jobs.write_spec(
        tmp_path, llama, tiny.save_rows(tmp_path / "a.jsonl", rows), 2,
        data_keys={"eval": str(tiny.save_rows(tmp_path / "b.jsonl", validation))}, launch={"device": device},
        train={"steps": 20, "optimizer": "adamw", "learning_rate": 0.02, "precision": "fp32"},
        eval={"patience": 2, "max_new_tokens": 4}, export={"select": "best"},
    )  # fmt: skip
    job = launchers.command(spec, "train.batch_tokens=999")
    assert job.status == 0, job.err
    curve = {line["step"]: line["eval_loss"] for line in job.metrics if "eval_loss" in line}
    best = min(curve, key=curve.get)
    tokenizer, result = tiny.tokenizer(), oracle.load(job.output / "model")

    assert list(curve) == list(range(2, best + 5, 2))
    assert oracle.mean_loss(result, tokenizer, validation).item() == pytest.approx(curve[best], 1e-4)

    def answer(model):
        prompt = tokenizer("red?", return_tensors="pt").input_ids
        return tokenizer.decode(model.generate(prompt, max_new_tokens=4, do_sample=False)[0, prompt.shape[1] :])

    for when, model in (("before", oracle.load(llama)), ("after", result)):
        [row] = json.loads((job.output / f"logs/answers-{when}.json").read_text())["rows"]
        assert row["generated"] == answer(model)
    page = pages.read(job.output)
    sections = [section.attributes["id"] for section in page.all("section")]
    assert sections[sections.index("example") :][:3] == ["example", "held-out", "charts"]
    assert page.one(id="example").one("pre").verbatim == f"<s>{rows[0]['prompt']}{rows[0]['completion']}</s>"
    assert page.one("mark").verbatim == f"{rows[0]['completion']}</s>"
    held_out = page.one(id="held-out")
    assert [node.text for node in held_out.all("dt")] == ["expected", "before training", f"after step {best}"]
    assert [node.text for node in held_out.all("dd")][::2] == ["fox <b>QZ#@!", answer(result).strip() or "(no answer)"]
    assert f"at step {best}, from" in page.one(id="figures").text
    assert f"The result is step {best}" in page.one(id="saved-step").text


TASK = """
import torch, zlaunch

class Signs(zlaunch.CustomTask):
    measures = ("accuracy", "only_in_training")

    def models(self):
        self.net = torch.nn.Sequential(torch.nn.BatchNorm1d(1), torch.nn.Linear(1, 1))
        return {"net": self.net}

    def loss(self, batch, device):
        x = torch.tensor([[float(row["x"])] for row in batch.examples], device=device)
        y = self.net(torch.cat([x, 2 * x]))[: len(x)]
        batch.measured["accuracy"] = (x > 0).sum()
        if batch.step:
            batch.measured["only_in_training"] = x.sum()
        return (y - x).square().sum()
"""


def test_a_custom_task_gets_its_validation_measures_and_the_buffers_of_its_best_step(tmp_path):
    (tmp_path / "task.py").write_text(TASK)
    rows = tiny.save_rows(tmp_path / "rows.jsonl", [{"x": x} for x in range(-3, 5)])
    validation = tiny.save_rows(tmp_path / "validation.jsonl", [{"x": x} for x in (-1, 2, 3, 4)])
    spec = jobs.write_spec(
        tmp_path, "", rows, 3, task=f"{tmp_path}/task.py:Signs", model_keys=None, data_keys={"eval": str(validation)},
        train={"steps": 5, "micro_batch_size": 1}, export={"select": "best"}, checkpoint={"every": 1},
    )  # fmt: skip
    job = jobs.forked(spec, work=with_the_real_measures)
    saved = Checkpoint(job.output / "checkpoints/step-3").result()

    torch.testing.assert_close(tensors_in(job.output / "model"), {key.removeprefix("net."): one for key, one in saved})
    assert job.column("eval_accuracy") == pytest.approx([0.75] * 5)
    assert (job.summary["eval_accuracy_before"], job.summary["eval_accuracy"]) == pytest.approx((0.75, 0.75))
    assert "eval_only_in_training" not in job.metrics[-1]
    assert "Validation accuracy: 0.7500 -> 0.7500" in job.out


def with_the_real_measures(run):
    from zlaunch.training.loop import Loop

    real = Loop._validation_loss
    Loop._validation_loss = lambda loop, step: 0 * real(loop, step) + LOSSES[step]
    faults.train_rank(run)


def cannot_generate():
    raise TypeError("no cache")


def out_of_memory():
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")


def failing_to_answer(call, fault):
    """On one rank, inside the engine's call, where the others wait for its weights."""
    return faults.at_call("zlaunch.tasks.language.generation:generate", call, fault)


@pytest.mark.parametrize(("call", "fault"), [(2, out_of_memory), sweep(1, cannot_generate)])
def test_a_run_whose_answers_fail_ends_with_its_result_and_repeats_no_step(write, llama, rows, call, fault):
    spec = write(ranks=2, train={"steps": 2}, export={"select": "last"})
    job = jobs.forked(spec, work=failing_to_answer(call, fault))

    assert_result_is(job, weights_at(2, llama, rows))
    assert [restart["cause"] for restart in job.summary["restarts"]] == ["answers"]
    assert job.summary.get("resumed_from") == (2 if call == 2 else None)
    assert "Starting the ranks again, as with eval.report_rows=0" in " ".join(job.out.split())


def test_a_large_checkpoint_is_not_written_for_a_curve_alone(write, monkeypatch):
    monkeypatch.setattr("zlaunch.plan.plan.LARGE_CHECKPOINT", 1000)
    spec = write(train={"steps": 4}, eval={"report_rows": 0}, export={}, checkpoint={})
    for override in ("eval.every=1", "eval.patience=2", "export.select=best", "train.steps=1000"):
        assert jobs.prepared(spec, override)[1].saves_best
    job = jobs.forked(spec, work=with_those_losses)

    assert (job.out.count("saved in"), job.summary["best_step"]) == (1, 3)
    assert "To keep that step, set eval.every" in " ".join(job.out.split())
    with pytest.raises(UsageError, match="step 3 had the lowest validation loss, and has no checkpoint"):
        jobs.prepared(spec, "export.select=best")
    assert (job.output / "model").exists()


@pytest.mark.sweep
def test_the_best_step_outlasts_a_move_of_the_validation_rows_and_not_a_change_of_the_loss(write, tmp_path):
    spec = write(eval={"report_rows": 0, "every": 1}, train={"steps": 4})
    jobs.forked(spec, work=with_those_losses)
    moved = f"data.eval={(tmp_path / 'validation.jsonl').rename(tmp_path / 'moved.jsonl')}"
    run = partial(jobs.forked, spec, moved, work=with_those_losses, accept_changes=True)

    assert run("train.steps=5").summary["exported_step"] == 3
    job = run("train.steps=7", "model.overrides={rms_norm_eps: 0.1}")
    assert job.summary["exported_step"] == 6
    assert "only the steps after 5 can be best" in " ".join(job.out.split())


@pytest.mark.parametrize(
    ("section", "key", "value", "is_comparable"),
    [
        ("model", "clip_skip", 2, False),
        ("train", "seed", 7, False),
        ("data", "max_length", 9, False),
        ("train", "logit_std", 2, False),
        ("train", "noise_offset", 0.1, False),
        ("train", "learning_rate", 0.5, True),
    ],
)
def test_a_pipelines_validation_losses_compare_only_under_one_objective(section, key, value, is_comparable):
    spec = {"task": "diffusion", "model": {"path": "m"}, "data": {"path": "d"}, "output": "o", "lora": {}, "train": {}}
    before, after = (
        RunRecord(spec=spec | change, steps=1, identity={}, export={}, versions={})
        for change in ({}, {section: spec[section] | {key: value}})
    )

    assert after.has_validation_of(before) == is_comparable


def test_validation_losses_compare_by_a_training_adapters_content():
    def record(place, digest):
        model = {"path": "m", "training_adapter": place}
        spec = {"task": "diffusion", "model": model, "data": {"path": "d"}, "output": "o"}
        return RunRecord(spec=spec, steps=1, identity={"model.training_adapter": digest}, export={}, versions={})

    assert record("moved", "1").has_validation_of(record("here", "1"))
    assert not record("here", "2").has_validation_of(record("here", "1"))


@pytest.mark.sweep
def test_a_run_that_grows_warms_up_and_evaluates_as_the_longer_one_does(write):
    spec = write(train={"steps": 3, "warmup_ratio": 0.25}, eval={"report_rows": 0})
    jobs.forked(spec)
    job = jobs.forked(spec, "train.steps=20")

    curve = {line["step"]: line["eval_loss"] for line in job.metrics if "eval_loss" in line}
    assert list(curve) == [1, 2, 3, *range(4, 21, 2)]
    assert job.summary["exported_step"] == min(curve, key=curve.get)
    assert job.column("learning_rate")[:6] == pytest.approx([0, 0.1, 0.1, 0.06, 0.08, 0.1])
    assert "resumes at 0.06 and ends at 0.1" in " ".join(job.out.split())


def job_of(task, folder, llama, pipeline_of, **sections):
    """A LoRA with resident weights, which must follow the step that is read back."""
    sections |= {"lora": {"rank": 3}, "zero": {"resident": True}}
    if task == "diffusion":
        pipelines.save_images(folder / "images", [(16, 16)] * 6)
        return pipelines.write_spec(folder, pipeline_of("sd"), folder / "images", 2, {"eval": 2}, **sections)
    pairs = [{"prompt": row["prompt"], "chosen": row["completion"], "rejected": " no"} for row in tiny.rows(9)]
    data = tiny.save_rows(folder / "rows.jsonl", pairs if task == "dpo" else heads.labelled(9))
    return jobs.write_spec(folder, llama, data, 2, task=task, data_keys={"eval": 2}, **sections)


@pytest.mark.sweep
@pytest.mark.parametrize("task", ["dpo", "classify", "diffusion"])
def test_each_task_stops_early_with_the_result_of_a_run_that_ends_at_the_best_step(tmp_path, llama, pipeline_of, task):
    spec = job_of(task, tmp_path, llama, pipeline_of, train={"steps": 9, "learning_rate": 1})
    job = jobs.forked(spec, "eval.patience=2", "export.select=best", work=with_the_real_measures)
    short = jobs.forked(spec, "train.steps=3", f"output={tmp_path / 'short'}", work=with_the_real_measures)

    assert (job.summary["steps"], job.summary["exported_step"]) == (5, 3)
    torch.testing.assert_close(tensors_in(job.output / "model"), tensors_in(short.output / "model"), atol=0, rtol=0)
    assert evaluated(job) == evaluated(short)


def evaluated(job):
    answers = [path.read_text() for path in sorted(job.output.glob("logs/answers-*.json"))]
    return answers, {key: value for key, value in job.summary.items() if key.startswith("eval_")}


@pytest.mark.parametrize(("sizes", "rows"), [([9, 2000, 9, 9, 9, 9, 9], [0, 3, 5]), ([9], [0]), ([3000, 2000], [1])])
def test_the_rows_to_answer_are_short_and_spread(sizes, rows):
    assert rows_to_answer(np.array(sizes), 3) == rows
