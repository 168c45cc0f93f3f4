"""Whatever happens to a run or its folder, sound weights are kept, and the message names the cause."""

import errno
import math
import os
import shlex
import shutil
import sys
from functools import partial
from pathlib import Path

import pytest
import torch

from tests.support import faults, jobs, launchers, oracle, tiny
from tests.support.files import contents, tensors_in
from tests.support.sweeps import sweep
from zlaunch.errors import UsageError, ZlaunchError
from zlaunch.run.folder import RunFolder
from zlaunch.spec import Spec, SpecFile
from zlaunch.tensors import checkpoint
from zlaunch.training.checkpoints import validation_warning


def saved(folder):
    return RunFolder(folder / "run").saved_steps()


def raising(number):
    def fail(*_, **__):
        raise OSError(number, os.strerror(number))

    return fail


def break_down():
    raise ValueError("a broken example")


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, llama, data):
    """A job whose next checkpoint is never due, and a way to write its spec again elsewhere."""
    write = partial(
        jobs.write_spec, model=llama, data=data, lora={"rank": 3}, train={"steps": 6, "ema": 0.5},
        eval={"every": 4, "prompts": ["a"], "max_new_tokens": 1},
    )  # fmt: skip
    return jobs.forked(write(tmp_path_factory.mktemp("unbroken"))), write


@pytest.mark.parametrize(
    ("function", "call", "rank", "step"),
    [
        ("zlaunch.training.loop:Loop._load_step", 6, 1, 5),
        ("zlaunch.tasks.language.sft:Sft.sample", 2, 0, 4),  # while the EMA stands in for the weights
        sweep("zlaunch.tasks.language.sft:Sft.sample", 2, 1, 4),
    ],
)
def test_an_error_on_one_rank_between_steps_saves_the_weights_first(tmp_path, unbroken, function, call, rank, step):
    error = jobs.failure(spec := unbroken[1](tmp_path), work=faults.at_call(function, call, break_down, rank))

    assert f"Rank {rank} failed: ValueError: a broken example" in str(error)
    assert saved(tmp_path) == [step]
    job = jobs.forked(spec)
    assert job.column("loss") == unbroken[0].column("loss")
    torch.testing.assert_close(*(tensors_in(one.output / "model") for one in (job, unbroken[0])), atol=0, rtol=0)


def test_moving_the_logs_costs_no_step(tmp_path, unbroken):
    move = partial(os.rename, tmp_path / "run/logs", tmp_path / "elsewhere")
    error = jobs.failure(unbroken[1](tmp_path), work=faults.at_call(faults.STEP, 3, move, 0))

    assert "logs/events.jsonl can't be written to (No such file" in str(error)
    assert "Step 3 of 6 is saved" in str(error)


def take_over(path):
    shutil.rmtree(path)
    with RunFolder(path).claimed():
        pass


@pytest.mark.parametrize(("fault", "left"), [(shutil.rmtree, set()), (take_over, {".zlaunch", "config", "logs"})])
def test_a_job_whose_folder_was_deleted_stops_and_writes_no_more(tmp_path, unbroken, fault, left):
    run = tmp_path / "run"
    work = faults.at_call(faults.STEP, 3, partial(fault, run))
    error = jobs.failure(unbroken[1](tmp_path), "checkpoint.every=1", "launch.processes=1", work=work)

    assert f"{run} was deleted or moved while this job ran" in str(error)
    assert ("another job has begun there" in str(error)) == bool(left)
    assert {path.name for path in run.rglob("*")} == left


def stall_in_step_2():
    faults.plant(faults.STEP, 2, faults.sleep)


def test_the_launcher_ends_busy_ranks_once_another_job_has_the_folder(tmp_path, unbroken, launch):
    run = RunFolder(tmp_path / "run")
    launcher = launch("train", unbroken[1](tmp_path), "launch.processes=1", setup=stall_in_step_2)
    launcher.wait_for(run.metrics.exists)
    ranks = launcher.ranks
    run.path.rename(tmp_path / "moved")
    with run.claimed():
        assert "another job has begun there" in launcher.err
    assert (launcher.status, launchers.survivors(ranks, 10)) == (1, [])
    assert {path.name for path in run.path.rglob("*")} == {".zlaunch", "config", "logs"}


def turn_read_only_with(flag):
    """Root may write whatever the permissions say, so the calls themselves are made to fail once `flag` exists."""

    def refuse(event, arguments):
        writes = event == "os.mkdir" or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR))
        if writes and str(arguments[0]).startswith(str(flag.parent / "run")) and flag.exists():
            raise OSError(errno.EROFS, os.strerror(errno.EROFS), str(arguments[0]))

    sys.addaudithook(refuse)
    faults.plant(faults.STEP, 3, flag.touch)


