"""What the manual names exists, and its commands run. tests/test_package.py runs the README's from a wheel."""

import os
import re
import shutil
from functools import partial

import pytest
import typer
import yaml

from tests.support import manual, tiny
from tests.support.launchers import Launcher
from zlaunch.cli import app
from zlaunch.spec import SpecFile
from zlaunch.spec.explain import known_keys

COMMANDS = typer.main.get_command(app).commands
# These need the reader's own machines, images or models.
NOT_RUN = ("launch.nodes=2", "data.path=MY_IMAGES", "runs/my-vlm", "runs/dreambooth", "output/checkpoint-500")
each_page = pytest.mark.parametrize("page", manual.PAGES, ids=lambda page: str(page.relative_to(manual.REPOSITORY)))


def flags_of(command):
    return {flag for parameter in COMMANDS[command].params for flag in parameter.opts if flag.startswith("--")}


def anchors(page):
    headings = re.findall(r"^#+ (.*)", manual.prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", manual.prose(page)):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


@each_page
def test_commands_flags_and_keys_exist(page):
    inline = [text.split() for text in re.findall(r"`zlaunch ([a-z][^`]*)`", manual.prose(page))]
    for name, *words in manual.command_lines(page) + inline:
        if name != "run":  # whose script has flags of its own
            assert set(re.findall(r"(?<![\w-])--[a-z-]+", " ".join(words))) <= flags_of(name), name
    for name, *words in manual.command_lines(page):
        if not manual.is_synopsis(words):
            given = COMMANDS[name].make_context(name, words[: words.index(">")] if ">" in words else words).params
            assert {override.partition("=")[0] for override in given.get("overrides") or ()} <= known_keys().keys()
    sections = "|".join(key for key in known_keys() if "." not in key and key != "options")
    named = set(re.findall(rf"`((?:{sections})\.[a-z_.]+)[`:]", manual.prose(page)))
    assert {key for key in named if not re.search(r"\.(safetensors|jsonl?|bin|py|yaml)$", key)} <= known_keys().keys()


@each_page
def test_specs_are_valid(page, tmp_path, monkeypatch):
    """A fragment is laid over the smallest spec."""
    monkeypatch.chdir(tmp_path)
    for name in ("examples/captain.jsonl", "train.jsonl", "my-pictures/a.png", "output/checkpoint-28500/a"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    for block in manual.blocks(page, "yaml"):
        rest = {"task": "sft", "model": "owner/model", "data": "train.jsonl", "output": "runs/a"}
        rest = {key: value for key, value in rest.items() if key not in yaml.safe_load(block)}
        (tmp_path / "spec.yaml").write_text(block + "".join(f"{key}: {value}\n" for key, value in rest.items()))
        assert SpecFile(tmp_path / "spec.yaml").spec.output


def test_every_command_flag_and_page_is_in_the_manual():
    text = "".join(page.read_text() for page in manual.PAGES)
    lines = [line for page in manual.PAGES for line in manual.command_lines(page)]

    assert {name for name, *_ in lines} == COMMANDS.keys()
    assert {flag for name in COMMANDS for flag in flags_of(name) if flag not in text} == set()
    assert [page.name for page in manual.PAGES[2:] if f"(docs/{page.name})" not in manual.PAGES[0].read_text()] == []


def test_the_commands_of_the_other_pages_run(tmp_path):
    """In the pages' order, beside the files that they name. tests/custom runs the example of `zlaunch run`."""
    home = tmp_path / "home"
    tiny.save_model(home / "HuggingFaceTB/SmolLM2-135M-Instruct")
    for name in ("configs", "examples"):
        shutil.copytree(manual.REPOSITORY / name, home / name)
    shutil.copytree(manual.REPOSITORY / "tests/rescue/from-2024/lora-zero3-2ranks-empty-tensors", home / "output")
    (home / "output/checkpoint-6").rename(home / "output/checkpoint-28500")
    (home / "accelerate.yaml").write_text("distributed_type: DEEPSPEED\ndeepspeed_config: {zero_stage: 3}\n")
    (home / "ds_config.json").write_text('{"zero_optimization": {"stage": 3}}')
    readmes, *others = map(manual.command_lines, manual.PAGES)
    lines = [
        words[: words.index(">")] if ">" in words else words
        for page in others
        for words in page
        if not (words in readmes or words[0] == "run" or manual.is_synopsis(words) or set(words) & set(NOT_RUN))
    ]
    lines.remove(["plan", "spec.yaml"])  # which follows the README's `init`

    for number, words in enumerate(lines):
        launcher = Launcher(tmp_path / str(number), *words, setup=partial(os.chdir, home))
        try:
            assert (launcher.status, launcher.err) == (0, ""), words
        finally:
            launcher.kill()

    made = ("spec.yaml", "big.yaml", "generated/deepspeed.json", "runs/demo/report.html", "output/rescued-28500")
    assert [name for name in made if not (home / name).exists()] == []
