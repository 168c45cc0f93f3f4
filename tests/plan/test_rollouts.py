"""The plan of a job that samples: its KV cache by arithmetic, and what it gives up on smaller GPUs."""

import pytest
import transformers
import yaml

from tests.plan.test_command import WIDE, planned, shown
from tests.support import tiny

LAYERS = 24
CACHED_TOKEN = LAYERS * 2 * WIDE["hidden_size"] * 2  # keys and values, in bf16
NEW_TOKENS = 1000


@pytest.fixture(scope="module")
def spec(tmp_path_factory):
    """A LoRA on 6.1B parameters, with 16 prompts of 8 completions a step."""
    folder = tmp_path_factory.mktemp("sampling")
    config = WIDE | {"num_hidden_layers": LAYERS, "max_position_embeddings": 32768}
    transformers.LlamaConfig(**config, dtype="bfloat16").save_pretrained(folder / "model")
    tiny.tokenizer().save_pretrained(folder / "model")
    rows = tiny.save_rows(folder / "rows.jsonl", [{"prompt": "red fox " * 20}] * 40)
    spec = {"task": "grpo", "model": str(folder / "model"), "data": str(rows), "output": str(folder / "run")}
    spec |= {"lora": {}, "grpo": {"rewards": "length", "max_new_tokens": NEW_TOKENS}}
    (folder / "spec.yaml").write_text(yaml.safe_dump(spec))
    return folder / "spec.yaml"


def test_a_large_gpu_caches_its_whole_share_and_the_plan_counts_it(spec):
    forecast = planned(spec, "train.micro_batch_size=1", gpus="2x80GB")
    tokens = forecast.plan.spec.train.cache_tokens

    assert 64 * NEW_TOKENS <= tokens < 64 * (NEW_TOKENS + 160)  # A prompt counts once for its group.
    assert forecast.memory.peak > tokens * CACHED_TOKEN + 6e9 * 2
    assert "16 prompts x 8 completions" in shown(forecast)
    assert "extra for the KV cache" in shown(forecast)


@pytest.mark.parametrize(("gpus", "gathers"), [("8x24GB", True), ("8x12GB", False)])
def test_smaller_gpus_give_up_the_cache_first_and_then_the_whole_model(spec, gpus, gathers):
    forecast = planned(spec, "zero.resident=false", "train.batch_size=32", gpus=gpus)
    settled = forecast.plan.spec

    assert forecast.memory.fits
    assert settled.zero.gather_for_generation is gathers
    assert NEW_TOKENS < settled.train.cache_tokens < 32 * NEW_TOKENS
    assert forecast.memory.peak > settled.train.cache_tokens * CACHED_TOKEN + gathers * 6e9 * 2
    assert ("for each token" in " ".join(shown(forecast).split())) is not gathers


def test_completions_that_can_not_fit_are_shortened(spec):
    forecast = planned(spec, "grpo.max_new_tokens=30000", gpus="8x12GB")

    assert not forecast.memory.fits
    assert "grpo.max_new_tokens=" in shown(forecast)
    assert "data.max_length=" not in shown(forecast).rpartition("it needs")[2]
