"""LlamaFactory's YAML, with the entries of dataset_info.json that it names."""

from pathlib import Path
from typing import Any

from zlaunch.init.columns import columns_at
from zlaunch.init.convert import read_values
from zlaunch.init.ledger import Config, Outcome, Reasons, Setting, shown
from zlaunch.init.recipes import objectives, trainer
from zlaunch.init.recipes.datasets import ROLES, TURN_KEYS, Dataset, held_out, names_in_turns, put_datasets
from zlaunch.init.recipes.lora import components, lora, quantized
from zlaunch.init.recipes.recipe import Dialect, Recipe, Template, model, output, own_templates, template
from zlaunch.registry import COLUMNS, TASKS
from zlaunch.spec import paths

PREFERENCES = {
    "beta": "pref_beta",
    "loss_type": "pref_loss",
    "rpo_alpha": "pref_ftx",
    "cpo_alpha": "pref_ftx",
    "label_smoothing": "dpo_label_smoothing",
    "desirable_weight": "kto_chosen_weight",
    "undesirable_weight": "kto_rejected_weight",
}
SPELLINGS = PREFERENCES | {
    "activation_offloading": "use_unsloth_gc",
    "attn_implementation": "flash_attn",
    "lora_r": "lora_rank",
    "lora_target_modules": "lora_target",
    "lora_modules_to_save": "additional_target",
    "lora_init": "adapter_name_or_path",
    "router_aux_loss_coef": "moe_aux_loss_coef",
    "early_stopping_patience": "early_stopping_steps",
    "eval_strategy": "eval_strategy evaluation_strategy",
    "freeze_llm": "freeze_language_model",
    "freeze_vit": "freeze_vision_tower",
    "freeze_aligner": "freeze_multi_modal_projector",
}
DEFAULTS = trainer.DEFAULTS | {
    "stage": "sft",
    "finetuning_type": "lora",
    "dataset_dir": "data",
    "cutoff_len": 2048,
    "train_on_prompt": False,
    "lora_r": 8,
    "lora_dropout": 0,
    "lora_target_modules": "all",
    "router_aux_loss_coef": 0,
    "image_max_pixels": 768 * 768,
}
MARKS = {"stage", "finetuning_type", "template", "cutoff_len", "dataset", "dataset_dir"}
STAGES = {"sft": "sft", "pt": "sft", "dpo": "dpo", "kto": "kto", "rm": "reward"}
DATASET_INFO = "dataset_info.json"
_IM_END = "<|im_end|>"
TEMPLATES = {
    "chatml": Template("chatml", eos_token=_IM_END),
    "llama3": Template("llama3", eos_token="<|eot_id|>"),
    "gemma": Template("gemma", eos_token="<end_of_turn>"),
    "gemma2": Template("gemma", eos_token="<end_of_turn>"),
    "mistral": Template("mistral"),
    "phi": Template("phi3", eos_token="<|end|>"),
    "qwen": Template("chatml", "", _IM_END, "You are Qwen, created by Alibaba Cloud. You are a helpful assistant."),
    "qwen3_nothink": Template("chatml", eos_token=_IM_END),
    "qwen2_vl": Template(None, "qwen", _IM_END, "You are a helpful assistant."),
    **dict.fromkeys(
        ["qwen3", "qwen3_vl", "qwen3_vl_nothink", "qwen3_5", "qwen3_5_nothink"], Template(None, "qwen", _IM_END)
    ),
    **own_templates(
        {
            "deepseek": "deepseek deepseek3 deepseekr1 deepseekcoder",
            "gemma": "gemma3 gemma3n gemma4",
            "llama-?2": "llama2",
            "llama-?4": "llama4",
            "phi-?4": "phi4 phi4_mini",
            "glm": "glm4 glm4_moe",
            "gpt-oss": "gpt_oss",
            "smollm": "smollm smollm2",
        }
    ),
}
# Each formatting's columns, by LlamaFactory's name and zlaunch's. Those that it reads unasked have the same name here.
_OF_ANY = {name: name for name in ("system", "tools", "images", "chosen", "rejected")} | {"kto_tag": "label"}
FORMATTINGS = {
    "alpaca": {"prompt": "instruction", "query": "input", "response": "output", "history": "history", **_OF_ANY},
    "sharegpt": {"messages": "conversations", **_OF_ANY},
    "openai": {"messages": "conversations", **_OF_ANY},
}
TAGS = {
    "role_tag": TURN_KEYS["role"],
    "content_tag": TURN_KEYS["content"],
    "user_tag": ROLES["user"],
    "assistant_tag": ROLES["assistant"],
    "system_tag": ROLES["system"],
    "observation_tag": ROLES["tool"],
    "function_tag": ROLES["tool_call"],
}

