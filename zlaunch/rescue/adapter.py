"""Writes a peft adapter, or a pipeline's LoRA, from rescued tensors."""

import json
import math
import re
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from transformers import AutoModelForCausalLM

from zlaunch.adapters.lora import Merge, lora_layers
from zlaunch.adapters.saved import (
    ADAPTER_CONFIG,
    ADAPTER_FILE,
    LORA_KEY,
    PEFT_PREFIX,
    DoesNotFit,
    SavedAdapter,
    lora_config,
    unfoldable,
)
from zlaunch.compat.huggingface import from_config, has_class_for
from zlaunch.errors import UsageError, ZlaunchError, some_of
from zlaunch.export.model import ModelExport
from zlaunch.export.result import READ_BACK, Result, hide_config_paths, published_base, write_card
from zlaunch.models.component import parameters_on_meta
from zlaunch.models.download import fetch_settings, fetch_weights
from zlaunch.models.pretrained import Pretrained
from zlaunch.models.side_files import CODE_FILES, PROCESSOR_FILES, TOKENIZER_FILES, amend_config, copy_files
from zlaunch.progress import Progress
from zlaunch.rescue.architecture import Architecture
from zlaunch.rescue.base import base_of, fetched, required
from zlaunch.rescue.finding import FoundTensors, Options, Rekeyed
from zlaunch.rescue.model import model_lines, result_of
from zlaunch.rescue.sources import LORA_SETTINGS, unwrap_adapter
from zlaunch.spec import paths
from zlaunch.spec.schema import ModelSpec
from zlaunch.tensors.stream import LORA_FILE, PRECISIONS, Layout, Source, Weights, streamed
from zlaunch.tensors.writer import staged, verify_tensors, write_tensors

# MERGED rescue.adapted_class: Which class an adapter was trained on, where that is not the one that its base's config
# names.

_CLASSES_BY_TASK = {
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "FEATURE_EXTRACTION": "AutoModel",
}
_LABEL_KEYS = ("id2label", "label2id", "problem_type", "pad_token_id")
_ODD_NUMBER = 7919  # of labels, which no other dimension of a model is likely to have


def candidate_classes(settings: dict[str, Any], base: Architecture) -> list[Any]:
    """The likeliest first. A model with a vision tower has two classes, which name its layers differently."""
    name = _CLASSES_BY_TASK.get(settings.get("task_type") or "") or _auto_mapping(settings).get("base_model_class")
    declared = getattr(transformers, name, None) if isinstance(name, str) else None
    usable = [kind for kind in (transformers.AutoModelForCausalLM, declared) if _can_build(kind, base.config)]
    return [declared] if declared in usable and has_labels(declared) else [base.model_class, *usable]


def has_labels(model_class: Any) -> bool:
    return bool(re.search("Classification|QuestionAnswering", model_class.__name__))


def config_changes(
    settings: dict[str, Any], layout: Layout, base: Architecture, model_class: Any, saved_config: Path | None
) -> dict[str, Any]:
    """What the config said otherwise in training. peft stores none of it, but a head's shape gives its labels."""
    changes = dict(_auto_mapping(settings).get("config") or {})
    if not has_labels(model_class):
        return changes
    if saved_config:
        saved = json.loads(saved_config.read_bytes())
        changes = {key: saved[key] for key in _LABEL_KEYS if saved.get(key) is not None} | changes
    count = _label_count(layout, base, model_class)
    if count and count != len(changes.get("id2label") or base.config.id2label):
        changes["id2label"] = {number: f"LABEL_{number}" for number in range(count)}
    if "id2label" in changes:
        changes["id2label"] = {int(number): label for number, label in changes["id2label"].items()}
        changes["label2id"] = {label: number for number, label in changes["id2label"].items()}
    return changes


def changed_config(base: Architecture, changes: dict[str, Any]) -> Any:
    return type(base.config).from_dict(base.config.to_dict() | changes) if changes else base.config


def _auto_mapping(settings: dict[str, Any]) -> dict[str, Any]:
    return mapping if isinstance(mapping := settings.get("auto_mapping"), dict) else {}


def _can_build(model_class: Any, config: Any) -> bool:
    if not isinstance(model_class, type):
        return False
    if issubclass(model_class, transformers.PreTrainedModel):
        return getattr(model_class, "config_class", None) is type(config)
    return model_class.__name__.startswith("AutoModel") and has_class_for(model_class, config)


