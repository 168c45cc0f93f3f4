"""Finds the base of a rescued peft adapter or diffusers LoRA, and hands both to the export formats or to a merge."""

import json
import math
import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM

from zlaunch.adapters.lora_files import denoiser_of_file, lora_file_of, lora_folder_of
from zlaunch.adapters.methods import adapted_layers, is_adapter_tensor
from zlaunch.adapters.saved import (
    ADAPTER_CONFIG,
    PEFT_PREFIX,
    DoesNotFit,
    Merge,
    SavedAdapter,
    peft_config,
    read_diffusers_lora,
    unsupported,
)
from zlaunch.compat.huggingface import from_config, has_class_for
from zlaunch.errors import UsageError, ZlaunchError, some_of
from zlaunch.export.base_loading import base_lines
from zlaunch.export.diffusers_lora import DiffusersLoraFormat
from zlaunch.export.model import MergedModel
from zlaunch.export.peft import PeftFormat, published_base
from zlaunch.export.result import Format, Loader, Result, SideFiles, save_result
from zlaunch.files import write_json
from zlaunch.models.classifier import INNER_PADDING, Classifier, outputs_of
from zlaunch.models.component import parameters_on_meta
from zlaunch.models.download import fetch_side_files
from zlaunch.models.overrides import Overrides, overrides_of_adapter
from zlaunch.models.prequantized import stored_quantization, without_quantization
from zlaunch.models.pretrained import Pretrained, read_config
from zlaunch.models.side_files import CODE_FILES, PROCESSOR_FILES, TOKENIZER_FILES
from zlaunch.noise_levels import NOISE_LEVEL_KEY, NOISE_LEVELS
from zlaunch.progress import Progress
from zlaunch.rescue import ExportOptions
from zlaunch.rescue.architecture import Architecture, unwrap_adapter
from zlaunch.rescue.base import base_of, fetch_base, require_base
from zlaunch.rescue.contents import FoundTensors, Rekeyed
from zlaunch.spec import paths
from zlaunch.spec.schema import ModelSpec
from zlaunch.tasks.language.classify import padding_token
from zlaunch.tasks.language.tokenizer import read_tokenizer
from zlaunch.tensors.reader import PRECISIONS, TensorStream, WeightLayout, cast_layout, streamed
from zlaunch.tensors.writer import save_tensors

_CLASSES_BY_TASK = {
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "FEATURE_EXTRACTION": "AutoModel",
}
_LABEL_KEYS = ("id2label", "label2id", "problem_type", "pad_token_id")
_ODD_NUMBER = 7919  # of labels, which no other dimension of a model is likely to have
_GENERATION_FILES = ("generation_config.json", *PROCESSOR_FILES)


class _Adapted(NamedTuple):
    model: Pretrained
    merge: Merge
    config_changes: dict[str, Any]
    declared_class: type  # the one that the base's config names
    overrides: Overrides


@dataclass(kw_only=True)
class _MergedFiles(SideFiles):
    overrides: Overrides

    def write(self, folder: Path) -> None:
        super().write(folder)
        self.overrides.amend_config(folder)


