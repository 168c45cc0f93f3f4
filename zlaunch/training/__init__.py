"""What runs on a rank: the training loop, `Session`, checkpoints and trackers. It has no branch for a task."""