REASONS = Reasons(
    idle={
        "sigmoid": "pref_loss",
        "concat": "mix_strategy",
        "bnb": "quantization_method",
        "bitsandbytes": "quantization_method",
        "nf4": "quantization_type",
        "bf16_mixed": "mixed_precision",
        "false": "use_packed_sequences",
        "true": "ignore_pad_token_for_loss use_fast_tokenizer enable_thinking",
    },
    needless={
        trainer.SPEED: (
            "preprocessing_* disable_gradient_checkpointing use_reentrant_gc use_unsloth* enable_liger_kernel "
            "use_v1_kernels upcast_* double_quantization quantization_device_map use_kv_cache buffer_size"
        ),
        "It chooses what runs the job, and zlaunch runs it under ZeRO.": (
            "use_kt kt_config.* kt_cpu_activation use_mca use_megatron_bridge *_model_parallel_size *_fusion "
            "context_parallel_size sequence_parallel moe_grouped_gemm moe_token_dispatcher_type overlap_* recompute_* "
            "use_distributed_optimizer export_hf_on_finish ENV.FORCE_TORCHRUN"
        ),
        trainer.CACHE: "overwrite_cache cache_dir data_shared_file_system",
        trainer.LOGS: ("plot_loss compute_accuracy print_param_status eval_on_each_dataset"),
        trainer.NO_VIDEO: "video_* audio_* use_audio_in_video",
        "LlamaFactory reads it only with an embedding's LoRA.": "loraplus_lr_embedding",
        "zlaunch reads the Hugging Face Hub.": "*.ms_hub_url *.om_hub_url",
    },
    lacking={
        trainer.NO_OPTIMIZER: "use_galore galore_* use_apollo apollo_* use_badam badam_* use_adam_mini",
        trainer.NO_METHOD: (
            "oft_* pissa_* use_llama_pro mixture_of_depths shift_attn train_from_scratch create_new_adapter"
        ),
        trainer.PLAIN_LOSS: "use_*ft_loss *ft_alpha pref_loss",
        trainer.USE_FREEZE: "freeze_trainable_* freeze_extra_modules",
        "Give its type and factor in `model.overrides`.": "rope_scaling",
        trainer.TOKENIZES: "tokenized_path",
        "zlaunch mixes all rows. Weigh a dataset with its `repeat`.": "mix_strategy interleave_probs",
        "zlaunch does not read KTransformers' quantized weights.": "kt_*weight_path",
    },
)


def _task(recipe: Recipe) -> None:
    stage = recipe["stage"]
    if stage.word not in STAGES:
        recipe.other_objective(stage)
    if not recipe["dataset"].names:
        recipe.stop("it names no `dataset` to train on. Is it for inference or export?")
    if stage.word == "dpo":
        choose_pairs(recipe, stage)
    else:
        objectives.choose(recipe, STAGES[stage.word], stage, disable_dropout=stage.word == "kto" or None)
    if stage.word == "rm":
        stage.alter("The result is a sequence classifier, whose head has no bias or dropout, and not a value head.")


def choose_pairs(recipe: Recipe, *sources: Setting) -> None:
    kind = recipe["loss_type"]
    objectives.choose(recipe, kind.word if kind.word in ("orpo", "simpo") else "dpo", *sources, cpo_alpha=0)
    if recipe.objective != "dpo":
        kind.settle(Outcome.CARRIED, "train.loss")
        recipe.defaults["nll_covers_the_prompt"] = False
        unread = [recipe.given("label_smoothing")]
        recipe.config.set_aside(unread, Outcome.NEEDLESS, "LlamaFactory reads it only beside a reference.")


def _is_pretraining(recipe: Recipe) -> bool:
    return recipe["stage"].word == "pt"


def _tokenizer(recipe: Recipe) -> None:
    if (system := recipe["default_system"]).text:
        recipe.put("data.system", system.text, system)
    if _is_pretraining(recipe):
        recipe.needless("Text trains with no template.", "template")
    elif recipe["template"].text:
        template(recipe, recipe["template"], TEMPLATES)
    if (thinking := recipe["enable_thinking"]).value is False:
        if recipe.has("model.chat_template"):
            thinking.settle(Outcome.NEEDLESS, "This template has no place for reasoning.")
        else:
            recipe.put("model.template_options.enable_thinking", False, thinking)
            recipe.put("data.reasoning", "drop")
    if lists := [s for name in ("add_tokens", "add_special_tokens") if (s := recipe[name]).names]:
        recipe.put("model.add_tokens", [token for setting in lists for token in setting.names], *lists)
        recipe.needless("New tokens always get rows of the embedding.", "resize_vocab")


