"""Whether a result answers as it was trained when it is served: python -m benchmarks.served

A LoRA of SmolLM2-135M-Instruct trains on 60 model-written tickets in a `Question,Answer` CSV, with 12 held out. It is
then asked through `apply_chat_template` and `generate`, with no zlaunch code. An answer must match
through its stop token.
"""

import csv
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import peft
import torch
from transformers import AutoTokenizer

TICKETS = {
    "Billing": [
        "I was charged twice for {}.",
        "Why is the invoice for {} so high?",
        "Please refund my payment for {}.",
        "My card was declined when paying for {}.",
        "I need a receipt for {}.",
    ],
    "Shipping": [
        "My parcel with {} has not arrived.",
        "Where is the delivery of {}?",
        "The courier lost {}.",
        "Can you change the delivery address for {}?",
        "The tracking number for {} shows nothing.",
    ],
    "Accounts": [
        "I forgot my password after ordering {}.",
        "I can't log in to see {}.",
        "Please change my email, I ordered {}.",
        "My account is locked since I viewed {}.",
        "Delete my profile, I no longer want {}.",
    ],
}
ITEMS = ["the lamp", "the kettle", "my headphones", "the blue chair"]
SPEC = """\
task: sft
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: {path: tickets.csv, eval: 0.2}
output: run
lora: {}
train: {epochs: 15}
"""


def main() -> None:
    rows = [(text.format(item), f"Team {team}") for team, texts in TICKETS.items() for text in texts for item in ITEMS]
    random.Random(0).shuffle(rows)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        with (folder / "tickets.csv").open("w", encoding="utf-8-sig", newline="") as file:
            csv.writer(file).writerows([("Question", "Answer"), *rows])
        (folder / "spec.yaml").write_text(SPEC)
        subprocess.run([sys.executable, "-m", "zlaunch", "train", "spec.yaml"], cwd=folder, check=True)
        validation = (folder / "run/held-out.txt").read_text().split()
        model = peft.AutoPeftModelForCausalLM.from_pretrained(folder / "run/model", dtype=torch.float32)
        tokenizer = AutoTokenizer.from_pretrained(folder / "run/model")

    right: dict[str, list[bool]] = {"trained": [], "held out": []}
    for line, (question, answer) in enumerate(rows, 2):
        turns = [{"role": "user", "content": question}]
        inputs = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
        tokens = model.generate(**inputs, max_new_tokens=12, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        kind = "held out" if f"tickets.csv:{line}" in validation else "trained"
        right[kind].append(tokenizer.decode(tokens) == answer + tokenizer.eos_token)
    for kind, outcomes in right.items():
        print(f"{kind}: {sum(outcomes)} of {len(outcomes)} right")


if __name__ == "__main__":
    main()
