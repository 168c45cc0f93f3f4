"""Checkpoints as other tools write them: by plain DeepSpeed loops, with nothing of zlaunch."""

import os
import shutil
from functools import partial

import peft
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from tests.support import jobs


def write_checkpoints(folder, base, data, ranks, cases):
    """Each case gives `folder/NAME/checkpoint-2`, and the live engine's weights in `NAME/expected.safetensors`."""
    jobs.prepared(spec := jobs.write_spec(folder, base, data, ranks))
    run = jobs.RunFolder(spec.parent / "run")
    jobs.fork_ranks(partial(_write_all, folder, base, cases), None, run, "cpu", ranks, None)


def _write_all(folder, base, cases, _run):
    import deepspeed

    from zlaunch.zero.internals import allow_cpu_ranks

    allow_cpu_ranks()
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    for name, case in cases.items():
        _write(folder / name, base, **case)


def _write(folder, base, stage, lora=None, frozen=(), store_frozen=True, own_code=None):
    import deepspeed

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(own_code or base, trust_remote_code=bool(own_code))
    if lora:
        model = peft.get_peft_model(model, peft.LoraConfig(**lora, task_type="CAUSAL_LM"))
    for name in frozen:
        model.get_submodule(name).requires_grad_(False)
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    groups = [{"params": group} for odd in (0, 1) if (group := list(trained.values())[odd::2])]
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "bf16": {"enabled": True},
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {
            "stage": stage, "reduce_bucket_size": 5000, "allgather_bucket_size": 5000, "sub_group_size": 500,
            "stage3_param_persistence_threshold": 0,
        },
    }  # fmt: skip
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(groups, lr=1e-2), config=config)
    for _ in range(2):
        tokens = torch.arange(5, 12)[None] + int(os.environ["RANK"])
        engine.backward(engine(input_ids=tokens, labels=tokens).loss)
        engine.step()
    engine.save_checkpoint(folder / "checkpoint-2", exclude_frozen_parameters=not store_frozen)
    live = {name: deepspeed.utils.safe_get_full_fp32_param(parameter).clone() for name, parameter in trained.items()}
    if os.environ["RANK"] == "0":
        save_file(live, folder / "expected.safetensors")
        (model.peft_config["default"] if lora else model.config).save_pretrained(folder / "checkpoint-2")
        if own_code:
            shutil.copy(own_code / "own.py", folder / "checkpoint-2")
    torch.distributed.barrier()
