"""Compares the values and gradients of each kernel that zlaunch would pick on this device with a reference."""

import math
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import nn
from transformers import AutoModelForCausalLM

from zlaunch.compat.pytorch import autograd_nodes
from zlaunch.compat.versions import install_command
from zlaunch.doctor.jobs import EOS, SMALL, WORDS, Job
from zlaunch.doctor.results import Figure
from zlaunch.doctor.stock import config_of, exact_in_16_bits
from zlaunch.models.quantized import QuantizedLinear
from zlaunch.models.schemes import FourBit
from zlaunch.spec.schema import TrainSpec
from zlaunch.tasks.language import loss, packing
from zlaunch.tasks.language.kernels import AttentionKernels, liger_obstacle, use_liger
from zlaunch.tasks.language.loss import TokenLosses
from zlaunch.tasks.language.model import text_inputs
from zlaunch.tasks.language.sampling.decoders import SharedPrefix
from zlaunch.tensors.reader import PRECISIONS
from zlaunch.zero.optimizers import make_optimizer

# The limits of `relative_error`: several times what rounding gives in the CPU's kernels of each type.
# A wrong mask, scale or head gives 0.1 and more.
LIMITS = {"fp32": 1e-4, "fp16": 8e-3, "bf16": 5e-2}
WINDOW = 24
HEADS: dict[str, dict[str, Any]] = {
    "heads of 64, shared keys": {"head_dim": 64, "num_attention_heads": 4, "num_key_value_heads": 2},
    "heads of 128": {"head_dim": 128, "num_key_value_heads": 2},
    "heads of 256, shared keys": {"head_dim": 256},
    f"heads of 128, shared keys, window of {WINDOW}": {
        "architecture": "mistral",
        "head_dim": 128,
        "sliding_window": WINDOW,
    },
}
# Each kernel, by a word in the name of its node in autograd's graph.
ATTENTION_KERNELS = {
    "varlen": "variable-length",
    "cudnnattention": "cuDNN",
    "flashattention": "flash",
    "efficientattention": "memory-efficient",
}


class NotUsed(Exception):
    """zlaunch would not pick this kernel here. The message says why."""


class Outcome(NamedTuple):
    """The results of one forward and backward pass."""

    values: torch.Tensor
    gradients: Mapping[str, torch.Tensor]


def relative_error(found: torch.Tensor, wanted: torch.Tensor) -> float:
    """The norm of the difference, as a share of the norm of `wanted`, or infinity if that is not finite."""
    found, wanted = (tensor.detach().cpu().double() for tensor in (found, wanted))
    error = float((found - wanted).norm() / wanted.norm())
    return error if math.isfinite(error) else math.inf


def matrix_products(job: Job, device: torch.device) -> list[Figure]:
    """Compares the device with the CPU, since the other references run on the device itself."""
    figures = []
    for precision in dict.fromkeys(["fp32", *_precisions(job)]):
        left, right = torch.randn(2, 256, 256).to(PRECISIONS[precision])
        error = relative_error(left.to(device) @ right.to(device), left.double() @ right.double())
        figures.append(Figure(precision, error, LIMITS[precision] / 5))
    return figures


