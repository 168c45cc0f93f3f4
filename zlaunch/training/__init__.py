"""What runs on a rank: the training loop, `Session`, checkpoints and records. It has no branch for a task."""