def _label_count(layout: Layout, base: Architecture, model_class: Any) -> int | None:
    labels = {number: str(number) for number in range(_ODD_NUMBER)}
    with parameters_on_meta():
        module = from_config(model_class, changed_config(base, {"id2label": labels}), **base.options)
    keys = [PEFT_PREFIX + name for name, own in module.named_parameters() if own.shape[:1] == (_ODD_NUMBER,)]
    return next((layout[key].shape[0] for key in keys if key in layout), None)


# MERGED rescue.merge: Folds a sound adapter into its base model or pipeline.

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
    from zlaunch.adapters.pipeline import adapted_parts
    from zlaunch.export.pipeline import PipelineExport
    from zlaunch.models.pipeline import SETTINGS, PipelineFolder
    from zlaunch.models.single_file import converted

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


def export_adapter(
    tensors: FoundTensors, out: Path, options: Options, progress: Progress, check: bool = True
) -> Result:
    """`check` also puts the adapter on its base, where that is on this machine."""
    if tensors.lacks_alpha != (options.alpha is not None):
        raise UsageError(
            "This LoRA's alpha is stored nowhere. Add --alpha, with the lora_alpha that it was trained with."
            if tensors.lacks_alpha
            else "This LoRA has its own alpha. Remove --alpha."
        )
    tensors = _with_resized_embeddings(tensors, options, progress)
    if tensors.kind == "adapter" and not tensors.origin.name.startswith("adapter_model"):
        with suppress(ZlaunchError):  # without its base, its keys stay as they are
            if (named := base_of(tensors, options)) and (options.base or paths.exists(named.path)):
                unwrap_adapter(tensors, Architecture(fetch_settings(named), options.trust_remote_code))
    layout = {
        key: info._replace(dtype=PRECISIONS.get(options.dtype, info.dtype)) if info.dtype.is_floating_point else info
        for key, info in tensors.weights.layout.items()
    }
    with staged(out) as folder:
        if tensors.kind == "LoRA":
            _write(folder / LORA_FILE, tensors.weights, layout, _lora_metadata(tensors, options))
            copy_files(tensors.homes[0], folder, ["text_encoder*/adapter_*"])
            python = f"pipeline.load_lora_weights({str(out)!r}, weight_name={LORA_FILE!r})"
            return result_of(out, "LoRA", layout, READ_BACK, python)
        _write(folder / ADAPTER_FILE, tensors.weights, layout, {})
        if extras := tensors.extras:
            name = "value_head" if all(key.startswith("v_head.") for key in extras.layout) else "other_weights"
            _write(folder / f"{name}.safetensors", extras, extras.layout, {})
            progress.note(f"{some_of(extras.layout, 2)} trained outside the adapter, and is in {name}.safetensors.")
        if tensors.settings and (home := tensors.home_of(ADAPTER_CONFIG)):
            copy_files(home, folder, [ADAPTER_CONFIG])
        else:
            settings = {"peft_type": "LORA"} | (published_base(options.base) if options.base else {})
            settings |= _settings_from_shapes(layout, PEFT_PREFIX, options.alpha)
            (folder / ADAPTER_CONFIG).write_text(json.dumps(settings, indent=2) + "\n")
        copy_files(tensors.homes[0], folder, ["generation_config.json", *PROCESSOR_FILES])
        if home := tensors.home_of("tokenizer*"):
            copy_files(home, folder, TOKENIZER_FILES)
        base = _base_if_found(tensors, options, progress) if check else None
        adapted = _fitted(folder, tensors, base, progress)
    verified = [*READ_BACK, "peft's loader, on its base"] if adapted else READ_BACK
    return result_of(out, "adapter", layout, verified, _loading_lines(tensors, out, base, adapted))


def _with_resized_embeddings(tensors: FoundTensors, options: Options, progress: Progress) -> FoundTensors:
    """peft saves even frozen embeddings when tokens were added, since their new rows are nowhere else."""
    if not (embeddings := tensors.embeddings):
        return tensors
    try:
        folder = fetch_settings(required(base_of(tensors, options), "This"), ("config.json",))
        config = json.loads((folder / "config.json").read_bytes())
        vocabulary = config.get("text_config", config)["vocab_size"]
    except (ZlaunchError, OSError, ValueError, KeyError):
        progress.note("The base model was not found. If tokens were added to it, export again with --base.")
        return tensors
    resized = {key: (embeddings, key) for key, info in embeddings.layout.items() if info.shape[0] != vocabulary}
    return replace(tensors, weights=Rekeyed(resized | tensors.weights.origins))


