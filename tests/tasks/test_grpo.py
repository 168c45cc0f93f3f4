"""`task: grpo` against TRL's own trainer on the same completions, on other numbers of ranks, and in its commands."""

import io
import math
from functools import partial
from unittest import mock

import peft
import pytest
import torch
import transformers
import yaml

from tests.support import grpo, jobs, oracle, tasks, tiny, trl_oracle
from tests.support.files import tensors_in
from tests.support.sweeps import sweep
from tests.tasks.test_dpo import save_adapter
from zlaunch.errors import Activity, UsageError
from zlaunch.evaluate.command import run_evaluation
from zlaunch.job.data import show_data
from zlaunch.launch.diagnosis import OutOfMemory
from zlaunch.progress import Progress
from zlaunch.rehearse import scratch_folder
from zlaunch.rehearse.job import rehearse_job
from zlaunch.run.folder import RunFolder
from zlaunch.spec import SpecFile
from zlaunch.tasks.language.grpo.advantages import advantages_of
from zlaunch.ui.compare import Comparison
from zlaunch.ui.screen import Screen

IN_TRL = {"loss": "loss_type", "mask_truncated": "mask_truncated_completions"}
MEASURES = {
    "loss": "loss",
    "grad_norm": "grad_norm",
    "reward": "reward",
    "reward_std": "reward_std",
    "rewards/odd": "rewards/odd/mean",
    "rewards/short": "rewards/short/mean",
    "completion_length": "completions/mean_length",
    "clipped_ratio": "completions/clipped_ratio",
}
FULL = {"loss": "dapo", "mask_truncated": True, "temperature": 0.7}
WITH_LORA = {"loss": "grpo", "beta": 0.5, "scale_rewards": "batch"}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return grpo.save_model(tmp_path_factory.mktemp("base"))


def validated_spec(folder, base, ranks, has_lora):
    return grpo.write_spec(
        folder,
        base,
        ranks,
        grpo=WITH_LORA if has_lora else FULL,
        lora={"rank": 3} if has_lora else None,
        data_keys={"eval": str(folder / "held.jsonl")},
        eval={"every": 2},
    )


def as_on_several_machines(run):
    """What the ranks tell each other then goes as JSON."""
    from zlaunch.training.loop import train_rank

    with mock.patch("zlaunch.zero.group._is_one_machine", lambda: False):
        train_rank(run)


@pytest.fixture(scope="module", params=[pytest.param(False, id="full"), sweep(True, id="lora")])
def on_3_ranks(request, tmp_path_factory, base):
    folder = tmp_path_factory.mktemp("three")
    return (
        folder,
        jobs.forked(validated_spec(folder, base, 3, request.param), work=as_on_several_machines),
        request.param,
    )


def assert_equals_trl(folder, job, base, settings, has_lora, tolerance=1e-5):
    model = trl_oracle.with_lora(oracle.load(base)) if has_lora else oracle.load(base)
    theirs = grpo.trained_by_trl(folder, model, **{IN_TRL.get(key, key): value for key, value in settings.items()})
    for name, in_trl in (MEASURES | ({"kl": "kl"} if "beta" in settings else {})).items():
        assert job.column(name) == pytest.approx(theirs.column(in_trl), abs=tolerance, rel=10 * tolerance), name
    assert 0 < sum(job.column("clipped_ratio")) < 4
    assert min(job.column("grad_norm")) > 0.001
    result = oracle.load(job.output / "model", base if has_lora else None)
    torch.testing.assert_close(oracle.logits(result), oracle.logits(theirs.model), atol=10 * tolerance, rtol=0)


def test_it_equals_trl_on_the_same_completions(base, on_3_ranks):
    folder, job, has_lora = on_3_ranks
    assert_equals_trl(folder, job, base, WITH_LORA if has_lora else FULL, has_lora)
    assert job.column("no_signal") == pytest.approx([1 / 3, 2 / 3] * 2)
    assert job.column("unscored") == [1, 7] * 2
    assert RunFolder(job.output).events.read_text().count("Every reward is None for a completion of") == 1


