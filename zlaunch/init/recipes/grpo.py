"""The rules for GRPO's sampling, loss and batch. They know a setting by its name in TRL."""

import math

from zlaunch.init.ledger import Outcome, Reasons
from zlaunch.init.recipes.recipe import Recipe

LOSSES = ("dapo", "grpo", "dr_grpo")
SCALES = {"true": "group", "false": "none", "group": "group", "batch": "batch", "none": "none"}
ONE_UPDATE = "zlaunch makes one update from each step's completions, and samples anew."
ONE_TURN = "zlaunch samples one answer to a prompt, with no tools, turns or environment."

REASONS = Reasons(
    idle={
        "1": "num_iterations top_entropy_quantile repetition_penalty reroll_start_fraction",
        "sum_then_normalize": "multi_objective_aggregation",
        "grpo": "advantage_estimator",
    },
    needless={
        "It sets up how completions are generated, and zlaunch samples them from the model that trains.": (
            "use_vllm vllm_mode vllm_device vllm_dtype vllm_model_impl vllm_*port vllm_gpu_* "
            "vllm_server_host vllm_server_base_url vllm_server_timeout "
            "vllm_max_* vllm_enable_* vllm_*_parallel_size vllm_enforce_eager vllm_lora_sync vllm_sync_interval "
            "vllm_limit_mm_* vllm_mm_* vllm_disable_* vllm_use_async_engine ds3_gather_for_generation "
            "cache_implementation use_transformers_* transformers_continuous_* sleep_level offload_model "
            "offload_optimizer offload_bridge move_model_batches use_data_producer prefetch_depth streaming_*_batch "
            "streaming_min_groups reward_num_workers skip_zero_advantage_batches use_liger_loss cast_lm_head_to_fp32"
        ),
        "With one update from each step's completions, the ratio of the policies is 1, so it has no effect.": (
            "epsilon epsilon_high delta importance_sampling_level *off_policy_*mask* *_importance_sampling_*"
        ),
        "It is about logs. The run's report shows rewards and completions.": (
            "log_completions* num_completions_to_print log_*_prompts log_entropy"
        ),
        "It tunes something that is off, or that is not carried over.": (
            "sapo_* vespo_* tau_* fipo_* real_tau max_resample_times entropy_coef_* entropy_target "
            "replay_recompute_logps reroll_max_groups"
        ),
    },
    changed={
        "zlaunch samples from the current weights, and never from those of an earlier step.": (
            "async_generate async_prefetch"
        ),
        "Held-out prompts get as many completions as the others.": "num_generations_eval",
    },
    lacking={
        ONE_UPDATE: "num_iterations replay_buffer_size reroll_start_fraction",
        ONE_TURN: "max_tool_calling_iterations rollout_func multi_turn_scheduler max_turns *gym_env *_pass_dataset",
        "zlaunch samples by temperature, top_k, top_p and min_p alone.": (
            "repetition_penalty generation_kwargs.* stop_words *_regex vllm_quantization"
        ),
        "zlaunch's advantage is the summed reward, less its group's mean.": (
            "multi_objective_aggregation advantage_* kl_in_reward"
        ),
        "zlaunch does not sample again for a group whose rewards are all alike.": "dynamic_sample",
        "zlaunch's GRPO has no such term in its loss.": (
            "top_entropy_quantile entropy_coef use_adaptive_entropy chord_* teacher_model sdar_*"
        ),
    },
)


def grpo(recipe: Recipe) -> None:
    """Follows the rule for the batch, which has counted completions."""
    if recipe.task != "grpo":
        return
    _sampling(recipe)
    _loss(recipe)
    _batch(recipe)
    if (shuffle := recipe["shuffle_dataset"]).value is False:
        recipe.put("data.shuffle", False, shuffle)


def _sampling(recipe: Recipe) -> None:
    recipe.carry(recipe["num_generations"], "grpo.generations")
    recipe.carry(recipe["max_completion_length"], "grpo.max_new_tokens")
    for name in ("temperature", "top_p", "min_p"):
        recipe.carry(recipe[name], f"grpo.{name}")
    if (top_k := recipe["top_k"]).value != -1:  # vLLM's way to say all
        recipe.carry(top_k, "grpo.top_k")
    top_k.settle(Outcome.NEEDLESS, "It is off.")


def _loss(recipe: Recipe) -> None:
    kind = recipe["loss_type"]
    if kind.word in LOSSES:
        recipe.put("grpo.loss", kind.word, kind)
    elif kind.word == "bnpo":
        change = "It becomes dapo, which averages over all of a step's tokens at once, and not over each micro-batch's."
        recipe.put("grpo.loss", "dapo", kind, change=change)
    else:
        kind.refuse(f"zlaunch's losses are {', '.join(LOSSES)}. Choose one as `grpo.loss`.")
    beta, corrected = recipe["beta"], recipe["use_bias_correction_kl"]
    recipe.carry(beta, "grpo.beta")
    if beta.is_on and corrected.value is False:
        beta.alter("zlaunch's KL term has today's TRL's gradient, which is the older one's only near the reference.")
    corrected.settle(Outcome.NEEDLESS, "There is no KL term, or `beta` says how it differs.")
    scale = recipe["scale_rewards"]
    recipe.put("grpo.scale_rewards", SCALES.get(scale.word, scale.word), scale)
    recipe.carry(recipe["mask_truncated_completions"], "grpo.mask_truncated")


def _batch(recipe: Recipe) -> None:
    """The tools count a step's completions, and zlaunch its prompts."""
    completions, group = recipe.has("train.batch_size"), recipe["num_generations"]
    if not completions or not group.count:
        return
    passes = recipe["gradient_accumulation_steps"].count or 1
    total, steps = recipe["generation_batch_size"], recipe["steps_per_generation"]
    sampled = total.count or (steps.count or passes) * completions // passes
    for setting in (setting for setting in (total, steps) if setting.count):
        if sampled == completions:
            setting.settle(Outcome.NEEDLESS, "Each step samples its own completions, as in zlaunch.")
        elif completions % sampled == 0:
            setting.alter("zlaunch samples all of a step's completions at once, so means over a batch take them all.")
        else:
            setting.refuse(f"The tool makes several updates from one batch of completions. {ONE_UPDATE}")
    if sampled % group.count:
        group.refuse(
            f"The tool needs whole groups, and this batch has {sampled} completions. Did it run on more GPUs? "
            "Give their number as --gpus."
        )
    prompts = math.ceil(completions / group.count)
    recipe.put("train.batch_size", prompts)
    recipe.reword("train.batch_size", f"train.batch_size: {prompts} x {group.count} completions")
    if recipe.has("train.epochs"):
        recipe["num_train_epochs"].alter("An epoch's last step trains even if it is short, where the tool drops it.")
