"""Folds a sound adapter into its base model or pipeline."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch

from zlaunch.errors import UsageError, some_of
from zlaunch.progress import Progress
from zlaunch.rescue.adapted_class import candidate_classes, changed_config, config_changes, has_labels
from zlaunch.rescue.architecture import Architecture
from zlaunch.rescue.base import fetched
from zlaunch.rescue.finding import Options
from zlaunch.rescue.results import model_lines, result_of
from zlaunch.spec import paths
from zlaunch.spec.schema import ModelSpec
from zlaunch.tasks.task import READ_BACK, Result
from zlaunch.weights.card import hide_config_paths, write_card
from zlaunch.weights.download import fetch_settings, fetch_weights
from zlaunch.weights.export import ModelExport
from zlaunch.weights.lora import lora_layers
from zlaunch.weights.merge import Merge
from zlaunch.weights.pretrained import Pretrained
from zlaunch.weights.saved_adapter import ADAPTER_FILE, PEFT_PREFIX, DoesNotFit, SavedAdapter, lora_config
from zlaunch.weights.side_files import CODE_FILES, PROCESSOR_FILES, TOKENIZER_FILES, amend_config, copy_files
from zlaunch.weights.source import Source
from zlaunch.weights.verify import staged

VERIFIED = [*READ_BACK, "stock loader"]
Facts = dict[str, Any] | None  # for the model card; None where zlaunch has no record of the training


class Adapted(NamedTuple):
    """A base model with an adapter that fits it."""

    model: Pretrained
    merge: Merge
    config_changes: dict[str, Any]


def merge_model(
    adapter: Path,
    base: ModelSpec,
    out: Path,
    options: Options,
    progress: Progress,
    facts: Facts,
    saved_config: Path | None,
) -> Result:
    """`saved_config` is a config.json that was saved with the adapter, and may name a classifier's labels."""
    lora_config(SavedAdapter(adapter).settings)  # these two refuse before the long download
    _refuse_quantized(base)
    folder = fetched(base, progress)
    model, merge, changes = merge_with(adapter, folder, options.trust_remote_code, saved_config)
    export = ModelExport(model, merge.changed, model.stored_precision if options.dtype == "auto" else options.dtype)
    if has_labels(model.model_class):
        changes |= {"architectures": [type(model.module).__name__]}
    progress.stage(f"Merging into {base.path}, and writing {out}")
    with staged(out) as draft:
        export.write(draft, merge.values())
        amend_config(draft, **changes)
        # The adapter's own may have the chat template and the stop tokens that it was trained with.
        copy_files(adapter if any(adapter.glob("tokenizer*")) else folder, draft, TOKENIZER_FILES)
        copy_files(adapter, draft, ["generation_config.json", *PROCESSOR_FILES])
        copy_files(folder, draft, CODE_FILES if options.trust_remote_code else ())
        export.check_stock_loader(draft)
        python = model_lines(Architecture(draft, options.trust_remote_code), out, options.trust_remote_code)
        _make_publishable(draft, out, base, "transformers", facts, python)
    return result_of(out, "merged model", export.layout, VERIFIED, python)


def merge_with(adapter: Path, folder: Path, trust_remote_code: bool, saved_config: Path | None = None) -> Adapted:
    """Puts the adapter on the first class that it fits."""
    saved, layout = SavedAdapter(adapter), Source(adapter, (ADAPTER_FILE,)).layout
    own = Architecture(folder, trust_remote_code)
    if own.is_diffusers:
        raise UsageError(f"{folder} is one part of a pipeline. Give --base the whole pipeline.")

    def adapted(model_class: type) -> Adapted:
        changes = config_changes(saved.settings, layout, own, model_class, saved_config)
        config = changed_config(own, changes)
        model = Pretrained(folder, model_class, config, torch.float32, **own.options)
        stored = getattr(config.get_text_config(), "vocab_size", None)  # a ViT, for one, has no tokens
        if stored and (vocabulary := saved.vocabulary(model)) > stored:
            model = Pretrained(folder, model_class, config, torch.float32, vocabulary, **own.options)
        if random := [name for name in model.fresh if name in model.head_names and PEFT_PREFIX + name not in layout]:
            raise DoesNotFit(f"neither the adapter nor {folder} has {some_of(random, 2)}, so the head is lost.")
        return Adapted(model, saved.merged_into(model), changes)

    misfits = []
    for model_class in candidate_classes(saved.settings, own):
        try:
            return adapted(model_class)
        except DoesNotFit as misfit:
            misfits.append(misfit)
    raise misfits[0]


def _refuse_quantized(base: ModelSpec) -> None:
    with suppress(OSError, ValueError):  # what is wrong with its config is said later
        if json.loads((fetch_settings(base) / "config.json").read_bytes()).get("quantization_config"):
            raise UsageError(
                f"{base.path} is quantized, and a LoRA is merged into 16-bit weights. "
                "Give the 16-bit model that it was made from with --base."
            )


def merge_pipeline(
    lora: Path, base: ModelSpec, out: Path, options: Options, progress: Progress, facts: Facts
) -> Result:
    # These import diffusers, which most merges have no use for.
    from zlaunch.weights.pipeline import SETTINGS, PipelineFolder
    from zlaunch.weights.pipeline_export import PipelineExport
    from zlaunch.weights.saved_lora import adapted_parts
    from zlaunch.weights.single_file import converted

    pipeline = PipelineFolder(
        converted(base, progress) if Path(base.path).is_file() else fetch_settings(base, SETTINGS)
    )
    fetch_weights(base, pipeline.folder, progress, pipeline.weight_names())
    models = adapted_parts(pipeline, lora)
    merges = {name: Merge(model, lora_layers(model.module).values()) for name, model in models.items()}
    export = PipelineExport(pipeline, models, {name: merge.changed for name, merge in merges.items()}, options.dtype)
    python = f"from diffusers import DiffusionPipeline\n\npipeline = DiffusionPipeline.from_pretrained({str(out)!r})"
    progress.stage(f"Merging into {base.path}, and writing {out}")
    with staged(out) as draft:
        export.write(draft, ((f"{name}.{key}", v) for name, merge in merges.items() for key, v in merge.values()))
        export.check_stock_loader(draft)
        _make_publishable(draft, out, base, "diffusers", facts, python)
    return result_of(out, "merged pipeline", export.layout, VERIFIED, python)


def _make_publishable(draft: Path, out: Path, base: ModelSpec, library: str, facts: Facts, python: str) -> None:
    header = {"library_name": library}
    if paths.is_hub_id(base.path):
        header["base_model"] = base.path
    else:
        hide_config_paths(draft)
    if facts:
        write_card(draft, out, header, "Fine-tuned merged model", facts, python)
