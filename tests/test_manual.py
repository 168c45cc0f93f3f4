"""What the manual names exists. tests/test_package.py runs its commands."""

import re

import pytest
import typer
import yaml

from tests.support import manual
from zlaunch.cli import app
from zlaunch.spec import SpecFile
from zlaunch.spec.explain import known_keys

COMMANDS = typer.main.get_command(app).commands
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
