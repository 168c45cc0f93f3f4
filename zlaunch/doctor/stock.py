"""A job with stock transformers and peft: the files that it starts from, and its training in a plain PyTorch loop.

The files are a random model and adapter, the rows and the spec. The loop shares no training code with zlaunch, except
that GRPO's draws its tokens in the same way.
"""

import json
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import yaml
from peft import LoraConfig, PeftModel
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from zlaunch.doctor import stock_flux
from zlaunch.doctor.jobs import EOS, GENERATIONS, LORA_RANK, NEW_TOKENS, WORDS, Job, Shape
from zlaunch.tasks.language.sampling.sampler import Sampling
from zlaunch.tasks.language.sampling.token_choice import TokenChoice, random_stream
from zlaunch.tensors.reader import PRECISIONS, TensorInfo
from zlaunch.tensors.writer import write_tensors

MODEL_FILE = "model.safetensors"
ADAPTER_FILE = "adapter_model.safetensors"
Metrics = list[dict[str, Any]]  # for each step, as in metrics.jsonl
Losses = list[Callable[[], torch.Tensor]]
CONTEXT = 1 << 20  # Jobs with rows of any length share a model.
BUCKET = 1 << 20  # The gradients with fewer values than this share one all-reduce.


def write_job(job: Job) -> None:
    """Writes the files that a job lacks. Jobs of one shape share their model."""
    job.folder.mkdir(exist_ok=True)
    job.spec_file.write_text(yaml.safe_dump(job.spec()))
    if job.flux:
        stock_flux.write_files(job)
        return
    if not (job.model / "config.json").exists():
        _write_model(job.shape, PRECISIONS[job.stored_precision], job.model)
    if job.lora and not (job.adapter / "adapter_config.json").exists():
        _write_adapter(job.shape, job.adapter)
    # The tokenizer's words are its ids, and zlaunch ends each row by itself.
    column = "prompt" if job.grpo else "text"
    rows = ({column: " ".join(map(str, row[:-1]))} for batch in job.batches() for row in batch)
    job.data_file.write_text("".join(json.dumps(row) + "\n" for row in rows))


