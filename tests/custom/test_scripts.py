"""`zlaunch run`, with a `Session` and with unchanged scripts."""

import io
import json
import runpy
from functools import partial
from pathlib import Path

import peft
import pytest
import torch
import yaml
from PIL import Image, ImageChops

import zlaunch
from tests.support import jobs, launchers, oracle, pipelines, tiny
from tests.support.files import tensors_in
from tests.support.rescue import exported, problems
from tests.support.sweeps import sweep
from zlaunch.errors import Stopped, UsageError, ZlaunchError
from zlaunch.job.script import run_script
from zlaunch.run.events import Summary
from zlaunch.run.folder import RunFolder
from zlaunch.spec import SpecFile
from zlaunch.training import rank as training_rank
from zlaunch.ui.screen import Screen

EXAMPLES = Path(__file__).parents[2] / "examples"
SESSION_LOOP = """
import sys, torch, zlaunch
from zlaunch.signals import STOP
session = zlaunch.Session()
frozen, net = torch.nn.Linear(3, 5).requires_grad_(False), torch.nn.Linear(5, 1)
session.prepare(frozen=frozen, net=net)
for step in session.steps:
    exec(open(sys.argv[1]).read())
    examples = list(torch.eye(3, dtype=session.dtype) * step)
    session.step(lambda rows: net(frozen(torch.stack(rows))).square().sum(), examples)
session.export()
"""
ACCELERATE = """
import os, sys, torch
from accelerate import Accelerator
from transformers import AutoModelForCausalLM
accelerator = Accelerator()
model = AutoModelForCausalLM.from_pretrained(sys.argv[1])
rows = torch.utils.data.DataLoader(torch.arange(5, 53).view(8, 6), batch_size=2, num_workers=1, persistent_workers=True)
model, optimizer, rows = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1), rows)
assert next(model.parameters()).ds_status.name == "NOT_AVAILABLE"
for tokens in rows:
    accelerator.backward(model(tokens, labels=tokens).loss)
    optimizer.step()
placeholders = {name: torch.empty(0) for name, _ in model.module.named_parameters()}
for name, weights in (("step-2", accelerator.get_state_dict(model)), ("placeholders", placeholders)):
    folder = f"{os.environ['ZLAUNCH_OUTPUT']}/checkpoints/{name}"
    accelerator.unwrap_model(model).save_pretrained(folder, state_dict=weights)
"""


def write_spec(folder, ranks=2, train=None, **sections):
    train = {"optimizer": "sgd", "learning_rate": 0.1, "schedule": "constant", "max_grad_norm": 0} | (train or {})
    spec = {"output": str(folder / "run"), "launch": {"processes": ranks, "device": "cpu"}, "train": train}
    (folder / "spec.yaml").write_text(yaml.safe_dump(spec | sections))
    return folder / "spec.yaml"


def forked(spec, script, *arguments):
    if isinstance(script, str):
        (path := spec.with_name("script.py")).write_text(script)
        script = path
    given, out = SpecFile(spec, for_script=True), io.StringIO()
    run = RunFolder(Path(given.spec.output))
    with run.claimed(), Summary(run) as summary:
        launch = partial(jobs.fork_ranks, training_rank.run_script)
        run_script(given, [str(script), *map(str, arguments)], run, Screen(out), summary, launch)
    return jobs.Job(run.path, out=out.getvalue())


def session_loop(spec, each_step="", *arguments):
    (file := spec.with_name("each_step.py")).write_text(each_step)
    return forked(spec, SESSION_LOOP, file, *arguments)


class PlainSession:
    """The same script in one process, with the stock loaders and a plain optimizer."""

    def __init__(self, spec):
        self.spec, self.device, self.rank, self.steps = spec, torch.device("cpu"), 0, range(1, spec.train.steps + 1)
        self.dtype = torch.float32
        self.output = Path(spec.output).parent
        self.run = lambda work: torch.no_grad()(work)()
        self.export = lambda: None

    def load(self, model_class, path, subfolder, precision=None):
        return model_class.from_pretrained(path, subfolder=subfolder)

    def prepare(self, unet, **_frozen):
        if lora := self.spec.lora:
            torch.manual_seed(0)
            unet.add_adapter(peft.LoraConfig(r=lora.rank, lora_alpha=lora.alpha, target_modules=lora.targets))
        self.optimizer = torch.optim.SGD([one for one in unet.parameters() if one.requires_grad], lr=0.1)

    def step(self, loss, examples):
        for example in examples:
            (loss([example]) / len(examples)).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()


@pytest.mark.parametrize("lora", [sweep(None), {"rank": 3, "targets": ["to_q", "to_out.0"]}], ids=["full", "lora"])
def test_the_diffusion_example_equals_its_plain_run(tmp_path, pipeline_of, images, monkeypatch, lora):
    base, options = pipeline_of("sd2"), {"resolution": 16, "prompt": "a fox"}
    keys = {"model": str(base), "data": str(images), "options": options, "lora": lora}
    spec = write_spec(tmp_path, 2 if lora else 3, {"steps": 2, "batch_size": 4, "micro_batch_size": 1}, **keys)
    job = forked(spec, EXAMPLES / "own_loop/train.py")

    monkeypatch.setattr(zlaunch, "Session", partial(PlainSession, SpecFile(spec, for_script=True).spec))
    expected = runpy.run_path(EXAMPLES / "own_loop/train.py")["pipeline"].unet
    exec(job.summary["results"][0]["python"], scope := {})
    torch.testing.assert_close(list(scope["unet"].parameters()), list(expected.parameters()), atol=1e-5, rtol=0)
    difference = ImageChops.difference(Image.open(job.output / "sample.png"), Image.open(tmp_path / "sample.png"))
    assert max(high for _, high in difference.getextrema()) <= 1
    if lora:
        (pipeline := pipelines.load(base)).load_lora_weights(job.output / "model")
        torch.testing.assert_close(list(pipeline.unet.parameters()), list(expected.parameters()), atol=1e-5, rtol=0)
    again = exported(job.output / "checkpoints/step-2", tmp_path / "again")
    torch.testing.assert_close(tensors_in(again), tensors_in(job.output / "model"), atol=0, rtol=0)


