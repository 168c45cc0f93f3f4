"""Which class an adapter was trained on, where that is not the one that its base's config names."""

import json
import re
from pathlib import Path
from typing import Any

import transformers

from zlaunch.compat.huggingface import from_config, has_class_for
from zlaunch.rescue.architecture import Architecture
from zlaunch.weights.component import parameters_on_meta
from zlaunch.weights.saved_adapter import PEFT_PREFIX
from zlaunch.weights.tensors import Layout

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
