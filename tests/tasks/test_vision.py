"""Vision-language `sft`, against a plain loop over the stock processor."""

import functools
import json
import shutil

import datasets
import peft
import pytest
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor, Qwen2VLConfig
from transformers.utils import is_torchvision_available

from tests.support import jobs, oracle, tiny, vision
from tests.support.files import tensors_in
from tests.support.rescue import exported
from zlaunch.errors import UsageError
from zlaunch.tasks.language.model import Towers

TRAIN = {"batch_size": 3, "max_grad_norm": 0}
EVERYTHING = ["language_model", "projector", "vision_tower"]


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    return functools.cache(lambda name: vision.save_model(tmp_path_factory.mktemp(name), name))


@pytest.fixture
def seen(tmp_path):
    (folder := tmp_path / "data").mkdir()
    return vision.save_rows(folder)


def identity(spec, *overrides):
    return json.loads(jobs.prepared(spec, *overrides)[0].record.read_text())["identity"]["data"]


@pytest.mark.parametrize(
    ("architecture", "ranks", "components", "trains"),
    [
        ("llava", 3, EVERYTHING, ""),
        ("idefics3", 2, ["projector"], "connector"),
        ("gemma3", 1, None, ("language_model", "lm_head")),
    ],
)
def test_a_full_fine_tune_with_text_rows_mixed_in_equals_the_plain_loop(
    tmp_path, model_of, seen, architecture, ranks, components, trains
):
    """A rank with no image must not skip the vision tower."""
    base, (data, rows) = model_of(architecture), seen
    train = TRAIN | {"components": components, "gradient_checkpointing": ranks == 3}
    job = jobs.forked(
        jobs.write_spec(tmp_path, base, data, ranks, train=train, eval={"prompts": "Hi", "max_new_tokens": 2})
    )

    expected = vision.load(base)
    for name, parameter in expected.named_parameters():
        parameter.requires_grad_(name.removeprefix("model.").startswith(trains))
    assert job.column("loss") == pytest.approx(vision.train(expected, base, data.parent, rows), rel=1e-5)
    oracle.assert_same_weights(vision.load(job.output / "model"), expected)
    assert tensors_in(job.output / "model").keys() == tensors_in(base).keys()
    for file in base.glob("*.j*"):
        assert (
            file.name == "generation_config.json"
            or file.read_bytes() == (job.output / "model" / file.name).read_bytes()
        )


@pytest.mark.parametrize(
    ("architecture", "keys", "settings", "processor"),
    [
        ("llava", {"lora": {"also_train": "projector", "targets": "q_proj"}},
         {"target_modules": r".*language_model.*q_proj", "modules_to_save": ["multi_modal_projector"]}, {}),
        ("idefics3", {"train": TRAIN | {"components": EVERYTHING}}, {"target_modules": "all-linear"},
         {"do_image_splitting": False}),
    ],
)  # fmt: skip
def test_a_lora_equals_pefts_and_its_results_load(tmp_path, model_of, seen, architecture, keys, settings, processor):
    base, (data, rows) = model_of(architecture), seen
    keys = {"lora": {}, "train": TRAIN, "export": {"merge": True}, "model_keys": {"processor": processor}} | keys
    job = jobs.forked(jobs.write_spec(tmp_path, base, data, **keys))

    expected = vision.load(base)
    torch.manual_seed(0)
    expected = peft.get_peft_model(expected, peft.LoraConfig(r=16, lora_alpha=32, **settings))
    assert job.column("loss") == pytest.approx(vision.train(expected, base, data.parent, rows, **processor), rel=1e-5)
    exec(job.summary["results"][0]["python"], scope := {})
    oracle.assert_same_weights(scope["model"], expected)
    wanted = AutoProcessor.from_pretrained(base, **processor)
    assert scope["processor"].to_dict() == wanted.to_dict()
    expected = expected.merge_and_unload()
    for merged in (job.output / "merged", exported(job.output / "checkpoints/step-3", tmp_path / "again", merge=True)):
        oracle.assert_same_weights(vision.load(merged), expected)
        assert tensors_in(merged).keys() == tensors_in(base).keys()
        assert AutoProcessor.from_pretrained(merged).to_dict() == wanted.to_dict()


