"""A LoRA teaches a base model to produce special tokens that it never learnt."""

import math

import peft
import pytest
import torch

from tests.support import jobs, launchers, oracle, tiny
from tests.support.files import tensors_in
from tests.support.rescue import exported
from tests.support.sweeps import each
from zlaunch.errors import UsageError
from zlaunch.spec.load import stored_spec
from zlaunch.tasks.language.untrained_tokens import _indistinct

CHAT = {"instruction": "Hi", "output": "Yes."}
TOKENS = ["<|start|>", "<|end|>"]
IDS = [tiny.START, tiny.END]


def never_chatted(folder, architecture="llama", **settings):
    """The template's tokens have the same rows as the unused ones."""
    model = oracle.load(tiny.save_model(folder, architecture, **settings))
    for table in {model.get_input_embeddings().weight, model.get_output_embeddings().weight}:
        table.data.mul_(4)
        table.data[[*IDS, 261, 262]] = table.data[tiny.END] + 1e-5 * torch.randn(4, table.shape[1])
    model.save_pretrained(folder)
    return folder


def assert_same_logits(model, expected):
    tokens = torch.tensor([[tiny.BOS, tiny.START, 70, 80, tiny.END, 90]])
    with torch.no_grad():
        torch.testing.assert_close(model(tokens).logits, expected(tokens).logits, atol=5e-5, rtol=0)


def resolved_tokens(spec, *overrides):
    return jobs.prepared(spec, *overrides)[1].spec.lora.train_tokens


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return never_chatted(tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    return tiny.save_rows(tmp_path_factory.mktemp("chats") / "rows.jsonl", [CHAT] * 2)


@pytest.fixture(scope="module")
def taught(tmp_path_factory, base, chats):
    train = {"steps": 40, "optimizer": "adamw", "learning_rate": 0.01}
    keys = {"lora": {"rank": 8}, "train": train, "eval": {"prompts": "Hi", "max_new_tokens": 9}}
    return jobs.forked(jobs.write_spec(tmp_path_factory.mktemp("taught"), base, chats, 1, **keys))


def test_the_model_learns_to_stop_with_no_key(tmp_path, taught, base):
    assert "never learnt <|start|>, <|end|>" in taught.out
    assert jobs.json_lines(taught.output / "samples/step-40.jsonl")[0]["answer"] == "Yes."
    exec(lines := taught.summary["results"][0]["python"], scope := {})
    assert "--merge" in lines

    tokenizer, merged = scope["tokenizer"], oracle.load(exported(taught.output / "model", tmp_path / "out", merge=True))
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": "Hi"}], add_generation_prompt=True, return_tensors="pt"
    )
    for model in (scope["model"], merged):
        answer = model.generate(**prompt, max_new_tokens=9)[0, prompt["input_ids"].shape[1] :]
        assert tokenizer.decode(answer) == "Yes.<|end|>"
    changed = (merged.lm_head.weight != oracle.load(base).lm_head.weight).any(1)
    assert changed.nonzero().flatten().tolist() == IDS


@pytest.mark.parametrize(
    ("architecture", "tied", "ranks"), [("llama", False, 2), ("llama", True, 3), ("gemma2", True, 1)]
)
def test_the_rows_train_as_pefts_do_and_are_merged(tmp_path, architecture, tied, ranks):
    """Gemma scales its embedding, and caps its logits."""
    base = never_chatted(tmp_path / "base", architecture, tie_word_embeddings=tied)
    rows = [
        {"prompt": f"<|start|>{row['prompt']}", "completion": f"{row['completion']}<|end|>!"} for row in tiny.rows(7)
    ]
    keys = {"lora": {"rank": 3}, "export": {"merge": True}, "train": {"gradient_checkpointing": ranks == 3}}
    spec = jobs.write_spec(tmp_path, base, tiny.save_rows(tmp_path / "rows.jsonl", rows), ranks, **keys)
    job = jobs.forked(spec)

    lora = {"r": 3, "lora_alpha": 6, "trainable_token_indices": {"embed_tokens": IDS, "lm_head": IDS}}
    expected = oracle.train(base, [rows[:4], rows[4:]], [0.1] * 2, 1, lora)
    assert job.column("grad_norm") == pytest.approx(expected.norms, rel=1e-4)
    again = exported(job.output / "checkpoints/step-2", tmp_path / "again", merge=True)
    for model in (oracle.load(job.output / "model", base), oracle.load(job.output / "merged"), oracle.load(again)):
        assert_same_logits(model, expected.model)
    assert tensors_in(job.output / "merged").keys() == tensors_in(base).keys()


