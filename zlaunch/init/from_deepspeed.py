"""Converts DeepSpeed's batch sizes, optimizer, schedule, precision and ZeRO settings.

Each may stand in a DeepSpeed JSON, or in the accelerate config that names it.
"""

from zlaunch.init.ledger import Config, Ledger, Outcome, Setting, first_given
from zlaunch.spec.schema import ZeroOptimizationSpec

PARALLEL_SIZE = "parallelism_config.parallelism_config_{}_size"
GROUPS_MUST_DIVIDE = (
    "`zero.sequence_parallel` must divide the number of GPUs. Without it, zlaunch splits rows only as far as they need."
)

OPTIMIZERS = {"adamw": "adamw", "adam": "adamw", "fusedadam": "adamw", "cpuadam": "adamw", "sgd": "sgd"}
COMPRESSING = ("onebitadam", "zerooneadam")
SCHEDULES = {"warmuplr": "constant", "warmupdecaylr": "linear", "warmupcosinelr": "cosine"}
# What zlaunch has no key for: the value that agrees with it, and how to say so.
FIXED = {
    "optimizer.params.bias_correction": (True, "zlaunch's AdamW corrects its bias."),
    "optimizer.params.amsgrad": (False, "zlaunch's AdamW has no AMSGrad."),
    "optimizer.params.momentum": (0, "zlaunch's optimizers take no `momentum`."),
    "optimizer.params.nesterov": (False, "zlaunch's optimizers take no `momentum`."),
    "scheduler.params.warmup_min_lr": (0, "zlaunch's warm-up starts at 0."),
    "scheduler.params.warmup_min_ratio": (0, "zlaunch's warm-up starts at 0."),
    "scheduler.params.warmup_type": ("linear", "zlaunch's warm-up is linear."),
    "scheduler.params.last_batch_iteration": (-1, "A new run starts its schedule at the beginning."),
}
# DeepSpeed's defaults.
LEARNING_RATE = 1e-3
WARMUP_STEPS = 1000
TORCH_WEIGHT_DECAY = 0.01

KEY = "train.precision"
MIXED = {"false": "fp32", "fp16": "fp16", "bf16": "bf16"}  # YAML reads `no` as false.
AUTOCAST = {"bfloat16": "bf16", "bf16": "bf16", "float16": "fp16", "fp16": "fp16", "half": "fp16"}

LIKE_STAGE_0 = "It becomes stage 1, zlaunch's lowest: the weights stay whole, and the optimizer is partitioned."
ACCELERATES_STAGE = 2


class DeepSpeedLedger(Ledger):
    """The ledger of an accelerate config and a DeepSpeed JSON. The one that is not there is empty."""

    def __init__(self, accelerate: Config, deepspeed: Config) -> None:
        super().__init__([accelerate, deepspeed])
        self.accelerate = accelerate
        self.deepspeed = deepspeed


def convert_speed(ledger: DeepSpeedLedger) -> None:
    """Converts the settings for long rows, and compiling. One that is off is left to `auto`."""
    accelerate, deepspeed = ledger.accelerate, ledger.deepspeed
    sizes = [accelerate[PARALLEL_SIZE.format(kind)] for kind in ("sp", "cp")] + [deepspeed["sequence_parallel_size"]]
    if sizes := [size for size in sizes if (size.count or 1) > 1]:
        ledger.carry(first_given(*sizes), "zero.sequence_parallel")
        ledger.notes.append(GROUPS_MUST_DIVIDE)
    if (offload := deepspeed["activation_checkpointing.cpu_checkpointing"]).is_on:
        ledger.put("zero.offload_activations", True, offload)
    backends = (accelerate["dynamo_config.dynamo_backend"], accelerate["dynamo_backend"])
    if switches := [switch for switch in (*backends, deepspeed["compile.deepcompile"]) if switch.is_on]:
        ledger.put("train.compile", True, *switches)


