"""ms-swift's YAML, and scripts that run `swift sft`, `swift pt` or `swift rlhf`."""

import math
import re
from typing import Any

from zlaunch.init.columns import columns_at
from zlaunch.init.convert import read_text
from zlaunch.init.ledger import Outcome, Reasons, Setting
from zlaunch.init.recipes import grpo, objectives, rewards, trainer
from zlaunch.init.recipes.datasets import Dataset, held_out, put_datasets
from zlaunch.init.recipes.lora import components, lora, quantized, whole_match
from zlaunch.init.recipes.modelscope import MIRRORS, SELF_COGNITION, model_on_the_hub
from zlaunch.init.recipes.recipe import Dialect, Recipe, Template, model, output, template
from zlaunch.spec import paths

SPELLINGS = {
    "context_parallel_size": "sequence_parallel_size",
    "model_name_or_path": "model",
    "attn_implementation": "attn_impl",
    "dtype": "torch_dtype",
    "tuner_type": "tuner_type train_type",
    "lora_r": "lora_rank",
    "lora_target_modules": "target_modules",
    "lora_target_parameters": "target_parameters",
    "lora_modules_to_save": "modules_to_save",
    "lora_init": "adapters",
    "loraplus_lr_ratio": "lorap_lr_ratio",
    "early_stopping_patience": "early_stop_interval",
    "teacher_model_name_or_path": "teacher_model",
    "mask_truncated_completions": "overlong_filter",
    "shuffle_dataset": "dataset_shuffle",
    "use_hf": "use_hf ENV.USE_HF",
    "max_pixels": "max_pixels ENV.MAX_PIXELS model_kwargs.max_pixels",
}
DEFAULTS = trainer.DEFAULTS | {
    "per_device_train_batch_size": 1,
    "gradient_accumulation_steps": None,
    "lr_scheduler_type": "cosine",
    "weight_decay": 0.1,
    "adam_beta2": 0.95,
    "dtype": "auto",
    "tuner_type": "lora",
    "truncation_strategy": "delete",
    "loss_scale": "default",
    "template": "the model's",
    "lora_r": 8,
    "lora_alpha": 32,
    "lora_dropout": 0.05,
    "lora_target_modules": "all-linear",
    "router_aux_loss_coef": 0,
}
LEARNING_RATES = {"full": 1e-5, "lora": 1e-4}
DEFAULT_BATCH = 16  # It accumulates up to this many rows, unless told.
TASKS = {"": "sft", "causal_lm": "sft", "seq_cls": "classify"}
# The trainer of each `rlhf_type`, and the defaults in which ms-swift differs from today's TRL.
RLHF: dict[str, tuple[str, dict[str, Any]]] = {
    "dpo": ("dpo", {}),
    "orpo": ("orpo", {"nll_covers_the_prompt": False, "loss_scale": "default"}),
    "simpo": ("simpo", {"beta": 2, "simpo_gamma": 1}),
    "kto": ("kto", {}),
    "rm": ("reward", {}),
    "gkd": (
        "gkd",
        {
            "max_new_tokens": None,
            "max_completion_length": 512,
            "temperature_softens_the_loss": True,
        },
    ),
    "grpo": (
        "grpo",
        {
            "beta": 0.04,
            "loss_type": "grpo",
            "temperature": 0.9,
            "use_bias_correction_kl": False,
            "truncation_strategy": "left",
        },
    ),
}
OVERFLOW = {"delete": "drop", "right": "truncate", "split": "split"}
TRAINED = {"default": "answers", "last_round": "last_answer", "all": "all"}
COLUMNS = {"query": "prompt", "response": "completion", "_": "ignore"}
PAIR_COLUMNS = COLUMNS | {"response": "chosen", "rejected_response": "rejected"}
PROMPT_COLUMNS = COLUMNS | {"solution": "completion"}  # Rewards get that column as `solution`.
QUESTIONS = {"query", "prompt", "input", "instruction", "question", "problem"}
ANSWERS = {"messages", "conversations", "response", "answer", "output", "completion", "label"}
NOT_HERE = "That file is not here. Run this where you ran ms-swift."
HELPFUL = "You are a helpful assistant."
TEMPLATES = {
    "chatml": Template("chatml"),
    "llama3": Template("llama3"),
    "gemma": Template("gemma"),
    "qwen": Template("chatml", system=HELPFUL),
    "qwen2_5": Template("chatml", system=f"You are Qwen, created by Alibaba Cloud. {HELPFUL}"),
    **dict.fromkeys(["qwen2_vl", "qwen2_5_vl"], Template(family="qwen", system=HELPFUL)),
    **dict.fromkeys(["qwen3", "qwen3_vl"], Template(family="qwen")),
}
QWEN3_PIXELS = 32 * 32  # in one token of an image
DATASET = re.compile(r"(?:(?P<hub>hf|ms)::)?(?P<name>.+?)(?::(?P<subsets>[^:#]+))?(?:#(?P<rows>[0-9]{1,9}))?", re.I)

