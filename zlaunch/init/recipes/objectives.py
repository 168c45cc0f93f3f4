"""The rules for the loss of preferences, reward models and distillation. They know a setting by its name in TRL."""

from typing import Any

from zlaunch.init.ledger import Outcome, Reasons, Setting
from zlaunch.init.recipes.recipe import Recipe

# Each of the tools' trainers, with the task that does its work.
TASKS = {
    "sft": "sft",
    "classify": "classify",
    "dpo": "dpo",
    "orpo": "dpo",
    "simpo": "dpo",
    "kto": "kto",
    "reward": "reward",
    "gkd": "distill",
    "distillation": "distill",
    "grpo": "grpo",
}
# TRL's, which the other tools inherit unless they say otherwise.
_OF_PREFERENCES = {"beta": 0.1, "disable_dropout": True}
DEFAULTS: dict[str, dict[str, Any]] = {
    "dpo": _OF_PREFERENCES | {"loss_type": "sigmoid"},
    "orpo": _OF_PREFERENCES,
    "simpo": _OF_PREFERENCES | {"simpo_gamma": 0.5, "cpo_alpha": 1},
    "kto": _OF_PREFERENCES | {"desirable_weight": 1, "undesirable_weight": 1},
    "reward": {"disable_dropout": True},
    "gkd": {"beta": 0.5, "lmbda": 0.5, "temperature": 0.9, "max_new_tokens": 128, "disable_dropout": True},
    "distillation": {"beta": 1, "lmbda": 1, "temperature": 1, "max_completion_length": 512},
    "grpo": {
        "num_generations": 8,
        "max_completion_length": 512,
        "temperature": 1,
        "beta": 0,
        "loss_type": "dapo",
        "scale_rewards": "group",
    },
}
SFT_TERM = "zlaunch averages the chosen answers' cross-entropy over all of a step's tokens at once."
SMOOTHING = (
    "zlaunch smooths this loss as older TRL did. Today's does not, so remove `train.label_smoothing` to follow it."
)
NO_TEACHER = "zlaunch runs the teacher itself, over all of its vocabulary. Name it in `distill.teacher`."

REASONS = Reasons(
    idle={"1": "top_p repetition_penalty", "0": "top_k min_p", "-1": "top_k"},
    needless={
        "It belongs to another loss than this recipe's.": (
            "simpo_gamma cpo_alpha *desirable_weight kto_*_weight center_rewards_coefficient discopop_tau"
        ),
        "zlaunch plans where the teacher is kept.": "offload_teacher_model teacher_deepspeed teacher_model_type",
    },
    changed={"zlaunch compares all of the teacher's tokens, and not only its likeliest.": "gkd_logits_topk"},
    lacking={
        "This task's loss has no term for the answers' cross-entropy.": "rpo_alpha pref_ftx",
        "zlaunch has no such term in its loss.": "ld_alpha *use_weighting pref_bco_weight alpha",
        "The reference is the model that training starts from.": "*sync_ref_model ref_model* ref_adapters",
        "The teacher writes no answers in zlaunch. Generate them first, and train on that file.": "seq_kd",
        NO_TEACHER: "teacher_model_server teacher_adapters",
        "This task samples by the temperature alone.": "top_p top_k min_p",
    },
)


def choose(recipe: Recipe, objective: str, *sources: Setting, **defaults: Any) -> None:
    """Sets the task of one of `TASKS`. `defaults` are those in which the tool differs from TRL."""
    recipe.set_task(TASKS[objective], *sources)
    recipe.objective = objective
    recipe.defaults |= DEFAULTS.get(objective, {}) | defaults


def has_reference(recipe: Recipe) -> bool:
    return recipe.objective in ("dpo", "kto") or (recipe.objective == "grpo" and recipe["beta"].is_on)


