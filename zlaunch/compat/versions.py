"""The libraries that zlaunch needs: whether their installed versions are supported, and how to install them."""

import ast
import inspect
import os
import pkgutil
import shlex
import threading
from dataclasses import dataclass
from functools import cache, cached_property
from importlib import metadata
from typing import Any

from packaging.requirements import Requirement
from packaging.version import Version

from zlaunch.errors import ZlaunchError

# zlaunch uses their private names, so another version could give a wrong result with no error.
RELIED_ON = {"accelerate", "deepspeed", "diffusers", "peft", "transformers"}
NEWEST_TESTED_TORCH = (2, 16)
_PARSING = threading.Lock()  # Requirements are parsed with `ast`, which can fail in two threads at once.
ANY_VERSION = "ZLAUNCH_ANY_VERSION"

# Every private name of another library that zlaunch uses, by the module or class that holds it. A name with no
# underscore is here if the library does not document it.
PRIVATE_NAMES = {
    "accelerate:PartialState": "_prepare_backend",
    "datasets:Dataset": "_fingerprint",
    "deepspeed.accelerator.cpu_accelerator:CPU_Accelerator": "is_fp16_supported",
    "deepspeed.comm.torch:": "build_shm_op",
    "deepspeed.comm.torch:TorchBackend": "new_group reduce_scatter_tensor",
    "deepspeed.runtime.bf16_optimizer:BF16_Optimizer": "bf16_groups fp32_groups_flat_partition update_lp_params",
    "deepspeed.runtime.compiler:": "compile",
    "deepspeed.runtime.engine:DeepSpeedEngine": (
        "_backward_prologue _running_engine_backward _zero3_consolidated_16bit_state_dict client_optimizer param_names"
    ),
    "deepspeed.runtime.utils:": "combine_grad_norm_groups is_invalid_grad_norm",
    "deepspeed.runtime.fp16.loss_scaler:DynamicLossScaler": (
        "cur_hysteresis cur_iter cur_scale last_overflow_iter min_scale raise_error_at_min_scale"
    ),
    "deepspeed.runtime.zero.parameter_offload:": (
        "_external_params _in_forward _original_parameters ds_inflight_param_registry ds_persist post_bwd_fn "
        "pre_bwd_fn ZeROOrderedDict _parent_module"
    ),
    "deepspeed.runtime.zero.parameter_offload:DeepSpeedZeRoOffload": (
        "get_param_coordinator pre_sub_module_forward_function"
    ),
    "deepspeed.runtime.zero.partition_parameters:": "NoGatherCoalescedHandle NoGatherHandle",
    "deepspeed.runtime.zero.partition_parameters:Init": (
        "_post_init_method convert_to_zero_parameters ds_id ds_numel ds_shape ds_status ds_tensor partition "
        "all_gather all_gather_coalesced ds_active_sub_modules"
    ),
    "deepspeed.runtime.zero.partitioned_param_coordinator:": "ZeRoTraceMode",
    "deepspeed.runtime.zero.partitioned_param_coordinator:PartitionedParameterCoordinator": (
        "__allgather_stream __trace_mode __submodule_order __param_order __step_id_module_fetched_for "
        "fetch_sub_module record_module release_sub_module reset_step trace_prologue"
    ),
    "deepspeed.runtime.zero.stage3:": "is_invalid_grad_norm",
    "deepspeed.runtime.zero.stage3:DeepSpeedZeroOptimizer_Stage3": (
        "_reassign_or_swap_out_partitioned_parameters empty_partition_cache fp16_groups fp32_partitioned_groups_flat "
        "get_param_id grad_position loss_scaler parameter_offload "
        "_z3_optimizer checkpoint_event_epilogue checkpoint_event_prologue clip_grad _get_norm_groups "
        "_fill_missing_grad_partitions _overflow_clean_up finalize_gradient_accumulation_boundary "
        "grad_partitions_flat_buffers offload_optimizer reduce_and_partition_stream"
    ),
    "deepspeed.runtime.zero.stage_1_and_2:DeepSpeedZeroOptimizer": (
        "bit16_groups loss_scaler process_gradients single_partition_of_fp32_groups update_lp_params _update_scale "
        "_wait_for_offload_copies check_grad_overflow check_overflow finalize_gradient_accumulation_boundary "
        "scaled_global_norm"
    ),
    "deepspeed.utils.mixed_precision_linkage:": "_hp_mapping",
    "deepspeed.utils.tensor_fragment:": "hp_fragment_address lp_fragment_address",
    "diffusers:ConfigMixin": "_use_default_values",
    "diffusers:ModelMixin": (
        "_fix_state_dict_keys_on_load _keep_in_fp32_modules _keys_to_ignore_on_load_unexpected "
        "_gradient_checkpointing_func _supports_gradient_checkpointing"
    ),
    "diffusers:StableDiffusionPipeline": "_guidance_scale",
    "diffusers.models.transformers.transformer_wan:": "dispatch_attention_fn _parallel_config",
    "diffusers.pipelines.flux2.image_processor:Flux2ImageProcessor": "_resize_to_target_area",
    "diffusers.loaders.lora_base:LoraBaseMixin": "_lora_loadable_modules",
    "peft.tuners.trainable_tokens:TrainableTokensLayer": (
        "get_merged_weights tied_adapter trainable_tokens_delta trainable_tokens_original"
    ),
    "peft.tuners.tuners_utils:": "check_target_module_exists",
    "peft.utils:": "set_additional_trainable_modules",
    "torch:": (
        "_dynamo _functorch _scaled_dot_product_efficient_attention _scaled_dot_product_flash_attention_for_cpu "
        "_softmax_backward_data"
    ),
    "torch:Tensor": "_base _version",
    "torch:_C": (
        "_current_graph_task_id _disabled_torch_function_impl _storage_Use_Count DisableTorchFunctionSubclass"
    ),
    "torch:UntypedStorage": "_cdata",
    "torch:ops.aten": "_grouped_mm _unsafe_view",
    "torch:ops.mkldnn": "_linear_pointwise _reorder_linear_weight",
    "torch:ops.aten.add.Tensor": "_schema",
    "torch._dynamo:config": "recompile_limit",
    "torch._functorch:config": "recompute_views",
    "torch.fx.experimental._config:": "use_duck_shape",
    "torch.distributed.elastic.agent.server.local_elastic_agent:LocalElasticAgent": (
        "_exit_barrier _monitor_workers _pcontext _shutdown"
    ),
    "torch.distributed.elastic.multiprocessing.api:PContext": "TORCHELASTIC_SIGNALS_TO_HANDLE",
    "torch.distributed.elastic.multiprocessing.subprocess_handler:SubprocessHandler": "_popen",
    "torch.nn:Module": "_backward_hooks _forward_hooks _forward_pre_hooks _non_persistent_buffers_set _parameters",
    "torch.nn.modules.batchnorm:": "_BatchNorm",
    "torch.optim:Adam": "found_inf",
    "torch.serialization:": "_checkpoint_offset",
    "torch.utils._python_dispatch:": "TorchDispatchMode",
    "torch.utils._pytree:": "tree_leaves tree_map_only",
    "transformers:AutoModelForCausalLM": "_model_mapping",
    "transformers:PreTrainedConfig": "_attn_implementation",
    "transformers:PreTrainedModel": (
        "_from_config _get_dtype_plan _init_weights _keys_to_ignore_on_load_missing _keys_to_ignore_on_load_unexpected"
    ),
    "transformers:Trainer": "_save",
    "transformers.modeling_utils:": "remove_tied_weights_from_state_dict",
    "transformers.integrations.deepspeed:": "_hf_deepspeed_config_weak_ref",
    "transformers.integrations.moe:": "_apply_gate is_concatenated",
    "transformers.modeling_layers:": "_gradient_checkpointing_func",
    "transformers.integrations.sdpa_attention:": "use_gqa_in_sdpa",
    "transformers.core_model_loading:revert_weight_conversion": "_weight_conversions",
}


