"""The manual's pages, and the commands and specs in them."""

import re
import shlex
import textwrap
from pathlib import Path

REPOSITORY = Path(__file__).parents[2]
PAGES = [REPOSITORY / "README.md", REPOSITORY / "examples/README.md", *sorted(REPOSITORY.glob("docs/*.md"))]
_FENCED = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)


def blocks(page, *languages):
    return [textwrap.dedent(text) for language, text in _FENCED.findall(page.read_text()) if language in languages]


def prose(page):
    return _FENCED.sub("", page.read_text())


def command_lines(page):
    """Those in code blocks, each from the word after `zlaunch`."""
    text = "\n".join(blocks(page, "", "sh", "bash")).replace("\\\n", " ")
    lines = re.findall(r"^(?:\$ |srun .*?|[A-Z_]+=\S+ )?zlaunch (.*)", text, re.MULTILINE)
    return [shlex.split(line, comments=True) for line in lines]


def is_synopsis(words):
    return any(re.fullmatch(r"[A-Z]{3,}|\[[-A-Za-z].*", word) for word in words)
