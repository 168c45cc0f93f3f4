"""`zlaunch data`, and the keys that decide what a row trains as, through whole jobs."""

import json
import re
from dataclasses import replace

import pytest
import torch
import transformers

from tests.support import jobs, launchers, oracle, templates, tiny
from tests.support.files import tensors_in
from tests.support.older import forget_keys
from tests.support.rescue import exported
from zlaunch.errors import UsageError
from zlaunch.job.train import prepare_job
from zlaunch.plan.hardware import Machine
from zlaunch.run.events import Summary
from zlaunch.run.folder import RunFolder
from zlaunch.spec import SpecFile
from zlaunch.tasks.language.tokenizer import position_limit
from zlaunch.ui.screen import Screen

TEMPLATED = {"template": True}


def chat(number, turns=2):
    pairs = [(f"Q{number}.{turn}", f"A{number}.{turn}") for turn in range(turns)]
    return [
        message
        for question, answer in pairs
        for message in (
            {"role": "user", "content": question},
            {"role": "assistant", "content": answer, "reasoning_content": f"Why {answer}"},
        )
    ]


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    """A model with Qwen3's template, which drops earlier reasoning."""
    tokenizer = templates.tokenizer("qwen3")
    stops = tokenizer.convert_tokens_to_ids(templates.stop_tokens("qwen3"))
    folder = tiny.save_model(tmp_path_factory.mktemp("thinker"), vocab_size=len(tokenizer), eos_token_id=stops)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture
def chats(tmp_path):
    return tiny.save_rows(tmp_path / "chats.jsonl", [{"messages": chat(n, 1 + n % 3), "id": n} for n in range(1, 8)])


@pytest.mark.parametrize("launch", [{}, pytest.param({"device": "cuda", "processes": "auto"}, marks=pytest.mark.gpu)])
def test_the_command_shows_the_sequences_that_then_train_as_in_a_plain_loop(tmp_path, thinker, chats, launch):
    train = {"steps": 1, "batch_size": 99, "max_grad_norm": 0, "precision": "fp32"}
    spec = jobs.write_spec(tmp_path, thinker, chats, 3, data_keys={"eval": 0.3}, train=train, launch=launch)
    (weights := thinker / "model.safetensors").rename(aside := tmp_path / "aside")
    try:
        done = launchers.zlaunch("data", spec, "--json")
    finally:
        aside.rename(weights)
    assert not (tmp_path / "run").exists()
    job = jobs.forked(spec)

    lines = [json.loads(line) for line in done.stdout.splitlines()]
    validation = (job.output / "held-out.txt").read_text().splitlines()
    numbers = [n for n in range(1, 8) if f"{chats}:{n}" not in validation]
    assert (len(validation), len(numbers)) == (2, 5)
    assert [line["where"] for line in lines] == [f"{chats}:{n}" for n in numbers for _ in range(1 + n % 3)]
    assert [piece["text"] for line in lines for piece in line["pieces"] if piece["trained"]] == [
        f"<think>\nWhy A{n}.{turn}\n</think>\n\nA{n}.{turn}<|im_end|>" for n in numbers for turn in range(1 + n % 3)
    ]
    assert "5 of 7 rows train as several sequences" in done.stderr
    assert "are not trained on: id" in done.stderr

    model, tokenizer, losses = oracle.load(thinker), templates.tokenizer("qwen3"), []
    for messages in (chat(n, turns) for n in numbers for turns in range(1, 2 + n % 3)):
        prompt = tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True)["input_ids"]
        tokens = torch.tensor(tokenizer.apply_chat_template(messages)["input_ids"][:-1])
        logits = model(tokens[None]).logits[0, len(prompt) - 1 : -1]
        losses.append(torch.nn.functional.cross_entropy(logits, tokens[len(prompt) :], reduction="none"))
    torch.cat(losses).mean().backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    oracle.assert_same_weights(oracle.load(job.output / "model"), model)


