"""`task: dpo` with images, against TRL's trainer, and the layouts of its data."""

import functools
import json

import datasets
import pytest
import torch
import trl
from PIL import Image
from transformers import AutoProcessor

from tests.support import jobs, launchers, oracle, tasks, tiny, trl_oracle, vision
from tests.support.sweeps import sweep
from tests.training.test_compile import COMPILE, seen_in, watching
from zlaunch.errors import UsageError

EVERYTHING = ["language_model", "projector", "vision_tower"]
ON_GPUS = "launch.device=cuda launch.processes=auto zero.deepspeed=null"


def turn(role, *parts):
    """As trl-lib/rlaif-v stores one. None stands for an image."""
    return {"role": role, "content": [{"type": "text" if part else "image", "text": part} for part in parts]}


def pair(question, chosen, rejected, *images):
    answers = {"chosen": [turn("assistant", chosen)], "rejected": [turn("assistant", rejected)]}
    return {"prompt": [turn("user", *question)], "images": [f"{name}.png" for name in images]} | answers


# The first step has images on one rank of three, and the second has none on any.
PAIRS = [
    pair(["Are", None, "and", None, "alike?"], "no", "they are", "a", "b"),
    *(pair([row["prompt"]], row["completion"].strip(), "no") for row in tiny.rows(6)),
    pair([None, "What?"], "a fox", "hen", "c"),
    pair([None, "Who?"], "me", "not you", "b"),
]


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    @functools.cache
    def saved(architecture):
        """Unlike the stock processor, TRL adds no BOS. It would also train the line break after an answer's end."""
        folder = vision.save_model(tmp_path_factory.mktemp(architecture), architecture)
        template = folder / "chat_template.jinja"
        template.write_text("{{ bos_token }}" + template.read_text().replace("<|end|>\n", "<|end|>"))
        return folder

    return saved


@pytest.fixture
def pairs(tmp_path):
    (folder := tmp_path / "data").mkdir()
    vision.save_rows(folder)
    return tiny.save_rows(folder / "pairs.jsonl", PAIRS)


def opened(folder, rows):
    return [row | {"images": [Image.open(folder / name) for name in row["images"]]} for row in rows]


@pytest.mark.parametrize(
    ("architecture", "lora", "components", "processor", "settings"),
    [
        ("llava", None, EVERYTHING, {}, "launch.processes=3 train.gradient_checkpointing=true"),
        ("gemma3", None, None, {}, "launch.processes=1"),
        sweep("idefics3", {"rank": 3}, EVERYTHING, {"do_image_splitting": False}, "launch.processes=3"),
        sweep("idefics3", None, ["projector"], {}, "launch.processes=2"),
        pytest.param("gemma3", None, None, {}, ON_GPUS, marks=pytest.mark.gpu),
    ],
)
def test_it_equals_trl_with_text_pairs_mixed_in(
    tmp_path, model_of, pairs, architecture, lora, components, processor, settings
):
    base = model_of(architecture)
    train = {"batch_size": 3, "beta": 0.3, "components": components, "precision": "fp32"}
    answering = {"max_new_tokens": 3, "report_rows": len(PAIRS)}
    validation = {"eval": str(tiny.save_rows(pairs.with_stem("held"), PAIRS))}
    keys = {"model_keys": {"processor": processor}, "data_keys": validation, "eval": answering}
    job = jobs.forked(
        jobs.write_spec(tmp_path, base, pairs, task="dpo", lora=lora, train=train, **keys), *settings.split()
    )

    model = trl_oracle.with_lora(vision.load(base)) if lora else vision.load(base)
    if components != EVERYTHING:
        for name, parameter in model.named_parameters():
            parameter.requires_grad_("connector" in name if components else "language_model" in name)
        model.enable_input_require_grads()  # A pair with no image may reach nothing that trains.
    stock = AutoProcessor.from_pretrained(base, **processor)
    arguments = {"processing_class": stock, "ref_model": None if lora else vision.load(base)}
    one_by_one = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 3, "max_steps": 3, "beta": 0.3}
    rows = opened(pairs.parent, PAIRS)
    expected = trl_oracle.train(trl.DPOTrainer, trl.DPOConfig, tmp_path / "trl", model, rows, arguments, **one_by_one)
    for ours, theirs in [("loss", "loss"), ("grad_norm", "grad_norm"), ("reward_chosen", "rewards/chosen")]:
        assert job.column(ours) == pytest.approx(expected.column(theirs), rel=1e-5, abs=1e-5), ours
    if lora:
        return
    oracle.assert_same_weights(vision.load(job.output / "model"), expected.model)
    after = job.output / "logs/answers-after.json"
    answers = {line["where"][-1]: line for line in json.loads(after.read_text())["rows"]}
    for number in (1, 8):
        row = rows[number - 1]
        text = stock.apply_chat_template(row["prompt"], add_generation_prompt=True)
        inputs = stock(text=[text], images=[row["images"]], add_special_tokens=False, return_tensors="pt")
        new = expected.model.generate(**inputs, max_new_tokens=3, do_sample=False)[0, inputs.input_ids.shape[1] :]
        answer = answers[str(number)]
        assert (answer["expected"], answer["generated"]) == (row["chosen"][0]["content"][0]["text"], stock.decode(new))


