"""Writes the tables of docs/spec.md: python -m zlaunch.spec.reference docs/spec.md"""

import re
import sys
from pathlib import Path

from zlaunch.spec.keys import Described, described

DEEPSPEED = "zero.deepspeed."


def refreshed(page: str) -> str:
    """The page, with new tables between its marks."""
    tables = {"keys": _key_tables(), "deepspeed": _deepspeed_table()}
    return re.sub(
        r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)",
        lambda mark: f"{mark[1]}\n{tables[mark[2]]}\n{mark[3]}",
        page,
        flags=re.DOTALL,
    )


def _key_tables() -> str:
    shared, language, diffusion = [], [], []
    for key, about in described().items():
        if key.startswith(DEEPSPEED):
            continue
        if about.tasks == ("diffusion",):
            diffusion.append(_row(key, about))
        elif "diffusion" in about.tasks:
            shared.append(_row(key, about))
        else:
            language.append(_row(key, about, f"`{about.tasks[0]}` only. " if len(about.tasks) == 1 else ""))
    parts = [
        _table(shared),
        "### For `sft` and `dpo`\n",
        _table(language),
        "### For `diffusion` only\n",
        _table(diffusion),
    ]
    return "\n".join(parts)


def _deepspeed_table() -> str:
    settings = {key: about for key, about in described().items() if key.startswith(DEEPSPEED) and not about.is_section}
    return _table([_row(key.rpartition(".")[2], about) for key, about in settings.items()])


def _row(key: str, about: Described, opening: str = "") -> str:
    name = f"**`{key}`**" if about.is_section else f"`{key}`"
    return f"| {name} | {about.default} | {opening}{about.meaning} |\n".replace("|  |", "| |")


def _table(rows: list[str]) -> str:
    return "| Key | Default | Meaning |\n|---|---|---|\n" + "".join(rows)


if __name__ == "__main__":
    path = Path(sys.argv[1])
    path.write_text(refreshed(path.read_text(encoding="utf-8")), encoding="utf-8")
