"""QLoRA under ZeRO-3, with the quantized weights partitioned, against transformers' stock 4-bit model."""

import json

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from tests.support import jobs, oracle, tiny
from zlaunch.errors import UsageError

SIZES = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 32, "attention_bias": True}
KEYS = {"model_keys": {"quantize": "nf4"}, "lora": {"rank": 3, "targets": "q_proj, down_proj"}}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("base"), **SIZES)


def stock_qlora(base, rows):
    settings = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.float32)
    model = AutoModelForCausalLM.from_pretrained(base, quantization_config=settings, device_map="cpu")
    torch.manual_seed(0)
    model = peft.get_peft_model(
        model, peft.LoraConfig(r=3, lora_alpha=6, target_modules=["q_proj", "down_proj"])
    ).train()
    optimizer = torch.optim.SGD([parameter for parameter in model.parameters() if parameter.requires_grad], lr=0.1)
    losses = []
    for batch in (rows[:4], rows[4:]):
        losses.append(oracle.mean_loss(model, tiny.tokenizer(), batch))
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    return peft.get_peft_model_state_dict(model), [loss.item() for loss in losses]


@pytest.mark.parametrize(
    "overrides", [["launch.processes=3"], ["zero.offload=all", "train.gradient_checkpointing=true"]]
)
def test_it_equals_the_stock_4_bit_model_and_merges_into_the_stored_one(tmp_path, base, data, rows, overrides):
    spec = jobs.write_spec(tmp_path, base, data, **KEYS, train={"max_grad_norm": 0}, export={"merge": True})
    job = jobs.forked(spec, "eval.prompts=Hi", "eval.max_new_tokens=2", *overrides)

    adapter, losses = stock_qlora(base, rows)
    assert job.column("loss") == pytest.approx(losses, rel=1e-5)
    assert losses[0] != pytest.approx(oracle.mean_loss(oracle.load(base), tiny.tokenizer(), rows[:4]).item(), rel=1e-4)
    adapted = oracle.load(job.output / "model", base)
    torch.testing.assert_close(peft.get_peft_model_state_dict(adapted), adapter, atol=1e-5, rtol=0)
    assert job.summary["parameters"] == sum(parameter.numel() for parameter in adapted.parameters())
    oracle.assert_same_weights(oracle.load(job.output / "merged"), adapted.merge_and_unload(), 1e-7)


def check_each_rank_holds_its_share(run):
    from zlaunch.progress import Progress
    from zlaunch.tasks.language.sft import Sft
    from zlaunch.tensors.checkpoint import RunRecord
    from zlaunch.zero.engine import Engine

    spec = RunRecord.model_validate_json(run.record.read_bytes()).parsed_spec
    task = Sft(spec, json.loads(run.job.read_bytes())["inputs"], Progress())
    engine = Engine(run.accelerate_config, spec.launch, spec.train)
    engine.prepare(task.components)
    block = task.components["language_model"].module.get_submodule("base_model.model.model.layers.0")
    layer, stage = block.mlp.up_proj, engine.state.stage
    assert oracle.is_released(block)
    assert [parameter.nbytes for parameter in layer.parameters()] == [64 * 128 / 2, 128 * 4]
    held = sum(flat.ds_tensor.nbytes for flat in stage.flats[block])
    assert held == sum(parameter.nbytes for parameter in block.parameters()) / 2


def test_each_rank_holds_its_share_of_the_bytes_and_of_the_scales(tmp_path, base, data):
    spec = jobs.write_spec(tmp_path, base, data, **KEYS, train={"precision": "bf16"})
    jobs.on_ranks(spec, work=check_each_rank_holds_its_share)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_in_bf16_it_follows_the_stock_model(tmp_path, base, data, rows, device):
    spec = jobs.write_spec(tmp_path, base, data, **KEYS, train={"precision": "bf16"})
    job = jobs.forked(spec, f"launch.device={device}", "launch.processes=auto")
    assert job.column("loss") == pytest.approx(stock_qlora(base, rows)[1], rel=0.01)


def test_what_cannot_be_quantized_is_refused(tmp_path, base, data):
    with pytest.raises(UsageError, match="needs a `lora` section"):
        jobs.prepared(jobs.write_spec(tmp_path, base, data, **KEYS), "lora=null")
    with pytest.raises(UsageError, match="no frozen linear layer"):
        jobs.prepared(
            jobs.write_spec(tmp_path, tiny.save_model(tmp_path / "gpt2", "gpt2"), data, **KEYS), "lora.targets=all"
        )
