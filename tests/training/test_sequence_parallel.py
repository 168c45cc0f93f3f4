"""Jobs whose rows are split over groups of ranks have the result of a plain PyTorch loop."""

import copy

import peft
import pytest
import torch

from tests.support import jobs, oracle, tiny
from tests.support.sweeps import sweep
from zlaunch.errors import UsageError

LORA = {"rank": 3, "alpha": 5}
PEFT_LORA = {"r": 3, "lora_alpha": 5}
CHECKPOINTING = "train.gradient_checkpointing=true"
PAIRS = [
    {"prompt": row["prompt"], "chosen": row["completion"], "rejected": other["completion"]}
    for row, other in zip(tiny.rows(7), tiny.rows(7, seed=1), strict=True)
]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """Four heads do not divide by three ranks, and their two key heads are fewer."""
    return tiny.save_model(tmp_path_factory.mktemp("base"), num_attention_heads=4, tie_word_embeddings=True)


def split(ranks, size):
    return f"launch.processes={ranks}", f"zero.sequence_parallel={size}"


def assert_equals_plain_loop(job, expected, base=None):
    assert job.column("loss") == pytest.approx(expected.losses, rel=1e-5)
    assert job.column("grad_norm") == pytest.approx(expected.norms, rel=1e-5)
    oracle.assert_same_weights(oracle.load(job.output / "model", base), expected.model)


@pytest.mark.parametrize(
    ("ranks", "size", "lora", "settings"),
    [
        (2, 2, True, f"{CHECKPOINTING} zero.resident=true"),
        (3, 3, False, "zero.deepspeed=null"),
        (4, 2, False, CHECKPOINTING),
        sweep(3, 3, True, f"{CHECKPOINTING} zero.offload=all"),
        sweep(2, 2, False, "zero.stage=1 zero.resident=auto"),
        sweep(4, 2, True, "zero.stage=2 zero.resident=auto"),
        sweep(3, 3, False, "train.tiled_mlp=true zero.offload_activations=true"),
    ],
)
def test_sft_with_validation_and_samples(tmp_path, base, data, rows, ranks, size, lora, settings):
    """The second step has one row, so a second group has nothing to train."""
    validation = tiny.rows(3, seed=1)
    spec = jobs.write_spec(
        tmp_path, base, data, lora=LORA if lora else None, eval={"prompts": ["red fox?"], "max_new_tokens": 3},
        train={"batch_size": 6, "steps": 3, "micro_batch_size": 2, "max_grad_norm": 0},
        data_keys={"eval": str(tiny.save_rows(tmp_path / "validation.jsonl", validation))},
    )  # fmt: skip
    job = jobs.forked(spec, *split(ranks, size), *settings.split())

    expected = oracle.train(base, [rows[:6], rows[6:], rows[:6]], [0.1] * 3, lora=PEFT_LORA if lora else None)
    assert_equals_plain_loop(job, expected, base if lora else None)
    assert job.column("rows") == [6, 1, 6]
    tokenizer = tiny.tokenizer()
    validation_loss = oracle.mean_loss(expected.model, tokenizer, validation).item()
    assert job.summary["eval_loss"] == pytest.approx(validation_loss, rel=1e-5)
    prompt = tokenizer("red fox?", return_tensors="pt")
    answer = expected.model.generate(**prompt, max_new_tokens=3, do_sample=False)[0, prompt.input_ids.shape[1] :]
    assert jobs.json_lines(job.output / "samples/step-3.jsonl")[0]["answer"] == tokenizer.decode(answer, True)


def margins_of(model, reference, pairs):
    tokenizer = tiny.tokenizer()

    def log_probability(model, pair, side):
        row = {"prompt": pair["prompt"], "completion": pair[side]}
        return -oracle.mean_loss(model, tokenizer, [row]) * (len(pair[side]) + 1)

    def ratios(model):
        return torch.stack(
            [log_probability(model, pair, "chosen") - log_probability(model, pair, "rejected") for pair in pairs]
        )

    return 0.1 * (ratios(model) - ratios(reference))


def plain_dpo(base, batches, lora):
    """In fp64, since a margin is a small difference of large sums."""
    model = oracle.load(base)
    reference = copy.deepcopy(model).requires_grad_(False).double()
    if lora:
        torch.manual_seed(0)
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", **PEFT_LORA))
    parameters = [parameter for parameter in model.double().parameters() if parameter.requires_grad]
    optimizer = torch.optim.SGD(parameters, lr=0.01)
    trained = oracle.Trained(model, [], [], [])
    for pairs in batches:
        loss = -torch.nn.functional.logsigmoid(margins_of(model, reference, pairs)).mean()
        loss.backward()
        trained.losses.append(loss.item())
        trained.norms.append(torch.nn.utils.clip_grad_norm_(parameters, float("inf")).item())
        optimizer.step()
        optimizer.zero_grad()
    margins = margins_of(model, reference, PAIRS[:3]).detach()
    model.float()
    return trained, margins


