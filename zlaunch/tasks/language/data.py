"""A language task's examples: tokenized in the launcher, split for validation, and loaded with their images."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.compute
from transformers import PreTrainedTokenizerBase

from zlaunch.cache import file_digest
from zlaunch.data.batches import Examples, RowIndices, validation_split
from zlaunch.data.mixture import Mixture, Part, Weight, open_mixture, repeated, sources_of
from zlaunch.data.readers import Header
from zlaunch.data.sources import Opener, RowSource
from zlaunch.data.subsample import SubsampleOpener, subsample_note
from zlaunch.data.text.cache import TokenCache, TokenIndex, count_rows, text_header, tokenize
from zlaunch.data.text.encode import image_prompts
from zlaunch.data.text.entry_columns import EntryColumns
from zlaunch.data.text.layouts import RowFormat
from zlaunch.data.text.rows import BadRow
from zlaunch.data.text.vision import Vision, open_image
from zlaunch.errors import UsageError, ZlaunchError, some_of
from zlaunch.models.side_files import CODE_FILES, MODEL_SETTINGS, TOKENIZER_FILES, files_in
from zlaunch.progress import Progress
from zlaunch.spec import Spec
from zlaunch.spec.prompt_format import format_of_questions
from zlaunch.spec.schema import DatasetSpec
from zlaunch.tasks.language.markers import note_on_markers
from zlaunch.tasks.language.sequences import sequences_in
from zlaunch.tasks.language.tokenizer import Tokenization, auto_tokenizer_differs

_SILENT = Progress()


def prepare(
    spec: Spec, tokenization: Tokenization, row_format: RowFormat, progress: Progress, subsample: bool = False
) -> dict[str, Any]:
    """Fills the token cache, and describes it in JSON values for the ranks. A `subsample` is enough for a plan."""
    settings = _tokenizer_settings(spec, tokenization)

    def tokenized(parts: list[Part], key: str) -> tuple[TokenCache, dict[str, int]]:
        columns = [EntryColumns(part.entry, row_format, tokenization.no_images) for part in parts]
        cache = TokenCache.open(tokenize(parts, columns, tokenization.encoder, settings, progress))
        _check_vocabulary(cache, tokenization.tokenizer, tokenization.vocabulary)
        names = some_of((source.name for source in sources_of(parts)), 3)
        return cache, count_rows(cache, names, tokenization.max_length, key, progress)

    if auto_tokenizer_differs(tokenization.tokenizer):
        progress.note(
            f"transformers' {type(tokenization.tokenizer).__name__} splits some text otherwise than the model's "
            "tokenizer.json does. Training follows the file."
        )
    if note := note_on_markers(tokenization.tokenizer, spec.model):
        progress.note(note)
    if (
        spec.eval.prompts
        and any(one.prompt_format for one in spec.data.datasets)
        and not format_of_questions(spec.data)
    ):
        progress.note("eval.prompts get no `prompt_format`, since the rows do not share one with a single column.")
    progress.stage("Reading the data")
    training, validation = open_data(spec, row_format, progress, subsample)
    cache, counts = tokenized(training, "data.path")
    scale = _scale(sources_of(training))
    if scale > 1:
        progress.note(subsample_note(counts["read"], sources_of(training)))
        counts = {name: round(count * scale) for name, count in counts.items()}
    validation_cache = tokenized(validation, "data.eval")[0] if validation else None
    prepared = {
        "train": str(cache.folder),
        "held_out": str(validation_cache.folder) if validation_cache else None,
        "images": cache.has_images or bool(validation_cache and validation_cache.has_images),
        "chat": bool(cache.column("chat").any()),
        "has_several_sequences": not cache.column("first").all(),
        "layouts": cache.table.data.column("layout").unique().to_pylist(),
        "rows": counts,
        "scales": [scale, _scale(sources_of(validation))],
        "weights": [list(part.weight) for part in training],
        "parts": _extents(training, cache),
        "held_out_parts": _extents(validation, validation_cache) if validation_cache else [],
    }
    if not all(part.weight.is_plain for part in training):
        split(spec, prepared, progress=progress)  # for its notes
    return prepared


def open_data(spec: Spec, row_format: RowFormat, progress: Progress, subsample: bool = False) -> Mixture:
    def header_of(entry: DatasetSpec) -> Header:
        return text_header(EntryColumns(entry, row_format))

    if not subsample:
        return open_mixture(spec.data, Opener(progress=progress), header_of)
    opener = SubsampleOpener(progress=progress)
    mixture = open_mixture(spec.data, opener, header_of)
    return Mixture(*([replace(part, sources=opener.combined(part.sources)) for part in side] for side in mixture))


def open_examples(spec: Spec, prepared: dict[str, Any]) -> tuple[Examples, Examples | None]:
    """The training examples, and the validation examples if there are any."""
    index = TokenIndex(Path(prepared["train"]))
    training, validation = split(spec, prepared, index)
    if prepared["held_out"]:
        other = TokenIndex(Path(prepared["held_out"]))
        return index.examples(training), other.examples(_stretched(other.usable(), prepared["held_out_parts"])[0])
    return index.examples(training), None if validation is None else index.examples(validation)


def with_images(examples: Examples, vision: Vision) -> Examples:
    """These examples, with two more entries in each batch.

    "image_rows" says which of its sequences have images, and "processed" is the processor's output for those.
    """
    return replace(examples, load=partial(_load_with_images, examples, vision))


def _load_with_images(examples: Examples, vision: Vision, rows: list[int], step: int) -> dict[str, Any]:
    batch = examples.load(rows, step)
    records = [dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True)]
    prompts = [(record["where"], *prompt) for record in records for prompt in image_prompts(record)]
    image_rows = [number for number, (_, _, files) in enumerate(prompts) if files]
    if not image_rows:  # An extra, untrained row then runs the vision tower, or ranks would wait for each other.
        (tokens,) = vision.stand_in["input_ids"].tolist()
        return batch | {"stand_in": tokens, "processed": vision.stand_in, "image_rows": [len(prompts)]}
    places, texts, files = zip(*(prompts[number] for number in image_rows), strict=True)
    try:
        opened = {file: open_image(file) for file in set().union(*files)}  # The sides of a pair have the same.
        processed = vision.inputs(list(texts), [[opened[file] for file in some] for some in files])
    except BadRow as error:
        raise ZlaunchError(f"{error} Put it back; the same command then continues.") from error
    masked = zip(processed["input_ids"], processed["attention_mask"], strict=True)
    sequences = sequences_in(batch, "tokens")
    for where, number, (row, mask) in zip(places, image_rows, masked, strict=True):
        prompt = row[mask.bool()].tolist()
        if prompt[: len(sequences[number])] != sequences[number][: len(prompt)]:
            raise ZlaunchError(f"{where}: an image has changed since the run began. Put it back.")
    return batch | {"processed": processed, "image_rows": image_rows}


def identity(spec: Spec, prepared: dict[str, Any]) -> str:
    """The digest of the training tokens, by which a resumed run knows that its data is unchanged."""
    return TokenCache.open(Path(prepared["train"])).digest(split(spec, prepared)[0])


def split(
    spec: Spec, prepared: dict[str, Any], index: TokenIndex | None = None, progress: Progress = _SILENT
) -> tuple[RowIndices, RowIndices | None]:
    """An epoch's records, with their repeats, and those that `data.eval` holds out. A chat's records stay together."""
    index = index or TokenIndex(Path(prepared["train"]))
    usable, part_of = _stretched(index.usable(), prepared["parts"])
    starts = np.diff(index.groups()[usable], prepend=-1) != 0
    starts[1:] |= np.diff(usable) <= 0  # A subsample starts again there.
    groups = np.cumsum(starts) - 1
    validation = None
    if isinstance(spec.data.eval, int | float):
        trains = np.isin(groups, validation_split(groups[-1] + 1, spec.data.eval, spec.train.seed)[0])
        validation = usable[~trains]
        usable, part_of, groups = usable[trains], part_of[trains], groups[trains]
    weights = [Weight(*weight) for weight in prepared["weights"]]
    return usable[repeated(weights, part_of, spec.train.seed, progress, groups)], validation


def validation_places(spec: Spec, prepared: dict[str, Any]) -> list[str]:
    """The file and line of each row that `data.eval`, as a share or a number, takes for validation."""
    _, validation = split(spec, prepared)
    if validation is None:
        return []
    return list(dict.fromkeys(TokenCache.open(Path(prepared["train"])).places(validation)))


def with_most_images(spec: Spec, prepared: dict[str, Any]) -> int:
    """The number of the training example that has the most images, and among those the most tokens."""
    cache = TokenCache.open(Path(prepared["train"]))
    trained, _ = split(spec, prepared)
    images = pyarrow.compute.list_value_length(cache.table.data.column("images")).to_numpy()
    return int(np.lexsort((cache.column("size")[trained], images[trained]))[-1])


def _tokenizer_settings(spec: Spec, tokenization: Tokenization) -> list[Any]:
    """All that decides a row's tokens, beside the row and the code."""
    files = files_in(tokenization.folder, (*MODEL_SETTINGS, *TOKENIZER_FILES, *CODE_FILES))
    return [
        {file.name: file_digest(file) for file in files},
        [tokenization.tokenizer.chat_template, tokenization.vision and tokenization.vision.template],
        [tokenization.max_length, tokenization.encoder.new_tokens, tokenization.no_images],
        spec.model.model_dump(include={"add_tokens", "eos_token", "processor", "trust_remote_code"}),
        spec.data.model_dump(include={"overflow", "train_on", "system", "template", "reasoning"}),
    ]


