"""`zlaunch eval` against the run's own validation losses, and against the stock model on one row at a time."""

import shutil

import peft
import pytest
import torch

from tests.support import heads, jobs, launchers, oracle, sweeps, tiny, vision
from zlaunch.errors import UsageError, ZlaunchError
from zlaunch.run.folder import RunFolder

TOKENS = 7
COLOURS = {"fox": "red", "hen": "tan", "the old owl": "grey"}
CHATS = [
    [{"role": "user", "content": animal}, {"role": "assistant", "content": colour}]
    for animal, colour in COLOURS.items()
]
# The second has two answers, and the last an answer that was never taught.
HELD_OUT = [CHATS[0], CHATS[0] + CHATS[1], CHATS[2], [CHATS[1][0], {"role": "assistant", "content": "a deep blue"}]]


def save_chats(path, chats):
    return tiny.save_rows(path, [{"messages": chat} for chat in chats])


@pytest.fixture(scope="module")
def full(tmp_path_factory, llama):
    """A full fine-tune that learns the colours by heart."""
    folder = tmp_path_factory.mktemp("full")
    spec = jobs.write_spec(
        folder,
        llama,
        save_chats(folder / "train.jsonl", CHATS),
        ranks=1,
        data_keys={"eval": str(save_chats(folder / "held-out.jsonl", HELD_OUT))},
        train={"optimizer": "adamw", "learning_rate": 0.02, "steps": 60},
        checkpoint={"every": 30},
        eval={"every": 30, "max_new_tokens": TOKENS},
    )
    return spec, jobs.forked(spec)


@pytest.fixture(scope="module")
def lora(tmp_path_factory, llama, data):
    """A LoRA on three ranks, with a share of plain prompts held out."""
    spec = jobs.write_spec(
        tmp_path_factory.mktemp("lora"),
        llama,
        data,
        ranks=3,
        data_keys={"eval": 0.4},
        lora={"rank": 3, "alpha": 11},
        train={"steps": 2, "learning_rate": 0.5, "ema": 0.5},
        checkpoint={"every": 1},
        eval={"every": 1, "max_new_tokens": TOKENS},
        export={"merge": True},
    )
    return spec, jobs.forked(spec)


def losses(report):
    return [measures["loss"] for measures in report["models"].values()]


def losses_of_the_run(job):
    return [job.summary["eval_loss_before"], *filter(None, job.column("eval_loss"))]


def one_by_one(model):
    """The stock model's answers to the held-out chats, and the share of their answers' tokens that it predicts."""
    tokenizer = tiny.tokenizer()
    answers, correct = [], []

    def prompt_of(turns):
        return tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]

    for chat in HELD_OUT:
        for end in range(1, len(chat), 2):
            prompt = prompt_of(chat[:end])
            answer = tokenizer.encode(chat[end]["content"] + "<|end|>", add_special_tokens=False)
            predicted = model(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1].argmax(-1)
            correct += (predicted == torch.tensor(answer)).tolist()
        stops = [tiny.EOS, tiny.END]
        new = model.generate(torch.tensor([prompt]), max_new_tokens=TOKENS, do_sample=False, eos_token_id=stops)
        answers.append(tokenizer.decode([token for token in new[0, len(prompt) :].tolist() if token not in stops]))
    return answers, sum(correct) / len(correct)


def test_the_base_and_the_result_equal_the_run_and_the_stock_model(full, llama, evaluated):
    spec, job = full
    report = evaluated(spec)

    before, _, after = losses_of_the_run(job)
    assert losses(report) == pytest.approx([before, after], rel=1e-5)
    expected = [chat[-1]["content"] for chat in HELD_OUT]
    for name, folder in (("base", llama), (str(job.output / "model"), job.output / "model")):
        answers, accuracy = one_by_one(oracle.load(folder))
        lines = [line for line in report["lines"] if line["model"] == name]
        assert [(line["expected"], line["generated"]) for line in lines] == list(zip(expected, answers, strict=True))
        assert report["models"][name]["token_accuracy"] == pytest.approx(accuracy)
        assert report["models"][name]["exact_match"] == sum(map(str.__eq__, answers, expected)) / len(expected)
    assert report["models"]["base"]["exact_match"] == 0 < report["exact_match"] < 1
    assert lines[1]["prompt"].endswith("red<|end|>\n<|start|>user\nhen<|end|>\n<|start|>assistant\n")
    assert lines[1]["where"].endswith("held-out.jsonl:2")
    assert report["notes"].count("1 of 4 expected answers are longer than eval.max_new_tokens") == 1


