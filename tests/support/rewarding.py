"""Rows and specs for reward models, and scores as a user of the stock loaders takes them."""

import io
import json

import torch
import transformers
from transformers import AutoModelForSequenceClassification

from tests.support import jobs, tiny
from zlaunch.generate.command import Request, run_sample
from zlaunch.rescue import ExportOptions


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


def in_nf4(folder, **settings):
    nf4 = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.float32
    )
    model = AutoModelForSequenceClassification.from_pretrained(
        folder, num_labels=1, quantization_config=nf4, device_map="cpu", **settings
    )
    return model.dequantize(torch.float32)


def sampled(path, prompt=None, answers=None, file=None):
    out, notes = io.StringIO(), io.StringIO()
    run_sample(
        path, Request(prompt, file, None, None, None, 0, None, None, 1, answers=answers), ExportOptions(), out, notes
    )
    return [json.loads(line) for line in out.getvalue().splitlines()], notes.getvalue()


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
