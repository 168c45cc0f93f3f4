"""A tokenizer splits text as its tokenizer.json does, and a result has the base's files with the fewest changes."""

import json
import shutil

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import AutoProcessor, AutoTokenizer

from tests.support import jobs, tiny, vision
from zlaunch.generate.result import loadable_result
from zlaunch.generate.text import TextGenerator
from zlaunch.progress import Progress
from zlaunch.rescue import ExportOptions
from zlaunch.spec.schema import ModelSpec
from zlaunch.tasks.language.tokenizer import (
    auto_tokenizer_differs,
    load_tokenizer,
    read_tokenizer,
    save_processor,
    save_tokenizer,
)

SPECIALS = ["<unk>", "<s>", "</s>", "<|start|>", "<|end|>"]
BYTES = pre_tokenizers.ByteLevel(add_prefix_space=False)
DIGITS = pre_tokenizers.Sequence([pre_tokenizers.Digits(individual_digits=True), BYTES])
TEXT = "A  12 \ufb01n"


def read(path):
    return json.loads(path.read_text())


def write(path, values):
    path.write_text(json.dumps(values))


def published(folder, llama, **steps):
    """A tokenizer as transformers 4 saved it, under a class that transformers 5 builds anew."""
    shutil.copytree(llama, folder, ignore=shutil.ignore_patterns("tokenizer*", "chat_template*"))
    words = [*SPECIALS, *sorted(pre_tokenizers.ByteLevel.alphabet()), "12"]
    backend = Tokenizer(models.BPE({word: number for number, word in enumerate(words)}, [("1", "2")]))
    for name, step in ({"pre_tokenizer": BYTES, "decoder": decoders.ByteLevel()} | steps).items():
        setattr(backend, name, step)
    backend.add_special_tokens(SPECIALS)
    backend.save(str(folder / "tokenizer.json"))
    backend.model.save(str(folder))
    named = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>", "additional_special_tokens": SPECIALS[3:]}
    listed = {str(token.pop("id")): token for token in read(folder / "tokenizer.json")["added_tokens"]}
    settings = {"tokenizer_class": "GPT2Tokenizer", "added_tokens_decoder": listed, "chat_template": tiny.CHATML}
    write(folder / "tokenizer_config.json", settings | named)
    write(folder / "special_tokens_map.json", named)
    return folder


def saved(base, folder, **keys):
    folder.mkdir()
    save_tokenizer(load_tokenizer(ModelSpec(path=str(base), **keys), base), base, folder, trust_remote_code=False)
    return folder


def changed_files(folder, base):
    differs = (
        f for f in folder.iterdir() if not (base / f.name).exists() or f.read_bytes() != (base / f.name).read_bytes()
    )
    return {file.name for file in differs}


@pytest.mark.parametrize(
    "steps",
    [{"pre_tokenizer": DIGITS}, {"normalizer": normalizers.NFKC()}, {"normalizer": normalizers.Lowercase()}, {}],
)
def test_text_is_split_as_the_file_says_and_the_files_are_copied(tmp_path, llama, steps):
    base = published(tmp_path / "base", llama, **steps)
    expected = Tokenizer.from_file(str(base / "tokenizer.json")).encode(TEXT).ids
    tokenizer = read_tokenizer(base, trust_remote_code=False)

    assert tokenizer(TEXT).input_ids == expected
    stock = AutoTokenizer.from_pretrained(base)(TEXT).input_ids
    assert auto_tokenizer_differs(tokenizer) == (stock != expected) == bool(steps)
    assert not changed_files(saved(base, tmp_path / "saved"), base)


def test_a_run_trains_on_the_files_tokens_and_says_so(tmp_path, llama):
    base = published(tmp_path / "base", llama, pre_tokenizer=DIGITS)
    data = tiny.save_rows(tmp_path / "rows.jsonl", [{"instruction": "12?", "output": "12 12"}])
    job = jobs.forked(jobs.write_spec(tmp_path, base, data, 1))

    assert job.column("tokens") == [len("12 12") + 1]
    assert "Training follows the file" in job.out
    exec(job.summary["results"][0]["python"], scope := {})
    assert scope["tokenizer"].tokenize("12") == ["1", "2"]
    asked = TextGenerator(loadable_result(job.output), ExportOptions(), Progress()).prompt("12").tokens
    assert scope["tokenizer"].convert_tokens_to_ids("12") not in asked
    assert "tokenizer.json" not in jobs.prepared(jobs.write_spec(tmp_path / "other", llama, data))[2]


