"""`zlaunch rehearse` and the plan, for classifiers, reward models and encoder-decoders."""

import io
from functools import partial

import pytest
import torch
import transformers

from tests.support import heads, jobs, rewarding, tiny
from tests.support.sweeps import sweep
from tests.support.tasks import checked_task
from zlaunch.progress import Progress
from zlaunch.rehearse import scratch_folder
from zlaunch.rehearse.job import rehearse_job
from zlaunch.spec import SpecFile
from zlaunch.tasks import task_class
from zlaunch.ui.screen import Screen


def spec_of(folder, name, rows=None, **sections):
    base = heads.save_base(folder / "base", name)
    classifies = heads.BASES[name][1] != "Seq2SeqLM"
    data = tiny.save_rows(folder / "rows.jsonl", rows or (heads.labelled(9) if classifies else tiny.rows(9)))
    return base, jobs.write_spec(folder, base, data, task="classify" if classifies else "sft", **sections)


@pytest.mark.parametrize(
    ("name", "lora"),
    [("distilbert", {}), sweep("t5", None), sweep("bart", {}), sweep("roberta", None), sweep("llama", {})],
)
def test_a_full_size_model_with_no_weights_is_rehearsed(tmp_path, name, lora):
    base, spec = spec_of(tmp_path, name, lora=lora, data_keys={"eval": 0.2}, eval={"prompts": ["red"]})
    (base / "model.safetensors").unlink()
    transformers.CONFIG_MAPPING[heads.BASES[name][0]](decoder_start_token_id=0).save_pretrained(base)
    with scratch_folder() as folder:
        rehearse_job(SpecFile(spec), folder, Screen(out := io.StringIO()), partial(jobs.fork_ranks, None))

    assert "to the weights of the uninterrupted run" in " ".join(out.getvalue().split())
    assert "The rehearsal passed" in out.getvalue()


@pytest.mark.sweep
@pytest.mark.parametrize("pairs", [True, False])
def test_a_reward_model_is_rehearsed(tmp_path, llama, pairs):
    rows = rewarding.pairs(9) if pairs else [row | {"score": 2} for row in tiny.rows(9)]
    spec = rewarding.spec_of(tmp_path, llama, rows, lora={}, data_keys={"eval": 0.2}, eval={"prompts": ["red"]})
    with scratch_folder() as folder:
        rehearse_job(SpecFile(spec), folder, Screen(out := io.StringIO()), partial(jobs.fork_ranks, None))

    assert "The rehearsal passed" in out.getvalue()


def test_a_reward_models_lengths_are_those_of_one_text(tmp_path, llama):
    for row in ({"chosen": "a" * 20, "rejected": "b"}, {"text": "a" * 20, "score": 1}):
        task, _ = checked_task(rewarding.spec_of(tmp_path, llama, [row]))
        assert task.data_preview(Progress()).lengths.startswith("22 to 22 tokens")
        assert not task.activations.guessed
        assert task.split_obstacle()


@pytest.mark.parametrize("name", ["distilbert", "flan-t5"])
def test_the_plan_counts_what_a_pass_keeps(tmp_path, name):
    """One row has the longest prompt, and another the longest answer."""
    rows = [{"prompt": "x" * 90, "completion": "y"}, {"prompt": "x", "completion": "z" * 60}]
    base, file = spec_of(tmp_path, name, rows, train={"precision": "fp32"})
    spec = SpecFile(file).spec
    task = task_class(spec)(spec, task_class(spec).prepare(spec, Progress()), Progress())
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    model = task.kind.auto_class.from_pretrained(base).train()
    answers = {"text_target": [row["completion"] for row in rows]} if name == "flan-t5" else {}
    inputs = tokenizer([row["prompt"] for row in rows], **answers, padding=True, return_tensors="pt")
    kept = set()
    with torch.autograd.graph.saved_tensors_hooks(lambda one: kept.add(one.untyped_storage()) or one, lambda one: one):
        model(**inputs)

    real = sum(one.nbytes() for one in kept - {weight.untyped_storage() for weight in model.parameters()})
    assert not task.activations.guessed
    assert 1 <= task.activations.kept * 2 * task.examples.sizes.max() / real < 2