REASONS = Reasons(
    idle={
        "true": "add_non_thinking_prefix dataset_shuffle train_dataloader_shuffle init_weights",
        "none": "lora_bias",
        "peft": "tuner_backend",
        "unsloth": "tuner_backend",
        "bnb": "quant_method",
        "single_label_classification": "problem_type",
    },
    needless={
        trainer.SPEED: (
            "vit_gradient_checkpointing* lazy_tokenize use_logits_to_keep experts_impl packing_num_proc lora_dtype "
            "zero_hpz_partition_size ENV.CELOSS_PARALLEL_SIZE ENV.MULTI_STREAM_MEMORY_REUSE shuffle_buffer_size "
            "ENV.USE_MCORE_GDN ENV.VLLM_*"
        ),
        trainer.SPREADS: "device_groups.*",
        "It is the script's own variable, or says where programs are.": "ENV.*[a-z]* ENV.PYTHONPATH",
        trainer.CACHE: "load_from_cache_file download_mode",
        "The model's own files decide it.": "model_type check_model",
        "The labels come from the data.": "num_labels",
        trainer.NO_VIDEO: "ENV.VIDEO_* ENV.FPS* ENV.*AUDIO*",
        trainer.RUN_FOLDER: "add_version create_checkpoint_symlink",
        trainer.LOGS: ("acc_strategy eval_use_evalscope eval_dataset* eval_limit enable_channel_loss"),
        "ms-swift reads it only with its self-cognition dataset.": "model_name model_author",
    },
    lacking={
        trainer.TOKENIZES: "cached_*dataset",
        trainer.NO_OPTIMIZER: "optimizer use_galore galore_*",
        trainer.NO_METHOD: "lisa_* llamapro_* reft_* lora_ga_* init_weights tuner_backend lora_bias",
        "zlaunch quantizes as bitsandbytes does.": "quant_method hqq_*",
        "A run's length is in steps or in epochs, and not the shorter of the two.": "max_epochs",
        trainer.PLAIN_LOSS: "loss_type enable_dft_loss",
        "zlaunch's classifier has one label for each row.": "problem_type",
        "All weights train at one rate.": "vit_lr aligner_lr",
        "Tools are written as the model's own template writes them.": "agent_template",
        "zlaunch runs none of ms-swift's plugins.": "external_plugins custom_*",
        "Give its type and factor in `model.overrides`.": "rope_scaling max_model_len",
        "Give the image's size in `model.processor`.": "ENV.IMAGE_* *max_pixels ENV.MAX_PIXELS",
        trainer.USE_FREEZE: "freeze_parameters* trainable_parameters*",
    },
)