@pytest.mark.parametrize("settings", each(["zero.stage=3", "zero.stage=2", "zero.offload=all"], ["zero.stage=3"]))
def test_adam_moves_a_narrow_models_rows_faster_and_resumes_them(tmp_path, llama, data, rows, settings):
    keys = {"lora": {"rank": 3, "train_tokens": "</s>"}, "train": {"optimizer": "adamw", "learning_rate": 1e-3}}
    spec = jobs.write_spec(tmp_path, llama, data, zero={"resident": "auto", "deepspeed": {}}, **keys)
    jobs.forked(spec, settings, "train.steps=1", "launch.processes=1")
    job = jobs.forked(spec, settings, "train.steps=2")

    class FasterRows(torch.optim.Adam):
        def step(self):
            before = {weight: weight.detach().clone() for weight in self.param_groups[0]["params"] if len(weight) == 1}
            super().step()
            for weight, start in before.items():
                weight.data += 15 * (weight - start)

    lora = {"r": 3, "lora_alpha": 6, "trainable_token_indices": {"embed_tokens": [tiny.EOS], "lm_head": [tiny.EOS]}}
    expected = oracle.train(llama, [rows[:4], rows[4:]], [1e-3] * 2, 1, lora, FasterRows)
    assert job.summary["resumed_from"] == 1
    assert_same_logits(oracle.load(job.output / "model", llama), expected.model)


def test_dpo_starts_from_the_rows_of_lora_init(tmp_path, taught, base):
    pairs = tiny.save_rows(tmp_path / "pairs.jsonl", [{"instruction": "Hi", "chosen": "No.", "rejected": "Yes."}])
    keys = {"task": "dpo", "lora": {"init": str(taught.output / "model")}, "train": {"steps": 2, "learning_rate": 1e-3}}
    job = jobs.forked(jobs.write_spec(tmp_path, base, pairs, **keys))

    assert job.column("loss")[0] == pytest.approx(math.log(2)) and job.column("loss")[1] < math.log(2)
    before, after = tensors_in(taught.output / "model"), tensors_in(job.output / "model")
    torch.testing.assert_close(after, before, atol=2e-3, rtol=0)
    assert all(not torch.equal(after[key], before[key]) for key in before if "trainable_tokens" in key)


def test_a_new_dpo_qlora_starts_at_its_reference(tmp_path, base):
    pytest.importorskip("bitsandbytes")
    pairs = tiny.save_rows(tmp_path / "pairs.jsonl", [{"instruction": "Hi", "chosen": "No.", "rejected": "No. No"}])
    keys = {"task": "dpo", "lora": {}, "train": {"steps": 2}, "model_keys": {"quantize": "nf4"}}
    job = jobs.forked(jobs.write_spec(tmp_path, base, pairs, 1, **keys))

    assert job.column("loss")[0] == pytest.approx(math.log(2)) and job.column("loss")[1] < math.log(2)
    rows = tensors_in(job.output / "model")["base_model.model.lm_head.token_adapter.trainable_tokens_delta"]
    assert not torch.equal(rows[1], oracle.load(base).lm_head.weight[tiny.END])


@pytest.mark.parametrize("indices", [[9, 7], {"lm_head": [9, 7]}])
def test_pefts_own_rows_are_merged(tmp_path, tied_llama, indices):
    config = peft.LoraConfig(target_modules=["q_proj"], trainable_token_indices=indices, init_lora_weights=False)
    model = peft.get_peft_model(oracle.load(tied_llama), config)
    for name, parameter in model.named_parameters():
        if "trainable_tokens" in name:
            parameter.data.normal_()
    model.save_pretrained(tmp_path / "adapter")
    merged, tokens = (
        oracle.load(exported(tmp_path / "adapter", tmp_path / "out", merge=True)),
        torch.tensor([[1, 7, 9]]),
    )
    torch.testing.assert_close(merged(tokens).logits, model(tokens).logits, atol=1e-5, rtol=0)


def test_rows_train_only_where_they_are_needed_or_asked_for(tmp_path, base, llama, chats, data):
    spec = jobs.write_spec(tmp_path, base, chats, lora={})
    assert resolved_tokens(spec) == TOKENS
    assert resolved_tokens(spec, "lora.also_train=lm_head") == []
    assert resolved_tokens(spec, "lora.train_tokens=[]") == []
    assert resolved_tokens(spec, f"data={data}") == []
    assert resolved_tokens(spec, f"model={llama}") == []
    assert resolved_tokens(spec, f"model={llama}", "lora.train_tokens=<|end|>") == ["<|end|>"]
    with pytest.raises(UsageError, match="no token '<stop>'"):
        resolved_tokens(spec, "lora.train_tokens=<stop>")


def test_a_plan_leaves_the_rows_open_and_says_so(tmp_path, base, chats):
    done = launchers.zlaunch("plan", jobs.write_spec(tmp_path, base, chats, lora={}))
    assert "If the base model never learnt that token" in " ".join(done.stdout.split())


def test_a_stored_run_keeps_the_parameters_that_it_began_with(tmp_path, base, chats):
    spec = jobs.write_spec(tmp_path, base, chats, 1, lora={})
    first = jobs.forked(spec, "lora.train_tokens=[]", "train.steps=1").summary["trainable_parameters"]
    assert jobs.forked(spec, "train.steps=2").summary["trainable_parameters"] == first
    older = {"task": "sft", "output": "run", "lora": {"rank": 4}}
    assert stored_spec(older).lora.train_tokens == []


def test_a_lone_row_at_the_mean_is_found_too():
    table = torch.randn(500, 600, generator=torch.Generator().manual_seed(0)) + 3
    table[7], table[8] = table.mean(0), table[9] + 0.02 * table[10].sub(3)
    assert _indistinct(table.bfloat16(), list(range(9))) == [7, 8]
