"""`zlaunch plan`, against what `train` prepares, the stock models, and ZeRO's arithmetic."""

import io
import json
from dataclasses import replace

import pytest
import torch
import transformers
import yaml
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file

from tests.support import full_size, jobs, launchers, pipelines, single_file, tiny, vision
from zlaunch.errors import UsageError, ZlaunchError
from zlaunch.job.context import locate_spec, merge_overrides
from zlaunch.job.plan import Planner
from zlaunch.plan import hardware
from zlaunch.plan.configs import emit_configs
from zlaunch.plan.hardware import Machine
from zlaunch.spec import SpecFile
from zlaunch.tensors.reader import WeightFiles, shapes_only
from zlaunch.ui.plan import as_values, derived_lines, show

WIDE = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 6, "vocab_size": 32000}


def planned(spec, *overrides, gpus=None):
    return Planner(spec, overrides, gpus).forecast()


def shown(forecast):
    show(forecast, [], out := io.StringIO())
    return out.getvalue()


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """The spec of a model of 1.8B parameters that has no weight files, with rows of 2,000 tokens."""
    folder = tmp_path_factory.mktemp("large")
    transformers.LlamaConfig(**WIDE, dtype="bfloat16").save_pretrained(folder / "model")
    tiny.tokenizer().save_pretrained(folder / "model")
    rows = tiny.save_rows(folder / "rows.jsonl", [{"text": "red fox " * 250}] * 40)
    spec = {"task": "sft", "model": str(folder / "model"), "data": str(rows), "output": str(folder / "run")}
    (folder / "spec.yaml").write_text(yaml.safe_dump(spec))
    return folder / "spec.yaml"


@pytest.mark.parametrize(
    ("text", "count", "memory"),
    [
        *((text, 4, 24e9) for text in ("4x24GB", "4X24gb", "4\u00d724GB", " 4 x 24 G ", "4*24")),
        ("8x80", 8, 80e9),
        ("1x141GiB", 1, 141 * 2**30),
        ("2x24564MiB", 2, 24564 * 2**20),
        ("79,5GB", 1, 79.5e9),
    ],
)
def test_gpus_are_taken_as_typed(text, count, memory):
    machine = Machine.described(text)
    assert (machine.gpus, machine.gpu_memory) == (count, memory)


@pytest.mark.parametrize("text", ["", "4", "4xA100", "0x24GB", "4x0GB", "24GBx4", "999x80", "4x24564", "9" * 5000])
def test_other_gpus_are_refused(text):
    with pytest.raises(UsageError, match=r"--gpus .*(as in 4x24GB|a machine has)"):
        Machine.described(text)


def test_the_command_prints_json_writes_trains_configs_and_leaves_output_alone(tmp_path, llama, data):
    spec = jobs.write_spec(tmp_path, llama, data, ranks=3, lora={"rank": 3})
    done = launchers.zlaunch("plan", spec, "train.epochs=3", "--json", "--emit", tmp_path / "configs")

    assert (done.returncode, done.stderr, (tmp_path / "run").exists()) == (0, "", False)
    values, stock = json.loads(done.stdout), transformers.AutoModelForCausalLM.from_pretrained(llama)
    counts = get_peft_model(stock, LoraConfig(r=3, target_modules="all-linear")).get_nb_trainable_parameters()
    assert (values["trainable_parameters"], values["parameters"]) == counts
    assert (values["steps"], values["fits"]) == (6, True)
    run, plan, _ = jobs.prepared(spec, "train.epochs=3")
    assert values["spec"] == yaml.safe_load(run.spec.read_text())
    assert values["peak_memory_bytes"] == plan.memory.peak == sum(values["memory"]["rank_bytes"].values())
    assert (tmp_path / "configs/deepspeed.json").read_text() == run.deepspeed_config.read_text()
    assert str(tmp_path / "configs/deepspeed.json") in (tmp_path / "configs/accelerate.yaml").read_text()


