"""The adapter methods, each as one row of a table. docs/architecture.md says how to add one."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Set
from dataclasses import dataclass, replace
from typing import Any

import torch
from peft import LoKrConfig, LoraConfig
from peft.tuners.lokr import LoKrLayer
from peft.tuners.lora import LoraLayer
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn

from zlaunch.compat.huggingface import import_bitsandbytes_only_for_its_layers
from zlaunch.spec.schema import LoraSpec

ADAPTER = "default"  # peft's name for a model's one adapter

import_bitsandbytes_only_for_its_layers()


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
    flag: str | None = None  # the key that marks it, where it is a variant of another row with its `peft_type`
    alpha_key: str = "lora_alpha"  # in its config, and in its layers
    is_for_pipelines: bool = False  # True where no other model takes it

    def config(self, lora: LoraSpec, **options: Any) -> Any:
        """The peft config of a new adapter."""
        return self.config_class(**self.settings(lora), **{self.dropout_key: lora.dropout}, **options)

    def saved_settings(self, lora: LoraSpec, layers: Mapping[str, Any]) -> dict[str, Any]:
        """The config that gives these adapted layers back. It has few keys, so that an older peft knows them all."""
        ranks = {name: layer.r[ADAPTER] for name, layer in layers.items()}
        alphas = {name: getattr(layer, self.alpha_key)[ADAPTER] for name, layer in layers.items()}
        patterns = {"rank_pattern": patterns_for(ranks, lora.rank), "alpha_pattern": patterns_for(alphas, lora.alpha)}
        return self.settings(lora) | {"target_modules": list(layers)} | {k: v for k, v in patterns.items() if v}


def _lora_settings(lora: LoraSpec) -> dict[str, Any]:
    """It names no key that it does not need, so that an older peft knows them all."""
    return {"r": lora.rank, "lora_alpha": lora.alpha} | ({"use_rslora": True} if lora.rslora else {})


def _lokr_settings(lora: LoraSpec) -> dict[str, Any]:
    """It starts as in LyCORIS, for which recipes have their learning rates."""
    return {"r": lora.rank, "alpha": lora.alpha, "decompose_factor": lora.factor or -1, "init_weights": "lycoris"}


_LORA = Method(
    "LORA",
    LoraConfig,
    LoraLayer,
    settings=_lora_settings,
    dropout_key="lora_dropout",
    followed={
        "r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora", "bias", "lora_bias",
        "fan_in_fan_out", "ensure_weight_tying",
    },
    ignored={"megatron_core", "qalora_group_size", "eva_config", "runtime_config", "init_lora_weights"},
)  # fmt: skip
METHODS = {
    "lora": _LORA,
    "dora": replace(_LORA, settings=lambda lora: _lora_settings(lora) | {"use_dora": True}, flag="use_dora"),
    "lokr": Method(
        "LOKR",
        LoKrConfig,
        LoKrLayer,
        settings=_lokr_settings,
        dropout_key="rank_dropout",
        followed={
            "r", "alpha", "rank_pattern", "alpha_pattern", "decompose_factor", "decompose_both", "use_effective_conv2d",
        },
        ignored={"init_weights", "module_dropout", "rank_dropout_scale"},
        alpha_key="alpha",
        is_for_pipelines=True,
    ),
}  # fmt: skip

# A pattern for the attributes in which an adapted layer holds the adapter's tensors, such as `lora_A`.
TENSOR_NAMES = "|".join(
    sorted({name for method in METHODS.values() for name in method.layer_class.adapter_layer_names})
)
ADAPTER_KEY = re.compile(rf"\.({TENSOR_NAMES})(\.|$)")


def method_of(lora: LoraSpec) -> Method:
    return METHODS[lora.method]


def layers_pattern(names: Iterable[str]) -> str:
    """A pattern with which peft finds exactly these layers. It would take a plain name for an ending."""
    return f"^({'|'.join(map(re.escape, names))})"


def patterns_for(values: Mapping[str, float], usual: float | None = None) -> dict[str, float]:
    """peft's `rank_pattern` or `alpha_pattern`, for the layers whose value is not the usual one.

    peft tries every pattern on every layer, so there is one for each value.
    """
    layers = defaultdict(list)
    for name, value in values.items():
        layers[value].append(name)
    return {layers_pattern(names): value for value, names in layers.items() if value != usual}


def plus_ratios(models: Iterable[nn.Module], ratio: float | None) -> dict[torch.Tensor, float]:
    """LoRA+: the tensors of adapted models that train at a multiple of the rate. As in peft, B and the vectors do."""
    if not ratio:
        return {}
    named = (item for model in models if adapter_layers(model) for item in model.named_parameters())
    return {value: ratio for name, value in named if value.requires_grad and (".lora_B." in name or value.ndim == 1)}


def saved_method(settings: Mapping[str, Any]) -> Method | None:
    """The method that an adapter_config.json names, if the table has it."""
    return METHODS.get(saved_method_name(settings))


def saved_method_name(settings: Mapping[str, Any]) -> str:
    alike = {name: method for name, method in METHODS.items() if method.peft_type == settings.get("peft_type")}
    flagged = (name for name, method in alike.items() if method.flag and settings.get(method.flag))
    return next(flagged, next(iter(alike), ""))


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
