"""axolotl's YAML."""

import re
from dataclasses import replace
from typing import Any

from zlaunch.init.ledger import Outcome, Reasons, Setting
from zlaunch.init.recipes import grpo, objectives, rewards, trainer
from zlaunch.init.recipes.axolotl_data import chat_template, data
from zlaunch.init.recipes.lora import PARTS, loaded_in_bits, lora
from zlaunch.init.recipes.recipe import Dialect, Recipe, model, output, settings_within
from zlaunch.registry import EVERY_LINEAR_LAYER

IN_TRL = (
    "num_generations max_completion_length top_p top_k min_p scale_rewards mask_truncated_completions reward_funcs "
    "reward_weights generation_batch_size use_bias_correction_kl sync_ref_model"
)
SPELLINGS = {
    "model_name_or_path": "base_model",
    "model_revision": "revision_of_model model_revision",
    "per_device_train_batch_size": "micro_batch_size",
    "num_train_epochs": "num_epochs",
    "lr_scheduler_type": "lr_scheduler",
    "optim": "optimizer",
    "context_parallel_size": "context_parallel_size sequence_parallel_degree",
    "beta": "trl.beta rl_beta dpo_beta orpo_alpha kd_beta",
    "loss_type": "dpo_loss_type trl.loss_type",
    "loss_weights": "dpo_loss_weights",
    "label_smoothing": "dpo_label_smoothing",
    "desirable_weight": "kto_desirable_weight",
    "undesirable_weight": "kto_undesirable_weight",
    "temperature": "trl.temperature kd_temperature",
    "sft_alpha": "kd_ce_alpha",
    **{name: f"trl.{name}" for name in IN_TRL.split()},
    "lora_init": "lora_model_dir",
    "use_rslora": "peft_use_rslora",
    "use_dora": "peft_use_dora",
    "eval_strategy": "eval_strategy evaluation_strategy",
    "push_to_hub": "hub_model_id",
    # Its first releases had the special tokens under `tokens`.
    "eos_token": "special_tokens.eos_token tokens.eos_token",
}
DEFAULTS = trainer.DEFAULTS | {
    "per_device_train_batch_size": 1,
    "num_train_epochs": 1,
    "lr_scheduler_type": "cosine",
    "bf16": "auto",
    "sequence_len": 512,
    "excess_length_strategy": "drop",
    "train_on_inputs": False,
    "lora_dropout": 0,
    "router_aux_loss_coef": 0,
    "save_steps": None,
    "save_total_limit": 4,
    "hub_private_repo": True,
}
DEFAULT_WARMUP = 0.03
PLUGINS = ("cut_cross_entropy", "liger", "kernels", "expert_parallel", "swanlab")  # These leave the loss alone.
OTHER_OBJECTIVES = ("process_reward_model", "pretraining_dataset")
# The trainer of each `rl`, and the defaults in which axolotl and the TRL that it pins, 1.8, differ from today's.
RL: dict[str, tuple[str, dict[str, Any]]] = {
    "dpo": ("dpo", {}),
    "ipo": ("dpo", {"loss_type": "ipo"}),
    "orpo": ("orpo", {"nll_covers_the_prompt": True}),
    "simpo": ("simpo", {}),
    "kto": ("kto", {}),
    "grpo": ("grpo", {"max_completion_length": 256, "use_bias_correction_kl": False}),
}
KD_DEFAULTS = {"beta": 0, "lmbda": 0, "temperature": 1, "temperature_softens_the_loss": True, "disable_dropout": None}

