"""Makes a job that two CPU ranks finish in seconds, from one that has been checked at full size.

Its data is a few of the real rows: those most likely to break a step.
"""

import itertools
import json
import os
import re
import shutil
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.compute
import yaml

from zlaunch.adapters.selection import for_fewer_layers
from zlaunch.data.images.catalog import Catalog
from zlaunch.data.images.masks import MASK_LABEL
from zlaunch.data.mixture import Part
from zlaunch.data.text.cache import TokenCache, text_header
from zlaunch.data.text.entry_columns import EntryColumns
from zlaunch.data.text.layouts import FORMATTED, UNUSED, RowFormat
from zlaunch.data.text.vision import with_image_files
from zlaunch.progress import Progress
from zlaunch.rehearse import Scratch
from zlaunch.rehearse.language import save_language_model
from zlaunch.spec import Spec
from zlaunch.spec.entries import way_of_reading
from zlaunch.spec.rewards import reward_entries
from zlaunch.spec.schema import CheckpointSpec, DatasetSpec, DataSpec, LaunchSpec, LoraSpec, PriorSpec, RewardSpec
from zlaunch.tasks.base import Inputs, Task
from zlaunch.tasks.language.base import LanguageTask, row_format_of
from zlaunch.tasks.language.data import open_data
from zlaunch.tasks.language.distill import Distill
from zlaunch.tasks.language.frozen import FrozenFiles
from zlaunch.tasks.language.grpo.task import Grpo

CONTROL_COLUMN = "control"
RANKS = 2
STEPS = 3
RESUMED_FROM = 2
MOST_ROWS = 4  # of a step
ROWS = STEPS * MOST_ROWS
VALIDATION_ROWS = 3
CLASS_IMAGES = 2
RESOLUTION = 128
MOST_PROMPTS = 2
MOST_NEW_TOKENS = 8
MOST_INFERENCE_STEPS = 2
LONGEST_WHOLE = 32_768  # tokens. Longer rows would take a CPU hours, so then all are shortened.
SHORTENED_TOKENS = 4096
SHORTENED_CHARACTERS = 1000  # of each text in a row
LONGEST_WAIT = 300  # seconds


@dataclass(frozen=True)
class Miniature:
    spec: Spec
    parameters: int
    rows: int
    has_images: bool = False  # whether a language model is shown any
    left_out: Sequence[str] = ()  # the parts of a pipeline that it lacks
    is_shortened: bool = False  # whether a language model's rows are


def make_miniature(spec: Spec, task: Task, inputs: Inputs, scratch: Scratch) -> Miniature:
    """Writes the miniature's model, data and spec. `task` is the full-size task of `spec`."""
    shrink = _of_a_pipeline if spec.is_pipeline else _of_a_language_model
    miniature = shrink(spec, task, inputs, scratch)
    scratch.spec.write_text(yaml.safe_dump(miniature.spec.as_written(), sort_keys=False))
    return miniature


def _of_a_language_model(spec: Spec, task: Task, inputs: Inputs, scratch: Scratch) -> Miniature:
    data = spec.data
    prepared = inputs["data"]
    assert isinstance(task, LanguageTask)
    model = save_language_model(spec, task.tokenization, scratch.model, prepared["images"])
    longest = max(int(examples.sizes.max()) for examples in (task.examples, task.validation) if examples)
    shortens = longest > LONGEST_WHOLE * task.sequences and not prepared["images"]
    shortens &= not task.row_format.keeps_columns  # A prompt is never truncated, and rewards may need all of a cell.
    if shortens:
        data = data.but(max_length=SHORTENED_TOKENS, overflow="truncate")

    def saved(name: str, parts: list[Part], rows: list[int]) -> list[DatasetSpec]:
        return _save_rows(parts, row_format_of(spec), rows, scratch.data / name, shortens)

    training, held_out = open_data(spec, row_format_of(spec), Progress())
    rows = _hardest_rows(TokenCache.open(Path(prepared["train"])), ROWS)
    validation = None
    if prepared["held_out"]:
        validation_rows = _hardest_rows(TokenCache.open(Path(prepared["held_out"])), VALIDATION_ROWS)
        validation = saved("validation", held_out, validation_rows)
    elif data.eval:
        validation = saved("validation", training, rows[-VALIDATION_ROWS:])
    small = _small_spec(spec, task, [model], data.but(path=saved("train", training, rows), eval=validation), scratch)
    if grpo := spec.grpo:
        few = {
            "generations": min(grpo.generations, MOST_ROWS),
            "max_new_tokens": min(grpo.max_new_tokens, MOST_NEW_TOKENS),
        }
        # The entries keep the options that the real max_new_tokens gave them.
        assert isinstance(task, Grpo)
        rewards = [_with_small_model(entry, task, scratch) for entry in reward_entries(grpo)]
        small = small.but(grpo=grpo.but(rewards=rewards, **few))
    if isinstance(task, Distill):
        small = _with_small_teacher(small, task.teacher.files, scratch.model.with_name("teacher"))
    return Miniature(small, model.num_parameters(), len(rows), has_images=prepared["images"], is_shortened=shortens)


