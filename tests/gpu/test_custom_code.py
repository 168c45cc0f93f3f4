"""A custom task and a script with a `Session`, on every GPU of the machine, against plain loops on the CPU."""

import pytest
import torch
import yaml
from safetensors.torch import load_file

from tests.support import jobs, launchers

pytestmark = pytest.mark.gpu

MODELS = """
import torch, zlaunch

def build():
    torch.manual_seed(0)
    return {"frozen": torch.nn.Linear(3, 5).requires_grad_(False), "net": torch.nn.Linear(5, 1)}

def loss_of(models, numbers, device):
    inputs = torch.tensor([[number, 1.0, -1.0] for number in numbers]).to(device, non_blocking=True)
    return models["net"](models["frozen"](inputs)).square().sum()
"""
TASK = """
class Mine(zlaunch.CustomTask):
    def models(self):
        self.both = build()
        return self.both

    def data(self, rows):
        return [0.1 * number for number in range(len(rows))]

    def loss(self, batch, device):
        return loss_of(self.both, batch.examples, device)

    def sample(self, prompts, runner):
        losses = runner.map(lambda number: {"loss": loss_of(self.both, [number], runner.device)}, [1.0, 2.0, 3.0])
        return [" ".join(one["loss"].device.type for one in losses)]
"""
SCRIPT = """
session, models = zlaunch.Session(), build()
session.prepare(**models)
for step in session.steps:
    numbers = [0.1 * number for number in range(7)][4 * (step - 1) : 4 * step]
    session.step(lambda part: loss_of(models, part, session.device), numbers)
session.export()
"""
TRAIN = {"precision": "fp32", "max_grad_norm": 0, "steps": 2}


def assert_equals_the_plain_loop(output):
    exec(MODELS, scope := {})
    models = scope["build"]()
    optimizer = torch.optim.SGD(models["net"].parameters(), lr=0.1)
    for batch in ([0.0, 0.1, 0.2, 0.3], [0.4, 0.5, 0.6]):
        (scope["loss_of"](models, batch, "cpu") / len(batch)).backward()
        optimizer.step()
        optimizer.zero_grad()
    (file,) = (output / "model").glob("*.safetensors")
    torch.testing.assert_close(load_file(file), dict(models["net"].state_dict()), atol=1e-6, rtol=0)


def test_a_custom_task(tmp_path, llama, data):
    (tmp_path / "mine.py").write_text(MODELS + TASK)
    keys = {"task": f"{tmp_path}/mine.py:Mine", "train": TRAIN, "eval": {"prompts": ["?"]}}
    job = jobs.forked(jobs.write_spec(tmp_path, llama, data, "auto", **keys), "launch.device=cuda")

    assert_equals_the_plain_loop(job.output)
    # A tensor of another rank's GPU would open a context there.
    assert jobs.json_lines(job.output / "samples/step-2.jsonl")[0]["answer"] == "cpu cpu cpu"


def test_a_script_with_a_session(tmp_path):
    train = TRAIN | {"optimizer": "sgd", "learning_rate": 0.1, "schedule": "constant"}
    spec = {"output": str(tmp_path / "run"), "launch": {"device": "cuda"}, "train": train}
    (tmp_path / "spec.yaml").write_text(yaml.safe_dump(spec))
    (tmp_path / "script.py").write_text(MODELS + SCRIPT)
    done = launchers.zlaunch("run", tmp_path / "spec.yaml", tmp_path / "script.py")

    assert (done.returncode, done.stderr) == (0, "")
    assert_equals_the_plain_loop(tmp_path / "run")


BATCH_NORM = """
import torch, zlaunch

class Mine(zlaunch.CustomTask):
    def models(self):
        self.norm = torch.nn.BatchNorm1d(1)
        return {"norm": self.norm}

    def data(self, rows):
        return [1.0] * 64

    def loss(self, batch, device):
        inputs = torch.tensor([[number * batch.step] for number in batch.examples]).to(device, non_blocking=True)
        return self.norm(inputs).sum()
"""


def test_batch_norms_statistics_survive_a_resume(tmp_path, llama, data):
    (tmp_path / "mine.py").write_text(BATCH_NORM)
    keys = {"task": f"{tmp_path}/mine.py:Mine", "train": TRAIN | {"batch_size": 64}}
    spec = jobs.write_spec(tmp_path, llama, data, "auto", **keys)
    jobs.forked(spec, "launch.device=cuda", "train.steps=1")
    job = jobs.forked(spec, "launch.device=cuda", "launch.processes=1")

    saved = load_file(job.output / "model/model.safetensors")
    assert (saved["num_batches_tracked"], saved["running_mean"].item()) == (2, pytest.approx(0.9 * 0.1 + 0.1 * 2))