def export_adapter(
    tensors: FoundTensors, out: Path, options: ExportOptions, progress: Progress, check: bool = True
) -> Result:
    """Saves a peft adapter or a diffusers LoRA. `check` also puts the first on its base, if that is on this machine."""
    if tensors.lacks_alpha != (options.alpha is not None):
        raise UsageError(
            "This LoRA's alpha is stored nowhere. Add --alpha, with the lora_alpha that it was trained with."
            if tensors.lacks_alpha
            else "This LoRA has its own alpha. Remove --alpha."
        )
    tensors = _with_resized_embeddings(tensors, options, progress)
    if tensors.kind == "adapter" and not tensors.origin.name.startswith("adapter_model"):
        with suppress(ZlaunchError):  # Without its base, its keys stay as they are.
            if (named := base_of(tensors, options)) and (options.base or paths.exists(named.path)):
                unwrap_adapter(
                    tensors, Architecture(fetch_side_files(named), options.trust_remote_code, dequantized=True)
                )
    layout = cast_layout(tensors.weights.layout, PRECISIONS.get(options.dtype))
    if tensors.kind == "LoRA":
        parts = sorted({key.partition(".")[0] for key in layout}) if tensors.lacks_alpha else []
        settings = {part: _settings_from_shapes(layout, f"{part}.", options.alpha) for part in parts}
        lora = DiffusersLoraFormat(layout, settings, tensors.metadata)
        is_for_one_of_two = denoiser_of_file(tensors.origin)
        home = lora_folder_of(tensors.origin) if is_for_one_of_two else tensors.folders[0]
        side_files = SideFiles([] if tensors.stands_alone else [(home, ["text_encoder*/adapter_*"])])
        if is_for_one_of_two:
            return save_result(_LoraOfEachDenoiser(tensors, options), (), out, side_files=side_files)
        return save_result(lora, streamed(tensors.weights), out, side_files=side_files)
    return save_result(_RescuedAdapter(tensors, layout, options, progress, check), streamed(tensors.weights), out)


def merged_model(
    adapter: Path, base: ModelSpec, options: ExportOptions, progress: Progress, saved_config: Path | None
) -> tuple[Format, SideFiles]:
    """`saved_config` is a config.json that was saved with the peft adapter, and may name a classifier's labels."""
    peft_config(SavedAdapter(adapter).settings)  # These two refuse before the long download.
    _refuse_unreadable_quantization(base)
    folder = fetch_base(base, progress)
    model, merge, changes, model_class, overrides = _put_on_base(
        adapter, folder, options.trust_remote_code, saved_config
    )
    if _has_labels(model.model_class) or model.model_class is AutoModelForSeq2SeqLM:
        model_class = model.model_class
        changes |= {"architectures": [type(model.module).__name__]}
    loader = Loader("transformers", model_class.__name__, options.trust_remote_code)
    copies = [
        # The adapter's own may have the chat template and the stop tokens that it was trained with.
        (adapter if any(adapter.glob("tokenizer*")) else folder, TOKENIZER_FILES),
        (adapter, _GENERATION_FILES),
        (folder, CODE_FILES if options.trust_remote_code else ()),
    ]
    return MergedModel(model, merge, options.dtype, loader), _MergedFiles(copies, changes, overrides=overrides)


def merged_pipeline(lora: Path, base: ModelSpec, options: ExportOptions, progress: Progress) -> Format:
    # These import diffusers, which most merges have no use for.
    from zlaunch.export.pipeline import MergedPipeline
    from zlaunch.models.bases import fetch_parts, fetch_pipeline
    from zlaunch.models.pipeline import PipelineFolder

    pipeline = PipelineFolder(fetch_pipeline(base, progress))
    fetch_parts(base, pipeline, progress)
    return MergedPipeline(pipeline, read_diffusers_lora(pipeline, lora), options.dtype)


class _LoraOfEachDenoiser(Format):
    """A LoRA of one or both of Wan 2.2's denoisers, laid out as a run's result. It has its values, and takes none."""

    kind = DiffusersLoraFormat.kind
    library = DiffusersLoraFormat.library

    def __init__(self, tensors: FoundTensors, options: ExportOptions) -> None:
        self.layout = {}
        self._files: dict[Path, tuple[DiffusersLoraFormat, Rekeyed]] = {}
        found = {denoiser_of_file(one.origin): one for one in (tensors, tensors.partner) if one}
        if tensors.partner and found.keys() != NOISE_LEVELS.keys():
            raise UsageError(f"{tensors.origin} and {tensors.partner.origin} are not one for each denoiser.")
        for part, level in NOISE_LEVELS.items():
            if one := found.get(part):
                layout = cast_layout(one.weights.layout, PRECISIONS.get(options.dtype))
                form = DiffusersLoraFormat(layout, {}, one.metadata | {NOISE_LEVEL_KEY: level})
                self._files[lora_file_of(part).parent] = form, one.weights
                self.layout |= {f"{level}.{key}": info for key, info in layout.items()}

    def write(self, folder: Path, values: TensorStream) -> None:
        for inner, (form, weights) in self._files.items():
            (folder / inner).mkdir(exist_ok=True)
            form.write(folder / inner, streamed(weights))

    def loading(self, path: Path) -> list[str]:
        return [line for inner, (form, _) in self._files.items() for line in form.loading(path / inner)]


