"""A result holds no private path, its base is found wherever it has moved, and a changed base is never exported."""

import json
import shlex
import shutil
import textwrap
from functools import partial
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support import faults, jobs, oracle, pipelines, single_file, tiny
from tests.support.files import tensors_in
from tests.support.rescue import exported, options_asked_for, problems
from tests.support.sweeps import sweep
from zlaunch.errors import UsageError
from zlaunch.export.peft import published_base
from zlaunch.generate.images import Sampler
from zlaunch.generate.result import loadable_result
from zlaunch.generate.text import TextGenerator
from zlaunch.job.plan import Planner
from zlaunch.models.side_files import amend_config
from zlaunch.progress import Progress
from zlaunch.rescue import ExportOptions
from zlaunch.rescue.examine import report_on

CLASSIFIER = """
import torch
from transformers import AutoModelForSequenceClassification
import zlaunch


class Tickets(zlaunch.CustomTask):
    def models(self):
        labels = {0: "bill", 1: "bug", 2: "other"}
        self.model = self.load(AutoModelForSequenceClassification, self.spec.model.path, id2label=labels)
        self.model.config.pad_token_id = 7
        return {"classifier": self.model}

    def loss(self, batch, device):
        tokens = torch.tensor([list(row["prompt"].encode()[:2]) for row in batch.examples])
        labels = torch.tensor([len(row["completion"]) % 3 for row in batch.examples])
        return torch.nn.functional.cross_entropy(self.model(tokens, use_cache=False).logits, labels, reduction="sum")
"""


def retrain(base):
    file = max(base.rglob("*.safetensors"))
    save_file({key: value + 0.5 for key, value in load_file(file).items()}, file, {"format": "pt"})


def shadow(base):
    """Loaders prefer this file to the shards, which stay as they were."""
    save_file({key: value + 0.5 for key, value in tensors_in(base).items()}, base / "model.safetensors")


def move(base):
    base.rename(base.with_name("shelved"))


def assert_hides(secret, *folders):
    files = [file for folder in folders for file in folder.rglob("*") if file.is_file()]
    files = [file for file in files if file.name != "adapter_config.json"]  # from which peft loads the base
    assert files
    assert not [file for file in files if secret.encode() in file.read_bytes()]


def spec_of(task, folder, request, ranks=1, **sections):
    """A LoRA on `folder / "base"`."""
    base = request.getfixturevalue("pipeline_of")("sd") if task == "diffusion" else request.getfixturevalue("llama")
    base = shutil.copytree(base, folder / "base")
    data = request.getfixturevalue("images" if task == "diffusion" else "data")
    if task == "diffusion":
        sections["data_keys"] = {"resolution": 16}
    if task == "custom":
        (folder / "tickets.py").write_text(CLASSIFIER)
        task = f"{folder}/tickets.py:Tickets"
    return jobs.write_spec(folder, base, data, ranks, task=task, lora={"rank": 3}, train={"steps": 2}, **sections)