def test_one_rank_and_a_resume_give_the_same_run(tmp_path, base, on_3_ranks):
    folder, three, has_lora = on_3_ranks
    spec = validated_spec(tmp_path, base, 1, has_lora)
    jobs.forked(spec, "train.steps=2", "train.micro_batch_size=5", "train.packing=false")
    one = jobs.forked(spec)

    assert one.summary["resumed_from"] == 2
    assert grpo.completions(tmp_path) == grpo.completions(folder)
    for name in ("loss", "grad_norm", "reward", "tokens", "kl", "eval_loss", "eval_kl"):
        assert one.column(name) == pytest.approx(three.column(name), abs=1e-5), name
    torch.testing.assert_close(tensors_in(one.output / "model"), tensors_in(three.output / "model"), atol=1e-5, rtol=0)


def test_validation_is_the_reward_of_the_held_out_completions(on_3_ranks, tmp_path):
    folder, job, has_lora = on_3_ranks
    functions = {}
    exec(grpo.REWARDS, functions)
    totals = []
    lengths = []
    for row in grpo.HELD_OUT:
        ids = grpo.completions(folder)[0, row["number"]]
        lengths += map(len, ids)
        for rewards in zip(*(functions[name](ids, [row["kind"]] * 4) for name in ("odd", "short")), strict=True):
            terms = [weight * one for weight, one in zip(grpo.WEIGHTS, rewards, strict=True) if one is not None]
            totals += [sum(terms)] if terms else []

    last = job.metrics[-1]
    assert last["eval_reward"] == pytest.approx(sum(totals) / len(totals)) == -last["eval_loss"]
    assert (last["eval_completion_length"], last["eval_no_signal"]) == pytest.approx((sum(lengths) / 20, 0.4))
    assert (
        last["eval_kl"] > job.summary["eval_kl_before"] == pytest.approx(0, abs=1e-7) if has_lora else "kl" not in last
    )
    assert "Validation reward: " in job.out
    assert "alidation loss" not in job.out
    card = (job.output / "model/README.md").read_text()
    assert ("short: 0.3" in card, "eval_reward:" in card, str(folder) in card) == (True, True, False)
    header, row = Comparison([job.output]).table()
    assert float(row[header.index("validation")]) == pytest.approx(last["eval_reward"], rel=1e-2)

    report = run_evaluation(SpecFile(folder / "spec.yaml"), [], tmp_path, None, Progress())
    before, after = report.measures.values()
    assert before["reward"] == pytest.approx(job.summary["eval_reward_before"])
    assert (after["reward"], after.get("kl")) == pytest.approx((last["eval_reward"], last.get("eval_kl")), abs=1e-6)


@pytest.mark.parametrize(
    ("settings", "model", "overrides"),
    [
        (
            {"loss": "dr_grpo", "scale_rewards": "none", "beta": 0.5, "temperature": 1.4},
            {"architecture": "gemma2", "final_logit_softcapping": 0.3, "attention_dropout": 0.5},
            "launch.processes=1",
        ),
        sweep({"loss": "grpo", "mask_truncated": True}, {}, "zero.stage=2 zero.resident=auto train.packing=false"),
        sweep({"beta": 0.5, "mask_truncated": True}, {}, "zero.sequence_parallel=2 train.tiled_mlp=true"),
        sweep({"beta": 0.5}, {}, "zero.offload=all train.gradient_checkpointing=true"),
        sweep({"beta": 0.5}, {}, "launch.processes=1 train.compile=true"),
        sweep({}, {"architecture": "qwen3_moe"}, "zero.stage=1 zero.resident=auto train.router_aux_loss=0"),
    ],
)
def test_other_losses_and_settings_equal_trl(tmp_path, settings, model, overrides):
    base = grpo.save_model(tmp_path / "base", **model)
    job = jobs.forked(grpo.write_spec(tmp_path, base, grpo=settings), *overrides.split())

    # TRL leaves this dropout on, and would balance the experts.
    quiet = {"attention_dropout": 0.0} | ({"router_aux_loss_coef": 0.0} if "aux" in overrides else {})
    assert_equals_trl(tmp_path, job, grpo.save_model(tmp_path / "quiet", **model | quiet), settings, has_lora=False)


