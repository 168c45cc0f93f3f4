"""Models without their weights: each is built from its config, and matched with its files before any is loaded."""

from zlaunch.compat.hub_kernels import withhold_from_bitsandbytes

withhold_from_bitsandbytes()  # Every command imports this package before peft or diffusers can import bitsandbytes.
