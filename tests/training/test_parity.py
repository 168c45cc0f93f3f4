"""The number of ranks, the micro-batch size and the memory settings leave the result that of a plain PyTorch loop."""

import math

import pytest
import torch
from safetensors.torch import load_file

from tests.support import jobs, oracle, tiny
from tests.support.sweeps import crossed, sweep

LORA = {"rank": 3, "alpha": 5}
PEFT_LORA = {"r": 3, "lora_alpha": 5}


def two_epochs(rows):
    """Seven rows, five at a time: the short batch leaves a third rank nothing."""
    return [rows[:5], rows[5:]] * 2


def assert_equals_plain_loop(job, expected, base=None, tolerance=1e-5):
    assert job.column("loss") == pytest.approx(expected.losses, rel=1e-5)
    assert job.column("grad_norm") == pytest.approx(expected.norms, rel=1e-4)
    oracle.assert_same_weights(oracle.load(job.output / "model", base), expected.model, tolerance)


@pytest.mark.parametrize(
    ("ranks", "lora", "clip"),
    crossed(
        [1, 2, 3], [False, True], [0, 0.05], always=[(1, True, 0.05), (2, False, 0.05), (2, True, 0), (3, False, 0)]
    ),
)
def test_training_and_validation_loss_equal_the_plain_loop(tmp_path, llama, data, rows, ranks, lora, clip):
    """Real weights are saved, clipping binds, and neither the ranks nor an uneven batch change loss or schedule."""
    validation = tiny.rows(7, seed=1)
    train = {"batch_size": 5, "epochs": 2, "micro_batch_size": 2, "max_grad_norm": clip, "schedule": "linear"}
    spec = jobs.write_spec(
        tmp_path, llama, data, ranks, train=train, lora=LORA if lora else None, eval={"every": 3},
        data_keys={"eval": str(tiny.save_rows(tmp_path / "validation.jsonl", validation))},
    )  # fmt: skip
    job = jobs.forked(spec)

    rates = [0.1, 0.075, 0.05, 0.025]
    expected = oracle.train(llama, two_epochs(rows), rates, clip, PEFT_LORA if lora else None)
    assert min(expected.norms) > 0.05, "the limit must bind for this test to see clipping"
    assert_equals_plain_loop(job, expected, llama if lora else None)
    assert job.column("learning_rate") == pytest.approx(rates)
    assert job.column("step") == [1, 2, 3, 4]
    assert job.column("tokens") == [sum(len(row["completion"]) + 1 for row in batch) for batch in two_epochs(rows)]
    assert [loss is not None for loss in job.column("eval_loss")] == [False, False, True, True]
    validation_loss = oracle.mean_loss(expected.model, tiny.tokenizer(), validation).item()
    assert job.metrics[-1]["eval_loss"] == pytest.approx(validation_loss, rel=1e-5)


@pytest.mark.parametrize("micro_batch_size", [1, 4])
def test_accumulation_does_not_scale_the_loss_or_its_gradient(tmp_path, tied_llama, data, rows, micro_batch_size):
    train = {"micro_batch_size": micro_batch_size, "max_grad_norm": 0}
    job = jobs.forked(jobs.write_spec(tmp_path, tied_llama, data, ranks=1, train=train))

    assert_equals_plain_loop(job, oracle.train(tied_llama, [rows[:4], rows[4:]], [0.1] * 2))


MEMORY_SETTINGS = {
    "checkpointing": ["train.gradient_checkpointing=true"],
    "optimizer offload": ["zero.offload=optimizer"],
    "full offload": ["zero.offload=all", "train.gradient_checkpointing=true"],
    "default prefetch": ["zero.deepspeed=null"],
    "kept gathered": [
        "zero.deepspeed={stage3_param_persistence_threshold: 1e5, stage3_max_reuse_distance: 1e9}",
        "zero.deepspeed.sub_group_size=99",
    ],
}


@pytest.mark.parametrize(
    ("settings", "lora"),
    crossed(
        MEMORY_SETTINGS, [False, True],
        always=[("checkpointing", True), ("optimizer offload", False), ("full offload", False),
                ("default prefetch", True), ("kept gathered", False)],
    ),
)  # fmt: skip
def test_memory_settings_leave_the_result_alone(tmp_path, tied_llama, data, rows, settings, lora):
    """Gradient checkpointing, for one, must not lose a LoRA's gradients."""
    train = {"batch_size": 5, "epochs": 2, "micro_batch_size": 1}
    spec = jobs.write_spec(tmp_path, tied_llama, data, ranks=3, train=train, lora=LORA if lora else None)
    job = jobs.forked(spec, *MEMORY_SETTINGS[settings])

    expected = oracle.train(tied_llama, two_epochs(rows), [0.1] * 4, 1, PEFT_LORA if lora else None)
    assert_equals_plain_loop(job, expected, tied_llama if lora else None)
    if lora:
        adapter = load_file(job.output / "model/adapter_model.safetensors")
        assert [bool(tensor.any()) for key, tensor in adapter.items() if "lora_B" in key] == [True] * 14