@pytest.mark.sweep
def test_training_on_prompts_asks_the_same_questions(full, evaluated):
    spec, _ = full
    assert evaluated(spec, "base", "data.train_on=all")["lines"] == evaluated(spec, "base")["lines"]


def test_an_answer_that_only_begins_as_expected_is_no_match(full, tmp_path, evaluated):
    """The model answers "red", in three tokens."""
    chats = [[CHATS[0][0], {"role": "assistant", "content": text}] for text in ("red", "re", "red" + "!" * 50)]
    spec, job = full
    keys = [job.output, f"data.eval={save_chats(tmp_path / 'a.jsonl', chats)}", "data.max_length=50"]
    for most, matches in ((3, [True, False]), (2, [False, False])):
        report = evaluated(spec, *keys, f"eval.max_new_tokens={most}")
        lines = [(line["generated"], line["exact_match"]) for line in report["lines"]]
        assert lines == [("red"[:most], match) for match in matches]
        assert "1 of 3 expected answers lack their end" in report["notes"]


def test_checkpoints_adapters_and_merges_have_the_losses_that_the_run_measured(full, lora, evaluated):
    spec, job = lora
    paths = [job.output / name for name in ("checkpoints/step-1", "model", "merged")]
    before, first, last = losses_of_the_run(job)
    assert losses(evaluated(spec, "base", *paths)) == pytest.approx([before, first, last, last], rel=1e-5)
    assert len({round(loss, 3) for loss in (before, first, last)}) == 3

    # Each run's weights compute as they trained, whatever the spec would train.
    spec, whole = full
    report = evaluated(spec, whole.output / "checkpoints/step-30", *paths[1:])
    halfway, adapter, merged = losses(report)
    assert halfway == pytest.approx(losses_of_the_run(whole)[1], rel=1e-5)
    assert adapter == pytest.approx(merged, rel=1e-5)


def test_a_run_that_still_trains_is_only_read(lora, tmp_path):
    output = shutil.copytree(lora[1].output, tmp_path / "run", ignore=shutil.ignore_patterns("model", "merged"))

    def contents():
        return {path: path.is_file() and path.read_bytes() for path in output.rglob("*")}

    with RunFolder(output).claimed():
        before = contents()
        done = launchers.zlaunch("eval", "run", cwd=tmp_path)
        assert contents() == before
    header, base, newest, _, file = done.stdout.splitlines()
    assert header.split() == ["3", "held-out", "rows", "loss", "token_accuracy", "exact_match"]
    assert base.split()[:2] == ["base", f"{losses_of_the_run(lora[1])[0]:.4f}"]
    assert newest.split()[:2] == [str(output / "checkpoints/step-2"), f"{losses_of_the_run(lora[1])[2]:.4f}"]
    assert file == "Each row's answers are in answers-1.jsonl."
    assert len(jobs.json_lines(tmp_path / "answers-1.jsonl")) == 6


def test_before_training_the_base_stands_alone_and_output_stays_free(lora, tmp_path, evaluated):
    report = evaluated(lora[0], f"output={tmp_path / 'new'}")
    assert losses(report) == pytest.approx(losses_of_the_run(lora[1])[:1], rel=1e-5)
    assert not (tmp_path / "new").exists()


def test_rows_that_a_result_may_have_trained_on_get_a_note(lora, evaluated):
    spec, job = lora
    assert "may have seen" in evaluated(spec, job.output, "train.seed=5")["notes"]
    assert "may have seen" not in evaluated(spec, job.output)["notes"]