def test_an_output_that_turns_read_only_is_named_as_the_cause(tmp_path, unbroken):
    setup = partial(turn_read_only_with, tmp_path / "flag")
    job = launchers.command(unbroken[1](tmp_path), "launch.processes=1", "checkpoint.every=2", setup=setup)

    assert job.status == 1
    assert "run can't be written to (Read-only file system)" in job.err
    assert "Step 2 of 6 is saved" in job.err
    assert "not affected" not in job.out


@pytest.mark.parametrize("number", [errno.EIO, errno.EACCES])
@pytest.mark.parametrize(("owner", "name"), [(checkpoint, "file_digest"), (Path, "read_bytes"), (Path, "iterdir")])
def test_an_unreadable_checkpoint_stops_the_command_and_is_not_damaged(tmp_path, unbroken, owner, name, number):
    run, real = shutil.copytree(unbroken[0].output, tmp_path / "run"), getattr(owner, name)
    before = contents(run)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, lambda path: (raising(number) if "checkpoints" in path.parts else real)(path))
        with pytest.raises(ZlaunchError, match=rf"run/checkpoints\S* can't be read \({os.strerror(number)}\)"):
            jobs.prepared(unbroken[1](tmp_path), "train.steps=7")

    assert contents(run) == before


@pytest.mark.parametrize("pattern", ["*", "*.safetensors"])
def test_an_emptied_result_is_exported_again(tmp_path, unbroken, pattern):
    run = shutil.copytree(unbroken[0].output, tmp_path / "run")
    for file in (run / "model").glob(pattern):
        file.unlink()
    jobs.forked(unbroken[1](tmp_path), "launch.processes=1")

    torch.testing.assert_close(tensors_in(run / "model"), tensors_in(unbroken[0].output / "model"), atol=0, rtol=0)
    assert (run / "earlier").exists() == (pattern != "*")


def with_an_infinite_moment_after_step_3(run):
    from zlaunch.zero.engine import Engine

    step = Engine.step

    def spoilt(engine, *arguments):
        outcome = step(engine, *arguments)
        engine.settle()
        if engine.state.updates == 3:
            moments, _ = engine.state.stage.optimizer_states()[0]
            moments["exp_avg_sq"][0] = math.inf
        return outcome

    Engine.step = spoilt
    faults.train_rank(run)


def test_moments_that_are_not_finite_are_never_saved(tmp_path, llama, data):
    train = {"steps": 6, "optimizer": "adamw", "learning_rate": 1e-3, "max_grad_norm": 0}
    spec = jobs.write_spec(tmp_path, llama, data, ranks=1, train=train, checkpoint={"every": 1})
    error = jobs.failure(spec, work=with_an_infinite_moment_after_step_3)

    assert all(text in str(error) for text in ("exp_avg_sq of", "train.max_grad_norm", "--accept-changes"))
    assert sorted(path.name for path in (tmp_path / "run/checkpoints").iterdir()) == ["step-1", "step-2"]


def with_validation_losses(losses, run):
    from zlaunch.training.loop import Loop

    Loop._validation_loss = lambda _loop, step: losses[step]
    faults.train_rank(run)


@pytest.mark.parametrize(("every", "left"), [("1", [3, 6, 7]), ("2", [3, 6, 7]), ("1h", [3, 7])])
def test_the_best_checkpoint_outlives_pruning_and_a_resume(tmp_path, llama, data, every, left):
    losses = [5.0, 4.0, 3.0, 2.5, 2.55, math.nan, 8.0, 9.0]
    spec = jobs.write_spec(tmp_path, llama, data, 1, data_keys={"eval": 0.2}, eval={"every": 1}, train={"steps": 7})
    run = partial(jobs.forked, spec, f"checkpoint.every={every}", work=partial(with_validation_losses, losses))
    if every == "1":
        assert "Warning" not in run("train.steps=4").out
    job = run()

    assert saved(tmp_path) == left
    assert (job.summary["best_step"], job.summary["best_eval_loss"]) == (3, 2.5)
    assert job.out.count("Note: The validation loss rose") == 1
    assert "Warning: The validation loss rose from 5.0000 before training to 9.0000 at step 7" in job.out