REASONS = Reasons(
    idle={
        "true": "shuffle_merged_datasets",
        "turn": "*datasets.*.train_on_eo[st]",
        "['assistant']": "*datasets.*.roles_to_train",
        "nf4": "bnb_config_kwargs.bnb_4bit_quant_type",
        "mxfp4config": "model_quantization_config",
        "0": "max_steps",
    },
    needless={
        trainer.SPEED: (
            "flash_attention sdp_attention xformers_attention flex_attention eager_attention "
            "flash_attn_* flash_optimum flex_attn_* sdpa_varlen gemma4_hybrid_attn_impl *_kernel "
            "liger_*_norm* liger_*glu* liger_rope streaming_multipack_buffer_size "
            "use_*kernels use_s*moe experts_implementation *cross_entropy* tiled_mlp* layer_offloading "
            "selective_checkpointing* pad_to_sequence_len eval_sample_packing eval_batch_size sample_packing_* "
            "batch_flattening multipack_real_batches gc_* gpu_memory_limit lora_on_cpu qlora_sharded_model_loading "
            "experimental_skip_move_to_device dataset_processes dataset_keep_in_memory deepcompile dpo_padding_free "
            "dpo_use_liger_kernel embeddings_skip_upcast bnb_config_kwargs.bnb_4bit_use_double_quant "
            "bnb_config_kwargs.bnb_4bit_*_dtype bnb_config_kwargs.*_storage *.sync_each_batch "
            "model_quantization_config_kwargs.dequantize resize_token_embeddings_to_32x"
        ),
        trainer.SPREADS: (
            "expert_parallel_size expert_parallel_num_* heads_k_stride ring_attn_func resources_per_worker.*"
        ),
        "The model's own files decide it.": (
            "model_type tokenizer_type processor_type tokenizer_use_fast is_*_derived_model lora_fan_in_fan_out "
            "base_model_ignore_patterns *tokens.unk_token *datasets.*.ds_type *datasets.*.template_thinking_key"
        ),
        "Padding is masked, whatever its token.": "*tokens.pad_token",
        "zlaunch trains each answer through the token that ends it.": "eot_tokens",
        "It sets up vLLM, and zlaunch samples from the model that trains.": "vllm.*",
        "axolotl passes over it.": "max_prompt_len",
        "It is for the teacher's top tokens, and zlaunch has all of them.": "kd_normalize_topk kd_online_*",
        trainer.CACHE: "dataset_prepared_path push_dataset_to_hub",
        trainer.LOGS: (
            "*otel_* eval_table_size eval_max_new_tokens *causal_lm_eval eval_causal_lm_metrics include_tkps "
            "profiler_* strict"
        ),
        "It only stops a run that has diverged.": "loss_watchdog_*",
        trainer.RUN_FOLDER: ("auto_resume_from_checkpoints save_first_step"),
        "axolotl has no such key, and passes over it.": "eta_min adam_eps full_finetune",
        "axolotl reads it only with another optimizer or an embedding's LoRA.": "torchdistx_path loraplus_lr_embedding",
    },
    changed={
        "The tokenizer's own BOS is used. Check with `zlaunch data` that it is this one.": "*tokens.bos_token",
        "The tokenizer and its template are those that transformers loads by default.": (
            "tokenizer_use_mistral_common tokenizer_legacy"
        ),
    },
    lacking={
        "zlaunch has no quantization-aware training.": "qat.* use_onebitllms nvfp4_* dsv4_fp4_* llmcompressor.*",
        "zlaunch does not read this quantized format. Give the 16-bit model.": "gptq*",
        trainer.NO_METHOD: "relora* jagged_* lisa_* use_eaft eaft_* diffusion.* peft.* peft_init_*",
        "zlaunch's warm-up is linear, and its decay lasts to the end.": "lr_quadratic_warmup cosine_constant_lr_ratio",
        "The temperature stays as it is.": "kd_temperature_min",
        trainer.PLAIN_LOSS: "liger_use_token_scaling",
        "All weights train at one rate.": "embedding_lr* lr_groups*",
        "zlaunch loads the model's own classes and tokenizer.": (
            "llama4_linearized_experts cls_model_config tokenizer_config base_model_config reinit_weights"
        ),
        "zlaunch trains every row that fits, as it is.": (
            "dataset_exact_deduplication min_sample_len curriculum_sampling *datasets.*.drop_system_message "
            "*datasets.*.shards* *datasets.*.split_thinking"
        ),
        "The model's processor sizes the images: see `model.processor`.": "image_size image_resize_algorithm",
        "See `lora.train_tokens`.": "fix_untrained_tokens peft_trainable_token_indices",
    },
)


def _task(recipe: Recipe) -> None:
    for name in OTHER_OBJECTIVES:
        for setting in recipe.config.under(name):
            if setting.is_on:
                recipe.other_objective(setting)
    rl, reward, kd = (recipe[name] for name in ("rl", "reward_model", "kd_trainer"))
    if rl.is_on and rl.word not in RL:
        recipe.other_objective(rl)
    if rl.is_on:
        objectives.choose(recipe, RL[rl.word][0], rl, **RL[rl.word][1])
    elif reward.is_on:
        objectives.choose(recipe, "reward", reward)
    elif kd.is_on:
        objectives.choose(recipe, "gkd", kd, **KD_DEFAULTS)
    else:
        objectives.choose(recipe, "sft")
    for switch in (rl, reward, kd, *(recipe[name] for name in OTHER_OBJECTIVES)):
        if not switch.is_on:
            switch.settle(Outcome.NEEDLESS, "It is off.")
    for plugin in recipe.config.split(recipe["plugins"]):
        name = plugin.names[0].removeprefix("axolotl.integrations.").partition(".")[0]
        if name == "kd" and kd.is_on:
            plugin.settle(Outcome.CARRIED, "task")
        elif name in PLUGINS:
            plugin.settle(Outcome.NEEDLESS, "It changes the speed or the logs, and not the loss.")
        else:
            plugin.refuse("zlaunch has no such plugin.")


