"""Moved to zero/optimizers.py."""

from zlaunch.zero.optimizers import learning_rate  # noqa: F401
