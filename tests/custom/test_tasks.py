"""`task: file.py:Class`, against the same models and loss in a plain loop."""

import json
import random
import textwrap
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from transformers import AutoModel

from tests.support import jobs, oracle, tiny
from tests.support.files import tensors_in
from tests.support.rescue import exported, problems
from tests.support.sweeps import sweep
from zlaunch.errors import UsageError

DISTIL = f"{Path(__file__).parents[2]}/examples/distil/task.py:Distil"
# A loaded body, and a new head that shares its embedding and has a frozen layer and a buffer of its own.
TASK = """
import copy
import sys
import torch
from torch import nn
from transformers import AutoModel
import zlaunch


def head_for(body):
    torch.manual_seed(5)
    head = nn.Sequential(nn.Linear(20, 20).requires_grad_(False), nn.Linear(20, 263))
    head[1].weight = body.embed_tokens.weight
    head.register_buffer("scale", torch.tensor([2.0]))
    return head


def loss_of(body, head, rows):
    tokens = torch.tensor([list(row["prompt"].encode()[:2]) for row in rows])
    logits = head(body(tokens, use_cache=False).last_hidden_state[:, -1]) * head.scale
    return nn.functional.cross_entropy(logits, torch.tensor([len(row["completion"]) for row in rows]), reduction="sum")


class Mine(zlaunch.CustomTask):
    columns = ("prompt", "completion")

    def models(self):
        self.body = self.load(AutoModel, self.spec.model.path)
        self.head = head_for(self.body)
        models = {"head": self.head, "body": self.body}
        # MODELS
        return models

    def loss(self, batch, device):
        # LOSS
        return loss_of(self.body, self.head, batch.examples)

    def sample(self, prompts, runner):
        rows = [{"prompt": prompt, "completion": ""} for prompt in prompts]
        return [f"{runner.run(lambda: loss_of(self.body, self.head, [row])):.3f}" for row in rows]


# Every job of this task shows that a user's names can't clash with those of the internal `Task`.
from zlaunch.tasks.base import Task

for name in {*vars(Task), *Task.__annotations__} - {*dir(zlaunch.CustomTask), "spec"}:
    setattr(Mine, name, property(lambda self, name=name: sys.exit(f"zlaunch used the task's own {name}")))
"""


def spec_of(folder, base, data, ranks=2, models="", loss="", **sections):
    folder.mkdir(exist_ok=True)
    (folder / "mine.py").write_text(TASK.replace("# MODELS", models).replace("# LOSS", loss))
    return jobs.write_spec(folder, base, data, ranks, task=f"{folder}/mine.py:Mine", **sections)


def descend(parameters, losses):
    optimizer = torch.optim.SGD([parameter for parameter in parameters if parameter.requires_grad], lr=0.1)
    for loss in losses:
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize("lora", [None, {"rank": 3}], ids=["full", "lora"])
def test_the_distillation_example_equals_the_plain_loop_across_a_resume(tmp_path, llama, tied_llama, rows, lora):
    chats = [{"messages": [{"role": "user", "content": row["completion"]}]} for row in rows]
    keys = {"task": DISTIL, "lora": lora, "options": {"teacher": str(tied_llama)}}
    train = {"max_grad_norm": 0, "gradient_checkpointing": True}
    spec = jobs.write_spec(tmp_path, llama, tiny.save_rows(tmp_path / "chats.jsonl", chats), train=train, **keys)
    jobs.forked(spec, "train.steps=1")
    job = jobs.forked(spec, "train.steps=2", "launch.processes=3")

    student, teacher = oracle.load(llama), oracle.load(tied_llama)
    if lora:
        torch.manual_seed(0)
        student = peft.get_peft_model(student, peft.LoraConfig(r=3, lora_alpha=6, target_modules="all-linear"))

    def divergence(row):
        tokens = tiny.tokenizer()(row["completion"], return_tensors="pt").input_ids
        taught, guessed = (model(tokens).logits[0].log_softmax(-1) for model in (teacher, student))
        return (taught.exp() * (taught - guessed)).sum(-1)

    descend(student.parameters(), (torch.cat(list(map(divergence, batch))).mean() for batch in (rows[:4], rows[4:])))
    scope = {}
    exec(job.summary["results"][0]["python"], scope)
    oracle.assert_same_weights(scope["student"], student)
    assert (job.summary["resumed_from"], job.column("step")) == (1, [1, 2])
    again = exported(job.output / "checkpoints/step-2", tmp_path / "again")
    torch.testing.assert_close(tensors_in(again), tensors_in(job.output / "model"), atol=0, rtol=0)
    with pytest.raises(UsageError, match=r"`options\.teacher` was"):
        jobs.prepared(spec, "train.steps=3", f"options.teacher={llama}")


