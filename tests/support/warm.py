"""What the fork server imports and builds once, so that no forked rank or launcher has to."""

import gc
import importlib
import pkgutil
from contextlib import suppress

import zlaunch

# The libraries import these on first use. Other versions of them may lack some.
LAZY = [
    "deepspeed.comm.mori",
    "deepspeed.module_inject.auto_ep_layer",
    "deepspeed.runtime.determinism",
    "deepspeed.runtime.quantization.config",
    "deepspeed.runtime.superoffload.superoffload_stage3",
    "deepspeed.runtime.zero.muon.muon_optimizer",
    "deepspeed.runtime.zero.stage3",
    "deepspeed.utils.pin_memory",
    "diffusers.loaders.lora_pipeline",
    "diffusers.models.autoencoders",
    "diffusers.models.transformers",
    "diffusers.models.unets",
    "diffusers.pipelines.flux.pipeline_flux",
    "diffusers.pipelines.stable_diffusion.pipeline_stable_diffusion",
    "diffusers.pipelines.stable_diffusion_xl.pipeline_stable_diffusion_xl",
    "matplotlib.backends.backend_svg",
    "peft.tuners.lora.bnb",
    "peft.utils.transformers_weight_conversion",
    "torch._subclasses.schema_check_mode",
    "torch.profiler._cupti_monitor",
    "torch.utils.tensorboard",
    "transformers.models.clip.modeling_clip",
    "transformers.models.llama.modeling_llama",
    "transformers.models.t5.modeling_t5",
]
# A rank imports the test file that holds its work, and with it these.
OF_THE_TESTS = ["pytest", "tests.support.faults", "tests.support.launchers", "tests.support.oracle"]
PROGRAMS = {"zlaunch.__main__", "zlaunch.training.rank"}
OF_EXTRAS = ["zlaunch.compat.moments", "zlaunch.zero.adamw_8bit", "zlaunch.zero.prodigy"]  # A machine may lack them.

gc.disable()
for module in pkgutil.walk_packages(zlaunch.__path__, "zlaunch."):
    if module.name not in {*PROGRAMS, *OF_EXTRAS}:
        importlib.import_module(module.name)
for name in OF_THE_TESTS:
    importlib.import_module(name)
for name in LAZY + OF_EXTRAS:
    with suppress(ModuleNotFoundError):
        importlib.import_module(name)
importlib.import_module("transformers.conversion_mapping").get_checkpoint_conversion_mapping("llama")
gc.freeze()  # or each rank's collections walk through all of torch
gc.enable()
