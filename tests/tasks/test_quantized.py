"""Training on quantized weights equals a plain loop on the dense model that has the same values."""

import io
import json
import shutil
from functools import partial

import peft
import pytest
import torch

from tests.support import faults, full_size, heads, jobs, older, oracle, quantized, tiny
from tests.support.files import tensors_in
from tests.support.rescue import exported
from tests.support.sweeps import each, sweep
from zlaunch.errors import UsageError
from zlaunch.generate.result import loadable_result
from zlaunch.generate.text import TextGenerator
from zlaunch.job.plan import Planner
from zlaunch.plan.workload import ModelSizes
from zlaunch.progress import Progress
from zlaunch.rehearse import scratch_folder
from zlaunch.rehearse.job import rehearse_job
from zlaunch.rescue import ExportOptions
from zlaunch.rescue.export import export
from zlaunch.spec import SpecFile
from zlaunch.ui.screen import Screen

LORA = {"rank": 3, "routers": True}
PEFT = {"r": 3, "lora_alpha": 6}
KILLED_IN_STEP_2 = faults.at_call(faults.STEP, 2, faults.kill)
ON_GPUS = ["launch.device=cuda", "launch.processes=auto", "train.precision=bf16"]


def spec_for(folder, base, data, **sections):
    train = {"max_grad_norm": 0, "router_aux_loss": 0} | sections.pop("train", {})
    return jobs.write_spec(folder, base, data, 3, train=train, checkpoint={"every": 1}, **{"lora": LORA} | sections)


def plain_loop(dense, rows, lora=PEFT):
    return oracle.train(dense, [rows[:4], rows[4:]], [0.1, 0.1], lora=lora)


def on_3_ranks_and_then_1(spec, *overrides):
    assert "Step 1 of 2 is saved" in str(jobs.failure(spec, *overrides, work=KILLED_IN_STEP_2))
    return jobs.forked(spec, *overrides, "launch.processes=1")


def assert_trained_alike(job, expected, dense):
    assert job.column("loss") == pytest.approx(expected.losses, rel=1e-5)
    assert job.column("grad_norm") == pytest.approx(expected.norms, rel=1e-4)
    adapted = isinstance(expected.model, peft.PeftModel)
    oracle.assert_same_weights(oracle.load(job.output / "model", adapted and dense), expected.model)


def assert_is_dense(folder, expected):
    assert "quantization_config" not in json.loads((folder / "config.json").read_text())
    oracle.assert_same_weights(oracle.load(folder), expected)


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("mixture"), "qwen3_moe", **quantized.EXPERTS)


@pytest.mark.parametrize("kind", each(quantized.KINDS, always=["fp8 experts"]))
def test_a_lora_keeps_a_stored_base_quantized_and_merges_into_a_dense_model(tmp_path, data, rows, kind):
    stored, dense = quantized.save_stored(tmp_path, kind)
    job = on_3_ranks_and_then_1(spec_for(tmp_path, stored, data, export={"merge": True}))

    expected = plain_loop(dense, rows)
    assert_trained_alike(job, expected, dense)
    assert f"frozen parameters in {kind.split()[0]}" in job.out
    assert job.summary["parameters"] == sum(parameter.numel() for parameter in expected.model.parameters())
    merged = expected.model.merge_and_unload()
    assert_is_dense(job.output / "merged", merged)
    assert_is_dense(exported(job.output / "model", tmp_path / "from-adapter", merge=True), merged)
    assert_is_dense(exported(job.output / "checkpoints/step-2", tmp_path / "from-checkpoint", merge=True), merged)

    lines = job.summary["results"][0]["python"]
    card = (job.output / "model/README.md").read_text()
    assert str(tmp_path) not in card
    assert all((word in card) == (word in lines) for word in ("dequantize=True", "16-BIT"))
    sampler = partial(TextGenerator, loadable_result(job.output / "model"), progress=Progress())
    if kind in quantized.BEYOND_TRANSFORMERS:
        with pytest.raises(UsageError, match=r"zlaunch export .* --merge"):
            sampler(ExportOptions())
        lines = lines.replace("THE 16-BIT MODEL THAT THE BASE WAS MADE FROM", str(dense))
    elif kind == "fp8 rows":  # compressed-tensors is no dependency.
        assert "CompressedTensorsConfig(dequantize=True)" in lines
        return
    (rescued,) = export(job.output / "model", tmp_path / "rescued", ExportOptions(), Progress())
    assert ("dequantize=True" in rescued.python) == ("dequantize=True" in lines)
    exec(lines.partition("\ntokenizer = ")[0], scope := {})
    sampled = sampler(ExportOptions(base=str(dense) if kind in quantized.BEYOND_TRANSFORMERS else None)).load()
    tolerance = 0.1 if kind in quantized.BITSANDBYTES else 1e-4  # bitsandbytes rounds activations too.
    for model in (scope["model"], sampled):
        torch.testing.assert_close(oracle.logits(model), oracle.logits(merged), atol=tolerance, rtol=0)


