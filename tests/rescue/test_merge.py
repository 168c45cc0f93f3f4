"""`export --merge` against peft's own merge, and `lora.init` against peft's own training."""

import json

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import ViTConfig, ViTModel

from tests.support import diffusion_oracle, jobs, oracle, pipelines, tiny
from tests.support.files import tensors_in
from tests.support.rescue import exported
from tests.support.sweeps import crossed
from zlaunch.errors import UsageError

PARTS = {"sdxl": "unet,text_encoder", "flux": "transformer,text_encoder_2"}
ATTENTION = {"target_modules": ["q_proj", "v_proj"]}
EXPERTS = {"target_modules": ["q_proj"], "target_parameters": ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]}


def save_adapter(folder, base, **settings):
    torch.manual_seed(5)
    model = peft.get_peft_model(
        oracle.load(base), peft.LoraConfig(r=3, lora_alpha=5, task_type="CAUSAL_LM", **settings)
    )
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) * 0.05 * parameter.requires_grad
    model.save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("architecture", "config", "settings"),
    [
        ("llama", {}, ATTENTION | {"use_rslora": True, "rank_pattern": {"v_proj": 5}, "alpha_pattern": {"q_proj": 9}}),
        ("llama", {}, {"target_modules": ["embed_tokens", "lm_head"]}),
        ("llama", {}, {"target_modules": ".*_proj", "modules_to_save": ["embed_tokens", "mlp"]}),
        ("llama", {}, ATTENTION | {"use_dora": True, "layers_to_transform": [1]}),
        ("llama", {"attention_bias": True}, ATTENTION | {"bias": "all"}),
        ("llama", {"attention_bias": True}, ATTENTION | {"lora_bias": True}),
        ("gpt2", {}, {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True}),
        ("mixtral", {}, EXPERTS),
        ("qwen3_moe", {}, EXPERTS),
    ],
)
def test_a_merge_equals_pefts(tmp_path, architecture, config, settings):
    base = tiny.save_model(tmp_path / "base", architecture, shard_size="30kB", **config)
    adapter = save_adapter(tmp_path / "adapter", base, **settings)
    out = exported(adapter, tmp_path / "out", merge=True)

    oracle.assert_same_weights(oracle.load(out), oracle.load(adapter, base).merge_and_unload(), 0)
    assert tensors_in(out).keys() == tensors_in(base).keys()
    assert not torch.equal(oracle.logits(oracle.load(out)), oracle.logits(oracle.load(base)))
    assert (out / "tokenizer.json").exists()


@pytest.mark.parametrize(
    ("settings", "stays_tied"),
    [
        ({"target_modules": ["embed_tokens"]}, False),
        ({"target_modules": ["lm_head", "q_proj"]}, False),
        ({"target_modules": ["embed_tokens"], "ensure_weight_tying": True}, False),
        (ATTENTION | {"modules_to_save": ["lm_head"]}, False),
        (ATTENTION | {"modules_to_save": ["embed_tokens", "lm_head"]}, False),
        (ATTENTION | {"modules_to_save": ["embed_tokens", "lm_head"], "ensure_weight_tying": True}, True),
    ],
)
def test_on_a_tied_base_the_merge_computes_what_the_adapter_does(tmp_path, tied_llama, settings, stays_tied):
    adapter = save_adapter(tmp_path / "adapter", tied_llama, **settings)
    merged = oracle.load(exported(adapter, tmp_path / "out", merge=True))

    torch.testing.assert_close(oracle.logits(merged), oracle.logits(oracle.load(adapter, tied_llama)))
    assert (merged.lm_head.weight is merged.model.embed_tokens.weight) == stays_tied


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"init_lora_weights": "pissa_niter_4"}, "init_lora_weights pissa"),
        ({"layer_replication": [[0, 2], [0, 2]]}, "layer_replication"),
        ({"use_something_new": True}, "use_something_new"),
        ({"peft_type": "IA3"}, "peft_type IA3"),
        ({"r": 4}, "alpha is stored nowhere"),
        ({"target_modules": ["q_proj"]}, "no place for"),
        ({"target_modules": ["q_proj", "v_proj", "k_proj"]}, "no values for"),
        ({"base_model_name_or_path": "/gone/base"}, "there is no /gone/base.*--base"),
    ],
)
def test_what_cannot_be_folded_is_refused_by_name(tmp_path, llama, change, message):
    config = save_adapter(tmp_path / "adapter", llama, **ATTENTION) / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))

    with pytest.raises(UsageError, match=message):
        exported(config.parent, tmp_path / "out", merge=True)
    assert not list(tmp_path.glob("out*"))


@pytest.mark.parametrize("merge", [False, True])
def test_a_base_with_no_tokens_takes_its_adapter(tmp_path, merge):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "image_size": 8, "patch_size": 4}
    ViTModel(ViTConfig(**sizes, num_hidden_layers=1, num_attention_heads=2)).save_pretrained(tmp_path / "base")
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    adapted = peft.get_peft_model(ViTModel.from_pretrained(tmp_path / "base"), config)
    adapted.save_pretrained(tmp_path / "adapter")
    exported(tmp_path / "adapter", tmp_path / "out", merge=merge)

    if merge:
        oracle.assert_same_weights(ViTModel.from_pretrained(tmp_path / "out"), adapted.merge_and_unload())
    else:
        torch.testing.assert_close(tensors_in(tmp_path / "out"), tensors_in(tmp_path / "adapter"))


