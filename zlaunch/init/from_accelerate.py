"""Converts an accelerate config with the DeepSpeed JSON that it names, or such a JSON alone.

The machines and FSDP are converted here. Tables give the reason why each other key stays behind.
"""

import re
from pathlib import Path
from typing import Any

from zlaunch.errors import UsageError
from zlaunch.init import from_deepspeed
from zlaunch.init.convert import is_yaml, read_values
from zlaunch.init.from_deepspeed import LIKE_STAGE_0, DeepSpeedLedger
from zlaunch.init.ledger import Config, Ledger, Outcome, Reasons, Setting, Source, first_given, shown
from zlaunch.spec import paths

OF_ACCELERATE = {"compute_environment", "distributed_type"}
OF_DEEPSPEED = {"zero_optimization", "train_micro_batch_size_per_gpu"}
# Training recipes have these keys too, but there they hold no sections.
DEEPSPEED_SECTIONS = {"fp16": "enabled", "bf16": "enabled", "bfloat16": "enabled", "optimizer": "type"}
# FSDP 1 has a name or a number for each strategy, and FSDP 2 a switch.
FSDP_STAGES = {
    "full_shard": 3, "1": 3, "true": 3, "shard_grad_op": 2, "2": 2, "false": 2, "no_shard": 1, "3": 1,
    "hybrid_shard": 3, "4": 3, "hybrid_shard_zero2": 2, "5": 2,
}  # fmt: skip
SECTIONS_OF_KINDS = {"deepspeed_config": "deepspeed", "fsdp_config": "fsdp", "megatron_lm_config": "megatron_lm"}
TRACKERS = ("tensorboard", "wandb")

# Reasons, each with patterns of the keys that it is for. The first match counts.
NEEDLESS = {
    "zlaunch always gathers the weights for saving, and verifies them.": (
        "*gather_16bit_weights_on_model_save *gather_fp16_weights_on_model_save *.zero3_save_16bit_model "
        "fsdp_config.*state_dict_type"
    ),
    "At stage 3, zlaunch always partitions a model as it loads.": (
        "*.zero3_init_flag fsdp_config.*cpu_ram_efficient_loading fsdp_config.*sync_module_states"
    ),
    "zlaunch finds a model's blocks itself.": (
        "fsdp_config.*_wrap* fsdp_config.*min_num_params *.deepspeed_moe_layer_cls_names *.leaf_module.*"
    ),
    "It tunes FSDP, which ZeRO replaces.": "fsdp_config.*version fsdp_config.*prefetch* fsdp_config.*use_orig_params",
    "Every step is logged to metrics.jsonl.": "steps_per_print csv_monitor.*",
    "zlaunch uses torch's own optimizers.": (
        "zero_allow_untested_optimizer zero_force_ds_cpu_optimizer optimizer.params.torch_adam"
    ),
    "zlaunch has one way to split rows, and its result is that of whole rows.": (
        "parallelism_config.*_[cs]p_[!s]* parallelism_config.*_sp_seq_length* *seq_parallel_*"
    ),
    "zlaunch compiles a model's repeated blocks, with settings of its own.": "dynamo_* compile.*",
    "It is a remark.": "_comment* comment",
    "zlaunch starts the ranks itself, through torch's rendezvous.": "rdzv_backend same_network",
    "It is for notebooks and TPUs.": "main_training_function downcast_bf16 tpu_* commands command_file",
}
DROPPED = {
    "zlaunch sets its own dynamic loss scale, which starts at 2^12.": "fp16.*scale* fp16.*hysteresis",
    "zlaunch pins offloaded memory whenever it runs on GPUs.": "*pin_memory",
    "zlaunch offloads to the host's RAM, not to NVMe.": (
        "*nvme_path aio.* *.buffer_count *.buffer_size *.max_in_cpu *.pipeline_read *.pipeline_write *.fast_init"
    ),
    "zlaunch offloads all of the optimizer, or none.": "*.offload_optimizer.ratio",
    "It tunes DeepSpeed's own checkpointing. zlaunch uses the model's: see `train.gradient_checkpointing`.": (
        "activation_checkpointing.*"
    ),
    "zlaunch has neither ZeRO++ nor MiCS.": "*.zero_hpz_* *.zero_quantized_* *.mics_*",
    "zlaunch has no tensor or pipeline parallelism. It splits rows by `zero.sequence_parallel`.": (
        "parallelism_config.* megatron_lm_config.* tensor_parallel.* pipeline.* sequence_parallel*"
    ),
    "zlaunch has no fp8.": "fp8_config.*",
    "Set `train.precision`. Gradients always accumulate in fp32.": "amp.* torch_autocast.* data_types.* fp16.* bf16.*",
    "Choose GPUs with CUDA_VISIBLE_DEVICES.": "gpu_ids *.deepspeed_*clusion_filter",
    "Start zlaunch on each machine yourself, or through srun.": "*.deepspeed_hostfile mpirun_config.*",
    "zlaunch runs on the machine that starts it.": "compute_environment *.deepspeed_multinode_launcher",
    "`report_to` takes only the names of trackers: tensorboard, wandb, mlflow and trackio.": (
        "tensorboard.* wandb.* comet.*"
    ),
    "zlaunch writes checkpoints of its own: see `checkpoint`.": "checkpoint.*",
    "accelerate does not pass it on to DeepSpeed. Convert a DeepSpeed JSON that has it.": "deepspeed_config.*",
    "`zero.deepspeed` does not take it, so DeepSpeed's default applies.": "zero_optimization.*",
}
# Values that ask for nothing.
IDLE = {
    "false": (
        "use_cpu debug enable_cpu_affinity wall_clock_breakdown dump_state memory_breakdown prescale_gradients "
        "sparse_gradients fp16.auto_cast dynamo_* *.zero_quantized_* *.round_robin_gradients activation_checkpointing.*"
    ),
    "true": "*.allgather_partitions *pin_memory",
    "all": "gpu_ids",
    "local_machine": "compute_environment",
    "standard": "*.deepspeed_multinode_launcher",
    "none": "*nvme_path",
    "fp32": "data_types.grad_accum_dtype",
    "0": "fp16.loss_scale",
    "1": (
        "*.zero_hpz_partition_size parallelism_config.*_size sequence_parallel_size gradient_predivide_factor "
        "*.offload_optimizer.ratio"
    ),
}


