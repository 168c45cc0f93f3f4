"""Any transformers causal language model, built without weights and with what trains marked so."""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, GenerationConfig
from transformers.pytorch_utils import Conv1D

from zlaunch.compat.huggingface import has_class_for
from zlaunch.compat.pytorch import BatchNorm
from zlaunch.errors import UsageError, some_of
from zlaunch.progress import Progress
from zlaunch.spec import Spec
from zlaunch.spec.schema import LoraSpec
from zlaunch.tasks.reader import Reader, has_vision
from zlaunch.tasks.remote_code import explained
from zlaunch.tasks.towers import LANGUAGE_MODEL, Towers
from zlaunch.tasks.untrained_tokens import with_token_rows
from zlaunch.weights.component import Component
from zlaunch.weights.lora import adapted_component, add_lora, is_mixer, lora_layers, routers_in, unadaptable
from zlaunch.weights.lora_init import following
from zlaunch.weights.pretrained import Pretrained
from zlaunch.weights.renaming import Renaming
from zlaunch.weights.saved_adapter import SavedAdapter, adapt, lora_config
from zlaunch.weights.tensors import PRECISIONS


def unloaded(spec: Spec, reader: Reader, has_images: bool) -> Pretrained:
    options: dict[str, Any] = {"trust_remote_code": spec.model.trust_remote_code}
    if spec.model.attention != "auto":
        options["attn_implementation"] = spec.model.attention
    folder, config, dtype = reader.folder, reader.config, PRECISIONS[spec.train.precision]
    # For text alone, some vision-language models have a class that leaves the tower on disk.
    sees = has_vision(config) and (has_images or not has_class_for(AutoModelForCausalLM, config))
    model_class = AutoModelForImageTextToText if sees else AutoModelForCausalLM
    torch.manual_seed(spec.train.seed)
    with explained(spec.model, "model"):
        base = Pretrained(folder, model_class, config, dtype, reader.vocabulary, **options)
    if (folder / "generation_config.json").exists():
        with explained(spec.model, "generation_config.json"):
            stored = GenerationConfig.from_pretrained(folder)
        # Samples are greedy whatever the model prefers, so that steps can be compared.
        base.module.generation_config = GenerationConfig(eos_token_id=stored.eos_token_id)
    return base


def build(
    spec: Spec,
    reader: Reader,
    has_images: bool,
    adapter: SavedAdapter | dict[str, Any] | None,
    progress: Progress,
    data: Path | None = None,
) -> tuple[Spec, Pretrained, Component]:
    """The unloaded model, with what trains marked so, and the spec with what the `adapter` to start from decides.

    Of that adapter, the config alone will do where no values are needed. `data` is the folder of the tokenized
    rows, which are searched for untrained tokens.
    """
    base = unloaded(spec, reader, has_images)
    towers, parts = Towers(base.module, has_images), spec.train.components or [LANGUAGE_MODEL]
    towers.check(parts, "train.components")
    left_alone = towers.apart_from(parts)
    if isinstance(adapter, SavedAdapter) and not adapter.names_layers_of(base) and (other := base.in_other_class()):
        adapter.rename(Renaming(other, base))
    saved_rows = adapter.token_rows(base) if isinstance(adapter, SavedAdapter) else {}
    if spec.lora and adapter:
        settings = adapter if isinstance(adapter, dict) else adapter.settings
        config = lora_config(settings, task_type="CAUSAL_LM", lora_dropout=spec.lora.dropout)
        component = adapted_component(base, adapt(base.module, config))
        if isinstance(adapter, SavedAdapter):
            spec = spec.but(lora=_start_from(adapter, spec.lora, base, component, left_alone))
    elif spec.lora:
        whole = towers.whole(spec.lora.also_train) + (_token_tables(base) if spec.model.add_tokens else [])
        torch.manual_seed(spec.train.seed)
        component = add_lora(base, spec.lora.but(also_train=whole), "CAUSAL_LM", left_alone)
    else:
        component = base.component()
        towers.freeze_all_but(parts)
    towers.check_all_train(spec.train.components or [])
    towers.keep_frozen_ones_in_eval_mode()
    # A batch's statistics would depend on the number of ranks, and an adapter could not hold new ones.
    component.in_eval_mode = [module for module in base.module.modules() if isinstance(module, BatchNorm)]

    if spec.model.add_tokens:
        _check_new_tokens_train(spec, base, progress)
    if base.unused:
        progress.note(f"The model has no use for these stored weights, which stay as they are: {some_of(base.unused)}.")
    if base.untied:
        progress.note("The stored head differs from the embedding, so they stay untied, whatever config.json says.")
    head = base.module.get_output_embeddings()
    if new_head := [name for name in base.fresh if name in base.head_names]:
        if not any(parameter.requires_grad for name, parameter in head.named_parameters() if "lora_" not in name):
            module = new_head[0].rpartition(".")[0]
            raise UsageError(
                f"{spec.model.path} has no stored head. Train one: add {module} to lora.also_train.", "lora"
            )
        progress.note(f"{spec.model.path} has no {some_of(new_head)}, which will start from random values.")
    if spec.lora:
        searched = data if LANGUAGE_MODEL in parts else None
        spec = spec.but(
            lora=with_token_rows(spec.lora, base, component, reader.tokenizer, saved_rows, searched, progress)
        )
    return spec, base, component