def test_added_tokens_stop_a_merge_and_not_a_rescue(tmp_path, llama):
    larger = tiny.save_model(tmp_path / "larger", vocab_size=tiny.VOCABULARY + 2)
    adapter = save_adapter(tmp_path / "adapter", larger, **ATTENTION, modules_to_save=["embed_tokens"])

    assert tensors_in(exported(adapter, tmp_path / "a", base=llama)).keys() == tensors_in(adapter).keys()
    with pytest.raises(UsageError, match="tokens were added"):
        exported(adapter, tmp_path / "b", base=llama, merge=True)


@pytest.mark.parametrize(
    "settings",
    [
        ATTENTION | {"use_rslora": True, "rank_pattern": {"v_proj": 5}, "modules_to_save": ["embed_tokens", "lm_head"]},
        {"target_modules": ["embed_tokens", "q_proj"], "bias": "all"},
        ATTENTION | {"use_dora": True},
    ],
    ids=["whole modules", "embedding and biases", "dora"],
)
def test_a_run_trains_on_from_an_adapter_as_peft_would(tmp_path, data, rows, settings):
    base = tiny.save_model(tmp_path / "base", tie_word_embeddings=True, attention_bias=True)
    adapter = save_adapter(tmp_path / "adapter", base, **settings)
    model = peft.PeftModel.from_pretrained(oracle.load(base), adapter, is_trainable=True)
    file = adapter / "adapter_model.safetensors"
    save_file({f"module.{key}": value for key, value in load_file(file).items()}, file)  # as `export` must read it
    keys = {"lora": {"init": str(adapter)}, "train": {"max_grad_norm": 0}, "export": {"merge": True}}
    job = jobs.forked(jobs.write_spec(tmp_path, base, data, ranks=3, **keys))

    optimizer = torch.optim.SGD([parameter for parameter in model.parameters() if parameter.requires_grad], lr=0.1)
    for batch in (rows[:4], rows[4:]):
        oracle.mean_loss(model, tiny.tokenizer(), batch).backward()
        optimizer.step()
        optimizer.zero_grad()
    oracle.assert_same_weights(oracle.load(job.output / "model", base), model)
    torch.testing.assert_close(
        oracle.logits(oracle.load(job.output / "merged")), oracle.logits(model), atol=1e-4, rtol=0
    )
    again = exported(job.output / "checkpoints/step-2", tmp_path / "again")
    torch.testing.assert_close(tensors_in(again), tensors_in(job.output / "model"), atol=0, rtol=0)
    assert "This run is finished" in jobs.forked(job.output / "config/spec.yaml").out


@pytest.mark.parametrize(
    ("override", "key"),
    [("lora.rank=16", "lora.rank"), ("lora.alpha=6", "lora.alpha"), ("lora.targets=all-linear", "lora.targets"),
     ("lora.targets=q_proj", "lora.targets"), ("lora.also_train=lm_head", "lora.also_train")],
)  # fmt: skip
def test_a_spec_may_repeat_the_adapters_shape_and_not_contradict_it(tmp_path, llama, data, override, key):
    adapter = save_adapter(tmp_path / "adapter", llama, **ATTENTION)
    lora = {"init": str(adapter), "rank": 3, "alpha": 5, "targets": ["v_proj", "q_proj"]}
    spec = jobs.write_spec(tmp_path, llama, data, lora=lora)
    assert jobs.prepared(spec)[1].spec.lora.rank == 3
    with pytest.raises(UsageError, match="decides this") as error:
        jobs.prepared(spec, override)
    assert error.value.key == key


def test_a_layer_whose_name_ends_in_a_digit_is_listed_once(tmp_path, data):
    base = tiny.save_model(tmp_path / "base", "opt")
    adapter = save_adapter(tmp_path / "adapter", base, target_modules=["fc1", "q_proj"])
    _, plan, _ = jobs.prepared(jobs.write_spec(tmp_path, base, data, lora={"init": str(adapter)}))

    assert plan.spec.lora.targets == ["fc1", "q_proj"]


@pytest.mark.parametrize(("family", "ranks"), crossed(PARTS, [1, 2], always=[("sdxl", 1), ("flux", 2)]))
def test_a_pipelines_lora_is_merged_and_trained_on(tmp_path, pipeline_of, images, family, ranks):
    base, train = pipeline_of(family), {"optimizer": "adamw", "learning_rate": 0.02}
    spec = pipelines.write_spec(tmp_path, base, images, ranks, data_keys={"eval": 0.2}, train=train, lora={})
    first = jobs.forked(spec, f"train.components={PARTS[family]}", "lora.rank=3", "lora.alpha=7", "export.merge=true")

    expected = diffusion_oracle.weights(pipelines.load(first.output / "merged"))
    files = {file.relative_to(first.output / "merged") for file in (first.output / "merged").rglob("*")}
    for number, path in enumerate([first.output / "model", first.output / "checkpoints/step-2"]):
        out = exported(path, tmp_path / f"merged-{number}", merge=True, base=base)
        torch.testing.assert_close(diffusion_oracle.weights(pipelines.load(out)), expected, atol=0, rtol=0)
        assert {file.relative_to(out) for file in out.rglob("*")} == files
    second = jobs.forked(spec, f"output={tmp_path / 'second'}", f"lora.init={first.output}")
    assert second.summary["eval_loss_before"] == pytest.approx(first.summary["eval_loss"], rel=1e-6)
    assert second.summary["eval_loss_before"] != pytest.approx(first.summary["eval_loss_before"], rel=1e-4)
    again = exported(second.output, tmp_path / "again")
    torch.testing.assert_close(tensors_in(again), tensors_in(second.output / "model"), atol=0, rtol=0)