def test_a_result_hides_its_paths_and_its_base_is_found_by_content(tmp_path, request, monkeypatch):
    (project := tmp_path / "alice").mkdir()
    monkeypatch.chdir(project)
    spec = spec_of(
        "sft", project, request, export={"merge": True}, zero={"stage": 2, "resident": None, "deepspeed": {}}
    )
    amend_config(project / "base", _name_or_path=str(project / "earlier"))
    job = jobs.forked(spec)
    expected = oracle.logits(oracle.load(job.output / "merged"))

    assert_hides("alice", job.output / "model", job.output / "merged")
    bare = shutil.copytree(job.output / "model", tmp_path / "bare")
    for number, path in enumerate([job.output / "checkpoints/step-2", job.output, job.output / "model", bare]):
        again = exported(path, tmp_path / f"again-{number}", merge=True)
        assert {file.name for file in again.iterdir()} == {file.name for file in (job.output / "merged").iterdir()}
        assert_hides(tmp_path.name, again)
        card = (again / "README.md").read_text()
        assert f"from_pretrained('again-{number}')" in card
        assert ("ZeRO-2" in card and "steps: 2" in card) == (path != bare)
    card = (job.output / "model/README.md").read_text()
    assert "ZeRO-2" in card
    shutil.copytree(job.output / "model", "model")
    exec(textwrap.dedent(card.partition("## Loading")[2].partition("## ")[0]), scope := {})
    torch.testing.assert_close(oracle.logits(scope["model"]), expected)

    monkeypatch.chdir(tmp_path)
    torch.testing.assert_close(
        oracle.logits(peft.AutoPeftModelForCausalLM.from_pretrained(job.output / "model")), expected
    )
    retrain(shutil.copytree(project / "base", tmp_path / "base"))  # another model of the same name

    run = project.rename(tmp_path / "bob") / "run"
    assert f"Its base model is now at {tmp_path}/bob/base." in report_on(run)["notes"]
    assert not problems(run)
    torch.testing.assert_close(
        oracle.logits(TextGenerator(loadable_result(run), ExportOptions(), Progress()).load()), expected
    )
    for name, path in (("b", run), ("c", run / "model")):
        torch.testing.assert_close(oracle.logits(oracle.load(exported(path, tmp_path / name, merge=True))), expected)

    retrain((tmp_path / "bob").rename(project) / "base")
    assert "its files have changed" in problems(job.output)
    assert options_asked_for(job.output / "checkpoints/step-2") == ["--base", "BASE_MODEL"]
    for path in (job.output, job.output / "model"):
        with pytest.raises(UsageError, match="with --base"):
            exported(path, tmp_path / "d", merge=True)
    with pytest.raises(UsageError, match="its files have changed"):
        TextGenerator(loadable_result(job.output), ExportOptions(), Progress())


def test_a_base_in_the_hubs_cache_is_named_by_its_id(tmp_path):
    (snapshot := tmp_path / "hub/models--our--llama/snapshots/abc123").mkdir(parents=True)
    assert published_base(str(snapshot)) == {"base_model_name_or_path": "our/llama", "revision": "abc123"}


@pytest.mark.parametrize(
    ("task", "fault", "moment", "ranks"),
    [
        ("sft", shadow, faults.STEP, 2),
        ("sft", move, faults.STEP, 1),
        ("sft", retrain, "zlaunch.export.peft:TrainedPeftAdapter.check_stock_loader", 1),
        ("custom", retrain, faults.STEP, 1),
        ("diffusion", retrain, faults.STEP, 1),
        sweep("custom", move, faults.STEP, 1),
        sweep("diffusion", move, faults.STEP, 1),
    ],
)
def test_a_base_that_changes_during_the_run_is_not_exported(tmp_path, request, task, fault, moment, ranks):
    keys = {} if task == "custom" else {"export": {"merge": True}}
    keys |= {"checkpoint": {"every": "never"}} if fault is shadow else {}
    spec = spec_of(task, tmp_path, request, ranks, **keys)
    original = shutil.copytree(tmp_path / "base", tmp_path / "original")
    error = str(jobs.failure(spec, work=faults.at_call(moment, 1, partial(fault, tmp_path / "base"), rank=0)))

    assert f"The base model {tmp_path / 'base'} has {'moved' if fault is move else 'changed'}" in error
    assert not any((tmp_path / "run" / name).exists() for name in ("model", "merged", "comfyui.safetensors"))
    assert error.count("zlaunch export") == 1
    _, _, checkpoint, out, flag, base, *merge = shlex.split(error.splitlines()[-1])
    assert (checkpoint, flag) == (f"{tmp_path}/run/checkpoints/step-2", "--base")
    assert base == (str(tmp_path / "shelved") if fault is move else "ORIGINAL_BASE")
    out = exported(Path(checkpoint), Path(out), base=base if fault is move else original, merge=bool(merge))

    if ranks == 1 and fault is not move and task != "sft":
        return
    shutil.rmtree(tmp_path / "base", ignore_errors=True)
    original.rename(tmp_path / "base")
    job = jobs.forked(spec)
    assert job.summary["resumed_from"] == 2
    expected = tensors_in(job.output / ("merged" if merge else "model"))
    torch.testing.assert_close(tensors_in(out), expected, atol=0, rtol=0)