def config_of(shape: Shape, architecture: str = "llama", **settings: Any) -> Any:
    sizes = {
        "hidden_size": shape.width,
        "intermediate_size": shape.inner_width,
        "num_hidden_layers": shape.layers,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.key_heads,
        "head_dim": shape.head_width,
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
    config_of(shape, dtype=dtype, architectures=["LlamaForCausalLM"], max_position_embeddings=CONTEXT).save_pretrained(
        folder
    )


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


def use_device(job: Job, rank: int) -> torch.device:
    torch.set_float32_matmul_precision("highest")  # zlaunch's fp32 uses no TF32 either.
    if job.device == "cpu":
        return torch.device("cpu")
    torch.cuda.set_device(rank)
    return torch.device("cuda", rank)


def train_plainly(job: Job, device: torch.device) -> Metrics:
    return _timed(data_parallel_steps(job, device)) if job.is_measured else _row_by_row(job, device)


def _row_by_row(job: Job, device: torch.device) -> Metrics:
    """The reference for weights: fp32, one row at a time, and no collective. Rank 0 saves its result."""
    model, parameters = _load(job, device, torch.float32, "eager")
    if job.optimizer == "sgd":
        optimizer: torch.optim.Optimizer = torch.optim.SGD(parameters, job.learning_rate)
    else:
        optimizer = torch.optim.AdamW(parameters, job.learning_rate, weight_decay=0)
    metrics = []
    for step, rows in enumerate(job.batches(), 1):
        line = _grpo_backward(model, rows, step) if job.grpo else _sft_backward(model, rows)
        metrics.append(line | {"grad_norm": torch.nn.utils.clip_grad_norm_(parameters, 1).item()})
        optimizer.step()
        optimizer.zero_grad()
    if dist.get_rank() == 0:
        model.cpu().save_pretrained(job.plain_result)
    return metrics


def _sft_backward(model: Any, rows: list[list[int]]) -> dict[str, float]:
    targets = sum(len(row) - 1 for row in rows)
    total = 0.0
    for row in rows:
        loss = _summed_loss(model, row[:1], row[1:]) / targets
        loss.backward()
        total += loss.item()
    return {"loss": total}


def _grpo_backward(model: Any, rows: list[list[int]], step: int) -> dict[str, float]:
    """Samples with no cache, and takes the policy gradient. The loss is near 0, so the reward stands for it."""
    choice = TokenChoice(Sampling(NEW_TOKENS, [EOS]), range(WORDS), model.device)

    @torch.no_grad()
    def complete(prompt: list[int], row: int, generation: int) -> list[int]:
        stream = random_stream((0, step, row), generation)
        tokens: list[int] = []
        while len(tokens) < NEW_TOKENS and EOS not in tokens:
            tokens.append(int(choice(_logits(model, prompt + tokens)[-1:], [stream])))
        return tokens

    prompts = {number: row[:-1] for number, row in enumerate(rows, (step - 1) * len(rows))}
    sampled = [(prompt, complete(prompt, row, one)) for row, prompt in prompts.items() for one in range(GENERATIONS)]
    words = [[token for token in tokens if token != EOS] for _, tokens in sampled]
    rewards = torch.tensor([float(bool(some) and some[-1] % 2 == 0) for some in words]).view(-1, GENERATIONS)
    advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
    targets = sum(len(tokens) for _, tokens in sampled)
    for (prompt, tokens), advantage in zip(sampled, advantages.flatten().tolist(), strict=True):
        (_summed_loss(model, prompt, tokens) * advantage / targets).backward()
    return {"reward": rewards.mean().item()}


def _summed_loss(model: Any, prompt: list[int], targets: list[int]) -> torch.Tensor:
    logits = _logits(model, prompt + targets)[len(prompt) - 1 : -1]
    return torch.nn.functional.cross_entropy(logits, torch.tensor(targets, device=model.device), reduction="sum")


def _logits(model: Any, tokens: list[int]) -> torch.Tensor:
    return model(input_ids=torch.tensor([tokens], device=model.device), use_cache=False).logits[0]


def _timed(steps: Iterator[dict[str, float]]) -> Metrics:
    metrics = []
    started = time.perf_counter()
    for line in steps:
        metrics.append(line | {"seconds": time.perf_counter() - started})
        started = time.perf_counter()
    return metrics


def data_parallel_steps(job: Job, device: torch.device) -> Iterator[dict[str, float]]:
    """The reference for speed: a whole model on each rank, under autocast, with zlaunch's micro-batches.

    It yields each step's metrics once the device is done.
    """
    dtype = PRECISIONS[job.precision]
    parameters, steps = (stock_flux.load if job.flux else _load_llama)(job, device, dtype)
    optimizer = torch.optim.AdamW(parameters, job.learning_rate, weight_decay=0, fused=True)
    scaler = torch.amp.GradScaler(device.type, init_scale=2.0**12, enabled=dtype == torch.float16)
    large = [parameter for parameter in parameters if job.ranks > 1 and parameter.numel() >= BUCKET]
    small = [parameter for parameter in parameters if job.ranks > 1 and parameter.numel() < BUCKET]
    sums: list[Any] = []

    def backward(compute: Callable[[], torch.Tensor]) -> torch.Tensor:
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            loss = compute()
        scaler.scale(loss).backward()
        return loss.detach()

    def start_sum(parameter: torch.Tensor) -> None:
        sums.append(dist.all_reduce(parameter.grad, async_op=True))

    for *earlier, last in steps:
        losses = list(map(backward, earlier))
        # As in DistributedDataParallel, large gradients are summed during the last pass, and small ones together.
        hooks = [parameter.register_post_accumulate_grad_hook(start_sum) for parameter in large]
        loss = sum(losses, backward(last))
        for hook in hooks:
            hook.remove()
        if small:
            gradients = [parameter.grad for parameter in small if parameter.grad is not None]
            dist.all_reduce(joined := parameters_to_vector(gradients))
            vector_to_parameters(joined, gradients)
        while sums:
            sums.pop().wait()
        if job.ranks > 1:
            dist.all_reduce(loss)
        scaler.unscale_(optimizer)
        norm = torch.nn.utils.clip_grad_norm_(parameters, 1)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        yield dict(zip(("loss", "grad_norm"), torch.stack([loss, norm]).tolist(), strict=True))


def _load_llama(job: Job, device: torch.device, dtype: torch.dtype) -> tuple[list[torch.Tensor], Iterator[Losses]]:
    """Returns the trainable parameters, and this rank's part of each step's loss, by micro-batch."""
    model, parameters = _load(job, device, dtype if job.lora else torch.float32, "sdpa")

    def loss(rows: torch.Tensor) -> torch.Tensor:
        tokens = rows.to(device, non_blocking=True)
        return model(input_ids=tokens, labels=tokens, use_cache=False).loss * (len(rows) / job.batch_size)

    shares = (torch.tensor(rows[dist.get_rank() :: job.ranks]) for rows in job.batches())
    return parameters, ([partial(loss, rows) for rows in share.split(job.micro_batch_size)] for share in shares)


def _load(job: Job, device: torch.device, dtype: torch.dtype, attention: str) -> tuple[Any, list[torch.Tensor]]:
    """Returns the model and its trainable parameters. It is upcast on the device, to spare the host's RAM."""
    model = AutoModelForCausalLM.from_pretrained(job.model, attn_implementation=attention, use_kernels=False)
    model = model.to(device).float() if dtype == torch.float32 else model.to(device)
    if job.lora:
        model = PeftModel.from_pretrained(model, job.adapter, is_trainable=True, torch_device="cpu")
    return model.train(), [parameter for parameter in model.parameters() if parameter.requires_grad]
