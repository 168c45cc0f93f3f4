"""`zlaunch eval` on the machine's GPUs, against the same command on the CPU."""

import json
import os

import peft
import pytest
import torch

from tests.support import jobs, launchers, oracle, tiny
from zlaunch.evaluate import loading

pytestmark = pytest.mark.gpu


def with_a_third_for_weights():
    """The simulated GPUs of one process share their memory."""
    loading.WEIGHTS_SHARE = 0.3


def test_a_model_that_is_too_large_for_the_gpus_gives_the_cpus_measures(tmp_path):
    """A DPO run from an adapter, whose reference trades places with it inside the blocks that stay in RAM."""
    base = tiny.save_model(tmp_path / "base", num_hidden_layers=12, hidden_size=64, intermediate_size=2000)
    for seed, name in enumerate(("init", "other")):
        torch.manual_seed(seed)
        config = peft.LoraConfig(r=3, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
        peft.get_peft_model(oracle.load(base), config).save_pretrained(tmp_path / name)
    pairs = [{"prompt": row["prompt"], "chosen": row["completion"][:5], "rejected": " no"} for row in tiny.rows(4)]
    keys = {"task": "dpo", "lora": {"init": str(tmp_path / "init")}, "train": {"precision": "fp32"}}
    data = tiny.save_rows(tmp_path / "pairs.jsonl", pairs)
    spec = jobs.write_spec(tmp_path, base, data, data_keys={"eval": 0.5}, eval={"max_new_tokens": 3}, **keys)

    def evaluated(device, **env):
        arguments = ("eval", spec, "base", "other", f"launch.device={device}", "--json", "--out", "answers.jsonl")
        done = launchers.zlaunch(*arguments, cwd=tmp_path, env=env, setup=with_a_third_for_weights)
        assert not done.returncode, done.stderr
        return json.loads(done.stdout)["models"], jobs.json_lines(tmp_path / "answers.jsonl"), done.stderr

    expected, expected_answers, _ = evaluated("cpu")
    measures, answers, notes = evaluated("cuda", SIMULATED_GPU_BYTES="14000000")
    assert measures == {name: pytest.approx(values, rel=1e-3, abs=1e-5) for name, values in expected.items()}
    assert answers == expected_answers
    assert abs(measures["other"]["reward_margin"]) > 1e-3
    assert ("blocks, so those stay in RAM" in notes) == ("SIMULATED_GPUS" in os.environ)
