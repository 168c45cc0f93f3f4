"""Patterns among a LoRA's targets, and `train.freeze`."""

from pathlib import Path

import peft
import pytest
import torch
from peft.optimizers import create_loraplus_optimizer
from transformers import AutoModelForImageTextToText

from tests.rehearse.test_rehearse import rehearsed
from tests.support import diffusion_oracle, full_size, jobs, oracle, pipelines, tiny
from tests.support.files import tensors_in
from tests.support.older import forget_keys
from tests.support.rescue import exactly, exported
from tests.support.sweeps import sweep
from tests.tasks.test_adapter_names import save_qwen
from zlaunch.adapters.methods import adapted_layers
from zlaunch.adapters.selection import for_fewer_layers
from zlaunch.errors import UsageError
from zlaunch.progress import Progress
from zlaunch.spec import SpecFile
from zlaunch.tasks import task_class

DISTIL = Path(__file__).parents[2] / "examples/distil/task.py"
FREEZES_A_BLOCK = """
class Task(Distil):
    def models(self):
        models = super().models()
        self.student.model.layers[0].requires_grad_(False)
        return models
"""


@pytest.fixture(scope="module")
def experts(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("experts"), "qwen3_moe", num_hidden_layers=2, initializer_range=0.2)


def save_chats(folder, rows):
    chats = [{"messages": [{"role": "user", "content": row["completion"]}]} for row in rows]
    return tiny.save_rows(folder / "chats.jsonl", chats)


def task_of(folder, base, data, lora=None, freeze=(), **keys):
    keys |= {"train": {"freeze": list(freeze), "precision": "fp32"}, "lora": lora}
    spec = SpecFile(jobs.write_spec(folder, base, data, **keys), ()).spec
    return task_class(spec)(spec, task_class(spec).prepare(spec, Progress()), Progress())


def trained_in(task):
    (module, *_) = (component.module for component in task.components.values())
    return [name.removeprefix("base_model.model.") for name, value in module.named_parameters() if value.requires_grad]


def unchanged(before, after):
    return {key for key, value in tensors_in(before).items() if value.equal(tensors_in(after)[key])}


def test_a_partly_frozen_model_equals_the_plain_loop_across_a_resume(tmp_path, tied_llama, data, rows):
    freeze = ["lm_head", r"re:layers\.0\.", "layers.1.self_attn.k_proj"]
    spec = jobs.write_spec(tmp_path, tied_llama, data, train={"freeze": freeze, "max_grad_norm": 0})
    first = jobs.forked(spec, "train.steps=1", "launch.processes=1")
    job = jobs.forked(spec, "train.steps=2", "launch.processes=3")

    model = oracle.load(tied_llama)
    for part in (model.lm_head, model.model.layers[0], model.model.layers[1].self_attn.k_proj):
        part.requires_grad_(False)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in (rows[:4], rows[4:]):
        oracle.mean_loss(model, tiny.tokenizer(), batch).backward()
        optimizer.step()
        optimizer.zero_grad()
    oracle.assert_same_weights(oracle.load(job.output / "model"), model)
    frozen = {name for name, value in model.named_parameters() if not value.requires_grad}
    assert unchanged(tied_llama, job.output / "model") == frozen
    assert "also holds model.embed_tokens.weight" in " ".join(first.out.split())


@pytest.mark.parametrize(
    ("lora", "freeze", "layers"),
    [
        ({"targets": r"re:layers\.1\..*\.[qk]{1,2}_"}, [], ["1.self_attn.q_proj", "1.self_attn.k_proj"]),
        ({"targets": ["v_proj", r"re:0\.mlp\.up"]}, ["layers.1"], ["0.self_attn.v_proj", "0.mlp.up_proj"]),
        ({}, [r"re:^(?!model\.layers\.1\.mlp\.[ud])"], ["1.mlp.up_proj", "1.mlp.down_proj"]),
    ],
)
def test_patterns_and_freezing_choose_a_loras_layers(tmp_path, llama, data, lora, freeze, layers):
    task = task_of(tmp_path, llama, data, lora, freeze)
    assert adapted_layers(trained_in(task)) == [f"model.layers.{layer}" for layer in layers]


def test_a_pattern_chooses_what_trains_whole(tmp_path, llama, data):
    task = task_of(tmp_path, llama, data, {"targets": "q_proj", "also_train": r"re:1\.\w+norm$"})
    whole = [name.partition(".modules_to_save")[0] for name in trained_in(task) if "lora_" not in name]
    assert whole == ["model.layers.1.input_layernorm", "model.layers.1.post_attention_layernorm"]