def test_emitting_replaces_no_config_of_the_users(tmp_path, llama, data):
    plan = planned(jobs.write_spec(tmp_path, llama, data)).plan
    deepspeed, accelerate = emit_configs(plan, tmp_path)
    assert emit_configs(plan, tmp_path) == [deepspeed, accelerate]
    deepspeed.unlink()
    accelerate.write_text("mine")

    with pytest.raises(UsageError, match=r"accelerate\.yaml exists"):
        emit_configs(plan, tmp_path)
    assert (deepspeed.exists(), accelerate.read_text()) == (False, "mine")


def test_a_folder_that_lacks_one_shard_is_refused_as_train_would(tmp_path, data):
    base = tiny.save_model(tmp_path / "base")
    transformers.AutoModelForCausalLM.from_pretrained(base).save_pretrained(base, max_shard_size="10KB")
    (base / "model.safetensors").unlink(missing_ok=True)
    min(base.glob("model-*.safetensors")).unlink()

    with pytest.raises(ZlaunchError, match=r"model-00001-of-\d+\.safetensors is missing"):
        planned(jobs.write_spec(tmp_path, base, data))


def test_a_job_that_does_not_fit_is_no_failure(large):
    done = launchers.zlaunch("plan", large, "--gpus", "1x16GB")

    assert (done.returncode, done.stderr) == (0, "")
    assert "The job does not fit" in done.stdout
    assert "Each of these makes it fit, but changes the result:\n    lora.rank=16\n" in done.stdout


def test_a_script_has_no_plan(tmp_path):
    (spec := tmp_path / "spec.yaml").write_text("task: script\noutput: out\n")
    done = launchers.zlaunch("plan", spec)

    assert done.returncode == 2
    assert "nothing to plan" in " ".join(done.stderr.split())


@pytest.mark.parametrize("overrides", [(), ("lora.rank=2", "export.merge=true"), ("task=dpo",)])
def test_no_weight_is_read(tmp_path, monkeypatch, overrides):
    """The head is stored beside the embedding that it is tied to, so `train` compares the two."""
    base = tiny.save_model(tmp_path / "base")
    transformers.AutoConfig.from_pretrained(base, tie_word_embeddings=True).save_pretrained(base)
    row = {"chosen": " b", "rejected": " c"} if "task=dpo" in overrides else {"completion": " b"}
    rows = tiny.save_rows(tmp_path / "rows.jsonl", [{"prompt": "a"} | row])
    monkeypatch.setattr(WeightFiles, "read", lambda *_: pytest.fail("a weight was read"))

    assert planned(jobs.write_spec(tmp_path, base, rows), *overrides).memory.fits


@pytest.mark.parametrize("overrides", [(), ("model.add_tokens=[a1,a2,a3,a4]", "lora.rank=2", "export.merge=true")])
@pytest.mark.parametrize("architecture", ["llama", "gpt2", "mixtral"])
def test_the_config_alone_gives_the_plan_that_train_makes(tmp_path, data, architecture, overrides):
    spec = jobs.write_spec(tmp_path, base := tiny.save_model(tmp_path / "base", architecture), data)
    _, plan, _ = jobs.prepared(spec, *overrides)
    (base / "model.safetensors").unlink()
    forecast = planned(spec, *overrides)

    assert (forecast.plan, forecast.assumed) == (plan, [base])


def test_the_example_marks_what_trains_and_stays_text(tmp_path, llama):
    turns = [("user", "Hi \x1b[2J[bold]"), ("assistant", "Ahoy"), ("user", "Bye"), ("assistant", "Aye")]
    rows = [{"messages": [{"role": role, "content": text} for role, text in turns]}, {"text": "x" * 500}]
    text = shown(
        planned(jobs.write_spec(tmp_path, llama, tiny.save_rows(tmp_path / "r.jsonl", rows)), "data.max_length=99")
    )

    assert "Hi \\x1b[2J[bold]<|end|>\n    <|start|>assistant\n    [[Ahoy<|end|>]]\n" in text
    assert "Bye<|end|>\n    <|start|>assistant\n    [[Aye<|end|>]]" in text
    assert "1 of 2 rows split into sequences of at most 99 tokens" in " ".join(text.split())
    assert "7 sequences with" in text


