"""Any transformers causal language model: opening it, its loss and its answers."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.pytorch_utils import Conv1D

from zlaunch.data.chat import PLAIN_TEMPLATE_TEXT
from zlaunch.errors import UsageError, some_of
from zlaunch.progress import Progress
from zlaunch.spec import Spec
from zlaunch.spec.schema import PLAIN_TEMPLATE, LoraSpec, ModelSpec
from zlaunch.tasks.remote_code import OUT_OF_DATE, out_of_date
from zlaunch.tasks.task import Activations
from zlaunch.weights.component import Component
from zlaunch.weights.lora import adapted_component, add_lora, lora_layers, unadaptable
from zlaunch.weights.lora_init import following
from zlaunch.weights.pretrained import Pretrained
from zlaunch.weights.saved_adapter import SavedAdapter, adapt, lora_config
from zlaunch.weights.tensors import PRECISIONS

DEFAULT_MAX_LENGTH = 2048


def load_config(model: ModelSpec, folder: Path) -> PreTrainedConfig:
    with _explained(model, "config.json"):
        config = AutoConfig.from_pretrained(folder, trust_remote_code=model.trust_remote_code)
    if getattr(config, "quantization_config", None):
        raise UsageError(f"{model.path} is quantised. Give the model in bf16, fp16 or fp32.", "model.path")
    has_own_class = "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    if config.is_encoder_decoder or not (has_own_class or type(config) in AutoModelForCausalLM._model_mapping):
        raise UsageError(f"{model.path} is a {config.model_type}, and sft needs a causal language model.", "model.path")
    if getattr(config, "is_decoder", None) is False and any("MaskedLM" in n for n in config.architectures or ()):
        raise UsageError(f"{model.path} sees ahead, and sft needs a causal language model.", "model.path")
    return config


def load_tokenizer(model: ModelSpec, folder: Path) -> PreTrainedTokenizerBase:
    with _explained(model, "tokenizer"):
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=model.trust_remote_code)
    # With no files, transformers builds a tokenizer that knows nothing but its special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise UsageError(f"{model.path} has no tokenizer. Copy in the files of its base model's.", "model.path")
    if tokenizer.eos_token_id is None:
        raise UsageError(f"{model.path} has no EOS token. Set eos_token in its tokenizer_config.json.", "model.path")
    if model.chat_template == PLAIN_TEMPLATE:
        tokenizer.chat_template = PLAIN_TEMPLATE_TEXT
    elif model.chat_template:
        with _explained(model, f"chat template {model.chat_template}", "model.chat_template"):
            tokenizer.chat_template = Path(model.chat_template).read_text(encoding="utf-8-sig")
    return tokenizer


def max_length(config: PreTrainedConfig, wanted: int | None, progress: Progress) -> int:
    length = min(wanted or DEFAULT_MAX_LENGTH, _position_limit(config))
    if wanted and length < wanted:
        progress.note(f"The model takes at most {length} tokens, so that is data.max_length.")
    return length


def build(spec: Spec, folder: Path, adapter: dict[str, Any] | None, progress: Progress) -> tuple[Pretrained, Component]:
    """The unloaded model, with what trains marked so. `adapter` is the config of the LoRA that it starts from."""
    options: dict[str, Any] = {"trust_remote_code": spec.model.trust_remote_code}
    if spec.model.attention != "auto":
        options["attn_implementation"] = spec.model.attention
    config = load_config(spec.model, folder)
    torch.manual_seed(spec.train.seed)
    with _explained(spec.model, "model"):
        base = Pretrained(folder, AutoModelForCausalLM, config, PRECISIONS[spec.train.precision], **options)
    if (folder / "generation_config.json").exists():
        with _explained(spec.model, "generation_config.json"):
            stored = GenerationConfig.from_pretrained(folder)
        # Samples are greedy whatever the model prefers, so that steps can be compared.
        base.module.generation_config = GenerationConfig(eos_token_id=stored.eos_token_id)

    towers = _other_towers(base.module)
    if spec.lora and adapter:
        config = lora_config(adapter, task_type="CAUSAL_LM", lora_dropout=spec.lora.dropout)
        component = adapted_component(base, adapt(base.module, config))
    elif spec.lora:
        torch.manual_seed(spec.train.seed)
        component = add_lora(base, spec.lora, "CAUSAL_LM", towers)
    else:
        component = base.component()
        for tower in map(base.module.get_submodule, towers):
            for parameter in set(tower.parameters()) - set(base.module.get_decoder().parameters()):
                parameter.requires_grad_(False)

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
    return base, component


def start_from(adapter: SavedAdapter, lora: LoraSpec, base: Pretrained, component: Component) -> LoraSpec:
    adapter.load_into(base, component)
    modules, head = dict(base.module.named_modules()), base.module.get_output_embeddings()
    adapted, whole = lora_layers(base.module), adapter.settings.get("modules_to_save") or []
    spared = [*adapted, *_other_towers(base.module), *unadaptable(modules), *whole]
    linear = [name for name, module in modules.items() if isinstance(module, torch.nn.Linear | Conv1D)]
    left_out = [
        name for name in linear if modules[name] is not head and not any(f".{s}." in f".{name}." for s in spared)
    ]
    return following(lora, adapter.settings["r"], adapter.settings["lora_alpha"], adapted, left_out, whole)


def activations(model: PreTrainedModel, precision: str) -> Activations:
    """Rough, and on the high side: it only chooses the micro-batch size and whether to checkpoint."""
    config, itemsize = model.config.get_text_config(), PRECISIONS[precision].itemsize
    width, layers = getattr(config, "hidden_size", 4096), getattr(config, "num_hidden_layers", 32)
    block, block_input = 40 * width * itemsize, width * itemsize
    logits = config.vocab_size * (itemsize + 12)  # with fp32 copies for the softmax and its gradient
    checkpointed = layers * block_input + 2 * block + logits
    return Activations(layers * block + logits, checkpointed if model.supports_gradient_checkpointing else None)


def summed_loss(
    model: PreTrainedModel, tokens: torch.Tensor, present: torch.Tensor, trained: torch.Tensor
) -> torch.Tensor:
    """Cross-entropy over the `trained` tokens.

    The model runs its own forward, with whatever scaling or capping it applies to logits, but its head is given
    only the positions that predict a target. No labels go in, so a router's auxiliary loss is off.
    """
    predicts = trained.roll(-1, dims=1)  # the first token is never trained, so nothing wraps around
    narrowed = False

    def narrow(_head: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
        nonlocal narrowed
        narrowed = len(inputs) == 1 and inputs[0].shape[:-1] == predicts.shape
        return (inputs[0][predicts][None],) if narrowed else inputs

    head = model.get_output_embeddings() or torch.nn.Identity()
    with head.register_forward_pre_hook(narrow, prepend=True):
        logits = model(input_ids=tokens, attention_mask=present, use_cache=False, return_dict=True).logits
    logits = logits[0] if narrowed else logits[predicts]
    return torch.nn.functional.cross_entropy(logits.float(), tokens[trained], reduction="sum")


def stop_tokens(model: PreTrainedModel) -> list[int]:
    own = model.generation_config.eos_token_id
    return own if isinstance(own, list) else [] if own is None else [own]


def prompt_tokens(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, prompt: str, as_chat: bool) -> list[int]:
    if as_chat:
        turn = [{"role": "user", "content": prompt}]
        tokens = tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_dict=False)
    else:
        tokens = tokenizer(prompt)["input_ids"]
        tokens = tokens[:-1] if tokens[1:][-1:] == [tokenizer.eos_token_id] else tokens  # some tokenizers append one
    if not 0 < len(tokens) < _position_limit(model.config):
        raise UsageError(f"a prompt of {len(tokens)} tokens leaves the model no room to answer.", "eval.prompts")
    return tokens


def generate(
    model: PreTrainedModel, tokens: torch.Tensor, present: torch.Tensor, eos: int, most_tokens: int
) -> list[list[int]]:
    length = tokens.shape[1]
    output = model.generate(
        input_ids=tokens,
        attention_mask=present,
        max_new_tokens=min(most_tokens, _position_limit(model.config) - length),
        do_sample=False,
        eos_token_id=[eos, *stop_tokens(model)],
        pad_token_id=eos,
        # A rank that finished first would leave the others waiting for its share of the weights.
        synced_gpus=torch.distributed.is_initialized(),
    )
    return output[:, length:].tolist()


def _position_limit(config: PreTrainedConfig) -> int:
    text = config.get_text_config()
    limit = getattr(text, "max_position_embeddings", None)
    if not limit or limit < 0:
        return sys.maxsize
    return int(limit * ((getattr(text, "rope_parameters", None) or {}).get("factor") or 1))


def _other_towers(model: PreTrainedModel) -> list[str]:
    """The vision and audio parts of a model that has them. Text never reaches them."""
    if model.config.get_text_config() is model.config:
        return []
    decoder, head = model.get_decoder(), model.get_output_embeddings()

    def outside(module: torch.nn.Module, prefix: str) -> Iterator[str]:
        for name, child in module.named_children():
            if child is not decoder and child is not head:
                holds_text = any(inner is decoder or inner is head for inner in child.modules())
                yield from outside(child, f"{prefix}{name}.") if holds_text else [prefix + name]

    return [] if decoder is model else list(outside(model, ""))


@contextmanager
def _explained(model: ModelSpec, what: str, key: str = "model.path") -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, *OUT_OF_DATE) as error:
        # transformers itself names the packages that the code needs.
        if model.trust_remote_code and isinstance(error, OUT_OF_DATE) and "pip install" not in str(error):
            raise out_of_date(model, error) from error
        if "trust_remote_code" in str(error) and not model.trust_remote_code:
            raise UsageError(
                f"{model.path} comes with Python code of its own. Read it, then set model.trust_remote_code: true.", key
            ) from error
        cause = str(error).strip().partition("\n")[0]
        raise UsageError(f"the {what} of {model.path} can't be loaded: {cause}", key) from error
