"""DoRA, rsLoRA and LoRA+ under ZeRO-3, against peft's own in a plain loop."""

import math
from copy import deepcopy
from functools import partial

import peft
import pytest
import torch
from peft.optimizers import create_loraplus_optimizer
from safetensors.torch import load_file
from transformers import BitsAndBytesConfig

from tests.support import diffusion_oracle, jobs, oracle, pipelines, tiny
from tests.support.files import tensors_in
from tests.support.rescue import exactly, exported, problems
from tests.support.sweeps import sweep
from zlaunch.adapters.dora import Dora
from zlaunch.errors import UsageError

TARGETS = ["q_proj", "down_proj", "lm_head"]  # The head is in no block, so it is gathered in another way.
DORA = {"method": "dora", "rslora": True, "plus_ratio": 3}
UNCLIPPED = {"max_grad_norm": 0, "learning_rate": 0.03}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """Its biases are not zero, and its layers are large enough to be quantized."""
    sizes = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 32, "attention_bias": True}
    model = oracle.load(folder := tiny.save_model(tmp_path_factory.mktemp("base"), **sizes))
    for layer in model.model.layers:
        layer.self_attn.q_proj.bias.data.normal_()
    model.save_pretrained(folder)
    return folder


def trained_by_peft(model, rows, lora, optimizer=torch.optim.SGD, rate=0.03, decay=0.0, targets=TARGETS):
    torch.manual_seed(0)
    variant = {"use_dora": lora.get("method") == "dora", "use_rslora": lora.get("rslora", False)}
    model = peft.get_peft_model(model, peft.LoraConfig(r=3, lora_alpha=6, target_modules=targets, **variant)).train()
    ratio = lora.get("plus_ratio", 1)
    stepper = create_loraplus_optimizer(
        model, optimizer, lr=rate, loraplus_lr_ratio=ratio, loraplus_weight_decay=decay, loraplus_lr_embedding=rate
    )
    losses = []
    for batch in (rows[:4], rows[4:], rows[:4]):
        losses.append(oracle.mean_loss(model, tiny.tokenizer(), batch))
        losses[-1].backward()
        stepper.step()
        stepper.zero_grad()
    return model.eval(), [loss.item() for loss in losses]


def assert_same_logits(model, expected, tolerance=2e-4):
    torch.testing.assert_close(oracle.logits(model), oracle.logits(expected), atol=tolerance, rtol=0)


@pytest.mark.parametrize(
    ("lora", "settings"),
    [
        (DORA, "train.gradient_checkpointing=true"),
        sweep(DORA, "zero.offload=all"),
        sweep(DORA, "zero.stage=2 zero.resident=auto"),
        sweep({"rslora": True, "plus_ratio": 8}, "train.optimizer=adamw train.weight_decay=0.5"),
    ],
)
def test_a_variant_equals_pefts_across_a_resume_and_in_every_result(tmp_path, base, data, rows, lora, settings):
    is_adam = "adamw" in settings
    keys = {"lora": lora | {"rank": 3, "targets": TARGETS}, "export": {"merge": True}}
    spec = jobs.write_spec(tmp_path, base, data, train=UNCLIPPED | {"learning_rate": 1e-3 if is_adam else 0.03}, **keys)
    jobs.forked(spec, "train.steps=1", "launch.processes=3", *settings.split())
    job = jobs.forked(spec, "train.steps=3", "launch.processes=1", *settings.split())

    adam = (torch.optim.AdamW, 1e-3, 0.5) if is_adam else ()
    model, losses = trained_by_peft(oracle.load(base), rows, lora, *adam)
    assert (job.summary["resumed_from"], job.column("loss")) == (1, pytest.approx(losses, rel=1e-5))
    expected = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
    torch.testing.assert_close(tensors_in(job.output / "model"), expected, atol=3e-5, rtol=0)
    exactly(
        tensors_in(exported(job.output / "checkpoints/step-3", tmp_path / "again")), tensors_in(job.output / "model")
    )
    assert not problems(job.output / "model")
    assert_same_logits(oracle.load(job.output / "model", base), model)
    assert_same_logits(oracle.load(job.output / "merged"), model)

    onward = jobs.write_spec(tmp_path / "on", base, data, lora={"init": str(job.output / "model")})
    inherited = jobs.prepared(onward)[1].spec.lora
    assert (inherited.method, inherited.rslora) == (lora.get("method", "lora"), True)
    with pytest.raises(UsageError, match="decides this"):
        jobs.prepared(onward, "lora.rslora=false", f"output={tmp_path / 'other'}")


