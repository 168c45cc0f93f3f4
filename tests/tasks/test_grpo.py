"""`task: grpo` against TRL's own trainer on the same completions, and on other numbers of ranks."""

import pytest
import torch

from tests.support import grpo, jobs, oracle, trl_oracle
from tests.support.sweeps import sweep

IN_TRL = {"loss": "loss_type", "mask_truncated": "mask_truncated_completions"}
MEASURES = {
    "loss": "loss",
    "grad_norm": "grad_norm",
    "reward": "reward",
    "reward_std": "reward_std",
    "rewards/odd": "rewards/odd/mean",
    "rewards/short": "rewards/short/mean",
    "completion_length": "completions/mean_length",
    "clipped_ratio": "completions/clipped_ratio",
}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return grpo.save_model(tmp_path_factory.mktemp("base"))


@pytest.mark.parametrize(
    ("settings", "lora", "ranks"),
    [
        ({"loss": "dapo", "mask_truncated": True, "temperature": 0.7}, None, 3),
        ({"loss": "grpo", "beta": 0.5, "scale_rewards": "batch"}, {"rank": 3}, 2),
        sweep({"loss": "dr_grpo", "scale_rewards": "none", "beta": 0.5, "temperature": 1.4}, None, 2),
        sweep({"loss": "grpo", "mask_truncated": True}, None, 1),
        sweep({"loss": "dapo", "beta": 0.5, "mask_truncated": True}, {"rank": 3}, 1),
    ],
)
def test_it_equals_trl_on_the_same_completions(tmp_path, base, settings, lora, ranks):
    job = jobs.forked(grpo.write_spec(tmp_path, base, ranks, grpo=settings, lora=lora))

    model = trl_oracle.with_lora(oracle.load(base)) if lora else oracle.load(base)
    theirs = grpo.trained_by_trl(tmp_path, model, **{IN_TRL.get(key, key): value for key, value in settings.items()})
    for name, in_trl in (MEASURES | ({"kl": "kl"} if "beta" in settings else {})).items():
        assert job.column(name) == pytest.approx(theirs.column(in_trl), abs=1e-5, rel=1e-4), name
    assert 0 < sum(job.column("clipped_ratio")) < 4
    assert min(job.column("grad_norm")) > 0.001
    result = oracle.load(job.output / "model", lora and base)
    torch.testing.assert_close(oracle.logits(result), oracle.logits(theirs.model), atol=1e-4, rtol=0)
