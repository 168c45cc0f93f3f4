"""The places where the host may wait for the GPU inside a forward or backward pass. Any other fails its test."""

KNOWN_SYNCS = {
    # DeepSpeed's timer, and the end of its backward pass: three times a micro-batch.
    "deepspeed/utils/timer.py:_synchronize",
    "deepspeed/utils/timer.py:start",
    "deepspeed/utils/timer.py:stop",
    "deepspeed/runtime/zero/stage3.py:independent_gradient_partition_epilogue",
    "deepspeed/runtime/zero/stage_1_and_2.py:independent_gradient_partition_epilogue",
    # Once after a pass that recorded the order of the modules, it compares that order with the other ranks'.
    "deepspeed/runtime/zero/utils.py:assert_lst_len_same_as_other_ranks",
    "deepspeed/runtime/zero/utils.py:get_lst_from_rank0",
    # It keeps the host from running more than two gathers ahead.
    "deepspeed/runtime/zero/partitioned_param_coordinator.py:_fetch_sub_module_impl",
    # transformers looks whether a padded micro-batch has any padding.
    "transformers/masking_utils.py:_ignore_causal_mask_sdpa",
}