def test_a_tensor_that_two_models_share_trains_as_one_and_is_saved_in_both(tmp_path, llama, rows):
    """Tied weights must not be lost on saving."""
    data = tmp_path / "rows.csv"
    data.write_text(
        "My rows\r\n\r\nPrompt;Completion\r\n" + "".join(f"{r['prompt']};{r['completion']}\r\n" for r in rows)
    )
    spec = spec_of(tmp_path, llama, data, 3, train={"max_grad_norm": 0}, eval={"prompts": "Hi"})
    job = jobs.forked(spec)

    exec(TASK, own := {})
    head = own["head_for"](body := AutoModel.from_pretrained(llama))
    losses = (own["loss_of"](body, head, batch) / len(batch) for batch in (rows[:4], rows[4:]))
    descend(nn.ModuleList([body, head]).parameters(), losses)
    oracle.assert_same_weights(AutoModel.from_pretrained(job.output / "model/body"), body)
    torch.testing.assert_close(
        load_file(job.output / "model/head/model.safetensors"), head.state_dict(), atol=1e-5, rtol=0
    )
    answer = json.loads((job.output / "samples/step-2.jsonl").read_text())["answer"]
    assert float(answer) == pytest.approx(
        own["loss_of"](body, head, [{"prompt": "Hi", "completion": ""}]).item(), abs=1e-3
    )
    assert not problems(job.output)
    assert "This run is finished" in jobs.forked(spec).out
    again = tensors_in(exported(job.output / "checkpoints/step-2", tmp_path / "again"))
    assert tensors_in(job.output / "model").keys() - again.keys() == {"head/0.weight", "head/0.bias"}  # frozen
    assert again["head/scale"].tolist() == [2.0]


CLASSIFIER = """
import random, torch, zlaunch
from transformers import AutoModelForSequenceClassification

class Classifier(zlaunch.CustomTask):
    def models(self):
        self.model = self.load(AutoModelForSequenceClassification, self.spec.model.path, num_labels=3).eval()
        self.model.config.pad_token_id = 9
        self.model.model.layers[0].requires_grad_(False)
        return {"model": self.model}

    def data(self, rows):
        return random.sample(range(10, 99), 4)

    def loss(self, batch, device):
        tokens = torch.tensor([[1, example] for example in batch.examples])
        return torch.nn.functional.cross_entropy(self.model(tokens).logits, tokens[:, 1] % 3, reduction="sum")
"""


@pytest.mark.parametrize("lora", [None, {}], ids=["full", "lora"])
def test_a_new_head_trains_and_the_codes_own_choices_stand(tmp_path, data, lora):
    """Its eval mode, its frozen layer, its config, and a shuffle that it does not seed."""
    base = tiny.save_model(tmp_path / "base", attention_dropout=0.5)
    (tmp_path / "mine.py").write_text(CLASSIFIER)
    spec = jobs.write_spec(tmp_path, base, data, task=f"{tmp_path}/mine.py:Classifier", lora=lora)
    jobs.forked(spec, "train.steps=1")
    exec(json.loads((tmp_path / "run/summary.json").read_text())["results"][0]["python"], scope := {})
    job = jobs.forked(spec, "train.steps=2")

    tokens = torch.tensor([[1, example] for example in random.Random(0).sample(range(10, 99), 4)])
    loss = nn.functional.cross_entropy(scope["model"](tokens).logits, tokens[:, 1] % 3).item()
    assert job.column("loss")[0] > job.column("loss")[1] == pytest.approx(loss, rel=1e-5)
    if lora is None:
        assert scope["model"].config.pad_token_id == 9
    else:
        assert not [key for key in tensors_in(job.output / "model") if ".layers.0." in key]


