"""The simulated GPU catches each fault that README.md says it does."""

import copy
import os

import pytest
import torch
import torch.distributed as dist

pytestmark = [pytest.mark.gpu, pytest.mark.skipif("SIMULATED_GPUS" not in os.environ, reason="needs the simulated GPU")]


def take_faults():
    from tests.simulated_gpu import plugin

    return [(fault["kind"], fault["what"]) for fault in plugin.take_faults()]


@pytest.fixture
def one_nccl_rank(monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "0")
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-6), (torch.bfloat16, 0.05)])
def test_it_computes_what_the_cpu_does(dtype, tolerance):
    torch.manual_seed(0)
    on_cpu = torch.nn.Sequential(torch.nn.Conv1d(3, 4, 2), torch.nn.Linear(4, 7), torch.nn.Softmax(-1))
    on_gpu, inputs = copy.deepcopy(on_cpu).to("cuda", dtype), torch.randn(2, 3, 5)
    on_cpu(inputs).square().sum().backward()
    on_gpu(inputs.to("cuda", dtype)).square().sum().backward()
    for expected, actual in zip(on_cpu.parameters(), on_gpu.parameters(), strict=True):
        torch.testing.assert_close(actual.grad.cpu().float(), expected.grad, atol=tolerance, rtol=0)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: x + torch.ones(4, 5), "same device"),
        (lambda x: torch.cat([x, x.cpu()]), "same device"),
        (lambda x: x + x.to("cuda:1"), "same device"),
        (lambda x: torch.nn.functional.embedding(torch.tensor([1]), x), "same device"),
        (lambda x: torch.ones(5)[x.long()], "same device"),
        (lambda x: x.numpy(), "Tensor.cpu"),
        (lambda x: x.normal_(generator=torch.Generator()), "generator"),
    ],
)
def test_a_stray_host_tensor_is_refused(mistake, message):
    with pytest.raises((RuntimeError, TypeError), match=message):
        mistake(torch.zeros(4, 5, device="cuda"))


def test_nccl_takes_only_this_ranks_gpu(one_nccl_rank):
    dist.all_reduce(torch.ones(1, device="cuda:0"))
    dist.all_reduce(torch.ones(1), group=dist.new_group(backend="gloo"))
    for device, message in (("cpu", "device type cpu"), ("cuda:1", "Duplicate GPU")):
        with pytest.raises(RuntimeError, match=message):
            dist.all_reduce(torch.ones(1, device=device))


def test_a_missing_wait_is_a_race():
    values, side = torch.ones(3, device="cuda"), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        values.sum()
    assert not take_faults()
    values.zero_()
    [(kind, what)] = take_faults()
    assert kind == "race" and "writes on stream 0 what aten::sum reads" in what


def test_a_host_sync_counts_only_inside_a_pass(one_nccl_rank):
    values = torch.ones(3, device="cuda", requires_grad=True)
    values.sum().item()
    assert not take_faults()
    values.register_hook(lambda gradient: gradient * gradient[0].item())
    values.sum().backward()
    assert take_faults() == [("sync", "aten::_local_scalar_dense")]


def test_the_card_has_a_limit_and_an_exact_peak(monkeypatch):
    held = torch.cuda.memory_allocated()
    monkeypatch.setenv("SIMULATED_GPU_BYTES", str(held + 10_000))
    monkeypatch.setenv("SIMULATED_GPU_TAKEN_BYTES", "1000")
    torch.cuda.reset_peak_memory_stats()
    torch.empty(8000, dtype=torch.uint8, device="cuda")
    with pytest.raises(torch.OutOfMemoryError, match="CUDA out of memory"):
        torch.empty(9000, dtype=torch.uint8, device="cuda")
    assert (torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()) == (held, held + 8192)