@pytest.mark.parametrize("kind", each(["int8", "fp8 experts", "mxfp4"], always=["mxfp4"]))
def test_a_full_fine_tune_of_a_stored_base_is_saved_dense(tmp_path, data, rows, kind):
    stored, dense = quantized.save_stored(tmp_path, kind)
    job = jobs.forked(spec_for(tmp_path, stored, data, lora=None))

    expected = plain_loop(dense, rows, lora=None)
    assert_trained_alike(job, expected, dense)
    assert_is_dense(job.output / "model", expected.model)
    assert "saved dequantized" in job.out


@pytest.mark.parametrize(
    ("scheme", "overrides"),
    [
        ("int8", ["train.gradient_checkpointing=true", "eval.prompts=Hi", "eval.max_new_tokens=2"]),
        sweep("nf4", ["zero.offload=all"]),
        sweep("fp8", ["zero.stage=2", "zero.resident=auto"]),
    ],
)
def test_experts_are_quantized_under_their_lora(tmp_path, mixture, data, rows, scheme, overrides):
    job = on_3_ranks_and_then_1(spec_for(tmp_path, mixture, data, model_keys={"quantize": scheme}), *overrides)

    dense = quantized.save_rounded(mixture, tmp_path / "dense", scheme)
    expected = plain_loop(dense, rows)
    assert any("experts.lora_A" in name for name, _ in expected.model.named_parameters())
    assert_trained_alike(job, expected, dense)
    assert f"quantize: {scheme}" in (job.output / "model/README.md").read_text()


@pytest.mark.sweep
def test_a_dora_on_a_stored_base_starts_from_the_norms_of_its_weights(tmp_path, data, rows):
    stored, dense = quantized.save_stored(tmp_path, "nf4")
    job = on_3_ranks_and_then_1(spec_for(tmp_path, stored, data, lora=LORA | {"method": "dora"}))
    assert_trained_alike(job, plain_loop(dense, rows, PEFT | {"use_dora": True}), dense)


@pytest.mark.sweep
@pytest.mark.parametrize("task", ["dpo", "classify"])
def test_other_tasks_train_on_stored_experts_as_on_dense_ones(tmp_path, rows, task):
    bases = quantized.save_stored(tmp_path, "fp8 experts")
    pairs = [{"prompt": row["prompt"], "chosen": row["completion"], "rejected": " no"} for row in rows]
    data = tiny.save_rows(tmp_path / "rows.jsonl", pairs if task == "dpo" else heads.labelled(7, 7))
    keys = {"task": task, "lora": {"rank": 3}, "export": {"merge": True}}
    packed, plain = (jobs.forked(jobs.write_spec(tmp_path / f"on-{one.name}", one, data, **keys)) for one in bases)

    assert "frozen parameters in fp8" in packed.out
    assert packed.column("loss") == pytest.approx(plain.column("loss"), rel=1e-5)
    torch.testing.assert_close(tensors_in(packed.output / "merged"), tensors_in(plain.output / "merged"))


@pytest.mark.parametrize(
    "architecture",
    each(
        [
            "mixtral", "qwen2_moe", "qwen3_next", "deepseek_v3", "glm4_moe", "gpt_oss", "granitemoe", "jamba", "olmoe",
            "phimoe", "llama4_text", "jetmoe", "ernie4_5_moe",
        ],
        always=["gpt_oss"],
    ),
)  # fmt: skip
def test_each_kind_of_experts_computes_with_its_rounded_weights(tmp_path, data, architecture):
    base = tiny.save_model(tmp_path / "base", architecture)
    spec = spec_for(tmp_path, base, data, model_keys={"quantize": "int8"}, lora={"rank": 3})
    component = Planner(spec, [], None).forecast().task.components["language_model"]
    expected = oracle.load(base)
    codes = {origin.removesuffix(" codes") for origin in component.origins.values() if origin.endswith(" codes")}
    for name, weight in expected.named_parameters():
        assert name in codes or weight.ndim < 3 or "conv" in name
        for matrix in weight.data.view(-1, *weight.shape[-2:]) if name in codes else ():
            matrix.copy_(quantized.round_trip(matrix, "int8"))
    for tensor in (*component.module.parameters(), *component.module.buffers()):
        if tensor in component.origins:
            tensor.data = component.read(component.origins[tensor])
    torch.testing.assert_close(oracle.logits(component.module.eval()), oracle.logits(expected))