def _with_small_model(entry: RewardSpec, task: Grpo, scratch: Scratch) -> RewardSpec:
    if not (model := task.rewards.models.get(str(entry.name))):
        return entry
    files = model.files
    folder = scratch.model.with_name(f"reward-{task.rewards.names.index(str(entry.name))}")
    save_language_model(files.spec, files.tokenization, folder, has_images=False)
    if files.source.adapter:  # It may bring a chat template that its base lacks.
        files.tokenization.tokenizer.save_pretrained(folder)
    return entry.but(model=str(folder), revision=None)


def _with_small_teacher(spec: Spec, teacher: FrozenFiles, folder: Path) -> Spec:
    assert spec.distill
    # With the student's seed, a teacher of its family would get the same weights, and have nothing to teach.
    save_language_model(teacher.spec, teacher.tokenization, folder, has_images=False, seed=1)
    new_tokens = min(spec.distill.new_tokens, MOST_NEW_TOKENS) or None
    return spec.but(distill=spec.distill.but(teacher=str(folder), revision=None, max_new_tokens=new_tokens))


def _of_a_pipeline(spec: Spec, task: Task, inputs: Inputs, scratch: Scratch) -> Miniature:
    # These import diffusers, which a language model need not wait for.
    from zlaunch.models.pipeline import PipelineFolder
    from zlaunch.rehearse.pipeline import save_pipeline
    from zlaunch.tasks.diffusion.families import family_of

    family = family_of(PipelineFolder(Path(inputs["model"])), spec)
    models = save_pipeline(family, scratch.model)

    def saved(name: str, catalog: Catalog, among: range, count: int) -> str:
        return _save_images(catalog, _hardest_images(catalog, among, count), scratch.data / f"{name}.jsonl")

    data = spec.data
    catalog = Catalog(inputs["train"])
    instance_images = len(catalog) - inputs["class_images"]
    if inputs["held_out"]:
        validation = Catalog(inputs["held_out"])
        data = data.but(eval=saved("validation", validation, range(len(validation)), VALIDATION_ROWS))
    prior = data.prior
    if inputs["class_images"] and not (prior and prior.count):  # Those of a kohya config need no `data.prior`.
        prior = (prior or PriorSpec()).but(
            path=saved("class", catalog, range(instance_images, len(catalog)), CLASS_IMAGES)
        )
    elif prior:
        prior = prior.but(count=min(prior.count or 1, CLASS_IMAGES))
    side = min(task.spec.data.largest_resolution or 0, max(1, RESOLUTION // family.multiple) * family.multiple)
    data = data.but(path=[saved("train", catalog, range(instance_images), ROWS)], prior=prior, resolution=side)
    has_masks = any(scratch.data.glob(f"train-*{MASK_LABEL}.png"))
    data = data.but(masks=has_masks, unmasked_weight=data.unmasked_weight if has_masks else 0.0)
    data = data.but(control=[CONTROL_COLUMN] if spec.data.has_controls else [])
    if family.is_video:
        lengths = task.spec.data.lengths
        shortest, longest = min(lengths[0], family.frame_stride + 1), min(lengths[-1], 2 * family.frame_stride + 1)
        data = data.but(frames=sorted({shortest, longest}))
        spec = spec.but(eval=spec.eval.but(frames=spec.eval.frames and min(spec.eval.frames, longest)))
    small = _small_spec(spec, task, models.values(), data, scratch)
    parameters = sum(model.num_parameters() for model in models.values())
    left_out = sorted(family.base.weight_names().keys() - models.keys())
    return Miniature(small, parameters, min(instance_images, ROWS), left_out=left_out)


def on_this_cpu(spec: Spec) -> Spec:
    """The spec for CPU ranks on this machine, with nothing that needs a GPU."""
    launch = LaunchSpec(processes=RANKS, device="cpu", nodes=1, timeout=min(spec.launch.timeout, LONGEST_WAIT))
    liger = False if spec.train.liger is True else spec.train.liger
    zero = spec.zero.but(sequence_parallel=RANKS) if spec.zero.ranks_per_row > 1 else spec.zero
    return spec.but(launch=launch, train=spec.train.but(precision="fp32", liger=liger, compile=False), zero=zero)


def _small_spec(spec: Spec, task: Task, models: Iterable[Any], data: DataSpec, scratch: Scratch) -> Spec:
    """The user's spec, cut to a few steps on the miniature's files.

    Where a setting is `auto`, it checkpoints activations and keeps no weight resident. That is the path of a model that
    barely fits, on which more can go wrong.
    """
    checkpointing = spec.train.gradient_checkpointing
    lora, freeze = for_fewer_layers(task.spec, [component.module for component in task.components.values()])
    median_size = int(np.median(task.examples.sizes))
    train = spec.train.but(
        epochs=None,
        steps=STEPS,
        freeze=freeze,
        batch_size=min(spec.train.batch_size, MOST_ROWS),
        batch_tokens=spec.train.batch_tokens and min(spec.train.batch_tokens, MOST_ROWS * median_size),
        warmup_ratio=spec.train.warmup_ratio and min(spec.train.warmup_ratio, 1 / STEPS),
        warmup_steps=min(spec.train.warmup_steps, 1),
        gradient_checkpointing=task.activations.checkpointed is not None if checkpointing == "auto" else checkpointing,
        components=task.spec.train.components,  # The full-size task has settled what lora.init decides.
    )
    prompts = spec.eval.prompts[:MOST_PROMPTS]
    evaluation = spec.eval.but(
        every=STEPS,
        prompts=[one if isinstance(one, str) else one.but(size=None, frames=None) for one in prompts],
        size=None,
        max_new_tokens=min(spec.eval.max_new_tokens, MOST_NEW_TOKENS),
        inference_steps=min(spec.eval.inference_steps or MOST_INFERENCE_STEPS, MOST_INFERENCE_STEPS),
    )
    modules = [name for model in models for name, _ in model.named_modules()]
    # The miniature is one plain folder, whose config has the overrides.
    model = spec.model.but(path=str(scratch.model), revision=None, config=None, variant=None, parts={}, overrides={})
    return spec.but(
        model=model.but(training_adapter=None),
        data=data.but(split=None, subset=None, limit=None, columns={}),
        output=str(scratch.run.path),
        lora=lora and fitted_lora(lora, modules),
        train=train,
        zero=spec.zero.but(resident=False) if spec.zero.resident == "auto" and spec.zero.stage == 3 else spec.zero,
        checkpoint=CheckpointSpec(every="never" if spec.checkpoint.every == "never" else RESUMED_FROM, keep="all"),
        eval=evaluation,
        report_to=[],
        hub=None,
    )


def fitted_lora(lora: LoraSpec, modules: Collection[str]) -> LoraSpec:
    """Points each target in a layer that the miniature lacks at the first layer of its kind."""

    def fitted(name: str) -> str:
        parts = name.split(".")
        endings = [".".join(module.split(".")[-len(parts) :]) for module in modules]
        alike = re.compile(r"\.".join(r"\d+" if part.isdigit() else re.escape(part) for part in parts))
        return name if name in endings else next(filter(alike.fullmatch, endings), name)

    also_train = list(dict.fromkeys(map(fitted, lora.also_train)))
    return lora.but(targets=list(dict.fromkeys(map(fitted, lora.targets))), also_train=also_train, init=None)


def _hardest_rows(tokenized: TokenCache, count: int) -> list[int]:
    """Picks the longest row, the one with the most images and one of each layout. The rest are short, to save time."""
    usable = np.flatnonzero(tokenized.column("targets"))
    by_size = usable[np.argsort(tokenized.column("size")[usable], kind="stable")]
    images = pyarrow.compute.list_value_length(tokenized.table.data.column("images")).to_numpy()
    _, of_each_layout = np.unique(tokenized.column("layout")[by_size], return_index=True)
    short = by_size[np.linspace(0, max(len(by_size) // 2, min(len(by_size), count) - 1), count).astype(int)]
    records = [by_size[-1], by_size[images[by_size].argmax()], *by_size[of_each_layout], *short]
    return _first(count, tokenized.row_numbers()[records] - 1)


def _save_rows(parts: list[Part], layouts: RowFormat, rows: list[int], stem: Path, shortens: bool) -> list[DatasetSpec]:
    """Copies some rows to files, and returns their entries. `rows` count through all of `parts`."""
    readers = [(part, EntryColumns(part.entry, layouts, no_images=None)) for part in parts]
    every = (
        (index, source, columns, row)
        for index, (part, columns) in enumerate(readers)
        for source in part.sources
        for _, row in source.rows(text_header(columns))
    )
    entries = {}
    for number, (index, source, columns, row) in enumerate(itertools.islice(every, max(rows) + 1)):
        if number not in rows:
            continue
        if layouts.keeps_columns:  # The rewards know them by the file's own names.
            selected = row
            file = Path(f"{stem}-{index}.jsonl")
            entries[file] = DatasetSpec(path=str(file)).but(**way_of_reading(parts[index].entry))
        else:
            selected = with_image_files(columns.select(row), source.folder)
            del selected[UNUSED]
            is_formatted = selected.pop(FORMATTED, False)
            file = Path(f"{stem}-formatted.jsonl" if is_formatted else f"{stem}.jsonl")
            entries[file] = DatasetSpec(path=str(file), columns={}, prompt_format="{prompt}" if is_formatted else None)
        with file.open("a") as opened:
            print(json.dumps(_shortened(selected) if shortens else selected, default=str), file=opened)
    return list(entries.values())


def _shortened(value: Any) -> Any:
    """Cuts the middle out of each long text, so that an answer still follows its prompt. JSON in a cell stays whole."""
    if isinstance(value, dict):
        return {name: _shortened(inner) for name, inner in value.items()}
    if isinstance(value, list):
        return list(map(_shortened, value))
    if isinstance(value, str) and len(value) > SHORTENED_CHARACTERS and value[0] + value[-1] not in ("[]", "{}"):
        return value[: SHORTENED_CHARACTERS // 2] + value[-SHORTENED_CHARACTERS // 2 :]
    return value


def _hardest_images(catalog: Catalog, among: range, count: int) -> list[int]:
    """Picks the widest image, the tallest, the smallest and the one with the longest caption, and then the first.

    Among clips, it also picks the shortest, which may be a still, and the longest.
    """
    widths, heights, captions = (catalog.column(name) for name in ("width", "height", "captions"))
    extremes = [
        max(among, key=lambda row: widths[row] / heights[row]),
        max(among, key=lambda row: heights[row] / widths[row]),
        min(among, key=lambda row: widths[row] * heights[row]),
        max(among, key=lambda row: max(map(len, captions[row]))),
    ]
    if any(seconds := catalog.column("seconds")):
        extremes += [min(among, key=seconds.__getitem__), max(among, key=seconds.__getitem__)]
    return _first(count, [*extremes, *among[:count]])


def _save_images(catalog: Catalog, rows: list[int], file: Path) -> str:
    lines: list[str] = []
    for image in map(catalog.__getitem__, rows):
        # It is copied, since the same file may serve for both training and validation here.
        copy = file.with_name(f"{file.stem}-{len(lines)}")
        shutil.copyfile(image.file, copy)
        if image.mask:
            image.open_mask().save(f"{copy}{MASK_LABEL}.png")
        controls = [os.fsdecode(control.path) for control in image.controls]
        lines.append(json.dumps({"image": copy.name, "text": image.captions, CONTROL_COLUMN: controls}) + "\n")
    file.write_text("".join(lines))
    return str(file)


def _first(count: int, rows: Iterable[Any]) -> list[int]:
    return list(dict.fromkeys(map(int, rows)))[:count]
