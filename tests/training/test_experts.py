"""Ranks that reach different experts neither hang nor mix up weights."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support import jobs, oracle, tiny
from tests.support.sweeps import sweep

# Each expert is a module of its own, called only by a rank that has a token for it. The second token chooses.
CODE = """
import torch
from transformers import LlamaForCausalLM
from transformers.models.llama.modeling_llama import LlamaMLP


class Experts(torch.nn.Module):
    def __init__(self, config):
        super().__init__()
        self.experts = torch.nn.ModuleList(LlamaMLP(config) for _ in range(4))

    def forward(self, hidden):
        return torch.stack([self.experts[choice](row) for choice, row in zip(self.choices, hidden)])


class RemoteModel(LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        for layer in self.model.layers:
            layer.mlp = Experts(config)
        self.post_init()

    def forward(self, input_ids, **options):
        for layer in self.model.layers:
            layer.mlp.choices = (input_ids[:, 1] % 4).tolist()
        return super().forward(input_ids, **options)
"""


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tiny.save_model(tmp_path_factory.mktemp("experts"))
    (folder / "remote.py").write_text(CODE)
    config = tiny.config(auto_map={"AutoModelForCausalLM": "remote.RemoteModel"}, name_or_path=str(folder))
    torch.manual_seed(1)
    AutoModelForCausalLM.from_config(config, trust_remote_code=True).save_pretrained(folder)
    return folder


@pytest.mark.parametrize(("lora", "stage"), [(None, 3), sweep({"rank": 3}, 3), (None, 1), ({"rank": 3}, 2)], ids=str)
def test_each_rank_routes_to_another_expert_and_one_is_never_used(tmp_path, base, lora, stage):
    rows = [row | {"prompt": first + row["prompt"]} for first, row in zip("abccab", tiny.rows(6), strict=True)]
    assert len({tiny.tokenizer()(row["prompt"]).input_ids[1] % 4 for row in rows[:3]}) == 3
    data, trust = tiny.save_rows(tmp_path / "rows.jsonl", rows), {"trust_remote_code": True}
    spec = jobs.write_spec(tmp_path, base, data, 3, model_keys=trust, train={"batch_size": 3}, lora=lora)
    overrides = [f"zero.stage={stage}", "zero.resident=auto"] if stage < 3 else []
    job = jobs.forked(spec, *overrides)

    settings = lora and {"r": 3, "lora_alpha": 6}
    expected = oracle.train(base, [rows[:3], rows[3:]], [0.1, 0.1], clip=1, lora=settings, **trust)
    assert job.column("grad_norm") == pytest.approx(expected.norms, rel=1e-4)
    oracle.assert_same_weights(oracle.load(job.output / "model", lora and base, **trust), expected.model)
