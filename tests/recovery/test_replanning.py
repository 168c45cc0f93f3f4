"""The launcher's answer to a full GPU. No rank runs here: a stand-in for the launch fails as ranks would."""

import io
import json
import re
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import pytest

from tests.support import jobs, tiny
from zlaunch.errors import Activity, Stopped, ZlaunchError
from zlaunch.job.plan import Planner
from zlaunch.job.train import run_job
from zlaunch.launch.diagnosis import OutOfMemory
from zlaunch.plan.hardware import Machine
from zlaunch.run.events import Summary
from zlaunch.run.folder import RunFolder
from zlaunch.spec import SpecFile
from zlaunch.ui.screen import Screen

ROWS = [{"text": "a" * length} for length in range(30, 190, 5)]
LONGEST = 187  # with BOS and EOS
TASK = """
import torch, zlaunch

class Mine(zlaunch.CustomTask):
    def models(self):
        return {"net": torch.nn.Linear(1, 1)}

    def loss(self, batch, device): ...
"""


class Settings(NamedTuple):
    checkpointing: bool
    resident: float
    width: int  # tokens or rows


@pytest.fixture
def gpus(monkeypatch):
    """Its `machine` is what the launcher detects."""
    gpus = SimpleNamespace(machine=Machine.described("2x24GB"))
    monkeypatch.setattr(Machine, "detect", lambda: gpus.machine)
    return gpus


@pytest.fixture
def spec(tmp_path, llama, gpus):
    data = tiny.save_rows(tmp_path / "rows.jsonl", ROWS)
    sections = {"launch": {"device": "cuda"}, "zero": {"resident": "auto"}, "train": {"batch_size": 16}}
    return jobs.write_spec(tmp_path, llama, data, **sections)


def train(spec, *overrides, fails=(), on_failure=lambda: None):
    """The ranks run out of memory in each activity of `fails`, and are then stopped.

    Returns the settings of each launch, the screen, and the error that ended the job.
    """
    spec_file, out, launches, activities = SpecFile(spec, overrides), io.StringIO(), [], iter(fails)

    def launch(_module, run, *_):
        written, job = json.loads(run.record.read_text())["spec"], json.loads(run.job.read_text())
        width = job["most_tokens"] or written["train"]["micro_batch_size"]
        launches.append(Settings(written["train"]["gradient_checkpointing"], written["zero"]["resident"], width))
        if activity := next(activities, None):
            on_failure()
            raise OutOfMemory("CUDA out of memory", 1, activity)
        raise Stopped(2)

    run = RunFolder(Path(spec_file.spec.output))
    with pytest.raises((ZlaunchError, Stopped)) as ended, run.claimed(), Summary(run) as summary:
        run_job(spec_file, run, Screen(out), summary, launch)
    return launches, out.getvalue(), str(ended.value)


def advised(spec, error):
    """The overrides in an error. Each must be one that the command takes."""
    overrides = re.findall(r"(?m)^  (\S+=\S+)", error)
    for override in overrides:
        SpecFile(spec, [override])
    return overrides


@pytest.mark.parametrize(("packing", "narrowest"), [("true", LONGEST), ("false", 1)])
def test_it_reaches_the_tightest_settings_in_a_few_restarts_and_then_names_keys(spec, packing, narrowest):
    launches, _, error = train(spec, f"train.packing={packing}", fails=[Activity.TRAINING] * 9)

    assert launches[0][:2] == (False, True)
    assert 3 <= len(launches) == len(set(launches)) <= 5
    assert launches[-1][:2] == (True, False)
    assert narrowest <= launches[-1].width < 2 * narrowest
    assert error.startswith("Rank 1 ran out of GPU memory while training on a micro-batch. No `auto` setting")
    assert {"zero.offload=all", "lora.rank=16", "data.max_length=128"} <= set(advised(spec, error))


def test_settings_that_the_spec_fixes_stay_and_are_named(spec):
    fixed = ("train.micro_batch_size=4", "train.gradient_checkpointing=false", "zero.resident=true")
    launches, _, error = train(spec, "train.packing=false", *fixed, fails=[Activity.TRAINING] * 9)

    assert launches == [(False, True, 4)]
    assert advised(spec, error)[:3] == [
        "zero.resident=auto",
        "train.micro_batch_size=auto",
        "train.gradient_checkpointing=true",
    ]


def test_sampling_gives_up_resident_weights_and_nothing_else(spec):
    launches, _, error = train(spec, "eval.prompts=red", fails=[Activity.SAMPLING] * 9)

    assert [launch.resident for launch in launches] == [True, 0.66, 0.33, 0.11, False]
    assert {(launch.checkpointing, launch.width) for launch in launches} == {(False, launches[0].width)}
    assert advised(spec, error)[:2] == ["eval.max_new_tokens=32", "eval.prompts=null"]
    assert "max_length" not in error


