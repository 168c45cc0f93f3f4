"""The YAML of LlamaFactory's v1 trainer, with the file that lists its datasets."""

from zlaunch.init.columns import columns_at
from zlaunch.init.convert import is_yaml, read_values
from zlaunch.init.ledger import Config, Outcome, Reasons, Setting
from zlaunch.init.recipes import objectives, trainer
from zlaunch.init.recipes.datasets import Dataset, put_datasets
from zlaunch.init.recipes.llamafactory import PREFERENCES, choose_pairs
from zlaunch.init.recipes.lora import lora, quantized
from zlaunch.init.recipes.recipe import Dialect, Recipe, model, output

SPELLINGS = PREFERENCES | {
    "context_parallel_size": "cp_size",
    "model_name_or_path": "model",
    "attn_implementation": "flash_attn",
    "per_device_train_batch_size": "micro_batch_size",
    "lr_scheduler_type": "lr_scheduler_config.name",
    "optim": "optim_config.name",
    "weight_decay": "optim_config.wd",
    "adam_epsilon": "optim_config.adamw_eps",
    "lora_r": "peft_config.r",
    "lora_init": "peft_config.adapter_name_or_path",
    "lora_target_modules": "peft_config.target_modules",
    "lora_modules_to_save": "peft_config.modules_to_save",
    **{name: f"peft_config.{name}" for name in ("lora_alpha", "lora_dropout", "use_rslora", "use_dora")},
}
DEFAULTS = trainer.DEFAULTS | {
    "per_device_train_batch_size": 1,
    "learning_rate": 1e-4,
    "lr_scheduler_type": "constant",
    "weight_decay": 0.01,
    "bf16": True,
    "cutoff_len": 2048,
    "save_steps": None,
    "lora_r": 8,
    "lora_alpha": 16,
    "lora_dropout": 0.05,
    "lora_target_modules": "all",
}
CONVERTERS = ("alpaca", "sharegpt", "pair")  # zlaunch tells these layouts by their columns.

REASONS = Reasons(
    idle={"llm": "model_class", "bnb": "quant_config.name", "sigmoid": "pref_loss"}
    | {"0.95": "optim_config.momentum", "true": "optim_config.nesterov", "5": "optim_config.ns_steps"},
    needless={
        trainer.SPEED: ("kernel_config.* init_config.* enable_activation_checkpointing batching_workers"),
        trainer.SPREADS: ("dist_config.* dist_timeout cp_* mp_*"),
        "It is for generating, not training.": "sample_backend max_new_tokens",
    },
    lacking={trainer.USE_FREEZE: "peft_config.freeze_*"},
)


def _data(recipe: Recipe) -> None:
    listed = recipe["train_dataset"]
    file = recipe.find(listed.text)
    if not listed.text.endswith((".yaml", ".yml")):
        entries = [Config(values={"path": listed.text})]
    elif file and is_yaml(file):
        described = Config(file, read_values(file))
        recipe.include(described)
        entries = list(described.sections().values())
    else:
        recipe.stop("its `train_dataset` is no file here. Run this where you ran LlamaFactory.")
    # The recipe does not say whether it is for DPO, and its data does.
    if not any(entry["converter"].word == "pair" for entry in entries):
        objectives.choose(recipe, "sft")
    elif recipe.source.task == "reward":
        objectives.choose(recipe, "reward", disable_dropout=None)
    else:
        choose_pairs(recipe)
    model(recipe)
    put_datasets(recipe, "data.path", [_dataset(entry, listed) for entry in entries], listed)
    recipe.carry(recipe["cutoff_len"], "data.max_length")
    recipe.put("data.overflow", "truncate")


def _dataset(entry: Config, listed: Setting) -> Dataset:
    dataset = Dataset("data.path")
    dataset.at(entry["path"].text, entry["path"])
    dataset.part("split", entry["split"])
    entry["source"].settle(Outcome.NEEDLESS, "The path tells it.")
    if (converter := entry["converter"]).word in CONVERTERS:
        converter.settle(Outcome.NEEDLESS, "zlaunch tells the layout by its columns.")
    elif converter.is_unset and (columns_at(entry["path"].text) or {"messages"}) & {"messages", "chosen_messages"}:
        listed.refuse("zlaunch does not read v1's own layout, whose text parts have a `value`.")
    change = "zlaunch takes no row twice before it has taken all."
    for theirs, ours in (("size", "sample"), ("weight", "repeat")):
        if entry[theirs].value is not None:
            dataset.put(ours, entry[theirs].value, entry[theirs], change=change)
    return dataset


def _adapter(recipe: Recipe) -> None:
    kind = recipe["peft_config.name"]
    if kind.word not in ("", "lora"):
        kind.refuse(trainer.LORA_OR_FULL)
    lora(recipe, kind, kind.word == "lora")
    if (bits := recipe["quant_config.quantization_bit"]).is_on:
        quantized(recipe, bits.count, bits)


def _training(recipe: Recipe) -> None:
    if (total := recipe["global_batch_size"]).count:
        recipe.put("train.batch_size", total.count, total)
        recipe.needless("`global_batch_size` sets the rows of a step.", "per_device_train_batch_size", "dp_size")
    else:
        rows, groups = recipe["per_device_train_batch_size"], recipe["dp_size"]
        sharing = recipe["cp_size"].count or 1
        gpus = trainer.gpu_count(recipe, groups.count and groups.count * sharing, sharing)
        recipe.put("train.batch_size", rows.count and rows.count * gpus, rows, groups)
    if (strategy := recipe["batching_strategy"]).word.startswith("dynamic"):
        trainer.packed(recipe, strategy, change="A step takes as many tokens, and none of them is padding.")
    strategy.settle(Outcome.NEEDLESS, "A step counts rows, as by default.")
    trainer.training(recipe)
    recipe.carry(recipe["optim_config.adamw_betas"], "train.betas")
    if recipe["weight_decay"].is_on and "lora" not in recipe.values:
        recipe["weight_decay"].alter("zlaunch spares biases and norms.")


LLAMAFACTORY_V1 = Dialect(
    "LlamaFactory v1",
    lambda values: "train_dataset" in values and "model" in values,
    SPELLINGS,
    DEFAULTS,
    (_data, trainer.speed, output, _adapter, _training, objectives.loss, trainer.saving),
    (REASONS, objectives.REASONS, trainer.REASONS),
)
