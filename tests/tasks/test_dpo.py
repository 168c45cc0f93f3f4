"""`task: dpo` against TRL's own trainer, and the layouts of its data."""

import json

import datasets
import peft
import pytest
import torch
import trl

from tests.support import jobs, oracle, templates, tiny
from tests.support.files import tensors_in
from tests.support.older import forget_keys
from tests.support.rescue import exported
from tests.support.sweeps import sweep
from zlaunch.data.text.encode import RowEncoder
from zlaunch.data.text.layouts import PREFERENCE_ROWS, Columns, PromptCompletion, parse_pair
from zlaunch.data.text.rows import BadRow
from zlaunch.errors import UsageError
from zlaunch.spec.schema import DataSpec

PAIRS = [
    {"prompt": row["prompt"], "chosen": row["completion"], "rejected": other["completion"]}
    for row, other in zip(tiny.rows(7), tiny.rows(7, seed=1), strict=True)
]
QUESTION, GOOD, BAD = (
    {"role": role, "content": text} for role, text in (("user", "Q"), ("assistant", "A"), ("assistant", "B"))
)


def trained_by_trl(folder, base, lora, init=None):
    settings = trl.DPOConfig(
        folder, per_device_train_batch_size=4, num_train_epochs=2, optim="sgd", learning_rate=0.1, beta=0.3,
        lr_scheduler_type="constant", train_sampling_strategy="sequential", use_cpu=True, bf16=False, logging_steps=1,
        save_strategy="no", report_to=[], gradient_checkpointing=False,
    )  # fmt: skip
    model = oracle.load(base)
    if lora:
        torch.manual_seed(0)
        config = peft.LoraConfig(r=3, lora_alpha=6, target_modules="all-linear", modules_to_save=lora["also_train"])
        model = peft.get_peft_model(model, config)
    if init:
        model = peft.PeftModel.from_pretrained(model, init, is_trainable=True)
    reference = None if lora or init else oracle.load(base)
    trainer = trl.DPOTrainer(model, reference, settings, train_dataset=datasets.Dataset.from_list(PAIRS))
    trainer.train()
    return model, trainer.state.log_history[:-1]


@pytest.mark.parametrize(("lora", "ranks"), [(None, 3), ({"rank": 3, "also_train": ["lm_head"]}, 2)])
def test_it_equals_trl_with_dropout_off(tmp_path, llama, lora, ranks):
    base = tiny.save_model(tmp_path / "base", attention_dropout=0.5)
    train = {"epochs": 2, "beta": 0.3, "micro_batch_size": 1, "gradient_checkpointing": bool(lora)}
    data = tiny.save_rows(tmp_path / "pairs.jsonl", PAIRS)
    validation = {"eval": str(tiny.save_rows(tmp_path / "held.jsonl", PAIRS[:3]))}
    job = jobs.forked(
        jobs.write_spec(tmp_path, base, data, ranks, task="dpo", lora=lora, train=train, data_keys=validation)
    )

    model, log = trained_by_trl(tmp_path / "trl", llama, lora)
    assert job.column("pairs") == [4, 3, 4, 3]
    for ours, theirs in [("loss", "loss"), ("grad_norm", "grad_norm"), ("reward_margin", "rewards/margins")]:
        assert job.column(ours) == pytest.approx([line[theirs] for line in log], abs=1e-4, rel=1e-4)
    assert job.column("reward_accuracy")[1:] == pytest.approx([line["rewards/accuracies"] for line in log[1:]])
    assert job.summary["eval_loss"] < job.summary["eval_loss_before"] == pytest.approx(0.6931, abs=1e-4)
    result = oracle.load(job.output / "model", lora and base)
    torch.testing.assert_close(oracle.logits(result), oracle.logits(model.eval()), atol=1e-4, rtol=0)
    again = exported(job.output / "checkpoints/step-4", tmp_path / "again")
    torch.testing.assert_close(tensors_in(again), tensors_in(job.output / "model"), atol=0, rtol=0)


