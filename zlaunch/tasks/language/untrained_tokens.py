"""Finds what a base model never learnt: special tokens, whose rows a LoRA then trains, and unknown characters."""

from pathlib import Path

import numpy as np
import pyarrow.compute
import torch
from transformers import PreTrainedTokenizerBase

from zlaunch.adapters.token_rows import SavedRows, add_token_rows, frozen_tables
from zlaunch.data.text.cache import TokenCache
from zlaunch.errors import UsageError, some_of
from zlaunch.models.component import Component
from zlaunch.models.pretrained import Pretrained
from zlaunch.progress import Progress
from zlaunch.spec.schema import LoraSpec
from zlaunch.tensors.reader import known_shapes

# A row's distance from its nearest neighbour, in typical row lengths. That of <|im_end|> is 0.02 in SmolLM2-135M and
# 0.2 in its instruct model; ordinary tokens have 0.4 or more.
LEAST_DISTANCE = 0.1
_COLUMNS = 256  # enough to measure a distance


def with_token_rows(
    lora: LoraSpec,
    base: Pretrained,
    component: Component,
    tokenizer: PreTrainedTokenizerBase,
    saved: dict[str, SavedRows],
    data: Path | None,
    progress: Progress,
) -> LoraSpec:
    """Has the LoRA train the rows of `lora.train_tokens`, by default the special tokens that the base never learnt.

    Tokens that pretraining never saw end with nearly the same row in the head. No LoRA can then make one of them
    likelier than the others, so a base model that is given a chat template would never close its answers.

    `saved` are the rows of the adapter to start from. `data` is the token cache's folder, if it is to be searched.
    """
    ids = {token for rows in saved.values() for token in rows.ids}
    if lora.train_tokens is not None:
        ids |= _ids_of(lora.train_tokens, base, tokenizer)
    elif data and not known_shapes():
        if found := set(_never_trained(base, tokenizer, data)) - ids:
            names = some_of(tokenizer.convert_ids_to_tokens(sorted(found)))
            progress.note(
                f"The base model never learnt {names}, so those rows of its embedding and head train too "
                "(lora.train_tokens). vLLM and llama.cpp take that only as a merged model (export.merge)."
            )
        ids |= found
    if ids:
        add_token_rows(base, component, list(ids), saved)
    return lora.but(train_tokens=tokenizer.convert_ids_to_tokens(sorted(ids)))


def note_unknown_tokens(cache: TokenCache, tokenizer: PreTrainedTokenizerBase, progress: Progress) -> None:
    """Names the rows with text that the tokenizer can't spell. T5's, for one, has no braces and few alphabets."""
    if tokenizer.unk_token_id in (None, tokenizer.eos_token_id):
        return
    rows: list[int] = []
    start = 0
    for tokens in cache.table.data.column("tokens").chunks:
        is_unknown = pyarrow.compute.list_flatten(tokens).to_numpy() == tokenizer.unk_token_id
        rows += (start + np.unique(pyarrow.compute.list_parent_indices(tokens).to_numpy()[is_unknown])).tolist()
        start += len(tokens)
    if rows:
        progress.note(
            f"{len(rows):,} of {start:,} rows have characters that the tokenizer lacks, and turns into "
            f"{tokenizer.unk_token}: {', '.join(cache.places(np.array(rows[:3])))}. See `zlaunch data`."
        )


def _indistinct(table: torch.Tensor, ids: list[int]) -> list[int]:
    """The tokens whose rows nearly equal another row, or the mean of all, as a new row does."""
    rows = table[:, :: max(1, table.shape[1] // _COLUMNS)].float()
    rows = rows - rows.mean(0)
    lengths = rows.norm(dim=1)
    found = []
    for part in torch.tensor(ids, dtype=torch.long).split(64):
        distances = torch.cdist(rows[part], rows)
        distances[torch.arange(len(part)), part] = lengths[part]
        found += part[distances.amin(1) <= LEAST_DISTANCE * lengths.median()].tolist()
    return found


def _never_trained(base: Pretrained, tokenizer: PreTrainedTokenizerBase, data: Path) -> list[int]:
    """The tokens that the head can't produce. If there are any, also those that the embedding can't tell apart."""
    model = base.module
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    tables = [model.get_submodule(name) for name in frozen_tables(base)]
    if head not in tables:
        return []
    special = [number for number, token in tokenizer.added_tokens_decoder.items() if token.content.strip()]
    read, taught = _occurring(special, data)
    weight = base.read(base.name_of(head.weight))
    # torch starts the padding's row at zero, which says nothing about a model with random weights.
    taught = [token for token in taught if token != getattr(embedding, "padding_idx", None) or weight[token].any()]
    found = _indistinct(weight, taught)
    if found and embedding in tables:
        found += _indistinct(base.read(base.name_of(embedding.weight)), read)
    return found


def _occurring(ids: list[int], data: Path) -> tuple[list[int], list[int]]:
    """Which of these tokens occur in the data, and which of them it trains on."""
    read: set[int] = set()
    taught: set[int] = set()
    for batch in TokenCache.open(data).table.select_columns(["tokens", "trained"]).with_format("arrow").iter(1000):
        tokens, trained = (pyarrow.compute.list_flatten(batch[name]).to_numpy() for name in ("tokens", "trained"))
        is_wanted = np.isin(tokens, ids)
        read.update(np.unique(tokens[is_wanted]).tolist())
        taught.update(np.unique(tokens[is_wanted & trained]).tolist())
    return sorted(read), sorted(taught)


def _ids_of(tokens: list[str], base: Pretrained, tokenizer: PreTrainedTokenizerBase) -> set[int]:
    known = tokenizer.get_vocab() if tokens else {}
    rows = base.module.config.get_text_config().vocab_size
    if unknown := [token for token in tokens if known.get(token, rows) >= rows]:
        raise UsageError(
            f"the model has no token {unknown[0]!r}. A new one belongs in model.add_tokens.", "lora.train_tokens"
        )
    return {known[token] for token in tokens}