def check_each_rank_holds_its_share_of_the_experts(run):
    from zlaunch.tasks.language.sft import Sft
    from zlaunch.tensors.checkpoint import RunRecord
    from zlaunch.zero.engine import Engine

    spec = RunRecord.model_validate_json(run.record.read_bytes()).parsed_spec
    task = Sft(spec, json.loads(run.job.read_bytes())["inputs"], Progress())
    engine = Engine(run.accelerate_config, spec.launch, spec.train)
    engine.prepare(task.components)
    engine.run(lambda: task.model(oracle.PROBE, use_cache=False))
    experts = task.model.model.layers[0].mlp.experts.get_base_layer()
    weights = 4 * 3 * 64 * 32
    assert sum(parameter.nbytes for parameter in experts.parameters()) == weights + weights / 256 * 4
    assert oracle.is_released(experts)
    assert not any(buffer.numel() for buffer in experts.buffers())
    block = task.model.model.layers[0]
    held = sum(flat.ds_tensor.nbytes for flat in engine.state.stage.flats[block])
    assert held == sum(parameter.nbytes for parameter in block.parameters()) / 2


def test_each_rank_holds_only_its_share_of_the_stored_experts(tmp_path, data):
    spec = spec_for(tmp_path, quantized.save_stored(tmp_path, "fp8 experts")[0], data)
    jobs.on_ranks(spec, "launch.processes=2", work=check_each_rank_holds_its_share_of_the_experts)


def check_codes_and_scales_are_as_loaded(run):
    from zlaunch.models.quantized import QuantizedWeight
    from zlaunch.tasks.language.sft import Sft
    from zlaunch.tensors.checkpoint import RunRecord
    from zlaunch.zero.engine import Engine

    spec = RunRecord.model_validate_json(run.record.read_bytes()).parsed_spec
    task = Sft(spec, json.loads(run.job.read_bytes())["inputs"], Progress())
    component = task.components["language_model"]
    block = task.model.model.layers[0]
    layers = [layer for layer in block.modules() if isinstance(layer, QuantizedWeight)]
    parts = [part for layer in layers for part in (layer.codes, layer.scales)]
    loaded = [component.read(component.origins[part]).cpu() for part in parts]
    engine = Engine(run.accelerate_config, spec.launch, spec.train)
    engine.prepare(task.components, resident=spec.zero.resident)
    seen = []
    block.mlp.register_forward_pre_hook(lambda *_: seen.append([part.data.clone() for part in parts]))
    for _ in range(2):
        engine.step([lambda: task._losses([[5, 6, 7]], [[False, True, True]], engine.device).sum()], 0.1)
    assert len(parts) == 2 * 6
    assert not any(weight.numel() for weight in block.mlp.buffers())
    torch.testing.assert_close([part.cpu() for part in seen[-1]], loaded, atol=0, rtol=0)


@pytest.mark.sweep
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize(
    "keys", ["zero.stage=1", "zero.stage=2", "zero.offload=all", "zero.resident=true", "launch.processes=1"]
)
def test_an_engine_in_16_bits_casts_no_codes_or_scales(tmp_path, mixture, data, device, precision, keys):
    spec = spec_for(tmp_path, mixture, data, model_keys={"quantize": "fp8"}, launch={"processes": 2})
    keys = [f"launch.device={device}", f"train.precision={precision}", keys]
    keys += ["zero.resident=auto", "zero.deepspeed=null"] if "zero.stage" in keys[-1] else []
    jobs.on_ranks(spec, *keys, work=check_codes_and_scales_are_as_loaded)


@pytest.mark.sweep
def test_a_stored_base_is_rehearsed_from_its_config(tmp_path, data):
    base = full_size.save_model(tmp_path / "base", "gpt_oss", num_hidden_layers=2)
    quantized.amend(base, quantization_config={"quant_method": "mxfp4"})
    spec = spec_for(tmp_path, base, data, export={"merge": True})
    with scratch_folder() as folder:
        rehearse_job(SpecFile(spec, []), folder, Screen(out := io.StringIO()), partial(jobs.fork_ranks, None))
    assert "Resumed" in out.getvalue()
    assert "Reading the base's mxfp4 weights" in out.getvalue()


