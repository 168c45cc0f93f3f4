"""GRPO's rewards in real jobs: a failure on one rank, resuming, and reward models against the stock loader."""

import json
import os
import shutil
import signal
import time

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from tests.support import grpo, heads, jobs, launchers, pages, rewarding, tasks, tiny
from tests.support.rescue import exported
from tests.support.sweeps import sweep
from zlaunch.errors import UsageError, ZlaunchError
from zlaunch.evaluate.loading import load
from zlaunch.generate.runner import LocalRunner
from zlaunch.progress import Progress
from zlaunch.tasks.language.grpo.rewards import PromptGroup

MINE = """
import json, os, random
from pathlib import Path
import limits

LOG = Path(__file__).with_name(f"calls-{os.getpid()}.txt").open("w")  # It is never flushed.

def drawn(completions, number, trainer_state, log_metric, log_extra, **_):
    while number[0] == 5 and trainer_state.global_step == limits.HANGS_AFTER:
        pass
    print(os.environ["HF_HUB_OFFLINE"], file=LOG)
    log_metric("number", number[0])
    log_extra("place", range(len(completions)))
    return [random.random() for _ in completions]

def texts(prompts, completions, trainer_state, **_):
    with Path(__file__).with_name(f"texts-{trainer_state.global_step}.jsonl").open("a") as file:
        file.write("".join(json.dumps(prompt + one) + "\\n" for prompt, one in zip(prompts, completions)))
    return [None] * len(prompts)
"""
SLOW = """
import subprocess
from pathlib import Path

def slow(completions, trainer_state):
    if trainer_state.global_step:
        child = subprocess.Popen(["sleep", "600"])
        Path(__file__).with_name("waiting").touch()
        child.wait()
    return range(len(completions))
"""
OTHER_TEMPLATE = "{% for m in messages %}[{{ m.role }}] {{ m.content }}<|end|>{% endfor %}"
ODD = ["", " a\n", "<think>b</think>\n\nc", "<think>cut", '{"role": "user"}', "</s><|end|>"]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return grpo.save_model(tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="module")
def judge(tmp_path_factory):
    return save_judge(tmp_path_factory.mktemp("judge"))


def save_judge(folder, template=OTHER_TEMPLATE, labels=1, padding=tiny.EOS, **settings):
    torch.manual_seed(5)
    config = tiny.config(num_labels=labels, hidden_size=64, intermediate_size=64, pad_token_id=padding, **settings)
    AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
    tiny.tokenizer(template).save_pretrained(folder)
    return folder


def spec_with(folder, base, rewards, ranks=2, hangs_after=None, settings=None, **sections):
    rewards = [f"{folder}/{one}" if isinstance(one, str) and ".py" in one else one for one in rewards]
    spec = grpo.write_spec(folder, base, ranks, grpo={"rewards": rewards} | (settings or {}), **sections)
    (folder / "mine.py").write_text(MINE)
    (folder / "limits.py").write_text(f"HANGS_AFTER = {hangs_after}")
    return spec


def stock(folder):
    return AutoModelForSequenceClassification.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)


def scored_alone(spec, prompt, completions, *overrides):
    """The first reward's scores, in one process."""
    task, notes = tasks.checked_task(spec, *overrides)
    load(task, {}, torch.device("cpu"), Progress())
    group = PromptGroup(0, "here", prompt, {}, completions, [[0]] * len(completions))
    scores = task.rewards.score([group], 1, LocalRunner(torch.device("cpu")))
    return scores.values[:, 0].tolist(), scores.measures, notes


