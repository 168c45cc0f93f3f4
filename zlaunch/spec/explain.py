"""Turns pydantic's errors into sentences that name the key and the fix, also for a key from another tool."""

import difflib
import json
from collections.abc import Iterator
from functools import cache
from typing import Any

from pydantic import ValidationError

from zlaunch.registry import TASKS
from zlaunch.spec.document import BLANK, Key, dotted
from zlaunch.spec.schema import DatasetSpec, PromptSpec, RewardSpec, Section, Spec

Schema = dict[str, Any]

# The lists whose entries are a text, or a section with settings of its own.
ENTRY_LISTS: dict[Key, type[Section]] = {
    ("grpo", "rewards"): RewardSpec,
    ("data", "path"): DatasetSpec,
    ("data", "eval"): DatasetSpec,
    ("eval", "prompts"): PromptSpec,
}

_KINDS = {
    "integer": "a whole number",
    "number": "a number",
    "string": "text",
    "boolean": "true or false",
    "array": "a list of texts",
    "object": "a section of `key: value` lines",
}
# These keys take forms that their schemas would describe badly.
_FORMS = {
    "data.path": "a path or hub id, or a list of them. An entry of the list may be a section with a `path`",
    "data.eval": "a share (above 0 and below 1), a number of rows, a path, a split, or a list as in `data.path`",
    "data.resolution": "the side of a square in pixels, from 1 to 8192, or a list of up to 16 such as [512, 768]",
    "model.variant": "a word such as fp16",
    "eval.prompts": "a list of texts. If a number is meant as text, put it in quotes",
    "eval.size": "a width and a height, such as 832x1216",
    "train.betas": "two numbers, each at least 0 and below 1, such as [0.9, 0.95]",
    "checkpoint.every": "a number of steps such as 500, a time such as 90s, 15m or 2h, epoch, 0.5 epochs, or never",
    "eval.every": "a number of steps such as 500, epoch, 0.5 epochs, or auto",
}
_BOUNDS = {"minimum": "at least", "exclusiveMinimum": "above", "maximum": "at most", "exclusiveMaximum": "below"}