@pytest.mark.parametrize(
    ("lora", "freeze", "refusal"),
    [
        (None, ["embed_token"], "matches no parameter. Did you mean embed_tokens?"),
        (None, ["re:mlp$"], "named like model.embed_tokens.weight"),
        (None, ["re:layers.[0-"], "is no regular expression"),
        (None, ["re:."], "nothing would train"),
        ({}, ["layers"], "that train.freeze and train.components leave to train"),
        ({"targets": ["q_proj", "re:mlp$"]}, [], "matches no layer"),
        ({"also_train": "lm_head"}, ["lm_head"], "is to train whole"),
    ],
)
def test_a_selection_that_cannot_be_meant_is_refused(tmp_path, llama, data, lora, freeze, refusal):
    with pytest.raises(UsageError, match=refusal):
        task_of(tmp_path, llama, data, lora, freeze)


@pytest.mark.parametrize(
    ("lora", "freeze", "experts"),
    [
        sweep({"targets": [r"re:^model\.language_model\.layers\.1\.mlp\.experts\.down"]}, ["visual"], {"1"}),
        sweep({"targets": [r"re:shared_expert\.|_attn\."]}, [], set()),
        sweep({"targets": ["re:_proj"]}, [], set("012")),
    ],
)
def test_fused_experts_of_a_model_with_a_tower_go_by_its_whole_names(tmp_path, data, rows, lora, freeze, experts):
    base = save_qwen(tmp_path / "base", "qwen3_5_moe")
    train = {"freeze": freeze, "steps": 2, "batch_size": 7, "router_aux_loss": 0}
    spec = jobs.write_spec(tmp_path, base, data, 1, lora={"rank": 3} | lora, train=train, export={"merge": True})
    job = jobs.forked(spec)

    assert {key.split(".")[5] for key in tensors_in(job.output / "model") if ".experts." in key} == experts
    model = peft.PeftModel.from_pretrained(AutoModelForImageTextToText.from_pretrained(base), job.output / "model")
    merged = AutoModelForImageTextToText.from_pretrained(job.output / "merged")
    torch.testing.assert_close(oracle.logits(model), oracle.logits(merged), atol=2e-5, rtol=0)
    assert oracle.mean_loss(model, tiny.tokenizer(), rows) < job.column("loss")[1] < job.column("loss")[0]


@pytest.mark.parametrize(
    ("lora", "freeze", "experts", "routers"),
    [
        ({}, [r"re:layers\.[01]\.", "layers.2.mlp.experts"], {"3"}, set()),
        sweep({"routers": True}, [r"re:[012]\.mlp\.gate\."], set("0123"), {"3"}),
        sweep({"method": "dora"}, ["experts"], set(), set()),
        sweep({"targets": [r"re:shared_expert\.|self_attn"]}, [], set(), set()),
    ],
)
def test_fused_experts_that_are_left_out_stay_so_in_stock_peft(tmp_path, data, rows, lora, freeze, experts, routers):
    """Their shared expert has layers of the same short names."""
    base = tiny.save_model(tmp_path / "base", "qwen2_moe")
    train = {"freeze": freeze, "steps": 2, "batch_size": 7, "router_aux_loss": 0}
    job = jobs.forked(jobs.write_spec(tmp_path, base, data, 1, lora={"rank": 3} | lora, train=train))

    model = oracle.load(job.output / "model", base)
    names = [name for name in model.state_dict() if "lora_" in name]
    assert len(names) == len(tensors_in(job.output / "model"))
    assert {name.split(".")[4] for name in names if ".experts." in name} == experts
    assert {name.split(".")[4] for name in names if ".gate." in name} == routers
    assert oracle.mean_loss(model, tiny.tokenizer(), rows) < job.column("loss")[1] < job.column("loss")[0]


def test_a_run_that_was_stored_with_a_lora_on_frozen_experts_keeps_it(tmp_path, experts, llama, rows):
    (tmp_path / "task.py").write_text(DISTIL.read_text() + FREEZES_A_BLOCK)
    keys = {"task": f"{tmp_path}/task.py:Task", "lora": {"rank": 3}, "options": {"teacher": str(llama)}}
    spec = jobs.write_spec(tmp_path, experts, save_chats(tmp_path, rows), 1, **keys)
    job = jobs.forked(spec, "train.steps=1", "lora.frozen_experts=true")
    stored = tensors_in(job.output / "model")
    forget_keys(job.output, "lora.frozen_experts")

    exactly(tensors_in(exported(job.output / "checkpoints/step-1", tmp_path / "exported")), stored)
    job = jobs.forked(spec, "train.steps=2")
    assert (job.summary["resumed_from"], tensors_in(job.output / "model").keys()) == (1, stored.keys())
    assert {key.split(".")[6] for key in stored if ".layers.0." in key} == {"experts"}
    fresh = task_of(tmp_path, experts, tmp_path / "chats.jsonl", **keys)
    assert {name.split(".")[2] for name in trained_in(fresh)} == {"1"}


