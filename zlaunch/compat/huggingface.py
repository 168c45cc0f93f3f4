"""The private names of transformers, diffusers, peft, accelerate and datasets. It imports none when it loads."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from zlaunch.compat import patch, patched, wrap

KONTEXT_KEEPS_SIZE = {"_auto_resize": False}  # Otherwise its pipeline scales a reference to a megapixel.


def class_for(auto_class: Any, config: Any) -> Any:
    """The model class that one of transformers' Auto classes builds for this config, or None."""
    return auto_class._model_mapping.get(type(config), None)


def has_class_for(auto_class: Any, config: Any) -> bool:
    """Whether one of transformers' Auto classes knows this config. It does not import the model's code."""
    return type(config) in auto_class._model_mapping


def from_config(model_class: Any, config: Any, **options: Any) -> Any:
    """Builds a transformers model with no stored weights. Only the Auto classes have a public method for it."""
    build = getattr(model_class, "from_config", None) or model_class._from_config
    return build(config, **options)


def attention_implementation(config: Any) -> str:
    return config._attn_implementation


def set_attention_implementation(config: Any, name: str) -> None:
    patch(config, "_attn_implementation", name)


def checkpoint_function(module: Any) -> Any:
    """What a module of transformers or diffusers calls with a block and its inputs, to checkpoint it. Or None."""
    return getattr(module, "_gradient_checkpointing_func", None)


def set_checkpoint_function(module: Any, function: Any) -> None:
    patch(module, "_gradient_checkpointing_func", function)


def has_experts_interface(module: Any) -> bool:
    """Whether these are fused experts that take the tokens, each one's choice of experts, and the weights of those."""
    return hasattr(module, "_apply_gate") and hasattr(module, "is_concatenated")


def init_weights(model: Any, module: Any) -> None:
    """Initializes one module of a transformers model as the model's class does."""
    model._init_weights(module)


def optional_keys(model: Any) -> list[str]:
    """Patterns for the tensors of a transformers model that its files may lack."""
    return list(model._keys_to_ignore_on_load_missing or ())


def ignored_keys(model: Any) -> list[str]:
    """Patterns for the stored tensors that a transformers or diffusers model expects and does not load."""
    return list(model._keys_to_ignore_on_load_unexpected or ())


def transformers_fp32_modules(model: Any, dtype: Any) -> list[str]:
    """Globs for the modules that stay in fp32 when the model is loaded in `dtype`."""
    return list(model._get_dtype_plan(dtype))


def diffusers_fp32_modules(model: Any) -> list[str]:
    """The names of the modules that always stay in fp32."""
    return list(model._keep_in_fp32_modules or ())


def supports_gradient_checkpointing(model: Any) -> bool:
    """Whether this is a transformers or diffusers model that can recompute its activations."""
    in_transformers = getattr(model, "supports_gradient_checkpointing", False)
    return bool(in_transformers or getattr(model, "_supports_gradient_checkpointing", False))


def set_weight_conversions(model: Any, rules: list[Any]) -> None:
    """Sets the rules that transformers' `revert_weight_conversion` reverses."""
    model._weight_conversions = rules  # Only `from_pretrained` makes this attribute, so there is none to patch.


def renamed_on_load(model: Any, state: dict[str, Any]) -> dict[str, Any]:
    """A state dict with the keys that diffusers gives to an older file's tensors."""
    return model._fix_state_dict_keys_on_load(state)


def lora_loadable_parts(pipeline_class: Any) -> list[str]:
    """The parts of a diffusers pipeline that `load_lora_weights` adapts. Some pipelines lack that method."""
    return pipeline_class._lora_loadable_modules if hasattr(pipeline_class, "load_lora_weights") else []


def guides_at(pipeline: Any, scale: float) -> bool:
    """Whether a diffusers pipeline runs classifier-free guidance at this scale. It says so only during a call."""
    pipeline._guidance_scale = scale
    return bool(getattr(pipeline, "do_classifier_free_guidance", scale > 1))


