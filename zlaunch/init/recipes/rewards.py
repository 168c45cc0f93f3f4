"""The entries of `grpo.rewards`, as each tool's names for rewards become them."""

from collections.abc import Callable
from typing import Any

from zlaunch.init.ledger import Outcome, Setting
from zlaunch.init.recipes.objectives import numbers_of
from zlaunch.init.recipes.recipe import Recipe
from zlaunch.spec import paths

Entry = dict[str, Any]
# It takes a reward's name and the setting that holds it. Where it makes no entry, it has refused that setting.
Lookup = Callable[[Recipe, str, Setting], Entry | None]

TRLS = ("accuracy_reward", "reasoning_accuracy_reward", "think_format_reward")
# open-r1's registry: each function, and the recipe's key for each of its arguments.
_OF_CODE = {"num_parallel": "parallel_code_exec_per_proc", "provider_type": "code_provider"}
_OF_COSINE = ("min_value_wrong", "max_value_wrong", "min_value_correct", "max_value_correct", "max_len")
OPEN_R1S: dict[str, tuple[str, dict[str, str]]] = {
    "accuracy": ("accuracy_reward", {}),
    "format": ("format_reward", {}),
    "tag_count": ("tag_count_reward", {}),
    "reasoning_steps": ("reasoning_steps_reward", {}),
    "length": ("len_reward", {}),
    "cosine": ("get_cosine_scaled_reward", {name: f"cosine_{name}" for name in _OF_COSINE}),
    "repetition_penalty": (
        "get_repetition_penalty_reward",
        {"ngram_size": "repetition_n_grams", "max_penalty": "repetition_max_penalty"},
    ),
    "soft_overlong_punishment": (
        "get_soft_overlong_punishment",
        {"max_completion_len": "max_completion_len", "soft_punish_cache": "soft_punish_cache"},
    ),
    "code": ("code_reward", _OF_CODE),
    "binary_code": ("binary_code_reward", _OF_CODE),
    "ioi_code": ("ioi_code_reward", {"test_batch_size": "code_eval_test_batch_size", "provider_type": "ioi_provider"}),
    "cf_code": (
        "cf_code_reward",
        {"test_batch_size": "code_eval_test_batch_size", "scoring_mode": "code_eval_scoring_mode"},
    ),
    "code_format": ("get_code_format_reward", {"language": "code_language"}),
}
OPEN_R1_DEFAULTS = {
    "reward_funcs": ["accuracy", "format", "tag_count"],
    "dataset_prompt_column": "prompt",
    "cosine_min_value_wrong": 0,
    "cosine_max_value_wrong": -0.5,
    "cosine_min_value_correct": 0.5,
    "cosine_max_value_correct": 1,
    "cosine_max_len": 1000,
    "repetition_n_grams": 3,
    "repetition_max_penalty": -1,
    "max_completion_len": 16384,
    "soft_punish_cache": 4096,
    "parallel_code_exec_per_proc": 2,
    "code_provider": "e2b",
    "ioi_provider": "piston",
    "code_eval_test_batch_size": 1,
    "code_eval_scoring_mode": "weighted_sum",
    "code_language": "python",
}
SWIFTS_FORMAT = r"^<think>.*?</think>\s*<answer>.*?</answer>$"
AS_A_FUNCTION = "Write it as a function, and add that to `grpo.rewards` as mine.py:function."


def put_rewards(recipe: Recipe, *lists: tuple[Setting, Lookup]) -> None:
    """`lists` are the settings that name rewards, in the order in which the tool weights them."""
    named = [(name, item, find) for whole, find in lists for item in recipe.config.split(whole) for name in item.names]
    if not named:
        recipe.read_as("reward_funcs", "those in the script").refuse("Name the rewards in `grpo.rewards`.")
        return
    weights = recipe["reward_weights"]
    entries = []
    sources = [weights]
    for (name, item, find), weight in zip(named, numbers_of(weights, len(named)), strict=True):
        if entry := find(recipe, name, item):
            entry |= {} if weight == 1 else {"weight": weight}
            entries.append(entry["function"] if list(entry) == ["function"] else entry)
            sources.append(item)
    if entries:
        recipe.put("grpo.rewards", entries, *sources)
    weights.settle(Outcome.NEEDLESS, "No reward is carried over.")


def model(recipe: Recipe, name: str, source: Setting) -> Entry:
    return {"model": name}


def of_trl(recipe: Recipe, name: str, source: Setting) -> Entry | None:
    if name == "get_soft_overlong_punishment":
        return {"function": "overlong", "options": {"limit": 1280, "margin": 256}}  # as `trl grpo` makes it
    if name in TRLS:
        _needs(recipe, "trl")
        return {"function": f"trl.rewards:{name}"}
    return _imported(name, source)


def of_axolotl(recipe: Recipe, name: str, source: Setting) -> Entry | None:
    """What can't be imported is a reward model."""
    return {"model": name} if "/" in name or paths.exists(name) else _imported(name, source)


def of_open_r1(recipe: Recipe, name: str, source: Setting) -> Entry | None:
    if name not in OPEN_R1S:
        return of_trl(recipe, name, source)
    _needs(recipe, "open_r1")
    function, arguments = OPEN_R1S[name]
    return {"function": f"open_r1.rewards:{function}", "name": name} | _options(recipe, arguments)


def of_swift(recipe: Recipe, name: str, source: Setting) -> Entry | None:
    """ms-swift calls its rewards otherwise than TRL does, so only those that zlaunch has built in come over."""
    if name == "accuracy":
        source.alter("`final_answer` compares numbers and text, where ms-swift also knows when two formulas are equal.")
        return {"function": "final_answer", "options": {"column": "solution"}}
    if name == "format":
        source.alter("`format` passes over white space around the completion.")
        return {"function": "format", "options": {"pattern": SWIFTS_FORMAT}}
    if name == "soft_overlong":
        return {"function": "overlong"} | _options(recipe, {"limit": "soft_max_length", "margin": "soft_cache_length"})
    source.refuse(f"zlaunch has no such reward. {AS_A_FUNCTION}")
    return None


def _imported(name: str, source: Setting) -> Entry | None:
    module, _, function = name.rpartition(".")
    if module and all(part.isidentifier() for part in name.split(".")):
        return {"function": f"{module}:{function}"}
    source.refuse(f"It is neither a reward that the tool has, nor a dotted path. {AS_A_FUNCTION}")
    return None


def _options(recipe: Recipe, keys: dict[str, str]) -> Entry:
    settings = {argument: recipe[key] for argument, key in keys.items() if recipe[key].value is not None}
    for setting in settings.values():
        setting.settle(Outcome.CARRIED, "grpo.rewards")
    return {"options": {argument: setting.value for argument, setting in settings.items()}} if settings else {}


def _needs(recipe: Recipe, package: str) -> None:
    note = f"`grpo.rewards` calls functions of the package {package}, so install it where zlaunch runs."
    if note not in recipe.notes:
        recipe.notes.append(note)
