"""Any transformers language model: built without weights and with what trains marked so, and then called.

What trains depends on the LoRA, on a multimodal model's towers, and on any tokens that the base never learnt.
"""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    GenerationConfig,
    PreTrainedModel,
)
from transformers.pytorch_utils import Conv1D

from zlaunch.adapters.inject import add_peft_adapter, inherit_lora_settings, routers_in, unadaptable
from zlaunch.adapters.methods import adapter_layers, is_adapter_tensor
from zlaunch.adapters.saved import Renaming, SavedAdapter, add_saved_adapter
from zlaunch.adapters.selection import Frozen
from zlaunch.compat.huggingface import has_class_for
from zlaunch.compat.pytorch import BatchNorm
from zlaunch.errors import UsageError, some_of
from zlaunch.models.classifier import Classifier
from zlaunch.models.component import Component, trains
from zlaunch.models.overrides import overrides_of_adapter
from zlaunch.models.pretrained import Pretrained, explain_load_errors
from zlaunch.progress import Progress
from zlaunch.spec import Spec
from zlaunch.spec.schema import LoraSpec
from zlaunch.tasks.language.kinds import CAUSAL, SEQ2SEQ
from zlaunch.tasks.language.tokenizer import Tokenization, has_vision, position_limit, stop_tokens
from zlaunch.tasks.language.untrained_tokens import with_token_rows
from zlaunch.tensors.reader import PRECISIONS
from zlaunch.tensors.upload import upload

LANGUAGE_MODEL, PROJECTOR, VISION_TOWER = PARTS = ("language_model", "projector", "vision_tower")


def build(
    spec: Spec,
    tokenization: Tokenization,
    has_images: bool,
    adapter: SavedAdapter | dict[str, Any] | None,
    progress: Progress,
    data: Path | None = None,
) -> tuple[Spec, Pretrained, Component]:
    """The unloaded model, with what trains marked so, and the spec with what the `adapter` to start from decides.

    The adapter's config alone will do where no values are needed. `data` is the folder of the tokenized
    rows, which are searched for untrained tokens.
    """
    base = unloaded(spec, tokenization, has_images)
    kind = tokenization.kind
    towers = Towers(base.module, has_images)
    parts = spec.train.components or [LANGUAGE_MODEL]
    towers.check(parts, "train.components")
    frozen = Frozen.of(base, spec.train.freeze, progress)
    left_alone = towers.apart_from(parts) + frozen.layers_of(base.module)
    learns_tokens = LANGUAGE_MODEL in parts and not set(_token_tables(base)) & set(frozen.layers_of(base.module))
    saved_rows = {}
    if isinstance(adapter, SavedAdapter):
        other = None if adapter.names_layers_of(base) else base.in_other_class()
        if other:
            adapter.rename(Renaming(other, base))
        saved_rows = adapter.token_rows(base)
    if spec.lora and adapter:
        settings = adapter if isinstance(adapter, dict) else adapter.settings
        component = add_saved_adapter(base, settings, spec.lora.dropout, task_type=kind.peft_task)
        if isinstance(adapter, SavedAdapter):
            spec = spec.but(lora=_start_from(adapter, spec.lora, base, component, left_alone))
            if (its := overrides_of_adapter(settings)) and its != spec.model.overrides:
                progress.note(f"The adapter of lora.init trained with other model.overrides: {its}.")
    elif spec.lora:
        whole = towers.whole(spec.lora.also_train) + (_token_tables(base) if spec.model.add_tokens else [])
        if isinstance(base, Classifier):
            whole += base.head_modules
        torch.manual_seed(spec.train.seed)
        component = add_peft_adapter(base, spec.lora.but(also_train=whole), kind.peft_task, left_alone)
    else:
        component = base.component()
        towers.freeze_all_but(parts)
    frozen.check()
    towers.check_all_train(spec.train.components or [])
    towers.keep_frozen_ones_in_eval_mode()
    # A batch's statistics would depend on the number of ranks, and an adapter could not hold new ones.
    component.in_eval_mode = [module for module in base.module.modules() if isinstance(module, BatchNorm)]

    if spec.model.add_tokens:
        _check_new_tokens_train(spec, base, progress)
    _check_stored_weights(spec, base, progress)
    if spec.lora and kind is CAUSAL:
        searched = data if learns_tokens else None
        lora = with_token_rows(spec.lora, base, component, tokenization.tokenizer, saved_rows, searched, progress)
        spec = spec.but(lora=lora)
    return spec, base, component


