"""`zlaunch eval` of a custom task, whose results it reads back into the user's own models."""

import pytest
from safetensors.torch import load_file

from tests.support import jobs, pipelines, tiny
from tests.support.sweeps import sweep
from zlaunch.errors import UsageError

# Its loss couples a micro-batch's examples, and its head has statistics that only the result's buffers hold.
TASK = """
import diffusers
import torch
from torch import nn
from transformers import AutoModel
import zlaunch


class Lengths(zlaunch.CustomTask):
    columns = ("prompt", "completion")
    measures = ("error",)

    def models(self):
        self.head = nn.Sequential(nn.Linear(20, 3), nn.InstanceNorm1d(1, track_running_stats=True), nn.Linear(3, 1))
        if self.spec.options["library"] == "diffusers":
            self.body = self.load(diffusers.UNet2DConditionModel, self.spec.model.path, subfolder="unet")
        else:
            self.body = self.load(AutoModel, self.spec.model.path)
        return {"head": self.head, "body": self.body}

    def guesses(self, rows):
        tokens = torch.tensor([list(row["prompt"].encode()[:2]) for row in rows])
        if self.spec.options["library"] == "diffusers":
            noise = (tokens[:, :1, None, None] * torch.arange(256).view(4, 8, 8)).sin()
            text = noise.flatten(1)[:, None, : self.body.config.cross_attention_dim]
            hidden = self.body(noise, 1, text).sample.flatten(1)[:, :20]
        else:
            hidden = self.body(tokens, use_cache=False).last_hidden_state[:, -1]
        return self.head(hidden[:, None]).flatten()

    def loss(self, batch, device):
        guesses = self.guesses(batch.examples)
        errors = guesses - torch.tensor([len(row["completion"]) / 10 for row in batch.examples])
        batch.measured["error"] = errors.detach().sum()
        return errors.square().sum() + guesses.sum().square()

    @zlaunch.measure
    def bias(self, examples, runner):
        return runner.run(lambda: self.head[2].bias.sum() * len(examples))

    @zlaunch.measure
    def exact_match(self, examples, runner):
        guesses = runner.map(self.guesses, examples, lambda row: [row])
        return [
            zlaunch.Answer(row["prompt"], str(len(row["completion"]) / 10), f"{guess.item()}" if n else " 3.1")
            for n, (row, guess) in enumerate(zip(examples, guesses))
        ]

    def evaluate(self):
        raise AssertionError("zlaunch used a name of the task's own")

    answers = evaluate
"""
HELD_OUT = [
    {"prompt": prompt, "completion": "x" * length}
    for prompt, length in zip(["ab", "cd", "ef", "gh", "ij"], (31, 2, 9, 4, 17), strict=True)
]


@pytest.mark.parametrize(
    ("library", "lora"), [("transformers", None), ("transformers", {"rank": 3}), sweep("diffusers", {"rank": 3})]
)
def test_a_custom_task_has_the_runs_loss_and_its_own_measures(tmp_path, llama, data, evaluated, library, lora):
    (tmp_path / "mine.py").write_text(TASK)
    spec = jobs.write_spec(
        tmp_path,
        llama if library == "transformers" else pipelines.save(tmp_path / "sd", "sd"),
        data,
        ranks=1,
        task=f"{tmp_path}/mine.py:Lengths",
        data_keys={"eval": str(tiny.save_rows(tmp_path / "held-out.jsonl", HELD_OUT))},
        options={"library": library},
        lora=lora,
        train={"steps": 3, "micro_batch_size": 2},
    )
    job = jobs.forked(spec)

    report = evaluated(spec, "base", job.output, job.output / "checkpoints/step-3")
    base, result, checkpoint = report["models"].values()
    assert base["loss"] == pytest.approx(job.summary["eval_loss_before"], rel=1e-5)
    assert result["loss"] == pytest.approx(job.summary["eval_loss"], rel=1e-5)
    assert checkpoint == pytest.approx(result)
    lines = [line for line in report["lines"] if line["model"] == str(job.output / "model")]
    assert [line["prompt"] for line in lines] == [row["prompt"] for row in HELD_OUT]
    assert (result["exact_match"], result["token_accuracy"]) == (0.2, None)
    assert result["bias"] == pytest.approx(5 * load_file(job.output / "model/head/model.safetensors")["2.bias"].item())
    assert base["error"] != pytest.approx(result["error"])
    with pytest.raises(UsageError, match="There is no folder"):
        evaluated(spec, llama)