def _write(path: Path, weights: Weights, layout: Layout, metadata: dict[str, str]) -> None:
    verify_tensors(path, layout, write_tensors(path, layout, streamed(weights), math.inf, metadata))


def _lora_metadata(tensors: FoundTensors, options: Options) -> dict[str, str]:
    if not tensors.lacks_alpha:
        return tensors.metadata
    layout = tensors.weights.layout
    settings = {
        f"{part}.{key}": value
        for part in sorted({key.partition(".")[0] for key in layout})
        for key, value in _settings_from_shapes(layout, f"{part}.", options.alpha).items()
    }
    return tensors.metadata | {LORA_SETTINGS: json.dumps(settings)}


def _settings_from_shapes(layout: Layout, prefix: str, alpha: float | None) -> dict[str, Any]:
    own = {key.removeprefix(prefix): info for key, info in layout.items() if key.startswith(prefix)}
    ranks = {key[: at.start()]: own[key].shape[0] for key in own if (at := re.search(r"\.lora_(embedding_)?A", key))}
    ((rank, _),) = Counter(ranks.values()).most_common(1)
    whole = {key.rpartition(".")[0] for key in own if not LORA_KEY.search(key) and ".base_layer." not in key}
    settings = {
        "r": rank,
        "lora_alpha": int(alpha) if alpha and alpha.is_integer() else alpha,
        "target_modules": sorted(ranks),
        "rank_pattern": {layer: other for layer, other in ranks.items() if other != rank},
        "modules_to_save": sorted(whole),
        "use_dora": any("lora_magnitude_vector" in key for key in own),
    }
    return {key: value for key, value in settings.items() if value}


def _base_if_found(tensors: FoundTensors, options: Options, progress: Progress) -> ModelSpec | None:
    try:
        return base_of(tensors, options)
    except UsageError as error:
        progress.note(f"The adapter was not confirmed on its base. {error}")
        return None


def _fitted(folder: Path, tensors: FoundTensors, base: ModelSpec | None, progress: Progress) -> Adapted | None:
    """A base that does not fit, as after adding tokens, is no reason to give up the rescued weights."""
    if not base or not paths.exists(f"{base.path}/config.json") or unfoldable(SavedAdapter(folder).settings):
        return None
    home = tensors.home_of("config.json")
    try:
        return merge_with(folder, Path(base.path), base.trust_remote_code, home / "config.json" if home else None)
    except ZlaunchError as error:
        progress.note(f"The adapter was not confirmed on {base.path}: {error}")
        return None


def _loading_lines(tensors: FoundTensors, out: Path, base: ModelSpec | None, adapted: Adapted | None) -> str:
    lines = ["from peft import PeftModel"]
    model_class = adapted.model.model_class if adapted else base and _likely_class(tensors, base)
    if base and model_class:
        options = dict(adapted.config_changes) if adapted else {}
        options |= base.model_dump(include={"revision", "trust_remote_code"}, exclude_defaults=True)
        arguments = ", ".join([repr(base.path), *(f"{name}={value!r}" for name, value in options.items())])
        lines += [f"from transformers import {model_class.__name__}", ""]
        lines.append(f"base = {model_class.__name__}.from_pretrained({arguments})")
        if adapted and adapted.model.grown:
            lines.append(f"base.resize_token_embeddings({adapted.model.module.config.get_text_config().vocab_size})")
    else:
        lines += ["", "base = ...  # the model that training began from"]
    return "\n".join([*lines, f"model = PeftModel.from_pretrained(base, {str(out)!r})"])


def _likely_class(tensors: FoundTensors, base: ModelSpec) -> type | None:
    """Without the base's weights, its config still shows whether its own class has the adapter's layers."""
    if (tensors.settings or {}).get("task_type") != "CAUSAL_LM":
        return None
    layers = {key[: found.start()] for key in tensors.weights.layout if (found := LORA_KEY.search(key))}
    with suppress(ZlaunchError):
        own = Architecture(fetch_settings(base), base.trust_remote_code)
        if layers & {PEFT_PREFIX + name for name, _ in own.module.named_modules()}:
            return own.model_class
    return AutoModelForCausalLM
