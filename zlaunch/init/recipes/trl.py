"""The YAML of `trl sft` and `trl dpo`, and of the alignment handbook's scripts."""

import re
from itertools import product

from zlaunch.init.columns import columns_at
from zlaunch.init.ledger import Config, Outcome, Reasons, Setting
from zlaunch.init.recipes import trainer
from zlaunch.init.recipes.datasets import Dataset, held_out, loaded_by_datasets, put_datasets
from zlaunch.init.recipes.lora import loaded_in_bits, lora
from zlaunch.init.recipes.recipe import Dialect, Recipe, model, output
from zlaunch.registry import COLUMNS

SPELLINGS = {
    "dtype": "dtype torch_dtype",
    "max_length": "max_length max_seq_length",
    "eval_strategy": "eval_strategy evaluation_strategy",
    "test_split_size": "test_split_size dataset_mixture.test_split_size",
}
DEFAULTS = trainer.DEFAULTS | {
    "bf16": True,
    "max_length": 1024,
    "truncation_mode": "keep_start",
    "packing_strategy": "bfd",
    "dataset_test_split": "test",
    "assistant_only_loss": False,
    "use_peft": False,
    "lora_r": 16,
    "lora_alpha": 32,
    "lora_dropout": 0.05,
    "lora_target_modules": ["q_proj", "v_proj"],
}
LEARNING_RATES = {"sft": 2e-5, "dpo": 1e-6}
# A recipe does not name its trainer. These keys, and these words in its path, give it away.
DPO_KEYS = ("beta", "max_prompt_length", "label_smoothing", "precompute_ref_log_probs", "rpo_alpha")
OTHER_KEYS = (
    "reward_funcs",
    "reward_model_name_or_path",
    "num_generations",
    "desirable_weight",
    "simpo_gamma",
    "lmbda",
)
TRAINERS = re.compile(r"(?<![a-z])(sft|dpo|orpo|kto|cpo|simpo|grpo|rloo|ppo|gkd|reward)(?![a-z])")
SFT_LOSSES = ("nll", "chunked_nll")
# How each way of packing treats a row that is too long, and how zlaunch's differs.
PACKING = {
    "bfd": ("truncate", ""),
    "ffd": ("truncate", ""),
    "bfd_split": ("split", "A chat that is too long is split before a question."),
    "wrapped": ("split", trainer.ATTENDS_ACROSS_ROWS),
}

REASONS = Reasons(
    idle={"causal_lm": "lora_task_type", "reverse_kl": "f_divergence_type", "['sigmoid']": "loss_type"}
    | dict.fromkeys([*SFT_LOSSES, "sigmoid"], "loss_type"),
    needless={
        trainer.SPEED: ("eval_packing use_bnb_nested_quant ignore_bias_buffers use_logits_to_keep accelerate_config"),
        "`train.seed` decides the order of rows too.": "shuffle_dataset dataset_mixture.seed",
        "TRL no longer reads it.": "dataset_kwargs.add_special_tokens dataset_kwargs.append_concat_token",
    },
    changed={"Only `data.max_length` limits a pair, as in today's TRL.": "max_prompt_length max_completion_length"},
    lacking={trainer.TOKENIZES: "dataset_kwargs.skip_prepare_dataset"},
    dropped={
        trainer.PLAIN_LOSS: "loss_type f_*divergence*",
        "Give each dataset's number of rows as its `limit`.": "datasets.*.fraction",
    },
)


def _task(recipe: Recipe) -> None:
    for name in OTHER_KEYS:
        if recipe[name].is_on:
            recipe.other_objective(recipe[name])
    path = recipe.source.path
    in_path = TRAINERS.search(path.stem.lower()) or TRAINERS.fullmatch(path.absolute().parent.name.lower())
    named = recipe.verb or recipe.source.task or (in_path[1] if in_path else "")
    if named not in ("", "sft", "dpo"):
        recipe.stop(f"it seems to be for {named}, and zlaunch has SFT and DPO. If it is for one of those, give --task.")
    is_dpo = any(recipe.given(name).is_on for name in DPO_KEYS)
    is_dpo |= bool(set(recipe["loss_type"].names) - {*SFT_LOSSES, "dft"})
    is_dpo |= not named and any({"chosen", "rejected"} <= (columns or set()) for columns in _known_columns(recipe))
    task = recipe.verb or recipe.source.task or ("dpo" if is_dpo else named or "sft")
    recipe.set_task(task)
    recipe.defaults["learning_rate"] = LEARNING_RATES[task]
    if not recipe.verb and not recipe.source.task:
        recipe.notes.append(f"The recipe does not name its trainer, and is taken for `trl {task}`. --task chooses.")