def test_a_hang_on_one_rank_is_named_and_the_mended_run_equals_an_unbroken_one(tmp_path, base):
    rewards = ["mine.py:drawn", "length"]
    spec = spec_with(tmp_path / "a", base, rewards, ranks=3, hangs_after=3)
    error = str(jobs.failure(spec, "grpo.reward_timeout=2"))
    assert f"prompts.jsonl:6, in step 4: the reward {tmp_path}/a/mine.py:drawn did not return within 2 s" in error
    assert "Step 3 of 4 is saved" in error

    (tmp_path / "a/limits.py").write_text("HANGS_AFTER = None")
    job = jobs.forked(spec, "launch.processes=2")
    unbroken = jobs.forked(spec_with(tmp_path / "b", base, rewards, ranks=1))
    assert [(change["after_step"], change["key"]) for change in job.summary["changes"]] == [(3, "grpo.rewards")]
    for name in ("rewards/drawn", "rewards/length", "grad_norm"):
        assert job.column(name) == pytest.approx(unbroken.column(name), abs=1e-5)
    calls = "".join(file.read_text() for file in tmp_path.glob("b/calls-*.txt"))
    assert calls.split() == [os.environ.get("HF_HUB_OFFLINE", "0")] * 12
    assert job.column("logged/number") == [1, 4, 1, 4]
    assert f"step 4/4  reward {job.column('reward')[-1]:.4f}  length " in job.out

    ours, theirs = ((one.output / "completions.jsonl").read_text() for one in (job, unbroken))
    assert ours.replace(f"{tmp_path}/a", "") == theirs.replace(f"{tmp_path}/b", "")
    for line, mean in zip(map(json.loads, ours.splitlines()), job.column("reward"), strict=True):
        best, *_, worst = line["completions"]
        assert best["reward"] == pytest.approx(sum(best["rewards"].values()))
        assert best["reward"] > mean > worst["reward"]
        assert best["extras"]["place"] in "0123"

    (tmp_path / "a/mine.py").rename(tmp_path / "a/moved.py")
    moved = f"grpo.rewards=['{tmp_path}/a/moved.py:drawn', length]"
    assert jobs.prepared(spec, moved)[1] is None  # It is finished, and nothing has changed.
    (tmp_path / "a/limits.py").write_text("HANGS_AFTER = 1000")
    with pytest.raises(UsageError, match=r"(?s)`grpo\.rewards`.*--accept-changes"):
        jobs.prepared(spec, moved, "train.steps=5")


@pytest.mark.parametrize("fault", [sweep("raise OSError('no judge')")])
def test_a_reward_that_fails_in_the_last_validation_can_be_mended(tmp_path, base, fault):
    spec = spec_with(tmp_path, base, ["late.py:late"], train={"steps": 1}, data_keys={"eval": 2})
    code = "from pathlib import Path\ndef late(completions, trainer_state, number):\n {}\n return range(4)"
    (tmp_path / "late.py").write_text(code.format(f"if list(Path('{tmp_path}').glob('run/checkpoints/*1')): {fault}"))
    failed = launchers.command(spec)
    assert failed.status == 1
    assert all(words in failed.err for words in ("in validation: the reward", "line 3, in late", "no judge"))
    (tmp_path / "late.py").write_text(code.format("pass"))
    job = launchers.command(spec)
    assert (job.status, job.summary["eval_reward"]) == (0, 1.5), job.err
    assert len(pages.read(job.output).one(id="completions").all("article")) == 4


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        ("needs.py:score", "needs a column gold, and beside its prompts the data has only kind, number"),
        ("final_answer", "needs a column answer or final_answer"),
    ],
)
def test_a_missing_column_is_refused_before_any_rank_starts(tmp_path, base, reward, message):
    spec = spec_with(tmp_path, base, [reward])
    (tmp_path / "needs.py").write_text("def score(completions, number, gold, other=1, **_): ...")
    with pytest.raises(UsageError, match=message):
        jobs.prepared(spec)


def assert_scores_as_the_stock_model(folder, job, model, tokenizer, tolerance=1e-5):
    for done, ours in enumerate(job.column("rewards/judge")):
        chats = jobs.json_lines(folder / f"texts-{done}.jsonl")
        assert ours == pytest.approx(rewarding.scores(model, tokenizer, chats).mean().item(), abs=tolerance)
    assert min(job.column("grad_norm")) > 0.001