@pytest.mark.parametrize("targets", [["v_proj", "up_proj"], sweep(["v_proj", "lm_head"])])
def test_the_reference_has_the_adapter_that_training_starts_from(tmp_path, base, targets):
    """Against a plain pass. An adapted head can't work in chunks, so it takes the temperature in another way."""
    init = save_adapter(tmp_path / "init", base, target_modules=targets)
    settings = {"loss": "grpo", "beta": 0.5, "temperature": 0.6}
    spec = grpo.write_spec(tmp_path, base, 1, grpo.PROMPTS[:1], settings, {"steps": 2}, lora={"init": str(init)})
    job = jobs.forked(spec, "train.max_grad_norm=0")

    model = peft.PeftModel.from_pretrained(oracle.load(base), init, is_trainable=True)
    reference = oracle.load(init, base)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.SGD(trained, 0.1)
    prompt = tiny.tokenizer().apply_chat_template(grpo.PROMPTS[0]["prompt"], add_generation_prompt=True)["input_ids"]

    def log_probabilities(policy, ids):
        logits = policy(torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1]
        return (logits / 0.6).log_softmax(-1)[range(len(ids)), ids]

    for step, line in enumerate(job.metrics):
        group = grpo.completions(tmp_path)[step, 0]
        rewards = torch.tensor([sum(token % 2 for token in ids) / len(ids) - 0.1 * len(ids) for ids in group])
        loss = 0
        for ids, advantage in zip(group, (rewards - rewards.mean()) / (rewards.std() + 1e-4), strict=True):
            now = log_probabilities(model, ids)
            gap = log_probabilities(reference, ids).detach() - now
            loss += ((now - now.detach()).exp() * (0.5 * (gap.exp() - gap - 1) - advantage)).mean() / 4
        optimizer.zero_grad()
        loss.backward()
        norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in trained])
        assert (line["loss"], line["grad_norm"]) == pytest.approx((loss.item(), norm.item()), abs=1e-5, rel=1e-4)
        optimizer.step()
    assert job.column("kl")[0] == pytest.approx(0, abs=1e-8)
    assert job.column("kl")[1] > 1e-5
    with pytest.raises(UsageError, match="with no KL term there is no reference"):
        SpecFile(spec, ["grpo.beta=0", "train.reference=base"])


@pytest.mark.parametrize(
    ("model", "overrides"),
    [
        sweep({}, "lora.rank=3 model.quantize=int8 train.ema=0.5 lora.dropout=0.1 grpo.beta=0.1 export.merge=true"),
        sweep({}, "lora.rank=3 model.quantize=nf4 grpo.beta=0.1 train.learning_rate=1 launch.processes=1"),
        sweep({"architecture": "qwen3_moe"}, "train.router_aux_loss=0.1"),
        sweep({}, "train.precision=bf16 grpo.top_p=0.9 grpo.top_k=200 grpo.min_p=0.01"),
    ],
)
def test_it_trains_with_what_trl_lacks(tmp_path, model, overrides):
    spec = grpo.write_spec(tmp_path, grpo.save_model(tmp_path / "base", **model), eval={"prompts": ["red?"]})
    job = jobs.forked(spec, f"data.eval={tmp_path}/held.jsonl", *overrides.split())

    assert all(0 < norm < math.inf for norm in job.column("grad_norm"))
    assert job.summary["eval_reward"] != job.summary["eval_reward_before"]
    assert "beta" not in overrides or job.column("kl")[0] == pytest.approx(0, abs=1e-8)
    assert "aux" not in overrides or all(1.5 < loss < 4 for loss in job.column("aux_loss"))


FAILING = """
from pathlib import Path

def failing(number, trainer_state, completions):
    folder = Path(__file__).parent
    if number[0] >= 100 and (folder / "completions/1-3.json").exists() and not (folder / "mended").exists():
        raise KeyError("in the validation after step 2")
    return [None] * len(completions)
"""