def task(recipe: Recipe) -> None:
    kind, method = recipe["task_type"], recipe["rlhf_type"]
    if kind.word not in TASKS:
        recipe.other_objective(kind)
    if method.word == "cpo" and recipe["loss_type"].word == "simpo":
        objectives.choose(recipe, "simpo", kind, method, simpo_gamma=1, loss_scale="last_round")
    elif method.word and method.word not in RLHF:
        recipe.other_objective(method)
    elif method.word or recipe.verb == "rlhf":
        objective, defaults = RLHF[method.word or "dpo"]
        objectives.choose(recipe, objective, kind, method, **{"loss_scale": "last_round"} | defaults)
    else:
        objectives.choose(recipe, TASKS[kind.word], kind)
    if recipe.verb == "pt":
        recipe.defaults |= {"loss_scale": "all", "use_chat_template": False}
    model(recipe)
    if _on_the_hub(recipe, recipe["model_name_or_path"], "model.path") and recipe.has("model.revision"):
        recipe["model_revision"].refuse("It is a revision on ModelScope. Check `model.revision`.")
    recipe.needless("zlaunch reads the Hugging Face Hub.", "use_hf")


def _is_on_modelscope(recipe: Recipe, name: str) -> bool:
    return not recipe["use_hf"].is_on and paths.is_hub_id(name)


def _on_the_hub(recipe: Recipe, name: Setting, key: str) -> bool:
    """Gives a model of ModelScope its name on the Hugging Face Hub, and says whether it is one."""
    if not _is_on_modelscope(recipe, name.text):
        return False
    if there := model_on_the_hub(name.text):
        recipe.put(key, there, name, change=f"`{key}` is on the Hugging Face Hub, not on ModelScope.")
    else:
        name.refuse(f"It is a name on ModelScope. Set `{key}` to its name on the Hugging Face Hub.")
    return True


def loss(recipe: Recipe) -> None:
    objectives.loss(recipe)
    grpo.grpo(recipe)
    if recipe.task == "distill":
        _on_the_hub(recipe, recipe["teacher_model_name_or_path"], "distill.teacher")
    if recipe.task == "grpo":
        models = (recipe["reward_model"], _reward_model)
        rewards.put_rewards(recipe, (recipe["reward_funcs"], rewards.of_swift), models)


def _reward_model(recipe: Recipe, name: str, source: Setting) -> dict[str, Any] | None:
    there = model_on_the_hub(name) if _is_on_modelscope(recipe, name) else name
    if not there:
        source.refuse("It is a name on ModelScope. Add its name on the Hugging Face Hub to `grpo.rewards`.")
    return rewards.model(recipe, there, source) if there else None


def _lines_or_names(recipe: Recipe, setting: Setting) -> list[str]:
    """The tokens that a setting lists, itself or in .txt files."""
    tokens = []
    for name in setting.names:
        if not name.endswith(".txt"):
            tokens.append(name)
        elif file := recipe.find(name):
            tokens += read_text(file).split()
        else:
            setting.refuse(NOT_HERE)
    return tokens