@pytest.mark.parametrize(
    ("ranks", "overrides", "quantize"),
    [
        (3, "", None),
        sweep(1, "zero.stage=2 zero.resident=auto zero.deepspeed=null", None),
        sweep(2, "lora.rank=2 grpo.beta=0.1 train.gradient_checkpointing=true zero.resident=true", "int8"),
    ],
)
def test_a_partitioned_reward_model_scores_as_the_stock_one(tmp_path, base, judge, ranks, overrides, quantize):
    rewards = [{"model": str(judge), "name": "judge", "quantize": quantize}, "mine.py:texts"]
    # Its 18 completions make two passes, so one of three ranks has none of its own.
    spec = spec_with(tmp_path, base, rewards, ranks, settings={"generations": 6}, train={"steps": 2})
    job = jobs.forked(spec, *overrides.split())
    assert_scores_as_the_stock_model(tmp_path, job, *stock(judge), 0.02 if quantize else 1e-5)
    assert ("in int8" in job.out) == bool(quantize)


@pytest.mark.parametrize("beta", [sweep(0.1)])
def test_eval_scores_a_full_result_with_the_reward_model(tmp_path, base, judge, beta):
    spec = spec_with(tmp_path, base, [{"model": str(judge)}], 1, settings={"beta": beta}, data_keys={"eval": 2})
    job = jobs.forked(spec)
    done = launchers.zlaunch("eval", spec, job.output / "model", "--json")
    measured = json.loads(done.stdout or "null")
    assert measured, done.stderr
    assert measured["reward"] == pytest.approx(job.summary["eval_reward"], abs=1e-5)
    assert measured["kl"] == pytest.approx(job.summary["eval_kl"], rel=1e-2)


@pytest.mark.gpu
def test_a_reward_model_on_every_gpu(tmp_path, base, judge):
    spec = spec_with(
        tmp_path, base, [{"model": str(judge), "name": "judge"}, "mine.py:texts"], "auto", train={"steps": 2}
    )
    job = jobs.forked(spec, "launch.device=cuda", "zero.deepspeed=null", "train.precision=fp32")
    assert_scores_as_the_stock_model(tmp_path, job, *stock(judge), 1e-4)


@torch.no_grad()
def test_a_reward_model_reads_each_text_as_in_trl(tmp_path, base, judge):
    model, tokenizer = stock(judge)
    spec = spec_with(tmp_path, base, [{"model": str(judge)}], rows=[{"prompt": "Q"}])
    chat = [{"role": "system", "content": "S"}, {"role": "user", "content": "Q"}]
    for given, turns in ((chat, chat), ("Q", chat[1:])):
        theirs = rewarding.scores(model, tokenizer, [[*turns, {"role": "assistant", "content": one}] for one in ODD])
        assert scored_alone(spec, given, ODD)[0] == pytest.approx(theirs.tolist(), abs=1e-5)
    bare = tokenizer([f"Q{one}" for one in ODD], return_tensors="pt", padding=True, add_special_tokens=False)
    ours = scored_alone(spec, "Q", ODD, "data.template=false")[0]
    assert ours == pytest.approx(model(**bare).logits[:, 0].tolist(), abs=1e-5)


@torch.no_grad()
def test_a_reward_model_keeps_its_own_padding_and_gets_one_answer_in_its_template(tmp_path, base):
    """Its chats end in the tokenizer's padding, and its config pads with another token."""
    folder = save_judge(tmp_path / "judge", tiny.CHATML.replace("<|end|>", "</s>").replace("</s>\n", "</s>"), padding=0)
    model, tokenizer = stock(folder)
    chat = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "So b"}]
    tokens = tokenizer.apply_chat_template(chat, return_dict=True, return_tensors="pt")["input_ids"]
    assert tokens[0, -1] == tokenizer.pad_token_id
    spec = spec_with(tmp_path / "job", base, [{"model": str(folder)}])
    rendered = tokenizer.apply_chat_template(chat[:1], tokenize=False, add_generation_prompt=True)
    for prompt, completion in [([chat[0], chat[1] | {"content": "So"}], " b"), (rendered, "So b")]:
        ours = scored_alone(spec, prompt, [completion, "a longer one"])[0]
        assert ours[0] == pytest.approx(model(tokens).logits.item(), abs=1e-5)


