"""Real runs, as report.html and TensorBoard's own reader show them."""

import io
import json
import signal
import sys
import threading
import time
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray

from tests.support import faults, jobs, launchers, pages, pipelines, tiny
from zlaunch.errors import Stopped
from zlaunch.training import trackers
from zlaunch.training.loop import train_rank
from zlaunch.ui import report as live_report

SCRIPT = """
import torch, zlaunch
from PIL import Image
session = zlaunch.Session()
net = torch.nn.Linear(3, 1)
session.prepare(net=net)
for step in session.steps:
    session.step(lambda rows: net(torch.stack(rows)).square().sum(), list(torch.eye(3)))
    session.show("a square", Image.new("RGB", (9, 9), (0, 50 * step, 0)))
session.export()
session.show("last words", "goodbye")
"""


def board(output, tag):
    """Steps and values, as TensorBoard's server reads them."""
    events = EventAccumulator(str(output / "trackers/tensorboard"), {"tensors": 0}).Reload().Tensors(tag)
    return [(event.step, make_ndarray(event.tensor_proto).ravel()[-1]) for event in events]


def texts(output, tag):
    return [(step, text.decode()) for step, text in board(output, f"{tag}/text_summary")]


def assert_the_board_has_each_step_once(job):
    for name in {name for line in job.metrics for name in line} - {"step", "learning_rates"}:
        expected = [(line["step"], np.float32(line[name])) for line in job.metrics if name in line]
        assert [(step, value) for step, value in board(job.output, name) if step] == expected


def refresh_often():
    live_report.REFRESH_SECONDS = live_report.REST = 1


def test_a_run_is_watched_stopped_and_then_refused(launch, tmp_path, llama, data):
    validation = {"eval": str(tiny.save_rows(tmp_path / "validation.jsonl", tiny.rows(3, seed=1)))}
    spec = jobs.write_spec(
        tmp_path, llama, data, ranks=1, data_keys=validation, train={"steps": 100_000}, report_to=["tensorboard"],
        eval={"every": 5, "prompts": ["<b>one"], "max_new_tokens": 3},
    )  # fmt: skip
    job = jobs.Job(tmp_path / "run")
    launcher = launch("train", spec, setup=refresh_often)
    launcher.wait_for(lambda: (job.output / "report.html").exists() and pages.charts(pages.read(job.output)))
    live = pages.read(job.output)
    launcher.process.send_signal(signal.SIGINT)
    assert launcher.status == 130
    page = pages.read(job.output)

    assert f"Report    {job.output / 'report.html'}" in launcher.out
    assert (live.one(id="status").text, page.one(id="status").text) == ("running", "stopped")
    assert "The same command continues" in page.one(id="error").text
    assert pages.plotted(page, "loss", "line c1")[1][0] == pytest.approx(job.summary["eval_loss_before"], rel=0.01)
    assert page.one(class_="prompt").text == "<b>one"
    assert_the_board_has_each_step_once(job)

    before = (job.output / "report.html").read_bytes()
    assert launchers.command(spec, "train.seed=1").status == 2
    assert (job.output / "report.html").read_bytes() == before


def test_a_killed_run_resumes_in_the_same_board_and_its_report_has_all_steps(tmp_path, llama, data):
    validation = {"eval": str(tiny.save_rows(tmp_path / "validation.jsonl", tiny.rows(3, seed=1)))}
    spec = jobs.write_spec(
        tmp_path, llama, data, data_keys=validation, train={"steps": 7}, report_to=["tensorboard"],
        checkpoint={"every": 3}, eval={"every": 2, "prompts": ["one"], "max_new_tokens": 3},
    )  # fmt: skip
    jobs.failure(spec, work=faults.at_call(faults.STEP, 6, faults.kill))
    assert [step for step, _ in board(tmp_path / "run", "loss")][:4] == [1, 2, 3, 4]
    job = launchers.command(spec)
    page = pages.read(job.output)

    assert (job.status, job.err) == (0, "")
    assert_the_board_has_each_step_once(job)
    assert board(job.output, "eval_loss")[0] == (0, pytest.approx(job.summary["eval_loss_before"]))
    answers = {
        step: jobs.json_lines(job.output / f"samples/step-{step}.jsonl")[0]["answer"] for step in (0, 2, 4, 6, 7)
    }
    logged = [(step, text.split()) for step, text in texts(job.output, "samples/0")]
    assert logged == [(step, [">", "one", *answer.split()]) for step, answer in answers.items()]
    assert "learning_rate: 0.1" in texts(job.output, "spec")[0][1]

    assert page.one(id="step").text == "Step 7 of 7, resumed from step 4"  # it had the lowest validation loss
    assert pages.plotted(page, "loss")[1] == pytest.approx(job.column("loss"), rel=1e-3)
    assert pages.plotted(page, "peak_memory_bytes")[1] * 1e9 == pytest.approx(job.column("peak_memory_bytes"), rel=0.01)
    assert [int(figure.attributes["data-step"]) for figure in page.one(id="samples").all("figure")] == list(answers)
    assert [check.text for check in page.one(id="verified").all("li")] == job.summary["results"][0]["verified"]
    assert page.one(id="spec").one("pre").verbatim == (job.output / "config/spec.yaml").read_text()