def _tokenizer(recipe: Recipe) -> None:
    if (eos := recipe["eos_token"]).text:
        recipe.put("model.eos_token", eos.text, eos)
    if (text := recipe["chat_template"]).text:
        recipe.put("model.chat_template", text.text, text)
    elif (file := recipe["chat_template_path"]).text.endswith((".jinja", ".j2")):
        recipe.put("model.chat_template", file.text, file)
    elif file.text:
        file.refuse("`model.chat_template` takes a Jinja file, and no other model. Save that model's template.")


def _entries(recipe: Recipe) -> list[Config]:
    return [
        *recipe.config.sections("datasets").values(),
        *recipe.config.sections("dataset_mixture", "datasets").values(),
    ]


def _known_columns(recipe: Recipe) -> list[set[str] | None]:
    """Each dataset's columns, where the recipe lists them or its files are here."""
    if not (entries := _entries(recipe)):
        return [columns_at(recipe["dataset_name"].text)] if recipe["dataset_name"].text else []
    places = ([*entry["data_files"].names, entry["path"].text or entry["id"].text][0] for entry in entries)
    return [set(entry["columns"].names) or columns_at(place) for entry, place in zip(entries, places, strict=True)]


def _data(recipe: Recipe) -> None:
    if shares := recipe.config.under("dataset_mixer"):
        _mixer(recipe, shares)
        return
    if entries := _entries(recipe):
        datasets = [_of_a_mixture(entry) for entry in entries]
        recipe.needless(
            "The list of datasets counts in its place.", "dataset_name", "dataset_config", "dataset_t*_split"
        )
    else:
        datasets = [_named(recipe, "data.path", "dataset_train_split")] if recipe["dataset_name"].text else []
    validation = (
        [_named(recipe, "data.eval", "dataset_test_split")] if not entries and recipe["eval_strategy"].is_on else []
    )
    known = _known_columns(recipe)
    if recipe.task == "sft":
        layouts = {_layout(recipe, dataset, columns) for dataset, columns in zip(datasets, known, strict=True)}
        for dataset in validation:
            _layout(recipe, dataset, known[0] if known else None)
        _trained_tokens(recipe, layouts)
    put_datasets(recipe, "data.path", datasets)
    put_datasets(recipe, "data.eval", validation)
    recipe.needless("TRL reads it only to evaluate.", "dataset_test_split")
    held_out(recipe, recipe["test_split_size"])
    recipe.put("data.template", False)  # TRL joins a prompt and a completion bare, unless they are messages.


def _mixer(recipe: Recipe, shares: list[Setting]) -> None:
    """The handbook's older form: a share of each dataset's first rows, and splits that are told by their names."""
    splits = recipe["dataset_splits"]
    names = splits.names or ["train", "test"]
    for key, word in (("data.path", "train"), ("data.eval", "test")):
        datasets = []
        for share, split in product(shares, (name for name in names if word in name)):
            dataset = Dataset(key)
            dataset.at(share.key[-1], share)
            percent = 100 if word == "test" else round((share.number or 0) * 100, 6)
            if percent not in range(1, 101):
                share.refuse("A slice takes a whole percentage of the rows, up to 100.")
            dataset.put("split", f"{split}[:{percent:g}%]" if percent in range(1, 100) else split, splits)
            datasets.append(dataset)
        put_datasets(recipe, key, datasets)
    if recipe.task == "sft":
        _trained_tokens(recipe, {"chat"})


def _named(recipe: Recipe, key: str, split: str) -> Dataset:
    dataset = Dataset(key)
    dataset.at(recipe["dataset_name"].text, recipe["dataset_name"])
    dataset.part("subset", recipe["dataset_config"])
    dataset.part("split", recipe[split])
    return dataset