# Other trainers' names for our keys.
_RENAMED = {
    "model": "base_model model_name_or_path pretrained_model_name_or_path name_or_path model_name",
    "model.revision": "model_revision revision_of_model",
    "model.attention": "attn_implementation flash_attention flash_attn sdp_attention",
    "model.chat_template": "template chat_template_jinja chat_template_path",
    "model.add_tokens": "tokens new_special_tokens add_special_tokens additional_special_tokens",
    "model.quantize": "load_in_4bit load_in_8bit quantization_bit quant_bits fp8_base qtype base_model_precision",
    "model.overrides": "overrides_of_model_config model_config rope_scaling",
    "model.processor": "image_max_pixels max_pixels min_pixels",
    "data": (
        "datasets dataset dataset_name dataset_path train_file data_files train_data_dir instance_data_dir "
        "data_backend_config folder_path image_dir"
    ),
    "data.subset": "dataset_config dataset_config_name",
    "data.limit": "max_samples max_train_samples",
    "data.split": "dataset_train_split train_split",
    "data.columns": "dataset_text_field field_messages image_column video_column caption_column",
    "data.max_length": "sequence_len cutoff_len max_seq_length max_sequence_length model_max_length block_size",
    "model.template_options": "chat_template_kwargs enable_thinking",
    "data.overflow": "excess_length_strategy truncation_strategy",
    "data.system": "default_system default_system_message system_prompt",
    "data.eval": "val_set_size val_size split_dataset_ratio eval_dataset test_datasets validation_file",
    "data.resolution": "image_size",
    "data.frames": "num_frames target_frames frame_buckets video_length",
    "data.fps": "frame_rate target_fps",
    "data.buckets": "enable_bucket",
    "data.flip": "random_flip flip_aug flip_x",
    "data.caption_dropout": "caption_dropout_rate proportion_empty_prompts caption_dropout_probability",
    "data.prompt": "instance_prompt class_tokens default_caption",
    "data.prior": "with_prior_preservation",
    "data.prior.path": "class_data_dir reg_data_dir",
    "data.prior.prompt": "class_prompt",
    "data.prior.count": "num_class_images",
    "data.prior.weight": "prior_loss_weight",
    "data.cache": "cache_latents cache_text_encoder_outputs cache_latents_to_disk",
    "output": "output_dir output_path training_folder",
    "lora.method": "use_dora peft_use_dora lora_type network_module",
    "lora.rslora": "use_rslora peft_use_rslora",
    "lora.plus_ratio": "loraplus_lr_ratio lorap_lr_ratio",
    "lora.rank": "lora_r lora_rank r network_dim linear_dim",
    "lora.alpha": "lora_alpha network_alpha linear_alpha",
    "lora.dropout": "lora_dropout network_dropout",
    "lora.targets": "lora_target_modules lora_target target_modules lora_layers lora_target_linear",
    "lora.also_train": "modules_to_save lora_modules_to_save additional_target",
    "lora.init": "adapter_name_or_path lora_model_dir network_weights init_lora",
    "train.learning_rate": "lr unet_lr text_encoder_lr",
    "train.packing": "sample_packing neat_packing padding_free",
    "train.liger": "use_liger use_liger_kernel enable_liger_kernel",
    "train.compile": "torch_compile",
    "train.tiled_mlp": "use_tiled_mlp",
    "zero.sequence_parallel": "sequence_parallel_size sequence_parallel_degree context_parallel_size cp_size sp_size",
    "zero.offload_activations": "activation_offloading cpu_checkpointing cpu_offload_checkpointing",
    "train.epochs": "num_epochs num_train_epochs max_train_epochs",
    "train.steps": "max_steps max_train_steps",
    "train.schedule": "lr_scheduler lr_scheduler_type scheduler",
    "train.warmup_steps": "lr_warmup_steps",
    "train.min_lr_ratio": "cosine_min_lr_ratio min_lr_rate min_lr",
    "train.betas": "adam_beta1 adam_beta2",
    "train.epsilon": "adam_epsilon eps",
    "train.freeze": "unfrozen_parameters freeze_parameters freeze_parameters_regex",
    "train.optimizer": "optim optimizer_type",
    "train.weight_decay": "adam_weight_decay",
    "train.max_grad_norm": "gradient_clipping",
    "train.precision": "bf16 fp16 bfloat16 tf32 mixed_precision torch_dtype",
    "train.gradient_checkpointing": "use_gradient_checkpointing activation_checkpointing",
    "train.components": "train_text_encoder network_train_unet_only freeze_vision_tower freeze_vit freeze_aligner",
    "train.beta": "rl_beta pref_beta dpo_beta orpo_alpha",
    "train.loss": "pref_loss dpo_loss_type",
    "train.margin": "simpo_gamma gamma_beta_ratio",
    "train.sft_weight": "rpo_alpha cpo_alpha pref_ftx",
    "train.label_smoothing": "dpo_label_smoothing",
    "train.desirable_weight": "kto_desirable_weight kto_chosen_weight",
    "train.undesirable_weight": "kto_undesirable_weight kto_rejected_weight",
    "train.center_rewards": "center_rewards_coefficient",
    "grpo.rewards": "reward_funcs reward_functions reward_model_name_or_path",
    "grpo.generations": "num_generations group_size",
    "grpo.mask_truncated": "mask_truncated_completions overlong_filter",
    "distill.teacher": "teacher_model teacher_model_name_or_path",
    "distill.revision": "teacher_model_revision",
    "distill.temperature": "kd_temperature",
    "distill.kl": "kd_beta",
    "distill.kl_weight": "kd_alpha",
    "distill.ce_weight": "kd_ce_alpha sft_alpha",
    "distill.on_policy": "lmbda",
    "train.ema": "use_ema ema_decay",
    "train.snr_gamma": "min_snr_gamma",
    "train.timestep_sampling": "weighting_scheme timestep_type",
    "train.timestep_shift": "discrete_flow_shift flow_schedule_shift training_shift",
    "zero.stage": "zero_stage",
    "zero.offload": "offload_optimizer offload_param offload_optimizer_device offload_param_device cpu_offload",
    "zero.deepspeed": "deepspeed_config deepspeed_config_file",
    "launch.processes": "num_processes nproc_per_node num_gpus gpus",
    "launch.timeout": "ddp_timeout",
    "launch.nodes": "num_machines nnodes num_nodes",
    "launch.node_rank": "machine_rank",
    "launch.address": "main_process_ip main_process_port master_addr master_port rdzv_endpoint",
    "report_to": "log_with",
    "checkpoint.every": (
        "save_steps checkpointing_steps save_every_n_steps save_strategy saves_per_epoch save_every save_every_n_epochs"
    ),
    "checkpoint.keep": "save_total_limit checkpoints_total_limit max_step_saves_to_keep",
    "eval.every": "eval_steps eval_strategy evals_per_epoch validation_steps sample_every_n_steps sample_every",
    "eval.patience": "early_stopping_patience early_stopping_steps",
    "export.select": "load_best_model_at_end",
    "hub.repo": "hub_model_id push_to_hub",
    "hub.private": "hub_private_repo",
    "eval.prompts": "validation_prompt sample_prompts",
    "eval.inference_steps": "num_inference_steps sample_steps validation_num_inference_steps",
    "eval.guidance": "guidance_scale validation_guidance",
    "model.parts": "vae vae_path ae clip_l clip_g t5xxl pretrained_vae_model_name_or_path",
    "model.quantize_encoders": "quantize_te",
    "model.training_adapter": "assistant_lora_path",
    "data.trigger": "trigger_word",
    "data.shuffle_tags": "shuffle_caption shuffle_tokens",
    "data.keep_tags": "keep_tokens",
    "data.tag_dropout": "caption_tag_dropout_rate token_dropout_rate",
    "data.masks": "masked_loss alpha_mask mask_path",
    "data.unmasked_weight": "mask_min_value",
    "lora.factor": "lokr_factor",
    "lora.conv_rank": "conv_dim conv",
    "train.logit_std": "sigmoid_scale flow_sigmoid_scale",
    "train.guidance": "flux_guidance_value bypass_guidance_embedding",
    "train.max_grad_value": "grad_clip_method",
    "eval.negative": "neg negative_prompt validation_negative_prompt",
    "eval.size": "validation_resolution",
}
ONE_UPDATE = "Remove it: each step samples its own completions and makes one update, so nothing is clipped."
_EXPLAINED = {
    "Did you mean `train.batch_size`? It counts a step's rows over all GPUs; `train.micro_batch_size` caps the rows "
    "that one GPU takes at once.": "per_device_train_batch_size train_batch_size train_micro_batch_size_per_gpu",
    "Did you mean `train.batch_size`? Set it to GPUs x rows per GPU x accumulation steps, and the accumulation is "
    "derived; `train.micro_batch_size` caps the rows that one GPU takes at once.": "gradient_accumulation_steps",
    "Did you mean `lora`? Write `lora: {rank: 16}` for a LoRA, or leave it out for a full fine-tune.": (
        "adapter finetuning_type tuner_type train_type use_peft"
    ),
    "Did you mean `data.train_on`? It is `answers` by default, and `all` trains on the prompts too.": (
        "train_on_inputs train_on_prompt completion_only_loss assistant_only_loss"
    ),
    "Remove it: the same command continues the run in `output`. To start from another tool's adapter or checkpoint, "
    "set `lora.init`.": "resume_from_checkpoint resume auto_resume_from_checkpoints",
    "`zlaunch init` wrote it, since the spec trains something else than its recipe: see the spec's comments. "
    "To train without those settings, remove it.": "not_carried_over",
    "Did you mean a dataset's `repeat`? Write `data: {path: [{path: FOLDER, repeat: 10}]}`.": "num_repeats repeats",
    "Did you mean `task`? It may be dpo, kto, reward, distill or grpo. For IPO, ORPO or SimPO, write dpo and set "
    "`train.loss`.": "rl rlhf_type kd_trainer",
    "Did you mean `grpo.rewards`, with an entry `{model: NAME}`? To train one, write `task: reward`.": "reward_model",
    "Did you mean `train.loss` for DPO, or `grpo.loss`?": "loss_type",
    "Did you mean `grpo.max_new_tokens`, or `distill.max_new_tokens`?": "max_completion_length",
    "Did you mean `data.max_length`? It limits a prompt and its answer together.": "max_prompt_length",
    "Did you mean a reward's `weight`? Write `rewards: [{function: NAME, weight: 0.5}]`.": "reward_weights",
    ONE_UPDATE: "epsilon_high num_iterations steps_per_generation generation_batch_size importance_sampling_level",
    "Remove it: the reference is the model that training starts from.": "ref_model ref_model_name_or_path",
    "Remove it: zlaunch samples from the model that trains.": "use_vllm vllm_mode vllm",
    "Remove it: every step is logged to metrics.jsonl.": "logging_steps steps_per_print",
    "Remove it: the weights are always gathered for saving.": "stage3_gather_16bit_weights_on_model_save",
    "Remove it: a spec is stored with its run. Set HF_TOKEN, or run `hf auth login`.": "token hub_token hf_token",
}
# Names that stand for something else under these tasks than under others.
_UNDER_A_TASK = {
    ("grpo", "epsilon"): ONE_UPDATE,
    ("grpo", "loss_type"): "Did you mean `grpo.loss`?",
    ("dpo", "loss_type"): "Did you mean `train.loss`?",
    ("distill", "beta"): "Did you mean `distill.kl`? It takes a number from 0, forward, to 1, reverse.",
    ("distill", "alpha"): "Did you mean `distill.kl_weight` and `distill.ce_weight`, or `lora.alpha`?",
}
_PAIR_LOSSES = ("ipo", "orpo", "simpo")
_OTHER_TASK_NAMES = {"rm": "reward", "reward_model": "reward", "gkd": "distill", "distillation": "distill"}
_SUGGESTED = {f"Did you mean `{key}`?": names for key, names in _RENAMED.items()}
ADVICE = {name: advice for advice, names in (_SUGGESTED | _EXPLAINED).items() for name in names.split()}