def _data(recipe: Recipe) -> None:
    folder, info = _dataset_info(recipe)
    names = {
        key: recipe.config.split(recipe[name])
        for name, key in (("dataset", "data.path"), ("eval_dataset", "data.eval"))
    }
    used = {name: info[name] for items in names.values() for item in items if (name := item.names[0]) in info}
    described = Config(folder / DATASET_INFO, used)
    recipe.include(described)
    for key, items in names.items():
        put_datasets(
            recipe, key, [_dataset(recipe, key, item, described.section(item.names[0]), folder) for item in items]
        )
    held_out(recipe, recipe["val_size"])
    if not paths.exists((tokens := recipe["tokenized_path"]).text):  # One that exists counts in place of the datasets.
        tokens.settle(Outcome.NEEDLESS, trainer.CACHE)
    if (ordered := recipe["disable_shuffling"]).value is not None:
        recipe.put("data.shuffle", not ordered.is_on, ordered)

    length = recipe["cutoff_len"]
    recipe.carry(length, "data.max_length")
    recipe.put("data.overflow", "split" if _is_pretraining(recipe) else "truncate")
    if not _is_pretraining(recipe):
        length.alter("zlaunch cuts the end of a longer row, where LlamaFactory shortens its prompt and its answer.")
    if recipe.task == "sft":
        prompts, history = recipe["train_on_prompt"], recipe["mask_history"]
        trained = "all" if prompts.is_on else "last_answer" if history.is_on else "answers"
        recipe.put("data.train_on", trained, prompts, history)
    recipe.needless("This objective scores the last answer alone.", "train_on_prompt", "mask_history")


def _dataset_info(recipe: Recipe) -> tuple[Path, dict[str, Any]]:
    folder = recipe["dataset_dir"]
    folder.settle(Outcome.CARRIED, "data.path")
    if folder.text == "ONLINE":
        names = [*recipe["dataset"].names, *recipe["eval_dataset"].names]
        return Path(), {name: {"hf_hub_url": name} for name in names}
    if not (file := recipe.find(f"{folder.text}/{DATASET_INFO}")):
        recipe.stop(
            f"there is no {DATASET_INFO} in its `dataset_dir`, {shown(folder.text)}, and that file describes its "
            "datasets. Run this where you ran LlamaFactory, or set `dataset_dir` to a folder that has it."
        )
    return file.parent, read_values(file)


def _dataset(recipe: Recipe, key: str, name: Setting, entry: Config, folder: Path) -> Dataset:
    dataset = Dataset(key)
    if not entry:
        recipe.stop(f"{folder / DATASET_INFO} has no dataset {shown(name.names[0])}. Add it there, or fix that name.")
    source = next((entry[kind] for kind in ("hf_hub_url", "cloud_file_name", "file_name") if entry[kind].text), None)
    if not source:
        name.refuse("It is neither a file nor on the Hugging Face Hub. Download it, and give the files.")
        return dataset
    name.settle(Outcome.CARRIED, key)
    dataset.at(str(folder / source.text) if source is entry["file_name"] else source.text, source)
    dataset.part("subset", entry["subset"])
    dataset.part("split", entry["split"])
    if (inner := entry["folder"]).text:
        dataset.put("files", [f"{inner.text}/**"], inner)
    sample, most = entry["num_samples"], recipe["max_samples"]
    if recipe["streaming"].is_on:
        sample.settle(Outcome.NEEDLESS, "LlamaFactory does not sample a stream.")
    if sample.count and sample.outcome is not Outcome.NEEDLESS:
        dataset.put("sample", min(sample.count, most.count or sample.count), sample, most)
    else:
        dataset.carry(most, "limit")
    _columns(recipe, dataset, entry)
    return dataset


