"""The YAML and commands of TRL's scripts, and of those built on them: the alignment handbook, open-r1 and SimPO."""

import re
from itertools import product, zip_longest
from typing import Any

from zlaunch.init.columns import columns_at, first_rows_at, marks_bad_answers
from zlaunch.init.convert import read_values
from zlaunch.init.ledger import Config, Outcome, Reasons, Setting
from zlaunch.init.recipes import grpo, objectives, rewards, trainer
from zlaunch.init.recipes.datasets import Dataset, held_out, loaded_by_datasets, put_datasets
from zlaunch.init.recipes.lora import PARTS, loaded_in_bits, lora
from zlaunch.init.recipes.recipe import OBJECTIVES, Dialect, Recipe, model, output, settings_within
from zlaunch.registry import EVERY_LINEAR_LAYER, TASKS

SPELLINGS = {
    "dtype": "dtype torch_dtype",
    "max_length": "max_length max_seq_length",
    "eval_strategy": "eval_strategy evaluation_strategy",
    "test_split_size": "test_split_size dataset_mixture.test_split_size",
    "cpo_alpha": "cpo_alpha sft_weight",
    "num_processes": "num_processes ENV.NUM_PROCESSES",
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
# Where a trainer's defaults are not the shared ones.
OWN_DEFAULTS: dict[str, dict[str, Any]] = {
    "sft": {"learning_rate": 2e-5},
    "orpo": {"nll_covers_the_prompt": True},
    "reward": {"learning_rate": 1e-4, "lora_task_type": "CAUSAL_LM"},
    "gkd": {"learning_rate": 2e-5},
    "distillation": {"temperature_softens_the_loss": True, "max_length": None},
    "grpo": {"max_length": None},
}
# The code of SimPO's paper has a trainer of its own, whose margin is a share of beta.
SIMPO_PAPER = {"beta": 2, "gamma_beta_ratio": 0.25, "cpo_alpha": 0, "learning_rate": 5e-5, "bf16": False}
# GRPO's defaults have changed. Each release here has keys that later ones lack, or is the one that open-r1 pins.
_OLDER: dict[str, Any] = {"max_completion_length": 256, "max_prompt_length": 512, "use_bias_correction_kl": False}
RELEASES: dict[str, tuple[str, dict[str, Any]]] = {
    "0.18": ("dataset_prompt_column system_prompt", _OLDER | {"beta": 0.04, "loss_type": "bnpo", "bf16": False}),
    "0.15": ("vllm_device", _OLDER | {"beta": 0.04, "loss_type": "grpo", "temperature": 0.9, "bf16": False}),
    "0.25": ("max_prompt_length use_liger_loss torch_dtype", _OLDER),
}
# A recipe does not name its trainer. These keys, and these words in its path, give it away. The first match counts.
KEYS = {
    "ppo": "num_ppo_epochs total_episodes",
    "online_dpo": "reward_model_path judge",
    "grpo": "reward_funcs reward_model_name_or_path num_generations dataset_prompt_column",
    "gkd": "lmbda seq_kd",
    "distillation": "teacher_model_name_or_path",
    "kto": "desirable_weight undesirable_weight",
    "simpo": "gamma_beta_ratio",
    "cpo": "simpo_gamma cpo_alpha",
    "reward": "center_rewards_coefficient",
}
DPO_KEYS = ("beta", "max_prompt_length", "label_smoothing", "precompute_ref_log_probs", "rpo_alpha")
IN_A_PATH = re.compile(r"(?<![a-z])(sft|dpo|orpo|kto|cpo|simpo|grpo|rloo|ppo|gkd|reward)(?![a-z])")
OF_A_TASK = {"distill": "distillation"}
VISION_MODELS = re.compile(r"vl(?![a-km-z])|llava|vision|idefics|paligemma|pixtral", re.IGNORECASE)
SFT_LOSSES = ("nll", "chunked_nll")
# How each way of packing treats a row that is too long, and how zlaunch's differs.
PACKING = {
    "bfd": ("truncate", ""),
    "ffd": ("truncate", ""),
    "bfd_split": ("split", "A chat that is too long is split before a question."),
    "wrapped": ("split", trainer.ATTENDS_ACROSS_ROWS),
}

REASONS = Reasons(
    idle={"causal_lm": "lora_task_type", "reverse_kl": "f_divergence_type"} | dict.fromkeys(SFT_LOSSES, "loss_type"),
    needless={
        trainer.SPEED: (
            "eval_packing use_bnb_nested_quant ignore_bias_buffers use_logits_to_keep accelerate_config "
            "preprocessing_num_workers"
        ),
        trainer.LOGS: "generate_during_eval ENV.*_LOG_LEVEL ENV.*_VERBOSITY",
        "open-r1 uploads and benchmarks checkpoints with it, and zlaunch does not.": (
            "callbacks benchmarks push_to_hub_revision overwrite_hub_revision"
        ),
        "`train.seed` decides the order of rows too.": "shuffle_dataset dataset_mixture.seed",
        "TRL no longer reads it.": "dataset_kwargs.add_special_tokens dataset_kwargs.append_concat_token",
    },
    changed={"Only `data.max_length` limits a row, as in today's TRL.": "max_prompt_length max_completion_length"},
    lacking={trainer.TOKENIZES: "dataset_kwargs.skip_prepare_dataset"},
    dropped={
        trainer.PLAIN_LOSS: "loss_type f_*divergence*",
        "Give each dataset's number of rows as its `limit`.": "datasets.*.fraction",
    },
)


def _task(recipe: Recipe) -> None:
    name = recipe.verb.partition("_")[0] or _guessed_trainer(recipe)
    asks_for_simpo = recipe["loss_type"].word == "simpo"  # TRL's CPO trains another loss unless it is asked.
    own = SIMPO_PAPER if name == "simpo" and not asks_for_simpo else {}
    if name == "cpo" and asks_for_simpo:
        name = "simpo"
    if name not in objectives.TASKS:
        advice = "" if recipe.verb or recipe.source.task else " If it is for one of those, give --task."
        advice = " For SimPO, add `loss_type: simpo`." if name == "cpo" else advice
        recipe.stop(f"it seems to be for {name}, and zlaunch has {OBJECTIVES}.{advice}")
    objectives.choose(recipe, name, **{"learning_rate": 1e-6} | OWN_DEFAULTS.get(name, {}) | own)
    if not recipe.verb:
        _note_the_guess(recipe, "the SimPO paper's" if own else f"TRL's {name}")
    if name == "grpo":
        _release(recipe)


def _note_the_guess(recipe: Recipe, guess: str) -> None:
    note = f"The recipe does not name its trainer, and is taken for {guess}."
    if not recipe.source.task:
        recipe.notes.append(f"{note} --task chooses.")
    elif recipe.objective == "dpo" and (named := _in_path(recipe)) in ("orpo", "simpo"):
        recipe.notes.append(f"{note} For the {named} that its path names, leave out --task.")
    elif recipe.objective != recipe.task:
        recipe.notes.append(note)


def _in_path(recipe: Recipe) -> str:
    path = recipe.source.path
    found = IN_A_PATH.search(path.stem.lower()) or IN_A_PATH.fullmatch(path.absolute().parent.name.lower())
    return found[1] if found else ""


def _guessed_trainer(recipe: Recipe) -> str:
    """By its keys, then by --task, then by its path, and then by its data."""
    in_path, task = _in_path(recipe), recipe.source.task
    by_keys = [name for name, keys in KEYS.items() if any(recipe.config[key].text for key in keys.split())]
    losses = {name.lower() for name in recipe["loss_type"].names}
    by_keys += [name for name in ("kto", "simpo") if name in losses]
    if recipe["lora_task_type"].word == "seq_cls":
        by_keys.append("reward")
    if by_keys[:1] == ["distillation"] and (in_path == "gkd" or recipe["max_new_tokens"].text):
        return "gkd"
    if by_keys and (in_path != "rloo" or task):  # RLOO has GRPO's keys.
        return by_keys[0]
    if task:
        return OF_A_TASK.get(task, task)
    is_dpo = any(recipe.given(name).is_on for name in DPO_KEYS) or losses - {*SFT_LOSSES, "dft"}
    if in_path not in ("", "sft") and not (in_path == "reward" and is_dpo):  # A reward model has none of DPO's keys.
        return in_path
    if not in_path and any(marks_bad_answers(first_rows_at(place)) for place in _places(recipe)):
        return "kto"
    columns = [] if in_path else [known or set() for known in _known_columns(recipe)]
    return "dpo" if is_dpo or any({"chosen", "rejected"} <= known for known in columns) else "sft"


def _is_open_r1s(recipe: Recipe) -> bool:
    """Whether it is for open-r1's GRPO script, which makes chats of the prompts and has its own names for rewards."""
    has_its_keys = any(recipe.config[key].text for key in RELEASES["0.18"][0].split())
    return recipe.task == "grpo" and (
        has_its_keys or bool(rewards.OPEN_R1S.keys() & {*recipe.given("reward_funcs").names})
    )


def _release(recipe: Recipe) -> None:
    if _is_open_r1s(recipe):
        recipe.defaults |= RELEASES["0.18"][1] | rewards.OPEN_R1_DEFAULTS
        recipe.notes.append("The recipe is taken for open-r1's. Where it is silent, the defaults are TRL 0.18's.")
        return
    for release, (keys, defaults) in RELEASES.items():
        if old := next((key for key in keys.split() if recipe.config[key].text or recipe.config[key].is_auto), None):
            recipe.defaults |= defaults
            recipe.notes.append(f"Today's TRL has no `{old}`, so the defaults are TRL {release}'s.")
            break
    else:
        recipe.notes.append("Where the recipe is silent, the defaults are TRL 1.20's.")
    if any(recipe.given(name).is_unset for name in ("beta", "loss_type", "max_completion_length")):
        recipe.notes.append(
            "Check the release that you ran: `beta` was 0.04 until TRL 0.18, `loss_type` was not dapo until 0.22, "
            "and `max_completion_length` was 256 in 1.9 and before."
        )


def _tokenizer(recipe: Recipe) -> None:
    settings_within(recipe, "chat_template_kwargs", "model.template_options")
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


def _places(recipe: Recipe) -> list[str]:
    if not (entries := _entries(recipe)):
        return [recipe["dataset_name"].text] if recipe["dataset_name"].text else []
    return [[*entry["data_files"].names, entry["path"].text or entry["id"].text][0] for entry in entries]


def _known_columns(recipe: Recipe) -> list[set[str] | None]:
    """Each dataset's columns, where the recipe lists them or its files are here."""
    listed = [set(entry["columns"].names) for entry in _entries(recipe)]
    return [names or columns_at(place) for names, place in zip_longest(listed, _places(recipe))]


def _data(recipe: Recipe) -> None:
    if shares := recipe.config.under("dataset_mixer"):
        _mixer(recipe, shares)
        return
    if entries := _entries(recipe):
        datasets = [_of_a_mixture(entry, recipe.task) for entry in entries]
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
    elif recipe.objective == "gkd":
        recipe.put("data.train_on", "last_answer")
    elif _is_open_r1s(recipe):
        column = recipe["dataset_prompt_column"]
        for dataset in (*datasets, *validation):
            dataset.column(column.text, "prompt", column)
        if (system := recipe["system_prompt"]).text:
            recipe.put("data.system", system.text, system)
        recipe.put("grpo.conversational", True)
    put_datasets(recipe, "data.path", datasets)
    put_datasets(recipe, "data.eval", validation)
    recipe.needless("TRL reads it only to evaluate.", "dataset_test_split")
    held_out(recipe, recipe["test_split_size"])
    if not _is_open_r1s(recipe):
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
    if (empty := recipe.read_as("auto_insert_empty_system_msg", True)).is_on:
        empty.alter("A chat with no system turn gets no empty one, so the template may write its own.")
    empty.settle(Outcome.NEEDLESS, "It is off.")


def _named(recipe: Recipe, key: str, split: str) -> Dataset:
    dataset = Dataset(key)
    dataset.at(recipe["dataset_name"].text, recipe["dataset_name"])
    dataset.part("subset", recipe["dataset_config"])
    dataset.part("split", recipe[split])
    return dataset


def _of_a_mixture(entry: Config, task: str) -> Dataset:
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
        if name in TASKS[task].columns:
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
    if recipe.objective in ("grpo", "distillation"):
        if (prompts := recipe["max_prompt_length"]).is_on:
            prompts.alter("Prompts are read whole, as in today's TRL, where older ones cut their start off.")
        return
    length = recipe.given("max_length")
    if length.is_unset and length in recipe.config.settings:
        length.settle(Outcome.CARRIED, "no `data.max_length`: rows train whole")
    else:
        recipe.carry(recipe["max_length"], "data.max_length")
    if (mode := recipe["truncation_mode"]).word != "keep_start":
        mode.refuse("zlaunch cuts the end of a row.")
    if recipe.task == "reward":
        recipe.put("data.overflow", "drop")
        return
    recipe.put("data.overflow", "truncate", mode)
    if recipe.objective in ("orpo", "simpo", "gkd") and recipe.has("data.max_length"):
        recipe["max_length"].alter("zlaunch cuts the end of a longer row, and this trainer shares the cut otherwise.")


def _adapter(recipe: Recipe) -> None:
    if recipe["lora_target_parameters"].names:
        del recipe.defaults["lora_target_modules"]
    lora(recipe, recipe["use_peft"], recipe["use_peft"].is_on)
    if recipe.has("lora.targets") and recipe.given("lora_target_modules").is_unset:
        recipe["lora_target_modules"].alter("These are peft's for Llama, Mistral, Qwen and Gemma. Others differ.")
    loaded_in_bits(recipe)
    if recipe.objective == "gkd" and recipe.has("model.quantize"):
        recipe.put("distill.quantize", recipe.has("model.quantize"))  # The script loads both models alike.
    if recipe.task == "reward":
        kind = recipe["lora_task_type"]
        if "lora" in recipe.values and kind.word != "seq_cls" and "score" not in recipe["lora_modules_to_save"].names:
            kind.alter("zlaunch trains the reward's head, which TRL leaves as it was made unless this is SEQ_CLS.")
        recipe.given("lora_task_type").settle(Outcome.NEEDLESS, "The reward's head always trains.")


def _pictures(recipe: Recipe) -> None:
    """TRL trains every part of a vision-language model, and zlaunch by default the language model alone."""
    name = recipe["model_name_or_path"]
    if recipe.task not in ("sft", "dpo"):
        return
    if recipe.verb.endswith("_vlm") or any({"image", "images"} & (known or set()) for known in _known_columns(recipe)):
        if "lora" not in recipe.values or recipe.has("lora.targets") == [EVERY_LINEAR_LAYER]:
            recipe.put("train.components", list(PARTS))
        else:
            recipe["use_peft"].alter("Only the language model gets the LoRA. To adapt more, set `train.components`.")
        if recipe.verb == "dpo_vlm" and re.search("idefics|smolvlm", name.word):
            recipe.put("model.processor.do_image_splitting", False)
    elif VISION_MODELS.search(name.text):
        recipe.notes.append("If the rows have images, TRL trains the vision tower too: see `train.components`.")


def _loss(recipe: Recipe) -> None:
    objectives.loss(recipe)
    if recipe.objective == "dpo" and recipe.has("train.label_smoothing"):
        recipe["label_smoothing"].alter(objectives.SMOOTHING)
    grpo.grpo(recipe)
    if recipe.task == "grpo":
        named = rewards.of_open_r1 if _is_open_r1s(recipe) else rewards.of_trl
        rewards.put_rewards(
            recipe, (recipe["reward_model_name_or_path"], rewards.model), (recipe["reward_funcs"], named)
        )


def _processes(recipe: Recipe) -> Setting:
    """The launcher's number of processes, or else that of its accelerate config."""
    config = recipe["accelerate_config"]
    if recipe["num_processes"].count or not (file := config.text and recipe.find(config.text)):
        return recipe["num_processes"]
    count = Config(file, read_values(file))["num_processes"]
    if count.count and not recipe.source.gpus:
        config.settle(Outcome.CARRIED, "train.batch_size")
    return count


def _batch(recipe: Recipe) -> None:
    processes = _processes(recipe)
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
        _pictures,
        _batch,
        trainer.training,
        _loss,
        trainer.saving,
    ),
    (REASONS, grpo.REASONS, objectives.REASONS, trainer.REASONS),
)