@pytest.mark.parametrize(
    ("ranks", "size", "lora"), [(2, 2, False), (3, 3, True), sweep(3, 3, False), sweep(4, 2, True)]
)
def test_dpo_with_its_reference_and_measures(tmp_path, base, ranks, size, lora):
    data = tiny.save_rows(tmp_path / "pairs.jsonl", PAIRS)
    spec = jobs.write_spec(
        tmp_path, base, data, task="dpo", lora=LORA if lora else None,
        train={"beta": 0.1, "learning_rate": 0.01, "max_grad_norm": 0, "micro_batch_size": 2},
        data_keys={"eval": str(tiny.save_rows(tmp_path / "validation.jsonl", PAIRS[:3]))},
    )  # fmt: skip
    job = jobs.forked(spec, *split(ranks, size), CHECKPOINTING)

    expected, margins = plain_dpo(base, [PAIRS[:4], PAIRS[4:]], lora)
    assert_equals_plain_loop(job, expected, base if lora else None)
    assert job.summary["eval_reward_margin"] == pytest.approx(margins.mean().item(), abs=1e-5)
    assert job.summary["eval_reward_accuracy"] == pytest.approx((margins > 0).float().mean().item())


@pytest.mark.parametrize("architecture", ["qwen3_moe", sweep("gpt_oss")])
def test_experts_are_balanced_over_whole_rows_and_a_run_resumes_with_other_groups(tmp_path, data, rows, architecture):
    """gpt-oss also has a sink for each head."""
    settings = {"num_hidden_layers": 2, "router_aux_loss_coef": 0.5, "initializer_range": 0.2}
    experts = tiny.save_model(tmp_path / "base", architecture, **settings)
    spec = jobs.write_spec(tmp_path, experts, data, train={"max_grad_norm": 0})
    jobs.forked(spec, *split(3, 3), "train.steps=1")
    job = jobs.forked(spec, *split(2, 2), "train.steps=2", CHECKPOINTING)

    expected = oracle.train(experts, [rows[:4], rows[4:]], [0.1] * 2, balancing=0.5)
    assert job.summary["resumed_from"] == 1
    assert job.column("aux_loss") == pytest.approx(expected.aux_losses, rel=1e-5)
    assert_equals_plain_loop(job, expected)


@pytest.mark.parametrize("scheme", [sweep("nf4"), sweep("fp8")])
def test_a_quantized_base_trains_as_on_one_rank(tmp_path, data, scheme):
    base = tiny.save_model(tmp_path / "base", hidden_size=64, intermediate_size=128, head_dim=32)
    keys = {"model_keys": {"quantize": scheme}, "lora": LORA}
    one = jobs.forked(jobs.write_spec(tmp_path / "one", base, data, 1, **keys))
    three = jobs.forked(jobs.write_spec(tmp_path / "three", base, data, **keys), *split(3, 3), CHECKPOINTING)

    assert three.column("grad_norm") == pytest.approx(one.column("grad_norm"), rel=1e-5)
    oracle.assert_same_weights(*(oracle.load(job.output / "model", base) for job in (one, three)))


@pytest.mark.sweep
def test_no_rank_drops_a_layer_that_the_others_run(tmp_path, data, rows):
    dropping, steady = (
        tiny.save_model(tmp_path / name, "opt", layerdrop=rate, dropout=0.0) for name, rate in (("a", 0.5), ("b", 0.0))
    )
    job = jobs.forked(jobs.write_spec(tmp_path, dropping, data, train={"max_grad_norm": 0}), *split(2, 2))

    assert job.column("loss") == pytest.approx(oracle.train(steady, [rows[:4], rows[4:]], [0.1] * 2).losses, rel=1e-5)
    assert "layerdrop is off" in job.out


def test_rows_that_are_not_packed_are_refused_with_the_reason(tmp_path, base, data):
    mamba = tiny.save_model(tmp_path / "mamba", "mamba")
    for name, model, settings, reason in [
        ("a", base, ["train.packing=false"], "train.packing is false"),
        ("b", mamba, [], "mamba is not known"),
    ]:
        with pytest.raises(UsageError, match=f"only packed rows can be split, and {reason}") as refusal:
            jobs.prepared(jobs.write_spec(tmp_path / name, model, data), *split(2, 2), *settings)
        assert refusal.value.key == "zero.sequence_parallel"


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("architecture", "precision", "lora"),
    [("mistral", "auto", True), sweep("gpt_oss", "fp32", False), sweep("llama", "fp16", False)],
)
def test_on_gpus(tmp_path, data, rows, architecture, precision, lora):
    """In 16 bits the variable-length kernel gets each rank's heads. The dry run comes before step 1."""
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    settings = {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 8}
    base = tiny.save_model(tmp_path / "base", architecture, sliding_window=7, **settings)
    validation = {"eval": str(tiny.save_rows(tmp_path / "validation.jsonl", rows[:2]))}
    train = {"precision": precision, "micro_batch_size": 2, "gradient_checkpointing": lora}
    spec = jobs.write_spec(
        tmp_path, base, data, launch={"device": "cuda"}, train=train, lora=LORA if lora else None, data_keys=validation
    )
    job = jobs.forked(spec, *split(2, 2), "zero.deepspeed=null")

    balancing = 0 if lora else getattr(oracle.load(base).config, "router_aux_loss_coef", 0)
    expected = oracle.train(base, [rows[:4], rows[4:]], [0.1] * 2, 1, PEFT_LORA if lora else None, balancing=balancing)
    assert job.column("grad_norm") == pytest.approx(expected.norms, rel=1e-4 if precision == "fp32" else 0.03)
    result = oracle.load(job.output / "model", base if lora else None)
    oracle.assert_same_weights(result, expected.model, 1e-5 if precision == "fp32" else 5e-3)
