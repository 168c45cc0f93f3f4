"""A text LoRA of a vision-language model is saved under the names of the whole model, which servers build."""

import json

import peft
import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from tests.support import jobs, oracle, tiny
from tests.support.files import tensors_in
from tests.support.rescue import exported
from tests.support.sweeps import sweep


def save_qwen(folder, kind="qwen3_5", tied=False):
    rope = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}
    layers = {"num_hidden_layers": 3, "layer_types": ["linear_attention", "full_attention", "full_attention"]}
    text = tiny.config(f"{kind}_text", rope_parameters=rope, tie_word_embeddings=tied, initializer_range=0.1, **layers)
    tower = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    tower |= {"patch_size": 4, "num_position_embeddings": 16}
    config = transformers.CONFIG_MAPPING[kind](
        text_config=text.to_dict(), vision_config=tower, tie_word_embeddings=tied
    )
    torch.manual_seed(0)
    AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


def assert_same_logits(model, expected):
    torch.testing.assert_close(oracle.logits(model), oracle.logits(expected), atol=2e-5, rtol=0)


@pytest.mark.parametrize(
    ("kind", "tied", "lora"),
    [
        ("qwen3_5", True, {"also_train": "norm", "train_tokens": ["<s>", "</s>"]}),
        sweep("qwen3_5", True, {"also_train": "embed_tokens", "targets": "down_proj"}),
        ("qwen3_5_moe", False, {}),
    ],
)
def test_the_adapter_fits_the_class_that_the_config_names_and_trains_on(tmp_path, data, rows, kind, tied, lora):
    base = save_qwen(tmp_path / "base", kind, tied)
    keys = {"lora": {"rank": 3} | lora, "export": {"merge": True}, "train": {"steps": 3, "batch_size": 7}}
    longer = jobs.forked(jobs.write_spec(tmp_path, base, data, 1, **keys), "checkpoint.every=2")
    adapter = exported(longer.output / "checkpoints/step-2", tmp_path / "adapter")

    whole = getattr(transformers, json.loads((base / "config.json").read_text())["architectures"][0])
    model = peft.PeftModel.from_pretrained(whole.from_pretrained(base), adapter)
    assert oracle.mean_loss(model, tiny.tokenizer(), rows).item() == pytest.approx(longer.column("loss")[2], rel=1e-5)
    assert all(".model.language_model." in key or "lm_head" in key for key in tensors_in(adapter))
    if kind == "qwen3_5":
        with pytest.raises(ValueError, match=r"[Tt]arget"):  # rather than load as the plain base
            peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), adapter)
    assert not any("visual" in name and ("lora_" in name or "default" in name) for name in model.state_dict())

    exec(longer.summary["results"][0]["python"], scope := {})
    assert type(scope["base"]) is whole
    assert_same_logits(whole.from_pretrained(longer.output / "merged"), scope["model"])
    assert_same_logits(whole.from_pretrained(exported(adapter, tmp_path / "merged", merge=True)), model)

    keys |= {"lora": {"init": str(adapter)} | lora, "export": {}}
    onward = jobs.forked(jobs.write_spec(tmp_path / "on", base, data, 1, **keys), "train.steps=1")
    assert onward.summary["parameters"] == longer.summary["parameters"]
    torch.testing.assert_close(tensors_in(onward.output / "model"), tensors_in(longer.output / "model"))


def test_an_adapter_under_the_text_names_is_merged_and_trained_on(tmp_path, data, rows):
    base = save_qwen(tmp_path / "base")
    patterns = {"rank_pattern": {"^model.layers.0.mlp.up_proj": 2}, "alpha_pattern": {"^model.layers.1.mlp.up_proj": 3}}
    config = peft.LoraConfig(target_modules=["up_proj"], init_lora_weights=False, task_type="CAUSAL_LM", **patterns)
    old = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(base), config)
    old.save_pretrained(tmp_path / "old")

    merged = exported(tmp_path / "old", tmp_path / "merged", merge=True)
    assert_same_logits(AutoModelForImageTextToText.from_pretrained(merged), old)
    keys = {"lora": {"init": str(tmp_path / "old")}, "train": {"steps": 1, "learning_rate": 1e-9}}
    job = jobs.forked(jobs.write_spec(tmp_path, base, data, 1, **keys))
    new = peft.PeftModel.from_pretrained(AutoModelForImageTextToText.from_pretrained(base), job.output / "model")
    assert_same_logits(new, old)
