"""Each way in which saved files break is named, and repaired where it can be."""

import json
import os
import re
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support import launchers, oracle, pipelines
from tests.support.files import tensors_in
from tests.support.rescue import exported, problems
from zlaunch.errors import UsageError, ZlaunchError
from zlaunch.rescue.examine import format_report, report_on

FILE = "adapter_model.safetensors"
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"


@pytest.fixture
def adapter(tmp_path, llama):
    config = peft.LoraConfig(r=3, target_modules=["q_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    peft.get_peft_model(oracle.load(llama), config).save_pretrained(tmp_path / "adapter")
    return tmp_path / "adapter"


def changed(change):
    def rewrite(file):
        save_file({key: change(key, value) for key, value in load_file(file).items()}, file)

    return rewrite


def renamed(old, new):
    return lambda file: save_file({re.sub(old, new, key): value for key, value in load_file(file).items()}, file)


def test_sound_things_are_called_sound(adapter, llama, pipeline_of):
    for path, what in [
        (adapter, "a peft adapter with 4 tensors"),
        (adapter / FILE, "a peft adapter with 4 tensors"),
        (llama, "a model with 21 tensors"),
        (min(llama.glob("*.safetensors")), "a model with 21 tensors"),
        (pipeline_of("sdxl"), "a diffusers pipeline (StableDiffusionXLPipeline)"),
    ]:
        assert format_report(report_on(path)) == f"{path} is {what}.\n\nNothing is wrong with it."


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda file: save_file({}, file), "valid, but holds no tensors"),
        (changed(lambda key, value: value.new_empty(0) if ".1." in key else value), r"2 of 4 tensors empty"),
        (changed(lambda _, value: value.flatten()[:7]), "flat pieces"),
        (changed(lambda key, value: value / 0 * 0 if "1.self_attn.q_proj.lora_A" in key else value), "NaN.*layers.1"),
        (changed(lambda key, value: value * ("lora_A" in key)), "B matrices that are all zero"),
        (lambda file: save_file(dict(list(load_file(file).items())[1:]), file), "only half of the LoRA"),
        (lambda file: os.truncate(file, file.stat().st_size - 1), "truncated, at"),
        (lambda file: os.truncate(file, 20), "truncated, at 20 of"),
        (lambda file: os.truncate(file, 0), "is empty"),
        (lambda file: file.write_bytes(bytes(999)), "nothing but zeros"),
        (lambda file: file.write_text(POINTER), "Git LFS pointer"),
        (lambda file: file.write_text("<!DOCTYPE html><p>Sign in"), "web page"),
        (lambda file: file.write_text("these are not weights"), "not a safetensors file"),
        (lambda file: file.unlink(), "no file of weights"),
        (lambda file: file.unlink() or torch.save({}, file.with_suffix(".bin")), "holds no tensors"),
    ],
)
def test_an_adapter_whose_weights_are_gone(tmp_path, adapter, damage, message):
    damage(adapter / FILE)
    report = report_on(adapter)

    assert re.search(message, report["problems"][0])
    assert (report["recoverable"], report["command"]) == (False, None)
    with pytest.raises(ZlaunchError, match="nothing was written"):
        exported(adapter, tmp_path / "out")
    assert not list(tmp_path.glob("out*"))


@pytest.mark.parametrize(
    "damage",
    [
        renamed("^", "module."),
        renamed("^", "_orig_mod."),
        renamed("^", "base_model.model."),
        renamed("^base_model.model.", ""),
        renamed(".self_attn", "._fsdp_wrapped_module.self_attn"),
        renamed(".weight", ".default.weight"),
    ],
)
def test_wrapped_keys_are_named_and_taken_off(tmp_path, adapter, damage):
    expected = tensors_in(adapter)
    damage(adapter / FILE)

    assert "wrapper's prefix" in problems(adapter)
    torch.testing.assert_close(tensors_in(exported(adapter, tmp_path / "out")), expected, atol=0, rtol=0)


def test_an_empty_adapter_is_rebuilt_from_the_whole_state_beside_it(tmp_path, adapter, llama):
    """What Trainer left in 2023."""
    expected = tensors_in(adapter)
    torch.save(oracle.load(adapter, llama).state_dict(), adapter / "pytorch_model.bin")
    torch.save({}, adapter / "adapter_model.bin")
    (adapter / FILE).unlink()

    torch.testing.assert_close(tensors_in(exported(adapter, tmp_path / "out")), expected, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("damage", "message", "is_recoverable"),
    [
        (lambda m: max(m.glob("*.safetensors")).unlink(), r"model-0000\d-of-0000\d.safetensors is missing", False),
        (lambda m: save_file({"other": torch.ones(1)}, min(m.glob("*.safetensors"))), "lacks .* config.json", False),
        (lambda m: changed(lambda _, v: v.flatten()[:5])(min(m.glob("*.safetensors"))), "does not match config", False),
        (lambda m: (m / "model.safetensors.index.json").unlink(), "index of its shards is missing", True),
        (lambda m: save_file({"a": torch.empty(0)}, m / "model.safetensors"), r"shape \(0,\)", True),
        (lambda m: [renamed("^", "module._orig_mod.")(f) for f in m.glob("*.safetensors")], "wrapper's prefix", True),
    ],
)
def test_a_sharded_model(tmp_path, llama, damage, message, is_recoverable):
    damage(model := shutil.copytree(llama, tmp_path / "model"))

    assert re.search(message, problems(model))
    assert report_on(model)["recoverable"] == is_recoverable
    if is_recoverable:
        oracle.assert_same_weights(oracle.load(exported(model, tmp_path / "out")), oracle.load(llama), 0)


def test_a_pipeline_with_an_empty_unet_is_mended_from_its_checkpoint(tmp_path, pipeline_of):
    pipeline = shutil.copytree(pipeline_of("sd"), tmp_path / "pipeline")
    file = pipeline / "unet/diffusion_pytorch_model.safetensors"
    changed(lambda _, value: value.new_empty(0))(file)
    assert problems(pipeline).startswith("unet: diffusion_pytorch_model.safetensors has")
    assert not report_on(pipeline)["recoverable"]

    (pipeline / "checkpoint-500").mkdir()
    shutil.copy(pipeline_of("sd") / "unet" / file.name, pipeline / "checkpoint-500/model.safetensors")
    out = exported(pipeline, tmp_path / "out")
    torch.testing.assert_close(tensors_in(out), tensors_in(pipeline_of("sd")), atol=0, rtol=0)
    assert pipelines.load(out).unet


def test_an_export_never_writes_into_its_input_or_over_anything(tmp_path, adapter, llama):
    (tmp_path / "taken").mkdir()
    (tmp_path / "taken/mine.txt").touch()
    for out, message in [(adapter / "out", "within"), (llama / "out", "within"), (tmp_path / "taken", "exists")]:
        with pytest.raises(UsageError, match=message):
            exported(adapter, out, base=llama, merge=True)
    (tmp_path / "empty").mkdir()
    assert report_on(exported(adapter, tmp_path / "empty"))["loads"]


def test_the_command_has_json_and_exit_statuses(tmp_path, adapter):
    hostile = adapter.rename(tmp_path / "\x1b[2J")
    sound = launchers.zlaunch("inspect", hostile, "--json")
    unknown = launchers.zlaunch("inspect", tmp_path)

    assert (sound.returncode, json.loads(sound.stdout)["path"]) == (0, str(hostile))
    assert unknown.returncode == 2
    assert r"Name one of these in it: \x1b[2J" in unknown.stderr
