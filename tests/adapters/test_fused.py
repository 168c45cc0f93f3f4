"""The fused LoRA, against peft's own forward."""

import copy

import pytest
import torch
from peft import LoraConfig, inject_adapter_in_model
from torch import nn

from zlaunch.adapters.fused import fuse_loras
from zlaunch.compat.pytorch import TorchDispatchMode


class Doubled(nn.Linear):
    """Stands in for a quantized layer, whose stored weight is not the one that it multiplies by."""

    def forward(self, inputs):
        return super().forward(inputs) * 2


class Kernels(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operation, _types, args=(), kwargs=None):
        if not operation.is_view and "empty" not in operation.name():
            self.names.append(operation.name())
        return operation(*args, **kwargs or {})


def adapted(kind=nn.Linear, bias=True, **settings):
    torch.manual_seed(0)
    model = nn.Sequential(kind(7, 11, bias), nn.ReLU(inplace=True), kind(11, 5, bias))
    config = LoraConfig(r=3, lora_alpha=5, target_modules=["0", "2"], init_lora_weights=False, **settings)
    return inject_adapter_in_model(config, model)


def assert_equals_peft(stock, change=lambda _model: None, shape=(2, 9), device="cpu", tolerance=1e-5):
    fused = copy.deepcopy(stock.to(device))
    fuse_loras(fused)
    outcomes = []
    for model in (fused, stock):
        change(model)
        torch.manual_seed(1)
        inputs = torch.randn(7, *shape).to(model[0].weight).movedim(0, -1).requires_grad_()
        result = model(inputs)
        result.backward(torch.randn(result.shape).to(result))
        outcomes.append([result, inputs.grad, {name: weight.grad for name, weight in model.named_parameters()}])
    torch.testing.assert_close(*outcomes, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("shape", [(), (9,), (2, 9), (1, 0)])
@pytest.mark.parametrize("bias", [False, True])
def test_results_and_gradients_are_those_of_peft(shape, bias):
    assert_equals_peft(adapted(bias=bias), shape=shape)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_in_bf16_they_differ_by_rounding(device):
    assert_equals_peft(adapted().bfloat16(), device=device, tolerance=3e-2)


@pytest.mark.parametrize(
    "settings",
    [{"use_dora": True}, {"lora_dropout": 0.5}, {"use_rslora": True}, {"lora_bias": True}, {"kind": Doubled}],
)
def test_variants_keep_their_meaning(settings):
    assert_equals_peft(adapted(**settings))


CHANGES = {
    "disabled": lambda model: model[0].enable_adapters(False),
    "merged": lambda model: model[0].merge(),
    "scaled": lambda model: model[0].scale_layer(0.3),
    "frozen A": lambda model: model[0].lora_A.requires_grad_(False),
    "trained bias": lambda model: model[0].base_layer.bias.requires_grad_(),
    "wider adapter": lambda model: [part.double() for part in (model[0].lora_A, model[0].lora_B)],
    "hook on the base": lambda model: model[0].base_layer.register_forward_hook(lambda _, __, result: result * 2),
    "hook on A": lambda model: model[0].lora_A.default.register_forward_pre_hook(lambda _, given: given[0] * 2),
    "hook on B": lambda model: model[0].lora_B.default.register_forward_hook(lambda _, __, result: result * 2),
    "patched base": lambda model: setattr(model[0].base_layer, "forward", lambda rows: rows @ torch.ones(7, 11)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_later_change_to_a_layer_is_followed(change):
    assert_equals_peft(adapted(), CHANGES[change])


@pytest.mark.parametrize("bias", [False, True])
def test_a_new_lora_gives_the_bits_of_the_base(bias):
    """DPO's reference is the base, and its first loss must be ln 2."""
    base = nn.Linear(200, 90, bias).bfloat16()
    model = inject_adapter_in_model(LoraConfig(r=3, target_modules=["0"]), nn.Sequential(base))
    fuse_loras(model)
    inputs = torch.randn(2, 37, 200).bfloat16()
    assert torch.equal(model(inputs), base(inputs))


def test_a_layer_launches_its_eight_matrix_products_and_nothing_else():
    model = adapted()
    fuse_loras(model)
    inputs, upstream = torch.randn(2, 9, 7, requires_grad=True), torch.randn(2, 9, 11)
    with Kernels() as kernels:
        model[0](inputs).backward(upstream)
    assert len(kernels.names) == 8
    assert all("mm" in name for name in kernels.names)
