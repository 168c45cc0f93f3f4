"""What the fork server imports and builds once, so that no forked rank or launcher has to."""

import gc
import importlib

from transformers.conversion_mapping import get_checkpoint_conversion_mapping

MODULES = [
    "zlaunch.cli",
    "zlaunch.commands.train_rank",
    "zlaunch.tasks.sft",
    "zlaunch.tasks.dpo",
    "zlaunch.tasks.diffusion.task",
    "zlaunch.tasks.own.task",
    "transformers.models.llama.modeling_llama",
    "transformers.models.clip.modeling_clip",
    "transformers.models.t5.modeling_t5",
    "diffusers.models.autoencoders",
    "diffusers.models.unets",
    "diffusers.models.transformers",
    "diffusers.loaders.lora_pipeline",
    "tests.support.jobs",
]

for module in MODULES:
    importlib.import_module(module)
get_checkpoint_conversion_mapping("llama")
gc.collect()
gc.freeze()  # or each rank's collections walk through all of torch