@pytest.mark.parametrize("stage", [3, sweep(2)])
def test_a_loss_may_detach_one_of_its_forward_passes(tmp_path, llama, data, rows, stage):
    """As PPO does for the old policy."""
    new = "loss_of(self.body, self.head, batch.examples)"
    loss = f"old = {new}.detach(); return ({new} - old).exp()"  # whose gradient is the loss's own
    zero = {} if stage == 3 else {"stage": stage, "resident": None, "deepspeed": {}}
    job = jobs.forked(spec_of(tmp_path, llama, data, loss=loss, train={"max_grad_norm": 0}, zero=zero))

    exec(TASK, own := {})
    head = own["head_for"](body := AutoModel.from_pretrained(llama))
    losses = (own["loss_of"](body, head, batch) / len(batch) for batch in (rows[:4], rows[4:]))
    descend(nn.ModuleList([body, head]).parameters(), losses)
    oracle.assert_same_weights(AutoModel.from_pretrained(job.output / "model/body"), body)


def test_ranks_that_call_different_modules_are_told_which(tmp_path, llama, data):
    astray = "torch.distributed.get_rank() and self.head[0](torch.ones(20))"
    error = jobs.failure(spec_of(tmp_path, llama, data, loss=astray))
    assert str(error).startswith("Rank 0 calls body.embed_tokens where rank 1 calls head.0.")


@pytest.mark.parametrize(
    ("models", "override", "message"),
    [
        ("del models['body']", "", "the LlamaModel of .* was loaded and left out"),
        ("models['twin'] = copy.deepcopy(self.body)", "", r"twin\.embed_tokens\.weight has no values"),
        ("models['net'] = type('ControlNet', (nn.Sequential,), {})(copy.deepcopy(self.body))", "", "`data.control`"),
        ("models['train'] = nn.Linear(1, 1)", "", "can't be named 'train'"),
        ("self.body.extra = nn.Linear(1, 1)", "", r"knows extra\.weight, extra\.bias otherwise"),
        ("models['other'] = AutoModel.from_pretrained(self.spec.model.path)", "", "must come from `load`"),
        ("self.body.requires_grad_(False)", "lora.rank=2", "no model can take it"),
        ("", "train.learning_rate={head: 1}", "one for each of head, body"),
        ("", "data.max_length=9", "has no meaning for"),
        ("del self.body.layers[1:]", "", r"layers\.1\..* is no longer as its files have it"),
        ("nn.init.zeros_(self.body.norm.weight)", "", r"norm\.weight was set in the LlamaModel"),
        ("self.load(AutoModel, self.spec.model.path, colour=1)", "", "has no colour"),
        ("self.columns = ['label']", "", r"rows\.jsonl:1: this row has no label"),
    ],
)
def test_what_is_wrong_is_named_before_any_rank_starts(tmp_path, llama, data, models, override, message):
    with pytest.raises(UsageError, match=message):
        jobs.prepared(spec_of(tmp_path, llama, data, models=models), *filter(None, [override]))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("mine.py:Other", "no class Other"),
        ("mine.py:Half", "no method loss"),
        ("mine.py:Built", "must take no arguments"),
        ("no.py:A", "no file"),
    ],
)
def test_a_wrong_class_is_named(tmp_path, name, message):
    code = """
        import zlaunch
        class Half(zlaunch.CustomTask):
            def models(self): ...
        class Built(Half):
            def __init__(self, spec, inputs, progress): ...
            def loss(self, batch, device): ...
    """
    (tmp_path / "mine.py").write_text(textwrap.dedent(code))
    (tmp_path / "spec.yaml").write_text(f"task: {tmp_path / name}\noutput: {tmp_path / 'run'}")
    with pytest.raises(UsageError, match=message):
        jobs.prepared(tmp_path / "spec.yaml")


def test_stage_2_refuses_to_cast_a_model_that_was_loaded_in_another_precision(tmp_path, llama, data):
    (tmp_path / "mine.py").write_text(TASK.replace("self.spec.model.path)", "self.spec.model.path, precision='fp32')"))
    spec = jobs.write_spec(tmp_path, llama, data, task=f"{tmp_path}/mine.py:Mine", train={"precision": "bf16"})
    with pytest.raises(UsageError, match="LlamaModel is loaded in another"):
        jobs.prepared(spec, "zero.stage=2", "zero.resident=auto")
