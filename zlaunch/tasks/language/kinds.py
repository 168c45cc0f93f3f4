"""The kinds of language model, and which of them a task trains a given model as."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForMaskedLM,
    AutoModelForSeq2SeqLM,
    AutoModelForSequenceClassification,
    PreTrainedConfig,
)

from zlaunch.compat.huggingface import has_class_for
from zlaunch.data.text.encode import RowEncoder
from zlaunch.data.text.framed import LabelEncoder, Seq2SeqEncoder
from zlaunch.data.text.scored import ScoreEncoder
from zlaunch.errors import UsageError
from zlaunch.spec import Spec

# The values at which these keys have no effect. An encoder-decoder takes no others.
_ONLY_FOR_CAUSAL: dict[str, tuple[Any, ...]] = {
    "model.chat_template": (None,),
    "model.template_options": ({},),
    "model.eos_token": (None,),
    "data.train_on": ("answers", "last_answer"),
    "lora.train_tokens": (None, []),
}
# FSMT makes no decoder inputs from labels, and ProphetNet predicts several tokens at once.
UNUSUAL_DECODERS = ("fsmt", "prophetnet")


@dataclass(frozen=True)
class Kind:
    name: str
    auto_class: Any
    encoder: type[RowEncoder]
    peft_task: str
    pipeline_tag: str

    @property
    def pools(self) -> bool:
        """Whether its head gives outputs for a whole text, and writes none."""
        return self.auto_class is AutoModelForSequenceClassification

    def can_build(self, config: PreTrainedConfig) -> bool:
        """Whether its Auto class knows the model, from transformers or from remote code."""
        return self.auto_class.__name__ in getattr(config, "auto_map", {}) or has_class_for(self.auto_class, config)


CAUSAL = Kind("a causal language model", AutoModelForCausalLM, RowEncoder, "CAUSAL_LM", "text-generation")
SEQ2SEQ = Kind("an encoder-decoder", AutoModelForSeq2SeqLM, Seq2SeqEncoder, "SEQ_2_SEQ_LM", "text-generation")
CLASSIFIER = Kind("a classifier", AutoModelForSequenceClassification, LabelEncoder, "SEQ_CLS", "text-classification")
REWARD = Kind("a reward model", AutoModelForSequenceClassification, ScoreEncoder, "SEQ_CLS", "text-classification")


def kind_for(spec: Spec, config: PreTrainedConfig) -> Kind:
    """What the spec's task trains this model as. It refuses a model that the task can't train."""
    kind = _kind_for(spec, config)
    if kind is not CAUSAL and spec.data.overflow == "split":
        raise UsageError(f"{kind.name} reads a text whole, so it can't be split. Write truncate.", "data.overflow")
    if kind is SEQ2SEQ:
        for key, idle in _ONLY_FOR_CAUSAL.items():
            section, name = key.split(".")
            if getattr(getattr(spec, section), name, None) not in idle:
                raise UsageError(f"it is for causal models, and {spec.model.path} is {kind.name}. Remove it.", key)
    return kind


def kind_of_saved(config: PreTrainedConfig, adapter: Mapping[str, Any] | None = None) -> Kind | None:
    """The kind of a saved model, or of the `adapter` on it, by its adapter_config.json. None for any other model."""
    if adapter and adapter.get("task_type"):
        named = (kind for kind in (CAUSAL, SEQ2SEQ, CLASSIFIER) if kind.peft_task == adapter["task_type"])
        labels = ((adapter.get("auto_mapping") or {}).get("config") or {}).get("id2label") or ()
        return REWARD if len(labels) == 1 else next(named, None)
    classes = [str((adapter.get("auto_mapping") or {}).get("base_model_class"))] if adapter else config.architectures
    if any(name.endswith("ForSequenceClassification") for name in classes or ()):
        return REWARD if config.num_labels == 1 else CLASSIFIER
    return None if any("Classification" in name for name in classes or ()) else _generating_kind(config)


def is_bidirectional(config: PreTrainedConfig) -> bool:
    """Whether a token sees those after it. transformers builds a causal class for many such models all the same."""
    text = config.get_text_config()
    if getattr(text, "use_bidirectional_attention", None) in (True, "all") or getattr(text, "is_causal", None) is False:
        return True
    if config.model_type == "xlnet":
        return config.attn_type == "bi"
    is_encoder = has_class_for(AutoModelForMaskedLM, config) or config.model_type == "bert-generation"
    is_encoder |= any("MaskedLM" in name for name in config.architectures or ())
    return is_encoder and not (getattr(config, "is_decoder", False) or getattr(config, "causal", False))


def _generating_kind(config: PreTrainedConfig) -> Kind | None:
    if config.is_encoder_decoder:
        return SEQ2SEQ if SEQ2SEQ.can_build(config) else None
    has_class = CAUSAL.can_build(config) or has_class_for(AutoModelForImageTextToText, config)
    return CAUSAL if has_class and not is_bidirectional(config) else None


def _kind_for(spec: Spec, config: PreTrainedConfig) -> Kind:
    model = f"{spec.model.path} is a {config.model_type}"
    if spec.task_row.scores:
        if config.is_encoder_decoder:
            raise UsageError(f"{model}, and a reward model is an encoder or a decoder, not both.", "model.path")
        if not REWARD.can_build(config):
            raise UsageError(f"{model}, which transformers has no head for that scores a text.", "model.path")
        return REWARD
    if spec.task_row.classifies:
        if not CLASSIFIER.can_build(config):
            advice = " `task: sft` can teach it to write the labels." if _generating_kind(config) else ""
            raise UsageError(f"{model}, which transformers has no classifier for.{advice}", "model.path")
        return CLASSIFIER
    kind = _generating_kind(config)
    if not kind and not config.is_encoder_decoder and is_bidirectional(config):
        raise UsageError(
            f"{model}, which is bidirectional and writes no text. To teach it labels, write `task: classify`.",
            "model.path",
        )
    if kind is SEQ2SEQ and config.model_type in UNUSUAL_DECODERS:
        raise UsageError(f"{model}, whose decoder needs a loss of its own. Write a custom task.", "model.path")
    if not kind or (kind is SEQ2SEQ and (spec.task_row.unit != "tokens" or spec.grpo)):
        raise UsageError(f"{model}, and this task needs a causal language model.", "model.path")
    return kind