def _speed(recipe: Recipe) -> None:
    trainer.speed(recipe)
    if (checkpointing := recipe["gradient_checkpointing"]).word == "offload":  # its older way to say so
        recipe.put("zero.offload_activations", True, checkpointing)


def _tokenizer(recipe: Recipe) -> None:
    if (eos := recipe["eos_token"]).text:
        recipe.put("model.eos_token", eos.text, eos)
    lists = [s for name in ("tokens", "special_tokens.additional_special_tokens") if (s := recipe[name]).names]
    if lists:
        recipe.put("model.add_tokens", [token for setting in lists for token in setting.names], *lists)
    for theirs, ours in (
        ("chat_template_kwargs", "model.template_options"),
        ("trl.chat_template_kwargs", "model.template_options"),
        ("processor_kwargs", "model.processor"),
        ("model_config", "model.overrides"),
        ("overrides_of_model_config", "model.overrides"),
    ):
        settings_within(recipe, theirs, ours)
    for option in recipe.config.matching("*chat_template_kwargs.*") if recipe.task not in ("sft", "distill") else ():
        option.alter("axolotl passes over it for this objective. To follow that, remove `model.template_options`.")


def _adapter(recipe: Recipe) -> None:
    adapter = recipe["adapter"]
    every = recipe["lora_target_linear"]
    if adapter.is_on and adapter.word not in ("lora", "qlora"):
        adapter.refuse("zlaunch's adapters are LoRA and DoRA.")
    targets = None
    if adapter.is_on and every.is_on:
        targets = Setting(every.key, EVERY_LINEAR_LAYER)
        every.settle(Outcome.CARRIED, "lora.targets")
        if re.search(r"embed|head|wte|conv", (names := recipe["lora_target_modules"]).text):
            names.refuse(f"`lora.targets` takes {EVERY_LINEAR_LAYER} or names, not both. List every layer's name.")
        names.settle(Outcome.NEEDLESS, "`lora_target_linear` covers them.")
    every.settle(Outcome.NEEDLESS, "It is off, or there is no LoRA.")
    lora(recipe, adapter, adapter.is_on, targets)
    if adapter.is_on and not recipe.has("lora.targets") and not recipe.has("lora.init"):
        adapter.refuse("The recipe names no layers for it. Set `lora.targets`.")
    loaded_in_bits(recipe)
    recipe.needless("Nothing is quantized.", "quantize_moe_experts")


def _what_trains(recipe: Recipe) -> None:
    """axolotl trains every part of a vision-language model, but for what the recipe leaves out."""
    unfrozen = recipe["unfrozen_parameters"]
    if any(re.search(r"\[[0-9]*:[0-9]*\]$|\[[0-9]+\]$", name) for name in unfrozen.names):
        unfrozen.refuse("`train.freeze` takes whole tensors, and no ranges of rows.")
    elif unfrozen.names and "lora" in recipe.values:
        unfrozen.refuse("Beside a LoRA, name the modules that train whole in `lora.also_train`.")
    elif unfrozen.names:
        if re.search(r"vis|projector|connector", unfrozen.text):
            unfrozen.refuse("Only the language model trains until you list the other parts in `train.components`.")
        patterns = "|".join(re.sub(r"\.(?!\+)", r"\.", name) for name in unfrozen.names)
        recipe.put("train.freeze", [f"re:^(?!{patterns})"], unfrozen)
    frozen = recipe["freeze_mm_modules"]
    frozen.settle(Outcome.NEEDLESS, "By default, zlaunch trains the language model alone.")
    processor = recipe["processor_type"]
    if not processor.text or frozen.is_on or unfrozen.names:
        return
    targets = " ".join(recipe.has("lora.targets") or [])
    if "lora" not in recipe.values or re.search(r"re:.*vis", targets):
        recipe.put("train.components", list(PARTS), processor)
    elif not re.search(r"re:.*(language|text)_model", targets):
        processor.alter("Only the language model gets the LoRA. To adapt more, set `train.components`.")


def _batch(recipe: Recipe) -> None:
    sharing, shared_by = trainer.sizes(recipe, "context_parallel_size", "tensor_parallel_size")
    apart, groups = trainer.sizes(recipe, "dp_shard_size", "dp_replicate_size", "expert_parallel_size")
    if not apart:
        apart, groups = trainer.sizes(recipe, "ray_num_workers")
    gpus = trainer.gpu_count(recipe, groups * shared_by if apart else None, shared_by)
    total = recipe["batch_size"]
    if total.count and recipe.given("gradient_accumulation_steps").is_unset:
        recipe.put(
            "train.batch_size", total.count * gpus, total, recipe["per_device_train_batch_size"], *apart, *sharing
        )
    else:
        trainer.batch(recipe, gpus, *apart, *sharing)
    trainer.packed(recipe, recipe["sample_packing"])
    if gpus > 1 and recipe.task == "sft":
        recipe.notes.append("zlaunch weighs every token of a step alike, where axolotl averages its GPUs' means.")