def test_filling_the_caches_is_not_tried_again(spec):
    launches, _, _ = train(spec, fails=[Activity.PRECOMPUTE] * 9)

    assert len(launches) == 1


def test_loading_is_tried_again_only_with_fewer_resident_weights(spec):
    launches, _, error = train(spec, fails=[Activity.LOADING] * 9)

    assert [launch.resident for launch in launches] == [True, 0.66, 0.33, 0.11, False]
    assert "while loading the weights" in error
    assert "zero.offload=all" in advised(spec, error)
    assert not re.search("micro_batch|checkpointing|max_length", error)


def test_the_limit_holds_for_this_job_on_these_gpus(spec, gpus):
    (failed, tighter), _, _ = train(spec, fails=[Activity.TRAINING])
    RunFolder(spec.with_name("run")).move_aside()  # as --restart does

    launches, out, _ = train(spec, "train.learning_rate=0.3")
    assert launches == [tighter] != [failed]
    assert f"To plan afresh, delete {spec.with_name('run')}/config/memory-limits.json." in out
    assert Planner(spec).forecast().plan.most_tokens == tighter.width

    assert "plan afresh" not in train(spec, "launch.processes=1")[1]
    assert "plan afresh" not in train(spec, "lora.rank=2")[1]
    gpus.machine = Machine.described("2x25GB")
    assert train(spec)[0] == [failed]


def test_memory_that_another_program_took_is_not_remembered(spec, gpus):
    whole = gpus.machine

    def arrive():
        gpus.machine = replace(whole, gpu_free=(whole.gpu_memory, whole.gpu_memory // 2))

    (failed, tighter), out, _ = train(spec, fails=[Activity.TRAINING], on_failure=arrive)
    assert tighter != failed
    assert "Another program has taken some of it" in out
    assert "Other programs hold 12.0 GB of a GPU, so the plan goes by the 12.0 GB that are free" in out

    gpus.machine = whole
    assert train(spec)[0] == [failed]


def test_a_limit_that_was_learnt_beside_another_program_grows_once_that_has_gone(spec, gpus):
    whole = gpus.machine
    gpus.machine = replace(whole, gpu_free=(whole.gpu_memory // 2,) * 2)
    (failed, tighter), _, _ = train(spec, fails=[Activity.TRAINING])
    assert train(spec)[0] == [tighter]

    gpus.machine = whole
    assert train(spec)[0] == [failed]


def test_a_custom_tasks_steps_are_never_split_unasked(spec):
    """A loss that couples examples would change."""
    (file := spec.with_name("task.py")).write_text(TASK)
    launches, _, error = train(spec, f"task={file}:Mine", "data.template=null", fails=[Activity.TRAINING] * 9)

    assert launches == [(False, False, 8)]
    assert advised(spec, error)[0] == "train.micro_batch_size=4"


def test_a_restart_from_step_1_keeps_the_trackers_run_and_a_new_command_does_not(spec):
    bookmark = RunFolder(spec.with_name("run")).bookmark("wandb")

    def start_tracking():
        bookmark.parent.mkdir(parents=True)
        bookmark.touch()

    train(spec, fails=[Activity.UPDATE], on_failure=start_tracking)
    assert bookmark.exists()
    train(spec)
    assert not bookmark.exists()


def test_a_rollout_gives_up_its_cache_and_then_the_whole_model(tmp_path, llama, gpus):
    data = tiny.save_rows(tmp_path / "prompts.jsonl", [{"prompt": "red"}] * 8)
    grpo = {"rewards": "length", "max_new_tokens": 20}
    spec = jobs.write_spec(tmp_path, llama, data, task="grpo", grpo=grpo, launch={"device": "cuda"})
    tried = []

    def note():
        written = json.loads((tmp_path / "run" / RunFolder(Path()).record).read_text())["spec"]
        tried.append((written["zero"]["gather_for_generation"], written["train"]["cache_tokens"]))

    _, screen, error = train(spec, fails=[Activity.GENERATION] * 9, on_failure=note)

    assert tried == sorted(set(tried), reverse=True) and len(tried) > 2
    assert [gathers for gathers, _ in tried[-2:]] == [True, False]
    assert "with a KV cache of" in screen
    assert "No `auto` setting can free more" in error


def test_a_rollouts_own_passes_get_smaller_micro_batches(tmp_path, llama, gpus):
    rows = [{"prompt": "red " * number, "completion": "fox", "label": number % 2 == 0} for number in range(1, 17)]
    data = tiny.save_rows(tmp_path / "rated.jsonl", rows)
    spec = jobs.write_spec(tmp_path, llama, data, task="kto", launch={"device": "cuda"}, train={"batch_size": 16})
    (first, second), _, _ = train(spec, fails=[Activity.ROLLOUT])

    assert second.width < first.width