def tokenizer(recipe: Recipe) -> None:
    if tokens := _lines_or_names(recipe, recipe["new_special_tokens"]):
        recipe.put("model.add_tokens", tokens, recipe["new_special_tokens"])
    if (system := recipe["system"]).text.endswith(".txt"):
        if file := recipe.find(system.text):
            recipe.put("data.system", read_text(file), system)
        else:
            system.refuse(NOT_HERE)
    elif system.text:
        recipe.put("data.system", system.text, system)
    elif system.written == "":
        system.alter("If the template has a system prompt of its own, ms-swift leaves it out, and zlaunch does not.")
    if "qwen" in recipe["model_name_or_path"].word:
        recipe.carry(recipe["max_pixels"], "model.processor.max_pixels")
    if (image := recipe["ENV.IMAGE_MAX_TOKEN_NUM"]).count and "qwen3" in recipe["model_name_or_path"].word:
        recipe.put("model.processor.max_pixels", image.count * QWEN3_PIXELS, image)
    if (thinking := recipe["enable_thinking"]).value is not None:
        recipe.put("model.template_options.enable_thinking", thinking.is_on, thinking)
    uses_template = recipe["use_chat_template"]
    if recipe.task == "classify":
        if uses_template.value is not False:
            recipe["template"].alter("zlaunch's classifier reads the text with no chat template.")
        uses_template.settle(Outcome.NEEDLESS, "A classifier reads the text as it is.")
    elif uses_template.value is False:
        recipe.put("data.template", False, uses_template)
    elif recipe.given("template").text:
        template(recipe, recipe["template"], TEMPLATES)
    else:
        recipe["template"].alter("The model's own template stands for ms-swift's. `zlaunch data` shows the text.")
    if recipe.task not in ("classify", "reward", "grpo") and "qwen3" in recipe["model_name_or_path"].word:
        recipe.notes.append(
            "If this model may think, ms-swift leaves empty reasoning out of the loss. zlaunch does so only with "
            "`model.template_options: {enable_thinking: false}`."
        )
    uses_template.settle(Outcome.NEEDLESS, "zlaunch does the same.")


def data(recipe: Recipe) -> None:
    for name, key in (("dataset", "data.path"), ("val_dataset", "data.eval")):
        put_datasets(recipe, key, [_dataset(recipe, key, item) for item in recipe.config.split(recipe[name])])
    if (cached := recipe["cached_dataset"]).names and not recipe.has("data.path"):
        recipe.stop(
            f"`{cached.name}` holds tokens, and zlaunch needs the rows. Give the `dataset` that it was made of."
        )
    recipe.defaults["eval_steps"] = recipe["save_steps"].value
    recipe.defaults["eval_strategy"] = recipe["save_strategy"].value
    if recipe["eval_strategy"].word == "false":
        recipe.needless("With no evaluation, ms-swift holds no rows out.", "split_dataset_ratio")
    else:
        held_out(recipe, recipe["split_dataset_ratio"])
    _length(recipe, recipe["max_length"], recipe["truncation_strategy"])
    _trained_tokens(recipe, recipe["loss_scale"])


def _length(recipe: Recipe, length: Setting, cut: Setting) -> None:
    if recipe.task != "grpo":
        recipe.carry(length, "data.max_length")
        if cut.word in OVERFLOW:
            recipe.put("data.overflow", OVERFLOW[cut.word], cut)
        else:
            cut.refuse("zlaunch cuts the end of a row.")
    elif length.count and cut.word == "delete":  # In GRPO it limits the prompt, and zlaunch's the completion too.
        recipe.put("data.max_length", length.count + (recipe["max_completion_length"].count or 0), length, cut)
    else:
        if length.count:
            length.alter("Prompts are read whole, where ms-swift cuts the start of a longer one off.")
        recipe.given("truncation_strategy").settle(Outcome.NEEDLESS, "zlaunch never cuts a prompt.")


def _trained_tokens(recipe: Recipe, scale: Setting) -> None:
    parts = scale.word.split("+")
    if recipe.task in ("sft", "distill"):
        recipe.put("data.train_on", next((TRAINED[part] for part in parts if part in TRAINED), "answers"), scale)
    elif recipe.task in ("dpo", "kto") and {"default", "all"} & set(parts):
        scale.alter("zlaunch scores a chat's last answer alone, and ms-swift what comes before it too.")
    if "ignore_empty_think" in parts:
        change = "With thinking off, the empty reasoning is part of the prompt. Rows that have some are refused."
        recipe.put("model.template_options.enable_thinking", False, scale, change=change)
    if set(parts) - {*TRAINED, "ignore_empty_think"}:
        scale.refuse("zlaunch gives every trained token the same weight.")
    if scale in recipe.config.settings:
        scale.settle(Outcome.NEEDLESS, "The task decides which tokens count.")