@pytest.mark.sweep
def test_a_custom_task_takes_dora_and_freezing(tmp_path, llama, tied_llama, rows):
    lora = {"method": "dora", "rank": 3, "plus_ratio": 2, "targets": "re:mlp"}
    keys = {"task": f"{DISTIL}:Distil", "lora": lora, "options": {"teacher": str(tied_llama)}}
    train = {"max_grad_norm": 0, "steps": 1, "freeze": ["layers.0"]}
    job = jobs.forked(jobs.write_spec(tmp_path, llama, save_chats(tmp_path, rows), train=train, **keys))

    student, teacher = oracle.load(llama), oracle.load(tied_llama)
    torch.manual_seed(0)
    student = peft.get_peft_model(
        student, peft.LoraConfig(r=3, lora_alpha=6, use_dora=True, target_modules=r".*1.mlp..*_proj")
    )

    def divergence(row):
        tokens = tiny.tokenizer()(row["completion"], return_tensors="pt").input_ids
        taught, guessed = (model(tokens).logits[0].log_softmax(-1) for model in (teacher, student))
        return (taught.exp() * (taught - guessed)).sum(-1)

    torch.cat(list(map(divergence, rows[:4]))).mean().backward()
    create_loraplus_optimizer(student, torch.optim.SGD, lr=0.1, loraplus_lr_ratio=2).step()
    exec(job.summary["results"][0]["python"], scope := {})
    oracle.assert_same_weights(scope["student"], student)


@pytest.mark.sweep
def test_a_partly_frozen_denoiser_equals_the_plain_loop(tmp_path, pipeline_of):
    base = pipeline_of("sd")
    rows = pipelines.save_images(tmp_path / "images", [(16, 16)] * 3)
    train = {"batch_size": 3, "freeze": ["down_blocks", "re:^conv_in"]}
    job = jobs.forked(pipelines.write_spec(tmp_path, base, tmp_path / "images", 3, train=train))

    pipeline = pipelines.load(base)
    torch.nn.ModuleList([pipeline.unet.down_blocks, pipeline.unet.conv_in]).requires_grad_(False)
    diffusion_oracle.Loop(pipeline, diffusion_oracle.sd_loss, rows).train([[0, 1, 2]] * 2, {"unet": 0.1})
    result, expected = (one.unet.state_dict() for one in (pipelines.load(job.output / "model"), pipeline))
    torch.testing.assert_close(result, expected, atol=1e-5, rtol=0)
    exactly(result["conv_in.weight"], expected["conv_in.weight"])


def test_a_rehearsal_keeps_the_kinds_of_layer_that_were_chosen(tmp_path, experts, data):
    lora = {"targets": ["k_proj", r"re:layers\.[1-9]\.(mlp\.experts\.down|self_attn\.q)"]}
    task = task_of(tmp_path, experts, data, lora, [r"re:\.[0-9]+\.self_attn\.v_", "layers.0", r"re:\.\d\.mlp.gate"])
    lora, freeze = for_fewer_layers(task.spec, [task.model])

    assert freeze == [r"re:\.[0-9]+\.self_attn\.v_"]
    small = task_of(tmp_path, experts, data, {"targets": lora.targets}, freeze)
    kinds = ("self_attn.q_proj", "self_attn.k_proj", "mlp.experts")
    assert adapted_layers(trained_in(small)) == [f"model.layers.{at}.{kind}" for at in (0, 1) for kind in kinds]


@pytest.mark.sweep
def test_a_7b_dora_on_late_layers_is_rehearsed(tmp_path, data):
    keys = {"lora": {"method": "dora", "plus_ratio": 4, "targets": r"re:layers\.3\d\.self_attn\.[qv]"}}
    keys |= {"model_keys": {"overrides": {"rope_scaling": {"type": "linear", "factor": 2.0}}}}
    spec = jobs.write_spec(tmp_path, full_size.save_model(tmp_path / "base", "llama"), data, **keys)
    out = rehearsed(spec, "train.freeze=layers.31")
    assert "The rehearsal passed" in out
