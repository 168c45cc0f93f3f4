"""However a run is broken off, the same command ends it with the unbroken run's weights."""

import json
import shlex
import shutil
from functools import partial

import pytest
import torch
from safetensors.torch import load_file

from tests.support import faults, jobs, launchers, oracle, pipelines, tiny
from tests.support.files import contents, flip_a_bit, tensors_in
from tests.support.sweeps import sweep
from zlaunch.errors import Stopped, UsageError

ADAMW = {"optimizer": "adamw", "learning_rate": 1e-2}
KILLED_IN_STEP_4 = faults.at_call(faults.STEP, 4, faults.kill)


def saved(output):
    return sorted(path.name for path in (output / "checkpoints").iterdir())


def assert_same_run(job, unbroken, tolerance=0):
    torch.testing.assert_close(
        tensors_in(job.output / "model"), tensors_in(unbroken.output / "model"), atol=tolerance, rtol=0
    )
    for name in ("step", "learning_rate", "rows", "loss", "grad_norm", "eval_loss"):
        actual, expected = ([value or 0.0 for value in one.column(name)] for one in (job, unbroken))
        assert actual == pytest.approx(expected, rel=10 * tolerance, abs=0)


@pytest.mark.parametrize(
    ("optimizer", "tolerance", "first", "then"),
    [
        ("sgd", 1e-5, [], ["launch.processes=1"]),
        ("adamw", 1e-4, [], ["launch.processes=3", "zero.offload=all", "zero.deepspeed.sub_group_size=3000"]),
        ("adamw", 1e-4, ["zero.offload=optimizer"], ["launch.processes=1", "train.micro_batch_size=1"]),
    ],
)
def test_on_other_ranks_it_ends_as_the_plain_loop_does(
    tmp_path, tied_llama, data, rows, optimizer, tolerance, first, then
):
    """A checkpoint is not tied to its number of ranks."""
    rate = 0.1 if optimizer == "sgd" else 1e-3
    train = {"optimizer": optimizer, "learning_rate": rate, "steps": 5, "schedule": "linear"}
    spec = jobs.write_spec(tmp_path, tied_llama, data, train=train, checkpoint={"every": 3})
    assert "Step 3 of 5 is saved" in str(jobs.failure(spec, *first, work=faults.at_call(faults.STEP, 5, faults.kill)))
    job = jobs.forked(spec, *then)

    stepper = torch.optim.SGD if optimizer == "sgd" else partial(torch.optim.AdamW, weight_decay=0)
    rates = [rate * (5 - step) / 5 for step in range(5)]
    expected = oracle.train(tied_llama, ([rows[:4], rows[4:]] * 3)[:5], rates, clip=1, optimizer=stepper)
    oracle.assert_same_weights(oracle.load(job.output / "model"), expected.model, tolerance)
    assert job.column("loss") == pytest.approx(expected.losses, rel=1e-4)
    assert (job.column("step"), job.summary["resumed_from"]) == ([1, 2, 3, 4, 5], 3)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_in_16_bits_it_resumes_bit_for_bit_with_its_loss_scale(tmp_path, llama, data, precision):
    spec = jobs.write_spec(
        tmp_path, llama, data, train=ADAMW | {"steps": 5, "precision": precision}, checkpoint={"every": 1}
    )
    unbroken = jobs.forked(spec, f"output={tmp_path / 'unbroken'}", work=with_a_high_loss_scale)
    jobs.failure(spec, work=partial(with_a_high_loss_scale, work=KILLED_IN_STEP_4))
    job = jobs.forked(spec)

    assert_same_run(job, unbroken)
    assert any(job.column("skipped")) == (precision == "fp16")
    last = "checkpoints/step-5/manifest.json"
    assert jobs.json_lines(job.output / last)[0]["counters"] == jobs.json_lines(unbroken.output / last)[0]["counters"]


def with_a_high_loss_scale(run, work=faults.train_rank):
    from zlaunch.zero.engine import Engine

    prepare = Engine.prepare

    def prepare_and_raise_the_scale(engine, *arguments):
        prepare(engine, *arguments)
        scaler = engine.state.stage.engine.optimizer.loss_scaler
        scaler.cur_scale *= 32 if scaler.dynamic else 1

    Engine.prepare = prepare_and_raise_the_scale
    work(run)