@pytest.mark.sweep
def test_so_do_rows_that_were_held_out_only_after_a_resume(tmp_path, llama, data, evaluated):
    spec = jobs.write_spec(tmp_path, llama, data, ranks=1, eval={"max_new_tokens": 1})
    jobs.forked(spec, "train.steps=1")
    job = jobs.forked(spec, "train.steps=2", "data.eval=2", accept_changes=True)
    assert "Up to step 1," in evaluated(job.output)["notes"]


@pytest.mark.sweep
@pytest.mark.parametrize("loss", ["sigmoid", "orpo"])
def test_pairs_with_and_without_images_have_the_losses_of_their_run(tmp_path, evaluated, loss):
    base = vision.save_model(tmp_path / "base", "llava")
    vision.save_rows(tmp_path)
    pairs = [{"prompt": row["prompt"], "chosen": row["completion"], "rejected": " no" * 2} for row in tiny.rows(7)]
    pairs[::2] = [pair | {"image": "a.png"} for pair in pairs[::2]]
    held_out = {"eval": str(tiny.save_rows(tmp_path / "held.jsonl", pairs[4:]))}
    keys = {"task": "dpo", "train": {"loss": loss}, "data_keys": held_out, "eval": {"max_new_tokens": 2}}
    spec = jobs.write_spec(tmp_path, base, tiny.save_rows(tmp_path / "pairs.jsonl", pairs[:4]), ranks=1, **keys)
    job = jobs.forked(spec)

    assert losses(evaluated(spec, "base", job.output)) == pytest.approx(losses_of_the_run(job), rel=1e-4)