def explain(error: ValidationError, task: str) -> dict[Key, str]:
    problems: dict[Key, str] = {}
    for problem in error.errors():
        key = _as_written(problem["loc"])
        if problem["type"] == "extra_forbidden":
            problems[key] = _unknown(key, task)
        elif problem["type"] == "missing":
            problems[key] = missing(key)
        else:
            # Pydantic reports each branch of a union, under a location of its own.
            while not options_of(key):
                key = key[:-1]
            is_taken = takes(task, dotted(key))
            problems.setdefault(key, _wrong_value(key, problem["input"]) if is_taken else not_taken(key, task))
    explained = {key[:2] for key in problems if _entry_around(key)}
    return {key: problem for key, problem in problems.items() if key not in explained}


def _as_written(location: Key) -> Key:
    """The key of a list's entry, without the names of the union's branches that lead to it."""
    if not (section := ENTRY_LISTS.get(location[:2])) or section.__name__ not in location[2:-1]:
        return location
    at = location.index(section.__name__)
    return (*location[:2], location[at - 1], *location[at + 1 :])


def missing(key: Key) -> str:
    if _entry_around(key) or key[0] in ("hub", "grpo", "distill"):
        return f"`{dotted(key)}` is missing. Add it."
    return f"`{dotted(key)}` is missing. Add it: a spec needs task, model, data and output."


