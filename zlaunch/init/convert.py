"""An accelerate config or a DeepSpeed JSON as keys of a spec, with an account of every key that it held."""

import re
from pathlib import Path

from zlaunch.init.foreign import (
    Ledger,
    Outcome,
    Setting,
    explain_leftovers,
    first_given,
    kind_of,
    read_configs,
    set_aside_unused_sections,
)
from zlaunch.spec.schema import ZeroOptimizationSpec

# MERGED starter.convert.batch: DeepSpeed's three batch numbers, as the spec's global `train.batch_size` and its cap
# for one GPU.

# With any of these, several GPUs work on the same rows.
SHARING_ROWS = [f"parallelism_config.parallelism_config_{kind}_size" for kind in ("tp", "cp", "sp")]


def convert_batch(ledger: Ledger, ranks: int | None) -> None:
    total, micro = ledger.deepspeed["train_batch_size"], ledger.deepspeed["train_micro_batch_size_per_gpu"]
    accumulation = first_given(
        ledger.deepspeed["gradient_accumulation_steps"],
        ledger.accelerate["deepspeed_config.gradient_accumulation_steps"],
    )
    for setting in (total, micro, accumulation):
        if setting.value is not None and not setting.count:
            setting.settle(Outcome.LOST, "It is not a whole number above 0.")
    if any((ledger.accelerate[key].count or 1) > 1 for key in SHARING_ROWS):
        ranks = None
    # Left out, it is 1, unless the other two decide it.
    passes = 1 if accumulation.is_unset else accumulation.count
    factors = {"rows on a GPU": micro.count, "accumulation steps": passes, "GPUs": ranks}
    formula = " x ".join(f"{name} ({count})" if count else name for name, count in factors.items())
    product = micro.count * passes * ranks if micro.count and passes and ranks else None

    if total.count:
        ledger.put("train.batch_size", total.count, total)
        if accumulation.count and product and product != total.count:
            accumulation.settle(Outcome.LOST, f"{formula} is not `train_batch_size`, which counts.")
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
                setting.settle(Outcome.LOST, f"The config leaves the whole batch open. {advice}")
        else:
            ledger.notes.append(advice)

    if micro.count:
        ledger.put("train.micro_batch_size", micro.count, micro)
    micro.settle(Outcome.NEEDLESS, "zlaunch chooses what fits, and the result stays the same.")


# MERGED starter.convert.machines: accelerate's processes and machines, as `launch`.


def convert_machines(ledger: Ledger) -> int | None:
    """Returns the ranks over all machines, if the config says."""
    config = ledger.accelerate
    kind, processes, machines = kind_of(config), config["num_processes"], config["num_machines"]
    if config["use_cpu"].value is True or kind == "multi_cpu":
        ledger.put("launch.device", "cpu", *([config["use_cpu"]] if config["use_cpu"].value is True else []))

    nodes = machines.count or 1
    if nodes == 1:
        for name in ("machine_rank", "main_process_ip", "main_process_port"):
            config[name].settle(Outcome.NEEDLESS, "On one machine, the ranks meet on a free port of their own.")
    if machines.count == 1:
        machines.settle(Outcome.NEEDLESS, "One machine is the default, except under SLURM.")
    elif ledger.carry(machines, "launch.nodes"):
        _meeting_place(ledger, nodes)

    if processes.value == -1:
        processes.settle(Outcome.NEEDLESS, "By default, each visible GPU gets a rank.")
    elif kind == "no":
        if processes.value not in (None, 1):
            processes.settle(Outcome.LOST, "With `distributed_type: NO`, accelerate starts one process.")
        ledger.put("launch.processes", 1, processes)
        return nodes
    elif not processes.count:
        ledger.carry(processes, "launch.processes")
    elif processes.count % nodes:
        processes.settle(
            Outcome.LOST, f"{nodes} machines can't share it evenly. Set `launch.processes`, for each machine."
        )
    else:
        each = processes.count // nodes
        change = f"`launch.processes` counts the ranks on each machine, so it is {each}." if nodes > 1 else ""
        ledger.put("launch.processes", each, processes, change=change)
    return processes.count