def test_dpo_shows_its_reference_and_both_answers(tmp_path, llama):
    rows = tiny.save_rows(tmp_path / "pairs.jsonl", [{"prompt": "a?", "chosen": " yes", "rejected": " no"}])
    forecast = planned(jobs.write_spec(tmp_path, llama, rows, task="dpo"))

    policy, reference = forecast.components
    assert reference[:3] == ("reference", policy.trainable_parameters, 0)
    assert [text for text, trained in forecast.preview.pieces if trained] == [" yes</s>", " no</s>"]


@pytest.mark.parametrize("architecture", ["llava", "idefics3", "gemma3"])
def test_a_tower_that_trains_costs_more(tmp_path, architecture):
    spec = jobs.write_spec(tmp_path, vision.save_model(tmp_path / "base", architecture), vision.save_rows(tmp_path)[0])
    frozen, trained = (planned(spec, f"train.components=language_model{more}") for more in ("", ",vision_tower"))

    assert not frozen.task.activations.guessed
    assert trained.memory.rank["activations"] > frozen.memory.rank["activations"]
    assert trained.plan.spec.train.packing is False
    assert "<image>(x" in shown(frozen)


def test_a_pipeline_is_planned_as_train_plans_it_and_from_a_single_file(tmp_path, pipeline_of, images):
    spec, stock = pipelines.write_spec(tmp_path, pipeline_of("sd"), images), pipelines.sd()
    forecast = planned(spec)

    assert forecast.plan == jobs.prepared(spec)[1]
    assert [(one.name, one.parameters, one.freed_before_step_1) for one in forecast.components] == [
        (name, getattr(stock, name).num_parameters(), name == "text_encoder")
        for name in ("unet", "text_encoder", "vae")
    ]
    assert "a fox 0" in shown(forecast)
    save_file(single_file.checkpoint(stock), file := tmp_path / "one.safetensors")
    assert planned(spec, f"model.path={file}", f"model.config={pipeline_of('sd')}").memory == forecast.memory


def test_a_pipeline_of_shapes_only_passes_trains_checks(tmp_path, pipeline_of, images):
    forecast = planned(pipelines.write_spec(tmp_path, pipeline_of("flux"), images, lora={}))
    with shapes_only():
        forecast.task.check()

    assert forecast.plan == jobs.prepared(tmp_path / "spec.yaml")[1]


def test_smaller_images_are_offered_when_nothing_else_is_left(tmp_path, pipeline_of, images):
    spec = pipelines.write_spec(tmp_path, pipeline_of("sd"), images, lora={}, data_keys={"resolution": 4096})
    (remedy,) = planned(spec, gpus="1x2GB").remedies

    assert remedy.changes_result
    assert planned(spec, *remedy.overrides, gpus="1x2GB").memory == remedy.plan.memory


def test_experts_of_a_terabyte_are_traced_in_no_memory(tmp_path, data):
    config = transformers.MixtralConfig(num_hidden_layers=2, num_local_experts=2048)
    config.save_pretrained(tmp_path / "base")
    tiny.tokenizer().save_pretrained(tmp_path / "base")
    forecast = planned(jobs.write_spec(tmp_path, tmp_path / "base", data), "launch.processes=1")

    assert forecast.plan.sizes.parameters > 2 * 2048 * 3 * 4096 * 14336
    assert (forecast.task.activations.guessed, forecast.memory.fits) == ("", False)


def test_a_custom_task_is_planned_without_its_activations(tmp_path, llama, data):
    (tmp_path / "custom.py").write_text(
        "import torch, zlaunch\n"
        "class Custom(zlaunch.CustomTask):\n"
        "    def models(self): return {'net': torch.nn.Linear(7, 3)}\n"
        "    def loss(self, batch, device): raise SystemExit\n"
        "    def data(self, rows): return rows * 2\n"
    )
    forecast = planned(jobs.write_spec(tmp_path, llama, data, task=f"{tmp_path}/custom.py:Custom"))

    assert (forecast.plan.sizes.trainable, forecast.plan.steps) == (24, 4)
    assert not as_values(forecast)["memory"]["counts_activations"]
    assert "The job fits, if its activations do" in shown(forecast)


