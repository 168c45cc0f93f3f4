"""What a user would run instead of a spec: TRL's SFTTrainer under ZeRO-3, and a gathered save. torchrun starts it."""

import argparse
import os
from pathlib import Path
from typing import Any

import yaml
from datasets import load_dataset
from peft import LoraConfig
from transformers import TrainerCallback

from zlaunch.doctor.peers import DEEPSPEED, DTYPES, StepLog, use_deepspeed


class _Logging(TrainerCallback):
    def __init__(self, output: str) -> None:
        self._log = StepLog(output)

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._log.start()

    def on_log(self, *_: Any, **given: Any) -> None:
        if "loss" in given["logs"]:  # The trainer has read it from the device, so the step is over.
            self._log.write(loss=given["logs"]["loss"])


def main() -> None:
    from trl import SFTConfig, SFTTrainer  # zlaunch does not depend on it.

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("spec", type=Path)
    parser.add_argument("--rows", type=int, help="in a micro-batch; by default a rank's whole share of the step")
    parser.add_argument("--fastest", action="store_true", help="for a model that fits: plain DDP")
    given = parser.parse_args()
    spec = yaml.safe_load(given.spec.read_text())
    train = spec["train"]
    lora = spec.get("lora")
    share = train["batch_size"] // int(os.environ["WORLD_SIZE"])
    rows = given.rows or share
    on_cpu = spec["launch"]["device"] == "cpu"
    if not given.fastest:
        use_deepspeed(spec["launch"]["device"])
    config = SFTConfig(
        output_dir=spec["output"],
        deepspeed=None if given.fastest else DEEPSPEED,
        padding_free=given.fastest and on_cpu,  # On a GPU, its mask would cost the rows PyTorch's flash attention.
        max_length=None if given.fastest else spec["data"].get("max_length"),
        ddp_find_unused_parameters=False,
        use_cpu=on_cpu,
        bf16=train["precision"] == "bf16",
        fp16=train["precision"] == "fp16",
        model_init_kwargs={"dtype": DTYPES[train["precision"]]},
        num_train_epochs=1,
        learning_rate=train["learning_rate"],
        lr_scheduler_type=train["schedule"],
        per_device_train_batch_size=rows,
        gradient_accumulation_steps=share // rows,
        gradient_checkpointing=train["gradient_checkpointing"],
        train_sampling_strategy="sequential",
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    trainer = SFTTrainer(
        spec["model"],
        args=config,
        train_dataset=load_dataset("json", data_files=spec["data"]["path"], split="train"),
        peft_config=lora and LoraConfig(r=lora["rank"], lora_alpha=2 * lora["rank"], target_modules="all-linear"),
        callbacks=[_Logging(spec["output"])],
    )
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    main()
