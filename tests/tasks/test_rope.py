"""RoPE that goes by the length, with long and short rows in one pass, against each row alone in a fresh stock model."""

import copy

import pytest
import torch
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from tests.support import tiny
from zlaunch.tasks.base import CPU
from zlaunch.tasks.language.classify import class_logits
from zlaunch.tasks.language.loss import TokenLosses

ORIGINAL = 16  # The frequencies change for rows that are longer.
LENGTHS = (30, 19, 17, 16, 15, 3, 24)


def model_of(architecture, kind, loader=AutoModelForCausalLM):
    config = tiny.config(architecture)
    config.initializer_range = 0.2
    config.max_position_embeddings = ORIGINAL if kind == "dynamic" else 4 * ORIGINAL
    pairs = (getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads) // 2
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    rope |= {"rope_type": kind, "factor": 4.0}
    if kind == "longrope":
        rope |= {"short_factor": [1.0] * pairs, "long_factor": [3.0] * pairs}
        rope |= {"original_max_position_embeddings": ORIGINAL}
        config.original_max_position_embeddings = ORIGINAL
    if architecture == "phimoe":
        rope |= {"short_mscale": 1.1, "long_mscale": 1.4}
    if architecture == "gemma3_text":
        config.layer_types[-1] = "full_attention"
    torch.manual_seed(0)
    return loader.from_config(config).eval().requires_grad_(False)


def rows_and_their_logits(model):
    rows = [torch.randint(5, tiny.VOCABULARY, (length,)) for length in LENGTHS]
    return rows, [copy.deepcopy(model)(input_ids=row[None], use_cache=False).logits[0] for row in rows]


@pytest.mark.parametrize("packs", [True, False], ids=["packed", "padded"])
@pytest.mark.parametrize(
    ("architecture", "kind"),
    [("phi3", "longrope"), ("phimoe", "longrope"), ("deepseek_v2", "dynamic"), ("gemma3_text", "dynamic")],
)
def test_a_rows_loss_depends_neither_on_its_neighbours_nor_on_earlier_passes(architecture, kind, packs):
    model = model_of(architecture, kind)
    rows, logits = rows_and_their_logits(model)
    expected = [cross_entropy(each[:-1], row[1:], reduction="none") for row, each in zip(rows, logits, strict=True)]
    token_losses = TokenLosses(model, tiny.EOS, packs)

    for part in (slice(None), *(slice(at, at + 1) for at in range(len(rows)))):
        trained = [[at > 0 for at in range(len(row))] for row in rows[part]]
        actual = token_losses([row.tolist() for row in rows[part]], trained, CPU)
        torch.testing.assert_close(actual, torch.cat(expected[part]), atol=1e-4, rtol=1e-4)


def test_nor_do_a_classifiers_logits():
    model = model_of("phi3", "longrope", AutoModelForSequenceClassification)
    rows, logits = rows_and_their_logits(model)

    actual = class_logits(model, {"tokens": [row.tolist() for row in rows]}, CPU)

    torch.testing.assert_close(actual, torch.stack(logits), atol=1e-4, rtol=1e-4)