def test_new_tokens_are_appended_and_nothing_else_changes(tmp_path, llama):
    base = published(tmp_path / "base", llama, pre_tokenizer=DIGITS)
    folder = saved(base, tmp_path / "saved", add_tokens=["<ü>", "12", "fox"])

    assert changed_files(folder, base) == {"tokenizer.json", "tokenizer_config.json"}
    backend = read(folder / "tokenizer.json")
    config = read(folder / "tokenizer_config.json")
    for number, content in ((263, "fox"), (262, "<ü>")):
        token = backend["added_tokens"].pop()
        assert token == {"id": number} | config["added_tokens_decoder"].pop(str(number))
        assert token["content"] == content
    assert (backend, config) == (read(base / "tokenizer.json"), read(base / "tokenizer_config.json"))
    assert AutoTokenizer.from_pretrained(folder)("fox<ü>").input_ids == [263, 262]
    assert Tokenizer.from_file(str(folder / "tokenizer.json")).encode("fox<ü>").ids == [263, 262]


def test_new_tokens_need_no_tokenizer_json(tmp_path, llama):
    base = published(tmp_path / "base", llama)
    (base / "tokenizer.json").unlink()
    write(base / "added_tokens.json", {})
    folder = saved(base, tmp_path / "saved", add_tokens=["fox"])

    assert changed_files(folder, base) == {"tokenizer_config.json", "added_tokens.json"}
    assert read(folder / "added_tokens.json") == {"fox": 262}
    assert AutoTokenizer.from_pretrained(folder)("fox").input_ids == [262]


def test_a_new_template_replaces_the_old_one_wherever_that_was(tmp_path, llama):
    base = published(tmp_path / "base", llama)
    write(base / "chat_template.json", {"chat_template": tiny.CHATML})
    (tmp_path / "new.jinja").write_text(template := "{{ messages[0].content }} é")
    folder = saved(base, tmp_path / "saved", chat_template=str(tmp_path / "new.jinja"))

    assert changed_files(folder, base) == {"tokenizer_config.json", "chat_template.json", "chat_template.jinja"}
    for name in ("tokenizer_config.json", "chat_template.json"):
        assert read(folder / name) == read(base / name) | {"chat_template": template}
    assert AutoTokenizer.from_pretrained(folder).chat_template == template


def test_named_templates_are_saved_by_name(tmp_path, llama):
    base = published(tmp_path / "base", llama)
    tokenizer = read_tokenizer(base, trust_remote_code=False)
    tokenizer.chat_template = {"default": "one\r\n", "tool_use": "two"}
    (folder := tmp_path / "saved").mkdir()
    save_tokenizer(tokenizer, base, folder, trust_remote_code=False)

    assert AutoTokenizer.from_pretrained(folder).chat_template == {"default": "one\n", "tool_use": "two"}
    assert read(folder / "tokenizer_config.json")["chat_template"][1] == {"name": "tool_use", "template": "two"}


def test_a_class_that_only_the_models_config_names_is_added(tmp_path, llama):
    base = published(tmp_path / "base", llama)
    write(base / "tokenizer_config.json", {"model_max_length": 99})
    write(base / "config.json", {"model_type": "gpt2"})
    (base / "special_tokens_map.json").unlink()
    folder = saved(base, tmp_path / "saved")

    assert changed_files(folder, base) == {"tokenizer_config.json"}
    assert read(folder / "tokenizer_config.json") == {"model_max_length": 99, "tokenizer_class": "GPT2Tokenizer"}


def test_a_processors_settings_change_in_the_files_that_it_came_with(tmp_path):
    base = vision.save_model(tmp_path / "base", "idefics3")
    config = read(base / "processor_config.json")
    write(base / "preprocessor_config.json", pixels := config.pop("image_processor"))
    write(base / "processor_config.json", config)
    settings = {"do_image_splitting": False}
    processor = AutoProcessor.from_pretrained(base, **settings)
    folder = saved(base, tmp_path / "saved")
    save_processor(processor, processor.chat_template, base, folder, settings)

    assert changed_files(folder, base) == {"preprocessor_config.json"}
    assert read(folder / "preprocessor_config.json") == pixels | settings
