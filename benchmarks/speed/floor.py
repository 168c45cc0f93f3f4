"""The floor: zlaunch's own arithmetic in a bare loop. There is no DeepSpeed, and nothing is partitioned or saved."""

import json
import os
import sys
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import yaml
from peft import LoraConfig, get_peft_model
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from transformers import AutoModelForCausalLM, AutoTokenizer

from zlaunch.adapters.fused import fuse_loras
from zlaunch.data.batches import balance_by_tokens, batches
from zlaunch.data.text.encode import RowEncoder
from zlaunch.data.text.layouts import parse
from zlaunch.spec.schema import DataSpec
from zlaunch.tasks.language import kernels
from zlaunch.tasks.language.loss import TokenLosses
from zlaunch.tasks.language.norms import fuse_norms

spec = yaml.safe_load(Path(sys.argv[1]).read_text())
train = spec["train"]
device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if torch.cuda.is_available() else torch.device("cpu")
dist.init_process_group("nccl" if device.type == "cuda" else "gloo")

tokenizer = AutoTokenizer.from_pretrained(spec["model"]["path"])
encoder = RowEncoder(tokenizer, spec["data"]["max_length"], data=DataSpec(template=spec["data"]["template"]))
lines = Path(spec["data"]["path"]).read_text().splitlines()
encoded = [sequence for line in lines for sequence in encoder(parse(json.loads(line))).sequences]
tokens = [sequence.tokens.tolist() for sequence in encoded]
trained = [list(map(bool, sequence.trained)) for sequence in encoded]
sizes = np.array([len(row) for row in tokens])

model = AutoModelForCausalLM.from_pretrained(spec["model"]["path"], dtype=torch.bfloat16).to(device).train()
if lora := spec.get("lora"):
    torch.manual_seed(0)
    config = LoraConfig(r=lora["rank"], lora_alpha=2 * lora["rank"], target_modules="all-linear")
    get_peft_model(model, config, autocast_adapter_dtype=False)
    fuse_loras(model)
fuse_norms(model)
if not kernels.liger_obstacle(model, device.type):
    kernels.use_liger(model)
if train["gradient_checkpointing"]:
    model.activation_checkpointing_enable()
token_losses = TokenLosses(model, tokenizer.eos_token_id, packs=True)
with torch.no_grad():
    token_losses.observe_head(device)
parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
master = parameters_to_vector(parameters).detach().float()
optimizer = torch.optim.AdamW([master], train["learning_rate"], weight_decay=0, fused=True)

metrics = []
for rows in batches(np.arange(len(tokens)), train["batch_size"]):
    ((share, _),) = balance_by_tokens(rows, sizes, dist.get_world_size(), len(rows), sys.maxsize)[dist.get_rank()]
    losses = token_losses([tokens[row] for row in share], [trained[row] for row in share], device)
    loss = losses.sum() / sum(sum(trained[row]) for row in rows)
    gradient = parameters_to_vector(torch.autograd.grad(loss, parameters))
    dist.all_reduce(gradient)
    dist.all_reduce(loss := loss.detach())
    master.grad = gradient.float()
    torch.nn.utils.clip_grad_norm_(master, 1.0)
    optimizer.step()
    vector_to_parameters(master.bfloat16(), parameters)
    metrics.append(json.dumps({"loss": loss.item()}) + "\n")
if dist.get_rank() == 0:
    Path(spec["output"], "metrics.jsonl").write_text("".join(metrics))
dist.destroy_process_group()
