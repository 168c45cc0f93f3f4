"""What a user would run instead of a spec: TRL's trainer under ZeRO-3, and a gathered save. torchrun starts it."""

import argparse
import os
import pkgutil
from pathlib import Path
from typing import Any

import yaml
from datasets import load_dataset
from peft import LoraConfig
from transformers import TrainerCallback

from zlaunch.doctor.peers import DEEPSPEED, DTYPES, StepLog, use_deepspeed


class _Logging(TrainerCallback):
    def __init__(self, output: str, completions: int) -> None:
        self._log = StepLog(output)
        self._completions = completions  # of a step

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._log.start()

    def on_log(self, *_: Any, **given: Any) -> None:
        logs = given["logs"]
        if "loss" in logs:  # The trainer has read it from the device, so the step is over.
            self._log.write(loss=logs["loss"], tokens=self._completions * logs.get("completions/mean_length", 0))


def main() -> None:
    from trl import GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer  # zlaunch does not depend on it.

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("spec", type=Path)
    parser.add_argument("--rows", type=int, help="in a micro-batch; by default a rank's whole share of the step")
    parser.add_argument("--fastest", action="store_true", help="for a model that fits: plain DDP")
    given = parser.parse_args()
    spec = yaml.safe_load(given.spec.read_text())
    train = spec["train"]
    lora = spec.get("lora")
    grpo = spec.get("grpo")
    sequences = train["batch_size"] * (grpo["generations"] if grpo else 1)
    share = sequences // int(os.environ["WORLD_SIZE"])
    rows = given.rows or share
    on_cpu = spec["launch"]["device"] == "cpu"
    if not given.fastest:
        use_deepspeed(spec["launch"]["device"])
    settings: dict[str, Any] = {
        "output_dir": spec["output"],
        "deepspeed": None if given.fastest else DEEPSPEED,
        "ddp_find_unused_parameters": False,
        "use_cpu": on_cpu,
        "bf16": train["precision"] == "bf16",
        "fp16": train["precision"] == "fp16",
        "model_init_kwargs": {"dtype": DTYPES[train["precision"]]},
        "num_train_epochs": 1,
        "learning_rate": train["learning_rate"],
        "lr_scheduler_type": train["schedule"],
        "per_device_train_batch_size": rows,
        "gradient_accumulation_steps": share // rows,
        "gradient_checkpointing": train["gradient_checkpointing"],
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
    }
    arguments: dict[str, Any] = {
        "train_dataset": load_dataset("json", data_files=spec["data"]["path"], split="train"),
        "peft_config": lora and LoraConfig(r=lora["rank"], lora_alpha=2 * lora["rank"], target_modules="all-linear"),
        "callbacks": [_Logging(spec["output"], sequences)],
    }
    trainer: Any
    if grpo:
        settings |= {"num_generations": grpo["generations"], "max_completion_length": grpo["max_new_tokens"]}
        rewards = list(map(pkgutil.resolve_name, grpo["rewards"]))
        trainer = GRPOTrainer(spec["model"], rewards, GRPOConfig(**settings, shuffle_dataset=False), **arguments)
    else:
        config = SFTConfig(
            **settings,
            padding_free=given.fastest and on_cpu,  # On a GPU, its mask would cost the rows PyTorch's flash attention.
            max_length=None if given.fastest else spec["data"].get("max_length"),
            train_sampling_strategy="sequential",
        )
        trainer = SFTTrainer(spec["model"], args=config, **arguments)
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    main()