def loss(recipe: Recipe) -> None:
    """Converts the settings of the objective's loss. GRPO has rules of its own."""
    if recipe.task in ("dpo", "kto"):
        recipe.carry(recipe["beta"], "train.beta")
    if rule := RULES.get(recipe.objective):
        rule(recipe)
    if recipe.task != "grpo":
        recipe.needless("This objective does not read it.", "beta")
    if not recipe["sync_ref_model"].is_on:
        recipe.needless("The reference is never updated.", "*ref_model_mixup_alpha", "*ref_model_sync_steps")
    if (dropout := recipe.given("disable_dropout")).value is False and recipe.task in ("dpo", "kto", "reward", "grpo"):
        dropout.alter("zlaunch turns the base model's own dropout off, if it has any.")
    elif dropout.value is False:
        dropout.settle(Outcome.NEEDLESS, "zlaunch does the same.")


def _dpo(recipe: Recipe) -> None:
    kinds, weights = recipe["loss_type"], recipe["loss_weights"]
    names = [name.lower() for name in kinds.names]
    amounts = numbers_of(weights, len(names))
    terms = dict(zip(names, amounts, strict=True))
    sft_weight = terms.pop("sft", 0)
    if list(terms) not in (["sigmoid"], ["ipo"]) or len(set(names)) < len(names):
        kinds.refuse("Beside a reference, zlaunch has the losses sigmoid and ipo, alone or with sft.")
        weights.settle(Outcome.NEEDLESS, f"`{kinds.name}` is not carried over.")
        return
    [(name, weight)] = terms.items()
    recipe.put("train.loss", name, kinds)
    if weight != 1:
        weights.refuse(f"The {name} loss has the weight 1 in zlaunch.")
    alpha = recipe["rpo_alpha"]
    sources = [setting for setting, amount in ((kinds, sft_weight), (alpha, alpha.number)) if amount]
    _sft_term(recipe, sft_weight + (alpha.number or 0), *sources)
    weights.settle(Outcome.CARRIED, "train.sft_weight" if sft_weight else "train.loss")
    if name == "sigmoid" and (smoothing := recipe["label_smoothing"]).is_on:
        recipe.carry(smoothing, "train.label_smoothing")
    elif name == "ipo":
        recipe.needless("IPO does not read it.", "label_smoothing")


def _orpo(recipe: Recipe) -> None:
    """TRL's cross-entropy covers the prompt too, and those of LlamaFactory and ms-swift the answer alone."""
    recipe.put("train.loss", "orpo")
    prompts = recipe["nll_covers_the_prompt"]
    recipe.put("train.sft_prompts", prompts.is_on, prompts, change=SFT_TERM)
    if (more := recipe["rpo_alpha"]).number:
        _sft_term(recipe, 1 + more.number, more)


def _simpo(recipe: Recipe) -> None:
    recipe.put("train.loss", "simpo")
    kind, ratio = recipe["loss_type"], recipe["gamma_beta_ratio"]
    # The paper's code calls its loss sigmoid, which in the other tools is CPO's.
    if kind.word == ("simpo" if ratio.number is None else "sigmoid"):
        kind.settle(Outcome.CARRIED, "train.loss")
    if ratio.number is not None:
        recipe.put("train.margin", round(ratio.number * (recipe["beta"].number or 0), 12), ratio)
    else:
        recipe.carry(recipe["simpo_gamma"], "train.margin")
    if (alpha := recipe["cpo_alpha"]).is_on:
        _sft_term(recipe, alpha.value, alpha)
    alpha.settle(Outcome.NEEDLESS, "It is off.")
    if (smoothing := recipe["label_smoothing"]).is_on:
        recipe.carry(smoothing, "train.label_smoothing")


def _sft_term(recipe: Recipe, weight: Any, *sources: Setting) -> None:
    if weight:
        recipe.put("train.sft_weight", weight, *sources, change=f"It is `train.sft_weight`. {SFT_TERM}")