class _RescuedAdapter(PeftFormat):
    """A peft adapter with the config that was saved beside it, or else with one that its shapes give."""

    def __init__(
        self, tensors: FoundTensors, layout: WeightLayout, options: ExportOptions, progress: Progress, check: bool
    ) -> None:
        super().__init__(layout, None, ["base = ...  # the model that training began from"])
        self._tensors = tensors
        self._options = options
        self._progress = progress
        self._is_checked = check

    def write(self, folder: Path, values: TensorStream) -> None:
        super().write(folder, values)
        tensors = self._tensors
        if extras := tensors.extras:
            stem = "value_head" if all(key.startswith("v_head.") for key in extras.layout) else "other_weights"
            file = folder / f"{stem}.safetensors"
            save_tensors(file, extras.layout, streamed(extras), math.inf)
            self._progress.note(f"{some_of(extras.layout, 2)} trained outside the adapter, and is in {file.name}.")
        copies: list[tuple[Path, tuple[str, ...]]] = [(tensors.folders[0], _GENERATION_FILES)]
        if tensors.settings and (home := tensors.folder_with(ADAPTER_CONFIG)):
            copies.append((home, (ADAPTER_CONFIG,)))
        else:
            named = published_base(self._options.base) if self._options.base else {}
            shape = _settings_from_shapes(self.layout, PEFT_PREFIX, self._options.alpha)
            write_json(folder / ADAPTER_CONFIG, {"peft_type": "LORA", **named, **shape})
        if home := tensors.folder_with("tokenizer*"):
            copies.append((home, TOKENIZER_FILES))
        SideFiles(copies).write(folder)

    def check_stock_loader(self, folder: Path) -> None:
        """A base that is gone or does not fit, as after adding tokens, is no reason to give up the rescued weights."""
        try:
            base = base_of(self._tensors, self._options) if self._is_checked else None
        except UsageError as error:
            self._progress.note(f"The adapter was not confirmed on its base. {error}")
            return
        if not base:
            return
        adapted = None
        if paths.exists(f"{base.path}/config.json") and not unsupported(SavedAdapter(folder).settings):
            try:
                adapted = _put_on_base(folder, Path(base.path), base.trust_remote_code, saved_config_of(self._tensors))
                self.checks = ["peft's loader, on its base"]
            except ZlaunchError as error:
                self._progress.note(f"The adapter was not confirmed on {base.path}: {error}")
        if model_class := adapted.model.model_class if adapted else _likely_class(self._tensors, base):
            options = adapted.config_changes | adapted.overrides.loader_options if adapted else {}
            options |= base.model_dump(include={"revision"}, exclude_defaults=True)
            loader = Loader("transformers", model_class.__name__, base.trust_remote_code, "base", options)
            lines = loader.lines(base.path)
            with suppress(ZlaunchError, OSError, ValueError):  # Its config may be out of reach.
                lines = base_lines(loader, base.path, fetch_side_files(base))
            if adapted and isinstance(adapted.model, Classifier):
                lines += adapted.model.padding_lines
            if adapted and adapted.model.resized:
                vocabulary = adapted.model.module.config.get_text_config().vocab_size
                lines.append(f"base.resize_token_embeddings({vocabulary})")
            self.base_loading = lines


def saved_config_of(tensors: FoundTensors) -> Path | None:
    home = tensors.folder_with("config.json")
    return home / "config.json" if home else None


