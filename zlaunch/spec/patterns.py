"""The regular expressions that may stand among the names of layers."""

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from zlaunch.spec.document import Key

if TYPE_CHECKING:
    from zlaunch.spec.schema import Spec

PATTERN = "re:"


def is_pattern(entry: str) -> bool:
    return entry.startswith(PATTERN)


def bad_patterns(spec: "Spec") -> Iterator[tuple[Key, str]]:
    lists = {("train", "freeze"): spec.train.freeze}
    if spec.lora:
        lists |= {("lora", "targets"): spec.lora.targets, ("lora", "also_train"): spec.lora.also_train}
    for key, entries in lists.items():
        for entry in filter(is_pattern, entries):
            try:
                re.compile(entry.removeprefix(PATTERN))
            except (re.error, OverflowError, RecursionError) as error:
                advice = "Correct it. In single quotes, YAML keeps its backslashes and commas."
                yield key, f"{entry[:200]} is no regular expression ({error}). {advice}"