def _meeting_place(ledger: Ledger, nodes: int) -> None:
    rank, host, port = (ledger.accelerate[name] for name in ("machine_rank", "main_process_ip", "main_process_port"))
    if rank.count and rank.count >= nodes:
        rank.settle(Outcome.LOST, f"{nodes} machines are numbered from 0 to {nodes - 1}.")
    elif ledger.carry(rank, "launch.node_rank"):
        ledger.notes.append(
            "Each machine needs its own `launch.node_rank`: give the others launch.node_rank=N on the command line. "
            "Under SLURM, remove it and `launch.address`. All machines must share `output`."
        )

    name = host.value if isinstance(host.value, str) else ""
    if re.fullmatch(r"[0-9a-fA-F]{0,4}(:[0-9a-fA-F]{0,4}){2,7}", name):
        name = f"[{name}]"
    elif not re.fullmatch(r"\w[\w.-]{0,252}", name, re.ASCII):
        for setting in (host, port):
            setting.settle(Outcome.LOST, "`main_process_ip` names no host.")
        ledger.notes.append("Outside SLURM, set `launch.address` to machine 0's HOST or HOST:PORT.")
        return
    if port.count and port.count < 2**16:
        ledger.put("launch.address", f"{name}:{port.count}", host, port)
    else:
        ledger.put("launch.address", name, host)
        if port.value is not None:
            port.settle(Outcome.LOST, "A port is a number from 1 to 65535.")


# MERGED starter.convert.optimizer: DeepSpeed's optimizer, scheduler and clipping, as keys of `train`.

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


def convert_optimizer(ledger: Ledger) -> None:
    has_optimizer, schedule = _optimizer(ledger), _schedule(ledger)
    _learning_rate(ledger, has_optimizer, schedule)
    _clipping(ledger)
    for key, (agreeing, why) in FIXED.items():
        setting = ledger.deepspeed[key]
        setting.settle(Outcome.NEEDLESS if setting.value in (None, agreeing) else Outcome.LOST, why)


def _optimizer(ledger: Ledger) -> bool:
    config = ledger.deepspeed
    kind, decay = config["optimizer.type"], config["optimizer.params.weight_decay"]
    mode = first_given(config["optimizer.params.adam_w_mode"], config["optimizer.params.adamw_mode"])
    if kind.word in COMPRESSING:
        ledger.put("train.optimizer", "adamw", kind, change="It becomes AdamW, with no compression.")
    elif kind.word not in OPTIMIZERS:
        why = "zlaunch has AdamW and plain SGD, and another optimizer's numbers would not suit them."
        config.set_aside(config.under("optimizer"), Outcome.LOST, why)
        if kind.word:
            config.set_aside(config.under("scheduler.params.warmup_max_lr"), Outcome.LOST, why)
        return False
    ledger.put("train.optimizer", OPTIMIZERS.get(kind.word, "adamw"), kind)
    is_plain_adam = mode.value is False and kind.word != "adamw"
    if is_plain_adam and (decay.value or decay.is_auto):
        mode.settle(Outcome.LOST, "zlaunch's weight decay is AdamW's, and never an L2 penalty.")
    if decay.is_unset and config["optimizer.params.torch_adam"].value is True and not is_plain_adam:
        ledger.assume("train.weight_decay", TORCH_WEIGHT_DECAY, "that is the default of torch's AdamW.")
    mode.settle(Outcome.NEEDLESS, "zlaunch's weight decay is AdamW's.")
    if ledger.carry(decay, "train.weight_decay") and decay.value:
        ledger.notes.append("`train.weight_decay` spares biases and norms, as transformers' Trainer does.")
    return True


def _schedule(ledger: Ledger) -> str | None:
    config = ledger.deepspeed
    kind, warmup = config["scheduler.type"], config["scheduler.params.warmup_num_steps"]
    if not (schedule := SCHEDULES.get(kind.word)):
        why = "zlaunch's schedules are cosine, linear and constant. Choose one as `train.schedule`."
        config.set_aside(config.under("scheduler"), Outcome.LOST, why)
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
        peak.settle(Outcome.LOST, "WarmupCosineLR takes no such key. It follows the optimizer's rate.")
    else:
        if schedule == "linear" and peak.is_unset and rate.value not in (None, LEARNING_RATE):
            ledger.notes.append(
                f"With no `warmup_max_lr`, WarmupDecayLR peaks at {LEARNING_RATE}, whatever the optimizer's rate. "
                "`train.learning_rate` is the optimizer's."
            )
        rate = first_given(peak, rate)
    if isinstance(rate.value, dict | list):
        rate.settle(Outcome.LOST, "`train.learning_rate` is one number.")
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