def unloaded(spec: Spec, tokenization: Tokenization, has_images: bool) -> Pretrained:
    """The base model, with placeholders for its weights."""
    options: dict[str, Any] = {"trust_remote_code": spec.model.trust_remote_code}
    if spec.model.attention != "auto":
        options["attn_implementation"] = spec.model.attention
    config = tokenization.config
    kind = tokenization.kind
    # For text alone, some vision-language models have a class that leaves the tower on disk.
    needs_tower = has_vision(config) and (has_images or not has_class_for(AutoModelForCausalLM, config))
    model_class = AutoModelForImageTextToText if kind is CAUSAL and needs_tower else kind.auto_class
    stored_as = Classifier if kind.pools else Pretrained
    tokenization.overrides.check_shapes(model_class, **options)
    dtype = PRECISIONS[spec.train.precision]
    torch.manual_seed(spec.train.seed)
    with explain_load_errors(spec.model, "model"):
        if kind is SEQ2SEQ and tokenization.vocabulary > config.get_text_config().vocab_size:
            _check_head_can_grow(stored_as(tokenization.folder, model_class, config, dtype, **options))
        base = stored_as(tokenization.folder, model_class, config, dtype, tokenization.vocabulary, **options)
    if not kind.pools:
        base.module.generation_config = greedy(tokenization.generation_config or base.module.generation_config)
    return base


def greedy(stored: GenerationConfig) -> GenerationConfig:
    """Keeps only the tokens that frame an answer. Samples are greedy whatever the model prefers, to be comparable."""
    tokens = ("eos_token_id", "bos_token_id", "decoder_start_token_id", "forced_bos_token_id")
    return GenerationConfig(**{name: getattr(stored, name) for name in tokens})


def logits_of(model: PreTrainedModel, inputs: dict[str, Any]) -> torch.Tensor:
    return model(**inputs, use_cache=False, return_dict=True).logits


def padded(rows: list[list[Any]], value: float, device: torch.device, side: str = "right") -> torch.Tensor:
    tensors = [torch.tensor(row) for row in rows]
    whole = torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_value=value, padding_side=side)
    return upload(whole, device)


def text_inputs(rows: list[list[int]], padding: int, device: torch.device, side: str = "right") -> dict[str, Any]:
    present = [[1] * len(row) for row in rows]
    return {"input_ids": padded(rows, padding, device, side), "attention_mask": padded(present, 0, device, side)}


def generate(model: PreTrainedModel, inputs: dict[str, Any], eos: int, most_tokens: int) -> list[list[int]]:
    """The new tokens of each row, decoded greedily."""
    # An encoder-decoder's output holds no prompt, and begins with the decoder's start token.
    length = 1 if model.config.is_encoder_decoder else inputs["input_ids"].shape[1]
    output = model.generate(
        **inputs,
        max_new_tokens=min(most_tokens, position_limit(model.config) - length),
        do_sample=False,
        eos_token_id=[eos, *stop_tokens(model.generation_config)],
        pad_token_id=eos,
        # A static cache, which a model's own settings may ask for, compiles the model and needs whole masks.
        cache_implementation=None,
        # A rank that finished first would leave the others waiting for its share of the weights.
        synced_gpus=torch.distributed.is_initialized(),
    )
    return output[:, length:].tolist()