@pytest.mark.sweep
def test_a_diffusion_lora_hides_its_paths_and_moves_with_its_base(tmp_path, request):
    (project := tmp_path / "alice").mkdir()
    spec = spec_of("diffusion", project, request, export={"merge": True})
    amend_config(project / "base/unet", _name_or_path=str(project / "earlier"))
    jobs.forked(spec)
    run = project.rename(tmp_path / "bob") / "run"

    assert_hides("alice", run / "model", run / "merged")
    assert not problems(run)
    assert Sampler(loadable_result(run), ExportOptions(), Progress()).load().get_active_adapters()
    again = exported(run / "model", tmp_path / "again", merge=True)
    torch.testing.assert_close(tensors_in(again), tensors_in(run / "merged"))


@pytest.mark.sweep
def test_a_single_file_is_found_by_its_content_where_its_conversion_is_gone(tmp_path, pipeline_of, images):
    (project := tmp_path / "alice").mkdir()
    tensors = {key: one.contiguous() for key, one in single_file.checkpoint(pipelines.load(pipeline_of("sd"))).items()}
    save_file(tensors, project / "one.safetensors")
    keys = {"model_keys": {"config": str(pipeline_of("sd"))}, "data_keys": {"resolution": 16}, "train": {"steps": 1}}
    job = jobs.forked(
        jobs.write_spec(project, project / "one.safetensors", images, 1, task="diffusion", lora={}, **keys)
    )
    shutil.rmtree(json.loads((job.output / "config/run.json").read_text())["export"]["model"])
    run = project.rename(tmp_path / "bob") / "run"

    assert_hides("alice", run / "model")
    assert f"Its base model is now at {tmp_path}/bob/one.safetensors." in report_on(run)["notes"]
    save_file({key: value * 2 for key, value in tensors.items()}, tmp_path / "bob/one.safetensors")
    with pytest.raises(UsageError, match=r"one\.safetensors.*--base"):
        exported(run / "model", tmp_path / "merged", merge=True)


def test_a_custom_classifier_loads_with_its_labels_and_merges(tmp_path, request):
    (project := tmp_path / "alice").mkdir()
    job = jobs.forked(spec_of("custom", project, request))
    exec(job.summary["results"][0]["python"], scope := {})
    classify = partial(transformers.pipeline, "text-classification", top_k=None)
    (expected,) = classify(model=scope["classifier"], tokenizer=tiny.tokenizer())(["red fox"])

    assert {one["label"] for one in expected} == {"bill", "bug", "other"}
    assert scope["classifier"].config.pad_token_id == 7
    assert_hides("alice", job.output / "model")
    run = project.rename(tmp_path / "bob") / "run"
    for number, path in enumerate([run, run / "model"]):
        merged = exported(path, tmp_path / f"merged-{number}", merge=True)
        assert classify(model=str(merged))(["red fox"]) == [[pytest.approx(one, abs=1e-5) for one in expected]]
        assert json.loads((merged / "config.json").read_text())["pad_token_id"] == 7


def test_a_custom_checkpoint_is_merged_from_its_unrounded_adapter(tmp_path, request):
    job = jobs.forked(spec_of("custom", tmp_path, request, export={"dtype": "bf16"}))
    checkpoint = job.output / "checkpoints" / "step-2"
    adapter = exported(checkpoint, tmp_path / "adapter", dtype="fp32")

    merged = tensors_in(exported(checkpoint, tmp_path / "merged", merge=True))
    torch.testing.assert_close(merged, tensors_in(exported(adapter, tmp_path / "again", merge=True)), rtol=0, atol=0)


def test_a_custom_task_with_a_lora_is_planned(tmp_path, request):
    forecast = Planner(spec_of("custom", tmp_path, request), (), None).forecast()

    assert 0 < forecast.plan.sizes.trainable < forecast.plan.sizes.parameters


@pytest.mark.parametrize("has_config", [False, True])
def test_an_adapter_as_the_model_is_told_how_to_build_on_it(tmp_path, llama, data, has_config):
    peft.LoraConfig().save_pretrained(tmp_path / "adapter")
    if has_config:
        shutil.copy(llama / "config.json", tmp_path / "adapter")

    with pytest.raises(UsageError, match=r"lora\.init.*zlaunch export ADAPTER MERGED --merge"):
        jobs.prepared(jobs.write_spec(tmp_path, tmp_path / "adapter", data))
