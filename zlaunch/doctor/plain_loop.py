"""A job in plain PyTorch, with stock transformers and peft. It shares no training code with zlaunch."""

import time
from typing import Any

import torch
import torch.distributed as dist
from peft import PeftModel
from transformers import AutoModelForCausalLM

from zlaunch.doctor.jobs import Job

Metrics = list[dict[str, Any]]  # for each step, as in metrics.jsonl


def train_plainly(job: Job, device: torch.device) -> Metrics:
    return _data_parallel(job, device) if job.is_measured else _row_by_row(job, device)


def _row_by_row(job: Job, device: torch.device) -> Metrics:
    """The reference for weights: fp32, one row at a time, and no collective. Rank 0 saves its result."""
    model, parameters = _load(job, device, torch.float32, "eager")
    if job.optimizer == "sgd":
        optimizer: torch.optim.Optimizer = torch.optim.SGD(parameters, job.learning_rate)
    else:
        optimizer = torch.optim.AdamW(parameters, job.learning_rate, weight_decay=0)
    metrics = []
    for rows in job.batches():
        targets = sum(len(row) - 1 for row in rows)
        total = 0.0
        for row in rows:
            tokens = torch.tensor(row, device=device)
            logits = model(input_ids=tokens[None], use_cache=False).logits[0]
            loss = torch.nn.functional.cross_entropy(logits[:-1], tokens[1:], reduction="sum") / targets
            loss.backward()
            total += loss.item()
        metrics.append({"loss": total, "grad_norm": torch.nn.utils.clip_grad_norm_(parameters, 1).item()})
        optimizer.step()
        optimizer.zero_grad()
    if dist.get_rank() == 0:
        model.cpu().save_pretrained(job.plain_result)
    return metrics


def _data_parallel(job: Job, device: torch.device) -> Metrics:
    """The reference for speed: a whole model on each rank, under autocast, with zlaunch's micro-batches."""
    rank = dist.get_rank()
    ranks = dist.get_world_size()
    dtype = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}[job.precision]
    model, parameters = _load(job, device, dtype if job.lora else torch.float32, "sdpa")
    optimizer = torch.optim.AdamW(parameters, job.learning_rate, weight_decay=0, fused=True)
    scaler = torch.amp.GradScaler(device.type, init_scale=2.0**12, enabled=dtype == torch.float16)

    def backward(tokens: torch.Tensor, share: float) -> torch.Tensor:
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss * share
        scaler.scale(loss).backward()
        return loss.detach()

    sums: list[Any] = []

    def start_sum(parameter: torch.Tensor) -> None:
        sums.append(dist.all_reduce(parameter.grad, async_op=True))

    metrics = []
    for rows in job.batches():
        started = time.perf_counter()
        *earlier, last = torch.tensor(rows[rank::ranks], device=device).split(job.micro_batch_size)
        losses = [backward(tokens, len(tokens) / len(rows)) for tokens in earlier]
        # As in DistributedDataParallel, gradients are summed during the last backward pass.
        hooks = [parameter.register_post_accumulate_grad_hook(start_sum) for parameter in parameters if ranks > 1]
        loss = torch.stack([*losses, backward(last, len(last) / len(rows))]).sum()
        for hook in hooks:
            hook.remove()
        while sums:
            sums.pop().wait()
        dist.all_reduce(loss)
        scaler.unscale_(optimizer)
        norm = torch.nn.utils.clip_grad_norm_(parameters, 1)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        metrics.append({"loss": loss.item(), "grad_norm": norm.item(), "seconds": time.perf_counter() - started})
    return metrics


def _load(job: Job, device: torch.device, dtype: torch.dtype, attention: str) -> tuple[Any, list[torch.Tensor]]:
    """Returns the model and its trainable parameters. It is upcast on the device, to spare the host's RAM."""
    model = AutoModelForCausalLM.from_pretrained(job.model, attn_implementation=attention, use_kernels=False)
    model = model.to(device).float() if dtype == torch.float32 else model.to(device)
    if job.lora:
        model = PeftModel.from_pretrained(model, job.adapter, is_trainable=True, torch_device="cpu")
    return model.train(), [parameter for parameter in model.parameters() if parameter.requires_grad]
