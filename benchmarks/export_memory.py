"""The RAM that exporting and merging take, beside the stock tools: python -m benchmarks.export_memory

Each command runs on a model of 1B parameters and on a tiny one. The difference of the peaks is what the model costs.
It needs about 14 GB of RAM, to write the checkpoint, and 20 GB of disk.
"""

import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import peft
import torch
from transformers import AutoModelForCausalLM

from benchmarks.memory import LARGE
from tests.support import jobs, tiny
from zlaunch.tensors.reader import WeightFiles

PEAK = """
import atexit, sys
atexit.register(lambda: open("peak", "w").write(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]))
"""
ZLAUNCH = "import zlaunch.cli; zlaunch.cli.app({})"
COMMANDS = {
    "zlaunch export": ZLAUNCH.format(["export", "checkpoint", "out-1", "--dtype", "fp32"]),
    "zero_to_fp32": "from deepspeed.utils.zero_to_fp32 import convert_zero_checkpoint_to_fp32_state_dict as convert;"
    "convert('checkpoint', 'out-2', safe_serialization=True)",
    "zlaunch export --merge": ZLAUNCH.format(["export", "adapter", "out-3", "--merge"]),
    "merge_and_unload": "import peft, transformers; base = transformers.AutoModelForCausalLM.from_pretrained('base');"
    "peft.PeftModel.from_pretrained(base, 'adapter').merge_and_unload().save_pretrained('out-4')",
}


def save_shards(folder: Path, _run: object) -> None:
    import deepspeed

    from zlaunch.zero.internals import allow_cpu_ranks

    allow_cpu_ranks()
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    model = AutoModelForCausalLM.from_pretrained(folder / "base")
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "bf16": {"enabled": True},
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {"stage": 3, "reduce_bucket_size": 10**6, "sub_group_size": 10**8},
    }
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.SGD(model.parameters(), 0.1), config=config)
    engine.save_checkpoint(folder / "checkpoint")
    model.config.save_pretrained(folder / "checkpoint")


def measure(folder: Path, **sizes: int) -> dict[str, tuple[int, float]]:
    base = tiny.save_model(folder / "base", dtype=torch.bfloat16, **sizes)
    lora = peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM")
    peft.get_peft_model(AutoModelForCausalLM.from_pretrained(base), lora).save_pretrained(folder / "adapter")
    run = jobs.RunFolder(folder / "run")
    run.logs.mkdir(parents=True)
    jobs.fork_ranks(partial(save_shards, folder), None, run, "cpu", 2, None)
    figures = {}
    for name, code in COMMANDS.items():
        started = time.perf_counter()
        subprocess.run([sys.executable, "-c", PEAK + code], cwd=folder, check=True, capture_output=True)
        figures[name] = int((folder / "peak").read_text()) * 1024, time.perf_counter() - started
    return figures


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        start_up = measure(Path(scratch, "tiny"))
        large = measure(Path(scratch, "large"), **LARGE, head_dim=128, vocab_size=32000)
        sizes = [info.nbytes for info in WeightFiles(Path(scratch, "large/out-1")).layout.values()]
    print(f"{sum(sizes) / 4e9:.2f}B parameters; the largest tensor is {max(sizes) / 1e9:.2f} GB in fp32")
    for name, (peak, seconds) in large.items():
        print(f"{name:24}{(peak - start_up[name][0]) / 1e9:6.2f} GB above start-up {seconds:6.0f} s")
