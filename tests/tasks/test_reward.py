"""`task: reward` against TRL's RewardTrainer and a plain loop, and its results in the stock loaders."""

import json

import peft
import pytest
import torch
import transformers
import trl
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from tests.support import heads, jobs, rewarding, tiny, trl_oracle
from tests.support.files import tensors_in
from tests.support.rescue import exactly, exported, problems
from tests.support.rewarding import sampled
from tests.support.sweeps import sweep
from tests.support.tasks import checked_task
from zlaunch.errors import UsageError
from zlaunch.evaluate.command import run_evaluation
from zlaunch.progress import Progress
from zlaunch.spec import SpecFile
from zlaunch.tasks.language.reward import shared_prompt

HELD_OUT = rewarding.pairs(5, seed=1)


def assert_equals_trl(job, theirs):
    for name in ("loss", "grad_norm", "accuracy", "margin", "mean_reward"):
        assert job.column(name) == pytest.approx(theirs.column(name), rel=1e-5, abs=1e-5), name


@pytest.fixture(scope="module", params=["lora", sweep("full")])
def trained(request, tmp_path_factory):
    """Conversations with margins. The base's config has no padding, and each turn ends with the tokenizer's."""
    folder = tmp_path_factory.mktemp("reward")
    base = tiny.save_model(folder / "base", pad_token_id=None, attention_dropout=0.5)
    tiny.tokenizer(tiny.CHATML.replace("<|end|>", "</s>")).save_pretrained(base)
    rows = [row | {"margin": number / 4} for number, row in enumerate(rewarding.pairs(7))]
    has_lora = request.param == "lora"
    spec = rewarding.spec_of(
        folder, base, rows, lora={"rank": 3} if has_lora else None, export={"merge": has_lora},
        data_keys={"eval": str(tiny.save_rows(folder / "held.jsonl", HELD_OUT))}, train={"center_rewards": 0.1},
    )  # fmt: skip
    jobs.forked(spec, "train.steps=2", "launch.processes=3")
    job = jobs.forked(spec, "train.steps=3")
    model = rewarding.with_new_head(base, attention_dropout=0.0)
    model = trl_oracle.with_lora(model, task_type="SEQ_CLS") if has_lora else model
    theirs = trl_oracle.train(
        trl.RewardTrainer, trl.RewardConfig, folder / "trl", model, rows, max_steps=3, center_rewards_coefficient=0.1
    )
    return spec, job, theirs


def test_pairs_train_as_in_trl_on_three_ranks_and_then_one(trained):
    _, job, theirs = trained
    assert_equals_trl(job, theirs)
    assert job.column("pairs") == [4, 3, 4]


@pytest.mark.sweep
def test_one_and_three_ranks_agree(trained, tmp_path):
    spec, job, _ = trained
    ones, threes = (
        jobs.forked(spec, "train.steps=3", f"launch.processes={ranks}", f"output={tmp_path / str(ranks)}")
        for ranks in (1, 3)
    )
    for name in ("loss", "grad_norm", "eval_loss"):
        assert threes.column(name) == pytest.approx(ones.column(name), rel=1e-5)
    for other in (threes, job):
        torch.testing.assert_close(*(tensors_in(one.output / "model") for one in (ones, other)), atol=1e-5, rtol=0)


