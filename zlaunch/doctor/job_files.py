"""Writes what a job starts from: a model and an adapter with random weights, its rows and its spec."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import yaml
from peft import LoraConfig
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from zlaunch.doctor.jobs import EOS, LORA_RANK, WORDS, Job, Shape
from zlaunch.tensors.reader import PRECISIONS, TensorInfo
from zlaunch.tensors.writer import write_tensors

MODEL_FILE = "model.safetensors"
ADAPTER_FILE = "adapter_model.safetensors"


def write_job(job: Job) -> None:
    """Writes the files that a job lacks. Jobs of one shape share their model."""
    if not (job.model / "config.json").exists():
        _write_model(job.shape, PRECISIONS[job.stored_precision], job.model)
    if job.lora and not (job.adapter / "adapter_config.json").exists():
        _write_adapter(job.shape, job.adapter)
    job.folder.mkdir(exist_ok=True)
    # The tokenizer's words are its ids, and zlaunch ends each row by itself.
    rows = ({"text": " ".join(map(str, row[:-1]))} for batch in job.batches() for row in batch)
    job.data_file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    job.spec_file.write_text(yaml.safe_dump(job.spec()))


def config_of(shape: Shape, architecture: str = "llama", **settings: Any) -> Any:
    sizes = {
        "hidden_size": shape.width,
        "intermediate_size": shape.inner_width,
        "num_hidden_layers": shape.layers,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.key_heads,
        "head_dim": 64,
        "vocab_size": shape.vocabulary,
        "tie_word_embeddings": True,
        "eos_token_id": EOS,
    }
    return AutoConfig.for_model(architecture, **sizes | settings)


def exact_in_16_bits(values: torch.Tensor) -> torch.Tensor:
    """Rounds values so that bf16, fp16 and fp32 all hold them exactly."""
    return values.bfloat16().half().float()


def _write_model(shape: Shape, dtype: torch.dtype, folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    _write_random(folder / MODEL_FILE, _tensor_shapes(shape), dtype)
    words = {"</s>" if token == EOS else str(token): token for token in range(WORDS)}
    model = {"type": "WordLevel", "vocab": words, "unk_token": "</s>"}
    backend = {"added_tokens": [], "pre_tokenizer": {"type": "WhitespaceSplit"}, "model": model}
    (folder / "tokenizer.json").write_text(json.dumps(backend))
    PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"), eos_token="</s>").save_pretrained(folder)
    config_of(shape, dtype=dtype, architectures=["LlamaForCausalLM"]).save_pretrained(folder)


def _write_adapter(shape: Shape, folder: Path) -> None:
    linear = {name.removesuffix(".weight"): size for name, size in _tensor_shapes(shape).items() if "_proj" in name}
    shapes = {}
    for name, (outputs, inputs) in linear.items():
        shapes[f"base_model.model.{name}.lora_A.weight"] = (LORA_RANK, inputs)
        shapes[f"base_model.model.{name}.lora_B.weight"] = (outputs, LORA_RANK)
    folder.mkdir(exist_ok=True)
    _write_random(folder / ADAPTER_FILE, shapes, torch.float32)
    targets = sorted({name.rpartition(".")[2] for name in linear})
    LoraConfig(r=LORA_RANK, lora_alpha=LORA_RANK, target_modules=targets, task_type="CAUSAL_LM").save_pretrained(folder)


def _tensor_shapes(shape: Shape) -> dict[str, tuple[int, ...]]:
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config_of(shape))
    return {name: tuple(parameter.shape) for name, parameter in model.named_parameters()}


def _write_random(path: Path, shapes: Mapping[str, tuple[int, ...]], dtype: torch.dtype) -> None:
    """Writes random tensors, one at a time. It uses the CPU, since this process must leave the GPUs to the ranks."""
    generator = torch.Generator().manual_seed(0)

    def values(shape: tuple[int, ...]) -> torch.Tensor:
        mean = 1 if len(shape) == 1 else 0  # a norm's weights, or a matrix
        drawn = torch.empty(shape).normal_(mean, 0.02, generator=generator)
        return exact_in_16_bits(drawn) if dtype == torch.float32 else drawn

    layout = {name: TensorInfo(shape, dtype) for name, shape in shapes.items()}
    write_tensors(path, layout, ((name, values(shape)) for name, shape in shapes.items()))
