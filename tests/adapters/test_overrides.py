"""`model.overrides`, against the stock loader with the same config."""

import json

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support import jobs, oracle, tiny
from tests.support.rescue import exported
from tests.support.sweeps import sweep
from zlaunch.errors import UsageError
from zlaunch.generate.result import loadable_result
from zlaunch.generate.text import TextGenerator
from zlaunch.models.overrides import Overrides
from zlaunch.progress import Progress
from zlaunch.rescue import ExportOptions

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
LINEAR = {"rope_type": "linear", "factor": 2.0}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
OLD_LLAMA = {"model_type": "llama", "rope_theta": 5e5, "rope_scaling": LLAMA3, "max_position_embeddings": 131072}
MROPE = {"type": "mrope", "mrope_section": [16, 24, 24]}
FLAT_QWEN = {"model_type": "qwen2_5_vl", "hidden_size": 3584, "rope_theta": 1e6, "rope_scaling": MROPE}
GEMMA = {"model_type": "gemma3", "text_config": {"model_type": "gemma3_text", "rope_scaling": LINEAR | {"factor": 8.0}}}


def file_of(folder):
    return json.loads((folder / "config.json").read_text())


def overridden(folder, file, values):
    (folder / "config.json").write_text(json.dumps(file))
    return Overrides(folder, AutoConfig.from_pretrained(folder), values)


@pytest.mark.parametrize("lora", [{"rank": 3}, sweep(None)], ids=["lora", "full"])
def test_it_trains_with_them_and_every_result_behaves_so(tmp_path, llama, data, rows, lora):
    values = {"rope_scaling": YARN, "rope_theta": 50.0, "max_position_embeddings": 256, "rms_norm_eps": 0.01}
    keys = {"model_keys": {"overrides": values}, "lora": lora, "export": {"merge": bool(lora)}}
    job = jobs.forked(jobs.write_spec(tmp_path, llama, data, 1 if lora else 3, train={"max_grad_norm": 0}, **keys))

    stock = {"rope_parameters": YARN | {"rope_theta": 50.0}, "max_position_embeddings": 256, "rms_norm_eps": 0.01}
    config = AutoConfig.from_pretrained(llama, **stock)
    model = AutoModelForCausalLM.from_pretrained(llama, config=config)
    assert job.column("loss")[0] == pytest.approx(oracle.mean_loss(model, tiny.tokenizer(), rows[:4]).item(), rel=1e-5)
    model.save_pretrained(tmp_path / "stock")
    tiny.tokenizer().save_pretrained(tmp_path / "stock")
    sgd = lora and {"r": 3, "lora_alpha": 6}
    expected = oracle.logits(oracle.train(tmp_path / "stock", [rows[:4], rows[4:]], [0.1, 0.1], lora=sgd).model)

    result = job.output / "model"
    wholes = [job.output / "merged", exported(result, tmp_path / "merged", merge=True)] if lora else [result]
    exec(job.summary["results"][0]["python"], scope := {})
    sampled = TextGenerator(loadable_result(result), ExportOptions(), Progress()).load()
    for loaded in (scope["model"], sampled, *map(oracle.load, wholes)):
        torch.testing.assert_close(oracle.logits(loaded), expected, atol=2e-5, rtol=0)
    assert all(file_of(folder) == file_of(llama) | stock for folder in wholes)
    assert "yarn" in (result / "README.md").read_text()


@pytest.mark.parametrize(
    ("file", "values", "changed"),
    [
        (OLD_LLAMA, {"rope_parameters": YARN}, {"rope_scaling": YARN}),
        (OLD_LLAMA, {"rope_theta": 1e6, "attention_dropout": 0.1}, {"rope_theta": 1e6, "attention_dropout": 0.1}),
        (OLD_LLAMA, {"rope_scaling": None}, {"rope_scaling": None}),
        ({"model_type": "gpt2"}, {"resid_pdrop": 0.0}, {"resid_pdrop": 0.0}),
        (
            OLD_LLAMA,
            {"rope_scaling": {"rope_type": "yarn", "factor": 4}},
            {"rope_scaling": YARN | {"original_max_position_embeddings": 131072}},
        ),
        ({"model_type": "llama"}, {"rms_norm_eps": 1}, {"rms_norm_eps": 1.0}),
        (FLAT_QWEN, {"text_config": {"rope_theta": 5e6}}, {"rope_theta": 5e6}),
        (FLAT_QWEN, {"rope_scaling": YARN}, {"rope_scaling": MROPE | YARN | {"type": "yarn"}}),
        (GEMMA, {"rope_scaling": {"factor": 2.0}}, {"text_config": GEMMA["text_config"] | {"rope_scaling": LINEAR}}),
        (GEMMA, {"attention_dropout": 0.1}, {"text_config": GEMMA["text_config"] | {"attention_dropout": 0.1}}),
        (GEMMA, {"vision_config": {"attention_dropout": 0.1}}, {"vision_config": {"attention_dropout": 0.1}}),
    ],
)
def test_a_file_changes_only_in_those_keys_and_keeps_its_spelling(tmp_path, file, values, changed):
    overrides = overridden(tmp_path, file, values)
    by_arguments = AutoConfig.from_pretrained(tmp_path, **overrides.loader_options)
    overrides.amend_config(tmp_path)

    assert file_of(tmp_path) == file | changed
    assert AutoConfig.from_pretrained(tmp_path).to_dict() == overrides.config.to_dict() == by_arguments.to_dict()


@pytest.mark.parametrize(
    ("values", "refusal"),
    [
        ({"atention_dropout": 0.1}, "Did you mean attention_dropout?"),
        ({"rope_scaling": {"rope_type": "yarn", "factr": 4}}, "RoPE has no setting factr"),
        ({"rope_scaling": {"factor": 4}}, "needs a type of scaling"),
        ({"rope_scaling": {"rope_type": "yarm", "factor": 4}}, "can't build the model"),
        ({"rope_scaling": "yarn"}, "takes a map"),
        ({"attention_dropout": "much"}, "can't build the model"),
        ({"sliding_window": 8}, "another of its keys decides it"),
        ({"intermediate_size": 7}, "would not fit"),
        ({"tie_word_embeddings": True}, "would not fit"),
        ({"dtype": "float16"}, "train.precision"),
    ],
)
def test_a_value_that_would_not_hold_is_refused(tmp_path, values, refusal):
    with pytest.raises(UsageError, match=refusal) as caught:
        overridden(tmp_path, tiny.config("qwen2").to_dict(), values).check_shapes(AutoModelForCausalLM)
    assert caught.value.key == "model.overrides"
