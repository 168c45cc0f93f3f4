"""The DeepSpeed and accelerate configs of a plan. Every value is written out, since their defaults differ from ours."""

import json
from pathlib import Path
from typing import Any

import yaml

from zlaunch.errors import UsageError
from zlaunch.files import atomic_write
from zlaunch.plan.memory import for_inference
from zlaunch.plan.plan import Plan
from zlaunch.plan.workload import LEAST_BUCKET, OPTIMIZER_SLICE, ModelSizes
from zlaunch.run.folder import RunFolder
from zlaunch.spec import Spec


def write_configs(plan: Plan, run: RunFolder) -> None:
    _write(_texts(run.deepspeed_config, run.accelerate_config, plan.spec, deepspeed_config(plan)))


def emit_configs(plan: Plan, folder: Path) -> list[Path]:
    """Writes both configs outside any run. Users have their own under these names, so none is replaced."""
    run = RunFolder(folder)
    paths = [folder / path.name for path in (run.deepspeed_config, run.accelerate_config)]
    texts = _texts(paths[0], paths[1], plan.spec, deepspeed_config(plan))
    for path, text in texts.items():
        if path.exists() and path.read_bytes() != text.encode():
            raise UsageError(f"--emit {folder}: {path} exists, with other content. Remove it, or give another folder.")
    _write(texts)
    return paths


def write_script_configs(spec: Spec, run: RunFolder) -> None:
    _write(_texts(run.deepspeed_config, run.accelerate_config, spec, script_config(spec)))


def deepspeed_config(plan: Plan) -> dict[str, Any]:
    spec = plan.spec
    sizes = plan.kept_sizes
    zero: dict[str, Any] = {
        "stage": spec.zero.stage,
        "contiguous_gradients": True,
        "reduce_bucket_size": sizes.reduce_bucket,
        "sub_group_size": sizes.optimizer_slice,
        **_gathering(sizes),
    }
    config = {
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
        "timers": {"throughput": {"enabled": False}},  # It would wait for the GPU twice a micro-batch.
    }
    return _with_the_zero_section(config, zero, spec)


def inference_config(spec: Spec, sizes: ModelSizes) -> dict[str, Any]:
    """The DeepSpeed config of a frozen model that runs alone before the others are loaded."""
    config = {"train_micro_batch_size_per_gpu": 1}
    return _with_the_zero_section(config, {"stage": 3, **_gathering(sizes)}, for_inference(spec))


def script_config(spec: Spec) -> dict[str, Any]:
    """The DeepSpeed config of a script, whose model is not known. accelerate fills each "auto" in from the script."""
    train = spec.train
    precision = {
        name: {"enabled": "auto" if train.precision == "auto" else train.precision == name} for name in ("bf16", "fp16")
    }
    config = precision | {
        "train_batch_size": "auto",
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_accumulation_steps": "auto",
        "gradient_clipping": train.max_grad_norm if "max_grad_norm" in train.model_fields_set else "auto",
    }
    zero = {
        "stage": spec.zero.stage,
        "contiguous_gradients": True,
        "reduce_bucket_size": 5 * LEAST_BUCKET,
        "sub_group_size": OPTIMIZER_SLICE,
        "stage3_max_reuse_distance": 0,  # With any other, the second step of a deep model takes minutes.
        "stage3_gather_16bit_weights_on_model_save": True,  # Without it, the script saves placeholders.
    }
    return _with_the_zero_section(config, zero, spec)


def _gathering(sizes: ModelSizes) -> dict[str, int]:
    return {
        "stage3_prefetch_bucket_size": sizes.largest_block,
        "stage3_max_live_parameters": sizes.max_live_parameters,
        # A block's small tensors are gathered in its flat, so keeping them would save no collective.
        "stage3_param_persistence_threshold": 0,
        "stage3_max_reuse_distance": 0,
    }


def _with_the_zero_section(config: dict[str, Any], zero: dict[str, Any], spec: Spec) -> dict[str, Any]:
    on_gpus = spec.launch.device == "cuda"
    # With overlap, stage 1 would reduce only the gradients that a step's last micro-batch adds to.
    zero["overlap_comm"] = on_gpus and spec.zero.stage > 1
    if spec.zero.offload != "none":
        zero["offload_optimizer"] = {"device": "cpu", "pin_memory": on_gpus}
    if spec.zero.offload == "all":
        zero["offload_param"] = {"device": "cpu", "pin_memory": on_gpus}
    if spec.zero.stage < 3:
        zero = {key: value for key, value in zero.items() if not key.startswith(("stage3_", "sub_group"))}
    overrides = spec.zero.deepspeed.model_dump(exclude_none=True)
    return config | {
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,  # torch's fused AdamW runs on the CPU too, and needs no compiler
        **overrides,
        "zero_optimization": zero | overrides["zero_optimization"],
    }


def _texts(deepspeed_file: Path, accelerate_file: Path, spec: Spec, deepspeed: dict[str, Any]) -> dict[Path, str]:
    """The content of both files. Only DeepSpeed's has precision and accumulation: accelerate refuses them in both."""
    accelerate = {
        "compute_environment": "LOCAL_MACHINE",
        "distributed_type": "DEEPSPEED",
        "deepspeed_config": {
            "deepspeed_config_file": str(deepspeed_file.resolve()),
            "zero3_init_flag": spec.zero.stage == 3,
        },
        "num_machines": spec.launch.nodes,
        "machine_rank": 0,
        "num_processes": spec.launch.ranks,
        "use_cpu": False,  # true would turn DeepSpeed off, on CPU ranks too
    }
    return {deepspeed_file: json.dumps(deepspeed, indent=2) + "\n", accelerate_file: yaml.safe_dump(accelerate)}


def _write(texts: dict[Path, str]) -> None:
    for path, text in texts.items():
        with atomic_write(path) as draft:
            draft.write_text(text)