def attention(job: Job, device: torch.device) -> list[Figure]:
    # The longest spans several of flash attention's tiles, and none fills its last one.
    rows = _rows([1, 7, WINDOW + 1, job.shape.length // 2 + 5, 2, 33])

    def attended(model: Any, calls: Callable[[], object]) -> torch.Tensor:
        outputs: list[torch.Tensor] = []
        with model.model.layers[0].self_attn.register_forward_hook(lambda *given: outputs.append(given[2][0][0])):
            calls()
        return torch.cat(outputs)

    figures = []
    for case, settings in HEADS.items():
        stock = _model(device, "fp32", "eager", **settings)
        wanted = _outcome(stock, attended(stock, partial(_hidden_states, stock, rows)))
        for precision in _precisions(job):
            model = _model(device, precision, "sdpa", **settings)
            with packing.packed_inputs(model, rows, device) as inputs:
                values = attended(model, partial(model.model, **inputs, use_cache=False))
            name = f"{case}, {precision}, {_attention_kernel(values)} kernel"
            figures += _errors(name, _outcome(model, values), wanted, precision)
    return figures


def masked_attention(job: Job, device: torch.device) -> list[Figure]:
    rows = _rows([packing.QUERIES_AT_ONCE + 9, 7])
    settings = HEADS["heads of 64, shared keys"]
    stock = _model(device, "fp32", "eager", **settings)
    wanted = _outcome(stock, torch.cat(_hidden_states(stock, rows)))

    model = _model(device, job.precision, "eager", **settings)
    with packing.packed_inputs(model, rows, device) as inputs:
        packed = _outcome(model, model.model(**inputs, use_cache=False).last_hidden_state[0])
    model = _model(device, job.precision, "sdpa", **settings)
    hidden = model.model(**text_inputs(rows, EOS, device), use_cache=False).last_hidden_state
    padded = _outcome(model, torch.cat([states[: len(row)] for states, row in zip(hidden, rows, strict=True)]))
    cases = {"packed rows, eager in chunks": packed, "padded rows": padded}
    return [figure for case, found in cases.items() for figure in _errors(case, found, wanted, job.precision)]


@torch.no_grad()
def sampling(job: Job, device: torch.device) -> list[Figure]:
    # The window hides a whole tile of the longest prompt's keys. That prompt's rows leave before the last step.
    prompts = _rows([165, 1, 33])
    owners = [0, 0, 1, 2, 2, 2]
    kept = [4, 5, 2]
    completions = _rows([3] * len(owners))
    rows = [prompts[owner] + completion for owner, completion in zip(owners, completions, strict=True)]
    *tokens, last = torch.tensor(completions, device=device).T

    figures = []
    for case, settings in HEADS.items():
        stock = _model(device, "fp32", "eager", **settings)
        by_step = stock.lm_head(torch.stack([states[-3:] for states in _hidden_states(stock, rows)], 1))
        wanted = torch.cat([*by_step[:-1], by_step[-1, kept]])
        for precision in _precisions(job):
            decoder = SharedPrefix(_model(device, precision, "sdpa", **settings).eval(), EOS, device)
            decoder.start(prompts, owners, 3)
            found = [decoder.step(one) for one in tokens]
            decoder.keep(kept)
            found.append(decoder.step(last[kept]))
            error = max(map(relative_error, torch.cat(found), wanted))
            figures.append(Figure(f"{case}, {precision}", error, LIMITS[precision]))
    return figures


def experts(job: Job, device: torch.device) -> list[Figure]:
    # Every token goes to every expert, so that rounding can't change its route.
    sizes = {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 64}
    return _beside_the_cpu(job, device, architecture="qwen3_moe", **sizes)


def linear_attention(job: Job, device: torch.device) -> list[Figure]:
    if device.type != "cuda" or not find_spec("fla"):
        raise NotUsed(f"it needs a GPU and fla-core, from {install_command('fla-core')}")
    sizes = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "layer_types": ["linear_attention"]}
    return _beside_the_cpu(job, device, architecture="qwen3_5_text", **sizes)


def chunked_loss(job: Job, device: torch.device) -> list[Figure]:
    rows = _rows([job.shape.length, job.shape.length // 2 + 1])
    vocabulary = job.shape.vocabulary
    settings: dict[str, Any] = {"vocab_size": vocabulary, "tie_word_embeddings": False}
    stock = _model(device, "fp32", "eager", **settings)
    targets = torch.tensor([token for row in rows for token in row[1:]], device=device)
    hidden = torch.cat([states[:-1] for states in _hidden_states(stock, rows)])
    wanted = _outcome(stock, nn.functional.cross_entropy(stock.lm_head(hidden), targets, reduction="none"))

    figures = []
    # A small vocabulary would fit one chunk.
    at_once = min(loss.LOGITS_AT_ONCE[device.type], len(targets) * vocabulary * 3 // 4)
    for case, trains in (("frozen head", False), ("head that trains", True)):
        model = _model(device, job.precision, "sdpa", **settings)
        model.lm_head.requires_grad_(trains)
        losses = TokenLosses(model, EOS)
        with torch.no_grad():
            losses.observe_head(device)
        if not losses.transform:
            raise RuntimeError("a Llama's head was not recognized, so its loss would not be chunked")
        with patch.dict(loss.LOGITS_AT_ONCE, {device.type: at_once}):
            found = _outcome(model, losses(rows, [[at > 0 for at in range(len(row))] for row in rows], device))
        figures += _errors(f"{case}, {job.precision}", found, wanted, job.precision)
    return figures


def adamw(job: Job, device: torch.device) -> list[Figure]:
    rate = 1e-3
    decay = 0.1
    start = 0.02 * torch.randn(100_003)
    gradients = torch.randn(5, len(start)) * torch.logspace(-9, 0, len(start))  # from below epsilon
    wanted = start.double()
    mean = square = 0.0
    for step, gradient in enumerate(gradients.double(), 1):
        mean = 0.9 * mean + 0.1 * gradient
        square = 0.999 * square + 0.001 * gradient**2
        direction = mean / (1 - 0.9**step) / ((square / (1 - 0.999**step)) ** 0.5 + 1e-8)
        wanted = wanted * (1 - rate * decay) - rate * direction

    figures = []
    for place in dict.fromkeys([device, torch.device("cpu")]):  # With offloading, the CPU takes the step.
        weights = nn.Parameter(start.to(place, copy=True))
        optimizer = make_optimizer([{"params": [weights], "weight_decay": decay, "lr": rate}], TrainSpec())
        for gradient in gradients:
            weights.grad = gradient.to(place, copy=True)
            optimizer.step()
        error = relative_error(weights.detach().cpu() - start, wanted - start)
        figures.append(Figure(f"update on {place.type}", error, LIMITS["fp32"]))
    return figures


def liger(job: Job, device: torch.device) -> list[Figure]:
    model = _model(device, job.precision, "sdpa")
    rows = _rows([job.shape.length // 2 + 5, 7])
    if obstacle := liger_obstacle(model, device.type):
        raise NotUsed(obstacle)
    use_liger(model)
    stock = _model(device, "fp32", "eager")
    found, wanted = (_outcome(one, torch.cat(_hidden_states(one, rows))) for one in (model, stock))
    return _errors(job.precision, found, wanted, job.precision)


def nf4(job: Job, device: torch.device) -> list[Figure]:
    if not find_spec("bitsandbytes"):
        raise NotUsed(f"it needs bitsandbytes, from {install_command('bitsandbytes')}")
    from bitsandbytes.functional import get_4bit_type

    dtype = PRECISIONS[job.precision]
    scheme = FourBit("nf4")
    weight = exact_in_16_bits(torch.randn(5 * scheme.block, 3 * scheme.block) / scheme.block)
    layer = QuantizedLinear(nn.Linear(weight.shape[1], len(weight), bias=False), scheme)
    layer.codes.data, layer.scales.data = scheme.quantize(weight.to(dtype), str(device))

    levels = get_4bit_type("nf4", device="cpu")
    blocks = weight.view(-1, scheme.block)
    scales = blocks.abs().amax(1, keepdim=True)
    nearest = levels[((blocks / scales)[..., None] - levels).abs().argmin(-1)] * scales
    inputs = exact_in_16_bits(torch.randn(37, weight.shape[1]))
    ours = nn.ParameterList([inputs.to(device, dtype, copy=True)])
    theirs = nn.ParameterList([inputs])
    found = _outcome(ours, layer(ours[0]))
    wanted = _outcome(theirs, theirs[0] @ nearest.view_as(weight).T)
    # A weight that lies between two levels may go to either.
    return _errors(job.precision, found, wanted, "fp16" if job.precision == "fp32" else job.precision)


class Kernel(NamedTuple):
    check: Callable[[Job, torch.device], list[Figure]]
    subject: str
    reference: str
    fix: str


_EAGER = "the stock model with eager attention in fp32, one row at a time"
_ANOTHER_BUILD = "Install another version of torch, or try another machine."
KERNELS = {
    "Matmul": Kernel(
        matrix_products,
        "matrix products",
        "fp64 on the CPU",
        "Unset NVIDIA_TF32_OVERRIDE and TORCH_ALLOW_TF32_CUBLAS_OVERRIDE. If neither is set, suspect the GPU.",
    ),
    "Attention": Kernel(
        attention,
        "packed rows",
        _EAGER,
        "Set train.packing: false, and model.attention: eager if the parity checks fail too.",
    ),
    "Chunked loss": Kernel(
        chunked_loss, "the head and its loss", "the stock model's whole logits in fp32", _ANOTHER_BUILD
    ),
    "Fused AdamW": Kernel(adamw, "five steps", "AdamW's formula in fp64 on the CPU", _ANOTHER_BUILD),
    "Liger": Kernel(liger, "norms and MLPs", "the stock model in fp32", "Set train.liger: false."),
    "bitsandbytes": Kernel(
        nf4,
        "an nf4 layer",
        "the same weights, rounded to nf4's levels in plain torch on the CPU",
        "Install the bitsandbytes for this CUDA version (python -m bitsandbytes), or leave model.quantize out.",
    ),
    "Masks": Kernel(masked_attention, "attention that needs a mask", _EAGER, _ANOTHER_BUILD),
    "Sampling": Kernel(
        sampling,
        "logits from the shared KV cache",
        _EAGER,
        f"Only task: grpo and distill.on_policy need it. {_ANOTHER_BUILD}",
    ),
    "Experts": Kernel(experts, "grouped matrix products", "the stock model in fp32 on the CPU", _ANOTHER_BUILD),
    "fla": Kernel(linear_attention, "linear attention", "the stock model in fp32 on the CPU", "pip uninstall fla-core"),
}


def _beside_the_cpu(job: Job, device: torch.device, **settings: Any) -> list[Figure]:
    """Compares a model on the device with one on the CPU, for kernels that transformers picks by the device."""
    rows = _rows([133, 7])
    stock = _model(torch.device("cpu"), "fp32", "eager", **settings)
    model = _model(device, job.precision, "sdpa", **settings)
    found, wanted = (_outcome(one, torch.cat(_hidden_states(one, rows))) for one in (model, stock))
    return _errors(job.precision, found, wanted, job.precision)


def _precisions(job: Job) -> list[str]:
    """The precisions to check. A GPU that has bf16 has fp16 too."""
    return ["bf16", "fp16"] if job.precision == "bf16" else [job.precision]


def _rows(lengths: Iterable[int]) -> list[list[int]]:
    return [torch.randint(WORDS, (length,)).tolist() for length in lengths]


def _model(device: torch.device, precision: str, attention: str, **settings: Any) -> Any:
    """A model of one block. Its weights are the same in any precision, and large enough for uneven attention."""
    if attention == "sdpa":
        AttentionKernels.of(device, PRECISIONS[precision]).choose()  # as zlaunch's ranks do
    config = config_of(SMALL._replace(width=64, layers=1), **settings)
    model = AutoModelForCausalLM.from_config(config, dtype=PRECISIONS[precision], attn_implementation=attention)
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        noise = torch.randn(parameter.shape, generator=generator) / math.sqrt(parameter.shape[-1])
        parameter.data.copy_(exact_in_16_bits(noise if parameter.ndim > 1 else 1 + noise))
    return model.to(device).train()


def _hidden_states(model: Any, rows: list[list[int]]) -> list[torch.Tensor]:
    """The last hidden states, from a call for each row."""
    inputs = (torch.tensor([row], device=model.device) for row in rows)
    return [model.model(input_ids=tokens, use_cache=False).last_hidden_state[0] for tokens in inputs]


def _outcome(model: nn.Module, values: torch.Tensor) -> Outcome:
    """Runs the backward pass from a fixed random gradient."""
    upstream = exact_in_16_bits(torch.randn(values.shape, generator=torch.Generator().manual_seed(1)))
    values.backward(upstream.to(values))
    # A parameter that the values do not depend on has no gradient in the reference.
    gradients = {
        name: torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        for name, parameter in model.named_parameters()
        if parameter.requires_grad
    }
    return Outcome(values.detach(), gradients)


def _errors(case: str, found: Outcome, wanted: Outcome, precision: str) -> list[Figure]:
    names = [name for name in found.gradients if wanted.gradients[name].any()]
    gradients = max(relative_error(found.gradients[name], wanted.gradients[name]) for name in names)
    return [
        Figure(f"{case}: values", relative_error(found.values, wanted.values), LIMITS[precision]),
        Figure(f"{case}: gradients", gradients, LIMITS[precision]),
    ]


def _attention_kernel(values: torch.Tensor) -> str:
    """The name of the kernel that computed these values."""
    names = " ".join(node.name() for node in autograd_nodes(values)).lower()
    return " and ".join(kernel for word, kernel in ATTENTION_KERNELS.items() if word in names) or "math"