def test_a_run_that_overfits_names_the_command_that_exports_its_best_step(tmp_path, llama):
    rows = tiny.rows(4)
    trained, validation = tiny.save_rows(tmp_path / "a.jsonl", rows), [{"prompt": "red?", "completion": " fox QZ#@!"}]
    train = {"steps": 12, "optimizer": "adamw", "learning_rate": 0.02}
    keys = {"eval": str(tiny.save_rows(tmp_path / "b.jsonl", validation))}
    job = jobs.forked(jobs.write_spec(tmp_path, llama, trained, 1, data_keys=keys, train=train, eval={"every": 2}))
    lowest = min(filter(None, job.column("eval_loss")))
    _, *arguments = shlex.split(job.out.splitlines()[-1])

    assert job.summary["eval_loss"] > 1.05 * lowest
    assert launchers.zlaunch(*arguments).returncode == 0
    assert oracle.mean_loss(oracle.load(arguments[-1]), tiny.tokenizer(), validation).item() == pytest.approx(
        lowest, 1e-4
    )


@pytest.mark.parametrize(("before", "loss", "warns"), [(2.0, 2.09, False), (2.0, 2.11, True), (0.001, 0.003, False)])
def test_only_a_real_rise_is_warned_of(tmp_path, before, loss, warns):
    position = checkpoint.Position(step=9, eval_loss_before=before)
    assert bool(validation_warning(loss, position, RunFolder(tmp_path), Spec(task="sft", output="run"))) == warns


@pytest.mark.parametrize("on_policy", [0.5, 1])
def test_a_rise_on_sampled_answers_may_be_chance(tmp_path, on_policy):
    spec = Spec(task="distill", output="run", distill={"teacher": "a/b", "on_policy": on_policy})
    warning = validation_warning(0.6, checkpoint.Position(step=9, eval_loss_before=0.5), RunFolder(tmp_path), spec)
    assert ("may be chance" in warning) == (on_policy == 1)


@pytest.mark.parametrize("overrides", [["train.learning_rate=2e4"], ["train.learning_rate=3", "train.optimizer=adamw"]])
def test_an_absurd_learning_rate_is_refused(tmp_path, llama, data, overrides):
    with pytest.raises(UsageError, match="would destroy the weights"):
        SpecFile(jobs.write_spec(tmp_path, llama, data), overrides)


def test_custom_code_may_take_a_high_learning_rate(tmp_path):
    (tmp_path / "spec.yaml").write_text("output: run\ntrain: {learning_rate: 30}\n")
    assert SpecFile(tmp_path / "spec.yaml", for_script=True).spec.train.learning_rate == 30
    with pytest.raises(UsageError, match="would destroy the weights"):
        SpecFile(tmp_path / "spec.yaml", ["train.learning_rate=1e3"], for_script=True)


def test_the_best_checkpoint_is_exported_as_the_spec_would_have_it(tmp_path):
    run = RunFolder(tmp_path / "run")
    run.checkpoint(2).mkdir(parents=True)
    spec = Spec(task="sft", output="run", model={"trust_remote_code": True}, lora={}, export={"merge": True})
    position = checkpoint.Position(step=9, best=checkpoint.Best(step=2, eval_loss=1, is_extra=True))

    assert validation_warning(2.0, position, run, spec).endswith("run-step-2 --merge --trust-remote-code")


def close_stdout():
    os.close(1)
    sys.stdout = None  # as Python leaves it after `>&-`


def test_a_run_needs_no_standard_output(tmp_path, llama, data):
    job = launchers.command(jobs.write_spec(tmp_path, llama, data, ranks=1), setup=close_stdout)

    assert (job.status, job.err, job.summary["status"]) == (0, "", "finished")


@pytest.mark.gpu
def test_an_error_between_steps_on_a_gpu_saves_the_weights_and_their_ema(tmp_path, llama, data):
    spec = jobs.write_spec(
        tmp_path, llama, data, 1, lora={"rank": 3}, train={"steps": 3, "ema": 0.5}, launch={"device": "cuda"},
        eval={"every": 2, "prompts": ["a"], "max_new_tokens": 1},
    )  # fmt: skip
    whole = jobs.forked(spec, f"output={tmp_path / 'whole'}")
    error = jobs.failure(spec, work=faults.at_call("zlaunch.tasks.language.sft:Sft.sample", 2, break_down))
    job = jobs.forked(spec)

    assert "Step 2 of 3 is saved" in str(error)
    assert job.column("loss") == pytest.approx(whole.column("loss"), rel=1e-4)
    torch.testing.assert_close(*(tensors_in(one.output / "model") for one in (job, whole)), atol=1e-5, rtol=0)