def convert_accelerate_or_deepspeed(given: Source) -> Ledger | None:
    source = given.path
    values = given.values
    if values.keys() & OF_ACCELERATE:
        accelerate = Config(source, values)
        deepspeed = _linked(accelerate, source) if _distributed_type(accelerate) == "deepspeed" else Config()
        ledger = DeepSpeedLedger(accelerate, deepspeed)
    elif _is_deepspeed(values, source):
        ledger = DeepSpeedLedger(Config(), Config(source, values))
    else:
        return None
    _set_aside_unused_sections(ledger)
    ranks = _machines(ledger)
    from_deepspeed.convert_speed(ledger)
    from_deepspeed.convert_batch(ledger, given.gpus or ranks)
    from_deepspeed.convert_optimizer(ledger)
    from_deepspeed.convert_precision(ledger)
    _partitioning(ledger)
    _explain_leftovers(ledger)
    return ledger


def _distributed_type(accelerate: Config) -> str:
    """The config's `distributed_type`, in lower case."""
    if kind := accelerate["distributed_type"].word:
        return "no" if kind == "false" else kind
    has_deepspeed = any(setting.value is not None for setting in accelerate.under("deepspeed_config"))
    return "deepspeed" if has_deepspeed else ""


def _linked(accelerate: Config, source: Path) -> Config:
    """The DeepSpeed JSON that an accelerate config names, or an empty config."""
    link = accelerate["deepspeed_config.deepspeed_config_file"]
    if link.word in ("", "none"):
        link.settle(Outcome.NEEDLESS, "It names no file.")
        return Config()
    # accelerate starts at the working directory. A config that was copied here has its JSON beside it.
    name = paths.expand_home(str(link.written).replace("\0", ""))
    places = [Path(name), source.parent / name]
    path = next((place for place in places if paths.exists(str(place)) and place.is_file()), None)
    if not path:
        raise UsageError(
            f"{source}: its `deepspeed_config_file`, {shown(link.written)}, is no file in the working directory or "
            "beside the config. Run this where you ran `accelerate launch`, or fix that path."
        )
    values = read_values(path)
    if not _is_deepspeed(values, path):
        raise UsageError(f"{source}: its `deepspeed_config_file`, {path}, has no `zero_optimization`. Fix that path.")
    link.settle(Outcome.CARRIED, "that file is converted too")
    return Config(path, values)


def _is_deepspeed(values: dict[str, Any], path: Path) -> bool:
    has_section = any(isinstance(values.get(n), dict) and key in values[n] for n, key in DEEPSPEED_SECTIONS.items())
    has_batch = "train_batch_size" in values and not is_yaml(path)  # In a recipe, that is for one GPU.
    return bool(values.keys() & OF_DEEPSPEED) or has_section or has_batch


def _set_aside_unused_sections(ledger: DeepSpeedLedger) -> None:
    accelerate = ledger.accelerate
    deepspeed = ledger.deepspeed
    for section, kind in SECTIONS_OF_KINDS.items():
        if _distributed_type(accelerate) != kind:
            why = f"accelerate reads it only with `distributed_type: {kind.upper()}`."
            accelerate.set_aside(accelerate.under(section), Outcome.DROPPED, why)
    for switch in deepspeed.settings:
        if len(switch.key) == 2 and switch.key[1] == "enabled" and switch.value is False:
            its_section = [setting for setting in deepspeed.settings if setting.key[0] == switch.key[0]]
            deepspeed.set_aside(its_section, Outcome.NEEDLESS, "It is turned off.")