@pytest.mark.sweep
@pytest.mark.parametrize(("architecture", "targets"), [("gpt2", ["c_attn", "c_fc"]), ("llama", ["embed_tokens"])])
def test_dora_on_transposed_layers_and_embeddings(tmp_path, data, rows, architecture, targets):
    base = tiny.save_model(tmp_path / "base", architecture)
    lora = {"method": "dora", "rank": 3, "targets": targets}
    job = jobs.forked(jobs.write_spec(tmp_path, base, data, 3, lora=lora, train=UNCLIPPED | {"steps": 3}))

    model, losses = trained_by_peft(oracle.load(base), rows, lora, targets=targets)
    assert job.column("loss") == pytest.approx(losses, rel=1e-5)
    assert_same_logits(oracle.load(job.output / "model", base), model)


def test_with_dropout_doras_own_forward_gives_pefts_outputs_and_gradients():
    torch.manual_seed(0)
    config = peft.LoraConfig(r=3, target_modules=["0"], use_dora=True, lora_dropout=0.3, init_lora_weights=False)
    stock = peft.inject_adapter_in_model(config, torch.nn.Sequential(torch.nn.Linear(7, 5))).train()
    stock[0].lora_magnitude_vector["default"].weight.data.normal_()
    ours = deepcopy(stock)
    ours[0].lora_magnitude_vector["default"].__class__ = Dora

    def outcome(model):
        torch.manual_seed(1)
        inputs = torch.randn(2, 4, 7, requires_grad=True)
        trained = [value for value in model.parameters() if value.requires_grad]
        return (output := model(inputs)), torch.autograd.grad(output.square().sum(), [inputs, *trained])

    torch.testing.assert_close(outcome(ours), outcome(stock), atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize(
    "settings",
    [
        "train.precision=fp32",
        sweep("train.precision=fp16"),
        sweep("model.quantize=fp8 train.precision=bf16"),
        sweep("model.quantize=int8 launch.processes=3"),
    ],
)
def test_dora_trains_a_pruned_model_into_a_result_that_peft_can_use(tmp_path, base, data, rows, settings):
    """No gradient reaches the first unit of an MLP, so nothing else would move its rows of B from zero."""
    model = oracle.load(base)
    for mlp in (layer.mlp for layer in model.model.layers):
        mlp.gate_proj.weight.data[0] = mlp.up_proj.weight.data[0] = mlp.down_proj.weight.data[1] = 0
    model.save_pretrained(pruned := tmp_path / "pruned")
    tiny.tokenizer().save_pretrained(pruned)
    train = UNCLIPPED | {"steps": 3, "batch_size": 7}
    spec = jobs.write_spec(tmp_path, pruned, data, 1, lora={"method": "dora"}, train=train, export={"merge": True})
    job = jobs.forked(spec, *settings.split())

    losses = job.column("loss")
    tolerance = 1e-6 if "fp32" in settings else 0.01
    assert losses[0] == pytest.approx(oracle.mean_loss(model, tiny.tokenizer(), rows).item(), rel=tolerance)
    merged = oracle.load(job.output / "merged")
    assert oracle.mean_loss(merged, tiny.tokenizer(), rows) < losses[2] < losses[0]
    assert_same_logits(oracle.load(job.output / "model", pruned), merged)
    assert not merged.model.layers[0].mlp.up_proj.weight[0].any()


@pytest.mark.sweep
def test_dora_on_quantized_layers_starts_from_their_norms(tmp_path, base, data, rows):
    keys = {"model_keys": {"quantize": "nf4"}, "lora": {"method": "dora", "rank": 3, "targets": TARGETS[:2]}}
    job = jobs.forked(jobs.write_spec(tmp_path, base, data, train=UNCLIPPED | {"steps": 3}, **keys))

    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.float32)
    stock = oracle.load(base, quantization_config=nf4, device_map="cpu")
    model, losses = trained_by_peft(stock, rows, keys["lora"], targets=TARGETS[:2])
    assert job.column("loss") == pytest.approx(losses, rel=1e-5)
    torch.testing.assert_close(tensors_in(job.output / "model"), peft.get_peft_model_state_dict(model))


@pytest.mark.parametrize("device", [sweep("cpu"), pytest.param("cuda", marks=pytest.mark.gpu)])
def test_in_bf16_and_with_dropout_dora_starts_as_dpos_reference(tmp_path, base, rows, device):
    pairs = [{"prompt": row["prompt"], "chosen": row["completion"], "rejected": " no"} for row in rows]
    keys = {"task": "dpo", "lora": DORA | {"dropout": 0.1, "targets": TARGETS}, "data_keys": {"eval": 0.3}}
    train = {"precision": "bf16", "steps": 3, "learning_rate": 0.003}
    spec = jobs.write_spec(tmp_path, base, tiny.save_rows(tmp_path / "pairs.jsonl", pairs), train=train, **keys)
    job = jobs.forked(spec, f"launch.device={device}", "launch.processes=auto")

    assert job.column("loss")[0] == pytest.approx(math.log(2), abs=0.01)
    assert job.summary["eval_loss"] < job.summary["eval_loss_before"] - 0.02


