"""What a user would run instead: TRL's SFTTrainer under ZeRO-3, and a gathered save."""

import os

import torch
from datasets import load_dataset
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer

from benchmarks.speed import stock

ROWS_AT_ONCE = int(os.environ["BENCHMARK_PEER_ROWS"])

spec = stock.start()
train = spec["train"]
lora = spec.get("lora")
config = SFTConfig(
    output_dir=spec["output"],
    deepspeed=stock.DEEPSPEED,
    use_cpu=stock.ON_CPU,
    bf16=True,
    model_init_kwargs={"dtype": torch.bfloat16},
    num_train_epochs=1,
    learning_rate=train["learning_rate"],
    lr_scheduler_type=train["schedule"],
    per_device_train_batch_size=ROWS_AT_ONCE,
    gradient_accumulation_steps=train["batch_size"] // ROWS_AT_ONCE // int(os.environ["WORLD_SIZE"]),
    gradient_checkpointing=train["gradient_checkpointing"],
    train_sampling_strategy="sequential",
    max_length=spec["data"]["max_length"],
    logging_steps=1,
    save_strategy="no",
    report_to=[],
    disable_tqdm=True,
)
trainer = SFTTrainer(
    spec["model"]["path"],
    args=config,
    train_dataset=load_dataset("json", data_files=spec["data"]["path"], split="train"),
    peft_config=lora and LoraConfig(r=lora["rank"], lora_alpha=2 * lora["rank"], target_modules="all-linear"),
)
trainer.train()
trainer.save_model()
if trainer.is_world_process_zero():
    stock.write_losses(spec, [line["loss"] for line in trainer.state.log_history if "loss" in line])