@pytest.mark.sweep
@pytest.mark.parametrize("loss", ["sigmoid", "orpo"])
def test_compiling_changes_nothing(tmp_path, model_of, pairs, loss):
    train = {"loss": loss, "batch_size": 3, "components": EVERYTHING}
    spec = jobs.write_spec(tmp_path, model_of("llava"), pairs, 1, task="dpo", train=train)
    plain = jobs.forked(spec, f"output={tmp_path / 'plain'}")
    job = jobs.forked(spec, COMPILE, work=functools.partial(watching, "aot_eager"))

    for name in ("loss", "grad_norm"):
        assert job.column(name) == pytest.approx(plain.column(name), rel=1e-5), name
    assert seen_in(job)["graphs"]


def test_orpo_trains_only_the_prompts_that_have_no_image(tmp_path, model_of, pairs):
    base = model_of("llava")
    train = {"loss": "orpo", "batch_size": 2, "steps": 1}
    job = jobs.forked(jobs.write_spec(tmp_path, base, pairs, 1, task="dpo", train=train))

    model, processor = vision.load(base), AutoProcessor.from_pretrained(base)
    losses = []
    for row in opened(pairs.parent, PAIRS[:2]):
        text = processor.apply_chat_template(row["prompt"] + row["chosen"])
        inputs = processor(text=[text], images=row["images"] or None, add_special_tokens=False, return_tensors="pt")
        logits = model(**inputs).logits[0, :-1]
        each = torch.nn.functional.cross_entropy(logits, inputs.input_ids[0, 1:], reduction="none")
        losses.append(each[-len("no.") :] if row["images"] else each)  # a token for each byte, and the end
    assert job.column("sft_loss") == pytest.approx([torch.cat(losses).mean().item()], rel=1e-5)


def test_the_plan_traces_the_tower_on_both_sides_images(tmp_path, model_of, pairs):
    spec = jobs.write_spec(tmp_path, model_of("gemma3"), pairs, task="dpo")
    frozen, trained = (
        tasks.checked_task(spec, f"train.components={parts}")[0].activations
        for parts in ("language_model", ",".join(EVERYTHING))
    )
    assert not (frozen.guessed or trained.guessed)
    assert trained.kept > frozen.kept


@pytest.mark.sweep
def test_zlaunch_data_shows_the_images_on_both_sides(tmp_path, model_of, pairs):
    spec = jobs.write_spec(tmp_path, model_of("llava"), pairs, task="dpo")
    shown = launchers.zlaunch("data", spec, "--rows", "8").stdout

    chosen, rejected = shown.split("(rejected)")
    assert "[[a fox<|end|>]]" in chosen
    assert "[[hen<|end|>]]" in rejected
    assert chosen.count("<image>") == rejected.count("<image>") > 0


def identity(spec, *overrides):
    return json.loads(jobs.prepared(spec, *overrides)[0].record.read_text())["identity"]["data"]


def test_every_layout_gives_the_same_pair(tmp_path, model_of, pairs):
    folder = pairs.parent
    trls = pair([None, "Q"], "A", "B", "a")
    asked = {"role": "user", "content": "<image>Q"}
    good, bad = ({"role": "assistant", "content": text} for text in "AB")
    rows = [
        trls,
        {"Question": "Q", "chosen": "A", "rejected": "B", "Image": "a.png"},
        {"prompt": [{"role": "user", "content": "Q"}], "chosen": [good], "rejected": [bad], "image": "a.png"},
        {"chosen": [asked, good], "rejected": [asked, bad], "images": ["a.png"]},
        {"messages": [asked, good], "rejected_response": "B", "images": ["a.png"]},
        {"instruction": "<image>Q", "chosen": "A", "rejected": "B", "images": ["a.png"]},
        {
            "conversations": [{"from": "human", "value": "<image>Q"}],
            "chosen": {"from": "gpt", "value": "A"},
            "rejected": {"from": "gpt", "value": "B"},
            "images": ["a.png"],
        },
    ]
    files = [tiny.save_rows(folder / f"{number}.jsonl", [row]) for number, row in enumerate(rows)]
    table = datasets.Dataset.from_list([trls | {"images": [{"bytes": (folder / "a.png").read_bytes(), "path": None}]}])
    table.to_parquet(folder / "table.parquet")
    other = tiny.save_rows(folder / "other.jsonl", [trls | {"images": ["b.png"]}])
    spec = jobs.write_spec(tmp_path, model_of("llava"), other, task="dpo")

    (digest,) = {identity(spec, f"data={file}") for file in (*files, folder / "table.parquet")}
    assert digest != identity(spec)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "Q", "rejected_images": ["b.png"]}, "both sides of a pair see the same images"),
        ({"chosen": "A fox", "rejected": "A hen"}, "has images, and no question"),
        ({"prompt": [{"role": "user", "content": "<image>Q"}], "rejected": "<image>"}, "mark 2 places for an image"),
    ],
)
def test_an_image_that_has_no_place_is_refused(tmp_path, model_of, pairs, row, message):
    data = tiny.save_rows(pairs, [{"chosen": "A", "rejected": "B", "image": "a.png"} | row])
    with pytest.raises(UsageError, match=message):
        jobs.prepared(jobs.write_spec(tmp_path, model_of("llava"), data, task="dpo"))