# MERGED starter.convert.precision: DeepSpeed's `bf16` and `fp16` sections and accelerate's `mixed_precision`, as
# `train.precision`.

KEY = "train.precision"
MIXED = {"false": "fp32", "fp16": "fp16", "bf16": "bf16"}  # `no` is read as false
AUTOCAST = {"bfloat16": "bf16", "bf16": "bf16", "float16": "fp16", "fp16": "fp16", "half": "fp16"}


def convert_precision(ledger: Ledger) -> None:
    config, legacy = ledger.deepspeed, ledger.accelerate["fp16"]
    mixed = first_given(ledger.accelerate["deepspeed_config.mixed_precision"], ledger.accelerate["mixed_precision"])
    switches = {"bf16": first_given(config["bf16.enabled"], config["bfloat16.enabled"]), "fp16": config["fp16.enabled"]}
    on = [name for name, switch in switches.items() if switch.value is True]
    autocast = config["torch_autocast.enabled"], config["torch_autocast.dtype"]
    chosen = None

    if len(on) > 1:
        for switch in switches.values():
            switch.settle(Outcome.LOST, f"bf16 and fp16 can't both be on. Choose one as `{KEY}`.")
    elif on:
        ledger.put(KEY, chosen := on[0], switches[on[0]])
    elif autocast[0].value is True and (chosen := AUTOCAST.get(autocast[1].word.removeprefix("torch."))):
        ledger.put(KEY, chosen, *autocast, change=f"`{KEY}: {chosen}` holds the weights in that type too.")
    elif chosen := MIXED.get(mixed.word):
        ledger.put(KEY, chosen, mixed)
    elif mixed.word == "fp8":
        ledger.put(KEY, chosen := "bf16", mixed, change="zlaunch has no fp8, so it becomes bf16.")
    elif legacy.value is True:
        ledger.put(KEY, chosen := "fp16", legacy)
    elif config and not config.under("amp") and all(s.value is False or s.written is None for s in switches.values()):
        ledger.assume(KEY, chosen := "fp32", "the config turns neither bf16 nor fp16 on. Remove it for half precision.")
    elif mixed.value is None and not any(switch.is_auto for switch in switches.values()):
        ledger.notes.append(f"No precision came over, so `{KEY}` is auto: bf16 where the GPUs have it.")

    for switch in (*switches.values(), legacy):
        if switch.value is False:
            switch.settle(Outcome.NEEDLESS, "It is turned off.")
        elif switch.is_auto:
            why = f"`{KEY}` is {chosen}." if chosen else f"`{KEY}` is auto too: bf16 where the GPUs have it, else fp16."
            switch.settle(Outcome.NEEDLESS, why)
        elif switch.value not in (None, True):
            switch.settle(Outcome.LOST, "It is neither true nor false.")
    if chosen and MIXED.get(mixed.word) == chosen:
        mixed.settle(Outcome.CARRIED, KEY)
    elif mixed.value is not None:
        mixed.settle(Outcome.LOST, f"`{KEY}` is {chosen}, by another key." if chosen else f"`{KEY}` can't take it.")
    if chosen in ("bf16", "fp32"):
        config.set_aside(config.under("fp16"), Outcome.NEEDLESS, "It is for fp16, which is off.")


# MERGED starter.convert.zero: DeepSpeed's stage, offloading and tuning, or their like in FSDP, as `zero`.

LIKE_STAGE_0 = "It becomes stage 1, zlaunch's lowest: the weights stay whole, and the optimizer is partitioned."
# FSDP 1 has a name or a number for each strategy, and FSDP 2 a switch.
FSDP_STAGES = {
    "full_shard": 3, "1": 3, "true": 3, "shard_grad_op": 2, "2": 2, "false": 2, "no_shard": 1, "3": 1,
    "hybrid_shard": 3, "4": 3, "hybrid_shard_zero2": 2, "5": 2,
}  # fmt: skip
ACCELERATES_STAGE = 2


def convert_zero(ledger: Ledger) -> None:
    kind, written = kind_of(ledger.accelerate), ledger.accelerate["distributed_type"]
    if ledger.deepspeed or kind == "deepspeed":
        written.settle(Outcome.CARRIED, "zero")
        stage = _stage(ledger)
        _offload(ledger, stage)
        _tuning(ledger, stage)
    elif kind == "fsdp":
        _fsdp(ledger, written)
    elif kind in ("no", "multi_gpu", "multi_cpu"):
        ledger.put("zero.stage", 1, written, change=LIKE_STAGE_0)
    else:
        written.settle(Outcome.LOST, "zlaunch runs ZeRO, on CUDA GPUs or CPUs.")


