"""Each decoder's logits, against those of the stock model when it reads a row whole and alone."""

import copy

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support import sweeps, tiny
from tests.support.sampling import CPU, next_logits
from tests.tasks.test_packing import LATENT_ATTENTION
from tests.tasks.test_padded_rows import HYBRIDS, rows_of
from zlaunch.tasks.language.decoders import (
    CACHEABLE,
    SharedPrefix,
    StockCache,
    Uncached,
    decoder_for,
    takes_unequal_prompts,
)
from zlaunch.tasks.language.packing import PACKABLE

# A window ends inside the prompts at first, and then inside the completions. No scale or cap is neutral.
TELLING = {
    "initializer_range": 0.2, "sliding_window": 6, "attention_chunk_size": 9, "window_size": 6, "logit_scale": 0.3,
    "logits_scaling": 1.7, "final_logit_softcapping": 2.5, "attn_logit_softcapping": 1.5, "attention_window_size": 6,
}  # fmt: skip
OWNERS = [0, 0, 1, 2, 2, 2]
KEPT = {2: [0, 5, 2, 3], 4: [3, 1, 2], 6: [1, 0]}  # by step. The longest prompt loses its last row at the second.
STEPS = 8


def model_of(architecture, attention=None, settings=None, **options):
    config = tiny.config(architecture, **HYBRIDS.get(architecture, {}) | (settings or {}))
    text = config.get_text_config()
    vars(text).update({key: value for key, value in TELLING.items() if vars(text).get(key)})
    if architecture in PACKABLE - {*LATENT_ATTENTION} and vars(text).get("num_key_value_heads") and not settings:
        text.num_key_value_heads = 1
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(config, attn_implementation=attention, **options).eval()


@torch.no_grad()
def assert_decodes_as_the_stock_model(model, kind, lengths=(11, 1, 4), device=CPU, tolerance=3e-4):
    stock = copy.deepcopy(model).float()
    prompts = rows_of(*lengths)
    rows = [list(prompts[owner]) for owner in OWNERS]
    decoder = kind(model.to(device), tiny.EOS, device)
    logits = decoder.start(prompts, OWNERS, STEPS)
    draws = torch.Generator().manual_seed(1)
    for step in range(STEPS + 1):
        expected = torch.stack([next_logits(stock, row) for row in rows])
        torch.testing.assert_close(logits.cpu().float(), expected, atol=tolerance * expected.abs().max().item(), rtol=0)
        if step == STEPS or kind is Uncached:
            return
        if step in KEPT:
            decoder.keep(KEPT[step])
            rows = [rows[at] for at in KEPT[step]]
        tokens = torch.randint(5, tiny.VOCABULARY, (len(rows),), generator=draws)
        rows = [[*row, token] for row, token in zip(rows, tokens.tolist(), strict=True)]
        logits = decoder.step(tokens.to(device))