def image_inputs(
    processed: dict[str, Any], tokens: torch.Tensor, dtype: torch.dtype, rows: list[int] | None = None
) -> dict[str, Any]:
    """The processor's tensors, for the model. Those with a value for each token are fitted to `tokens`.

    `rows` are those of `tokens` that the processor was given, unless it was given all.
    """
    inputs = {}
    for name, value in processed.items():
        if torch.is_tensor(value) and name not in ("input_ids", "attention_mask"):
            if value.shape == processed["input_ids"].shape and "token" in name:
                fitted = value.new_zeros(tokens.shape)
                fitted[rows or slice(None), : value.shape[1]] = value[:, : tokens.shape[1]]
                value = fitted
            inputs[name] = upload(value, tokens.device, dtype if value.is_floating_point() else None)
    return inputs


def _token_tables(base: Pretrained) -> list[str]:
    """The modules that have a row for each token."""
    tables = (base.module.get_input_embeddings(), base.module.get_output_embeddings())
    return [name for name, module in base.module.named_modules() if module in tables]


def _check_head_can_grow(base: Pretrained) -> None:
    """BART and its kin may store a bias with a column for each token, and only rows are added."""
    if "final_logits_bias" in base.source.layout:
        raise UsageError("this model's final_logits_bias has no place for new tokens. Remove them.", "model.add_tokens")


def _check_new_tokens_train(spec: Spec, base: Pretrained, progress: Progress) -> None:
    if not _trains_whole(base.module.get_input_embeddings()):
        cause = (
            "the adapter of lora.init does not hold it"
            if spec.lora
            else "train.freeze or train.components leaves it out"
        )
        raise UsageError(f"new tokens need the embedding to train, and {cause}. Remove one.", "model.add_tokens")
    if spec.lora:
        progress.note("For the new tokens, the embedding and the head train whole, and are saved in the adapter.")


def _check_stored_weights(spec: Spec, base: Pretrained, progress: Progress) -> None:
    """Tells where the stored weights and the model differ, and refuses a missing head that would not train."""
    if base.unused:
        progress.note(f"The model has no use for these stored weights, which stay as they are: {some_of(base.unused)}.")
    if base.untied:
        progress.note("The stored head differs from the embedding, so they stay untied, whatever config.json says.")
    if new_head := [name for name in base.fresh if name in base.head_names]:
        heads = base.head_modules if isinstance(base, Classifier) else [new_head[0].rpartition(".")[0]]
        if frozen := [name for name in heads if not _trains_whole(base.module.get_submodule(name))]:
            raise UsageError(
                f"{spec.model.path} has no stored head. Train one: add {frozen[0]} to lora.also_train.", "lora"
            )
        progress.note(f"{spec.model.path} has no {some_of(new_head)}, which will start from random values.")


def _trains_whole(module: nn.Module) -> bool:
    """Whether the module's weights train themselves, and not only through a LoRA."""
    return any(parameter.requires_grad for name, parameter in module.named_parameters() if not is_adapter_tensor(name))


def _start_from(
    adapter: SavedAdapter, lora: LoraSpec, base: Pretrained, component: Component, left_alone: list[str]
) -> LoraSpec:
    """Loads the adapter of `lora.init`, and returns `lora` with the settings that the adapter decides."""
    adapter.load_into(base, component)
    modules = dict(base.module.named_modules())
    head = base.module.get_output_embeddings()
    adapted = adapter_layers(base.module)
    whole = adapter.settings.get("modules_to_save") or []
    spared = [*adapted, *left_alone, *unadaptable(modules), *routers_in(modules), *whole]
    linear = [name for name, module in modules.items() if isinstance(module, nn.Linear | Conv1D)]
    left_out = [
        name for name in linear if modules[name] is not head and not any(f".{s}." in f".{name}." for s in spared)
    ]
    rank, alpha = adapter.settings["r"], adapter.settings["lora_alpha"]
    return inherit_lora_settings(lora, rank, alpha, adapted, left_out, whole, **adapter.variant)


