"""The rules for the arguments of transformers' Trainer, on which all of these tools are built."""

import math
from pathlib import Path

from zlaunch.init.convert import read_values
from zlaunch.init.from_deepspeed import GROUPS_MUST_DIVIDE
from zlaunch.init.ledger import Config, Outcome, Reasons, Setting
from zlaunch.init.recipes.recipe import Recipe
from zlaunch.registry import OPTIMIZERS

DEFAULTS = {
    "per_device_train_batch_size": 8,
    "gradient_accumulation_steps": 1,
    "num_train_epochs": 3,
    "learning_rate": 5e-5,
    "lr_scheduler_type": "linear",
    "optim": "adamw_torch_fused",
    "adam_beta1": 0.9,
    "adam_beta2": 0.999,
    "adam_epsilon": 1e-8,
    "weight_decay": 0,
    "max_grad_norm": 1,
    "bf16": False,
    "seed": 42,
    "save_steps": 500,
}
# zlaunch's optimizer, and how it differs.
_ADAMW = ("adamw", "")
_ADAMW_8BIT = ("adamw_8bit", "")
_LION = ("lion", "")
_LION_8BIT = ("lion", "Its moment is kept in 32 bits, not 8.")
OPTIMS = {
    **dict.fromkeys(["adamw_torch", "adamw_torch_fused", "adamw_hf", "adamw_apex_fused", "paged_adamw_32bit"], _ADAMW),
    **dict.fromkeys(["adamw_bnb_8bit", "adamw_8bit", "paged_adamw_8bit"], _ADAMW_8BIT),
    **dict.fromkeys(["lion_32bit", "paged_lion_32bit"], _LION),
    **dict.fromkeys(["lion_8bit", "paged_lion_8bit"], _LION_8BIT),
    "adam": _ADAMW,  # Megatron's
    "adamw_torch_8bit": ("adamw_8bit", "The moments are rounded by bitsandbytes, not torchao."),
    "adamw_torch_4bit": ("adamw_8bit", "The moments are kept in 8 bits, not 4."),
    "muon": ("muon", "It becomes torch's Muon, scaled to AdamW's rates. The tool's may scale its steps otherwise."),
    "sgd": ("sgd", ""),
}
SCHEDULES = {
    "linear": "linear",
    "cosine": "cosine",
    "cosine_with_min_lr": "cosine",
    "constant": "constant",
    "constant_with_warmup": "constant",
}
DTYPES = {"bfloat16": "bf16", "bf16": "bf16", "float16": "fp16", "fp16": "fp16", "float32": "fp32", "fp32": "fp32"}
TRACKERS = ("tensorboard", "wandb", "mlflow", "trackio")
# ms-swift's names for its DeepSpeed files.
PRESETS = {
    f"zero{stage}{suffix}": {"zero_optimization": {"stage": stage, **{part: {"device": "cpu"} for part in offloaded}}}
    for stage in range(4)
    for suffix, offloaded in (("", ()), ("_offload", ("offload_optimizer", "offload_param")))
}

SWITCHES = {
    "tiled_mlp": "train.tiled_mlp",
    "activation_offloading": "zero.offload_activations",
    "torch_compile": "train.compile",
}

# Reasons that several dialects give.
SPEED = "It tunes speed or memory, which zlaunch plans itself."
SPREADS = "It spreads the job over GPUs, and zlaunch's result is the same on any number."
LOGS = "It is about logs. zlaunch writes every step to metrics.jsonl."
RUN_FOLDER = "A run folder has its own layout, and the same command continues it."
CACHE = "zlaunch caches tokens by their content."
NO_VIDEO = "It is for videos or sound. zlaunch refuses rows that have any."
PLAIN_LOSS = "zlaunch has no such loss."
NO_METHOD = "zlaunch has no such way to train."
NO_OPTIMIZER = "zlaunch has no such optimizer."
LORA_OR_FULL = "zlaunch trains a LoRA, or every weight outside `train.freeze`."
USE_FREEZE = "Name the layers that do not train in `train.freeze`."
TOKENIZES = "zlaunch tokenizes the rows itself."
ATTENDS_ACROSS_ROWS = "A step takes as many tokens, but zlaunch's rows never attend to each other."