@pytest.mark.sweep
def test_a_reward_model_in_nf4_scores_as_that_of_bitsandbytes(tmp_path, base, judge):
    rewards = [{"model": str(judge), "name": "judge", "quantize": "nf4"}, "mine.py:texts"]
    job = jobs.forked(spec_with(tmp_path, base, rewards, train={"steps": 2}))
    assert_scores_as_the_stock_model(tmp_path, job, rewarding.in_nf4(judge), stock(judge)[1], 1e-4)


@pytest.mark.sweep
def test_a_function_that_expects_messages_or_sleeps_past_the_launchers_timeout_is_named(tmp_path, base):
    spec = spec_with(tmp_path, base, ["odd.py:odd"], 1, rows=[{"prompt": "Q"}] * 3)
    (tmp_path / "odd.py").write_text("def odd(completions): return [(one + 'a')[0]['content'] for one in completions]")
    assert "Set grpo.conversational: true" in str(jobs.failure(spec))
    (tmp_path / "odd.py").write_text("import time\ndef odd(completions): time.sleep(600)")
    error = str(jobs.failure(spec, "launch.timeout=10", f"output={tmp_path}/other"))
    assert "odd.py:odd did not return within 9 s (90% of launch.timeout)" in error


@torch.no_grad()
def test_an_encoder_gets_its_special_tokens_and_the_end_of_a_long_text(tmp_path, base):
    folder = heads.save_base(tmp_path / "bert", "bert", max_position_embeddings=12)
    rewarding.with_new_head(folder).save_pretrained(folder)
    spec = spec_with(tmp_path / "job", base, [{"model": str(folder)}], rows=[{"prompt": "Q"}])
    ours, measures, notes = scored_alone(spec, "Q", ["short", "a rather long one"])
    model, tokenizer = stock(folder)
    tokenizer.truncation_side = "left"
    inputs = tokenizer(
        ["Qshort", "Qa rather long one"], return_tensors="pt", padding=True, truncation=True, max_length=12
    )
    assert ours == pytest.approx(model(**inputs).logits[:, 0].tolist(), abs=1e-6)
    assert measures["cut_texts/bert"] == (1, 2)
    assert "reads at most 12 tokens" in notes


@pytest.mark.parametrize(
    ("lora", "as_chat"), [sweep({"rank": 2}, True), sweep({"rank": 2, "method": "dora"}, False), sweep(None, False)]
)
def test_a_result_of_the_reward_task_gets_the_tokens_that_it_trained_on(tmp_path, base, lora, as_chat):
    rows = rewarding.pairs(8, as_chat=as_chat)
    model_keys = {"chat_template": "chatml", "add_tokens": ["<|im_start|>", "<|im_end|>"]} if as_chat else {}
    training = rewarding.spec_of(
        tmp_path, base, rows, lora=lora, data_keys={"template": as_chat}, model_keys=model_keys
    )
    trained = jobs.forked(training)
    result = trained.output / "model"
    model, tokenizer = heads.loaded(trained.summary["results"][0])
    (result / "README.md").unlink()
    chat = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "a"}]
    plain = tokenizer("Qa</s>", return_tensors="pt")
    as_trained = (rewarding.scores(model, tokenizer, [chat]) if as_chat else model(**plain).logits[0]).tolist()

    spec = spec_with(tmp_path / "job", base, [{"model": str(result)}], 1, rows=[{"prompt": "Q"}])
    for prompt, template in [("Q", True), ("Q", False), (chat[:1], True)]:
        assert scored_alone(spec, prompt, ["a"], f"data.template={template}")[0] == pytest.approx(as_trained, abs=1e-5)
    others = [(f"{result}, quantize: int8", 0.05)]
    if lora:
        others.append((exported(result, tmp_path / "merged", merge=True), 1e-5))
    for entry, tolerance in others:
        ours = scored_alone(spec, "Q", ["a"], f"grpo.rewards=[{{model: {entry}}}]")[0]
        assert ours == pytest.approx(as_trained, abs=tolerance)
    if not as_chat:
        copy = shutil.copytree(result, tmp_path / "copy")  # It has no run that says how it was trained.
        assert rewarding.sampled(copy, "Q", ["a"])[0] == pytest.approx(as_trained, abs=1e-4)
        with pytest.raises(ZlaunchError, match="it was trained on plain texts"):
            scored_alone(spec, [*chat, chat[0]], ["a"])
        return
    rewards = [{"model": str(result), "name": "judge"}, "mine.py:texts"]
    spec = spec_with(tmp_path / "chats", base, rewards, 3, train={"steps": 2})
    assert_scores_as_the_stock_model(tmp_path / "chats", jobs.forked(spec), model, tokenizer)
    rehearsal = launchers.zlaunch("rehearse", spec)
    assert "The rehearsal passed" in rehearsal.stdout, rehearsal.stderr


