"""These have moved to model.py."""

from zlaunch.tasks.language.model import generate, image_inputs, logits_of, text_inputs  # noqa: F401