@pytest.mark.parametrize("ema", [sweep(0.5)])
def test_steps_sample_with_the_weights_and_validations_with_their_ema(tmp_path, base, ema):
    """Also after a reward has failed while the EMA was in their place."""
    spec = validated_spec(tmp_path, base, 2, has_lora=False)
    (tmp_path / "failing.py").write_text(FAILING)
    written = yaml.safe_load(spec.read_text())
    written["grpo"]["rewards"].append(f"{tmp_path}/failing.py:failing")
    written["train"]["ema"] = ema
    spec.write_text(yaml.safe_dump(written))
    assert "in the validation after step 2" in str(jobs.failure(spec))
    (tmp_path / "mended").touch()
    job = jobs.forked(spec)

    theirs = grpo.trained_by_trl(tmp_path, oracle.load(base), **{IN_TRL.get(key, key): FULL[key] for key in FULL})
    assert job.summary["resumed_from"] == 2
    assert job.column("grad_norm") == pytest.approx(theirs.column("grad_norm"), abs=1e-5)
    assert not torch.allclose(oracle.logits(oracle.load(job.output / "model")), oracle.logits(theirs.model), atol=1e-3)
    _, after = run_evaluation(SpecFile(spec), [], tmp_path, None, Progress()).measures.values()
    assert after["reward"] == pytest.approx(job.summary["eval_reward"], abs=1e-6)


def with_no_room_to_sample(run):
    from zlaunch.training.loop import train_rank

    error = torch.OutOfMemoryError("CUDA out of memory")
    with mock.patch("zlaunch.tasks.language.sampling.model_sampler.ModelSampler.sample", side_effect=error):
        train_rank(run)


def test_memory_that_runs_out_in_a_validations_sampling_is_blamed_on_the_sampling(tmp_path, base):
    """A new run samples there first, and smaller micro-batches would not help it."""
    with pytest.raises(OutOfMemory) as failed:
        jobs.on_ranks(validated_spec(tmp_path, base, 1, has_lora=False), work=with_no_room_to_sample)
    assert failed.value.activity is Activity.GENERATION


@pytest.mark.parametrize("beta", [sweep(0.1)])
def test_a_validation_that_no_reward_applies_to_has_no_loss(tmp_path, base, beta):
    held = tiny.save_rows(tmp_path / "unscored.jsonl", [grpo.HELD_OUT[3]])
    spec = grpo.write_spec(tmp_path, base, 1, grpo={"beta": beta}, train={"steps": 1}, data_keys={"eval": str(held)})
    (line,) = jobs.forked(spec).metrics
    assert (line["eval_loss"], line["eval_no_signal"], "eval_kl" in line) == (None, 1, False)