def test_a_stopped_script_resumes_from_its_last_step_on_other_ranks(tmp_path):
    train = {"steps": 4, "optimizer": "adamw", "batch_size": 3}
    with pytest.raises(Stopped, match="Step 2 is saved"):
        session_loop(write_spec(tmp_path, 2, train), "STOP.number = 15 * (step == 3)")
    with pytest.raises(UsageError, match=r"`train\.learning_rate` was"):
        session_loop(write_spec(tmp_path, 2, train | {"learning_rate": 1}), "")
    with pytest.raises(UsageError, match="other arguments"):
        session_loop(write_spec(tmp_path, 2, train), "", "--lr", "5")
    job = session_loop(spec := write_spec(tmp_path, 3, train), "print('at', step)")

    torch.manual_seed(0)
    frozen, net = torch.nn.Linear(3, 5), torch.nn.Linear(5, 1)
    optimizer = torch.optim.AdamW(net.parameters(), lr=0.1, weight_decay=0)
    for step in range(1, 5):
        net(frozen(torch.eye(3) * step)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(tensors_in(job.output / "model"), net.state_dict(), atol=1e-5, rtol=0)
    assert job.column("step") == [1, 2, 3, 4]
    assert [line for line in job.out.splitlines() if line.startswith("at")] == ["at 3", "at 4"]
    assert "This run is finished" in session_loop(spec, "").out


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("frozen(torch.ones(3))", "frozen was called outside the engine"),
        ("session.run(lambda: session.rank or net(torch.ones(5)))", "Rank 0 calls net where rank 1 calls nothing more"),
        ("session.rank or session.run(list)", "Rank 0 calls `run` where rank 1 calls `step` with 3 examples"),
        ("net.state_dict()", "net is partitioned, so its state dict would hold empty tensors"),
        ("net = torch.nn.Sequential(net, torch.nn.PReLU())", "The loss depends on Sequential, which is outside"),
        ("sys.exit('No data.')", "script.py exited with this: No data."),
    ],
)
def test_a_mistake_in_a_script_is_named(tmp_path, statement, message):
    with pytest.raises(ZlaunchError, match=message):
        session_loop(write_spec(tmp_path, train={"steps": 1}), statement)


def test_in_bf16_the_scripts_own_draws_agree_between_ranks_and_its_arguments_are_not_stored(tmp_path):
    each_step = "torch.distributed.all_gather_object(drawn := [0, 0], torch.rand(1).item()); assert len({*drawn}) == 1"
    job = session_loop(write_spec(tmp_path, train={"steps": 2, "precision": "bf16"}), each_step, "--token", "hf_secret")

    assert job.column("step") == [1, 2]
    assert not [file for file in job.output.rglob("*") if file.is_file() and b"hf_secret" in file.read_bytes()]


def test_a_session_without_its_launcher_says_how_to_start_it():
    with pytest.raises(UsageError, match="zlaunch run SPEC SCRIPT"):
        zlaunch.Session()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_stock_trainer_example_saves_an_adapter_that_loads(tmp_path, llama, device):
    chats = [{"messages": [{"role": "user", "content": row["completion"]}]} for row in tiny.rows(24)]
    data, output = tiny.save_rows(tmp_path / "chats.jsonl", chats), tmp_path / "run"
    (spec := tmp_path / "spec.yaml").write_text(f"output: {output}\nlaunch: {{device: {device}}}")
    done = launchers.zlaunch(
        "run", spec, EXAMPLES / "trainer/train.py", "--model", llama, "--data", data, "--output", output
    )

    assert (done.returncode, done.stderr) == (0, "")
    assert "'loss'" in done.stdout and "Nothing is wrong with it." in done.stdout
    assert (
        len(list(output.glob("checkpoint-*/global_step*/zero_pp_rank_*model_states.pt")))
        == json.loads((output / "summary.json").read_text())["ranks"]
    )
    assert not torch.equal(oracle.logits(oracle.load(output, llama)), oracle.logits(oracle.load(llama)))
    rebuilt = exported(next(output.glob("checkpoint-*/global_step*")), tmp_path / "rebuilt")
    torch.testing.assert_close(tensors_in(rebuilt), {k: v for k, v in tensors_in(output).items() if "/" not in k})


def test_an_accelerate_script_equals_the_plain_loop_and_its_broken_save_is_found(tmp_path, llama):
    (script := tmp_path / "script.py").write_text(ACCELERATE)
    spec = write_spec(tmp_path, zero={"deepspeed": {"stage3_param_persistence_threshold": 0}})
    done = jobs.zlaunch("run", spec, script, llama)

    expected = oracle.load(llama)
    optimizer = torch.optim.SGD(expected.parameters(), 0.1)
    for tokens in torch.arange(5, 53).view(2, 4, 6):
        expected(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    assert done.returncode == 1 and "placeholders is a" in done.stderr, done.stderr
    oracle.assert_same_weights(oracle.load(tmp_path / "run/checkpoints/step-2"), expected)
    assert "step-2 is a" in done.stdout and "train.learning_rate, train.schedule had no effect" in done.stdout
    assert "checkpoints/placeholders" in problems(tmp_path / "run")
