"""DeepSpeed's stage, offloading and tuning, or their like in FSDP, as `zero`."""

from zlaunch.spec.schema import ZeroOptimizationSpec
from zlaunch.starter.convert.config import Fate, Setting
from zlaunch.starter.convert.ledger import Ledger, first_given
from zlaunch.starter.convert.reading import kind_of

LIKE_STAGE_0 = "It becomes stage 1, zlaunch's lowest: the weights stay whole, and the optimizer is partitioned."
# FSDP 1 has a name or a number for each strategy, and FSDP 2 a switch.
FSDP_STAGES = {
    "full_shard": 3, "1": 3, "true": 3, "shard_grad_op": 2, "2": 2, "false": 2, "no_shard": 1, "3": 1,
    "hybrid_shard": 3, "4": 3, "hybrid_shard_zero2": 2, "5": 2,
}  # fmt: skip
ACCELERATES_STAGE = 2


def carry(ledger: Ledger) -> None:
    kind, written = kind_of(ledger.accelerate), ledger.accelerate["distributed_type"]
    if ledger.deepspeed or kind == "deepspeed":
        written.settle(Fate.CARRIED, "zero")
        stage = _stage(ledger)
        _offload(ledger, stage)
        _tuning(ledger, stage)
    elif kind == "fsdp":
        _fsdp(ledger, written)
    elif kind in ("no", "multi_gpu", "multi_cpu"):
        ledger.put("zero.stage", 1, written, change=LIKE_STAGE_0)
    else:
        written.settle(Fate.LOST, "zlaunch runs ZeRO, on CUDA GPUs or CPUs.")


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
        setting.settle(Fate.CARRIED, "zero.stage")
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
            setting.settle(Fate.NEEDLESS, "By default, nothing is offloaded.")
        elif setting.word not in ("", "cpu", "nvme", "true"):
            setting.settle(Fate.LOST, "An offload device is none, cpu or nvme.")
        return setting

    optimizer, weights = device("optimizer", "cpu_offload"), device("param", "cpu_offload_param", "cpu_offload_params")
    if stage < 3:
        weights.settle(Fate.NEEDLESS, "DeepSpeed offloads the weights at stage 3 alone.")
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
            ledger.deepspeed.set_aside([s for s in section if len(s.key) > 2], Fate.NEEDLESS, "That offload is off.")


def _tuning(ledger: Ledger, stage: int) -> None:
    config, carried = ledger.deepspeed, []
    for name in ZeroOptimizationSpec.model_fields:
        spellings = dict.fromkeys([name, name.removeprefix("stage3_")])  # DeepSpeed takes both
        setting = first_given(*(config[f"zero_optimization.{spelling}"] for spelling in spellings))
        if setting.is_auto:
            setting.settle(Fate.NEEDLESS, "zlaunch sizes it from the model.")
        elif stage < 3 and name.startswith(("stage3_", "sub_group")):
            setting.settle(Fate.NEEDLESS, "It is for stage 3 alone.")
        elif name == "overlap_comm" and stage == 1 and setting.value:
            setting.settle(Fate.LOST, "At stage 1, it can lose gradients.")
        elif name == "stage3_max_reuse_distance" and setting.value:
            why = "`zero.resident` decides what stays gathered. Above 0, a deep model's second step can take minutes."
            setting.settle(Fate.LOST, why)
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

    kind.settle(Fate.CHANGED, "It becomes DeepSpeed's ZeRO, which partitions the same things.")
    strategy = setting("sharding_strategy", "reshard_after_forward")
    stage = FSDP_STAGES.get(strategy.word, 3)
    if strategy.word and strategy.word not in FSDP_STAGES:
        strategy.settle(Fate.LOST, "FSDP has no such strategy. `zero.stage` is 3, as for FULL_SHARD.")
    is_hybrid = strategy.word.startswith(("hybrid", "4", "5"))
    change = f"Stage {stage} partitions over all machines, not within each." if is_hybrid else ""
    ledger.put("zero.stage", stage, strategy, change=LIKE_STAGE_0 if stage == 1 else change)

    offload, checkpointing = setting("offload_params"), setting("activation_checkpointing")
    if offload.value is True and stage == 3:
        ledger.put("zero.offload", "all", offload)
    elif offload.value is True:
        ledger.put("zero.offload", "optimizer", offload, change=f"Stage {stage} can offload only the optimizer.")
    elif offload.value is False:
        offload.settle(Fate.NEEDLESS, "By default, nothing is offloaded.")
    if checkpointing.value is False:
        checkpointing.settle(Fate.NEEDLESS, "`train.gradient_checkpointing` is auto: on only where memory needs it.")
    else:
        ledger.carry(checkpointing, "train.gradient_checkpointing")