@dataclass(frozen=True)
class Library:
    """A requirement of zlaunch, and the version of it that is installed."""

    requirement: Requirement
    version: str | None

    @cached_property
    def lacks(self) -> list[str]:
        """The private names that are gone from a torch newer than any tested. Other libraries have upper bounds."""
        if self.requirement.name != "torch" or not self.version:
            return []
        return missing_names("torch") if Version(self.version).release[:2] > NEWEST_TESTED_TORCH else []

    @property
    def is_supported(self) -> bool:
        is_in_range = self.version is not None and self.requirement.specifier.contains(self.version, prereleases=True)
        return is_in_range and not self.lacks

    @property
    def is_refused(self) -> bool:
        return self.version is None or (self.requirement.name in {"torch", *RELIED_ON} and not self.is_supported)

    def __str__(self) -> str:
        return f"{self.requirement.name} {self.version or '(not installed)'}"


def libraries() -> list[Library]:
    """The libraries that every job needs, without those of the extras."""
    return [Library(one, _version(one.name)) for one in _requirements() if not one.marker]


def check_versions() -> None:
    refused = [library for library in libraries() if library.is_refused]
    if refused and os.environ.get(ANY_VERSION) != "1":
        raise ZlaunchError(f"{to_install(refused)}\nTo try them as they are, set {ANY_VERSION}=1.")