def save_adapter(folder, base, **settings):
    """One that is far from doing nothing."""
    torch.manual_seed(3)
    config = peft.LoraConfig(**{"r": 3, "lora_alpha": 6, "target_modules": "all-linear"} | settings)
    model = peft.get_peft_model(oracle.load(base), config)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("adapter", "settings"),
    [
        ({"modules_to_save": ["lm_head"]}, "train.gradient_checkpointing=true zero.deepspeed=null"),
        sweep({"use_dora": True, "target_modules": ["q_proj", "up_proj"]}, "zero.offload=all"),
        sweep({"target_modules": ["v_proj"]}, "zero.stage=2 zero.resident=auto"),
        sweep({"modules_to_save": ["norm"]}, "zero.resident=true train.packing=false"),
    ],
)
def test_the_reference_has_the_adapter_that_training_starts_from(tmp_path, llama, adapter, settings):
    init = save_adapter(tmp_path / "init", llama, **adapter)
    data = tiny.save_rows(tmp_path / "pairs.jsonl", PAIRS)
    spec = jobs.write_spec(tmp_path, llama, data, task="dpo", lora={"init": str(init)}, train={"beta": 0.3})
    jobs.forked(spec, "train.steps=1", "launch.processes=1", *settings.split())
    job = jobs.forked(spec, "train.steps=4", "launch.processes=3", "export.merge=true", *settings.split())

    model, log = trained_by_trl(tmp_path / "trl", llama, None, init)
    assert (job.summary["resumed_from"], job.column("loss")[0]) == (1, pytest.approx(0.6931, abs=1e-4))
    assert job.column("loss") == pytest.approx([line["loss"] for line in log], abs=1e-4)
    assert tensors_in(job.output / "model").keys() <= tensors_in(init).keys()
    for result in (oracle.load(job.output / "model", llama), oracle.load(job.output / "merged")):
        torch.testing.assert_close(oracle.logits(result), oracle.logits(model.eval()), atol=1e-4, rtol=0)


def test_a_stored_run_keeps_the_bare_base_and_a_plan_counts_the_adapters_copy(tmp_path, llama):
    init = save_adapter(tmp_path / "init", llama)
    data = tiny.save_rows(tmp_path / "pairs.jsonl", PAIRS)
    spec = jobs.write_spec(tmp_path, llama, data, 1, task="dpo", lora={"init": str(init)}, train={"steps": 1})
    new = jobs.prepared(spec, "train.precision=bf16")[1]
    job = jobs.forked(spec, "train.reference=base", "train.precision=bf16")
    forget_keys(job.output, "train.reference")
    stored = jobs.prepared(spec, "train.steps=2")[1]

    assert (new.spec.train.reference, stored.spec.train.reference) == ("init", "base")
    assert job.metrics[0]["reward_margin"] != pytest.approx(0, abs=0.01)
    assert new.sizes.frozen_bytes - stored.sizes.frozen_bytes == 2 * sum(map(torch.numel, tensors_in(init).values()))


def test_a_resumed_run_keeps_its_reference(tmp_path, llama):
    spec = jobs.write_spec(tmp_path, llama, tiny.save_rows(tmp_path / "pairs.jsonl", PAIRS), task="dpo")
    unbroken = jobs.forked(spec, "train.steps=3", f"output={tmp_path / 'unbroken'}")
    jobs.forked(spec, "train.steps=1")

    assert jobs.forked(spec, "train.steps=3").column("loss") == unbroken.column("loss")
    with pytest.raises(UsageError, match=r"`train\.beta` was 0\.1"):
        jobs.prepared(spec, "train.steps=4", "train.beta=0.2")


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": [QUESTION], "chosen": [GOOD], "rejected": [BAD]},
        {"Prompt": json.dumps([QUESTION]), "Chosen": "A", "Rejected": "B"},
        {"chosen": [QUESTION, GOOD], "rejected": [QUESTION, BAD]},
        {"prompt": "Q", "chosen": [QUESTION, GOOD], "rejected": [QUESTION, BAD], "messages": [QUESTION, GOOD]},
        {"Question": "Q", "system": "", "chosen": "A", "rejected": "B"},
        {"instruction": "Q", "input": "", "chosen": "A", "rejected": "B"},
        {"conversations": [{"from": "human", "value": "Q"}], "chosen": {"from": "gpt", "value": "A"}, "rejected": "B"},
        {"messages": [QUESTION, GOOD], "rejected_response": "B"},
    ],
)
def test_every_layout_of_a_chat_gives_the_same_pair(row):
    pair = parse_pair(Columns({}, PREFERENCE_ROWS).select(row))
    chats = [side.as_chat() if isinstance(side, PromptCompletion) else side for side in pair]
    assert [([turn.message() for turn in chat.turns], chat.answers) for chat in chats] == [
        ([QUESTION, answer], [1]) for answer in (GOOD, BAD)
    ]