@pytest.mark.sweep
def test_a_run_from_before_experts_were_quantized_continues_with_its_own_weights(tmp_path, mixture, data, rows):
    spec = spec_for(tmp_path, mixture, data, model_keys={"quantize": "nf4"})
    jobs.failure(spec, "model.quantize_experts=false", work=KILLED_IN_STEP_2)
    older.forget_keys(tmp_path / "run", "model.quantize_experts")
    job = jobs.forked(spec, "launch.processes=1")

    dense = quantized.save_rounded(mixture, tmp_path / "dense", "nf4", experts=False)
    assert_trained_alike(job, plain_loop(dense, rows), dense)


@pytest.mark.parametrize(
    ("kind", "asked", "schemes", "note"),
    [
        ("nf4", "nf4", {"nf4"}, "keeps its layers as they are"),
        ("fp8 experts", "nf4", {"nf4"}, "a second time"),
        sweep("mxfp4", "int8", {"mxfp4"}, "keeps its layers as they are"),
    ],
)
def test_model_quantize_rounds_a_stored_base_again_only_to_fewer_bits(tmp_path, data, kind, asked, schemes, note):
    spec = spec_for(tmp_path, quantized.save_stored(tmp_path, kind)[0], data)
    as_stored = Planner(spec, [], None).forecast().task.components["language_model"]
    forecast = Planner(spec, [f"model.quantize={asked}"], None).forecast()

    assert forecast.task.components["language_model"].quantized == dict.fromkeys(
        schemes, as_stored.quantized_parameters
    )
    assert note in " ".join(forecast.notes)


@pytest.mark.parametrize("kind", each(quantized.KINDS, always=["fp8 experts"]))
def test_the_config_alone_gives_the_plan_of_the_files(tmp_path, data, kind):
    stored, _ = quantized.save_stored(tmp_path, kind)
    bare = shutil.copytree(stored, tmp_path / "bare", ignore=shutil.ignore_patterns("*.safetensors"))
    tasks = [Planner(spec_for(tmp_path, base, data), [], None).forecast().task for base in (stored, bare)]

    with_files, without = (ModelSizes.of(task.components.values()) for task in tasks)
    # Only the files show that bitsandbytes has quantized the experts, or that a matrix has one scale for all its rows.
    if kind in ("nf4 experts", "fp8 tensors"):
        assert without.frozen_bytes > with_files.frozen_bytes
    else:
        assert without == with_files


def test_the_plan_counts_quantized_experts_and_their_dequantized_copies(tmp_path, data):
    """The sizes are those of Qwen3-30B-A3B, in 4 layers."""
    sizes = {"hidden_size": 2048, "moe_intermediate_size": 768, "num_experts": 128, "num_hidden_layers": 4}
    base = full_size.save_model(tmp_path / "base", "qwen3_moe", **sizes, dtype="bfloat16")
    spec = spec_for(tmp_path, base, data, lora={"targets": ["q_proj"]}, launch={"device": "auto", "processes": "auto"})
    plain, packed = (Planner(spec, keys, "1x80GB").forecast().task for keys in ([], ["model.quantize=nf4"]))

    before, after = (ModelSizes.of(task.components.values()) for task in (plain, packed))
    experts = 3 * 128 * 2048 * 768
    attention = 2 * 2048 * (2048 + 256)
    assert after.parameters == before.parameters
    assert before.frozen_bytes - after.frozen_bytes == 4 * (experts + attention) * (2 - 4.5 / 8)
    assert packed.activations.fixed >= 4 * 2 * experts


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "asked"),
    [
        ("mxfp4", None),
        sweep("nf4", None),
        sweep("fp8 experts", None),
        *(sweep(None, one) for one in ("nf4", "int8", "fp8")),
    ],
)
def test_on_a_gpu_in_bf16_it_follows_the_plain_loop(tmp_path, mixture, data, rows, kind, asked):
    if kind:
        base, dense = quantized.save_stored(tmp_path, kind)
    else:
        base, dense = mixture, quantized.save_rounded(mixture, tmp_path / "dense", asked)
    job = jobs.forked(spec_for(tmp_path, base, data, model_keys={"quantize": asked}), *ON_GPUS)
    assert job.column("loss") == pytest.approx(plain_loop(dense, rows).losses, rel=0.01)