def test_every_result_gives_trls_scores_in_the_stock_loaders(trained, tmp_path):
    _, job, theirs = trained
    chats = rewarding.conversations(HELD_OUT)
    tokenizer = theirs.trainer.processing_class
    expected = torch.cat([rewarding.scores(theirs.model, tokenizer, [chat]) for chat in chats])
    hello = [{"role": "user", "content": "Hello!"}, {"role": "assistant", "content": "Hello! How can I help?"}]
    checkpoint = job.output / "checkpoints/step-3"
    assert not problems(job.output / "model") + problems(checkpoint)
    exactly(tensors_in(exported(checkpoint, tmp_path / "again")), tensors_in(job.output / "model"))

    for result in job.summary["results"]:
        printed = []
        exec(result["python"], names := {"print": printed.append})
        assert printed == pytest.approx(rewarding.scores(theirs.model, tokenizer, [hello]).tolist(), abs=1e-5)
        torch.testing.assert_close(rewarding.scores(names["model"], names["tokenizer"], chats), expected)
    if (job.output / "merged").exists():
        model = peft.AutoPeftModelForSequenceClassification.from_pretrained(
            job.output / "model", num_labels=1, pad_token_id=tokenizer.pad_token_id
        )
        torch.testing.assert_close(rewarding.scores(model, tokenizer, chats), expected)
        model = AutoModelForSequenceClassification.from_pretrained(
            job.output / "model", num_labels=1, pad_token_id=tokenizer.pad_token_id
        )
        torch.testing.assert_close(rewarding.scores(model, tokenizer, chats), expected)
        with pytest.raises(RuntimeError, match="mismatch"):  # It must not get a random head of two labels.
            AutoModelForSequenceClassification.from_pretrained(job.output / "model")
    whole = job.summary["results"][-1]["path"]
    score = transformers.pipeline("text-classification", whole, device="cpu")
    texts = tokenizer.apply_chat_template(chats, tokenize=False)
    found = [one["score"] for one in score(texts, batch_size=10, add_special_tokens=False)]
    assert found == pytest.approx(expected.tolist(), abs=1e-5)


def test_validation_eval_and_sample_give_the_held_out_scores(trained, tmp_path):
    spec, job, theirs = trained
    scores = rewarding.scores(theirs.model, theirs.trainer.processing_class, rewarding.conversations(HELD_OUT))
    chosen, rejected = scores.view(-1, 2).unbind(1)
    loss = 0.1 * (chosen + rejected).square() - (chosen - rejected).sigmoid().log()
    each = {"loss": loss, "accuracy": (chosen > rejected).float(), "margin": chosen - rejected, "mean_reward": scores}
    expected = {name: values.mean().item() for name, values in each.items()}
    assert {name: job.summary[f"eval_{name}"] for name in expected} == pytest.approx(expected, abs=1e-5)

    report = run_evaluation(SpecFile(spec), [str(job.output)], tmp_path, None, Progress()).as_values()
    assert {name: report[name] for name in expected} == pytest.approx(expected, abs=1e-5)
    assert report["exact_match"] is None
    lines = jobs.json_lines(tmp_path / report["answers"])
    assert [score for line in lines for score in line["scores"]] == pytest.approx(scores.tolist(), abs=1e-5)
    assert [line["exact_match"] for line in lines] == (chosen > rejected).tolist()
    shown = json.loads((job.output / "logs/answers-after.json").read_text())["rows"][0]
    assert shown["prompt"].endswith(f"{HELD_OUT[0]['prompt'][0]['content']}</s>\n<|start|>assistant\n")
    assert shown["scores"] == pytest.approx(scores[:2].tolist(), abs=1e-5)

    rows, _ = sampled(job.output, file=spec.with_name("held.jsonl"))
    assert [row["score_rejected"] for row in rows] == pytest.approx(rejected.tolist(), abs=1e-5)
    prompt, *answers = (HELD_OUT[0][name][0]["content"] for name in ("prompt", "chosen", "rejected"))
    assert sampled(job.output, prompt, answers) == (pytest.approx(scores[:2].tolist(), abs=1e-4), "")
    assert "scored as plain text" in sampled(job.output, prompt)[1]
    (tmp_path / "texts.txt").write_text(f"{prompt}\nred\n")
    assert sampled(job.output, file=tmp_path / "texts.txt")[0][0] == {
        "text": prompt,
        "score": pytest.approx(sampled(job.output, prompt)[0][0], abs=1e-4),
    }
    with pytest.raises(UsageError, match="Give a PROMPT and an --answer"):
        sampled(job.output)


