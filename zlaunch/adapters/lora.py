"""The former names of what is now in inject.py and methods.py."""

from zlaunch.adapters.inject import adapted_component, inherit_lora_settings, is_mixer, routers_in, unadaptable  # noqa: F401
from zlaunch.adapters.inject import add_peft_adapter as add_lora  # noqa: F401
from zlaunch.adapters.methods import ADAPTER  # noqa: F401
from zlaunch.adapters.methods import adapter_layers as lora_layers  # noqa: F401