def _stage(ledger: Ledger) -> int:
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
    return ledger.values.get("zero", {}).get("stage", 3)


def _offload(ledger: Ledger, stage: int) -> None:
    def device(of: str, *old_names: str) -> Setting:
        setting = first_given(
            ledger.deepspeed[f"zero_optimization.offload_{of}.device"],
            *(ledger.deepspeed[f"zero_optimization.{name}"] for name in old_names),
            ledger.accelerate[f"deepspeed_config.offload_{of}_device"],
        )
        if setting.is_auto or setting.word in ("none", "false"):
            setting.settle(Outcome.NEEDLESS, "By default, nothing is offloaded.")
        elif setting.word not in ("", "cpu", "nvme", "true"):
            setting.settle(Outcome.LOST, "An offload device is none, cpu or nvme.")
        return setting

    optimizer, weights = device("optimizer", "cpu_offload"), device("param", "cpu_offload_param", "cpu_offload_params")
    if stage < 3:
        weights.settle(Outcome.NEEDLESS, "DeepSpeed offloads the weights at stage 3 alone.")
    offloaded = [setting for setting in (optimizer, weights) if setting.word and not setting.fate]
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


def _tuning(ledger: Ledger, stage: int) -> None:
    config, carried = ledger.deepspeed, []
    for name in ZeroOptimizationSpec.model_fields:
        spellings = dict.fromkeys([name, name.removeprefix("stage3_")])  # DeepSpeed takes both
        setting = first_given(*(config[f"zero_optimization.{spelling}"] for spelling in spellings))
        if setting.is_auto:
            setting.settle(Outcome.NEEDLESS, "zlaunch sizes it from the model.")
        elif stage < 3 and name.startswith(("stage3_", "sub_group")):
            setting.settle(Outcome.NEEDLESS, "It is for stage 3 alone.")
        elif name == "overlap_comm" and stage == 1 and setting.value:
            setting.settle(Outcome.LOST, "At stage 1, it can lose gradients.")
        elif name == "stage3_max_reuse_distance" and setting.value:
            why = "`zero.resident` decides what stays gathered. Above 0, a deep model's second step can take minutes."
            setting.settle(Outcome.LOST, why)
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


def _fsdp(ledger: Ledger, kind: Setting) -> None:
    def setting(*names: str) -> Setting:
        spellings = (f"fsdp_config.{prefix}{name}" for name in names for prefix in ("fsdp_", ""))
        return first_given(*(ledger.accelerate[spelling] for spelling in spellings))

    kind.settle(Outcome.CHANGED, "It becomes DeepSpeed's ZeRO, which partitions the same things.")
    strategy = setting("sharding_strategy", "reshard_after_forward")
    stage = FSDP_STAGES.get(strategy.word, 3)
    if strategy.word and strategy.word not in FSDP_STAGES:
        strategy.settle(Outcome.LOST, "FSDP has no such strategy. `zero.stage` is 3, as for FULL_SHARD.")
    is_hybrid = strategy.word.startswith(("hybrid", "4", "5"))
    change = f"Stage {stage} partitions over all machines, not within each." if is_hybrid else ""
    ledger.put("zero.stage", stage, strategy, change=LIKE_STAGE_0 if stage == 1 else change)

    offload, checkpointing = setting("offload_params"), setting("activation_checkpointing")
    if offload.value is True and stage == 3:
        ledger.put("zero.offload", "all", offload)
    elif offload.value is True:
        ledger.put("zero.offload", "optimizer", offload, change=f"Stage {stage} can offload only the optimizer.")
    elif offload.value is False:
        offload.settle(Outcome.NEEDLESS, "By default, nothing is offloaded.")
    if checkpointing.value is False:
        checkpointing.settle(Outcome.NEEDLESS, "`train.gradient_checkpointing` is auto: on only where memory needs it.")
    else:
        ledger.carry(checkpointing, "train.gradient_checkpointing")


def convert(source: Path) -> Ledger:
    ledger = Ledger(*read_configs(source))
    set_aside_unused_sections(ledger)
    ranks = convert_machines(ledger)
    convert_batch(ledger, ranks)
    convert_optimizer(ledger)
    convert_precision(ledger)
    convert_zero(ledger)
    explain_leftovers(ledger)
    return ledger