@contextmanager
def keeping_picture_sizes(pipeline: Any, sizes: Sequence[tuple[int, int]]) -> Iterator[None]:
    """Has a pipeline of FLUX.2 or Qwen-Image encode pictures of these sizes as they are. No argument does that.

    FLUX.2's scale a picture down to a megapixel and refuse a small one. Qwen-Image's scale each to a megapixel.
    """
    kind = type(pipeline).__name__
    with ExitStack() as stack:
        if sizes and kind.startswith("Flux2"):
            for name in ("check_image_input", "_resize_to_target_area"):
                stack.enter_context(patched(pipeline.image_processor, name, lambda picture, *_: picture))
        elif sizes and kind.startswith("QwenImage"):
            module: Any = inspect.getmodule(pipeline)
            stock = module.calculate_dimensions
            by_ratio = {width / height: (width, height) for width, height in sizes}

            def dimensions(area: int, ratio: float) -> Any:
                usual = stock(area, ratio)
                return (*by_ratio[ratio], *usual[2:]) if area == 1024**2 else usual

            stack.enter_context(patched(module, "calculate_dimensions", dimensions))
        yield


@contextmanager
def wan_without_ftfy() -> Iterator[None]:
    """Has Wan's image-to-video pipeline clean a prompt as its text-to-video one does, which can do without ftfy."""
    from diffusers.pipelines.wan import pipeline_wan, pipeline_wan_i2v

    with patched(pipeline_wan_i2v, "basic_clean", pipeline_wan.basic_clean):
        yield


def reroute_attention(processor: Any, through: Callable[..., Any]) -> None:
    """Has a diffusers attention processor call `through(attend, query, key, value, mask)` in place of its kernel.

    `attend` takes those four, and runs that kernel. The states are (batch, tokens, heads, width).
    """
    _allow_rerouting(inspect.getmodule(type(processor)))
    patch(processor, "_parallel_config", through)


@functools.cache
def _allow_rerouting(module: Any) -> None:
    def dispatch(stock: Any, query: Any, key: Any, value: Any, attn_mask: Any = None, **options: Any) -> Any:
        through = options.get("parallel_config")
        if not callable(through):
            return stock(query, key, value, attn_mask, **options)
        return through(functools.partial(stock, **options | {"parallel_config": None}), query, key, value, attn_mask)

    wrap(module, "dispatch_attention_fn", dispatch)


def configure_scheduler(scheduler: Any, **settings: Any) -> None:
    """Changes a diffusers scheduler's config. `from_config` would reset the keys that began at their defaults."""
    scheduler.register_to_config(**settings, _use_default_values=[])


def fingerprint(dataset: Any) -> str:
    """The hash by which datasets names a dataset's rows and the transforms applied to them."""
    return dataset._fingerprint


@contextmanager
def without_zero3() -> Iterator[None]:
    """Hides ZeRO-3 from transformers and peft, so that they treat and load every model as unpartitioned."""
    from transformers.integrations import deepspeed

    config = deepspeed._hf_deepspeed_config_weak_ref
    deepspeed.unset_hf_deepspeed_config()
    try:
        yield
    finally:
        patch(deepspeed, "_hf_deepspeed_config_weak_ref", config)


def wrap_trainer_save(wrapper: Callable[..., None]) -> None:
    """Wraps the method of transformers' Trainer that writes the gathered state dict."""
    from transformers import Trainer

    wrap(Trainer, "_save", wrapper)


def accelerate_on_cpu_ranks() -> None:
    """Makes accelerate join CPU ranks over gloo. Left alone, it takes each to be the only one."""
    from accelerate import DistributedType, PartialState

    patch(PartialState, "_prepare_backend", lambda *_, **__: ("gloo", DistributedType.MULTI_CPU))


def import_bitsandbytes_only_for_its_layers() -> None:
    """peft imports it for every LoRA, which takes a second, to look for layers that can't exist before that import."""
    from peft.tuners.lora import model

    for name in ("is_bnb_available", "is_bnb_4bit_available"):
        wrap(model, name, lambda stock: "bitsandbytes" in sys.modules and stock())