def _of_a_mixture(entry: Config) -> Dataset:
    path, subset = (entry["id"], entry["config"]) if entry["id"].text else (entry["path"], entry["name"])
    if subset.text == "default":
        subset.settle(Outcome.NEEDLESS, "It is the default.")
        subset = Setting(subset.key)
    dataset = loaded_by_datasets("data.path", entry, path, subset)
    if (weight := entry["weight"]).value == 1:
        weight.settle(Outcome.NEEDLESS, "Every row trains.")
    else:
        dataset.carry(weight, "repeat")
    for name in entry["columns"].names:
        if name in COLUMNS:
            dataset.column(name, name, entry["columns"])
    entry["columns"].settle(Outcome.NEEDLESS, "zlaunch reads only the columns of a layout.")
    return dataset


def _layout(recipe: Recipe, dataset: Dataset, columns: set[str] | None) -> str | None:
    """Has zlaunch read the columns that TRL reads, and names their layout if it is known."""
    field = recipe["dataset_text_field"]
    if columns and columns >= {"prompt", "completion"}:
        dataset.column("prompt", "prompt")
        dataset.column("completion", "completion")
        return "completion"
    if columns and columns & {"messages", "conversations"}:
        return "chat"
    if columns or field.text not in ("", "text"):
        dataset.column(field.text or "text", "text", field)
        return "text"
    return None


def _trained_tokens(recipe: Recipe, layouts: set[str | None]) -> None:
    """TRL trains the completion of a row that has one, and every token of any other, unless it is told otherwise."""
    recipe.needless("The rows have another layout, or `text` is read anyway.", "dataset_text_field")
    completions, answers = recipe["completion_only_loss"], recipe["assistant_only_loss"]
    if answers.is_on:
        recipe.put("data.train_on", "answers", answers, completions)
    elif completions.value is False or not layouts & {"completion", None}:
        change = (
            "A chat ends with its stop token, and TRL also trains a line break after it." if layouts != {"text"} else ""
        )
        recipe.put("data.train_on", "all", answers, change=change)
        completions.settle(Outcome.CARRIED, "data.train_on")
    elif layouts == {"completion"} or completions.is_on:
        recipe.put("data.train_on", "answers", completions, answers)
    else:
        change = "The rows are taken for messages or text. If they have `prompt` and `completion`, write answers."
        recipe.put("data.train_on", "all", answers, change=f"`data.train_on` is all. {change}")


def _length(recipe: Recipe) -> None:
    length = recipe.given("max_length")
    if length.is_unset and length in recipe.config.settings:
        length.settle(Outcome.CARRIED, "no `data.max_length`: rows train whole")
    else:
        recipe.carry(recipe["max_length"], "data.max_length")
    if (mode := recipe["truncation_mode"]).word != "keep_start":
        mode.refuse("zlaunch cuts the end of a row.")
    recipe.put("data.overflow", "truncate", mode)


def _adapter(recipe: Recipe) -> None:
    if recipe["lora_target_parameters"].names:
        del recipe.defaults["lora_target_modules"]
    lora(recipe, recipe["use_peft"], recipe["use_peft"].is_on)
    if recipe.has("lora.targets") and recipe.given("lora_target_modules").is_unset:
        recipe["lora_target_modules"].alter("These are peft's for Llama, Mistral, Qwen and Gemma. Others differ.")
    loaded_in_bits(recipe)


def _batch(recipe: Recipe) -> None:
    processes = recipe["num_processes"]
    trainer.batch(recipe, trainer.gpu_count(recipe, processes.count), processes)
    if recipe["packing"].is_on and (strategy := recipe["packing_strategy"]).word in PACKING:
        overflow, change = PACKING[strategy.word]
        recipe.put("data.overflow", overflow, strategy, change=change)
    elif not recipe["packing"].is_on:
        recipe.needless("Packing is off.", "packing_strategy")
    trainer.packed(recipe, recipe["packing"])
    if recipe.given("router_aux_loss_coef").is_unset:
        recipe.notes.append("For a mixture of experts, add TRL's default, `train.router_aux_loss: 0.001`.")


TRL = Dialect(
    "TRL",
    lambda values: "model_name_or_path" in values,
    SPELLINGS,
    DEFAULTS,
    (
        _task,
        trainer.speed,
        model,
        _tokenizer,
        _data,
        _length,
        output,
        _adapter,
        _batch,
        trainer.training,
        trainer.saving,
    ),
    (REASONS, trainer.REASONS),
)