@pytest.fixture(scope="module")
def lora_job(tmp_path_factory, llama):
    """An unbroken LoRA run with dropout, and a way to write its spec again elsewhere."""
    folder = tmp_path_factory.mktemp("unbroken")
    data = tiny.save_rows(folder / "rows.jsonl", tiny.rows(9))
    write = partial(
        jobs.write_spec, model=llama, data=data, data_keys={"shuffle": True, "eval": 0.2},
        lora={"rank": 3, "dropout": 0.3, "targets": ["q_proj", "down_proj"]}, checkpoint={"every": 1},
        train=ADAMW | {"steps": 6, "schedule": "cosine", "warmup_steps": 2, "micro_batch_size": 1},
        eval={"every": 2, "prompts": ["a"], "max_new_tokens": 2},
    )  # fmt: skip
    return jobs.forked(write(folder)), write


@pytest.fixture
def finished(tmp_path, lora_job):
    """The spec of a copy of that run."""
    unbroken, write = lora_job
    shutil.copytree(unbroken.output, tmp_path / "run")
    return write(tmp_path)


@pytest.mark.parametrize(
    ("function", "call", "fault", "rank", "left", "message"),
    [
        (faults.STEP, 4, faults.kill, 1, ["step-2", "step-3"], "Rank 1 was killed"),
        (
            "zlaunch.tensors.checkpoint:write_tensors",
            8,
            faults.kill,
            1,
            ["step-1", "step-2", "step-3.partial"],
            "killed",
        ),
        ("zlaunch.tensors.checkpoint:write_tensors", 8, faults.full_disk, 1, ["step-1", "step-2"], "Make room"),
        ("zlaunch.training.checkpoints:write_manifest", 3, faults.full_disk, 0, ["step-1", "step-2"], "No space left"),
        ("shutil:rmtree", 2, faults.kill, 0, ["step-2.partial", "step-3", "step-4"], "killed"),
        (
            "zlaunch.tasks.language.sft:Sft.sample",
            3,
            faults.kill,
            0,
            ["step-2", "step-3", "step-4"],
            "Step 4 of 6 is saved",
        ),
        ("zlaunch.tensors.writer:verify_tensors", 1, faults.kill, 0, ["step-5", "step-6"], "zlaunch export"),
    ],
    ids=["step", "save", "full disk", "full at the manifest", "pruning", "evaluation", "export"],
)
def test_after_a_fault_it_resumes_bit_for_bit(tmp_path, lora_job, function, call, fault, rank, left, message):
    """No kill or full disk tears a checkpoint, and the loss does not jump: here with dropout, in the second epoch."""
    unbroken, write = lora_job
    error = jobs.failure(spec := write(tmp_path), work=faults.at_call(function, call, fault, rank))
    assert message in str(error)
    assert saved(tmp_path / "run") == left
    with (tmp_path / "run/metrics.jsonl").open("a") as metrics:
        metrics.write('{"step": 9, "lo')
    job = jobs.forked(spec)

    assert_same_run(job, unbroken)
    assert contents(job.output / "samples") == contents(unbroken.output / "samples")
    assert contents(job.output).keys() == contents(unbroken.output).keys()
    assert [job.summary[name] for name in ("eval_loss_before", "eval_loss")] == [
        unbroken.summary[name] for name in ("eval_loss_before", "eval_loss")
    ]


def test_a_request_to_stop_drops_the_unfinished_step_at_the_next_micro_batch(tmp_path, lora_job):
    unbroken, write = lora_job
    # Rank 1 has run the validation rows twice, and two micro-batches in each of three steps.
    work = faults.at_call("zlaunch.tasks.language.sft:Sft.loss", 9, faults.ask_to_stop)
    error = jobs.failure(spec := write(tmp_path), "checkpoint.every=1h", work=work)

    assert isinstance(error, Stopped)
    assert saved(tmp_path / "run") == ["step-2", "step-3"]  # step 2 has the lowest validation loss so far
    assert_same_run(jobs.forked(spec, "checkpoint.every=0.001s"), unbroken)
    assert saved(tmp_path / "run") == ["step-5", "step-6"]


def test_a_failed_export_names_the_command_that_exports(tmp_path, lora_job):
    unbroken, write = lora_job
    error = jobs.failure(
        write(tmp_path), work=faults.at_call("zlaunch.tensors.writer:write_tensors", 1, faults.full_disk, 0)
    )
    _, *arguments = shlex.split(str(error).splitlines()[-1])

    assert launchers.zlaunch(*arguments).returncode == 0
    assert contents(next(tmp_path.glob("run-step-*"))).keys() == contents(unbroken.output / "model").keys()
    torch.testing.assert_close(
        tensors_in(next(tmp_path.glob("run-step-*"))), tensors_in(unbroken.output / "model"), atol=0, rtol=0
    )


