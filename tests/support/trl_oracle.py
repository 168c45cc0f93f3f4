"""The same training by one of TRL's trainers, in the test's process, with the settings of `jobs.write_spec`."""

from dataclasses import dataclass

import datasets
import peft
import torch

LIKE_WRITE_SPEC = {
    "per_device_train_batch_size": 4,
    "optim": "sgd",
    "learning_rate": 0.1,
    "lr_scheduler_type": "constant",
    "train_sampling_strategy": "sequential",
    "use_cpu": True,
    "bf16": False,
    "gradient_checkpointing": False,
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": [],
    "disable_tqdm": True,
}


@dataclass
class Trained:
    trainer: object

    @property
    def model(self):
        return self.trainer.model.eval()

    def column(self, name):
        """One value for each step, such as "loss", "grad_norm" or "rewards/margins". None where a step has none."""
        return [line.get(name) for line in self.trainer.state.log_history if "loss" in line]


def with_lora(model, rank=3, **settings):
    """The adapter that `lora: {rank: 3}` starts from."""
    torch.manual_seed(0)
    defaults = {"r": rank, "lora_alpha": 2 * rank, "target_modules": "all-linear"}
    return peft.get_peft_model(model, peft.LoraConfig(**defaults | settings))


def train(trainer_class, config_class, folder, model, rows, arguments=None, **settings):
    """`settings` go to the config, as `max_steps` does, and `arguments` to the trainer, as `ref_model` does."""
    config = config_class(str(folder), **LIKE_WRITE_SPEC | settings)
    trainer = trainer_class(model, args=config, train_dataset=datasets.Dataset.from_list(rows), **arguments or {})
    trainer.train()
    return Trained(trainer)