def _dataset(recipe: Recipe, key: str, item: Setting) -> Dataset:
    dataset = Dataset(key)
    written = item.names[0]
    parts = DATASET.fullmatch(written)
    if paths.exists(written) or not parts:
        dataset.at(written, item)
    else:
        _locate(recipe, dataset, item, parts)
    renaming = {"dpo": PAIR_COLUMNS, "reward": PAIR_COLUMNS, "grpo": PROMPT_COLUMNS}.get(recipe.task, COLUMNS)
    for setting in recipe.config.under("columns"):
        if len(setting.key) == 2:
            dataset.column(setting.key[1], renaming.get(setting.text, setting.text), setting)
    # Beside a question, `text` is the answer to ms-swift, and a document to zlaunch.
    is_unmapped = dataset.places and "columns" not in dataset.values
    columns = (columns_at(dataset.places[0]) if is_unmapped else None) or set()
    if "text" in columns and len(asked := columns & QUESTIONS) == 1 and not columns & ANSWERS:
        dataset.column(asked.pop(), "prompt")
        dataset.column("text", "completion")
    return dataset


def _locate(recipe: Recipe, dataset: Dataset, item: Setting, parts: re.Match[str]) -> None:
    name, subsets = parts["name"], parts["subsets"]
    is_on_hub = (parts["hub"] or ("hf" if recipe["use_hf"].is_on else "ms")).lower() == "hf"
    mirror = next((row for theirs, row in MIRRORS.items() if name in (theirs, row.path)), None)
    if mirror and not paths.exists(name):
        dataset.at(
            mirror.path, item, f"It is read from the Hugging Face Hub, as {mirror.path}. {mirror.change}".strip()
        )
        for key, value in mirror.settings.items():
            dataset.put(key, value, item)
    else:
        dataset.at(name, item)
        if paths.is_hub_id(name) and not is_on_hub:
            item.refuse("It is on ModelScope. Give its files, or its name on the Hugging Face Hub, in `data.path`.")
        elif paths.is_hub_id(name):
            item.alter("If ms-swift prepares this dataset in a way of its own, zlaunch does not.")
    if SELF_COGNITION in dataset.places:
        _identity(recipe, dataset)
    if subsets and (subsets == "all" or SELF_COGNITION in dataset.places):
        item.refuse("ms-swift makes this subset itself. An entry of `data.path` takes one that the dataset defines.")
    elif subsets:
        dataset.subsets = [subset.strip() for subset in subsets.split("/")]
    if parts["rows"] and len(dataset.subsets) > 1:
        item.refuse("Each subset is an entry of its own. Share the rows out among their `sample`.")
    if parts["rows"] and recipe["streaming"].is_on:
        dataset.put("limit", int(parts["rows"]), item)
    elif parts["rows"] and dataset.prefix.startswith("data.eval"):
        dataset.put("limit", int(parts["rows"]), item, change="These are its first rows, not random ones.")
    elif parts["rows"]:
        dataset.put("sample", int(parts["rows"]), item)


def _identity(recipe: Recipe, dataset: Dataset) -> None:
    for key, placeholder in (("model_name", "{{NAME}}"), ("model_author", "{{AUTHOR}}")):
        setting = recipe[key]
        names = setting.names if isinstance(setting.value, list) else [setting.text]
        if len(set(names)) > 1:
            setting.refuse("`replace` has one text for rows in any language, and takes the last.")
        if setting.text:
            dataset.put("replace", dataset.values.get("replace", {}) | {placeholder: names[-1]}, setting)


