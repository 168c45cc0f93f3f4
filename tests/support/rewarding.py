"""Rows and specs for reward models, and scores as a user of the stock loaders takes them."""

import torch
import transformers
from transformers import AutoModelForSequenceClassification

from tests.support import jobs, tiny


def pairs(count, seed=0, as_chat=True):
    def cell(role, text):
        return [{"role": role, "content": text}] if as_chat else text

    return [
        {
            "prompt": cell("user", row["prompt"]),
            "chosen": cell("assistant", row["completion"]),
            "rejected": cell("assistant", row["prompt"][::-1]),
        }
        for row in tiny.rows(count, seed)
    ]


def conversations(rows):
    return [row["prompt"] + row[side] for row in rows for side in ("chosen", "rejected")]


def spec_of(folder, base, rows, ranks=1, **sections):
    data = tiny.save_rows(folder / "rows.jsonl", rows) if isinstance(rows, list) else rows
    return jobs.write_spec(folder, base, data, ranks, task="reward", **sections)


def with_new_head(base, **settings):
    """The model that `train.seed: 0` starts from."""
    torch.manual_seed(0)
    return AutoModelForSequenceClassification.from_pretrained(base, num_labels=1, **settings)


def save_nested_base(folder):
    """A Gemma 3 with a vision tower. It pools by its text config, whose padding is not the tokenizer's."""
    torch.manual_seed(1234)
    config = tiny.config("gemma3", mm_tokens_per_image=4)
    config.vision_config.update({"image_size": 28, "patch_size": 14})
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


@torch.no_grad()
def scores(model, tokenizer, chats):
    """One padded batch, as TRL's GRPOTrainer gives it to a reward model."""
    texts = tokenizer.apply_chat_template(chats, tokenize=False)
    inputs = tokenizer(texts, return_tensors="pt", padding=True, padding_side="right", add_special_tokens=False)
    return model.eval()(**inputs).logits[:, 0]