class Towers:
    """The parts of a language model that also sees or hears, which `train.components` chooses among.

    Each part is a list of modules, by name. Whatever is in none of them belongs to the language model.
    """

    def __init__(self, model: PreTrainedModel, has_images: bool) -> None:
        self._model = model
        self._has_images = has_images
        self._others = _beside_the_language_model(model)
        names = {module: name for name, module in model.named_modules()}
        tower = names.get(model.get_encoder(modality="image"), "")
        children = [f"{tower}.{name}" for name, _ in model.get_submodule(tower).named_children()] if tower else []
        inner = [name for name in children if "merger" in name]  # Qwen keeps its projector in the tower.
        decoder_and_head = (model.get_decoder(), model.get_output_embeddings())
        whole_tower = [tower] if tower else []
        self.modules = {
            LANGUAGE_MODEL: [names[module] for module in decoder_and_head if names.get(module)],
            PROJECTOR: [name for name in self._others if name != tower and not re.search("audio|speech", name)] + inner,
            VISION_TOWER: [name for name in children if name not in inner] if inner else whole_tower,
        }

    def check(self, parts: list[str], key: str) -> None:
        for part in parts:
            if part not in PARTS:
                raise UsageError(f"the model has no {part}. Choose among {', '.join(PARTS)}.", key)
            if part != LANGUAGE_MODEL and not (self._has_images and self.modules[part]):
                cause = "the model has none that zlaunch can find" if self._has_images else "no row has an image"
                raise UsageError(f"the {part} would learn nothing, since {cause}. Remove it.", key)

    def check_all_train(self, parts: list[str]) -> None:
        for part in parts:
            if not any(trains(self._model.get_submodule(name)) for name in self.modules[part]):
                raise UsageError(
                    f"the LoRA has no layer in the {part}. Add some to lora.targets, or put {part} in lora.also_train.",
                    "train.components",
                )

    def whole(self, names: list[str]) -> list[str]:
        """`lora.also_train`, with each part replaced by its modules. peft can't copy a ModuleList, only its items."""
        self.check([name for name in names if name in PARTS], "lora.also_train")
        whole = [name for name in names if name not in PARTS]
        for name in (name for part in names for name in self.modules.get(part, ())):
            module = self._model.get_submodule(name)
            whole += [f"{name}.{at}" for at in range(len(module))] if isinstance(module, nn.ModuleList) else [name]
        return whole

    def apart_from(self, parts: list[str]) -> list[str]:
        """The modules that are in none of these parts."""
        kept = [name for part in parts for name in self.modules[part]]
        others = [name for name in self._others if not any(f"{inner}.".startswith(f"{name}.") for inner in kept)]
        of_parts = [name for part in PARTS if part not in parts and self._others for name in self.modules[part]]
        return list(dict.fromkeys(others + of_parts))

    def freeze_all_but(self, parts: list[str]) -> None:
        """Freezes the other parts, except for the tensors that they share with these."""
        kept = self._parameters(name for part in parts for name in self.modules[part])
        for parameter in self._parameters(self.apart_from(parts)) - kept:
            parameter.requires_grad_(False)

    def keep_frozen_ones_in_eval_mode(self) -> None:
        for tower in map(self._model.get_submodule, self._others):
            if not trains(tower):
                tower.register_forward_pre_hook(_to_eval_mode)

    def _parameters(self, modules: Iterable[str]) -> set[nn.Parameter]:
        return {parameter for name in modules for parameter in self._model.get_submodule(name).parameters()}


def _to_eval_mode(tower: nn.Module, _inputs: object) -> None:
    tower.eval()


def _beside_the_language_model(model: PreTrainedModel) -> list[str]:
    """The names of the outermost modules that hold neither the decoder nor the head."""
    if model.config.get_text_config() is model.config or model.config.is_encoder_decoder:
        return []
    decoder = model.get_decoder()
    head = model.get_output_embeddings() or getattr(model, "score", None)

    def outside(module: nn.Module, prefix: str) -> Iterator[str]:
        for name, child in module.named_children():
            if child is not decoder and child is not head:
                holds_text = any(inner is decoder or inner is head for inner in child.modules())
                yield from outside(child, f"{prefix}{name}.") if holds_text else [prefix + name]

    return [] if decoder is model else list(outside(model, ""))
