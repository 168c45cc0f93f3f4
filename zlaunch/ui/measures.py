"""What the screen and the report call the tasks' measures, and which of them they put first."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from zlaunch.run.metrics import CUT_TEXTS, LOGGED, OF_A_REWARD, validation_figures


class Measure(NamedTuple):
    title: str
    about: str = ""  # how to read its chart
    is_share: bool = False  # Its chart is in percent.
    is_headline: bool = True  # whether its validation value stands among the first figures


REWARD = "reward"
# Their charts come in this order.
_MEASURES = {
    REWARD: Measure("Reward"),
    OF_A_REWARD: Measure("Reward: {}", "Unweighted, where it applies."),
    "reward_std": Measure("Spread of the reward", "Its standard deviation in a step.", is_headline=False),
    "no_signal": Measure("Groups with no signal", "Their rewards are equal, so they teach nothing.", True, False),
    "completion_length": Measure("Completion length", "In tokens, on average."),
    "clipped_ratio": Measure("Completions cut off", "They reached max_new_tokens.", True, False),
    "unscored": Measure("Completions with no reward", "Every reward was None.", is_headline=False),
    "reward_accuracy": Measure("Reward accuracy", "Pairs whose chosen answer has the higher reward.", True),
    "reward_margin": Measure("Reward margin", "The chosen answers' reward, minus the rejected ones'."),
    "reward_chosen": Measure("Chosen reward", "It should stay above that of the rejected.", False, False),
    "reward_rejected": Measure("Rejected reward", "It should fall.", is_headline=False),
    "sft_loss": Measure("Loss on the chosen answers", "Their cross-entropy.", is_headline=False),
    "accuracy": Measure("Accuracy", is_share=True),
    "margin": Measure("Margin", "The chosen answer's score, minus the rejected one's."),
    "absolute_error": Measure("Absolute error", "Of the score, on average."),
    "mean_reward": Measure("Mean reward", "Of all the scored texts.", is_headline=False),
    "kl": Measure("KL divergence"),
    "cross_entropy": Measure("Cross-entropy", "On the data's answers."),
    "agreement": Measure("Agreement", "Where its likeliest token is the teacher's.", True),
    CUT_TEXTS: Measure("Texts cut for {}", "The reward model saw only their ends.", True, False),
    LOGGED: Measure("{}", "Logged by a reward function.", is_headline=False),
}
_SPELLINGS = {"eval_kl": "KL", "eval_cross_entropy": "cross-entropy"}


def measure_of(name: str) -> Measure:
    """What is known of a key of metrics.jsonl. One of a custom task is called by its name."""
    kind, slash, own = name.partition("/")
    if known := _MEASURES.get(kind + slash):
        return known._replace(title=known.title.format(own))
    return Measure(name.replace("_", " ").capitalize())


def in_order(names: list[str]) -> list[str]:
    places = {name: place for place, name in enumerate(_MEASURES)}
    return sorted(names, key=lambda name: places.get("".join(name.partition("/")[:2]), len(places)))


def headlines(values: Mapping[str, Any]) -> dict[str, str]:
    """The keys of the validation figures that come first, with their names in words."""
    figures = validation_figures(values).items()
    keys = {key: name for key, name in figures if measure_of(key.removeprefix("eval_")).is_headline}
    of_rewards = [key for key in keys if key.startswith(f"eval_{OF_A_REWARD}")]
    keys |= {key: key.removeprefix(f"eval_{OF_A_REWARD}").removesuffix("_reward") + " reward" for key in of_rewards}
    keys |= {key: name for key, name in _SPELLINGS.items() if key in keys}
    if "eval_agreement" in keys and values.get("eval_kl") == values.get("eval_loss"):  # It is distillation's loss.
        keys.pop("eval_kl", None)
    if len(of_rewards) == 1:  # It is the reward.
        del keys[of_rewards[0]]
    return keys