def test_rows_are_chosen_by_number_and_their_text_stays_text(tmp_path, llama):
    (tmp_path / "a.csv").write_text("Question,Answer\nHi \x1b[2J[bold],Ho\n,lost\nBye,Aye\n")
    spec = jobs.write_spec(tmp_path, llama, tmp_path / "a.csv", data_keys=TEMPLATED)
    done = launchers.zlaunch("data", spec, "data.system=Be brief.", "--rows", "1-2")

    assert done.stdout.endswith(
        "<|start|>system\nBe brief.<|end|>\n"
        "<|start|>user\nHi \\x1b[2J[bold]<|end|>\n<|start|>assistant\n[[Ho<|end|>]]\n\n\n"
    )
    assert done.stdout.startswith(f"Row 1 ({tmp_path}/a.csv:2): 55 tokens, 3 trained\n")
    assert "1 of 3 rows dropped, with no question" in done.stderr
    assert "dropped or in the validation set: 2" in done.stderr
    for rows, message in (("4", "there is no row 4"), ("0,x", "give row numbers from 1")):
        refused = launchers.zlaunch("data", spec, "--rows", rows)
        assert (refused.returncode, refused.stdout, message in refused.stderr) == (2, "", True)


def test_template_options_become_the_results_defaults(tmp_path, thinker):
    data = tiny.save_rows(tmp_path / "rows.jsonl", [{"prompt": "Q", "completion": "A"}])
    options = {"template_options": {"enable_thinking": False}}
    spec = jobs.write_spec(tmp_path, thinker, data, 1, model_keys=options, data_keys=TEMPLATED, lora={"rank": 2})
    job = jobs.forked(spec)
    again = exported(job.output / "checkpoints/step-1", tmp_path / "again")

    assert job.column("tokens") == [2]  # the empty thought is the prompt's
    question = [{"role": "user", "content": "Q"}]
    for folder in (job.output / "model", again):
        for given, expected in (({}, False), ({"enable_thinking": True}, True)):
            settings = {"add_generation_prompt": True, "tokenize": False}
            saved = transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template(
                question, **settings, **given
            )
            assert saved == templates.tokenizer("qwen3").apply_chat_template(
                question, **settings, enable_thinking=expected
            )
    with pytest.raises(UsageError, match="the chat template has no option enable_thinkng"):
        jobs.prepared(spec, "model.template_options={enable_thinkng: false}", f"output={tmp_path / 'other'}")


def test_a_stored_run_resumes_with_bare_and_truncated_rows(tmp_path, llama):
    rows = [*tiny.rows(3), {"text": "long " * 500}]
    spec = jobs.write_spec(tmp_path, llama, tiny.save_rows(tmp_path / "rows.jsonl", rows), 1)
    old = ["data.max_length=40", "data.overflow=truncate"]
    unbroken = jobs.forked(spec, *old, "train.steps=2", f"output={tmp_path / 'unbroken'}")
    forget_keys(jobs.forked(spec, *old, "train.steps=1").output, "data.template", "data.overflow")

    job = jobs.forked(spec, "data.template=null", "train.steps=2")
    assert job.summary["resumed_from"] == 1
    torch.testing.assert_close(tensors_in(job.output / "model"), tensors_in(unbroken.output / "model"))


def test_rows_train_whole_by_default_or_the_refusal_names_a_length_that_fits(tmp_path):
    base = tiny.save_model(tmp_path / "base", max_position_embeddings=200_000, intermediate_size=3001)
    spec = jobs.write_spec(tmp_path, base, tiny.save_rows(tmp_path / "rows.jsonl", [{"text": "a" * 150_000}]), 1)

    def planned(memory, *overrides):
        run, machine = RunFolder(tmp_path / "run"), replace(Machine.described("1x80GB"), gpu_memory=memory)
        with run.claimed(), (tmp_path / "screen").open("w") as out:
            return prepare_job(
                SpecFile(spec, ["launch.device=cuda", *overrides]), run, Screen(out), Summary(run), machine=machine
            )

    roomy = planned(10**12)
    assert roomy.most_tokens >= 150_002
    tight = roomy.least_memory.peak - 10**7
    with pytest.raises(UsageError, match=r"150,002 tokens.*data\.max_length=(\d+)") as refusal:
        planned(tight)
    assert planned(tight, re.search(r"data\.max_length=\d+", str(refusal.value))[0]).memory.fits


@pytest.mark.parametrize(
    ("limit", "rope", "expected"),
    [
        (131_072, {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 8192}, 131_072),
        (131_072, {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096}, 131_072),
        (32_768, {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32_768}, 131_072),
        (131_072, {"rope_type": "longrope", "factor": 32.0, "original_max_position_embeddings": 4096}, 131_072),
        (4096, {"rope_type": "linear", "factor": 4.0}, 16_384),
    ],
)
def test_the_context_is_scaled_only_where_the_config_has_not_scaled_it(limit, rope, expected):
    config = transformers.LlamaConfig(max_position_embeddings=limit)
    config.rope_parameters = rope
    assert position_limit(config) == expected
