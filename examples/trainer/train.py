"""A stock Trainer and peft script, with nothing of zlaunch in it."""

import argparse

from datasets import load_dataset
from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    Trainer,
    TrainingArguments,
)

parser = argparse.ArgumentParser()
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--data", default="examples/captain.jsonl")
parser.add_argument("--output", default="runs/trainer")
given = parser.parse_args()

# Before the model, so that it is loaded into partitions.
arguments = TrainingArguments(
    given.output, num_train_epochs=1, per_device_train_batch_size=4, learning_rate=1e-3, logging_steps=1
)
tokenizer = AutoTokenizer.from_pretrained(given.model)
model = AutoModelForCausalLM.from_pretrained(given.model, use_kernels=False)  # on a GPU it would download some
model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"]))
rows = load_dataset("json", data_files=given.data, split="train")
rows = rows.map(lambda row: tokenizer.apply_chat_template(row["messages"]), remove_columns=rows.column_names)

trainer = Trainer(model, arguments, DataCollatorForLanguageModeling(tokenizer, mlm=False), rows)
trainer.train()
trainer.save_model()