REASONS = Reasons(
    idle={
        "true": "do_train average_tokens_across_devices save_safetensors disable_dropout",
        "false": "use_cpu auto_find_batch_size full_determinism ignore_data_skip",
        "-1": "max_steps",
        "nf4": "bnb_4bit_quant_type",
        "random": "train_sampling_strategy",
    },
    needless={
        SPEED: (
            "gradient_checkpointing* activation_checkpointing* activation_offloading per_device_eval_batch_size "
            "eval_accumulation_steps tf32 torch_compile* use_liger_kernel liger_kernel_config.* use_cache "
            "torch_empty_cache_steps dataloader_num_workers dataloader_p* dataset_num_proc low_cpu_mem_usage "
            "padding_free pad_to_multiple_of device_map* max_memory* bnb_4bit_quant_storage bnb_4bit_compute_dtype "
            "bnb_4bit_use_double_quant *_full_eval precompute_ref_* *remove_unused_columns"
        ),
        SPREADS: (
            "ddp ddp_* fsdp fsdp_* local_rank use_ray ray_* ENV.CUDA_* ENV.*_VISIBLE_DEVICES ENV.MASTER_* "
            "ENV.NODE_RANK ENV.NCCL_* ENV.HCCL_* ENV.GLOO_* ENV.PYTORCH_* ENV.OMP_* ENV.TRITON_* ENV.TORCH_* "
            "ENV.TASK_QUEUE_ENABLE ENV.CPU_AFFINITY_CONF ENV.COMBINED_ENABLE ENV.TOKENIZERS_PARALLELISM env.CUDA_*"
        ),
        LOGS: (
            "logging_* log_* disable_tqdm debug run_name project include_*tokens* skip_memory_metrics do_eval "
            "eval_on_start eval_delay prediction_loss_only"
        ),
        "It sets up a tracker, which zlaunch leaves to the tracker's own variables.": (
            "wandb_* mlflow_* hf_mlflow_* trackio_* swanlab_* use_swanlab comet_* use_comet ENV.WANDB_* env.WANDB_*"
        ),
        RUN_FOLDER: ("overwrite_output_dir save_only_model save_on_each_node save_safetensors max_shard_size"),
        "zlaunch uploads only the result, and only with `hub`.": "hub_strategy hub_always_push hub_*revision",
        "Tokens and hub settings come from the environment, and never from a spec.": (
            "hub_token *_hub_token hf_use_auth_token use_auth_token ENV.HF_* env.HF_*"
        ),
        "Padding is masked, whatever its token.": "pad_token padding_side",
    },
    changed={
        "zlaunch draws each step's rows at random, whatever their length.": "group_by_length train_sampling_strategy",
        "An epoch's last step trains even if it is short.": "dataloader_drop_last",
        "Evaluations take the loss. `zlaunch eval` generates answers afterwards.": "do_predict predict_with_generate",
        "zlaunch downloads a dataset whole, and shuffles all of it. To take less, give its `files`.": "*streaming",
        "zlaunch multiplies in 16 bits, which is slower than in 8 and rounds less.": "fp8 fp8_*",
    },
    lacking={
        "zlaunch has no NEFTune.": "neftune_noise_alpha",
        "This loss has no label smoothing in zlaunch.": "*label_smoothing*",
        "zlaunch continues only its own runs. See `lora.init` and `zlaunch export`.": "resume_from_checkpoint",
        "zlaunch's optimizers take no further arguments.": "optim_args* optim_target_modules",
        "zlaunch computes in 16 or 32 bits.": "fp4_*",
    },
)


def speed(recipe: Recipe) -> None:
    """Carries over the settings for long rows, and compiling. One that is off is left to `auto`."""
    size = recipe["context_parallel_size"]
    if (size.count or 1) > 1 and recipe.task != "classify":
        recipe.put("zero.sequence_parallel", size.count, size)
        recipe.notes.append(GROUPS_MUST_DIVIDE)
    for name, key in SWITCHES.items():
        if (switch := recipe[name]).is_on:
            change = "zlaunch offloads to the host's RAM, not to a disk." if "disk" in switch.word else ""
            recipe.put(key, True, switch, change=change)


