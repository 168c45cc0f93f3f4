"""`task: kto` against TRL's own trainer, and against a plain loop where TRL's would differ."""

import json
from copy import deepcopy
from functools import partial

import datasets
import numpy as np
import pytest
import torch
import trl
from PIL import Image
from transformers import AutoProcessor

from tests.support import jobs, launchers, oracle, templates, tiny, trl_oracle, vision
from tests.support.sweeps import sweep
from tests.support.tasks import checked_task
from tests.training.test_compile import COMPILE, seen_in, watching
from zlaunch.data.batches import Examples
from zlaunch.data.text.encode import RowEncoder
from zlaunch.data.text.unpaired import UNPAIRED_ROWS
from zlaunch.errors import UsageError
from zlaunch.generate.runner import LocalRunner
from zlaunch.plan.workload import Workload
from zlaunch.tasks.language.mismatched import mismatched

ROWS = [
    {"prompt": f"{number} {row['prompt']}", "completion": row["completion"], "label": number not in (2, 3, 9, 12)}
    for number, row in enumerate(tiny.rows(16))
]
TRAINING, HELD_OUT = ROWS[:10], ROWS[10:]
ALONE = LocalRunner(torch.device("cpu"))
LONGEST = max(len(row["prompt"] + row["completion"]) for row in ROWS) + 2  # Some mismatched rows are longer.
WEIGHTS = {"beta": 0.3, "desirable_weight": 1.2, "undesirable_weight": 0.7}
MEASURES = {
    "loss": "loss",
    "kl": "kl",
    "reward_chosen": "rewards/chosen",
    "reward_rejected": "rewards/rejected",
    "reward_margin": "rewards/margins",
}


@pytest.fixture(scope="module")
def by_trl(tmp_path_factory, llama):
    """TRL's run, and the file of its rows, in the order into which it has shuffled them."""
    runs = {}

    def run(has_lora):
        if has_lora not in runs:
            folder, model = tmp_path_factory.mktemp("trl"), oracle.load(llama)
            model = trl_oracle.with_lora(model) if has_lora else model
            others = {"ref_model": None if has_lora else oracle.load(llama)}
            others["eval_dataset"] = datasets.Dataset.from_list(HELD_OUT)
            settings = WEIGHTS | {"num_train_epochs": 2, "max_length": LONGEST, "per_device_eval_batch_size": 4}
            trained = trl_oracle.train(trl.KTOTrainer, trl.KTOConfig, folder, model, TRAINING, others, **settings)
            rows = trained.trainer.train_dataset.select_columns(list(ROWS[0])).to_list()
            runs[has_lora] = trained, tiny.save_rows(folder / "rows.jsonl", rows)
        return runs[has_lora]

    return run


def spec_like_trls(folder, base, data, has_lora, **sections):
    held_out = str(tiny.save_rows(folder / "held.jsonl", HELD_OUT))
    return jobs.write_spec(
        folder,
        base,
        data,
        task="kto",
        lora={"rank": 3} if has_lora else None,
        train=WEIGHTS | {"epochs": 2, "precision": "fp32"},
        data_keys={"eval": held_out, "max_length": LONGEST, "template": False},
        eval={"max_new_tokens": 2},
        **sections,
    )


def near(values, tolerance):
    return [None if value is None else pytest.approx(value, abs=tolerance, rel=tolerance) for value in values]


def assert_equals_trl(job, trained, tolerance=1e-5):
    for ours, theirs in (MEASURES | {"grad_norm": "grad_norm"}).items():
        allowed = max(tolerance, 5e-5) if ours == "kl" else tolerance  # fp32 rounds each of TRL's two sums by 1e-5.
        assert job.column(ours) == near(trained.column(theirs), allowed), ours
    assert job.summary["eval_loss"] == pytest.approx(trained.trainer.evaluate()["eval_loss"], abs=tolerance)