def adapter(recipe: Recipe) -> None:
    kind = recipe["tuner_type"]
    if kind.word not in LEARNING_RATES:
        kind.refuse(trainer.LORA_OR_FULL)
    recipe.defaults["learning_rate"] = LEARNING_RATES.get(kind.word, LEARNING_RATES["lora"])
    lora(recipe, kind, kind.word != "full")
    if (pattern := recipe["target_regex"]).text and recipe.has("lora.targets"):
        recipe.put("lora.targets", [whole_match(pattern.text)], pattern)
        recipe["lora_target_modules"].alter("`target_regex` counts in its place.")
    for setting in (recipe.given("lora_target_modules"), recipe["lora_modules_to_save"]):
        if {"all-embedding", "all-norm", "all-router"} & set(setting.names):
            setting.refuse("Give those layers by their names in the model.")
    if recipe.has("lora.init") and objectives.has_reference(recipe):
        same = recipe["ref_adapters"].names == recipe["lora_init"].names
        recipe.put("train.reference", "init" if same else "base", *([recipe["ref_adapters"]] if same else []))
    if (bits := recipe["quant_bits"]).is_on:
        quantized(recipe, bits.count, bits)
    components(recipe)


def _batch(recipe: Recipe) -> None:
    each, nodes, processes = (recipe[f"ENV.{name}"] for name in ("NPROC_PER_NODE", "NNODES", "NUM_PROCESSES"))
    # GRPO accumulates more passes where GPUs share a row, so that its batch stays that of all GPUs.
    splits_rows = [] if recipe.task == "grpo" else ["sequence_parallel_size"]
    sharing, shared_by = trainer.sizes(recipe, *splits_rows, "deepspeed_autotp_size")
    counts = [setting for setting in (each, nodes, processes) if setting.text]
    if not all(setting.count for setting in counts):
        stated = None
    elif counts:
        stated = processes.count or (each.count or 1) * (nodes.count or 1)
    else:  # The command starts one process, however many GPUs it sees.
        stated = 1 if recipe.verb else None
    gpus = trainer.gpu_count(recipe, stated, shared_by)
    rows = recipe["per_device_train_batch_size"].count or 1
    passes = 1 if recipe.task == "grpo" else math.ceil(DEFAULT_BATCH / rows / gpus / shared_by)
    recipe.defaults["gradient_accumulation_steps"] = passes
    trainer.batch(recipe, gpus, *counts, *sharing)
    if not stated and not recipe.source.gpus:
        for setting in counts:
            setting.alter("The script leaves the number of GPUs open. Give it as --gpus.")
    packing(recipe)


def packing(recipe: Recipe) -> None:
    length = recipe["packing_length"]
    trainer.packed(recipe, recipe["packing"], length.count)
    if recipe.has("train.batch_tokens"):
        length.settle(Outcome.CARRIED, "train.batch_tokens")
    recipe.needless("It chooses which rows share a sequence, or packing is off.", "packing_length", "packing_strategy")


def _training(recipe: Recipe) -> None:
    if (optimizer := recipe["optimizer"]).word == "muon":
        recipe.defaults["optim"] = "muon"
        optimizer.settle(Outcome.CARRIED, "train.optimizer")
    trainer.training(recipe)
    _frozen(recipe, recipe["freeze_parameters"], recipe["freeze_parameters_regex"])


def _frozen(recipe: Recipe, starts: Setting, pattern: Setting) -> None:
    entries = [f"re:^{re.escape(start)}" for start in starts.names] + ([f"re:{pattern.text}"] if pattern.text else [])
    if "lora" in recipe.values:
        recipe.needless("ms-swift reads it only in a full fine-tune.", "freeze_parameters*")
    elif entries:
        recipe.put("train.freeze", entries, *(setting for setting in (starts, pattern) if setting.text))


def is_swifts(values: dict[str, Any]) -> bool:
    return "model" in values and bool({"dataset", "cached_dataset"} & values.keys())


SWIFT = Dialect(
    "ms-swift",
    is_swifts,
    SPELLINGS,
    DEFAULTS,
    (task, trainer.speed, tokenizer, data, output, adapter, _batch, _training, loss, trainer.saving),
    (REASONS, grpo.REASONS, objectives.REASONS, trainer.REASONS),
)
