"""A LoRA leaves routers alone, and a full fine-tune balances them as transformers would one sequence at a time."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support import jobs, oracle, tiny
from tests.support.files import tensors_in
from tests.support.older import forget_keys
from tests.support.sweeps import each, sweep
from zlaunch.adapters.inject import add_peft_adapter
from zlaunch.api import Batch
from zlaunch.errors import UsageError
from zlaunch.models.pretrained import Pretrained
from zlaunch.progress import Progress
from zlaunch.spec.schema import LoraSpec
from zlaunch.tasks.base import CPU
from zlaunch.tasks.language.balancing import LoadBalancing
from zlaunch.tasks.language.loss import TokenLosses
from zlaunch.tasks.language.sft import Sft

# Their routers are: a bare weight that peft targets, twice; holders of a Linear, three times; a Linear itself.
USUAL = ["qwen3_moe", "mixtral", "afmoe", "hunyuan_v1_moe", "jetmoe", "phimoe"]
FURTHER = """
    deepseek_v2 deepseek_v3 ernie4_5_moe exaone_moe flex_olmo glm4_moe gpt_oss granitemoe granitemoeshared jamba
    minimax minimax_m2 olmoe qwen2_moe qwen3_5_moe_text qwen3_next solar_open
""".split()  # noqa: SIM905


@pytest.fixture(scope="module")
def experts(tmp_path_factory):
    settings = {"num_hidden_layers": 2, "router_aux_loss_coef": 0.5, "initializer_range": 0.2}
    return tiny.save_model(tmp_path_factory.mktemp("experts"), "qwen3_moe", **settings)


def changed_by_a_lora(folder, **keys):
    """The names of the base's parameters that merging the LoRA changes, and of those in its routers."""
    model = AutoModelForCausalLM.from_pretrained(folder)
    kind = model.get_decoder().can_record_outputs["router_logits"].target_class
    routers = {weight for module in model.modules() if isinstance(module, kind) for weight in module.parameters()}
    base = Pretrained(folder, AutoModelForCausalLM, model.config, torch.float32)
    adapted = add_peft_adapter(
        base, LoraSpec(**{"rank": 2, "alpha": 2, "targets": ["all-linear"]} | keys), None, []
    ).module
    for parameter in adapted.parameters():
        parameter.data = torch.full(parameter.shape, float(parameter.requires_grad))
    changed = {name for name, parameter in adapted.merge_and_unload().named_parameters() if parameter.any()}
    return changed, {name for name, parameter in model.named_parameters() if parameter in routers}


@pytest.mark.parametrize("architecture", each(USUAL + FURTHER, USUAL))
def test_a_lora_adapts_all_that_it_would_but_the_routers(tmp_path, architecture):
    folder = tiny.save_model(tmp_path, architecture)
    changed, routers = changed_by_a_lora(folder)
    with_routers, _ = changed_by_a_lora(folder, routers=True)

    assert routers
    assert changed == with_routers - routers


def test_a_lora_adapts_routers_that_are_asked_for(experts):
    changed, routers = changed_by_a_lora(experts, targets=["gate"])
    assert changed == routers < changed_by_a_lora(experts, routers=True)[0]


@pytest.mark.parametrize(
    "settings",
    [
        "launch.processes=3 train.gradient_checkpointing=true",
        "launch.processes=1 train.packing=false train.micro_batch_size=3",
        sweep("train.packing=false train.gradient_checkpointing=true zero.offload=all"),
        sweep("train.micro_batch_size=1 zero.stage=2 zero.resident=auto"),
    ],
)
def test_the_balancing_loss_is_that_of_transformers_for_each_sequence(tmp_path, experts, data, rows, settings):
    validation = {"eval": str(tiny.save_rows(tmp_path / "held.jsonl", rows[:2]))}
    spec = jobs.write_spec(tmp_path, experts, data, train={"max_grad_norm": 0}, data_keys=validation)
    job = jobs.forked(spec, *settings.split())

    expected = oracle.train(experts, [rows[:4], rows[4:]], [0.1] * 2, balancing=0.5)
    assert job.column("loss") == pytest.approx(expected.losses, rel=1e-5)
    assert job.column("aux_loss") == pytest.approx(expected.aux_losses, rel=1e-5)
    assert job.column("grad_norm") == pytest.approx(expected.norms, rel=1e-4)
    oracle.assert_same_weights(oracle.load(job.output / "model"), expected.model)
    assert job.summary["eval_loss"] == pytest.approx(
        oracle.mean_loss(expected.model, tiny.tokenizer(), rows[:2]).item()
    )