@pytest.mark.parametrize("has_lora", [False, sweep(True)])
def test_it_equals_trl_on_one_rank_and_on_three_with_a_resume(tmp_path, llama, by_trl, has_lora):
    trained, data = by_trl(has_lora)
    assert None in trained.column("rewards/rejected"), "a step must lack a kind"
    assert 0 in trained.column("kl") and max(trained.column("kl")) > 0.01
    spec = spec_like_trls(tmp_path, llama, data, has_lora)
    one = jobs.forked(spec, "launch.processes=1", f"output={tmp_path / 'one'}")
    on_three = ["launch.processes=3", "train.micro_batch_size=1", "train.packing=false"]
    jobs.forked(spec, *on_three, "train.epochs=1")
    three = jobs.forked(spec, *on_three)

    assert_equals_trl(one, trained)
    assert (three.summary["resumed_from"], three.column("examples")) == (3, [4, 4, 2] * 2)
    for name in (*MEASURES, "grad_norm"):
        assert three.column(name) == near(one.column(name), 1e-5), name
    held_out = [f"eval_{name}" for name in MEASURES]
    assert [three.summary[name] for name in held_out] == near([one.summary[name] for name in held_out], 1e-5)
    result = oracle.load(three.output / "model", has_lora and llama)
    torch.testing.assert_close(oracle.logits(result), oracle.logits(trained.model), atol=1e-4, rtol=0)
    with pytest.raises(UsageError, match=r"`train\.desirable_weight` was 1\.2"):
        jobs.prepared(spec, "train.epochs=3", "train.desirable_weight=1")

    report = json.loads(launchers.zlaunch("eval", spec, three.output, "--json", cwd=tmp_path).stdout)
    assert [report[name] for name in MEASURES] == pytest.approx([three.summary[name] for name in held_out], abs=1e-4)
    good = [row for row in HELD_OUT if row["label"]]
    assert [line["expected"] for line in jobs.json_lines(tmp_path / report["answers"])] == [
        r["completion"] for r in good
    ]
    with torch.no_grad():
        gains = [oracle.mean_loss(one, tiny.tokenizer(), good) for one in (oracle.load(llama), trained.model)]
    tokens = sum(len(row["completion"]) + 1 for row in good)
    assert report["reward_chosen"] == pytest.approx(0.3 * float(gains[0] - gains[1]) * tokens / len(good), abs=1e-4)


@pytest.mark.parametrize(
    ("has_lora", "settings"),
    [
        (True, "launch.processes=3 train.gradient_checkpointing=true"),
        sweep(False, "launch.processes=2 zero.sequence_parallel=2"),
        sweep(True, "launch.processes=4 zero.sequence_parallel=2 train.micro_batch_size=1"),
        sweep(False, "zero.offload=all train.tiled_mlp=true"),
        sweep(False, "zero.stage=2 zero.resident=auto"),
        sweep(True, "zero.stage=1 zero.resident=auto"),
        sweep(False, "zero.deepspeed=null zero.resident=0.5"),
    ],
)
def test_no_way_of_running_changes_the_result(tmp_path, llama, by_trl, has_lora, settings):
    trained, data = by_trl(has_lora)
    assert_equals_trl(jobs.forked(spec_like_trls(tmp_path, llama, data, has_lora), *settings.split()), trained)


@pytest.mark.sweep
def test_compiled_blocks_take_turns_with_the_passes_that_are_not(tmp_path, llama, by_trl):
    trained, data = by_trl(has_lora=True)
    spec = spec_like_trls(tmp_path, llama, data, has_lora=True)
    job = jobs.forked(spec, "launch.processes=1", COMPILE, work=partial(watching, "aot_eager"))
    assert_equals_trl(job, trained)
    assert seen_in(job)["graphs"]


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("llama", "lora.init={init} train.ema=0.5"),
        ("llama", "lora.rank=3 model.quantize=int8 train.batch_tokens=90"),
        ("mixtral", "train.router_aux_loss=0.1 train.batch_size=1"),
    ],
)
def test_the_model_starts_as_its_reference_and_learns(tmp_path, architecture, settings):
    base = tiny.save_model(tmp_path / "base", architecture)
    trl_oracle.with_lora(oracle.load(base), init_lora_weights=False).save_pretrained(tmp_path / "init")
    data, again = (tiny.save_rows(tmp_path / name, TRAINING) for name in ("rows.jsonl", "again.jsonl"))
    spec = jobs.write_spec(
        tmp_path, base, data, 1, task="kto", data_keys={"eval": str(again)}, eval={"max_new_tokens": 2}
    )
    job = jobs.forked(spec, *settings.format(init=tmp_path / "init").split())

    assert [job.metrics[0][name] for name in ("loss", "kl", "reward_chosen")] == pytest.approx([0.5, 0, 0], abs=1e-5)
    assert job.summary["eval_reward_margin"] > 0.001 and sum(job.column("examples")) == len(TRAINING)


