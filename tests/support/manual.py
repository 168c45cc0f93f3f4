"""The manual's pages, and the commands and specs in them."""

import re
import shlex
import shutil
import textwrap
from pathlib import Path

import yaml

REPOSITORY = Path(__file__).parents[2]
README = REPOSITORY / "README.md"
DOCS = REPOSITORY / "docs"
GUIDES = sorted(DOCS.glob("guides/*.md"))
REFERENCE = sorted(DOCS.glob("*.md"))
PAGES = [README, *GUIDES, *REFERENCE, REPOSITORY / "examples/README.md"]
_FENCED = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)


def blocks(page, *languages):
    return [textwrap.dedent(text) for language, text in _FENCED.findall(page.read_text()) if language in languages]


def prose(page):
    return _FENCED.sub("", page.read_text())


def command_lines(page):
    """The commands in the page's code blocks, each as its words after `zlaunch`."""
    text = "\n".join(blocks(page, "", "sh", "bash")).replace("\\\n", " ")
    lines = re.findall(r"^(?:\$ |srun .*?|[A-Z_]+=\S+ )?zlaunch (.*)", text, re.MULTILINE)
    return [shlex.split(line, comments=True) for line in lines]


def named_specs(page):
    """The YAML blocks that begin with a comment that names their file, by that name."""
    found = (re.match(r"# (\S+\.yaml)\n", block) for block in blocks(page, "yaml"))
    return {match[1]: yaml.safe_load(match.string) for match in found if match}


def is_synopsis(words):
    return any(re.fullmatch(r"[A-Z]{3,}|\[[-A-Za-z].*", word) for word in words)


def copy_broken_checkpoint(home):
    """Puts a Trainer's checkpoint with empty tensors where the guide to broken checkpoints expects one."""
    shutil.copytree(REPOSITORY / "tests/rescue/from-2024/lora-zero3-2ranks-empty-tensors", home / "output")
    (home / "output/checkpoint-6").rename(home / "output/checkpoint-28500")
