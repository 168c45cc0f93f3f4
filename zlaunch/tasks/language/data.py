"""The examples of `sft` and `dpo`: tokenized in the launcher, then split into training and validation rows."""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.compute
from transformers import PreTrainedTokenizerBase

from zlaunch.cache import file_digest
from zlaunch.data.batches import Examples, RowIndices, validation_split
from zlaunch.data.sources import Opener, RowSource, training_sources, validation_sources
from zlaunch.data.subsample import Sampled, sample_note
from zlaunch.data.text.cache import TokenCache, TokenIndex, count_rows, header_of, tokenize
from zlaunch.data.text.layouts import Columns, Layouts
from zlaunch.errors import UsageError, some_of
from zlaunch.models.side_files import CODE_FILES, MODEL_SETTINGS, TOKENIZER_FILES, drifts, files_in
from zlaunch.progress import Progress
from zlaunch.spec import Spec
from zlaunch.tasks.language.tokenizer import Tokenization


def prepare(
    spec: Spec, reader: Tokenization, layouts: Layouts, progress: Progress, sampled: bool = False
) -> dict[str, Any]:
    max_length, model = reader.max_length, spec.model
    files = {f.name: file_digest(f) for f in files_in(reader.folder, (*MODEL_SETTINGS, *TOKENIZER_FILES, *CODE_FILES))}
    templates = [reader.tokenizer.chat_template, reader.vision and reader.vision.template]
    of_data = spec.data.model_dump(include={"columns", "overflow", "train_on", "system", "template", "reasoning"})
    settings = [files, templates, max_length, of_data, model.add_tokens, model.processor, reader.no_images]

    def prepared(sources: list[RowSource], key: str) -> tuple[Path, dict[str, int]]:
        names = some_of((source.name for source in sources), 3)
        columns = Columns(spec.data.columns, layouts, reader.no_images)
        folder = tokenize(sources, columns, reader.encoder, settings, progress)
        rows = TokenCache.open(folder)
        _check_vocabulary(rows, reader.tokenizer, reader.vocabulary)
        return folder, count_rows(rows, names, max_length, key, progress)

    if drifts(reader.tokenizer):
        progress.note(
            f"transformers' {type(reader.tokenizer).__name__} splits some text otherwise than the model's "
            "tokenizer.json does. Training follows the file."
        )
    progress.stage("Reading the data")
    header = header_of(Columns(spec.data.columns, layouts))
    opener = Sampled(header, progress=progress) if sampled else Opener(header, progress=progress)
    training, validation = training_sources(spec.data, opener), validation_sources(spec.data, opener)
    if both := {source.fingerprint for source in training} & {source.fingerprint for source in validation}:
        twin = next(source.name for source in validation if source.fingerprint in both)
        progress.note(f"The rows of {twin} are trained on too, so the validation loss will flatter the model.")
    folder, counts = prepared(training, "data.path")
    rows = TokenCache.open(folder)
    if (scale := _scale(training)) > 1:
        progress.note(sample_note(counts["read"], training))
        counts = {name: round(count * scale) for name, count in counts.items()}
    other = prepared(validation, "data.eval")[0] if validation else None
    return {
        "train": str(folder),
        "held_out": str(other) if other else None,
        "images": rows.has_images or bool(other and TokenCache.open(other).has_images),
        "chat": bool(rows.column("chat").any()),
        "has_several_sequences": not rows.column("first").all(),
        "layouts": rows.layouts(),
        "rows": counts,
        "scales": [scale, _scale(validation)],
    }


def open_examples(spec: Spec, prepared: dict[str, Any]) -> tuple[Examples, Examples | None]:
    rows = TokenIndex(Path(prepared["train"]))
    trained, held = split(spec, prepared)
    if prepared["held_out"]:
        validation = TokenIndex(Path(prepared["held_out"]))
        return rows.examples(trained), validation.examples(_stretched(validation.usable(), prepared["scales"][1]))
    return rows.examples(trained), None if held is None else rows.examples(held)


def identity(spec: Spec, prepared: dict[str, Any]) -> str:
    return TokenCache.open(Path(prepared["train"])).digest(split(spec, prepared)[0])


def split(spec: Spec, prepared: dict[str, Any]) -> tuple[RowIndices, RowIndices | None]:
    """The records that train, and those that `data.eval` holds out as a share. A chat's records stay together."""
    records = TokenIndex(Path(prepared["train"]))
    usable = _stretched(records.usable(), prepared["scales"][0])
    if not isinstance(spec.data.eval, float):
        return usable, None
    starts = np.diff(records.groups()[usable], prepend=-1) != 0
    starts[1:] |= np.diff(usable) <= 0  # where a sample repeats
    groups = np.cumsum(starts) - 1
    is_held = np.isin(groups, validation_split(groups[-1] + 1, spec.data.eval, spec.train.seed)[1])
    return usable[~is_held], usable[is_held]


def validation_places(spec: Spec, prepared: dict[str, Any]) -> list[str]:
    """Where the rows stand that were held out as a share."""
    held = split(spec, prepared)[1]
    return [] if held is None else list(dict.fromkeys(TokenCache.open(Path(prepared["train"])).places(held)))


def with_most_images(spec: Spec, prepared: dict[str, Any]) -> int:
    """The number of the training example that has the most images, and among those the most tokens."""
    rows = TokenCache.open(Path(prepared["train"]))
    trained, _ = split(spec, prepared)
    images = pyarrow.compute.list_value_length(rows.table.data.column("images")).to_numpy()
    return int(np.lexsort((rows.column("size")[trained], images[trained]))[-1])


def _scale(sources: list[RowSource]) -> float:
    """How many rows each of these stands for."""
    samples = [source.sample for source in sources if source.sample]
    return sum(sample.total for sample in samples) / max(1, sum(len(sample.rows) for sample in samples)) or 1


def _stretched(rows: RowIndices, scale: float) -> RowIndices:
    return rows if scale == 1 else np.resize(rows, round(len(rows) * scale))


def _check_vocabulary(rows: TokenCache, tokenizer: PreTrainedTokenizerBase, vocabulary: int) -> None:
    """A token past the embedding would end training with an index error, perhaps hours in."""
    if max(tokenizer.get_vocab().values()) < vocabulary:
        return
    highest = pyarrow.compute.max(pyarrow.compute.list_flatten(rows.table.data.column("tokens"))).as_py()
    if highest >= vocabulary:
        raise UsageError(
            f"the data holds the token {tokenizer.decode([highest])!r} (id {highest}), and the model's embedding has "
            f"only {vocabulary} rows. Remove that token, or give a model that matches its tokenizer.",
            "model.path",
        )
