"""FSDP's, kohya's and Lightning's training states, wrappers around a model, and weights that were not read."""

import json
import os
import pickle
import shutil
from argparse import Namespace
from functools import partial

import peft
import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

from tests.support import jobs, oracle, pipelines, tiny, vision
from tests.support.files import flip_a_bit, tensors_in
from tests.support.rescue import adapted, exactly, exported, options_asked_for, problems, save_shards
from zlaunch.errors import UsageError, ZlaunchError
from zlaunch.models.side_files import amend_config
from zlaunch.progress import Progress
from zlaunch.rescue import ExportOptions
from zlaunch.rescue.examine import format_report, report_on
from zlaunch.rescue.export import export

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def train_under_fsdp(folder, base, _run):
    from torch.distributed.checkpoint.state_dict import get_state_dict
    from torch.distributed.fsdp import fully_shard

    torch.distributed.init_process_group("gloo")
    mesh = torch.distributed.init_device_mesh("cpu", (torch.distributed.get_world_size(),))
    model = fully_shard(oracle.load(base), mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    tokens = torch.arange(5, 12)[None]
    model(tokens, labels=tokens).loss.backward()
    optimizer.step()
    weights, moments = get_state_dict(model, optimizer)
    dcp.save({"app": {"model": weights, "optim": moments}, "step": 1}, checkpoint_id=folder / "step-1")
    whole = {name: value.full_tensor() for name, value in weights.items()}
    if not torch.distributed.get_rank():
        torch.save(whole, folder.parent / "expected.pt")
        model.config.architectures = [type(model).__name__]  # as save_pretrained does
        model.config.save_pretrained(folder)
    torch.distributed.barrier()


def test_the_shards_of_three_fsdp_ranks_are_joined(tmp_path, llama, data):
    work = partial(train_under_fsdp, folder := tmp_path / "fsdp", llama)
    jobs.on_ranks(jobs.write_spec(tmp_path, llama, data, 3), work=work)
    expected = torch.load(tmp_path / "expected.pt")

    for number, path in enumerate([folder, folder / "step-1", folder / "step-1/.metadata"]):
        assert report_on(path)["what"] == "an FSDP checkpoint of a model with 21 tensors"
        exactly(tensors_in(out := exported(path, tmp_path / f"out-{number}")), expected)
    assert json.loads((out / "config.json").read_text())["architectures"] == ["LlamaForCausalLM"]
    (folder / "step-1/__2_0.distcp").unlink()
    assert "__2_0.distcp is missing" in problems(folder)
    assert report_on(folder)["recoverable"] is False


@pytest.mark.parametrize("is_sharded", [False, True])
@pytest.mark.parametrize("has_lora", [False, True])
def test_a_trainers_fsdp_checkpoint(tmp_path, llama, is_sharded, has_lora):
    (folder := tmp_path / "run/checkpoint-9").mkdir(parents=True)
    model = adapted(llama) if has_lora else oracle.load(llama)
    model.save_pretrained(tmp_path / "expected")
    if is_sharded:
        dcp.save({"model": model.state_dict()}, checkpoint_id=folder / "pytorch_model_fsdp_0", no_dist=True)
        dcp.save({"optimizer": {"exp_avg": torch.ones(3)}}, checkpoint_id=folder / "optimizer_0", no_dist=True)
    else:
        torch.save(model.state_dict(), folder / "pytorch_model_fsdp.bin")

    assert options_asked_for(folder.parent) == (["--alpha", "LORA_ALPHA"] if has_lora else ["--base", "BASE_MODEL"])
    out = exported(folder.parent, tmp_path / "out", base=llama, **{"alpha": 8.0} if has_lora else {})
    exactly(tensors_in(out), tensors_in(tmp_path / "expected"))
    configs = (file.read_text() for file in out.glob("*.json") if file.name != "adapter_config.json")
    assert str(tmp_path.parent) not in "".join(configs)


def test_fsdps_files_are_checked_and_never_run(tmp_path):
    dcp.save({"model": {"weight": torch.ones(4000)}}, checkpoint_id=(folder := tmp_path / "state"), no_dist=True)
    flip_a_bit(folder / "__0_0.distcp", at=8000)
    assert "does not match its own checksum" in problems(folder)
    os.truncate(folder / "__0_0.distcp", 100)
    assert "is cut short" in problems(folder)

    (folder / ".metadata").write_bytes(pickle.dumps(Trap(tmp_path / "ran")))
    assert report_on(folder)["unread"] == [str(folder)]
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("wrapper", ["models.network.", "module.net.", ""])
def test_kohyas_state_gives_a_lora_that_loads_at_its_strength(tmp_path, pipeline_of, wrapper):
    pipeline = pipelines.load(pipeline_of("sd"))
    network = nn.ModuleDict()
    name, layer = next((name, layer) for name, layer in pipeline.unet.named_modules() if name.endswith("to_q"))
    lora = network[key := f"lora_unet_{name.replace('.', '_')}"] = nn.Module()
    lora.lora_down = nn.Linear(layer.in_features, 4, False)
    lora.lora_up = nn.Linear(4, layer.out_features, False)
    expected = layer.weight + lora.lora_up.weight @ lora.lora_down.weight * 3 / 4
    save_shards(state := tmp_path / "style-state", network, lambda name: wrapper + name, {"unet.bias": torch.ones(3)})
    for file in state.glob("*/*_model_states.pt"):
        alpha = {f"{wrapper}{key}.alpha": torch.tensor(3.0)}
        torch.save(torch.load(file) | {"module": alpha, "buffer_names": list(alpha)}, file)
    save_file({key: torch.empty(0) for key in network.state_dict()}, tmp_path / "style.safetensors")

    assert options_asked_for(state) == []
    assert report_on(tmp_path / "style.safetensors")["weights_from"] == str(state / "global_step5")
    out = exported(tmp_path / "style.safetensors", tmp_path / "out")
    assert tensors_in(out).keys() == {f"{key}.lora_down.weight", f"{key}.lora_up.weight", f"{key}.alpha"}
    pipeline.load_lora_weights(out, weight_name="pytorch_lora_weights.safetensors")
    pipeline.fuse_lora()
    torch.testing.assert_close(layer.weight, expected)


@pytest.mark.parametrize("prefix", ["model.", "_forward_module.net.", "module.parts.policy."])
@pytest.mark.parametrize("saved_by", ["deepspeed", "lightning", "a script"])
def test_a_wrappers_attribute_is_taken_off(tmp_path, llama, prefix, saved_by):
    model = oracle.load(llama)
    folder = tmp_path / "checkpoint-5"
    state = {prefix + name: value for name, value in model.state_dict().items()}
    if saved_by == "deepspeed":
        save_shards(path := folder, model, lambda name: prefix + name)
    elif saved_by == "lightning":
        folder.mkdir()
        moments = [{"state": {0: {"exp_avg": torch.ones(3)}}}]
        whole = {"state_dict": state, "optimizer_states": moments, "hyper_parameters": Namespace(rate=0.1)}
        torch.save(whole, path := folder / "last.ckpt")
    else:
        model.config.save_pretrained(path := folder)
        save_file(state, folder / "model.safetensors")
        assert "wrapper's prefix" in problems(folder)

    exactly(tensors_in(exported(path, tmp_path / "out", base=llama)), tensors_in(llama))


@pytest.mark.parametrize(
    "arrange",
    [
        lambda model, other: {"state_dict": nn.ModuleDict({"ref_model": other, "model": model}).state_dict()},
        lambda model, other: {"state_dict": nn.ModuleDict({"model": model, "value": nn.Linear(20, 1)}).state_dict()},
        lambda model, other: {"ema": {"module": other.state_dict()}, "net": model.state_dict()},
        lambda model, other: {"teacher": {"model": other.state_dict()}, "student": {"model": model.state_dict()}},
    ],
)
def test_a_training_state_gives_its_model_and_nothing_that_lay_beside_it(tmp_path, llama, arrange):
    other = oracle.load(llama)
    for parameter in other.parameters():
        parameter.data += 1
    (tmp_path / "run").mkdir()
    torch.save(arrange(oracle.load(llama), other), path := tmp_path / "run/last.ckpt")
    exactly(load_file(exported(path, tmp_path / "out", base=llama) / "model.safetensors"), tensors_in(llama))


def test_of_a_wrappers_models_the_one_that_trained_is_taken(tmp_path, llama):
    first = oracle.load(llama).requires_grad_(False)
    second = oracle.load(llama)
    head = nn.Linear(20, 1)
    for parameter in first.parameters():
        parameter.data += 1
    save_shards(tmp_path / "one", wrapper := nn.ModuleDict({"first": first, "second": second, "value": head}))
    out = exported(tmp_path / "one", tmp_path / "out", base=llama)

    exactly(load_file(out / "model.safetensors"), tensors_in(llama))
    exactly(load_file(out / "wrapper/other_weights.safetensors"), dict(head.state_dict(prefix="value.")))
    save_shards(tmp_path / "both", wrapper.requires_grad_(True))
    with pytest.raises(UsageError, match=r"several models \(first\., second\.\)"):
        exported(tmp_path / "both", tmp_path / "neither", base=llama)


def test_a_lora_within_a_wrapper_is_rescued(tmp_path, llama, pipeline_of):
    (model := adapted(llama)).save_pretrained(tmp_path / "expected")
    save_shards(tmp_path / "text", model.get_base_model(), lambda name: f"llm.{name}")
    out = exported(tmp_path / "text", tmp_path / "adapter", base=llama, alpha=8.0)
    exactly(tensors_in(out), tensors_in(tmp_path / "expected"))

    unet = pipelines.load(pipeline_of("sd")).unet
    unet.add_adapter(peft.LoraConfig(r=3, target_modules=["to_q"], init_lora_weights=False))
    save_shards(tmp_path / "image", unet, lambda name: f"model.denoiser.{name}")
    expected = {f"unet.{key}": value for key, value in peft.get_peft_model_state_dict(unet).items()}
    exactly(tensors_in(exported(tmp_path / "image", tmp_path / "lora", alpha=8.0)), expected)


@pytest.mark.parametrize(
    ("name", "unread"),
    [
        ("pytorch_model_fsdp_rank0.bin", "pytorch_model_fsdp_rank0.bin"),
        ("backup/epoch-3/best.pt", "backup/epoch-3/best.pt"),
        ("model-f16.gguf", "model-f16.gguf"),
        ("global_step5/mp_rank_01_model_states.pt", "global_step5"),
        ("optimizer.pt", None),
        ("training_args.bin", None),
    ],
)
def test_a_folder_is_not_called_lost_while_it_holds_weights_that_were_not_read(tmp_path, llama, name, unread):
    (file := tmp_path / "run" / name).parent.mkdir(parents=True)
    file.write_text("something")
    shutil.copy(llama / "config.json", folder := tmp_path / "run")
    save_file({"lm_head.weight": torch.empty(0)}, folder / "model.safetensors")
    report = report_on(folder)

    assert (report["unread"], report["recoverable"]) == (([str(folder / unread)], None) if unread else ([], False))
    assert ("can't be recovered" in format_report(report)) == (not unread)
    with pytest.raises(ZlaunchError, match=f"were not read: {folder / unread}" if unread else "has no sound weights"):
        exported(folder, tmp_path / "out")


def test_a_head_that_transformers_dropped_comes_from_the_base(tmp_path):
    base = tiny.save_model(tmp_path / "base")
    amend_config(base, num_nextn_predict_layers=1)
    head = {"model.layers.2.eh_proj.weight": torch.randn(20, 40), "model.layers.2.enorm.weight": torch.randn(20)}
    save_file(tensors_in(base) | head, base / "model.safetensors")
    model = oracle.load(base)
    model.lm_head.weight.data += 1
    model.save_pretrained(tuned := tmp_path / "tuned")

    assert not problems(base)
    assert "multi-token prediction head" in problems(tuned)
    assert (report_on(tuned)["loads"], options_asked_for(tuned)) == (True, ["--base", "BASE_MODEL"])
    exactly(tensors_in(exported(tuned, tmp_path / "out", base=base)), tensors_in(tuned) | head)


def test_a_quantized_base_is_refused_with_the_way_to_merge(tmp_path, llama):
    base = shutil.copytree(llama, tmp_path / "gptq")
    amend_config(base, quantization_config={"quant_method": "gptq"})
    adapted(llama).save_pretrained(tmp_path / "adapter")

    with pytest.raises(UsageError, match=r"gptq is quantized.*16-bit model.*--base"):
        exported(tmp_path / "adapter", tmp_path / "out", merge=True, base=base)


@pytest.mark.parametrize(
    ("architecture", "kind", "task", "labels"),
    [
        ("llama", "SequenceClassification", "SEQ_CLS", 1),
        ("roberta", "SequenceClassification", "SEQ_CLS", 5),
        ("bert", "TokenClassification", "TOKEN_CLS", 3),
        ("bert", "QuestionAnswering", "QUESTION_ANS", 2),
    ],
)
def test_a_classifiers_lora_merges_and_its_lines_load(tmp_path, architecture, kind, task, labels):
    auto = getattr(transformers, f"AutoModelFor{kind}")
    base = tiny.save_model(tmp_path / "base", architecture)
    model = auto.from_pretrained(base, id2label={number: f"class {number}" for number in range(labels)})
    model = peft.get_peft_model(model, peft.LoraConfig(r=3, task_type=task, init_lora_weights=False)).eval()
    model.save_pretrained(adapter := tmp_path / "adapter")
    if labels == 5:
        model.config.save_pretrained(adapter)
    tokens = torch.arange(5, 12)[None]

    for merge in (False, True):
        (result,) = export(adapter, tmp_path / f"out-{merge}", ExportOptions(merge=merge), Progress())
        exec(result.python, scope := {})
        torch.testing.assert_close(scope["model"](tokens)[0], model(tokens)[0], atol=1e-5, rtol=0)
        assert scope["model"].config.id2label[0] == ("class 0" if labels == 5 else "LABEL_0")
    assert type(scope["model"]) is type(model.get_base_model())

    file = adapter / "adapter_model.safetensors"
    save_file({key: value for key, value in load_file(file).items() if "lora_" in key}, file)
    with pytest.raises(UsageError, match="the head is lost"):
        exported(adapter, tmp_path / "headless", merge=True)


def test_the_lines_for_a_vision_models_adapter_use_its_class(tmp_path):
    model = vision.load(vision.save_model(tmp_path / "base", "llava"))
    config = peft.LoraConfig(r=3, target_modules=["q_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    (model := peft.get_peft_model(model, config)).save_pretrained(tmp_path / "adapter")
    (result,) = export(tmp_path / "adapter", tmp_path / "out", ExportOptions(), Progress())
    exec(result.python, scope := {})

    oracle.assert_same_weights(scope["model"], model, 0)