@pytest.mark.parametrize("architecture", each(USUAL + FURTHER, ["jetmoe", "gpt_oss", "jamba", "deepseek_v3"]))
def test_each_architecture_gets_the_loss_that_transformers_gives_it(architecture):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(tiny.config(architecture))
    rows = [[5, 6, 7, 8, 9], [10, 11]]
    balancing = LoadBalancing(model, None, packs=False)
    batch = Batch({"lengths": [[5], [2]], "targets": [3, 1]}, [], 1)
    if not balancing.weight:
        assert not [key for key in model.config.to_dict() if "aux_loss_coef" in key]
        return

    def loss():
        with balancing.recording(batch):
            return TokenLosses(model, 0)(rows, [[False, True]] * 2, CPU).sum()

    balancing.with_aux_loss(loss, batch)

    first, second = (oracle.balancing_loss(model, torch.tensor([row])).item() for row in rows)
    assert batch.measured["aux_loss"].item() == pytest.approx(3 * first + second, rel=1e-5)


@pytest.fixture
def task(tmp_path, experts, data):
    """An SFT task on the experts, with its weights loaded whole."""
    spec = jobs.prepared(jobs.write_spec(tmp_path, experts, data), "train.packing=true")[1].spec
    task = Sft(spec, Sft.prepare(spec, Progress()), Progress())
    task.model.load_state_dict(oracle.load(experts).state_dict(), assign=True)
    return task


def batch_of(task, rows):
    return Batch(task.examples.load(rows, 1), rows, 1)


@pytest.mark.parametrize("calls", [0, 2])
def test_balancing_refuses_a_task_that_does_not_make_one_pass(task, calls):
    batch = batch_of(task, [0, 1])
    task.loss = lambda batch, device: sum(task.token_losses(batch, device).sum() for _ in range(calls))
    with pytest.raises(UsageError, match=f"once with gradients, not {calls} times"):
        task.total_loss(batch, CPU)

    del task.loss
    assert task.total_loss(batch, CPU).requires_grad


def test_balancing_follows_the_examples_that_the_model_was_given(task):
    batch, reordered = batch_of(task, [0, 1, 2]), batch_of(task, [2, 1, 0])
    assert batch.examples["lengths"] != reordered.examples["lengths"]
    task.total_loss(batch, CPU)
    task.loss = lambda _batch, device: task.token_losses(batch, device).sum()
    task.total_loss(reordered, CPU)

    assert reordered.measured["aux_loss"] == batch.measured["aux_loss"]


def test_dpo_balances_both_sides_of_a_pair(tmp_path, experts, rows):
    pairs = [{"prompt": row["prompt"], "chosen": row["completion"], "rejected": " no"} for row in rows[:3]]
    data = tiny.save_rows(tmp_path / "pairs.jsonl", pairs)
    train = {"max_grad_norm": 0, "beta": 1e-9}  # so that only the balancing loss moves the weights
    job = jobs.forked(jobs.write_spec(tmp_path, experts, data, 1, task="dpo", train=train))

    model = oracle.load(experts)
    sides = [{"prompt": pair["prompt"], "completion": pair[side]} for pair in pairs for side in ("chosen", "rejected")]
    loss = sum(oracle.mean_loss(model, tiny.tokenizer(), [side], oracle.balancing_loss) for side in sides) / len(sides)
    (0.5 * loss).backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    assert job.metrics[0]["aux_loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert job.metrics[0]["loss"] == pytest.approx(0.6931, abs=1e-4)
    oracle.assert_same_weights(oracle.load(job.output / "model"), model, 1e-6)


def test_the_weight_is_the_configs_only_where_routers_train(tmp_path, experts, llama, data):
    def weight(base, *overrides):
        return jobs.prepared(jobs.write_spec(tmp_path, base, data), *overrides)[1].spec.train.router_aux_loss

    assert (weight(experts), weight(experts, "lora={}"), weight(llama)) == (0.5, 0, 0)
    assert (weight(experts, "train.router_aux_loss=0"), weight(experts, "lora.routers=true")) == (0, 0.5)
    with pytest.raises(UsageError, match="no router logits"):
        weight(llama, "train.router_aux_loss=0.1")


def test_a_stored_lora_keeps_its_routers_and_gets_no_balancing_loss(tmp_path, experts, data, rows):
    spec = jobs.write_spec(tmp_path, experts, data, 1, lora={"rank": 3})
    job = jobs.forked(spec, "train.steps=1", "lora.routers=true", "train.router_aux_loss=0")
    forget_keys(job.output, "lora.routers", "train.router_aux_loss")
    job = jobs.forked(spec, "train.steps=2")

    expected = oracle.train(experts, [rows[:4], rows[4:]], [0.1] * 2, 1, {"r": 3, "lora_alpha": 6})
    assert any(".gate." in key for key in tensors_in(job.output / "model"))
    oracle.assert_same_weights(oracle.load(job.output / "model", experts), expected.model)