def test_adamw_with_warmup_cosine_and_decay_equals_torchs(tmp_path, llama, data, rows):
    train = {"optimizer": "adamw", "learning_rate": 1e-3, "weight_decay": 0.5, "schedule": "cosine"}
    job = jobs.forked(jobs.write_spec(tmp_path, llama, data, train=train | {"warmup_steps": 2, "steps": 5}))

    def adamw(parameters):
        matrices, vectors = [p for p in parameters if p.ndim > 1], [p for p in parameters if p.ndim == 1]
        return torch.optim.AdamW([{"params": matrices, "weight_decay": 0.5}, {"params": vectors, "weight_decay": 0}])

    rates = [0, 5e-4, *(5e-4 * (1 + math.cos(math.pi * done / 3)) for done in range(3))]
    expected = oracle.train(llama, ([rows[:4], rows[4:]] * 3)[:5], rates, clip=1, optimizer=adamw)
    assert job.column("learning_rate") == pytest.approx(rates)
    assert_equals_plain_loop(job, expected, tolerance=1e-4)


def test_shuffled_order_and_validation_share_ignore_the_rank_count(tmp_path, llama):
    data = tiny.save_rows(tmp_path / "rows.jsonl", tiny.rows(13))
    keys = {"data_keys": {"shuffle": True, "eval": 0.2}, "train": {"epochs": 2, "seed": 5}}
    one, three = (jobs.forked(jobs.write_spec(tmp_path / str(n), llama, data, n, **keys)) for n in (1, 3))

    assert one.column("tokens") == three.column("tokens")
    assert one.column("tokens")[:3] != one.column("tokens")[3:]
    assert one.metrics[-1]["eval_loss"] == pytest.approx(three.metrics[-1]["eval_loss"], rel=1e-5)
    oracle.assert_same_weights(oracle.load(one.output / "model"), oracle.load(three.output / "model"))


@pytest.mark.parametrize(
    ("precision", "lora", "settings"),
    [
        sweep("bf16", True, []),
        ("bf16", True, ["zero.deepspeed.stage3_param_persistence_threshold=1e5", "lora.also_train=norm"]),
        ("bf16", True, ["zero.offload=all"]),
        ("bf16", False, []),
        ("fp16", True, []),
        ("fp16", False, ["zero.offload=optimizer"]),
    ],
)
def test_half_precision_follows_the_fp32_loop(tmp_path, llama, data, rows, precision, lora, settings):
    """Among the cases, an fp32 adapter meets a bf16 base."""
    spec = jobs.write_spec(tmp_path, llama, data, train={"precision": precision}, lora=LORA if lora else None)
    job = jobs.forked(spec, *settings)

    peft_lora = PEFT_LORA | {"modules_to_save": ["norm"] if "lora.also_train=norm" in settings else None}
    expected = oracle.train(llama, [rows[:4], rows[4:]], [0.1] * 2, 1, peft_lora if lora else None)
    assert job.column("loss") == pytest.approx(expected.losses, rel=0.01)
    assert job.column("grad_norm") == pytest.approx(expected.norms, rel=0.03)
    oracle.assert_same_weights(oracle.load(job.output / "model", llama if lora else None), expected.model, 5e-3)


def test_dropout_is_seeded_and_off_in_evaluation(tmp_path, llama, data, rows):
    keys = {"lora": LORA | {"dropout": 0.5}, "data_keys": {"eval": str(tiny.save_rows(tmp_path / "h.jsonl", rows[:2]))}}
    first, second = (jobs.forked(jobs.write_spec(tmp_path / name, llama, data, **keys)) for name in "ab")

    assert first.column("grad_norm") == second.column("grad_norm")
    without_dropout = oracle.train(llama, [rows[:4], rows[4:]], [0.1] * 2, 1, PEFT_LORA)
    assert first.column("grad_norm") != pytest.approx(without_dropout.norms, rel=1e-3)
    validation_loss = oracle.mean_loss(oracle.load(first.output / "model", llama), tiny.tokenizer(), rows[:2]).item()
    assert first.metrics[-1]["eval_loss"] == pytest.approx(validation_loss, rel=1e-5)


def test_samples_of_unequal_lengths_equal_the_stock_models(tmp_path, llama, data, rows):
    """Nothing hangs: training continues after generating, with prefetch on, and the save follows it."""
    prompts = ["a", "the red fox ate the hen?"]
    spec = jobs.write_spec(tmp_path, llama, data, 3, eval={"every": 1, "prompts": prompts, "max_new_tokens": 6})
    job = jobs.forked(spec, "train.epochs=2", "zero.deepspeed=null")

    expected = oracle.train(llama, [rows[:4], rows[4:]] * 2, [0.1] * 4, clip=1)
    assert_equals_plain_loop(job, expected)
    tokenizer = tiny.tokenizer()
    for step, model in ((0, oracle.load(llama)), (4, expected.model)):
        for prompt, sample in zip(prompts, jobs.json_lines(job.output / f"samples/step-{step}.jsonl"), strict=True):
            tokens = tokenizer(prompt, return_tensors="pt")
            answer = model.generate(**tokens, max_new_tokens=6, do_sample=False)[0, tokens.input_ids.shape[1] :]
            assert sample == {"step": step, "prompt": prompt, "answer": tokenizer.decode(answer, True)}