def _training(recipe: Recipe) -> None:
    if recipe["warmup_steps"].is_unset:
        recipe.defaults["warmup_ratio"] = DEFAULT_WARMUP
    trainer.training(recipe)
    if recipe.has("train.warmup_steps") == 1:
        recipe.put("train.warmup_steps", 2)
        recipe.notes.append("axolotl turns one step of warm-up into two.")
    if recipe["lr_scheduler_type"].word == "cosine":
        recipe.carry(recipe["cosine_min_lr_ratio"], "train.min_lr_ratio")
    recipe.needless("axolotl reads it only with the schedule `cosine`.", "cosine_min_lr_ratio")
    for name, precision in (("float32", "fp32"), ("float16", "fp16"), ("bfloat16", "bf16")):
        if recipe[name].is_on and recipe.has("train.precision") in ("auto", "fp32", precision):
            recipe.put("train.precision", precision, recipe[name])
        recipe[name].settle(Outcome.NEEDLESS, "`train.precision` is set by another key.")
    if recipe.has("train.warmup_ratio") and (ratio := recipe["warmup_ratio"]).outcome is Outcome.CARRIED:
        ratio.alter("zlaunch rounds the warm-up's steps up, and axolotl down.")
        if recipe.given("warmup_ratio").is_unset:
            ratio.alter("axolotl's default also ends after 100 steps at most.")
    for setting in recipe.config.matching("*model_config.output_router_logits"):
        if setting.is_on:
            recipe.values["train"].pop("router_aux_loss", None)
            setting.alter(
                "Routers that train get the config's balancing loss. For a LoRA, set `train.router_aux_loss`."
            )
        setting.settle(Outcome.NEEDLESS, "It is off.")


def _loss(recipe: Recipe) -> None:
    if recipe["rl"].word == "ipo":
        kinds = [recipe.config[name] for name in ("dpo_loss_type", "dpo_loss_weights")]
        recipe.config.set_aside(kinds, Outcome.NEEDLESS, "`rl: ipo` counts in its place.")
    objectives.loss(recipe)
    if recipe.has("train.label_smoothing"):
        recipe["label_smoothing"].alter(objectives.SMOOTHING)
    grpo.grpo(recipe)
    if recipe.task == "grpo":
        rewards.put_rewards(recipe, (recipe["reward_funcs"], rewards.of_axolotl))
        if recipe.given("max_completion_length").is_unset:
            recipe["max_completion_length"].alter("axolotl leaves the limit to what generates. This one is TRL's.")
    if recipe.task == "distill":
        recipe.carry(weight := recipe.read_as("kd_alpha", 1), "distill.kl_weight")
        if recipe["temperature"].value != 1:
            weight.alter("axolotl logs the KL term times the square of the temperature, but its gradient is zlaunch's.")


def _saving(recipe: Recipe) -> None:
    for name, key, is_wanted in (
        ("evals_per_epoch", "eval.every", recipe.has("data.eval")),
        ("saves_per_epoch", "checkpoint.every", True),
    ):
        if (times := recipe[name]).count and is_wanted:
            recipe.put(key, trainer.in_epochs(1 / times.count), times)
        times.settle(Outcome.NEEDLESS, "It is off, or there is no validation data.")
    if recipe["save_steps"].is_unset:
        recipe.defaults["save_strategy"] = "epoch"
    trainer.saving(recipe)
    if recipe.has("eval.patience"):
        recipe.put("export.select", "best", recipe["early_stopping_patience"])
    switches = {name: recipe[f"use_{name}"] for name in trainer.TRACKERS}
    named = {"wandb": "wandb_project", "mlflow": "mlflow_experiment_name", "trackio": "trackio_project_name"}
    if on := [name for name, switch in switches.items() if switch.is_on or recipe[named.get(name, switch.name)].is_on]:
        recipe.put("report_to", on, *(switches[name] for name in on))
    recipe.needless("It is off.", *(switch.name for switch in switches.values()))


AXOLOTL = Dialect(
    "axolotl",
    lambda values: "base_model" in values,
    SPELLINGS,
    DEFAULTS,
    (
        _task,
        _speed,
        model,
        _tokenizer,
        chat_template,
        data,
        output,
        _adapter,
        _what_trains,
        _batch,
        _training,
        _loss,
        _saving,
    ),
    (REASONS, replace(grpo.REASONS, section="trl"), objectives.REASONS, trainer.REASONS),
)