def not_taken(key: Key, task: str) -> str:
    """Refuses another task's key, and names the task's own key of that name if it has one."""
    own = f"{TASKS[task].section}.{key[-1]}" if task in TASKS else ""
    fix = f"Did you mean `{own}`?" if own in known_keys() else "Remove it."
    return f"`{dotted(key)}` has no meaning for `task: {task}`. {fix}"


def takes(task: str, key: str) -> bool:
    """A key that no row of the registry lists is for every task."""
    owners = [name for name, row in TASKS.items() if key in row.keys or key.partition(".")[0] == row.section]
    return task in owners or not owners or task not in TASKS


def options_of(key: Key) -> list[Schema]:
    """The JSON schemas of the values that a key takes, also in a list's entry. Empty if there is no such key."""
    if section := _entry_around(key):
        return entry_keys(section).get(dotted(key[3:]), [])
    return known_keys().get(dotted(key), [])


def _entry_around(key: Key) -> type[Section] | None:
    """The class of the list's entry that this key lies in, if it lies in one."""
    return ENTRY_LISTS.get(key[:2]) if len(key) > 3 and isinstance(key[2], int) else None


@cache
def known_keys() -> dict[str, list[Schema]]:
    """Every dotted key, with the JSON schemas of the values that it takes."""
    return _keys_of(Spec.model_json_schema())


@cache
def entry_keys(section: type[Section]) -> dict[str, list[Schema]]:
    """The same for an entry of one of `ENTRY_LISTS`."""
    return _keys_of(section.model_json_schema())


def _keys_of(root: Schema) -> dict[str, list[Schema]]:
    def walk(section: Schema, prefix: str) -> Iterator[tuple[str, list[Schema]]]:
        for name, field in section.get("properties", {}).items():
            options = [option for option in field.get("anyOf", [field]) if option.get("type") != "null"]
            options = [root["$defs"][o["$ref"].rpartition("/")[2]] if "$ref" in o else o for o in options]
            yield prefix + name, options
            for option in options:
                yield from walk(option, f"{prefix}{name}.")

    return dict(walk(root, ""))


