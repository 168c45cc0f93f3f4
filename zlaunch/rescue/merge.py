"""Folds a sound adapter into its base model or pipeline."""

from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from zlaunch.compat.huggingface import class_for
from zlaunch.errors import UsageError
from zlaunch.progress import Progress
from zlaunch.rescue.architecture import Architecture
from zlaunch.rescue.base import fetched
from zlaunch.rescue.finding import Options
from zlaunch.rescue.results import model_lines, result_of
from zlaunch.spec.schema import ModelSpec
from zlaunch.tasks.task import READ_BACK, Result
from zlaunch.weights.download import fetch_settings, fetch_weights
from zlaunch.weights.export import ModelExport
from zlaunch.weights.lora import lora_layers
from zlaunch.weights.merge import Merge
from zlaunch.weights.pretrained import Pretrained
from zlaunch.weights.saved_adapter import DoesNotFit, SavedAdapter, lora_config
from zlaunch.weights.side_files import CODE_FILES, PROCESSOR_FILES, TOKENIZER_FILES, copy_files
from zlaunch.weights.verify import staged

VERIFIED = [*READ_BACK, "stock loader"]


def merge_model(adapter: Path, base: ModelSpec, out: Path, options: Options, progress: Progress) -> Result:
    saved = SavedAdapter(adapter)
    lora_config(saved.settings)  # refuses before the long download
    folder = fetched(base, progress)
    model, merge = merge_with(saved, folder, options.trust_remote_code)
    export = ModelExport(model, merge.changed, model.stored_precision if options.dtype == "auto" else options.dtype)
    progress.stage(f"Merging into {base.path}, and writing {out}")
    with staged(out) as draft:
        export.write(draft, merge.values())
        # The adapter's own may have the chat template and the stop tokens that it was trained with.
        copy_files(adapter if any(adapter.glob("tokenizer*")) else folder, draft, TOKENIZER_FILES)
        copy_files(adapter, draft, ["generation_config.json", *PROCESSOR_FILES])
        copy_files(folder, draft, CODE_FILES if options.trust_remote_code else ())
        export.check_stock_loader(draft)
    python = model_lines(Architecture(folder, options.trust_remote_code), out, options.trust_remote_code)
    return result_of(out, "merged model", export.layout, VERIFIED, python)


def merge_with(adapter: SavedAdapter, folder: Path, trust_remote_code: bool) -> tuple[Pretrained, Merge]:
    """A model with a vision tower has two classes, which name its layers differently. The adapter fits one."""
    own = Architecture(folder, trust_remote_code)
    if own.is_diffusers:
        raise UsageError(f"{folder} is one part of a pipeline. Give --base the whole pipeline.")

    def merged(model_class: type) -> tuple[Pretrained, Merge]:
        model = Pretrained(folder, model_class, own.config, torch.float32, **own.options)
        stored = getattr(own.config.get_text_config(), "vocab_size", None)  # a ViT, for one, has no tokens
        if stored and (vocabulary := adapter.vocabulary(model)) > stored:
            model = Pretrained(folder, model_class, own.config, torch.float32, vocabulary, **own.options)
        return model, adapter.merged_into(model)

    try:
        return merged(own.model_class)
    except DoesNotFit:
        if class_for(AutoModelForCausalLM, own.config) in (None, own.model_class):
            raise
        return merged(AutoModelForCausalLM)


def merge_pipeline(lora: Path, base: ModelSpec, out: Path, options: Options, progress: Progress) -> Result:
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
    progress.stage(f"Merging into {base.path}, and writing {out}")
    with staged(out) as draft:
        export.write(draft, ((f"{name}.{key}", v) for name, merge in merges.items() for key, v in merge.values()))
        export.check_stock_loader(draft)
    python = f"from diffusers import DiffusionPipeline\n\npipeline = DiffusionPipeline.from_pretrained({str(out)!r})"
    return result_of(out, "merged pipeline", export.layout, VERIFIED, python)
