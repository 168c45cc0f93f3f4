"""Hand-written accelerate loops, each of which saves what it trained. The batch is 6 on any number of ranks."""

import copy
import sys
from pathlib import Path

import torch
from accelerate import Accelerator
from torch import nn
from transformers import AutoModelForCausalLM

base, output, *chosen = sys.argv[1:]
accelerator = Accelerator(step_scheduler_with_optimizer=False)
device = accelerator.device


def batches(count):
    tokens = torch.randint(11, (count, 6), generator=torch.Generator().manual_seed(1))
    return tokens.to(device).chunk(accelerator.num_processes, 1)[accelerator.process_index]


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(11, 5), nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 3))


def prepared(net=None):
    net = net or network()
    return accelerator.prepare(net, torch.optim.SGD(net.parameters(), 0.1, momentum=0.9))


def loss_of(net, tokens):
    return (net(tokens) - 1).square().mean()


def accumulates_by_hand():
    net, optimizer = prepared()
    schedule = accelerator.prepare(torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5))
    norms = []
    for number, tokens in enumerate(batches(9), 1):
        accelerator.backward(loss_of(net, tokens) / 3)
        with torch.no_grad():
            net(tokens)
        if number % 3 == 0:
            norms.append(accelerator.clip_grad_norm_(net.parameters(), 0.5 if number == 6 else 100).item())
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
    return net, norms


def skips_steps():
    net, optimizer = prepared()
    for number, tokens in enumerate(batches(7)):
        accelerator.backward(loss_of(net, tokens) * {1: 1000, 2: float("nan")}.get(number, 1))
        if number == 4:
            net.zero_grad()
            continue
        if nn.utils.clip_grad_norm_(net.parameters(), 1) < 100:
            optimizer.param_groups[0]["lr"] = 0.1 / (1 + number)
            optimizer.step()
        optimizer.zero_grad()
    return net, None


def clips_each_pass_beside_a_teacher():
    teacher = accelerator.prepare(network().requires_grad_(False))
    net, optimizer = prepared()
    for number, tokens in enumerate(batches(4), 1):
        accelerator.backward((net(tokens) - teacher(tokens) - 1).square().mean())
        accelerator.clip_grad_norm_(net.parameters(), 0.3)
        if number % 2 == 0:
            optimizer.step()
            optimizer.zero_grad()
    return net, None


def keeps_torchs_own_calls():
    net = network()
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    net, _ = accelerator.prepare(net, optimizer)
    for number, tokens in enumerate(batches(4), 1):
        loss_of(net, tokens).backward()
        if number % 2 == 0:
            optimizer.step()
            schedule.step()
            net.zero_grad()
    return net, None


def restores_rows():
    """As textual inversion does."""
    net, optimizer = prepared()
    table = accelerator.unwrap_model(net)[0]
    original = table.weight.data.clone()
    for tokens in batches(3):
        accelerator.backward(loss_of(net, tokens))
        optimizer.step()
        optimizer.zero_grad()
        with torch.no_grad():
            table.weight[:8] = original[:8]
            looked_up = table(tokens[:1] * 0)
    return net, [table.weight[8:].detach(), looked_up]


def averages_by_hand():
    net, optimizer = prepared()
    twin = copy.deepcopy(accelerator.unwrap_model(net))
    shadows = [torch.zeros_like(parameter) for parameter in net.parameters()]
    for tokens in batches(3):
        accelerator.backward(loss_of(net, tokens))
        optimizer.step()
        optimizer.zero_grad()
        for shadow, other, parameter in zip(shadows, twin.parameters(), net.parameters(), strict=True):
            shadow.mul_(0.5).add_(parameter.data, alpha=0.5)
            other.data.lerp_(parameter.detach(), 0.3)
            parameter.data.clamp_(-0.4, 0.4)
    if accelerator.is_main_process:
        for shadow, parameter in zip(shadows, net.parameters(), strict=True):
            parameter.data = shadow.clone()
    return net, twin.state_dict()


def penalises_weights():
    net, optimizer = prepared()
    for tokens in batches(3):
        loss = loss_of(net, tokens)
        accelerator.backward(loss + sum(one.square().sum() for one in net.parameters() if one.dim() > 1))
        optimizer.step()
        optimizer.zero_grad()
    return net, sum(one.numel() for one in net.parameters())


def edits_a_loaded_model():
    model = AutoModelForCausalLM.from_pretrained(base, use_kernels=False)
    rows = model.get_input_embeddings().weight.data
    rows[:5] = rows[5:].mean(0)
    nn.init.constant_(model.model.norm.weight, 0.7)
    matrices = [one for one in model.parameters() if one.ndim == 2]
    others = [one for one in model.parameters() if one.ndim < 2]
    optimizer = torch.optim.SGD([{"params": matrices, "weight_decay": 0.5}, {"params": others}], 0.1)
    model, optimizer = accelerator.prepare(model, optimizer)
    for tokens in batches(2):
        inner = accelerator.unwrap_model(model)
        states = inner.model(tokens[:, None]).last_hidden_state
        accelerator.backward((states @ inner.lm_head.weight.T).square().mean())
        optimizer.step()
        optimizer.zero_grad()
    sizes = []
    for parameter in model.parameters():
        sizes.append(parameter.detach().norm().item())
        partitioned = [one for one in model.parameters() if not getattr(one, "ds_persist", True)]
        assert sum(one.ds_status.name == "AVAILABLE" for one in partitioned) <= 1, "reading must not fill the GPU"
    return model, sizes


def prepares_two_optimizers():
    net = network()
    accelerator.prepare(net, *(torch.optim.SGD(part.parameters(), 0.1) for part in (net[0], net[1:])))


def prepares_twice():
    prepared()
    prepared()


def leaves_an_optimizer_out():
    net = network()
    second = torch.optim.SGD(net[0].parameters(), 0.1)
    net, _ = accelerator.prepare(net, torch.optim.SGD(net[1:].parameters(), 0.1))
    second.step()


def clips_by_value():
    net, _ = prepared()
    accelerator.backward(loss_of(net, batches(1)[0]))
    nn.utils.clip_grad_value_(net.parameters(), 1)


def adds_to_clipped_gradients():
    net, _ = prepared()
    for tokens in batches(2):
        accelerator.backward(loss_of(net, tokens))
        accelerator.clip_grad_norm_(net.parameters(), 1)


def keeps_a_view():
    net, optimizer = prepared()
    rows = accelerator.unwrap_model(net)[0].weight.data
    for tokens in batches(2):
        accelerator.backward(loss_of(net, tokens))
        optimizer.step()
        rows[0] = 0


def never_steps():
    net, _ = prepared()
    accelerator.backward(loss_of(net, batches(1)[0]))
    return net, None


for name in chosen:
    net, more = globals()[name]()
    if accelerator.is_main_process:
        torch.save([accelerator.unwrap_model(net).state_dict(), more or []], Path(output, name))
    accelerator.wait_for_everyone()
    accelerator.free_memory()