def convert_batch(ledger: DeepSpeedLedger, ranks: int | None) -> None:
    """Turns DeepSpeed's three batch numbers into the global `train.batch_size` and its cap for one GPU."""
    total = ledger.deepspeed["train_batch_size"]
    micro = ledger.deepspeed["train_micro_batch_size_per_gpu"]
    accumulation = first_given(
        ledger.deepspeed["gradient_accumulation_steps"],
        ledger.accelerate["deepspeed_config.gradient_accumulation_steps"],
    )
    for setting in (total, micro, accumulation):
        if setting.value is not None and not setting.count:
            setting.settle(Outcome.DROPPED, "It is not a whole number above 0.")
    sharing = ledger.values.get("zero", {}).get("sequence_parallel", 1)
    splits_tensors = (ledger.accelerate[PARALLEL_SIZE.format("tp")].count or 1) > 1
    ranks = ranks // sharing if ranks and ranks % sharing == 0 and not splits_tensors else None
    # Left out, it is 1, unless the other two decide it.
    passes = 1 if accumulation.is_unset else accumulation.count
    factors = {"rows on a GPU": micro.count, "accumulation steps": passes, "GPUs": ranks}
    if sharing > 1:
        factors = {"rows of a group": micro.count, "accumulation steps": passes, "groups of GPUs": ranks}
    formula = " x ".join(f"{name} ({count})" if count else name for name, count in factors.items())
    product = micro.count * passes * ranks if micro.count and passes and ranks else None

    if total.count:
        ledger.put("train.batch_size", total.count, total)
        if accumulation.count and product and product != total.count:
            accumulation.settle(Outcome.DROPPED, f"{formula} is not `train_batch_size`, which counts.")
        elif accumulation.count and ranks and not micro.count and total.count % (accumulation.count * ranks) == 0:
            ledger.put("train.micro_batch_size", total.count // (accumulation.count * ranks), accumulation)
        accumulation.settle(Outcome.NEEDLESS, "zlaunch derives the accumulation from `train.batch_size`.")
    elif product:
        ledger.put("train.batch_size", product)
        for setting in (total, accumulation):
            setting.settle(Outcome.CARRIED, f"train.batch_size: {formula}")
    else:
        advice = f"Set `train.batch_size`, which counts a step's rows over all GPUs, to {formula}."
        if unknown := [setting for setting in (total, accumulation) if setting.is_auto or setting.count]:
            for setting in unknown:
                setting.settle(Outcome.DROPPED, f"The config leaves the whole batch open. {advice}")
        else:
            ledger.notes.append(advice)

    if micro.count:
        ledger.put("train.micro_batch_size", micro.count, micro)
    micro.settle(Outcome.NEEDLESS, "zlaunch chooses what fits, and the result stays the same.")


def convert_optimizer(ledger: DeepSpeedLedger) -> None:
    has_optimizer = _optimizer(ledger)
    schedule = _schedule(ledger)
    _learning_rate(ledger, has_optimizer, schedule)
    _clipping(ledger)
    for key, (agreeing, why) in FIXED.items():
        setting = ledger.deepspeed[key]
        setting.settle(Outcome.NEEDLESS if setting.value in (None, agreeing) else Outcome.DROPPED, why)


def _optimizer(ledger: DeepSpeedLedger) -> bool:
    """Returns whether the config names an optimizer that zlaunch has."""
    config = ledger.deepspeed
    kind = config["optimizer.type"]
    decay = config["optimizer.params.weight_decay"]
    mode = first_given(config["optimizer.params.adam_w_mode"], config["optimizer.params.adamw_mode"])
    if kind.word in COMPRESSING:
        ledger.put("train.optimizer", "adamw", kind, change="It becomes AdamW, with no compression.")
    elif kind.word not in OPTIMIZERS:
        why = "Only AdamW and plain SGD come over, and another optimizer's numbers would not suit them."
        config.set_aside(config.under("optimizer"), Outcome.DROPPED, why)
        if kind.word:
            config.set_aside(config.under("scheduler.params.warmup_max_lr"), Outcome.DROPPED, why)
        return False
    ledger.put("train.optimizer", OPTIMIZERS.get(kind.word, "adamw"), kind)
    if kind.word != "sgd":
        ledger.carry(config["optimizer.params.betas"], "train.betas")
        ledger.carry(config["optimizer.params.eps"], "train.epsilon")
    is_plain_adam = mode.value is False and kind.word != "adamw"
    if is_plain_adam and (decay.value or decay.is_auto):
        mode.settle(Outcome.DROPPED, "zlaunch's weight decay is AdamW's, and never an L2 penalty.")
    if decay.is_unset and config["optimizer.params.torch_adam"].value is True and not is_plain_adam:
        ledger.assume("train.weight_decay", TORCH_WEIGHT_DECAY, "that is the default of torch's AdamW.")
    mode.settle(Outcome.NEEDLESS, "zlaunch's weight decay is AdamW's.")
    if ledger.carry(decay, "train.weight_decay") and decay.value:
        ledger.notes.append("`train.weight_decay` spares biases and norms, as transformers' Trainer does.")
    return True


def _schedule(ledger: DeepSpeedLedger) -> str | None:
    config = ledger.deepspeed
    kind = config["scheduler.type"]
    warmup = config["scheduler.params.warmup_num_steps"]
    schedule = SCHEDULES.get(kind.word)
    if not schedule:
        why = "zlaunch's schedules are cosine, linear and constant. Choose one as `train.schedule`."
        config.set_aside(config.under("scheduler"), Outcome.DROPPED, why)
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
    if schedule == "cosine":
        ledger.carry(config["scheduler.params.cos_min_ratio"], "train.min_lr_ratio")
    if warmup.value != 0 and config["scheduler.params.warmup_type"].is_unset:
        ledger.notes.append("DeepSpeed's warm-up is logarithmic by default, and zlaunch's is linear.")
    return schedule


def _learning_rate(ledger: DeepSpeedLedger, has_optimizer: bool, schedule: str | None) -> None:
    """Converts the scheduler's peak rate, or else the optimizer's rate."""
    peak = ledger.deepspeed["scheduler.params.warmup_max_lr"]
    rate = ledger.deepspeed["optimizer.params.lr"]
    if schedule == "cosine":
        peak.settle(Outcome.DROPPED, "WarmupCosineLR takes no such key. It follows the optimizer's rate.")
    else:
        if schedule == "linear" and peak.is_unset and rate.value not in (None, LEARNING_RATE):
            ledger.notes.append(
                f"With no `warmup_max_lr`, WarmupDecayLR peaks at {LEARNING_RATE}, whatever the optimizer's rate. "
                "`train.learning_rate` is the optimizer's."
            )
        rate = first_given(peak, rate)
    if isinstance(rate.value, dict | list):
        rate.settle(Outcome.DROPPED, "`train.learning_rate` is one number.")
    elif has_optimizer and rate.is_unset:
        ledger.assume("train.learning_rate", LEARNING_RATE, "that is DeepSpeed's default, and high for a fine-tune.")
    elif not ledger.carry(rate, "train.learning_rate") and rate.is_unset:
        ledger.notes.append(
            "No learning rate came over. Copy it, the schedule and the epochs from your script to `train`."
        )


def _clipping(ledger: DeepSpeedLedger) -> None:
    """Converts gradient clipping. Left out, it is 1.0 in DeepSpeed and in zlaunch."""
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


def convert_precision(ledger: DeepSpeedLedger) -> None:
    config = ledger.deepspeed
    legacy = ledger.accelerate["fp16"]
    mixed = first_given(ledger.accelerate["deepspeed_config.mixed_precision"], ledger.accelerate["mixed_precision"])
    switches = {"bf16": first_given(config["bf16.enabled"], config["bfloat16.enabled"]), "fp16": config["fp16.enabled"]}
    on = [name for name, switch in switches.items() if switch.value is True]
    autocast = config["torch_autocast.enabled"], config["torch_autocast.dtype"]
    chosen = None

    if len(on) > 1:
        for switch in switches.values():
            switch.settle(Outcome.DROPPED, f"bf16 and fp16 can't both be on. Choose one as `{KEY}`.")
    elif on:
        chosen = on[0]
        ledger.put(KEY, chosen, switches[chosen])
    elif autocast[0].value is True and (chosen := AUTOCAST.get(autocast[1].word.removeprefix("torch."))):
        ledger.put(KEY, chosen, *autocast, change=f"`{KEY}: {chosen}` holds the weights in that type too.")
    elif chosen := MIXED.get(mixed.word):
        ledger.put(KEY, chosen, mixed)
    elif mixed.word == "fp8":
        chosen = "bf16"
        ledger.put(KEY, chosen, mixed, change="zlaunch has no fp8, so it becomes bf16.")
    elif legacy.value is True:
        chosen = "fp16"
        ledger.put(KEY, chosen, legacy)
    elif config and not config.under("amp") and all(s.value is False or s.written is None for s in switches.values()):
        chosen = "fp32"
        ledger.assume(KEY, chosen, "the config turns neither bf16 nor fp16 on. Remove it for half precision.")
    elif mixed.value is None and not any(switch.is_auto for switch in switches.values()):
        ledger.notes.append(f"No precision came over, so `{KEY}` is auto: bf16 where the GPUs have it.")

    for switch in (*switches.values(), legacy):
        if switch.value is False:
            switch.settle(Outcome.NEEDLESS, "It is turned off.")
        elif switch.is_auto:
            why = f"`{KEY}` is {chosen}." if chosen else f"`{KEY}` is auto too: bf16 where the GPUs have it, else fp16."
            switch.settle(Outcome.NEEDLESS, why)
        elif switch.value not in (None, True):
            switch.settle(Outcome.DROPPED, "It is neither true nor false.")
    if chosen and MIXED.get(mixed.word) == chosen:
        mixed.settle(Outcome.CARRIED, KEY)
    elif mixed.value is not None:
        mixed.settle(Outcome.DROPPED, f"`{KEY}` is {chosen}, by another key." if chosen else f"`{KEY}` can't take it.")
    if chosen in ("bf16", "fp32"):
        config.set_aside(config.under("fp16"), Outcome.NEEDLESS, "It is for fp16, which is off.")


def convert_zero(ledger: DeepSpeedLedger) -> None:
    setting = first_given(
        ledger.deepspeed["zero_optimization.stage"],
        ledger.deepspeed["zero_optimization"],  # true, in the oldest configs
        ledger.accelerate["deepspeed_config.zero_stage"],
    )
    if setting.word in ("0", "false"):
        ledger.put("zero.stage", 1, setting, change=LIKE_STAGE_0)
    elif setting.word == "true":
        ledger.put("zero.stage", 1, setting)
    elif setting.value is None and ledger.accelerate and (setting.is_auto or not ledger.deepspeed):
        ledger.assume("zero.stage", ACCELERATES_STAGE, "that is accelerate's default.")
        setting.settle(Outcome.CARRIED, "zero.stage")
    elif setting.is_unset:
        ledger.assume("zero.stage", 1, "the config sets no stage, which means 0, and zlaunch's lowest is 1.")
    else:
        ledger.carry(setting, "zero.stage")
    stage = ledger.values.get("zero", {}).get("stage", 3)
    _offload(ledger, stage)
    _tuning(ledger, stage)


def _offload(ledger: DeepSpeedLedger, stage: int) -> None:
    def device(of: str, *old_names: str) -> Setting:
        setting = first_given(
            ledger.deepspeed[f"zero_optimization.offload_{of}.device"],
            *(ledger.deepspeed[f"zero_optimization.{name}"] for name in old_names),
            ledger.accelerate[f"deepspeed_config.offload_{of}_device"],
        )
        if setting.is_auto or setting.word in ("none", "false"):
            setting.settle(Outcome.NEEDLESS, "By default, nothing is offloaded.")
        elif setting.word not in ("", "cpu", "nvme", "true"):
            setting.settle(Outcome.DROPPED, "An offload device is none, cpu or nvme.")
        return setting

    optimizer = device("optimizer", "cpu_offload")
    weights = device("param", "cpu_offload_param", "cpu_offload_params")
    if stage < 3:
        weights.settle(Outcome.NEEDLESS, "DeepSpeed offloads the weights at stage 3 alone.")
    offloaded = [setting for setting in (optimizer, weights) if setting.word and not setting.outcome]
    for setting in offloaded:
        changes = []
        if setting.word == "nvme":
            changes.append("zlaunch offloads to the host's RAM, not to NVMe. `zlaunch plan` says whether that fits.")
        if optimizer not in offloaded:
            changes.append("`zero.offload: all` takes the optimizer off the GPUs too.")
        ledger.put("zero.offload", "all" if weights in offloaded else "optimizer", setting, change=" ".join(changes))
    for name, setting in (("optimizer", optimizer), ("param", weights)):
        if setting not in offloaded:
            section = ledger.deepspeed.under(f"zero_optimization.offload_{name}")
            ledger.deepspeed.set_aside([s for s in section if len(s.key) > 2], Outcome.NEEDLESS, "That offload is off.")


def _tuning(ledger: DeepSpeedLedger, stage: int) -> None:
    config = ledger.deepspeed
    carried = []
    for name in ZeroOptimizationSpec.model_fields:
        spellings = dict.fromkeys([name, name.removeprefix("stage3_")])  # DeepSpeed takes both.
        setting = first_given(*(config[f"zero_optimization.{spelling}"] for spelling in spellings))
        if setting.is_auto:
            setting.settle(Outcome.NEEDLESS, "zlaunch sizes it from the model.")
        elif stage < 3 and name.startswith(("stage3_", "sub_group")):
            setting.settle(Outcome.NEEDLESS, "It is for stage 3 alone.")
        elif name == "overlap_comm" and stage == 1 and setting.value:
            setting.settle(Outcome.DROPPED, "At stage 1, it can lose gradients.")
        elif name == "stage3_max_reuse_distance" and setting.value:
            why = "`zero.resident` decides what stays gathered. Above 0, a deep model's second step can take minutes."
            setting.settle(Outcome.DROPPED, why)
        elif ledger.carry(setting, f"zero.deepspeed.zero_optimization.{name}") and setting.count:
            carried.append(name)
    if carried:
        ledger.notes.append("Without the sizes in `zero.deepspeed`, zlaunch fits them to the model. Try removing them.")
    if "reduce_bucket_size" in carried:
        ledger.notes.append("Each GPU allocates all of `reduce_bucket_size` at once, however little trains.")
    elif config["zero_optimization.reduce_bucket_size"].is_unset:
        ledger.notes.append("`reduce_bucket_size` is fitted to the model, where DeepSpeed's default is 5e8.")

    precision = config["communication_data_type"]
    if precision.word:
        ledger.put("zero.deepspeed.communication_data_type", precision.word.replace("bfp16", "bf16"), precision)
    if config["wall_clock_breakdown"].value:
        ledger.carry(config["wall_clock_breakdown"], "zero.deepspeed.wall_clock_breakdown")
