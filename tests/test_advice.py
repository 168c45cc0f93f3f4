"""One message for each failure, with its cause and fix. The errors are real wherever a CPU can raise them."""

import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig

from tests.support import jobs
from zlaunch.advice import advice, explain_unexpected
from zlaunch.compat.versions import check_versions
from zlaunch.errors import ZlaunchError, in_one_line


def raised(work):
    with pytest.raises(Exception) as caught:
        work()
    return explain_unexpected(caught.value)


def install(site, name, version):
    """Only the metadata, which is found before that of the real one."""
    (site / f"{name}-{version}.dist-info").mkdir(parents=True)
    (site / f"{name}-{version}.dist-info/METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    return site


@pytest.mark.parametrize("work", [lambda: torch.empty(1 << 58), lambda: bytearray(1 << 60)], ids=["torch", "python"])
def test_full_ram_is_not_answered_with_offload(work):
    said = raised(work)

    assert "The RAM is full" in said
    assert "less zero.offload" in said


def test_torch_func_under_the_hooks_that_release_weights():
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor, lambda tensor: tensor):
        assert "torch.autograd.grad" in raised(lambda: torch.func.grad(torch.sin)(torch.ones(())))


def test_a_full_disk_is_named_even_under_a_librarys_own_error(tmp_path):
    from datasets import Dataset

    def rows():
        Path("/dev/full").write_text("row")
        yield {}

    said = raised(lambda: Dataset.from_generator(rows, cache_dir=str(tmp_path)))

    assert said.startswith("DatasetGenerationError")
    assert "No space left on device" in said
    assert "HF_HOME" in said


@pytest.mark.parametrize("compiler", ["c++", "/nowhere/g++"])
def test_an_op_that_does_not_compile(tmp_path, monkeypatch, compiler):
    from torch.utils.cpp_extension import load_inline

    monkeypatch.setenv("CXX", compiler)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")  # for ninja
    said = raised(lambda: load_inline("op", "#error", build_directory=str(tmp_path), no_implicit_headers=True))

    assert "An op could not be compiled" in said


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        ("OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB.", "The GPU's memory is full"),
        (
            "RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
            "The GPU's memory",
        ),
        ("ncclUnhandledCudaError: Call to CUDA function failed.\nCuda failure 2 'out of memory'", "The GPU's memory"),
        ("Error while creating shared memory segment /dev/shm/nccl-x, error: No space left on device", "Shared memory"),
        ("RuntimeError: CUDA error: no kernel image is available for execution on the device", "This build of PyTorch"),
        ("RuntimeError: Failed to find C compiler. Please specify via CC environment variable.", "Triton could not"),
        ("MissingCUDAException: CUDA_HOME does not exist, unable to compile CUDA op(s)", "An op could not"),
        ("OSError: [Errno 122] Disk quota exceeded", "A disk is full"),
    ],
)
def test_errors_of_other_machines_get_one_cause(error, cause):
    assert advice(error).startswith(cause)


@pytest.mark.parametrize(
    "error",
    ["ReadTimeout: The read operation timed out", "OutOfResources: out of resource: shared memory"],
)
def test_a_likeness_of_words_gets_no_wrong_advice(error):
    assert advice(error) == ""


@pytest.mark.gpu
def test_a_gpu_that_is_really_full():
    assert "The GPU's memory is full" in raised(lambda: torch.empty(1 << 50, device="cuda"))


def test_an_unsupported_version_is_refused_before_anything_is_written(tmp_path, llama, data):
    site = install(tmp_path / "site", "deepspeed", "0.14.0")
    job = jobs.command(jobs.write_spec(tmp_path, llama, data), env={"PYTHONPATH": f"{site}:{Path.cwd()}"})

    assert job.status == 1
    assert "does not support deepspeed 0.14.0. Run:\n    pip install 'deepspeed<0.21,>=0.20.3'" in job.err
    assert not job.output.exists()


def test_the_refusal_can_be_lifted_and_a_version_is_then_suspected(tmp_path, monkeypatch):
    assert advice("KeyError: 'x'") == ""
    monkeypatch.syspath_prepend(install(tmp_path / "a", "rich", "1.0.0"))
    check_versions()  # zlaunch uses none of its private names
    monkeypatch.syspath_prepend(install(tmp_path / "b", "peft", "0.99.0"))
    with pytest.raises(ZlaunchError, match=r"support peft 0\.99\.0\. "):
        check_versions()
    monkeypatch.setenv("ZLAUNCH_ANY_VERSION", "1")
    check_versions()

    assert "peft 0.99.0, rich 1.0.0" in advice("KeyError: 'x'")


def test_an_error_in_one_line_keeps_a_cause_that_follows_a_blank_line():
    error = ValueError("Incompatible keys detected: \n\n lora_te3.alpha")  # as diffusers and the hub word theirs
    assert in_one_line(error) == "Incompatible keys detected: lora_te3.alpha"


def test_an_error_in_one_line_drops_the_advice_to_upgrade_transformers(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "new"}')
    with pytest.raises(ValueError, match="pip install --upgrade") as caught:
        AutoConfig.from_pretrained(tmp_path)

    assert "model type `new`" in in_one_line(caught.value)
    assert in_one_line(caught.value).endswith("is out of date.")