def test_every_layout_gives_the_same_examples(tmp_path, model_of, seen):
    folder = seen[0].parent
    answer = {"role": "assistant", "content": "red"}
    parts = {"messages": [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Q"}]}, answer]}
    rows = [
        parts | {"images": ["a.png"]},
        {"messages": [{"role": "user", "content": "<image>Q"}, answer], "image": str(folder / "a.png")},
        {
            "conversations": [{"from": "human", "value": "<image>Q"}, {"from": "gpt", "value": "red"}],
            "Images": ["a.png"],
        },
        {"instruction": "Q", "output": "red", "image": "a.png"},
    ]
    files = [tiny.save_rows(folder / f"{number}.jsonl", [row]) for number, row in enumerate(rows)]
    (folder / "table.csv").write_text('prompt;completion;images\r\nQ;red;"[""a.png""]"\r\n', encoding="utf-8-sig")
    table = datasets.Dataset.from_list([{"prompt": "Q", "completion": "red", "images": [Image.open(folder / "a.png")]}])
    table = table.map(lambda _: {"images": [{"bytes": (folder / "a.png").read_bytes(), "path": None}]})
    table.to_parquet(folder / "table.parquet")
    table.save_to_disk(folder / "saved")
    spec = jobs.write_spec(tmp_path, model_of("llava"), files[0])

    others = [*files[1:], folder / "table.csv", folder / "table.parquet", folder / "saved"]
    assert {identity(spec, f"data={file}") for file in others} == {before := identity(spec)}
    shutil.copy(folder / "b.png", folder / "a.png")
    assert identity(spec) != before


def test_beside_images_a_prompt_without_one_is_a_chat_too(tmp_path, model_of, seen):
    with_image = {"prompt": "Q", "completion": "A", "image": "a.png"}
    plain = tiny.save_rows(seen[0], [with_image, {"prompt": "Q", "completion": "A"}])
    chat = tiny.save_rows(plain.with_stem("chat"), [with_image, {"instruction": "Q", "output": "A"}])
    spec = jobs.write_spec(tmp_path, model_of("llava"), plain)
    assert identity(spec) == identity(spec, f"data={chat}")


def test_new_tokens_keep_the_template_of_older_files(tmp_path, model_of, seen):
    base = shutil.copytree(model_of("llava"), tmp_path / "base")
    template = (base / "chat_template.jinja").read_text()
    (base / "chat_template.jinja").unlink()
    (base / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    keys = {"add_tokens": ["fox", "hen", "r"]}
    result = jobs.forked(jobs.write_spec(tmp_path, base, seen[0], 1, model_keys=keys)).output / "model"

    processor = AutoProcessor.from_pretrained(result)
    assert processor.chat_template == template
    assert processor.tokenizer.get_added_vocab().keys() & set(keys["add_tokens"]) == {"fox", "hen"}
    assert vision.load(result).get_input_embeddings().num_embeddings == len(processor.tokenizer)


def test_template_options_become_the_processors_defaults(tmp_path, model_of, seen):
    base = shutil.copytree(model_of("llava"), tmp_path / "base")
    template = (
        "{% if terse %}<|start|>system\nBe terse.<|end|>\n{% endif %}" + (base / "chat_template.jinja").read_text()
    )
    (base / "chat_template.jinja").unlink()
    (base / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    keys = {"model_keys": {"template_options": {"terse": True}}, "lora": {"rank": 2}, "train": {"steps": 1}}
    job = jobs.forked(jobs.write_spec(tmp_path, base, seen[0], 1, **keys))

    chat = [{"role": "user", "content": [{"type": "text", "text": "Q"}]}]
    for result in (job.output / "model", exported(job.output / "checkpoints/step-1", tmp_path / "again", merge=True)):
        processor = AutoProcessor.from_pretrained(result)
        assert "Be terse." in processor.apply_chat_template(chat)
        assert "Be terse." not in processor.apply_chat_template(chat, terse=False)


def test_a_projector_within_the_tower_is_a_part_of_its_own():
    with torch.device("meta"):
        model = AutoModelForImageTextToText.from_config(Qwen2VLConfig())
    Towers(model, has_images=True).freeze_all_but(["projector"])
    assert {name.split(".")[2] for name, weight in model.named_parameters() if weight.requires_grad} == {"merger"}


def test_a_part_that_the_lora_misses_is_refused(tmp_path, model_of, seen):
    spec = jobs.write_spec(tmp_path, model_of("gemma3"), seen[0], lora={}, train={"components": EVERYTHING})
    with pytest.raises(UsageError, match="no layer in the projector"):
        jobs.prepared(spec)


def test_a_template_for_text_alone_gets_the_images_token(tmp_path, model_of, seen):
    (tmp_path / "chatml.jinja").write_text(tiny.CHATML)
    spec = jobs.write_spec(tmp_path, model_of("llava"), seen[0])
    assert identity(spec, f"model.chat_template={tmp_path / 'chatml.jinja'}") == identity(spec)


def test_text_is_cut_and_images_never_are(tmp_path, model_of, seen):
    """Truncation must not cut an image's tokens."""
    row = {"prompt": "Q", "completion": "red " * 20, "image": "a.png"}
    spec = jobs.write_spec(tmp_path, model_of("gemma3"), tiny.save_rows(seen[0], [row, row]), 1)

    with pytest.raises(UsageError, match=r"rows\.jsonl:1: its images reach to token 17, and data\.max_length is 15"):
        jobs.prepared(spec, "data.max_length=15")
    job = jobs.forked(spec, "data.max_length=40")
    assert job.summary["examples"]["truncated"] == 2
    assert job.column("tokens") == [2 * (40 - 17 - len("Q.\n.assistant\n"))]


@pytest.mark.parametrize(
    ("row", "override", "message"),
    [
        ({"image": "gone.png"}, "", r"rows\.jsonl:1: there is no image gone\.png"),
        ({"image": "rows.jsonl"}, "", "no image of a known format"),
        ({"image": "https://example.com/a.png"}, "", "Download it"),
        ({"prompt": "<image><image>", "image": "a.png"}, "", "mark 2 places for an image, and its `images` has 1"),
        ({"prompt": [{"role": "user", "content": "<image>"}]}, "", "gives it 1 of <image>, and it has 0 images"),
        ({"completion": "<image>", "image": "a.png"}, "", "an answer holds an image"),
        ({"image": "a.png"}, "model.processor.max_pixel=4", "no setting max_pixel"),
        ({"image": "a.png"}, "train.components=unet", "Choose among language_model"),
        ({}, "train.components=projector", "no row has an image"),
    ],
)
def test_what_is_wrong_is_named_before_training(tmp_path, model_of, seen, row, override, message):
    data = tiny.save_rows(seen[0], [{"prompt": "Q", "completion": "A"} | row])
    with pytest.raises(UsageError, match=message):
        jobs.prepared(jobs.write_spec(tmp_path, model_of("llava"), data), *filter(None, [override]))


@pytest.mark.skipif(is_torchvision_available(), reason="torchvision is installed")
def test_a_processor_that_needs_torchvision_names_the_command_and_text_still_trains(tmp_path, model_of, seen, data):
    base = shutil.copytree(model_of("idefics3"), tmp_path / "base")
    settings = base / "processor_config.json"
    video = {
        "processor_class": "SmolVLMProcessor",
        "video_processor": {"video_processor_type": "SmolVLMVideoProcessor"},
    }
    settings.write_text(json.dumps(json.loads(settings.read_text()) | video))

    with pytest.raises(UsageError, match=r"needs torchvision\. Run `pip install torchvision torch==2\."):
        jobs.prepared(jobs.write_spec(tmp_path, base, seen[0]))
    assert jobs.prepared(jobs.write_spec(tmp_path, base, data))[1].steps == 2
