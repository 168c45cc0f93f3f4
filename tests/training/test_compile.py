"""`train.compile` leaves the result that of a plain loop, with graphs that all blocks and all shapes share."""

import json
import os
import weakref
from functools import partial
from importlib.util import find_spec

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support import jobs, oracle, pipelines, tiny
from tests.support.sweeps import sweep
from zlaunch.errors import UsageError
from zlaunch.models.component import Component
from zlaunch.models.quantized import QuantizedLinear
from zlaunch.models.schemes import EightBit
from zlaunch.tasks.compilation import compile_blocks
from zlaunch.training.loop import train_rank

LAYERS = 5
COMPILE = "train.compile=true"


def watching(backend, run):
    """Trains with this backend. Records its graphs, and the most blocks whose gathered weights were alive at once."""
    seen = {"graphs": 0, "gathered": 0}
    storages = weakref.WeakSet()
    stock = torch.compile

    def compiler(graph, inputs):
        seen["graphs"] += 1
        return torch._dynamo.lookup_backend(backend)(graph, inputs)

    def call(compiled, forward, /, *args, **kwargs):
        block = getattr(forward, "__self__", None) or args[0]
        storages.add(next(weight for weight in block.parameters() if weight.ndim == 2).untyped_storage())
        seen["gathered"] = max(seen["gathered"], len(storages))
        return compiled(forward, *args, **kwargs)

    def watched(function, **options):
        return partial(call, stock(function, backend=compiler, **options))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "compile", watched)
        train_rank(run)
    (run.logs / f"seen-{os.environ['RANK']}.json").write_text(json.dumps(seen))


def seen_in(job):
    return json.loads((job.output / "logs/seen-0.json").read_text())


@pytest.fixture(scope="module")
def deep_llama(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("deep"), num_hidden_layers=LAYERS)


@pytest.mark.parametrize(
    ("backend", "lora", "overrides"),
    [
        ("aot_eager", True, ["train.gradient_checkpointing=false", "train.packing=false"]),
        sweep("aot_eager", True, ["train.gradient_checkpointing=true"]),
        sweep("aot_eager", False, ["train.gradient_checkpointing=false"]),
        sweep("aot_eager", True, ["zero.resident=true", "zero.sequence_parallel=2", "train.tiled_mlp=true"]),
        sweep("inductor", True, ["train.gradient_checkpointing=false"], id="inductor"),
    ],
)
def test_a_language_model_equals_the_plain_loop(tmp_path, deep_llama, data, rows, backend, lora, overrides):
    """Lengths change with each step, and validation and a sample come in between."""
    validation = tiny.save_rows(tmp_path / "validation.jsonl", tiny.rows(3, seed=1))
    spec = jobs.write_spec(
        tmp_path, deep_llama, data, train={"batch_size": 4, "epochs": 2, "max_grad_norm": 0},
        lora={"rank": 3, "alpha": 5} if lora else None, data_keys={"eval": str(validation)},
        eval={"every": 2, "prompts": ["a"], "max_new_tokens": 3},
    )  # fmt: skip
    job = jobs.forked(spec, COMPILE, *overrides, work=partial(watching, backend))

    peft_lora = {"r": 3, "lora_alpha": 5} if lora else None
    expected = oracle.train(deep_llama, [rows[:4], rows[4:]] * 2, [0.1] * 4, lora=peft_lora)
    assert job.column("loss") == pytest.approx(expected.losses, rel=1e-5)
    assert job.column("grad_norm") == pytest.approx(expected.norms, rel=1e-4)
    oracle.assert_same_weights(oracle.load(job.output / "model", deep_llama if lora else None), expected.model)
    # Attention cuts a block into four graphs. The first block, whose input may have no gradient, can take three more.
    assert 0 < seen_in(job)["graphs"] <= (19 if "train.tiled_mlp=true" in overrides else 7)
    if not any("resident" in override for override in overrides):
        assert seen_in(job)["gathered"] <= 2


@pytest.mark.parametrize("family", [sweep("flux"), sweep("cogview4")])
def test_a_denoiser_trains_as_it_does_uncompiled(tmp_path, pipeline_of, family):
    base = pipeline_of(family)
    pipelines.save_images(tmp_path / "data", pipelines.sizes_for(base, [(32, 8), (16, 16), (16, 32), (32, 16)]))
    train = {"batch_size": 2, "steps": 4, "gradient_checkpointing": True}
    plain, compiled = (
        pipelines.write_spec(tmp_path / name, base, tmp_path / "data", train=train, lora={"rank": 4})
        for name in ("plain", "compiled")
    )
    expected = jobs.forked(plain)
    job = jobs.forked(compiled, COMPILE, work=partial(watching, "aot_eager"))

    assert job.column("loss") == pytest.approx(expected.column("loss"), rel=1e-5)
    assert job.column("grad_norm") == pytest.approx(expected.column("grad_norm"), rel=1e-4)
    assert 0 < seen_in(job)["graphs"] <= 8


