"""A classifier's labels: those of the data, in the order of the head that it starts from if there is one."""

import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from transformers import PreTrainedConfig

from zlaunch.adapters.saved import SavedAdapter
from zlaunch.data.text.cache import TokenCache
from zlaunch.errors import UsageError, some_of
from zlaunch.progress import Progress
from zlaunch.spec import Spec
from zlaunch.tasks.base import Inputs
from zlaunch.tasks.language import data
from zlaunch.tasks.language.kinds import kind_of_saved

MOST_LABELS = 10_000


def choose_labels(
    spec: Spec, inputs: Inputs, config: PreTrainedConfig, progress: Progress, is_sample: bool
) -> list[str]:
    """The label of each of the head's outputs. Where the rows are only a sample, some labels may be missing."""
    prepared = inputs["data"]
    cache = TokenCache.open(Path(prepared["train"]))
    found = _places(cache)
    labels = _in_order_of_head(_checked(found), inputs["init"], config, progress)
    held_out = _places(TokenCache.open(Path(prepared["held_out"]))) if prepared["held_out"] else {}
    if is_sample:
        labels += [label for label in held_out if label not in labels]
        return labels if len(labels) > 1 else [*labels, ""]
    if len(labels) < 2:
        raise UsageError(f"every row has the label {labels[0]!r}, and a classifier needs two or more.", "data.path")
    if unknown := [label for label in held_out if label not in labels]:
        raise UsageError(
            f"{held_out[unknown[0]]} has the label {unknown[0]!r}, which no training row has. "
            f"Correct it, or add rows with it. The labels are {_listed(labels)}.",
            "data.eval",
        )
    counts = Counter(cache.column("label")[data.split(spec, prepared)[0]])
    if untrained := [label for label in found | held_out if label not in counts]:
        progress.note(f"No training row has the label {_listed(untrained)}, so the model can't learn to give it.")
    if 2 * len(counts) > counts.total() > 100:
        progress.note("Most labels have only one row. If they are answers to write, use `task: sft`.")
    return labels


def classifier_options(adapter: Mapping[str, Any]) -> dict[str, Any]:
    """What `from_pretrained` needs for the base of a classifier's adapter, from its adapter_config.json."""
    options = dict((adapter.get("auto_mapping") or {}).get("config") or {})
    if "id2label" in options:
        options["id2label"] = {int(number): label for number, label in options["id2label"].items()}
    return options


def _places(cache: TokenCache) -> dict[str, str]:
    """Each label, with the file and line of its first row."""
    rows = np.flatnonzero(cache.column("targets"))
    labels, firsts = np.unique(cache.column("label")[rows], return_index=True)
    return dict(zip(labels.tolist(), cache.places(rows[firsts]), strict=True))


def _checked(found: dict[str, str]) -> list[str]:
    """The labels, sorted: whole numbers by their value."""
    if len(found) > MOST_LABELS:
        raise UsageError(
            f"the rows have {len(found):,} labels, and the limit is {MOST_LABELS:,}. Check the columns.", "data.path"
        )
    if all(re.fullmatch(r"-?\d{1,18}", label) for label in found):
        return sorted(found, key=int)
    if all(re.fullmatch(r"-?\d*\.?\d+(e-?\d+)?", label) for label in found):
        score = next(label for label in found if not label.lstrip("-").isdecimal() or len(label) > 18)
        raise UsageError(
            f"{found[score]} has the label {score}, which looks like a score. Write names or whole numbers, "
            "or `task: reward` to learn the scores.",
            "data.path",
        )
    return sorted(found)


def _in_order_of_head(labels: list[str], init: str | None, config: PreTrainedConfig, progress: Progress) -> list[str]:
    """A trained head keeps its labels, also those that the data lacks."""
    spellings = Counter(label.casefold() for label in labels)
    if alike := [label for label in labels if spellings[label.casefold()] > 1]:
        progress.note(f"These are separate labels, though they differ only in letter case: {_listed(alike)}.")
    names = classifier_options(SavedAdapter(Path(init)).settings).get("id2label") if init else None
    key = "lora.init" if names else "model.path"
    kind = kind_of_saved(config)
    names = names or (config.id2label if kind and kind.pools else None)
    if not names:
        return labels
    known = [str(names[number]) for number in sorted(names)]
    if set(labels) <= set(known):
        return known
    numbers = list(map(str, range(len(known))))
    if set(labels) <= set(numbers):
        return numbers
    if len(labels) == len(known) and known == [f"LABEL_{number}" for number in numbers]:
        return labels
    raise UsageError(
        f"its head is for the labels {_listed(known)}, and the data has {_listed(labels)}. "
        "Use those labels, or start from the model that it was trained from.",
        key,
    )


def _listed(labels: list[str]) -> str:
    return some_of((repr(label[:40]) for label in labels), 10)
