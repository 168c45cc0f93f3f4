"""Why each setting that the spec has no key for stays behind."""

from fnmatch import fnmatchcase

from zlaunch.starter.convert.config import Fate, Setting
from zlaunch.starter.convert.ledger import Ledger
from zlaunch.starter.convert.reading import kind_of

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
    "It is a remark.": "_comment* comment",
    "zlaunch starts the ranks itself, through torch's rendezvous.": "rdzv_backend same_network",
    "It is for notebooks and TPUs.": "main_training_function downcast_bf16 tpu_* commands command_file",
}
LOST = {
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
    "zlaunch has no tensor, pipeline, sequence or context parallelism.": (
        "parallelism_config.* megatron_lm_config.* tensor_parallel.* pipeline.* sequence_parallel* *seq_parallel_*"
    ),
    "zlaunch does not compile models.": "dynamo_* compile.*",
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
    "1": "*.zero_hpz_partition_size parallelism_config.*_size gradient_predivide_factor *.offload_optimizer.ratio",
}


def set_aside_unused_sections(ledger: Ledger) -> None:
    accelerate, deepspeed = ledger.accelerate, ledger.deepspeed
    for section, kind in SECTIONS_OF_KINDS.items():
        if kind_of(accelerate) != kind:
            why = f"accelerate reads it only with `distributed_type: {kind.upper()}`."
            accelerate.set_aside(accelerate.under(section), Fate.LOST, why)
    for switch in deepspeed.settings:
        if len(switch.key) == 2 and switch.key[1] == "enabled" and switch.value is False:
            its_section = [setting for setting in deepspeed.settings if setting.key[0] == switch.key[0]]
            deepspeed.set_aside(its_section, Fate.NEEDLESS, "It is turned off.")


def explain(ledger: Ledger) -> None:
    switches = {name: ledger.deepspeed[f"{name}.enabled"] for name in TRACKERS}
    if trackers := {name: switch for name, switch in switches.items() if switch.value is True}:
        ledger.put("report_to", list(trackers), *trackers.values())
    for setting in (*ledger.accelerate.settings, *ledger.deepspeed.settings):
        setting.settle(*_fate(setting))


def _fate(setting: Setting) -> tuple[Fate, str]:
    def is_among(patterns: str) -> bool:
        return any(fnmatchcase(setting.name, pattern) for pattern in patterns.split())

    if setting.is_unset:
        return Fate.NEEDLESS, "It is empty."
    if is_among(IDLE.get(setting.word, "")):
        return Fate.NEEDLESS, "zlaunch does the same."
    for fate, reasons in ((Fate.NEEDLESS, NEEDLESS), (Fate.LOST, LOST)):
        if why := next((why for why, patterns in reasons.items() if is_among(patterns)), None):
            return fate, why
    return Fate.LOST, "zlaunch has no match for it."
