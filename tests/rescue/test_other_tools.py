"""The names and folders that trainers leave. These shards are imitated; test_shards.py has the real ones."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support import oracle, pipelines, tiny
from tests.support.files import tensors_in
from tests.support.rescue import adapted, exactly, exported, options_asked_for, problems, save_shards
from zlaunch.errors import UsageError
from zlaunch.rescue.examine import report_on

FILE = "adapter_model.safetensors"
OF_48_BYTES = Path(__file__).parent / "from-2024/lora-zero3-4ranks-bad-header/checkpoint-8" / FILE


@pytest.mark.parametrize(
    ("settings", "rename"),
    [
        ({}, lambda name: f"pretrained_model.{name}"),
        ({}, lambda name: name.replace(".default", "").replace(".base_layer", "")),
        ({"added_tokens": 2}, str),
        ({"trainable_token_indices": [5, 6]}, str),
    ],
    ids=["under a value head", "peft 0.2", "added tokens", "trainable tokens"],
)
def test_a_rescue_is_what_peft_would_have_saved(tmp_path, llama, settings, rename):
    (model := adapted(llama, **settings)).save_pretrained(folder := tmp_path / "checkpoint-5")
    expected = tensors_in(folder)
    shutil.copyfile(OF_48_BYTES, folder / FILE)
    torch.save({key: value + 1 for key, value in expected.items()}, folder / "adapter_model.bin")  # an earlier run's
    save_shards(folder, model, rename, {"v_head.summary.bias": torch.ones(1, requires_grad=True)})
    out = exported(folder, tmp_path / "out")

    exactly(load_file(out / FILE), expected)
    exactly(load_file(out / "value_head.safetensors"), {"v_head.summary.bias": torch.ones(1)})
    assert report_on(folder)["command"].endswith(f" {tmp_path}/rescued-5")


def test_a_file_that_lacks_a_trained_module_is_completed_or_refused(tmp_path, llama):
    (model := adapted(llama, modules_to_save=["lm_head"])).save_pretrained(folder := tmp_path / "adapter")
    expected = tensors_in(folder)
    save_file({key: value for key, value in expected.items() if "lm_head" not in key}, folder / FILE)
    with pytest.raises(UsageError, match="no values for lm_head"):
        exported(folder, tmp_path / "merged", merge=True)
    save_shards(folder, model)

    assert "lacks base_model.model.lm_head.weight" in problems(folder)
    exactly(tensors_in(exported(folder, tmp_path / "out")), expected)


def test_a_base_model_beside_a_broken_adapter_is_no_rescue(tmp_path, tied_llama):
    shutil.copyfile(OF_48_BYTES, shutil.copytree(tied_llama, tmp_path / "run") / FILE)

    assert not report_on(tmp_path / "run")["recoverable"]


def test_a_save_hooks_subfolder_goes_with_the_shards_beside_it(tmp_path, llama):
    (model := adapted(llama)).save_pretrained(folder := tmp_path / "run/checkpoint-5/adapter_model")
    expected = tensors_in(folder)
    shutil.copyfile(OF_48_BYTES, folder / FILE)
    save_shards(folder.parent, model)

    for number, path in enumerate([folder / FILE, folder, folder.parent, tmp_path / "run"]):
        assert "48 bytes" in problems(path)
        exactly(tensors_in(exported(path, tmp_path / f"out-{number}")), expected)


def test_a_config_of_another_rank_or_method_is_not_trusted(tmp_path, llama):
    adapted(llama).save_pretrained(tmp_path / "lora")
    peft.LoraConfig(r=8).save_pretrained(tmp_path / "lora")
    peft.get_peft_model(oracle.load(llama), peft.IA3Config()).save_pretrained(tmp_path / "ia3")
    assert report_on(tmp_path / "ia3")["loads"]
    (tmp_path / "ia3/adapter_config.json").unlink()

    assert options_asked_for(tmp_path / "lora") == ["--alpha", "LORA_ALPHA"]
    assert not report_on(tmp_path / "ia3")["recoverable"]


@pytest.mark.parametrize(
    ("change", "loads"),
    [
        ({"vocab_size": tiny.VOCABULARY - 2}, True),
        ({"attn_implementation": "flash_attention_2"}, False),
        ({"model_type": "llava_llama"}, False),
        ({"use_cache": None}, False),
    ],
)
def test_a_stale_or_unknown_config_does_not_cost_the_weights(tmp_path, llama, change, loads):
    save_shards(folder := tmp_path / "checkpoint-5", oracle.load(llama))
    (folder / "config.json").write_text(json.dumps(json.loads((llama / "config.json").read_text()) | change))

    exactly(tensors_in(out := exported(folder, tmp_path / "out")), tensors_in(llama))
    if loads:
        oracle.assert_same_weights(oracle.load(out), oracle.load(llama), 0)


def test_ranks_past_nine_are_joined_in_their_order(tmp_path, llama):
    save_shards(folder := tmp_path / "checkpoint-5", oracle.load(llama), ranks=11)
    shutil.copy(llama / "config.json", folder)

    exactly(tensors_in(exported(folder / "global_step5", tmp_path / "out")), tensors_in(llama))


def test_a_reward_model_is_not_turned_into_its_base(tmp_path, llama):
    save_shards(tmp_path / "run", transformers.AutoModelForSequenceClassification.from_pretrained(llama, num_labels=1))
    config = transformers.AutoConfig.from_pretrained(exported(tmp_path / "run", tmp_path / "out", base=llama))
    assert (config.architectures, config.num_labels) == (["LlamaForSequenceClassification"], 1)

    save_shards(tmp_path / "tagger", transformers.AutoModelForTokenClassification.from_pretrained(llama))
    with pytest.raises(UsageError, match=r"has no score\.(weight|bias)"):
        exported(tmp_path / "tagger", tmp_path / "other", base=llama)


@pytest.mark.parametrize("family", ["sd", "z_image"])
def test_a_denoisers_lora_loads_into_its_pipeline_at_its_strength(tmp_path, pipeline_of, family):
    pipeline = pipelines.load(pipeline_of(family))
    loaded = pipelines.load(pipeline_of(family))
    name = pipelines.denoiser_name(pipeline)
    denoiser = getattr(pipeline, name)
    denoiser.add_adapter(peft.LoraConfig(r=3, lora_alpha=12, target_modules=["to_q"], init_lora_weights=False))
    save_shards(tmp_path / "run", denoiser)
    loaded.load_lora_weights(
        exported(tmp_path / "run", tmp_path / "out", alpha=12.0), weight_name="pytorch_lora_weights.safetensors"
    )

    for one in (denoiser, getattr(loaded, name)):
        one.fuse_lora()
        one.unload_lora()
    exactly(getattr(loaded, name).state_dict(), denoiser.state_dict())


def test_a_pipelines_empty_text_encoder_comes_from_its_base(tmp_path, pipeline_of):
    file = shutil.copytree(pipeline_of("sd"), tmp_path / "run") / "text_encoder/model.safetensors"
    save_file({key: torch.empty(0) for key in load_file(file)}, file)

    assert options_asked_for(tmp_path / "run") == ["--base", "BASE_MODEL"]
    exactly(
        tensors_in(exported(tmp_path / "run", tmp_path / "out", base=pipeline_of("sd"))), tensors_in(pipeline_of("sd"))
    )
