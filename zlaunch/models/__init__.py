"""Models without their weights: each is built from its config, and matched with its files before any is loaded."""