def hold_memory():
    torch.ones(300 * 10**6, dtype=torch.uint8)


def test_memory_is_the_worst_ranks_and_a_tracker_that_joins_late_gets_every_step(tmp_path, pipeline_of, images):
    eval_keys = {"every": 2, "prompts": ["a"], "inference_steps": 1}
    spec = pipelines.write_spec(tmp_path, pipeline_of("sd2"), images, lora={"rank": 2}, eval=eval_keys)
    first = jobs.forked(spec, work=faults.at_call(faults.STEP, 2, hold_memory, rank=1)).column("peak_memory_bytes")
    job = jobs.forked(spec, "train.steps=3", "report_to=tensorboard", "launch.processes=1")

    assert first[1] - first[0] == pytest.approx(300e6, rel=0.2)
    assert_the_board_has_each_step_once(job)
    logged = board(job.output, "samples/0")
    assert [step for step, _ in logged] == [0, 2, 3]
    for step, png in logged:
        drawn = Image.open(job.output / f"samples/step-{step}/0.png")
        assert Image.open(io.BytesIO(png)).tobytes() == drawn.tobytes()


def test_a_script_gets_both(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    spec = {"output": "run", "launch": {"processes": 1}, "train": {"steps": 3}, "report_to": "tensorboard"}
    (tmp_path / "spec.yaml").write_text(json.dumps(spec))
    done = launchers.zlaunch("run", "spec.yaml", "script.py", cwd=tmp_path)
    assert (done.returncode, done.stderr) == (0, "")
    job = jobs.Job(tmp_path / "run")
    page = pages.read(tmp_path / "run")

    assert_the_board_has_each_step_once(job)
    assert texts(job.output, "samples/1") == [(3, "    > last words\n\n    goodbye")]
    assert pages.plotted(page, "loss")[1] == pytest.approx(job.column("loss"), rel=1e-3)
    assert [image.getpixel((0, 0))[1] for image in pages.images(page)] == pytest.approx([50, 100, 150], abs=3)
    assert page.one("p", class_="answer").text == "goodbye"
    assert "examples_per_second" in pages.charts(page)


def test_a_tracker_that_fails_costs_a_note_and_catches_up(tmp_path, llama, data):
    spec = jobs.write_spec(tmp_path, llama, data, train={"steps": 4}, report_to=["tensorboard"])
    job = jobs.forked(spec, work=faults.at_call("accelerate.tracking:TensorBoardTracker.log", 3, faults.full_disk, 0))

    assert job.out.count("tensorboard failed, and will be tried again while the run goes on (OSError: [Errno 28]") == 1
    assert (job.summary["status"], job.column("step")) == ("finished", [1, 2, 3, 4])
    assert_the_board_has_each_step_once(job)


def with_a_tracker_that_hangs(run):
    trackers.CLOSING_SECONDS = 1
    trackers.TensorBoard.start = lambda *_: threading.Event().wait()
    train_rank(run)


def test_a_tracker_that_hangs_holds_up_no_step(tmp_path, llama, data):
    job = jobs.forked(
        jobs.write_spec(tmp_path, llama, data, 1, report_to=["tensorboard"]), work=with_a_tracker_that_hangs
    )

    assert "tensorboard did not finish in 1 seconds" in job.out
    assert job.summary["status"] == "finished"


def with_a_slow_tracker(work, run):
    send = trackers.TensorBoard.numbers
    trackers.TensorBoard.numbers = lambda *arguments: time.sleep(0.5) or send(*arguments)
    work(run)


def test_stopped_ranks_wait_for_the_trackers(tmp_path, llama, data):
    spec = jobs.write_spec(tmp_path, llama, data, train={"steps": 9}, report_to=["tensorboard"])
    work = partial(with_a_slow_tracker, faults.at_call(faults.STEP, 4, faults.ask_to_stop))

    assert isinstance(jobs.failure(spec, work=work), Stopped)
    assert_the_board_has_each_step_once(jobs.Job(tmp_path / "run"))


def test_a_missing_tracker_is_refused_before_anything_else(tmp_path):
    spec = jobs.write_spec(tmp_path, "nobody/nothing", "nobody/nothing", report_to=["tensorboard", "wandb"])
    hide = "import sys, zlaunch.cli; sys.modules.update(tensorboard=None, wandb=None); zlaunch.cli.app()"
    job = jobs.command(spec, program=[sys.executable, "-c", hide])

    assert job.status == 2
    assert "`report_to`: tensorboard and wandb are not installed. Run: pip install 'tensorboard" in job.err
    assert "' wandb" in job.err
    assert not job.output.exists()