def test_described_gpus_resolve_as_real_ones_and_hold_what_zero_says(large):
    """Rajbhandari et al.: 2 bytes a parameter for weights and 12 for Adam, over the ranks. Our gradients take 4."""
    forecast = planned(large, "launch.nodes=2", "zero.resident=false", gpus="4x80GB")

    spec, parts, each = forecast.plan.spec, forecast.memory.rank, forecast.plan.sizes.parameters / 8
    assert (spec.launch.device, spec.launch.ranks, spec.train.precision, spec.train.packing) == (
        "cuda",
        8,
        "bf16",
        True,
    )
    assert (parts["weights"], parts["optimizer"]) == (2 * each, 12 * each)
    # A block's are made, lie in the bucket and are sent, and a rank's share of them is widened.
    assert parts["gradients"] + parts["logits"] == 4 * each + (3 * 2 + 4 / 8) * forecast.plan.sizes.largest_block
    offloaded = planned(large, "launch.nodes=2", "zero.offload=all", gpus="4x80GB").memory
    assert (offloaded.rank["weights"], offloaded.rank["optimizer"]) == (0, 0)
    assert offloaded.host["optimizer"] == 4 * parts["optimizer"]


@pytest.mark.parametrize(
    ("gpus", "overrides", "expected"),
    [
        ("4x24GB", ["train.gradient_checkpointing=false", "train.micro_batch_size=4", "zero.stage=1"], None),
        ("1x24GB", [], [["zero.offload=optimizer"], ["lora.rank=16"]]),
        ("1x4GB", [], None),
        ("1x1GB", [], []),
    ],
)
def test_each_remedy_fits_when_it_is_pasted(large, gpus, overrides, expected):
    forecast = planned(large, *overrides, gpus=gpus)

    assert not forecast.memory.fits
    assert [one.overrides for one in forecast.remedies] == expected if expected is not None else forecast.remedies
    for remedy in forecast.remedies:
        keys = [override.partition("=")[0] for override in remedy.overrides]
        others = [override for override in overrides if override.partition("=")[0] not in keys]
        pasted = planned(large, *others, *remedy.overrides, gpus=gpus).memory
        assert pasted.fits
        assert pasted.peak == pytest.approx(remedy.plan.memory.peak, rel=0.01)
        assert remedy.changes_result == any(key.startswith(("lora", "model", "data")) for key in keys)


def test_the_least_memory_is_the_same_on_any_card_and_is_enough(large):
    small, roomy = (as_values(planned(large, "lora.rank=4", gpus=gpus)) for gpus in ("2x16GB", "2x80GB"))
    least = small["least_memory_bytes"]
    just_enough = planned(large, "lora.rank=4", gpus=f"2x{least // 2**20 + 1}MiB")

    assert least == roomy["least_memory_bytes"] < small["peak_memory_bytes"] < roomy["peak_memory_bytes"]
    assert just_enough.memory.fits and just_enough.memory.peak == least
    assert not planned(large, "lora.rank=4", gpus=f"2x{least // 2**20}MiB").memory.fits
    assert f"needs at least {least / 1e9:.1f} GB, and for speed takes" in shown(
        planned(large, "lora.rank=4", gpus="2x80GB")
    )


def test_long_rows_with_eager_attention_fit_and_a_square_mask_gets_a_shorter_length(tmp_path):
    base = full_size.save_model(tmp_path / "base", "gpt_oss", num_hidden_layers=2, num_local_experts=32)
    rows = tiny.save_rows(tmp_path / "rows.jsonl", [{"text": "a" * 32000}])
    keys = {"data_keys": {"max_length": 32768}, "lora": {"targets": ["q_proj"]}, "train": {"batch_size": 1}}
    spec = jobs.write_spec(tmp_path, base, rows, **keys)

    assert planned(spec, gpus="1x40GB").memory.fits
    assert planned(spec, "train.packing=false", gpus="1x40GB").memory.fits

    shape = {"hidden_size": 2048, "n_head": 32, "n_layer": 2}  # BLOOM makes its own mask.
    square = f"model.path={full_size.save_model(tmp_path / 'bloom', 'bloom', **shape)}", "lora.targets=query_key_value"
    (remedy,) = planned(spec, *square, gpus="1x40GB").remedies
    assert remedy.overrides == ["data.max_length=4096"]
    assert planned(spec, *square, "data.max_length=4096", gpus="1x40GB").memory == remedy.plan.memory
    assert not planned(spec, *square, "data.max_length=8192", gpus="1x40GB").memory.fits


