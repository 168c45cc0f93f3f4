"""Encoder-decoders under `task: sft`, against a plain loop on the stock model's loss."""

import io
import re

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from tests.support import heads, jobs, tiny
from tests.support.files import tensors_in
from tests.support.quantized import round_trip
from tests.support.rescue import exactly, exported, problems
from tests.support.sweeps import sweep
from zlaunch.errors import UsageError
from zlaunch.job.data import show_data
from zlaunch.spec import SpecFile

PROMPTS = ["red fox ate the hen?", "7?"]


@pytest.fixture(scope="module")
def t5(tmp_path_factory):
    return heads.save_base(tmp_path_factory.mktemp("t5"), "t5")


@pytest.mark.parametrize(
    ("name", "has_lora", "ranks"),
    [
        ("flan-t5", False, (3, 1)),
        ("bart", True, (1, 3)),
        sweep("flan-t5", True, (1, 3)),
        sweep("t5", False, (1, 3)),
        sweep("t5", True, (3, 1)),
        sweep("bart", False, (3, 1)),
    ],
)
def test_it_equals_a_plain_loop_resumes_on_other_ranks_and_loads(tmp_path, data, rows, name, has_lora, ranks):
    base = heads.save_base(tmp_path / "base", name)
    held_out = tiny.rows(3, seed=1)
    spec = jobs.write_spec(
        tmp_path, base, data, lora={"rank": 3} if has_lora else None, export={"merge": has_lora},
        data_keys={"eval": str(tiny.save_rows(tmp_path / "held.jsonl", held_out))},
        eval={"prompts": PROMPTS, "max_new_tokens": 4},
        train={"optimizer": "adamw", "learning_rate": 0.01, "epsilon": 1e-3, "gradient_checkpointing": has_lora},
    )  # fmt: skip
    jobs.forked(spec, "train.steps=2", f"launch.processes={ranks[0]}")
    job = jobs.forked(spec, "train.steps=3", f"launch.processes={ranks[1]}")

    def adam(parameters, lr):
        return torch.optim.Adam(parameters, lr, eps=1e-3)

    lora = {"task_type": "SEQ_2_SEQ_LM"} if has_lora else None
    expected = heads.train(base, [rows[:4], rows[4:], rows[:4]], lora, adam, 0.01)
    tokenizer = AutoTokenizer.from_pretrained(base)
    assert job.column("loss") == pytest.approx(expected.losses, rel=1e-4)
    assert job.column("grad_norm") == pytest.approx(expected.norms, rel=1e-3)
    assert job.summary["eval_loss"] == pytest.approx(heads.mean_loss(expected.model, tokenizer, held_out).item(), 1e-4)
    for result in job.summary["results"]:
        heads.assert_same_logits(heads.loaded(result)[0], expected.model, base, held_out)
    for prompt, sample in zip(PROMPTS, jobs.json_lines(job.output / "samples/step-3.jsonl"), strict=True):
        (tokens,) = expected.model.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=4)
        assert sample["answer"] == tokenizer.decode(tokens, skip_special_tokens=True)

    checkpoint = job.output / "checkpoints/step-3"
    whole = AutoModelForSeq2SeqLM.from_pretrained(job.summary["results"][-1]["path"])
    assert whole.config.architectures == [type(whole).__name__]
    assert not problems(job.output / "model") + problems(checkpoint)
    exactly(tensors_in(exported(checkpoint, tmp_path / "again")), tensors_in(job.output / "model"))
    if has_lora:
        merged = AutoModelForSeq2SeqLM.from_pretrained(exported(checkpoint, tmp_path / "m", merge=True))
        heads.assert_same_logits(merged, expected.model, base, held_out)


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["t5", "flan-t5", "bart"])
def test_a_lora_on_the_head_merges_and_leaves_the_embedding(tmp_path, data, rows, name):
    """T5 must go on scaling its output, and BART's files lack the head's bias."""
    base = heads.save_base(tmp_path / "base", name)
    lora = {"rank": 3, "targets": ["lm_head"]}
    job = jobs.forked(jobs.write_spec(tmp_path, base, data, 1, lora=lora, export={"merge": True}))

    adapted, merged = (heads.loaded(result)[0] for result in job.summary["results"])
    stock = AutoModelForSeq2SeqLM.from_pretrained(base)
    heads.assert_same_logits(merged, adapted, base, rows)
    assert torch.equal(merged.get_input_embeddings().weight, stock.get_input_embeddings().weight)
    assert not torch.equal(merged.lm_head.weight, stock.lm_head.weight)
    assert not problems(job.output / "merged")
    again = exported(job.output / "model", tmp_path / "again", merge=True)
    heads.assert_same_logits(AutoModelForSeq2SeqLM.from_pretrained(again), adapted, base, rows)