def _unknown(key: Key, task: str) -> str:
    written = dotted(key)
    if entry := _entry_around(key):
        keys = ", ".join(entry_keys(entry))
        if entry is PromptSpec:
            return f"`{written}` is not a key. The keys of a prompt are: {keys}. If it is text, put it in quotes."
        return f"`{written}` is not a key. The keys of a {'reward' if entry is RewardSpec else 'dataset'} are: {keys}."
    if written in known_keys():
        section, name = written.rsplit(".", 1)
        return f"`{written}` has a dot, as on the command line. In the file, indent `{name}:` under `{section}:`."
    name = str(key[-1]).strip().lstrip("-").replace("-", "_").lower()
    if len(key) == 1 and name in ("dpo", "kto", "reward", *_PAIR_LOSSES) and task != "grpo":
        return f"`{written}` is not a key. Its settings go under `train`, as `zlaunch init --task` shows."
    same_name = [known for known in known_keys() if known.rpartition(".")[2] == name]
    own_section = TASKS[task].section if task in TASKS else None
    same_name.sort(key=lambda known: (not takes(task, known), _section(known) != own_section))
    siblings = {known.rpartition(".")[2]: known for known in known_keys() if _section(known) == dotted(key[:-1])}
    meant = siblings.get(name) or next(iter(same_name), None)
    advice = f"Did you mean `{meant}`?" if meant else ADVICE.get(name)
    if key[0] != "lora":
        advice = _UNDER_A_TASK.get((task, name), advice)
    if key[:2] == ("zero", "deepspeed") and advice and not _section(meant or "").startswith("zero.deepspeed"):
        return f"`{written}` can't be set here, since zlaunch derives it from the spec. {advice}"
    if not advice:
        everywhere = {known.rpartition(".")[2]: known for known in known_keys()} | siblings
        close = difflib.get_close_matches(name, siblings, 1, 0.7) or difflib.get_close_matches(name, everywhere, 1, 0.8)
        advice = f"Did you mean `{everywhere[close[0]]}`?" if close else f"The keys here are: {', '.join(siblings)}."
    return f"`{written}` is not a key. {advice}"


def _section(key: str) -> str:
    return key.rpartition(".")[0]


def _wrong_value(key: Key, value: Any) -> str:
    options = options_of(key)
    shown = "nothing" if value is BLANK else json.dumps(value, ensure_ascii=False, default=lambda _: None)[:60]
    if any("\udc80" <= character <= "\udcff" for character in str(value)):  # Python's stand-ins for such bytes
        return f"`{dotted(key)}` is not UTF-8 text: {shown}. Rename the file, or give its folder or a pattern."
    if key[-1] == "columns":
        names = ", ".join(options[0]["additionalProperties"]["enum"])
        return f"`{dotted(key)}` maps each of your columns to one of {names}, as in `{{question: prompt}}`."
    if key == ("task",):
        message = f"`task` must be one of {', '.join(TASKS)}, or a class of your own, as in my_task.py:MyTask."
        name = str(value).lower()
        if name in _PAIR_LOSSES:
            return f"{message} For {name}, write dpo and set `train.loss: {name}`."
        close = difflib.get_close_matches(_OTHER_TASK_NAMES.get(name, name), TASKS, 1, 0.7)
        return f"{message} Did you mean {close[0]}?" if close else message
    if key == ("report_to",):
        names = ", ".join(options[0]["items"]["enum"])
        return f"`report_to` must be none, or any of {names}, not {shown}."
    if forms := _FORMS.get(dotted((key[0], *key[3:]) if _entry_around(key) is PromptSpec else key)):
        return f"`{dotted(key)}` must be {forms}."
    if key == ("train", "learning_rate"):
        options = options[:1]  # or, less often, a number for each component
    if any(option.get("type") == "number" for option in options):
        options = [option for option in options if option.get("type") != "integer"]
    message = f"`{dotted(key)}` must be {' or '.join(map(_describe, options))}, not {shown}."
    if key == ("train", "loss") and str(value).lower() == "kto":
        return f"{message} For KTO, remove it and write `task: kto`."
    if key == ("lora",):
        return f"{message} Write `lora: {{}}` for the default LoRA, or remove the line for a full fine-tune."
    takes_text = all(option.get("type") in ("string", "array") and not _choices(option) for option in options)
    if takes_text and isinstance(value, int | float | dict):
        return f"{message} If that is meant as text, put it in quotes."
    return message


def _choices(option: Schema) -> list[Any]:
    return [option["const"]] if "const" in option else option.get("enum", [])


def _describe(option: Schema) -> str:
    if choices := _choices(option):
        return f"one of {', '.join(choices)}" if len(choices) > 1 else str(choices[0])
    bounds = " and ".join(f"{words} {option[bound]}" for bound, words in _BOUNDS.items() if bound in option)
    return _KINDS[option["type"]] + (f" ({bounds})" if bounds else "")