def _machines(ledger: DeepSpeedLedger) -> int | None:
    """Converts the processes and machines to `launch`. Returns the ranks over all machines, if the config says."""
    config = ledger.accelerate
    kind = _distributed_type(config)
    processes = config["num_processes"]
    machines = config["num_machines"]
    if config["use_cpu"].value is True or kind == "multi_cpu":
        ledger.put("launch.device", "cpu", *([config["use_cpu"]] if config["use_cpu"].value is True else []))

    nodes = machines.count or 1
    if nodes == 1:
        for name in ("machine_rank", "main_process_ip", "main_process_port"):
            config[name].settle(Outcome.NEEDLESS, "On one machine, the rendezvous takes a free port.")
    if machines.count == 1:
        machines.settle(Outcome.NEEDLESS, "One machine is the default, except under SLURM.")
    elif ledger.carry(machines, "launch.nodes"):
        _rendezvous(ledger, nodes)

    if processes.value == -1:
        processes.settle(Outcome.NEEDLESS, "By default, each visible GPU gets a rank.")
    elif kind == "no":
        if processes.value not in (None, 1):
            processes.settle(Outcome.DROPPED, "With `distributed_type: NO`, accelerate starts one process.")
        ledger.put("launch.processes", 1, processes)
        return nodes
    elif not processes.count:
        ledger.carry(processes, "launch.processes")
    elif processes.count % nodes:
        processes.settle(
            Outcome.DROPPED, f"{nodes} machines can't share it evenly. Set `launch.processes`, for each machine."
        )
    else:
        each = processes.count // nodes
        change = f"`launch.processes` counts the ranks on each machine, so it is {each}." if nodes > 1 else ""
        ledger.put("launch.processes", each, processes, change=change)
    return processes.count


def _rendezvous(ledger: DeepSpeedLedger, nodes: int) -> None:
    rank, host, port = (ledger.accelerate[name] for name in ("machine_rank", "main_process_ip", "main_process_port"))
    if rank.count and rank.count >= nodes:
        rank.settle(Outcome.DROPPED, f"{nodes} machines are numbered from 0 to {nodes - 1}.")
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
            setting.settle(Outcome.DROPPED, "`main_process_ip` names no host.")
        ledger.notes.append("Outside SLURM, set `launch.address` to machine 0's HOST or HOST:PORT.")
        return
    if port.count and port.count < 2**16:
        ledger.put("launch.address", f"{name}:{port.count}", host, port)
    else:
        ledger.put("launch.address", name, host)
        if port.value is not None:
            port.settle(Outcome.DROPPED, "A port is a number from 1 to 65535.")


def _partitioning(ledger: DeepSpeedLedger) -> None:
    kind = _distributed_type(ledger.accelerate)
    written = ledger.accelerate["distributed_type"]
    if ledger.deepspeed or kind == "deepspeed":
        written.settle(Outcome.CARRIED, "zero")
        from_deepspeed.convert_zero(ledger)
    elif kind == "fsdp":
        _fsdp(ledger, written)
    elif kind in ("no", "multi_gpu", "multi_cpu"):
        ledger.put("zero.stage", 1, written, change=LIKE_STAGE_0)
    else:
        written.settle(Outcome.DROPPED, "zlaunch runs ZeRO, on CUDA GPUs or CPUs.")


def _fsdp(ledger: DeepSpeedLedger, kind: Setting) -> None:
    def setting(*names: str) -> Setting:
        spellings = (f"fsdp_config.{prefix}{name}" for name in names for prefix in ("fsdp_", ""))
        return first_given(*(ledger.accelerate[spelling] for spelling in spellings))

    kind.settle(Outcome.CHANGED, "It becomes DeepSpeed's ZeRO, which partitions the same things.")
    strategy = setting("sharding_strategy", "reshard_after_forward")
    stage = FSDP_STAGES.get(strategy.word, 3)
    if strategy.word and strategy.word not in FSDP_STAGES:
        strategy.settle(Outcome.DROPPED, "FSDP has no such strategy. `zero.stage` is 3, as for FULL_SHARD.")
    is_hybrid = strategy.word.startswith(("hybrid", "4", "5"))
    change = f"Stage {stage} partitions over all machines, not within each." if is_hybrid else ""
    ledger.put("zero.stage", stage, strategy, change=LIKE_STAGE_0 if stage == 1 else change)

    offload = setting("offload_params")
    checkpointing = setting("activation_checkpointing")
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


def _explain_leftovers(ledger: DeepSpeedLedger) -> None:
    switches = {name: ledger.deepspeed[f"{name}.enabled"] for name in TRACKERS}
    if trackers := {name: switch for name, switch in switches.items() if switch.value is True}:
        ledger.put("report_to", list(trackers), *trackers.values())
    reasons = Reasons(IDLE, NEEDLESS, dropped=DROPPED)
    for setting in (*ledger.accelerate.settings, *ledger.deepspeed.settings):
        setting.settle(*reasons.outcome(setting) or (Outcome.DROPPED, "zlaunch has no match for it."))