@pytest.mark.sweep
def test_new_tokens_are_refused_where_the_heads_bias_is_stored(tmp_path, data):
    base = heads.save_base(tmp_path / "base", "bart")
    AutoModelForSeq2SeqLM.from_pretrained(base).save_pretrained(base)
    with pytest.raises(UsageError, match="final_logits_bias has no place"):
        jobs.prepared(jobs.write_spec(tmp_path, base, data), "model.add_tokens=[red,fox,hen,owl]")


def test_each_side_is_cut_alone_and_one_exchange_of_a_chat_is_a_prompt(tmp_path, t5):
    chat = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]
    rows = [{"prompt": "x" * 20, "completion": "y" * 20}, {"messages": chat}, {"prompt": "<unk>", "completion": "z"}]
    data = tiny.save_rows(tmp_path / "rows.jsonl", rows)
    spec = jobs.write_spec(tmp_path, t5, data, data_keys={"max_length": 8, "system": "S"})
    out, notes = io.StringIO(), io.StringIO()
    show_data(SpecFile(spec), None, False, out, notes)

    plain = out.getvalue().replace("\n", " ")
    assert "S  xxxx</s>" in plain
    assert "16 tokens, 8 trained" in plain
    assert "S  Q</s>" in plain
    assert "1 of 3 rows truncated to 8 tokens" in " ".join(notes.getvalue().split())


@pytest.mark.parametrize(
    ("row", "overrides", "message"),
    [
        ({"text": "red"}, [], "needs a prompt and a completion"),
        ({"instruction": "Q", "output": "A", "history": [["q", "a"]]}, [], "one question and its answer"),
        (None, ["train.precision=fp16"], "overflow in fp16"),
        (None, ["data.train_on=all"], "it is for causal models"),
        (None, ["model.chat_template=plain"], "it is for causal models"),
        (None, ["lora.also_train=[shared]"], "can't train shared"),
        (None, ["lora.targets=[embed_tokens]"], "can't train encoder.embed_tokens"),
        ({"prompt": "Q", "chosen": "A", "rejected": "B"}, ["task=dpo"], "needs a causal language model"),
    ],
)
def test_what_an_encoder_decoder_cannot_train_is_refused(tmp_path, t5, data, row, overrides, message):
    spec = jobs.write_spec(tmp_path, t5, tiny.save_rows(tmp_path / "rows.jsonl", [row]) if row else data)
    with pytest.raises(UsageError, match=message):
        jobs.prepared(spec, *overrides)


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["flan-t5", "t5", "bart", "distilbert"])
def test_a_quantized_base_gives_the_loss_of_its_rounded_weights(tmp_path, name):
    """T5 casts its activations to the type of a weight, which must not be that of the packed bytes."""
    base = heads.save_base(tmp_path / "base", name)
    rows = heads.labelled(4) if name == "distilbert" else tiny.rows(4)
    spec = jobs.write_spec(
        tmp_path, base, tiny.save_rows(tmp_path / "rows.jsonl", rows), 1, model_keys={"quantize": "nf4"},
        lora={"rank": 3}, task="classify" if name == "distilbert" else "sft",
    )  # fmt: skip
    job = jobs.forked(spec)

    tensors = tensors_in(base)
    for key, value in tensors.items():
        if value.ndim == 2 and re.search(r"\.(layers?|block)\.", key) and "relative_attention_bias" not in key:
            tensors[key] = round_trip(value, "nf4")
    save_file({key: value.clone() for key, value in tensors.items()}, base / "model.safetensors", {"format": "pt"})
    expected = heads.train(base, [rows], {"task_type": "SEQ_CLS" if name == "distilbert" else "SEQ_2_SEQ_LM"})
    assert job.column("loss") == pytest.approx(expected.losses, rel=1e-4)
    assert job.column("grad_norm") == pytest.approx(expected.norms, rel=1e-3)