def gpu_count(recipe: Recipe, stated: int | None = None, sharing: int = 1) -> int:
    """The GPUs that take different rows. Each row is shared by `sharing` of them."""
    gpus = recipe.source.gpus or stated or sharing
    if recipe.source.gpus or stated:
        why = "as --gpus says" if recipe.source.gpus else "as the recipe says"
    else:
        why = "since the recipe does not say. If it ran on more, convert it again with --gpus N"
    groups = f" in groups of {sharing} that share their rows" if sharing > 1 else ""
    recipe.notes.append(f"A step's batch is that of {gpus} GPU{'' if gpus == 1 else 's'}{groups}, {why}.")
    return max(gpus // sharing, 1)


def sizes(recipe: Recipe, *names: str) -> tuple[list[Setting], int]:
    """Those of these settings that are counts, and their product."""
    settings = [recipe[name] for name in names if recipe[name].count]
    return settings, math.prod(setting.value for setting in settings)


def batch(recipe: Recipe, gpus: int, *sources: Setting) -> None:
    factors = (recipe["per_device_train_batch_size"], recipe["gradient_accumulation_steps"])
    for factor in factors:
        if not factor.count:
            factor.refuse("It is not a whole number above 0. Set `train.batch_size`, the rows of a step on all GPUs.")
    recipe.put("train.batch_size", math.prod(factor.count or 1 for factor in factors) * gpus, *factors, *sources)


def packed(recipe: Recipe, switch: Setting, length: int | None = None, change: str = "") -> None:
    """With packing, the tool's batch counts sequences that are filled to a length."""
    length = length or recipe.has("data.max_length")
    rows = recipe.has("train.batch_size")
    if not switch.is_on:
        switch.settle(Outcome.NEEDLESS, "A step counts rows, as by default.")
    elif not length or not rows:
        switch.refuse("The recipe gives no length to fill. Set `train.batch_tokens`.")
    elif recipe.put("train.batch_tokens", rows * length, switch, change=change):
        del recipe.values["train"]["batch_size"]
        recipe.reword("train.batch_size", f"train.batch_tokens: {rows} sequences of {length}")


def training(recipe: Recipe) -> None:
    if (steps := recipe["max_steps"]).is_on and steps.value != -1:
        recipe.put("train.steps", steps.value, steps)
        recipe.needless(f"`{steps.name}` sets the length of the run.", "num_train_epochs")
    else:
        recipe.carry(recipe["num_train_epochs"], "train.epochs")
    recipe.carry(recipe["learning_rate"], "train.learning_rate")
    _schedule(recipe)
    _optimizer(recipe)
    recipe.carry(recipe["weight_decay"], "train.weight_decay")
    recipe.carry(recipe["max_grad_norm"], "train.max_grad_norm")
    _precision(recipe)
    recipe.carry(recipe["seed"], "train.seed")
    order = recipe["train_sampling_strategy"]
    if recipe.objective in ("kto", "grpo", "distillation"):
        order.settle(Outcome.NEEDLESS, "This trainer shuffles the rows by itself.")
    elif order.word == "sequential":
        recipe.put("data.shuffle", False, order)
    if (on_cpu := recipe["use_cpu"]).is_on:
        recipe.put("launch.device", "cpu", on_cpu)
    recipe.needless("`train.seed` decides the order of rows too.", "data_seed")
    if "lora" not in recipe.values or recipe.given("router_aux_loss_coef").value is not None:
        recipe.carry(recipe["router_aux_loss_coef"], "train.router_aux_loss")
    _deepspeed(recipe)


def _schedule(recipe: Recipe) -> None:
    kind = recipe["lr_scheduler_type"]
    if kind.word in SCHEDULES:
        recipe.put("train.schedule", SCHEDULES[kind.word], kind)
    else:
        kind.refuse("zlaunch's schedules are cosine, linear and constant. Choose one as `train.schedule`.")
    if kind.word == "constant" and not recipe.dialect.warms_up_constant:
        recipe.needless("The tool's constant schedule has no warm-up.", "warmup_steps", "warmup_ratio")
    elif (steps := recipe["warmup_steps"]).is_on:
        recipe.carry(steps, "train.warmup_ratio" if (steps.number or 1) < 1 else "train.warmup_steps")
        recipe.needless(f"`{steps.name}` counts in its place.", "warmup_ratio")
    else:
        steps.settle(Outcome.NEEDLESS, "It is off.")
        recipe.carry(recipe["warmup_ratio"], "train.warmup_ratio")
    recipe.carry(recipe["lr_scheduler_kwargs.min_lr_rate"], "train.min_lr_ratio")
    lowest_rate(recipe, recipe["lr_scheduler_kwargs.min_lr"])


def lowest_rate(recipe: Recipe, floor: Setting) -> None:
    if floor.number is not None and (peak := recipe["learning_rate"].number):
        recipe.put("train.min_lr_ratio", round(floor.number / peak, 12), floor)


def _optimizer(recipe: Recipe) -> None:
    kind = recipe["optim"]
    name, change = OPTIMS.get(kind.word, _ADAMW)
    if kind.word not in OPTIMS:
        kind.refuse(f"zlaunch's optimizers are {', '.join(OPTIMIZERS)}. Choose one as `train.optimizer`.")
    recipe.put("train.optimizer", name, kind, change=change)
    if OPTIMIZERS[name].betas:
        betas = (recipe["adam_beta1"], recipe["adam_beta2"])
        recipe.put("train.betas", [beta.value for beta in betas], *betas)
    if OPTIMIZERS[name].epsilon:
        recipe.carry(recipe["adam_epsilon"], "train.epsilon")
    recipe.needless("This optimizer does not read it.", "adam_beta1", "adam_beta2", "adam_epsilon")


def _precision(recipe: Recipe) -> None:
    """A switch decides, then the type that the weights are loaded in, and then the tool's default."""
    switches = {name: recipe.given(name) for name in ("bf16", "fp16")}
    dtype = recipe["dtype"]
    if on := [name for name, switch in switches.items() if switch.is_on]:
        recipe.put("train.precision", on[0], switches[on[0]])
    elif (default := recipe["bf16"]).is_on or default.is_auto:
        recipe.put("train.precision", "bf16" if default.is_on else "auto", default)
    elif dtype.value is not None:
        recipe.put("train.precision", DTYPES.get(dtype.word), dtype)
    elif dtype.is_auto:
        recipe.put("train.precision", "auto", dtype)
    else:
        recipe.put("train.precision", "fp32", default)
    recipe.needless("`train.precision` is the type of the weights too.", "bf16", "fp16", "dtype")


def _deepspeed(recipe: Recipe) -> None:
    """Takes the stage and the offload of a DeepSpeed config. An optimizer or scheduler in it replaces the recipe's."""
    link = recipe["deepspeed"]
    sources = recipe.config.under("deepspeed")
    if link.word in PRESETS:
        config = Config(values=PRESETS[link.word])
    elif not link.is_on:
        config = recipe.config.section("deepspeed")
    elif file := recipe.find(link.text):
        config = Config(file, read_values(file))
    else:
        link.alter("That file is not here. If it has an optimizer or a scheduler, set those in `train` yourself.")
        return
    if isinstance(stage := config["zero_optimization.stage"].value, int):
        recipe.put("zero.stage", max(stage, 1), *sources)
        if stage == 3 and config["zero_optimization.offload_param.device"].is_on:
            recipe.put("zero.offload", "all")
        elif config["zero_optimization.offload_optimizer.device"].is_on:
            recipe.put("zero.offload", "optimizer")
    for source in sources:
        source.settle(Outcome.NEEDLESS, "zlaunch writes its own DeepSpeed config.")
        if config["scheduler.type"].is_on or config["optimizer.type"].word not in ("", "adamw"):
            source.refuse("Its optimizer or scheduler replaces the recipe's. Convert that JSON too, and compare.")


def saving(recipe: Recipe) -> None:
    """Converts when to evaluate and save, and where the metrics and the result go."""
    if recipe.has("data.eval"):
        if not recipe.has("eval.every"):
            _interval(recipe, "eval.every", recipe["eval_strategy"], recipe["eval_steps"])
        recipe.needless("`eval.every` is set by another key.", "eval_steps")
        _best_step(recipe)
    recipe.needless("There is no validation data.", "eval_steps", "load_best_model_at_end", "early_stopping_patience")
    recipe.needless("zlaunch evaluates whenever there is validation data.", "eval_strategy")
    recipe.needless("The last step is the result.", "metric_for_best_model", "greater_is_better")
    if (strategy := recipe["save_strategy"]).word == "false":
        recipe.put("checkpoint.every", "never", strategy)
    elif not recipe.has("checkpoint.every"):
        _interval(recipe, "checkpoint.every", strategy, recipe["save_steps"])
    recipe.needless("`checkpoint.every` is set by another key.", "save_strategy", "save_steps")
    keep = recipe["save_total_limit"]
    recipe.put("checkpoint.keep", keep.count or "all", keep)
    trackers(recipe, recipe["report_to"])
    hub(recipe)


def _interval(recipe: Recipe, key: str, strategy: Setting, steps: Setting) -> None:
    if strategy.word == "epoch":
        recipe.put(key, "epoch", strategy)
        steps.settle(Outcome.NEEDLESS, f"`{strategy.name}` counts in epochs.")
    elif 0 < (share := steps.number or 1) < 1:  # of the whole run
        total = recipe.has("train.steps")
        every = math.ceil(share * total) if total else in_epochs(share * (recipe.has("train.epochs") or 1))
        recipe.put(key, every, steps, strategy)
    elif steps.is_on:
        recipe.put(key, steps.value, steps, strategy)


def in_epochs(epochs: float) -> str:
    return "epoch" if epochs == 1 else f"{epochs:.8f}".rstrip("0").rstrip(".") + " epochs"


def _best_step(recipe: Recipe) -> None:
    best, patience, metric = (
        recipe[name] for name in ("load_best_model_at_end", "early_stopping_patience", "metric_for_best_model")
    )
    if best.is_on:
        recipe.put("export.select", "best", best)
    if patience.is_on:
        recipe.carry(patience, "eval.patience")
    if best.is_on or patience.is_on:
        recipe.needless("A lower validation loss, or a higher reward, is better.", "greater_is_better")
        judge = metric if metric.text else recipe["predict_with_generate"]  # With that, ms-swift's default is ROUGE.
        ours = "reward" if recipe.task == "grpo" else "loss"
        if judge.is_on and judge.word.removeprefix("eval_") != ours:
            judge.refuse(f"zlaunch compares steps by their validation {ours}.")
        metric.settle(Outcome.NEEDLESS, "zlaunch does the same.")
    best.settle(Outcome.NEEDLESS, "It is off.")


def trackers(recipe: Recipe, setting: Setting) -> None:
    names = [name.lower() for name in setting.names]
    if known := [name for name in names if name in TRACKERS]:
        recipe.put("report_to", known, setting)
    if set(names) - {*TRACKERS, "none"}:
        setting.alter(f"`report_to` takes {', '.join(TRACKERS)}.")
    setting.settle(Outcome.NEEDLESS, "It is off.")


def hub(recipe: Recipe) -> None:
    push, repo, private = (recipe[name] for name in ("push_to_hub", "hub_model_id", "hub_private_repo"))
    if not push.is_on:
        recipe.needless("Nothing is uploaded.", "push_to_hub", "hub_model_id", "hub_private_repo")
        return
    section = {"repo": repo.text or Path(recipe["output_dir"].text).name, "private": private.value is not False}
    change = "The repository is private. `hub.private: false` makes it public." if private.is_unset else ""
    recipe.put("hub", section, push, repo, private, change=change)