def _with_resized_embeddings(tensors: FoundTensors, options: ExportOptions, progress: Progress) -> FoundTensors:
    """Adds the frozen embeddings if tokens were added, as peft does, since their new rows are nowhere else."""
    if not (embeddings := tensors.embeddings):
        return tensors
    try:
        folder = fetch_side_files(require_base(base_of(tensors, options), "This"), ("config.json",))
        config = json.loads((folder / "config.json").read_bytes())
        vocabulary = config.get("text_config", config)["vocab_size"]
    except (ZlaunchError, OSError, ValueError, KeyError):
        progress.note("The base model was not found. If tokens were added to it, export again with --base.")
        return tensors
    resized = {key: (embeddings, key) for key, info in embeddings.layout.items() if info.shape[0] != vocabulary}
    return replace(tensors, weights=Rekeyed(resized | tensors.weights.origins))


def _settings_from_shapes(layout: WeightLayout, prefix: str, alpha: float | None) -> dict[str, Any]:
    """The config of a plain LoRA or a DoRA whose keys begin with `prefix`."""
    shapes = {key.removeprefix(prefix): info.shape for key, info in layout.items() if key.startswith(prefix)}
    ranks = {key[: at.start()]: shapes[key][0] for key in shapes if (at := re.search(r"\.lora_(embedding_)?A", key))}
    ((rank, _),) = Counter(ranks.values()).most_common(1)
    whole = {key.rpartition(".")[0] for key in shapes if not is_adapter_tensor(key) and ".base_layer." not in key}
    settings = {
        "r": rank,
        "lora_alpha": int(alpha) if alpha and alpha.is_integer() else alpha,
        "target_modules": sorted(ranks),
        "rank_pattern": {layer: other for layer, other in ranks.items() if other != rank},
        "modules_to_save": sorted(whole),
        "use_dora": any("lora_magnitude_vector" in key for key in shapes),
    }
    return {key: value for key, value in settings.items() if value}


def _put_on_base(adapter: Path, folder: Path, trust_remote_code: bool, saved_config: Path | None) -> _Adapted:
    """Puts the adapter on the first class that it fits."""
    saved = SavedAdapter(adapter)
    base = Architecture(folder, trust_remote_code, dequantized=True)
    if base.is_diffusers:
        raise UsageError(f"{folder} is one part of a pipeline. Give --base the whole pipeline.")

    overrides = Overrides(folder, read_config(folder, trust_remote_code), overrides_of_adapter(saved.settings))
    base.config = without_quantization(overrides.config)

    def adapted(model_class: type) -> _Adapted:
        changes = _config_changes(saved, base, model_class, saved_config)
        config = _changed_config(base, changes)
        padding = _auto_mapping(saved.settings).get(INNER_PADDING)
        if padding is None and "pad_token_id" not in changes and outputs_of(saved.layout) == 1:
            padding = _padding_of_reward_model(config, [adapter, folder], trust_remote_code)
        if isinstance(padding, int):
            config.get_text_config().pad_token_id = padding
            changes |= {"pad_token_id": padding} if config.get_text_config() is config else {}
        stored_as = Classifier if model_class.__name__.endswith("ForSequenceClassification") else Pretrained
        model = stored_as(folder, model_class, config, torch.float32, **base.options)
        stored = getattr(config.get_text_config(), "vocab_size", None)  # A ViT, for one, has no tokens.
        if stored and (vocabulary := saved.vocabulary(model)) > stored:
            model = stored_as(folder, model_class, config, torch.float32, vocabulary, **base.options)
        new_head = [name for name in model.fresh if name in model.head_names]
        if random := [name for name in new_head if PEFT_PREFIX + name not in saved.layout]:
            raise DoesNotFit(f"neither the adapter nor {folder} has {some_of(random, 2)}, so the head is lost.")
        return _Adapted(model, saved.merged_into(model), changes, base.model_class, overrides)

    misfits = []
    for model_class in _candidate_classes(saved.settings, base):
        try:
            return adapted(model_class)
        except DoesNotFit as misfit:
            misfits.append(misfit)
    raise misfits[0]