@pytest.mark.parametrize(
    ("architecture", "overrides", "note"),
    [
        ("qwen3_5_text", [], "Without fla-core and causal-conv1d"),
    ],
)
def test_what_will_be_slow_or_large_on_a_gpu_is_noted(tmp_path, llama, data, architecture, overrides, note):
    base = tiny.save_model(tmp_path / "base", architecture, num_experts=16)
    spec = jobs.write_spec(tmp_path, base, data, lora={"targets": ["q_proj"]})

    assert note in " ".join(planned(spec, *overrides, gpus="1x24GB").notes)
    assert note not in " ".join(planned(spec, *overrides, f"model.path={llama}", gpus="1x24GB").notes)


def test_train_warns_of_a_job_that_will_not_fit(tmp_path, llama, data, monkeypatch):
    spec, small = jobs.write_spec(tmp_path, llama, data), replace(Machine.detect(), host_memory=10**9)
    assert "Note" not in jobs.prepared(spec)[2]
    monkeypatch.setattr(Machine, "detect", lambda: small)

    said = jobs.prepared(spec, f"output={tmp_path / 'again'}")[2]
    assert "will probably run out of memory" in said


def test_a_run_that_began_on_the_cpu_is_told_how_to_leave_fp32_on_a_gpu(tmp_path, llama, data):
    spec = jobs.write_spec(tmp_path, llama, data, 1, train={"steps": 1})
    jobs.forked(spec)

    def precision(*overrides, given=spec):
        path, stored = locate_spec(given, ())
        on = planned(path, *merge_overrides(stored, ["launch.device=auto"]), "train.steps=2", *overrides, gpus="1x24GB")
        return derived_lines(on.spec_file, on.plan, on.task, on.machine).get("Precision")

    assert precision().endswith("--accept-changes train.precision=bf16")
    assert precision(given=tmp_path / "run") == precision()
    assert precision("train.precision=fp32") is None
    job = launchers.command(spec, "train.steps=2", "--accept-changes", "train.precision=bf16")
    assert (job.status, job.summary["resumed_from"]) == (0, 1)


DRIVER = {"dev/nvidia3": ""}
CARD = {"pci/0/vendor": "0x10de\n", "pci/0/class": "0x030200\n"}
NO_CARD = {"dev/nvidiactl": "", "pci/0/vendor": "0x10de\n", "pci/0/class": "0x020000\n", "pci/1/class": "0x030000\n"}


@pytest.mark.parametrize(
    ("files", "cuda", "visible", "cause"),
    [
        (DRIVER, None, None, "is a CPU build"),
        (DRIVER, "13.0", "", "CUDA_VISIBLE_DEVICES is ''"),
        (DRIVER, "13.0", "7", "CUDA_VISIBLE_DEVICES is '7'"),
        (DRIVER, "13.0", "0,1", "Update the driver"),
        (CARD, "13.0", None, "driver is not loaded"),
        (NO_CARD, "13.0", "", None),
    ],
)
def test_a_gpu_that_torch_cannot_see_is_refused_unless_the_spec_asks_for_the_cpu(
    tmp_path, llama, data, monkeypatch, files, cuda, visible, cause
):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(hardware, "DEVICES", tmp_path / "dev")
    monkeypatch.setattr(hardware, "PCI_DEVICES", tmp_path / "pci")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    spec = jobs.write_spec(tmp_path, llama, data)

    if cause:
        with pytest.raises(UsageError, match=f"{cause}.* set launch.device: cpu"):
            jobs.prepared(spec, "launch.device=auto")
    asked = SpecFile(spec, [f"launch.device={'cpu' if cause else 'auto'}"]).spec
    assert Machine.detect().resolve(asked).launch.device == "cpu"