def to_install(wrong: list[Library]) -> str:
    """Says what is wrong and how to fix it. The command spares an installed torch, whose build must suit the GPU."""
    torch = [library for library in wrong if library.requirement.name == "torch" and library.version]
    lines = [_torch_problem(library) for library in torch]
    if others := [library for library in wrong if library not in torch]:
        command = shlex.join(["pip", "install", *(str(library.requirement) for library in others)])
        lines.append(f"This zlaunch does not support {', '.join(map(str, others))}. Run:\n    {command}")
    return "\n".join(lines)


def has_extra(package: str) -> bool:
    """Whether an optional package is installed, in a version that zlaunch's extras take."""
    version = _version(package)
    if version is None or os.environ.get(ANY_VERSION) == "1":
        return version is not None
    with _PARSING:
        return all(Library(one, version).is_supported for one in _requirements() if one.name == package)


@cache
def has_pinned_memory_limits() -> bool:
    """Whether PYTORCH_ALLOC_CONF takes `pinned_max_round_threshold_mb` and `pinned_max_cached_size_mb`."""
    return Version(metadata.version("torch")).release >= (2, 13)


def install_command(*packages: str) -> str:
    """The pip command for optional packages, in the versions that zlaunch's extras ask for.

    It never names an extra, since the `zlaunch` on PyPI is another project.
    """
    ranges = {one.name: one.specifier for one in _requirements()}
    return shlex.join(["pip", "install", *(f"{name}{ranges.get(name, '')}" for name in packages)])


def torchvision_command() -> str:
    """The command that installs torchvision. Unless torch is named too, pip replaces it to suit the newest one."""
    return f"pip install torchvision torch=={metadata.version('torch')}"


def _torch_problem(torch: Library) -> str:
    if torch.lacks:
        tested = ".".join(map(str, NEWEST_TESTED_TORCH))
        return (
            f"This zlaunch does not support {torch}, which no longer has {', '.join(torch.lacks)}. "
            f"Update zlaunch, or use torch {tested}."
        )
    return (
        f"This zlaunch does not support {torch}. It needs {torch.requirement}, for its variable-length attention. "
        "Install a build for your driver's CUDA version, from https://pytorch.org/get-started/locally/."
    )


@cache
def _requirements() -> list[Requirement]:
    """The requirements that the installed package declares. A bare checkout declares none."""
    package = next(iter(metadata.distributions(name="zlaunch")), None)
    return [Requirement(line) for line in (package and package.requires) or ()]


def _version(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def library_of(place: str) -> str:
    return place.partition(":")[0].partition(".")[0]


def missing_names(library: str) -> list[str]:
    """The private names that the installed version of a library lacks. This imports the library."""
    missing = []
    for place, names in PRIVATE_NAMES.items():
        if library_of(place) == library:
            missing += [f"{place.rstrip(':').replace(':', '.')}.{name}" for name in _missing_in(place, names.split())]
    return missing


def _missing_in(place: str, names: list[str]) -> list[str]:
    try:
        owner = pkgutil.resolve_name(place)
    except (ModuleNotFoundError, AttributeError):
        return names
    absent = [name for name in names if not hasattr(owner, name)]
    in_code = _names_in_code(owner) if absent else set()
    return [name for name in absent if name not in in_code]


def _names_in_code(owner: Any) -> set[Any]:
    """The attributes and keys that a class or module uses. Those of an instance can be seen only there."""
    try:
        nodes = list(ast.walk(ast.parse(inspect.getsource(owner))))
    except (OSError, TypeError):  # It is not written in Python.
        return set()
    attributes = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    return attributes | {node.value for node in nodes if isinstance(node, ast.Constant)}
