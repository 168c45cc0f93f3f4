"""The adapter methods, each as one row of a table. docs/architecture.md says how to add one."""

import re
from collections.abc import Callable, Iterable, Mapping, Set
from dataclasses import dataclass
from typing import Any

from peft import LoraConfig
from peft.tuners.lora import LoraLayer
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn

from zlaunch.spec.schema import LoraSpec

ADAPTER = "default"  # peft's name for a model's one adapter


@dataclass(frozen=True)
class Method:
    """One of peft's methods that zlaunch can train, save and merge."""

    peft_type: str  # as adapter_config.json names it
    config_class: type
    layer_class: type[BaseTunerLayer]  # Its `adapter_layer_names` tell the method's tensors from the base's.
    settings: Callable[[LoraSpec], dict[str, Any]]  # the keys of its config that decide what it computes
    dropout_key: str
    followed: Set[str]  # the keys of a saved config that are passed on to peft, beyond those of every method
    ignored: Set[str]  # the keys that a trained adapter does not depend on

    def config(self, lora: LoraSpec, **options: Any) -> Any:
        """The peft config of a new adapter."""
        return self.config_class(**self.settings(lora), **{self.dropout_key: lora.dropout}, **options)


METHODS = {
    "lora": Method(
        "LORA",
        LoraConfig,
        LoraLayer,
        settings=lambda lora: {"r": lora.rank, "lora_alpha": lora.alpha},
        dropout_key="lora_dropout",
        followed={
            "r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora", "bias", "lora_bias",
            "fan_in_fan_out", "ensure_weight_tying",
        },
        ignored={"megatron_core", "qalora_group_size", "eva_config", "runtime_config", "init_lora_weights"},
    ),
}  # fmt: skip

# A pattern for the attributes in which an adapted layer holds the adapter's tensors, such as `lora_A`.
TENSOR_NAMES = "|".join(name for method in METHODS.values() for name in method.layer_class.adapter_layer_names)
ADAPTER_KEY = re.compile(rf"\.({TENSOR_NAMES})(\.|$)")


def method_of(lora: LoraSpec) -> Method:
    """The method that a spec asks for. While there is only one, no key chooses it."""
    return METHODS["lora"]


def saved_method(settings: Mapping[str, Any]) -> Method | None:
    """The method that an adapter_config.json names, if the table has it."""
    return next((method for method in METHODS.values() if method.peft_type == settings.get("peft_type")), None)


def is_adapter_tensor(name: str) -> bool:
    """Whether a parameter's name, or a file's key, is that of an adapter's own tensor, such as a LoRA's A or B."""
    return bool(ADAPTER_KEY.search(f".{name}"))


def adapted_layers(keys: Iterable[str]) -> list[str]:
    """The names of the layers that these keys or parameter names hold an adapter for."""
    return list(dict.fromkeys(key[: found.start()] for key in keys if (found := ADAPTER_KEY.search(key))))


def adapter_layers(model: nn.Module) -> dict[str, Any]:
    """The layers of a model that have an adapter, by name."""
    classes = tuple(method.layer_class for method in METHODS.values())
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, classes)}
