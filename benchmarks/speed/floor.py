"""The floor: the products with a model's weights that no step can avoid, and nothing else. torchrun starts it.

Each rank takes an equal share of a step's tokens through every linear layer and its LoRA, forward and backward, and the
trained tokens through the head. Results go into buffers that exist already. A step counts at its best of three.
"""

import json
import math
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
import yaml
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from zlaunch.data.text.encode import RowEncoder
from zlaunch.data.text.layouts import parse
from zlaunch.doctor.peers import DTYPES, StepLog
from zlaunch.spec.schema import DataSpec

TRIES = 3

spec = yaml.safe_load(Path(sys.argv[1]).read_text())
lora = spec.get("lora")
on_gpus = spec["launch"]["device"] == "cuda"
dist.init_process_group("gloo")
if on_gpus:
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
like = {"device": spec["launch"]["device"], "dtype": DTYPES[spec["train"]["precision"]]}


def weight(outputs: int, inputs: int, trains: bool) -> tuple[torch.Tensor, torch.Tensor | None]:
    values = torch.randn(outputs, inputs, **like)
    return values, torch.zeros_like(values) if trains else None


def seconds_of(weights: list[tuple[torch.Tensor, torch.Tensor | None]], tokens: int) -> float:
    widths = {width for values, _ in weights for width in values.shape}
    states = {width: torch.randn(tokens, width, **like) for width in widths}
    results = {width: torch.zeros(tokens, width, **like) for width in widths}
    times = []
    for _ in range(TRIES):
        wait_for_device()
        dist.barrier()  # The ranks share caches and memory, so they must work at once.
        started = time.perf_counter()
        for values, _ in weights:
            outputs, inputs = values.shape
            torch.mm(states[inputs], values.T, out=results[outputs])
        for values, gradient in reversed(weights):
            outputs, inputs = values.shape
            torch.mm(states[outputs], values, out=results[inputs])
            if gradient is not None:
                torch.mm(states[outputs].T, states[inputs], out=gradient)
        wait_for_device()
        times.append(time.perf_counter() - started)
    return min(times)


def wait_for_device() -> None:
    if on_gpus:
        torch.cuda.synchronize()


with torch.device("meta"):
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(spec["model"]))
head = [weight(*model.get_output_embeddings().weight.shape, trains=not lora)]
body = []
for layer in model.get_decoder().modules():
    if isinstance(layer, torch.nn.Linear):
        outputs, inputs = layer.weight.shape
        body.append(weight(outputs, inputs, trains=not lora))
        if lora:
            body += [weight(lora["rank"], inputs, trains=True), weight(outputs, lora["rank"], trains=True)]

tokenizer = AutoTokenizer.from_pretrained(spec["model"])
encoder = RowEncoder(tokenizer, spec["data"]["max_length"], data=DataSpec(template=spec["data"]["template"]))
with Path(spec["data"]["path"]).open() as lines:
    sequences = [sequence for line in lines for sequence in encoder(parse(json.loads(line))).sequences]

log = StepLog(spec["output"])
batch_size = spec["train"]["batch_size"]
for start in range(0, len(sequences), batch_size):
    rows = sequences[start : start + batch_size]
    tokens = math.ceil(sum(len(row.tokens) for row in rows) / dist.get_world_size())
    trained = math.ceil(sum(sum(map(bool, row.trained)) for row in rows) / dist.get_world_size())
    log.write(seconds=seconds_of(body, tokens) + seconds_of(head, trained))
dist.destroy_process_group()