def quantized(spec: Spec, base: Pretrained, component: Component) -> Component:
    """The language model's blocks. Towers stay as they are, and so do layers whose weights are read directly."""
    from zlaunch.weights.nf4 import quantize  # imports bitsandbytes, an extra

    if any(layer.lora_variant for layer in lora_layers(base.module).values()):
        raise UsageError(
            "the adapter of lora.init is a DoRA, which needs unpacked weights. Remove one.", "model.quantize"
        )
    mixers = filter(is_mixer, base.module.modules())
    packable = set(base.module.get_decoder().parameters()) - {own for mixer in mixers for own in mixer.parameters()}
    packable = {own for own in packable & component.origins.keys() if own.dtype == PRECISIONS[spec.train.precision]}
    if not (packed := quantize(component, packable.__contains__, spec.launch.device)).packed:
        raise UsageError("this model has no frozen linear layer that can be packed. Remove it.", "model.quantize")
    return packed


def _token_tables(base: Pretrained) -> list[str]:
    """The modules that have a row for each token."""
    tables = (base.module.get_input_embeddings(), base.module.get_output_embeddings())
    return [name for name, module in base.module.named_modules() if module in tables]


def _check_new_tokens_train(spec: Spec, base: Pretrained, progress: Progress) -> None:
    embedding = base.module.get_input_embeddings()
    if not any(parameter.requires_grad for name, parameter in embedding.named_parameters() if "lora_" not in name):
        cause = "the adapter of lora.init does not hold it" if spec.lora else "train.components leaves it out"
        raise UsageError(f"new tokens need the embedding to train, and {cause}. Remove one.", "model.add_tokens")
    if spec.lora:
        progress.note("For the new tokens, the embedding and the head train whole, and are saved in the adapter.")


def _start_from(
    adapter: SavedAdapter, lora: LoraSpec, base: Pretrained, component: Component, left_alone: list[str]
) -> LoraSpec:
    adapter.load_into(base, component)
    modules, head = dict(base.module.named_modules()), base.module.get_output_embeddings()
    adapted, whole = lora_layers(base.module), adapter.settings.get("modules_to_save") or []
    spared = [*adapted, *left_alone, *unadaptable(modules), *routers_in(modules), *whole]
    linear = [name for name, module in modules.items() if isinstance(module, torch.nn.Linear | Conv1D)]
    left_out = [
        name for name in linear if modules[name] is not head and not any(f".{s}." in f".{name}." for s in spared)
    ]
    return following(lora, adapter.settings["r"], adapter.settings["lora_alpha"], adapted, left_out, whole)