@pytest.mark.gpu
@pytest.mark.parametrize("has_lora", [True, sweep(False)])
def test_on_every_gpu(tmp_path, base, has_lora):
    spec = validated_spec(tmp_path, base, "auto", has_lora)
    job = jobs.forked(spec, "launch.device=cuda", "zero.deepspeed=null", "train.precision=fp32")
    assert_equals_trl(tmp_path, job, base, WITH_LORA if has_lora else FULL, has_lora, 1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("overrides", [sweep("train.precision=fp16 zero.offload_activations=true zero.resident=true")])
def test_in_half_precision_on_every_gpu(tmp_path, base, overrides):
    spec = validated_spec(tmp_path, base, "auto", has_lora=True)
    settings = ["launch.device=cuda", "zero.deepspeed=null", "train.gradient_checkpointing=true", *overrides.split()]
    job = jobs.forked(spec, *settings)
    assert 0 < job.column("grad_norm")[-1] < math.inf


def test_equal_rewards_have_exactly_no_advantage():
    totals = torch.tensor([[0.1 + 0.2] * 3 + [math.nan], [1, 2, 3, math.nan]], dtype=torch.float64)
    for scale in ("group", "batch", "none"):
        assert advantages_of(totals, scale)[0].tolist() == [0] * 4
    assert advantages_of(totals, "group")[1].tolist() == pytest.approx([-1, 0, 1, 0], abs=1e-3)


SEEING = """
import json
from pathlib import Path

def seen(prompts, completions, trainer_state, log_extra, log_metric, **columns):
    folder = Path(__file__).parent
    if trainer_state.global_step == 5 and not (folder / "mended").exists():
        raise KeyError("no such test")
    with (folder / "seen.jsonl").open("a") as file:
        print(json.dumps({"prompts": prompts, "completions": completions} | columns), file=file)
    return [1.0] * len(prompts)
"""


def test_a_run_with_no_signal_changes_nothing_and_outlives_a_failing_reward(tmp_path, base):
    rows = [
        {"question": "Q", "gold": 0.5},
        {"messages": [{"role": "user", "content": "R"}, {"role": "assistant", "content": "A"}]},
    ]
    (tmp_path / "seeing.py").write_text(SEEING)
    settings = {"rewards": [f"{tmp_path}/seeing.py:seen"]}
    spec = grpo.write_spec(tmp_path, base, rows=rows, grpo=settings, train={"steps": 6})
    error = jobs.failure(spec)

    assert all(words in str(error) for words in ("seeing.py:seen", "prompts.jsonl:1", "no such test"))
    assert (tmp_path / "run/checkpoints/step-5").is_dir()
    assert "Steps 1 to 5 had nothing to learn from" in RunFolder(tmp_path / "run").events.read_text()
    (tmp_path / "mended").touch()
    job = jobs.forked(spec, "launch.processes=1")
    assert (job.summary["resumed_from"], job.column("grad_norm"), job.column("no_signal")) == (5, [0] * 6, [1] * 6)
    assert job.column("processed_tokens") == [2] * 6
    oracle.assert_same_weights(oracle.load(job.output / "model"), oracle.load(base), 0)

    text, chat = jobs.json_lines(tmp_path / "seen.jsonl")[-2:]
    decoded = [
        [
            tiny.tokenizer().decode([one for one in ids if one not in grpo.STOPS], skip_special_tokens=True)
            for ids in group
        ]
        for group in (text.pop("completion_ids"), chat.pop("completion_ids"))
    ]
    absent = dict.fromkeys(("question", "gold", "messages", "solution"), [None] * 4)
    assert text == absent | {"prompts": ["Q"] * 4, "completions": decoded[0], "question": ["Q"] * 4, "gold": [0.5] * 4}
    assert chat == absent | {
        "prompts": [rows[1]["messages"][:1]] * 4,
        "completions": [[{"role": "assistant", "content": one}] for one in decoded[1]],
        "messages": [rows[1]["messages"]] * 4,
        "solution": ["A"] * 4,
    }


@pytest.mark.parametrize("overrides", [sweep("grpo.conversational=true data.system=S")])
def test_the_best_step_is_that_of_the_highest_reward(tmp_path, base, overrides):
    """Its reward falls with each evaluation."""
    (tmp_path / "falling.py").write_text(
        "import itertools\n"
        "calls = itertools.count()\n"
        "def falling(prompts, completions, **_):\n"
        "    assert [turn['content'] for turn in prompts[0]] == ['S', 'Q'] and completions[0][0]['role']\n"
        "    return [100.0 - 10 * next(calls)] * len(prompts)\n"
    )
    spec = grpo.write_spec(
        tmp_path, base, 1, [{"prompt": "Q"}] * 2, {"rewards": [f"{tmp_path}/falling.py:falling"]}, data_keys={"eval": 1}
    )
    job = jobs.forked(
        spec, "train.steps=9", "eval.every=1", "eval.patience=2", "export.select=best", *overrides.split()
    )

    assert (job.column("eval_reward"), job.summary["exported_step"]) == ([80, 60, 40], 1)
    assert "since the validation reward no longer rose. The result is step 1, the best by validation reward" in job.out
    assert job.summary["warning"].startswith("The validation reward fell from 100.0000 before training to 80.0000")


def test_data_shows_prompts_and_counts_those_that_leave_no_room(tmp_path, base):
    rows = [{"prompt": "Q", "gold": 4.5, "completions": "hidden"}, {"prompt": "x" * 20}]
    spec = grpo.write_spec(tmp_path, base, rows=rows, data_keys={"max_length": 40})
    show_data(SpecFile(spec), None, False, out := io.StringIO(), notes := io.StringIO())

    assert "<|start|>user\nQ<|end|>\n<|start|>assistant\n" in out.getvalue()
    assert 'The rewards get: {"gold": 4.5}' in out.getvalue()
    assert "1 of 2 rows dropped, since their prompt leaves no room" in " ".join(notes.getvalue().split())


def test_a_column_that_an_argument_hides_is_told_and_serves_no_reward(tmp_path, base):
    spec = grpo.write_spec(tmp_path, base, rows=[grpo.PROMPTS[0] | {"completions": "7"}])
    assert "column `completions` does not reach the rewards" in " ".join(jobs.prepared(spec)[2].split())
    # Each completion would be its own right answer.
    with pytest.raises(UsageError, match="needs a column completions"):
        tasks.checked_task(spec, "grpo.rewards=[{function: final_answer, options: {column: completions}}]")


def test_a_checkpoint_knows_the_columns_and_a_plan_the_longest_completions(tmp_path, base):
    one, other = (
        tasks.checked_task(grpo.write_spec(tmp_path / kind, base, rows=[grpo.PROMPTS[0] | {"kind": kind}]))[0]
        for kind in ("plain", "tied")
    )
    assert one.identity()["data"] != other.identity()["data"]
    prompt = tiny.tokenizer().apply_chat_template(grpo.PROMPTS[0]["prompt"], add_generation_prompt=True)["input_ids"]
    assert (one.examples.sizes.tolist(), one.examples.copies) == ([len(prompt) + 9], 4)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.overflow=truncate", "data.overflow"),
        ("train.batch_tokens=100", "train.batch_tokens"),
        ("grpo.top_k=1", "all completions of a prompt are the same"),
        ("data.max_length=9", "must be over `grpo.max_new_tokens`"),
        ("data.max_length=12", "no prompt of .* leaves room for its completion within 12 tokens"),
        ("grpo.max_new_tokens=5000", "leaves room for its completion within 2048 tokens"),
        ("grpo.rewards=[final_answer]", "needs a column"),
    ],
)
def test_what_can_not_work_is_refused(tmp_path, base, override, message):
    with pytest.raises(UsageError, match=message):
        tasks.checked_task(grpo.write_spec(tmp_path, base), override)