def _padding_of_reward_model(config: Any, folders: list[Path], trust_remote_code: bool) -> int | None:
    """peft does not store the token before which it scores. Trainers take the tokenizer's, or else the EOS."""
    for folder in folders:
        if any(folder.glob("tokenizer*")):
            with suppress(OSError, ValueError):  # A merge needs no tokenizer that loads.
                tokenizer = read_tokenizer(folder, trust_remote_code)
                return padding_token(config, tokenizer, len(tokenizer))
    return None


def _refuse_unreadable_quantization(base: ModelSpec) -> None:
    with suppress(OSError, ValueError):  # What is wrong with its config is said later.
        stored_quantization(fetch_side_files(base), "Give the 16-bit model that it was made from with --base.")


def _likely_class(tensors: FoundTensors, base: ModelSpec) -> type | None:
    """Without the base's weights, its config still shows whether its own class has the adapter's layers."""
    if (tensors.settings or {}).get("task_type") != "CAUSAL_LM":
        return None
    layers = set(adapted_layers(tensors.weights.layout))
    with suppress(ZlaunchError):
        declared = Architecture(fetch_side_files(base), base.trust_remote_code, dequantized=True)
        if layers & {PEFT_PREFIX + name for name, _ in declared.module.named_modules()}:
            return declared.model_class
    return AutoModelForCausalLM


def _candidate_classes(settings: dict[str, Any], base: Architecture) -> list[Any]:
    """The classes that an adapter may have been trained on, the likeliest first. Each names the layers differently."""
    name = _CLASSES_BY_TASK.get(settings.get("task_type") or "") or _auto_mapping(settings).get("base_model_class")
    declared = getattr(transformers, name, None) if isinstance(name, str) else None
    usable = [kind for kind in (transformers.AutoModelForCausalLM, declared) if _can_build(kind, base.config)]
    is_certain = declared in usable and (_has_labels(declared) or declared is AutoModelForSeq2SeqLM)
    return [declared] if is_certain else [base.model_class, *usable]


def _has_labels(model_class: Any) -> bool:
    return bool(re.search("Classification|QuestionAnswering", model_class.__name__))


def _config_changes(adapter: SavedAdapter, base: Architecture, model_class: Any, saved: Path | None) -> dict[str, Any]:
    """What the config said otherwise in training. peft stores none of it, but a head's shape gives its labels."""
    changes = dict(_auto_mapping(adapter.settings).get("config") or {})
    if not _has_labels(model_class):
        return changes
    if saved:
        config = json.loads(saved.read_bytes())
        changes = {key: config[key] for key in _LABEL_KEYS if config.get(key) is not None} | changes
    count = _label_count(adapter.layout, base, model_class)
    if count and count != len(changes.get("id2label") or base.config.id2label):
        changes["id2label"] = {number: f"LABEL_{number}" for number in range(count)}
    if "id2label" in changes:
        changes["id2label"] = {int(number): label for number, label in changes["id2label"].items()}
        changes["label2id"] = {label: number for number, label in changes["id2label"].items()}
    return changes


def _changed_config(base: Architecture, changes: dict[str, Any]) -> Any:
    return type(base.config).from_dict(base.config.to_dict() | changes) if changes else base.config


def _auto_mapping(settings: dict[str, Any]) -> dict[str, Any]:
    return mapping if isinstance(mapping := settings.get("auto_mapping"), dict) else {}


def _can_build(model_class: Any, config: Any) -> bool:
    if not isinstance(model_class, type):
        return False
    if issubclass(model_class, transformers.PreTrainedModel):
        return getattr(model_class, "config_class", None) is type(config)
    return model_class.__name__.startswith("AutoModel") and has_class_for(model_class, config)


def _label_count(layout: WeightLayout, base: Architecture, model_class: Any) -> int | None:
    labels = {number: str(number) for number in range(_ODD_NUMBER)}
    with parameters_on_meta():
        module = from_config(model_class, _changed_config(base, {"id2label": labels}), **base.options)
    keys = [PEFT_PREFIX + name for name, value in module.named_parameters() if value.shape[:1] == (_ODD_NUMBER,)]
    return next((layout[key].shape[0] for key in keys if key in layout), None)