@pytest.mark.sweep
def test_under_lora_plus_an_embeddings_lora_keeps_the_plain_rate(tmp_path, base, data, rows):
    lora = {"rank": 3, "plus_ratio": 4, "targets": ["embed_tokens", "q_proj"]}
    job = jobs.forked(jobs.write_spec(tmp_path, base, data, 1, lora=lora, train=UNCLIPPED | {"steps": 3}))

    model, _ = trained_by_peft(oracle.load(base), rows, lora, targets=lora["targets"])
    assert_same_logits(oracle.load(job.output / "model", base), model)


@pytest.mark.sweep
def test_the_best_steps_average_of_a_dora_under_muon_and_lora_plus(tmp_path, base, data, rows):
    """The validation loss rises, so the first step is the best."""
    held_out = tiny.save_rows(tmp_path / "held_out.jsonl", [{"prompt": "Why", "completion": "#%&"}])
    keys = {"lora": DORA | {"rank": 3, "targets": TARGETS[:2]}, "data_keys": {"eval": str(held_out)}}
    train = UNCLIPPED | {"optimizer": "muon", "steps": 3, "ema": 0.5, "ema_warmup": False, "weight_decay": 0}
    spec = jobs.write_spec(tmp_path, base, data, train=train, eval={"every": 1}, export={"select": "best"}, **keys)
    job = jobs.forked(spec)

    torch.manual_seed(0)
    config = peft.LoraConfig(r=3, lora_alpha=6, target_modules=TARGETS[:2], use_dora=True, use_rslora=True)
    model = peft.get_peft_model(oracle.load(base), config)
    down, up, magnitudes = (
        [value for name, value in model.named_parameters() if part in name] for part in ("_A.", "_B.", "magnitude")
    )
    groups = [{"params": down}, {"params": up, "lr": 0.09}]
    muon = torch.optim.Muon(groups, 0.03, weight_decay=0, adjust_lr_fn="match_rms_adamw")
    adamw = torch.optim.AdamW(magnitudes, 0.09, weight_decay=0)
    average = deepcopy(peft.get_peft_model_state_dict(model))
    for batch in (rows[:4], rows[4:], rows[:4])[: job.summary["best_step"]]:
        oracle.mean_loss(model, tiny.tokenizer(), batch).backward()
        muon.step()
        adamw.step()
        model.zero_grad()
        average = {key: average[key].lerp(value, 0.5) for key, value in peft.get_peft_model_state_dict(model).items()}
    assert job.summary["best_step"] < 3
    torch.testing.assert_close(tensors_in(job.output / "model"), average, atol=2e-3, rtol=0)


@pytest.mark.sweep
def test_a_diffusion_lora_takes_rslora_lora_plus_patterns_and_freezing(tmp_path, pipeline_of):
    base = pipeline_of("sd")
    rows = pipelines.save_images(tmp_path / "images", [(16, 16)] * 2)
    lora = {"rank": 4, "alpha": 5, "rslora": True, "plus_ratio": 4, "targets": [r"re:attn1\.to_[qv]$"]}
    train = {"batch_size": 2, "learning_rate": 1.0, "freeze": ["mid_block"]}
    spec = pipelines.write_spec(tmp_path, base, tmp_path / "images", 1, train=train, lora=lora)
    job = jobs.forked(spec)

    pipeline = pipelines.load(base)
    torch.manual_seed(0)
    targets = r"(?!mid_block).*attn1\.to_[qv]"
    pipeline.unet.add_adapter(peft.LoraConfig(r=4, lora_alpha=5, use_rslora=True, target_modules=targets))
    loop = diffusion_oracle.Loop(pipeline, diffusion_oracle.sd_loss, rows)
    stepper = create_loraplus_optimizer(pipeline.unet, torch.optim.SGD, lr=1.0, loraplus_lr_ratio=4)
    for step in (1, 2):
        loop.mean_loss(step, [0, 1]).backward()
        stepper.step()
        stepper.zero_grad()
    for_comfyui = pipelines.load(base)
    for_comfyui.load_lora_weights(load_file(job.output / "comfyui.safetensors"))
    results = [pipelines.loaded_as_told(job), for_comfyui]
    for one in (pipeline, *results):
        one.fuse_lora(components=["unet"])
        one.unload_lora_weights()
    for result, atol in zip(results, (1e-5, 3e-4), strict=True):  # ComfyUI's file is in 16 bits.
        torch.testing.assert_close(result.unet.state_dict(), pipeline.unet.state_dict(), atol=atol, rtol=0)

    onward = partial(jobs.prepared, spec, f"lora.init={job.output / 'model'}", "lora.alpha=null")
    assert onward(f"output={tmp_path / 'on'}")[1].spec.lora.alpha == 5
    with pytest.raises(UsageError, match="a diffusion model takes a plain LoRA"):
        jobs.prepared(spec, "lora.method=dora", f"output={tmp_path / 'dora'}")