def test_an_encoder_decoder_is_refused(tmp_path):
    transformers.T5Config(vocab_size=tiny.VOCABULARY).save_pretrained(tmp_path / "t5")
    (tmp_path / "t5/model.safetensors").touch()
    with pytest.raises(UsageError, match="needs a causal language model"):
        tasks.checked_task(grpo.write_spec(tmp_path, tmp_path / "t5"))


@pytest.mark.parametrize("overrides", [sweep("grpo.max_new_tokens=1500 grpo.generations=16 grpo.beta=0.1")])
def test_a_rehearsal_gives_the_rewards_their_columns(tmp_path, base, overrides):
    rows = [{"task": "Q" * n, "kind": "plain", "number": n, "gold": 2.5} for n in range(1, 9)]
    spec = grpo.write_spec(tmp_path, base, rows=rows, data_keys={"columns": {"task": "prompt"}, "eval": 2})
    with scratch_folder() as folder:
        screen = Screen(out := io.StringIO())
        rehearse_job(SpecFile(spec, overrides.split()), folder, screen, partial(jobs.fork_ranks, None))

    assert "to the weights of the uninterrupted run" in " ".join(out.getvalue().split())
    assert "grpo.max_new_tokens=8" in out.getvalue()
    assert {len(group) for group in grpo.completions(tmp_path).values()} == {4}