@torch.no_grad()
def test_an_adapter_that_peft_saved_is_put_on_its_base(tmp_path, base):
    config = LoraConfig(task_type="SEQ_CLS", r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    model = get_peft_model(rewarding.with_new_head(base, pad_token_id=tiny.EOS), config)
    model.score.modules_to_save["default"].weight.normal_()
    model.save_pretrained(tmp_path / "judge")
    spec = spec_with(tmp_path / "job", base, [{"model": str(tmp_path / "judge")}])
    chat = [{"role": "user", "content": "Q"}]
    theirs = rewarding.scores(model, tiny.tokenizer(), [[*chat, {"role": "assistant", "content": one}] for one in ODD])
    assert scored_alone(spec, chat, ODD)[0] == pytest.approx(theirs.tolist(), abs=1e-5)


def test_what_is_no_reward_model_is_refused(tmp_path, base):
    headless = tiny.save_model(tmp_path / "headless", num_labels=1)
    faults = {
        base: "has no trained head that scores",
        headless: "has no score.weight",
        save_judge(tmp_path / "two", labels=2): "has a head of 2 outputs",
        save_judge(tmp_path / "plain", template=None): "prompts.jsonl:1: it has no chat template",
    }
    for number, (folder, message) in enumerate(faults.items()):
        with pytest.raises(UsageError, match=message) as refusal:
            jobs.prepared(spec_with(tmp_path / str(number), base, ["length", {"model": str(folder)}]))
        assert refusal.value.key == "grpo.rewards.1.model"


def test_a_reward_model_is_in_the_plan_and_the_identity(tmp_path, base):
    folder = save_judge(tmp_path / "judge")
    spec = spec_with(tmp_path / "job", base, [{"model": str(folder)}])
    task, _ = tasks.checked_task(spec)
    plan = jobs.prepared(spec)[1]
    assert plan.sizes.parameters - plan.sizes.trainable == stock(folder)[0].num_parameters()
    assert task.activations.rollout > 0
    before = task.identity()["grpo.rewards"]
    tiny.tokenizer().save_pretrained(folder)
    with_other_template = tasks.checked_task(spec)[0].identity()["grpo.rewards"]
    save_judge(folder, initializer_range=0.2)
    assert len({before, with_other_template, tasks.checked_task(spec)[0].identity()["grpo.rewards"]}) == 3


@pytest.mark.parametrize("number", [sweep(signal.SIGTERM)])
def test_a_signal_does_not_wait_for_a_slow_reward(tmp_path, base, number):
    spec = spec_with(tmp_path, base, ["slow.py:slow"])
    (tmp_path / "slow.py").write_text(SLOW)
    launcher = launchers.Launcher(tmp_path / "launcher", "train", spec)
    deadline = time.monotonic() + jobs.TIMEOUT
    while not (tmp_path / "waiting").exists() and time.monotonic() < deadline:
        time.sleep(0.1)
    processes = launcher.process.children(recursive=True)
    launcher.process.send_signal(number)
    assert launcher.status == 128 + number
    assert (tmp_path / "run/checkpoints/step-1").is_dir()
    assert not launchers.survivors(processes, 5)