@pytest.mark.sweep
def test_pairs_are_rehearsed(tmp_path, llama):
    pairs = [{"prompt": row["prompt"], "chosen": row["completion"], "rejected": " no"} for row in ROWS]
    spec = jobs.write_spec(tmp_path, llama, tiny.save_rows(tmp_path / "rows.jsonl", pairs), task="kto")
    done = launchers.zlaunch("rehearse", spec, "data.eval=2", cwd=tmp_path)
    assert done.returncode == 0, done.stderr


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("has_lora", "settings", "tolerance"),
    [
        (False, "train.precision=fp32", 1e-5),
        sweep(True, "train.precision=fp16 zero.offload_activations=true train.gradient_checkpointing=true", 0.1),
    ],
)
def test_on_every_gpu(tmp_path, llama, by_trl, has_lora, settings, tolerance):
    trained, data = by_trl(has_lora)
    spec = spec_like_trls(tmp_path, llama, data, has_lora, launch={"device": "cuda", "processes": "auto"})
    assert_equals_trl(jobs.forked(spec, "zero.deepspeed=null", *settings.split()), trained, tolerance)


@pytest.mark.parametrize("architecture", ["llava", sweep("idefics3"), sweep("gemma3")])
def test_a_prompt_takes_its_images_to_the_answer_of_another(tmp_path, architecture):
    base = vision.save_model(tmp_path / "base", architecture)
    _, chats = vision.save_rows(tmp_path)
    rows = [
        chat | {"label": label} for chat, label in zip(chats[:2] + chats[-2:], [True, True, False, True], strict=True)
    ]
    data = tiny.save_rows(tmp_path / "labelled.jsonl", rows)
    train = {"steps": 3, "max_grad_norm": 0, "micro_batch_size": 1}
    job = jobs.forked(jobs.write_spec(tmp_path, base, data, 3, task="kto", train=train))

    model, reference, processor = vision.load(base), vision.load(base), AutoProcessor.from_pretrained(base)

    def log_ratio(asking, answering):
        messages, files = deepcopy(asking["messages"][:-1]), iter(asking.get("images", []))
        for part in (part for message in messages for part in message["content"] if part["type"] == "image"):
            part["image"] = Image.open(tmp_path / next(files))
        options = {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
        start = processor.apply_chat_template(messages, add_generation_prompt=True, **options).input_ids.shape[1]
        inputs = processor.apply_chat_template(messages + answering["messages"][-1:], **options)
        ours, theirs = (
            torch.nn.functional.cross_entropy(
                one(**inputs).logits[0, start - 1 : -2], inputs.input_ids[0, start:-1], reduction="sum"
            )
            for one in (model, reference)
        )
        return theirs.detach() - ours

    optimizer = torch.optim.SGD(list({*model.get_decoder().parameters(), *model.lm_head.parameters()}), lr=0.1)
    for line in job.metrics:
        kl = max(0, sum(log_ratio(row, rows[n - 1]).item() for n, row in enumerate(rows)) / 4)
        loss = sum(1 - torch.sigmoid((0.1 if row["label"] else -0.1) * (log_ratio(row, row) - kl)) for row in rows) / 4
        assert (line["loss"], line["kl"]) == pytest.approx((loss.item(), kl), abs=1e-4)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    assert kl > 0.01


def met(rows, step, max_length=100):
    """The texts on which the KL term of a step of these rows is taken."""
    encoder = RowEncoder(tiny.tokenizer("{% for m in messages %}{{ m.content }}<|end|>{% endfor %}"), max_length)
    records = [record for row in rows for record in templates.records(row, encoder, UNPAIRED_ROWS)]

    def load(wanted, _step):
        return {name: [records[number].get(name) for number in wanted] for name in records[0]}

    ones = np.ones(len(records), int)
    pairs = mismatched(Examples(load, ones, ones), np.array(step), max_length, ALONE)
    loaded = pairs.load(list(range(len(pairs))), 0)
    assert pairs.sizes.tolist() == list(map(len, loaded["tokens"]))
    joined = (
        {"tokens": tokens, "trained": trained}
        for tokens, trained in zip(loaded["tokens"], loaded["trained"], strict=True)
    )
    return [templates.marked(record, tiny.tokenizer()).replace("<|end|>", ".") for record in joined]


def labelled(*texts):
    return [{"prompt": text[0], "completion": text[1:], "label": True} for text in texts]


@pytest.mark.parametrize(
    ("rows", "step", "expected"),
    [
        (labelled("a1", "b2", "c3"), [0, 1, 2], "a.«3.» b.«1.» c.«2.»"),
        (
            [{"prompt": q, "chosen": f"{q}+", "rejected": f"{q}-"} for q in "ab"],
            [0, 1, 2, 3],
            "a.«b+.» a.«b-.» b.«a+.» b.«a-.»",
        ),
        (labelled("a1", "a2", "a3", "b4"), [0, 1, 2, 3], "a.«4.» b.«3.»"),
        (labelled("a1", "b2", "c3", "d4"), [3], "d.«2.»"),
        (labelled("a1", "a2", "b3", "b4"), [0, 1], "a.«3.» a.«4.»"),
        (labelled("a1", "b2", "a3", "b4"), [0], "a.«4.»"),  # TRL unpairs so: all good answers, and then all bad ones.
        (labelled("a1", "a2", "a3", "b4"), [0, 1], "a.«4.» a.«4.»"),
    ],
)
def test_a_prompt_never_meets_its_own_answer(rows, step, expected):
    assert met(rows, step) == expected.split()


def test_an_answer_of_several_turns_moves_whole_and_is_cut_at_the_length():
    turns = [
        {"role": role, "content": text} for role, text in zip(["assistant", "user", "assistant"], "1q2", strict=True)
    ]
    rows = [{"prompt": "a", "completion": turns, "label": True}, {"prompt": "bbb", "completion": "3", "label": False}]
    assert met(rows, [0, 1]) == ["a.«3.»", "bbb.«1.»q.«2.»"]
    assert met(rows, [0, 1], max_length=9) == ["a.«3.»", "bbb.«1.»q.«2»"]


def test_held_out_rows_that_are_sorted_by_label_are_mixed(tmp_path, llama):
    rows = [{"prompt": f"Q{number}", "completion": "A", "label": number < 16} for number in range(32)]
    data, held_out = (tiny.save_rows(tmp_path / name, rows) for name in ("rows.jsonl", "held.jsonl"))
    spec = jobs.write_spec(tmp_path, llama, data, task="kto", data_keys={"eval": str(held_out), "shuffle": True})
    task, _ = checked_task(spec, "train.batch_size=16")
    task.rollout = lambda rows, _step, _runner: rows

    first, second = task.validation_rollouts(ALONE)
    assert sorted([*first, *second]) == list(range(32))
    assert 4 <= np.count_nonzero(first < 16) <= 12


def test_the_plan_counts_a_mismatched_row_that_is_longer_than_any_row(tmp_path, llama):
    rows = [
        {"prompt": "a" * 200, "completion": "b", "label": True},
        {"prompt": "a", "completion": "b" * 200, "label": False},
    ]
    task, _ = checked_task(jobs.write_spec(tmp_path, llama, tiny.save_rows(tmp_path / "rows.jsonl", rows), task="kto"))
    longest = mismatched(task.examples, np.arange(2), 10**6, ALONE).sizes.max()
    assert Workload.of(task).longest_validation >= longest > 400
    assert task.activations.evaluation
