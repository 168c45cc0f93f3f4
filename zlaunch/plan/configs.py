"""The DeepSpeed and accelerate configs of a plan. Every value is written out, since their defaults differ from ours."""

from pathlib import Path
from typing import Any

from zlaunch.plan.plan import Plan

LEAST_BUCKET = 10_000_000  # below this, a collective's latency outweighs its size
OPTIMIZER_SLICE = 100_000_000  # the optimizer steps through this many values at once, and copies as many


def deepspeed_config(plan: Plan) -> dict[str, Any]:
    spec, sizes = plan.spec, plan.sizes
    on_gpus = spec.launch.device == "cuda"
    zero: dict[str, Any] = {
        "stage": spec.zero.stage,
        "overlap_comm": on_gpus,
        "contiguous_gradients": True,
        "reduce_bucket_size": min(sizes.trainable, max(sizes.largest_block, LEAST_BUCKET)),
        "sub_group_size": min(sizes.trainable, OPTIMIZER_SLICE),
        "stage3_prefetch_bucket_size": sizes.largest_block,
        "stage3_max_live_parameters": sizes.gathered,
        # A block is gathered in one collective, so keeping its small tensors would save none.
        "stage3_param_persistence_threshold": 0,
        "stage3_max_reuse_distance": 0,
    }
    if spec.zero.offload != "none":
        zero["offload_optimizer"] = {"device": "cpu", "pin_memory": on_gpus}
    if spec.zero.offload == "all":
        zero["offload_param"] = {"device": "cpu", "pin_memory": on_gpus}
    overrides = spec.zero.deepspeed.model_dump(exclude_none=True)
    return {
        # These three are nominal: the loop decides each step's micro-batches.
        "train_batch_size": plan.ranks * plan.micro_batch_size * plan.accumulation,
        "train_micro_batch_size_per_gpu": plan.micro_batch_size,
        "gradient_accumulation_steps": plan.accumulation,
        "gradient_clipping": spec.train.max_grad_norm,
        "bf16": {"enabled": spec.train.precision == "bf16"},
        "fp16": {
            "enabled": spec.train.precision == "fp16",
            "auto_cast": False,
            "loss_scale": 0,
            "initial_scale_power": 12,
            "loss_scale_window": 200,
            "hysteresis": 1,
            "min_loss_scale": 1,
        },
        "data_types": {"grad_accum_dtype": "fp32"},
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,  # torch's fused AdamW runs on the CPU too, and needs no compiler
        **overrides,
        "zero_optimization": zero | overrides["zero_optimization"],
    }


def accelerate_config(plan: Plan, deepspeed_file: Path) -> dict[str, Any]:
    """Precision and accumulation stand in the DeepSpeed file alone: accelerate refuses them in both."""
    return {
        "compute_environment": "LOCAL_MACHINE",
        "distributed_type": "DEEPSPEED",
        "deepspeed_config": {"deepspeed_config_file": str(deepspeed_file), "zero3_init_flag": True},
        "num_machines": 1,
        "machine_rank": 0,
        "num_processes": plan.ranks,
        "use_cpu": False,  # true would turn DeepSpeed off, on CPU ranks too
    }
