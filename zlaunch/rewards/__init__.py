"""GRPO's reward functions, and the process in which they run. Nothing here imports torch, so that it starts quickly."""
