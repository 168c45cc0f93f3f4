"""What is settled about an optimizer before any rank starts."""

import peft
import pytest
import transformers
from packaging.requirements import Requirement

from tests.support import jobs
from tests.zero.test_library_optimizers import known_spec
from zlaunch.compat import versions
from zlaunch.errors import UsageError
from zlaunch.job import context
from zlaunch.models.roles import hidden_matrices, large_tensors
from zlaunch.spec import SpecFile

SMALL = {"vocab_size": 99, "hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}


def spec_with(tmp_path, llama, data, overrides):
    return SpecFile(jobs.write_spec(tmp_path, llama, data, train={"learning_rate": None}), overrides.split()).spec


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("train.betas=[0.9,0.95]", "sgd` has no betas"),
        ("train.optimizer=lion train.epsilon=1e-6", "lion` has no epsilon"),
        ("train.optimizer=prodigy train.learning_rate=2e-4", "0.0002 would learn next to nothing"),
        ("train.optimizer=prodigy lora.plus_ratio=16", "Remove `lora.plus_ratio`"),
    ],
)
def test_a_setting_that_the_optimizer_would_ignore_is_refused(tmp_path, llama, data, overrides, message):
    with pytest.raises(UsageError, match=message):
        spec_with(tmp_path, llama, data, overrides)


def test_prodigy_takes_no_rate_for_each_model(tmp_path):
    with pytest.raises(UsageError, match="one rate for all models"):
        SpecFile(known_spec(tmp_path, "prodigy"), ["train.learning_rate={body: 1, side: 0.5}"])


@pytest.mark.parametrize(
    ("name", "package"), [("adamw_8bit", "bitsandbytes"), ("lion", "lion-pytorch"), ("prodigy", "prodigyopt")]
)
@pytest.mark.parametrize("version", [None, "0.0.1"])
def test_only_training_is_refused_without_the_package(tmp_path, llama, data, monkeypatch, name, package, version):
    monkeypatch.setattr(context, "stop_at_once", lambda: None)  # It would take over pytest's signals.
    monkeypatch.setattr(versions, "_version", lambda _: version)
    monkeypatch.setattr(versions, "_requirements", lambda: [Requirement(f"{package}>=0.2")])
    spec_file = SpecFile(jobs.write_spec(tmp_path, llama, data, train={"optimizer": name, "learning_rate": None}))

    with pytest.raises(UsageError, match=f"pip install '{package}>=0.2'"), context.rendezvous(spec_file, {}):
        pass


@pytest.mark.parametrize(
    ("name", "rates"),
    [("adamw_8bit", [1e-5, 2e-4]), ("lion", [2e-6, 4e-5]), ("prodigy", [1, 1]), ("muon", [1e-5, 2e-4])],
)
def test_each_has_a_default_rate_in_full_and_for_a_lora(tmp_path, llama, data, name, rates):
    specs = [spec_with(tmp_path, llama, data, f"train.optimizer={name} {more}") for more in ("", "lora.rank=2")]
    assert [spec.with_defaults().train.learning_rate for spec in specs] == pytest.approx(rates)


def test_muon_is_refused_where_it_would_all_be_adamw(tmp_path, llama, data):
    with pytest.raises(UsageError, match="Muon is for hidden matrices, and none trains"):
        jobs.prepared(jobs.write_spec(tmp_path, llama, data, train={"optimizer": "muon"}, lora={"rank": 1}))


def names(role, model):
    return {name for name, parameter in model.named_parameters() if parameter in role(model)}


def test_muon_takes_no_embedding_head_or_vector():
    gpt2 = transformers.GPT2LMHeadModel(transformers.GPT2Config(**SMALL))
    assert names(hidden_matrices, gpt2) == {
        f"transformer.h.0.{layer}.weight" for layer in ("attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj")
    }
    neox = transformers.GPTNeoXForCausalLM(transformers.GPTNeoXConfig(**SMALL))
    roberta = transformers.RobertaForSequenceClassification(transformers.RobertaConfig(**SMALL))
    for model, count in ((neox, 4), (roberta, 6)):
        assert [".0." in name for name in names(hidden_matrices, model)] == [True] * count


def test_an_adapter_has_the_role_of_its_layer():
    llama = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMALL))
    model = peft.get_peft_model(llama, peft.LoraConfig(r=64, target_modules=["embed_tokens", "q_proj", "lm_head"]))

    assert ["q_proj" in name for name in names(hidden_matrices, model)] == [True, True]
    assert sorted(name.split(".")[-4] for name in names(large_tensors, model)) == ["lm_head"] * 2 + ["q_proj"] * 2


def test_muon_takes_fused_experts_and_8_bits_no_small_tensor():
    mixtral = transformers.MixtralForCausalLM(transformers.MixtralConfig(**SMALL, num_key_value_heads=1))
    experts = {f"model.layers.0.mlp.experts.{name}" for name in ("gate_up_proj", "down_proj")}
    attention = {f"model.layers.0.self_attn.{name}_proj.weight" for name in "qo"}

    assert experts < names(hidden_matrices, mixtral)
    assert names(large_tensors, mixtral) == {"lm_head.weight", *experts, *attention}


def test_muon_takes_no_table_of_biases_or_decays():
    gpt_oss = transformers.GptOssForCausalLM(transformers.GptOssConfig(**SMALL, num_local_experts=3))
    taken = {name.rpartition(".")[2] for name in names(hidden_matrices, gpt_oss)}
    assert taken == {"weight", "gate_up_proj", "down_proj"}
    mamba = transformers.MambaForCausalLM(transformers.MambaConfig(**SMALL))
    assert names(hidden_matrices, mamba) == {
        f"backbone.layers.0.mixer.{name}_proj.weight" for name in ("in", "x", "dt", "out")
    }
