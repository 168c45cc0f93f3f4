"""DeepSpeed's optimizer, scheduler and clipping, as keys of `train`."""

from zlaunch.starter.convert.config import Fate
from zlaunch.starter.convert.ledger import Ledger, first_given

OPTIMIZERS = {"adamw": "adamw", "adam": "adamw", "fusedadam": "adamw", "cpuadam": "adamw", "sgd": "sgd"}
COMPRESSING = ("onebitadam", "zerooneadam")
SCHEDULES = {"warmuplr": "constant", "warmupdecaylr": "linear", "warmupcosinelr": "cosine"}
# What zlaunch has no key for: the value that agrees with it, and how to say so.
FIXED = {
    "optimizer.params.betas": ([0.9, 0.999], "zlaunch's AdamW has betas 0.9 and 0.999."),
    "optimizer.params.eps": (1e-8, "zlaunch's AdamW has an epsilon of 1e-8."),
    "optimizer.params.bias_correction": (True, "zlaunch's AdamW corrects its bias."),
    "optimizer.params.amsgrad": (False, "zlaunch's AdamW has no AMSGrad."),
    "optimizer.params.momentum": (0, "zlaunch's optimizers take no `momentum`."),
    "optimizer.params.nesterov": (False, "zlaunch's optimizers take no `momentum`."),
    "scheduler.params.warmup_min_lr": (0, "zlaunch's warm-up starts at 0."),
    "scheduler.params.warmup_min_ratio": (0, "zlaunch's warm-up starts at 0."),
    "scheduler.params.warmup_type": ("linear", "zlaunch's warm-up is linear."),
    "scheduler.params.cos_min_ratio": (0, "zlaunch's cosine ends at 0."),
    "scheduler.params.last_batch_iteration": (-1, "A new run starts its schedule at the beginning."),
}
# DeepSpeed's defaults.
LEARNING_RATE = 1e-3
WARMUP_STEPS = 1000
TORCH_WEIGHT_DECAY = 0.01


def carry(ledger: Ledger) -> None:
    has_optimizer, schedule = _optimizer(ledger), _schedule(ledger)
    _learning_rate(ledger, has_optimizer, schedule)
    _clipping(ledger)
    for key, (agreeing, why) in FIXED.items():
        setting = ledger.deepspeed[key]
        setting.settle(Fate.NEEDLESS if setting.value in (None, agreeing) else Fate.LOST, why)


def _optimizer(ledger: Ledger) -> bool:
    config = ledger.deepspeed
    kind, decay = config["optimizer.type"], config["optimizer.params.weight_decay"]
    mode = first_given(config["optimizer.params.adam_w_mode"], config["optimizer.params.adamw_mode"])
    if kind.word in COMPRESSING:
        ledger.put("train.optimizer", "adamw", kind, change="It becomes AdamW, with no compression.")
    elif kind.word not in OPTIMIZERS:
        why = "zlaunch has AdamW and plain SGD, and another optimizer's numbers would not suit them."
        config.set_aside(config.under("optimizer"), Fate.LOST, why)
        if kind.word:
            config.set_aside(config.under("scheduler.params.warmup_max_lr"), Fate.LOST, why)
        return False
    ledger.put("train.optimizer", OPTIMIZERS.get(kind.word, "adamw"), kind)
    is_plain_adam = mode.value is False and kind.word != "adamw"
    if is_plain_adam and (decay.value or decay.is_auto):
        mode.settle(Fate.LOST, "zlaunch's weight decay is AdamW's, and never an L2 penalty.")
    if decay.is_unset and config["optimizer.params.torch_adam"].value is True and not is_plain_adam:
        ledger.assume("train.weight_decay", TORCH_WEIGHT_DECAY, "that is the default of torch's AdamW.")
    mode.settle(Fate.NEEDLESS, "zlaunch's weight decay is AdamW's.")
    if ledger.carry(decay, "train.weight_decay") and decay.value:
        ledger.notes.append("`train.weight_decay` spares biases and norms, as transformers' Trainer does.")
    return True


def _schedule(ledger: Ledger) -> str | None:
    config = ledger.deepspeed
    kind, warmup = config["scheduler.type"], config["scheduler.params.warmup_num_steps"]
    if not (schedule := SCHEDULES.get(kind.word)):
        why = "zlaunch's schedules are cosine, linear and constant. Choose one as `train.schedule`."
        config.set_aside(config.under("scheduler"), Fate.LOST, why)
        if not kind.word and config["optimizer.params.lr"].value is not None:
            ledger.assume(
                "train.schedule", "constant", "the config has a rate and no scheduler. Did the script add one?"
            )
        return None
    ledger.put("train.schedule", schedule, kind)
    if warmup.is_unset:
        ledger.assume("train.warmup_steps", WARMUP_STEPS, "that is DeepSpeed's default.")
    ledger.carry(warmup, "train.warmup_steps")
    ledger.carry(config["scheduler.params.total_num_steps"], "train.steps")
    if warmup.value != 0 and config["scheduler.params.warmup_type"].is_unset:
        ledger.notes.append("DeepSpeed's warm-up is logarithmic by default, and zlaunch's is linear.")
    return schedule


def _learning_rate(ledger: Ledger, has_optimizer: bool, schedule: str | None) -> None:
    """A scheduler's peak replaces the optimizer's rate."""
    peak, rate = ledger.deepspeed["scheduler.params.warmup_max_lr"], ledger.deepspeed["optimizer.params.lr"]
    if schedule == "cosine":
        peak.settle(Fate.LOST, "WarmupCosineLR takes no such key. It follows the optimizer's rate.")
    else:
        if schedule == "linear" and peak.is_unset and rate.value not in (None, LEARNING_RATE):
            ledger.notes.append(
                f"With no `warmup_max_lr`, WarmupDecayLR peaks at {LEARNING_RATE}, whatever the optimizer's rate. "
                "`train.learning_rate` is the optimizer's."
            )
        rate = first_given(peak, rate)
    if isinstance(rate.value, dict | list):
        rate.settle(Fate.LOST, "`train.learning_rate` is one number.")
    elif has_optimizer and rate.is_unset:
        ledger.assume("train.learning_rate", LEARNING_RATE, "that is DeepSpeed's default, and high for a fine-tune.")
    elif not ledger.carry(rate, "train.learning_rate") and rate.is_unset:
        ledger.notes.append(
            "No learning rate came over. Copy it, the schedule and the epochs from your script to `train`."
        )


def _clipping(ledger: Ledger) -> None:
    """Left out, it is 1.0 in DeepSpeed and in zlaunch."""
    clipping = first_given(
        ledger.deepspeed["gradient_clipping"],
        ledger.accelerate["deepspeed_config.gradient_clipping"],
        ledger.deepspeed["optimizer.params.max_grad_norm"],
    )
    if clipping.word in ("none", "false"):
        ledger.put("train.max_grad_norm", 0, clipping)
    elif clipping.is_unset:
        ledger.notes.append(
            "The config sets no clipping. zlaunch clips at 1.0; `train.max_grad_norm: 0` turns that off."
        )
    else:
        ledger.carry(clipping, "train.max_grad_norm")