@pytest.mark.parametrize("kind", ["full", sweeps.sweep("lora.init")])
def test_dpo_keeps_the_reference_that_it_trained_against(tmp_path, llama, evaluated, kind):
    pairs = [{"prompt": row["prompt"], "chosen": row["completion"], "rejected": " no" * 2} for row in tiny.rows(7)]
    keys = {"task": "dpo", "data_keys": {"eval": 0.4}, "eval": {"max_new_tokens": 2}}
    if kind == "lora.init":
        torch.manual_seed(0)
        config = peft.LoraConfig(r=3, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
        peft.get_peft_model(oracle.load(llama), config).save_pretrained(tmp_path / "init")
        keys["lora"] = {"init": str(tmp_path / "init")}
    spec = jobs.write_spec(tmp_path, llama, tiny.save_rows(tmp_path / "pairs.jsonl", pairs), ranks=1, **keys)
    job = jobs.forked(spec)

    report = evaluated(spec, "base", job.output, job.output / "checkpoints/step-1")
    before, *_, after = losses_of_the_run(job)
    assert losses(report) == pytest.approx([before, after, after], rel=1e-4)
    assert report["models"]["base"]["reward_margin"] == pytest.approx(0, abs=1e-5)
    assert report["reward_margin"] != pytest.approx(0, abs=1e-3)
    assert {line["expected"] for line in report["lines"]} <= {pair["chosen"] for pair in pairs}


@pytest.mark.parametrize(
    ("name", "lora"),
    sweeps.crossed(["distilbert", "flan-t5"], [None, "lora"], always=[("distilbert", "lora"), ("flan-t5", None)]),
)
def test_classifiers_and_encoder_decoders_equal_the_run_and_the_stock_model(tmp_path, evaluated, name, lora):
    classifies = name == "distilbert"
    rows, held_out = (heads.labelled(7, seed) if classifies else tiny.rows(7, seed) for seed in (0, 1))
    spec = jobs.write_spec(
        tmp_path,
        heads.save_base(tmp_path / "base", name),
        tiny.save_rows(tmp_path / "rows.jsonl", rows),
        ranks=1,
        task="classify" if classifies else "sft",
        data_keys={"eval": str(tiny.save_rows(tmp_path / "held-out.jsonl", held_out))},
        lora=lora and {"rank": 3},
        eval={} if classifies else {"max_new_tokens": TOKENS},
    )
    job = jobs.forked(spec)

    report = evaluated(spec, "base", job.output / "checkpoints/step-2", job.output)
    before, *_, after = losses_of_the_run(job)
    assert losses(report) == pytest.approx([before, after, after], rel=1e-5)
    model, tokenizer = heads.loaded(job.summary["results"][0])
    logits = [heads.outputs(model, tokenizer, row)[0].logits[0] for row in held_out]
    if classifies:
        expected = [heads.LABELS[each.argmax()] for each in logits]
        right = [label == row["label"] for label, row in zip(expected, held_out, strict=True)]
        assert (report["exact_match"], report["token_accuracy"]) == (pytest.approx(sum(right) / 7), None)
        relabelled = tiny.save_rows(tmp_path / "a.jsonl", [*rows, {"text": "a", "label": "ant"}])
        with pytest.raises(UsageError, match="has the labels bird, fish, fox, and the spec's rows give ant"):
            evaluated(spec, f"data.path={relabelled}")
    else:
        inputs = (tokenizer(row["prompt"], return_tensors="pt") for row in held_out)
        written = (model.generate(**one, max_new_tokens=TOKENS, do_sample=False)[0, 1:] for one in inputs)
        expected = [tokenizer.decode(tokens).removesuffix("</s>") for tokens in written]
        targets = [token for row in held_out for token in tokenizer(text_target=row["completion"])["input_ids"]]
        right = torch.cat(logits).argmax(-1) == torch.tensor(targets)
        assert report["token_accuracy"] == pytest.approx(right.float().mean().item())
    assert [line["generated"] for line in report["lines"][2::3]] == expected


@pytest.mark.parametrize(
    "trained_with",
    [
        "model.quantize=nf4 lora.method=dora model.overrides.rms_norm_eps=0.01",
        sweeps.sweep("model.quantize=int8 lora.rslora=true train.precision=bf16"),
        sweeps.sweep("model.quantize=fp8 train.freeze=[up_proj] lora.also_train=[lm_head]"),
        sweeps.sweep("model.add_tokens=[fox] lora.targets=[q_proj]"),
        sweeps.sweep("lora.train_tokens=[</s>] train.epochs=3 train.learning_rate=3 export.select=best"),
    ],
)
def test_an_adapter_computes_as_it_trained(tmp_path, llama, data, evaluated, trained_with):
    keys = {"data_keys": {"eval": 3}, "lora": {"rank": 3}, "eval": {"max_new_tokens": 1}}
    spec = jobs.write_spec(tmp_path, llama, data, ranks=1, **keys)
    job = jobs.forked(spec, *trained_with.split(" "))

    before, after = job.summary["eval_loss_before"], job.summary["eval_loss"]
    after = job.summary["best_eval_loss"] if "best" in trained_with else after
    tolerance = 2e-3 if "bf16" in trained_with else 1e-5
    assert losses(evaluated(job.output)) == pytest.approx([before, after], rel=tolerance)
    if "add_tokens" not in trained_with:  # The spec's file has none of these settings.
        assert losses(evaluated(spec, job.output)) == pytest.approx([after], rel=tolerance)


def test_what_would_mislead_or_do_harm_is_refused(lora, tmp_path, evaluated):
    spec, job = lora
    other = tiny.save_model(tmp_path / "other", initializer_range=0.2)
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["owl"])
    tokenizer.save_pretrained(shutil.copytree(other, tmp_path / "tokens"))
    for arguments, options, message in [
        (["data.eval=null"], {}, "no rows are held out"),
        (["absent"], {}, "There is no absent"),
        ([f"model={other}"], {}, "trained on another base model"),
        ([tmp_path / "tokens"], {}, "has other tokens"),
        ([], {"out": job.output / "metrics.jsonl"}, "would replace a file in a run folder"),
        ([f"output={tmp_path / 'here'}"], {"out": tmp_path / "here/a.jsonl"}, "must be empty when training starts"),
    ]:
        with pytest.raises(UsageError, match=message):
            evaluated(spec, *arguments, **options)
    damaged = shutil.copytree(job.output / "checkpoints/step-1", tmp_path / "step-1")
    (damaged / "ema-1.safetensors").unlink()
    with pytest.raises(ZlaunchError, match=r"is damaged.*ema-1"):
        evaluated(spec, damaged)
    assert not list((tmp_path / "here").iterdir())
