"""The dry run meets the run's peak memory before step 1, and leaves no trace."""

import json
import shutil

import pytest
import torch

from tests.support import jobs, tiny
from zlaunch.training.loop import Loop, train_rank
from zlaunch.zero.state import restoring_buffers

# The rows grow, so the last step is the heaviest.
ROWS = [{"text": "red fox " * (1 + row)} for row in range(12)]
VARYING = ("seconds", "peak_memory_bytes")


def without_dry_run(run):
    Loop._dry_run = lambda *_: None
    train_rank(run)


def assert_no_trace(spec, *overrides):
    """Returns the peak memory after each step, with the dry run and without."""
    dry = jobs.forked(spec, *overrides)
    plain = jobs.forked(spec, *overrides, f"output={spec.with_name('plain')}", work=without_dry_run)
    assert "Trying the heaviest micro-batch" in dry.out
    assert "Trying the heaviest micro-batch" not in plain.out
    assert outcome(dry) == outcome(plain)
    return dry.column("peak_memory_bytes"), plain.column("peak_memory_bytes")


def outcome(job):
    """The manifest has the loss scale, and a checksum of the weights, the moments and the EMA."""
    manifest = json.loads((job.output / f"checkpoints/step-{job.summary['steps']}/manifest.json").read_text())
    metrics = [{name: value for name, value in line.items() if name not in VARYING} for line in job.metrics]
    return metrics, job.summary.get("eval_loss_before"), manifest["counters"], manifest["files"]


def write_spec(folder, model, ranks=2, train=None, **sections):
    data = tiny.save_rows(folder / "rows.jsonl", ROWS)
    train = {"optimizer": "adamw", "learning_rate": 1e-3, "weight_decay": 0.1, "precision": "fp32"} | (train or {})
    return jobs.write_spec(folder, model, data, ranks, train=train, launch={"device": "cuda"}, **sections)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("zero", "train"),
    [
        ({"stage": 3, "resident": 0.3, "deepspeed": None}, {"precision": "fp16", "ema": 0.5}),
        ({"stage": 1, "resident": "auto", "deepspeed": None}, {"precision": "bf16", "micro_batch_size": 1}),
    ],
    ids=["stage 3 in fp16", "stage 1 in bf16"],
)
def test_the_result_is_the_same_bit_for_bit_and_the_peak_comes_first(tmp_path, zero, train):
    base = tiny.save_model(tmp_path / "base", attention_dropout=0.3)
    dry, plain = assert_no_trace(write_spec(tmp_path, base, train=train, zero=zero))

    assert plain[0] < 0.9 * plain[-1]
    assert 0.99 * plain[-1] <= dry[0] <= dry[-1] <= plain[-1]


@pytest.mark.gpu
def test_a_resumed_run_with_offload_is_the_same_bit_for_bit(tmp_path, llama):
    spec = write_spec(tmp_path, llama, zero={"offload": "optimizer"}, data_keys={"eval": 0.1})
    jobs.forked(spec, "train.steps=1")
    shutil.copytree(tmp_path / "run", tmp_path / "plain")

    assert_no_trace(spec, "train.steps=3")


def test_buffers_and_the_numbers_beside_them_are_restored():
    """A dynamic RoPE replaces its frequencies for a long row, and keeps them for later ones."""
    from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

    dynamic = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    config = tiny.config(max_position_embeddings=8, rope_parameters=dynamic)
    used, fresh = (torch.nn.ModuleList([LlamaRotaryEmbedding(config), torch.nn.BatchNorm1d(3)]) for _ in range(2))

    def rotation(modules, length):
        return modules[0](torch.ones(1), torch.arange(length)[None])

    with restoring_buffers(used):
        rotation(used, 30)
        used[1](torch.randn(5, 3))

    torch.testing.assert_close(used.state_dict(), fresh.state_dict(), atol=0, rtol=0)
    torch.testing.assert_close(rotation(used, 12), rotation(fresh, 12), atol=0, rtol=0)