def _kto(recipe: Recipe) -> None:
    recipe.carry(recipe["desirable_weight"], "train.desirable_weight")
    recipe.carry(recipe["undesirable_weight"], "train.undesirable_weight")
    if (kind := recipe["loss_type"]).word not in ("", "kto"):
        kind.refuse("zlaunch has KTO's own loss alone.")
    kind.settle(Outcome.NEEDLESS, "zlaunch does the same.")
    if (rows := recipe["per_device_train_batch_size"]).count != recipe.has("train.batch_size"):
        rows.alter(
            "It is a factor of `train.batch_size`. zlaunch estimates KTO's KL term once, from all of a step's rows, "
            "and the tool anew for each micro-batch."
        )


def _reward(recipe: Recipe) -> None:
    if (centering := recipe["center_rewards_coefficient"]).is_on:
        recipe.carry(centering, "train.center_rewards")
    centering.settle(Outcome.NEEDLESS, "It is off.")
    if (labels := recipe["num_labels"]).value == 1:
        labels.settle(Outcome.NEEDLESS, "A reward model gives one score.")


def _distill(recipe: Recipe) -> None:
    teacher = recipe["teacher_model_name_or_path"]
    if teacher.text:
        recipe.put("distill.teacher", teacher.written, teacher)
    else:
        recipe.read_as("teacher_model_name_or_path", "none").refuse(NO_TEACHER)
    if (revision := recipe["teacher_model_revision"]).text not in ("", "main"):
        recipe.put("distill.revision", revision.text, revision)
    revision.settle(Outcome.NEEDLESS, "It is the default.")
    if recipe.has("model.trust_remote_code"):
        recipe.put("distill.trust_remote_code", True)
    beta = recipe["beta"]
    recipe.put("distill.kl", {"0": "forward", "1": "reverse"}.get(beta.word, beta.value), beta)

    share, temperature = recipe["lmbda"], recipe["temperature"]
    change = "zlaunch draws for each step whether the student writes the answers, and the tool for each micro-batch."
    recipe.put("distill.on_policy", share.value, share, change=change if 0 < (share.number or 0) < 1 else "")
    if share.value == 1:
        recipe.values.get("data", {}).pop("train_on", None)  # No answer of the data trains.
    if recipe.objective == "distillation" and (shuffle := recipe["shuffle_dataset"]).value is False:
        recipe.put("data.shuffle", False, shuffle)
    if recipe["temperature_softens_the_loss"].is_on:
        recipe.carry(temperature, "distill.temperature")
    elif share.is_on:
        recipe.carry(temperature, "distill.sampling_temperature")
    length = recipe["max_new_tokens"]
    if share.is_on:
        recipe.carry(length if length.is_on else recipe["max_completion_length"], "distill.max_new_tokens")
        recipe.needless(f"`{length.name}` counts in its place.", "max_completion_length")
        if (longest := recipe.has("data.max_length")) and (room := recipe.has("distill.max_new_tokens")):
            change = "`data.max_length` is longer by `distill.max_new_tokens`, since a prompt must leave room for them."
            recipe.put("data.max_length", longest + room, recipe["max_length"], change=change)
    sampling = ("temperature", "max_new_tokens", "max_completion_length", "top_p", "top_k", "min_p")
    if not share.is_on:
        recipe.needless("The student samples nothing.", *sampling)
    if (alpha := recipe["sft_alpha"]).is_on and share.value != 1:
        recipe.carry(alpha, "distill.ce_weight")
    alpha.settle(Outcome.NEEDLESS, "It is off, or no answer of the data trains.")


def numbers_of(setting: Setting, count: int) -> list[float]:
    """The weights of so many terms, which are 1 unless the setting lists them."""
    numbers = [Setting(setting.key, name).number for name in setting.names]
    if len(numbers) == count and None not in numbers:
        return [number for number in numbers if number is not None]
    if numbers:
        setting.refuse(f"It must list {count} number{'' if count == 1 else 's'}.")
    return [1] * count


RULES = {
    "dpo": _dpo,
    "orpo": _orpo,
    "simpo": _simpo,
    "kto": _kto,
    "reward": _reward,
    "gkd": _distill,
    "distillation": _distill,
}