def test_the_result_is_saved_even_if_the_last_checkpoint_is_not(tmp_path, lora_job):
    unbroken, write = lora_job
    job = jobs.forked(
        write(tmp_path), work=faults.at_call("zlaunch.training.checkpoints:write_slices", 18, faults.full_disk)
    )

    assert "Saving the result all the same" in job.out
    assert_same_run(job, unbroken)


def test_a_damaged_checkpoint_is_skipped_and_kept(finished, lora_job):
    run = finished.parent / "run"
    shutil.rmtree(run / "model")
    flip_a_bit(run / "checkpoints/step-6/exp_avg-1.safetensors")
    job = jobs.forked(finished)

    assert "step-6, which is damaged: exp_avg-1.safetensors does not match its checksum" in job.out
    assert job.summary["resumed_from"] == 5
    assert (run / "earlier/1/checkpoints/step-6").exists()
    assert_same_run(job, lora_job[0])


def test_with_no_whole_checkpoint_the_spec_is_still_checked_and_the_records_are_kept(finished, lora_job):
    run = finished.parent / "run"
    shutil.rmtree(run / "model")
    for file in run.glob("checkpoints/*/weights-0.safetensors"):
        file.unlink()

    assert "train.seed" in str(jobs.failure(finished, "train.seed=1"))
    assert "so it starts again" in jobs.prepared(finished)[2]
    assert jobs.json_lines(run / "earlier/1/metrics.jsonl") == lora_job[0].metrics


def test_a_stray_line_costs_no_metrics_and_an_unnamed_keep_stays(finished, lora_job):
    run = finished.parent / "run"
    (run / "metrics.jsonl").write_text((run / "metrics.jsonl").read_text().replace("\n", "\r\n\n", 1))
    jobs.forked(finished, "train.steps=7", "checkpoint.keep=all")
    job = jobs.forked(finished, "train.steps=8")

    assert job.column("step") == [*range(1, 9)]
    assert saved(run) == ["step-5", "step-6", "step-7", "step-8"]


def test_a_template_that_prints_the_date_gives_the_same_rows_on_every_day(tmp_path, llama):
    (tmp_path / "dated.jinja").write_text("{{ strftime_now('%Y-%m-%d %H:%M:%S.%f') }}" + tiny.CHATML)
    identities = []
    for name in ("today", "tomorrow"):  # each name is tokenized anew
        data = tiny.save_rows(tmp_path / f"{name}.jsonl", [{"instruction": "Hi", "output": "Ho"}])
        spec = jobs.write_spec(
            tmp_path / name, llama, data, model_keys={"chat_template": str(tmp_path / "dated.jinja")}
        )
        identities.append(json.loads(jobs.prepared(spec)[0].record.read_text())["identity"])

    assert identities[0] == identities[1]


def test_a_lora_checkpoint_holds_only_what_trains(lora_job):
    output = lora_job[0].output
    adapter, stored = tensors_in(output / "model"), output / "checkpoints/step-6"
    values = sum(value.nbytes for file in stored.glob("*.safetensors") for value in load_file(file).values())

    assert values == 3 * sum(value.nbytes for value in adapter.values())
    assert {file.suffix for file in stored.iterdir()} == {".safetensors", ".json"}


@pytest.mark.parametrize(
    ("overrides", "named"),
    [
        (
            ["train.learning_rate=0.5", "train.seed=1"],
            ["`train.learning_rate` was 0.01, and is now 0.5", "`train.seed`"],
        ),
        (["train.batch_size=2"], ["`train.batch_size` was 4"]),
        (["lora.rank=4"], ["`lora.rank` was 3", "`lora.alpha`"]),
        (["lora=null"], ["`lora.rank` was 3, and is now unset"]),
        (["train.precision=bf16"], ["`train.precision`"]),
        (["data.eval=0.4"], ["`data.eval` was 0.2, and is now 0.4, with other content"]),
        (["train.steps=5"], ["`train.steps` makes 5 steps, and the run has 6"]),
    ],
)
def test_a_change_to_the_result_is_refused_and_touches_nothing(finished, overrides, named):
    before = contents(finished.parent / "run")
    error = jobs.failure(finished, *overrides)

    assert error.exit_status == 2
    assert all(text in str(error) for text in (*named, "--restart"))
    assert contents(finished.parent / "run") == before