@pytest.mark.sweep
@pytest.mark.parametrize(("layout", "padding"), [("explicit", "<unk>"), ("implicit", "</s>"), ("chats", "<unk>")])
def test_trls_other_layouts_train_as_there(tmp_path, layout, padding):
    base = tiny.save_model(tmp_path / "base")
    AutoTokenizer.from_pretrained(base, pad_token=padding).save_pretrained(base)
    rows = rewarding.pairs(7, as_chat=layout == "chats")
    if layout != "explicit":
        rows = [{side: row["prompt"] + row[side] for side in ("chosen", "rejected")} for row in rows]
    job = jobs.forked(rewarding.spec_of(tmp_path, base, rows, data_keys={"template": False}))

    theirs = trl_oracle.train(trl.RewardTrainer, trl.RewardConfig, tmp_path, str(base), rows, max_steps=2, seed=0)
    assert_equals_trl(job, theirs)
    if layout != "chats":
        printed = []
        exec(job.summary["results"][0]["python"], {"print": printed.append})
        inputs = theirs.trainer.processing_class("Hello! Hello! How can I help?</s>", return_tensors="pt")
        assert printed == pytest.approx([theirs.model(**inputs).logits.item()], abs=1e-5)


@pytest.mark.parametrize(("name", "ranks"), [("bert", 1), sweep("roberta", 3), sweep("deberta", 3)])
def test_scores_train_as_the_stock_models_own_regression(tmp_path, name, ranks):
    base = heads.save_base(tmp_path / "base", name)
    rows = [{"text": row["prompt"], "score": number / 3} for number, row in enumerate(tiny.rows(7))]
    rows[1]["text_pair"] = "a second text"
    held_out = tiny.save_rows(tmp_path / "held.jsonl", rows[:3])
    spec = rewarding.spec_of(tmp_path, base, rows, ranks, data_keys={"eval": str(held_out)}, eval={"prompts": ["hen"]})
    job = jobs.forked(spec)

    def scores(model, batch):
        texts = (tokenizer(row["text"], row.get("text_pair"), return_tensors="pt") for row in batch)
        return torch.cat([model(**inputs).logits[0] for inputs in texts])

    def errors(model, batch):
        return scores(model, batch) - torch.tensor([row["score"] for row in batch])

    model, tokenizer = rewarding.with_new_head(base), AutoTokenizer.from_pretrained(base)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for batch, line in zip((rows[:4], rows[4:]), job.metrics, strict=True):
        (loss := errors(model, batch).square().mean()).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        assert (line["loss"], line["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-4)
        optimizer.step()
        optimizer.zero_grad()
    assert job.summary["eval_absolute_error"] == pytest.approx(errors(model, rows[:3]).abs().mean().item(), 1e-4)
    result = AutoModelForSequenceClassification.from_pretrained(job.output / "model")
    torch.testing.assert_close(scores(result, rows), scores(model, rows), atol=1e-4, rtol=0)
    found, _ = sampled(job.output, file=held_out)
    assert [row["score"] for row in found] == pytest.approx(scores(model, rows[:3]).tolist(), abs=1e-4)
    (sample,) = jobs.json_lines(job.output / "samples/step-2.jsonl")
    assert float(sample["answer"]) == pytest.approx(scores(model, [{"text": "hen"}]).item(), abs=1e-3)


@pytest.mark.sweep
@pytest.mark.parametrize("start", ["model", "adapter"])
def test_a_reward_model_of_trls_keeps_its_head_and_is_sampled(tmp_path, llama, start):
    rows = rewarding.pairs(4)
    first = rewarding.with_new_head(llama)
    first = trl_oracle.with_lora(first, task_type="SEQ_CLS") if start == "adapter" else first
    theirs = trl_oracle.train(trl.RewardTrainer, trl.RewardConfig, tmp_path / "trl", first, rows, max_steps=1)
    theirs.trainer.save_model(saved := tmp_path / "saved")
    scores = rewarding.scores(theirs.model, theirs.trainer.processing_class, rewarding.conversations(rows))

    base, lora = (llama, {"init": str(saved)}) if start == "adapter" else (saved, {})
    job = jobs.forked(rewarding.spec_of(tmp_path, base, rows, lora=lora, train={"seed": 5}))
    assert job.column("mean_reward") == pytest.approx([scores.mean().item()], abs=1e-5)
    found, _ = sampled(saved, file=tmp_path / "rows.jsonl")
    assert [row["score_chosen"] for row in found] == pytest.approx(scores[::2].tolist(), abs=1e-5)
    if start == "adapter":
        merged = exported(saved, tmp_path / "merged", merge=True)
        loaded = AutoModelForSequenceClassification.from_pretrained(merged), AutoTokenizer.from_pretrained(merged)
        torch.testing.assert_close(rewarding.scores(*loaded, rewarding.conversations(rows)), scores)


@pytest.mark.sweep
def test_a_model_with_a_nested_config_gets_its_padding_token(tmp_path):
    base = rewarding.save_nested_base(tmp_path / "base")
    rows = rewarding.pairs(4)
    data_keys = {"eval": str(tiny.save_rows(tmp_path / "held.jsonl", HELD_OUT))}
    job = jobs.forked(rewarding.spec_of(tmp_path, base, rows, data_keys=data_keys, lora={}, export={"merge": True}))
    rescued = exported(job.output / "model", tmp_path / "rescued", merge=True)

    loaded = [heads.loaded(result) for result in job.summary["results"]]
    loaded.append((AutoModelForSequenceClassification.from_pretrained(rescued), AutoTokenizer.from_pretrained(rescued)))
    rows, _ = sampled(job.output, file=tmp_path / "held.jsonl")
    mean = sum(row["score_chosen"] + row["score_rejected"] for row in rows) / 10
    assert mean == pytest.approx(job.summary["eval_mean_reward"], abs=1e-5)
    for model, tokenizer in loaded:
        scores = rewarding.scores(model, tokenizer, rewarding.conversations(HELD_OUT))
        assert scores.mean().item() == pytest.approx(job.summary["eval_mean_reward"], abs=1e-5)


@pytest.mark.sweep
@pytest.mark.parametrize(
    "settings",
    [
        "zero.stage=2 zero.resident=auto train.gradient_checkpointing=true train.tiled_mlp=true train.ema=0.5",
        "zero.stage=1 zero.resident=auto train.micro_batch_size=1",
        "zero.offload=all zero.offload_activations=true model.attention=eager",
    ],
)
def test_settings_for_memory_leave_the_loss_alone(tmp_path, settings):
    base = tiny.save_model(tmp_path / "base", "qwen3_moe")
    rows = rewarding.pairs(7)
    job = jobs.forked(rewarding.spec_of(tmp_path, base, rows, 2), *settings.split())
    theirs = trl_oracle.train(trl.RewardTrainer, trl.RewardConfig, tmp_path, str(base), rows, max_steps=2, seed=0)
    assert_equals_trl(job, theirs)


@pytest.mark.sweep
def test_a_quantized_base_with_new_tokens_scores_as_it_trained(tmp_path):
    base = tiny.save_model(tmp_path / "base", hidden_size=64, intermediate_size=128)
    spec = rewarding.spec_of(
        tmp_path, base, rewarding.pairs(7), 2, lora={}, train={"batch_size": None, "batch_tokens": 300},
        model_keys={"quantize": "int8", "chat_template": "chatml", "add_tokens": ["<|im_start|>", "<|im_end|>"]},
        data_keys={"eval": str(tiny.save_rows(tmp_path / "held.jsonl", HELD_OUT))},
    )  # fmt: skip
    job = jobs.forked(spec)
    scores = rewarding.scores(*heads.loaded(job.summary["results"][0]), rewarding.conversations(HELD_OUT))
    assert scores.mean().item() == pytest.approx(job.summary["eval_mean_reward"], abs=0.03)


@pytest.mark.sweep
def test_a_base_in_nf4_scores_as_that_of_bitsandbytes(tmp_path):
    base = tiny.save_model(tmp_path / "base", hidden_size=64, intermediate_size=128)
    spec = rewarding.spec_of(
        tmp_path, base, rewarding.pairs(7), 2, lora={}, model_keys={"quantize": "nf4"},
        data_keys={"eval": str(tiny.save_rows(tmp_path / "held.jsonl", HELD_OUT))},
    )  # fmt: skip
    job = jobs.forked(spec)
    model = peft.PeftModel.from_pretrained(rewarding.in_nf4(base, pad_token_id=tiny.EOS), job.output / "model")
    scores = rewarding.scores(model, tiny.tokenizer(), rewarding.conversations(HELD_OUT))
    assert scores.mean().item() == pytest.approx(job.summary["eval_mean_reward"], abs=1e-4)


SCORES = [{"prompt": "a", "completion": "b", "score": 1}]


@pytest.mark.parametrize(
    ("rows", "override", "message"),
    [
        (HELD_OUT[:1] + SCORES, "train.seed=0", r"rows.jsonl\D+1 is a pair, and .*rows.jsonl\D+2 has a score"),
        (SCORES, "data.eval={held_out}", "pairs or scores, not both"),
        (SCORES, "train.center_rewards=0.01", "it is for pairs"),
        (HELD_OUT, "train.packing=true", "takes padded rows"),
        (HELD_OUT, "train.router_aux_loss=0.1", "can't be balanced"),
        (HELD_OUT, "data.overflow=split", "can't be split"),
        (HELD_OUT, "eval.max_new_tokens=3", "no meaning"),
        (HELD_OUT, "model.overrides={{num_labels: 3}}", "num_labels"),
    ],
)
def test_what_a_reward_model_cannot_train_is_refused(tmp_path, llama, rows, override, message):
    held_out = tiny.save_rows(tmp_path / "held.jsonl", HELD_OUT)
    with pytest.raises(UsageError, match=message):
        checked_task(rewarding.spec_of(tmp_path, llama, rows), override.format(held_out=held_out))


def test_a_head_or_a_model_that_cannot_score_is_refused(tmp_path, llama):
    AutoModelForSequenceClassification.from_pretrained(llama, num_labels=3).save_pretrained(tmp_path / "three")
    tiny.tokenizer().save_pretrained(tmp_path / "three")
    adapted = trl_oracle.with_lora(transformers.AutoModelForCausalLM.from_pretrained(llama))
    for weight in adapted.parameters():
        torch.nn.init.normal_(weight)
    adapted.save_pretrained(tmp_path / "sft")
    for base, lora, message in [
        (tmp_path / "three", None, "its head has 3 outputs"),
        (llama, {"init": str(tmp_path / "sft")}, "this adapter has no head"),
        (heads.save_base(tmp_path / "t5", "t5"), None, "an encoder or a decoder"),
    ]:
        with pytest.raises(UsageError, match=message):
            checked_task(rewarding.spec_of(tmp_path, base, HELD_OUT, lora=lora))


def test_a_changed_score_is_changed_data(tmp_path, llama):
    tasks = [checked_task(rewarding.spec_of(tmp_path, llama, [SCORES[0] | {"score": one}]))[0] for one in (1, "1.0", 2)]
    first, alike, other = (task.identity()["data"] for task in tasks)
    assert first == alike != other


@pytest.mark.parametrize(("prompt", "opening"), [("Which star?\nassistant\n", "The "), ("[INST] Which? [/INST] ", "")])
def test_a_pair_is_shown_with_whole_answers(prompt, opening):
    assert shared_prompt([f"{prompt}{opening}sun.", f"{prompt}{opening}star."]) == prompt
