"""The places where the host may wait for the GPU inside a step. Any other fails its test."""

KNOWN_SYNCS = {
    # The one of every step: the host reads the last step's outcome.
    "zlaunch/zero/outcome.py:wait",
    # fp16, offload, stages 1 and 2 and all optimizers but AdamW wait in the update. gpu/test_counts.py holds the rest.
    "deepspeed/runtime/engine.py:_take_model_step",
    # Whether to undo a step's change to a buffer is decided on the host, if the forward pass has resized it.
    "zlaunch/zero/state.py:kept_only_if",
    # The first update makes the optimizer's state for the models that it has passed over.
    "zlaunch/zero/optimizer_state.py:_write",
    # With offload, and before stage 3, DeepSpeed waits at the end of its backward pass.
    "deepspeed/runtime/zero/stage3.py:independent_gradient_partition_epilogue",
    "deepspeed/runtime/zero/stage_1_and_2.py:independent_gradient_partition_epilogue",
    # Likewise, where a parameter has had no gradient in a step.
    "deepspeed/runtime/zero/stage3.py:_fill_missing_grad_partitions",
    # Once after a pass that recorded the order of the modules, it compares that order with the other ranks'.
    "deepspeed/runtime/zero/utils.py:assert_lst_len_same_as_other_ranks",
    "deepspeed/runtime/zero/utils.py:get_lst_from_rank0",
    # It keeps the host from running more than two gathers, or two reductions, ahead.
    "deepspeed/runtime/zero/stage3.py:__reduce_and_partition_ipg_grads",
    "deepspeed/runtime/zero/partitioned_param_coordinator.py:_fetch_sub_module_impl",
    # It waits for a weight that is read outside its module, as CLIP does with its positions.
    "deepspeed/runtime/zero/partition_parameters.py:_allgather_params_sequential",
    # Before stage 3, with offload, it looks at each gradient for overflow.
    "deepspeed/runtime/zero/stage_1_and_2.py:update_offload_overflow_tracker",
    # With `zero.offload: all`, or on one rank, it waits for each parameter that it fetches.
    "deepspeed/runtime/zero/partition_parameters.py:<listcomp>",
    "deepspeed/runtime/zero/partition_parameters.py:_all_gather_dtype",
    "deepspeed/runtime/zero/partition_parameters.py:_all_gather_sequential",
    "deepspeed/runtime/zero/partition_parameters.py:wait",
    # torch's grouped product reads the experts' bounds on the host, where it has no kernel for the GPU.
    "transformers/integrations/moe.py:_grouped_mm",
    "autograd:GroupedMmBackward0",
    "zlaunch/models/tiling.py:add_gradients_of",  # the same backward pass, for a tile
    # So does transformers' own loop over the experts, on a GPU from before Ampere.
    "transformers/integrations/moe.py:_grouped_mm_fallback",
    "transformers/integrations/moe.py:_grouped_mm_fallback_bwd",
    # transformers looks whether a padded micro-batch has any padding.
    "transformers/masking_utils.py:_ignore_causal_mask_sdpa",
    "transformers/masking_utils.py:_ignore_bidirectional_mask_sdpa",
    # Qwen-Image uploads its text's length.
    "diffusers/models/transformers/transformer_qwenimage.py:compute_text_seq_len_from_mask",
    # Qwen-Image-Edit-2511 uploads which tokens are the references'.
    "diffusers/models/transformers/transformer_qwenimage.py:forward",
    # Qwen-VL lays out its pictures' patches on the host. That is inside a pass only where it is not cached.
    "transformers/vision_utils.py:get_vision_position_ids",
    "transformers/vision_utils.py:get_vision_window_index",
    "transformers/vision_utils.py:get_vision_interpolation_indices_and_weights",
    "transformers/models/qwen2_5_vl/modeling_qwen2_5_vl.py:<listcomp>",
    "transformers/models/qwen2_5_vl/modeling_qwen2_5_vl.py:get_image_features",
    "transformers/models/qwen2_5_vl/modeling_qwen2_5_vl.py:get_placeholder_mask",
    "transformers/models/qwen2_5_vl/modeling_qwen2_5_vl.py:get_rope_index",
    "transformers/models/qwen2_5_vl/modeling_qwen2_5_vl.py:get_vision_position_ids",
    "transformers/models/qwen2_5_vl/modeling_qwen2_5_vl.py:forward",
    "transformers/models/qwen2_5_vl/modeling_qwen2_5_vl.py:permute_input_for_window_attn",
    "transformers/models/qwen3_vl/modeling_qwen3_vl.py:<listcomp>",
    "transformers/models/qwen3_vl/modeling_qwen3_vl.py:get_image_features",
    "transformers/models/qwen3_vl/modeling_qwen3_vl.py:get_placeholder_mask",
    "transformers/models/qwen3_vl/modeling_qwen3_vl.py:get_rope_index",
    "transformers/models/qwen3_vl/modeling_qwen3_vl.py:get_vision_position_ids",
    "transformers/models/qwen3_vl/modeling_qwen3_vl.py:_deepstack_process",
    # These denoisers work out their positions or masks on the host. CogView4 uploads them in each block.
    "diffusers/models/transformers/transformer_chroma.py:forward",
    "diffusers/models/transformers/transformer_lumina2.py:forward",
    "diffusers/models/transformers/transformer_lumina2.py:_get_freqs_cis",
    "diffusers/models/transformers/transformer_hidream_image.py:patchify",
    "diffusers/models/transformers/transformer_hidream_image.py:unpatchify",
    "diffusers/models/transformers/transformer_qwenimage21.py:forward",
    "diffusers/models/transformers/transformer_qwenimage21.py:build_token_metadata",
    "diffusers/models/transformers/transformer_qwenimage21.py:_qwenimage21_prefix_segments",
    "diffusers/models/embeddings.py:apply_rotary_emb",
    # HiDream picks each expert's tokens by a mask, in both passes. Qwen-Image 2.1 places its image so.
    "diffusers/models/transformers/transformer_hidream_image.py:forward",
    "autograd:IndexBackward0",
    "autograd:IndexPutBackward0",
    # Vision-language models count the images' tokens, and pick the real images out of the padding.
    "transformers/utils/import_utils.py:torch_compilable_check",
    "transformers/models/llava/modeling_llava.py:get_placeholder_mask",
    "transformers/models/gemma3/modeling_gemma3.py:get_placeholder_mask",
    "autograd:MaskedScatterBackward0",
    "transformers/models/idefics3/modeling_idefics3.py:get_image_features",
}
