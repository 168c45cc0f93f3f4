"""Other architectures than Llama, against the plain loop. `--all-architectures` runs every one that can be shrunk."""

import pytest
import torch
import yaml
from transformers import AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tests.support import jobs, oracle, tiny
from tests.support.sweeps import each
from zlaunch.tensors.reader import WeightFiles

# Each has a trait of its own. In full: capped logits; a head that is renamed on loading; a vision tower that text never
# reaches; blocks that run several times; blocks that return a list; a head width for each layer. With a LoRA: Conv1D
# layers and a tied head; experts that are fused on loading; state-space layers; a router that is a Linear.
IN_FULL = ["gemma2", "gpt_neox", "gemma3", "hrm_text", "openai-gpt", "gemma4_text"]
WITH_LORA = ["gpt2", "mixtral", "mamba", "phimoe"]
CHOSEN = IN_FULL + WITH_LORA
# With these tiny settings their gradients are large, and so is the rounding.
TOLERANCES = dict.fromkeys(["cpmant", "prophetnet", "youtu"], 1e-3)


def pytest_generate_tests(metafunc):
    everything = metafunc.config.getoption("--all-architectures")
    always = WITH_LORA if "lora" in metafunc.function.__name__ else IN_FULL
    names = list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES) if everything else each(CHOSEN, always)
    metafunc.parametrize("base", names, indirect=True)


@pytest.fixture
def base(request, tmp_path):
    if request.param == "xlnet":
        pytest.skip("refused, since it is bidirectional")
    try:
        with torch.device("meta"):
            assert AutoModelForCausalLM.from_config(tiny.config(request.param)).num_parameters() < 8e6
        folder = tiny.save_model(tmp_path / request.param, request.param)
        oracle.train(folder, [tiny.rows(1)], [0.1])
    except Exception as error:  # nothing of zlaunch has run yet
        if request.param in CHOSEN:
            raise
        pytest.skip(f"the common settings give no small {request.param} that trains: {error!r:.200}")
    return folder


def test_full_fine_tune_equals_the_plain_loop(tmp_path, base, data, rows):
    job = jobs.forked(jobs.write_spec(tmp_path, base, data))

    balancing = yaml.safe_load((job.output / "config/spec.yaml").read_text())["train"]["router_aux_loss"]
    expected = oracle.train(base, [rows[:4], rows[4:]], [0.1, 0.1], clip=1, balancing=balancing)
    assert job.column("loss") == pytest.approx(expected.losses, rel=1e-4)
    oracle.assert_same_weights(oracle.load(job.output / "model"), expected.model, TOLERANCES.get(base.name, 1e-5))
    assert WeightFiles(job.output / "model").layout == WeightFiles(base).layout


def test_lora_learns_and_merges_as_peft_does(tmp_path, base, data, rows):
    spec = jobs.write_spec(tmp_path, base, data, lora={"rank": 3}, export={"merge": True})
    if base.name == "laguna":
        pytest.skip("refused: see test_results.py")
    job = jobs.forked(spec)

    adapted = oracle.load(job.output / "model", base)
    names = (
        "r",
        "lora_alpha",
        "target_modules",
        "target_parameters",
        "exclude_modules",
        "rank_pattern",
        "alpha_pattern",
    )
    settings = {name: getattr(adapted.peft_config["default"], name) for name in names}
    expected = oracle.train(base, [rows[:4], rows[4:]], [0.1, 0.1], clip=1, lora=settings)
    assert job.column("grad_norm") == pytest.approx(expected.norms, rel=1e-3)
    oracle.assert_same_weights(adapted, expected.model, TOLERANCES.get(base.name, 1e-5))
    oracle.assert_same_weights(oracle.load(job.output / "merged"), adapted.merge_and_unload())
    assert WeightFiles(job.output / "merged").layout == WeightFiles(base).layout