def test_earlier_answers_belong_to_the_prompt():
    history = [QUESTION, GOOD, QUESTION]
    assert [side.answers for side in parse_pair({"chosen": [*history, GOOD], "rejected": [*history, BAD]})] == [
        [3],
        [3],
    ]


def test_texts_with_no_prompt_part_at_a_word():
    pair = parse_pair({"chosen": "The sky is blue.", "rejected": "The sky is black."})
    assert pair == [PromptCompletion("The sky is", side, is_rendered=True) for side in (" blue.", " black.")]
    with pytest.raises(BadRow, match="no prompt"):
        parse_pair({"chosen": "Yes", "rejected": "No"})


def test_a_pair_that_lacks_one_answer_is_dropped_and_the_wrong_task_is_named(tmp_path, llama):
    data = tiny.save_rows(tmp_path / "pairs.jsonl", [PAIRS[0], PAIRS[1] | {"rejected": " "}])
    spec = jobs.write_spec(tmp_path, llama, data, task="dpo")

    assert "1 of 2 rows dropped, with no answer" in jobs.prepared(spec)[2]
    with pytest.raises(UsageError, match="write `task: dpo`"):
        jobs.prepared(spec, "task=sft")


@pytest.mark.parametrize(
    ("overflow", "sides", "fate"),
    [
        ("auto", ("abcdef", "x"), "too long"),
        ("truncate", ("abcdef", "x"), "truncated"),
        ("truncate", ("abcdef", "abcdxy"), "too long"),
    ],
)
def test_a_cut_pair_is_dropped_unless_it_is_asked_for_and_still_differs(overflow, sides, fate):
    encoder = RowEncoder(tiny.tokenizer(None), 5, data=DataSpec(overflow=overflow))
    (record,) = templates.records({"prompt": "Q", "chosen": sides[0], "rejected": sides[1]}, encoder, PREFERENCE_ROWS)
    assert (record["fate"], record["targets"]) == (fate, fate == "truncated")


@pytest.mark.parametrize("launch", [{}, pytest.param({"device": "cuda", "processes": "auto"}, marks=pytest.mark.gpu)])
def test_a_side_of_several_sequences_is_one_term(tmp_path, launch):
    """The template gives only the last answer an empty thought, so each answer has a sequence of its own."""
    base = tiny.save_model(tmp_path / "base")
    thought = "{{ '.' if loop.last and m.role == 'assistant' }}{{ m.content }}"
    tokenizer = tiny.tokenizer(tiny.CHATML.replace("{{ m.content }}", thought))
    tokenizer.save_pretrained(base)
    rows = [
        {"prompt": [QUESTION], "chosen": [GOOD, QUESTION, GOOD], "rejected": [BAD]},
        {"prompt": [QUESTION], "chosen": [BAD], "rejected": [GOOD, QUESTION, BAD, QUESTION, GOOD]},
    ]
    data, train = tiny.save_rows(tmp_path / "pairs.jsonl", rows), {"steps": 1, "max_grad_norm": 0, "precision": "fp32"}
    job = jobs.forked(jobs.write_spec(tmp_path, base, data, 1, task="dpo", train=train, launch=launch))

    model = oracle.load(base)

    def likelihood(messages):
        total = 0
        for turn in range(1, len(messages), 2):
            prompt = tokenizer.apply_chat_template(messages[:turn], add_generation_prompt=True)["input_ids"]
            tokens = torch.tensor(tokenizer.apply_chat_template(messages[: turn + 1])["input_ids"][:-1])
            logits = model(tokens[None]).logits[0, len(prompt) - 1 : -1]
            total -= torch.nn.functional.cross_entropy(logits, tokens[len(prompt) :], reduction="sum")
        return total

    margins = torch.stack([likelihood([QUESTION, *r["chosen"]]) - likelihood([QUESTION, *r["rejected"]]) for r in rows])
    (-torch.nn.functional.logsigmoid(0.1 * (margins - margins.detach())).mean()).backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    oracle.assert_same_weights(oracle.load(job.output / "model"), model)


def test_dropout_that_is_no_module_is_off_too(tmp_path):
    base, data = tiny.save_model(tmp_path / "base", "opt", dropout=0.5), tiny.save_rows(tmp_path / "pairs.jsonl", PAIRS)
    job = jobs.forked(jobs.write_spec(tmp_path, base, data, 1, task="dpo", train={"steps": 1}))
    assert job.column("reward_margin") == pytest.approx([0], abs=1e-5)
