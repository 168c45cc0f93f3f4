"""Added tokens get rows of their own, the old rows stay, and the result loads."""

import peft
import pytest
import torch
from transformers import AutoTokenizer

from tests.support import jobs, oracle, tiny
from tests.support.rescue import exported
from zlaunch.errors import UsageError

# The tiny embedding has two rows to spare.
TOKENS = ["red", "fox", "<a, b>", "hen", "ate"]
SIZE = len(tiny.tokenizer()) + len(TOKENS)


def resized_by_transformers(base, folder):
    model, tokenizer = oracle.load(base), tiny.tokenizer()
    tokenizer.add_tokens(TOKENS)
    model.resize_token_embeddings(SIZE)
    for table in (model.get_input_embeddings(), model.get_output_embeddings()):
        table.weight.data[tiny.VOCABULARY :] = table.weight.data[: tiny.VOCABULARY].mean(0)  # without its faint noise
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("tied", [False, True])
def test_a_full_fine_tune_equals_the_plain_loop(tmp_path, llama, tied_llama, data, rows, tied):
    base = tied_llama if tied else llama
    job = jobs.forked(jobs.write_spec(tmp_path, base, data, 3, model_keys={"add_tokens": TOKENS}))

    expected = oracle.train(resized_by_transformers(base, tmp_path / "resized"), [rows[:4], rows[4:]], [0.1] * 2, 1)
    for result in (job.output / "model", exported(job.output / "checkpoints/step-2", tmp_path / "again")):
        model = oracle.load(result)
        oracle.assert_same_weights(model, expected.model)
        assert (model.lm_head.weight is model.model.embed_tokens.weight) == tied
        assert AutoTokenizer.from_pretrained(result)("<a, b>ate").input_ids == [tiny.BOS, SIZE - 3, SIZE - 1]
    if not tied:
        assert torch.equal(model.model.embed_tokens.weight[0], oracle.load(base).model.embed_tokens.weight[0])


@pytest.mark.parametrize("tied", [False, True])
def test_a_lora_carries_the_new_rows_and_is_merged(tmp_path, llama, tied_llama, data, rows, tied):
    base, keys = tied_llama if tied else llama, {"model_keys": {"add_tokens": TOKENS}, "export": {"merge": True}}
    job = jobs.forked(jobs.write_spec(tmp_path, base, data, lora={"rank": 3}, **keys))

    lora = {"r": 3, "lora_alpha": 6, "modules_to_save": ["embed_tokens", "lm_head"], "ensure_weight_tying": tied}
    resized = resized_by_transformers(base, tmp_path / "resized")
    expected = oracle.logits(oracle.train(resized, [rows[:4], rows[4:]], [0.1] * 2, 1, lora).model)
    exec(job.summary["results"][0]["python"], scope := {})
    assert isinstance(scope["model"], peft.PeftModel)
    again = exported(job.output / "model", tmp_path / "again", merge=True)
    for model in (scope["model"], oracle.load(job.output / "merged"), oracle.load(again)):
        torch.testing.assert_close(oracle.logits(model), expected, atol=1e-5, rtol=0)
    assert len(scope["tokenizer"]) == len(AutoTokenizer.from_pretrained(again)) == SIZE

    train_on = jobs.write_spec(tmp_path / "on", base, data, lora={"init": str(job.output / "model")}, **keys)
    assert jobs.prepared(train_on)[1].sizes.trainable == job.summary["trainable_parameters"]
    with pytest.raises(UsageError, match="does not fit"):
        jobs.prepared(train_on, "model.add_tokens=null")


def test_a_tied_embedding_of_another_name_is_saved_and_trains_on(tmp_path, data, rows):
    base = tiny.save_model(tmp_path / "base", "gpt2")
    keys = {"model_keys": {"add_tokens": TOKENS}, "export": {"merge": True}}
    job = jobs.forked(jobs.write_spec(tmp_path, base, data, 1, lora={"rank": 3}, **keys))

    exec(job.summary["results"][0]["python"], scope := {})
    expected = oracle.logits(oracle.load(job.output / "merged"))
    torch.testing.assert_close(oracle.logits(scope["model"]), expected, atol=1e-5, rtol=0)
    train_on = jobs.write_spec(tmp_path / "on", base, data, 1, lora={"init": str(job.output / "model")}, **keys)
    onward = jobs.forked(train_on, "train.steps=1")
    assert onward.summary["trainable_parameters"] == job.summary["trainable_parameters"]
    loss = oracle.mean_loss(scope["model"], scope["tokenizer"], rows[:4])
    assert onward.column("loss") == [pytest.approx(loss.item(), rel=1e-5)]


def test_spare_rows_are_used_first(tmp_path, llama, data):
    spec = jobs.write_spec(tmp_path, llama, data)
    assert jobs.prepared(spec, "model.add_tokens=fox")[1].sizes == jobs.prepared(spec)[1].sizes