def test_the_base_and_the_data_count_by_content_and_not_by_place(finished, llama, tmp_path):
    """A LoRA's checkpoint must not trust a base that has changed."""
    base, data = shutil.copytree(llama, tmp_path / "moved"), tmp_path / "rows.csv"
    data.write_text("prompt,completion\n" + "".join(f'"{r["prompt"]}","{r["completion"]}"\n' for r in tiny.rows(9)))
    (tmp_path / "run/.zlaunch").unlink()  # as after `cp -r run/* elsewhere`
    elsewhere, before = (f"model={base}", f"data={data}"), contents(tmp_path / "run")

    assert "This run is finished" in jobs.forked(finished, *elsewhere, "launch.processes=3", "eval.every=1").out
    assert contents(tmp_path / "run").items() > before.items()
    data.write_text(data.read_text().replace("fox", "owl"))
    flip_a_bit(max(base.glob("*.safetensors")), at=-4)
    with pytest.raises(UsageError, match=r"(?s)`model.path` was .* with other content.*`data.path` was"):
        jobs.prepared(finished, *elsewhere)


def test_more_epochs_extend_a_finished_run_and_new_export_keys_export_it_again(tmp_path, llama, data, rows):
    spec = jobs.write_spec(tmp_path, llama, data, lora={"rank": 3})
    first = tensors_in(jobs.forked(spec).output / "model")
    jobs.forked(spec, "train.epochs=2", "launch.processes=3")
    job = jobs.forked(spec, "train.epochs=2", "export.merge=true")

    expected = oracle.train(llama, [rows[:4], rows[4:]] * 2, [0.1] * 4, clip=1, lora={"r": 3, "lora_alpha": 6})
    oracle.assert_same_weights(oracle.load(job.output / "merged"), expected.model.merge_and_unload())
    assert job.column("step") == [1, 2, 3, 4]
    torch.testing.assert_close(tensors_in(job.output / "earlier/1/model"), first, atol=0, rtol=0)


def test_with_no_checkpoints_a_run_finishes_and_cannot_grow(tmp_path, llama, data):
    spec = jobs.write_spec(tmp_path, llama, data, ranks=1, checkpoint={"every": "never"})

    assert not (jobs.forked(spec).output / "checkpoints").exists()
    assert "This run is finished" in jobs.forked(spec).out
    assert "no whole checkpoint" in str(jobs.failure(spec, "train.epochs=2"))


@pytest.mark.parametrize(("ranks", "wider"), [(1, 2), sweep(2, 3)])
def test_diffusion_resumes_with_its_ema(tmp_path, pipeline_of, images, ranks, wider):
    """The stop comes while the EMA stands in for the weights."""
    train = {
        "steps": 4,
        "ema": 0.6,
        "components": ["unet", "text_encoder"],
        "optimizer": "adamw",
        "learning_rate": 1e-3,
    }
    drawing = {"every": 2, "prompts": ["a hen"], "inference_steps": 2}
    keys = {"flip": True, "caption_dropout": 0.3, "shuffle": True, "eval": 0.2}
    spec = pipelines.write_spec(tmp_path, pipeline_of("sd"), images, ranks, keys, train, lora={"rank": 3}, eval=drawing)
    unbroken = jobs.forked(spec, f"output={tmp_path / 'unbroken'}")
    work = faults.at_call("zlaunch.tasks.diffusion.task:Diffusion.sample", 2, faults.ask_to_stop)
    assert "Step 2 of 4 is saved" in str(jobs.failure(spec, work=work))
    shutil.copytree(tmp_path / "run", tmp_path / "wider")

    assert_same_run(job := jobs.forked(spec), unbroken)
    assert contents(job.output / "samples") == contents(unbroken.output / "samples")
    assert_same_run(jobs.forked(spec, f"output={tmp_path / 'wider'}", f"launch.processes={wider}"), unbroken, 1e-4)
    assert launchers.zlaunch("export", job.output / "checkpoints/step-4", tmp_path / "out").returncode == 0
    torch.testing.assert_close(tensors_in(tmp_path / "out"), tensors_in(job.output / "model"), atol=0, rtol=0)
