"""The former names of what is now in inject.py and saved.py."""

from zlaunch.adapters.inject import adapt_layers as add_lora_to  # noqa: F401
from zlaunch.adapters.inject import add_diffusers_lora as add_loras  # noqa: F401
from zlaunch.adapters.inject import has_layer  # noqa: F401
from zlaunch.adapters.saved import rank_and_alpha  # noqa: F401
from zlaunch.adapters.saved import read_diffusers_lora as adapted_parts  # noqa: F401