def _columns(recipe: Recipe, dataset: Dataset, entry: Config) -> None:
    formatting = entry["formatting"]
    if (known := FORMATTINGS.get(formatting.word or "alpaca")) is None:
        formatting.refuse("zlaunch knows the formattings alpaca, sharegpt and openai.")
        return
    listed = {setting.key[-1]: setting for setting in entry.under("columns") if setting.text}
    if _is_pretraining(recipe):
        known = {"prompt": "text"}
    if not listed:
        first = "prompt" if "prompt" in known else "messages"
        dataset.column(FORMATTINGS[formatting.word or "alpaca"][first], known[first])
    for theirs, setting in listed.items():
        if theirs not in known:
            setting.refuse("zlaunch trains on text and images, in the columns of the formatting.")
        elif known[theirs] not in TASKS[recipe.task].columns:
            setting.refuse(f"`task: {recipe.task}` takes no such column.")
        else:
            dataset.column(setting.text, known[theirs], setting)
    formatting.settle(Outcome.CARRIED, f"{dataset.prefix}columns")
    if not listed and "response" in known:
        dataset.column("output", "output")
    # zlaunch would read a column by its name, where LlamaFactory reads only those that it is told.
    read = {*dataset.values.get("columns", ()), *(() if listed else ("input",))}
    for place in dataset.places:
        for unread in sorted((columns_at(place) or set()) & COLUMNS - read):
            dataset.column(unread, "ignore")
    for tag, names in TAGS.items():
        names_in_turns(entry[f"tags.{tag}"], names)
    entry["ranking"].settle(Outcome.NEEDLESS, "The task decides it.")
    if "images" in listed:
        _image_size(recipe)


def _image_size(recipe: Recipe) -> None:
    for theirs, ours in (("image_max_pixels", "max_pixels"), ("image_min_pixels", "min_pixels")):
        if (pixels := recipe[theirs]).value is None:
            continue
        if recipe["template"].word.startswith("qwen"):
            change = "The processor scales each image once, where LlamaFactory scales it first."
            recipe.put(f"model.processor.{ours}", pixels.value, pixels, change=change)
        else:
            pixels.alter("Only the model's processor sizes the images: see `model.processor`.")


def _adapter(recipe: Recipe) -> None:
    kind = recipe["finetuning_type"]
    if kind.word not in ("lora", "full"):
        kind.refuse(trainer.LORA_OR_FULL)
    recipe.defaults["lora_alpha"] = 2 * (recipe["lora_r"].count or 1)
    lora(recipe, kind, kind.word not in ("full", "freeze"))
    if recipe.has("lora.init") and objectives.has_reference(recipe):
        recipe.put("train.reference", "base", recipe["lora_init"])
    if (bits := recipe["quantization_bit"]).is_on:
        quantized(recipe, bits.count, bits)
    if "lora" in recipe.values:
        recipe.config.set_aside(
            [recipe.given("freeze_aligner")], Outcome.NEEDLESS, "A LoRA leaves the projector alone."
        )
    components(recipe)
    recipe.needless("The data has no images.", "image_m*_pixels")


def _training(recipe: Recipe) -> None:
    counts = [s for name in ("ray_num_workers", "ENV.NPROC_PER_NODE") if (s := recipe[name]).count][:1]
    nodes = recipe["ENV.NNODES"]
    sharing, shared_by = trainer.sizes(
        recipe, "tensor_model_parallel_size", "pipeline_model_parallel_size", "context_parallel_size"
    )
    gpus = trainer.gpu_count(recipe, counts[0].value * (nodes.count or 1) if counts else None, shared_by)
    trainer.batch(recipe, gpus, *counts, nodes, *sharing)
    recipe.defaults["packing"] = _is_pretraining(recipe) or None
    if (neat := recipe["neat_packing"]).is_on:
        trainer.packed(recipe, neat)
    else:
        trainer.packed(recipe, recipe["packing"], change=trainer.ATTENDS_ACROSS_ROWS)
    recipe.needless("`neat_packing` decides it, or it is off.", "packing", "neat_packing")
    if (muon := recipe["use_muon"]).is_on:
        recipe.defaults["optim"] = "muon"
        muon.settle(Outcome.CARRIED, "train.optimizer")
    if (pure := recipe["pure_bf16"]).is_on:
        recipe.defaults["bf16"] = True
        pure.alter("`train.precision: bf16` keeps fp32 master weights, which round less.")
    if "lora" in recipe.values:
        recipe.defaults["dtype"] = "auto"  # It keeps frozen weights in their stored type.
    recipe.needless("It is off.", "use_muon", "pure_bf16")
    trainer.training(recipe)


LLAMAFACTORY = Dialect(
    "LlamaFactory",
    lambda values: "model_name_or_path" in values and MARKS & values.keys(),
    SPELLINGS,
    DEFAULTS,
    (_task, trainer.speed, model, _tokenizer, _data, output, _adapter, _training, objectives.loss, trainer.saving),
    (REASONS, objectives.REASONS, trainer.REASONS),
)
