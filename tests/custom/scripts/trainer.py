"""A stock Trainer on a model that shares a tensor without declaring it. Its batch is 6 on any number of ranks."""

import argparse
import os
import signal
import time
from pathlib import Path

import torch
from transformers import LlamaForCausalLM, Trainer, TrainerCallback, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint


class Twin(LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        self.model.images = torch.nn.ModuleDict({"words": self.model.embed_tokens})


class Preemption(TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        if state.global_step + 1 == given.stop_at and args.process_index == args.world_size - 1:
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(0.5)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("base")
    parser.add_argument("output", type=Path)
    parser.add_argument("--stop-at", type=int)
    given = parser.parse_args()

    arguments = TrainingArguments(
        given.output,
        max_steps=4,
        per_device_train_batch_size=6 // int(os.environ.get("WORLD_SIZE", 1)),
        learning_rate=0.01,
        adam_epsilon=1e-3,  # so that the size of the clipped gradients matters
        max_grad_norm=0.05,
        use_cpu="WORLD_SIZE" not in os.environ,
    )
    model = Twin.from_pretrained(given.base, use_kernels=False)
    assert hasattr(model.lm_head.weight, "ds_id") == (os.environ.get("ACCELERATE_DEEPSPEED_ZERO3_INIT") == "true")
    rows = [{"input_ids": [5, 6, 7, n], "labels": [5, 6, 7, n]} for n in range(10, 16)]
    trainer = Trainer(model, arguments, train_dataset=rows, callbacks=[Preemption])
    if "WORLD_SIZE" not in os.environ:  # without zlaunch, no save of this model works
        trainer.args.save_strategy = "no"
    trainer.train(get_last_checkpoint(given.output))
    if "WORLD_SIZE" in os.environ:
        trainer.save_model(given.output / "result")
