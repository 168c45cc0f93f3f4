"""The same training in a plain PyTorch loop: one process, one row at a time, no padding and nothing of zlaunch."""

from dataclasses import dataclass

import peft
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

PROBE = torch.tensor([[1, 70, 80, 90, 100, 110, 120]])


@dataclass
class Trained:
    model: torch.nn.Module
    losses: list
    norms: list
    aux_losses: list


def balancing_loss(model, tokens):
    """transformers' own, for one sequence."""
    return model(input_ids=tokens, use_cache=False, output_router_logits=True).aux_loss


def mean_loss(model, tokenizer, rows, loss_of=None):
    """`loss_of(model, tokens)` replaces the cross-entropy, for each of a row's trained tokens."""
    total, count = 0, 0
    for row in rows:
        prompt = tokenizer(row["prompt"]).input_ids
        answer = [*tokenizer(row["completion"], add_special_tokens=False).input_ids, tokenizer.eos_token_id]
        tokens = torch.tensor([prompt + answer])
        count += len(answer)
        if loss_of:
            total += loss_of(model, tokens) * len(answer)
            continue
        logits = model(input_ids=tokens, attention_mask=torch.ones_like(tokens), use_cache=False).logits[0]
        total += torch.nn.functional.cross_entropy(logits[len(prompt) - 1 : -1], torch.tensor(answer), reduction="sum")
    return total / count


def train(base, batches, rates, clip=0, lora=None, optimizer=torch.optim.SGD, seed=0, balancing=0, **options):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(base, **options), AutoTokenizer.from_pretrained(base)
    # Loading unfreezes what the class itself freezes, such as sinusoidal positions.
    for name, declared in AutoModelForCausalLM.from_config(model.config, **options).named_parameters():
        model.get_parameter(name).requires_grad_(declared.requires_grad)
    if lora is not None:
        torch.manual_seed(seed)
        model = peft.get_peft_model(model, peft.LoraConfig(**{"target_modules": "all-linear"} | lora))
    model.train()
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    stepper, trained = optimizer(parameters), Trained(model, [], [], [])
    for batch, rate in zip(batches, rates, strict=True):
        for group in stepper.param_groups:
            group["lr"] = rate
        loss = mean_loss(model, tokenizer, batch)
        loss.backward()
        if balancing:
            aux_loss = mean_loss(model, tokenizer, batch, balancing_loss)
            (balancing * aux_loss).backward()
            trained.aux_losses.append(aux_loss.item())
        trained.losses.append(loss.item())
        trained.norms.append(torch.nn.utils.clip_grad_norm_(parameters, clip or float("inf")).item())
        stepper.step()
        stepper.zero_grad()
    model.eval()
    return trained


def load(folder, base=None, **options):
    """Through the stock loaders, which must find no key missing."""
    model, report = AutoModelForCausalLM.from_pretrained(base or folder, output_loading_info=True, **options)
    if base:
        return peft.PeftModel.from_pretrained(model, folder)
    assert not report["missing_keys"]
    return model


def assert_same_weights(actual, expected, tolerance=1e-5):
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), atol=tolerance, rtol=0)


@torch.no_grad()
def logits(model):
    return model(input_ids=PROBE, use_cache=False).logits


def is_released(*modules):
    """Whether no parameter holds values. One in a block keeps its shape, and a single NaN."""
    return all(one.untyped_storage().nbytes() <= one.itemsize for module in modules for one in module.parameters())