@pytest.mark.parametrize("backend", [sweep("aot_eager")])
def test_no_graph_keeps_a_dequantized_weight(backend, monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    model = AutoModelForCausalLM.from_config(tiny.config(num_hidden_layers=2)).train()
    for mlp in (block.mlp for block in model.model.layers):
        weight, scheme = mlp.up_proj.weight.detach(), EightBit("fp8", 1, None)
        mlp.up_proj = QuantizedLinear(mlp.up_proj, scheme)
        mlp.up_proj.codes.data, mlp.up_proj.scales.data = scheme.quantize(weight, "cpu")
    dequantized = weakref.WeakSet()
    stock = EightBit._dequantize

    def watched(*arguments):
        dequantized.add((values := stock(*arguments)).untyped_storage())
        return values

    monkeypatch.setattr(EightBit, "_dequantize", watched)
    tokens = torch.randint(tiny.VOCABULARY, (2, 9))
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    expected = torch.autograd.grad(model(input_ids=tokens, use_cache=False).logits.square().mean(), trained)
    compile_blocks([Component(model, {}, None)])
    loss = model(input_ids=tokens, use_cache=False).logits.square().mean()
    assert not dequantized
    torch.testing.assert_close(torch.autograd.grad(loss, trained), expected)


@pytest.mark.parametrize("backend", [sweep("eager")])
def test_a_hook_that_only_a_later_block_has_is_run(backend, monkeypatch):
    """A training adapter may adapt some of the blocks."""
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    model = AutoModelForCausalLM.from_config(tiny.config(num_hidden_layers=3)).train()
    model.model.layers[2].mlp.up_proj.register_forward_hook(lambda _layer, _inputs, result: result * 50)
    tokens = torch.randint(tiny.VOCABULARY, (2, 9))
    expected = model(input_ids=tokens, use_cache=False).logits
    compile_blocks([Component(model, {}, None)])
    torch.testing.assert_close(model(input_ids=tokens, use_cache=False).logits, expected)


def test_a_checkpointed_pass_without_gradients_is_not_compiled(monkeypatch):
    """DPO's reference is such a pass, since its model is in training mode."""
    monkeypatch.setattr(torch, "compile", lambda *_, **__: lambda *_, **__: pytest.fail("it was compiled"))
    model = AutoModelForCausalLM.from_config(tiny.config(num_hidden_layers=2)).train()
    model.activation_checkpointing_enable()
    compile_blocks([Component(model, {}, None)])
    tokens = torch.randint(tiny.VOCABULARY, (2, 9))
    with torch.no_grad():
        model(input_ids=tokens)
    with pytest.raises(pytest.fail.Exception, match="it was compiled"):
        model(input_ids=tokens)


def test_by_default_nothing_is_compiled(tmp_path, deep_llama, data):
    _, plan, _ = jobs.prepared(jobs.write_spec(tmp_path, deep_llama, data))
    assert plan.spec.train.compile is False


def test_without_a_compiler_it_is_refused_before_the_ranks_start(tmp_path, deep_llama, data, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(UsageError, match="no-such-compiler is not on the PATH") as refusal:
        jobs.prepared(jobs.write_spec(tmp_path, deep_llama, data), COMPILE)
    assert refusal.value.key == "train.compile"


def test_a_model_of_one_block_is_refused(tmp_path, data):
    model = tiny.save_model(tmp_path / "one", num_hidden_layers=1)
    with pytest.raises(UsageError, match="no block of the model is repeated") as refusal:
        jobs.prepared(jobs.write_spec(tmp_path, model, data), COMPILE)
    assert refusal.value.key == "train.compile"


@pytest.mark.gpu
@pytest.mark.skipif(bool(find_spec("triton")), reason="needs a GPU without Triton, as the simulated one is")
def test_on_a_gpu_without_triton_it_is_refused(tmp_path, deep_llama, data):
    with pytest.raises(UsageError, match="needs Triton") as refusal:
        jobs.prepared(jobs.write_spec(tmp_path, deep_llama, data), COMPILE, "launch.device=cuda", "launch.processes=1")
    assert refusal.value.key == "train.compile"