def _scale(sources: list[RowSource]) -> float:
    """How many rows of the data each row of these sources stands for."""
    subsamples = [source.subsample for source in sources if source.subsample]
    return sum(one.total for one in subsamples) / max(1, sum(len(one.rows) for one in subsamples)) or 1


def _extents(parts: list[Part], cache: TokenCache) -> list[tuple[int, float]]:
    """The number of each part's records, and its scale."""
    records = np.bincount(cache.column("part"), minlength=len(parts)).tolist()
    return [(count, _scale(part.sources)) for count, part in zip(records, parts, strict=True)]


def _stretched(rows: RowIndices, extents: list[tuple[int, float]]) -> tuple[RowIndices, RowIndices]:
    """The records, with those of a subsample repeated up to the size of its data, and the part of each."""
    records, scales = zip(*extents, strict=True)
    parts = np.split(rows, np.searchsorted(rows, np.cumsum(records[:-1])))
    parts = [np.resize(part, round(len(part) * scale)) for part, scale in zip(parts, scales, strict=True)]
    return np.concatenate(parts), np.repeat(np.arange(len(parts)), list(map(len, parts)))


def _check_vocabulary(cache: TokenCache, tokenizer: PreTrainedTokenizerBase, vocabulary: int) -> None:
    """Refuses a token past the embedding, which would end training with an index error, perhaps hours in."""
    if max(tokenizer.get_vocab().values()) < vocabulary:
        return
    highest = pyarrow.compute.max(cache.flat("tokens")).as_py()
    if highest >= vocabulary:
        raise UsageError(
            f"the data holds the token {tokenizer.decode([highest])!r} (id {highest}), and the model's embedding has "
            f"only {vocabulary} rows. Remove that token, or give a model that matches its tokenizer.",
            "model.path",
        )
