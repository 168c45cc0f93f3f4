"""From a job that has been checked at full size to one that two CPU ranks finish in seconds."""

import itertools
import json
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.compute
import yaml

from zlaunch.data.images.catalog import Catalog
from zlaunch.data.readers import Header
from zlaunch.data.sources import RowSource, training_sources, validation_sources
from zlaunch.data.text.cache import TokenCache
from zlaunch.data.text.layouts import UNUSED, Columns, Layouts
from zlaunch.data.text.vision import with_image_files
from zlaunch.rehearse.language import save_language_model
from zlaunch.rehearse.scratch import Scratch
from zlaunch.spec import Spec
from zlaunch.spec.schema import CheckpointSpec, DataSpec, LaunchSpec, LoraSpec
from zlaunch.tasks.base import Inputs, Task
from zlaunch.tasks.language.tokenizer import Tokenization

# MERGED rehearsal.excerpts: A few of the job's own rows, in files of their own. They are the ones most likely to
# break a step.


def telling_rows(tokenized: TokenCache, count: int) -> list[int]:
    """The longest, the one with the most images and one of each layout. The rest are short ones, to save time."""
    usable = np.flatnonzero(tokenized.column("targets"))
    by_size = usable[np.argsort(tokenized.column("size")[usable], kind="stable")]
    images = pyarrow.compute.list_value_length(tokenized.table.data.column("images")).to_numpy()
    _, of_each_layout = np.unique(tokenized.column("layout")[by_size], return_index=True)
    short = by_size[np.linspace(0, max(len(by_size) // 2, min(len(by_size), count) - 1), count).astype(int)]
    records = [by_size[-1], by_size[images[by_size].argmax()], *by_size[of_each_layout], *short]
    return _first(count, tokenized.row_numbers()[records] - 1)


def save_rows(sources: list[RowSource], renaming: Any, layouts: Layouts, rows: list[int], file: Path) -> str:
    """`rows` count through all of `sources`."""
    columns = Columns(renaming, layouts, no_images=None)
    every = ((source, row) for source in sources for _, row in source.rows(Header(columns.is_header, "")))
    with file.open("w") as opened:
        for number, (source, row) in enumerate(itertools.islice(every, max(rows) + 1)):
            if number in rows:
                selected = with_image_files(columns.select(row), source.folder)
                del selected[UNUSED]
                print(json.dumps(selected, default=str), file=opened)
    return str(file)


def telling_images(catalog: Catalog, among: range, count: int) -> list[int]:
    """The widest, the tallest, the smallest and the one with the longest caption, and then the first."""
    widths, heights, captions = (catalog.column(name) for name in ("width", "height", "captions"))
    extremes = [
        max(among, key=lambda row: widths[row] / heights[row]),
        max(among, key=lambda row: heights[row] / widths[row]),
        min(among, key=lambda row: widths[row] * heights[row]),
        max(among, key=lambda row: max(map(len, captions[row]))),
    ]
    return _first(count, [*extremes, *among[:count]])


def save_images(catalog: Catalog, rows: list[int], file: Path) -> str:
    lines: list[str] = []
    for image in map(catalog.__getitem__, rows):
        # A copy, since the same file may be both trained on and held out here.
        (copy := file.with_name(f"{file.stem}-{len(lines)}")).write_bytes(image.file.read_bytes())
        lines.append(json.dumps({"image": copy.name, "text": image.captions}) + "\n")
    file.write_text("".join(lines))
    return str(file)


def _first(count: int, rows: Iterable[Any]) -> list[int]:
    return list(dict.fromkeys(map(int, rows)))[:count]


# MERGED rehearsal.settings: The spec of the miniature: the user's own, but for what a CPU can't do or would take too
# long over.

RANKS = 2
STEPS, RESUMED_FROM = 3, 2
MOST_ROWS = 4  # of a step
MOST_PROMPTS, MOST_NEW_TOKENS, MOST_INFERENCE_STEPS = 2, 8, 2
CLASS_IMAGES = 2
RESOLUTION = 128
LONGEST_WAIT = 300  # seconds


def on_this_cpu(spec: Spec) -> Spec:
    """Whatever machines the spec is for, and with nothing that needs a GPU."""
    launch = LaunchSpec(processes=RANKS, device="cpu", nodes=1, timeout=min(spec.launch.timeout, LONGEST_WAIT))
    liger = False if spec.train.liger is True else spec.train.liger
    return spec.but(launch=launch, train=spec.train.but(precision="fp32", liger=liger))


def shortened(spec: Spec, can_checkpoint: bool) -> Spec:
    """Where memory would decide, it takes the path of a model that barely fits, on which more can go wrong."""
    train, zero, evaluation = spec.train, spec.zero, spec.eval
    checkpointing = can_checkpoint if train.gradient_checkpointing == "auto" else train.gradient_checkpointing
    train = train.but(
        epochs=None,
        steps=STEPS,
        batch_size=min(train.batch_size, MOST_ROWS),
        warmup_steps=min(train.warmup_steps, 1),
        gradient_checkpointing=checkpointing,
    )
    evaluation = evaluation.but(
        every=STEPS,
        prompts=evaluation.prompts[:MOST_PROMPTS],
        max_new_tokens=min(evaluation.max_new_tokens, MOST_NEW_TOKENS),
        inference_steps=min(evaluation.inference_steps or MOST_INFERENCE_STEPS, MOST_INFERENCE_STEPS),
    )
    return spec.but(
        train=train,
        zero=zero.but(resident=False) if zero.resident == "auto" and zero.stage == 3 else zero,
        checkpoint=CheckpointSpec(every="never" if spec.checkpoint.every == "never" else RESUMED_FROM, keep="all"),
        eval=evaluation,
        report_to=[],
    )


def fitted_lora(lora: LoraSpec, modules: Collection[str]) -> LoraSpec:
    """A name that counts up to a layer which the miniature lacks goes to the first layer of its kind."""

    def fitted(name: str) -> str:
        parts = name.split(".")
        endings = [".".join(module.split(".")[-len(parts) :]) for module in modules]
        alike = re.compile(r"\.".join(r"\d+" if part.isdigit() else re.escape(part) for part in parts))
        return name if name in endings else next(filter(alike.fullmatch, endings), name)

    also_train = list(dict.fromkeys(map(fitted, lora.also_train)))
    return lora.but(targets=list(dict.fromkeys(map(fitted, lora.targets))), also_train=also_train, init=None)


ROWS = STEPS * MOST_ROWS
VALIDATION_ROWS = 3


@dataclass(frozen=True)
class Miniature:
    spec: Spec
    parameters: int
    rows: int
    left_out: list[str]  # the parts of a pipeline that it lacks


def make_miniature(spec: Spec, task: Task, inputs: Inputs, scratch: Scratch) -> Miniature:
    """`task` is the full-size one of `spec`. Writes the model, the data and the spec."""
    shrink = _of_a_pipeline if spec.is_pipeline else _of_a_language_model
    models, data, rows, left_out = shrink(spec, task, inputs, scratch)
    small = shortened(spec, can_checkpoint=task.activations.checkpointed is not None)
    # The full-size task has settled what lora.init decides.
    modules = [name for model in models for name, _ in model.named_modules()]
    small = small.but(
        model=spec.model.but(path=str(scratch.model), revision=None, config=None),
        data=data.but(split=None, subset=None, columns={}),
        output=str(scratch.run.path),
        lora=task.spec.lora and fitted_lora(task.spec.lora, modules),
        train=small.train.but(components=task.spec.train.components),
    )
    scratch.spec.write_text(yaml.safe_dump(small.as_written(), sort_keys=False))
    return Miniature(small, sum(model.num_parameters() for model in models), rows, left_out)


def _of_a_language_model(
    spec: Spec, task: Any, inputs: Inputs, scratch: Scratch
) -> tuple[list[Any], DataSpec, int, list[str]]:
    data, prepared = spec.data, inputs["data"]
    model = save_language_model(spec, Tokenization(spec, Path(inputs["model"])), scratch.model, prepared["images"])

    def saved(name: str, sources: Any, rows: list[int]) -> str:
        return save_rows(sources, data.columns, task.layouts, rows, scratch.data / f"{name}.jsonl")

    sources, validation = training_sources(data), None
    rows = telling_rows(TokenCache.open(Path(prepared["train"])), ROWS)
    if prepared["held_out"]:
        held = telling_rows(TokenCache.open(Path(prepared["held_out"])), VALIDATION_ROWS)
        validation = saved("validation", validation_sources(data), held)
    elif data.eval:
        validation = saved("validation", sources, rows[-VALIDATION_ROWS:])
    return [model], data.but(path=[saved("train", sources, rows)], eval=validation), len(rows), []


def _of_a_pipeline(
    spec: Spec, task: Task, inputs: Inputs, scratch: Scratch
) -> tuple[list[Any], DataSpec, int, list[str]]:
    # These import diffusers, which a language model need not wait for.
    from zlaunch.data.images.catalog import Catalog
    from zlaunch.models.pipeline import PipelineFolder
    from zlaunch.rehearse.pipeline import save_pipeline
    from zlaunch.tasks.diffusion.families import family_of

    family = family_of(PipelineFolder(Path(inputs["model"])), spec)
    models = save_pipeline(family, scratch.model)

    def saved(name: str, catalog: Catalog, among: range, count: int) -> str:
        rows = telling_images(catalog, among, count)
        return save_images(catalog, rows, scratch.data / f"{name}.jsonl")

    data, catalog = spec.data, Catalog(inputs["train"])
    own = len(catalog) - inputs["class_images"]
    if inputs["held_out"]:
        data = data.but(
            eval=saved("validation", held := Catalog(inputs["held_out"]), range(len(held)), VALIDATION_ROWS)
        )
    if (prior := data.prior) and prior.path:
        prior = prior.but(path=saved("class", catalog, range(own, len(catalog)), CLASS_IMAGES))
    elif prior:
        prior = prior.but(count=min(prior.count or 1, CLASS_IMAGES))
    side = min(task.spec.data.resolution or 0, max(1, RESOLUTION // family.multiple) * family.multiple)
    data = data.but(path=[saved("train", catalog, range(own), ROWS)], prior=prior, resolution=side)
    return list(models.values()), data, min(own, ROWS), sorted(family.base.weight_names().keys() - models.keys())
